/* The argument of the collectives' kernels, and the facts about them that the host plans with. */
#ifndef COVEY_KERNELS_COLLECTIVES_ARGUMENTS_H
#define COVEY_KERNELS_COLLECTIVES_ARGUMENTS_H

#include "covey_device.h"

#define COVEY_KERNEL_THREADS 512
#define COVEY_KERNEL_REGISTERS 64 /* so that two blocks fit a multiprocessor */
#define COVEY_KERNEL_MAX_WORKS 24
#define COVEY_KERNEL_PACKET_BYTES 16
#define COVEY_KERNEL_MAX_PARAMETERS 16
#define COVEY_KERNEL_GRAIN 2048 /* segments and chunks are multiples of this many bytes */

/* How a buffer is divided among the ranks. */
enum covey_kernel_cut {
    COVEY_CUT_NONE,  /* each rank's piece is the whole buffer */
    COVEY_CUT_EVEN,  /* pieces of one size, in rank order */
    COVEY_CUT_LISTED /* by a row of `offsets` */
};

#define COVEY_KERNEL_EVERYONE 0xff

/* An input and the pieces of it that ranks need, or an output and the pieces of it that they supply. */
typedef struct covey_kernel_side {
    unsigned long long address; /* 0 if the buffer is empty or unused */
    unsigned long long bytes;   /* of a piece, unless they are listed */
    unsigned char cut;
    unsigned char only; /* the one rank that has a piece, or COVEY_KERNEL_EVERYONE */
} covey_kernel_side;

/* One collective. A complex reduction is given as one of twice as many reals. */
typedef struct covey_kernel_work {
    covey_kernel_side input, output;
    unsigned first_packet, packets; /* of a small work, for each peer; multiples of 32 */
    unsigned char verb, type, op, root;
} covey_kernel_work;

enum covey_kernel_flag {
    COVEY_KERNEL_INPUT_EXPOSED = 1,  /* peers can reach the input, or this rank has none */
    COVEY_KERNEL_OUTPUT_EXPOSED = 2, /* likewise */
    COVEY_KERNEL_SCALAR_ON_GPU = 4,  /* `scalar` is an address */
    COVEY_KERNEL_STREAMING = 8       /* the buffers are too large to be worth keeping in the L2 cache */
};

typedef struct covey_kernel_arguments {
    covey_device_launch launch;
    unsigned flags, work_count; /* only small works come in numbers, and then none is listed */
    unsigned long long scalar;
    unsigned long long input_reference, output_reference;
    unsigned long long longest;        /* the most bytes that this rank exchanges with one peer */
    unsigned large_chunk, spare_chunk; /* bytes of each piece that one stage moves, with either staging */
    union {
        covey_kernel_work works[COVEY_KERNEL_MAX_WORKS];
        struct {
            covey_kernel_work work;
            /* For the input and the output: where each rank's piece starts, and where the last ends. */
            unsigned long long offsets[2][COVEY_DEVICE_MAX_RANKS + 1];
            /* For a prologue or an epilogue: room for the packets of a small all-reduce, and the parameters' values. */
            unsigned long long kept;
            unsigned long long parameters[COVEY_KERNEL_MAX_PARAMETERS];
        } single;
    };
} covey_kernel_arguments;

#endif
