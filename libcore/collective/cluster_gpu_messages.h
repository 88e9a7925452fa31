/* Sends and receives on GPU memory whose peers are on other hosts. */
#ifndef COVEY_COLLECTIVE_CLUSTER_GPU_MESSAGES_H
#define COVEY_COLLECTIVE_CLUSTER_GPU_MESSAGES_H

#include "collective/cluster_gpu_proxy.h"

struct covey_bundle;

/* With the context current. Close also follows a failed open. */
covey_status covey_proxy_messages_open(covey_proxy *proxy);
void covey_proxy_messages_close(covey_proxy *proxy);

/* Adds parts to the request. `start` describes the first message's stream. */
covey_status covey_proxy_messages_submit(covey_proxy *proxy, const covey_operation *batch, int count,
                                         const covey_gpu_turn *start, covey_request *request);

/* A batch that is ordered on the turn's stream, from begin to end. With `branches`, it runs beside whatever is queued
 * there in between; without, nothing may be. End follows only a successful begin. */
typedef struct covey_voyage {
    struct covey_bundle *bundle;
    CUstream branch;
    bool has_pauses, is_in_lane;
    bool is_brief; /* one launch, which end queues, does it all */
} covey_voyage;

covey_status covey_proxy_messages_begin(covey_proxy *proxy, const covey_operation *batch, int count,
                                        const covey_gpu_turn *turn, bool branches, covey_voyage *voyage);
covey_status covey_proxy_messages_end(covey_proxy *proxy, const covey_voyage *voyage, const covey_gpu_turn *turn);

/* Waits for all but replays. After a failure it waits a few seconds at most. */
covey_status covey_proxy_messages_drain(covey_proxy *proxy);
bool covey_proxy_messages_are_idle(covey_proxy *proxy);

/* The proxy's turn. It sets `*moved` if it did anything. */
covey_status covey_proxy_messages_poll(covey_proxy *proxy, covey_exchange *exchange, bool *moved);

/* As covey_request_order. If `has_bundle`, that blocks until the latest messages are done, which the proxy is told. */
covey_status covey_proxy_messages_order(covey_proxy *proxy, covey_request *request, bool has_bundle, CUstream stream);

#endif
