/* Who sends what to whom in a reshard. Every rank works out the same answer for any pair, without asking anyone.
 *
 * Each byte of a target shard is fetched from the nearest holders: the rank itself, or else those on its host, or else
 * all of them. Holders that are equally near share the sending.
 *
 * Replicas of a target shard that share a host, and need bytes from other hosts, fetch only a portion of the shard
 * each, and then *relay* the portions to each other. Target shards are disjoint, so no byte enters a host twice.
 */
#ifndef COVEY_MODEL_RESHARD_PLAN_H
#define COVEY_MODEL_RESHARD_PLAN_H

#include "model/reshard_route.h"

typedef struct covey_reshard_plan covey_reshard_plan;

/* This rank's. One that it does not use has no bytes. */
typedef struct covey_reshard_buffers {
    const void *input;
    void *output;
    uint64_t input_bytes, output_bytes;
    covey_type type;
} covey_reshard_buffers;

/* What holds for all ranks. */
typedef struct covey_reshard_summary {
    uint64_t most_held, most_wanted; /* the bytes of the largest source shard, and target shard */
    int source_replicas, target_replicas;
    int most_relayers; /* of one shard on one host; 1 if nothing is relayed */
} covey_reshard_summary;

/* The shardings have been checked. The plan is one flat block of `*bytes`; free it with free(). */
covey_status covey_reshard_plan_create(const covey_comm *comm, const covey_reshard_buffers *buffers,
                                       const covey_box *whole, const covey_sharding *source,
                                       const covey_sharding *target, covey_reshard_plan **plan, size_t *bytes);

const covey_reshard_buffers *covey_reshard_plan_buffers(const covey_reshard_plan *plan);
const covey_reshard_summary *covey_reshard_plan_summary(const covey_reshard_plan *plan);

/* From the sender's input to the receiver's output. The two may be one rank. */
covey_route covey_reshard_plan_fetch(const covey_reshard_plan *plan, int sender, int receiver);

/* From the sender's output, once it has fetched, to the receiver's. */
covey_route covey_reshard_plan_relay(const covey_reshard_plan *plan, int sender, int receiver);

#endif
