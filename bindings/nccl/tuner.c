/* The core opens the tuner while it creates a communicator, and uses it only if that has succeeded on all ranks. */
#include "tuner.h"

#include <float.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "covey_plugin.h"
#include "log.h"
#include "plugin_library.h"
#include "plugin_terms.h"

#define NO_COST (-1.0F) /* marks a method that the call cannot use */
#define LEAST_CHUNK_BYTES ((size_t)4 << 10)
#define MOST_CHUNK_BYTES ((size_t)64 << 20)

typedef struct domains {
    int count, fewest_ranks, most_ranks;
} domains;

/* Those of NCCL's cost model, which Covey does not have. A tuner may keep the pointer, and write there. */
typedef struct constants {
    double latencies[1 + 3][NCCL_ALGORITHMS][NCCL_PROTOCOLS]; /* the base, and that of each kind of link */
    double bandwidths[5][4][3];                               /* by limit, kind of GPU and number of hosts */
} constants;

/* Versions 2 to 6. A member of a union is named for the first version that has it. */
typedef struct tuner_table {
    const char *name;
    union {
        int (*v2)(size_t ranks, size_t hosts, nccl_plugin_logger log, void **context);
        int (*v5)(void **context, uint64_t id, size_t ranks, size_t hosts, nccl_plugin_logger log, domains *domains,
                  constants *constants);
    } start;
    union {
        int (*v2)(void *context, int function, size_t bytes, int has_collnet, int has_nvls, int calls, int *algorithm,
                  int *protocol, int *channels);
        int (*v3)(void *context, int function, size_t bytes, int calls, float **costs, int algorithms, int protocols,
                  int *channels);
        int (*v4)(void *context, int function, size_t bytes, int calls, float **costs, int algorithms, int protocols,
                  int is_registered, int *channels);
    } advise;
    int (*finish)(void *context);
    /* From version 6, and it may be NULL. */
    int (*advise_chunk)(void *context, int function, size_t bytes, int algorithm, int protocol, int channels,
                        size_t *chunk_bytes);
} tuner_table;

typedef struct tuned_comm {
    void *context;
    domains domains;
    constants constants;
} tuned_comm;

typedef struct cost_table {
    float costs[NCCL_ALGORITHMS][NCCL_PROTOCOLS]; /* microseconds */
    int candidates[NCCL_ALGORITHMS][NCCL_PROTOCOLS];
} cost_table;

static nccl_plugin plugin;

/* Ranks that are threads open together, and NCCL's own example then reads a different part of its file for each. */
static pthread_mutex_t opening_lock = PTHREAD_MUTEX_INITIALIZER;

static const char *describe_failure(const char *function, int result)
{
    static _Thread_local char text[96];
    (void)snprintf(text, sizeof text, "its %s failed with error %d; NCCL_DEBUG=INFO shows its log", function, result);
    return text;
}

/* ---- Communicators ---------------------------------------------------------------------------------------------- */

/* Collectives between hosts take the network, so each host counts as an NVLink domain. */
static domains count_domains(const covey_profiler_comm *comm)
{
    domains found = {.fewest_ranks = comm->rank_count};
    for (int counted = 0; counted < comm->rank_count; found.count++) {
        int ranks = 0;
        for (int rank = 0; rank < comm->rank_count; rank++) {
            ranks += comm->hosts[rank] == found.count;
        }
        found.fewest_ranks = ranks < found.fewest_ranks ? ranks : found.fewest_ranks;
        found.most_ranks = ranks > found.most_ranks ? ranks : found.most_ranks;
        counted += ranks;
    }
    return found;
}

static const char *open_comm(void **context, const covey_profiler_comm *comm)
{
    const tuner_table *table = plugin.table;
    tuned_comm *self = calloc(1, sizeof *self);
    if (!self) {
        return "out of memory";
    }
    self->domains = count_domains(comm);
    const size_t ranks = (size_t)comm->rank_count;
    const size_t hosts = (size_t)self->domains.count;
    pthread_mutex_lock(&opening_lock);
    const int result = plugin.version >= 5 ? table->start.v5(&self->context, comm->id, ranks, hosts, nccl_plugin_log,
                                                             &self->domains, &self->constants)
                                           : table->start.v2(ranks, hosts, nccl_plugin_log, &self->context);
    pthread_mutex_unlock(&opening_lock);
    if (result != 0) {
        free(self);
        return describe_failure("init", result);
    }
    *context = self;
    return NULL;
}

static void close_comm(void *context)
{
    const tuner_table *table = plugin.table;
    tuned_comm *self = context;
    if (table->finish) {
        pthread_mutex_lock(&opening_lock);
        table->finish(self->context);
        pthread_mutex_unlock(&opening_lock);
    }
    free(self);
}

/* ---- Questions -------------------------------------------------------------------------------------------------- */

static int candidate_for(const covey_tuner_question *question, nccl_method method)
{
    const char *meaning = NULL;
    for (int choice = 0; (meaning = nccl_method_meaning(method, question->hosts > 1, choice)); choice++) {
        for (int index = 0; index < question->candidate_count; index++) {
            if (strcmp(question->candidates[index]->algorithm, meaning) == 0) {
                return index;
            }
        }
    }
    return -1;
}

/* Within a host Covey has thresholds and no model. The costs are then nominal, and only rank its own choice first. */
static float cost_of(const covey_tuner_question *question, int candidate)
{
    if (question->hosts > 1) {
        return (float)(question->candidates[candidate]->seconds * 1e6);
    }
    return (float)((5 + (double)question->bytes / 1e5) * (candidate == question->usual ? 1 : 2));
}

static cost_table fill_table(const covey_tuner_question *question)
{
    cost_table table;
    for (int row = 0; row < NCCL_ALGORITHMS; row++) {
        for (int column = 0; column < NCCL_PROTOCOLS; column++) {
            const int candidate = candidate_for(question, (nccl_method){row, column});
            table.candidates[row][column] = candidate;
            table.costs[row][column] = candidate >= 0 ? cost_of(question, candidate) : NO_COST;
        }
    }
    return table;
}

/* The first of the cheapest, as in NCCL. Its algorithm is -1 if the tuner has left none. */
static nccl_method cheapest(const cost_table *table)
{
    nccl_method found = {-1, -1};
    float least = FLT_MAX;
    for (int row = 0; row < NCCL_ALGORITHMS; row++) {
        for (int column = 0; column < NCCL_PROTOCOLS; column++) {
            const float cost = table->costs[row][column];
            if (table->candidates[row][column] >= 0 && cost >= 0 && cost < least) {
                found = (nccl_method){row, column};
                least = cost;
            }
        }
    }
    return found;
}

/* Ranks may differ in what they have registered, and answers are remembered, so each call is described as alone and
 * unregistered. */
static int ask(const tuned_comm *self, int function, size_t bytes, cost_table *offered, int *channels)
{
    const tuner_table *table = plugin.table;
    float **costs = (float **)(void *)offered->costs; /* the declared type is not what tuners take it for */
    if (plugin.version >= 4) {
        return table->advise.v4(self->context, function, bytes, 1, costs, NCCL_ALGORITHMS, NCCL_PROTOCOLS, 0, channels);
    }
    if (plugin.version == 3) {
        return table->advise.v3(self->context, function, bytes, 1, costs, NCCL_ALGORITHMS, NCCL_PROTOCOLS, channels);
    }
    int row = -1;
    int column = -1;
    const int result = table->advise.v2(self->context, function, bytes, 0, 0, 1, &row, &column, channels);
    if (row >= 0 && row < NCCL_ALGORITHMS && column >= 0 && column < NCCL_PROTOCOLS) {
        offered->costs[row][column] = 0;
    }
    return result;
}

/* Only calls between hosts have chunks. */
static const char *choose_chunk(const tuned_comm *self, const covey_tuner_question *question, nccl_method method,
                                covey_tuner_answer *answer)
{
    const tuner_table *table = plugin.table;
    if (plugin.version < 6 || !table->advise_chunk || question->hosts == 1) {
        return NULL;
    }
    const covey_candidate *chosen = question->candidates[answer->candidate >= 0 ? answer->candidate : question->usual];
    method = answer->candidate >= 0 ? method : nccl_method_of(chosen->algorithm, "", true);
    size_t bytes = chosen->chunk_bytes;
    const int result =
        table->advise_chunk(self->context, nccl_function_named(question->collective), question->bytes, method.algorithm,
                            method.protocol, answer->blocks > 0 ? answer->blocks : 1, &bytes);
    if (bytes != chosen->chunk_bytes) {
        bytes = bytes < LEAST_CHUNK_BYTES ? LEAST_CHUNK_BYTES : bytes;
        answer->chunk_bytes = (uint32_t)(bytes > MOST_CHUNK_BYTES ? MOST_CHUNK_BYTES : bytes);
    }
    return result == 0 ? NULL : describe_failure("getChunkSize", result);
}

static const char *choose(void *context, const covey_tuner_question *question, covey_tuner_answer *answer)
{
    const int function = nccl_function_named(question->collective);
    if (function < 0 || function >= NCCL_TUNED_FUNCTIONS || question->memory != COVEY_MEMORY_GPU) {
        return NULL;
    }
    const cost_table offered = fill_table(question);
    cost_table answered = offered;
    int channels = 0;
    const int result = ask(context, function, question->bytes, &answered, &channels);
    if (result != 0) {
        return describe_failure("getCollInfo", result);
    }
    /* If the tuner has no opinion, Covey chooses, which with a tuning table need not be the cheapest. */
    const nccl_method before = cheapest(&offered);
    const nccl_method after = cheapest(&answered);
    if (after.algorithm >= 0 &&
        (after.algorithm != before.algorithm || after.protocol != before.protocol ||
         answered.costs[after.algorithm][after.protocol] < offered.costs[after.algorithm][after.protocol])) {
        answer->candidate = offered.candidates[after.algorithm][after.protocol];
    }
    answer->blocks = channels;
    nccl_log(NCCL_LOG_INFO, NCCL_LOG_TUNING, "%s of %zu bytes: the tuner chose %s, and %d channels",
             question->collective, (size_t)question->bytes,
             answer->candidate >= 0 ? question->candidates[answer->candidate]->algorithm : "no algorithm", channels);
    return choose_chunk(context, question, after, answer);
}

/* ---- Loading ---------------------------------------------------------------------------------------------------- */

static void load(void)
{
    static const nccl_plugin_kind kind = {"NCCL_TUNER_PLUGIN", "libnccl-tuner", "ncclTunerPlugin", 2, 6};
    static const covey_tuner tuner = {.size = sizeof tuner,
                                      .choose = choose,
                                      .open = open_comm,
                                      .close = close_comm,
                                      .config_flags = COVEY_CONFIG_LENIENT};
    plugin = nccl_plugin_find(&kind);
    const tuner_table *table = plugin.table;
    if (!table) {
        return;
    }
    if (!table->start.v2 || !table->advise.v2) {
        nccl_plugin_warn(plugin.name, "its table lacks init or getCollInfo, so going on without it");
        return;
    }
    char name[128];
    (void)snprintf(name, sizeof name, "NCCL tuner %s", plugin.name);
    const covey_plugin adapter = {
        .size = sizeof adapter, .abi = COVEY_PLUGIN_ABI, .version = plugin.version, .name = name, .tuner = &tuner};
    if (covey_plugin_register(&adapter) != COVEY_OK) {
        nccl_plugin_warn(plugin.name, "going on without it: %s", covey_error_message());
    }
}

void nccl_tuner_load(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, load);
}
