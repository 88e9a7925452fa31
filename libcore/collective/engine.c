#include "collective/engine.h"

#include "collective/cluster_engine.h"
#include "collective/cluster_gpu.h"
#include "comm/cluster.h"

covey_status covey_engine_run(covey_comm *comm, const covey_operation *batch, int count, covey_request *request)
{
    if (covey_comm_is_cluster(comm)) {
        return batch->on_gpu ? covey_cluster_gpu_run(comm, batch, count, request)
                             : covey_cluster_run(comm, batch, count, request);
    }
    return batch->on_gpu ? covey_gpu_run(comm, batch, count, request) : covey_host_run(comm, batch, count, request);
}
