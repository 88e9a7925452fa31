/* GPUs and their contexts. */
#ifndef COVEY_CUDA_DEVICE_H
#define COVEY_CUDA_DEVICE_H

#include <pthread.h>
#include <stdbool.h>

#include "cuda/driver.h"

#define COVEY_CUDA_MAX_REACHABLE 72

enum { COVEY_CUDA_LINK_ATOMICS = 1, COVEY_CUDA_LINK_NVLINK = 2 };

/* Plain data that a rank publishes, so that every rank can draw the same conclusions about any pair. */
typedef struct covey_cuda_identity {
    uint64_t gpu;     /* a hash of the UUID; MIG instances of one card differ */
    uint64_t process; /* covey_process_id */
    uint64_t context; /* the CUcontext, which means something within `process` only */
    int32_t arch;     /* 90 for sm_90 */
    int32_t multiprocessors;
    uint64_t l2_bytes;
    bool under_mps;
    bool can_share; /* it can export and import memory at all */
    bool can_multicast;
    bool has_fabric_handles; /* by its own word; they also need IMEX */
    bool has_asked_nvml;
    uint64_t domain; /* if so: as covey_cuda_find_domain gives it */
    int32_t reachable_count;
    uint64_t reachable[COVEY_CUDA_MAX_REACHABLE]; /* other GPUs that it can load from and store to, visible or not */
    uint8_t links[COVEY_CUDA_MAX_REACHABLE];      /* for each of them, the COVEY_CUDA_LINK_* that are known to hold */
} covey_cuda_identity;

/* One for each context that Covey uses in this process, counted by reference. */
typedef struct covey_cuda_device {
    int ordinal;
    CUdevice handle;
    CUcontext context;
    covey_cuda_identity identity;

    /* The rest belongs to cuda/. */
    struct covey_cuda_device *next;
    int references;
    bool holds_primary;
    pthread_mutex_t copy_lock; /* guards the stream and the bounce buffer */
    CUstream copy_stream;
    void *bounce; /* COVEY_CUDA_BOUNCE_BYTES, pinned */
} covey_cuda_device;

#define COVEY_CUDA_BOUNCE_BYTES ((size_t)256 << 10)

/* What Covey's own memory on this GPU is created with. */
CUmemAllocationProp covey_cuda_shareable_properties(const covey_cuda_device *device);

covey_status covey_cuda_find_gpu(int ordinal, CUdevice *handle);

/* If `*context` is NULL, it becomes the thread's current context if that is on this GPU, and otherwise the primary one.
 * The primary one is retained for the caller, so that it outlives its other users. Any other is its maker's to keep. */
covey_status covey_cuda_hold_context(CUdevice handle, CUcontext *context, bool *holds_primary);

/* In the context that covey_cuda_hold_context chooses. */
covey_status covey_cuda_device_acquire(int ordinal, covey_cuda_device **device);
void covey_cuda_device_retain(covey_cuda_device *device);
void covey_cuda_device_release(covey_cuda_device *device);

/* Whether each of the two can map the other's memory. It is symmetric. */
bool covey_cuda_can_map(const covey_cuda_identity *a, const covey_cuda_identity *b);

/* Whether the two are one GPU, or their link has native atomics; or is NVLink. Symmetric, and false when unknown. */
bool covey_cuda_has_atomics(const covey_cuda_identity *a, const covey_cuda_identity *b);
bool covey_cuda_has_nvlink(const covey_cuda_identity *a, const covey_cuda_identity *b);

typedef struct covey_cuda_scope {
    bool pushed;
    bool relaxed;
    CUstreamCaptureMode mode;
} covey_cuda_scope;

/* Makes the device's context current until leave; it costs one driver call if it already is. The relaxed form also
 * allows allocating, loading and synchronising while some stream is being captured. */
covey_status covey_cuda_enter(const covey_cuda_device *device, covey_cuda_scope *scope);
covey_status covey_cuda_enter_relaxed(const covey_cuda_device *device, covey_cuda_scope *scope);
covey_status covey_cuda_enter_context(CUcontext context, covey_cuda_scope *scope);
covey_status covey_cuda_enter_context_relaxed(CUcontext context, covey_cuda_scope *scope);
void covey_cuda_leave(const covey_cuda_scope *scope);

typedef enum covey_pointer_kind {
    COVEY_POINTER_PAGEABLE,
    COVEY_POINTER_PINNED,
    COVEY_POINTER_MANAGED,
    COVEY_POINTER_DEVICE
} covey_pointer_kind;

/* What a pointer is, and for the last two kinds on which GPU. It never loads or initialises the driver: in a process
 * that has not, everything is pageable, and the answer takes nanoseconds. */
covey_pointer_kind covey_cuda_pointer_kind(const void *pointer, int *ordinal);

#endif
