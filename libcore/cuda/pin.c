/* Pinned host memory. The driver pins a range once in a process, and ranks that are threads may each ask for it. */
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/error.h"
#include "base/integer.h"
#include "base/os.h"
#include "cuda/allocation.h"

typedef struct pinned_range {
    struct pinned_range *next;
    covey_cuda_device *device; /* whose context pinned it, and must outlive the other users */
    void *memory;
    size_t bytes;
    int references; /* 0 while the driver unpins it */
} pinned_range;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t has_unpinned = PTHREAD_COND_INITIALIZER;
static pinned_range *ranges;

static pinned_range *range_of(const void *memory)
{
    pinned_range *range = ranges;
    while (range && (uintptr_t)memory - (uintptr_t)range->memory >= range->bytes) {
        range = range->next;
    }
    return range;
}

static covey_status pin_locked(covey_cuda_device *device, void *memory, size_t bytes, CUdeviceptr *address)
{
    pinned_range *range;
    while ((range = range_of(memory)) && range->references == 0) {
        pthread_cond_wait(&has_unpinned, &lock);
    }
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
    pinned_range *range = range_of(memory);
    const bool is_last = range && --range->references == 0;
    pthread_mutex_unlock(&lock);
    if (!is_last) {
        return;
    }
    /* Without the lock: the driver waits for kernels, which may wait for a rank that has yet to pin something else. */
    covey_cuda_scope scope;
    if (covey_cuda_enter_relaxed(range->device, &scope) == COVEY_OK) {
        covey_cuda.cuMemHostUnregister(range->memory);
        covey_cuda_leave(&scope);
    }
    pthread_mutex_lock(&lock);
    pinned_range **link = &ranges;
    while (*link != range) {
        link = &(*link)->next;
    }
    *link = range->next;
    pthread_cond_broadcast(&has_unpinned);
    pthread_mutex_unlock(&lock);
    covey_cuda_device_release(range->device);
    free(range);
}

/* In huge pages if it can, since a socket's copies and the GPU may both run through all of it. */
covey_status covey_cuda_allocate_pinned(covey_cuda_device *device, size_t bytes, void **memory, CUdeviceptr *on_device)
{
    covey_fork_block();
    void *pages = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (pages != MAP_FAILED) {
        madvise(pages, bytes, MADV_DONTFORK);
        madvise(pages, bytes, MADV_HUGEPAGE);
    }
    covey_fork_allow();
    if (pages == MAP_FAILED) {
        return covey_fail_memory();
    }
    void *address = NULL;
    const covey_status status =
        covey_cuda_pin(device, pages, covey_round_up(bytes, (size_t)sysconf(_SC_PAGESIZE)), &address);
    if (status != COVEY_OK) {
        munmap(pages, bytes);
        return status;
    }
    *memory = pages;
    *on_device = (uintptr_t)address;
    return COVEY_OK;
}

void covey_cuda_free_pinned(covey_cuda_device *device, void *memory, size_t bytes)
{
    covey_cuda_unpin(device, memory);
    munmap(memory, bytes);
}
