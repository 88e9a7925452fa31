/* Queues collectives on a stream. */
#ifndef COVEY_COLLECTIVE_GPU_COLLECTIVES_H
#define COVEY_COLLECTIVE_GPU_COLLECTIVES_H

#include "collective/gpu.h"
#include "collective/operation.h"

/* Whether queueing the batch could wait for a peer's thread, or for other work in the context. */
bool covey_gpu_collectives_may_block(const covey_gpu *gpu, const covey_operation *batch, int count);

/* Queues all on the stream that `start` describes, whatever streams they name. A failure is the communicator's. */
covey_status covey_gpu_collectives_queue(covey_gpu *gpu, const covey_operation *batch, int count,
                                         const covey_gpu_turn *start);

/* One collective on the copy engines, likewise. */
covey_status covey_gpu_copy_engine_queue(covey_gpu *gpu, const covey_operation *operation, const covey_gpu_turn *start);

#endif
