/* The built-in kernels: which there are, and how each is compiled. */
#ifndef COVEY_COLLECTIVE_GPU_CATALOGUE_H
#define COVEY_COLLECTIVE_GPU_CATALOGUE_H

#include "collective/gpu_model_kernels.h"
#include "collective/operation.h"
#include "cuda/jit.h"

typedef int covey_builtin;

#define COVEY_KERNEL_ENUM(suffix, ...) COVEY_KERNEL_##suffix,

/* After the general families comes one for each real type and op. A family of collectives has two kernels, which
 * are compiled apart so that a first call waits only for its own: add COVEY_KERNEL_LARGE for the second. */
enum {
    COVEY_KERNEL_ANY,
    COVEY_KERNEL_MESSAGES,
    COVEY_KERNEL_ONE_SIDED,
    COVEY_KERNEL_MULTICAST,
    COVEY_KERNEL_FERRY,
    COVEY_KERNEL_DOMAIN_CHECK,
    COVEY_MODEL_KERNELS(COVEY_KERNEL_ENUM) COVEY_KERNEL_FIRST_REDUCTION,
    COVEY_KERNEL_LARGE = COVEY_KERNEL_FIRST_REDUCTION + (COVEY_FLOAT64 + 1) * (COVEY_XOR + 1),
    COVEY_KERNEL_COUNT = 2 * COVEY_KERNEL_LARGE
};

/* The best family for a collective; COVEY_KERNEL_ANY for a message. */
covey_builtin covey_gpu_kernel_of(const covey_operation *operation);

/* The name of its family, and of its entry point. */
const char *covey_gpu_kernel_title(covey_builtin kernel);
const char *covey_gpu_kernel_entry(covey_builtin kernel);

/* As covey_jit_build. */
covey_status covey_gpu_kernel_build(const covey_settings *settings, covey_builtin kernel, int arch,
                                    const char *directory, covey_jit_image *image);

#endif
