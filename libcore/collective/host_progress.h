/* The host engine's work, and the loop that drives it. One thread at a time drives: the user's, for as long as it is in
 * a blocking call, and otherwise the progress thread. Whichever it is advances all the work, not only its own. */
#ifndef COVEY_COLLECTIVE_HOST_PROGRESS_H
#define COVEY_COLLECTIVE_HOST_PROGRESS_H

#include <pthread.h>

#include "collective/host_collective.h"
#include "collective/host_message.h"
#include "comm/health.h"
#include "comm/request.h"

typedef struct covey_host_progress covey_host_progress;

/* One batch. Its messages are all posted at once, and its collectives queue behind those of earlier batches. */
typedef struct covey_host_job {
    struct covey_host_job *next;
    covey_host_progress *progress;
    const covey_operation *batch;
    int count;
    const covey_signature *signature;             /* for an exchange */
    covey_host_message *messages;                 /* room for each message of the batch */
    covey_part *part;                             /* if set, the job and its batch are freed when it is done */
    void (*finished)(struct covey_host_job *job); /* may be set in its place; the job is not touched afterwards */

    int unfinished;       /* its messages, and 1 for all its collectives */
    int collectives_left; /* that have not finished */
    int cursor;           /* the first entry of the batch that has not started */
    uint64_t number;      /* of its next collective */
    uint64_t timeout;     /* the shortest of its collectives' */
    uint64_t queued_since;
} covey_host_job;

struct covey_host_progress {
    covey_comm *comm;
    covey_calls *calls;
    covey_transport *transport;
    const _Atomic uint32_t *health;
    covey_status failure;
    atomic_bool is_unfinished; /* for the monitor */

    covey_host_job *first, *last; /* the jobs with collectives left */
    uint64_t stalled_since;       /* when an inspection first saw the current meeting, or 0 */
    uint64_t next_inspection, deadline;
    uint32_t busy_turns;
    covey_patience patience;
    covey_host_messages messages;
    covey_host_collective collective;
};

/* One thread's stay in the loop. It starts as zeroes, but for the first three fields. */
typedef struct covey_host_driver {
    const covey_host_job *job; /* what the user waits for; NULL for everything */
    pthread_mutex_t *lock;     /* set only by the progress thread, which releases it while it sleeps... */
    bool *is_asleep;           /* ...and says so here */
    covey_backoff backoff;
    uint64_t next_interrupt_poll, busy_since;
} covey_host_driver;

size_t covey_host_progress_area_bytes(int size);
covey_status covey_host_progress_open(covey_host_progress *self, covey_comm *comm, void *area);
void covey_host_progress_close(covey_host_progress *self);

/* Never waits. The caller sets the job's fields from `batch` to `finished`, and zeroes the rest. */
void covey_host_progress_submit(covey_host_progress *self, covey_host_job *job);

static inline bool covey_host_progress_has_work(const covey_host_progress *self)
{
    return self->first != NULL || self->messages.unfinished > 0;
}

static inline void covey_host_progress_note(covey_host_progress *self, bool is_unfinished)
{
    atomic_store_explicit(&self->is_unfinished, is_unfinished, memory_order_relaxed);
}

/* As covey_health_check, for the price of a load. */
static inline covey_status covey_host_progress_check(const covey_host_progress *self)
{
    return atomic_load_explicit(self->health, memory_order_relaxed) == 0 ? COVEY_OK : covey_health_check(self->comm);
}

/* Does a little work, and never waits. COVEY_IN_PROGRESS if there was none to do. */
covey_status covey_host_progress_step(covey_host_progress *self);

/* Does a little work, or waits a little. */
void covey_host_progress_turn(covey_host_progress *self, covey_host_driver *driver);

/* Turns until `job`, or with NULL all work, is done. */
covey_status covey_host_progress_wait(covey_host_progress *self, const covey_host_job *job);

/* As submit and wait for one collective, when there is no other work. It is the path of lowest latency. */
covey_status covey_host_progress_run_alone(covey_host_progress *self, const covey_operation *operation,
                                           const covey_signature *signature);

/* Fails the communicator with the thread's error, unless it has failed already, and ends all work. */
void covey_host_progress_fail(covey_host_progress *self, covey_status status);

#endif
