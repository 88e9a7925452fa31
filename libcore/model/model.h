/* The frame of the calls in covey_models.h.
 *
 * An entry point checks its arguments (api/model.h), and hands over a *body*: a function that does the call as a row of
 * steps, with the functions below. The frame runs it at once, or for a request on a thread of its own with a copy of
 * the arguments. So a body is plain blocking code, knows nothing of requests, and never calls covey.h's collectives.
 *
 * Fused: on the GPUs of one host, the one step is a kernel written as a call of the device API.
 * Composed: elsewhere, the steps are collectives with local work between them. All ranks take the same collectives in
 * the same order, at least one, and each carries the call's signature. On host memory a step has ended when it returns.
 * On GPU memory it is queued on run->stream, perhaps in a capture, so the body never sees the data.
 *
 * Any error that a body returns fails the communicator, and the call's outputs on the GPU are then marked with NaN.
 */
#ifndef COVEY_MODEL_MODEL_H
#define COVEY_MODEL_MODEL_H

#include "base/error.h"
#include "collective/gpu.h"
#include "collective/gpu_catalogue.h"

/* ---- A call ---------------------------------------------------------------------------------------------------- */

/* What all ranks must pass alike. For each verb, a table in comm/signature.c names the numbers in mismatch errors. */
typedef struct covey_model_terms {
    covey_type type;
    uint64_t count; /* the flight recorder and profilers show it too */
    uint32_t width;
    uint16_t number;
    uint8_t detail; /* a second type, or a small number */
    uint64_t hash;  /* of all else, by covey_hash_add */
} covey_model_terms;

typedef struct covey_model_output {
    void *memory;
    uint64_t bytes;
    covey_type type;
} covey_model_output;

#define COVEY_MODEL_OUTPUTS 3

typedef struct covey_model_run covey_model_run;
typedef covey_status (*covey_model_body)(covey_model_run *run, const void *arguments);

typedef struct covey_model_call {
    covey_model_terms terms;
    uint64_t bytes; /* of this rank's data, for profilers */
    covey_model_body body;
    const void *arguments; /* one flat block, which may be moved, and so must not point into itself */
    size_t argument_bytes;
    /* What a composed call on the GPU fills with NaN if it fails. A fused kernel does that itself. */
    covey_model_output outputs[COVEY_MODEL_OUTPUTS];
} covey_model_call;

/* ---- What a body is told --------------------------------------------------------------------------------------- */

struct covey_model_run {
    covey_comm *comm;
    int rank, size;
    bool on_gpu;
    bool can_fuse; /* on GPU memory and one host; the same on all ranks */

    /* On GPU memory, where the context is current. Across hosts `gpu` is of this host's ranks. If it can fuse,
     * gpu->team is formed, and tells how ranks wait and how much staging there is (gpu_team.h). */
    covey_gpu *gpu;
    CUstream stream;

    /* The frame's own. */
    const covey_operation *operation;
    covey_gpu_turn turn;
    bool is_deferred, is_composed, holds_scratch;
    int steps;
    CUfunction marker;
    const char *algorithm;
};

/* Names what the body chose, for covey_comm_last_algorithm and profilers. The name is static. By default it is "fused"
 * or "composed". */
static inline void covey_model_name_algorithm(covey_model_run *run, const char *name)
{
    run->algorithm = name;
}

/* ---- Scratch memory -------------------------------------------------------------------------------------------- */

enum {
    COVEY_MODEL_SLOTS = 8, /* 0 to 7 hold anything at the start of a call, since all calls share them */
    /* For fused kernels: the verb's own, which starts as zeroes, and is zeroes again after it has grown or the
     * communicator was suspended. It keeps what the last call left, such as counters, and costs a call nothing. */
    COVEY_MODEL_KEPT = COVEY_MODEL_SLOTS
};

/* At least `bytes` of the call's kind of memory, aligned to 256 bytes, that peers cannot reach. It is valid until the
 * body returns or asks for that slot again, and on the GPU for all that is queued or captured by then. The communicator
 * keeps it until it closes, so cut a large call into pieces. */
covey_status covey_model_scratch(covey_model_run *run, int slot, size_t bytes, void **memory);

/* ---- The fused step -------------------------------------------------------------------------------------------- */

/* The kernel has COVEY_KERNEL_THREADS threads, static shared memory only, and one parameter, a struct of at most 4 KiB
 * that starts with a covey_device_launch. kernels/large.cuh shows the shape. Ranks' grids may differ, so blocks that
 * meet agree on their number in the greetings. Where ranks do not spin (team->stepped), stages 0 to `last_stage` have a
 * launch each, and nothing may wait within one: a poll or an await finds only what earlier stages have sent, and
 * registers and shared memory are lost in between. A launch whose stage is past the call's real end does nothing. */
typedef struct covey_model_fusion {
    covey_builtin kernel;
    void *arguments; /* the frame fills in the launch */
    unsigned blocks; /* from covey_model_blocks */
    unsigned last_stage;
    bool stages_differ; /* between ranks, so that stepped ones meet on the host and take the greatest */
} covey_model_fusion;

/* As many of `useful` blocks as the budget allows, and at least 1. Where kernels wait, they are all resident. */
unsigned covey_model_blocks(const covey_model_run *run, uint64_t useful);

/* A body may also fuse several times, or between other steps. */
covey_status covey_model_fuse(covey_model_run *run, const covey_model_fusion *fusion);

/* ---- Composed steps -------------------------------------------------------------------------------------------- */

/* A collective, with the arguments and the rules of its function in covey.h, which are trusted. */
typedef struct covey_model_step {
    covey_verb verb; /* all-reduce, reduce-scatter, all-gather, all-to-all or barrier */
    const void *input;
    void *output;
    covey_type type;
    covey_op op;
    uint64_t scalar; /* for COVEY_PREMUL_SUM: one element, in the low bytes */
    uint64_t count;
    const uint64_t *counts, *recv_counts; /* for the uneven forms, in place of `count`; read before it returns */
    covey_chore *chore;                   /* NULL on GPU memory. The caller finishes whatever is left of it */
    struct covey_script *script; /* with a barrier on host memory across hosts: see collective/cluster_script.h */
} covey_model_step;

covey_status covey_model_collective(covey_model_run *run, const covey_model_step *wanted);

/* Queues a kernel that waits for nobody. It has COVEY_KERNEL_THREADS threads and one parameter, and gets as many of
 * `useful` blocks as the budget allows, so it strides over its work. With 0 there is no launch. */
covey_status covey_model_launch(covey_model_run *run, covey_builtin kernel, uint64_t useful, void *arguments);

/* A 64-bit word in pinned memory, which is not 0 once the communicator has failed. A collective may then have left
 * anything, so a kernel that takes offsets from its result reads this first, or checks their bounds. */
CUdeviceptr covey_model_failure_word(const covey_model_run *run);

/* Within the call's kind of memory. */
covey_status covey_model_copy(covey_model_run *run, void *to, const void *from, size_t bytes);

#endif
