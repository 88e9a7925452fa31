/* NCCL's numbers for functions, algorithms and protocols, as its plugins know them, and what they stand for here. */
#ifndef COVEY_NCCL_PLUGIN_TERMS_H
#define COVEY_NCCL_PLUGIN_TERMS_H

#include <stdbool.h>

enum {
    NCCL_FUNCTION_BROADCAST,
    NCCL_FUNCTION_REDUCE,
    NCCL_FUNCTION_ALL_GATHER,
    NCCL_FUNCTION_REDUCE_SCATTER,
    NCCL_FUNCTION_ALL_REDUCE,
    NCCL_FUNCTION_SEND_RECV,
    NCCL_FUNCTION_SEND,
    NCCL_FUNCTION_RECV,
    NCCL_FUNCTION_ALL_TO_ALL,
    NCCL_FUNCTION_SCATTER,
    NCCL_FUNCTION_GATHER,
    NCCL_FUNCTIONS,
    NCCL_TUNED_FUNCTIONS = NCCL_FUNCTION_SEND_RECV /* NCCL makes the others of messages */
};

enum {
    NCCL_ALGORITHM_TREE,
    NCCL_ALGORITHM_RING,
    NCCL_ALGORITHM_COLLNET_DIRECT,
    NCCL_ALGORITHM_COLLNET_CHAIN,
    NCCL_ALGORITHM_NVLS,
    NCCL_ALGORITHM_NVLS_TREE,
    NCCL_ALGORITHM_PAT,
    NCCL_ALGORITHMS
};

enum { NCCL_PROTOCOL_LL, NCCL_PROTOCOL_LL128, NCCL_PROTOCOL_SIMPLE, NCCL_PROTOCOLS };

typedef struct nccl_method {
    int algorithm, protocol;
} nccl_method;

/* For the core's name of a call; -1 if NCCL has no such function. */
int nccl_function_named(const char *name);

/* The core's algorithms that a method stands for, from choice 0 until NULL. The first that suits the call counts. */
const char *nccl_method_meaning(nccl_method method, bool spans_hosts, int choice);

/* The method that describes what the core has run. */
nccl_method nccl_method_of(const char *algorithm, const char *protocol, bool spans_hosts);

#endif
