/* The progress thread, for messages whose kernel must not wait. It launches the pausing form again and again on one
 * stream of its own, with all messages whose input is ready, so none waits behind another in a hardware queue. */
#ifndef COVEY_COLLECTIVE_GPU_MESSAGE_PROGRESS_H
#define COVEY_COLLECTIVE_GPU_MESSAGE_PROGRESS_H

#include "collective/gpu_message_link.h"

/* What the thread knew after its last launch. Each pair has a bit for each peer, for sends and then for receives. */
typedef struct covey_gpu_progress_view {
    uint64_t launches, moves;
    uint64_t unmatched[2]; /* links with a message that the user waits for, and that has not met its match */
    uint64_t unready[2];   /* links with a message that was not in the launch */
} covey_gpu_progress_view;

/* The thread starts with the first message. Close also follows a failed open. */
covey_status covey_gpu_progress_open(covey_gpu *gpu);
void covey_gpu_progress_close(covey_gpu *gpu);

/* Adds a part to the request. `is_blocking` says that the user waits for it before doing anything else. */
covey_status covey_gpu_progress_submit(covey_gpu *gpu, const covey_operation *messages, int count, bool is_blocking,
                                       covey_request *request);

/* Waits until no message is pending. It stays even after a failure, until the thread has let go of the buffers. */
covey_status covey_gpu_progress_drain(covey_gpu *gpu);

/* Any thread may call these. */
bool covey_gpu_progress_is_idle(const covey_gpu *gpu);
covey_gpu_progress_view covey_gpu_progress_look(const covey_gpu *gpu);

#endif
