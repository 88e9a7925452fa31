#include "comm/notifier.h"

#include <stddef.h>

#include "base/os.h"

#define SHORTEST_NAP (COVEY_MILLISECOND / 50)
#define LONGEST_NAP (2 * COVEY_MILLISECOND)

static struct {
    pthread_mutex_t lock;
    covey_notice *added; /* not yet taken by the thread */
    bool running;
} notifier = {.lock = PTHREAD_MUTEX_INITIALIZER};

static void forget_in_child(void)
{
    notifier.lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    notifier.added = NULL;
    notifier.running = false;
}

__attribute__((constructor)) static void prepare_for_forks(void)
{
    pthread_atfork(NULL, NULL, forget_in_child);
}

/* Polls each of `notices`, and returns `waiting` with those that are not done in front. */
static covey_notice *poll_all(covey_notice *notices, covey_notice *waiting)
{
    while (notices) {
        covey_notice *notice = notices;
        notices = notice->next;
        if (!notice->poll(notice->context)) {
            notice->next = waiting;
            waiting = notice;
        }
    }
    return waiting;
}

static void *notifier_main(void *unused)
{
    (void)unused;
    covey_notice *waiting = NULL;
    uint64_t nap = SHORTEST_NAP;
    for (;;) {
        pthread_mutex_lock(&notifier.lock);
        covey_notice *added = notifier.added;
        notifier.added = NULL;
        notifier.running = added || waiting;
        pthread_mutex_unlock(&notifier.lock);
        if (!added && !waiting) {
            return NULL;
        }
        waiting = poll_all(added, poll_all(waiting, NULL));
        if (added) {
            nap = SHORTEST_NAP;
        } else if (nap < LONGEST_NAP) {
            nap += nap / 4;
        }
        covey_sleep(nap);
    }
}

void covey_notifier_add(covey_notice *notice, bool (*poll)(void *context), void *context)
{
    pthread_mutex_lock(&notifier.lock);
    *notice = (covey_notice){notifier.added, poll, context};
    notifier.added = notice;
    const bool was_running = notifier.running;
    notifier.running = true;
    pthread_mutex_unlock(&notifier.lock);
    if (was_running) {
        return;
    }
    pthread_t thread;
    if (covey_thread_start(&thread, "covey-notify", notifier_main, NULL) == COVEY_OK) {
        pthread_detach(thread);
    } else {
        notifier_main(NULL);
    }
}
