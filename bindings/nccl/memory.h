/* A communicator's registered buffers, windows and signals.
 *
 * Any thread may register or deregister while another is in a call, and must not wait for it. So those functions only
 * queue a chore. Whoever next has the core to itself does the chores: the same thread if it can borrow the
 * communicator, and else the next call, before it is issued. No call therefore finds a registration that the program
 * has ended. */
#ifndef COVEY_NCCL_MEMORY_H
#define COVEY_NCCL_MEMORY_H

#include <pthread.h>

#include "comm.h"

typedef struct nccl_chore nccl_chore;
struct nccl_chore {
    /* Called with the lock held, which it gives up around its calls of the core. It waits at most `patience` seconds.
     * It returns false to be tried again later, and else may have freed the chore. */
    bool (*attempt)(nccl_chore *chore, ncclComm_t comm, double patience);
    void (*drop)(nccl_chore *chore); /* in its place, once the core has closed */
    bool is_queued;
    nccl_chore *next;
};

typedef struct nccl_memory {
    atomic_bool has_chores;
    pthread_mutex_t lock; /* guards the chores and the buffers, and is never held around a call of the core */
    nccl_chore *first_chore, *last_chore;
    struct nccl_buffer *buffers;

    /* Only the thread that makes the calls touches these. */
    covey_window **signal_windows;
    int context_count, index_count; /* of the signals for each sender */
    bool has_signals;
    int waits_in_group;
} nccl_memory;

/* The number in one of NCCL's variables, or `otherwise`. */
int nccl_memory_variable(const char *name, int otherwise);

/* Makes it on first use. NULL for want of memory. */
nccl_memory *nccl_memory_of(ncclComm_t comm);

/* After the core has closed. */
void nccl_memory_free(ncclComm_t comm);

/* With the lock held. A chore that is queued already stays where it is. */
void nccl_chore_queue(nccl_memory *memory, nccl_chore *chore);

/* Does the chores now if the communicator is free. Only `urgent`, which may be NULL, gets a little time. */
void nccl_chores_try(ncclComm_t comm, const nccl_chore *urgent);

void nccl_chores_do(ncclComm_t comm, const nccl_chore *urgent);

/* Before a call is issued, with the communicator entered. */
static inline void nccl_memory_catch_up(ncclComm_t comm)
{
    nccl_memory *memory = comm->memory;
    if (memory && memory->has_chores) {
        nccl_chores_do(comm, NULL);
    }
}

/* buffer.c and window.c: free what the program never deregistered. */
void nccl_buffers_drop(nccl_memory *memory);
void nccl_windows_drop(ncclComm_t comm);

#endif
