/* Turns messages into what their kernel reads, and launches it. */
#ifndef COVEY_COLLECTIVE_GPU_MESSAGE_PLAN_H
#define COVEY_COLLECTIVE_GPU_MESSAGE_PLAN_H

#include "collective/gpu_message_link.h"

/* A message on its way into a plan. */
typedef struct covey_gpu_entry {
    const covey_operation *operation;
    CUdeviceptr cells; /* COVEY_MESSAGE_MAX_STRIPES bytes that outlive the launch, or 0 to use the plan's scratch */
    bool is_fresh;
    uint64_t reference; /* set by the first plan, and kept even if the buffer is registered meanwhile */
    unsigned place;     /* set by the plan: where it lies among the launch's messages */
} covey_gpu_entry;

typedef struct covey_gpu_message_plan {
    covey_messages_arguments arguments;
    covey_word *long_list; /* NULL if the list fits the arguments */
    size_t words;          /* of the list */
    covey_message_link *links;
    unsigned widest;    /* the most blocks that are of use */
    unsigned exchanges; /* how often it may have to wait for peers that take turns with this rank; 0 if none does */
    bool is_quick;      /* if all its messages are fresh, it may take the short cut, which rings no bell */
    int max_blocks;
    uint64_t timeout; /* the longest */
    const char *algorithm;
} covey_gpu_message_plan;

/* The entries' links are connected. `scratch` must be this plan's alone while its launches run. Release the plan even
 * if this fails. */
covey_status covey_gpu_message_plan_make(covey_gpu *gpu, covey_gpu_entry *entries, int count,
                                         covey_gpu_scratch *scratch, covey_gpu_message_plan *plan);
void covey_gpu_message_plan_release(covey_gpu_message_plan *plan);

/* For a launch outside the lane: the other end of a message to this rank itself may be in a call that has paused. */
void covey_gpu_message_plan_ring_own_bell(const covey_gpu *gpu, covey_gpu_message_plan *plan);

/* Queues the launches that carry a long list to the GPU. They must come before the others. */
covey_status covey_gpu_message_plan_post(covey_gpu *gpu, const covey_gpu_message_plan *plan,
                                         const covey_gpu_turn *turn);

/* How many ranks may need their blocks on this GPU at once. */
int covey_gpu_message_sharers(const covey_gpu *gpu);

/* `sharers` is as for covey_gpu_block_budget. */
covey_status covey_gpu_message_plan_launch(covey_gpu *gpu, covey_gpu_message_plan *plan, int sharers,
                                           const covey_gpu_turn *turn, CUevent started);

/* Queues a launch that marks a receive as failed. It needs no link, and keeps the thread's error. */
void covey_gpu_message_abandon(covey_gpu *gpu, const covey_operation *message, const covey_gpu_turn *turn);

#endif
