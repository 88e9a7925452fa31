/* Entry points for one-sided calls: every check, and the choice of who carries a call. */
#include "collective/one_sided.h"

#include <inttypes.h>
#include <string.h>

#include "api/arguments.h"
#include "api/group.h"
#include "api/profile.h"
#include "collective/cluster_window.h"
#include "collective/gpu_one_sided.h"
#include "collective/relay.h"
#include "comm/lifecycle.h"
#include "comm/recorder.h"
#include "comm/signal.h"
#include "comm/window.h"
#include "cuda/allocation.h"
#include "model/frame.h"

static bool is_on_gpu(const covey_window *window)
{
    return covey_window_device(window) != COVEY_DEVICE_HOST;
}

static covey_status check_options(const covey_one_sided *call, const covey_options *options)
{
    const char *field = options->request          ? "request"
                        : options->launch_event   ? "launch_event"
                        : options->argument_count ? "arguments"
                                                  : NULL;
    if (field) {
        return COVEY_REFUSE("%s: a one-sided call takes no %s; leave that option unset", call->name, field);
    }
    const bool on_gpu = is_on_gpu(call->window);
    if (options->memory == (on_gpu ? COVEY_MEMORY_HOST : COVEY_MEMORY_GPU)) {
        return COVEY_REFUSE("%s: the window is in %s memory and the call asks for %s memory; use the window's kind",
                            call->name, on_gpu ? "GPU" : "host", on_gpu ? "host" : "GPU");
    }
    return COVEY_OK;
}

static covey_status apply_options(const covey_comm *comm, covey_one_sided *call, const covey_options *options)
{
    const covey_settings *settings = covey_comm_settings(comm);
    call->timeout = settings->timeout;
    call->max_blocks = options->max_blocks ? options->max_blocks : settings->max_blocks;
    call->stream = options->stream;
    call->no_capture = (options->flags & COVEY_CALL_NO_CAPTURE) != 0;
    call->in_order = (options->flags & COVEY_CALL_IN_ORDER) != 0;
    return options->timeout == 0 ? COVEY_OK
                                 : covey_read_seconds(call->name, "timeout", options->timeout, &call->timeout);
}

static covey_status check_peer(const covey_comm *comm, const covey_one_sided *call)
{
    const int size = covey_comm_size(comm);
    if (call->peer < 0 || call->peer >= size) {
        return COVEY_REFUSE("%s: the peer is %d, but the ranks are 0 to %d", call->name, call->peer, size - 1);
    }
    return COVEY_OK;
}

static covey_status check_index(const char *name, int index)
{
    if (index < 0 || index >= COVEY_WINDOW_SIGNALS) {
        return COVEY_REFUSE("%s: the signal's index is %d, but a window has signals 0 to %d", name, index,
                            COVEY_WINDOW_SIGNALS - 1);
    }
    return COVEY_OK;
}

static covey_status check_signal(const covey_one_sided *call)
{
    if (call->op != COVEY_SIGNAL_ADD && call->op != COVEY_SIGNAL_SET) {
        return COVEY_REFUSE("%s: the op is %d; pass COVEY_SIGNAL_ADD or COVEY_SIGNAL_SET", call->name, (int)call->op);
    }
    return check_index(call->name, call->index);
}

static covey_status check_range(const covey_one_sided *call)
{
    const size_t part = covey_window_bytes(call->window, call->peer);
    if (call->offset > part || call->bytes > part - call->offset) {
        return COVEY_REFUSE("%s: %zu bytes at offset %zu lie outside the window, whose part on rank %d has %zu bytes",
                            call->name, call->bytes, call->offset, call->peer, part);
    }
    return COVEY_OK;
}

static covey_status check_place(const covey_one_sided *call, const char *role, const void *buffer)
{
    const int device = covey_window_device(call->window);
    int ordinal = COVEY_DEVICE_AUTO;
    const covey_pointer_kind kind = covey_cuda_pointer_kind(buffer, &ordinal);
    if (device == COVEY_DEVICE_HOST && kind == COVEY_POINTER_DEVICE) {
        return COVEY_REFUSE("%s: %s is in GPU memory and the window in host memory; copy it to the host", call->name,
                            role);
    }
    if (device != COVEY_DEVICE_HOST && kind == COVEY_POINTER_PAGEABLE) {
        return COVEY_REFUSE("%s: %s is in pageable host memory and the window in GPU memory; pass device, managed or "
                            "pinned memory",
                            call->name, role);
    }
    /* The driver names the owner of a peer's part that this GPU has mapped. */
    if (kind == COVEY_POINTER_DEVICE && ordinal != device && covey_cuda_choose_gpu_for(buffer, device) != device) {
        return COVEY_REFUSE("%s: %s is on GPU %d, but this rank uses GPU %d; move it there", call->name, role, ordinal,
                            device);
    }
    return COVEY_OK;
}

static bool overlap(const void *first, const void *second, size_t bytes)
{
    return first && second &&
           ((uintptr_t)first - (uintptr_t)second < bytes || (uintptr_t)second - (uintptr_t)first < bytes);
}

static const char *target_of(const covey_one_sided *call)
{
    const char *part = covey_window_peer(call->window, call->peer);
    return part ? part + call->offset : NULL;
}

static covey_status check_buffer(const covey_one_sided *call, const char *role, const void *buffer,
                                 const covey_options *options)
{
    if (!buffer) {
        return COVEY_REFUSE("%s: %s is NULL, but the call moves %zu bytes", call->name, role, call->bytes);
    }
    if (overlap(buffer, target_of(call), call->bytes)) {
        return COVEY_REFUSE("%s: %s overlaps the range in the window of rank %d; copy it first", call->name, role,
                            call->peer);
    }
    return options->memory == COVEY_MEMORY_HOST ? COVEY_OK : check_place(call, role, buffer);
}

/* A copy onto itself is dropped, so that a rank can put its own piece to every rank in one loop. */
static covey_status check_copy(covey_one_sided *call, const covey_options *options)
{
    COVEY_TRY(check_range(call));
    const bool gets = call->verb == COVEY_ONE_SIDED_GET;
    const void *buffer = gets ? call->output : call->input;
    if (call->bytes == 0 || (buffer && buffer == target_of(call))) {
        call->offset = call->bytes = 0;
        call->input = call->output = NULL;
        return COVEY_OK;
    }
    return check_buffer(call, gets ? "output" : "input", buffer, options);
}

static covey_status measure_addition(covey_one_sided *call, uint64_t count)
{
    const covey_type type = call->type;
    if (type != COVEY_INT32 && type != COVEY_UINT32 && type != COVEY_INT64 && type != COVEY_UINT64 &&
        type != COVEY_FLOAT32 && type != COVEY_FLOAT64) {
        return COVEY_REFUSE("%s: the type is %s; it must be an integer or a float of 32 or 64 bits", call->name,
                            covey_type_name(type) ? covey_type_name(type) : "no covey_type");
    }
    if (__builtin_mul_overflow(count, covey_type_size(type), &call->bytes)) {
        return COVEY_REFUSE("%s: %" PRIu64 " elements lie outside the window; counts are never negative", call->name,
                            count);
    }
    return COVEY_OK;
}

/* One element in plain host memory is read now, as a collective's scalar is. */
static bool take_scalar(covey_one_sided *call)
{
    int ordinal = COVEY_DEVICE_AUTO;
    if (!is_on_gpu(call->window) || !call->input || call->bytes != covey_type_size(call->type) ||
        covey_cuda_pointer_kind(call->input, &ordinal) != COVEY_POINTER_PAGEABLE) {
        return false;
    }
    memcpy(&call->value, call->input, call->bytes);
    call->input = NULL;
    return true;
}

static covey_status check_addition(covey_one_sided *call, const covey_options *options)
{
    COVEY_TRY(check_range(call));
    const size_t size = covey_type_size(call->type);
    if (call->offset % size != 0) {
        return COVEY_REFUSE("%s: the offset is %zu; it must be a multiple of the element's %zu bytes", call->name,
                            call->offset, size);
    }
    if (call->bytes == 0) {
        return COVEY_OK;
    }
    if (!covey_window_is_aligned(call->window, call->peer, size)) {
        return COVEY_REFUSE("%s: rank %d registered memory that is not aligned to the element's %zu bytes", call->name,
                            call->peer, size);
    }
    if (((uintptr_t)call->input | (uintptr_t)call->output) % size != 0) {
        return COVEY_REFUSE("%s: %s is not aligned to the element's %zu bytes", call->name,
                            (uintptr_t)call->input % size != 0 ? "input" : "before", size);
    }
    if (overlap(call->input, call->output, call->bytes)) {
        return COVEY_REFUSE("%s: input overlaps before; pass separate buffers", call->name);
    }
    if (!take_scalar(call)) {
        COVEY_TRY(check_buffer(call, "input", call->input, options));
    }
    return call->output ? check_buffer(call, "before", call->output, options) : COVEY_OK;
}

static covey_status check_arguments(const covey_comm *comm, covey_one_sided *call, const covey_options *options)
{
    if (call->verb == COVEY_ONE_SIDED_WAIT || call->verb == COVEY_ONE_SIDED_FLUSH) {
        call->peer = covey_comm_rank(comm);
        return check_index(call->name, call->index);
    }
    COVEY_TRY(check_peer(comm, call));
    COVEY_TRY(check_signal(call));
    if (call->verb == COVEY_ONE_SIDED_ATOMIC_ADD) {
        return check_addition(call, options);
    }
    return call->verb == COVEY_ONE_SIDED_SIGNAL ? COVEY_OK : check_copy(call, options);
}

static covey_status route(covey_comm *comm, const covey_one_sided *call)
{
    const covey_one_sided_verb verb = call->verb;
    if (call->bytes == 0 &&
        (verb == COVEY_ONE_SIDED_PUT || verb == COVEY_ONE_SIDED_GET || verb == COVEY_ONE_SIDED_ATOMIC_ADD)) {
        return COVEY_OK;
    }
    if (is_on_gpu(call->window)) {
        COVEY_TRY(call->bytes > 0 ? covey_window_check_part(call->window, call->peer, call->name) : COVEY_OK);
        return covey_gpu_one_sided(comm, call);
    }
    if (verb == COVEY_ONE_SIDED_FLUSH && !covey_window_is_shared(call->window)) {
        COVEY_TRY(covey_relay_one_sided(comm, call));
    }
    return covey_window_reaches(call->window, call->peer) ? covey_host_one_sided(comm, call)
                                                          : covey_relay_one_sided(comm, call);
}

/* Only the calls that wait are recorded: a put on one host takes less time than its record would. */
static covey_status route_and_record(covey_comm *comm, const covey_one_sided *call)
{
    covey_ring *ring = covey_recorder_of(comm);
    const unsigned verb = call->verb == COVEY_ONE_SIDED_WAIT ? COVEY_RECORDED_WINDOW_WAIT : COVEY_RECORDED_WINDOW_FLUSH;
    const unsigned flags = is_on_gpu(call->window) ? COVEY_RECORDED_GPU : 0;
    covey_ring_add(ring, call->value, 0, covey_recorded_pack(verb, 0, 0, flags, call->index));
    const covey_status status = route(comm, call);
    covey_ring_leave(ring);
    return status;
}

static covey_status dispatch(covey_comm *comm, const covey_one_sided *call)
{
    const bool waits = call->verb == COVEY_ONE_SIDED_WAIT || call->verb == COVEY_ONE_SIDED_FLUSH;
    return waits ? route_and_record(comm, call) : route(comm, call);
}

static covey_status issue(covey_one_sided *call, const covey_options *options)
{
    covey_options resized;
    COVEY_TRY(covey_read_options(call->name, &options, &resized));
    COVEY_TRY(covey_window_validate(call->window, call->name));
    COVEY_TRY(covey_group_forbid(call->name));
    covey_comm *comm = covey_window_comm(call->window);
    COVEY_TRY(check_options(call, options));
    COVEY_TRY(apply_options(comm, call, options));
    COVEY_TRY(check_arguments(comm, call, options));
    COVEY_TRY(covey_comm_enter_beside(comm));
    COVEY_TRY(covey_comm_has_backlog(comm) ? covey_model_pass(comm, is_on_gpu(call->window)) : COVEY_OK);
    return covey_profile_is_on() ? covey_profile_one_sided(comm, call, dispatch) : dispatch(comm, call);
}

covey_status covey_window_put(covey_window *window, int peer, size_t offset, const void *input, size_t bytes,
                              const covey_options *options)
{
    covey_one_sided call = {.verb = COVEY_ONE_SIDED_PUT,
                            .name = "window_put",
                            .window = window,
                            .peer = peer,
                            .offset = offset,
                            .bytes = bytes,
                            .input = input};
    return issue(&call, options);
}

covey_status covey_window_get(covey_window *window, int peer, size_t offset, void *output, size_t bytes,
                              const covey_options *options)
{
    covey_one_sided call = {.verb = COVEY_ONE_SIDED_GET,
                            .name = "window_get",
                            .window = window,
                            .peer = peer,
                            .offset = offset,
                            .bytes = bytes,
                            .output = output};
    return issue(&call, options);
}

covey_status covey_window_signal(covey_window *window, int peer, int index, uint64_t value, covey_signal_op op,
                                 const covey_options *options)
{
    covey_one_sided call = {.verb = COVEY_ONE_SIDED_SIGNAL,
                            .name = "window_signal",
                            .window = window,
                            .peer = peer,
                            .index = index,
                            .value = value,
                            .op = op};
    return issue(&call, options);
}

covey_status covey_window_put_signal(covey_window *window, int peer, size_t offset, const void *input, size_t bytes,
                                     int index, uint64_t value, covey_signal_op op, const covey_options *options)
{
    covey_one_sided call = {.verb = COVEY_ONE_SIDED_PUT_SIGNAL,
                            .name = "window_put_signal",
                            .window = window,
                            .peer = peer,
                            .offset = offset,
                            .bytes = bytes,
                            .input = input,
                            .index = index,
                            .value = value,
                            .op = op};
    return issue(&call, options);
}

covey_status covey_window_wait(covey_window *window, int index, uint64_t value, const covey_options *options)
{
    covey_one_sided call = {
        .verb = COVEY_ONE_SIDED_WAIT, .name = "window_wait", .window = window, .index = index, .value = value};
    return issue(&call, options);
}

covey_status covey_window_atomic_add(covey_window *window, int peer, size_t offset, const void *input, void *before,
                                     uint64_t count, covey_type type, const covey_options *options)
{
    covey_one_sided call = {.verb = COVEY_ONE_SIDED_ATOMIC_ADD,
                            .name = "window_atomic_add",
                            .window = window,
                            .peer = peer,
                            .offset = offset,
                            .input = input,
                            .output = before,
                            .type = type};
    COVEY_TRY(measure_addition(&call, count));
    return issue(&call, options);
}

covey_status covey_window_flush(covey_window *window, const covey_options *options)
{
    covey_one_sided call = {.verb = COVEY_ONE_SIDED_FLUSH, .name = "window_flush", .window = window};
    return issue(&call, options);
}

covey_status covey_window_read_signal(covey_window *window, int index, uint64_t *value)
{
    static const char name[] = "window_read_signal";
    if (!value) {
        return COVEY_REFUSE("%s: the place for the value is NULL", name);
    }
    COVEY_TRY(covey_window_validate(window, name));
    COVEY_TRY(check_index(name, index));
    covey_comm *comm = covey_window_comm(window);
    COVEY_TRY(covey_comm_enter_beside(comm));
    if (!is_on_gpu(window)) {
        *value = covey_signal_read(window, index);
        return COVEY_OK;
    }
    return covey_window_fetch_signal(window, index, value);
}

static covey_status lend(covey_window *window, const char *name)
{
    COVEY_TRY(covey_window_validate(window, name));
    if (!is_on_gpu(window)) {
        return COVEY_REFUSE("%s: the window is in host memory, which kernels cannot use; make one on the GPU", name);
    }
    covey_comm *comm = covey_window_comm(window);
    COVEY_TRY(covey_comm_enter(comm));
    return covey_kernels_lend(comm, NULL);
}

covey_status covey_window_device_handle(covey_window *window, void **handle)
{
    if (!handle) {
        return COVEY_REFUSE("window_device_handle: the place for the handle is NULL");
    }
    *handle = NULL;
    COVEY_TRY(lend(window, "window_device_handle"));
    *handle = covey_cuda_pointer(covey_window_handle(window));
    return COVEY_OK;
}

covey_status covey_window_device_tables(covey_window *window, const void **parts, const void **signals)
{
    covey_status status = lend(window, "window_device_tables");
    if (status == COVEY_OK && signals && covey_window_far_signals(window)) {
        status = covey_fail(COVEY_ERROR_UNAVAILABLE,
                            "window_device_tables: this window reaches beyond its NVLink domain, so a signal is not "
                            "one word with an address; wait on the stream or with the device library, split the "
                            "communicator by domain, or set COVEY_NVLINK_DOMAIN=off");
    }
    if (parts) {
        *parts = status == COVEY_OK ? covey_cuda_pointer(covey_window_parts_table(window)) : NULL;
    }
    if (signals) {
        *signals = status == COVEY_OK ? covey_cuda_pointer(covey_window_signals_table(window)) : NULL;
    }
    return status;
}
