#include "task.h"

#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

/* Long enough for ranks that fail together to say so themselves. */
#define CREW_PATIENCE UINT64_C(3000000000)

typedef struct background {
    ncclResult_t (*work)(void *);
    void *context;
    size_t count;
    ncclComm_t comms[];
} background;

/* What the lanes of one group share. */
typedef struct crew {
    const background *job; /* or NULL */
    _Atomic ncclResult_t result;
    _Atomic uint64_t gives_up_at; /* 0 until a task has failed */
    char *cause;                  /* the text of the first failure, or NULL */
} crew;

/* The tasks of one communicator. */
typedef struct lane {
    nccl_task *first, *last;
    crew *crew;
    pthread_t thread;
    bool has_thread;
} lane;

static _Thread_local struct {
    const background *job;
    crew *crew;
    ncclComm_t comm; /* of the task that meets peers now */
} own;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t ended = PTHREAD_COND_INITIALIZER;

/* The program's signals stay with the program's threads. */
ncclResult_t nccl_thread_start(pthread_t *thread, void *(*main)(void *), void *argument)
{
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    const int error = pthread_create(thread, NULL, main, argument);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return error ? nccl_fail(ncclSystemError, "cannot start a thread: %s; see ulimit -u", strerror(error))
                 : ncclSuccess;
}

uint64_t nccl_now(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (uint64_t)now.tv_sec * 1000000000 + (uint64_t)now.tv_nsec;
}

void nccl_pause(void)
{
    nanosleep(&(struct timespec){.tv_nsec = 200000}, NULL);
}

bool nccl_task_is_cancelled(bool (*is_overdue)(ncclComm_t comm))
{
    if (!own.comm) {
        return false;
    }
    const uint64_t gives_up_at = own.crew ? own.crew->gives_up_at : 0;
    bool is_cancelled = is_overdue(own.comm) || (gives_up_at != 0 && nccl_now() >= gives_up_at);
    for (size_t index = 0; own.job && index < own.job->count; index++) {
        is_cancelled |= is_overdue(own.job->comms[index]);
    }
    return is_cancelled;
}

static void note_result(crew *all, ncclResult_t result)
{
    if (all && result != ncclSuccess &&
        atomic_compare_exchange_strong(&all->result, &(ncclResult_t){ncclSuccess}, result)) {
        all->cause = strdup(ncclGetLastError(NULL));
        all->gives_up_at = nccl_now() + CREW_PATIENCE;
    }
}

void nccl_tasks_drop(nccl_task *tasks, ncclResult_t result)
{
    for (nccl_task *next; tasks; tasks = next) {
        next = tasks->next;
        tasks->result = result;
        if (tasks->finish) {
            tasks->finish(tasks);
        }
    }
}

ncclResult_t nccl_tasks_run_in_order(nccl_task *tasks)
{
    ncclResult_t first = ncclSuccess;
    for (nccl_task *next; tasks; tasks = next) {
        next = tasks->next;
        own.comm = tasks->kind == NCCL_TASK_MEETS ? tasks->comm : NULL;
        tasks->result = tasks->run(tasks);
        own.comm = NULL;
        note_result(own.crew, tasks->result);
        tasks->has_run = true;
        first = first == ncclSuccess ? tasks->result : first;
        if (tasks->finish) {
            tasks->finish(tasks);
        }
    }
    return first;
}

static void *run_lane(void *argument)
{
    const lane *self = argument;
    own.job = self->crew->job;
    own.crew = self->crew;
    nccl_tasks_run_in_order(self->first);
    own.crew = NULL;
    return NULL;
}

static size_t fill_lanes(nccl_task *tasks, lane *lanes)
{
    size_t count = 0;
    for (nccl_task *next; tasks; tasks = next) {
        next = tasks->next;
        tasks->next = NULL;
        size_t found = 0;
        while (found < count && lanes[found].first->comm != tasks->comm) {
            found++;
        }
        if (found == count) {
            lanes[count++].first = tasks;
        } else {
            lanes[found].last->next = tasks;
        }
        lanes[found].last = tasks;
    }
    return count;
}

ncclResult_t nccl_tasks_run_together(nccl_task *tasks)
{
    size_t count = 0;
    for (const nccl_task *task = tasks; task; task = task->next) {
        count++;
    }
    if (count <= 1) {
        return nccl_tasks_run_in_order(tasks);
    }
    lane *lanes = calloc(count, sizeof *lanes);
    if (!lanes) {
        nccl_tasks_drop(tasks, ncclSystemError);
        return nccl_fail_memory("ncclGroupEnd");
    }
    count = fill_lanes(tasks, lanes);
    crew all = {.job = own.job};
    lanes->crew = &all;
    for (lane *other = lanes + 1; other < lanes + count; other++) {
        other->crew = &all;
        other->has_thread = nccl_thread_start(&other->thread, run_lane, other) == ncclSuccess;
        if (!other->has_thread) {
            note_result(&all, ncclSystemError);
            nccl_tasks_drop(other->first, ncclSystemError);
        }
    }
    run_lane(lanes);
    for (const lane *joined = lanes; joined < lanes + count; joined++) {
        if (joined->has_thread) {
            pthread_join(joined->thread, NULL);
        }
    }
    free(lanes);
    if (all.cause && strcmp(all.cause, ncclGetLastError(NULL)) != 0) { /* the others may be mere effects */
        nccl_fail(all.result, "%s", all.cause);
    }
    free(all.cause);
    return all.result;
}

/* A communicator may be freed as soon as its count is 0, so that is the last thing touched. */
static void leave(background *job, ncclResult_t result)
{
    pthread_mutex_lock(&lock);
    for (size_t index = 0; index < job->count; index++) {
        atomic_compare_exchange_strong(&job->comms[index]->failure, &(ncclResult_t){ncclSuccess}, result);
        job->comms[index]->pending--;
    }
    pthread_cond_broadcast(&ended);
    pthread_mutex_unlock(&lock);
    free(job);
}

static void *run_background(void *argument)
{
    background *job = argument;
    own.job = job;
    leave(job, job->work(job->context));
    return NULL;
}

ncclResult_t nccl_background_start(const ncclComm_t *comms, size_t count, ncclResult_t (*work)(void *), void *context)
{
    background *job = malloc(sizeof *job + count * sizeof(ncclComm_t));
    if (!job) {
        return nccl_fail_memory("ncclGroupEnd");
    }
    *job = (background){work, context, count};
    for (size_t index = 0; index < count; index++) {
        job->comms[index] = comms[index];
        comms[index]->pending++;
    }
    pthread_t thread;
    if (nccl_thread_start(&thread, run_background, job) != ncclSuccess) {
        leave(job, ncclSuccess);
        return ncclSystemError;
    }
    pthread_detach(thread);
    return ncclInProgress;
}

void nccl_task_await(ncclComm_t comm)
{
    pthread_mutex_lock(&lock);
    while (comm->pending > 0) {
        pthread_cond_wait(&ended, &lock);
    }
    pthread_mutex_unlock(&lock);
}
