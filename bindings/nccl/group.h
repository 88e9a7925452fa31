/* Groups. The layer keeps a group's calls itself, so the core has no group open between two calls of the program. */
#ifndef COVEY_NCCL_GROUP_H
#define COVEY_NCCL_GROUP_H

#include "call.h"

bool nccl_group_is_open(void);

/* Returns `result`. If that is an error, the open group runs nothing, and its end gives the same. */
ncclResult_t nccl_group_note(ncclResult_t result);

/* Issues the call, or keeps a copy for the end of the open group. */
ncclResult_t nccl_group_submit(nccl_call *call);

#endif
