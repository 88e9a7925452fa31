/* The cost model: it picks how a collective crosses hosts, from facts that all ranks share. */
#ifndef COVEY_COLLECTIVE_COST_H
#define COVEY_COLLECTIVE_COST_H

#include "base/settings.h"
#include "base/writer.h"
#include "bootstrap/layout.h"
#include "collective/schedule.h"

#define COVEY_FACTS_CARRIERS 32
#define COVEY_COST_MOST_CHUNK ((uint64_t)64 << 20)
#define COVEY_COST_MOST_BLOCKS 16 /* of a stage on a GPU, which it shares with the job */

/* Bytes of a lane's chunk on GPU memory. Beyond the first, the copy engines are quicker than one block, and GPUDirect
 * pays. Below the second, the CPU has combined staged data before a stream could. */
#define COVEY_COST_MOST_SHUTTLED ((uint64_t)256 << 10)
#define COVEY_COST_LEAST_FOR_GPU ((uint64_t)512 << 10)

/* What the slowest host has. Rates are bytes a second in each direction. It has no padding, and travels as it is. */
typedef struct covey_facts {
    uint64_t nic_rate;  /* of the NICs that one rank has */
    uint64_t gpu_rate;  /* from a GPU to the others of its host */
    uint64_t pcie_rate; /* from a GPU to its host */
    int32_t nic_count;  /* of ranks that can have NICs to themselves */
    int32_t has_rdma;
    int32_t has_nvlink;
    int32_t may_combine_on_gpu;
    int32_t has_gpu_direct;                  /* expected with verbs; each rank's self-check has the last word */
    int32_t carrier_count;                   /* 0, unless all hosts agree on the local rank nearest to each NIC */
    uint16_t carriers[COVEY_FACTS_CARRIERS]; /* ascending */
} covey_facts;

/* A row of a tuning table. The first that fits a call decides. */
typedef struct covey_rule {
    covey_verb verb;
    bool on_gpu;
    uint64_t most_bytes;
    covey_pattern pattern;
    int lanes;            /* 0 leaves it to the model */
    uint64_t chunk_bytes; /* likewise */
} covey_rule;

struct covey_planner {
    const covey_layout *layout;
    int rank;
    covey_facts facts;
    bool allows_any_order, logs;
    uint8_t allowed[COVEY_VERB_COUNT]; /* a bit for each pattern that COVEY_ALGORITHM names */
    covey_rule *rules;
    int rule_count;
};

/* With no communicator, as if all hosts were like this one. If it `has_gpu`, NVML is asked, and local rank i has the
 * i-th GPU. The layout must outlive it. */
covey_status covey_planner_create(const covey_layout *layout, int rank, const covey_settings *settings, bool has_gpu,
                                  covey_planner **planner);

typedef struct covey_question {
    covey_verb verb;
    uint64_t count; /* of the vector, or of the longest piece; 0 for an uneven all-to-all */
    uint64_t element_size;
    bool on_gpu, is_uneven;
    uint64_t advice; /* a tuner's */
} covey_question;

typedef enum covey_reason {
    COVEY_REASON_MODEL,
    COVEY_REASON_TABLE,
    COVEY_REASON_SETTING,
    COVEY_REASON_TUNER
} covey_reason;

/* How data on GPU memory reaches the network. Each rank finds its own, and this is what the model expects. */
typedef enum covey_way {
    COVEY_WAY_NONE, /* it is on host memory */
    COVEY_WAY_SMALL,
    COVEY_WAY_STAGED,
    COVEY_WAY_STAGED_FOR_GPU, /* which combines */
    COVEY_WAY_DIRECT
} covey_way;

typedef struct covey_estimate {
    covey_choice choice;
    covey_reason reason;
    covey_way way;
    double seconds;
    double local_seconds, wire_seconds, wait_seconds; /* of one chunk */
    uint64_t message_bytes;                           /* of a typical one */
} covey_estimate;

covey_estimate covey_cost_choose(const covey_planner *planner, const covey_question *question);

int covey_cost_most_lanes(const covey_planner *planner, const covey_question *question);

bool covey_verb_can_use(covey_verb verb, covey_pattern pattern, bool allows_any_order);

/* The best that `pattern` can do. Returns false if the call cannot use it. */
bool covey_cost_of(const covey_planner *planner, const covey_question *question, covey_pattern pattern,
                   covey_estimate *best);

/* The same algorithm with other lanes or chunks, for comparison. */
covey_estimate covey_cost_vary(const covey_planner *planner, const covey_question *question, covey_pattern pattern,
                               int lanes, uint64_t chunk_bytes);

/* Seconds for calls that leave the model no choice: a send to another host, and any call within one. */
double covey_cost_of_send(const covey_planner *planner, const covey_question *question, covey_way *way);
double covey_cost_within_host(const covey_planner *planner, const covey_question *question);

/* The choice in one line, for COVEY_LOG=debug; and with its reasons, its rivals and what it asks of the rank. */
void covey_cost_log(const covey_planner *planner, const covey_question *question, const covey_estimate *chosen);
covey_status covey_cost_explain(const covey_planner *planner, const covey_question *question, covey_writer *out);

/* The size by which calls are compared: that of the larger buffer. */
uint64_t covey_question_bytes(const covey_planner *planner, const covey_question *question);

/* In the order of covey_pattern, and then NULL. */
extern const char *const covey_pattern_names[];

static inline bool covey_verb_has_pairs(covey_verb verb)
{
    return verb == COVEY_VERB_ALL_TO_ALL || verb == COVEY_VERB_GATHER || verb == COVEY_VERB_SCATTER;
}

static inline bool covey_verb_has_pieces(covey_verb verb)
{
    return verb == COVEY_VERB_ALL_GATHER || verb == COVEY_VERB_REDUCE_SCATTER || covey_verb_has_pairs(verb);
}

#endif
