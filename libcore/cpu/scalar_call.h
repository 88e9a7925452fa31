/* Loops over a caller's function of one element. No type is complex, or a float of fewer than 32 bits. */
#ifndef COVEY_CPU_SCALAR_CALL_H
#define COVEY_CPU_SCALAR_CALL_H

#include "covey.h"

void covey_scalar_combine(covey_host_scalar function, covey_type type, void *accumulated, const void *next,
                          size_t count);

/* A function `to f(from x, uint64_t i, ...)`, and its further arguments. */
typedef struct covey_scalar_map {
    covey_host_scalar function;
    covey_type from, to;
    int argument_count;
    covey_type types[COVEY_OP_MAX_PARAMETERS]; /* COVEY_UINT64 for a pointer */
    const uint64_t *words;                     /* each has its value in the low bytes, and zeroes above */
} covey_scalar_map;

void covey_scalar_map_run(const covey_scalar_map *map, void *output, const void *input, uint64_t first, size_t count);

#endif
