/* Covey's own GPU memory, and copies to and from it. */
#include "cuda/allocation.h"

#include <stdlib.h>
#include <string.h>

#include "base/error.h"

struct covey_cuda_allocation {
    covey_cuda_allocation *next;
    covey_cuda_device *device;
    CUdeviceptr address;
    size_t bytes;
    uint64_t serial;
    int references;                      /* the owner's, and one for each mapping in this process */
    bool freed;                          /* by its owner */
    CUmemGenericAllocationHandle handle; /* if the device can share */
};

/* Guards the list, `references` and `freed`. It is never held across a driver call. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static covey_cuda_allocation *allocations;
static uint64_t last_serial;

covey_status covey_cuda_admit_to_range(const covey_cuda_device *device, CUdeviceptr address, size_t bytes)
{
    const CUmemAccessDesc access = {{CU_MEM_LOCATION_TYPE_DEVICE, device->handle}, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    return COVEY_CUDA(cuMemSetAccess, address, bytes, &access, 1);
}

covey_status covey_cuda_admit_to_context(const covey_cuda_device *device, CUcontext owner)
{
    if (owner == device->context) {
        return COVEY_OK;
    }
    const CUresult result = covey_cuda.cuCtxEnablePeerAccess(owner, 0);
    return result == CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED ? COVEY_OK
                                                            : covey_cuda_check("cuCtxEnablePeerAccess", result);
}

covey_status covey_cuda_allocation_admit(const covey_cuda_allocation *allocation, const covey_cuda_device *device)
{
    if (!allocation->device->identity.can_share) {
        return covey_cuda_admit_to_context(device, allocation->device->context);
    }
    if (allocation->device->handle == device->handle) {
        return COVEY_OK;
    }
    return covey_cuda_admit_to_range(device, allocation->address, allocation->bytes);
}

static covey_status create_shareable(covey_cuda_allocation *allocation)
{
    const CUmemAllocationProp properties = covey_cuda_shareable_properties(allocation->device);
    size_t granularity = 0;
    COVEY_TRY(COVEY_CUDA(cuMemGetAllocationGranularity, &granularity, &properties, CU_MEM_ALLOC_GRANULARITY_MINIMUM));
    const size_t bytes = allocation->bytes = (allocation->bytes + granularity - 1) / granularity * granularity;
    COVEY_TRY(COVEY_CUDA(cuMemCreate, &allocation->handle, bytes, &properties, 0));
    covey_status status = COVEY_CUDA(cuMemAddressReserve, &allocation->address, bytes, granularity, 0, 0);
    if (status != COVEY_OK) {
        goto release;
    }
    status = COVEY_CUDA(cuMemMap, allocation->address, bytes, 0, allocation->handle, 0);
    if (status != COVEY_OK) {
        goto unreserve;
    }
    status = covey_cuda_admit_to_range(allocation->device, allocation->address, bytes);
    if (status == COVEY_OK) {
        return COVEY_OK;
    }
    covey_cuda.cuMemUnmap(allocation->address, bytes);
unreserve:
    covey_cuda.cuMemAddressFree(allocation->address, bytes);
release:
    covey_cuda.cuMemRelease(allocation->handle);
    return status;
}

static void give_back(const covey_cuda_allocation *allocation)
{
    if (!allocation->device->identity.can_share) {
        covey_cuda.cuMemFree(allocation->address);
        return;
    }
    covey_cuda.cuMemUnmap(allocation->address, allocation->bytes);
    covey_cuda.cuMemAddressFree(allocation->address, allocation->bytes);
    covey_cuda.cuMemRelease(allocation->handle);
}

static covey_status create_zeroed(covey_cuda_allocation *allocation)
{
    covey_cuda_device *device = allocation->device;
    COVEY_TRY(device->identity.can_share ? create_shareable(allocation)
                                         : COVEY_CUDA(cuMemAlloc, &allocation->address, allocation->bytes));
    pthread_mutex_lock(&device->copy_lock);
    covey_status status = COVEY_CUDA(cuMemsetD8Async, allocation->address, 0, allocation->bytes, device->copy_stream);
    if (status == COVEY_OK) {
        status = COVEY_CUDA(cuStreamSynchronize, device->copy_stream);
    }
    pthread_mutex_unlock(&device->copy_lock);
    if (status != COVEY_OK) {
        give_back(allocation);
    }
    return status;
}

static covey_status fail_full(const covey_cuda_device *device, size_t bytes)
{
    return covey_fail(COVEY_ERROR_MEMORY, "GPU %d has no room for %zu more bytes; free some of its memory",
                      device->ordinal, bytes);
}

covey_status covey_cuda_allocate(covey_cuda_device *device, size_t bytes, void **memory)
{
    *memory = NULL;
    if (bytes > SIZE_MAX / 2) {
        return fail_full(device, bytes);
    }
    covey_cuda_allocation *allocation = malloc(sizeof *allocation);
    if (!allocation) {
        return covey_fail_memory();
    }
    *allocation = (covey_cuda_allocation){.device = device, .bytes = bytes ? bytes : 1, .references = 1};
    covey_cuda_scope scope;
    covey_status status = covey_cuda_enter_relaxed(device, &scope);
    if (status == COVEY_OK) {
        status = create_zeroed(allocation);
        covey_cuda_leave(&scope);
    }
    if (status != COVEY_OK) {
        free(allocation);
        return status == COVEY_ERROR_MEMORY ? fail_full(device, bytes) : status;
    }
    covey_cuda_device_retain(device);
    *memory = covey_cuda_pointer(allocation->address);
    pthread_mutex_lock(&lock);
    allocation->serial = ++last_serial;
    allocation->next = allocations;
    allocations = allocation;
    pthread_mutex_unlock(&lock);
    return COVEY_OK;
}

uint64_t covey_cuda_allocation_serial(const void *memory, size_t bytes)
{
    uint64_t serial = 0;
    pthread_mutex_lock(&lock);
    for (const covey_cuda_allocation *allocation = allocations; allocation && !serial; allocation = allocation->next) {
        const size_t offset = (uintptr_t)memory - allocation->address;
        if (offset < allocation->bytes && bytes <= allocation->bytes - offset) {
            serial = allocation->serial;
        }
    }
    pthread_mutex_unlock(&lock);
    return serial;
}

covey_cuda_allocation *covey_cuda_allocation_retain(uint64_t serial)
{
    pthread_mutex_lock(&lock);
    covey_cuda_allocation *allocation = allocations;
    while (allocation && allocation->serial != serial) {
        allocation = allocation->next;
    }
    if (allocation) {
        allocation->references++;
    }
    pthread_mutex_unlock(&lock);
    return allocation;
}

void covey_cuda_allocation_release(covey_cuda_allocation *allocation)
{
    pthread_mutex_lock(&lock);
    const bool last = --allocation->references == 0;
    if (last) {
        covey_cuda_allocation **link = &allocations;
        while (*link != allocation) {
            link = &(*link)->next;
        }
        *link = allocation->next;
    }
    pthread_mutex_unlock(&lock);
    if (!last) {
        return;
    }
    covey_cuda_scope scope;
    if (covey_cuda_enter_relaxed(allocation->device, &scope) == COVEY_OK) {
        give_back(allocation);
        covey_cuda_leave(&scope);
    }
    covey_cuda_device_release(allocation->device);
    free(allocation);
}

bool covey_cuda_free(void *memory)
{
    if (!covey_cuda_is_present()) {
        return false;
    }
    pthread_mutex_lock(&lock);
    covey_cuda_allocation *allocation = allocations;
    while (allocation && (allocation->address != (uintptr_t)memory || allocation->freed)) {
        allocation = allocation->next;
    }
    if (allocation) {
        allocation->freed = true;
    }
    pthread_mutex_unlock(&lock);
    if (!allocation) {
        return false;
    }
    covey_cuda_allocation_release(allocation);
    return true;
}

static covey_status copy_and_wait(const covey_cuda_device *device, void *to, const void *from, size_t bytes)
{
    COVEY_TRY(COVEY_CUDA(cuMemcpyAsync, (uintptr_t)to, (uintptr_t)from, bytes, device->copy_stream));
    return COVEY_CUDA(cuStreamSynchronize, device->copy_stream);
}

/* A copy that names pageable memory may wait for other streams, so every byte passes through pinned memory. */
static covey_status bounce(const covey_cuda_device *device, char *to, const char *from, size_t bytes, bool to_gpu)
{
    for (size_t done = 0; done < bytes; done += COVEY_CUDA_BOUNCE_BYTES) {
        const size_t step = bytes - done < COVEY_CUDA_BOUNCE_BYTES ? bytes - done : COVEY_CUDA_BOUNCE_BYTES;
        if (to_gpu) {
            memcpy(device->bounce, from + done, step);
            COVEY_TRY(copy_and_wait(device, to + done, device->bounce, step));
        } else {
            COVEY_TRY(copy_and_wait(device, device->bounce, from + done, step));
            memcpy(to + done, device->bounce, step);
        }
    }
    return COVEY_OK;
}

static covey_status copy(covey_cuda_device *device, void *to, const void *from, size_t bytes, bool to_gpu)
{
    covey_cuda_scope scope;
    COVEY_TRY(covey_cuda_enter_relaxed(device, &scope));
    pthread_mutex_lock(&device->copy_lock);
    const covey_status status = bounce(device, to, from, bytes, to_gpu);
    pthread_mutex_unlock(&device->copy_lock);
    covey_cuda_leave(&scope);
    return status;
}

covey_status covey_cuda_write(covey_cuda_device *device, void *to, const void *from, size_t bytes)
{
    return copy(device, to, from, bytes, true);
}

covey_status covey_cuda_read(covey_cuda_device *device, void *to, const void *from, size_t bytes)
{
    return copy(device, to, from, bytes, false);
}
