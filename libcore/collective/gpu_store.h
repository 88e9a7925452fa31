/* The kernels that each CUDA context has loaded beside the built-in ones, by content, so that threads which made their
 * own handles to the same code share one load.
 *
 * Loading and unloading wait for every kernel in the context; see gpu_kernels.h. So a load looks for a quiet moment,
 * and what nobody holds is unloaded only when the context is waited for anyway, or has no communicator. */
#ifndef COVEY_COLLECTIVE_GPU_STORE_H
#define COVEY_COLLECTIVE_GPU_STORE_H

#include "cuda/device.h"
#include "cuda/jit.h"

typedef struct covey_gpu_stored covey_gpu_stored;

typedef enum covey_gpu_urgency {
    COVEY_GPU_LOAD_ANYWAY,  /* if no quiet moment comes soon, the load waits for the calls in flight */
    COVEY_GPU_LOAD_IF_QUIET /* for a caller that can do without; it then gets COVEY_IN_PROGRESS */
} covey_gpu_urgency;

/* Gives a reference to the function `entry` of a cubin. It digests the cubin, so keep the result. Safe from any thread
 * with any context current, and during a capture, but not between covey_gpu_kernels_hold and _unhold. */
covey_status covey_gpu_store_load(covey_cuda_device *device, const covey_jit_image *cubin, const char *entry,
                                  covey_gpu_urgency urgency, covey_gpu_stored **stored);

CUfunction covey_gpu_stored_function(const covey_gpu_stored *stored);

/* Lets launches have this much dynamic shared memory. The limit only rises, and staying under it costs one load. */
covey_status covey_gpu_stored_allow_shared(covey_gpu_stored *stored, size_t bytes);

/* A graph has captured a launch. The code then stays until the context's last communicator closes, or, if the launch
 * needs no communicator, for good. */
void covey_gpu_stored_note_capture(covey_gpu_stored *stored, bool needs_communicator);

/* Launches in flight stay valid. It never waits for a call of a communicator. NULL is allowed. */
void covey_gpu_stored_release(covey_gpu_stored *stored);

/* If the context has no communicator, unloads all that nothing needs. */
void covey_gpu_store_sweep(covey_cuda_device *device);

#endif
