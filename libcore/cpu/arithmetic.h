/* The ops, on vectors of accumulators. A bool's accumulator is all ones or all zeros. */
#ifndef COVEY_CPU_ARITHMETIC_H
#define COVEY_CPU_ARITHMETIC_H

#include "cpu/convert.h"

#define LANES(lanes, left, operator, right) ((vector)((lanes)(left) operator(lanes)(right)))
#define FLOAT_LANES(type, ...) ((type).size == 8 ? LANES(doubles, __VA_ARGS__) : LANES(floats, __VA_ARGS__))
#define INTEGER_LANES(family, type, ...)                  \
    ((type).size == 1   ? LANES(family##8s, __VA_ARGS__)  \
     : (type).size == 2 ? LANES(family##16s, __VA_ARGS__) \
     : (type).size == 4 ? LANES(family##32s, __VA_ARGS__) \
                        : LANES(family##64s, __VA_ARGS__))

FOLDED vector add(element type, vector left, vector right)
{
    return type.class == COVEY_CLASS_FLOAT ? FLOAT_LANES(type, left, +, right)
                                           : INTEGER_LANES(uint, type, left, +, right);
}

FOLDED vector multiply(element type, vector left, vector right)
{
    return type.class == COVEY_CLASS_FLOAT ? FLOAT_LANES(type, left, *, right)
                                           : INTEGER_LANES(uint, type, left, *, right);
}

FOLDED vector float_divide(element type, vector sum, int count)
{
    return type.size == 8 ? (vector)((doubles)sum / (double)count) : (vector)((floats)sum / (float)count);
}

/* Keeps each operand that is not the greater, and merges their bits. If neither is, they are equal, or zeros of which
 * the negative wins, or one is a NaN, which stays one. The maximum is the same with the signs turned. */
FOLDED vector float_extreme(element type, covey_op op, vector left, vector right)
{
    const vector sign = type.size == 8 ? vector_splat(UINT64_C(1) << 63, 8) : vector_splat(FLOAT32_SIGN, 4);
    const vector turn = op == COVEY_MAX ? sign : (vector){0};
    left ^= turn;
    right ^= turn;
    return ((left & ~FLOAT_LANES(type, left, >, right)) | (right & ~FLOAT_LANES(type, right, >, left))) ^ turn;
}

FOLDED vector integer_extreme(element type, covey_op op, vector left, vector right)
{
    const vector is_less = type.class == COVEY_CLASS_SIGNED ? INTEGER_LANES(int, type, left, <, right)
                                                            : INTEGER_LANES(uint, type, left, <, right);
    return op == COVEY_MIN ? vector_select(is_less, left, right) : vector_select(is_less, right, left);
}

FOLDED vector combine(element type, covey_op op, vector left, vector right)
{
    const bool is_bool = type.class == COVEY_CLASS_BOOLEAN;
    if (op == COVEY_XOR) {
        return left ^ right;
    }
    if (op == COVEY_AND || (is_bool && (op == COVEY_PRODUCT || op == COVEY_MIN))) {
        return left & right;
    }
    if (op == COVEY_OR || is_bool) {
        return left | right;
    }
    if (op == COVEY_MIN || op == COVEY_MAX) {
        return type.class == COVEY_CLASS_FLOAT ? float_extreme(type, op, left, right)
                                               : integer_extreme(type, op, left, right);
    }
    return op == COVEY_PRODUCT ? multiply(type, left, right) : add(type, left, right);
}

#endif
