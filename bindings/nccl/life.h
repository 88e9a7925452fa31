/* A communicator's way from creation to its end.
 *
 * Every call of the core blocks, on the program's thread or on a task's. What ends such a wait is the core's interrupt
 * callback, which fires once the communicator's time is up. An abort sets that time, waits until nobody has entered the
 * communicator, and closes it. So a task enters when it is submitted, and leaving is the last thing that it does. */
#ifndef COVEY_NCCL_LIFE_H
#define COVEY_NCCL_LIFE_H

#include "task.h"

struct nccl_life {
    covey_comm *copy;         /* of a revoked core, for splitting and growing */
    _Atomic uint64_t ends_at; /* by nccl_now, or 0 for never */
    atomic_bool is_ending;    /* a destroy or an abort has taken it */
    atomic_bool is_finalized;
    atomic_bool has_told; /* the core's failure has become the last error */
    bool is_aborted;
    atomic_bool has_siblings; /* other ranks of it are, or were, in this process */
    ncclComm_t _Atomic next;  /* see closer.c */
    uint64_t splits;
    bool has_grow_id;
    ncclUniqueId grow_id;
    char names[]; /* those of its config */
};

/* The creation of a communicator, at the start of a larger struct from malloc. */
typedef struct nccl_birth {
    nccl_task task;
    const char *function;
    ncclComm_t made;   /* NULL for a rank that a split leaves out */
    ncclComm_t parent; /* or NULL */
    ncclComm_t *place; /* the program's variable */
} nccl_birth;

/* life.c. A communicator with no core yet. With no config it takes the parent's, if it has one. */
ncclResult_t nccl_life_begin(const char *function, const ncclConfig_t *given, ncclComm_t parent, ncclComm_t *made);

/* With the outcome of the core's creation. */
ncclResult_t nccl_life_open(ncclComm_t comm, const char *function, covey_status status, covey_comm *core);

/* Closes the core, if it has one, and frees the communicator. */
covey_status nccl_life_end(ncclComm_t comm);

int nccl_life_is_interrupted(void *comm);

/* For the hash that ranks have in common. */
uint64_t nccl_life_mix(uint64_t hash, const void *bytes, size_t count);

/* init.c. Creates the core of `comm`, whose place is set. */
ncclResult_t nccl_life_meet(ncclComm_t comm, const char *function, const ncclUniqueId *id);
ncclResult_t nccl_life_make_id(const char *function, ncclUniqueId *id);

/* Takes the birth, whose `run` creates `made`, and hands that to the program at once. */
ncclResult_t nccl_life_submit(nccl_birth *birth, ncclResult_t (*run)(nccl_task *task));

/* As ncclCommInitRankConfig. */
ncclResult_t nccl_life_join(const char *function, ncclComm_t *comm, int size, int rank, const ncclUniqueId *id,
                            const ncclConfig_t *config);

/* end.c. Ends this rank's unfinished work and tasks. If it has none, its peers notice nothing. */
void nccl_life_stop(ncclComm_t comm);

#endif
