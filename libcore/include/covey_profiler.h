/* Covey's events, for profilers. Traces and NVTX ranges are made from the same ones.
 *
 * This header is a stable C ABI. A struct starts with its own size, and later releases only append fields, kinds and
 * flags. Times are nanoseconds of the host's CLOCK_MONOTONIC.
 */
#ifndef COVEY_PROFILER_H
#define COVEY_PROFILER_H

#include "covey.h"

#ifdef __cplusplus
extern "C" {
#endif

/* One rank of a communicator. It does not change, and lies at one address until the rank's last event. */
typedef struct covey_profiler_comm {
    size_t size;
    uint64_t handle; /* from 1, and unique in this process */
    uint64_t id;     /* random, and the same on all its ranks */
    uint64_t job_id;
    uint64_t old_id; /* of the communicator that it was split, shrunk or grown from, or 0 */
    const char *name;
    const char *transport; /* between hosts; "" on one host */
    int32_t rank, rank_count;
    const int32_t *job_ranks; /* one for each rank */
    const int32_t *hosts;     /* likewise, as covey_comm_host_of gives them */
} covey_profiler_comm;

/* Stores what the events of a communicator point to, by which a profiler can tell them from others'. It is valid as
 * long as the handle. Until a creation has succeeded, this gives COVEY_ERROR_STATE. Any thread may call it. */
covey_status covey_profiler_comm_of(const covey_comm *comm, const covey_profiler_comm **seen);

typedef enum covey_profiler_flag {
    COVEY_PROFILER_GPU = 1,      /* on GPU memory */
    COVEY_PROFILER_REQUEST = 2,  /* it, or its group, gives a request */
    COVEY_PROFILER_CAPTURED = 4, /* a graph captured it, so it runs only in replays; known at its end */
    COVEY_PROFILER_TIMED = 8,    /* the GPU reports its times, each time that it runs; known at its end */
    COVEY_PROFILER_REPLAY = 16   /* with GPU times: a graph ran it */
} covey_profiler_flag;

/* A collective, a message, a one-sided call or a launch of the caller's kernel, which has passed its checks. */
typedef struct covey_profiler_call {
    size_t size;
    uint64_t id; /* from 1, and unique in this process among calls and groups */
    /* A collective's number, from 1 on each kind of memory, and the same on all ranks. Otherwise 0. */
    uint64_t sequence;
    uint64_t group;   /* its group's id, or 0 */
    const char *name; /* static: "all_reduce", "send", "window_put", "kernel" and so on */
    const char *tag;  /* see covey_trace_set_tag; "" for none */
    const char *op;   /* a reduction's op, or a kernel's name; otherwise "" */
    uint64_t count;   /* as passed; 0 if uneven */
    /* Of the larger buffer, on the rank where that is largest; for an all-to-all, on this rank. */
    uint64_t bytes;
    /* One for each rank if the call is uneven, and else NULL. Only an all-to-all has the second. */
    const uint64_t *counts, *recv_counts;
    int64_t message_tag;
    void *stream;
    int32_t type;   /* a covey_type, or COVEY_TYPE_NONE */
    int32_t peer;   /* or root; -1 if it has neither */
    int32_t thread; /* the kernel's id of the thread that made it */
    uint32_t flags; /* covey_profiler_flag bits */
    uint64_t begin;

    /* Known at its end. The strings are static, and "" if there is nothing to say. */
    const char *algorithm, *protocol;
    uint64_t launch; /* if it is timed: the id of the call whose GPU times cover it, which is its own or its group's */
    int32_t device;  /* a CUDA ordinal, or COVEY_DEVICE_HOST; COVEY_DEVICE_AUTO while the rank has no GPU */
    int32_t reserved;
} covey_profiler_call;

typedef enum covey_profiler_event_kind {
    /* A profiler that is added later hears of the communicators that are open by then. */
    COVEY_EVENT_COMM_CREATED = 1,
    COVEY_EVENT_COMM_FAILED = 2, /* once, soon after the failure, and before the communicator is closed */
    COVEY_EVENT_COMM_CLOSED = 4,
    COVEY_EVENT_CALL_BEGIN = 8,   /* on the calling thread; in a group, when its end runs the calls */
    COVEY_EVENT_CALL_RETURN = 16, /* on that thread, before a call with a request returns */
    /* The host's part is over: work on host memory is done, and work on the GPU is queued or done. It comes on the
     * calling thread, unless the call has a request or a group. */
    COVEY_EVENT_CALL_END = 32,
    /* Some milliseconds after the GPU has run a call. It may come before the call's end. */
    COVEY_EVENT_GPU_TIMES = 64,
    COVEY_EVENT_GROUP_BEGIN = 128, /* on the calling thread, around all that the outermost covey_group_end does */
    COVEY_EVENT_GROUP_END = 256,
    COVEY_EVENT_ALL = 511
} covey_profiler_event_kind;

/* What an event points to is valid only during the callback, unless its comment says more. */
typedef struct covey_profiler_event {
    size_t size;
    uint32_t kind; /* a covey_profiler_event_kind */
    /* A covey_status: of a failure, a call or a group. A kernel that gave up has COVEY_ERROR_ABORTED, for any cause. */
    int32_t status;
    uint64_t time; /* with GPU times, the end */
    /* The call's or the group's. With GPU times it is 0 if a graph replays a collective that was captured while no
     * profiler listened, and `call` then has what the GPU knows of it: the name, op, count, bytes, type and peer. */
    uint64_t id;
    const covey_profiler_comm *comm; /* NULL for a group */
    /* For the events of a call. A group's has only the id, name, tag, thread, flags and begin. Otherwise NULL. */
    const covey_profiler_call *call;

    /* With GPU times. They are moved to the host's clock, to within `gpu_error`; their difference is the GPU's own.
     * For a message that one of Covey's threads moves, they are when that thread saw it begin and end there. */
    uint64_t gpu_begin, gpu_error;
    /* A collective's number on one host, in which replays count: from 1, and the same on all ranks. Otherwise 0. */
    uint64_t gpu_sequence;
    uint64_t gpu_lost; /* how many runs before this one were overwritten before they were read */
    uint32_t flags;    /* covey_profiler_flag bits */

    /* With a failure. */
    int32_t blamed_count;
    const int32_t *blamed; /* ranks */
    const char *message;

    /* With the events of a call or a group: a word for this profiler to keep something in, from the begin to the end.
     * It starts with any value. */
    uint64_t *scratch;
} covey_profiler_event;

/* `on_event` runs on the threads that call Covey and on Covey's own, on several at once, but never on the one that
 * watches for faults. Calls wait for it, so it should be brief. Of Covey it may call only the functions that name or
 * measure a type, an op or a status. A profiler hears of a call's return or end only if it was there at its begin. */
typedef struct covey_profiler {
    size_t size;
    uint64_t mask; /* the covey_profiler_event_kind bits that it wants */
    void (*on_event)(const covey_profiler_event *event, void *context);
    void *context;
} covey_profiler;

#ifdef __cplusplus
}
#endif

#endif
