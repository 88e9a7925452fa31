/* A transport connects one rank to its peers. It carries frames, reliably and in order between each pair of ranks, and
 * it puts and gets bytes in memory that a peer has named.
 *
 * No operation waits for a peer: COVEY_IN_PROGRESS means "nothing happened, try again", and trying is what drives
 * progress. A transport rings a rank's bell (transport/bell.h) when a frame comes and when a full channel has room
 * again. One thread at a time uses it. A peer may be the rank itself.
 */
#ifndef COVEY_TRANSPORT_TRANSPORT_H
#define COVEY_TRANSPORT_TRANSPORT_H

#include <stdbool.h>

#include "base/settings.h"
#include "covey.h"
#include "transport/bell.h"

typedef struct covey_transport covey_transport;

/* What a transport is told of the communicator that it serves, which lies above it. */
typedef struct covey_transport_site {
    int rank, size;
    covey_simd simd;
    covey_bells *bells;
    const _Atomic uint32_t *health; /* non-zero once the communicator has failed */
    covey_comm *comm;               /* only to be passed to the functions below */
    covey_status (*check)(covey_comm *comm);
    bool (*shares_process)(const covey_comm *comm, int peer);
    /* A name below 2^63 for memory that every peer on this host has mapped, or 0; and where a peer's name lies. */
    uint64_t (*find_region)(const covey_comm *comm, const void *memory, size_t bytes);
    void *(*resolve_region)(const covey_comm *comm, int peer, uint64_t name);
} covey_transport_site;

/* The header's meaning is the sender's and the receiver's own. A received payload is aligned to 8 bytes. */
typedef struct covey_frame {
    uint64_t header[4];
    const void *payload;
    size_t bytes;
} covey_frame;

enum covey_transfer_flag { COVEY_TRANSFER_STREAMED = 1 /* the destination is not read soon */ };

/* Later releases only append, and a caller checks `size` before it uses what they add. */
typedef struct covey_transport_ops {
    size_t size;
    const char *name;

    /* Takes the whole frame, of at most most_payload bytes, or none of it. The payload may then be reused. */
    covey_status (*send)(covey_transport *transport, int peer, const covey_frame *frame);
    /* Shows the oldest frame from `peer`. It stays valid, and stays the oldest, until it is released. */
    covey_status (*receive)(covey_transport *transport, int peer, covey_frame *frame);
    void (*release)(covey_transport *transport, int peer);
    /* The lowest rank from `first` on that may have sent a frame, or -1. */
    int (*next_sender)(covey_transport *transport, int first);

    /* A name under which some peers may reach this rank's `bytes` at `memory`, or 0. Adding to it moves within them. */
    uint64_t (*reference)(covey_transport *transport, const void *memory, size_t bytes);
    /* Whether this rank can use a reference of `peer`, and so also `peer` a like one of this rank. */
    bool (*reaches)(covey_transport *transport, int peer, uint64_t reference);
    /* These start a transfer, which is complete once flush gives COVEY_OK. They fail if the communicator has. */
    covey_status (*put)(covey_transport *transport, int peer, uint64_t reference, const void *input, size_t bytes,
                        uint32_t flags);
    covey_status (*get)(covey_transport *transport, int peer, uint64_t reference, void *output, size_t bytes,
                        uint32_t flags);
    covey_status (*flush)(covey_transport *transport);

    /* For peers within reach of loads and stores; else all three are NULL. An address may be used only for a short
     * time, between an enter that succeeded and leave. What was read counts only if leave succeeds too. */
    void *(*address)(covey_transport *transport, int peer, uint64_t reference);
    covey_status (*enter)(covey_transport *transport);
    covey_status (*leave)(covey_transport *transport);

    /* After the communicator has failed: returns once no peer touches this rank's memory. This one does wait. */
    void (*quiesce)(covey_transport *transport);
    void (*close)(covey_transport *transport);
} covey_transport_ops;

/* The start of each implementation's state. */
struct covey_transport {
    const covey_transport_ops *ops;
    size_t most_payload;
};

#endif
