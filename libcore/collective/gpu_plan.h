/* Chooses how the GPU runs a collective. Whatever ranks must agree on comes from facts that they all share. */
#ifndef COVEY_COLLECTIVE_GPU_PLAN_H
#define COVEY_COLLECTIVE_GPU_PLAN_H

#include "collective/gpu_kernels.h"
#include "collective/operation.h"
#include "kernels/collectives_arguments.h"

typedef struct covey_gpu_plan {
    covey_kernel_arguments arguments; /* all but `launch` */
    int operations;                   /* how many of the batch it covers */
    covey_builtin kernel;             /* for a custom op it tells only small from large */
    bool must_stage;                  /* whatever the buffers are */
    unsigned blocks;
    uint64_t timeout;
    const char *algorithm;
} covey_gpu_plan;

/* Plans the first of the collectives, and with it as many of the next as can share its launch. */
void covey_gpu_plan_make(const covey_gpu *gpu, const covey_operation *batch, int count, bool captured,
                         covey_gpu_plan *plan);

/* What a tuner can choose. */
typedef enum covey_gpu_algorithm { COVEY_GPU_ONE_HOP, COVEY_GPU_STAGED } covey_gpu_algorithm;

/* Up to how many bytes of a piece one hop is taken, and is possible, between ranks that reach each other's GPUs and do
 * not take turns. They are the same before and after the ranks have connected. */
void covey_gpu_plan_one_hop_limits(const covey_gpu *gpu, uint64_t *usual, uint64_t *most);

/* The kernel that a collective would get by itself. Until the ranks have connected, it is a guess. */
covey_builtin covey_gpu_plan_kernel(const covey_gpu *gpu, const covey_operation *operation);

/* The last stage that a stepped team's call can have. `longest` is the greatest of all ranks' arguments.longest. */
unsigned covey_gpu_plan_stages(const covey_gpu *gpu, const covey_gpu_plan *plan, uint64_t longest);

/* The most blocks that a kernel of this rank may have, given the caller's bound. `sharers` ranks need theirs on this
 * GPU at the same time; 0 means that the kernel waits for nobody. */
unsigned covey_gpu_block_budget(const covey_gpu *gpu, int sharers, int max_blocks);

/* That bound for a numbered call, which waits for its peers unless the team gives each stage a launch. */
unsigned covey_gpu_plan_budget(const covey_gpu *gpu, bool captured, int max_blocks);

/* Where each rank's piece starts, in bytes, and where the last ends. Returns the longest. `counts` may be NULL. */
uint64_t covey_gpu_offsets(const covey_operation *operation, const uint64_t *counts, int size, covey_word *offsets);

/* Stores the references to a collective's buffers, and returns its COVEY_KERNEL_*_EXPOSED bits. */
unsigned covey_gpu_expose(const covey_gpu *gpu, const covey_operation *operation, uint64_t *input, uint64_t *output);

#endif
