/* The names that a custom op's code finds declared. It may declare any of them anew. */
#ifndef COVEY_KERNELS_CUSTOM_NAMES_CUH
#define COVEY_KERNELS_CUSTOM_NAMES_CUH

/* NVRTC has none of the C library's headers. */
#ifndef INT32_MAX
#define INT8_MAX 127
#define INT16_MAX 32767
#define INT32_MAX 2147483647
#define INT64_MAX 9223372036854775807L
#define INT8_MIN (-INT8_MAX - 1)
#define INT16_MIN (-INT16_MAX - 1)
#define INT32_MIN (-INT32_MAX - 1)
#define INT64_MIN (-INT64_MAX - 1)
#define UINT8_MAX 255
#define UINT16_MAX 65535
#define UINT32_MAX 4294967295U
#define UINT64_MAX 18446744073709551615UL
#endif
#ifndef INFINITY
#define INFINITY __int_as_float(0x7f800000)
#define NAN __int_as_float(0x7fc00000)
#endif

namespace covey_custom
{

typedef signed char int8_t;
typedef unsigned char uint8_t;
typedef short int16_t;
typedef unsigned short uint16_t;
typedef int int32_t;
typedef unsigned uint32_t;
typedef long int64_t;
typedef unsigned long uint64_t;
typedef long ptrdiff_t, intptr_t;
typedef unsigned long size_t, uintptr_t;

template <class Real> struct covey_complex {
    Real real, imag;

    __device__ __forceinline__ covey_complex(Real real_part = 0, Real imag_part = 0) : real(real_part), imag(imag_part)
    {
    }

    template <class Other>
    __device__ __forceinline__ covey_complex(covey_complex<Other> other) : real(other.real), imag(other.imag)
    {
    }

    friend __device__ __forceinline__ covey_complex operator+(covey_complex a, covey_complex b)
    {
        return {a.real + b.real, a.imag + b.imag};
    }

    friend __device__ __forceinline__ covey_complex operator-(covey_complex a, covey_complex b)
    {
        return {a.real - b.real, a.imag - b.imag};
    }

    friend __device__ __forceinline__ covey_complex operator-(covey_complex a)
    {
        return {-a.real, -a.imag};
    }

    friend __device__ __forceinline__ covey_complex operator*(covey_complex a, covey_complex b)
    {
        return {a.real * b.real - a.imag * b.imag, a.real * b.imag + a.imag * b.real};
    }

    friend __device__ __forceinline__ covey_complex operator*(covey_complex a, Real b)
    {
        return {a.real * b, a.imag * b};
    }

    friend __device__ __forceinline__ covey_complex operator*(Real a, covey_complex b)
    {
        return b * a;
    }

    friend __device__ __forceinline__ covey_complex operator/(covey_complex a, Real b)
    {
        return {a.real / b, a.imag / b};
    }
};

} // namespace covey_custom

#endif
