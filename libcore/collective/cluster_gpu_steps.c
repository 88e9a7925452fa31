/* The proxy's side of collectives on GPU memory. It numbers calls as streams begin them, so replays count too. */
#include <inttypes.h>
#include <stdio.h>

#include "base/error.h"
#include "collective/cluster_gpu_calls.h"
#include "collective/cluster_strays.h"
#include "collective/gpu_suspend.h"
#include "comm/cluster.h"

#define MOST_NAMED_PEERS 64

static int skip(const covey_chunk *chunk, int index, bool of_network)
{
    while (index < chunk->step_count && (chunk->steps[index].kind != COVEY_STEP_COMBINE &&
                                         chunk->steps[index].kind != COVEY_STEP_COPY) == of_network) {
        index++;
    }
    return index;
}

covey_leg covey_leg_find(const covey_proxy_call *call, const covey_chunk *chunk, int from)
{
    if (!call->combines_on_gpu) {
        return (covey_leg){0, chunk->step_count, true};
    }
    const int first = skip(chunk, from, false);
    const int end = skip(chunk, first, true);
    return (covey_leg){first, end, skip(chunk, end, false) == chunk->step_count};
}

bool covey_chunk_is_direct(const covey_proxy_call *call, const covey_chunk *chunk)
{
    bool is_direct = call->gpu_slots.bytes != 0;
    for (int index = 0; index < chunk->step_count && is_direct; index++) {
        const covey_step *step = &chunk->steps[index];
        const uint64_t bytes = step->count * call->arithmetic.element;
        is_direct = (step->kind != COVEY_STEP_SEND && step->kind != COVEY_STEP_RECEIVE) || bytes == 0 ||
                    bytes > COVEY_EXCHANGE_SMALL;
    }
    return is_direct;
}

static covey_status begin_call(covey_proxy *proxy, bool *moved)
{
    covey_proxy_calls *self = proxy->calls;
    const uint64_t begun = covey_board_load(&proxy->page->begun);
    if (begun == 0) {
        return COVEY_OK;
    }
    if (covey_gpu_is_suspended(proxy->gpu)) {
        return covey_gpu_describe_replay(proxy->gpu);
    }
    if (self->current != NULL) {
        return covey_fail_ranks(COVEY_ERROR_STATE, &proxy->rank, 1,
                                "two collectives of rank %d run on its GPU at once; order each replay of a graph with "
                                "the communicator's other calls, as one stream does",
                                proxy->rank);
    }
    covey_board_store(&proxy->page->begun, 0);
    self->current = (covey_proxy_call *)(uintptr_t)begun;
    self->number = covey_cluster_begin(proxy->comm, COVEY_TRACK_GPU, &self->current->signature);
    self->started = self->finished = 0;
    atomic_fetch_add(&proxy->active, 1);
    atomic_fetch_add(&proxy->gpu->network_waits, self->current->is_captured);
    *moved = true;
    return covey_block_expose(proxy, &self->current->gpu_slots);
}

static void end_call(covey_proxy *proxy)
{
    covey_proxy_call *call = proxy->calls->current;
    proxy->calls->current = NULL;
    covey_cluster_end(proxy->comm, COVEY_TRACK_GPU);
    atomic_fetch_sub(&proxy->active, 1);
    atomic_fetch_sub(&proxy->expected, !call->is_captured);
    atomic_fetch_sub(&proxy->gpu->network_waits, !call->is_escorted);
    atomic_store(&call->is_over, true);
}

/* Takes the slot if the stream has handed it over. */
static bool take_slot(const covey_proxy *proxy, int index)
{
    covey_word *filled = &proxy->page->slots[index].filled;
    /* What a failed stage has left must not reach a host that has yet to hear of the failure. */
    if (covey_board_load(filled) == 0 || covey_board_load(&proxy->gpu->board->failed) != 0) {
        return false;
    }
    covey_board_store(filled, 0);
    return true;
}

static covey_status start_leg(const covey_proxy *proxy, covey_exchange *exchange, int index, int from)
{
    covey_proxy_calls *self = proxy->calls;
    const covey_proxy_call *call = self->current;
    struct covey_proxy_slot *slot = &self->slots[index];
    slot->leg = covey_leg_find(call, &slot->chunk, from);
    const int count = slot->leg.end - slot->leg.first;
    slot->steps = (covey_chunk){.steps = count != 0 ? &slot->chunk.steps[slot->leg.first] : NULL, .step_count = count};
    const bool is_direct = covey_chunk_is_direct(call, &slot->chunk);
    char *memory = (is_direct ? call->gpu_slots : call->pinned_slots).memory + (uint64_t)index * call->slot_bytes;
    const covey_run_setting setting = {.chunk = &slot->steps,
                                       .arithmetic = &call->arithmetic,
                                       .exchange = exchange,
                                       .envelope = {.channel = COVEY_CHANNEL_GPU_CALLS,
                                                    .number = self->number,
                                                    .check = covey_signature_hash(&call->signature)},
                                       .source = memory,
                                       .result = memory + call->result_offset,
                                       .scratch = memory + call->scratch_offset,
                                       .is_on_gpu = is_direct,
                                       .device = proxy->gpu->device->ordinal};
    COVEY_TRY(covey_run_start(&slot->run, &setting));
    slot->state = COVEY_SLOT_WITH_PROXY;
    return COVEY_OK;
}

static covey_status start_legs(const covey_proxy *proxy, covey_exchange *exchange, bool *moved)
{
    covey_proxy_calls *self = proxy->calls;
    const covey_schedule *schedule = &self->current->schedule;
    for (int index = 0; index < schedule->depth; index++) {
        if (self->slots[index].state == COVEY_SLOT_BETWEEN_LEGS && take_slot(proxy, index)) {
            COVEY_TRY(start_leg(proxy, exchange, index, self->slots[index].leg.end));
            *moved = true;
        }
    }
    while (self->started < schedule->chunk_count) {
        const int index = (int)(self->started % (uint64_t)schedule->depth);
        if (self->slots[index].state != COVEY_SLOT_FREE || !take_slot(proxy, index)) {
            break;
        }
        COVEY_TRY(covey_schedule_chunk(schedule, self->started++, &self->slots[index].chunk));
        COVEY_TRY(start_leg(proxy, exchange, index, 0));
        *moved = true;
    }
    return COVEY_OK;
}

static covey_status check_for_strays(const covey_proxy *proxy, const covey_exchange *exchange)
{
    const covey_proxy_calls *self = proxy->calls;
    const covey_envelope call = {.channel = COVEY_CHANNEL_GPU_CALLS,
                                 .number = self->number,
                                 .check = covey_signature_hash(&self->current->signature)};
    return covey_cluster_check_strays(proxy->comm, exchange, &call);
}

static covey_status advance_slot(covey_proxy *proxy, const covey_exchange *exchange, int index, bool *moved)
{
    covey_proxy_calls *self = proxy->calls;
    covey_proxy_call *call = self->current;
    struct covey_proxy_slot *slot = &self->slots[index];
    const covey_status status = slot->run.is_done ? COVEY_OK : covey_run_advance(&slot->run);
    *moved |= status == COVEY_OK;
    if (status != COVEY_OK && status != COVEY_IN_PROGRESS) {
        return status;
    }
    if (!slot->run.is_done) {
        return COVEY_OK;
    }
    if (slot->leg.is_last && self->finished + 1 == call->schedule.chunk_count) {
        COVEY_TRY(check_for_strays(proxy, exchange)); /* before the last latch, which vouches for the call */
    }
    if (!call->combines_on_gpu && call->arithmetic.divisor != 0 && slot->chunk.result_count != 0) {
        char *result = slot->run.setting.result;
        covey_arithmetic_divide(&call->arithmetic, result, result, slot->chunk.result_count);
    }
    slot->state = slot->leg.is_last ? COVEY_SLOT_FREE : COVEY_SLOT_BETWEEN_LEGS;
    self->finished += slot->leg.is_last;
    *moved = true;
    if (call->is_escorted) {
        atomic_fetch_add(&call->returns[index], 1);
        covey_futex_wake(&call->returns[index]);
    } else {
        covey_latch_open(&proxy->page->slots[index].latch);
    }
    return COVEY_OK;
}

/* While no chunk is on the network the call is in a local stage, which has a deadline of its own. */
static covey_status inspect(const covey_proxy *proxy, const covey_exchange *exchange, uint64_t now)
{
    covey_proxy_calls *self = proxy->calls;
    const covey_proxy_call *call = self->current;
    self->inspected_at = now;
    COVEY_TRY(check_for_strays(proxy, exchange));
    int peers[MOST_NAMED_PEERS];
    int count = 0;
    for (const struct covey_proxy_slot *slot = self->slots; slot < self->slots + COVEY_SCHEDULE_DEPTH; slot++) {
        count = slot->state == COVEY_SLOT_WITH_PROXY ? covey_run_list_waits(&slot->run, peers, count, MOST_NAMED_PEERS)
                                                     : count;
    }
    if (count == 0) {
        return COVEY_OK;
    }
    char what[64];
    (void)snprintf(what, sizeof what, "%s #%" PRIu64 " on the GPU", covey_verb_name(call->copy->verb), self->number);
    return covey_cluster_inspect(proxy->comm, what, peers, count, now - self->moved_at, call->copy->timeout);
}

covey_status covey_proxy_calls_poll(covey_proxy *proxy, covey_exchange *exchange, bool *moved)
{
    covey_proxy_calls *self = proxy->calls;
    bool has_moved = false;
    COVEY_TRY(begin_call(proxy, &has_moved));
    if (self->current == NULL) {
        return COVEY_OK;
    }
    COVEY_TRY(start_legs(proxy, exchange, &has_moved));
    for (int index = 0; index < self->current->schedule.depth; index++) {
        COVEY_TRY(self->slots[index].state == COVEY_SLOT_WITH_PROXY ? advance_slot(proxy, exchange, index, &has_moved)
                                                                    : COVEY_OK);
    }
    *moved |= has_moved;
    if (self->finished == self->current->schedule.chunk_count) {
        end_call(proxy);
        return COVEY_OK;
    }
    const uint64_t now = covey_now();
    self->moved_at = has_moved ? now : self->moved_at;
    const bool is_slow = now - covey_larger(self->moved_at, self->inspected_at) >= COVEY_PROXY_INSPECTION;
    return is_slow ? inspect(proxy, exchange, now) : COVEY_OK;
}
