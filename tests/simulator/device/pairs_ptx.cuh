/* Stands in for kernels/pairs_ptx.cuh, as on a GPU that has only the oldest of its instructions. */
#ifndef COVEY_KERNELS_PAIRS_PTX_CUH
#define COVEY_KERNELS_PAIRS_PTX_CUH

#include "convert_ptx.cuh"

static inline unsigned add_float16_pairs(unsigned a, unsigned b)
{
    const unsigned low = float_to_float16(float16_to_float(a & 0xffff) + float16_to_float(b & 0xffff));
    const unsigned high = float_to_float16(float16_to_float(a >> 16) + float16_to_float(b >> 16));
    return high << 16 | low;
}

#endif
