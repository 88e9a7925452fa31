/* A chunk while it is being planned. Running out of memory is noted, and reported once at the end. */
#ifndef COVEY_COLLECTIVE_SCHEDULE_DRAFT_H
#define COVEY_COLLECTIVE_SCHEDULE_DRAFT_H

#include "collective/cost.h"

typedef struct covey_draft {
    const covey_schedule *schedule;
    const covey_layout *layout;
    covey_chunk *chunk;
    uint64_t index;
    int rank, host, local_rank, local_size;
    int lane;      /* that this rank carries, or -1 */
    bool is_after; /* where stages go */
    bool has_failed;
    size_t numbers_used;
    const uint64_t *starts, *recv_starts; /* by rank, of uneven pieces */
} covey_draft;

covey_status covey_draft_begin(covey_draft *draft, const covey_schedule *schedule, uint64_t index, covey_chunk *chunk);

/* Zeroed, and alive until the chunk is filled again. There is room for 3 a host and 8 a local rank. */
uint64_t *covey_draft_numbers(covey_draft *draft, int count);

/* Joins the copy before it, as a longer row or as another one, if it can. */
void covey_draft_copy(covey_draft *draft, covey_spot from, covey_spot to, uint64_t count);
void covey_draft_stage(covey_draft *draft, covey_local_stage stage);
void covey_draft_step(covey_draft *draft, covey_step step);
void covey_draft_wait(covey_draft *draft);

/* `round` and `part` tell a pair's messages in one chunk apart. */
void covey_draft_send(covey_draft *draft, int peer, int round, int part, covey_spot from, uint64_t count);
void covey_draft_receive(covey_draft *draft, int peer, int round, int part, covey_spot to, uint64_t count);

/* The local rank that carries `lane` on `host`. It grows with the lane. */
int covey_draft_carrier(const covey_draft *draft, int host, int lane);

/* Where a rank's piece starts, where this chunk's slice of it starts, and how long that is. `counts` may be NULL. */
uint64_t covey_draft_piece_start(const covey_draft *draft, const uint64_t *counts, int rank);
uint64_t covey_draft_slice_start(const covey_draft *draft, const uint64_t *counts, int rank);
uint64_t covey_draft_slice_count(const covey_draft *draft, const uint64_t *counts, int rank);

/* Where part `index` starts, if `count` elements are cut into nearly equal parts. Long parts start on cache lines. */
uint64_t covey_cut(uint64_t count, int parts, int index);

static inline covey_spot covey_spot_at(covey_space space, uint64_t offset)
{
    return (covey_spot){space, offset};
}

static inline covey_spot covey_spot_plus(covey_spot spot, uint64_t offset)
{
    return (covey_spot){spot.space, spot.offset + offset};
}

#endif
