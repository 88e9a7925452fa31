/* With one lane, each slice goes straight from its sender to its receiver. With a lane for each local rank, which only
 * an even all-to-all on equal hosts has, it first hops to the local rank on its receiver's rail, so that a rank sends
 * one message to each host. */
#include "base/integer.h"
#include "collective/schedule_verbs.h"

/* One direction of a rank's traffic. */
typedef struct side {
    bool sends;
    const uint64_t *counts; /* by peer, or NULL */
    int sole_peer;          /* or -1 for every rank */
    bool is_unused;
} side;

static side side_of(const covey_schedule *schedule, bool sends)
{
    if (schedule->verb == COVEY_VERB_ALL_TO_ALL) {
        return (side){sends, sends ? schedule->counts : schedule->recv_counts, -1, false};
    }
    if (sends == (schedule->verb == COVEY_VERB_GATHER)) {
        return (side){sends, schedule->counts, schedule->root, false};
    }
    return (side){sends, schedule->counts, -1, schedule->planner->rank != schedule->root};
}

/* The slices of an uneven all-to-all end with a short one, so that two ranks which differ in a count find out. */
static uint64_t slices_in(const covey_schedule *schedule, uint64_t count)
{
    const uint64_t slice = schedule->choice.slice;
    return schedule->recv_counts ? count / slice + 1 : covey_larger(1, covey_divide_up(count, slice));
}

void covey_pairs_bound(covey_schedule *schedule)
{
    const uint64_t longest = covey_schedule_longest(schedule);
    const uint64_t slice = covey_smaller(longest, schedule->choice.slice);
    const uint64_t all = (uint64_t)schedule->planner->layout->size * slice;
    const side out = side_of(schedule, true);
    const side in = side_of(schedule, false);
    schedule->chunk_count = slices_in(schedule, longest);
    schedule->source_count = out.is_unused ? 0 : out.sole_peer < 0 ? all : slice;
    schedule->result_count = in.is_unused ? 0 : in.sole_peer < 0 ? all : slice;
    if (schedule->on_gpu || schedule->choice.lanes > 1) {
        schedule->work_count = schedule->source_count + schedule->result_count;
    } else if (schedule->verb == COVEY_VERB_ALL_TO_ALL && schedule->in_place) {
        schedule->work_count = schedule->source_count;
    }
}

static void plan_on_rails(covey_draft *draft)
{
    const covey_layout *layout = draft->layout;
    const int hosts = layout->host_count;
    const uint64_t slice = covey_draft_slice_count(draft, NULL, 0);
    const uint64_t row = (uint64_t)hosts * slice;
    const uint64_t message = (uint64_t)draft->local_size * slice;
    const uint64_t total = (uint64_t)layout->size * slice;
    const covey_spot first = {COVEY_SPACE_WORK, 0};
    const covey_spot second = {COVEY_SPACE_WORK, total};
    for (int local = 0; local < draft->local_size; local++) {
        for (int host = 0; host < hosts; host++) {
            const uint64_t start = covey_draft_slice_start(draft, NULL, covey_layout_rank(layout, host, local));
            covey_draft_copy(draft, covey_spot_at(COVEY_SPACE_INPUT, start),
                             covey_spot_plus(first, (uint64_t)local * row + (uint64_t)host * slice), slice);
        }
    }
    covey_draft_stage(draft, (covey_local_stage){.verb = COVEY_VERB_ALL_TO_ALL,
                                                 .from = first,
                                                 .to = second,
                                                 .count = row,
                                                 .from_count = total,
                                                 .to_count = total});
    for (uint64_t local = 0; local < (uint64_t)draft->local_size; local++) {
        for (uint64_t host = 0; host < (uint64_t)hosts; host++) {
            covey_draft_copy(draft, covey_spot_plus(second, local * row + host * slice),
                             covey_spot_plus(first, host * message + local * slice), slice);
        }
    }
    draft->chunk->source = first;
    draft->chunk->result = second;
    draft->chunk->source_count = draft->chunk->result_count = total;
    for (int distance = 1; distance < hosts; distance++) {
        const int behind = (draft->host + hosts - distance) % hosts;
        const int ahead = (draft->host + distance) % hosts;
        covey_draft_receive(draft, covey_layout_rank(layout, behind, draft->local_rank), 0, 0,
                            covey_spot_at(COVEY_SPACE_RESULT, (uint64_t)behind * message), message);
        covey_draft_send(draft, covey_layout_rank(layout, ahead, draft->local_rank), 0, 0,
                         covey_spot_at(COVEY_SPACE_SOURCE, (uint64_t)ahead * message), message);
    }
    covey_draft_step(draft, (covey_step){.kind = COVEY_STEP_COPY,
                                         .from = {COVEY_SPACE_SOURCE, (uint64_t)draft->host * message},
                                         .to = {COVEY_SPACE_RESULT, (uint64_t)draft->host * message},
                                         .count = message});
    draft->is_after = true;
    for (int index = 0; index < layout->size; index++) {
        const uint64_t start = covey_draft_slice_start(draft, NULL, layout->ranks[index]);
        covey_draft_copy(draft, covey_spot_plus(second, (uint64_t)index * slice),
                         covey_spot_at(COVEY_SPACE_OUTPUT, start), slice);
    }
}

/* If a host's ranks follow each other, so do their pieces, and one local collective moves them all. */
static bool trades_locally(const covey_draft *draft)
{
    const covey_schedule *schedule = draft->schedule;
    const int span = covey_layout_rank(draft->layout, draft->host, draft->local_size - 1) -
                     covey_layout_rank(draft->layout, draft->host, 0);
    return draft->local_size > 1 && span == draft->local_size - 1 &&
           (schedule->verb == COVEY_VERB_ALL_TO_ALL || draft->layout->host_of[schedule->root] == draft->host);
}

static void trade_locally(covey_draft *draft)
{
    const covey_schedule *schedule = draft->schedule;
    const int first = draft->rank - draft->local_rank;
    uint64_t *counts = covey_draft_numbers(draft, draft->local_size);
    for (int local = 0; local < draft->local_size; local++) {
        counts[local] = schedule->counts ? schedule->counts[first + local] : schedule->count;
    }
    const uint64_t start = covey_draft_piece_start(draft, schedule->counts, first);
    if (schedule->verb == COVEY_VERB_ALL_TO_ALL) {
        covey_draft_trade(
            draft, covey_spot_at(COVEY_SPACE_INPUT, start), counts,
            covey_spot_at(COVEY_SPACE_OUTPUT, covey_draft_piece_start(draft, schedule->recv_counts, first)),
            schedule->recv_counts ? schedule->recv_counts + first : counts);
        return;
    }
    const bool gathers = schedule->verb == COVEY_VERB_GATHER;
    covey_draft_by_pieces(
        draft, schedule->verb, schedule->root - first,
        covey_spot_at(gathers ? COVEY_SPACE_OUTPUT : COVEY_SPACE_INPUT, draft->rank == schedule->root ? start : 0),
        covey_spot_at(gathers ? COVEY_SPACE_INPUT : COVEY_SPACE_OUTPUT, 0), counts);
}

/* The slice that this rank trades with `peer`, in its buffer. Returns whether this chunk has one. */
static bool find_slice(const covey_draft *draft, const side *traffic, int peer, covey_spot *spot, uint64_t *count)
{
    if (traffic->is_unused || (traffic->sole_peer >= 0 && traffic->sole_peer != peer)) {
        return false;
    }
    const int piece = traffic->sole_peer < 0 ? peer : draft->rank;
    const uint64_t origin = traffic->sole_peer < 0 ? 0 : covey_draft_piece_start(draft, traffic->counts, piece);
    *spot = covey_spot_at(traffic->sends ? COVEY_SPACE_INPUT : COVEY_SPACE_OUTPUT,
                          covey_draft_slice_start(draft, traffic->counts, piece) - origin);
    *count = covey_draft_slice_count(draft, traffic->counts, piece);
    return draft->index < slices_in(draft->schedule, traffic->counts ? traffic->counts[piece] : draft->schedule->count);
}

/* Plans one direction, straight on the buffer, or packed at `packed`. Returns how much of that the steps span. */
static uint64_t plan_side(covey_draft *draft, const side *traffic, const covey_spot *packed)
{
    const int size = draft->layout->size;
    const bool skips_host = trades_locally(draft);
    uint64_t span = 0;
    for (int distance = 1; distance < size; distance++) {
        const int peer = (draft->rank + distance) % size;
        covey_spot slice;
        uint64_t count = 0;
        if ((skips_host && draft->layout->host_of[peer] == draft->host) ||
            !find_slice(draft, traffic, peer, &slice, &count)) {
            continue;
        }
        const uint64_t offset = packed ? span : slice.offset;
        span = covey_larger(span, offset + count);
        if (traffic->sends) {
            covey_draft_send(draft, peer, 0, 0, covey_spot_at(COVEY_SPACE_SOURCE, offset), count);
        } else {
            covey_draft_receive(draft, peer, 0, 0, covey_spot_at(COVEY_SPACE_RESULT, offset), count);
        }
        if (packed) {
            const covey_spot place = covey_spot_plus(*packed, offset);
            covey_draft_copy(draft, traffic->sends ? slice : place, traffic->sends ? place : slice, count);
        }
    }
    return span;
}

void covey_pairs_plan(covey_draft *draft)
{
    const covey_schedule *schedule = draft->schedule;
    if (schedule->choice.lanes > 1) {
        plan_on_rails(draft);
        return;
    }
    const side out = side_of(schedule, true);
    const side in = side_of(schedule, false);
    covey_spot from;
    covey_spot to;
    uint64_t count = 0;
    if (trades_locally(draft)) {
        if (draft->index == 0) {
            trade_locally(draft);
        }
    } else if (find_slice(draft, &out, draft->rank, &from, &count) &&
               find_slice(draft, &in, draft->rank, &to, &count)) {
        covey_draft_copy(draft, from, to, count);
    }

    covey_chunk *chunk = draft->chunk;
    const bool packs = schedule->work_count > 0;
    chunk->source = covey_spot_at(packs ? COVEY_SPACE_WORK : COVEY_SPACE_INPUT, 0);
    chunk->source_count = plan_side(draft, &out, packs ? &chunk->source : NULL);
    draft->is_after = true;
    chunk->result =
        schedule->on_gpu ? covey_spot_at(COVEY_SPACE_WORK, chunk->source_count) : covey_spot_at(COVEY_SPACE_OUTPUT, 0);
    chunk->result_count = plan_side(draft, &in, schedule->on_gpu ? &chunk->result : NULL);
}
