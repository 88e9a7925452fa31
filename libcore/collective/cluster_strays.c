#include "collective/cluster_strays.h"

#include "comm/cluster.h"

/* Then the two differ only in the size of a piece, which this rank has sent without waiting for the invitation. The
 * inviter finds that out, and unlike this rank it can give both sizes. */
static bool is_of_same_call(void *comm, const covey_envelope *invitation)
{
    const covey_track track = invitation->channel == COVEY_CHANNEL_GPU_CALLS ? COVEY_TRACK_GPU : COVEY_TRACK_HOST;
    return covey_cluster_has_begun(comm, track, invitation->number, invitation->check);
}

covey_status covey_cluster_check_strays(covey_comm *comm, const covey_exchange *exchange, const covey_envelope *call)
{
    const int sender = covey_exchange_find_stray(exchange, call, is_of_same_call, comm);
    return sender >= 0 ? covey_cluster_disagree(comm, sender) : COVEY_OK;
}
