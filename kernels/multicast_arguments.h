/* The arguments of the multicast kernels. */
#ifndef COVEY_KERNELS_MULTICAST_ARGUMENTS_H
#define COVEY_KERNELS_MULTICAST_ARGUMENTS_H

#include "covey_device.h"

/* An all-reduce both reduces and gathers. The *whole* is a piece for each rank: the input of a collective that reduces,
 * and the output of one that gathers. Its last pieces may be short or empty. */
typedef struct covey_multicast_arguments {
    covey_device_launch launch;
    unsigned long long input, output;
    unsigned long long staging, multicast; /* the two addresses of the same memory */
    unsigned long long piece_bytes, whole_bytes;
    unsigned slot_bytes;
    unsigned char reduces, gathers, type, op;
} covey_multicast_arguments;

/* The self-check has a trial for each type and op, numbered type * COVEY_MULTICAST_OPS + op. */
#define COVEY_MULTICAST_OPS (COVEY_DEVICE_XOR + 1)
#define COVEY_MULTICAST_TRIALS ((COVEY_DEVICE_FLOAT64 + 1) * COVEY_MULTICAST_OPS)

typedef struct covey_multicast_sheet {
    covey_device_packet operands[COVEY_MULTICAST_TRIALS];
    covey_device_packet loaded[COVEY_MULTICAST_TRIALS];
    covey_device_packet reduced[COVEY_MULTICAST_TRIALS];
    covey_device_packet stored[COVEY_DEVICE_MAX_RANKS]; /* each rank's first operand */
    unsigned is_lacking;                                /* the library was compiled without multicast */
} covey_multicast_sheet;

typedef struct covey_multicast_trials {
    unsigned long long sheet, multicast; /* its two addresses */
    int rank;
} covey_multicast_trials;

#endif
