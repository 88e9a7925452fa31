#include "plugin_terms.h"

#include <string.h>

enum { CHOICES = 2 };

typedef const char *const meanings[NCCL_ALGORITHMS][NCCL_PROTOCOLS][CHOICES];

static meanings within_a_host = {
    [NCCL_ALGORITHM_TREE] = {{"one-hop"}, {"one-hop", "staged"}, {"staged"}},
    [NCCL_ALGORITHM_RING] = {{"one-hop"}, {"one-hop", "staged"}, {"staged"}},
};

/* NCCL's trees keep the full bandwidth, which Covey's `tree` does not. */
static meanings between_hosts = {
    [NCCL_ALGORITHM_TREE] = {{"butterfly", "tree"}, {"tree"}, {"logarithmic"}},
    [NCCL_ALGORITHM_RING] = {{"ring"}, {"ring"}, {"ring"}},
    [NCCL_ALGORITHM_COLLNET_DIRECT] = {[NCCL_PROTOCOL_SIMPLE] = {"direct"}},
    [NCCL_ALGORITHM_PAT] = {[NCCL_PROTOCOL_SIMPLE] = {"logarithmic"}},
};

int nccl_function_named(const char *name)
{
    static const char *const names[NCCL_FUNCTIONS] = {"broadcast",  "reduce",  "all_gather", "reduce_scatter",
                                                      "all_reduce", "",        "send",       "recv",
                                                      "all_to_all", "scatter", "gather"};
    int function = NCCL_FUNCTIONS - 1;
    while (function >= 0 && strcmp(names[function], name) != 0) {
        function--;
    }
    return function;
}

const char *nccl_method_meaning(nccl_method method, bool spans_hosts, int choice)
{
    return choice < CHOICES ? (spans_hosts ? between_hosts : within_a_host)[method.algorithm][method.protocol][choice]
                            : NULL;
}

nccl_method nccl_method_of(const char *algorithm, const char *protocol, bool spans_hosts)
{
    for (int row = NCCL_ALGORITHMS - 1; spans_hosts && row >= 0; row--) {
        for (int column = NCCL_PROTOCOLS - 1; column >= 0; column--) {
            const char *meaning = between_hosts[row][column][0];
            if (meaning && strcmp(meaning, algorithm) == 0) {
                return (nccl_method){row, column};
            }
        }
    }
    return (nccl_method){strcmp(protocol, "multimem") == 0 ? NCCL_ALGORITHM_NVLS : NCCL_ALGORITHM_RING,
                         strcmp(protocol, "line16") == 0 ? NCCL_PROTOCOL_LL : NCCL_PROTOCOL_SIMPLE};
}
