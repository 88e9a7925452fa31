/* Frames travel in rings, and transfers to and from exposures in smaller rings of their own.
 *
 * Puts and gets are plain copies. A reference is a region's name or, with its top bit set, an address that only the
 * ranks in its owner's process can use. A rank raises its `touching` flag and then looks at the communicator's health;
 * a rank that has seen a failure looks at the flags. So either the access does not start, or its end is awaited.
 */
#include "transport/shared_memory.h"

#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/integer.h"
#include "base/os.h"
#include "cpu/reduce.h"
#include "transport/shared_bulk.h"

#define KIB ((size_t)1024)

/* Another process may be stopped or dead in the middle of an access. It can only reach regions, through a mapping of
 * its own, so it is not awaited for ever. */
#define PROCESS_PATIENCE (250 * COVEY_MILLISECOND)

#define ADDRESS_BIT (UINT64_C(1) << 63)

typedef struct station {
    alignas(COVEY_APART) _Atomic uint32_t touching;
} station;

typedef struct shared_transport {
    covey_transport base;
    covey_rings frames;
    covey_transport_site site;
    station *stations;
    covey_shared_bulk bulk;
    uint32_t heard; /* the sleeper's */
    atomic_bool is_woken;
    bool is_thread[];
} shared_transport;

static size_t frame_ring_bytes(int size)
{
    size_t bytes = 256 * KIB;
    while (bytes > 16 * KIB && bytes * (size_t)size > 4 * KIB * KIB) {
        bytes /= 2;
    }
    return bytes;
}

static size_t bulk_ring_bytes(int size)
{
    return frame_ring_bytes(size) / 4;
}

size_t covey_shared_transport_bytes(int size)
{
    return (size_t)size * sizeof(station) + covey_rings_bytes(size, frame_ring_bytes(size)) +
           covey_rings_bytes(size, bulk_ring_bytes(size));
}

static shared_transport *self_of(covey_transport *transport)
{
    return (shared_transport *)transport;
}

/* ---- Frames ---- */

static covey_status shared_send(covey_transport *transport, int peer, const covey_frame *frame)
{
    shared_transport *self = self_of(transport);
    if (frame->bytes > transport->most_payload || self->bulk.peers != NULL) {
        COVEY_TRY(covey_transport_check_frame(transport, frame));
        COVEY_TRY(covey_shared_bulk_check(&self->bulk, peer));
    }
    COVEY_TRY(covey_rings_send(&self->frames, peer, frame));
    transport->counters.bytes_sent += frame->bytes;
    return COVEY_OK;
}

static covey_status shared_receive(covey_transport *transport, int peer, covey_frame *frame)
{
    return covey_rings_receive(&self_of(transport)->frames, peer, frame);
}

static void shared_release(covey_transport *transport, int peer)
{
    transport->counters.bytes_received += covey_rings_release(&self_of(transport)->frames, peer);
}

static int shared_next_sender(covey_transport *transport, int first)
{
    return covey_rings_next_sender(&self_of(transport)->frames, first);
}

/* ---- Sleep ---- */

static void shared_arm(covey_transport *transport)
{
    shared_transport *self = self_of(transport);
    self->heard = covey_bell_arm(self->site.bells, self->site.rank, COVEY_INTEREST_FRAME | COVEY_INTEREST_ROOM, 0);
}

static void shared_sleep(covey_transport *transport, uint64_t duration)
{
    shared_transport *self = self_of(transport);
    if (duration > 0 && !atomic_load(&self->is_woken)) {
        covey_bell_sleep(self->site.bells, self->site.rank, self->heard, duration);
    }
    (void)atomic_exchange(&self->is_woken, false); /* pairs with shared_wake */
    covey_bell_disarm(self->site.bells, self->site.rank);
}

static void shared_wake(covey_transport *transport)
{
    shared_transport *self = self_of(transport);
    if (!atomic_exchange(&self->is_woken, true)) { /* pairs with shared_sleep */
        covey_bell_ring(self->site.bells, self->site.rank);
    }
}

/* ---- Transfers ---- */

static covey_status shared_expose(covey_transport *transport, const covey_extent *extent, int peer, uint32_t rights,
                                  covey_key *key)
{
    return covey_ledger_expose(&self_of(transport)->bulk.ledger, extent, peer, rights, key);
}

static void shared_conceal(covey_transport *transport, const covey_key *key)
{
    if (covey_shared_bulk_conceal(&self_of(transport)->bulk, key)) {
        shared_wake(transport);
    }
}

static covey_status shared_write(covey_transport *transport, const covey_transfer *transfer)
{
    return covey_shared_bulk_start(&self_of(transport)->bulk, transfer, COVEY_PROTOCOL_WRITE);
}

static covey_status shared_read(covey_transport *transport, const covey_transfer *transfer)
{
    return covey_shared_bulk_start(&self_of(transport)->bulk, transfer, COVEY_PROTOCOL_READ);
}

/* A peer's death shows only in the communicator's health. */
static covey_status shared_poll(covey_transport *transport, covey_event *event)
{
    shared_transport *self = self_of(transport);
    COVEY_TRY(atomic_load(self->site.health) == 0 ? COVEY_OK : self->site.check(self->site.comm));
    bool has_moved = false;
    if (self->bulk.ledger.events.count == 0) {
        COVEY_TRY(covey_shared_bulk_advance(&self->bulk, &has_moved));
    }
    if (has_moved) {
        shared_wake(transport); /* there may be more, for which no peer will ring */
    }
    return covey_events_take(&self->bulk.ledger.events, event);
}

static void shared_depart(covey_transport *transport, uint64_t deadline)
{
    shared_transport *self = self_of(transport);
    bool has_moved = false;
    while (covey_shared_bulk_is_busy(&self->bulk) && covey_now() < deadline && atomic_load(self->site.health) == 0 &&
           covey_shared_bulk_advance(&self->bulk, &has_moved) == COVEY_OK) {
        covey_sleep(has_moved ? 0 : COVEY_MILLISECOND / 10);
    }
    covey_shared_bulk_leave(&self->bulk, &self->frames, COVEY_RING_DEPARTED);
}

/* ---- Loads and stores ---- */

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
    return reference != 0 && (!is_address(reference) || self_of(transport)->is_thread[peer]);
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
    atomic_store(&self->stations[self->site.rank].touching, 0); /* pairs with shared_quiesce */
    return atomic_load(self->site.health) == 0 ? COVEY_OK : self->site.check(self->site.comm);
}

static covey_status shared_enter(covey_transport *transport)
{
    const shared_transport *self = self_of(transport);
    atomic_store(&self->stations[self->site.rank].touching, 1); /* pairs with shared_quiesce */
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
        while (atomic_load(&self->stations[peer].touching) != 0 && (self->is_thread[peer] || covey_now() < deadline)) {
            covey_sleep(COVEY_MILLISECOND / 10);
        }
    }
}

/* ---- Beginning and ending ---- */

/* A user of frames and copies alone leaves it to the communicator to tell of its end. */
static void shared_close(covey_transport *transport)
{
    shared_transport *self = self_of(transport);
    if (self->bulk.peers != NULL) {
        covey_shared_bulk_leave(&self->bulk, &self->frames, COVEY_RING_CUT);
    }
    covey_shared_bulk_close(&self->bulk);
    covey_rings_close(&self->frames);
    free(self);
}

static const covey_transport_ops shared_ops = {
    .size = sizeof(covey_transport_ops),
    .name = "shared memory",
    .send = shared_send,
    .receive = shared_receive,
    .release = shared_release,
    .next_sender = shared_next_sender,
    .exposes_gpu = covey_transport_exposes_no_gpu,
    .expose = shared_expose,
    .conceal = shared_conceal,
    .write = shared_write,
    .read = shared_read,
    .poll = shared_poll,
    .arm = shared_arm,
    .sleep = shared_sleep,
    .wake = shared_wake,
    .reference = shared_reference,
    .reaches = shared_reaches,
    .put = shared_put,
    .get = shared_get,
    .address = shared_address,
    .enter = shared_enter,
    .leave = shared_leave,
    .depart = shared_depart,
    .quiesce = shared_quiesce,
    .close = shared_close,
};

covey_status covey_shared_transport_open(const covey_transport_site *site, void *area, covey_transport **transport)
{
    const int size = site->size;
    shared_transport *self = calloc(1, sizeof *self + (size_t)size * sizeof(bool));
    if (self == NULL) {
        return covey_fail_memory();
    }
    self->site = *site;
    self->stations = area;
    char *frame_area = (char *)(self->stations + size);
    char *bulk_area = frame_area + covey_rings_bytes(size, frame_ring_bytes(size));
    if (covey_rings_open(&self->frames, site, frame_area, frame_ring_bytes(size)) != COVEY_OK ||
        covey_rings_open(&self->bulk.rings, site, bulk_area, bulk_ring_bytes(size)) != COVEY_OK) {
        shared_close(&self->base);
        return covey_fail_memory();
    }
    self->base = (covey_transport){.ops = &shared_ops, .most_payload = self->frames.most_payload, .descriptor = -1};
    self->bulk.ledger = (covey_ledger){.rank = site->rank, .counters = &self->base.counters};
    for (int peer = 0; peer < size; peer++) {
        self->is_thread[peer] = site->shares_process(site->comm, peer);
    }
    *transport = &self->base;
    return COVEY_OK;
}
