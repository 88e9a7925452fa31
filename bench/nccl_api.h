/* The part of NCCL that the harness calls. tests/bench compiles it against the real header. */
#ifndef BENCH_NCCL_API_H
#define BENCH_NCCL_API_H

#include <stddef.h>

#ifndef NCCL_VERSION_CODE
typedef unsigned ncclResult_t;
typedef unsigned ncclDataType_t;
typedef unsigned ncclRedOp_t;
typedef struct ncclComm *ncclComm_t;
typedef struct ncclWindow_vidmem *ncclWindow_t;
typedef struct ncclConfig ncclConfig_t;
typedef struct CUstream_st *cudaStream_t;
typedef struct {
    char internal[128];
} ncclUniqueId;
#endif

#define BENCH_NCCL_CONSTANTS(X) \
    X(ncclSum, 0)               \
    X(ncclInt8, 0)              \
    X(ncclUint8, 1)             \
    X(ncclInt32, 2)             \
    X(ncclUint32, 3)            \
    X(ncclInt64, 4)             \
    X(ncclUint64, 5)            \
    X(ncclFloat16, 6)           \
    X(ncclFloat32, 7)           \
    X(ncclFloat64, 8)           \
    X(ncclBfloat16, 9)          \
    X(ncclFloat8e4m3, 10)       \
    X(ncclFloat8e5m2, 11)       \
    X(NCCL_WIN_COLL_SYMMETRIC, 1)

#define BENCH_NCCL_FUNCTIONS(X)                                                                                   \
    X(ncclResult_t, ncclGetVersion, (int *))                                                                      \
    X(const char *, ncclGetErrorString, (ncclResult_t))                                                           \
    X(const char *, ncclGetLastError, (ncclComm_t))                                                               \
    X(ncclResult_t, ncclGetUniqueId, (ncclUniqueId *))                                                            \
    X(ncclResult_t, ncclCommInitRank, (ncclComm_t *, int, ncclUniqueId, int))                                     \
    X(ncclResult_t, ncclCommSplit, (ncclComm_t, int, int, ncclComm_t *, ncclConfig_t *))                          \
    X(ncclResult_t, ncclCommGetAsyncError, (ncclComm_t, ncclResult_t *))                                          \
    X(ncclResult_t, ncclCommDestroy, (ncclComm_t))                                                                \
    X(ncclResult_t, ncclMemAlloc, (void **, size_t))                                                              \
    X(ncclResult_t, ncclCommWindowRegister, (ncclComm_t, void *, size_t, ncclWindow_t *, int))                    \
    X(ncclResult_t, ncclAllReduce,                                                                                \
      (const void *, void *, size_t, ncclDataType_t, ncclRedOp_t, ncclComm_t, cudaStream_t))                      \
    X(ncclResult_t, ncclReduce,                                                                                   \
      (const void *, void *, size_t, ncclDataType_t, ncclRedOp_t, int, ncclComm_t, cudaStream_t))                 \
    X(ncclResult_t, ncclBroadcast, (const void *, void *, size_t, ncclDataType_t, int, ncclComm_t, cudaStream_t)) \
    X(ncclResult_t, ncclAllGather, (const void *, void *, size_t, ncclDataType_t, ncclComm_t, cudaStream_t))      \
    X(ncclResult_t, ncclReduceScatter,                                                                            \
      (const void *, void *, size_t, ncclDataType_t, ncclRedOp_t, ncclComm_t, cudaStream_t))                      \
    X(ncclResult_t, ncclAlltoAll, (const void *, void *, size_t, ncclDataType_t, ncclComm_t, cudaStream_t))       \
    X(ncclResult_t, ncclGather, (const void *, void *, size_t, ncclDataType_t, int, ncclComm_t, cudaStream_t))    \
    X(ncclResult_t, ncclScatter, (const void *, void *, size_t, ncclDataType_t, int, ncclComm_t, cudaStream_t))   \
    X(ncclResult_t, ncclSend, (const void *, size_t, ncclDataType_t, int, ncclComm_t, cudaStream_t))              \
    X(ncclResult_t, ncclRecv, (void *, size_t, ncclDataType_t, int, ncclComm_t, cudaStream_t))                    \
    X(ncclResult_t, ncclGroupStart, (void))                                                                       \
    X(ncclResult_t, ncclGroupEnd, (void))

#endif
