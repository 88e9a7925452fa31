/* A rank's launches that pass through no lane. An event marks the latest on each stream, so that they can be waited for
 * without touching a stream that may be gone, and without waiting for what was queued after them. */
#ifndef COVEY_COLLECTIVE_GPU_MARKS_H
#define COVEY_COLLECTIVE_GPU_MARKS_H

#include "collective/gpu.h"

/* Close also follows a failed open. */
covey_status covey_gpu_marks_open(covey_gpu *gpu);
void covey_gpu_marks_close(covey_gpu *gpu);

/* Marks what the stream holds now, which may take `timeout` longer than before. The context is current. */
covey_status covey_gpu_marks_set(const covey_gpu *gpu, CUstream stream, unsigned long long stream_id, uint64_t timeout);

/* Makes the stream wait for the marks on all others. The context is current. */
covey_status covey_gpu_marks_follow(const covey_gpu *gpu, CUstream stream, unsigned long long stream_id);

/* Whether all that was marked has ended. Safe from any thread. */
bool covey_gpu_marks_are_passed(const covey_gpu *gpu);

/* Waits for the mark on one stream, or with NULL for all, as covey_gpu_lane_drain does for a lane. */
covey_status covey_gpu_marks_drain(const covey_gpu *gpu, const unsigned long long *stream_id);

#endif
