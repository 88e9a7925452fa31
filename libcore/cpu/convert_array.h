/* Arrays of narrow floats to float32 and back. */
#ifndef COVEY_CPU_CONVERT_ARRAY_H
#define COVEY_CPU_CONVERT_ARRAY_H

#include "cpu/convert.h"

enum { LANES = VECTOR_BYTES / 4, CONVERT_AHEAD_BYTES = 4096 };

typedef uint8_t byte_lanes __attribute__((vector_size(LANES)));
typedef uint16_t half_lanes __attribute__((vector_size(2 * LANES)));

FOLDED vector widen_lanes(element type, const char *source)
{
    if (type.size == 1) {
        byte_lanes stored;
        memcpy(&stored, source, sizeof stored);
        return widen(type, __builtin_convertvector(stored, vector), 0);
    }
    if (VECTOR_HAS_FLOAT16 && type.type == COVEY_FLOAT16) {
        return widen(type, vector_load_half(source), 0);
    }
    half_lanes stored;
    memcpy(&stored, source, sizeof stored);
    return widen(type, __builtin_convertvector(stored, vector), 0);
}

/* Unlike bfloat16_narrow, it needs no second part, and finds a NaN that shows only in its low bits. */
FOLDED vector bfloat16_round(uint64_t nan, vector wide)
{
    return vector_select(float32_is_nan(wide), vector_splat(nan, 4), (wide + 0x7fff + (wide >> 16 & 1)) >> 16);
}

FOLDED void narrow_lanes(element type, char *target, vector wide)
{
    const vector parts[4] = {wide};
    const vector packed = type.type == COVEY_BFLOAT16 ? bfloat16_round(type.nan, wide) : narrow(type, parts);
    if (type.size == 1) {
        const byte_lanes stored = __builtin_convertvector(packed, byte_lanes);
        memcpy(target, &stored, sizeof stored);
    } else if (VECTOR_HAS_FLOAT16 && type.type == COVEY_FLOAT16) {
        memcpy(target, &packed, sizeof(half_lanes));
    } else {
        const half_lanes stored = __builtin_convertvector(packed, half_lanes);
        memcpy(target, &stored, sizeof stored);
    }
}

FOLDED void convert_lanes(element type, bool widens, char *target, const char *source)
{
    if (widens) {
        /* As on the GPU, a bfloat16 keeps its bits, and the other NaNs lose their sign. */
        const vector wide = widen_lanes(type, source);
        vector_store(target, type.type == COVEY_BFLOAT16 ? wide : float32_canonical(wide));
    } else {
        narrow_lanes(type, target, vector_load(source));
    }
}

/* Whole vectors of bfloat16, to and from the two parts that convert.h makes of each. Returns how many elements. */
FOLDED size_t convert_shuffled(element type, bool widens, char *output, const char *input, size_t count)
{
    const size_t bytes = count * 2 / VECTOR_BYTES * VECTOR_BYTES;
    for (size_t at = 0; at < bytes; at += VECTOR_BYTES) {
        if (widens) {
            const vector packed = vector_load(input + at);
            __builtin_prefetch(input + at + CONVERT_AHEAD_BYTES);
            vector_store(output + 2 * at, widen(type, packed, 0));
            vector_store(output + 2 * at + VECTOR_BYTES, widen(type, packed, 1));
        } else {
            const vector even = vector_load(input + 2 * at);
            const vector odd = vector_load(input + 2 * at + VECTOR_BYTES);
            vector_store(output + at, bfloat16_round(type.nan, even) | bfloat16_round(type.nan, odd) << 16);
        }
    }
    return bytes / 2;
}

FOLDED void convert_array(element type, bool widens, bool shuffles, char *output, const char *input, size_t count)
{
    if (type.class == COVEY_CLASS_BOOLEAN) {
        for (size_t at = 0; at < count; at += VECTOR_BYTES) {
            const size_t bytes = count - at < VECTOR_BYTES ? count - at : VECTOR_BYTES;
            const vector truths = widen(type, vector_load_part(input + at, bytes), 0);
            vector_store_part(output + at, narrow(type, &truths), bytes);
        }
        return;
    }
    const size_t from = widens ? (size_t)type.size : sizeof(float);
    const size_t to = widens ? sizeof(float) : (size_t)type.size;
    size_t at = shuffles && type.type == COVEY_BFLOAT16 ? convert_shuffled(type, widens, output, input, count) : 0;
    for (; count - at >= LANES; at += LANES) {
        convert_lanes(type, widens, output + at * to, input + at * from);
    }
    if (at < count) {
        char source[VECTOR_BYTES] = {0};
        char target[VECTOR_BYTES];
        memcpy(source, input + at * from, (count - at) * from);
        convert_lanes(type, widens, target, source);
        memcpy(output + at * to, target, (count - at) * to);
    }
}

#define CONVERT_CASE(value, TYPE, name, size, CLASS, nan)                                                       \
    if (type == COVEY_##TYPE && (size) < 4 && !(COVEY_CLASS_##CLASS & COVEY_CLASS_INTEGER)) {                   \
        convert_array((element){COVEY_##TYPE, size, COVEY_CLASS_##CLASS, nan}, widens, shuffles, output, input, \
                      count);                                                                                   \
    }

static VECTOR_TARGET void widen_array(covey_type type, bool shuffles, void *output, const void *input, size_t count)
{
    const bool widens = true;
    COVEY_REAL_TYPES(CONVERT_CASE)
}

static VECTOR_TARGET void narrow_array(covey_type type, bool shuffles, void *output, const void *input, size_t count)
{
    const bool widens = false;
    COVEY_REAL_TYPES(CONVERT_CASE)
}

#endif
