/* A communicator's failure, and the monitor thread that looks for one. The first failure on any rank becomes every
 * rank's, with the same text, and stays. */
#ifndef COVEY_COMM_HEALTH_H
#define COVEY_COMM_HEALTH_H

#include <stdatomic.h>
#include <stdbool.h>

#include "base/error.h"
#include "covey.h"

#define COVEY_SLOWNESS_ADVICE "if that is only slowness, raise the timeout (COVEY_TIMEOUT)"

/* Non-zero once the communicator has failed. It lies in shared memory, and hot paths may keep the pointer. */
const _Atomic uint32_t *covey_health_word(const covey_comm *comm);

/* COVEY_OK, or the failure, which it also makes the thread's error. */
covey_status covey_health_check(covey_comm *comm);

/* A peer on this host that has the verdict ends this rank's kernels too, perhaps before a cluster's own word is set.
 * So this comes before any check that tells the user that GPU work has succeeded. Not with the cluster's lock held. */
void covey_health_catch_up(covey_comm *comm);

/* Fails the communicator with the thread's error, unless `status` is COVEY_OK or it has already failed, and wakes every
 * rank. Returns as covey_health_check. Use: return covey_health_fail(comm, covey_fail_ranks(...)). A timeout first asks
 * the ranks for its cause (inquest.h). A watcher does not wait for that, so it may get COVEY_OK, and fail again. */
covey_status covey_health_fail(covey_comm *comm, covey_status status);

/* Whether that rank is gone: it has closed, or its process has ended. That is a failure at once for a wait that needs
 * it. A rank that closed, or left through exit() with no call unfinished, fails nothing else. Any other end also fails
 * the communicator once the calls that were merely finishing have had their time; liveness.c gives the rule. On a
 * cluster it turns true a moment later, so that what the rank sent has had time to arrive. */
bool covey_health_has_closed(const covey_comm *comm, int rank);

/* Whether it is gone in any but those two orderly ways. */
bool covey_health_has_vanished(const covey_comm *comm, int rank);

/* How such a rank went, as words to follow "rank 3 ". */
const char *covey_health_departure(const covey_comm *comm, int rank);

/* COVEY_CAUSE_DIED, _SILENT or _LEFT if this rank knows that of `rank`, and else COVEY_CAUSE_NONE. It never waits, and
 * works from any thread until close, after a failure too. A rank on this host is silent while its heartbeat has been
 * missing for a second, and one on another if the failure says so. */
covey_cause covey_health_condition(covey_comm *comm, int rank);

/* Names the communicator from inside whose work this thread is about to call the user back, and returns the previous
 * one, to be named again afterwards. Closing that communicator is refused meanwhile. */
const covey_comm *covey_health_swap_callback(const covey_comm *comm);
bool covey_health_is_in_callback(const covey_comm *comm);

/* Polls covey_config.interrupt, if this is not one of Covey's threads, and then checks. */
covey_status covey_health_poll(covey_comm *comm);

/* Counts the messages whose sends have finished, but which this process still holds. exit() waits a while for them. */
void covey_health_count_held(covey_comm *comm, int change);
bool covey_health_holds_messages(covey_comm *comm);

/* The monitor calls `watch` about ten times a second, and at once after a failure on this rank, until the modules
 * close. It must neither block nor call CUDA. It returns whether this rank has a call unfinished. */
covey_status covey_health_watch(covey_comm *comm, bool (*watch)(void *context), void *context);

/* For a watcher whose unfinished calls would each notice the loss of a rank that they need. In this tick, then, they
 * give no reason to fail for one that has vanished. */
void covey_health_excuse(covey_comm *comm);

/* Whether any watcher has a call unfinished now. */
bool covey_monitor_is_busy(covey_comm *comm);

#endif
