#include "closer.h"

#include <stdlib.h>

#include "life.h"

#define PATIENCE UINT64_C(1000000000) /* nanoseconds */

typedef struct closing {
    ncclComm_t comm;
    ncclResult_t (*close)(ncclComm_t comm);
    _Atomic ncclResult_t result; /* ncclInProgress until it has ended */
    atomic_int holders;
} closing;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static ncclComm_t _Atomic living; /* a list, which is changed under the lock */
static ncclComm_t _Atomic held;   /* likewise, of aborted ones whose close has not begun */
static atomic_int unfinished;

void nccl_closer_add(ncclComm_t comm)
{
    pthread_mutex_lock(&lock);
    for (ncclComm_t other = living; other; other = other->life->next) {
        if (other->hash == comm->hash && other->rank != comm->rank) {
            other->life->has_siblings = true;
            comm->life->has_siblings = true;
        }
    }
    comm->life->next = living;
    living = comm;
    pthread_mutex_unlock(&lock);
}

static void remove_from(ncclComm_t _Atomic *link, ncclComm_t comm)
{
    pthread_mutex_lock(&lock);
    while (*link && *link != comm) {
        link = &(*link)->life->next;
    }
    if (*link) {
        *link = comm->life->next;
    }
    pthread_mutex_unlock(&lock);
}

void nccl_closer_remove(ncclComm_t comm)
{
    remove_from(&living, comm);
}

static void let_go(closing *job)
{
    if (--job->holders == 0) {
        free(job);
    }
}

static bool is_held_up(ncclComm_t comm)
{
    bool is_held = comm->users != 0;
    pthread_mutex_lock(&lock);
    for (ncclComm_t other = living; other && comm->core && !is_held; other = other->life->next) {
        is_held = other->device == comm->device && covey_comm_is_busy(other->core);
    }
    pthread_mutex_unlock(&lock);
    return is_held;
}

/* Waiting here and not in the driver keeps the driver free for the abort of what is in the way. */
static void await_clear_way(ncclComm_t comm)
{
    pthread_mutex_lock(&lock);
    comm->life->next = held;
    held = comm;
    pthread_mutex_unlock(&lock);
    for (; is_held_up(comm); nccl_pause()) {
        if (comm->core && covey_comm_is_busy(comm->core) && covey_comm_check(comm->core) == COVEY_OK) {
            covey_comm_abort(comm->core); /* a replay that has begun since the abort */
        }
    }
    remove_from(&held, comm);
}

/* An open group may never end. */
static bool has_close_to_await(void)
{
    pthread_mutex_lock(&lock);
    int count = unfinished;
    for (ncclComm_t comm = held; comm; comm = comm->life->next) {
        count -= comm->users != 0;
    }
    pthread_mutex_unlock(&lock);
    return count > 0;
}

static void *close_aside(void *argument)
{
    closing *job = argument;
    if (job->comm->life->is_aborted) {
        await_clear_way(job->comm);
    }
    job->result = job->close(job->comm);
    let_go(job);
    unfinished--;
    return NULL;
}

/* Gives ncclInProgress if it has no thread, and so has done nothing. */
static ncclResult_t try_aside(ncclComm_t comm, ncclResult_t (*close)(ncclComm_t comm))
{
    closing *job = malloc(sizeof *job);
    if (!job) {
        return ncclInProgress;
    }
    *job = (closing){comm, close, ncclInProgress, 2};
    pthread_t thread;
    unfinished++;
    if (nccl_thread_start(&thread, close_aside, job) != ncclSuccess) {
        unfinished--;
        free(job);
        return ncclInProgress;
    }
    pthread_detach(thread);
    for (const uint64_t deadline = nccl_now() + PATIENCE; job->result == ncclInProgress && nccl_now() < deadline;) {
        nccl_pause();
    }
    const ncclResult_t result = job->result;
    let_go(job);
    return result == ncclInProgress ? ncclSuccess : result;
}

static void await_users(ncclComm_t comm)
{
    while (comm->users != 0) {
        nccl_pause();
    }
}

ncclResult_t nccl_closer_run(ncclComm_t comm, ncclResult_t (*close)(ncclComm_t comm))
{
    const bool is_abort = comm->life->is_aborted;
    if (!is_abort) {
        await_users(comm);
    }
    nccl_closer_remove(comm);
    ncclResult_t result = ncclInProgress;
    if (is_abort && is_held_up(comm)) {
        result = try_aside(comm, close);
    } else if (comm->life->has_siblings && living) {
        while (covey_comm_is_busy(comm->core)) {
            nccl_pause();
        }
        result = try_aside(comm, close);
    }
    if (result == ncclInProgress) {
        await_users(comm);
        result = close(comm);
    }
    while (!living && has_close_to_await()) {
        nccl_pause();
    }
    return result;
}
