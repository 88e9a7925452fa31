/* The driver as a user of Covey sees it, for tests: the functions that Covey itself does not need, and the simulator's
 * counters. */
#ifndef COVEY_TESTS_SIMULATOR_H
#define COVEY_TESTS_SIMULATOR_H

#include "cuda/driver.h"

typedef struct CUgraphExec_st *CUgraphExec;

/* What the kernels, copies and stream memory operations of this process did on one GPU. "Peer" is memory of another
 * GPU, and "host" is host memory. Polled bytes depend on timing, so they are kept out of the bytes read. */
typedef struct simulator_counters {
    uint64_t peer_read, peer_written, peer_polled;
    uint64_t host_read, host_written, host_polled;
    uint64_t launches; /* of kernels, in graphs too */
    uint64_t largest_grid;
    uint64_t copies;
    uint64_t multicast; /* bytes that multimem instructions named */
} simulator_counters;

/* clang-format off */
#define SIMULATOR_USER_FUNCTIONS(X) \
    X(cuDeviceGetName, cuDeviceGetName, (char *, int, CUdevice)) \
    X(cuDevicePrimaryCtxReset, cuDevicePrimaryCtxReset_v2, (CUdevice)) \
    X(cuCtxSetCurrent, cuCtxSetCurrent, (CUcontext)) \
    X(cuCtxCreate, cuCtxCreate_v2, (CUcontext *, unsigned, CUdevice)) \
    X(cuCtxDestroy, cuCtxDestroy_v2, (CUcontext)) \
    X(cuMemAllocAsync, cuMemAllocAsync, (CUdeviceptr *, size_t, CUstream)) \
    X(cuMemFreeAsync, cuMemFreeAsync, (CUdeviceptr, CUstream)) \
    X(cuMemAllocManaged, cuMemAllocManaged, (CUdeviceptr *, size_t, unsigned)) \
    X(cuMemAllocHost, cuMemAllocHost_v2, (void **, size_t)) \
    X(cuMemcpy, cuMemcpy, (CUdeviceptr, CUdeviceptr, size_t)) \
    X(cuMemcpyHtoD, cuMemcpyHtoD_v2, (CUdeviceptr, const void *, size_t)) \
    X(cuMemcpyDtoH, cuMemcpyDtoH_v2, (void *, CUdeviceptr, size_t)) \
    X(cuMemcpyDtoD, cuMemcpyDtoD_v2, (CUdeviceptr, CUdeviceptr, size_t)) \
    X(cuMemcpyHtoDAsync, cuMemcpyHtoDAsync_v2, (CUdeviceptr, const void *, size_t, CUstream)) \
    X(cuMemcpyDtoHAsync, cuMemcpyDtoHAsync_v2, (void *, CUdeviceptr, size_t, CUstream)) \
    X(cuMemcpyDtoDAsync, cuMemcpyDtoDAsync_v2, (CUdeviceptr, CUdeviceptr, size_t, CUstream)) \
    X(cuMemsetD8, cuMemsetD8_v2, (CUdeviceptr, unsigned char, size_t)) \
    X(cuMemsetD16, cuMemsetD16_v2, (CUdeviceptr, unsigned short, size_t)) \
    X(cuMemsetD32, cuMemsetD32_v2, (CUdeviceptr, unsigned, size_t)) \
    X(cuMemsetD16Async, cuMemsetD16Async, (CUdeviceptr, unsigned short, size_t, CUstream)) \
    X(cuPointerGetAttribute, cuPointerGetAttribute, (void *, CUpointer_attribute, CUdeviceptr)) \
    X(cuEventElapsedTime, cuEventElapsedTime, (float *, CUevent, CUevent)) \
    X(cuLaunchHostFunc, cuLaunchHostFunc, (CUstream, void (*)(void *), void *)) \
    X(cuStreamBeginCapture, cuStreamBeginCapture_v2, (CUstream, CUstreamCaptureMode)) \
    X(cuStreamEndCapture, cuStreamEndCapture, (CUstream, CUgraph *)) \
    X(cuGraphInstantiateWithFlags, cuGraphInstantiateWithFlags, (CUgraphExec *, CUgraph, unsigned long long)) \
    X(cuGraphLaunch, cuGraphLaunch, (CUgraphExec, CUstream)) \
    X(cuGraphExecDestroy, cuGraphExecDestroy, (CUgraphExec)) \
    X(cuGraphDestroy, cuGraphDestroy, (CUgraph))

/* A real driver lacks these. */
#define SIMULATOR_OWN_FUNCTIONS(X) \
    X(read_counters, simulator_read_counters, (int ordinal, simulator_counters *)) \
    X(count_objects, simulator_count_objects, (uint64_t *)) \
    X(reset_counters, simulator_reset_counters, (int ordinal))
/* clang-format on */

#endif
