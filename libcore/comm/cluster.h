/* A communicator whose ranks are on several hosts. It has no segment, and so no areas, seats or meetings. It owns a
 * local communicator, the layout, and the overlay, on which a thread of its own keeps the job's health.
 *
 * Modules. It has its own table (api/comm.c), with the slots of comm.h; a slot may be empty, and area_bytes is unused.
 * The local communicator is open before the first module opens, and closes after the last has closed. Closing must not
 * wait for peers to close, but `finish` must see to it that what this rank has sent will arrive.
 *
 * Health. All of health.h works on a cluster. It and its local communicator fail together and with one text. A local
 * stage names ranks through covey_outer_rank, so its error is simply passed up. covey_health_fail on either lets the
 * ranks agree on the first cause, which takes a round trip, or up to two seconds if a rank is silent. Given
 * COVEY_ERROR_TIMEOUT or COVEY_ERROR_MISMATCH it first holds an inquiry, and if that finds ranks which disagree on a
 * call, are silent or have not arrived, they are named instead.
 */
#ifndef COVEY_COMM_CLUSTER_H
#define COVEY_COMM_CLUSTER_H

#include "comm/call.h"

struct covey_access;
struct covey_layout;
struct covey_topology_seat;
struct covey_transport;

/* Settled once creation has ended, so ask after covey_comm_enter. */
bool covey_comm_is_cluster(const covey_comm *comm);

/* This host's ranks, in rank order. It has the cluster's settings, flags and GPU. */
covey_comm *covey_cluster_local(const covey_comm *comm);
const int *covey_cluster_local_ranks(const covey_comm *comm); /* the cluster's rank of each of those */
const struct covey_layout *covey_cluster_layout(const covey_comm *comm);
const struct covey_access *covey_cluster_access(const covey_comm *comm);
const struct covey_topology_seat *covey_cluster_seat(const covey_comm *comm); /* as at creation */

/* The cluster whose local communicator this is, or NULL. */
covey_comm *covey_cluster_around(const covey_comm *comm);

/* Gives COVEY_ERROR_UNAVAILABLE for a cluster, saying that `what` does not work across hosts. It waits out a
 * non-blocking creation. */
covey_status covey_cluster_refuse(covey_comm *comm, const char *what);

/* Only inside a module's `open`, and on all ranks alike. `all` takes size * bytes, in rank order. Later on there is
 * covey_call_exchange, which the engine serves once it has called covey_call_set_exchanger on the cluster. */
covey_status covey_cluster_all_gather(covey_comm *comm, const void *mine, size_t bytes, void *all);

/* Collective, inside a module's `open` or later. The transport is the caller's. `purpose` is static, and tells it from
 * the communicator's others. */
covey_status covey_cluster_open_network(covey_comm *comm, const char *purpose, struct covey_transport **transport);

/* Wakes an engine's sleepers after a failure or a rank's departure. `wake` runs on any thread and must not block. It is
 * set in a module's `open`, and no longer runs once modules close. */
void covey_cluster_set_waker(covey_comm *comm, covey_module module, void (*wake)(void *context), void *context);

/* Collectives on host and on GPU memory are numbered apart, since graphs replay the latter. */
typedef enum covey_track { COVEY_TRACK_HOST, COVEY_TRACK_GPU, COVEY_TRACK_COUNT } covey_track;

/* Counts a collective as the user calls it, before it can begin. That is how ranks that order their calls on host and
 * on GPU memory differently are found. A rank that has captured one may replay it, and so counts as having made all. */
void covey_cluster_ask(covey_comm *comm, covey_track track, int count, bool is_captured);

/* Records a collective on GPU memory before its stages are queued, so that an inquiry can compare calls which the
 * streams have yet to reach. */
void covey_cluster_queue(covey_comm *comm, const covey_signature *signature);

/* Bracket each collective as it runs, one at a time on a track; `begin` returns its number, counted from 1. They make
 * no system call. That is all that it takes to find ranks that disagree but exchange no byte, and a collective that
 * needs a rank which has left: the communicator then fails, and the wakers run. */
uint64_t covey_cluster_begin(covey_comm *comm, covey_track track, const covey_signature *signature);
void covey_cluster_end(covey_comm *comm, covey_track track);

/* Whether this rank's collective of that number had a signature with that hash. False also if it is too long ago. */
bool covey_cluster_has_begun(covey_comm *comm, covey_track track, uint64_t number, uint64_t hash);

/* For a wait that is slow, about every 100 ms: says that this rank has waited for `peers`, in a message or a
 * collective, for `waited` nanoseconds without progress. `what` is as in "recv from rank 3" or "all_reduce #41". It
 * fails the communicator if one of them has left and what it sent has had time to arrive, or if `waited` has reached
 * `timeout`. Returns as covey_health_check. */
covey_status covey_cluster_inspect(covey_comm *comm, const char *what, const int *peers, int peer_count,
                                   uint64_t waited, uint64_t timeout);

/* Fails the communicator because what `peer` sent shows that it is in another call than this rank. */
covey_status covey_cluster_disagree(covey_comm *comm, int peer);

/* For the thread's error, a mismatch on `local`'s GPUs, before it is passed to covey_health_fail; returns `status`.
 * Within a cluster the ranks have compared only stages, and only this host's. So the inquiry looks for the users' calls
 * that differ, around the one that is being queued or else the one that runs, and uses this error if it finds none.
 * A thread that queues may wait here for a second. */
covey_status covey_cluster_dispute_stage(const covey_comm *local, covey_status status, bool is_being_queued);

#endif
