/* Messages on GPU memory to and from other hosts, as the callers' side (cluster_gpu_messages.c) and the proxy's side
 * (cluster_gpu_parcels.c) both see them. */
#ifndef COVEY_COLLECTIVE_CLUSTER_GPU_LETTERS_H
#define COVEY_COLLECTIVE_CLUSTER_GPU_LETTERS_H

#include "base/worker.h"
#include "collective/cluster_gpu_proxy.h"
#include "comm/request.h"

#define COVEY_LETTER_CHUNK ((uint64_t)512 << 10)
#define COVEY_LETTER_MOVER 1 /* the owner of the orders that Covey's thread serves; any other is a desk's address */

/* One send or receive. */
typedef struct covey_letter {
    const covey_operation *operation;
    struct covey_bundle *bundle;
    uint32_t turn; /* among its link's, unless it is captured */

    /* The proxy's, for one run. */
    struct covey_letter_run {
        bool has_started, is_finished, awaits_credit;
        struct {
            uint64_t bytes, id;
        } heading;
        covey_parcel parcel, credit;
        uint64_t taken, moved; /* bytes that have been given a berth, and that have left it again */
        int berths;
    } run;
} covey_letter;

typedef enum covey_bundle_kind {
    COVEY_BUNDLE_ORDERED,  /* a stream waits for it; the proxy frees it */
    COVEY_BUNDLE_CAPTURED, /* it stays until the communicator closes */
    COVEY_BUNDLE_MOVED     /* Covey's thread launches its copies, finishes its part and frees it */
} covey_bundle_kind;

/* Letters that begin together. */
typedef struct covey_bundle {
    struct covey_bundle *next;
    covey_bundle_kind kind;
    covey_ferry_desk *desk;
    covey_part *part;
    covey_operation *batch;
    int count;
    unsigned blocks;
    uint64_t chunks;
    uint64_t stamp_id; /* of a moved one that profilers follow */

    bool is_running, is_over;
    int unfinished;
    uint64_t began_at, moved_at, inspected_at;
    uint64_t episode; /* tells this run from every other bundle's */
    covey_letter letters[];
} covey_bundle;

/* A chunk's place where the transport reaches it. Each has the order of its index; the first half is for sends. */
typedef struct covey_berth {
    covey_letter *letter; /* NULL if it is free */
    uint64_t offset, bytes;
    bool is_copying;
    covey_parcel parcel, credit;
} covey_berth;

enum { COVEY_AWAITS_NO_BUNDLE, COVEY_AWAITS_LAST_BUNDLE, COVEY_AWAITS_ALL_BUNDLES };

typedef struct covey_proxy_messages {
    covey_block pinned_berths, gpu_berths; /* the second with GPUDirect only */
    covey_worker *mover;
    CUstream mover_stream;
    _Atomic uint32_t mover_bell;
    _Atomic uint64_t progress;
    _Atomic int awaited; /* by the user's thread */

    /* The caller's: streams for branches. Within a capture each is used once. */
    CUstream beside, *branches;
    int branch_count, branches_used;
    uint64_t branch_capture;
    covey_gpu_lane lane; /* open only where replays are ordered */

    pthread_mutex_t lock;       /* guards the rest */
    covey_bundle *first, **end; /* in call order */
    const covey_bundle *newest; /* the latest to be called; it may be gone */
    int pending, moving;        /* bundles that are not captured, and those of them that are the mover's */
    bool is_mover_running;
    uint64_t longest_timeout;
    struct covey_letter_link {
        uint32_t called, started;
    } *links; /* two for each peer */
    uint64_t last_id, last_episode, searched_at;
    covey_berth berths[COVEY_FERRY_ORDERS];
    int free_count;
    uint16_t free_desks[COVEY_PROXY_DESKS];
} covey_proxy_messages;

static inline uint64_t covey_letter_bytes(const covey_operation *message)
{
    return message->input_bytes + message->output_bytes;
}

static inline struct covey_letter_link *covey_letter_link(const covey_proxy_messages *self,
                                                          const covey_operation *message)
{
    return &self->links[2 * message->root + (message->verb == COVEY_VERB_RECV)];
}

/* With the lock held: takes the bundle that `link` points to off the list, and frees it and its desk. */
void covey_bundle_remove(covey_proxy *proxy, covey_bundle **link);

/* With the lock held, after a pass. Gives COVEY_ERROR_DEADLOCK. */
covey_status covey_proxy_find_cycle(const covey_proxy *proxy, const covey_exchange *exchange, uint64_t now);

void covey_mover_ring(covey_proxy_messages *self);

#endif
