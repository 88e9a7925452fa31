/* Closing a communicator that has several ranks in this process.
 *
 * They share pinned memory, which the last of them frees in the context of the first, and they may share a context.
 * Freeing waits for the kernels there, and one of those may belong to another communicator and wait for the very thread
 * that closes. So such a close runs on a thread of its own, and the program goes on without it if it is held up. */
#ifndef COVEY_NCCL_CLOSER_H
#define COVEY_NCCL_CLOSER_H

#include "comm.h"

/* Once it has a core, and as it ends. The second accepts one that was never added. */
void nccl_closer_add(ncclComm_t comm);
void nccl_closer_remove(ncclComm_t comm);

/* Gives the result of `close`, which frees the communicator, or ncclSuccess if that goes on. This rank's calls have
 * ended either way. The process's last communicator waits for every close. */
ncclResult_t nccl_closer_run(ncclComm_t comm, ncclResult_t (*close)(ncclComm_t comm));

#endif
