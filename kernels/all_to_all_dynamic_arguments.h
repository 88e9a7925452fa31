/* The arguments of the kernels of the all-to-all whose counts lie in GPU memory. */
#ifndef COVEY_KERNELS_ALL_TO_ALL_DYNAMIC_ARGUMENTS_H
#define COVEY_KERNELS_ALL_TO_ALL_DYNAMIC_ARGUMENTS_H

#include "collectives_arguments.h"

/* The call, as covey_models.h describes it. */
typedef struct covey_dynamic_call {
    const char *input;
    char *output;
    const long long *send_counts;
    long long *recv_counts;
    unsigned long long row_bytes;
    unsigned input_rows, capacity;
    int type;
} covey_dynamic_call;

/* On one host. */
typedef struct covey_dynamic_arguments {
    covey_device_launch launch;
    covey_dynamic_call call;
    unsigned long long input_reference, output_reference;
    unsigned long long *refused;       /* 0 between calls. It keeps a failure from marking the output */
    unsigned large_chunk, spare_chunk; /* bytes of each piece that one stage moves, with either staging */
    unsigned flags;                    /* covey_kernel_flag bits */
} covey_dynamic_arguments;

/* Across hosts. */
enum covey_dynamic_step {
    COVEY_DYNAMIC_STATE,  /* writes `statement` */
    COVEY_DYNAMIC_PLAN,   /* from `statements`, writes `plan`, `pieces` and the counts received */
    COVEY_DYNAMIC_PACK,   /* writes what this rank adds to a stretch of each rank's output, and zeroes around that */
    COVEY_DYNAMIC_UNPACK, /* copies the stretch that has arrived */
    COVEY_DYNAMIC_FINISH  /* reports wrong counts, or marks the output of a call that failed otherwise */
};

typedef struct covey_dynamic_piece {
    unsigned long long from, to, bytes; /* offsets in this rank's input and in the peer's output */
} covey_dynamic_piece;

typedef struct covey_dynamic_plan {
    unsigned long long received; /* bytes */
    unsigned fault;              /* the lowest rank with wrong counts, or `size` + the lowest that overflows, or more */
} covey_dynamic_plan;

typedef struct covey_dynamic_step_arguments {
    covey_dynamic_call call;
    covey_device_comm *comm;
    const unsigned long long *failed;
    long long *statement, *statements; /* a rank's is its counts, and then its input's rows */
    covey_dynamic_plan *plan;
    covey_dynamic_piece *pieces;
    char *packed, *arrived;
    unsigned long long first, stretch; /* bytes of an output; multiples of a packet's */
    int rank, size, step;
    int has_failed; /* as far as the host knows */
} covey_dynamic_step_arguments;

#endif
