/* The part of the CUDA driver that the harness calls. tests/bench compiles it against the real header. */
#ifndef BENCH_CUDA_API_H
#define BENCH_CUDA_API_H

#include <stddef.h>

#ifndef CUDA_VERSION
typedef unsigned CUresult;
typedef int CUdevice;
typedef unsigned long long CUdeviceptr;
typedef unsigned CUdevice_attribute;
typedef unsigned CUstreamCaptureMode;
typedef struct CUctx_st *CUcontext;
typedef struct CUstream_st *CUstream;
typedef struct CUmod_st *CUmodule;
typedef struct CUfunc_st *CUfunction;
typedef struct CUgraph_st *CUgraph;
typedef struct CUgraphExec_st *CUgraphExec;
#endif

#define BENCH_CUDA_CONSTANTS(X)               \
    X(CU_STREAM_NON_BLOCKING, 1)              \
    X(CU_STREAM_CAPTURE_MODE_THREAD_LOCAL, 1) \
    X(CU_DEVICE_ATTRIBUTE_MPS_ENABLED, 133)

#define BENCH_CUDA_FUNCTIONS(X)                                                            \
    X(CUresult, cuInit, (unsigned))                                                        \
    X(CUresult, cuGetErrorString, (CUresult, const char **))                               \
    X(CUresult, cuDeviceGet, (CUdevice *, int))                                            \
    X(CUresult, cuDeviceGetName, (char *, int, CUdevice))                                  \
    X(CUresult, cuDeviceGetAttribute, (int *, CUdevice_attribute, CUdevice))               \
    X(CUresult, cuDevicePrimaryCtxRetain, (CUcontext *, CUdevice))                         \
    X(CUresult, cuCtxSetCurrent, (CUcontext))                                              \
    X(CUresult, cuMemGetInfo_v2, (size_t *, size_t *))                                     \
    X(CUresult, cuMemAlloc_v2, (CUdeviceptr *, size_t))                                    \
    X(CUresult, cuMemFree_v2, (CUdeviceptr))                                               \
    X(CUresult, cuMemsetD8Async, (CUdeviceptr, unsigned char, size_t, CUstream))           \
    X(CUresult, cuMemcpyAsync, (CUdeviceptr, CUdeviceptr, size_t, CUstream))               \
    X(CUresult, cuMemcpyHtoDAsync_v2, (CUdeviceptr, const void *, size_t, CUstream))       \
    X(CUresult, cuMemcpyDtoHAsync_v2, (void *, CUdeviceptr, size_t, CUstream))             \
    X(CUresult, cuStreamCreate, (CUstream *, unsigned))                                    \
    X(CUresult, cuStreamSynchronize, (CUstream))                                           \
    X(CUresult, cuStreamBeginCapture_v2, (CUstream, CUstreamCaptureMode))                  \
    X(CUresult, cuStreamEndCapture, (CUstream, CUgraph *))                                 \
    X(CUresult, cuGraphInstantiateWithFlags, (CUgraphExec *, CUgraph, unsigned long long)) \
    X(CUresult, cuGraphLaunch, (CUgraphExec, CUstream))                                    \
    X(CUresult, cuGraphExecDestroy, (CUgraphExec))                                         \
    X(CUresult, cuGraphDestroy, (CUgraph))                                                 \
    X(CUresult, cuModuleLoadData, (CUmodule *, const void *))                              \
    X(CUresult, cuModuleGetFunction, (CUfunction *, CUmodule, const char *))               \
    X(CUresult, cuLaunchKernel,                                                            \
      (CUfunction, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, CUstream, void **, void **))

#endif
