/* Narrow transport's task, a block at a time.
 *
 * A block is four *rows* of 32 values. In float32 they follow each other. In bfloat16, the two halves of 32 words are
 * two rows, and in 8 bits the four bytes of 32 words are four. So nothing is shuffled, and the order of packed elements
 * does not depend on the width of a vector.
 */
#ifndef COVEY_CPU_NARROW_LOOPS_H
#define COVEY_CPU_NARROW_LOOPS_H

#include "cpu/convert.h"
#include "cpu/float_mode.h"
#include "cpu/narrow.h"

enum { BLOCK_ROWS = 4, BLOCK_ROW_BYTES = 128, BLOCK_COLUMNS = BLOCK_ROW_BYTES / VECTOR_BYTES };

#define BFLOAT16_NAN 0x7fc0U
#define UNROLLED _Pragma("GCC unroll 4")

/* One vector of each row. */
typedef struct block_column {
    vector rows[BLOCK_ROWS];
} block_column;

FOLDED vector larger_integers(vector a, vector b)
{
#if VECTOR_BYTES == 64
    return (vector)_mm512_max_epi32((__m512i)a, (__m512i)b);
#elif VECTOR_BYTES == 32
    return (vector)_mm256_max_epi32((__m256i)a, (__m256i)b);
#else
    return vector_select((vector)((int32s)a > (int32s)b), a, b);
#endif
}

FOLDED vector smaller_integers(vector a, vector b)
{
#if VECTOR_BYTES == 64
    return (vector)_mm512_min_epi32((__m512i)a, (__m512i)b);
#elif VECTOR_BYTES == 32
    return (vector)_mm256_min_epi32((__m256i)a, (__m256i)b);
#else
    return vector_select((vector)((int32s)a < (int32s)b), a, b);
#endif
}

/* In every lane. */
FOLDED vector largest_lane(vector lanes)
{
#if VECTOR_BYTES == 64
    return vector_splat((uint32_t)_mm512_reduce_max_epi32((__m512i)lanes), 4);
#elif VECTOR_BYTES == 32
    lanes = larger_integers(lanes, (vector)_mm256_permute2x128_si256((__m256i)lanes, (__m256i)lanes, 1));
    lanes = larger_integers(lanes, (vector)_mm256_shuffle_epi32((__m256i)lanes, 0x4e));
    return larger_integers(lanes, (vector)_mm256_shuffle_epi32((__m256i)lanes, 0xb1));
#else
    lanes = larger_integers(lanes, (vector){lanes[2], lanes[3], lanes[0], lanes[1]});
    return larger_integers(lanes, (vector){lanes[1], lanes[0], lanes[3], lanes[2]});
#endif
}

/* ---- float32 and bfloat16. `at` points to the column in the block's first row ---- */

FOLDED block_column column_load(size_t size, const char *at)
{
    block_column column;
    UNROLLED
    for (size_t row = 0; row < BLOCK_ROWS; row++) {
        const vector stored = vector_load(at + row * size / 4 * BLOCK_ROW_BYTES);
        column.rows[row] = size == 4 ? stored : row % 2 ? stored & 0xffff0000U : stored << 16;
    }
    return column;
}

/* A NaN must be quiet, or have come from a bfloat16. */
FOLDED void column_store(size_t size, char *at, const block_column *column)
{
    UNROLLED
    for (size_t row = 0; row < size; row++) {
        vector_store(at + row * BLOCK_ROW_BYTES,
                     size == 4 ? float32_canonical(column->rows[row])
                               : bfloat16_narrow(BFLOAT16_NAN, column->rows[2 * row], column->rows[2 * row + 1]));
    }
}

/* ---- Eight bits. No code is NaN, which spares most of what convert.h does for a float8 ---- */

/* In the low byte, below zeroes. */
FOLDED vector code_of(covey_wire wire, floats scaled)
{
    if (wire == COVEY_WIRE_INT8) {
        return (vector)(scaled + COVEY_NARROW_ROUNDER) & 0xff;
    }
    /* The last place of `anchor` is that of the code, so the addition rounds, and leaves the significand in the low
     * bits. Its leading bit, and any carry, add themselves to the exponent. */
    const vector magnitude = (vector)scaled & ~FLOAT32_SIGN;
    const vector anchor = larger_integers(magnitude & FLOAT32_INFINITY, power_of_two(-6)) + (20U << 23);
    const vector significand = (vector)((floats)magnitude + (floats)anchor);
    return ((significand + (anchor >> 20) - ((127 + 20 - 6) << 3)) & 0x7f) | ((vector)scaled >> 24 & 0x80);
}

/* Takes the top byte of each lane. */
FOLDED floats value_of(covey_wire wire, vector codes)
{
    if (wire == COVEY_WIRE_INT8) {
        return __builtin_convertvector((int32s)codes >> 24, floats);
    }
    /* A subnormal code, read as a normal one, gives half of its value and 2^-7. Undoing that lessens only such. */
    const vector normal = (codes >> 4 & 0x07f00000) + (120U << 23);
    const vector subnormal = (vector)((floats)(normal + (1U << 23)) - 0x1p-6F);
    return (floats)(smaller_integers(normal, subnormal) | (codes & FLOAT32_SIGN));
}

FOLDED block_column column_unpack(covey_wire wire, const char *term, size_t scales_offset, size_t block, size_t lanes)
{
    if (wire == COVEY_WIRE_BFLOAT16) {
        return column_load(2, term + block * 2 * BLOCK_ROW_BYTES + lanes);
    }
    float scale = 0;
    memcpy(&scale, term + scales_offset + block * sizeof scale, sizeof scale);
    const vector codes = vector_load(term + block * BLOCK_ROW_BYTES + lanes);
    block_column column;
    UNROLLED
    for (int row = 0; row < BLOCK_ROWS; row++) {
        column.rows[row] = (vector)(value_of(wire, codes << (24 - 8 * row)) * scale);
    }
    return column;
}

/* `peaks` holds the greatest magnitude of each lane as bits, among which a NaN is the greatest. */
FOLDED void block_quantise(covey_wire wire, const covey_narrow_task *task, size_t block, const block_column *columns,
                           vector peaks)
{
    const vector peak = largest_lane(peaks);
    const vector power = (peak & FLOAT32_INFINITY) - (7U << 23);
    const floats inverse = wire == COVEY_WIRE_INT8 ? 127.0F / (floats)peak : (floats)((254U << 23) - power);
    const vector finite = wire == COVEY_WIRE_INT8 ? (vector)((floats)peak / 127.0F) : power;
    const uint32_t scale = peak[0] < FLOAT32_INFINITY ? finite[0] : FLOAT32_NAN;
    memcpy(task->target + task->scales_offset + block * sizeof scale, &scale, sizeof scale);
    for (size_t index = 0; index < BLOCK_COLUMNS; index++) {
        vector codes = {0};
        UNROLLED
        for (int row = 0; row < BLOCK_ROWS; row++) {
            codes |= code_of(wire, (floats)columns[index].rows[row] * inverse) << 8 * row;
        }
        vector_store(task->target + block * BLOCK_ROW_BYTES + index * VECTOR_BYTES, codes);
    }
}

/* ---- Tasks ---- */

FOLDED void column_add(block_column *sum, block_column term)
{
    UNROLLED
    for (int row = 0; row < BLOCK_ROWS; row++) {
        sum->rows[row] = (vector)((floats)sum->rows[row] + (floats)term.rows[row]);
    }
}

/* `own` is NULL, or the block's own term. */
FOLDED block_column column_sum(size_t size, covey_wire wire, const covey_narrow_task *task, const char *own,
                               size_t block, size_t lanes)
{
    const bool own_leads = own != NULL && task->own_place == 0;
    block_column sum = own_leads ? column_load(size, own + lanes)
                                 : column_unpack(wire, task->packed, task->scales_offset, block, lanes);
    for (size_t term = 0; term < task->packed_terms; term++) {
        if (term > 0 || own_leads) {
            column_add(&sum,
                       column_unpack(wire, task->packed + term * task->stride, task->scales_offset, block, lanes));
        }
        if (own != NULL && term + 1 == task->own_place) {
            column_add(&sum, column_load(size, own + lanes));
        }
    }
    if (task->divisor != 0) {
        UNROLLED
        for (int row = 0; row < BLOCK_ROWS; row++) {
            sum.rows[row] = (vector)((floats)sum.rows[row] / (float)task->divisor);
        }
    }
    return sum;
}

/* `output` takes the block, unless the task packs it. */
FOLDED void block_run(size_t size, covey_wire wire, const covey_narrow_task *task, size_t block, const char *own,
                      char *output)
{
    block_column columns[BLOCK_COLUMNS];
    vector peaks = vector_splat(COVEY_NARROW_LEAST_PEAK, 4);
    for (size_t index = 0; index < BLOCK_COLUMNS; index++) {
        const size_t lanes = index * VECTOR_BYTES;
        block_column sum = column_sum(size, wire, task, own, block, lanes);
        if (output != NULL) {
            column_store(size, output + lanes, &sum);
            continue;
        }
        UNROLLED
        for (int row = 0; row < BLOCK_ROWS; row++) {
            if (wire == COVEY_WIRE_BFLOAT16) {
                sum.rows[row] = float32_canonical(sum.rows[row]);
            } else {
                columns[index].rows[row] = sum.rows[row];
                peaks = larger_integers(peaks, sum.rows[row] & ~FLOAT32_SIGN);
            }
        }
        if (wire == COVEY_WIRE_BFLOAT16) {
            column_store(2, task->target + block * 2 * BLOCK_ROW_BYTES + lanes, &sum);
        }
    }
    if (output == NULL && wire != COVEY_WIRE_BFLOAT16) {
        block_quantise(wire, task, block, columns, peaks);
    }
}

FOLDED void blocks_run(size_t size, covey_wire wire, const covey_narrow_task *given, size_t first, size_t end)
{
    const covey_narrow_task task = *given; /* so that no store can change it */
    char padded[COVEY_NARROW_BLOCK * sizeof(float)];
    for (size_t at = first; at < end; at += COVEY_NARROW_BLOCK) {
        const char *own = task.own != NULL ? task.own + at * size : NULL;
        char *output = task.packs ? NULL : task.target + at * size;
        const bool is_short = end - at < COVEY_NARROW_BLOCK;
        if (is_short && own != NULL) {
            own = memcpy(memset(padded, 0, sizeof padded), own, (end - at) * size);
        }
        block_run(size, wire, &task, at / COVEY_NARROW_BLOCK, own, is_short && output != NULL ? padded : output);
        if (is_short && output != NULL) {
            memcpy(output, padded, (end - at) * size);
        }
    }
}

FOLDED void blocks_run_on(size_t size, covey_wire wire, const covey_narrow_task *task, size_t first, size_t end)
{
    if (wire == COVEY_WIRE_BFLOAT16) {
        blocks_run(size, COVEY_WIRE_BFLOAT16, task, first, end);
    } else if (wire == COVEY_WIRE_FLOAT8) {
        blocks_run(size, COVEY_WIRE_FLOAT8, task, first, end);
    } else {
        blocks_run(size, COVEY_WIRE_INT8, task, first, end);
    }
}

static VECTOR_TARGET void narrow_task(covey_type type, covey_wire wire, const covey_narrow_task *task, size_t first,
                                      size_t end)
{
    const covey_float_mode mode = covey_float_mode_enter();
    if (type == COVEY_FLOAT32) {
        blocks_run_on(4, wire, task, first, end);
    } else {
        blocks_run_on(2, wire, task, first, end);
    }
    covey_float_mode_leave(mode);
}

#endif
