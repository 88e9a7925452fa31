/* A communicator as the layers above see it: who the ranks are, and memory that they share. */
#ifndef COVEY_COMM_COMM_H
#define COVEY_COMM_COMM_H

#include <stdbool.h>

#include "base/settings.h"
#include "covey.h"

/* covey_comm_rank, _size, _device and _name are in covey.h. */

/* The settings as read at creation, with the caller's config laid over timeout, connect_timeout and max_blocks. */
const covey_settings *covey_comm_settings(const covey_comm *comm);
uint64_t covey_comm_flags(const covey_comm *comm); /* covey_config_flag bits */

/* These are the same on all ranks, across hosts too, and no secret. They are set before the modules open, and last as
 * long as the handle. A cluster's local communicator has an id of its own, and otherwise answers for the cluster. */
uint64_t covey_comm_id(const covey_comm *comm);     /* random */
uint64_t covey_comm_old_id(const covey_comm *comm); /* of the one that it was split, shrunk or grown from, or 0 */
/* Shared by all that descend from one communicator, or whose ranks one launcher started. The latter is derived from the
 * launcher's variables, so a job that is run again with the same ones has the same. */
uint64_t covey_comm_job_id(const covey_comm *comm);

/* The inverse of covey_comm_job_rank, or -1. Both work on a local communicator too, with its own ranks. */
int covey_comm_rank_of_job_rank(const covey_comm *comm, int job_rank);

/* Errors and the log name ranks as the user knows them. Those differ from a communicator's own only if it is the local
 * one of a cluster. The order is kept, and a number that is no rank stays as it is. The second changes a list in place.
 */
int covey_outer_rank(const covey_comm *comm, int rank);
void covey_outer_ranks(const covey_comm *comm, int *ranks, int count);

uint64_t covey_comm_process_of(const covey_comm *comm, int rank); /* its covey_process_id */
int covey_comm_pid_of(const covey_comm *comm, int rank);          /* 0 if it is in another pid namespace */

uint64_t covey_comm_maker(const covey_comm *comm); /* the pthread_self of the thread that asked for it */

/* Whether the ranks outnumber the cores that they may run on together. The same on all ranks. */
bool covey_comm_is_crowded(const covey_comm *comm);

void covey_comm_set_device(covey_comm *comm, int ordinal);
void covey_comm_set_algorithm(covey_comm *comm, const char *name);

/* A module's part in a communicator: a private pointer, and a zeroed, sparse, page-aligned area of shared memory. */
typedef enum covey_module {
    COVEY_MODULE_CALLS,
    COVEY_MODULE_FORUM,
    COVEY_MODULE_REGIONS,
    COVEY_MODULE_TUNER,
    COVEY_MODULE_HOST,
    COVEY_MODULE_GPU,
    COVEY_MODULE_RELAY,
    COVEY_MODULE_MODEL,
    COVEY_MODULE_COUNT
} covey_module;

void *covey_comm_area(const covey_comm *comm, covey_module module);
void *covey_comm_state(const covey_comm *comm, covey_module module);
void covey_comm_set_state(covey_comm *comm, covey_module module, void *state);

/* What a module offers to the code that creates and closes communicators. Modules open in the order above, once all
 * ranks are present, and close in reverse. No step waits for another rank, so an area must be valid as zeroes. */
typedef struct covey_module_ops {
    size_t (*area_bytes)(int size);
    covey_status (*open)(covey_comm *comm, covey_comm *parent); /* `parent` is set for a split */
    covey_status (*synchronize)(covey_comm *comm);              /* waits for this rank's calls; may be NULL */
    /* Before closing, while the monitor still watches: waits for work that is not a call. May be NULL. */
    covey_status (*finish)(covey_comm *comm);
    /* Only after a successful open. The monitor no longer calls this communicator's watchers. */
    void (*close)(covey_comm *comm);
} covey_module_ops;

#endif
