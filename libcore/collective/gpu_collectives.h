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

/* Another built-in kernel that is written as a call, in stages. Its arguments start with a covey_device_launch. */
typedef struct covey_gpu_call {
    CUfunction function;
    void *arguments;
    unsigned blocks, last_stage;
    bool stages_differ; /* between ranks */
} covey_gpu_call;

/* Queues that in a collective's place, once the team has formed. The operation gives its signature and options. */
covey_status covey_gpu_collectives_queue_call(covey_gpu *gpu, const covey_operation *operation,
                                              const covey_gpu_call *given, const covey_gpu_turn *start);

/* One collective on the copy engines, likewise. */
covey_status covey_gpu_copy_engine_queue(covey_gpu *gpu, const covey_operation *operation, const covey_gpu_turn *start);

#endif
