/* The entry point that looks for a message without taking it. */
#include "api/arguments.h"
#include "api/group.h"
#include "collective/cluster_engine.h"
#include "collective/engine.h"
#include "comm/cluster.h"
#include "comm/lifecycle.h"

covey_status covey_message_probe(covey_comm *comm, int peer, int64_t tag)
{
    COVEY_TRY(covey_comm_validate(comm, "message_probe"));
    COVEY_TRY(covey_group_forbid("message_probe"));
    if (peer < 0 || peer >= covey_comm_size(comm)) {
        return COVEY_REFUSE("message_probe: the peer is %d, but must be from 0 to %d", peer, covey_comm_size(comm) - 1);
    }
    COVEY_TRY(covey_comm_enter_beside(comm));
    return covey_comm_is_cluster(comm) ? covey_cluster_probe(comm, peer, tag) : covey_host_probe(comm, peer, tag);
}
