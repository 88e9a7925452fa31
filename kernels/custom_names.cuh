/* The names that a custom op's code finds declared. It may declare any of them anew. */
#ifndef COVEY_KERNELS_CUSTOM_NAMES_CUH
#define COVEY_KERNELS_CUSTOM_NAMES_CUH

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
