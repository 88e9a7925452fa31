/* Send and receive on GPU memory. They have a lane and memory of their own, so they never wait for a collective. */
#ifndef COVEY_COLLECTIVE_GPU_MESSAGES_H
#define COVEY_COLLECTIVE_GPU_MESSAGES_H

#include "collective/gpu.h"
#include "collective/operation.h"

/* When the rank gets its GPU, with its context current. Close also follows a failed open. */
covey_status covey_gpu_messages_open(covey_gpu *gpu);
void covey_gpu_messages_close(covey_gpu *gpu);

/* As covey_gpu_run, for messages alone, with the context current and the kernels loaded. Without a request, all have
 * one stream. */
covey_status covey_gpu_messages_run(covey_gpu *gpu, const covey_operation *messages, int count, covey_request *request);

/* As covey_gpu_lane_drain. */
covey_status covey_gpu_messages_drain(covey_gpu *gpu);

/* After a drain: whether nothing is left that could touch this rank's memory. */
bool covey_gpu_messages_are_idle(const covey_gpu *gpu);

/* Whether a module can be loaded: no kernel or stream may wait, though requests may be pending. Ask again if not. */
bool covey_gpu_messages_are_quiet(const covey_gpu *gpu);

/* For the monitor, so none of these blocks or calls CUDA. Inspect gives the error of a wait that cannot end, and
 * release ends the streams' waits after a failure. */
bool covey_gpu_messages_are_unfinished(const covey_gpu *gpu); /* a kernel waits, or a request is pending */
covey_status covey_gpu_messages_inspect(const covey_gpu *gpu);
void covey_gpu_messages_release(const covey_gpu *gpu);

#endif
