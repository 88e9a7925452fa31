/* Collectives on GPU memory across hosts: the side that queues them (cluster_gpu_calls.c), and the proxy's side
 * (cluster_gpu_steps.c).
 *
 * The stream writes the call's address to `begun`. For each chunk it runs the stages before, copies the source to the
 * chunk's slot, and sets `filled`. The proxy takes the chunk's steps and opens the slot's latch, and the stream copies
 * the result back and runs the stages after. The stream is several chunks ahead, so copies overlap the network. It
 * fills a slot again only after it has emptied it, and begins a call only after the last latch of the one before. */
#ifndef COVEY_COLLECTIVE_CLUSTER_GPU_CALLS_H
#define COVEY_COLLECTIVE_CLUSTER_GPU_CALLS_H

#include "collective/cluster_gpu_proxy.h"
#include "collective/cluster_run.h"

typedef struct covey_proxy_call {
    struct covey_proxy_call *next;
    covey_operation *copy;
    covey_operation travelling; /* the call as the stages and steps see it */
    covey_signature signature;
    covey_arithmetic arithmetic;
    covey_schedule schedule;
    bool is_captured, is_escorted;

    /* A slot holds a source, a result and scratch, in that order. */
    char *slots;
    uint64_t slot_bytes, result_offset, scratch_offset;

    /* For an escort, in the place of the latches: how many times the proxy has finished with each slot. */
    _Atomic uint32_t returns[COVEY_PROXY_DEPTH];
    _Atomic bool is_over; /* the proxy will not touch it again */
} covey_proxy_call;

typedef struct covey_proxy_calls {
    /* Of the thread that queues. */
    covey_gpu_lane lane;
    covey_proxy_call *first, **end; /* the uncaptured ones, in order */
    covey_proxy_call *captured;
    covey_chunk chunks[COVEY_PROXY_DEPTH];
    struct covey_proxy_store *pinned, *work; /* the newest first */

    /* The proxy's. */
    covey_proxy_call *current;
    uint64_t number, started, finished; /* the last two count its chunks */
    uint64_t moved_at, inspected_at;
    struct covey_proxy_slot {
        bool is_busy;
        covey_chunk chunk;
        covey_run run;
    } slots[COVEY_PROXY_DEPTH];
} covey_proxy_calls;

/* With the context current. Close also follows a failed open. */
covey_status covey_proxy_calls_open(covey_proxy *proxy);
void covey_proxy_calls_close(covey_proxy *proxy);

/* Does all that can fail without harm to the communicator. It passes over messages. */
covey_status covey_proxy_calls_prepare(covey_proxy *proxy, const covey_operation *batch, int count);

/* A covey_gpu_queuer. A failure is the communicator's. */
covey_status covey_proxy_calls_queue(covey_comm *comm, const covey_operation *batch, int count,
                                     const covey_gpu_turn *start);

/* The proxy's turn. It sets `*moved` if it did anything. */
covey_status covey_proxy_calls_poll(covey_proxy *proxy, covey_exchange *exchange, bool *moved);

#endif
