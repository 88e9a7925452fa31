#include "collective/cluster_collective.h"

#include <stdlib.h>
#include <string.h>

#include "base/integer.h"
#include "bootstrap/layout.h"
#include "collective/cluster_script.h"
#include "collective/cluster_strays.h"
#include "collective/remark.h"
#include "comm/account.h"
#include "comm/cluster.h"

enum { SLAB_BYTES = 8 << 20, FINISH_BYTES = 1 << 20 };

#define SLAB_TAG_STEP (UINT64_C(1) << 56) /* above the tags of one slab's schedule */

static void vacate(const covey_comm *comm, covey_room *room)
{
    covey_account_subtract(comm, COVEY_ACCOUNT_HOST_BUFFERS, room->bytes);
    covey_transport_forget(room->memory, room->bytes);
    free(room->memory);
}

static covey_status reserve(const covey_comm *comm, covey_room *room, size_t bytes)
{
    if (bytes <= room->bytes) {
        return COVEY_OK;
    }
    const size_t rounded = covey_round_up(bytes, COVEY_APART);
    vacate(comm, room);
    *room = (covey_room){aligned_alloc(COVEY_APART, rounded), 0};
    if (room->memory == NULL) {
        return covey_fail_memory();
    }
    room->bytes = rounded;
    covey_account_add(comm, COVEY_ACCOUNT_HOST_BUFFERS, rounded);
    covey_transport_keep(room->memory, rounded);
    return COVEY_OK;
}

/* ---- Slabs ------------------------------------------------------------------------------------------------------ */

static int piece_total(const covey_cluster_collective *self)
{
    return self->operation->verb == COVEY_VERB_REDUCE_SCATTER ? covey_comm_size(self->comm) : 1;
}

static uint64_t piece_count(const covey_operation *operation, int piece)
{
    return operation->counts != NULL ? operation->counts[piece] : operation->count;
}

/* How much of a piece lies in the present slab. */
static uint64_t slab_part(const covey_cluster_collective *self, int piece)
{
    const uint64_t count = piece_count(self->operation, piece);
    return count > self->slab_start ? covey_smaller(count - self->slab_start, self->slab_count) : 0;
}

/* Only facts that all ranks share decide this. */
static void cut_slabs(covey_cluster_collective *self)
{
    const covey_arithmetic *arithmetic = &self->arithmetic;
    const covey_operation *operation = self->operation;
    const bool some_scale = operation->op == COVEY_PREMUL_SUM && covey_cluster_layout(self->comm)->fewest_local == 1;
    self->uses_slabs =
        some_scale || covey_arithmetic_changes_input(arithmetic) || covey_arithmetic_changes_output(arithmetic);
    self->slab_start = self->longest = 0;
    if (self->uses_slabs) {
        const int pieces = piece_total(self);
        self->slab_count = covey_larger(SLAB_BYTES / arithmetic->element / (uint64_t)pieces, 1);
        for (int piece = 0; piece < pieces; piece++) {
            self->longest = covey_larger(self->longest, piece_count(operation, piece));
        }
    }
}

static covey_status prepare_input(covey_cluster_collective *self, uint64_t total)
{
    const size_t element = self->arithmetic.element;
    const int pieces = piece_total(self);
    self->slab.input_bytes = total * element;
    if (pieces == 1 && !covey_arithmetic_changes_input(&self->arithmetic)) {
        self->slab.input = total > 0 ? (const char *)self->operation->input + self->slab_start * element : NULL;
        return COVEY_OK;
    }
    COVEY_TRY(reserve(self->comm, &self->slab_input, covey_larger(total, 1) * element));
    self->slab.input = self->slab_input.memory;
    uint64_t start = 0;
    uint64_t filled = 0;
    for (int piece = 0; piece < pieces; piece++) {
        const uint64_t part = slab_part(self, piece);
        COVEY_TRY(covey_arithmetic_prepare(&self->arithmetic, self->slab_input.memory + filled * element,
                                           start + self->slab_start, part));
        start += piece_count(self->operation, piece);
        filled += part;
    }
    return COVEY_OK;
}

static covey_status place_output(covey_cluster_collective *self)
{
    const size_t element = self->arithmetic.element;
    const uint64_t part = slab_part(self, piece_total(self) > 1 ? covey_comm_rank(self->comm) : 0);
    self->slab.output_bytes = self->operation->output_bytes > 0 ? part * element : 0;
    if (self->slab.output_bytes == 0) {
        self->slab.output = NULL;
    } else if (covey_arithmetic_changes_output(&self->arithmetic)) {
        COVEY_TRY(reserve(self->comm, &self->slab_output, self->slab.output_bytes));
        self->slab.output = self->slab_output.memory;
    } else {
        self->slab.output = (char *)self->operation->output + self->slab_start * element;
    }
    return COVEY_OK;
}

static covey_status describe_slab(covey_cluster_collective *self)
{
    const int pieces = piece_total(self);
    uint64_t total = 0;
    for (int piece = 0; piece < pieces; piece++) {
        total += slab_part(self, piece);
    }
    if (self->operation->counts == NULL) {
        self->slab.count = slab_part(self, 0);
    } else {
        COVEY_TRY(reserve(self->comm, &self->slab_counts, (size_t)pieces * sizeof(uint64_t)));
        uint64_t *counts = (uint64_t *)(void *)self->slab_counts.memory;
        for (int piece = 0; piece < pieces; piece++) {
            counts[piece] = slab_part(self, piece);
        }
        self->slab.counts = counts;
    }
    COVEY_TRY(prepare_input(self, total));
    return place_output(self);
}

/* A loop makes the same call again and again, and planning is a tenth of a small one's time. */
static void plan_slab(covey_cluster_collective *self)
{
    const covey_operation *slab = &self->slab;
    const covey_schedule *last = &self->schedule;
    const bool is_same = self->planned_element == self->arithmetic.element && slab->verb == last->verb &&
                         slab->root == last->root && slab->count == last->count && slab->counts == NULL &&
                         last->counts == NULL && (slab->input == slab->output) == last->in_place &&
                         slab->advice == last->advice;
    self->has_chunk = is_same && last->chunk_count == 1;
    if (!is_same) {
        covey_schedule_make(self->planner, slab, self->arithmetic.element, &self->schedule);
        self->planned_element = self->arithmetic.element;
    }
}

static covey_status start_slab(covey_cluster_collective *self)
{
    covey_operation *slab = &self->slab;
    *slab = *self->operation;
    slab->type = self->arithmetic.type;
    slab->op = slab->op == COVEY_AVG ? COVEY_SUM : slab->op;
    if (!self->arithmetic.has_combine) {
        slab->custom = NULL;
    }
    if (self->uses_slabs) {
        COVEY_TRY(describe_slab(self));
    }
    plan_slab(self);
    if (self->is_named) {
        covey_comm_set_algorithm(self->comm, covey_schedule_name(&self->schedule));
        covey_remark_choice(slab, 1, covey_schedule_name(&self->schedule), covey_comm_transport(self->comm), false);
    }
    self->begun = self->ended = self->finished = 0;
    self->stage = -1;
    self->phase = COVEY_CLUSTER_CHUNKS;
    return COVEY_OK;
}

static covey_status end_call(covey_cluster_collective *self)
{
    COVEY_TRY(covey_cluster_check_strays(self->comm, self->exchange, &self->envelope));
    covey_cluster_end(self->comm, COVEY_TRACK_HOST);
    self->phase = COVEY_CLUSTER_IDLE;
    return COVEY_OK;
}

/* A bounded piece at a time, so that other work goes on meanwhile. */
static covey_status finish_slab(covey_cluster_collective *self)
{
    const covey_arithmetic *arithmetic = &self->arithmetic;
    if (arithmetic->divisor != 0 || arithmetic->maps_output) {
        const uint64_t left = self->slab.output_bytes / arithmetic->element - self->finished;
        const uint64_t count = covey_smaller(left, FINISH_BYTES / arithmetic->element);
        if (count > 0) {
            char *sums = (char *)self->slab.output + self->finished * arithmetic->element;
            COVEY_TRY(covey_arithmetic_finish(arithmetic, sums, self->slab_start + self->finished, count));
            self->finished += count;
        }
        if (count < left) {
            return COVEY_OK;
        }
    }
    if (!self->uses_slabs || self->longest - self->slab_start <= self->slab_count) {
        return end_call(self);
    }
    self->slab_start += self->slab_count;
    self->envelope.tag += SLAB_TAG_STEP;
    self->phase = COVEY_CLUSTER_SLAB;
    return COVEY_OK;
}

/* ---- Chunks ----------------------------------------------------------------------------------------------------- */

static size_t slot_index(const covey_cluster_collective *self, uint64_t chunk)
{
    return chunk % (uint64_t)self->schedule.depth;
}

/* NULL for an empty range. */
static char *address_of(const covey_cluster_collective *self, const covey_chunk_slot *slot, covey_spot spot,
                        uint64_t count)
{
    char *base = spot.space == COVEY_SPACE_INPUT    ? (char *)self->slab.input
                 : spot.space == COVEY_SPACE_OUTPUT ? self->slab.output
                                                    : slot->work.memory;
    return count > 0 ? base + spot.offset * self->arithmetic.element : NULL;
}

static void copy_rows(const covey_cluster_collective *self, const covey_chunk_slot *slot,
                      const covey_local_stage *stage)
{
    const size_t element = self->arithmetic.element;
    char *target = address_of(self, slot, stage->to, stage->count);
    const char *source = address_of(self, slot, stage->from, stage->count);
    for (uint64_t row = 0; stage->count > 0 && row < stage->rows; row++) {
        char *to = target + row * stage->to_pitch * element;
        const char *from = source + row * stage->from_pitch * element;
        if (to != from) {
            memcpy(to, from, stage->count * element);
        }
    }
}

static covey_status start_errand(covey_cluster_collective *self, const covey_chunk_slot *slot,
                                 const covey_local_stage *stage)
{
    const covey_operation *slab = &self->slab;
    const bool reduces = covey_verb_reduces(stage->verb);
    const covey_operation operation = {
        .verb = stage->verb,
        .type = slab->type,
        .op = reduces ? slab->op : (covey_op)0,
        .root = stage->root,
        .input = address_of(self, slot, stage->from, stage->from_count),
        .output = address_of(self, slot, stage->to, stage->to_count),
        .input_bytes = stage->from_count * self->arithmetic.element,
        .output_bytes = stage->to_count * self->arithmetic.element,
        .count = stage->count,
        .counts = stage->counts,
        .recv_counts = stage->recv_counts,
        .scalar = slab->scalar,
        .timeout = slab->timeout,
        .outer = self->envelope.check,
        .custom = reduces ? slab->custom : NULL,
        .only_combines = true,
        .device = COVEY_DEVICE_AUTO,
    };
    COVEY_TRY(covey_host_errand_start(self->local, &self->errand, &operation));
    self->has_errand = true;
    return COVEY_OK;
}

/* Goes on with a list of stages until it is done, or one is left running. */
static covey_status run_stages(covey_cluster_collective *self, const covey_chunk_slot *slot,
                               const covey_local_stage *stages, int count)
{
    while (self->stage < count && !self->has_errand) {
        const covey_local_stage *stage = &stages[self->stage++];
        if (stage->is_copy) {
            copy_rows(self, slot, stage);
        } else {
            COVEY_TRY(start_errand(self, slot, stage));
        }
    }
    return COVEY_OK;
}

static covey_status begin_chunk(covey_cluster_collective *self)
{
    covey_chunk_slot *slot = &self->slots[slot_index(self, self->begun)];
    const covey_chunk *chunk = &slot->chunk;
    if (self->stage < 0) {
        COVEY_TRY(reserve(self->comm, &slot->work, self->schedule.work_count * self->arithmetic.element));
        COVEY_TRY(reserve(self->comm, &slot->scratch, self->schedule.scratch_count * self->arithmetic.element));
        COVEY_TRY(self->has_chunk ? COVEY_OK : covey_schedule_chunk(&self->schedule, self->begun, &slot->chunk));
        self->stage = 0;
    }
    COVEY_TRY(run_stages(self, slot, chunk->before, chunk->before_count));
    if (self->has_errand) {
        return COVEY_OK;
    }
    const covey_run_setting setting = {.chunk = chunk,
                                       .arithmetic = &self->arithmetic,
                                       .exchange = self->exchange,
                                       .envelope = self->envelope,
                                       .source = address_of(self, slot, chunk->source, chunk->source_count),
                                       .result = address_of(self, slot, chunk->result, chunk->result_count),
                                       .scratch = slot->scratch.memory};
    self->stage = -1;
    self->begun++;
    return covey_run_start(&slot->run, &setting);
}

static covey_status end_chunk(covey_cluster_collective *self)
{
    const covey_chunk_slot *slot = &self->slots[slot_index(self, self->ended)];
    if (!slot->run.is_done) {
        return COVEY_IN_PROGRESS;
    }
    self->stage = self->stage < 0 ? 0 : self->stage;
    COVEY_TRY(run_stages(self, slot, slot->chunk.after, slot->chunk.after_count));
    if (self->has_errand) {
        return COVEY_OK;
    }
    self->stage = -1;
    if (++self->ended == self->schedule.chunk_count) {
        self->phase = COVEY_CLUSTER_FINISH;
    }
    return COVEY_OK;
}

static covey_status advance_stages(covey_cluster_collective *self)
{
    if (self->has_errand) {
        if (!covey_host_errand_is_done(&self->errand)) {
            return COVEY_IN_PROGRESS;
        }
        self->has_errand = false;
        if (self->errand.has_failed) {
            return covey_health_check(self->local);
        }
    }
    const bool has_room = self->begun - self->ended < (uint64_t)self->schedule.depth;
    return has_room && self->begun < self->schedule.chunk_count ? begin_chunk(self) : end_chunk(self);
}

static covey_status advance_chunks(covey_cluster_collective *self)
{
    covey_status outcome = advance_stages(self);
    for (uint64_t chunk = self->ended; chunk < self->begun && outcome <= COVEY_IN_PROGRESS; chunk++) {
        covey_run *run = &self->slots[slot_index(self, chunk)].run;
        const covey_status status = covey_run_advance(run);
        outcome = status != COVEY_IN_PROGRESS ? status : outcome;
        self->has_paused = run->worked > 0;
        if (self->has_paused) {
            break;
        }
    }
    return outcome;
}

static covey_status advance_script(covey_cluster_collective *self)
{
    covey_script *script = self->operation->script;
    self->has_paused = true;
    COVEY_TRY(script->advance(script, self->exchange, &self->envelope));
    self->has_paused = !script->is_done;
    return script->is_done ? end_call(self) : COVEY_OK;
}

static int list_script_waits(const covey_script *script, int *peers, int capacity)
{
    const covey_run run = {.parcels = script->parcels, .started = script->parcel_count};
    return covey_run_list_waits(&run, peers, 0, capacity);
}

void covey_cluster_collective_start(covey_cluster_collective *self, const covey_operation *operation,
                                    const covey_signature *signature)
{
    const covey_signature own =
        signature != NULL ? *signature : covey_operation_signature(operation, 1, covey_comm_size(self->comm));
    self->operation = operation;
    self->verb = (covey_verb)own.verb;
    self->is_named = signature == NULL;
    self->envelope = (covey_envelope){.channel = COVEY_CHANNEL_HOST_CALLS,
                                      .number = covey_cluster_begin(self->comm, COVEY_TRACK_HOST, &own),
                                      .check = covey_signature_hash(&own)};
    covey_arithmetic_set_up(&self->arithmetic, self->comm, operation);
    cut_slabs(self);
    self->phase = operation->script != NULL ? COVEY_CLUSTER_SCRIPT : COVEY_CLUSTER_SLAB;
}

covey_status covey_cluster_collective_advance(covey_cluster_collective *self)
{
    if (self->phase == COVEY_CLUSTER_SCRIPT) {
        return advance_script(self);
    }
    if (self->phase == COVEY_CLUSTER_SLAB) {
        COVEY_TRY(start_slab(self));
    }
    if (self->phase == COVEY_CLUSTER_CHUNKS) {
        COVEY_TRY(advance_chunks(self));
    }
    return self->phase == COVEY_CLUSTER_FINISH ? finish_slab(self) : COVEY_OK;
}

int covey_cluster_collective_list_waits(const covey_cluster_collective *self, int *peers, int capacity)
{
    if (self->phase == COVEY_CLUSTER_SCRIPT) {
        return list_script_waits(self->operation->script, peers, capacity);
    }
    int count = 0;
    for (uint64_t chunk = self->ended; self->phase == COVEY_CLUSTER_CHUNKS && chunk < self->begun; chunk++) {
        count = covey_run_list_waits(&self->slots[slot_index(self, chunk)].run, peers, count, capacity);
    }
    return count;
}

void covey_cluster_collective_close(covey_cluster_collective *self)
{
    for (covey_chunk_slot *slot = self->slots; slot < self->slots + COVEY_SCHEDULE_DEPTH; slot++) {
        covey_chunk_free(&slot->chunk);
        covey_run_free(&slot->run);
        vacate(self->comm, &slot->work);
        vacate(self->comm, &slot->scratch);
    }
    vacate(self->comm, &self->slab_input);
    vacate(self->comm, &self->slab_output);
    vacate(self->comm, &self->slab_counts);
}
