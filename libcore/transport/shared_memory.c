/* Frames. Each ordered pair of ranks has a ring with one writer and one reader. A frame starts on a cache line, with a
 * word that is 0 until the frame is whole, so a short one arrives in a single line. Before it sets that word, the
 * writer clears the word of the frame that will follow. A frame never wraps: it runs on into slack behind the ring. The
 * reader publishes how far it has read, which the writer looks at only when the ring seems full.
 *
 * Transfers are plain copies. A reference is a region's name or, with its top bit set, an address that only the ranks
 * in its owner's process can use. A rank raises its `touching` flag and then looks at the communicator's health; a rank
 * that has seen a failure looks at the flags. So either the access does not start, or its end is awaited.
 */
#include "transport/shared_memory.h"

#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/os.h"

#include "base/integer.h"
#include "cpu/reduce.h"

#define KIB ((size_t)1024)

/* Another process may be stopped or dead in the middle of an access. It can only reach regions, through a mapping of
 * its own, so it is not awaited for ever. */
#define PROCESS_PATIENCE (250 * COVEY_MILLISECOND)

#define ADDRESS_BIT (UINT64_C(1) << 63)

enum { FRAMES_PER_RING = 8, ALIGNED_FROM = 256 };

typedef struct wire_frame {
    _Atomic uint64_t ready; /* the payload's bytes, plus 1 */
    uint64_t header[4];
} wire_frame;

typedef struct channel {
    alignas(COVEY_APART) _Atomic uint64_t consumed;
    alignas(COVEY_APART) char ring[];
} channel;

typedef struct station {
    alignas(COVEY_APART) _Atomic uint32_t touching;
    /* A bitmap of the ranks that have ever sent here. The other rings are never read, and so take no memory. */
    alignas(COVEY_APART) _Atomic uint64_t senders[];
} station;

typedef struct cursor {
    uint64_t written, known_consumed; /* of the ring to the peer */
    uint64_t read;                    /* of the ring from it */
    bool is_announced, is_thread;
} cursor;

typedef struct layout {
    size_t ring_bytes, station_stride, channel_stride, channels;
} layout;

typedef struct shared_transport {
    covey_transport base;
    covey_transport_site site;
    char *area;
    layout at;
    cursor cursors[];
} shared_transport;

static layout lay_out(int size)
{
    layout at = {.ring_bytes = 256 * KIB};
    while (at.ring_bytes > 16 * KIB && at.ring_bytes * (size_t)size > 4 * KIB * KIB) {
        at.ring_bytes /= 2;
    }
    at.station_stride = covey_round_up(sizeof(station) + ((size_t)size + 63) / 64 * sizeof(uint64_t), COVEY_APART);
    at.channel_stride = sizeof(channel) + at.ring_bytes + at.ring_bytes / FRAMES_PER_RING + COVEY_APART;
    at.channels = (size_t)size * at.station_stride;
    return at;
}

size_t covey_shared_transport_bytes(int size)
{
    const layout at = lay_out(size);
    return at.channels + (size_t)size * (size_t)size * at.channel_stride;
}

static shared_transport *self_of(covey_transport *transport)
{
    return (shared_transport *)transport;
}

static station *station_of(const shared_transport *self, int rank)
{
    return (station *)(void *)(self->area + (size_t)rank * self->at.station_stride);
}

static channel *channel_between(const shared_transport *self, int sender, int receiver)
{
    const size_t index = (size_t)sender * (size_t)self->site.size + (size_t)receiver;
    return (channel *)(void *)(self->area + self->at.channels + index * self->at.channel_stride);
}

static wire_frame *frame_at(const shared_transport *self, channel *pipe, uint64_t position)
{
    return (wire_frame *)(void *)(pipe->ring + (position & (self->at.ring_bytes - 1)));
}

static size_t payload_offset(size_t bytes)
{
    return bytes < ALIGNED_FROM ? sizeof(wire_frame) : COVEY_LINE;
}

static size_t frame_length(size_t bytes)
{
    return covey_round_up(payload_offset(bytes) + bytes, COVEY_LINE);
}

static covey_status shared_send(covey_transport *transport, int peer, const covey_frame *frame)
{
    shared_transport *self = self_of(transport);
    if (frame->bytes > transport->most_payload) {
        return covey_transport_check_frame(transport, frame);
    }
    cursor *mine = &self->cursors[peer];
    channel *pipe = channel_between(self, self->site.rank, peer);
    const uint64_t end = mine->written + frame_length(frame->bytes);
    if (end + COVEY_LINE - mine->known_consumed > self->at.ring_bytes) {
        mine->known_consumed = atomic_load_explicit(&pipe->consumed, memory_order_acquire); /* see shared_release */
        if (end + COVEY_LINE - mine->known_consumed > self->at.ring_bytes) {
            return COVEY_IN_PROGRESS;
        }
    }
    if (!mine->is_announced) {
        mine->is_announced = true;
        atomic_fetch_or(&station_of(self, peer)->senders[self->site.rank / 64], UINT64_C(1) << (self->site.rank % 64));
    }
    wire_frame *wire = frame_at(self, pipe, mine->written);
    atomic_store_explicit(&frame_at(self, pipe, end)->ready, 0, memory_order_relaxed);
    if (frame->bytes > 0) {
        memcpy((char *)wire + payload_offset(frame->bytes), frame->payload, frame->bytes);
    }
    memcpy(wire->header, frame->header, sizeof wire->header);
    atomic_store_explicit(&wire->ready, frame->bytes + 1, memory_order_release); /* pairs with shared_receive */
    mine->written = end;
    covey_bell_notify(self->site.bells, peer, COVEY_INTEREST_FRAME);
    return COVEY_OK;
}

static covey_status shared_receive(covey_transport *transport, int peer, covey_frame *frame)
{
    const shared_transport *self = self_of(transport);
    const wire_frame *wire = frame_at(self, channel_between(self, peer, self->site.rank), self->cursors[peer].read);
    /* The rest of a short frame then arrives with its first line. */
    __builtin_prefetch((const char *)wire + COVEY_LINE);
    __builtin_prefetch((const char *)wire + 2 * (size_t)COVEY_LINE);
    const uint64_t ready = atomic_load_explicit(&wire->ready, memory_order_acquire); /* pairs with shared_send */
    if (ready == 0) {
        return COVEY_IN_PROGRESS;
    }
    memcpy(frame->header, wire->header, sizeof frame->header);
    frame->bytes = ready - 1;
    frame->payload = (const char *)wire + payload_offset(frame->bytes);
    return COVEY_OK;
}

static void shared_release(covey_transport *transport, int peer)
{
    shared_transport *self = self_of(transport);
    cursor *mine = &self->cursors[peer];
    channel *pipe = channel_between(self, peer, self->site.rank);
    mine->read +=
        frame_length(atomic_load_explicit(&frame_at(self, pipe, mine->read)->ready, memory_order_relaxed) - 1);
    atomic_store_explicit(&pipe->consumed, mine->read, memory_order_release); /* pairs with shared_send */
    covey_bell_notify(self->site.bells, peer, COVEY_INTEREST_ROOM);
}

static int shared_next_sender(covey_transport *transport, int first)
{
    const shared_transport *self = self_of(transport);
    const station *mine = station_of(self, self->site.rank);
    for (int rank = first; rank < self->site.size; rank = (rank / 64 + 1) * 64) {
        const uint64_t rest = atomic_load(&mine->senders[rank / 64]) >> (rank % 64);
        if (rest != 0) {
            return rank + __builtin_ctzll(rest);
        }
    }
    return -1;
}

static bool is_address(uint64_t reference)
{
    return (reference & ADDRESS_BIT) != 0;
}

static uint64_t shared_reference(covey_transport *transport, const void *memory, size_t bytes)
{
    const covey_transport_site *site = &self_of(transport)->site;
    const uint64_t in_region = site->find_region(site->comm, memory, bytes);
    if (in_region != 0) {
        return in_region;
    }
    return is_address((uintptr_t)memory) ? 0 : ADDRESS_BIT | (uintptr_t)memory;
}

static bool shared_reaches(covey_transport *transport, int peer, uint64_t reference)
{
    return reference != 0 && (!is_address(reference) || self_of(transport)->cursors[peer].is_thread);
}

static void *shared_address(covey_transport *transport, int peer, uint64_t reference)
{
    if (is_address(reference)) {
        return (void *)(uintptr_t)(reference & ~ADDRESS_BIT); /* NOLINT(performance-no-int-to-ptr): it was a pointer */
    }
    const covey_transport_site *site = &self_of(transport)->site;
    return site->resolve_region(site->comm, peer, reference);
}

static covey_status shared_leave(covey_transport *transport)
{
    const shared_transport *self = self_of(transport);
    atomic_store(&station_of(self, self->site.rank)->touching, 0); /* pairs with shared_quiesce */
    return atomic_load(self->site.health) == 0 ? COVEY_OK : self->site.check(self->site.comm);
}

static covey_status shared_enter(covey_transport *transport)
{
    const shared_transport *self = self_of(transport);
    atomic_store(&station_of(self, self->site.rank)->touching, 1); /* pairs with shared_quiesce */
    return atomic_load(self->site.health) == 0 ? COVEY_OK : shared_leave(transport);
}

static void copy(const shared_transport *self, void *output, const void *input, size_t bytes, uint32_t flags)
{
    if (output == input || bytes == 0) {
        return;
    }
    if ((flags & COVEY_TRANSFER_STREAMED) != 0) {
        covey_cpu_copy_streaming(self->site.simd, output, input, bytes);
    } else {
        memcpy(output, input, bytes);
    }
}

static covey_status shared_put(covey_transport *transport, int peer, uint64_t reference, const void *input,
                               size_t bytes, uint32_t flags)
{
    COVEY_TRY(shared_enter(transport));
    copy(self_of(transport), shared_address(transport, peer, reference), input, bytes, flags);
    return shared_leave(transport);
}

static covey_status shared_get(covey_transport *transport, int peer, uint64_t reference, void *output, size_t bytes,
                               uint32_t flags)
{
    COVEY_TRY(shared_enter(transport));
    copy(self_of(transport), output, shared_address(transport, peer, reference), bytes, flags);
    return shared_leave(transport);
}

static void shared_quiesce(covey_transport *transport)
{
    const shared_transport *self = self_of(transport);
    const uint64_t deadline = covey_deadline(PROCESS_PATIENCE);
    covey_fence(); /* orders the sight of the failure before the loads below; pairs with shared_enter */
    for (int peer = 0; peer < self->site.size; peer++) {
        while (atomic_load(&station_of(self, peer)->touching) != 0 &&
               (self->cursors[peer].is_thread || covey_now() < deadline)) {
            covey_sleep(COVEY_MILLISECOND / 10);
        }
    }
}

static void shared_close(covey_transport *transport)
{
    free(transport);
}

static const covey_transport_ops shared_ops = {
    .size = sizeof(covey_transport_ops),
    .name = "shared memory",
    .send = shared_send,
    .receive = shared_receive,
    .release = shared_release,
    .next_sender = shared_next_sender,
    .reference = shared_reference,
    .reaches = shared_reaches,
    .put = shared_put,
    .get = shared_get,
    .address = shared_address,
    .enter = shared_enter,
    .leave = shared_leave,
    .quiesce = shared_quiesce,
    .close = shared_close,
};

covey_status covey_shared_transport_open(const covey_transport_site *site, void *area, covey_transport **transport)
{
    const int size = site->size;
    shared_transport *self = calloc(1, sizeof *self + (size_t)size * sizeof(cursor));
    if (self == NULL) {
        return covey_fail_memory();
    }
    self->at = lay_out(size);
    self->base =
        (covey_transport){.ops = &shared_ops, .most_payload = self->at.ring_bytes / FRAMES_PER_RING, .descriptor = -1};
    self->site = *site;
    self->area = area;
    for (int peer = 0; peer < size; peer++) {
        self->cursors[peer].is_thread = site->shares_process(site->comm, peer);
    }
    *transport = &self->base;
    return COVEY_OK;
}
