/* The caller's kernel, as it has been built for each architecture and loaded into each context so far. */
#ifndef COVEY_API_KERNEL_H
#define COVEY_API_KERNEL_H

#include <stdatomic.h>

#include "collective/gpu_store.h"
#include "cuda/program.h"

/* Only `occupancy` ever changes. */
typedef struct covey_kernel_instance {
    struct covey_kernel_instance *next;
    covey_cuda_device *device;
    const covey_binary *binary;
    covey_gpu_stored *stored;
    unsigned most_threads, most_shared_bytes; /* of a block */
    _Atomic uint64_t occupancy;               /* the last answer, with its question */
} covey_kernel_instance;

const covey_program *covey_kernel_program(const covey_kernel *kernel);
const char *covey_kernel_title(const covey_kernel *kernel);
uint64_t covey_kernel_title_hash(const covey_kernel *kernel);

/* These two take no lock once they have succeeded. What they give lives as long as the kernel. */
covey_status covey_kernel_binary(covey_kernel *kernel, int arch, const covey_binary **binary);
covey_status covey_kernel_instance_for(covey_kernel *kernel, covey_cuda_device *device,
                                       covey_kernel_instance **instance);

/* The context that a launch on that GPU would use now. Release `*acquired`, which is NULL if the kernel holds it. */
covey_status covey_kernel_find_device(covey_kernel *kernel, int ordinal, covey_cuda_device **device,
                                      covey_cuda_device **acquired);

/* How many such blocks one multiprocessor holds. The two sizes are within the instance's limits. */
covey_status covey_kernel_occupancy(covey_kernel_instance *instance, unsigned threads, unsigned shared_bytes,
                                    unsigned *blocks);

#endif
