/* Groups. Their calls are kept in the order made, and the outermost end sorts them into batches, one for each
 * communicator and kind of memory. Several batches share a request, so that none waits for another. */
#include "api/group.h"

#include <stdlib.h>
#include <string.h>

#include "api/arguments.h"
#include "api/overlap.h"
#include "api/profile.h"
#include "api/record.h"
#include "collective/engine.h"
#include "collective/gpu_lane.h"
#include "collective/gpu_suspend.h"
#include "comm/call.h"
#include "comm/health.h"
#include "comm/lifecycle.h"
#include "comm/request.h"
#include "cuda/capture.h"
#include "model/frame.h"

#define MAX_DEPTH 64
#define MAX_CALLS (1 << 24)
#define FIRST_CAPACITY 8

typedef struct entry {
    covey_comm *comm;      /* a reference */
    covey_operation *copy; /* what the operation points into, or NULL */
    int batch;
    covey_operation operation;
    char label[COVEY_TAG_BYTES];  /* set only if the operation has one */
    covey_cuda_stream_user *user; /* while the group runs */
} entry;

typedef struct batch {
    covey_comm *comm;
    bool on_gpu;
    int device;
    covey_operation *operations;
    int count;
} batch;

typedef struct group {
    int depth;
    int starts[MAX_DEPTH]; /* the first entry of each level */
    entry *entries;
    int count, capacity;
} group;

static _Thread_local group *open_group;

covey_status covey_group_forbid(const char *function)
{
    if (open_group) {
        return covey_fail(COVEY_ERROR_STATE, "%s cannot be part of a group; call covey_group_end first", function);
    }
    return COVEY_OK;
}

static covey_status run_engine(covey_comm *comm, const covey_operation *operations, int count, covey_request *request)
{
    return operations->model || covey_comm_has_backlog(comm) ? covey_model_take(comm, operations, count, request)
                                                             : covey_engine_run(comm, operations, count, request);
}

static covey_status run_recorded(covey_comm *comm, const covey_operation *operations, int count, covey_request *request)
{
    covey_ring *ring = covey_record_batch(comm, operations, count, request != NULL);
    return covey_record_return(comm, ring, operations, count, run_engine(comm, operations, count, request));
}

static covey_status run_batch(covey_comm *comm, covey_operation *operations, int count, covey_request *request)
{
    COVEY_TRY(covey_comm_enter_beside(comm));
    return covey_profile_is_on() ? covey_profile_batch(comm, operations, count, request, run_recorded)
                                 : run_recorded(comm, operations, count, request);
}

/* A worker may record a collective's launch event, and a wait on an event that is not yet recorded passes at once.
 * The request keeps any failure. */
static void await_launch_events(const covey_operation *operations, int count, covey_request *request)
{
    for (int index = 0; index < count; index++) {
        if (operations[index].launch_event && !covey_verb_is_message(operations[index].verb)) {
            covey_request_wait_launched(request);
            return;
        }
    }
}

/* The caller gets no request to wait for. Work that a stream still holds up is left ordered on the calls' streams. */
static covey_status give_up(covey_request *request, covey_status status, const covey_operation *operations, int count)
{
    const covey_error cause = *covey_error_current();
    covey_request_wind_up(request, status);
    for (int index = 0; index < count; index++) {
        if (operations[index].on_gpu) {
            covey_request_order_comm(request, NULL, operations[index].stream);
        }
    }
    covey_request_free(request);
    covey_error_restore(&cause);
    return status;
}

static covey_status run_alone(covey_comm *comm, covey_operation *operations, int count, covey_request **request)
{
    if (!request) {
        return run_batch(comm, operations, count, NULL);
    }
    covey_request *made = NULL;
    COVEY_TRY(covey_request_create(&made));
    const covey_status status = run_batch(comm, operations, count, made);
    if (status != COVEY_OK) {
        return give_up(made, status, operations, count);
    }
    await_launch_events(operations, count, made);
    *request = made;
    return COVEY_OK;
}

static covey_status collect(group *calls, covey_comm *comm, const covey_operation *operation)
{
    if (calls->count == MAX_CALLS) {
        return covey_fail(COVEY_ERROR_STATE, "a group holds at most %d calls; is a covey_group_end missing?",
                          MAX_CALLS);
    }
    if (calls->count == calls->capacity) {
        const int capacity = calls->capacity ? 2 * calls->capacity : FIRST_CAPACITY;
        entry *entries = realloc(calls->entries, (size_t)capacity * sizeof *entries);
        if (!entries) {
            return covey_fail_memory();
        }
        calls->entries = entries;
        calls->capacity = capacity;
    }
    entry *added = &calls->entries[calls->count];
    added->comm = comm;
    added->copy = NULL;
    added->user = NULL;
    added->operation = *operation;
    if (operation->counts || operation->custom) {
        added->copy = covey_operation_copy(operation, 1, covey_comm_size(comm));
        if (!added->copy) {
            return covey_fail_memory();
        }
        added->operation = *added->copy;
    }
    if (covey_profile_is_on()) {
        added->operation.label = memcpy(added->label, covey_profile_tag(), COVEY_TAG_BYTES);
    }
    covey_comm_retain(comm);
    calls->count++;
    return COVEY_OK;
}

covey_status covey_group_submit(covey_comm *comm, covey_operation *operation, covey_request **request)
{
    group *calls = open_group;
    if (!calls && !operation->no_capture) {
        return run_alone(comm, operation, 1, request);
    }
    if (!calls) {
        covey_cuda_stream_user *user = covey_cuda_stream_use(operation->stream);
        const covey_status status = run_alone(comm, operation, 1, request);
        covey_cuda_stream_unuse(user);
        return status;
    }
    if (request) {
        return covey_fail(COVEY_ERROR_STATE, "%s: a call in a group takes no request; ask covey_group_end for one",
                          covey_verb_name(operation->verb));
    }
    COVEY_TRY(covey_health_check(comm));
    COVEY_TRY(operation->on_gpu ? covey_gpu_check_awake(comm) : COVEY_OK);
    return collect(calls, comm, operation);
}

static void drop_from(group *calls, int first)
{
    while (calls->count > first) {
        const entry *dropped = &calls->entries[--calls->count];
        covey_operation_free(dropped->copy, 1);
        covey_cuda_stream_unuse(dropped->user);
        covey_comm_release(dropped->comm);
    }
}

static void destroy(group *calls)
{
    drop_from(calls, 0);
    free(calls->entries);
    free(calls);
}

/* Gives each entry its batch, and counts the batches and their calls. */
static covey_status assign(group *calls, batch *batches, int *batch_count)
{
    for (int index = 0; index < calls->count; index++) {
        entry *call = &calls->entries[index];
        const covey_operation *operation = &call->operation;
        int found = 0;
        while (found < *batch_count &&
               (batches[found].comm != call->comm || batches[found].on_gpu != operation->on_gpu)) {
            found++;
        }
        batch *target = &batches[found];
        if (found == *batch_count) {
            COVEY_TRY(covey_comm_validate_handle(call->comm, "group_end"));
            *target = (batch){.comm = call->comm, .on_gpu = operation->on_gpu, .device = COVEY_DEVICE_AUTO};
            ++*batch_count;
        }
        if (operation->device >= 0 && target->device >= 0 && operation->device != target->device) {
            return COVEY_REFUSE("group_end: calls on one communicator have buffers on GPUs %d and %d; a rank has one "
                                "GPU, so give each GPU its own rank",
                                target->device, operation->device);
        }
        target->device = operation->device >= 0 ? operation->device : target->device;
        target->count++;
        call->batch = found;
    }
    return COVEY_OK;
}

static void fill(const group *calls, batch *batches, int batch_count, covey_operation *operations)
{
    for (int index = 0; index < batch_count; index++) {
        batches[index].operations = operations;
        operations += batches[index].count;
        batches[index].count = 0;
    }
    for (int index = 0; index < calls->count; index++) {
        batch *target = &batches[calls->entries[index].batch];
        covey_operation *placed = &target->operations[target->count++];
        *placed = calls->entries[index].operation;
        placed->device = target->device;
        placed->label = placed->label ? calls->entries[index].label : NULL; /* the entries may have moved */
    }
}

/* A batch that cannot start does not hold the others back, since their peers are waiting. It fails its communicator,
 * whose other ranks may be in this very group, and the request then carries the failure. */
static covey_status start_batches(const batch *batches, int count, covey_request *request)
{
    bool is_first = true;
    /* Ranks compare the order of host and GPU collectives, but may have called their messages in any. So the GPU's
     * batches start in a first pass, and the host's in a second. */
    for (int turn = 0; turn < 2 * count; turn++) {
        const batch *started = &batches[turn % count];
        if (started->on_gpu != (turn < count)) {
            continue;
        }
        const bool has_sent = !is_first;
        is_first = false;
        covey_status status = run_batch(started->comm, started->operations, started->count, request);
        if (status == COVEY_OK) {
            continue;
        }
        if (covey_comm_is_open(started->comm)) {
            if (!has_sent && *covey_health_word(started->comm) == 0) {
                return status; /* refused, and nothing has been sent */
            }
            status = covey_health_fail(started->comm, status);
        }
        covey_part *part = NULL;
        COVEY_TRY(covey_request_add(request, started->comm, &part));
        covey_part_finish(part, status);
    }
    return COVEY_OK;
}

/* Each stream waits for its own communicator's work alone. No stream waits before all batches have started, because
 * ranks may share a stream, and a batch starts after what its streams hold. */
static covey_status order_streams(const batch *batches, int count, covey_request *request)
{
    for (const batch *ordered = batches; ordered < batches + count; ordered++) {
        for (int index = 0; ordered->on_gpu && index < ordered->count; index++) {
            void *stream = ordered->operations[index].stream;
            if (index == 0 || stream != ordered->operations[index - 1].stream) {
                COVEY_TRY(covey_request_order_comm(request, ordered->comm, stream));
            }
        }
    }
    return COVEY_OK;
}

/* The engine would refuse these too, but only once earlier batches had started. */
static covey_status refuse_captures(const batch *batches, int count)
{
    for (const batch *checked = batches; checked < batches + count; checked++) {
        for (const covey_operation *call = checked->operations; call < checked->operations + checked->count; call++) {
            CUstreamCaptureStatus capture = CU_STREAM_CAPTURE_STATUS_NONE;
            if (call->no_capture && call->stream && covey_cuda_is_present() &&
                covey_cuda.cuStreamIsCapturing(call->stream, &capture) == CUDA_SUCCESS &&
                capture != CU_STREAM_CAPTURE_STATUS_NONE) {
                return covey_gpu_refuse_capture(covey_verb_name(call->verb));
            }
        }
    }
    return COVEY_OK;
}

static covey_status run_together(const batch *batches, int count, covey_request **request)
{
    COVEY_TRY(refuse_captures(batches, count));
    covey_request *shared = NULL;
    COVEY_TRY(covey_request_create(&shared));
    covey_status status = start_batches(batches, count, shared);
    if (status == COVEY_OK && request) {
        for (int index = 0; index < count; index++) {
            await_launch_events(batches[index].operations, batches[index].count, shared);
        }
        *request = shared;
        return COVEY_OK;
    }
    if (status == COVEY_OK) {
        status = order_streams(batches, count, shared);
    }
    if (status != COVEY_OK) {
        const batch *last = &batches[count - 1];
        return give_up(shared, status, batches->operations,
                       (int)(last->operations - batches->operations) + last->count);
    }
    status = covey_request_wait_launched(shared);
    covey_request_free(shared);
    return status;
}

/* Keeps captures from beginning on the streams of the calls that refuse them. */
static void use_streams(group *calls)
{
    for (entry *call = calls->entries; call < calls->entries + calls->count; call++) {
        if (!call->operation.no_capture) {
            continue;
        }
        const entry *first = calls->entries;
        while (!first->operation.no_capture || first->operation.stream != call->operation.stream) {
            first++;
        }
        call->user = first == call ? covey_cuda_stream_use(call->operation.stream) : NULL;
    }
}

static covey_status run(group *calls, covey_request **request)
{
    if (calls->count <= 0) {
        return request ? covey_request_create(request) : COVEY_OK;
    }
    covey_operation *operations = malloc((size_t)calls->count * (sizeof *operations + sizeof(batch)));
    if (!operations) {
        return covey_fail_memory();
    }
    batch *batches = (batch *)(operations + calls->count);
    int batch_count = 0;
    covey_status status = assign(calls, batches, &batch_count);
    if (status == COVEY_OK) {
        fill(calls, batches, batch_count, operations);
        for (int index = 0; request && index < calls->count; index++) {
            operations[index].stays_on_streams = false;
        }
        status = covey_overlap_check(operations, calls->count);
    }
    if (status == COVEY_OK) {
        status = batch_count == 1 ? run_alone(batches->comm, operations, calls->count, request)
                                  : run_together(batches, batch_count, request);
    }
    free(operations);
    return status;
}

static covey_status run_profiled(group *calls, covey_request **request)
{
    covey_span span;
    covey_profile_begin_group(&span, request != NULL);
    return covey_profile_end(&span, run(calls, request));
}

covey_status covey_group_begin(void)
{
    group *calls = open_group ? open_group : calloc(1, sizeof *calls);
    if (!calls) {
        return covey_fail_memory();
    }
    if (calls->depth == MAX_DEPTH) {
        return covey_fail(COVEY_ERROR_STATE, "groups nest at most %d deep; is a covey_group_end missing?", MAX_DEPTH);
    }
    calls->starts[calls->depth++] = calls->count;
    open_group = calls;
    return COVEY_OK;
}

static covey_status refuse_without_group(const char *function)
{
    return covey_fail(COVEY_ERROR_STATE, "%s: this thread has no open group; call covey_group_begin first", function);
}

covey_status covey_group_end(covey_request **request)
{
    if (request) {
        *request = NULL;
    }
    group *calls = open_group;
    if (!calls) {
        return refuse_without_group("group_end");
    }
    if (calls->depth > 1 && request) {
        return covey_fail(COVEY_ERROR_STATE, "group_end: only the outermost end runs the calls and gives a request; "
                                             "this inner group is still open, so end it with NULL");
    }
    if (--calls->depth > 0) {
        return COVEY_OK;
    }
    open_group = NULL;
    use_streams(calls);
    const covey_status status = covey_profile_is_on() ? run_profiled(calls, request) : run(calls, request);
    destroy(calls);
    return status;
}

covey_status covey_group_cancel(void)
{
    group *calls = open_group;
    if (!calls) {
        return refuse_without_group("group_cancel");
    }
    drop_from(calls, calls->starts[--calls->depth]);
    if (calls->depth == 0) {
        open_group = NULL;
        destroy(calls);
    }
    return COVEY_OK;
}

int covey_group_depth(void)
{
    return open_group ? open_group->depth : 0;
}
