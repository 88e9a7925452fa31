/* What the parts of GPU calls across hosts share, for one rank.
 *
 * Callers queue work on streams. The *proxy* is the engine's guest: it moves pinned memory over the network, and never
 * calls CUDA, so nothing that a user does in the context can hold it up. The two meet only in pinned words, which are
 * the same in every replay of a graph; whatever counts calls is the proxy's.
 *
 * A stream waits for a *latch*, a 64-bit word, to be non-zero. Its low half is set by the proxy and cleared by the
 * stream. Its high half is set by a failure, which so ends that wait and all later ones.
 *
 * Ranks that share a CUDA context may share a stream or a hardware queue, and one's load or free waits for the others'
 * work. Outside graphs they are *escorted*: a thread waits for the network, and queues only what can run at once. */
#ifndef COVEY_COLLECTIVE_CLUSTER_GPU_PROXY_H
#define COVEY_COLLECTIVE_CLUSTER_GPU_PROXY_H

#include "bootstrap/layout.h"
#include "collective/exchange.h"
#include "collective/gpu.h"
#include "kernels/ferry_arguments.h"

#define COVEY_PROXY_DEPTH 8    /* chunks of a collective that are under way, at most */
#define COVEY_PROXY_DESKS 8192 /* batches of messages that are pending or captured, at most */
#define COVEY_PROXY_INSPECTION (100 * COVEY_MILLISECOND)

typedef struct covey_proxy_page {
    covey_word begun; /* the address of the collective that a stream has reached; cleared by the proxy */
    struct {
        alignas(64) covey_word filled; /* set by the stream, cleared by the proxy */
        covey_word latch;
    } slots[COVEY_PROXY_DEPTH];
    alignas(64) covey_ferry_order orders[COVEY_FERRY_ORDERS];
    covey_ferry_desk desks[COVEY_PROXY_DESKS];
} covey_proxy_page;

/* Host memory that the GPU can reach. */
typedef struct covey_pinned {
    char *memory;
    CUdeviceptr on_device;
    size_t bytes;
} covey_pinned;

typedef struct covey_proxy {
    covey_comm *comm;
    const covey_layout *layout;
    int rank;
    covey_gpu *gpu;   /* the local communicator's */
    bool has_sibling; /* a rank of another, pretended, host is in this process */

    /* Set by the first call. */
    covey_pinned pinned;
    covey_proxy_page *page;
    CUevent handover; /* scratch, for the caller's thread */
    struct covey_proxy_calls *calls;
    struct covey_proxy_messages *messages;
    _Atomic bool is_ready;

    _Atomic int expected; /* calls that a stream will yet bring to the proxy, or has; a captured one counts for good */
    _Atomic int active;   /* those that it has brought */
    _Atomic uint64_t stirred_at;
    _Atomic bool has_released, has_dropped;
} covey_proxy;

covey_proxy *covey_proxy_of(const covey_comm *comm);

/* Zeroed. Unpinning waits for the context, and passes over what was never pinned. */
covey_status covey_proxy_pin(const covey_proxy *proxy, size_t bytes, covey_pinned *pinned);
void covey_proxy_unpin(const covey_proxy *proxy, covey_pinned *pinned);

static inline CUdeviceptr covey_proxy_on_device(const covey_proxy *proxy, const void *field)
{
    return proxy->pinned.on_device + (CUdeviceptr)((const char *)field - proxy->pinned.memory);
}

/* What the caller wrote before is visible to the work behind the stream's wait. */
static inline void covey_latch_open(covey_word *latch) /* NOLINT(readability-non-const-parameter) */
{
    __atomic_store_n((uint32_t *)latch, 1, __ATOMIC_RELEASE);
}

/* Has the stream wait for the latch, and close it again. */
covey_status covey_proxy_pass(const covey_proxy *proxy, CUstream stream, const covey_word *latch);
covey_status covey_proxy_write(const covey_proxy *proxy, CUstream stream, const covey_word *word, uint64_t value);

/* Tells the proxy to look out for one more call. If `waits`, no kernel is loaded until network_waits falls again. */
void covey_proxy_expect(covey_proxy *proxy, bool waits);

bool covey_proxy_is_escorted(const covey_proxy *proxy, const covey_gpu_turn *turn);

/* Fills in the addresses that every launch has. */
covey_status covey_proxy_launch(const covey_proxy *proxy, covey_ferry_arguments *arguments, unsigned blocks,
                                const covey_gpu_turn *turn);

/* Queues what marks the operations' outputs if the communicator has failed by then. */
covey_status covey_proxy_conclude(const covey_proxy *proxy, const covey_operation *batch, int count,
                                  const covey_gpu_turn *turn);

/* Makes a failed status the communicator's, and ends every wait. It passes COVEY_OK on. */
covey_status covey_proxy_fail(covey_proxy *proxy, covey_status status);

/* Ends every wait of this rank's streams and kernels. Safe from any thread, and it never calls CUDA. */
void covey_proxy_release(covey_proxy *proxy);

#endif
