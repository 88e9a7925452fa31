/* A collective or a message that has been checked, in the core's terms. */
#ifndef COVEY_NCCL_CALL_H
#define COVEY_NCCL_CALL_H

#include "comm.h"

typedef enum nccl_verb {
    NCCL_VERB_ALL_REDUCE,
    NCCL_VERB_REDUCE,
    NCCL_VERB_REDUCE_SCATTER,
    NCCL_VERB_BROADCAST,
    NCCL_VERB_ALL_GATHER,
    NCCL_VERB_ALL_TO_ALL,
    NCCL_VERB_GATHER,
    NCCL_VERB_SCATTER,
    NCCL_VERB_SEND,
    NCCL_VERB_RECV
} nccl_verb;

static inline bool nccl_verb_is_message(nccl_verb verb)
{
    return verb >= NCCL_VERB_SEND;
}

/* What profiler.c keeps of a call, from when it is made until the core begins it. */
typedef struct nccl_profiled_call {
    void *event, *group_event;
    int mask;
    bool is_awaited, is_captured;
} nccl_profiled_call;

typedef struct nccl_call {
    const char *function;
    ncclComm_t comm;
    const void *input;
    void *output;
    size_t count;
    nccl_verb verb;
    covey_type type;
    covey_op op;
    int peer; /* or the root */
    bool has_host_scalar;
    uint64_t host_scalar; /* a copy, since the op may be destroyed before its group ends */
    uint64_t profiler_tag;
    nccl_profiled_call profiled;
    covey_options options;
} nccl_call;

/* Hands it to the core. */
ncclResult_t nccl_call_issue(nccl_call *call);

#endif
