/* Narrow transport: its formats, the one step that it takes on host and GPU alike, and its kernels' arguments.
 *
 * Packed data is whole blocks of 128 elements, the last filled up with zeroes. In the 8-bit formats a float32 scale for
 * each block lies behind them. With M the largest magnitude of a block, but at least 2^-119:
 *
 *     int8     stores x * (127 / M), and the scale M / 127
 *     float8   stores x / scale as E4M3, where the scale is the power of two that brings M to between 128 and 256
 *
 * Each operation rounds to nearest even. If M is not finite the scale is NaN. Packed data never passes between host
 * code and GPU code, so each orders the elements of a block as suits it.
 */
#ifndef COVEY_KERNELS_NARROW_ARGUMENTS_H
#define COVEY_KERNELS_NARROW_ARGUMENTS_H

#include "covey_device.h"

#define COVEY_NARROW_BLOCK 128
#define COVEY_NARROW_LEAST_PEAK 0x04000000 /* the bits of 2^-119, which keeps a scale and its inverse normal */
#define COVEY_NARROW_ROUNDER 12582912.0F   /* 1.5 * 2^23: adding it leaves the nearest integer in the low bits */
#define COVEY_NARROW_GRAIN 1024            /* elements; the scales of so many fill a sector of a GPU's cache */
#define COVEY_NARROW_MAX_TASKS 32

/* Adds up terms in float32, in their order, and stores the sum. With one term it just packs or unpacks. */
typedef struct covey_narrow_task {
    const char *own;    /* a term of the call's type, or NULL */
    const char *packed; /* the first of the other terms */
    char *target;
    unsigned stride;        /* bytes from one packed term to the next */
    unsigned scales_offset; /* bytes from the start of packed data to its scales */
    unsigned count;
    unsigned packed_terms;
    unsigned own_place; /* how many packed terms come before `own` */
    unsigned divisor;   /* of the sum, or 0 */
    unsigned packs;     /* whether the target is packed, or of the call's type */
} covey_narrow_task;

typedef struct covey_narrow_steps_arguments {
    unsigned type, wire, task_count;
    covey_narrow_task tasks[COVEY_NARROW_MAX_TASKS];
} covey_narrow_steps_arguments;

typedef struct covey_narrow_arguments {
    covey_device_launch launch;
    const char *input;
    char *output;
    unsigned gathers; /* 1 in an all-reduce, 0 in a reduce-scatter */
    unsigned divisor, is_streamed;
    unsigned large_chunk, spare_chunk; /* elements of each piece that one stage moves, with either staging */
    unsigned long long longest;
    unsigned long long starts[COVEY_DEVICE_MAX_RANKS + 1]; /* of each rank's piece, in elements; and the end */
} covey_narrow_arguments;

#endif
