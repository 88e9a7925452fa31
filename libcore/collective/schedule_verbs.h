/* The three families of collectives. For each, one function sets a schedule's bounds, and one plans a chunk. */
#ifndef COVEY_COLLECTIVE_SCHEDULE_VERBS_H
#define COVEY_COLLECTIVE_SCHEDULE_VERBS_H

#include "collective/schedule_draft.h"

/* All-reduce, reduce, broadcast and barrier: each lane carries a share of one vector. */
void covey_shares_bound(covey_schedule *schedule);
void covey_shares_plan(covey_draft *draft);

/* All-gather and reduce-scatter: each lane carries the pieces of some ranks of each host. */
void covey_pieces_bound(covey_schedule *schedule);
void covey_pieces_plan(covey_draft *draft);

/* All-to-all, gather and scatter: each piece has one sender and one receiver. */
void covey_pairs_bound(covey_schedule *schedule);
void covey_pairs_plan(covey_draft *draft);

/* A local reduce-scatter, all-gather, gather or scatter, with a count for each local rank. */
void covey_draft_by_pieces(covey_draft *draft, covey_verb verb, int root, covey_spot whole, covey_spot piece,
                           const uint64_t *counts);

/* A local all-to-all. */
void covey_draft_trade(covey_draft *draft, covey_spot from, const uint64_t *counts, covey_spot to,
                       const uint64_t *recv_counts);

/* The longest piece. */
uint64_t covey_schedule_longest(const covey_schedule *schedule);

#endif
