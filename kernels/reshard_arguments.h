/* The arguments of the reshard kernels. libcore/model/reshard_route.h says what a route is. */
#ifndef COVEY_KERNELS_RESHARD_ARGUMENTS_H
#define COVEY_KERNELS_RESHARD_ARGUMENTS_H

#include "collectives_arguments.h"

/* With these an argument stays below 4 KiB. */
#define COVEY_RESHARD_ROUTES 32
#define COVEY_RESHARD_LEVELS 64

enum { COVEY_FROM, COVEY_TO };

typedef struct covey_reshard_level {
    unsigned long long span, reciprocal; /* the latter is (2^64 - 1) / span */
    unsigned long long gaps[2];
} covey_reshard_level;

typedef enum covey_reshard_way { COVEY_RESHARD_KEEP, COVEY_RESHARD_SEND, COVEY_RESHARD_RECEIVE } covey_reshard_way;

typedef struct covey_reshard_route {
    unsigned long long offsets[2], first, bytes;
    unsigned char first_level, level_count;
    unsigned char low_bits[2]; /* of all that can put a side's runs out of alignment, but for its start */
    unsigned char way, peer;
    unsigned char slot; /* in the receiver's staging */
} covey_reshard_route;

typedef struct covey_reshard_routes {
    unsigned count, level_count;
    covey_reshard_route routes[COVEY_RESHARD_ROUTES];
    covey_reshard_level levels[COVEY_RESHARD_LEVELS];
} covey_reshard_routes;

/* How the routes pass through one kind of staging. All ranks have the same. */
typedef struct covey_reshard_pipeline {
    unsigned chunks, slot_bytes;
} covey_reshard_pipeline;

typedef struct covey_reshard_arguments {
    covey_device_launch launch;
    unsigned long long input, output, output_bytes;
    unsigned long long input_reference, output_reference;
    unsigned flags;                      /* covey_kernel_flag bits */
    unsigned char type, prefers_pushing; /* if the buffers allow pulling too */
    covey_reshard_pipeline pipelines[2]; /* for the spare staging, and the large one */
    covey_reshard_routes routes;
} covey_reshard_arguments;

/* Routes between two of a rank's own buffers. */
typedef struct covey_reshard_copy_arguments {
    unsigned long long from, to;
    covey_reshard_routes routes;
} covey_reshard_copy_arguments;

#endif
