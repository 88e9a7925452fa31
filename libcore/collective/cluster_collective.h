/* One rank's running collective on host memory across hosts: a machine that never waits. It starts each chunk's stages
 * as errands on the local communicator, in the schedule's order, while the steps of earlier chunks run.
 *
 * A reduction that must change its input or its output (cluster_arithmetic.h) goes slab by slab: each is prepared in a
 * bounded buffer, reduced by a schedule of its own, and finished from there. Any other call is a single slab.
 */
#ifndef COVEY_COLLECTIVE_CLUSTER_COLLECTIVE_H
#define COVEY_COLLECTIVE_CLUSTER_COLLECTIVE_H

#include "collective/cluster_run.h"
#include "collective/host_errand.h"

/* Memory that only ever grows. */
typedef struct covey_room {
    char *memory;
    size_t bytes;
} covey_room;

typedef struct covey_chunk_slot {
    covey_chunk chunk;
    covey_run run;
    covey_room work, scratch;
} covey_chunk_slot;

typedef enum covey_cluster_phase {
    COVEY_CLUSTER_IDLE,
    COVEY_CLUSTER_SLAB,   /* the next slab is to start */
    COVEY_CLUSTER_CHUNKS, /* its schedule runs */
    COVEY_CLUSTER_FINISH, /* its sums become the output */
    COVEY_CLUSTER_SCRIPT  /* in place of those three */
} covey_cluster_phase;

/* The owner sets the first four fields, and zeroes the rest. */
typedef struct covey_cluster_collective {
    covey_comm *comm, *local;
    const covey_planner *planner;
    covey_exchange *exchange;

    covey_cluster_phase phase;
    covey_verb verb; /* of its signature */
    bool is_named;   /* it is the user's call, whose algorithm is reported */
    const covey_operation *operation;
    covey_arithmetic arithmetic;
    covey_envelope envelope;

    /* In elements of the buffer, or for a reduce-scatter of each piece. */
    uint64_t slab_start, slab_count, longest, finished;
    bool uses_slabs;
    covey_operation slab;
    covey_room slab_input, slab_output, slab_counts;

    covey_schedule schedule;
    size_t planned_element; /* the size for which that was made */
    bool has_chunk;         /* its only chunk is still in the first slot */
    uint64_t begun, ended;  /* chunks whose `before` stages, and whose `after` stages, are all done */
    bool has_paused;        /* in a long combine, so that the owner can advance the exchange */
    int stage;              /* the next of the present list; -1 between lists */
    bool has_errand;
    covey_host_errand errand;
    covey_chunk_slot slots[COVEY_SCHEDULE_DEPTH];
} covey_cluster_collective;

/* `signature`, if set, stands in for the operation's. */
void covey_cluster_collective_start(covey_cluster_collective *self, const covey_operation *operation,
                                    const covey_signature *signature);

/* COVEY_IN_PROGRESS if it could do nothing. The caller helps the errands and advances the exchange. The collective is
 * done when the phase is COVEY_CLUSTER_IDLE again. */
covey_status covey_cluster_collective_advance(covey_cluster_collective *self);

/* Gives the ranks that it waits for on the network, up to `capacity`. */
int covey_cluster_collective_list_waits(const covey_cluster_collective *self, int *peers, int capacity);

void covey_cluster_collective_close(covey_cluster_collective *self);

#endif
