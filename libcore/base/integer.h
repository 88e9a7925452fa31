/* Arithmetic on sizes and counts. */
#ifndef COVEY_BASE_INTEGER_H
#define COVEY_BASE_INTEGER_H

#include <stdint.h>

static inline uint64_t covey_smaller(uint64_t a, uint64_t b)
{
    return a < b ? a : b;
}

static inline uint64_t covey_larger(uint64_t a, uint64_t b)
{
    return a > b ? a : b;
}

static inline uint64_t covey_divide_up(uint64_t a, uint64_t b)
{
    return a / b + (a % b != 0);
}

static inline uint64_t covey_round_up(uint64_t value, uint64_t multiple)
{
    return covey_divide_up(value, multiple) * multiple;
}

#endif
