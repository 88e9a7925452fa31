/* Each ordered pair of ranks has a ring with one writer and one reader. A frame starts on a cache line, with a
 * word that is 0 until the frame is whole, so a short one arrives in a single line. Before it sets that word, the
 * writer clears the word of the frame that will follow. A frame never wraps: it runs on into slack behind the ring. The
 * reader publishes how far it has read, which the writer looks at only when the ring seems full.
 */
#include "transport/rings.h"

#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/integer.h"

enum { FRAMES_PER_RING = 8, ALIGNED_FROM = 256 };

typedef struct wire_frame {
    _Atomic uint64_t ready; /* the payload's bytes, plus 1 */
    uint64_t header[4];
} wire_frame;

typedef struct channel {
    alignas(COVEY_APART) _Atomic uint64_t consumed;
    _Atomic uint32_t ending;
    alignas(COVEY_APART) char ring[];
} channel;

static size_t station_stride(int size)
{
    return covey_round_up(covey_divide_up((size_t)size, 64) * sizeof(uint64_t), COVEY_APART);
}

static size_t channel_stride(size_t ring_bytes)
{
    return sizeof(channel) + ring_bytes + ring_bytes / FRAMES_PER_RING + COVEY_APART;
}

size_t covey_rings_bytes(int size, size_t ring_bytes)
{
    return (size_t)size * (station_stride(size) + (size_t)size * channel_stride(ring_bytes));
}

covey_status covey_rings_open(covey_rings *self, const covey_transport_site *site, void *area, size_t ring_bytes)
{
    *self = (covey_rings){.rank = site->rank,
                          .size = site->size,
                          .bells = site->bells,
                          .stations = area,
                          .channels = (char *)area + (size_t)site->size * station_stride(site->size),
                          .ring_bytes = ring_bytes,
                          .most_payload = ring_bytes / FRAMES_PER_RING,
                          .station_stride = station_stride(site->size),
                          .channel_stride = channel_stride(ring_bytes),
                          .cursors = calloc((size_t)site->size, sizeof *self->cursors)};
    return self->cursors != NULL ? COVEY_OK : covey_fail_memory();
}

void covey_rings_close(covey_rings *self)
{
    free(self->cursors);
}

/* A bitmap of the ranks that have ever sent there. The other rings are never read, and so take no memory. */
static _Atomic uint64_t *senders_of(const covey_rings *self, int rank)
{
    return (_Atomic uint64_t *)(void *)(self->stations + (size_t)rank * self->station_stride);
}

static channel *channel_between(const covey_rings *self, int sender, int receiver)
{
    const size_t index = (size_t)sender * (size_t)self->size + (size_t)receiver;
    return (channel *)(void *)(self->channels + index * self->channel_stride);
}

static wire_frame *frame_at(const covey_rings *self, channel *pipe, uint64_t position)
{
    return (wire_frame *)(void *)(pipe->ring + (position & (self->ring_bytes - 1)));
}

static size_t payload_offset(size_t bytes)
{
    return bytes < ALIGNED_FROM ? sizeof(wire_frame) : COVEY_LINE;
}

static size_t frame_length(size_t bytes)
{
    return covey_round_up(payload_offset(bytes) + bytes, COVEY_LINE);
}

static void announce(covey_rings *self, int peer)
{
    covey_ring_cursor *mine = &self->cursors[peer];
    if (!mine->is_announced) {
        mine->is_announced = true;
        atomic_fetch_or(&senders_of(self, peer)[self->rank / 64], UINT64_C(1) << (self->rank % 64));
    }
}

covey_status covey_rings_send(covey_rings *self, int peer, const covey_frame *frame)
{
    covey_ring_cursor *mine = &self->cursors[peer];
    channel *pipe = channel_between(self, self->rank, peer);
    const uint64_t end = mine->written + frame_length(frame->bytes);
    if (end + COVEY_LINE - mine->known_consumed > self->ring_bytes) {
        mine->known_consumed =
            atomic_load_explicit(&pipe->consumed, memory_order_acquire); /* see covey_rings_release */
        if (end + COVEY_LINE - mine->known_consumed > self->ring_bytes) {
            return COVEY_IN_PROGRESS;
        }
    }
    announce(self, peer);
    wire_frame *wire = frame_at(self, pipe, mine->written);
    atomic_store_explicit(&frame_at(self, pipe, end)->ready, 0, memory_order_relaxed);
    if (frame->bytes > 0) {
        memcpy((char *)wire + payload_offset(frame->bytes), frame->payload, frame->bytes);
    }
    memcpy(wire->header, frame->header, sizeof wire->header);
    atomic_store_explicit(&wire->ready, frame->bytes + 1, memory_order_release); /* pairs with covey_rings_receive */
    mine->written = end;
    covey_bell_notify(self->bells, peer, COVEY_INTEREST_FRAME);
    return COVEY_OK;
}

covey_status covey_rings_receive(const covey_rings *self, int peer, covey_frame *frame)
{
    const wire_frame *wire = frame_at(self, channel_between(self, peer, self->rank), self->cursors[peer].read);
    /* The rest of a short frame then arrives with its first line. */
    __builtin_prefetch((const char *)wire + COVEY_LINE);
    __builtin_prefetch((const char *)wire + 2 * (size_t)COVEY_LINE);
    const uint64_t ready = atomic_load_explicit(&wire->ready, memory_order_acquire); /* pairs with covey_rings_send */
    if (ready == 0) {
        return COVEY_IN_PROGRESS;
    }
    memcpy(frame->header, wire->header, sizeof frame->header);
    frame->bytes = ready - 1;
    frame->payload = (const char *)wire + payload_offset(frame->bytes);
    return COVEY_OK;
}

size_t covey_rings_release(covey_rings *self, int peer)
{
    covey_ring_cursor *mine = &self->cursors[peer];
    channel *pipe = channel_between(self, peer, self->rank);
    const size_t bytes = atomic_load_explicit(&frame_at(self, pipe, mine->read)->ready, memory_order_relaxed) - 1;
    mine->read += frame_length(bytes);
    atomic_store_explicit(&pipe->consumed, mine->read, memory_order_release); /* pairs with covey_rings_send */
    covey_bell_notify(self->bells, peer, COVEY_INTEREST_ROOM);
    return bytes;
}

int covey_rings_next_sender(const covey_rings *self, int first)
{
    const _Atomic uint64_t *senders = senders_of(self, self->rank);
    for (int rank = first; rank < self->size; rank = (rank / 64 + 1) * 64) {
        const uint64_t rest = atomic_load(&senders[rank / 64]) >> (rank % 64);
        if (rest != 0) {
            return rank + __builtin_ctzll(rest);
        }
    }
    return -1;
}

void covey_rings_end(covey_rings *self, int peer, covey_ring_ending ending)
{
    announce(self, peer);
    atomic_store(&channel_between(self, self->rank, peer)->ending, ending); /* pairs with covey_rings_ending_of */
    covey_bell_notify(self->bells, peer, COVEY_INTEREST_FRAME);
}

covey_ring_ending covey_rings_ending_of(const covey_rings *self, int peer)
{
    return atomic_load(&channel_between(self, peer, self->rank)->ending); /* pairs with covey_rings_end */
}
