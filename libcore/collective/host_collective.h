/* One rank's running host collective: a machine that does a bounded piece of work each time it is advanced, and never
 * waits. host_collective.c steers it, host_staged.c and host_direct.c move the data, and host_custom_op.c passes it
 * through the caller's functions. */
#ifndef COVEY_COLLECTIVE_HOST_COLLECTIVE_H
#define COVEY_COLLECTIVE_HOST_COLLECTIVE_H

#include "collective/host_plan.h"
#include "comm/call_meeting.h"
#include "cpu/reduce.h"
#include "transport/transport.h"

/* Its data lies at `offset` in every rank's box, and a pre-multiplied sum's scalar in the word before. */
typedef struct covey_host_member {
    const covey_operation *operation;
    covey_host_plan plan;
    size_t offset;
    bool streams; /* its output bypasses the cache */
    bool maps_input,
        maps_output; /* through a custom op. Places in such a buffer count as if it held the call's type. */
} covey_host_member;

/* The first line of a box at the first meeting of a collective that is not small. */
typedef struct covey_host_offer {
    uint64_t stamp;
    uint64_t input, output; /* the transport's references */
    uint32_t is_reachable;  /* every buffer that peers would need can be reached */
    uint32_t has_withheld;  /* it has staged nothing, in the hope of a zero-copy path */
    uint64_t longest;       /* for an uneven all-to-all: the bytes of its longest piece */
    uint64_t balance;       /* for an uneven all-to-all: all ranks' add up to 0 if all pairs agree */
    uint64_t reserved;
    uint64_t scalar;
} covey_host_offer;

typedef enum covey_host_phase {
    COVEY_HOST_IDLE,
    COVEY_HOST_SMALL,
    COVEY_HOST_OFFERED,
    COVEY_HOST_STAGED,
    COVEY_HOST_DIRECT,
    COVEY_HOST_LEAVING
} covey_host_phase;

typedef struct covey_host_collective {
    covey_calls *calls;
    covey_transport *transport;
    covey_host_facts facts;
    int rank, size;
    covey_simd simd;

    char *trays;
    size_t tray_stride;
    bool trays_are_swapped;

    covey_host_phase phase;
    bool has_failed; /* a custom op's function did, and with it the communicator; this rank joins no more meetings */
    uint64_t round;  /* staged: the next one */
    int distance;    /* direct: how many peers are done */
    uint64_t moved;  /* direct: the bytes done of the current piece */
    covey_signature planned; /* of the lone small collective that members[0] is set up for, if `is_planned` */
    bool is_planned;
    int member_count;
    covey_host_member members[COVEY_MOST_FUSED];

    /* Room for a reduction's arguments, one for each rank. */
    const void **inputs;
    void **outputs;
    uint64_t *scalars;
} covey_host_collective;

size_t covey_host_collective_area_bytes(int size);
covey_status covey_host_collective_open(covey_host_collective *self, covey_comm *comm, covey_transport *transport,
                                        void *area);
void covey_host_collective_close(covey_host_collective *self);

/* Starts the collective at batch[0] as call `number`, and with it those of the next ones that can share its meeting.
 * Returns how many entries of the batch that covers. `signature`, if set, stands in for a lone operation's. */
int covey_host_collective_start(covey_host_collective *self, const covey_operation *batch, int count, uint64_t number,
                                const covey_signature *signature);

/* What advancing does for small collectives once their meeting is complete. It leaves `has_failed` to the caller. */
void covey_host_collective_finish_small(covey_host_collective *self);

/* Gives COVEY_IN_PROGRESS if it could do nothing. The collective is done when the phase is COVEY_HOST_IDLE again. */
covey_status covey_host_collective_advance(covey_host_collective *self);

/* ---- Between the four files ------------------------------------------------------------------------------------- */

/* A chunk passes through these in turn, with a meeting after each but the last. Only two shots need the third. */
void covey_host_stage(covey_host_collective *self, const covey_host_member *member, uint64_t chunk);
void covey_host_consume(covey_host_collective *self, const covey_host_member *member, uint64_t chunk);
void covey_host_collect(covey_host_collective *self, const covey_host_member *member, uint64_t chunk);

/* Reduces `bytes` of self->inputs into the first `output_count` of self->outputs, with the built-in op. */
void covey_host_reduce(covey_host_collective *self, const covey_host_member *member, size_t bytes, int output_count,
                       uint32_t streamed);

/* The same work, and where this rank's own buffers come into it. */
typedef struct covey_host_share {
    size_t bytes;
    int output_count;
    uint32_t streamed;
    uint64_t input_start;  /* of a mapped input, which stands for this rank's entry of self->inputs... */
    bool is_own_staged;    /* ...unless that points to what the prologue has already given */
    uint64_t output_start; /* of a mapped output, which stands for self->outputs[0] */
} covey_host_share;

void covey_host_reduce_custom(covey_host_collective *self, const covey_host_member *member,
                              const covey_host_share *share);

static inline void covey_host_reduce_share(covey_host_collective *self, const covey_host_member *member,
                                           covey_host_share share)
{
    if (member->operation->custom != NULL) {
        covey_host_reduce_custom(self, member, &share);
    } else {
        covey_host_reduce(self, member, share.bytes, share.output_count, share.streamed);
    }
}

/* Copies from a mapped input, and to a mapped output. */
void covey_host_map_input(covey_host_collective *self, const covey_host_member *member, char *target, uint64_t start,
                          size_t bytes);
void covey_host_map_output(covey_host_collective *self, const covey_host_member *member, const char *source,
                           uint64_t start, size_t bytes);

/* NULL for a mapped output. */
static inline void *covey_host_output_at(const covey_host_member *member, uint64_t start)
{
    return member->maps_output ? NULL : (char *)member->operation->output + start;
}

/* Fills in the references of this rank's offer, and whether they suffice. */
void covey_host_direct_offer(const covey_host_collective *self, covey_host_offer *offer);

/* Does a burst of this rank's share, on the buffers that the latest meeting named. COVEY_IN_PROGRESS if more is left.
 */
covey_status covey_host_direct_advance(covey_host_collective *self);

static inline const covey_host_offer *covey_host_offer_of(const covey_host_collective *self, int rank)
{
    return (const covey_host_offer *)(const void *)covey_inbox(self->calls, rank);
}

/* What follows the offer of an uneven all-to-all: where each piece sent starts and the last ends, and then the counts
 * received. */
static inline const uint64_t *covey_host_tables_of(const covey_host_collective *self, int rank)
{
    return (const uint64_t *)(const void *)(covey_host_offer_of(self, rank) + 1);
}

static inline uint64_t covey_host_piece_bytes(const covey_host_member *member, const uint64_t *counts, int rank)
{
    return (counts != NULL ? counts[rank] : member->operation->count) * member->plan.element;
}

static inline uint64_t covey_host_piece_start(const covey_host_member *member, const uint64_t *counts, int rank)
{
    uint64_t elements = member->operation->count * (uint64_t)rank;
    for (int earlier = 0; counts != NULL && earlier < rank; earlier++) {
        elements += counts[earlier];
    }
    return elements * member->plan.element;
}

/* The counts of the pieces in a joined output. */
static inline const uint64_t *covey_host_output_counts(const covey_operation *operation)
{
    return operation->verb == COVEY_VERB_ALL_TO_ALL ? operation->recv_counts : operation->counts;
}

/* How much of [start, start + limit) lies within `bytes`. */
static inline size_t covey_host_clip(uint64_t bytes, uint64_t start, size_t limit)
{
    return start >= bytes ? 0 : bytes - start < limit ? (size_t)(bytes - start) : limit;
}

#endif
