/* Regions: the ranges of a rank's memory that all its peers have mapped. Windows and registered buffers are regions. */
#ifndef COVEY_COMM_REGION_H
#define COVEY_COMM_REGION_H

#include "comm/comm.h"
#include "cuda/device.h"

extern const covey_module_ops covey_regions_module;

/* A reference names a byte of a rank's memory to its peers: the region's index above the offset. Indices are each
 * rank's own and run from 1 to COVEY_REGION_LIMIT - 1, so 0 is no reference. */
#define COVEY_REGION_OFFSET_BITS 52
#define COVEY_REGION_LIMIT 1024
#define COVEY_REGION_USER_COUNT 1000 /* the other indices are kept for the slabs of windows' signals */

/* The reference to `memory` if one region of that kind holds all `bytes`, or else 0. Takes nanoseconds, on any thread.
 */
uint64_t covey_region_find(const covey_comm *comm, const void *memory, size_t bytes, covey_memory kind);

/* Where that rank's reference lies in this process. `rank` may be this one. */
void *covey_region_resolve(const covey_comm *comm, int rank, uint64_t reference);

/* What regions need of the GPU engine, which lies above them. Any thread may call these. */
typedef struct covey_region_gpu {
    covey_cuda_device *device;
    /* Whether this rank and `rank` map each other's GPU memory; false while that rank has no GPU yet. */
    bool (*is_direct)(void *context, int rank);
    /* Tells kernels where that rank's region starts, this rank's own too, before any reference to it is given out. */
    covey_status (*mapped)(void *context, int rank, uint32_t index, void *memory);
    void *context;
} covey_region_gpu;

/* Called once, when this rank gets its GPU. The struct is copied. NULL undoes it, when the GPU engine closes: it waits
 * for callbacks in progress. */
void covey_region_set_gpu(covey_comm *comm, const covey_region_gpu *gpu);

#endif
