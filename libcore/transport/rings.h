/* Frames between the ranks of one host, in shared memory. The functions that a transport has too behave as its do. */
#ifndef COVEY_TRANSPORT_RINGS_H
#define COVEY_TRANSPORT_RINGS_H

#include "transport/transport.h"

typedef struct covey_ring_cursor {
    uint64_t written, known_consumed; /* of the ring to the peer */
    uint64_t read;                    /* of the ring from it */
    bool is_announced;
} covey_ring_cursor;

typedef struct covey_rings {
    int rank, size;
    covey_bells *bells;
    char *stations, *channels;
    size_t ring_bytes, most_payload, station_stride, channel_stride;
    covey_ring_cursor *cursors;
} covey_rings;

typedef enum covey_ring_ending { COVEY_RING_OPEN, COVEY_RING_DEPARTED, COVEY_RING_CUT } covey_ring_ending;

/* A multiple of COVEY_APART. `ring_bytes` is a power of two, and at least 4096. */
size_t covey_rings_bytes(int size, size_t ring_bytes);

/* `area` is zeroed shared memory of that many bytes. */
covey_status covey_rings_open(covey_rings *self, const covey_transport_site *site, void *area, size_t ring_bytes);
void covey_rings_close(covey_rings *self);

/* The frame must fit. */
covey_status covey_rings_send(covey_rings *self, int peer, const covey_frame *frame);
covey_status covey_rings_receive(const covey_rings *self, int peer, covey_frame *frame);
size_t covey_rings_release(covey_rings *self, int peer); /* gives the payload's bytes */
int covey_rings_next_sender(const covey_rings *self, int first);

/* Says that nothing more will be sent to the peer. It needs no room, and counts as sending for next_sender. */
void covey_rings_end(covey_rings *self, int peer, covey_ring_ending ending);
covey_ring_ending covey_rings_ending_of(const covey_rings *self, int peer);

#endif
