/* The argument of the kernels of all-reduce, residual and RMSNorm, and the facts that the host plans with. */
#ifndef COVEY_KERNELS_NORM_ARGUMENTS_H
#define COVEY_KERNELS_NORM_ARGUMENTS_H

#include "covey_device.h"

#define COVEY_NORM_STRIP_BYTES 1024 /* a row is cut into strips, of two packets for each thread of a warp */
#define COVEY_NORM_MAX_STRIPS 128   /* of a row */
#define COVEY_NORM_TILE_STRIPS 16   /* what a block works on at a time, and the most ranks that can take two hops */
#define COVEY_NORM_QUICK_RANKS 4    /* the most for norm_quick.cu */

enum covey_norm_flag {
    COVEY_NORM_RAGGED = 1,   /* some row does not start at a multiple of 16 bytes */
    COVEY_NORM_STREAMING = 2 /* the buffers are too large to be worth keeping in the L2 cache */
};

typedef struct covey_norm_arguments {
    covey_device_launch launch;
    unsigned long long input, residual, weight, output; /* for the local kernel, the input is the sum */
    unsigned long long scale, token_scales;             /* or 0 */
    unsigned long long input_reference;                 /* 0 unless peers may read the input */
    unsigned tokens, hidden, row_bytes;
    unsigned strips, span_bits; /* of a row, and the exponent of the least power of two that holds them */
    unsigned share_bits;        /* likewise for those that one rank owns */
    unsigned warp_bits;         /* for norm_quick.cu, the exponent of how many warps of a block have work */
    unsigned rank_divider;      /* 2^32 / ranks, rounded up */
    unsigned chunk_rows[2][2];  /* [whether it has the large staging][whether inputs are read directly] */
    unsigned flags;
    int output_type;
    float eps;
} covey_norm_arguments;

#endif
