/* Moving one chunk of a collective through shared memory. A rank never stages what only it will read, and it stages a
 * chunk before it writes that chunk of its output, which is what makes calls in place safe.
 *
 * Small data, and data that goes one way or to many readers, lies in the writer's box. The rest travels in trays. Each
 * pair of ranks has two, one held by each, and they swap them at every meeting of a collective that uses trays. So a
 * rank always writes the lines that it has just read, which are in its cache already: a line crosses between cores once
 * for each delivery, where a line of a box crosses twice, to be read and to be taken back.
 */
#include <string.h>

#include "base/types.h"
#include "collective/host_collective.h"

/* A range of bytes of a buffer. */
typedef struct span {
    uint64_t start;
    size_t bytes;
} span;

static span slice_of(const covey_host_member *member, uint64_t chunk, uint64_t piece_start, uint64_t piece_bytes)
{
    const uint64_t done = chunk * member->plan.slice;
    return (span){piece_start + done, covey_host_clip(piece_bytes, done, member->plan.slice)};
}

/* In two shots a chunk is one contiguous range, of which each rank reduces a share. */
static span share_of(const covey_host_collective *self, const covey_host_member *member, uint64_t chunk, int rank)
{
    const uint64_t start = (chunk * (uint64_t)self->size + (uint64_t)rank) * member->plan.slice;
    return (span){start, covey_host_clip(covey_host_piece_bytes(member, NULL, 0), start, member->plan.slice)};
}

/* The one that this rank holds now. */
static char *tray_of(const covey_host_collective *self, int peer)
{
    const size_t row = (size_t)(self->trays_are_swapped ? peer : self->rank);
    const size_t column = (size_t)(self->trays_are_swapped ? self->rank : peer);
    return self->trays + (row * (size_t)self->size + column) * self->tray_stride;
}

static char *out_lane(const covey_host_collective *self, const covey_host_member *member, int lane)
{
    if (member->plan.uses_trays) {
        return tray_of(self, lane);
    }
    return covey_outbox(self->calls) + member->offset + (size_t)lane * member->plan.slice;
}

static const char *in_lane(const covey_host_collective *self, const covey_host_member *member, int rank, int lane)
{
    if (member->plan.uses_trays) {
        return tray_of(self, rank);
    }
    return covey_inbox(self->calls, rank) + member->offset + (size_t)lane * member->plan.slice;
}

static void stage_span(covey_host_collective *self, const covey_host_member *member, int lane, span part)
{
    if (member->maps_input) {
        covey_host_map_input(self, member, out_lane(self, member, lane), part.start, part.bytes);
    } else if (part.bytes > 0) {
        memcpy(out_lane(self, member, lane), (const char *)member->operation->input + part.start, part.bytes);
    }
}

static void stage_pieces(covey_host_collective *self, const covey_host_member *member, uint64_t chunk)
{
    uint64_t start = 0;
    for (int peer = 0; peer < self->size; peer++) {
        const uint64_t bytes = covey_host_piece_bytes(member, member->operation->counts, peer);
        if (peer != self->rank) {
            stage_span(self, member, peer, slice_of(member, chunk, start, bytes));
        }
        start += bytes;
    }
}

static void stage_shares(covey_host_collective *self, const covey_host_member *member, uint64_t chunk)
{
    for (int peer = 0; peer < self->size; peer++) {
        if (peer != self->rank) {
            stage_span(self, member, peer, share_of(self, member, chunk, peer));
        }
    }
}

void covey_host_stage(covey_host_collective *self, const covey_host_member *member, uint64_t chunk)
{
    const covey_operation *operation = member->operation;
    const covey_verb verb = operation->verb;
    const bool is_root = self->rank == operation->root;
    if (member->plan.two_shot) {
        stage_shares(self, member, chunk);
    } else if (verb == COVEY_VERB_REDUCE_SCATTER || verb == COVEY_VERB_ALL_TO_ALL ||
               (verb == COVEY_VERB_SCATTER && is_root)) {
        stage_pieces(self, member, chunk);
    } else if (verb == COVEY_VERB_ALL_REDUCE || verb == COVEY_VERB_ALL_GATHER ||
               (verb == COVEY_VERB_BROADCAST && is_root) ||
               ((verb == COVEY_VERB_REDUCE || verb == COVEY_VERB_GATHER) && !is_root)) {
        const int lane = member->plan.uses_trays ? 1 - self->rank : 0; /* only a pair gathers through trays */
        stage_span(self, member, lane,
                   slice_of(member, chunk, 0, covey_host_piece_bytes(member, operation->counts, self->rank)));
    }
    if (operation->op == COVEY_PREMUL_SUM) {
        memcpy(covey_outbox(self->calls) + member->offset - sizeof(uint64_t), &operation->scalar, sizeof(uint64_t));
    }
}

void covey_host_reduce(covey_host_collective *self, const covey_host_member *member, size_t bytes, int output_count,
                       uint32_t streamed)
{
    const covey_operation *operation = member->operation;
    for (int rank = 0; operation->op == COVEY_PREMUL_SUM && rank < self->size; rank++) {
        memcpy(&self->scalars[rank], covey_inbox(self->calls, rank) + member->offset - sizeof(uint64_t),
               sizeof(uint64_t));
    }
    const covey_type real = covey_type_real(operation->type);
    const size_t element = real == operation->type ? member->plan.element : member->plan.element / 2;
    const covey_reduction reduction = {
        .inputs = self->inputs,
        .input_count = self->size,
        .outputs = self->outputs,
        .output_count = output_count,
        .count = bytes >> __builtin_ctzll(element),
        .scalars = self->scalars,
        .streamed = streamed,
    };
    covey_cpu_reducer(self->simd, real, operation->op)(&reduction);
}

static void aim_inputs(covey_host_collective *self, const covey_host_member *member, int lane, uint64_t own_start)
{
    for (int rank = 0; rank < self->size; rank++) {
        self->inputs[rank] = in_lane(self, member, rank, lane);
    }
    if (!member->maps_input) {
        self->inputs[self->rank] = (const char *)member->operation->input + own_start;
    }
}

static void reduce_piece(covey_host_collective *self, const covey_host_member *member, uint64_t chunk, int lane)
{
    const covey_operation *operation = member->operation;
    const span part = slice_of(member, chunk, 0, covey_host_piece_bytes(member, operation->counts, lane));
    if (part.bytes == 0) {
        return;
    }
    const uint64_t own_start = covey_host_piece_start(member, operation->counts, lane) + part.start;
    aim_inputs(self, member, lane, own_start);
    self->outputs[0] = covey_host_output_at(member, part.start);
    covey_host_reduce_share(self, member,
                            (covey_host_share){.bytes = part.bytes,
                                               .output_count = 1,
                                               .streamed = member->streams,
                                               .input_start = own_start,
                                               .is_own_staged = operation->verb == COVEY_VERB_ALL_REDUCE,
                                               .output_start = part.start});
}

static bool wants_result(const covey_host_collective *self, const covey_operation *operation)
{
    return operation->verb == COVEY_VERB_ALL_REDUCE || self->rank == operation->root;
}

/* The result goes back in the trays that brought the terms. */
static void reduce_share(covey_host_collective *self, const covey_host_member *member, uint64_t chunk)
{
    const covey_operation *operation = member->operation;
    const span share = share_of(self, member, chunk, self->rank);
    if (share.bytes == 0) {
        return;
    }
    aim_inputs(self, member, self->rank, share.start);
    const bool keeps = wants_result(self, operation);
    int outputs = 0;
    if (keeps) {
        self->outputs[outputs++] = covey_host_output_at(member, share.start);
    }
    for (int peer = 0; peer < self->size; peer++) {
        if (peer != self->rank && (operation->verb == COVEY_VERB_ALL_REDUCE || peer == operation->root)) {
            self->outputs[outputs++] = tray_of(self, peer);
        }
    }
    covey_host_reduce_share(self, member,
                            (covey_host_share){.bytes = share.bytes,
                                               .output_count = outputs,
                                               .streamed = keeps && member->streams,
                                               .input_start = share.start,
                                               .output_start = share.start});
}

static void deliver(covey_host_collective *self, const covey_host_member *member, span part, const char *source)
{
    if (member->maps_output) {
        covey_host_map_output(self, member, source, part.start, part.bytes);
        return;
    }
    char *output = (char *)member->operation->output + part.start;
    if (output == source) {
        return;
    }
    if (member->streams) {
        covey_cpu_copy_streaming(self->simd, output, source, part.bytes);
    } else {
        memcpy(output, source, part.bytes);
    }
}

/* Takes a slice of what `source` has in `lane` to the piece of the output that starts at `start`. */
static void take(covey_host_collective *self, const covey_host_member *member, uint64_t chunk, int source, int lane,
                 uint64_t start, uint64_t bytes)
{
    const covey_operation *operation = member->operation;
    const span part = slice_of(member, chunk, start, bytes);
    if (part.bytes == 0) {
        return;
    }
    if (source != self->rank) {
        deliver(self, member, part, in_lane(self, member, source, lane));
        return;
    }
    const uint64_t own_start = covey_host_piece_start(member, operation->counts, lane) + (part.start - start);
    deliver(self, member, part, (const char *)operation->input + own_start);
}

static void take_from_all(covey_host_collective *self, const covey_host_member *member, uint64_t chunk, int lane)
{
    const uint64_t *counts = covey_host_output_counts(member->operation);
    uint64_t start = 0;
    for (int source = 0; source < self->size; source++) {
        const uint64_t bytes = covey_host_piece_bytes(member, counts, source);
        take(self, member, chunk, source, lane, start, bytes);
        start += bytes;
    }
}

void covey_host_consume(covey_host_collective *self, const covey_host_member *member, uint64_t chunk)
{
    const covey_operation *operation = member->operation;
    switch (operation->verb) {
    case COVEY_VERB_ALL_REDUCE:
    case COVEY_VERB_REDUCE:
        if (member->plan.two_shot) {
            reduce_share(self, member, chunk);
        } else if (wants_result(self, operation)) {
            reduce_piece(self, member, chunk, 0);
        }
        break;
    case COVEY_VERB_REDUCE_SCATTER:
        reduce_piece(self, member, chunk, self->rank);
        break;
    case COVEY_VERB_BROADCAST:
    case COVEY_VERB_SCATTER:
        take(self, member, chunk, operation->root, operation->verb == COVEY_VERB_SCATTER ? self->rank : 0, 0,
             covey_host_piece_bytes(member, operation->counts, self->rank));
        break;
    case COVEY_VERB_ALL_GATHER:
    case COVEY_VERB_GATHER:
        if (operation->verb == COVEY_VERB_ALL_GATHER || self->rank == operation->root) {
            take_from_all(self, member, chunk, 0);
        }
        break;
    case COVEY_VERB_ALL_TO_ALL:
        take_from_all(self, member, chunk, self->rank);
        break;
    default:
        break;
    }
}

void covey_host_collect(covey_host_collective *self, const covey_host_member *member, uint64_t chunk)
{
    if (!wants_result(self, member->operation)) {
        return;
    }
    /* Each rank starts with another peer, so that they do not all queue at one core's cache. */
    for (int distance = 1; distance < self->size; distance++) {
        const int peer = (self->rank + distance) % self->size;
        const span share = share_of(self, member, chunk, peer);
        if (share.bytes > 0) {
            deliver(self, member, share, tray_of(self, peer));
        }
    }
}
