/* Pinned host memory. The driver pins a range once in a process, and ranks that are threads may each ask for it. */
#include <stdlib.h>

#include "base/error.h"
#include "cuda/allocation.h"

typedef struct pinned_range {
    struct pinned_range *next;
    covey_cuda_device *device; /* whose context pinned it, and must outlive the other users */
    void *memory;
    size_t bytes;
    int references;
} pinned_range;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pinned_range *ranges;

static pinned_range **link_to(const void *memory)
{
    pinned_range **link = &ranges;
    while (*link && (uintptr_t)memory - (uintptr_t)(*link)->memory >= (*link)->bytes) {
        link = &(*link)->next;
    }
    return link;
}

static covey_status pin_locked(covey_cuda_device *device, void *memory, size_t bytes, CUdeviceptr *address)
{
    pinned_range *range = *link_to(memory);
    if (range && bytes <= range->bytes - ((uintptr_t)memory - (uintptr_t)range->memory)) {
        COVEY_TRY(COVEY_CUDA(cuMemHostGetDevicePointer, address, memory, 0));
        range->references++;
        return COVEY_OK;
    }
    COVEY_TRY(COVEY_CUDA(cuMemHostRegister, memory, bytes, CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP));
    range = malloc(sizeof *range);
    const covey_status status = range ? COVEY_CUDA(cuMemHostGetDevicePointer, address, memory, 0) : covey_fail_memory();
    if (!range || status != COVEY_OK) {
        covey_cuda.cuMemHostUnregister(memory);
        free(range);
        return status;
    }
    covey_cuda_device_retain(device);
    *range = (pinned_range){.next = ranges, .device = device, .memory = memory, .bytes = bytes, .references = 1};
    ranges = range;
    return COVEY_OK;
}

covey_status covey_cuda_pin(covey_cuda_device *device, void *memory, size_t bytes, void **on_device)
{
    covey_cuda_scope scope;
    COVEY_TRY(covey_cuda_enter_relaxed(device, &scope));
    CUdeviceptr address = 0;
    pthread_mutex_lock(&lock);
    const covey_status status = pin_locked(device, memory, bytes, &address);
    pthread_mutex_unlock(&lock);
    covey_cuda_leave(&scope);
    *on_device = covey_cuda_pointer(address);
    return status;
}

void covey_cuda_unpin(covey_cuda_device *device, void *memory)
{
    (void)device;
    if (!covey_cuda_is_present()) {
        return;
    }
    pthread_mutex_lock(&lock);
    pinned_range **link = link_to(memory);
    pinned_range *range = *link;
    if (range && --range->references == 0) {
        *link = range->next;
        covey_cuda_scope scope;
        if (covey_cuda_enter_relaxed(range->device, &scope) == COVEY_OK) {
            covey_cuda.cuMemHostUnregister(range->memory);
            covey_cuda_leave(&scope);
        }
        covey_cuda_device_release(range->device);
        free(range);
    }
    pthread_mutex_unlock(&lock);
}
