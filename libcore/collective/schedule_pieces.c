/* The ranks of each host are dealt out to the lanes, and a host's block in a lane is the slices of those ranks. WORK
 * holds all slices, by lane, then by block, then by rank. After them lies this host's block in this rank's lane, for
 * when there are fewer lanes than ranks, and slices hop between their ranks and the carriers. */
#include "base/integer.h"
#include "collective/schedule_lane.h"
#include "collective/schedule_verbs.h"

static const covey_spot work = {COVEY_SPACE_WORK, 0};

typedef struct pieces {
    covey_lane lane;
    uint64_t *lane_counts; /* by local rank: all that the lane which it carries holds */
    covey_spot my_lane, hop;
    uint64_t my_lane_count, my_block_count, my_slice_count;
} pieces;

void covey_pieces_bound(covey_schedule *schedule)
{
    const covey_layout *layout = schedule->planner->layout;
    const uint64_t slice = covey_smaller(covey_schedule_longest(schedule), schedule->choice.slice);
    const uint64_t block = covey_divide_up((uint64_t)layout->most_local, (uint64_t)schedule->choice.lanes) * slice;
    const uint64_t lane = (uint64_t)layout->host_count * block;
    const bool reduces = schedule->verb == COVEY_VERB_REDUCE_SCATTER;
    schedule->work_count = (uint64_t)layout->size * slice + block;
    schedule->scratch_count = reduces ? 2 * lane : 0;
    schedule->source_count = reduces ? lane : block;
    schedule->result_count = reduces ? block : lane;
}

static int first_member(const covey_draft *draft, int host, int lane)
{
    return lane * covey_layout_local_size(draft->layout, host) / draft->schedule->choice.lanes;
}

static uint64_t slice_of(const covey_draft *draft, int host, int local_rank)
{
    return covey_draft_slice_count(draft, draft->schedule->counts, covey_layout_rank(draft->layout, host, local_rank));
}

static uint64_t block_count(const covey_draft *draft, int host, int lane)
{
    uint64_t count = 0;
    for (int local = first_member(draft, host, lane); local < first_member(draft, host, lane + 1); local++) {
        count += slice_of(draft, host, local);
    }
    return count;
}

static void measure(covey_draft *draft, pieces *all)
{
    *all = (pieces){.lane_counts = covey_draft_numbers(draft, draft->local_size), .my_lane = work, .hop = work};
    covey_lane_begin(&all->lane, draft, -1);
    for (int lane = 0; lane < draft->schedule->choice.lanes; lane++) {
        uint64_t total = 0;
        for (int block = 0; block < all->lane.block_count; block++) {
            const uint64_t count = block_count(draft, (int)all->lane.owners[block], lane);
            if (lane == draft->lane) {
                all->lane.offsets[block] = total;
                all->lane.counts[block] = count;
            }
            total += count;
        }
        const int carrier = covey_draft_carrier(draft, draft->host, lane);
        all->lane_counts[carrier] = total;
        all->my_lane.offset += carrier < draft->local_rank ? total : 0;
        all->hop.offset += total;
    }
    all->my_lane_count = all->lane_counts[draft->local_rank];
    all->my_block_count = all->lane.counts[all->lane.own];
    all->my_slice_count = slice_of(draft, draft->host, draft->local_rank);
}

/* Copies every slice from INPUT to WORK, or from WORK to OUTPUT. */
static void sort_slices(covey_draft *draft, const pieces *all, covey_space buffer)
{
    covey_spot sorted = work;
    for (int lane = 0; lane < draft->schedule->choice.lanes; lane++) {
        for (int block = 0; block < all->lane.block_count; block++) {
            const int host = (int)all->lane.owners[block];
            for (int local = first_member(draft, host, lane); local < first_member(draft, host, lane + 1); local++) {
                const int rank = covey_layout_rank(draft->layout, host, local);
                const covey_spot slice = {buffer, covey_draft_slice_start(draft, draft->schedule->counts, rank)};
                const uint64_t count = slice_of(draft, host, local);
                const bool packs = buffer == COVEY_SPACE_INPUT;
                covey_draft_copy(draft, packs ? slice : sorted, packs ? sorted : slice, count);
                sorted.offset += count;
            }
        }
    }
}

/* Moves slices from INPUT to their carriers, or from there to OUTPUT. Returns where this rank's block lies. */
static covey_spot hop(covey_draft *draft, const pieces *all, covey_space buffer)
{
    const uint64_t start = covey_draft_slice_start(draft, draft->schedule->counts, draft->rank) -
                           covey_draft_piece_start(draft, draft->schedule->counts, draft->rank);
    const covey_spot slice = {buffer, start};
    if (draft->local_size == draft->schedule->choice.lanes) {
        return slice;
    }
    uint64_t *as_member = covey_draft_numbers(draft, draft->local_size);
    uint64_t *as_carrier = covey_draft_numbers(draft, draft->local_size);
    for (int local = 0, lane = 0; local < draft->local_size; local++) {
        lane += local == first_member(draft, draft->host, lane + 1);
        as_carrier[local] = lane == draft->lane ? slice_of(draft, draft->host, local) : 0;
        if (local == draft->local_rank) {
            as_member[covey_draft_carrier(draft, draft->host, lane)] = all->my_slice_count;
        }
    }
    if (buffer == COVEY_SPACE_INPUT) {
        covey_draft_trade(draft, slice, as_member, all->hop, as_carrier);
    } else {
        covey_draft_trade(draft, all->hop, as_carrier, slice, as_member);
    }
    return all->hop;
}

/* With a rank on each host, and host memory, the network can write each slice straight to its place. */
static bool aim_at_output(covey_draft *draft, pieces *all)
{
    const covey_schedule *schedule = draft->schedule;
    if (schedule->on_gpu || draft->layout->most_local > 1 || all->lane.pattern == COVEY_PATTERN_LOGARITHMIC) {
        return false;
    }
    const int last = draft->layout->size - 1;
    for (int rank = 0; rank <= last; rank++) {
        all->lane.offsets[rank] = covey_draft_slice_start(draft, schedule->counts, rank);
    }
    draft->chunk->result = covey_spot_at(COVEY_SPACE_OUTPUT, 0);
    draft->chunk->result_count = all->lane.offsets[last] + all->lane.counts[last];
    return true;
}

static void plan_all_gather(covey_draft *draft, pieces *all)
{
    draft->chunk->source = hop(draft, all, COVEY_SPACE_INPUT);
    draft->chunk->source_count = all->my_block_count;
    draft->is_after = true;
    if (!aim_at_output(draft, all)) {
        draft->chunk->result = all->my_lane;
        draft->chunk->result_count = all->my_lane_count;
        if (draft->local_size > 1) {
            covey_draft_by_pieces(draft, COVEY_VERB_ALL_GATHER, 0, work, all->my_lane, all->lane_counts);
        }
        sort_slices(draft, all, COVEY_SPACE_OUTPUT);
    }
    if (draft->lane >= 0) {
        covey_draft_step(draft, (covey_step){.kind = COVEY_STEP_COPY,
                                             .from = {COVEY_SPACE_SOURCE, 0},
                                             .to = {COVEY_SPACE_RESULT, all->lane.offsets[all->lane.own]},
                                             .count = all->my_block_count});
        covey_lane_spread(&all->lane);
    }
}

static void plan_reduce_scatter(covey_draft *draft, pieces *all)
{
    sort_slices(draft, all, COVEY_SPACE_INPUT);
    if (draft->local_size > 1) {
        covey_draft_by_pieces(draft, COVEY_VERB_REDUCE_SCATTER, 0, work, all->my_lane, all->lane_counts);
    }
    draft->chunk->source = all->my_lane;
    draft->chunk->source_count = all->my_lane_count;
    draft->is_after = true;
    draft->chunk->result = hop(draft, all, COVEY_SPACE_OUTPUT);
    draft->chunk->result_count = all->my_block_count;
    if (draft->lane >= 0) {
        const covey_spot sums = {COVEY_SPACE_SCRATCH, 0};
        covey_lane_reduce(&all->lane, sums, covey_spot_plus(sums, all->my_lane_count),
                          covey_spot_at(COVEY_SPACE_RESULT, 0));
    }
}

void covey_pieces_plan(covey_draft *draft)
{
    pieces all;
    measure(draft, &all);
    if (draft->schedule->verb == COVEY_VERB_ALL_GATHER) {
        plan_all_gather(draft, &all);
    } else {
        plan_reduce_scatter(draft, &all);
    }
}
