/* How long a group would take, by the core's cost model. */
#ifndef COVEY_NCCL_ESTIMATE_H
#define COVEY_NCCL_ESTIMATE_H

#include "call.h"

/* Leaves `microseconds` as it is if no call involves a second rank. */
ncclResult_t nccl_estimate(const nccl_call *calls, size_t count, float *microseconds);

#endif
