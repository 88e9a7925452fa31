/* Reduction ops: the built-in ones, and a communicator's pre-multiplied sums. */
#ifndef COVEY_NCCL_OPS_H
#define COVEY_NCCL_OPS_H

#include "call.h"

ncclResult_t nccl_op_apply_created(nccl_call *call, ncclRedOp_t op);

/* Gives the call its op and scalar. It has its type and options already. */
static inline ncclResult_t nccl_op_apply(nccl_call *call, ncclRedOp_t op)
{
    static const uint8_t ops[ncclNumOps] = {[ncclSum] = COVEY_SUM,
                                            [ncclProd] = COVEY_PRODUCT,
                                            [ncclMax] = COVEY_MAX,
                                            [ncclMin] = COVEY_MIN,
                                            [ncclAvg] = COVEY_AVG};
    if ((unsigned)op >= ncclNumOps) {
        return nccl_op_apply_created(call, op);
    }
    call->op = (covey_op)ops[op];
    return ncclSuccess;
}

#endif
