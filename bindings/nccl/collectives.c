/* Collectives and messages: NCCL's checks of their arguments. A call takes no lock, and allocates nothing. */
#include "call_config.h"
#include "group.h"
#include "ops.h"
#include "types.h"

static inline ncclResult_t prepare(nccl_call *call, ncclDataType_t type, ncclRedOp_t op, cudaStream_t stream,
                                   const ncclCollConfig_t *config)
{
    if (call->peer < 0 || call->peer >= call->comm->size) {
        return nccl_fail(ncclInvalidArgument, "%s: %s %d is outside 0 to %d", call->function,
                         nccl_verb_is_message(call->verb) ? "peer" : "root", call->peer, call->comm->size - 1);
    }
    NCCL_TRY(nccl_type_convert(type, call->function, &call->type));
    call->options = call->comm->options;
    call->options.stream = stream;
    NCCL_TRY(nccl_op_apply(call, op));
    return config ? nccl_call_config_apply(call, config) : ncclSuccess;
}

/* As under NCCL, it becomes the state of a non-blocking communicator, whose owner may read nothing else. */
static ncclResult_t refuse(ncclComm_t comm, ncclResult_t result)
{
    if (!comm->is_blocking) {
        atomic_compare_exchange_strong(&comm->failure, &(ncclResult_t){ncclSuccess}, result);
    }
    return nccl_group_note(result);
}

static ncclResult_t submit(const char *function, nccl_verb verb, const void *input, void *output, size_t count,
                           ncclDataType_t type, ncclRedOp_t op, int peer, ncclComm_t comm, cudaStream_t stream,
                           const ncclCollConfig_t *given)
{
    ncclCollConfig_t config;
    if (given) {
        NCCL_TRY(nccl_call_config_read(given, function, &config)); /* the one refusal that spares an open group */
    }
    ncclResult_t result = nccl_comm_check_ready(comm, function);
    if (result != ncclSuccess) {
        return nccl_group_note(result);
    }
    if (comm->is_stopped) {
        if (comm->is_revoked) {
            return nccl_group_note(nccl_fail(
                ncclInvalidUsage, "%s: the communicator has been revoked; split, shrink or destroy it", function));
        }
        comm->is_stopped = false;
    }
    nccl_call call = {.function = function,
                      .comm = comm,
                      .input = input,
                      .output = output,
                      .count = count,
                      .verb = verb,
                      .peer = peer};
    result = prepare(&call, type, op, stream, given ? &config : NULL);
    if (result != ncclSuccess) {
        return refuse(comm, result);
    }
    if (count == 0 && !nccl_verb_is_message(verb)) {
        return ncclSuccess; /* the other ranks need not make it */
    }
    result = nccl_group_submit(&call);
    return result == ncclSuccess ? result : nccl_group_note(result);
}

ncclResult_t ncclAllReduce(const void *input, void *output, size_t count, ncclDataType_t type, ncclRedOp_t op,
                           ncclComm_t comm, cudaStream_t stream)
{
    return submit(__func__, NCCL_VERB_ALL_REDUCE, input, output, count, type, op, 0, comm, stream, NULL);
}
NCCL_EXPORT(ncclAllReduce);

ncclResult_t ncclAllReduceConfig(const void *input, void *output, size_t count, ncclDataType_t type, ncclRedOp_t op,
                                 ncclComm_t comm, cudaStream_t stream, const ncclCollConfig_t *config)
{
    return submit(__func__, NCCL_VERB_ALL_REDUCE, input, output, count, type, op, 0, comm, stream, config);
}
NCCL_EXPORT(ncclAllReduceConfig);

ncclResult_t ncclReduce(const void *input, void *output, size_t count, ncclDataType_t type, ncclRedOp_t op, int root,
                        ncclComm_t comm, cudaStream_t stream)
{
    return submit(__func__, NCCL_VERB_REDUCE, input, output, count, type, op, root, comm, stream, NULL);
}
NCCL_EXPORT(ncclReduce);

ncclResult_t ncclReduceConfig(const void *input, void *output, size_t count, ncclDataType_t type, ncclRedOp_t op,
                              int root, ncclComm_t comm, cudaStream_t stream, const ncclCollConfig_t *config)
{
    return submit(__func__, NCCL_VERB_REDUCE, input, output, count, type, op, root, comm, stream, config);
}
NCCL_EXPORT(ncclReduceConfig);

ncclResult_t ncclReduceScatter(const void *input, void *output, size_t count, ncclDataType_t type, ncclRedOp_t op,
                               ncclComm_t comm, cudaStream_t stream)
{
    return submit(__func__, NCCL_VERB_REDUCE_SCATTER, input, output, count, type, op, 0, comm, stream, NULL);
}
NCCL_EXPORT(ncclReduceScatter);

ncclResult_t ncclReduceScatterConfig(const void *input, void *output, size_t count, ncclDataType_t type, ncclRedOp_t op,
                                     ncclComm_t comm, cudaStream_t stream, const ncclCollConfig_t *config)
{
    return submit(__func__, NCCL_VERB_REDUCE_SCATTER, input, output, count, type, op, 0, comm, stream, config);
}
NCCL_EXPORT(ncclReduceScatterConfig);

ncclResult_t ncclBroadcast(const void *input, void *output, size_t count, ncclDataType_t type, int root,
                           ncclComm_t comm, cudaStream_t stream)
{
    return submit(__func__, NCCL_VERB_BROADCAST, input, output, count, type, ncclSum, root, comm, stream, NULL);
}
NCCL_EXPORT(ncclBroadcast);

ncclResult_t ncclBroadcastConfig(const void *input, void *output, size_t count, ncclDataType_t type, int root,
                                 ncclComm_t comm, cudaStream_t stream, const ncclCollConfig_t *config)
{
    return submit(__func__, NCCL_VERB_BROADCAST, input, output, count, type, ncclSum, root, comm, stream, config);
}
NCCL_EXPORT(ncclBroadcastConfig);

ncclResult_t ncclAllGather(const void *input, void *output, size_t count, ncclDataType_t type, ncclComm_t comm,
                           cudaStream_t stream)
{
    return submit(__func__, NCCL_VERB_ALL_GATHER, input, output, count, type, ncclSum, 0, comm, stream, NULL);
}
NCCL_EXPORT(ncclAllGather);

ncclResult_t ncclAllGatherConfig(const void *input, void *output, size_t count, ncclDataType_t type, ncclComm_t comm,
                                 cudaStream_t stream, const ncclCollConfig_t *config)
{
    return submit(__func__, NCCL_VERB_ALL_GATHER, input, output, count, type, ncclSum, 0, comm, stream, config);
}
NCCL_EXPORT(ncclAllGatherConfig);

ncclResult_t ncclAlltoAll(const void *input, void *output, size_t count, ncclDataType_t type, ncclComm_t comm,
                          cudaStream_t stream)
{
    return submit(__func__, NCCL_VERB_ALL_TO_ALL, input, output, count, type, ncclSum, 0, comm, stream, NULL);
}
NCCL_EXPORT(ncclAlltoAll);

ncclResult_t ncclAlltoAllConfig(const void *input, void *output, size_t count, ncclDataType_t type, ncclComm_t comm,
                                cudaStream_t stream, const ncclCollConfig_t *config)
{
    return submit(__func__, NCCL_VERB_ALL_TO_ALL, input, output, count, type, ncclSum, 0, comm, stream, config);
}
NCCL_EXPORT(ncclAlltoAllConfig);

ncclResult_t ncclGather(const void *input, void *output, size_t count, ncclDataType_t type, int root, ncclComm_t comm,
                        cudaStream_t stream)
{
    return submit(__func__, NCCL_VERB_GATHER, input, output, count, type, ncclSum, root, comm, stream, NULL);
}
NCCL_EXPORT(ncclGather);

ncclResult_t ncclGatherConfig(const void *input, void *output, size_t count, ncclDataType_t type, int root,
                              ncclComm_t comm, cudaStream_t stream, const ncclCollConfig_t *config)
{
    return submit(__func__, NCCL_VERB_GATHER, input, output, count, type, ncclSum, root, comm, stream, config);
}
NCCL_EXPORT(ncclGatherConfig);

ncclResult_t ncclScatter(const void *input, void *output, size_t count, ncclDataType_t type, int root, ncclComm_t comm,
                         cudaStream_t stream)
{
    return submit(__func__, NCCL_VERB_SCATTER, input, output, count, type, ncclSum, root, comm, stream, NULL);
}
NCCL_EXPORT(ncclScatter);

ncclResult_t ncclScatterConfig(const void *input, void *output, size_t count, ncclDataType_t type, int root,
                               ncclComm_t comm, cudaStream_t stream, const ncclCollConfig_t *config)
{
    return submit(__func__, NCCL_VERB_SCATTER, input, output, count, type, ncclSum, root, comm, stream, config);
}
NCCL_EXPORT(ncclScatterConfig);

ncclResult_t ncclBcast(void *buffer, size_t count, ncclDataType_t type, int root, ncclComm_t comm, cudaStream_t stream)
{
    return submit(__func__, NCCL_VERB_BROADCAST, buffer, buffer, count, type, ncclSum, root, comm, stream, NULL);
}
NCCL_EXPORT(ncclBcast);

ncclResult_t ncclSend(const void *input, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream)
{
    return submit(__func__, NCCL_VERB_SEND, input, NULL, count, type, ncclSum, peer, comm, stream, NULL);
}
NCCL_EXPORT(ncclSend);

ncclResult_t ncclRecv(void *output, size_t count, ncclDataType_t type, int peer, ncclComm_t comm, cudaStream_t stream)
{
    return submit(__func__, NCCL_VERB_RECV, NULL, output, count, type, ncclSum, peer, comm, stream, NULL);
}
NCCL_EXPORT(ncclRecv);
