/* What a switch can reduce, for the core and the device library alike. */
#ifndef COVEY_MULTICAST_OPS_H
#define COVEY_MULTICAST_OPS_H

#include "covey_device.h"

#if defined(__CUDACC__) || defined(__CUDA_ARCH__)
__device__
#endif
    static inline int covey_multicast_takes(int type, int op)
{
    if (type >= COVEY_DEVICE_FLOAT16 && type <= COVEY_DEVICE_FLOAT64) {
        return op == COVEY_DEVICE_SUM;
    }
    return type >= COVEY_DEVICE_INT32 && type <= COVEY_DEVICE_UINT64 &&
           (op == COVEY_DEVICE_SUM || op == COVEY_DEVICE_MIN || op == COVEY_DEVICE_MAX || op == COVEY_DEVICE_AND ||
            op == COVEY_DEVICE_OR || op == COVEY_DEVICE_XOR);
}

#endif
