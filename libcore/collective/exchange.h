/* Tagged sends and receives between ranks, over any transport. Nothing here waits; one thread at a time uses it.
 *
 * A receive takes the oldest message from its peer that has its channel, number and tag. Small data travels in frames,
 * and its send finishes without the receive. For large data the sender makes an offer, the receiver answers by exposing
 * its buffer, and one write moves the data from buffer to buffer.
 *
 * In a collective the receiver does not wait for the offer: it exposes its buffer at once, and invites the write. The
 * sender offers only if it is kept waiting, so that a peer in another call learns of that; it then passes over an
 * invitation that crosses the offer, and waits for the answer. No two messages of a collective that are under way
 * between two ranks may have the same tag.
 */
#ifndef COVEY_COLLECTIVE_EXCHANGE_H
#define COVEY_COLLECTIVE_EXCHANGE_H

#include "base/error.h"
#include "transport/transport.h"

#define COVEY_EXCHANGE_SMALL ((size_t)64 << 10)

typedef struct covey_exchange covey_exchange;

typedef enum covey_channel {
    COVEY_CHANNEL_HOST_CALLS,
    COVEY_CHANNEL_HOST_MESSAGES,
    COVEY_CHANNEL_GPU_CALLS,
    COVEY_CHANNEL_GPU_MESSAGES,
    COVEY_CHANNELS
} covey_channel;

/* What goes with each message. If the two ends differ in `bytes` or `check`, no data is taken, and the exchange gives
 * COVEY_ERROR_MISMATCH. */
typedef struct covey_envelope {
    covey_channel channel;
    uint64_t number; /* of the collective, of which the low 48 bits count; 0 for a user's message */
    uint64_t tag;
    uint64_t bytes;
    uint64_t check; /* a hash of the collective's signature; 0 for a user's message */
} covey_envelope;

/* The caller sets the fields before `is_done`, zeroes the rest, and keeps it in place until it is done or dropped. */
typedef struct covey_parcel {
    int peer;
    covey_envelope envelope;
    void *memory;
    bool is_on_gpu; /* as in covey_extent, and only with more than COVEY_EXCHANGE_SMALL bytes */
    int device;
    void (*finished)(struct covey_parcel *parcel); /* may be NULL; it must not call the exchange */

    bool is_done;

    struct covey_parcel *next;
    int phase;
    uint64_t moved, ticket, peer_ticket;
    covey_key key;
} covey_parcel;

covey_status covey_exchange_open(covey_transport *transport, int rank, int size, covey_exchange **exchange);
void covey_exchange_close(covey_exchange *self);

/* Either may finish the parcel at once. After an error from these or from advancing, only dropping is left. */
covey_status covey_exchange_send(covey_exchange *self, covey_parcel *parcel);
covey_status covey_exchange_receive(covey_exchange *self, covey_parcel *parcel);

/* As covey_message_probe, among the messages that advancing has taken in. */
covey_status covey_exchange_probe(const covey_exchange *self, int rank, const covey_envelope *wanted);

/* COVEY_IN_PROGRESS if nothing happened. */
covey_status covey_exchange_advance(covey_exchange *self);

/* Makes the offers that collectives have held back. Call it before a sleep, and now and then. */
covey_status covey_exchange_make_offers(covey_exchange *self);

/* How many messages on a channel this rank has begun to send to a peer, and has seen the start of from it. */
typedef struct covey_tally {
    uint64_t sent, arrived;
} covey_tally;
covey_tally covey_exchange_tally(const covey_exchange *self, int peer, covey_channel channel);

/* Whether sends that have finished are still on their way out of this process. */
bool covey_exchange_is_holding(const covey_exchange *self);

/* A peer for which it holds one, or -1. */
int covey_exchange_find_held(const covey_exchange *self);

/* The sender of a message or an invitation that nothing will take, or -1. It has come on the channel of `call`, for an
 * earlier collective, or for that one but with another `check`. Invitations that `excuses` do not count. */
typedef bool covey_excuse(void *context, const covey_envelope *invitation);
int covey_exchange_find_stray(const covey_exchange *self, const covey_envelope *call, covey_excuse *excuses,
                              void *context);

/* Why a peer was lost while nothing waited for it, or NULL. Users' small sends to it are dropped, which is right only
 * if it has left in good order. Once that is known, excusing it brings up the next. */
const covey_error *covey_exchange_find_loss(const covey_exchange *self, int *peer);
void covey_exchange_excuse_loss(covey_exchange *self);

/* After COVEY_ERROR_MISMATCH: the envelope of the message in dispute. Otherwise NULL. */
const covey_envelope *covey_exchange_dispute(const covey_exchange *self);

/* After a failure: forgets every parcel without finishing it. Nothing touches their memory once it has returned. */
void covey_exchange_drop(covey_exchange *self);

#endif
