/* What every module may know of a communicator. Each keeps the rest behind a pointer of its own. */
#ifndef COVEY_NCCL_COMM_H
#define COVEY_NCCL_COMM_H

#include <stdatomic.h>
#include <stdbool.h>

#include "error.h"

#define NCCL_COMM_MAGIC 0x436f766579636f6dULL

struct ncclComm {
    uint64_t magic;
    covey_comm *_Atomic core; /* NULL until the task that creates it has stored it */
    int rank, size, device;
    bool is_blocking;
    atomic_int users;             /* see nccl_comm_enter */
    atomic_int pending;           /* its tasks in the background */
    _Atomic ncclResult_t failure; /* the first of such a task; it stays */
    atomic_bool is_revoked;
    atomic_bool is_stopped; /* this rank has ended its work and made no call since, so a failure is no news */
    bool has_met;           /* a non-blocking one has been given a collective */
    uint64_t hash;          /* equal on all of its ranks */
    ncclConfig_t config;    /* at full size, after inheriting and the variables; a field may be undefined */
    covey_options options;  /* what each call starts from */
    struct nccl_life *life;
    struct nccl_memory *_Atomic memory;
    struct nccl_plugins *plugins;
    struct nccl_ops *ops;
    covey_kernel *divider; /* see average.h; NULL until a call needs it */
};

/* A blocking communicator with no core yet, or NULL for want of memory. */
ncclComm_t nccl_comm_allocate(void);

/* Frees the struct and its ops. The other modules have freed their parts, and no task is pending. */
void nccl_comm_free(ncclComm_t comm);

/* Refuses NULL, and what is no communicator. */
ncclResult_t nccl_comm_check(ncclComm_t comm, const char *function);

/* ncclInProgress while a task is in the background, and then its result. It does not ask the core. */
static inline ncclResult_t nccl_comm_state(ncclComm_t comm)
{
    return comm->pending > 0 ? ncclInProgress : comm->failure;
}

ncclResult_t nccl_comm_refuse(ncclComm_t comm, const char *function);

/* As nccl_comm_check, and also refuses one that has no core yet, or whose state is not ncclSuccess. */
static inline ncclResult_t nccl_comm_check_ready(ncclComm_t comm, const char *function)
{
    if (comm && comm->magic == NCCL_COMM_MAGIC && nccl_comm_state(comm) == ncclSuccess && comm->core) {
        return ncclSuccess;
    }
    const ncclResult_t result = nccl_comm_refuse(comm, function);
    return result == ncclSuccess ? ncclInvalidArgument : result;
}

#define NCCL_COMM_BORROWED (1 << 30)

void nccl_comm_await_return(ncclComm_t comm);

/* Around a use of the core. A call in a group stays entered until the group has run, perhaps on another thread. */
static inline void nccl_comm_enter(ncclComm_t comm)
{
    if (atomic_fetch_add(&comm->users, 1) & NCCL_COMM_BORROWED) {
        nccl_comm_await_return(comm);
    }
}

static inline void nccl_comm_leave(ncclComm_t comm)
{
    atomic_fetch_sub_explicit(&comm->users, 1, memory_order_release);
}

/* For a thread that uses the core briefly, beside the one that makes the calls. It fails unless nobody has entered. */
static inline bool nccl_comm_borrow(ncclComm_t comm)
{
    return atomic_compare_exchange_strong(&comm->users, &(int){0}, NCCL_COMM_BORROWED);
}

static inline void nccl_comm_return(ncclComm_t comm)
{
    comm->users -= NCCL_COMM_BORROWED;
}

#endif
