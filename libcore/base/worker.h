/* A thread that runs tasks one after another, in the order given. It starts with the first task. */
#ifndef COVEY_BASE_WORKER_H
#define COVEY_BASE_WORKER_H

#include <stdbool.h>

#include "covey.h"

typedef struct covey_worker covey_worker;

covey_status covey_worker_create(const char *name, covey_worker **worker);
covey_status covey_worker_submit(covey_worker *worker, void (*run)(void *), void *argument);

/* True if every task has returned; what they wrote is then visible. It costs one load. */
bool covey_worker_is_idle(const covey_worker *worker);

/* Runs the remaining tasks first. Accepts NULL. */
void covey_worker_destroy(covey_worker *worker);

#endif
