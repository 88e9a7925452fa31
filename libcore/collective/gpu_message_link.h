/* A rank's links, each one direction between it and a peer, and the memory that their kernels keep state in. */
#ifndef COVEY_COLLECTIVE_GPU_MESSAGE_LINK_H
#define COVEY_COLLECTIVE_GPU_MESSAGE_LINK_H

#include "collective/gpu.h"
#include "collective/operation.h"
#include "kernels/messages_arguments.h"

#define COVEY_GPU_LINKS (2 * COVEY_GPU_MAX_RANKS) /* sends to each peer, and then receives from each */

/* Memory that stays until the rank closes, because a graph may refer to it. */
typedef struct covey_gpu_scratch {
    CUdeviceptr on_device;
    void *on_host; /* set if it is pinned */
    size_t bytes;
} covey_gpu_scratch;

typedef struct covey_gpu_link {
    /* Fixed once `is_connected` is set. */
    _Atomic bool is_connected;
    covey_message_link facts;
    CUdeviceptr leavers;  /* of the launches whose first link this is */
    unsigned max_stripes; /* the same at both ends */

    _Atomic uint64_t ticket;   /* of the last uncaptured call in the lane that used it */
    _Atomic unsigned pending;  /* messages that the progress thread has */
    _Atomic bool is_in_graphs; /* some capture has used it */

    /* The caller's own. */
    covey_gpu_scratch scratch; /* the cells and the table of the calls whose first link this is */
    uint64_t capture;          /* 1 more than the id of the capture that `captured` was last recorded in */
    CUevent captured;
    CUstream side; /* for captured requests */
} covey_gpu_link;

struct covey_gpu_messages {
    covey_gpu_lane lane;
    covey_gpu_link links[COVEY_GPU_LINKS];
    _Atomic(covey_message_note *) notes; /* one for each link; NULL until the first message */
    CUdeviceptr notes_on_device;
    _Atomic bool has_forked; /* a request has been captured, so kernels may wait outside the lane */
    _Atomic bool is_blocked; /* the user waits on the host for all pending messages, or for `blocking` ones */
    CUstream beside[2];      /* for calls that stay on streams, outside captures and in them */
    struct covey_gpu_progress *progress;
    struct covey_gpu_message_watch *watch;

    pthread_mutex_t lock; /* held while connecting, and guards the slabs */
    struct covey_gpu_slab *slabs;
};

static inline int covey_gpu_link_of(const covey_operation *message)
{
    return (message->verb == COVEY_VERB_RECV ? COVEY_GPU_MAX_RANKS : 0) + message->root;
}

static inline uint64_t covey_gpu_message_bytes(const covey_operation *message)
{
    return message->verb == COVEY_VERB_RECV ? message->output_bytes : message->input_bytes;
}

/* The most that a message to or from `peer` may have to go as lines. Until the peer has a GPU, it may be too low. */
size_t covey_gpu_link_small_bytes(const covey_gpu *gpu, int peer);

/* Any thread may call these, with the context current. */

/* COVEY_IN_PROGRESS means that the peer has no GPU yet. Quick after the first success. */
covey_status covey_gpu_link_connect(covey_gpu *gpu, int link);

/* Replaces the scratch if it is too small. It does not keep what it held. */
covey_status covey_gpu_scratch_reserve(covey_gpu *gpu, covey_gpu_scratch *scratch, size_t bytes, bool pinned);

void covey_gpu_links_close(covey_gpu *gpu);

#endif
