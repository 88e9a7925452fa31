/* Reductions and copies on host memory, with the widest instructions that the processor has. */
#ifndef COVEY_CPU_REDUCE_H
#define COVEY_CPU_REDUCE_H

#include <stdbool.h>

#include "base/settings.h"
#include "covey.h"

/* Every output gets the reduction of all inputs, in their order, as covey_op defines it. Pointers are aligned to the
 * element only, and nothing outside the buffers is touched. An output may be exactly one of the inputs. */
typedef struct covey_reduction {
    const void *const *inputs;
    int input_count; /* at least 1; COVEY_AVG divides by it */
    void *const *outputs;
    int output_count;
    size_t count;            /* elements */
    const uint64_t *scalars; /* for COVEY_PREMUL_SUM: one element for each input, in the low bytes */
    uint32_t streamed; /* bit i: outputs[i] is not read soon, so it may bypass the cache; bit 31 covers the rest */
} covey_reduction;

/* Stores that bypassed the cache are fenced before it returns. */
typedef void (*covey_reducer)(const covey_reduction *reduction);

/* The widest level that this processor has and that `limit` allows; never COVEY_SIMD_AUTO. */
covey_simd covey_cpu_simd(covey_simd limit);

/* A table look-up. `type` is not complex, `op` supports it, and `simd` comes from covey_cpu_simd. */
covey_reducer covey_cpu_reducer(covey_simd simd, covey_type type, covey_op op);

/* Between stored elements and what a custom op's functions see. `type` is a float of fewer than 32 bits, seen as
 * float32, or bool, seen as 0 or 1. A NaN becomes the canonical one, unless it is a bfloat16 that is widened. The float
 * mode must be IEEE's. If it `shuffles`, which is faster, the wide elements lie in an order that depends only on
 * `simd`, `type` and `count`. */
void covey_cpu_widen(covey_simd simd, covey_type type, bool shuffles, void *output, const void *input, size_t count);
void covey_cpu_narrow(covey_simd simd, covey_type type, bool shuffles, void *output, const void *input, size_t count);

/* Replaces each NaN in an array of float32 or float64 by the canonical one, and passes over any other type. */
void covey_cpu_make_canonical(covey_simd simd, covey_type type, void *elements, size_t count);

/* memcpy for an output that is not read soon. It bypasses the cache, and is fenced before it returns. */
void covey_cpu_copy_streaming(covey_simd simd, void *output, const void *input, size_t bytes);

#endif
