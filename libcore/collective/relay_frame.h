/* What relays say to each other, in the frames of a transport.
 *
 * An *origin* sends requests, and their *target* applies them in order. That alone puts a signal after earlier puts.
 * A get and a fetching addition are *questions*, which are answered in order, each by one or more frames of data.
 * The other requests, and fetching additions too, are *writes*. Both ends count them, and the target confirms its count
 * when it is asked to, and before it closes.
 *
 * On a network, a large put or get is one *transfer* of the transport's. It starts once all earlier requests have been
 * confirmed, and later ones wait for its end, so it keeps its place in the order.
 *
 * Receiving never waits for room to send: the target holds its answers until there is some, and the origin keeps its
 * open questions within the limits below. So two ranks that flood each other cannot deadlock.
 */
#ifndef COVEY_COLLECTIVE_RELAY_FRAME_H
#define COVEY_COLLECTIVE_RELAY_FRAME_H

#include "transport/transport.h"

#define COVEY_RELAY_PIECE_BYTES ((size_t)256 << 10) /* the most that one frame carries or asks for */
#define COVEY_RELAY_OPEN_BYTES (4 * COVEY_RELAY_PIECE_BYTES)
#define COVEY_RELAY_TRANSFER_BYTES COVEY_RELAY_PIECE_BYTES /* the least that is worth a transfer */
#define COVEY_RELAY_OPEN_QUESTIONS 256

/* What else each kind has. */
typedef enum covey_relay_kind {
    COVEY_FRAME_PUT = 1,   /* window, place, payload */
    COVEY_FRAME_SIGNAL,    /* window, place (the index), value, detail (the op) */
    COVEY_FRAME_ADD,       /* window, place, payload, detail (the type) */
    COVEY_FRAME_FETCH_ADD, /* likewise */
    COVEY_FRAME_GET,       /* window, place, value (how many bytes) */
    COVEY_FRAME_INQUIRY,   /* nothing: it asks for a confirmation */
    COVEY_FRAME_DATA,      /* payload, detail (1 if it ends an answer) */
    COVEY_FRAME_CONFIRM,   /* value (how many writes have arrived) */
    COVEY_FRAME_WRITTEN,   /* window: it follows a transfer, and counts for it as a write */
    COVEY_FRAME_BARRIER    /* place (a COVEY_RELAY_BARRIER), value (a count); see relay_barrier.c */
} covey_relay_kind;

/* A frame, decoded. Nothing in one that was received is trusted. */
typedef struct covey_relay_frame {
    uint32_t kind, detail;
    uint64_t window; /* its number */
    uint64_t place, value;
    const void *payload;
    size_t bytes;
} covey_relay_frame;

static inline covey_frame covey_relay_encode(const covey_relay_frame *frame)
{
    return (covey_frame){{frame->kind | (uint64_t)frame->detail << 32, frame->window, frame->place, frame->value},
                         frame->payload,
                         frame->bytes};
}

static inline covey_relay_frame covey_relay_decode(const covey_frame *frame)
{
    return (covey_relay_frame){.kind = (uint32_t)frame->header[0],
                               .detail = (uint32_t)(frame->header[0] >> 32),
                               .window = frame->header[1],
                               .place = frame->header[2],
                               .value = frame->header[3],
                               .payload = frame->payload,
                               .bytes = frame->bytes};
}

#endif
