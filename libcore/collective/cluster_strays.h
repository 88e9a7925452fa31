/* Messages that no receive will take, which show that their sender is in another call. */
#ifndef COVEY_COLLECTIVE_CLUSTER_STRAYS_H
#define COVEY_COLLECTIVE_CLUSTER_STRAYS_H

#include "collective/exchange.h"

/* Fails the communicator if there is one. `call` has the channel, number and check of the running collective. */
covey_status covey_cluster_check_strays(covey_comm *comm, const covey_exchange *exchange, const covey_envelope *call);

#endif
