/* The few declarations that Covey needs from the CUDA driver, NVML, NVRTC and nvJitLink, so that it builds without the
 * toolkit. tests/kernels/test_declarations.py checks each against NVIDIA's headers.
 *
 * A function table's rows read X(name, exported symbol, parameters). Every symbol exists from CUDA 12.0 on, and none is
 * a per-thread-stream form, so a NULL stream is the legacy default stream. */
#ifndef COVEY_CUDA_DRIVER_H
#define COVEY_CUDA_DRIVER_H

#include <stdbool.h>

#include "covey.h"

/* ---- The driver ------------------------------------------------------------------------------------------------ */

typedef int CUdevice;
typedef unsigned long long CUdeviceptr;
typedef unsigned long long CUmemGenericAllocationHandle;
typedef uint32_t cuuint32_t;
typedef uint64_t cuuint64_t;
typedef struct CUctx_st *CUcontext;
typedef struct CUmod_st *CUmodule;
typedef struct CUfunc_st *CUfunction;
typedef struct CUstream_st *CUstream;
typedef struct CUevent_st *CUevent;
typedef struct CUgraph_st *CUgraph;
typedef struct CUgraphExec_st *CUgraphExec;
typedef struct CUgraphNode_st *CUgraphNode;
typedef struct CUmemPoolHandle_st *CUmemoryPool;

#define CU_STREAM_LEGACY ((CUstream)0x1)
#define CU_STREAM_PER_THREAD ((CUstream)0x2)
#define CU_MEMHOSTALLOC_PORTABLE 1
#define CU_MEMHOSTALLOC_DEVICEMAP 2
#define CU_MEMHOSTREGISTER_PORTABLE 1
#define CU_MEMHOSTREGISTER_DEVICEMAP 2

typedef enum CUresult {
    CUDA_SUCCESS = 0,
    CUDA_ERROR_INVALID_VALUE = 1,
    CUDA_ERROR_OUT_OF_MEMORY = 2,
    CUDA_ERROR_NOT_INITIALIZED = 3,
    CUDA_ERROR_DEINITIALIZED = 4,
    CUDA_ERROR_STUB_LIBRARY = 34,
    CUDA_ERROR_DEVICE_UNAVAILABLE = 46,
    CUDA_ERROR_NO_DEVICE = 100,
    CUDA_ERROR_INVALID_IMAGE = 200,
    CUDA_ERROR_INVALID_CONTEXT = 201,
    CUDA_ERROR_NO_BINARY_FOR_GPU = 209,
    CUDA_ERROR_INVALID_HANDLE = 400,
    CUDA_ERROR_ILLEGAL_STATE = 401,
    CUDA_ERROR_NOT_FOUND = 500,
    CUDA_ERROR_NOT_READY = 600,
    CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES = 701,
    CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED = 704,
    CUDA_ERROR_CONTEXT_IS_DESTROYED = 709,
    CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED = 712,
    CUDA_ERROR_NOT_PERMITTED = 800,
    CUDA_ERROR_NOT_SUPPORTED = 801,
    CUDA_ERROR_SYSTEM_NOT_READY = 802,
    CUDA_ERROR_SYSTEM_DRIVER_MISMATCH = 803,
    CUDA_ERROR_MPS_CONNECTION_FAILED = 805,
    CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED = 900,
    CUDA_ERROR_STREAM_CAPTURE_INVALIDATED = 901,
    CUDA_ERROR_STREAM_CAPTURE_UNJOINED = 904,
    CUDA_ERROR_STREAM_CAPTURE_IMPLICIT = 906
} CUresult;

typedef enum CUdevice_attribute {
    CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK = 1,
    CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_X = 2,
    CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Y = 3,
    CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Z = 4,
    CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X = 5,
    CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Y = 6,
    CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Z = 7,
    CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK = 8,
    CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT = 16,
    CU_DEVICE_ATTRIBUTE_PCI_BUS_ID = 33,
    CU_DEVICE_ATTRIBUTE_PCI_DEVICE_ID = 34,
    CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE = 38,
    CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR = 39,
    CU_DEVICE_ATTRIBUTE_PCI_DOMAIN_ID = 50,
    CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR = 75,
    CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR = 76,
    CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR = 81,
    CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN = 97,
    CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED = 102,
    CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED = 103,
    CU_DEVICE_ATTRIBUTE_MAX_BLOCKS_PER_MULTIPROCESSOR = 106,
    CU_DEVICE_ATTRIBUTE_CAN_USE_64_BIT_STREAM_MEM_OPS = 122,
    CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED = 124,
    CU_DEVICE_ATTRIBUTE_MEM_SYNC_DOMAIN_COUNT = 126,
    CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_FABRIC_SUPPORTED = 128,
    CU_DEVICE_ATTRIBUTE_MULTICAST_SUPPORTED = 132,
    CU_DEVICE_ATTRIBUTE_MPS_ENABLED = 133
} CUdevice_attribute;

typedef enum CUdevice_P2PAttribute { CU_DEVICE_P2P_ATTRIBUTE_NATIVE_ATOMIC_SUPPORTED = 3 } CUdevice_P2PAttribute;

typedef enum CUpointer_attribute {
    CU_POINTER_ATTRIBUTE_CONTEXT = 1,
    CU_POINTER_ATTRIBUTE_MEMORY_TYPE = 2,
    CU_POINTER_ATTRIBUTE_DEVICE_POINTER = 3,
    CU_POINTER_ATTRIBUTE_BUFFER_ID = 7,
    CU_POINTER_ATTRIBUTE_IS_MANAGED = 8,
    CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL = 9,
    CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE = 10,
    CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE = 17
} CUpointer_attribute;

typedef enum CUmemorytype { CU_MEMORYTYPE_HOST = 1, CU_MEMORYTYPE_DEVICE = 2 } CUmemorytype;

typedef enum CUfunction_attribute {
    CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK = 0,
    CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES = 1,
    CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES = 3,
    CU_FUNC_ATTRIBUTE_NUM_REGS = 4,
    CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES = 8
} CUfunction_attribute;

typedef enum CUstreamCaptureMode {
    CU_STREAM_CAPTURE_MODE_GLOBAL = 0,
    CU_STREAM_CAPTURE_MODE_THREAD_LOCAL = 1,
    CU_STREAM_CAPTURE_MODE_RELAXED = 2
} CUstreamCaptureMode;

typedef enum CUstreamCaptureStatus {
    CU_STREAM_CAPTURE_STATUS_NONE = 0,
    CU_STREAM_CAPTURE_STATUS_ACTIVE = 1,
    CU_STREAM_CAPTURE_STATUS_INVALIDATED = 2
} CUstreamCaptureStatus;

typedef enum CUgraphNodeType { CU_GRAPH_NODE_TYPE_KERNEL = 0, CU_GRAPH_NODE_TYPE_EVENT_RECORD = 7 } CUgraphNodeType;

enum { CU_STREAM_DEFAULT = 0, CU_STREAM_NON_BLOCKING = 1 };
enum { CU_EVENT_DEFAULT = 0, CU_EVENT_BLOCKING_SYNC = 1, CU_EVENT_DISABLE_TIMING = 2 };
enum { CU_EVENT_WAIT_EXTERNAL = 1 };
enum { CU_STREAM_WAIT_VALUE_GEQ = 0, CU_STREAM_WAIT_VALUE_EQ = 1, CU_STREAM_WAIT_VALUE_AND = 2 };
enum { CU_STREAM_WRITE_VALUE_DEFAULT = 0, CU_STREAM_WRITE_VALUE_NO_MEMORY_BARRIER = 1 };
enum { CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS = 1 };

typedef enum CUstreamBatchMemOpType {
    CU_STREAM_MEM_OP_WAIT_VALUE_32 = 1,
    CU_STREAM_MEM_OP_WRITE_VALUE_32 = 2,
    CU_STREAM_MEM_OP_WAIT_VALUE_64 = 4,
    CU_STREAM_MEM_OP_WRITE_VALUE_64 = 5
} CUstreamBatchMemOpType;

typedef union CUstreamBatchMemOpParams {
    CUstreamBatchMemOpType operation;
    struct {
        CUstreamBatchMemOpType operation;
        CUdeviceptr address;
        union {
            cuuint32_t value;
            cuuint64_t value64;
        };
        unsigned flags;
        CUdeviceptr alias;
    } waitValue, writeValue;
    cuuint64_t pad[6];
} CUstreamBatchMemOpParams;

typedef enum CUlaunchAttributeID {
    CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION = 6,
    CU_LAUNCH_ATTRIBUTE_PRIORITY = 8,
    CU_LAUNCH_ATTRIBUTE_MEM_SYNC_DOMAIN = 10,
    CU_LAUNCH_ATTRIBUTE_LAUNCH_COMPLETION_EVENT = 12 /* from driver 12.3 */
} CUlaunchAttributeID;

typedef enum CUlaunchMemSyncDomain {
    CU_LAUNCH_MEM_SYNC_DOMAIN_DEFAULT = 0,
    CU_LAUNCH_MEM_SYNC_DOMAIN_REMOTE = 1
} CUlaunchMemSyncDomain;

typedef union CUlaunchAttributeValue {
    char pad[64];
    int programmaticStreamSerializationAllowed;
    int priority;
    CUlaunchMemSyncDomain memSyncDomain;
    struct {
        CUevent event;
        int flags;
    } launchCompletionEvent;
} CUlaunchAttributeValue;

typedef struct CUlaunchAttribute {
    CUlaunchAttributeID id;
    CUlaunchAttributeValue value;
} CUlaunchAttribute;

typedef struct CUlaunchConfig {
    unsigned gridDimX, gridDimY, gridDimZ;
    unsigned blockDimX, blockDimY, blockDimZ;
    unsigned sharedMemBytes;
    CUstream hStream;
    CUlaunchAttribute *attrs;
    unsigned numAttrs;
} CUlaunchConfig;

typedef enum CUmemAllocationType { CU_MEM_ALLOCATION_TYPE_PINNED = 1 } CUmemAllocationType;
typedef enum CUmemLocationType { CU_MEM_LOCATION_TYPE_DEVICE = 1 } CUmemLocationType;
typedef enum CUmemAccess_flags { CU_MEM_ACCESS_FLAGS_PROT_READWRITE = 3 } CUmemAccess_flags;
typedef enum CUmemAllocationGranularity_flags { CU_MEM_ALLOC_GRANULARITY_MINIMUM = 0 } CUmemAllocationGranularity_flags;

typedef enum CUmemAllocationHandleType {
    CU_MEM_HANDLE_TYPE_NONE = 0,
    CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR = 1,
    CU_MEM_HANDLE_TYPE_FABRIC = 8
} CUmemAllocationHandleType;

typedef enum CUmemRangeHandleType { CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD = 1 } CUmemRangeHandleType;

typedef struct CUmemLocation {
    CUmemLocationType type;
    int id;
} CUmemLocation;

typedef struct CUmemAllocationProp {
    CUmemAllocationType type;
    CUmemAllocationHandleType requestedHandleTypes;
    CUmemLocation location;
    void *win32HandleMetaData;
    unsigned char allocFlags[8];
} CUmemAllocationProp;

typedef struct CUmemAccessDesc {
    CUmemLocation location;
    CUmemAccess_flags flags;
} CUmemAccessDesc;

typedef enum CUmulticastGranularity_flags { CU_MULTICAST_GRANULARITY_MINIMUM = 0 } CUmulticastGranularity_flags;

typedef struct CUmulticastObjectProp {
    unsigned numDevices;
    size_t size;
    unsigned long long handleTypes;
    unsigned long long flags;
} CUmulticastObjectProp;

typedef enum CUmemcpySrcAccessOrder { CU_MEMCPY_SRC_ACCESS_ORDER_STREAM = 1 } CUmemcpySrcAccessOrder;
enum { CU_MEMCPY_FLAG_PREFER_OVERLAP_WITH_COMPUTE = 1 };

typedef struct CUmemcpyAttributes {
    CUmemcpySrcAccessOrder srcAccessOrder;
    CUmemLocation srcLocHint, dstLocHint;
    unsigned flags;
} CUmemcpyAttributes;

typedef struct CUuuid {
    char bytes[16];
} CUuuid;

typedef struct CUipcMemHandle {
    char reserved[64];
} CUipcMemHandle;

typedef struct CUmemFabricHandle {
    unsigned char data[64];
} CUmemFabricHandle;

/* clang-format off */
#define COVEY_CUDA_FUNCTIONS(X) \
    X(cuInit, cuInit, (unsigned)) \
    X(cuDriverGetVersion, cuDriverGetVersion, (int *)) \
    X(cuGetErrorName, cuGetErrorName, (CUresult, const char **)) \
    X(cuGetErrorString, cuGetErrorString, (CUresult, const char **)) \
    X(cuDeviceGet, cuDeviceGet, (CUdevice *, int)) \
    X(cuDeviceGetCount, cuDeviceGetCount, (int *)) \
    X(cuDeviceGetUuid, cuDeviceGetUuid_v2, (CUuuid *, CUdevice)) \
    X(cuDeviceGetAttribute, cuDeviceGetAttribute, (int *, CUdevice_attribute, CUdevice)) \
    X(cuDeviceCanAccessPeer, cuDeviceCanAccessPeer, (int *, CUdevice, CUdevice)) \
    X(cuDeviceGetP2PAttribute, cuDeviceGetP2PAttribute, (int *, CUdevice_P2PAttribute, CUdevice, CUdevice)) \
    X(cuDevicePrimaryCtxRetain, cuDevicePrimaryCtxRetain, (CUcontext *, CUdevice)) \
    X(cuDevicePrimaryCtxRelease, cuDevicePrimaryCtxRelease_v2, (CUdevice)) \
    X(cuDevicePrimaryCtxGetState, cuDevicePrimaryCtxGetState, (CUdevice, unsigned *, int *)) \
    X(cuCtxGetCurrent, cuCtxGetCurrent, (CUcontext *)) \
    X(cuCtxPushCurrent, cuCtxPushCurrent_v2, (CUcontext)) \
    X(cuCtxPopCurrent, cuCtxPopCurrent_v2, (CUcontext *)) \
    X(cuCtxGetDevice, cuCtxGetDevice, (CUdevice *)) \
    X(cuCtxSynchronize, cuCtxSynchronize, (void)) \
    X(cuCtxGetStreamPriorityRange, cuCtxGetStreamPriorityRange, (int *, int *)) \
    X(cuCtxEnablePeerAccess, cuCtxEnablePeerAccess, (CUcontext, unsigned)) \
    X(cuModuleLoadData, cuModuleLoadData, (CUmodule *, const void *)) \
    X(cuModuleUnload, cuModuleUnload, (CUmodule)) \
    X(cuModuleGetFunction, cuModuleGetFunction, (CUfunction *, CUmodule, const char *)) \
    X(cuFuncGetAttribute, cuFuncGetAttribute, (int *, CUfunction_attribute, CUfunction)) \
    X(cuFuncSetAttribute, cuFuncSetAttribute, (CUfunction, CUfunction_attribute, int)) \
    X(cuOccupancyMaxActiveBlocksPerMultiprocessor, cuOccupancyMaxActiveBlocksPerMultiprocessor, \
      (int *, CUfunction, int, size_t)) \
    X(cuLaunchKernel, cuLaunchKernel, \
      (CUfunction, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, CUstream, void **, void **)) \
    X(cuLaunchKernelEx, cuLaunchKernelEx, (const CUlaunchConfig *, CUfunction, void **, void **)) \
    X(cuStreamCreate, cuStreamCreate, (CUstream *, unsigned)) \
    X(cuStreamCreateWithPriority, cuStreamCreateWithPriority, (CUstream *, unsigned, int)) \
    X(cuStreamDestroy, cuStreamDestroy_v2, (CUstream)) \
    X(cuStreamSynchronize, cuStreamSynchronize, (CUstream)) \
    X(cuStreamQuery, cuStreamQuery, (CUstream)) \
    X(cuStreamGetId, cuStreamGetId, (CUstream, unsigned long long *)) \
    X(cuStreamGetCtx, cuStreamGetCtx, (CUstream, CUcontext *)) \
    X(cuStreamBeginCapture, cuStreamBeginCapture_v2, (CUstream, CUstreamCaptureMode)) \
    X(cuStreamEndCapture, cuStreamEndCapture, (CUstream, CUgraph *)) \
    X(cuGraphInstantiateWithFlags, cuGraphInstantiateWithFlags, (CUgraphExec *, CUgraph, unsigned long long)) \
    X(cuGraphLaunch, cuGraphLaunch, (CUgraphExec, CUstream)) \
    X(cuGraphGetNodes, cuGraphGetNodes, (CUgraph, CUgraphNode *, size_t *)) \
    X(cuGraphNodeGetType, cuGraphNodeGetType, (CUgraphNode, CUgraphNodeType *)) \
    X(cuGraphNodeGetDependencies, cuGraphNodeGetDependencies, (CUgraphNode, CUgraphNode *, size_t *)) \
    X(cuGraphEventRecordNodeGetEvent, cuGraphEventRecordNodeGetEvent, (CUgraphNode, CUevent *)) \
    X(cuGraphAddEventRecordNode, cuGraphAddEventRecordNode, \
      (CUgraphNode *, CUgraph, const CUgraphNode *, size_t, CUevent)) \
    X(cuGraphAddDependencies, cuGraphAddDependencies, (CUgraph, const CUgraphNode *, const CUgraphNode *, size_t)) \
    X(cuGraphRemoveDependencies, cuGraphRemoveDependencies, \
      (CUgraph, const CUgraphNode *, const CUgraphNode *, size_t)) \
    X(cuGraphDestroy, cuGraphDestroy, (CUgraph)) \
    X(cuGraphExecDestroy, cuGraphExecDestroy, (CUgraphExec)) \
    X(cuStreamIsCapturing, cuStreamIsCapturing, (CUstream, CUstreamCaptureStatus *)) \
    X(cuStreamGetCaptureInfo, cuStreamGetCaptureInfo_v2, /* all after the status may be NULL */ \
      (CUstream, CUstreamCaptureStatus *, cuuint64_t *, CUgraph *, const CUgraphNode **, size_t *)) \
    X(cuThreadExchangeStreamCaptureMode, cuThreadExchangeStreamCaptureMode, (CUstreamCaptureMode *)) \
    X(cuStreamWaitEvent, cuStreamWaitEvent, (CUstream, CUevent, unsigned)) \
    X(cuStreamWaitValue32, cuStreamWaitValue32_v2, (CUstream, CUdeviceptr, cuuint32_t, unsigned)) \
    X(cuStreamWaitValue64, cuStreamWaitValue64_v2, (CUstream, CUdeviceptr, cuuint64_t, unsigned)) \
    X(cuStreamWriteValue32, cuStreamWriteValue32_v2, (CUstream, CUdeviceptr, cuuint32_t, unsigned)) \
    X(cuStreamWriteValue64, cuStreamWriteValue64_v2, (CUstream, CUdeviceptr, cuuint64_t, unsigned)) \
    X(cuStreamBatchMemOp, cuStreamBatchMemOp_v2, (CUstream, unsigned, CUstreamBatchMemOpParams *, unsigned)) \
    X(cuEventCreate, cuEventCreate, (CUevent *, unsigned)) \
    X(cuEventRecord, cuEventRecord, (CUevent, CUstream)) \
    X(cuEventQuery, cuEventQuery, (CUevent)) \
    X(cuEventSynchronize, cuEventSynchronize, (CUevent)) \
    X(cuEventDestroy, cuEventDestroy_v2, (CUevent)) \
    X(cuMemcpyAsync, cuMemcpyAsync, (CUdeviceptr, CUdeviceptr, size_t, CUstream)) \
    X(cuMemsetD8Async, cuMemsetD8Async, (CUdeviceptr, unsigned char, size_t, CUstream)) \
    X(cuMemsetD32Async, cuMemsetD32Async, (CUdeviceptr, unsigned, size_t, CUstream)) \
    X(cuMemAlloc, cuMemAlloc_v2, (CUdeviceptr *, size_t)) \
    X(cuMemFree, cuMemFree_v2, (CUdeviceptr)) \
    X(cuMemGetInfo, cuMemGetInfo_v2, (size_t *, size_t *)) \
    X(cuMemGetAddressRange, cuMemGetAddressRange_v2, (CUdeviceptr *, size_t *, CUdeviceptr)) \
    X(cuMemHostAlloc, cuMemHostAlloc, (void **, size_t, unsigned)) \
    X(cuMemFreeHost, cuMemFreeHost, (void *)) \
    X(cuMemHostRegister, cuMemHostRegister_v2, (void *, size_t, unsigned)) \
    X(cuMemHostUnregister, cuMemHostUnregister, (void *)) \
    X(cuMemHostGetDevicePointer, cuMemHostGetDevicePointer_v2, (CUdeviceptr *, void *, unsigned)) \
    X(cuMemGetAllocationGranularity, cuMemGetAllocationGranularity, \
      (size_t *, const CUmemAllocationProp *, CUmemAllocationGranularity_flags)) \
    X(cuMemCreate, cuMemCreate, \
      (CUmemGenericAllocationHandle *, size_t, const CUmemAllocationProp *, unsigned long long)) \
    X(cuMemRelease, cuMemRelease, (CUmemGenericAllocationHandle)) \
    X(cuMemAddressReserve, cuMemAddressReserve, (CUdeviceptr *, size_t, size_t, CUdeviceptr, unsigned long long)) \
    X(cuMemAddressFree, cuMemAddressFree, (CUdeviceptr, size_t)) \
    X(cuMemMap, cuMemMap, (CUdeviceptr, size_t, size_t, CUmemGenericAllocationHandle, unsigned long long)) \
    X(cuMemUnmap, cuMemUnmap, (CUdeviceptr, size_t)) \
    X(cuMemSetAccess, cuMemSetAccess, (CUdeviceptr, size_t, const CUmemAccessDesc *, size_t)) \
    X(cuMemRetainAllocationHandle, cuMemRetainAllocationHandle, (CUmemGenericAllocationHandle *, void *)) \
    X(cuMemGetAllocationPropertiesFromHandle, cuMemGetAllocationPropertiesFromHandle, \
      (CUmemAllocationProp *, CUmemGenericAllocationHandle)) \
    X(cuMemExportToShareableHandle, cuMemExportToShareableHandle, \
      (void *, CUmemGenericAllocationHandle, CUmemAllocationHandleType, unsigned long long)) \
    X(cuMemImportFromShareableHandle, cuMemImportFromShareableHandle, \
      (CUmemGenericAllocationHandle *, void *, CUmemAllocationHandleType)) \
    X(cuIpcGetMemHandle, cuIpcGetMemHandle, (CUipcMemHandle *, CUdeviceptr)) \
    X(cuIpcOpenMemHandle, cuIpcOpenMemHandle_v2, (CUdeviceptr *, CUipcMemHandle, unsigned)) \
    X(cuIpcCloseMemHandle, cuIpcCloseMemHandle, (CUdeviceptr)) \
    X(cuPointerGetAttributes, cuPointerGetAttributes, (unsigned, CUpointer_attribute *, void **, CUdeviceptr))

/* NULL in the table if the driver is older. */
#define COVEY_CUDA_OPTIONAL_FUNCTIONS(X) \
    X(cuFuncLoad, cuFuncLoad, (CUfunction)) \
    X(cuFuncGetParamInfo, cuFuncGetParamInfo, (CUfunction, size_t, size_t *, size_t *)) \
    X(cuMemcpyBatchAsync, cuMemcpyBatchAsync_v2, \
      (CUdeviceptr *, CUdeviceptr *, size_t *, size_t, CUmemcpyAttributes *, size_t *, size_t, CUstream)) \
    X(cuMemGetHandleForAddressRange, cuMemGetHandleForAddressRange, \
      (void *, CUdeviceptr, size_t, CUmemRangeHandleType, unsigned long long)) \
    X(cuMulticastGetGranularity, cuMulticastGetGranularity, \
      (size_t *, const CUmulticastObjectProp *, CUmulticastGranularity_flags)) \
    X(cuMulticastCreate, cuMulticastCreate, (CUmemGenericAllocationHandle *, const CUmulticastObjectProp *)) \
    X(cuMulticastAddDevice, cuMulticastAddDevice, (CUmemGenericAllocationHandle, CUdevice)) \
    X(cuMulticastBindMem, cuMulticastBindMem, \
      (CUmemGenericAllocationHandle, size_t, CUmemGenericAllocationHandle, size_t, size_t, unsigned long long)) \
    X(cuMulticastUnbind, cuMulticastUnbind, (CUmemGenericAllocationHandle, CUdevice, size_t, size_t))
/* clang-format on */

/* NOLINTBEGIN(bugprone-macro-parentheses): the arguments are a declarator's parts */
#define COVEY_CUDA_MEMBER(name, symbol, parameters) CUresult(*name) parameters;
#define COVEY_NVML_MEMBER(name, symbol, parameters) nvmlReturn_t(*name) parameters;
#define COVEY_NVRTC_MEMBER(name, symbol, parameters) nvrtcResult(*name) parameters;
#define COVEY_NVJITLINK_MEMBER(name, symbol, parameters) nvJitLinkResult(*name) parameters;
/* NOLINTEND(bugprone-macro-parentheses) */

typedef struct covey_cuda_driver {
    int version; /* 12040 for CUDA 12.4 */
    COVEY_CUDA_FUNCTIONS(COVEY_CUDA_MEMBER)
    COVEY_CUDA_OPTIONAL_FUNCTIONS(COVEY_CUDA_MEMBER)
} covey_cuda_driver;

/* Valid once covey_cuda_load has succeeded, which holding a covey_cuda_device implies. */
extern covey_cuda_driver covey_cuda;

/* Loads and initialises the driver, and makes no context. After the first success it costs one load. */
covey_status covey_cuda_load(void);

/* Whether anyone in this process has loaded the driver; if so covey_cuda is valid, but cuInit may not have run.
 * False in a child forked after Covey initialised the driver. */
bool covey_cuda_is_present(void);

/* Records the failure of the driver function `name`: as COVEY_ERROR_MEMORY if it is that, or else COVEY_ERROR_CUDA. */
covey_status covey_cuda_fail(const char *name, CUresult result);

static inline covey_status covey_cuda_check(const char *name, CUresult result)
{
    return result == CUDA_SUCCESS ? COVEY_OK : covey_cuda_fail(name, result);
}

#define COVEY_CUDA(name, ...) covey_cuda_check(#name, covey_cuda.name(__VA_ARGS__))

/* ---- NVML ------------------------------------------------------------------------------------------------------ */

typedef struct nvmlDevice_st *nvmlDevice_t;
typedef enum nvmlReturn_t {
    NVML_SUCCESS = 0,
    NVML_ERROR_GPU_IS_LOST = 15,
    NVML_ERROR_RESET_REQUIRED = 16
} nvmlReturn_t;
typedef enum nvmlEnableState_t { NVML_FEATURE_DISABLED = 0, NVML_FEATURE_ENABLED = 1 } nvmlEnableState_t;
typedef enum nvmlComputeMode_t { NVML_COMPUTEMODE_DEFAULT = 0 } nvmlComputeMode_t;
typedef enum nvmlGpuP2PStatus_t { NVML_P2P_STATUS_OK = 0, NVML_P2P_STATUS_UNKNOWN = 6 } nvmlGpuP2PStatus_t;

typedef enum nvmlGpuP2PCapsIndex_t {
    NVML_P2P_CAPS_INDEX_READ = 0,
    NVML_P2P_CAPS_INDEX_WRITE = 1,
    NVML_P2P_CAPS_INDEX_NVLINK = 2,
    NVML_P2P_CAPS_INDEX_ATOMICS = 3
} nvmlGpuP2PCapsIndex_t;

#define NVML_DEVICE_MIG_ENABLE 1
#define NVML_DEVICE_UUID_V2_BUFFER_SIZE 96
#define NVML_GPU_FABRIC_STATE_COMPLETED 3

/* The function takes the latest version's type, and fills the one that `version` names. */
typedef struct nvmlGpuFabricInfoV nvmlGpuFabricInfoV_t;

typedef struct nvmlGpuFabricInfo_v2_t {
    unsigned version;
    unsigned char clusterUuid[16];
    nvmlReturn_t status;
    unsigned cliqueId;
    unsigned char state;
    unsigned healthMask;
} nvmlGpuFabricInfo_v2_t;

#define nvmlGpuFabricInfo_v2 ((unsigned)sizeof(nvmlGpuFabricInfo_v2_t) | 2U << 24)

typedef struct nvmlPciInfo_t {
    char busIdLegacy[16];
    unsigned domain, bus, device, pciDeviceId, pciSubSystemId;
    char busId[32];
} nvmlPciInfo_t;

typedef enum nvmlValueType_t {
    NVML_VALUE_TYPE_UNSIGNED_INT = 1,
    NVML_VALUE_TYPE_UNSIGNED_LONG = 2,
    NVML_VALUE_TYPE_UNSIGNED_LONG_LONG = 3,
    NVML_VALUE_TYPE_SIGNED_LONG_LONG = 4,
    NVML_VALUE_TYPE_SIGNED_INT = 5
} nvmlValueType_t;

typedef struct nvmlFieldValue_t {
    unsigned fieldId, scopeId;
    long long timestamp, latencyUsec;
    nvmlValueType_t valueType;
    nvmlReturn_t nvmlReturn;
    union {
        unsigned uiVal;
        unsigned long long ullVal;
    } value;
} nvmlFieldValue_t;

#define NVML_FI_DEV_ECC_SBE_VOL_TOTAL 3
#define NVML_FI_DEV_ECC_DBE_VOL_TOTAL 4
#define NVML_FI_DEV_RETIRED_PENDING 31
#define NVML_FI_DEV_NVLINK_SPEED_MBPS_COMMON 90
#define NVML_FI_DEV_NVLINK_LINK_COUNT 91
#define NVML_FI_DEV_REMAPPED_PENDING 144
#define NVML_FI_DEV_REMAPPED_FAILURE 145
#define NVML_FI_DEV_NVLINK_ERROR_DL_RECOVERY 162
#define NVML_FI_DEV_NVLINK_ERROR_DL_CRC 163
#define NVML_FI_DEV_NVLINK_GET_SPEED 164
#define NVML_FI_DEV_NVLINK_GET_STATE 165
#define NVML_FI_DEV_NVLINK_COUNT_RCV_ERRORS 208
#define NVML_FI_DEV_NVLINK_COUNT_LINK_RECOVERY_EVENTS 215
#define NVML_FI_DEV_GET_GPU_RECOVERY_ACTION 230
#define NVML_NVLINK_STATE_SLEEP 2

/* clang-format off */
#define COVEY_NVML_FUNCTIONS(X) \
    X(nvmlInit, nvmlInit_v2, (void)) \
    X(nvmlShutdown, nvmlShutdown, (void)) \
    X(nvmlDeviceGetCount, nvmlDeviceGetCount_v2, (unsigned *)) \
    X(nvmlDeviceGetHandleByIndex, nvmlDeviceGetHandleByIndex_v2, (unsigned, nvmlDevice_t *)) \
    X(nvmlDeviceGetUUID, nvmlDeviceGetUUID, (nvmlDevice_t, char *, unsigned)) \
    X(nvmlDeviceGetMigMode, nvmlDeviceGetMigMode, (nvmlDevice_t, unsigned *, unsigned *)) \
    X(nvmlDeviceGetP2PStatus, nvmlDeviceGetP2PStatus, \
      (nvmlDevice_t, nvmlDevice_t, nvmlGpuP2PCapsIndex_t, nvmlGpuP2PStatus_t *))

/* Older drivers lack some of these, and a job needs none. */
#define COVEY_NVML_OPTIONAL_FUNCTIONS(X) \
    X(nvmlDeviceGetGpuFabricInfoV, nvmlDeviceGetGpuFabricInfoV, (nvmlDevice_t, nvmlGpuFabricInfoV_t *)) \
    X(nvmlSystemGetDriverVersion, nvmlSystemGetDriverVersion, (char *, unsigned)) \
    X(nvmlDeviceGetName, nvmlDeviceGetName, (nvmlDevice_t, char *, unsigned)) \
    X(nvmlDeviceGetPciInfo, nvmlDeviceGetPciInfo_v3, (nvmlDevice_t, nvmlPciInfo_t *)) \
    X(nvmlDeviceGetComputeMode, nvmlDeviceGetComputeMode, (nvmlDevice_t, nvmlComputeMode_t *)) \
    X(nvmlDeviceGetCurrPcieLinkWidth, nvmlDeviceGetCurrPcieLinkWidth, (nvmlDevice_t, unsigned *)) \
    X(nvmlDeviceGetMaxPcieLinkWidth, nvmlDeviceGetMaxPcieLinkWidth, (nvmlDevice_t, unsigned *)) \
    X(nvmlDeviceGetCurrentClocksEventReasons, nvmlDeviceGetCurrentClocksEventReasons, \
      (nvmlDevice_t, unsigned long long *)) \
    X(nvmlDeviceGetNvLinkState, nvmlDeviceGetNvLinkState, (nvmlDevice_t, unsigned, nvmlEnableState_t *)) \
    X(nvmlDeviceGetFieldValues, nvmlDeviceGetFieldValues, (nvmlDevice_t, int, nvmlFieldValue_t *))
/* clang-format on */

/* ---- NVRTC and nvJitLink --------------------------------------------------------------------------------------- */

/* NOLINTNEXTLINE(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp): NVIDIA's name */
typedef struct _nvrtcProgram *nvrtcProgram;
typedef enum nvrtcResult {
    NVRTC_SUCCESS = 0,
    NVRTC_ERROR_OUT_OF_MEMORY = 1,
    NVRTC_ERROR_INVALID_OPTION = 5,
    NVRTC_ERROR_COMPILATION = 6,
    NVRTC_ERROR_NAME_EXPRESSION_NOT_VALID = 10
} nvrtcResult;

typedef struct nvJitLink *nvJitLinkHandle;
typedef enum nvJitLinkResult { NVJITLINK_SUCCESS = 0 } nvJitLinkResult;

typedef enum nvJitLinkInputType {
    NVJITLINK_INPUT_CUBIN = 1,
    NVJITLINK_INPUT_PTX = 2,
    NVJITLINK_INPUT_LTOIR = 3,
    NVJITLINK_INPUT_FATBIN = 4,
    NVJITLINK_INPUT_OBJECT = 5,
    NVJITLINK_INPUT_LIBRARY = 6,
    NVJITLINK_INPUT_ANY = 10 /* not in the first releases of CUDA 12 */
} nvJitLinkInputType;

/* clang-format off */
#define COVEY_NVRTC_FUNCTIONS(X) \
    X(nvrtcVersion, nvrtcVersion, (int *, int *)) \
    X(nvrtcGetNumSupportedArchs, nvrtcGetNumSupportedArchs, (int *)) \
    X(nvrtcGetSupportedArchs, nvrtcGetSupportedArchs, (int *)) \
    X(nvrtcCreateProgram, nvrtcCreateProgram, \
      (nvrtcProgram *, const char *, const char *, int, const char *const *, const char *const *)) \
    X(nvrtcDestroyProgram, nvrtcDestroyProgram, (nvrtcProgram *)) \
    X(nvrtcCompileProgram, nvrtcCompileProgram, (nvrtcProgram, int, const char *const *)) \
    X(nvrtcGetProgramLogSize, nvrtcGetProgramLogSize, (nvrtcProgram, size_t *)) \
    X(nvrtcGetProgramLog, nvrtcGetProgramLog, (nvrtcProgram, char *)) \
    X(nvrtcAddNameExpression, nvrtcAddNameExpression, (nvrtcProgram, const char *)) \
    X(nvrtcGetLoweredName, nvrtcGetLoweredName, (nvrtcProgram, const char *, const char **)) \
    X(nvrtcGetPTXSize, nvrtcGetPTXSize, (nvrtcProgram, size_t *)) \
    X(nvrtcGetPTX, nvrtcGetPTX, (nvrtcProgram, char *)) \
    X(nvrtcGetCUBINSize, nvrtcGetCUBINSize, (nvrtcProgram, size_t *)) \
    X(nvrtcGetCUBIN, nvrtcGetCUBIN, (nvrtcProgram, char *)) \
    X(nvrtcGetLTOIRSize, nvrtcGetLTOIRSize, (nvrtcProgram, size_t *)) \
    X(nvrtcGetLTOIR, nvrtcGetLTOIR, (nvrtcProgram, char *))

/* Each symbol is exported with the suffix _<major>_<minor>, for every release of its major version so far. */
#define COVEY_NVJITLINK_FUNCTIONS(X) \
    X(nvJitLinkCreate, __nvJitLinkCreate, (nvJitLinkHandle *, uint32_t, const char *const *)) \
    X(nvJitLinkDestroy, __nvJitLinkDestroy, (nvJitLinkHandle *)) \
    X(nvJitLinkAddData, __nvJitLinkAddData, \
      (nvJitLinkHandle, nvJitLinkInputType, const void *, size_t, const char *)) \
    X(nvJitLinkComplete, __nvJitLinkComplete, (nvJitLinkHandle)) \
    X(nvJitLinkGetLinkedCubinSize, __nvJitLinkGetLinkedCubinSize, (nvJitLinkHandle, size_t *)) \
    X(nvJitLinkGetLinkedCubin, __nvJitLinkGetLinkedCubin, (nvJitLinkHandle, void *)) \
    X(nvJitLinkGetLinkedPtxSize, __nvJitLinkGetLinkedPtxSize, (nvJitLinkHandle, size_t *)) \
    X(nvJitLinkGetLinkedPtx, __nvJitLinkGetLinkedPtx, (nvJitLinkHandle, char *)) \
    X(nvJitLinkGetErrorLogSize, __nvJitLinkGetErrorLogSize, (nvJitLinkHandle, size_t *)) \
    X(nvJitLinkGetErrorLog, __nvJitLinkGetErrorLog, (nvJitLinkHandle, char *))
/* clang-format on */

#endif
