/* Closing a communicator without waiting for the program itself.
 *
 * Freeing waits for a context's kernels, and one of those may belong to another communicator and wait for the very
 * thread that closes. That happens to ranks in one process, whose pinned memory the last frees in the context of the
 * first, and to a program that aborts its communicators one by one. An abort may also find that another thread has left
 * a group open. So such a close runs on a thread of its own, and the program goes on without it if it is held up. */
#ifndef COVEY_NCCL_CLOSER_H
#define COVEY_NCCL_CLOSER_H

#include "comm.h"

/* Once it has a core, and as it ends. The second accepts one that was never added. */
void nccl_closer_add(ncclComm_t comm);
void nccl_closer_remove(ncclComm_t comm);

/* Gives the result of `close`, which frees the communicator, or ncclSuccess if that goes on. This rank's calls have
 * ended either way, or been aborted. The process's last communicator waits for every close that is sure to end. */
ncclResult_t nccl_closer_run(ncclComm_t comm, ncclResult_t (*close)(ncclComm_t comm));

#endif
