/* A communicator's ncclConfig_t, and what it asks of the core. */
#ifndef COVEY_NCCL_CONFIG_H
#define COVEY_NCCL_CONFIG_H

#include "comm.h"

/* Checks a program's config, of any release, and gives it at full size. NULL gives the defaults. */
ncclResult_t nccl_config_read(const ncclConfig_t *given, const char *function, ncclConfig_t *config);

covey_config nccl_config_for_core(ncclComm_t comm);

#endif
