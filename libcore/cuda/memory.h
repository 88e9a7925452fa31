/* GPU memory that other processes can map. Each function enters the device's context itself, relaxed. */
#ifndef COVEY_CUDA_MEMORY_H
#define COVEY_CUDA_MEMORY_H

#include "cuda/device.h"

/* Zeroed by the time it returns, and rounded up to the GPU's granularity. It waits for no other stream. */
covey_status covey_cuda_allocate(covey_cuda_device *device, size_t bytes, void **memory);

/* The same, for memory that is to be exported to the fabric. If the driver refuses that, only the export fails. */
covey_status covey_cuda_allocate_for_fabric(covey_cuda_device *device, size_t bytes, void **memory);

/* Peers that mapped the memory keep it alive, in this process too. Returns false if it is not from allocate. */
bool covey_cuda_free(void *memory);

/* Copies to or from GPU memory and waits for that copy alone: never for the default stream, or for a kernel. */
covey_status covey_cuda_write(covey_cuda_device *device, void *to, const void *from, size_t bytes);
covey_status covey_cuda_read(covey_cuda_device *device, void *to, const void *from, size_t bytes);

#define COVEY_CUDA_MAX_SEGMENTS 16

/* Plain data that describes a range of GPU memory to a peer. The segments' descriptors travel beside it. */
typedef struct covey_cuda_export {
    int32_t segment_count; /* how many descriptors there are; 0 for memory from cudaMalloc */
    uint64_t opaque[COVEY_CUDA_MAX_SEGMENTS + 20];
} covey_cuda_export;

/* Takes any GPU range: Covey's, cudaMalloc's, or cuMem segments. COVEY_ERROR_UNAVAILABLE, with the reason, means that
 * this memory cannot be shared. The descriptors are adopted and become the caller's. */
covey_status covey_cuda_export_range(covey_cuda_device *device, void *memory, size_t bytes, covey_cuda_export *exported,
                                     int descriptors[COVEY_CUDA_MAX_SEGMENTS]);

typedef struct covey_cuda_mapping covey_cuda_mapping;

/* Maps a peer's range for `device`. The peer may be in this process, and one allocation may be mapped many times.
 * The descriptors stay the caller's. */
covey_status covey_cuda_map(covey_cuda_device *device, const covey_cuda_export *exported, const int *descriptors,
                            covey_cuda_mapping **mapping, void **memory);
void covey_cuda_unmap(covey_cuda_mapping *mapping);

/* Plain data by which a GPU of the same NVLink domain, on any host, can map an allocation while its owner has it. */
typedef struct covey_cuda_fabric_export {
    CUmemFabricHandle handle;
    uint64_t bytes;
} covey_cuda_fabric_export;

/* `memory` is from covey_cuda_allocate_for_fabric. The mapping gives its first `bytes`, and keeps it alive. */
covey_status covey_cuda_export_to_fabric(const void *memory, covey_cuda_fabric_export *exported);
covey_status covey_cuda_map_from_fabric(covey_cuda_device *device, const covey_cuda_fabric_export *exported,
                                        size_t bytes, covey_cuda_mapping **mapping, void **memory);

/* Whether the pointer lies in a range that is mapped for another GPU than its owner. */
bool covey_cuda_is_mapped_across(const void *pointer);

/* A GPU that reaches such a pointer: `preferred`, if that does. The driver names only the owner, which may not. */
int covey_cuda_choose_gpu_for(const void *pointer, int preferred);

/* Pins page-aligned host memory, and gives the address at which the device sees it. */
covey_status covey_cuda_pin(covey_cuda_device *device, void *memory, size_t bytes, void **on_device);
void covey_cuda_unpin(covey_cuda_device *device, void *memory);

/* Zeroed, pinned host memory. Unlike cuMemHostAlloc's it outlives cudaDeviceReset, so threads of Covey's may poll it.
 */
covey_status covey_cuda_allocate_pinned(covey_cuda_device *device, size_t bytes, void **memory, CUdeviceptr *on_device);
void covey_cuda_free_pinned(covey_cuda_device *device, void *memory, size_t bytes);

#endif
