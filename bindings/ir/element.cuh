/* The arithmetic of one element, as covey_op defines it. Type and op are plain arguments, so that one definition serves
 * both the kernels that are compiled for a pair, where they fold away, and the kernel that takes any. */
#ifndef COVEY_ELEMENT_CUH
#define COVEY_ELEMENT_CUH

#include "convert_ptx.cuh"
#include "packet.cuh"
#include "type_table.h"

#define COVEY_NAME_TYPE(value, suffix, name, bytes, group, nan) TYPE_##suffix = value,
#define COVEY_NAME_OP(value, suffix, name, groups) OP_##suffix = value,
enum { COVEY_REAL_TYPES(COVEY_NAME_TYPE) };
enum { COVEY_OPS(COVEY_NAME_OP) };

#define COVEY_TYPE_BYTES(value, suffix, name, bytes, group, nan) type == value ? bytes:
#define COVEY_TYPE_CLASS(value, suffix, name, bytes, group, nan) type == value ? COVEY_CLASS_##group:
#define COVEY_TYPE_NAN(value, suffix, name, bytes, group, nan) type == value ? nan:

__device__ constexpr unsigned bytes_of(int type)
{
    return COVEY_REAL_TYPES(COVEY_TYPE_BYTES) 0;
}

__device__ constexpr int class_of(int type)
{
    return COVEY_REAL_TYPES(COVEY_TYPE_CLASS) 0;
}

__device__ constexpr u64 nan_of(int type)
{
    return COVEY_REAL_TYPES(COVEY_TYPE_NAN) 0;
}

/* ---- Floats of up to 32 bits, which accumulate in float32 ---- */

__device__ __forceinline__ void decode(int type, u64 bits, float &value)
{
    const unsigned low = static_cast<unsigned>(bits);
    if (type == TYPE_FLOAT8_E4M3) {
        /* As a float16, whose exponent has a bias that is larger by 8. */
        const unsigned half = (low & 0x7f) == 0x7f ? 0x7e00 : (low & 0x80) << 8 | (low & 0x7f) << 7;
        value = __fmul_rn(float16_to_float(static_cast<unsigned short>(half)), 256.0f);
    } else if (type == TYPE_FLOAT8_E5M2 || type == TYPE_FLOAT16) {
        value = float16_to_float(static_cast<unsigned short>(type == TYPE_FLOAT16 ? low : low << 8));
    } else {
        value = __uint_as_float(type == TYPE_BFLOAT16 ? low << 16 : low);
    }
}

__device__ __forceinline__ unsigned shift_to_nearest_even(unsigned bits, int shift)
{
    return (bits + (1u << (shift - 1)) - 1 + (bits >> shift & 1)) >> shift;
}

/* The code of a magnitude in a format with that mantissa and bias, and with no upper end. */
__device__ __forceinline__ unsigned float8_code(float magnitude, int mantissa, int bias)
{
    const unsigned bits = __float_as_uint(magnitude);
    if (bits >= static_cast<unsigned>(128 - bias) << 23) {
        return shift_to_nearest_even(bits, 23 - mantissa) - ((127 - bias) << mantissa);
    }
    /* Adding a number whose last place is the least subnormal rounds to a count of those. */
    const unsigned carrier = static_cast<unsigned>(151 - bias - mantissa) << 23;
    return __float_as_uint(__fadd_rn(magnitude, __uint_as_float(carrier))) - carrier;
}

__device__ __forceinline__ u64 encode(int type, float value)
{
    const unsigned bits = __float_as_uint(value);
    const float magnitude = __uint_as_float(bits & 0x7fffffff);
    const unsigned nan = static_cast<unsigned>(nan_of(type));
    unsigned code = bits;
    if (type == TYPE_FLOAT8_E4M3) {
        code = float8_code(magnitude, 3, 7);
        code = code >= nan ? nan : code | (bits >> 24 & 0x80);
    } else if (type == TYPE_FLOAT8_E5M2) {
        code = min(float8_code(magnitude, 2, 15), 0x7cu) | (bits >> 24 & 0x80);
    } else if (type == TYPE_FLOAT16) {
        code = float_to_float16(value);
    } else if (type == TYPE_BFLOAT16) {
        code = shift_to_nearest_even(bits, 16);
    }
    return value != value ? nan : code;
}

/* ---- float64 ---- */

__device__ __forceinline__ void decode(int, u64 bits, double &value)
{
    value = __longlong_as_double(static_cast<long long>(bits));
}

__device__ __forceinline__ u64 encode(int, double value)
{
    return value != value ? nan_of(TYPE_FLOAT64) : static_cast<u64>(__double_as_longlong(value));
}

/* ---- Both kinds of float ---- */

#define COVEY_FLOAT_ARITHMETIC(Float, letter, sign_of)                         \
    __device__ __forceinline__ Float multiply(Float a, Float b)                \
    {                                                                          \
        return __##letter##mul_rn(a, b);                                       \
    }                                                                          \
    __device__ __forceinline__ Float divide(Float a, int count)                \
    {                                                                          \
        return __##letter##div_rn(a, static_cast<Float>(count));               \
    }                                                                          \
    __device__ __forceinline__ Float combine(int, int op, Float a, Float b)    \
    {                                                                          \
        if (op == OP_MIN || op == OP_MAX) {                                    \
            const bool a_is_lower = a == b ? sign_of(a) < 0 : a < b;           \
            return a != a || (b == b && a_is_lower == (op == OP_MIN)) ? a : b; \
        }                                                                      \
        return op == OP_PRODUCT ? multiply(a, b) : __##letter##add_rn(a, b);   \
    }

COVEY_FLOAT_ARITHMETIC(float, f, __float_as_int)
COVEY_FLOAT_ARITHMETIC(double, d, __double_as_longlong)

/* ---- Integers and bool, which accumulate in an integer of their sign that is at least as wide ---- */

template <class Integer> __device__ __forceinline__ void decode(int type, u64 bits, Integer &value)
{
    const unsigned spare = 8 * (sizeof(Integer) - bytes_of(type));
    value = static_cast<Integer>(bits << spare) >> spare;
    if (type == TYPE_BOOL) {
        value = value != 0;
    }
}

template <class Integer> __device__ __forceinline__ u64 encode(int type, Integer value)
{
    const unsigned spare = 64 - 8 * bytes_of(type);
    return static_cast<u64>(value) << spare >> spare;
}

template <class Integer> __device__ __forceinline__ Integer multiply(Integer a, Integer b)
{
    return static_cast<Integer>(static_cast<u64>(a) * static_cast<u64>(b));
}

template <class Integer> __device__ __forceinline__ Integer divide(Integer a, int count)
{
    return a / static_cast<Integer>(count);
}

template <class Integer> __device__ __forceinline__ Integer combine(int type, int op, Integer a, Integer b)
{
    switch (op) {
    case OP_PRODUCT:
        return multiply(a, b);
    case OP_MIN:
        return a < b ? a : b;
    case OP_MAX:
        return a < b ? b : a;
    case OP_AND:
        return a & b;
    case OP_OR:
        return a | b;
    case OP_XOR:
        return a ^ b;
    default:
        return type == TYPE_BOOL ? a | b : static_cast<Integer>(static_cast<u64>(a) + static_cast<u64>(b));
    }
}

/* ---- A reduction, one rank at a time ---- */

template <class Sum>
__device__ __forceinline__ Sum accumulate(int type, int op, bool first, Sum sum, u64 bits, u64 scalar_bits)
{
    Sum value;
    decode(type, bits, value);
    if (op == OP_PREMUL_SUM) {
        Sum scalar;
        decode(type, scalar_bits, scalar);
        value = multiply(value, scalar);
    }
    return first ? value : combine(type, op, sum, value);
}

template <class Sum> __device__ __forceinline__ Sum outcome(int op, Sum sum, int ranks)
{
    return op == OP_AVG ? divide(sum, ranks) : sum;
}

template <class Sum> __device__ __forceinline__ u64 conclude(int type, int op, Sum sum, int ranks)
{
    return encode(type, outcome(op, sum, ranks));
}

#endif
