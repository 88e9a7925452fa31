#include "cuda/device.h"

#include <stdlib.h>
#include <unistd.h>

#include "base/log.h"
#include "base/os.h"
#include "cuda/identity.h"

/* Guards the list and the reference counts. A forked child never gets as far as taking it. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static covey_cuda_device *devices;

covey_status covey_cuda_enter_context(CUcontext context, covey_cuda_scope *scope)
{
    *scope = (covey_cuda_scope){0};
    CUcontext current = NULL;
    COVEY_TRY(COVEY_CUDA(cuCtxGetCurrent, &current));
    if (current != context) {
        COVEY_TRY(COVEY_CUDA(cuCtxPushCurrent, context));
        scope->pushed = true;
    }
    return COVEY_OK;
}

covey_status covey_cuda_enter_context_relaxed(CUcontext context, covey_cuda_scope *scope)
{
    COVEY_TRY(covey_cuda_enter_context(context, scope));
    scope->mode = CU_STREAM_CAPTURE_MODE_RELAXED;
    const covey_status status = COVEY_CUDA(cuThreadExchangeStreamCaptureMode, &scope->mode);
    if (status != COVEY_OK) {
        covey_cuda_leave(scope);
        *scope = (covey_cuda_scope){0};
        return status;
    }
    scope->relaxed = true;
    return COVEY_OK;
}

covey_status covey_cuda_enter(const covey_cuda_device *device, covey_cuda_scope *scope)
{
    return covey_cuda_enter_context(device->context, scope);
}

covey_status covey_cuda_enter_relaxed(const covey_cuda_device *device, covey_cuda_scope *scope)
{
    return covey_cuda_enter_context_relaxed(device->context, scope);
}

void covey_cuda_leave(const covey_cuda_scope *scope)
{
    if (scope->relaxed) {
        CUstreamCaptureMode mode = scope->mode;
        covey_cuda.cuThreadExchangeStreamCaptureMode(&mode);
    }
    if (scope->pushed) {
        CUcontext popped;
        covey_cuda.cuCtxPopCurrent(&popped);
    }
}

CUmemAllocationProp covey_cuda_shareable_properties(const covey_cuda_device *device)
{
    return (CUmemAllocationProp){.type = CU_MEM_ALLOCATION_TYPE_PINNED,
                                 .requestedHandleTypes = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR,
                                 .location = {CU_MEM_LOCATION_TYPE_DEVICE, device->handle}};
}

/* Some sandboxes and virtual GPUs claim the feature and then refuse it, so it is tried. */
static bool can_export(const covey_cuda_device *device)
{
    const CUmemAllocationProp properties = covey_cuda_shareable_properties(device);
    size_t granularity = 0;
    if (covey_cuda.cuMemGetAllocationGranularity(&granularity, &properties, CU_MEM_ALLOC_GRANULARITY_MINIMUM) !=
        CUDA_SUCCESS) {
        return false;
    }
    CUmemGenericAllocationHandle handle;
    CUresult result = covey_cuda.cuMemCreate(&handle, granularity, &properties, 0);
    if (result != CUDA_SUCCESS) {
        return result == CUDA_ERROR_OUT_OF_MEMORY;
    }
    int descriptor = -1;
    result = covey_cuda.cuMemExportToShareableHandle(&descriptor, handle, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 0);
    if (result == CUDA_SUCCESS) {
        close(descriptor);
    }
    covey_cuda.cuMemRelease(handle);
    return result == CUDA_SUCCESS;
}

static covey_status equip_in_context(covey_cuda_device *device)
{
    device->identity.context = (uintptr_t)device->context;
    device->identity.can_share = can_export(device);
    if (!device->identity.can_share) {
        covey_log(COVEY_LOG_INFO, "GPU %d cannot export memory as file descriptors", device->ordinal);
    }
    int least = 0;
    int greatest = 0;
    COVEY_TRY(COVEY_CUDA(cuCtxGetStreamPriorityRange, &least, &greatest));
    COVEY_TRY(COVEY_CUDA(cuStreamCreateWithPriority, &device->copy_stream, CU_STREAM_NON_BLOCKING, greatest));
    return COVEY_CUDA(cuMemHostAlloc, &device->bounce, COVEY_CUDA_BOUNCE_BYTES, 0);
}

static covey_status equip(covey_cuda_device *device)
{
    COVEY_TRY(covey_cuda_identify(device->ordinal, device->handle, &device->identity));
    covey_cuda_scope scope;
    COVEY_TRY(covey_cuda_enter_relaxed(device, &scope));
    const covey_status status = equip_in_context(device);
    covey_cuda_leave(&scope);
    return status;
}

static void destroy(covey_cuda_device *device)
{
    covey_cuda_scope scope;
    if ((device->copy_stream || device->bounce) && covey_cuda_enter_relaxed(device, &scope) == COVEY_OK) {
        if (device->copy_stream) {
            covey_cuda.cuStreamDestroy(device->copy_stream);
        }
        if (device->bounce) {
            covey_cuda.cuMemFreeHost(device->bounce);
        }
        covey_cuda_leave(&scope);
    }
    if (device->holds_primary) {
        covey_cuda.cuDevicePrimaryCtxRelease(device->handle);
    }
    pthread_mutex_destroy(&device->copy_lock);
    free(device);
}

covey_status covey_cuda_hold_context(CUdevice handle, CUcontext *context, bool *holds_primary)
{
    *holds_primary = false;
    if (!*context) {
        CUcontext current = NULL;
        CUdevice current_handle = 0;
        COVEY_TRY(COVEY_CUDA(cuCtxGetCurrent, &current));
        if (current && covey_cuda.cuCtxGetDevice(&current_handle) == CUDA_SUCCESS && current_handle == handle) {
            *context = current;
        }
    }
    if (*context) {
        unsigned flags = 0;
        int active = 0;
        COVEY_TRY(COVEY_CUDA(cuDevicePrimaryCtxGetState, handle, &flags, &active));
        if (!active) {
            return COVEY_OK;
        }
    }
    CUcontext primary = NULL;
    COVEY_TRY(COVEY_CUDA(cuDevicePrimaryCtxRetain, &primary, handle));
    if (*context && *context != primary) {
        return COVEY_CUDA(cuDevicePrimaryCtxRelease, handle);
    }
    *context = primary;
    *holds_primary = true;
    return COVEY_OK;
}

/* Gives the listed device that has the candidate's context, or else lists the candidate. */
static covey_status find_or_list(covey_cuda_device *candidate, covey_cuda_device **device)
{
    covey_cuda_device *found = devices;
    while (found && found->context != candidate->context) {
        found = found->next;
    }
    if (!found) {
        COVEY_TRY(equip(candidate));
        candidate->next = devices;
        devices = found = candidate;
    }
    found->references++;
    *device = found;
    return COVEY_OK;
}

covey_status covey_cuda_find_gpu(int ordinal, CUdevice *handle)
{
    int count = 0;
    COVEY_TRY(covey_gpu_count(&count));
    if (ordinal < 0 || ordinal >= count) {
        return covey_fail(COVEY_ERROR_ARGUMENT, "there is no GPU %d: this process sees %d, numbered from 0", ordinal,
                          count);
    }
    return COVEY_CUDA(cuDeviceGet, handle, ordinal);
}

covey_status covey_cuda_device_acquire(int ordinal, covey_cuda_device **device)
{
    *device = NULL;
    CUdevice handle = 0;
    COVEY_TRY(covey_cuda_find_gpu(ordinal, &handle));
    covey_cuda_device *candidate = calloc(1, sizeof *candidate);
    if (!candidate) {
        return covey_fail_memory();
    }
    candidate->ordinal = ordinal;
    candidate->handle = handle;
    pthread_mutex_init(&candidate->copy_lock, NULL);
    covey_status status = covey_cuda_hold_context(handle, &candidate->context, &candidate->holds_primary);
    if (status == COVEY_OK) {
        pthread_mutex_lock(&lock);
        status = find_or_list(candidate, device);
        pthread_mutex_unlock(&lock);
    }
    if (*device != candidate) {
        destroy(candidate);
    }
    return status;
}

void covey_cuda_device_retain(covey_cuda_device *device)
{
    pthread_mutex_lock(&lock);
    device->references++;
    pthread_mutex_unlock(&lock);
}

void covey_cuda_device_release(covey_cuda_device *device)
{
    if (!device || device->identity.process != covey_process_id()) {
        return;
    }
    pthread_mutex_lock(&lock);
    const bool last = --device->references == 0;
    if (last) {
        covey_cuda_device **link = &devices;
        while (*link != device) {
            link = &(*link)->next;
        }
        *link = device->next;
    }
    pthread_mutex_unlock(&lock);
    if (last) {
        destroy(device); /* outside the lock, since it waits for the context's kernels */
    }
}

covey_pointer_kind covey_cuda_pointer_kind(const void *pointer, int *ordinal)
{
    if (!pointer || !covey_cuda_is_present()) {
        return COVEY_POINTER_PAGEABLE;
    }
    unsigned type = 0;
    unsigned managed = 0;
    int owner = 0;
    CUpointer_attribute attributes[] = {CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_IS_MANAGED,
                                        CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL};
    void *values[] = {&type, &managed, &owner};
    if (covey_cuda.cuPointerGetAttributes(3, attributes, values, (uintptr_t)pointer) != CUDA_SUCCESS || type == 0) {
        return COVEY_POINTER_PAGEABLE;
    }
    if (type == CU_MEMORYTYPE_HOST && !managed) {
        return COVEY_POINTER_PINNED;
    }
    if (ordinal) {
        *ordinal = owner;
    }
    return managed ? COVEY_POINTER_MANAGED : COVEY_POINTER_DEVICE;
}
