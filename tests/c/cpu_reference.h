/* covey_op's definition, one element at a time, sharing no code or trick with the library's loops. */
#ifndef COVEY_TESTS_CPU_REFERENCE_H
#define COVEY_TESTS_CPU_REFERENCE_H

#include <math.h>

#include "base/type_table.h"
#include "check.h"
#include "cpu/reduce.h"

typedef struct type_row {
    covey_type type;
    const char *name;
    size_t size;
    int class;
    uint64_t nan;
} type_row;

#define TYPE_ROW(value, TYPE, name, size, CLASS, nan) {COVEY_##TYPE, #name, size, COVEY_CLASS_##CLASS, nan},
static const type_row type_rows[] = {COVEY_REAL_TYPES(TYPE_ROW)};
#define TYPE_ROWS (sizeof type_rows / sizeof *type_rows)

static inline uint64_t element_get(const type_row *row, const void *array, size_t index)
{
    uint64_t bits = 0;
    memcpy(&bits, (const char *)array + index * row->size, row->size);
    return bits;
}

static inline void element_set(const type_row *row, void *array, size_t index, uint64_t bits)
{
    memcpy((char *)array + index * row->size, &bits, row->size);
}

static inline int mantissa_bits(const type_row *row)
{
    static const int bits[] = {[COVEY_FLOAT8_E4M3] = 3, [COVEY_FLOAT8_E5M2] = 2, [COVEY_FLOAT16] = 10,
                               [COVEY_BFLOAT16] = 7,    [COVEY_FLOAT32] = 23,    [COVEY_FLOAT64] = 52};
    return bits[row->type];
}

static inline uint64_t sign_bit(const type_row *row)
{
    return UINT64_C(1) << (8 * row->size - 1);
}

static inline int exponent_bias(const type_row *row)
{
    return (int)((sign_bit(row) >> mantissa_bits(row)) / 2) - 1;
}

static inline uint64_t first_not_finite(const type_row *row)
{
    return sign_bit(row) - (row->type == COVEY_FLOAT8_E4M3 ? 1 : UINT64_C(1) << mantissa_bits(row));
}

static inline double decode(const type_row *row, uint64_t bits)
{
    const uint64_t magnitude = bits & (sign_bit(row) - 1);
    const double sign = bits & sign_bit(row) ? -1 : 1;
    if (magnitude >= first_not_finite(row)) {
        return magnitude == first_not_finite(row) && row->type != COVEY_FLOAT8_E4M3 ? sign * INFINITY : NAN;
    }
    const uint64_t one = UINT64_C(1) << mantissa_bits(row);
    const int exponent = (int)(magnitude / one);
    const double significand = (double)(magnitude % one + (exponent ? one : 0));
    return sign * ldexp(significand, (exponent ? exponent : 1) - exponent_bias(row) - mantissa_bits(row));
}

static inline uint64_t encode(const type_row *row, double value)
{
    if (isnan(value)) {
        return row->nan;
    }
    uint64_t magnitude = isinf(value) ? first_not_finite(row) : 0;
    if (isfinite(value) && value != 0) {
        const int least = 1 - exponent_bias(row);
        const int exponent = ilogb(value) > least ? ilogb(value) : least;
        const double steps = nearbyint(ldexp(fabs(value), mantissa_bits(row) - exponent));
        magnitude = ((uint64_t)(exponent - least) << mantissa_bits(row)) + (uint64_t)steps;
    }
    if (magnitude >= first_not_finite(row)) {
        if (row->type == COVEY_FLOAT8_E4M3) {
            return row->nan;
        }
        magnitude = first_not_finite(row);
    }
    return magnitude | (signbit(value) ? sign_bit(row) : 0);
}

/* A double has over twice a float's digits, so rounding its +, * or / to float equals the operation on floats. */
static inline double accumulate(const type_row *row, double value)
{
    return row->size == 8 ? value : (double)(float)value;
}

static inline double float_step(covey_op op, double left, double right)
{
    if (op != COVEY_MIN && op != COVEY_MAX) {
        return op == COVEY_PRODUCT ? left * right : left + right;
    }
    if (isnan(left) || isnan(right)) {
        return NAN;
    }
    const bool is_less = left < right || (left == right && signbit(left));
    return is_less == (op == COVEY_MIN) ? left : right;
}

static inline uint64_t float_reference(const type_row *row, covey_op op, const covey_reduction *job, size_t index)
{
    double result = 0;
    for (int input = 0; input < job->input_count; input++) {
        double value = decode(row, element_get(row, job->inputs[input], index));
        if (op == COVEY_PREMUL_SUM) {
            value = accumulate(row, value * decode(row, element_get(row, &job->scalars[input], 0)));
        }
        result = input ? accumulate(row, float_step(op, result, value)) : value;
    }
    return encode(row, op == COVEY_AVG ? accumulate(row, result / job->input_count) : result);
}

static inline uint64_t integer_step(const type_row *row, covey_op op, uint64_t left, uint64_t right)
{
    const bool is_less = row->class == COVEY_CLASS_SIGNED ? (int64_t)left < (int64_t)right : left < right;
    switch (op) {
    case COVEY_PRODUCT:
        return left * right;
    case COVEY_MIN:
        return is_less ? left : right;
    case COVEY_MAX:
        return is_less ? right : left;
    case COVEY_AND:
        return left & right;
    case COVEY_OR:
        return left | right;
    case COVEY_XOR:
        return left ^ right;
    default:
        return row->class == COVEY_CLASS_BOOLEAN ? left || right : left + right;
    }
}

static inline uint64_t integer_reference(const type_row *row, covey_op op, const covey_reduction *job, size_t index)
{
    const bool is_signed = row->class == COVEY_CLASS_SIGNED;
    uint64_t result = 0;
    for (int input = 0; input < job->input_count; input++) {
        uint64_t value = element_get(row, job->inputs[input], index);
        if (row->class == COVEY_CLASS_BOOLEAN) {
            value = value != 0;
        } else if (is_signed && (value & sign_bit(row))) {
            value |= ~(sign_bit(row) - 1);
        }
        value *= op == COVEY_PREMUL_SUM ? job->scalars[input] : 1;
        result = input ? integer_step(row, op, result, value) : value;
    }
    if (op == COVEY_AVG) {
        result = is_signed ? (uint64_t)((int64_t)result / job->input_count) : result / (uint64_t)job->input_count;
    }
    return element_get(row, &result, 0);
}

static inline void reference_reduce(const type_row *row, covey_op op, const covey_reduction *job, void *expected)
{
    for (size_t i = 0; i < job->count; i++) {
        element_set(row, expected, i,
                    row->class == COVEY_CLASS_FLOAT ? float_reference(row, op, job, i)
                                                    : integer_reference(row, op, job, i));
    }
}

#endif
