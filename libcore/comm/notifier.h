/* A thread that polls for what cannot wake anyone, such as a GPU event. It exists only while it has something to poll.
 */
#ifndef COVEY_COMM_NOTIFIER_H
#define COVEY_COMM_NOTIFIER_H

#include <stdbool.h>

typedef struct covey_notice {
    struct covey_notice *next;
    bool (*poll)(void *context);
    void *context;
} covey_notice;

/* Calls `poll` until it returns true; that last call may free `notice`, or add it again. If no thread can be started,
 * the caller does the polling. */
void covey_notifier_add(covey_notice *notice, bool (*poll)(void *context), void *context);

#endif
