/* The average of integers: summed in 64 bits, and divided toward zero. */
#include <string.h>

#include "cpu/level.h"

enum { CHUNK = 256 };

static inline __attribute__((always_inline)) uint64_t load_extended(const char *address, size_t size, bool is_signed)
{
    uint64_t bits = 0;
    memcpy(&bits, address, size);
    const uint64_t sign = is_signed ? UINT64_C(1) << (8 * size - 1) : 0;
    return (bits ^ sign) - sign;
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
        for (size_t i = 0; i < count; i++) {
            const uint64_t quotient = is_signed ? (uint64_t)((int64_t)sums[i] / divisor) : sums[i] / (uint64_t)divisor;
            memcpy(results + i * size, &quotient, size);
        }
        for (int output = 0; output < reduction->output_count; output++) {
            memcpy((char *)reduction->outputs[output] + first * size, results, count * size);
        }
    }
}

#define AVERAGE_CASE(value, TYPE, name, size, CLASS, nan)                          \
    if (type == COVEY_##TYPE && (COVEY_CLASS_##CLASS & COVEY_CLASS_INTEGER)) {     \
        average(reduction, size, (COVEY_CLASS_##CLASS & COVEY_CLASS_SIGNED) != 0); \
    }

void covey_cpu_average_integers(const covey_reduction *reduction, covey_type type)
{
    COVEY_REAL_TYPES(AVERAGE_CASE)
}
