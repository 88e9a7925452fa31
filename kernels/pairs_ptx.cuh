/* Instructions that work on two narrow floats at once. All round to nearest even, and keep subnormals. The bits of a
 * NaN are unspecified. */
#ifndef COVEY_KERNELS_PAIRS_PTX_CUH
#define COVEY_KERNELS_PAIRS_PTX_CUH

static __device__ __forceinline__ unsigned add_float16_pairs(unsigned a, unsigned b)
{
    unsigned sum;
    asm("add.rn.f16x2 %0, %1, %2;" : "=r"(sum) : "r"(a), "r"(b));
    return sum;
}

#if __CUDA_ARCH__ >= 900
#define COVEY_ADDS_BFLOAT16_PAIRS

static __device__ __forceinline__ unsigned add_bfloat16_pairs(unsigned a, unsigned b)
{
    unsigned sum;
    asm("add.rn.bf16x2 %0, %1, %2;" : "=r"(sum) : "r"(a), "r"(b));
    return sum;
}

#define COVEY_SATURATES_FLOAT8_PAIRS

/* What is too large, infinity too, gives the largest finite value of its sign. */
static __device__ __forceinline__ unsigned saturate_to_e4m3_pair(float low, float high)
{
    unsigned short bits;
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(bits) : "f"(high), "f"(low));
    return bits;
}

/* Exact. */
static __device__ __forceinline__ unsigned e4m3_pair_to_float16_pair(unsigned short bits)
{
    unsigned halves;
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(bits));
    return halves;
}

static __device__ __forceinline__ unsigned saturate_to_e5m2_pair(float low, float high)
{
    unsigned short bits;
    asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(bits) : "f"(high), "f"(low));
    return bits;
}
#endif

#endif
