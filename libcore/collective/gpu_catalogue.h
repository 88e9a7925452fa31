/* The built-in kernels: which there are, and how each is compiled. */
#ifndef COVEY_COLLECTIVE_GPU_CATALOGUE_H
#define COVEY_COLLECTIVE_GPU_CATALOGUE_H

#include "collective/operation.h"
#include "cuda/jit.h"

typedef int covey_kernel;

/* After the two general kernels comes one for each real type and op. */
enum {
    COVEY_KERNEL_ANY,
    COVEY_KERNEL_MESSAGES,
    COVEY_KERNEL_FIRST_REDUCTION,
    COVEY_KERNEL_COUNT = COVEY_KERNEL_FIRST_REDUCTION + (COVEY_FLOAT64 + 1) * (COVEY_XOR + 1)
};

/* The best kernel for a collective; COVEY_KERNEL_ANY for a message. */
covey_kernel covey_gpu_kernel_of(const covey_operation *operation);

const char *covey_gpu_kernel_title(covey_kernel kernel);

covey_status covey_gpu_kernel_build(const covey_settings *settings, covey_kernel kernel, int arch,
                                    covey_jit_image *image);

#endif
