#ifndef COVEY_NCCL_ONE_SIDED_H
#define COVEY_NCCL_ONE_SIDED_H

#include "comm.h"

/* Whether the config and the variables allow puts and signals. */
bool nccl_one_sided_is_enabled(ncclComm_t comm);

/* Collective the first time, unless they are not enabled. The communicator has been entered. */
ncclResult_t nccl_signals_create(ncclComm_t comm, const char *function);

/* The last step of creating a communicator: the same, if rmaEagerInit asks for it. */
ncclResult_t nccl_signals_create_eagerly(ncclComm_t comm, const char *function);

#endif
