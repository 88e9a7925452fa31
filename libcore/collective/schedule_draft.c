#include "collective/schedule_draft.h"

#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/integer.h"

enum { PART_BITS = 16, ROUND_BITS = 18, LINE_ELEMENTS = 64, LONG_PART = 1024 };

static const uint64_t *sum_up(covey_draft *draft, const uint64_t *counts)
{
    if (!counts) {
        return NULL;
    }
    uint64_t *starts = covey_draft_numbers(draft, draft->layout->size);
    for (int rank = 1; rank < draft->layout->size; rank++) {
        starts[rank] = starts[rank - 1] + counts[rank - 1];
    }
    return starts;
}

covey_status covey_draft_begin(covey_draft *draft, const covey_schedule *schedule, uint64_t index, covey_chunk *chunk)
{
    const covey_layout *layout = schedule->planner->layout;
    const int rank = schedule->planner->rank;
    *draft = (covey_draft){.schedule = schedule,
                           .layout = layout,
                           .chunk = chunk,
                           .index = index,
                           .rank = rank,
                           .host = layout->host_of[rank],
                           .local_rank = layout->local_rank_of[rank],
                           .local_size = covey_layout_local_size(layout, layout->host_of[rank]),
                           .lane = -1};
    const size_t numbers = 3 * (size_t)layout->host_count + 8 * (size_t)draft->local_size +
                           (schedule->counts ? 2 * (size_t)layout->size : 0);
    if (numbers > chunk->number_capacity) {
        uint64_t *larger = realloc(chunk->numbers, numbers * sizeof *larger);
        if (!larger) {
            return covey_fail_memory();
        }
        chunk->numbers = larger;
        chunk->number_capacity = numbers;
    }
    chunk->before_count = chunk->after_count = chunk->step_count = 0;
    chunk->source = chunk->result = covey_spot_at(COVEY_SPACE_WORK, 0);
    chunk->source_count = chunk->result_count = 0;
    draft->starts = sum_up(draft, schedule->counts);
    draft->recv_starts = sum_up(draft, schedule->recv_counts);
    for (int lane = 0; lane < schedule->choice.lanes; lane++) {
        if (covey_draft_carrier(draft, draft->host, lane) == draft->local_rank) {
            draft->lane = lane;
        }
    }
    return COVEY_OK;
}

void covey_chunk_free(covey_chunk *chunk)
{
    free(chunk->before);
    free(chunk->after);
    free(chunk->steps);
    free(chunk->numbers);
    *chunk = (covey_chunk){0};
}

uint64_t *covey_draft_numbers(covey_draft *draft, int count)
{
    uint64_t *numbers = draft->chunk->numbers + draft->numbers_used;
    draft->numbers_used += (size_t)count;
    return memset(numbers, 0, (size_t)count * sizeof *numbers);
}

/* Returns the array, which may have moved. It has room for one more unless the draft has failed. */
static void *make_room(covey_draft *draft, void *array, int count, int *capacity, size_t item_bytes)
{
    if (count < *capacity) {
        return array;
    }
    const int larger = *capacity ? 2 * *capacity : 8;
    void *moved = realloc(array, (size_t)larger * item_bytes);
    if (!moved) {
        draft->has_failed = true;
        return array;
    }
    *capacity = larger;
    return moved;
}

void covey_draft_stage(covey_draft *draft, covey_local_stage stage)
{
    covey_chunk *chunk = draft->chunk;
    covey_local_stage **stages = draft->is_after ? &chunk->after : &chunk->before;
    int *count = draft->is_after ? &chunk->after_count : &chunk->before_count;
    int *capacity = draft->is_after ? &chunk->after_capacity : &chunk->before_capacity;
    *stages = make_room(draft, *stages, *count, capacity, sizeof stage);
    if (!draft->has_failed) {
        (*stages)[(*count)++] = stage;
    }
}

static bool join_copy(covey_local_stage *last, covey_spot from, covey_spot to, uint64_t count)
{
    if (!last->is_copy || last->from.space != from.space || last->to.space != to.space ||
        from.offset <= last->from.offset || to.offset <= last->to.offset) {
        return false;
    }
    const uint64_t from_distance = from.offset - last->from.offset;
    const uint64_t to_distance = to.offset - last->to.offset;
    if (last->rows == 1 && from_distance == last->count && to_distance == last->count) {
        last->count += count;
        last->from_pitch = last->to_pitch = last->count;
        return true;
    }
    if (count != last->count) {
        return false;
    }
    if (last->rows == 1) {
        last->from_pitch = from_distance;
        last->to_pitch = to_distance;
    }
    if (from_distance != last->rows * last->from_pitch || to_distance != last->rows * last->to_pitch) {
        return false;
    }
    last->rows++;
    return true;
}

void covey_draft_copy(covey_draft *draft, covey_spot from, covey_spot to, uint64_t count)
{
    covey_local_stage *stages = draft->is_after ? draft->chunk->after : draft->chunk->before;
    const int stage_count = draft->is_after ? draft->chunk->after_count : draft->chunk->before_count;
    if (count == 0 || (stage_count > 0 && join_copy(&stages[stage_count - 1], from, to, count))) {
        return;
    }
    covey_local_stage copy = {.is_copy = true, .from = from, .to = to, .count = count, .rows = 1};
    copy.from_pitch = copy.to_pitch = count;
    covey_draft_stage(draft, copy);
}

void covey_draft_step(covey_draft *draft, covey_step step)
{
    covey_chunk *chunk = draft->chunk;
    if (step.count == 0 && (step.kind == COVEY_STEP_COMBINE || step.kind == COVEY_STEP_COPY)) {
        return;
    }
    chunk->steps = make_room(draft, chunk->steps, chunk->step_count, &chunk->step_capacity, sizeof step);
    if (!draft->has_failed) {
        chunk->steps[chunk->step_count++] = step;
    }
}

void covey_draft_wait(covey_draft *draft)
{
    const covey_chunk *chunk = draft->chunk;
    if (chunk->step_count > 0 && chunk->steps[chunk->step_count - 1].kind <= COVEY_STEP_RECEIVE) {
        covey_draft_step(draft, (covey_step){.kind = COVEY_STEP_WAIT});
    }
}

static uint64_t tag_of(const covey_draft *draft, int round, int part)
{
    return ((draft->index << ROUND_BITS | (uint64_t)round) << PART_BITS) | (uint64_t)part;
}

void covey_draft_send(covey_draft *draft, int peer, int round, int part, covey_spot from, uint64_t count)
{
    const uint64_t tag = tag_of(draft, round, part);
    covey_draft_step(draft,
                     (covey_step){.kind = COVEY_STEP_SEND, .peer = peer, .tag = tag, .from = from, .count = count});
}

void covey_draft_receive(covey_draft *draft, int peer, int round, int part, covey_spot to, uint64_t count)
{
    const uint64_t tag = tag_of(draft, round, part);
    covey_draft_step(draft,
                     (covey_step){.kind = COVEY_STEP_RECEIVE, .peer = peer, .tag = tag, .to = to, .count = count});
}

int covey_draft_carrier(const covey_draft *draft, int host, int lane)
{
    const covey_facts *facts = &draft->schedule->planner->facts;
    const int lanes = draft->schedule->choice.lanes;
    if (facts->carrier_count == lanes) {
        return facts->carriers[lane];
    }
    return lane * covey_layout_local_size(draft->layout, host) / lanes;
}

uint64_t covey_draft_piece_start(const covey_draft *draft, const uint64_t *counts, int rank)
{
    if (!counts) {
        return (uint64_t)rank * draft->schedule->count;
    }
    return counts == draft->schedule->counts ? draft->starts[rank] : draft->recv_starts[rank];
}

uint64_t covey_draft_slice_start(const covey_draft *draft, const uint64_t *counts, int rank)
{
    const uint64_t count = counts ? counts[rank] : draft->schedule->count;
    return covey_draft_piece_start(draft, counts, rank) +
           covey_smaller(count, draft->index * draft->schedule->choice.slice);
}

uint64_t covey_draft_slice_count(const covey_draft *draft, const uint64_t *counts, int rank)
{
    const uint64_t count = counts ? counts[rank] : draft->schedule->count;
    const uint64_t slice = draft->schedule->choice.slice;
    return covey_smaller(slice, count - covey_smaller(count, draft->index * slice));
}

uint64_t covey_cut(uint64_t count, int parts, int index)
{
    const uint64_t unit = count / (uint64_t)parts >= LONG_PART ? LINE_ELEMENTS : 1;
    return covey_smaller(count, covey_divide_up(count, unit) * (uint64_t)index / (uint64_t)parts * unit);
}
