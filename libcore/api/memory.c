/* Entry points for shareable memory, windows and registered buffers. */
#include <string.h>

#include "api/arguments.h"
#include "api/group.h"
#include "base/os.h"
#include "collective/cluster_window.h"
#include "collective/gpu_backlog.h"
#include "collective/window_build.h"
#include "comm/allocation.h"
#include "comm/lifecycle.h"
#include "comm/region.h"
#include "comm/window.h"

static covey_status check_bytes(const char *function, size_t bytes)
{
    if (bytes >> COVEY_REGION_OFFSET_BITS) {
        return COVEY_REFUSE("%s: %zu bytes is too large for any memory; sizes are never negative", function, bytes);
    }
    return COVEY_OK;
}

static covey_status check_range(const char *function, const void *memory, size_t bytes)
{
    if (!memory && bytes > 0) {
        return COVEY_REFUSE("%s: the memory is NULL, but its size is %zu bytes", function, bytes);
    }
    return check_bytes(function, bytes);
}

static covey_status check_gpu(const char *function, const covey_comm *comm, int ordinal)
{
    const int device = covey_comm_device(comm);
    if (device >= 0 && ordinal != device) {
        return COVEY_REFUSE("%s: the memory is on GPU %d, but this rank uses GPU %d; move it, or create a communicator "
                            "for that GPU",
                            function, ordinal, device);
    }
    return COVEY_OK;
}

/* Where a range lies: on the GPU that this rank must use for it, or on COVEY_DEVICE_HOST. */
static covey_status locate(const char *function, const covey_comm *comm, const void *memory, int *device)
{
    int ordinal = COVEY_DEVICE_AUTO;
    switch (memory ? covey_cuda_pointer_kind(memory, &ordinal) : COVEY_POINTER_PAGEABLE) {
    case COVEY_POINTER_DEVICE:
        *device = ordinal;
        return check_gpu(function, comm, ordinal);
    case COVEY_POINTER_MANAGED:
        *device = covey_comm_device(comm) >= 0 ? covey_comm_device(comm) : ordinal;
        return COVEY_OK;
    default:
        *device = COVEY_DEVICE_HOST;
        return COVEY_OK;
    }
}

covey_status covey_memory_allocate(int device, size_t bytes, void **memory)
{
    if (!memory) {
        return COVEY_REFUSE("memory_allocate: the place for the pointer is NULL");
    }
    *memory = NULL;
    if (device < 0 && device != COVEY_DEVICE_HOST) {
        return COVEY_REFUSE("memory_allocate: the device is %d; pass a CUDA ordinal or COVEY_DEVICE_HOST", device);
    }
    COVEY_TRY(check_bytes("memory_allocate", bytes));
    covey_cuda_device *gpu = NULL;
    if (device >= 0) {
        COVEY_TRY(covey_cuda_device_acquire(device, &gpu));
    }
    covey_allocation *allocation = NULL;
    const covey_status status =
        covey_allocation_create(gpu, bytes > 0 ? bytes : 1, COVEY_ALLOCATION_FOR_USER, &allocation);
    if (gpu) {
        covey_cuda_device_release(gpu);
    }
    COVEY_TRY(status);
    *memory = allocation->memory;
    return COVEY_OK;
}

covey_status covey_memory_free(void *memory)
{
    if (memory && !covey_allocation_free(memory)) {
        return COVEY_REFUSE("memory_free: %p is not a pointer that covey_memory_allocate gave this process, or it has "
                            "been freed already",
                            memory);
    }
    return COVEY_OK;
}

static covey_status begin_window(const char *function, covey_comm *comm, covey_window **window)
{
    if (!window) {
        return COVEY_REFUSE("%s: the place for the window is NULL", function);
    }
    *window = NULL;
    COVEY_TRY(covey_comm_validate(comm, function));
    return covey_group_forbid(function);
}

static covey_status allocate_window(const char *function, covey_comm *comm, covey_window_plan *plan, int device,
                                    covey_window **window)
{
    COVEY_TRY(check_bytes(function, plan->bytes));
    COVEY_TRY(covey_comm_enter(comm));
    const int place = device == COVEY_DEVICE_AUTO ? covey_comm_device(comm) : device;
    if (place < 0 && place != COVEY_DEVICE_HOST) {
        return COVEY_REFUSE("%s: the device is %d, and names no GPU; pass a CUDA ordinal or COVEY_DEVICE_HOST",
                            function, device);
    }
    if (place >= 0) {
        COVEY_TRY(check_gpu(function, comm, place));
    }
    plan->allocate = true;
    return covey_window_build(comm, plan, place, window);
}

static covey_status register_window(const char *function, covey_comm *comm, covey_window_plan *plan, int device,
                                    covey_window **window)
{
    COVEY_TRY(check_range(function, plan->memory, plan->bytes));
    if (plan->bytes == 0 && device != COVEY_DEVICE_AUTO) {
        plan->memory = NULL; /* an empty range's address may lie anywhere */
        return allocate_window(function, comm, plan, device, window);
    }
    COVEY_TRY(covey_comm_enter(comm));
    int place = COVEY_DEVICE_HOST;
    COVEY_TRY(locate(function, comm, plan->memory, &place));
    if (device != COVEY_DEVICE_AUTO && device != place) {
        return COVEY_REFUSE("%s: the memory is on device %d, and not on device %d as stated (%d is the host)", function,
                            place, device, COVEY_DEVICE_HOST);
    }
    if (!plan->memory && covey_comm_device(comm) >= 0) {
        plan->kinds = COVEY_MEMORY_GPU; /* or host memory, whichever the others pass */
    }
    return covey_window_build(comm, plan, place, window);
}

covey_status covey_window_allocate(covey_comm *comm, size_t bytes, int device, covey_window **window)
{
    COVEY_TRY(begin_window("window_allocate", comm, window));
    return allocate_window("window_allocate", comm, &(covey_window_plan){.bytes = bytes}, device, window);
}

covey_status covey_window_register(covey_comm *comm, void *memory, size_t bytes, covey_window **window)
{
    COVEY_TRY(begin_window("window_register", comm, window));
    covey_window_plan plan = {.memory = memory, .bytes = bytes};
    return register_window("window_register", comm, &plan, COVEY_DEVICE_AUTO, window);
}

static covey_status check_config(const char *function, const covey_window_config *config)
{
    if (config->flags & ~(uint64_t)(COVEY_WINDOW_REGISTER | COVEY_WINDOW_ONE_TYPE)) {
        return COVEY_REFUSE("%s: the flags have a bit that is no covey_window_flag; clear it", function);
    }
    if (config->memory && !(config->flags & COVEY_WINDOW_REGISTER)) {
        return COVEY_REFUSE("%s: the config has memory; set COVEY_WINDOW_REGISTER to use it", function);
    }
    if (config->type != COVEY_TYPE_NONE && covey_type_size((covey_type)config->type) == 0) {
        return COVEY_REFUSE("%s: the type is %d; pass a covey_type or COVEY_TYPE_NONE", function, config->type);
    }
    if (config->label && strnlen(config->label, COVEY_WINDOW_LABEL_BYTES) == COVEY_WINDOW_LABEL_BYTES) {
        return COVEY_REFUSE("%s: the label is too long; keep it to %d bytes", function, COVEY_WINDOW_LABEL_BYTES - 1);
    }
    return COVEY_OK;
}

static covey_status create_window(covey_comm *comm, const covey_window_config *config, covey_keeper *keeper,
                                  covey_window **window)
{
    const bool registers = (config->flags & COVEY_WINDOW_REGISTER) != 0;
    const char *function = registers ? "window_register" : "window_allocate";
    COVEY_TRY(begin_window(function, comm, window));
    COVEY_TRY(check_config(function, config));
    covey_window_plan plan = {.memory = config->memory,
                              .bytes = config->bytes,
                              .has_type = config->type != COVEY_TYPE_NONE,
                              .needs_one_type = (config->flags & COVEY_WINDOW_ONE_TYPE) != 0,
                              .type = (covey_type)config->type,
                              .label = config->label,
                              .keeper = keeper};
    return (registers ? register_window : allocate_window)(function, comm, &plan, config->device, window);
}

covey_status covey_window_create(covey_comm *comm, const covey_window_config *config, covey_window **window)
{
    if (window) {
        *window = NULL;
    }
    covey_window_config known = COVEY_WINDOW_CONFIG_INIT;
    COVEY_TRY(covey_read_struct("window_create", "COVEY_WINDOW_CONFIG_INIT", config, &known, sizeof known));
    covey_keeper *keeper = known.release ? covey_keeper_create(known.release, known.context) : NULL;
    if (known.release && !keeper) {
        known.release(known.context);
        return covey_fail_memory();
    }
    const covey_status status = create_window(comm, &known, keeper, window);
    covey_keeper_release(keeper);
    return status;
}

covey_status covey_window_free(covey_window *window)
{
    if (!window) {
        return COVEY_OK;
    }
    COVEY_TRY(covey_window_validate(window, "window_free"));
    COVEY_TRY(covey_group_forbid("window_free"));
    return covey_window_destroy(window);
}

covey_status covey_window_leave(covey_window *window, double timeout)
{
    COVEY_TRY(covey_window_validate(window, "window_leave"));
    uint64_t patience = 0;
    COVEY_TRY(covey_read_seconds("window_leave", "timeout", timeout, &patience));
    covey_comm *comm = covey_window_comm(window);
    if (covey_window_device(window) == COVEY_DEVICE_HOST || covey_window_is_allocated(window)) {
        return COVEY_REFUSE("window_leave: this window is not of registered GPU memory; free it on all ranks instead");
    }
    const uint64_t deadline = covey_deadline(patience);
    const covey_status status = covey_gpu_backlog_await(comm, covey_window_begin_leaving(window), deadline);
    if (status == COVEY_OK) {
        covey_window_end_leaving(window, deadline);
    }
    /* After a failure, freeing meets nobody. */
    return status == COVEY_OK || status == COVEY_IN_PROGRESS ? status : covey_window_destroy(window);
}

static covey_status register_buffer(const char *function, covey_comm *comm, void *memory, size_t bytes, bool waits,
                                    covey_buffer **buffer)
{
    if (!buffer) {
        return COVEY_REFUSE("%s: the place for the registration is NULL", function);
    }
    *buffer = NULL;
    COVEY_TRY(covey_comm_validate(comm, function));
    COVEY_TRY(check_range(function, memory, bytes));
    COVEY_TRY(covey_comm_enter(comm));
    int device = COVEY_DEVICE_HOST;
    COVEY_TRY(locate(function, comm, memory, &device));
    if (device >= 0) {
        COVEY_TRY(covey_kernels_attach(comm, device));
    }
    const covey_error earlier = *covey_error_current();
    const covey_memory kind = device >= 0 ? COVEY_MEMORY_GPU : COVEY_MEMORY_HOST;
    return covey_error_keep(&earlier, covey_buffer_create(comm, memory, bytes, kind, waits, buffer));
}

covey_status covey_buffer_register(covey_comm *comm, void *memory, size_t bytes, covey_buffer **buffer)
{
    return register_buffer("buffer_register", comm, memory, bytes, true, buffer);
}

covey_status covey_buffer_offer(covey_comm *comm, void *memory, size_t bytes, covey_buffer **buffer)
{
    return register_buffer("buffer_offer", comm, memory, bytes, false, buffer);
}

covey_status covey_buffer_settle(covey_buffer *buffer, double timeout)
{
    if (!buffer) {
        return COVEY_REFUSE("buffer_settle: the registration is NULL");
    }
    uint64_t patience = 0;
    COVEY_TRY(covey_read_seconds("buffer_settle", "timeout", timeout, &patience));
    COVEY_TRY(covey_comm_validate(covey_buffer_comm(buffer), "buffer_settle"));
    COVEY_TRY(covey_comm_enter(covey_buffer_comm(buffer)));
    const covey_error earlier = *covey_error_current();
    return covey_error_keep(&earlier, covey_buffer_await(buffer, covey_deadline(patience)));
}

covey_status covey_buffer_deregister(covey_buffer *buffer)
{
    if (!buffer) {
        return COVEY_OK;
    }
    COVEY_TRY(covey_comm_validate(covey_buffer_comm(buffer), "buffer_deregister"));
    return covey_buffer_destroy(buffer);
}

covey_status covey_buffer_withdraw(covey_buffer *buffer, double timeout)
{
    if (!buffer) {
        return COVEY_OK;
    }
    uint64_t patience = 0;
    COVEY_TRY(covey_read_seconds("buffer_withdraw", "timeout", timeout, &patience));
    covey_comm *comm = covey_buffer_comm(buffer);
    COVEY_TRY(covey_comm_validate(comm, "buffer_withdraw"));
    if (covey_buffer_kind(buffer) != COVEY_MEMORY_GPU) {
        return covey_buffer_destroy(buffer);
    }
    const uint64_t deadline = covey_deadline(patience);
    covey_backlog *backlog = covey_buffer_begin_leaving(buffer);
    const covey_status status = backlog ? covey_gpu_backlog_await(comm, backlog, deadline) : covey_comm_enter(comm);
    if (status == COVEY_OK) {
        covey_buffer_end_leaving(buffer, deadline);
    }
    return status == COVEY_OK || status == COVEY_IN_PROGRESS ? status : covey_buffer_destroy(buffer);
}
