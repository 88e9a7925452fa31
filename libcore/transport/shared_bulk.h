/* Writes and reads between the ranks of one host, as pieces copied through rings, so that any memory can be exposed. */
#ifndef COVEY_TRANSPORT_SHARED_BULK_H
#define COVEY_TRANSPORT_SHARED_BULK_H

#include "transport/dialogue.h"
#include "transport/rings.h"

/* The caller opens the rings, sets up the ledger, and zeroes the rest. */
typedef struct covey_shared_bulk {
    covey_rings rings;
    covey_ledger ledger;
    struct covey_shared_peer **peers; /* by rank. The list and each entry are NULL until first use */
    bool has_left;
} covey_shared_bulk;

/* Fails if the peer is known to have gone. */
covey_status covey_shared_bulk_check(const covey_shared_bulk *self, int peer);

covey_status covey_shared_bulk_start(covey_shared_bulk *self, const covey_transfer *transfer, covey_protocol_kind kind);

/* Returns whether that lost a peer. */
bool covey_shared_bulk_conceal(covey_shared_bulk *self, const covey_key *key);

covey_status covey_shared_bulk_advance(covey_shared_bulk *self, bool *has_moved);
bool covey_shared_bulk_is_busy(const covey_shared_bulk *self);

/* Tells, once, the peers with which there was traffic here or in `frames`. */
void covey_shared_bulk_leave(covey_shared_bulk *self, const covey_rings *frames, covey_ring_ending ending);
void covey_shared_bulk_close(covey_shared_bulk *self);

#endif
