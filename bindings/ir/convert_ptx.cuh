/* Conversions between float32 and the 16-bit floats, without the toolkit's headers. */
#ifndef COVEY_KERNELS_CONVERT_PTX_CUH
#define COVEY_KERNELS_CONVERT_PTX_CUH

static __device__ __forceinline__ float float16_to_float(unsigned short bits)
{
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}

/* Rounds to nearest even. The bits of a NaN are unspecified. */
static __device__ __forceinline__ unsigned short float_to_float16(float value)
{
    unsigned short bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
}

#if __CUDA_ARCH__ >= 800
#define COVEY_CONVERTS_BFLOAT16_PAIRS

/* Rounds to nearest even. A NaN gives 0x7fff. */
static __device__ __forceinline__ unsigned floats_to_bfloat16_pair(float low, float high)
{
    unsigned bits;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
    return bits;
}
#endif

#endif
