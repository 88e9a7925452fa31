/* The arguments of the kernels for lists of arrays.
 *
 * One rank's pieces of all the arrays form a row of *tiles*, in the outputs' types. Each array starts a new tile, so a
 * warp that takes a tile has one array to deal with.
 */
#ifndef COVEY_KERNELS_LISTS_ARGUMENTS_H
#define COVEY_KERNELS_LISTS_ARGUMENTS_H

#include "collectives_arguments.h"

#define COVEY_LIST_TILE_BYTES 2048
#define COVEY_LIST_BATCH 64 /* arrays in one launch */

/* Counts are in elements, and a complex element is given as two reals. */
typedef struct covey_list_array {
    unsigned long long input, output;
    unsigned long long count, input_count, output_count;
    /* Where its tiles end. In a reduce-scatter it is even, so that pairs of tiles can travel as one. */
    unsigned end;
    unsigned char input_type, output_type;
    unsigned char input_shift, output_shift; /* an element has 1 << shift bytes */
} covey_list_array;

typedef struct covey_list_batch {
    unsigned count, tiles;
    unsigned streams; /* the buffers are too large to be worth keeping in the L2 cache */
    covey_list_array arrays[COVEY_LIST_BATCH];
} covey_list_batch;

typedef struct covey_list_arguments {
    covey_device_launch launch;
    unsigned large_chunk, spare_chunk; /* tiles of each piece that one stage moves, with either staging */
    unsigned op;
    unsigned narrow_type;      /* of 16 bits, if all inputs have it and the outputs are float32; else 0 */
    unsigned long long scalar; /* a float32: premul_sum's, or else 1 */
    covey_list_batch batch;
} covey_list_arguments;

enum covey_list_task { COVEY_LIST_PACK, COVEY_LIST_UNPACK, COVEY_LIST_MARK };

/* For a composed call. The scratch memory holds tiles `first` to `first + tiles` of each of `pieces` pieces. */
typedef struct covey_list_copy_arguments {
    unsigned long long scratch, failure_word;
    unsigned task, first, tiles, pieces;
    covey_list_batch batch;
} covey_list_copy_arguments;

#endif
