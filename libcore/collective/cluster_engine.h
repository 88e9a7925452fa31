/* The engine of a communicator that spans hosts. It runs calls on host memory, and lends its thread and its exchange to
 * a guest, which moves the network's share of calls on GPU memory. */
#ifndef COVEY_COLLECTIVE_CLUSTER_ENGINE_H
#define COVEY_COLLECTIVE_CLUSTER_ENGINE_H

#include "collective/exchange.h"
#include "collective/schedule.h"
#include "comm/comm.h"

/* It stands at COVEY_MODULE_HOST, and opens after the local communicator. It serves covey_call_exchange too. */
extern const covey_module_ops covey_cluster_engine_module;

/* As covey_host_run. */
covey_status covey_cluster_run(covey_comm *comm, const covey_operation *batch, int count, covey_request *request);

/* As covey_message_probe. */
covey_status covey_cluster_probe(covey_comm *comm, int peer, int64_t tag);

const covey_planner *covey_cluster_engine_planner(const covey_comm *comm);

/* What collectives and messages have moved over the network so far. */
covey_transport_counters covey_cluster_engine_counters(covey_comm *comm);

/* Calls `visit` with the transport of collectives and messages, which nobody else uses meanwhile. */
covey_status covey_cluster_engine_lend(covey_comm *comm, void (*visit)(covey_transport *transport, void *context),
                                       void *context);

/* Whoever drives the engine calls these, under its lock, whether or not it has work of its own. */
typedef struct covey_cluster_guest {
    /* Does what it can without waiting, and gives COVEY_IN_PROGRESS if that was nothing. An error fails the
     * communicator. It lowers `*rest`, which comes as COVEY_NEVER, to the nanoseconds that may pass before the next
     * call; 0 asks for no sleep. Whatever comes from the network ends a sleep anyway. */
    covey_status (*poll)(void *context, covey_exchange *exchange, uint64_t *rest);
    /* Called once after a failure, when every parcel has been dropped. `poll` is not called after it. */
    void (*fail)(void *context);
    void *context;
} covey_cluster_guest;

/* Takes a copy of the guest. NULL removes it, and returns once it is not being called. */
covey_status covey_cluster_engine_attach(covey_comm *comm, const covey_cluster_guest *guest);

/* Has the guest polled soon. Safe from any thread; it takes no lock. */
void covey_cluster_engine_wake(covey_comm *comm);

#endif
