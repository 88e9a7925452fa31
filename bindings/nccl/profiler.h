/* Tells NCCL's profiler plugin of communicators and calls. */
#ifndef COVEY_NCCL_PROFILER_H
#define COVEY_NCCL_PROFILER_H

#include "call.h"

/* Once the core is ready, and before its first call. It sets comm->plugins if the plugin follows the communicator. */
void nccl_profiler_open(ncclComm_t comm);

/* After covey_comm_close, which delivers the last GPU times. It does nothing if there is nothing to close. */
void nccl_profiler_close(ncclComm_t comm);

/* The event of a thread's group. It starts as zeroes. */
typedef struct nccl_group_event {
    uint64_t owner; /* names the communicator of its first call, once there is one that the plugin follows */
    void *handle;
} nccl_group_event;

/* For a call whose communicator has `plugins`, as the program makes it, inside `depth` groups. */
void nccl_profiler_note_call(nccl_call *call, nccl_group_event *group, int depth);

/* For a group with an owner: as its outermost end begins, and before that returns. */
void nccl_profiler_note_end(const nccl_group_event *group);
void nccl_profiler_note_return(const nccl_group_event *group);

/* Names the calls that this thread is about to give to the core; afterwards, none. */
void nccl_profiler_follow(nccl_call *calls, size_t count);

#endif
