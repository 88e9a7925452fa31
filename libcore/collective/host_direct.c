/* The zero-copy path: between two meetings, ranks read and write each other's buffers where they lie. Each byte of an
 * output has one writer, and in a call in place that rank is also the only reader of the input under it. */
#include "base/error.h"
#include "base/integer.h"
#include "collective/host_collective.h"

typedef struct transfer {
    int peer;
    uint64_t remote_start, local_start, bytes;
} transfer;

/* Peers write the outputs of these, so that all ranks share the work. */
static bool is_pushed(covey_verb verb)
{
    return verb == COVEY_VERB_ALL_REDUCE || verb == COVEY_VERB_REDUCE || verb == COVEY_VERB_GATHER;
}

static bool name_buffer(const covey_host_collective *self, const void *memory, uint64_t bytes, uint64_t *reference)
{
    covey_transport *transport = self->transport;
    if (bytes == 0) {
        return true;
    }
    *reference = transport->ops->reference(transport, memory, bytes);
    for (int peer = 0; peer < self->size; peer++) {
        if (!transport->ops->reaches(transport, peer, *reference)) {
            return false;
        }
    }
    return true;
}

void covey_host_direct_offer(const covey_host_collective *self, covey_host_offer *offer)
{
    const covey_operation *operation = self->members[0].operation;
    const bool swaps =
        operation->verb == COVEY_VERB_ALL_TO_ALL && operation->input == operation->output && operation->input_bytes > 0;
    /* A prologue or an epilogue runs on the rank whose buffer it is, so no peer may go to that buffer itself. */
    const bool is_private = self->members[0].maps_input || (self->members[0].maps_output && is_pushed(operation->verb));
    const bool can_reduce =
        !covey_verb_reduces(operation->verb) || (self->transport->ops->address != NULL && !is_private);
    offer->is_reachable =
        !swaps && can_reduce && name_buffer(self, operation->input, operation->input_bytes, &offer->input) &&
        (!is_pushed(operation->verb) || name_buffer(self, operation->output, operation->output_bytes, &offer->output));
}

static void *address_of(const covey_host_collective *self, int rank, uint64_t reference)
{
    return self->transport->ops->address(self->transport, rank, reference);
}

static int aim_outputs(covey_host_collective *self, uint64_t start)
{
    const covey_operation *operation = self->members[0].operation;
    if (operation->verb == COVEY_VERB_REDUCE_SCATTER) {
        self->outputs[0] = covey_host_output_at(&self->members[0], self->moved);
        return 1;
    }
    const int count = operation->verb == COVEY_VERB_ALL_REDUCE ? self->size : 1;
    for (int index = 0; index < count; index++) {
        const int rank = operation->verb == COVEY_VERB_ALL_REDUCE ? index : operation->root;
        self->outputs[index] = address_of(self, rank, covey_host_offer_of(self, rank)->output + start);
    }
    return count;
}

static covey_status reduce_burst(covey_host_collective *self)
{
    const covey_host_member *member = &self->members[0];
    const covey_operation *operation = member->operation;
    uint64_t start = covey_host_piece_start(member, operation->counts, self->rank);
    uint64_t bytes = covey_host_piece_bytes(member, operation->counts, self->rank);
    if (operation->verb != COVEY_VERB_REDUCE_SCATTER) {
        const uint64_t share = covey_round_up((bytes - 1) / (uint64_t)self->size + 1, COVEY_LINE);
        start = share * (uint64_t)self->rank;
        bytes = covey_host_clip(bytes, start, share);
    }
    const size_t limit = covey_round_up(COVEY_HOST_BURST / (size_t)self->size, 4096);
    const size_t burst = covey_host_clip(bytes, self->moved, limit);
    if (burst == 0) {
        return COVEY_OK;
    }
    COVEY_TRY(self->transport->ops->enter(self->transport));
    for (int rank = 0; rank < self->size; rank++) {
        self->inputs[rank] = address_of(self, rank, covey_host_offer_of(self, rank)->input + start + self->moved);
    }
    const int outputs = aim_outputs(self, start + self->moved);
    covey_host_reduce_share(self, member,
                            (covey_host_share){.bytes = burst,
                                               .output_count = outputs,
                                               .streamed = member->streams ? UINT32_MAX : 0,
                                               .output_start = self->moved});
    COVEY_TRY(self->transport->ops->leave(self->transport));
    self->moved += burst;
    return self->moved < bytes ? COVEY_IN_PROGRESS : COVEY_OK;
}

static int transfer_count(const covey_host_collective *self)
{
    const covey_verb verb = self->members[0].operation->verb;
    return verb == COVEY_VERB_ALL_GATHER || verb == COVEY_VERB_ALL_TO_ALL ? self->size : 1;
}

static transfer current_transfer(const covey_host_collective *self)
{
    const covey_host_member *member = &self->members[0];
    const covey_operation *operation = member->operation;
    const covey_verb verb = operation->verb;
    if (verb != COVEY_VERB_ALL_GATHER && verb != COVEY_VERB_ALL_TO_ALL) {
        const uint64_t start = covey_host_piece_start(member, operation->counts, self->rank);
        return (transfer){operation->root, verb == COVEY_VERB_BROADCAST ? 0 : start, 0,
                          covey_host_piece_bytes(member, operation->counts, self->rank)};
    }
    const int peer = (self->rank + self->distance) % self->size;
    const uint64_t *counts = covey_host_output_counts(operation);
    transfer piece = {peer, 0, covey_host_piece_start(member, counts, peer),
                      covey_host_piece_bytes(member, counts, peer)};
    if (verb == COVEY_VERB_ALL_TO_ALL) {
        piece.remote_start = counts != NULL ? covey_host_tables_of(self, peer)[self->rank] * member->plan.element
                                            : covey_host_piece_start(member, NULL, self->rank);
    }
    return piece;
}

static covey_status move(const covey_host_collective *self, const transfer *piece, size_t bytes)
{
    const covey_host_member *member = &self->members[0];
    const covey_host_offer *offer = covey_host_offer_of(self, piece->peer);
    covey_transport *transport = self->transport;
    const uint64_t remote = piece->remote_start + self->moved;
    const uint64_t local = piece->local_start + self->moved;
    if (member->operation->verb == COVEY_VERB_GATHER) {
        const bool streams = covey_host_plan_streams(self->size, piece->bytes);
        return transport->ops->put(transport, piece->peer, offer->output + remote,
                                   (const char *)member->operation->input + local, bytes,
                                   streams ? COVEY_TRANSFER_STREAMED : 0);
    }
    return transport->ops->get(transport, piece->peer, offer->input + remote, (char *)member->operation->output + local,
                               bytes, member->streams ? COVEY_TRANSFER_STREAMED : 0);
}

covey_status covey_host_direct_advance(covey_host_collective *self)
{
    if (covey_verb_reduces(self->members[0].operation->verb)) {
        return reduce_burst(self);
    }
    for (size_t budget = COVEY_HOST_BURST; self->distance < transfer_count(self); self->distance++, self->moved = 0) {
        const transfer piece = current_transfer(self);
        const size_t bytes = covey_host_clip(piece.bytes, self->moved, budget);
        if (bytes > 0) {
            COVEY_TRY(move(self, &piece, bytes));
        }
        budget -= bytes;
        self->moved += bytes;
        if (self->moved < piece.bytes) {
            return COVEY_IN_PROGRESS;
        }
    }
    return COVEY_OK;
}
