/* A host reduces or splits a chunk into one share for each lane, the lanes cross the network side by side, and the
 * host joins the shares again. */
#include "base/integer.h"
#include "collective/schedule_lane.h"
#include "collective/schedule_verbs.h"

static const covey_spot work = {COVEY_SPACE_WORK, 0};
static const covey_spot scratch = {COVEY_SPACE_SCRATCH, 0};
static const covey_spot result = {COVEY_SPACE_RESULT, 0};

typedef struct shares {
    covey_spot input, output; /* of the chunk */
    uint64_t total;
    uint64_t *counts;       /* by local rank */
    uint64_t offset, count; /* this rank's */
} shares;

void covey_shares_bound(covey_schedule *schedule)
{
    const uint64_t hosts = (uint64_t)schedule->planner->layout->host_count;
    const uint64_t total = covey_smaller(schedule->count, schedule->choice.slice);
    const uint64_t lanes = (uint64_t)schedule->choice.lanes;
    /* A shorter last chunk may be cut less evenly, but rounding never adds more than a sixteenth and one. */
    const uint64_t share = lanes == 1 ? total : total / lanes + total / lanes / 16 + 2;
    const uint64_t inbox = share + share / 16 + 2 * hosts;
    schedule->source_count = schedule->result_count = share;
    schedule->work_count = schedule->verb == COVEY_VERB_REDUCE ? share : 0;
    if (covey_verb_reduces(schedule->verb)) {
        schedule->scratch_count = schedule->verb == COVEY_VERB_REDUCE ? share + inbox : inbox;
    }
}

static shares cut_shares(covey_draft *draft)
{
    const int lanes = draft->schedule->choice.lanes;
    const uint64_t start = covey_draft_slice_start(draft, NULL, 0);
    shares cut = {.input = {COVEY_SPACE_INPUT, start},
                  .output = {COVEY_SPACE_OUTPUT, start},
                  .total = covey_draft_slice_count(draft, NULL, 0),
                  .counts = covey_draft_numbers(draft, draft->local_size)};
    for (int lane = 0; lane < lanes; lane++) {
        cut.counts[covey_draft_carrier(draft, draft->host, lane)] =
            covey_cut(cut.total, lanes, lane + 1) - covey_cut(cut.total, lanes, lane);
    }
    for (int local = 0; local < draft->local_rank; local++) {
        cut.offset += cut.counts[local];
    }
    cut.count = cut.counts[draft->local_rank];
    return cut;
}

static void begin_lane(covey_lane *lane, covey_draft *draft, int sole_owner, uint64_t count)
{
    covey_lane_begin(lane, draft, sole_owner);
    for (int block = 0; block < lane->block_count; block++) {
        lane->offsets[block] = covey_cut(count, lane->block_count, block);
        lane->counts[block] = covey_cut(count, lane->block_count, block + 1) - lane->offsets[block];
    }
}

static covey_spot own_block(const covey_lane *lane, covey_spot vector)
{
    return covey_spot_plus(vector, lane->own < 0 ? 0 : lane->offsets[lane->own]);
}

static void reduce_locally(covey_draft *draft, const shares *cut, covey_spot share)
{
    draft->chunk->source = draft->local_size > 1 ? share : cut->input;
    draft->chunk->source_count = cut->count;
    if (draft->local_size > 1) {
        covey_draft_by_pieces(draft, COVEY_VERB_REDUCE_SCATTER, 0, cut->input, share, cut->counts);
    }
    draft->is_after = true;
}

static void join_locally(covey_draft *draft, const shares *cut)
{
    draft->chunk->result = covey_spot_plus(cut->output, cut->offset);
    draft->chunk->result_count = cut->count;
    if (draft->local_size > 1) {
        covey_draft_by_pieces(draft, COVEY_VERB_ALL_GATHER, 0, cut->output, draft->chunk->result, cut->counts);
    }
}

static void plan_all_reduce(covey_draft *draft, const shares *cut)
{
    reduce_locally(draft, cut, covey_spot_plus(cut->output, cut->offset));
    join_locally(draft, cut);
    if (draft->lane < 0) {
        return;
    }
    /* The tree's root moves on with each chunk, so that all hosts do the same work. */
    const covey_pattern pattern = draft->schedule->choice.pattern;
    const int root = (int)(draft->index % (uint64_t)draft->layout->host_count);
    covey_lane lane;
    begin_lane(&lane, draft, pattern == COVEY_PATTERN_TREE || pattern == COVEY_PATTERN_BUTTERFLY ? root : -1,
               cut->count);
    if (pattern == COVEY_PATTERN_BUTTERFLY) {
        covey_lane_butterfly(&lane, cut->count);
        return;
    }
    covey_lane_reduce(&lane, result, scratch, own_block(&lane, result));
    covey_lane_spread(&lane);
}

/* With one block, a tree or a ring reaches the root's host by itself. With more, they are collected or dealt out. */
static int sole_owner_for(const covey_draft *draft, int root_host)
{
    const covey_pattern pattern = draft->schedule->choice.pattern;
    return pattern == COVEY_PATTERN_TREE || pattern == COVEY_PATTERN_RING ? root_host : -1;
}

static void plan_reduce(covey_draft *draft, const shares *cut)
{
    const int root_host = draft->layout->host_of[draft->schedule->root];
    const bool has_root = draft->host == root_host;
    reduce_locally(draft, cut, work);
    if (has_root) {
        draft->chunk->result = draft->local_size > 1 ? work : cut->output;
        draft->chunk->result_count = cut->count;
    }
    if (has_root && draft->local_size > 1) {
        covey_draft_by_pieces(draft, COVEY_VERB_GATHER, draft->layout->local_rank_of[draft->schedule->root],
                              cut->output, work, cut->counts);
    }
    if (draft->lane < 0) {
        return;
    }
    covey_lane lane;
    begin_lane(&lane, draft, sole_owner_for(draft, root_host), cut->count);
    const covey_spot sums = has_root ? result : scratch;
    covey_lane_reduce(&lane, sums, covey_spot_plus(scratch, cut->count), own_block(&lane, sums));
    covey_lane_collect(&lane, root_host, own_block(&lane, sums));
}

static void broadcast_at_root(covey_draft *draft, const shares *cut)
{
    draft->chunk->source_count = cut->count;
    if (draft->local_size == 1) {
        draft->chunk->source = cut->input;
        draft->is_after = true;
        covey_draft_copy(draft, cut->input, cut->output, cut->total);
        return;
    }
    draft->chunk->source = covey_spot_plus(cut->output, cut->offset);
    covey_draft_stage(draft, (covey_local_stage){.verb = COVEY_VERB_BROADCAST,
                                                 .root = draft->layout->local_rank_of[draft->schedule->root],
                                                 .from = cut->input,
                                                 .to = cut->output,
                                                 .count = cut->total,
                                                 .from_count = draft->rank == draft->schedule->root ? cut->total : 0,
                                                 .to_count = cut->total});
}

static void plan_broadcast(covey_draft *draft, const shares *cut)
{
    const int root_host = draft->layout->host_of[draft->schedule->root];
    if (draft->host == root_host) {
        broadcast_at_root(draft, cut);
    } else {
        draft->is_after = true;
        join_locally(draft, cut);
    }
    if (draft->lane < 0) {
        return;
    }
    covey_lane lane;
    begin_lane(&lane, draft, sole_owner_for(draft, root_host), cut->count);
    lane.origin = root_host;
    covey_lane_deal(&lane);
    covey_lane_spread(&lane);
}

static void plan_barrier(covey_draft *draft)
{
    if (draft->local_size > 1) {
        covey_draft_stage(draft, (covey_local_stage){.verb = COVEY_VERB_BARRIER});
        draft->is_after = true;
        covey_draft_stage(draft, (covey_local_stage){.verb = COVEY_VERB_BARRIER});
    }
    if (draft->lane >= 0) {
        covey_lane lane;
        covey_lane_begin(&lane, draft, 0);
        covey_lane_barrier(&lane);
    }
}

void covey_shares_plan(covey_draft *draft)
{
    const shares cut = cut_shares(draft);
    switch (draft->schedule->verb) {
    case COVEY_VERB_ALL_REDUCE:
        plan_all_reduce(draft, &cut);
        return;
    case COVEY_VERB_REDUCE:
        plan_reduce(draft, &cut);
        return;
    case COVEY_VERB_BROADCAST:
        plan_broadcast(draft, &cut);
        return;
    default:
        plan_barrier(draft);
    }
}
