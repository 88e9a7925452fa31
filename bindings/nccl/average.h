/* ncclAvg on integers of 8 and 32 bits. NCCL lets their sum wrap before it divides, and the core's average does not. So
 * the core sums, and a kernel of ours then divides the output. */
#ifndef COVEY_NCCL_AVERAGE_H
#define COVEY_NCCL_AVERAGE_H

#include "call.h"

static inline bool nccl_average_wraps(const nccl_call *call)
{
    const covey_type type = call->type;
    return call->op == COVEY_AVG && call->comm->size > 1 &&
           (type == COVEY_INT8 || type == COVEY_UINT8 || type == COVEY_INT32 || type == COVEY_UINT32);
}

/* Before the sum is queued, since loading a kernel waits for those that run, and the sum may wait for a peer. */
ncclResult_t nccl_average_prepare(const nccl_call *call);

/* Once the core has queued these calls: divides the outputs of those whose average wraps. */
ncclResult_t nccl_average_finish(const nccl_call *calls, size_t count);

#endif
