/* Conversions between float32 and float16, without the toolkit's headers. */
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

#endif
