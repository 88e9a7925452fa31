/* The reduction and copy loops. A level defines VECTOR_BYTES, VECTOR_TARGET and LEVEL, and includes this once.
 *
 * A reduction makes one pass: a block of each input is combined in registers, and then stored to each output. All
 * loads of a block come before its stores, which is why an output may be an input.
 */
#ifndef COVEY_CPU_LOOPS_H
#define COVEY_CPU_LOOPS_H

#include "cpu/arithmetic.h"
#include "cpu/convert_array.h"
#include "cpu/float_mode.h"
#include "cpu/level.h"
#include "cpu/narrow_loops.h"

enum {
    LINE_BYTES = 64,
    ACCUMULATORS = 4,
    ALIGNING_BYTES = 1024, /* below this, aligning the stores costs more than it saves */
    PREFETCH_BYTES = 1024  /* the processor's own prefetcher stops at each page */
};

#define UNROLLED _Pragma("GCC unroll 4")

static inline size_t bytes_to_line(const void *address)
{
    return -(uintptr_t)address % LINE_BYTES;
}

static inline uint32_t output_bit(int output)
{
    return 1U << (output < 31 ? output : 31);
}

/* Where the blocks start, and which outputs they stream to. */
typedef struct block_plan {
    size_t start;
    uint32_t streamed;
} block_plan;

/* Streamed stores must be aligned, so the first streamed output decides the start and those that agree with it keep
 * their bit. An output that is also an input is in the cache already, and streaming it would only be slower. */
static block_plan plan_blocks(const covey_reduction *reduction, size_t element_size)
{
    block_plan plan = {reduction->output_count > 0 ? bytes_to_line(reduction->outputs[0]) : 0, 0};
    uint32_t refused = 0;
    for (int output = 0; reduction->streamed && output < reduction->output_count; output++) {
        const void *address = reduction->outputs[output];
        bool streams = reduction->streamed & output_bit(output);
        for (int input = 0; streams && input < reduction->input_count; input++) {
            streams = reduction->inputs[input] != address;
        }
        if (streams && (!plan.streamed || bytes_to_line(address) == plan.start)) {
            plan.start = bytes_to_line(address);
            plan.streamed |= output_bit(output);
        } else {
            refused |= output_bit(output);
        }
    }
    plan.streamed &= ~refused;
    return plan.start & (element_size - 1) ? (block_plan){0, 0} : plan;
}

FOLDED vector term(element type, covey_op op, const covey_reduction *reduction, int input, vector packed, int part)
{
    const vector value = widen(type, packed, part);
    if (op != COVEY_PREMUL_SUM) {
        return value;
    }
    return multiply(type, value, widen(type, vector_splat(reduction->scalars[input], type.size), 0));
}

FOLDED vector finish(element type, covey_op op, const covey_reduction *reduction, vector *parts)
{
    if (op == COVEY_AVG) {
        UNROLLED
        for (int part = 0; part < part_count(type); part++) {
            parts[part] = float_divide(type, parts[part], reduction->input_count);
        }
    }
    return narrow(type, parts);
}

/* At most one vector, at either end of the blocks. */
FOLDED void reduce_edge(element type, covey_op op, const covey_reduction *reduction, size_t offset, size_t bytes)
{
    vector parts[ACCUMULATORS];
    vector packed = vector_load_part((const char *)reduction->inputs[0] + offset, bytes);
    UNROLLED
    for (int part = 0; part < part_count(type); part++) {
        parts[part] = term(type, op, reduction, 0, packed, part);
    }
    for (int input = 1; input < reduction->input_count; input++) {
        packed = vector_load_part((const char *)reduction->inputs[input] + offset, bytes);
        UNROLLED
        for (int part = 0; part < part_count(type); part++) {
            parts[part] = combine(type, op, parts[part], term(type, op, reduction, input, packed, part));
        }
    }
    packed = finish(type, op, reduction, parts);
    for (int output = 0; output < reduction->output_count; output++) {
        vector_store_part((char *)reduction->outputs[output] + offset, packed, bytes);
    }
}

FOLDED void prefetch(const char *address, size_t bytes)
{
    UNROLLED
    for (size_t line = 0; line < bytes; line += LINE_BYTES) {
        __builtin_prefetch(address + line);
    }
}

/* As many vectors as fill the accumulators. */
FOLDED void reduce_block(element type, covey_op op, const covey_reduction *reduction, size_t offset, size_t ahead,
                         uint32_t streamed)
{
    const size_t parts = (size_t)part_count(type);
    const size_t vectors = ACCUMULATORS / parts;
    vector sums[ACCUMULATORS];

    const char *source = (const char *)reduction->inputs[0] + offset;
    prefetch(source + ahead, vectors * VECTOR_BYTES);
    UNROLLED
    for (size_t i = 0; i < ACCUMULATORS; i++) {
        sums[i] = term(type, op, reduction, 0, vector_load(source + i / parts * VECTOR_BYTES), (int)(i % parts));
    }
    for (int input = 1; input < reduction->input_count; input++) {
        source = (const char *)reduction->inputs[input] + offset;
        prefetch(source + ahead, vectors * VECTOR_BYTES);
        UNROLLED
        for (size_t i = 0; i < ACCUMULATORS; i++) {
            const vector packed = vector_load(source + i / parts * VECTOR_BYTES);
            sums[i] = combine(type, op, sums[i], term(type, op, reduction, input, packed, (int)(i % parts)));
        }
    }

    vector results[ACCUMULATORS];
    UNROLLED
    for (size_t i = 0; i < vectors; i++) {
        results[i] = finish(type, op, reduction, &sums[i * parts]);
    }
    for (int output = 0; output < reduction->output_count; output++) {
        char *target = (char *)reduction->outputs[output] + offset;
        if (streamed && (streamed & output_bit(output))) {
            UNROLLED
            for (size_t i = 0; i < vectors; i++) {
                vector_stream(target + i * VECTOR_BYTES, results[i]);
            }
            continue;
        }
        UNROLLED
        for (size_t i = 0; i < vectors; i++) {
            vector_store(target + i * VECTOR_BYTES, results[i]);
        }
    }
}

FOLDED void reduce(element type, covey_op op, const covey_reduction *argument)
{
    if (op == COVEY_AVG && type.class != COVEY_CLASS_FLOAT) {
        covey_cpu_average_integers(argument, type.type);
        return;
    }
    const covey_float_mode mode = type.class == COVEY_CLASS_FLOAT ? covey_float_mode_enter() : COVEY_FLOAT_MODE_IEEE;
    const covey_reduction reduction = *argument; /* which the stores cannot alias, so that it stays in registers */
    const size_t bytes = reduction.count * (size_t)type.size;
    const size_t block = (size_t)(ACCUMULATORS / part_count(type)) * VECTOR_BYTES;
    const block_plan plan = bytes >= ALIGNING_BYTES ? plan_blocks(argument, (size_t)type.size) : (block_plan){0, 0};

    for (size_t offset = 0; offset < bytes;) {
        if (offset >= plan.start && bytes - offset >= block) {
            /* Lines past the end may be ones that a peer is writing, so they are not prefetched. */
            const size_t ahead = bytes - offset >= PREFETCH_BYTES + block ? PREFETCH_BYTES : 0;
            reduce_block(type, op, &reduction, offset, ahead, plan.streamed);
            offset += block;
            continue;
        }
        const size_t left = (offset < plan.start ? plan.start : bytes) - offset;
        const size_t edge = left < VECTOR_BYTES ? left : VECTOR_BYTES;
        reduce_edge(type, op, &reduction, offset, edge);
        offset += edge;
    }
    if (plan.streamed) {
        vector_stream_fence();
    }
    covey_float_mode_leave(mode);
}

static VECTOR_TARGET void copy_streaming(void *output, const void *input, size_t bytes)
{
    char *target = output;
    const char *source = input;
    size_t offset = bytes_to_line(target) < bytes ? bytes_to_line(target) : bytes;
    memcpy(target, source, offset);
    for (; bytes - offset >= LINE_BYTES; offset += LINE_BYTES) {
        prefetch(source + offset + (bytes - offset > PREFETCH_BYTES ? PREFETCH_BYTES : 0), LINE_BYTES);
        UNROLLED
        for (size_t within = 0; within < LINE_BYTES; within += VECTOR_BYTES) {
            vector_stream(target + offset + within, vector_load(source + offset + within));
        }
    }
    memcpy(target + offset, source + offset, bytes - offset);
    vector_stream_fence();
}

FOLDED vector nans_in(size_t size, vector value)
{
    return size == sizeof(float) ? float32_is_nan(value) : float64_is_nan(value);
}

FOLDED bool find_nan(size_t size, const char *elements, size_t count)
{
    const size_t bytes = count * size;
    vector found = {0};
    size_t at = 0;
    for (; bytes - at >= (size_t)2 * VECTOR_BYTES; at += (size_t)2 * VECTOR_BYTES) {
        found |= nans_in(size, vector_load(elements + at)) | nans_in(size, vector_load(elements + at + VECTOR_BYTES));
    }
    for (; at < bytes; at += VECTOR_BYTES) {
        found |= nans_in(size, vector_load_part(elements + at, bytes - at < VECTOR_BYTES ? bytes - at : VECTOR_BYTES));
    }
    uint64_t any = 0;
    for (int word = 0; word < VECTOR_BYTES / 8; word++) {
        any |= ((uint64s)found)[word];
    }
    return any != 0;
}

static VECTOR_TARGET bool holds_nan(covey_type type, const void *elements, size_t count)
{
    return type == COVEY_FLOAT32 ? find_nan(sizeof(float), elements, count) : find_nan(sizeof(double), elements, count);
}

/* clang-format off */
/* COVEY_OPS cannot pass a type through to its rows, so their names are repeated here. */
#define EACH_OP(X, ...)                                                              \
    X(SUM, __VA_ARGS__) X(PRODUCT, __VA_ARGS__) X(MIN, __VA_ARGS__)                  \
    X(MAX, __VA_ARGS__) X(AVG, __VA_ARGS__)     X(PREMUL_SUM, __VA_ARGS__)           \
    X(AND, __VA_ARGS__) X(OR, __VA_ARGS__)      X(XOR, __VA_ARGS__)
/* clang-format on */
_Static_assert(COVEY_CPU_OPS == 9, "EACH_OP must name every op");

#define DEFINE_CLASSES(op, OP, name, classes) CLASSES_OF_##OP = (classes),
enum { COVEY_OPS(DEFINE_CLASSES) };

/* A function that the table leaves out is never compiled. */
#define DEFINE_REDUCER(OP, TYPE, size, CLASS, nan)                                              \
    static inline VECTOR_TARGET void reduce_##TYPE##_##OP(const covey_reduction *reduction)     \
    {                                                                                           \
        reduce((element){COVEY_##TYPE, size, COVEY_CLASS_##CLASS, nan}, COVEY_##OP, reduction); \
    }
#define DEFINE_REDUCERS(type, TYPE, name, size, CLASS, nan) EACH_OP(DEFINE_REDUCER, TYPE, size, CLASS, nan)
COVEY_REAL_TYPES(DEFINE_REDUCERS)

#define LIST_REDUCER(OP, TYPE, CLASS) \
    [COVEY_##OP] = ((int)COVEY_CLASS_##CLASS & (int)CLASSES_OF_##OP) ? reduce_##TYPE##_##OP : NULL,
#define LIST_REDUCERS(type, TYPE, name, size, CLASS, nan) [type] = {EACH_OP(LIST_REDUCER, TYPE, CLASS)},
const covey_cpu_level LEVEL = {
    {COVEY_REAL_TYPES(LIST_REDUCERS)}, copy_streaming, widen_array, narrow_array, holds_nan, narrow_task};

#endif
