/* The frames that come to the exchange, and their matching with receives. */
#include <inttypes.h>
#include <string.h>

#include "collective/exchange_state.h"

covey_status covey_exchange_compare(covey_exchange *self, const covey_parcel *own, const covey_envelope *theirs)
{
    if (theirs->bytes == own->envelope.bytes && theirs->check == own->envelope.check) {
        return COVEY_OK;
    }
    self->has_dispute = true;
    self->dispute = *theirs;
    const bool sends = own->phase == PHASE_SEND;
    const int sender = sends ? self->rank : own->peer;
    const int receiver = sends ? own->peer : self->rank;
    const uint64_t sent = sends ? own->envelope.bytes : theirs->bytes;
    const uint64_t wanted = sends ? theirs->bytes : own->envelope.bytes;
    const int ranks[] = {sender < receiver ? sender : receiver, sender < receiver ? receiver : sender};
    if (is_of_call(theirs)) {
        return covey_fail_ranks(COVEY_ERROR_MISMATCH, ranks, 2,
                                "a collective disagrees: rank %d sends %" PRIu64 " bytes, and rank %d expects %" PRIu64
                                "; all ranks must make the same calls, with counts that match",
                                sender, sent, receiver, wanted);
    }
    return covey_fail_ranks(COVEY_ERROR_MISMATCH, ranks, 2,
                            "a message with tag %" PRId64 " disagrees: rank %d sends %" PRIu64
                            " bytes, and rank %d receives %" PRIu64 " bytes; the sizes must be equal",
                            (int64_t)theirs->tag, sender, sent, receiver, wanted);
}

static covey_parcel *find_match(const covey_parcel_queue *line, const covey_envelope *wanted, enum phase phase)
{
    covey_parcel *each = line->first;
    while (each != NULL && (each->phase != (int)phase || !matches(each, wanted))) {
        each = each->next;
    }
    return each;
}

/* Answers the offer with that ticket, or for 0 invites the write. */
static covey_status open_buffer(covey_exchange *self, covey_partner *peer, covey_parcel *parcel, uint64_t ticket)
{
    if (peer->has_closed) {
        return fail_gone(self, peer);
    }
    const covey_extent extent = extent_of(parcel);
    COVEY_TRY(self->transport->ops->expose(self->transport, &extent, peer->rank, COVEY_RIGHT_WRITE, &parcel->key));
    parcel->phase = PHASE_EXPOSED;
    parcel->ticket = ++self->tickets;
    parcel->peer_ticket = ticket;
    push(&peer->queues[QUEUE_OUTBOX], parcel);
    return covey_exchange_flush(self, peer);
}

static covey_status fill(covey_exchange *self, covey_partner *peer, const void *data, size_t bytes)
{
    covey_parcel *parcel = peer->filling;
    if (parcel == NULL || bytes > parcel->envelope.bytes - parcel->moved) {
        return fail_malformed(peer);
    }
    if (bytes > 0 && data != parcel->memory) {
        memcpy((char *)parcel->memory + parcel->moved, data, bytes);
    }
    parcel->moved += bytes;
    if (parcel->moved == parcel->envelope.bytes) {
        peer->filling = NULL;
        if (parcel->phase != PHASE_EARLY) {
            finish(self, parcel);
        }
    }
    return COVEY_OK;
}

static covey_status take_early(covey_exchange *self, covey_partner *peer, covey_parcel *parcel,
                               const covey_parcel *early)
{
    covey_parcel *other = peer->filling != early ? peer->filling : NULL;
    peer->filling = other;
    COVEY_TRY(covey_exchange_compare(self, parcel, &early->envelope));
    if (!is_small(parcel)) {
        return open_buffer(self, peer, parcel, early->peer_ticket);
    }
    peer->filling = parcel;
    const covey_status status = fill(self, peer, early->memory, early->moved);
    peer->filling = other != NULL ? other : peer->filling;
    return status;
}

/* No later receive can take this one's message, and only that message or a drop ends it. */
static void expect(covey_exchange *self, const covey_parcel *parcel)
{
    const covey_frame frame = frame_of(FRAME_SMALL, &parcel->envelope, NULL, 0);
    covey_expectation *expected = &self->transport->expected;
    *expected = (covey_expectation){.is_set = ++self->posted_count == 1,
                                    .peer = parcel->peer,
                                    .place = parcel->memory,
                                    .bytes = is_small(parcel) ? parcel->envelope.bytes : 0};
    memcpy(expected->header, frame.header, sizeof frame.header);
}

covey_status covey_exchange_receive(covey_exchange *self, covey_parcel *parcel)
{
    covey_partner *peer = partner_of(self, parcel->peer);
    if (peer == NULL) {
        return covey_fail_memory();
    }
    parcel->phase = PHASE_RECEIVE;
    covey_parcel *early = take_match(&peer->queues[QUEUE_EARLY], &parcel->envelope);
    if (early == NULL && peer->has_closed) {
        return fail_gone(self, peer);
    }
    if (early == NULL && !is_small(parcel) && is_of_call(&parcel->envelope)) {
        return open_buffer(self, peer, parcel, 0);
    }
    if (early == NULL) {
        push(&peer->queues[QUEUE_POSTED], parcel);
        expect(self, parcel);
        return COVEY_OK;
    }
    const covey_status status = take_early(self, peer, parcel, early);
    self->early_count--;
    free(early);
    return status;
}

covey_status covey_exchange_probe(const covey_exchange *self, int rank, const covey_envelope *wanted)
{
    const covey_partner *peer = self->partners[rank];
    if (peer != NULL && find_match(&peer->queues[QUEUE_EARLY], wanted, PHASE_EARLY) != NULL) {
        return COVEY_OK;
    }
    return peer != NULL && peer->has_closed ? fail_gone(self, peer) : COVEY_IN_PROGRESS;
}

static covey_envelope envelope_of(const covey_frame *frame)
{
    return (covey_envelope){(covey_channel)(frame->header[0] >> 8 & 0xff), frame->header[0] >> 16, frame->header[1],
                            frame->header[2], frame->header[3]};
}

static covey_parcel *keep_early(covey_exchange *self, covey_partner *peer, queue_name name,
                                const covey_envelope *envelope, uint64_t ticket)
{
    covey_parcel *parcel = own_parcel(peer->rank, envelope, PHASE_EARLY);
    if (parcel != NULL) {
        parcel->peer_ticket = ticket;
        push(&peer->queues[name], parcel);
        self->early_count++;
    }
    return parcel;
}

/* A collective's receive that has invited its write, or is about to. */
static covey_parcel *find_inviter(const covey_partner *peer, const covey_envelope *envelope)
{
    if (!is_of_call(envelope)) {
        return NULL;
    }
    covey_parcel *parcel = find_match(&peer->queues[QUEUE_LANDING], envelope, PHASE_EXPOSED);
    return parcel != NULL ? parcel : find_match(&peer->queues[QUEUE_OUTBOX], envelope, PHASE_EXPOSED);
}

/* The offer has crossed the invitation. If that has not left yet, it turns into the answer. */
static covey_status answer_anyway(covey_exchange *self, covey_partner *peer, covey_parcel *parcel, uint64_t ticket)
{
    parcel->peer_ticket = ticket;
    if (take_ticket(&peer->queues[QUEUE_LANDING], parcel->ticket) != NULL) {
        push(&peer->queues[QUEUE_OUTBOX], parcel);
    }
    return covey_exchange_flush(self, peer);
}

static covey_status take_message(covey_exchange *self, covey_partner *peer, const covey_frame *frame, bool is_offer)
{
    const covey_envelope envelope = envelope_of(frame);
    uint64_t ticket = 0;
    if (envelope.channel >= COVEY_CHANNELS || peer->filling != NULL ||
        is_offer != (envelope.bytes > COVEY_EXCHANGE_SMALL) || (is_offer && frame->bytes != sizeof ticket)) {
        return fail_malformed(peer);
    }
    if (is_offer) {
        memcpy(&ticket, frame->payload, sizeof ticket);
    }
    peer->tallies[envelope.channel].arrived++;
    covey_parcel *parcel = take_match(&peer->queues[QUEUE_POSTED], &envelope);
    if (parcel != NULL) {
        self->posted_count--;
        self->transport->expected.is_set = false;
        COVEY_TRY(covey_exchange_compare(self, parcel, &envelope));
    } else if ((parcel = find_inviter(peer, &envelope)) != NULL) {
        COVEY_TRY(covey_exchange_compare(self, parcel, &envelope));
        return answer_anyway(self, peer, parcel, ticket);
    } else if ((parcel = keep_early(self, peer, QUEUE_EARLY, &envelope, ticket)) == NULL) {
        return covey_fail_memory();
    }
    if (is_offer) {
        return parcel->phase == PHASE_EARLY ? COVEY_OK : open_buffer(self, peer, parcel, ticket);
    }
    peer->filling = parcel;
    return fill(self, peer, frame->payload, frame->bytes);
}

static covey_status take_invitation(covey_exchange *self, covey_partner *peer, const covey_frame *frame)
{
    const covey_envelope envelope = envelope_of(frame);
    covey_invitation invitation;
    if (!is_of_call(&envelope) || envelope.bytes <= COVEY_EXCHANGE_SMALL || frame->bytes != sizeof invitation) {
        return fail_malformed(peer);
    }
    memcpy(&invitation, frame->payload, sizeof invitation);
    covey_parcel *parcel = take_match(&peer->queues[QUEUE_UNINVITED], &envelope);
    if (parcel != NULL) {
        self->uninvited_count--;
        return covey_exchange_accept(self, peer, parcel, &envelope, &invitation);
    }
    if (find_match(&peer->queues[QUEUE_OFFERED], &envelope, PHASE_SEND) != NULL ||
        find_match(&peer->queues[QUEUE_OUTBOX], &envelope, PHASE_SEND) != NULL) {
        return COVEY_OK;
    }
    if ((parcel = keep_early(self, peer, QUEUE_INVITING, &envelope, invitation.ticket)) == NULL) {
        return covey_fail_memory();
    }
    parcel->key = invitation.key;
    return COVEY_OK;
}

static covey_status take_ready(covey_exchange *self, covey_partner *peer, const covey_frame *frame)
{
    covey_parcel *parcel = take_ticket(&peer->queues[QUEUE_OFFERED], frame->header[1]);
    if (parcel == NULL || frame->bytes != sizeof parcel->key) {
        return fail_malformed(peer);
    }
    memcpy(&parcel->key, frame->payload, sizeof parcel->key);
    parcel->peer_ticket = frame->header[2];
    push(&peer->queues[QUEUE_READY], parcel);
    return covey_exchange_flush(self, peer);
}

static covey_status take_frame(covey_exchange *self, covey_partner *peer, const covey_frame *frame)
{
    const uint64_t kind = frame->header[0] & 0xff;
    if (kind == FRAME_SMALL || kind == FRAME_OFFER) {
        return take_message(self, peer, frame, kind == FRAME_OFFER);
    }
    if (kind == FRAME_INVITATION) {
        return take_invitation(self, peer, frame);
    }
    if (kind == FRAME_MORE) {
        return fill(self, peer, frame->payload, frame->bytes);
    }
    return kind == FRAME_READY ? take_ready(self, peer, frame) : fail_malformed(peer);
}

covey_status covey_exchange_take_frames(covey_exchange *self, int rank, uint64_t most)
{
    covey_transport *transport = self->transport;
    covey_frame frame;
    for (; most > 0 && transport->ops->receive(transport, rank, &frame) == COVEY_OK; most--) {
        covey_partner *peer = partner_of(self, rank);
        COVEY_TRY(peer != NULL ? take_frame(self, peer, &frame) : covey_fail_memory());
        transport->ops->release(transport, rank);
        self->has_moved = true;
    }
    return COVEY_OK;
}
