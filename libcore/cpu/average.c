/* Averages. Integers are summed in 64 bits, and divided toward zero. */
#include "cpu/average.h"

#include <string.h>

#include "base/types.h"
#include "cpu/float_mode.h"
#include "cpu/level.h"

enum { CHUNK = 256 };

static inline __attribute__((always_inline)) uint64_t load_extended(const char *address, size_t size, bool is_signed)
{
    uint64_t bits = 0;
    memcpy(&bits, address, size);
    const uint64_t sign = is_signed ? UINT64_C(1) << (8 * size - 1) : 0;
    return (bits ^ sign) - sign;
}

static inline __attribute__((always_inline)) void store_quotients(char *output, const uint64_t *sums, size_t count,
                                                                  int divisor, size_t size, bool is_signed)
{
    for (size_t i = 0; i < count; i++) {
        const uint64_t quotient = is_signed ? (uint64_t)((int64_t)sums[i] / divisor) : sums[i] / (uint64_t)divisor;
        memcpy(output + i * size, &quotient, size);
    }
}

static inline __attribute__((always_inline)) void average(const covey_reduction *reduction, size_t size, bool is_signed)
{
    const int divisor = reduction->input_count;
    for (size_t first = 0; first < reduction->count; first += CHUNK) {
        const size_t count = reduction->count - first < CHUNK ? reduction->count - first : CHUNK;
        uint64_t sums[CHUNK];
        memset(sums, 0, count * sizeof *sums);
        for (int input = 0; input < divisor; input++) {
            const char *source = (const char *)reduction->inputs[input] + first * size;
            for (size_t i = 0; i < count; i++) {
                sums[i] += load_extended(source + i * size, size, is_signed);
            }
        }
        char results[CHUNK * sizeof(uint64_t)];
        store_quotients(results, sums, count, divisor, size, is_signed);
        for (int output = 0; output < reduction->output_count; output++) {
            memcpy((char *)reduction->outputs[output] + first * size, results, count * size);
        }
    }
}

#define AVERAGE_CASE(value, TYPE, name, size, CLASS, nan)                          \
    if (type == COVEY_##TYPE && (COVEY_CLASS_##CLASS & COVEY_CLASS_INTEGER)) {     \
        average(reduction, size, (COVEY_CLASS_##CLASS & COVEY_CLASS_SIGNED) != 0); \
    }

void covey_cpu_average_integers(const covey_reduction *reduction, covey_type type){COVEY_REAL_TYPES(AVERAGE_CASE)}

#define EXTEND_CASE(value, TYPE, name, size, CLASS, nan)                                          \
    if (type == COVEY_##TYPE && (COVEY_CLASS_##CLASS & COVEY_CLASS_INTEGER)) {                    \
        for (size_t i = 0; i < count; i++) {                                                      \
            const uint64_t wide = load_extended((const char *)input + i * (size), size,           \
                                                (COVEY_CLASS_##CLASS & COVEY_CLASS_SIGNED) != 0); \
            memcpy((char *)output + i * sizeof wide, &wide, sizeof wide);                         \
        }                                                                                         \
    }

void covey_cpu_extend(covey_type type, void *output, const void *input, size_t count)
{
    COVEY_REAL_TYPES(EXTEND_CASE)
}

typedef union block {
    uint64_t integers[CHUNK];
    double doubles[CHUNK];
    float floats[CHUNK];
} block;

#define DIVIDE_CASE(value, TYPE, name, size, CLASS, nan)                       \
    if (type == COVEY_##TYPE && (COVEY_CLASS_##CLASS & COVEY_CLASS_INTEGER)) { \
        store_quotients(output, room->integers, count, divisor, size,          \
                        (COVEY_CLASS_##CLASS & COVEY_CLASS_SIGNED) != 0);      \
    }

static void divide_integers(covey_type type, block *room, char *output, const char *sums, size_t count, int divisor)
{
    memcpy(room->integers, sums, count * sizeof *room->integers);
    COVEY_REAL_TYPES(DIVIDE_CASE)
}

/* It divides the whole block, since a loop of a fixed length is vectorised. */
static void divide_floats(covey_simd simd, covey_type type, block *room, char *output, const char *sums, size_t count,
                          int divisor)
{
    const size_t size = covey_type_size(type);
    if (size < sizeof(float)) {
        covey_cpu_widen(simd, type, true, room, sums, count);
    } else {
        memcpy(room, sums, count * size);
    }
    if (type == COVEY_FLOAT64) {
        for (size_t i = 0; i < CHUNK; i++) {
            room->doubles[i] /= divisor;
        }
    } else {
        for (size_t i = 0; i < CHUNK; i++) {
            room->floats[i] /= (float)divisor;
        }
    }
    if (size < sizeof(float)) {
        covey_cpu_narrow(simd, type, true, output, room, count);
    } else {
        covey_cpu_make_canonical(simd, type, room, count);
        memcpy(output, room, count * size);
    }
}

void covey_cpu_divide(covey_simd simd, covey_type type, void *output, const void *sums, size_t count, int divisor)
{
    const size_t size = covey_type_size(type);
    const bool is_integer = (covey_type_class_of(type) & COVEY_CLASS_INTEGER) != 0;
    const covey_float_mode mode = covey_float_mode_enter();
    block room = {0};
    for (size_t first = 0; first < count; first += CHUNK) {
        const size_t some = count - first < CHUNK ? count - first : CHUNK;
        char *target = (char *)output + first * size;
        if (is_integer) {
            divide_integers(type, &room, target, (const char *)sums + first * sizeof(uint64_t), some, divisor);
        } else {
            divide_floats(simd, type, &room, target, (const char *)sums + first * size, some, divisor);
        }
    }
    covey_float_mode_leave(mode);
}
