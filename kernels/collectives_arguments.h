/* The argument of the collectives' kernel, and the facts about it that the host plans with. */
#ifndef COVEY_KERNELS_COLLECTIVES_ARGUMENTS_H
#define COVEY_KERNELS_COLLECTIVES_ARGUMENTS_H

#include "covey_device.h"

#define COVEY_KERNEL_THREADS 512
#define COVEY_KERNEL_REGISTERS 64 /* so that two blocks fit a multiprocessor */
#define COVEY_KERNEL_MAX_WORKS 24
#define COVEY_KERNEL_PACKET_BYTES 16
#define COVEY_KERNEL_GRAIN 1024 /* segments and chunks are multiples of this many bytes */

/* One collective. A complex reduction is given as one of twice as many reals. */
typedef struct covey_kernel_work {
    unsigned long long input, output; /* addresses */
    unsigned long long bytes;         /* what `count` stands for in the call; the longest piece if they are uneven */
    unsigned first_packet;            /* small works: where its packets start; a multiple of 32 */
    unsigned char verb, type, op, root;
} covey_kernel_work;

enum covey_kernel_flag {
    COVEY_KERNEL_SMALL = 1,          /* send packets; there may be several works */
    COVEY_KERNEL_UNEVEN = 2,         /* `offsets` is set */
    COVEY_KERNEL_INPUT_EXPOSED = 4,  /* peers can reach the input, or this rank has none */
    COVEY_KERNEL_OUTPUT_EXPOSED = 8, /* likewise */
    COVEY_KERNEL_SCALAR_ON_GPU = 16, /* `scalar` is an address */
    COVEY_KERNEL_STREAMING = 32      /* the buffers are too large to be worth keeping in the L2 cache */
};

typedef struct covey_kernel_arguments {
    covey_device_launch launch;
    unsigned flags, work_count;
    unsigned long long scalar;
    unsigned long long input_reference, output_reference;
    unsigned long long segment;        /* bytes that each owner takes of an all-reduce, a reduce or a broadcast */
    unsigned long long longest;        /* the most bytes that this rank exchanges with one peer */
    unsigned large_chunk, spare_chunk; /* bytes of each piece that one stage moves, with either staging */
    covey_kernel_work first;
    union {
        covey_kernel_work others[COVEY_KERNEL_MAX_WORKS - 1];
        /* Where each rank's piece starts, and where the last ends. The second row is an all-to-all's output. */
        unsigned long long offsets[2][COVEY_DEVICE_MAX_RANKS + 1];
    } rest;
} covey_kernel_arguments;

#endif
