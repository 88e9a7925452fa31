/* Queues a kernel that is not a built-in collective or message: one of the caller's, or a one-sided call's.
 *
 * Threads that share a context need care with a kernel that waits. Whatever waits for the context, such as freeing
 * memory, would wait for that kernel, so they launch together if they can. And on a stream that they share, one's
 * kernel would hold up the other's, so there each runs on a stream of Covey's, and the launch returns when it has
 * ended. */
#ifndef COVEY_COLLECTIVE_GPU_LAUNCH_H
#define COVEY_COLLECTIVE_GPU_LAUNCH_H

#include "collective/gpu.h"

#define COVEY_GPU_LAUNCH_MAX_COMMS 16

typedef struct covey_gpu_order {
    const char *name; /* for errors */
    const covey_cuda_device *device;
    CUfunction function;
    void **parameters;
    unsigned grid[3], block[3], shared_bytes;
    CUstream stream;
    bool early;
    bool no_capture;
    bool in_order; /* after the first rank's marked launches on other streams */
    bool waits;    /* for peers */
    bool alone;    /* the other threads of its context have no launch that goes with it */
    /* The ranks for which it counts as a call. Each has `device`, has its team, and comes once. */
    covey_gpu *gpus[COVEY_GPU_LAUNCH_MAX_COMMS];
    int gpu_count;
    uint64_t timeout; /* 0 for each communicator's own */
    /* Set if it is a numbered call of that one among them. `call` is the parameter, which the launch fills in. */
    covey_gpu *caller;
    union {
        covey_device_launch parameter;
        covey_launch_layout layout;
    } call;
    covey_signature signature;
    struct covey_remark *remark;     /* NULL unless profilers follow it */
    struct covey_stamp_order *stamp; /* NULL, or a place in the parameters, which the launch fills in */
    bool is_followed;                /* by another launch of the same call */
    bool captured;                   /* set by the launch */
} covey_gpu_order;

covey_status covey_gpu_launch_order(covey_gpu_order *order);

/* Before a rank's first launch. It may wait until every rank has its GPU. */
covey_status covey_gpu_launch_prepare(covey_gpu *gpu, bool waits);

/* After prepare: how many ranks, this one too, run kernels on its GPU at the same time. */
int covey_gpu_launch_rivals(const covey_gpu *gpu);

/* Whether a kernel that waited on this stream would hold up the rank's peers. */
bool covey_gpu_launch_is_detoured(const covey_gpu *gpu, CUstream stream);

/* The parameter of a call that has one launch, once the lane has been entered. */
covey_launch_layout covey_gpu_describe_call(const covey_gpu *gpu, const covey_signature *signature,
                                            const covey_gpu_turn *turn, uint64_t timeout);

/* With the context current. */
void covey_gpu_launch_close(covey_gpu *gpu);

#endif
