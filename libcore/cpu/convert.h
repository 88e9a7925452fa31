/* Between a vector of elements as they are stored, and the accumulators that they are combined in.
 *
 * A vector of 8- or 16-bit floats widens to four or two parts of float32. Part p holds the p-th element of each 32-bit
 * lane, which takes shifts and no shuffles; narrowing puts each element back where it came from.
 */
#ifndef COVEY_CPU_CONVERT_H
#define COVEY_CPU_CONVERT_H

#include "base/type_table.h"
#include "covey.h"
#include "cpu/vector.h"

/* A row of the type table. */
typedef struct element {
    covey_type type;
    int size;
    enum covey_type_class class;
    uint64_t nan;
} element;

#define FLOAT32_SIGN 0x80000000U
#define FLOAT32_INFINITY 0x7f800000U
#define FLOAT32_NAN 0x7fc00000U

FOLDED int part_count(element type)
{
    return type.class == COVEY_CLASS_FLOAT && type.size < 4 ? 4 / type.size : 1;
}

/* The layout of float16 or a float8. */
typedef struct small_float {
    int bits;
    int mantissa_bits;
    int bias;
    int overflow; /* the first magnitude that is not finite */
} small_float;

FOLDED small_float small_float_of(covey_type type)
{
    switch (type) {
    case COVEY_FLOAT8_E4M3:
        return (small_float){8, 3, 7, 0x7f};
    case COVEY_FLOAT8_E5M2:
        return (small_float){8, 2, 15, 0x7c};
    default:
        return (small_float){16, 10, 15, 0x7c00};
    }
}

FOLDED vector float32_is_nan(vector value)
{
    return (vector)((floats)value != (floats)value); /* NOLINT(misc-redundant-expression) */
}

FOLDED vector float64_is_nan(vector value)
{
    return (vector)((doubles)value != (doubles)value); /* NOLINT(misc-redundant-expression) */
}

FOLDED vector power_of_two(int exponent)
{
    return vector_splat((uint32_t)(127 + exponent) << 23, 4);
}

/* Takes the low bits of each lane. No float32 subnormal arises on the way, since those are slow. */
FOLDED vector small_float_widen(small_float layout, vector lanes)
{
    const int32s magnitude = (int32s)lanes & ((1 << (layout.bits - 1)) - 1);
    const vector normal = (vector)((magnitude << (23 - layout.mantissa_bits)) + ((127 - layout.bias) << 23));
    const floats unit = (floats)power_of_two(1 - layout.bias - layout.mantissa_bits);
    const vector subnormal = (vector)(__builtin_convertvector(magnitude, floats) * unit);
    const vector finite = vector_select((vector)(magnitude < (1 << layout.mantissa_bits)), subnormal, normal);
    const vector special = (vector)(magnitude >= layout.overflow) & FLOAT32_INFINITY;
    return finite | special | ((lanes << (32 - layout.bits)) & FLOAT32_SIGN);
}

FOLDED vector small_float_narrow(small_float layout, uint32_t nan, vector wide)
{
    const int dropped = 23 - layout.mantissa_bits;
    const vector magnitude = wide & ~FLOAT32_SIGN;
    const vector rounded = magnitude + ((1U << (dropped - 1)) - 1) + ((magnitude >> dropped) & 1);
    const vector normal = (rounded >> dropped) - ((uint32_t)(127 - layout.bias) << layout.mantissa_bits);

    /* The last place of `anchor` is the smallest subnormal, so the addition does the rounding. */
    const vector anchor = power_of_two(24 - layout.bias - layout.mantissa_bits);
    const vector subnormal = (vector)((floats)magnitude + (floats)anchor) - anchor;

    const vector is_small = (vector)((int32s)magnitude < (int32s)power_of_two(1 - layout.bias));
    const vector unbounded = vector_select(is_small, subnormal, normal);
    const vector overflows = (vector)((int32s)unbounded >= layout.overflow);
    const vector bounded = vector_select(overflows, vector_splat((uint64_t)layout.overflow, 4), unbounded);
    const vector sign = (wide & FLOAT32_SIGN) >> (32 - layout.bits);
    const vector is_nan = (uint32_t)layout.overflow == nan ? overflows : float32_is_nan(wide);
    return vector_select(is_nan, vector_splat(nan, 4), bounded | sign);
}

FOLDED vector float32_canonical(vector value)
{
    return vector_select(float32_is_nan(value), vector_splat(FLOAT32_NAN, 4), value);
}

/* Rounds in 16-bit lanes, where one instruction serves both parts. A NaN shows in its high half, since it either came
 * from a bfloat16 or is quiet. */
FOLDED vector bfloat16_narrow(uint64_t nan, vector even, vector odd)
{
    const uint16s high = (uint16s)((even >> 16) | (odd & 0xffff0000U));
    const uint16s low = (uint16s)((even & 0xffffU) | (odd << 16));
    const int16s rounds_up = (int16s)((low | (high & 1)) ^ 0x8000) > 0;
    const vector is_nan = (vector)((int16s)(high & 0x7fff) > (int16_t)(FLOAT32_INFINITY >> 16));
    return vector_select(is_nan, vector_splat(nan, 2), (vector)(high - (uint16s)rounds_up));
}

FOLDED vector widen(element type, vector packed, int part)
{
    if (type.class == COVEY_CLASS_BOOLEAN) {
        return (vector)((uint8s)packed != 0);
    }
    if (part_count(type) == 1) {
        return packed;
    }
    if (type.type == COVEY_BFLOAT16) {
        return part ? packed & 0xffff0000U : packed << 16;
    }
#if VECTOR_HAS_FLOAT16
    if (type.type == COVEY_FLOAT16) {
        return vector_from_float16(packed, part);
    }
#endif
    return small_float_widen(small_float_of(type.type), packed >> (8 * type.size * part));
}

FOLDED vector narrow(element type, const vector *parts)
{
    if (type.class == COVEY_CLASS_BOOLEAN) {
        return parts[0] & vector_splat(1, 1);
    }
    if (type.class != COVEY_CLASS_FLOAT) {
        return parts[0];
    }
    if (type.type == COVEY_FLOAT64) {
        return vector_select(float64_is_nan(parts[0]), vector_splat(type.nan, 8), parts[0]);
    }
    if (type.type == COVEY_FLOAT32) {
        return float32_canonical(parts[0]);
    }
    if (type.type == COVEY_BFLOAT16) {
        return bfloat16_narrow(type.nan, parts[0], parts[1]);
    }
#if VECTOR_HAS_FLOAT16
    if (type.type == COVEY_FLOAT16) {
        return vector_to_float16(float32_canonical(parts[0]), float32_canonical(parts[1]));
    }
#endif
    vector packed = {0};
    for (int part = 0; part < part_count(type); part++) {
        packed |= small_float_narrow(small_float_of(type.type), (uint32_t)type.nan, parts[part])
                  << (8 * type.size * part);
    }
    return packed;
}

#endif
