#include "workers.h"

#include <pthread.h>
#include <signal.h>
#include <stddef.h>
#include <time.h>

enum { IDLE_SECONDS = 2 };

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t offered = PTHREAD_COND_INITIALIZER;
static covey_xla_task *offers;
static int spare; /* the threads that wait, less the offers */

static covey_xla_task *take(void)
{
    struct timespec deadline;
    clock_gettime(CLOCK_REALTIME, &deadline);
    deadline.tv_sec += IDLE_SECONDS;
    pthread_mutex_lock(&lock);
    spare++;
    while (!offers && pthread_cond_timedwait(&offered, &lock, &deadline) == 0) {
    }
    covey_xla_task *task = offers;
    if (task) {
        offers = task->next;
    } else {
        spare--;
    }
    pthread_mutex_unlock(&lock);
    return task;
}

static void *work(void *first)
{
    pthread_setname_np(pthread_self(), "covey-xla");
    for (covey_xla_task *task = first; task; task = take()) {
        task->run(task);
    }
    return NULL;
}

static bool offer(covey_xla_task *task)
{
    pthread_mutex_lock(&lock);
    const bool taken = spare > 0;
    if (taken) {
        spare--;
        task->next = offers;
        offers = task;
        pthread_cond_signal(&offered);
    }
    pthread_mutex_unlock(&lock);
    return taken;
}

bool covey_xla_start(covey_xla_task *task)
{
    if (offer(task)) {
        return true;
    }
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    pthread_t thread;
    const bool started = pthread_create(&thread, NULL, work, task) == 0;
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (started) {
        pthread_detach(thread);
    }
    return started;
}
