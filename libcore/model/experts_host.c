/* Dispatch and combine on host memory. Both go in rounds of a few tokens, with one uneven all-to-all each, in which a
 * token takes one slot for each other rank that has any of its experts. Both ends work out which slots there are: the
 * token's owner from `experts`, and the experts' rank from `rows`. */
#include <math.h>
#include <string.h>

#include "base/integer.h"
#include "collective/gpu_complaint.h"
#include "cpu/float_mode.h"
#include "cpu/reduce.h"
#include "model/experts.h"

#define ROUND_BYTES (UINT64_C(4) << 20) /* the most that a rank sends in a round, unless one token takes more */
#define TILE 1024                       /* elements that are weighted at a time */

enum { OWN, GATHERED, TALLIES, SENT, RECEIVED, BYTES, PARTIAL };

typedef struct exchange {
    covey_model_run *run;
    const covey_experts_call *call;
    const covey_routing *routing;
    uint64_t top_k, slot_bytes;
    int local_experts;
    uint64_t round_tokens, first, end; /* this round's tokens */
    char *sent, *received;
    uint64_t *sent_bytes, *received_bytes; /* for each rank */
} exchange;

static covey_status open_exchange(exchange *self, covey_model_run *run, const covey_experts_call *call,
                                  uint64_t slot_bytes)
{
    const uint64_t size = (uint64_t)run->size;
    const uint64_t fitting = covey_larger(ROUND_BYTES / covey_larger(size * slot_bytes, 1), 1);
    *self = (exchange){.run = run,
                       .call = call,
                       .routing = &call->routing,
                       .top_k = (uint64_t)call->routing.top_k,
                       .slot_bytes = slot_bytes,
                       .local_experts = call->routing.expert_count / run->size,
                       .round_tokens = covey_smaller(fitting, call->routing.max_tokens)};
    const size_t bytes = self->round_tokens * (size - 1) * slot_bytes;
    COVEY_TRY(covey_model_scratch(run, SENT, bytes, (void **)&self->sent));
    COVEY_TRY(covey_model_scratch(run, RECEIVED, bytes, (void **)&self->received));
    COVEY_TRY(covey_model_scratch(run, BYTES, 2 * size * sizeof(uint64_t), (void **)&self->sent_bytes));
    self->received_bytes = self->sent_bytes + size;
    return COVEY_OK;
}

static bool next_round(exchange *self)
{
    self->first = self->end;
    self->end = covey_smaller(self->first + self->round_tokens, self->routing->max_tokens);
    memset(self->sent_bytes, 0, 2 * (size_t)self->run->size * sizeof(uint64_t));
    return self->first < self->end;
}

static covey_status swap_slots(const exchange *self)
{
    return covey_model_collective(self->run, &(covey_model_step){.verb = COVEY_VERB_ALL_TO_ALL,
                                                                 .input = self->sent,
                                                                 .output = self->received,
                                                                 .type = COVEY_UINT8,
                                                                 .counts = self->sent_bytes,
                                                                 .recv_counts = self->received_bytes});
}

/* Room for that many 4-byte words of this rank's, and of all ranks'. */
static covey_status reserve_words(covey_model_run *run, uint64_t words, void **own, void **all)
{
    COVEY_TRY(covey_model_scratch(run, OWN, words * 4, own));
    return covey_model_scratch(run, GATHERED, words * 4 * (uint64_t)run->size, all);
}

static covey_status gather_words(covey_model_run *run, uint64_t words, const void *own, void *all)
{
    return covey_model_collective(
        run, &(covey_model_step){
                 .verb = COVEY_VERB_ALL_GATHER, .input = own, .output = all, .type = COVEY_UINT32, .count = words});
}

static int64_t expert_at(const covey_routing *routing, uint64_t index)
{
    return routing->index_type == COVEY_INT64 ? ((const int64_t *)routing->experts)[index]
                                              : ((const int32_t *)routing->experts)[index];
}

/* The first choice that names no expert there is. */
typedef struct wrong_choice {
    int64_t index; /* or -1 */
    int64_t value;
} wrong_choice;

static wrong_choice find_wrong_choice(const covey_routing *routing)
{
    for (uint64_t index = 0; index < routing->tokens * (uint64_t)routing->top_k; index++) {
        if (expert_at(routing, index) >= routing->expert_count) {
            return (wrong_choice){(int64_t)index, expert_at(routing, index)};
        }
    }
    return (wrong_choice){-1, 0};
}

static covey_status check_choice(const covey_routing *routing, int rank, wrong_choice wrong)
{
    return wrong.index < 0 ? COVEY_OK
                           : covey_fail_value(rank, COVEY_DEVICE_EXPERT, (uint64_t)wrong.index, wrong.value,
                                              (uint64_t)routing->expert_count);
}

/* Whether this rank's token has an expert on that rank. */
static bool goes_to(const exchange *self, uint64_t token, int rank)
{
    const int64_t lowest = (int64_t)rank * self->local_experts;
    for (uint64_t slot = 0; token < self->routing->tokens && slot < self->top_k; slot++) {
        const int64_t expert = expert_at(self->routing, token * self->top_k + slot);
        if (expert >= lowest && expert < lowest + self->local_experts) {
            return true;
        }
    }
    return false;
}

/* Where that rank's token starts in `rows`, and in all ranks' weights. */
static uint64_t choices_of(const exchange *self, int rank, uint64_t token)
{
    return ((uint64_t)rank * self->routing->max_tokens + token) * self->top_k;
}

/* Whether that rank's token has a row on this rank. */
static bool comes_from(const exchange *self, int rank, uint64_t token)
{
    const int32_t *rows = self->routing->rows + choices_of(self, rank, token);
    for (uint64_t slot = 0; slot < self->top_k; slot++) {
        if (rows[slot] >= 0) {
            return true;
        }
    }
    return false;
}

/* ---- Dispatch -------------------------------------------------------------------------------------------------- */

enum { HEADER_WORDS = sizeof(wrong_choice) / 4 };

/* Each rank's words are its wrong choice, and then its experts, filled up with -1. */
static covey_status gather_experts(const exchange *self, uint64_t words, int32_t **all)
{
    const covey_routing *routing = self->routing;
    int32_t *own = NULL;
    COVEY_TRY(reserve_words(self->run, words, (void **)&own, (void **)all));
    wrong_choice wrong = find_wrong_choice(routing);
    memcpy(own, &wrong, sizeof wrong);
    for (uint64_t index = 0; index < words - HEADER_WORDS; index++) {
        const int64_t expert = index < routing->tokens * self->top_k ? expert_at(routing, index) : -1;
        own[HEADER_WORDS + index] = expert < 0 ? -1 : (int32_t)expert;
    }
    COVEY_TRY(gather_words(self->run, words, own, *all));
    for (int rank = 0; rank < self->run->size; rank++) {
        memcpy(&wrong, *all + (uint64_t)rank * words, sizeof wrong);
        COVEY_TRY(check_choice(routing, rank, wrong));
    }
    return COVEY_OK;
}

/* Counts every expert's rows, so that all ranks find an overflow before any writes. */
static covey_status tally(const exchange *self, const int32_t *all, uint64_t words, int32_t *tallies)
{
    memset(tallies, 0, (size_t)self->routing->expert_count * sizeof *tallies);
    for (int rank = 0; rank < self->run->size; rank++, all += words) {
        for (uint64_t index = HEADER_WORDS; index < words; index++) {
            if (all[index] >= 0) {
                tallies[all[index]]++;
            }
        }
    }
    for (int rank = 0; rank < self->run->size; rank++) {
        uint64_t rows = 0;
        for (int expert = 0; expert < self->local_experts; expert++) {
            rows += (uint64_t)*tallies++;
        }
        if (rows > self->routing->capacity) {
            return covey_fail_overflow(rank, rows, self->routing->capacity);
        }
    }
    return COVEY_OK;
}

/* Writes the counts and the rows. */
static covey_status assign_rows(const exchange *self)
{
    const uint64_t words = HEADER_WORDS + self->routing->max_tokens * self->top_k;
    int32_t *all = NULL;
    int32_t *tallies = NULL;
    COVEY_TRY(covey_model_scratch(self->run, TALLIES, (size_t)self->routing->expert_count * sizeof *tallies,
                                  (void **)&tallies));
    COVEY_TRY(gather_experts(self, words, &all));
    COVEY_TRY(tally(self, all, words, tallies));

    const int lowest = self->run->rank * self->local_experts;
    int32_t *next_rows = tallies + lowest;
    for (int32_t expert = 0, start = 0; expert < self->local_experts; expert++) {
        self->call->counts[expert] = next_rows[expert];
        next_rows[expert] = start;
        start += self->call->counts[expert];
    }
    int32_t *row = self->routing->rows;
    for (int rank = 0; rank < self->run->size; rank++, all += words) {
        for (uint64_t index = HEADER_WORDS; index < words; index++) {
            const int32_t expert = all[index] - lowest;
            *row++ = expert >= 0 && expert < self->local_experts ? next_rows[expert]++ : -1;
        }
    }
    return COVEY_OK;
}

/* A buffer that is empty may be NULL. */
static void copy_row(void *to, uint64_t to_offset, const void *from, uint64_t from_offset, uint64_t bytes)
{
    if (bytes != 0) {
        memcpy((char *)to + to_offset, (const char *)from + from_offset, bytes);
    }
}

/* A slot holds a row, and then its scales. */
static void pack_tokens(const exchange *self, uint64_t row_bytes)
{
    const uint64_t scale_bytes = self->slot_bytes - row_bytes;
    uint64_t at = 0;
    for (int rank = 0; rank < self->run->size; rank++) {
        for (uint64_t token = self->first; rank != self->run->rank && token < self->end; token++) {
            if (goes_to(self, token, rank)) {
                copy_row(self->sent, at, self->call->input, token * row_bytes, row_bytes);
                copy_row(self->sent, at + row_bytes, self->call->scales.input, token * scale_bytes, scale_bytes);
                at += self->slot_bytes;
                self->sent_bytes[rank] += self->slot_bytes;
            }
            self->received_bytes[rank] += comes_from(self, rank, token) ? self->slot_bytes : 0;
        }
    }
}

static void place_tokens(const exchange *self, uint64_t row_bytes)
{
    const covey_experts_call *call = self->call;
    const uint64_t scale_bytes = self->slot_bytes - row_bytes;
    uint64_t at = 0;
    for (int rank = 0; rank < self->run->size; rank++) {
        const bool own = rank == self->run->rank;
        for (uint64_t token = self->first; token < self->end; token++) {
            const int32_t *rows = self->routing->rows + choices_of(self, rank, token);
            for (uint64_t slot = 0; slot < self->top_k; slot++) {
                if (rows[slot] < 0) {
                    continue;
                }
                const uint64_t row = (uint64_t)rows[slot];
                copy_row(call->output, row * row_bytes, own ? call->input : self->received,
                         own ? token * row_bytes : at, row_bytes);
                copy_row(call->scales.output, row * scale_bytes,
                         own ? (const void *)call->scales.input : self->received,
                         own ? token * scale_bytes : at + row_bytes, scale_bytes);
            }
            at += !own && comes_from(self, rank, token) ? self->slot_bytes : 0;
        }
    }
}

static covey_status dispatch(covey_model_run *run, const covey_experts_call *call)
{
    const uint64_t row_bytes = call->hidden * covey_type_size(call->input_type);
    exchange self;
    COVEY_TRY(open_exchange(&self, run, call, row_bytes + call->scales.count * sizeof(float)));
    COVEY_TRY(assign_rows(&self));
    while (next_round(&self)) {
        pack_tokens(&self, row_bytes);
        COVEY_TRY(swap_slots(&self));
        place_tokens(&self, row_bytes);
    }
    return COVEY_OK;
}

covey_status covey_dispatch_on_host(covey_model_run *run, const covey_experts_call *call)
{
    const covey_status status = dispatch(run, call);
    if (status != COVEY_OK) {
        memset(call->counts, 0, (size_t)(call->routing.expert_count / run->size) * sizeof *call->counts);
    }
    return status;
}

/* ---- Combine --------------------------------------------------------------------------------------------------- */

typedef struct combination {
    exchange exchange;
    float *weights; /* of all ranks */
    char *partial;  /* this rank's own share of one of its tokens */
    covey_simd simd;
} combination;

static covey_status gather_weights(combination *self)
{
    const exchange *way = &self->exchange;
    const uint64_t words = way->routing->max_tokens * way->top_k;
    const uint64_t given = way->call->weights != NULL ? way->routing->tokens * way->top_k : 0;
    float *own = NULL;
    COVEY_TRY(reserve_words(way->run, words, (void **)&own, (void **)&self->weights));
    for (uint64_t index = 0; index < words; index++) {
        own[index] = index < given ? way->call->weights[index] : 1.0F;
    }
    return gather_words(way->run, words, own, self->weights);
}

/* `count` elements of a row, from `column` on, times their scales. A row that the input lacks is NaN. */
static void decode(const combination *self, uint64_t row, uint64_t column, size_t count, float *values)
{
    const covey_experts_call *call = self->exchange.call;
    if (row >= call->routing.capacity) {
        for (size_t at = 0; at < count; at++) {
            values[at] = NAN;
        }
        return;
    }
    const char *stored = (const char *)call->input + (row * call->hidden + column) * covey_type_size(call->input_type);
    if (call->input_type == COVEY_FLOAT32) {
        memcpy(values, stored, count * sizeof *values);
    } else {
        covey_cpu_widen(self->simd, call->input_type, false, values, stored, count);
    }
    for (size_t at = 0; call->scales.count != 0 && at < count;) {
        const uint64_t width = call->hidden / call->scales.count;
        const uint64_t block = (column + at) / width;
        const float scale = call->scales.input[row * call->scales.count + block];
        for (const size_t end = covey_smaller((block + 1) * width - column, count); at < end; at++) {
            values[at] *= scale;
        }
    }
}

/* The weighted sum of the rows that this rank has of that rank's token. */
static void add_rows(const combination *self, int rank, uint64_t token, char *partial)
{
    const exchange *way = &self->exchange;
    const covey_experts_call *call = way->call;
    const int32_t *rows = way->routing->rows + choices_of(way, rank, token);
    const float *weights = self->weights + choices_of(way, rank, token);
    float values[TILE];
    float sums[TILE];
    for (uint64_t column = 0; column < call->hidden; column += TILE) {
        const size_t count = covey_smaller(call->hidden - column, TILE);
        for (size_t at = 0; at < count; at++) {
            sums[at] = -0.0F; /* which changes no term, not even a zero's sign */
        }
        for (uint64_t slot = 0; slot < way->top_k; slot++) {
            if (rows[slot] >= 0) {
                const float weight = weights[slot];
                decode(self, (uint64_t)rows[slot], column, count, values);
                for (size_t at = 0; at < count; at++) {
                    sums[at] += values[at] * weight;
                }
            }
        }
        char *stored = partial + column * covey_type_size(call->output_type);
        if (call->output_type == COVEY_FLOAT32) {
            memcpy(stored, sums, count * sizeof *sums);
        } else {
            covey_cpu_narrow(self->simd, call->output_type, false, stored, sums, count);
        }
    }
}

static void pack_partials(const combination *self)
{
    const exchange *way = &self->exchange;
    char *slot = way->sent;
    for (int rank = 0; rank < way->run->size; rank++) {
        for (uint64_t token = way->first; rank != way->run->rank && token < way->end; token++) {
            if (comes_from(way, rank, token)) {
                add_rows(self, rank, token, slot);
                slot += way->slot_bytes;
                way->sent_bytes[rank] += way->slot_bytes;
            }
            way->received_bytes[rank] += goes_to(way, token, rank) ? way->slot_bytes : 0;
        }
    }
}

static void add_partials(const combination *self)
{
    const exchange *way = &self->exchange;
    const int own = way->run->rank;
    uint64_t *offsets = way->sent_bytes; /* of each rank's next slot */
    offsets[0] = 0;
    for (int rank = 1; rank < way->run->size; rank++) {
        offsets[rank] = offsets[rank - 1] + way->received_bytes[rank - 1];
    }
    const covey_reducer add = covey_cpu_reducer(self->simd, way->call->output_type, COVEY_SUM);
    for (uint64_t token = way->first; token < covey_smaller(way->end, way->routing->tokens); token++) {
        const void *partials[COVEY_MAX_TOP_K + 1];
        int count = 0;
        for (int rank = 0; rank < way->run->size; rank++) {
            if (rank == own && comes_from(way, own, token)) {
                add_rows(self, own, token, self->partial);
                partials[count++] = self->partial;
            } else if (rank != own && goes_to(way, token, rank)) {
                partials[count++] = way->received + offsets[rank];
                offsets[rank] += way->slot_bytes;
            }
        }
        void *output = (char *)way->call->output + token * way->slot_bytes;
        if (count == 0) {
            memset(output, 0, way->slot_bytes);
            continue;
        }
        add(&(covey_reduction){.inputs = partials,
                               .input_count = count,
                               .outputs = &output,
                               .output_count = 1,
                               .count = way->call->hidden});
    }
}

static void compute(void (*work)(const combination *), const combination *self)
{
    const covey_float_mode mode = covey_float_mode_enter();
    work(self);
    covey_float_mode_leave(mode);
}

covey_status covey_combine_on_host(covey_model_run *run, const covey_experts_call *call)
{
    const uint64_t row_bytes = call->hidden * covey_type_size(call->output_type);
    combination self = {.simd = covey_cpu_simd((covey_simd)covey_comm_settings(run->comm)->simd)};
    COVEY_TRY(open_exchange(&self.exchange, run, call, row_bytes));
    COVEY_TRY(covey_model_scratch(run, PARTIAL, row_bytes, (void **)&self.partial));
    COVEY_TRY(gather_weights(&self));
    COVEY_TRY(check_choice(&call->routing, run->rank, find_wrong_choice(&call->routing)));
    while (row_bytes != 0 && next_round(&self.exchange)) {
        compute(pack_partials, &self);
        COVEY_TRY(swap_slots(&self.exchange));
        compute(add_partials, &self);
    }
    return COVEY_OK;
}
