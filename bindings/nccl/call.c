#include "call.h"

#include <string.h>

#include "average.h"
#include "log.h"
#include "memory.h"

static covey_status call_core(const nccl_call *call)
{
    covey_comm *core = call->comm->core;
    const covey_options *options = &call->options;
    switch (call->verb) {
    case NCCL_VERB_ALL_REDUCE:
        return covey_all_reduce(core, call->input, call->output, call->count, call->type, call->op, options);
    case NCCL_VERB_REDUCE:
        return covey_reduce(core, call->input, call->output, call->count, call->type, call->op, call->peer, options);
    case NCCL_VERB_REDUCE_SCATTER:
        return covey_reduce_scatter(core, call->input, call->output, call->count, call->type, call->op, options);
    case NCCL_VERB_BROADCAST:
        return covey_broadcast(core, call->input, call->output, call->count, call->type, call->peer, options);
    case NCCL_VERB_ALL_GATHER:
        return covey_all_gather(core, call->input, call->output, call->count, call->type, options);
    case NCCL_VERB_ALL_TO_ALL:
        return covey_all_to_all(core, call->input, call->output, call->count, call->type, options);
    case NCCL_VERB_GATHER:
        return covey_gather(core, call->input, call->output, call->count, call->type, call->peer, options);
    case NCCL_VERB_SCATTER:
        return covey_scatter(core, call->input, call->output, call->count, call->type, call->peer, options);
    case NCCL_VERB_SEND:
        return covey_send(core, call->input, call->count, call->type, call->peer, 0, options);
    default:
        return covey_recv(core, call->output, call->count, call->type, call->peer, 0, options);
    }
}

static ncclResult_t issue_wrapping_average(const nccl_call *call)
{
    nccl_call sum = *call;
    sum.op = COVEY_SUM;
    NCCL_TRY(nccl_average_prepare(call));
    NCCL_TRY(nccl_from_core(call->function, call_core(&sum)));
    return covey_group_depth() == 0 ? nccl_average_finish(call, 1) : ncclSuccess;
}

static void log_call(const nccl_call *call)
{
    nccl_log(NCCL_LOG_INFO, NCCL_LOG_COLL | NCCL_LOG_CALL,
             "%s: sendbuff %p recvbuff %p count %zu datatype %s op %s root %d comm %p [nranks=%d] stream %p",
             call->function + strlen("nccl"), call->input, call->output, call->count, covey_type_name(call->type),
             call->verb <= NCCL_VERB_REDUCE_SCATTER ? covey_op_name(call->op) : "none", call->peer, (void *)call->comm,
             call->comm->size, call->options.stream);
}

ncclResult_t nccl_call_issue(nccl_call *call)
{
    if (nccl_log_shows(NCCL_LOG_INFO, NCCL_LOG_COLL | NCCL_LOG_CALL)) {
        log_call(call);
    }
    nccl_memory_catch_up(call->comm);
    if (call->has_host_scalar) {
        call->options.scalar = &call->host_scalar;
    }
    return nccl_average_wraps(call) ? issue_wrapping_average(call) : nccl_from_core(call->function, call_core(call));
}
