#include "base/worker.h"

#include <stdio.h>
#include <stdlib.h>

#include "base/error.h"
#include "base/os.h"

typedef struct task {
    struct task *next;
    void (*run)(void *);
    void *argument;
} task;

struct covey_worker {
    _Atomic size_t unfinished;
    uint64_t process;
    char name[16];
    pthread_mutex_t lock; /* guards all below */
    pthread_cond_t changed;
    task *first;
    task **end;
    pthread_t thread;
    bool has_thread;
    bool is_stopping;
};

/* NULL once the worker is stopping and has nothing left. */
static task *take_task(covey_worker *worker)
{
    pthread_mutex_lock(&worker->lock);
    while (worker->first == NULL && !worker->is_stopping) {
        pthread_cond_wait(&worker->changed, &worker->lock);
    }
    task *next = worker->first;
    if (next != NULL) {
        worker->first = next->next;
        if (worker->first == NULL) {
            worker->end = &worker->first;
        }
    }
    pthread_mutex_unlock(&worker->lock);
    return next;
}

static void *run_tasks(void *argument)
{
    covey_worker *worker = argument;
    for (task *next = take_task(worker); next != NULL; next = take_task(worker)) {
        next->run(next->argument);
        free(next);
        /* Pairs with the acquire in covey_worker_is_idle. */
        atomic_fetch_sub_explicit(&worker->unfinished, 1, memory_order_release);
    }
    return NULL;
}

covey_status covey_worker_create(const char *name, covey_worker **worker)
{
    covey_worker *created = calloc(1, sizeof *created);
    *worker = created;
    if (created == NULL) {
        return covey_fail_memory();
    }
    created->process = covey_process_id();
    snprintf(created->name, sizeof created->name, "%s", name);
    pthread_mutex_init(&created->lock, NULL);
    pthread_cond_init(&created->changed, NULL);
    created->end = &created->first;
    return COVEY_OK;
}

covey_status covey_worker_submit(covey_worker *worker, void (*run)(void *), void *argument)
{
    if (worker->process != covey_process_id()) {
        return covey_fail(COVEY_ERROR_STATE, "a forked child cannot use its parent's %s thread", worker->name);
    }
    task *added = malloc(sizeof *added);
    if (added == NULL) {
        return covey_fail_memory();
    }
    *added = (task){.run = run, .argument = argument};
    pthread_mutex_lock(&worker->lock);
    const covey_status status =
        worker->has_thread ? COVEY_OK : covey_thread_start(&worker->thread, worker->name, run_tasks, worker);
    if (status != COVEY_OK) {
        pthread_mutex_unlock(&worker->lock);
        free(added);
        return status;
    }
    worker->has_thread = true;
    atomic_fetch_add_explicit(&worker->unfinished, 1, memory_order_relaxed);
    *worker->end = added;
    worker->end = &added->next;
    pthread_cond_signal(&worker->changed);
    pthread_mutex_unlock(&worker->lock);
    return COVEY_OK;
}

bool covey_worker_is_idle(const covey_worker *worker)
{
    /* Pairs with the release in run_tasks. */
    return atomic_load_explicit(&worker->unfinished, memory_order_acquire) == 0;
}

void covey_worker_destroy(covey_worker *worker)
{
    /* A forked child has no such thread, and its copy of the lock and the queue may be in any state. */
    if (worker == NULL || worker->process != covey_process_id()) {
        return;
    }
    pthread_mutex_lock(&worker->lock);
    worker->is_stopping = true;
    const bool has_thread = worker->has_thread;
    pthread_cond_signal(&worker->changed);
    pthread_mutex_unlock(&worker->lock);
    if (has_thread) {
        pthread_join(worker->thread, NULL);
    }
    pthread_cond_destroy(&worker->changed);
    pthread_mutex_destroy(&worker->lock);
    free(worker);
}
