/* Rendezvous: how ranks that know nothing of each other come to share one piece of memory. */
#ifndef COVEY_BOOTSTRAP_BOOTSTRAP_H
#define COVEY_BOOTSTRAP_BOOTSTRAP_H

#include "base/settings.h"
#include "covey.h"

#define COVEY_BOOTSTRAP_MAX_RANKS 1024 /* on one host */
#define COVEY_CLUSTER_MAX_RANKS 16384

/* Where to meet. Plain data, made without waiting for a peer, but in a callback or a launcher's exchange. */
typedef struct covey_rendezvous {
    int rank;
    int size;
    uint8_t place[768]; /* private to bootstrap/ */
} covey_rendezvous;

/* What ends the wait for a launcher to pass rank 0's whereabouts round. */
typedef struct covey_launcher_wait {
    uint64_t deadline;
    int (*interrupt)(void *context); /* as in covey_config */
    void *context;
} covey_launcher_wait;

/* What the innermost launcher calls this process. Plain data with no padding. */
typedef struct covey_badge {
    uint64_t job; /* equal in all of its processes, and no secret; 0 if there is no launcher */
    int32_t rank, size;
} covey_badge;

covey_badge covey_environment_badge(void);

/* The first is for ranks on this host, and never leads to a port. The second also says how other hosts reach this one.
 */
covey_status covey_bootstrap_unique_id(covey_unique_id *id);
covey_status covey_bootstrap_public_id(covey_unique_id *id);
covey_status covey_bootstrap_brokered_id(covey_unique_id *id); /* see broker.h */

covey_status covey_rendezvous_from_id(const covey_unique_id *id, int rank, int size, covey_rendezvous *rendezvous);
covey_status covey_rendezvous_from_address(const char *address, int rank, int size, covey_rendezvous *rendezvous);
covey_status covey_rendezvous_from_environment(const covey_launcher_wait *wait, covey_rendezvous *rendezvous);
covey_status covey_rendezvous_from_callback(covey_all_gather_callback all_gather, void *context, int rank, int size,
                                            covey_rendezvous *rendezvous);

typedef struct covey_join {
    const covey_settings *settings;
    uint64_t timeout;    /* nanoseconds */
    size_t shared_bytes; /* the size of the memory; all ranks compute the same from rendezvous.size */
    const int *names;    /* if set, the rank that errors give for each; ascending */
    /* Polled at least every 50 ms. Any status but COVEY_OK, with the thread's error set, ends the join. */
    covey_status (*poll)(void *context);
    /* Both or neither are set. They close the gap in which nothing else would show a rank's death: each rank keeps its
     * connection until `settle` has returned. Rank 0 settles first, and then calls `released` as each connection ends,
     * for whatever reason; only `poll` bounds that wait. The descriptor stays the join's. */
    covey_status (*settle)(void *context, int descriptor);
    covey_status (*released)(void *context, int rank);
    void *context;
} covey_join;

/* Returns once all ranks have arrived and agree on size, version and the agreed settings, with an adopted descriptor
 * of the same zeroed shared memory on each. Otherwise it fails on all that arrived, naming the ranks at fault.
 * Either way, no socket or thread of it remains. */
covey_status covey_bootstrap_join(const covey_rendezvous *rendezvous, const covey_join *join, int *descriptor);

/* For a creation that fails after its join succeeded: as with a failed join, the next one may take its place. */
void covey_rendezvous_abandon(const covey_rendezvous *rendezvous);

#endif
