/* A ring serves as a stream of bytes: a message's header is one frame's payload, and its body the next one's. */
#include "transport/shared_bulk.h"

#include <stdlib.h>

#include "base/error.h"

enum { FRAMES_PER_TURN = 64 };

typedef struct covey_shared_peer {
    covey_dialogue dialogue;
    covey_reader reader;
    covey_piece piece;
} shared_peer;

static shared_peer *live_peer(const covey_shared_bulk *self, int rank)
{
    shared_peer *peer = self->peers != NULL ? self->peers[rank] : NULL;
    return peer != NULL && !covey_dialogue_has_ended(&peer->dialogue) ? peer : NULL;
}

static covey_status list_peers(covey_shared_bulk *self)
{
    if (self->peers == NULL) {
        self->peers = (shared_peer **)calloc((size_t)self->rings.size, sizeof *self->peers);
    }
    return self->peers != NULL ? COVEY_OK : covey_fail_memory();
}

static covey_status meet(covey_shared_bulk *self, int rank)
{
    if (self->peers[rank] != NULL) {
        return COVEY_OK;
    }
    shared_peer *peer = self->peers[rank] = calloc(1, sizeof *peer);
    if (peer == NULL) {
        return covey_fail_memory();
    }
    peer->dialogue.bulk.ledger = &self->ledger;
    peer->dialogue.bulk.peer = rank;
    peer->reader.kinds = COVEY_PROTOCOL_BULK | 1 << COVEY_PROTOCOL_RECEIPT;
    return COVEY_OK;
}

static void cut(covey_shared_bulk *self, int rank, const char *reason)
{
    covey_dialogue_end(&self->peers[rank]->dialogue, reason);
    covey_rings_end(&self->rings, rank, COVEY_RING_CUT);
}

static bool send_bytes(covey_shared_bulk *self, int rank, const void *bytes, size_t count)
{
    return covey_rings_send(&self->rings, rank, &(covey_frame){.payload = bytes, .bytes = count}) == COVEY_OK;
}

/* A receipt goes before any piece that has not begun. */
static bool send_next(covey_shared_bulk *self, int rank, shared_peer *peer)
{
    covey_bulk *bulk = &peer->dialogue.bulk;
    covey_piece *piece = &peer->piece;
    if (piece->job == NULL && bulk->landed_slots != 0) {
        const covey_protocol_header receipt = {.kind = COVEY_PROTOCOL_RECEIPT, .control.words = {bulk->landed_slots}};
        bulk->landed_slots = send_bytes(self, rank, &receipt, sizeof receipt) ? 0 : bulk->landed_slots;
        return bulk->landed_slots == 0;
    }
    if (piece->job == NULL && !covey_bulk_take_piece(bulk, self->rings.most_payload, piece)) {
        return false;
    }
    if (piece->moved == 0 && !send_bytes(self, rank, &piece->header, sizeof piece->header)) {
        return false;
    }
    piece->moved = sizeof piece->header;
    if (piece->header.bytes > 0 && !send_bytes(self, rank, piece->body, piece->header.bytes)) {
        return false;
    }
    self->ledger.counters->bytes_copied += piece->header.bytes;
    covey_bulk_finish_piece(bulk, piece);
    return true;
}

static bool send_share(covey_shared_bulk *self, int rank)
{
    shared_peer *peer = live_peer(self, rank);
    int count = 0;
    while (peer != NULL && count < FRAMES_PER_TURN && send_next(self, rank, peer)) {
        count++;
    }
    return count > 0;
}

/* The ending is looked at first, so all that was sent before it is then seen. */
static bool receive_share(covey_shared_bulk *self, int rank, shared_peer *peer)
{
    const covey_ring_ending ending = covey_rings_ending_of(&self->rings, rank);
    covey_frame frame;
    int count = 0;
    for (; count < FRAMES_PER_TURN && covey_rings_receive(&self->rings, rank, &frame) == COVEY_OK; count++) {
        const char *fault = covey_dialogue_feed(&peer->dialogue, &peer->reader, frame.payload, frame.bytes);
        covey_rings_release(&self->rings, rank);
        if (fault != NULL) {
            cut(self, rank, fault);
            return true;
        }
    }
    if (count < FRAMES_PER_TURN && ending != COVEY_RING_OPEN) {
        peer->dialogue.has_heard_farewell = ending == COVEY_RING_DEPARTED;
        covey_dialogue_end(&peer->dialogue, "has cut it off");
    }
    return count > 0;
}

covey_status covey_shared_bulk_check(const covey_shared_bulk *self, int peer)
{
    return self->peers != NULL && self->peers[peer] != NULL ? covey_dialogue_check(&self->peers[peer]->dialogue)
                                                            : COVEY_OK;
}

covey_status covey_shared_bulk_start(covey_shared_bulk *self, const covey_transfer *transfer, covey_protocol_kind kind)
{
    COVEY_TRY(list_peers(self));
    COVEY_TRY(meet(self, transfer->peer));
    COVEY_TRY(covey_shared_bulk_check(self, transfer->peer));
    COVEY_TRY(covey_bulk_start(&self->peers[transfer->peer]->dialogue.bulk, transfer, kind));
    send_share(self, transfer->peer);
    return COVEY_OK;
}

bool covey_shared_bulk_conceal(covey_shared_bulk *self, const covey_key *key)
{
    const size_t events = self->ledger.events.count;
    for (int rank = 0; rank < self->rings.size; rank++) {
        const shared_peer *peer = live_peer(self, rank);
        if (peer != NULL && covey_bulk_uses(&peer->dialogue.bulk, key->words[0])) {
            cut(self, rank, COVEY_BULK_EVICTION);
        }
    }
    covey_exposures_remove(&self->ledger.exposures, key->words[0]);
    return self->ledger.events.count > events;
}

covey_status covey_shared_bulk_advance(covey_shared_bulk *self, bool *has_moved)
{
    *has_moved = false;
    COVEY_TRY(list_peers(self));
    for (int rank = covey_rings_next_sender(&self->rings, 0); rank >= 0;
         rank = covey_rings_next_sender(&self->rings, rank + 1)) {
        COVEY_TRY(meet(self, rank));
        shared_peer *peer = live_peer(self, rank);
        *has_moved |= peer != NULL && receive_share(self, rank, peer);
    }
    for (int rank = 0; rank < self->rings.size; rank++) {
        *has_moved |= send_share(self, rank);
    }
    return COVEY_OK;
}

bool covey_shared_bulk_is_busy(const covey_shared_bulk *self)
{
    for (int rank = 0; rank < self->rings.size; rank++) {
        const shared_peer *peer = live_peer(self, rank);
        if (peer != NULL && !covey_bulk_is_idle(&peer->dialogue.bulk)) {
            return true;
        }
    }
    return false;
}

static bool has_had_traffic(const covey_rings *rings, int rank)
{
    return rings->cursors[rank].is_announced || covey_rings_next_sender(rings, rank) == rank;
}

void covey_shared_bulk_leave(covey_shared_bulk *self, const covey_rings *frames, covey_ring_ending ending)
{
    for (int rank = 0; rank < self->rings.size && !self->has_left; rank++) {
        const bool has_gone = self->peers != NULL && self->peers[rank] != NULL && live_peer(self, rank) == NULL;
        if (!has_gone && (has_had_traffic(frames, rank) || has_had_traffic(&self->rings, rank))) {
            covey_rings_end(&self->rings, rank, ending);
        }
    }
    self->has_left = true;
}

void covey_shared_bulk_close(covey_shared_bulk *self)
{
    for (int rank = 0; self->peers != NULL && rank < self->rings.size; rank++) {
        free(self->peers[rank]);
    }
    free((void *)self->peers);
    covey_ledger_free(&self->ledger);
    covey_rings_close(&self->rings);
}
