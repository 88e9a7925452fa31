#include "collective/cluster_gpu.h"

#include "base/error.h"
#include "comm/call.h"

static covey_status open_module(covey_comm *comm, covey_comm *parent)
{
    (void)comm;
    (void)parent;
    return COVEY_OK;
}

static void close_module(covey_comm *comm)
{
    (void)comm;
}

const covey_module_ops covey_cluster_gpu_module = {.open = open_module, .close = close_module};

covey_status covey_cluster_gpu_run(covey_comm *comm, const covey_operation *batch, int count, covey_request *request)
{
    (void)comm;
    (void)count;
    (void)request;
    return covey_fail(COVEY_ERROR_UNAVAILABLE, "%s on GPU memory does not work across hosts; pass host memory",
                      covey_verb_name(batch->verb));
}
