/* Threads for work that must not block one of XLA's. There is one for each task, and they end when idle. */
#ifndef COVEY_XLA_WORKERS_H
#define COVEY_XLA_WORKERS_H

#include <stdbool.h>

typedef struct covey_xla_task {
    struct covey_xla_task *next;
    void (*run)(struct covey_xla_task *task);
} covey_xla_task;

/* The task waits for no other. Returns false if no thread could be started. */
bool covey_xla_start(covey_xla_task *task);

#endif
