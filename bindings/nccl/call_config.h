/* The ncclCollConfig_t of one collective. */
#ifndef COVEY_NCCL_CALL_CONFIG_H
#define COVEY_NCCL_CALL_CONFIG_H

#include "call.h"

/* Checks what needs no communicator, and makes a copy of full size. */
ncclResult_t nccl_call_config_read(const ncclCollConfig_t *given, const char *function, ncclCollConfig_t *config);

ncclResult_t nccl_call_config_apply(nccl_call *call, const ncclCollConfig_t *config);

#endif
