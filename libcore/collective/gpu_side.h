/* Collectives that have a request run beside the caller's stream, on one of Covey's own. If queueing them could block,
 * a thread of Covey's does it. */
#ifndef COVEY_COLLECTIVE_GPU_SIDE_H
#define COVEY_COLLECTIVE_GPU_SIDE_H

#include "collective/gpu.h"
#include "collective/operation.h"

/* With the context current. Close also follows a failed open. */
covey_status covey_gpu_side_open(covey_gpu *gpu);
void covey_gpu_side_close(covey_gpu *gpu);

/* `start` describes the first collective's stream. The others' are captured with it, or not at all. */
covey_status covey_gpu_side_submit(covey_gpu *gpu, const covey_operation *batch, int count, const covey_gpu_turn *start,
                                   covey_request *request);

/* Likewise for collectives of `comm`, a cluster around the GPU's communicator. Covey's thread calls `queuer`. */
typedef covey_status (*covey_gpu_queuer)(covey_comm *comm, const covey_operation *batch, int count,
                                         const covey_gpu_turn *start);
covey_status covey_gpu_side_submit_for(covey_gpu *gpu, covey_comm *comm, covey_gpu_queuer queuer,
                                       const covey_operation *batch, int count, const covey_gpu_turn *start,
                                       covey_request *request);

bool covey_gpu_side_is_idle(const covey_gpu *gpu); /* all that was submitted has been queued */

/* Waits until all that was submitted has been queued, so that the caller may use the lane. */
covey_status covey_gpu_side_flush(const covey_gpu *gpu);

/* Starts copying a word from the GPU to the board, unless an earlier copy is still under way. It never waits, and it
 * fails if a fault has stopped the context. */
covey_status covey_gpu_side_fetch(const covey_gpu *gpu, const covey_word *copy, CUdeviceptr word);

/* Waits for all work in the context. Then it checks the communicator. */
covey_status covey_gpu_side_drain_context(covey_gpu *gpu);
CUresult covey_gpu_side_drained(const covey_gpu *gpu); /* after that: what the driver said */

/* Sets the GPU's own copy of the failure. It waits for no kernel. */
void covey_gpu_side_post_failure(const covey_gpu *gpu);

#endif
