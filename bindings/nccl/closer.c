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

void nccl_closer_remove(ncclComm_t comm)
{
    pthread_mutex_lock(&lock);
    ncclComm_t _Atomic *link = &living;
    while (*link && *link != comm) {
        link = &(*link)->life->next;
    }
    if (*link) {
        *link = comm->life->next;
    }
    pthread_mutex_unlock(&lock);
}

static void let_go(closing *job)
{
    if (--job->holders == 0) {
        free(job);
    }
}

static void *close_aside(void *argument)
{
    closing *job = argument;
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

ncclResult_t nccl_closer_run(ncclComm_t comm, ncclResult_t (*close)(ncclComm_t comm))
{
    nccl_closer_remove(comm);
    ncclResult_t result = ncclInProgress;
    if (comm->life->has_siblings && living) {
        while (covey_comm_is_busy(comm->core)) {
            nccl_pause();
        }
        result = try_aside(comm, close);
    }
    result = result == ncclInProgress ? close(comm) : result;
    while (!living && unfinished > 0) {
        nccl_pause();
    }
    return result;
}
