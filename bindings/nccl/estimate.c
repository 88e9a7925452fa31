#include "estimate.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "settings.h"

#define FUNCTION "ncclGroupSimulateEnd"

enum { PLAN_BYTES = 4096, HOST_BYTES = 12 };

static const struct {
    const char *name;
    bool has_pieces; /* its larger buffer holds `count` elements for each rank */
} plans[] = {
    [NCCL_VERB_ALL_REDUCE] = {"all_reduce", false},
    [NCCL_VERB_REDUCE] = {"reduce", false},
    [NCCL_VERB_REDUCE_SCATTER] = {"reduce_scatter", true},
    [NCCL_VERB_BROADCAST] = {"broadcast", false},
    [NCCL_VERB_ALL_GATHER] = {"all_gather", true},
    [NCCL_VERB_ALL_TO_ALL] = {"all_to_all", true},
    [NCCL_VERB_GATHER] = {"gather", true},
    [NCCL_VERB_SCATTER] = {"scatter", true},
    [NCCL_VERB_SEND] = {"send", false},
    [NCCL_VERB_RECV] = {"send", false},
};

/* A plan's first time is that of the whole call. */
static ncclResult_t ask(const nccl_call *call, int size, const char *hosts, double *microseconds)
{
    const uint64_t bytes =
        call->count * covey_type_size(call->type) * (plans[call->verb].has_pieces ? (size_t)size : 1);
    char plan[PLAN_BYTES];
    NCCL_TRY(nccl_from_core(FUNCTION,
                            covey_plan_describe(plans[call->verb].name, bytes, 1, size, hosts, plan, sizeof plan)));
    const char *unit = strstr(plan, " us");
    const char *number = unit ? memrchr(plan, ' ', (size_t)(unit - plan)) : NULL;
    if (!number) {
        return nccl_fail(ncclInternalError, FUNCTION ": the plan gives no time: %s", plan);
    }
    *microseconds = strtod(number, NULL);
    return ncclSuccess;
}

static ncclResult_t time_call(const nccl_call *call, double *microseconds)
{
    ncclComm_t comm = call->comm;
    if (nccl_verb_is_message(call->verb)) {
        const bool crosses = covey_comm_host_of(comm->core, comm->rank) != covey_comm_host_of(comm->core, call->peer);
        return ask(call, 2, crosses ? "0,1" : "0,0", microseconds);
    }
    char *hosts = malloc((size_t)comm->size * HOST_BYTES);
    if (!hosts) {
        return nccl_fail_memory(FUNCTION);
    }
    for (int rank = 0, length = 0; rank < comm->size; rank++) {
        length += snprintf(hosts + length, HOST_BYTES, "%s%d", rank ? "," : "", covey_comm_host_of(comm->core, rank));
    }
    const ncclResult_t result = ask(call, comm->size, hosts, microseconds);
    free(hosts);
    return result;
}

/* A communicator's collectives run one after another. Its sends share its link outward, and its receives that inward.
 */
static ncclResult_t time_comm(const nccl_call *calls, size_t count, double *microseconds)
{
    double collectives = 0, sends = 0, receives = 0;
    for (const nccl_call *call = calls; call < calls + count; call++) {
        double own = 0;
        if (call->comm == calls->comm) {
            NCCL_TRY(time_call(call, &own));
        }
        *(call->verb == NCCL_VERB_SEND ? &sends : call->verb == NCCL_VERB_RECV ? &receives : &collectives) += own;
    }
    *microseconds = collectives + (sends > receives ? sends : receives);
    return ncclSuccess;
}

static ncclResult_t time_longest(const nccl_call *calls, size_t count, float *microseconds)
{
    double longest = -1;
    for (const nccl_call *call = calls; call < calls + count; call++) {
        const nccl_call *first = calls;
        while (first->comm != call->comm) {
            first++;
        }
        if (first == call && call->comm->size > 1) {
            double own = 0;
            NCCL_TRY(time_comm(call, count - (size_t)(call - calls), &own));
            longest = own > longest ? own : longest;
        }
    }
    if (longest >= 0) {
        *microseconds = (float)longest;
    }
    return ncclSuccess;
}

ncclResult_t nccl_estimate(const nccl_call *calls, size_t count, float *microseconds)
{
    NCCL_TRY(nccl_settings_begin(NULL));
    const ncclResult_t result = time_longest(calls, count, microseconds);
    nccl_settings_end();
    return result;
}
