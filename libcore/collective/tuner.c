#include "collective/tuner.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/integer.h"
#include "base/log.h"
#include "collective/advice.h"
#include "collective/cluster_engine.h"
#include "collective/cost.h"
#include "collective/gpu_plan.h"
#include "collective/host_plan.h"
#include "comm/call_meeting.h"
#include "comm/cluster.h"
#include "comm/lifecycle.h"
#include "comm/portrait.h"

enum { MEMOS = 1024, PROBES = 8, LEAST_CHUNK_BYTES = 4096 };

typedef struct memo {
    uint64_t longest;
    uint32_t call; /* the rest of the question; 0 in an empty place */
    int32_t blocks;
    uint64_t advice;
} memo;

/* Only a communicator that found a tuner at its creation has one. */
typedef struct tuner {
    covey_plugin_record *plugin; /* NULL if the ranks differ, or its `open` failed */
    covey_plugin_record *opened; /* the one whose `close` is owed, or NULL */
    void *context;
    bool has_compared;
    memo memos[MEMOS];
} tuner;

typedef struct inquiry {
    covey_tuner_question question;
    covey_candidate candidates[COVEY_PATTERN_COUNT];
    const covey_candidate *pointers[COVEY_PATTERN_COUNT];
    int algorithms[COVEY_PATTERN_COUNT];
} inquiry;

static tuner *tuner_of(const covey_comm *comm)
{
    return covey_comm_state(comm, COVEY_MODULE_TUNER);
}

/* ---- Whether all ranks have it ---------------------------------------------------------------------------------- */

uint64_t covey_tuner_identity(const covey_comm *comm)
{
    const tuner *self = tuner_of(comm);
    if (self != NULL) {
        return self->plugin != NULL ? self->plugin->identity : COVEY_PLUGIN_FAILED;
    }
    return covey_plugins_have_failed() ? COVEY_PLUGIN_FAILED : 0;
}

/* The lowest rank that has a tuner reports, unless those without one have warned already. */
void covey_tuner_agree(covey_comm *comm, const uint64_t *identities, size_t stride)
{
    tuner *self = tuner_of(comm);
    if (self == NULL || self->plugin == NULL) {
        return;
    }
    int others[COVEY_ERROR_MAX_RANKS];
    int count = 0;
    bool reports = true;
    bool is_news = false;
    for (int rank = 0; rank < covey_comm_size(comm); rank++) {
        const uint64_t identity = identities[(size_t)rank * stride / sizeof *identities];
        reports &= rank >= covey_comm_rank(comm) || identity <= COVEY_PLUGIN_FAILED;
        if (identity != self->plugin->identity && count < COVEY_ERROR_MAX_RANKS) {
            others[count++] = rank;
            is_news |= identity != COVEY_PLUGIN_FAILED;
        }
    }
    if (count > 0 && reports) {
        char names[256];
        covey_log(is_news ? COVEY_LOG_WARN : COVEY_LOG_INFO,
                  "no rank uses the tuner '%s', because it is missing or of another version on %s; give all ranks the "
                  "same %s",
                  self->plugin->name, covey_format_ranks(names, sizeof names, others, count),
                  self->plugin->tuner.config_flags != 0 ? "plugins" : "COVEY_PLUGINS");
    }
    self->plugin = count == 0 ? self->plugin : NULL;
    self->has_compared = true;
}

static size_t area_bytes(int size)
{
    return (size_t)size * sizeof(uint64_t);
}

static covey_status introduce(tuner *self, covey_comm *comm)
{
    covey_plugin_record *plugin = self->plugin;
    self->context = plugin->context;
    if (plugin->tuner.open == NULL) {
        return COVEY_OK;
    }
    covey_profiler_comm *sketch = covey_portrait_sketch(comm);
    if (sketch == NULL) {
        return covey_fail_memory();
    }
    if (covey_plugin_enter(plugin)) {
        const char *failure = plugin->tuner.open(&self->context, sketch);
        if (failure == NULL) {
            self->opened = plugin;
        } else if (!atomic_exchange(&plugin->has_declined, true)) {
            covey_log(COVEY_LOG_WARN, "going on without the tuner '%s': %s", plugin->name, failure);
        }
        covey_plugin_leave(plugin);
    }
    self->plugin = self->opened;
    free(sketch);
    return COVEY_OK;
}

static void close_tuner(covey_comm *comm)
{
    tuner *self = tuner_of(comm);
    if (self != NULL && self->opened != NULL && self->opened->tuner.close != NULL && covey_plugin_enter(self->opened)) {
        self->opened->tuner.close(self->context);
        covey_plugin_leave(self->opened);
    }
    free(self);
    covey_comm_set_state(comm, COVEY_MODULE_TUNER, NULL);
}

/* On one host the identities lie in the area, and creation's last meeting publishes them. */
static covey_status open_tuner(covey_comm *comm, covey_comm *parent)
{
    (void)parent;
    if (covey_cluster_around(comm) != NULL) {
        return COVEY_OK;
    }
    covey_plugin_record *plugin = covey_plugins_tuner(covey_comm_flags(comm));
    if (plugin != NULL) {
        tuner *self = calloc(1, sizeof *self);
        if (self == NULL) {
            return covey_fail_memory();
        }
        self->plugin = plugin;
        covey_comm_set_state(comm, COVEY_MODULE_TUNER, self);
        const covey_status status = introduce(self, comm);
        if (status != COVEY_OK) {
            close_tuner(comm);
            return status;
        }
    }
    const uint64_t identity = covey_tuner_identity(comm);
    if (identity != 0 && !covey_comm_is_cluster(comm)) {
        ((uint64_t *)covey_comm_area(comm, COVEY_MODULE_TUNER))[covey_comm_rank(comm)] = identity;
    }
    return COVEY_OK;
}

const covey_module_ops covey_tuner_module = {.area_bytes = area_bytes, .open = open_tuner, .close = close_tuner};

/* ---- Questions -------------------------------------------------------------------------------------------------- */

static void offer(inquiry *self, int algorithm, const char *name, double seconds, bool is_usual)
{
    const int index = self->question.candidate_count++;
    self->candidates[index] = (covey_candidate){sizeof(covey_candidate), name, seconds, 0};
    self->pointers[index] = &self->candidates[index];
    self->algorithms[index] = algorithm;
    self->question.usual = is_usual ? index : self->question.usual;
}

/* Where COVEY_ALGORITHM decides, it is the only candidate. */
static void offer_patterns(inquiry *self, const covey_comm *comm, const covey_operation *operation, uint64_t longest)
{
    const covey_planner *planner = covey_cluster_engine_planner(comm);
    const covey_question question = {.verb = operation->verb,
                                     .count = longest,
                                     .element_size = covey_type_size(operation->type),
                                     .on_gpu = operation->on_gpu,
                                     .is_uneven = operation->counts != NULL};
    const covey_estimate usual = covey_cost_choose(planner, &question);
    for (int pattern = 0; pattern < COVEY_PATTERN_COUNT; pattern++) {
        const bool is_usual = pattern == (int)usual.choice.pattern;
        covey_estimate best = usual;
        if (is_usual || (usual.reason != COVEY_REASON_SETTING &&
                         covey_cost_of(planner, &question, (covey_pattern)pattern, &best))) {
            offer(self, pattern, covey_pattern_names[pattern], best.seconds, is_usual);
            covey_question chunk = question;
            chunk.count = best.choice.slice;
            self->candidates[self->question.candidate_count - 1].chunk_bytes = covey_question_bytes(planner, &chunk);
        }
    }
    self->question.most_lanes = covey_cost_most_lanes(planner, &question);
}

static void offer_host_algorithms(inquiry *self, const covey_comm *comm, const covey_operation *operation)
{
    static const char *const names[COVEY_HOST_ALGORITHMS] = {"host_one_shot", "host_staged", "host_two_shot"};
    const int size = covey_comm_size(comm);
    const covey_host_facts facts = {size, covey_comm_is_crowded(comm), covey_box_capacity(size)};
    covey_host_plan plan;
    covey_host_plan_make(&facts, operation, &plan);
    const int usual = plan.is_small ? COVEY_HOST_ONE_SHOT : plan.two_shot ? COVEY_HOST_TWO_SHOT : COVEY_HOST_IN_STEPS;
    for (int algorithm = 0; algorithm < COVEY_HOST_ALGORITHMS; algorithm++) {
        if (algorithm == usual || covey_host_plan_can_use(&facts, operation, (covey_host_algorithm)algorithm)) {
            offer(self, algorithm, names[algorithm], 0, algorithm == usual);
        }
    }
}

static void offer_gpu_algorithms(inquiry *self, const covey_comm *comm, uint64_t piece_bytes)
{
    uint64_t usual = 0;
    uint64_t most = 0;
    covey_gpu_plan_one_hop_limits(covey_gpu_of(comm), &usual, &most);
    if (piece_bytes <= most) {
        offer(self, COVEY_GPU_ONE_HOP, "one-hop", 0, piece_bytes <= usual);
    }
    offer(self, COVEY_GPU_STAGED, "staged", 0, piece_bytes > usual);
}

static void pose(inquiry *self, const covey_comm *comm, const covey_operation *operation, uint64_t longest)
{
    const int size = covey_comm_size(comm);
    const uint64_t piece_bytes = longest * covey_type_size(operation->type);
    self->question =
        (covey_tuner_question){.size = sizeof self->question,
                               .collective = covey_verb_name(operation->verb),
                               .bytes = piece_bytes * (covey_verb_has_pieces(operation->verb) ? (uint64_t)size : 1),
                               .type = (int32_t)operation->type,
                               .memory = operation->on_gpu ? COVEY_MEMORY_GPU : COVEY_MEMORY_HOST,
                               .ranks = size,
                               .hosts = covey_comm_host_count(comm),
                               .candidates = self->pointers};
    if (self->question.hosts > 1) {
        offer_patterns(self, comm, operation, longest);
    } else if (operation->on_gpu) {
        offer_gpu_algorithms(self, comm, piece_bytes);
    } else {
        offer_host_algorithms(self, comm, operation);
    }
}

/* ---- Answers ---------------------------------------------------------------------------------------------------- */

static const char *find_fault(const covey_tuner_question *question, const covey_tuner_answer *answer)
{
    if (answer->candidate < -1 || answer->candidate >= question->candidate_count) {
        return "its candidate is not one of the question's";
    }
    if (question->memory == COVEY_MEMORY_GPU && answer->blocks < 0) {
        return "its blocks are negative";
    }
    if (question->hosts == 1) {
        return NULL;
    }
    if (answer->lanes < 0 || answer->lanes > question->most_lanes) {
        return "its lanes are not between 0 and most_lanes";
    }
    const uint32_t chunk = answer->chunk_bytes;
    return chunk == 0 || (chunk >= LEAST_CHUNK_BYTES && chunk <= COVEY_COST_MOST_CHUNK)
               ? NULL
               : "its chunk is not between 4 KiB and 64 MiB";
}

/* The usual choice is no advice, and keeps the engines' fast paths. Only on one host's GPUs is it a guess. */
static uint64_t advice_of(const inquiry *self, const covey_tuner_answer *answer)
{
    const covey_tuner_question *question = &self->question;
    const int candidate = answer->candidate >= 0 ? answer->candidate : question->usual;
    const bool spans_hosts = question->hosts > 1;
    const covey_advice advice = {self->algorithms[candidate], spans_hosts ? answer->lanes : 0,
                                 spans_hosts ? answer->chunk_bytes : 0};
    const bool is_usual = !spans_hosts && question->memory == COVEY_MEMORY_GPU
                              ? answer->candidate < 0
                              : candidate == question->usual && advice.lanes == 0 && advice.chunk_bytes == 0;
    return is_usual ? 0 : covey_advice_pack(advice);
}

static void ask(const tuner *self, const inquiry *posed, memo *result)
{
    covey_plugin_record *plugin = self->plugin;
    if (!covey_plugin_enter(plugin)) {
        return;
    }
    const covey_tuner_question *question = &posed->question;
    covey_tuner_answer answer = {.size = sizeof answer, .candidate = -1};
    const char *failure = plugin->tuner.choose(self->context, question, &answer);
    failure = failure != NULL ? failure : find_fault(question, &answer);
    if (failure == NULL) {
        result->advice = advice_of(posed, &answer);
        result->blocks = question->memory == COVEY_MEMORY_GPU ? answer.blocks : 0;
    } else if (!atomic_exchange(&plugin->has_misled, true)) {
        covey_log(COVEY_LOG_WARN, "ignoring the answer of the tuner '%s' for %s of %" PRIu64 " bytes: %s", plugin->name,
                  question->collective, question->bytes, failure);
    }
    covey_plugin_leave(plugin);
}

static const memo *recall(tuner *self, const covey_comm *comm, const covey_operation *operation, uint64_t longest)
{
    const uint32_t call = (uint32_t)operation->type << 16 | (uint32_t)operation->verb << 8 |
                          (uint32_t)operation->on_gpu << 2 | (uint32_t)(operation->counts != NULL) << 1 | 1;
    const uint64_t hash = covey_hash_add((uint64_t)call << 40, longest);
    memo *place = NULL;
    for (uint64_t probe = 0; probe < PROBES && (place == NULL || place->call != 0); probe++) {
        place = &self->memos[(hash + probe) % MEMOS];
        if (place->call == call && place->longest == longest) {
            return place;
        }
    }
    inquiry posed;
    pose(&posed, comm, operation, longest);
    *place = (memo){.longest = longest, .call = call};
    ask(self, &posed, place);
    return place;
}

/* Ranks share no size of an uneven all-to-all, and the copy engines leave nothing to choose. */
static bool is_tunable(const covey_comm *comm, const covey_operation *operation)
{
    const int size = covey_comm_size(comm);
    return operation->verb < COVEY_VERB_BARRIER && operation->recv_counts == NULL && !operation->copy_engine &&
           size > 1 && (!operation->on_gpu || size <= COVEY_GPU_MAX_RANKS || covey_comm_is_cluster(comm));
}

covey_status covey_tuner_consult(covey_comm *comm, covey_operation *operation)
{
    /* Any other failure is the engine's, or the group's, to report. */
    if (covey_comm_is_creating(comm) && covey_comm_enter(comm) == COVEY_ERROR_INTERRUPTED) {
        return COVEY_ERROR_INTERRUPTED;
    }
    tuner *self = covey_comm_is_open(comm) ? tuner_of(comm) : NULL;
    if (self == NULL || !is_tunable(comm, operation)) {
        return COVEY_OK;
    }
    if (!self->has_compared) {
        covey_tuner_agree(comm, covey_comm_area(comm, COVEY_MODULE_TUNER), sizeof(uint64_t));
    }
    const uint64_t longest = covey_operation_longest(operation, covey_comm_size(comm));
    if (self->plugin == NULL || longest == 0) {
        return COVEY_OK;
    }
    const memo *found = recall(self, comm, operation, longest);
    operation->advice = found->advice;
    if (found->blocks != 0 && (operation->max_blocks == 0 || found->blocks < operation->max_blocks)) {
        operation->max_blocks = found->blocks;
    }
    return COVEY_OK;
}
