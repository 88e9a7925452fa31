/* An errand is a call on a host's local communicator, made by the engine of the cluster around it.
 *
 * That engine has the network to watch as well, so it cannot block here, and a request would cost a thread's wake-up.
 * So it helps, which drives the errands from its own thread, and before it sleeps or goes away it leaves them to the
 * local communicator's thread, which wakes it as each is done.
 */
#ifndef COVEY_COLLECTIVE_HOST_ERRAND_H
#define COVEY_COLLECTIVE_HOST_ERRAND_H

#include "collective/host_progress.h"

typedef struct covey_host_errand {
    covey_host_job job;
    covey_host_message message;
    covey_operation operation;
    bool has_failed;
    atomic_bool is_done;
} covey_host_errand;

/* Comes before the others. `wake` runs on any thread, until a leave that follows the last errand. */
covey_status covey_host_errands_open(covey_comm *comm, void (*wake)(void *context), void *context);

/* The errand, and what the operation points to, stay in place until it is done. Helping or leaving must follow. */
covey_status covey_host_errand_start(covey_comm *comm, covey_host_errand *errand, const covey_operation *operation);

/* COVEY_IN_PROGRESS if nothing could be done. */
covey_status covey_host_errands_help(covey_comm *comm);
void covey_host_errands_leave(covey_comm *comm);

/* Fails the communicator, unless it has failed already. Every errand is then done, and no peer touches its buffers. */
void covey_host_errands_fail(covey_comm *comm, covey_status status);

/* The error of a call that a callback makes on the communicator whose work it interrupted. */
covey_status covey_host_refuse_reentry(void);

static inline bool covey_host_errand_is_done(const covey_host_errand *errand)
{
    return atomic_load_explicit(&errand->is_done, memory_order_acquire); /* pairs with the store in finish_errand */
}

#endif
