/* What the frame's files share, and what api/ needs of them. */
#ifndef COVEY_MODEL_FRAME_H
#define COVEY_MODEL_FRAME_H

#include "base/worker.h"
#include "model/model.h"

extern const covey_module_ops covey_model_module;

/* Runs a batch as the engines do, if it is a call for a model, or if the communicator has a backlog. */
covey_status covey_model_take(covey_comm *comm, const covey_operation *batch, int count, covey_request *request);

/* Waits until a message or a one-sided call on that kind of memory may go past the backlog. */
covey_status covey_model_pass(covey_comm *comm, bool on_gpu);

/* ---- Within the frame ---- */

typedef struct covey_model_block {
    struct covey_model_block *older; /* GPU memory that a graph, or a call in flight, may still use */
    void *memory;
    size_t bytes;
} covey_model_block;

#define COVEY_MODEL_VERBS (COVEY_VERB_COUNT - COVEY_VERB_ALL_REDUCE_RMS_NORM)

typedef struct covey_model_state {
    /* scratch.c's. Arrays of two are indexed by whether it is on the GPU, or else by whether it is captured. */
    covey_model_block *blocks[2][COVEY_MODEL_SLOTS + COVEY_MODEL_VERBS];
    CUevent released[2]; /* by the latest call that had the shared slots */
    uint64_t capture_id; /* of that call */

    /* backlog.c's. */
    covey_worker *worker;
    bool is_watched;
    CUstream streams[2];
    _Atomic int unfinished[2];
} covey_model_state;

static inline covey_model_state *covey_model_state_of(const covey_comm *comm)
{
    return covey_comm_state(comm, COVEY_MODULE_MODEL);
}

/* run.c. `gpu` is of this host's ranks. The second needs a GPU call's context to be current, and its turn begun. */
covey_gpu *covey_model_gpu_of(const covey_comm *comm);
covey_status covey_model_perform(covey_comm *comm, const covey_operation *operation, const covey_gpu_turn *turn,
                                 bool is_deferred);

/* An engine's call that ends with the batch, but leaves the engine free meanwhile for another thread's. */
covey_status covey_model_run_beside(covey_comm *comm, const covey_operation *batch, int count);

/* scratch.c */
covey_status covey_model_scratch_release(const covey_model_run *run);
void covey_model_scratch_free(covey_comm *comm);

#endif
