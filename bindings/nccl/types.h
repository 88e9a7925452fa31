#ifndef COVEY_NCCL_TYPES_H
#define COVEY_NCCL_TYPES_H

#include "error.h"

static inline ncclResult_t nccl_type_convert(ncclDataType_t type, const char *function, covey_type *converted)
{
    static const uint8_t types[ncclNumTypes] = {
        [ncclInt8] = COVEY_INT8,
        [ncclUint8] = COVEY_UINT8,
        [ncclInt32] = COVEY_INT32,
        [ncclUint32] = COVEY_UINT32,
        [ncclInt64] = COVEY_INT64,
        [ncclUint64] = COVEY_UINT64,
        [ncclFloat16] = COVEY_FLOAT16,
        [ncclFloat32] = COVEY_FLOAT32,
        [ncclFloat64] = COVEY_FLOAT64,
        [ncclBfloat16] = COVEY_BFLOAT16,
        [ncclFloat8e4m3] = COVEY_FLOAT8_E4M3,
        [ncclFloat8e5m2] = COVEY_FLOAT8_E5M2,
    };
    if ((unsigned)type >= ncclNumTypes) {
        nccl_fail(ncclInvalidArgument, "%s: %d is no ncclDataType_t", function, (int)type);
        return ncclInvalidArgument;
    }
    *converted = (covey_type)types[type];
    return ncclSuccess;
}

#endif
