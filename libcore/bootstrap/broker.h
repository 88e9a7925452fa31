/* Ids whose maker need not be on rank 0's host. A thread of the maker, the *broker*, listens at the address in the id.
 *
 *     rank 0                   broker                 another rank
 *     WHEREABOUTS     ->                     <-       calls, and again later if it is dropped with no answer
 *                              WHEREABOUTS   ->
 *     [JOINED         ->]
 *     hangs up        ->       ends
 *
 * Rank 0 hangs up once its join has ended. After JOINED the broker still answers until all have heard, since a join
 * that needs no network waits for nobody. Whereabouts are an ordinary id, whose secret is not used. */
#ifndef COVEY_BOOTSTRAP_BROKER_H
#define COVEY_BOOTSTRAP_BROKER_H

#include "bootstrap/cluster_join.h"

/* Listens under `key` on a port that the kernel chooses, and says where. */
covey_status covey_broker_start(const covey_digest *key, const covey_settings *settings, covey_endpoint *endpoint);

/* As covey_cluster_join, but it first asks the rendezvous's broker, if that has one. */
covey_status covey_broker_join(const covey_rendezvous *rendezvous, const covey_join *join, covey_joined *joined);

#endif
