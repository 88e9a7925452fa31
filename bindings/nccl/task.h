/* Work other than a collective or a message, which a group defers to its end, and which a non-blocking communicator
 * runs in the background. A module embeds an nccl_task at the start of a struct of its own. */
#ifndef COVEY_NCCL_TASK_H
#define COVEY_NCCL_TASK_H

#include <pthread.h>

#include "comm.h"

/* The end of a group runs the tasks that meet, its collectives and messages, puts, waits, and last those that destroy.
 */
typedef enum nccl_task_kind {
    /* It may wait for peers. Those of one communicator run in order, and each communicator has a thread. No CUDA
     * context is current there. */
    NCCL_TASK_MEETS,
    /* The same, but never in the background, and it may free its communicator. */
    NCCL_TASK_DESTROYS,
    NCCL_TASK_PUTS, /* it only queues work on a stream */
    NCCL_TASK_WAITS /* the same, but that work waits for a peer's */
} nccl_task_kind;

typedef struct nccl_task nccl_task;
struct nccl_task {
    nccl_task_kind kind;
    ncclComm_t comm;
    ncclComm_t child; /* or NULL; in the background it shares the state of `comm` */
    ncclResult_t (*run)(nccl_task *task);
    /* Called once, last, to free the task; may be NULL. If `has_run` is false, a group failed and dropped it.
     * Unless `in_background`, it may free the communicators too. */
    void (*finish)(nccl_task *task);
    /* The rest is set for `run` and `finish` to read. */
    ncclResult_t result;
    bool has_run, in_background;
    nccl_task *next;
};

/* Takes the task, and finishes it whatever happens. In a group it gives ncclSuccess. Otherwise it gives the task's
 * result, or ncclInProgress if it has gone to the background. */
ncclResult_t nccl_task_submit(nccl_task *task);

/* Waits until the background has let go of the communicator. A task must not call it for its own. */
void nccl_task_await(ncclComm_t comm);

/* Whether the task on this thread, if any, is to give up: because `is_overdue` holds for its communicator or another
 * that shares its background, or because a task beside it has failed, and may have been its peer. */
bool nccl_task_is_cancelled(bool (*is_overdue)(ncclComm_t comm));

uint64_t nccl_now(void); /* monotonic nanoseconds */
void nccl_pause(void);   /* between two looks at what is awaited */
ncclResult_t nccl_thread_start(pthread_t *thread, void *(*main)(void *), void *argument);

/* For groups. Each takes a list, runs or drops it, and finishes every task. */
ncclResult_t nccl_tasks_run_together(nccl_task *tasks);
ncclResult_t nccl_tasks_run_in_order(nccl_task *tasks);
void nccl_tasks_drop(nccl_task *tasks, ncclResult_t result);

/* Calls `work` on a new thread, and gives ncclInProgress. Until it returns, that is the communicators' state. */
ncclResult_t nccl_background_start(const ncclComm_t *comms, size_t count, ncclResult_t (*work)(void *), void *context);

#endif
