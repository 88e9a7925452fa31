/* The built-in kernels that a CUDA context has loaded, shared by all its communicators.
 *
 * Loading a module waits for every kernel in the context, and one of them may be waiting for a peer that waits for this
 * thread. So the general kernels are loaded before any can wait, and the faster one for a type and op only at a moment
 * when no call is in flight. Until then the general one stands in, and gives the same bits. */
#ifndef COVEY_COLLECTIVE_GPU_KERNELS_H
#define COVEY_COLLECTIVE_GPU_KERNELS_H

#include "collective/gpu.h"
#include "collective/gpu_catalogue.h"
#include "collective/gpu_store.h"

covey_status covey_gpu_kernels_open(covey_gpu *gpu);
void covey_gpu_kernels_close(covey_gpu *gpu);

/* Loads the general kernels, if this is the first call in the context. Its own is compiled alongside. */
covey_status covey_gpu_kernels_prepare(covey_gpu *gpu, const covey_operation *operation);

/* Likewise for one-sided calls, whose kernel no other can stand in for. */
covey_status covey_gpu_kernels_prepare_one_sided(covey_gpu *gpu);

/* Loads all that later calls need, before the first kernel in the context that may wait for one of them. */
covey_status covey_gpu_kernels_prepare_for_waits(covey_gpu *gpu);

/* Loads all that calls across hosts need, before the first of them makes a stream wait. */
covey_status covey_gpu_kernels_prepare_for_network(covey_gpu *gpu);

/* Loads a kernel that no other can stand in for, and that may wait, after the general ones. */
covey_status covey_gpu_kernels_prepare_builtin(covey_gpu *gpu, covey_builtin kernel, CUfunction *function);

/* Calls `load_it`, with the context current, at a quiet moment if one comes. */
covey_status covey_gpu_kernels_load_other(covey_cuda_device *device, covey_gpu_urgency urgency,
                                          covey_status (*load_it)(void *context), void *context);

/* Loads the module unless *module is set, which it may stay after a failure, and then all of the function. */
covey_status covey_gpu_load_function(const void *cubin, const char *entry, CUmodule *module, CUfunction *function);

/* Whether any communicator uses the context. */
bool covey_gpu_kernels_are_open(const covey_cuda_device *device);

bool covey_gpu_kernel_is_loaded(const covey_gpu *gpu, covey_builtin kernel);

/* After prepare: that kernel, or else the general one.  */
CUfunction covey_gpu_kernel_get(covey_gpu *gpu, covey_builtin kernel);

/* A call holds this while it queues work that waits and takes its ticket, so that no load starts in between. */
void covey_gpu_kernels_hold(const covey_gpu *gpu);
void covey_gpu_kernels_unhold(const covey_gpu *gpu);

/* Launches `blocks` blocks with one argument. `started`, if set, is an event that fires once they are all running. */
covey_status covey_gpu_launch(const covey_gpu *gpu, CUfunction function, unsigned blocks, const covey_gpu_turn *turn,
                              void *argument, CUevent started);

#endif
