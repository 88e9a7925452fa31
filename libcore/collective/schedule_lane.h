/* The steps of one lane, which is one rank of each host. Its vector is cut into blocks, and each has a host that owns
 * it: reducing leaves a block with its owner, and spreading takes it from there to all. */
#ifndef COVEY_COLLECTIVE_SCHEDULE_LANE_H
#define COVEY_COLLECTIVE_SCHEDULE_LANE_H

#include "collective/schedule_draft.h"

typedef struct covey_lane {
    covey_draft *draft;
    covey_pattern pattern;
    int block_count; /* 1, or one for each host */
    uint64_t *owners, *offsets, *counts;
    int own;    /* the block that this host owns, or -1 */
    int round;  /* counted alike on all hosts */
    int origin; /* a host that has the whole vector in SOURCE and is sent none of it, or -1 */
} covey_lane;

/* Gives each host a block, in the order that suits the pattern, or gives a single one to `sole_owner` if that is not
 * -1. The caller sets the offsets and counts. For the logarithmic pattern the blocks must follow each other. */
void covey_lane_begin(covey_lane *lane, covey_draft *draft, int sole_owner);

/* Reduces SOURCE, and leaves this host's block at `final`. Partial results go to `sums`, which is as long as the
 * vector, and what arrives goes to `inbox`, which holds the longest block once for each host. */
void covey_lane_reduce(covey_lane *lane, covey_spot sums, covey_spot inbox, covey_spot final);

/* From each block in its owner's RESULT to all of them in every RESULT. */
void covey_lane_spread(covey_lane *lane);

/* From `mine` to the block's place in the RESULT of `host`. */
void covey_lane_collect(covey_lane *lane, int host, covey_spot mine);

/* From the origin to each block's owner. */
void covey_lane_deal(covey_lane *lane);

/* All-reduces SOURCE into RESULT by exchanging all of it in each round. */
void covey_lane_butterfly(covey_lane *lane, uint64_t count);

void covey_lane_barrier(covey_lane *lane);

#endif
