/* One checked one-sided call, as api/ hands it to the host's loads and stores, to the relay, or to the GPU engine. */
#ifndef COVEY_COLLECTIVE_ONE_SIDED_H
#define COVEY_COLLECTIVE_ONE_SIDED_H

#include "comm/comm.h"

typedef enum covey_one_sided_verb {
    COVEY_ONE_SIDED_PUT,
    COVEY_ONE_SIDED_GET,
    COVEY_ONE_SIDED_SIGNAL,
    COVEY_ONE_SIDED_PUT_SIGNAL,
    COVEY_ONE_SIDED_WAIT,
    COVEY_ONE_SIDED_ATOMIC_ADD,
    COVEY_ONE_SIDED_FLUSH
} covey_one_sided_verb;

/* Fields that a verb lacks are 0. Only a put with a signal has no bytes; other empty calls end in api/. */
typedef struct covey_one_sided {
    covey_one_sided_verb verb;
    const char *name; /* for errors: "window_put" */
    covey_window *window;
    int peer; /* this rank, for a wait or a flush */
    size_t offset, bytes;
    /* The local buffers overlap neither each other nor the range in the window. */
    const void *input;
    void *output; /* of a get; an addition's `before`, or NULL */
    covey_type type;
    int index;
    uint64_t value; /* of a signal; or, in the low bytes, the one element of an addition on a GPU with no `input` */
    covey_signal_op op;
    uint64_t timeout; /* nanoseconds or COVEY_NEVER, with the default applied */
    int max_blocks;   /* with the communicator's applied; 0 lets the engine choose */
    void *stream;
    bool no_capture, in_order;
    struct covey_remark *remark; /* NULL unless profilers follow the call */
} covey_one_sided;

/* On a host window: a wait, or any call whose peer loads and stores reach. A flush covers only those peers. */
covey_status covey_host_one_sided(covey_comm *comm, const covey_one_sided *call);

/* Adds `bytes` of elements to host memory, each atomically. All three are aligned to `type`; `before` may be NULL. */
void covey_host_atomic_add(void *target, const void *input, void *before, size_t bytes, covey_type type);

#endif
