#include "collective/exchange.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/integer.h"

#define NUMBER_MASK ((UINT64_C(1) << 48) - 1)
#define MOST_HELD ((uint64_t)64 << 20)

enum { EVENTS_AT_ONCE = 64, FRAMES_AT_ONCE = 64 };

/* The first word of a header holds the kind, the channel and the number. For the first two kinds the others hold the
 * tag, the size and the check. A ticket names a large parcel to its own rank. */
typedef enum frame_kind {
    FRAME_SMALL, /* the start of the data */
    FRAME_OFFER, /* the sender's ticket */
    FRAME_MORE,  /* more of the latest small message */
    FRAME_READY  /* a key; the header goes on with the sender's ticket and the receiver's */
} frame_kind;

/* What a parcel is. The last two are the exchange's own, lie on the heap, and have their data behind them. */
enum phase { PHASE_SEND, PHASE_RECEIVE, PHASE_EXPOSED, PHASE_HELD, PHASE_EARLY };

/* Where it waits. */
typedef enum queue_name {
    QUEUE_OUTBOX,  /* for room for its frames */
    QUEUE_OFFERED, /* for FRAME_READY */
    QUEUE_READY,   /* for room for its write */
    QUEUE_WRITING, /* for COVEY_EVENT_DONE */
    QUEUE_POSTED,  /* for its message */
    QUEUE_LANDING, /* for COVEY_EVENT_LANDED */
    QUEUE_EARLY,   /* for its receive */
    QUEUES
} queue_name;

typedef struct queue {
    covey_parcel *first, *last;
} queue;

typedef struct partner {
    struct partner *next, *next_busy;
    int rank;
    bool is_busy; /* it is in the list of those with something in QUEUE_OUTBOX or QUEUE_READY */
    bool has_closed;
    covey_error *loss;
    covey_parcel *filling; /* takes the next FRAME_MORE */
    queue queues[QUEUES];
} partner;

struct covey_exchange {
    covey_transport *transport;
    int rank, size;
    uint64_t tickets, held_count, held_bytes, early_count, traffic;
    bool has_moved, has_dispute;
    covey_envelope dispute;
    partner *first, *first_busy;
    partner *partners[]; /* made on first use */
};

static void push(queue *line, covey_parcel *parcel)
{
    parcel->next = NULL;
    *(line->first == NULL ? &line->first : &line->last->next) = parcel;
    line->last = parcel;
}

static covey_parcel *take_after(queue *line, covey_parcel *before)
{
    covey_parcel **link = before != NULL ? &before->next : &line->first;
    covey_parcel *parcel = *link;
    *link = parcel->next;
    if (line->last == parcel) {
        line->last = before;
    }
    return parcel;
}

static covey_parcel *take_ticket(queue *line, uint64_t ticket)
{
    for (covey_parcel *each = line->first, *before = NULL; each != NULL; before = each, each = each->next) {
        if (each->ticket == ticket) {
            return take_after(line, before);
        }
    }
    return NULL;
}

static covey_parcel *take_match(queue *line, const covey_envelope *wanted)
{
    for (covey_parcel *each = line->first, *before = NULL; each != NULL; before = each, each = each->next) {
        if (each->envelope.tag == wanted->tag && each->envelope.channel == wanted->channel &&
            ((each->envelope.number ^ wanted->number) & NUMBER_MASK) == 0) {
            return take_after(line, before);
        }
    }
    return NULL;
}

static bool is_small(const covey_parcel *parcel)
{
    return parcel->envelope.bytes <= COVEY_EXCHANGE_SMALL;
}

static bool is_of_call(const covey_envelope *envelope)
{
    return envelope->channel == COVEY_CHANNEL_HOST_CALLS || envelope->channel == COVEY_CHANNEL_GPU_CALLS;
}

static void finish(covey_exchange *self, covey_parcel *parcel)
{
    self->has_moved = true;
    if (parcel->phase == PHASE_HELD) {
        self->held_count--;
        self->held_bytes -= sizeof *parcel + parcel->envelope.bytes;
        free(parcel);
        return;
    }
    parcel->is_done = true;
    if (parcel->finished != NULL) {
        parcel->finished(parcel);
    }
}

static covey_parcel *own_parcel(int peer, const covey_envelope *envelope, enum phase phase)
{
    covey_parcel *parcel = malloc(sizeof *parcel + (envelope->bytes <= COVEY_EXCHANGE_SMALL ? envelope->bytes : 0));
    if (parcel != NULL) {
        *parcel = (covey_parcel){.peer = peer, .envelope = *envelope, .memory = parcel + 1, .phase = (int)phase};
    }
    return parcel;
}

static partner *partner_of(covey_exchange *self, int rank)
{
    if (self->partners[rank] == NULL && (self->partners[rank] = calloc(1, sizeof(partner))) != NULL) {
        self->partners[rank]->rank = rank;
        self->partners[rank]->next = self->first;
        self->first = self->partners[rank];
    }
    return self->partners[rank];
}

static covey_status fail_gone(const covey_exchange *self, const partner *peer)
{
    if (peer->loss != NULL) {
        return covey_error_restore(peer->loss);
    }
    return covey_fail_ranks(COVEY_ERROR_PEER_LOST, &peer->rank, 1,
                            "rank %d has closed the communicator, and rank %d still needs it", peer->rank, self->rank);
}

static covey_status fail_malformed(const partner *peer)
{
    return covey_fail_ranks(COVEY_ERROR_PEER_LOST, &peer->rank, 1, "rank %d sent a malformed message", peer->rank);
}

static covey_status check_agreement(covey_exchange *self, const covey_parcel *receive, const covey_envelope *sent)
{
    if (sent->bytes == receive->envelope.bytes && sent->check == receive->envelope.check) {
        return COVEY_OK;
    }
    self->has_dispute = true;
    self->dispute = *sent;
    const int peer = receive->peer;
    const int ranks[] = {peer < self->rank ? peer : self->rank, peer < self->rank ? self->rank : peer};
    if (is_of_call(sent)) {
        return covey_fail_ranks(COVEY_ERROR_MISMATCH, ranks, 2,
                                "a collective disagrees: rank %d sends %" PRIu64 " bytes, and rank %d expects %" PRIu64
                                "; all ranks must make the same calls, with counts that match",
                                peer, sent->bytes, self->rank, receive->envelope.bytes);
    }
    return covey_fail_ranks(COVEY_ERROR_MISMATCH, ranks, 2,
                            "a message with tag %" PRId64 " disagrees: rank %d sends %" PRIu64
                            " bytes, and rank %d receives %" PRIu64 " bytes; the sizes must be equal",
                            (int64_t)sent->tag, peer, sent->bytes, self->rank, receive->envelope.bytes);
}

/* ---- Sending ---------------------------------------------------------------------------------------------------- */

static covey_frame frame_of(frame_kind kind, const covey_envelope *envelope, const void *payload, size_t bytes)
{
    const uint64_t first = (uint64_t)kind | (uint64_t)envelope->channel << 8 | envelope->number << 16;
    return (covey_frame){{first, envelope->tag, envelope->bytes, envelope->check}, payload, bytes};
}

static covey_status send_data(covey_exchange *self, covey_parcel *parcel)
{
    covey_transport *transport = self->transport;
    do {
        const size_t bytes = covey_smaller(parcel->envelope.bytes - parcel->moved, transport->most_payload);
        const covey_frame frame = frame_of(parcel->moved == 0 ? FRAME_SMALL : FRAME_MORE, &parcel->envelope,
                                           bytes > 0 ? (char *)parcel->memory + parcel->moved : NULL, bytes);
        COVEY_TRY(transport->ops->send(transport, parcel->peer, &frame));
        parcel->moved += bytes;
    } while (parcel->moved < parcel->envelope.bytes);
    return COVEY_OK;
}

static covey_status send_frames(covey_exchange *self, covey_parcel *parcel)
{
    if (is_small(parcel)) {
        return send_data(self, parcel);
    }
    const covey_frame frame =
        parcel->phase == PHASE_EXPOSED
            ? (covey_frame){{FRAME_READY, parcel->peer_ticket, parcel->ticket}, &parcel->key, sizeof parcel->key}
            : frame_of(FRAME_OFFER, &parcel->envelope, &parcel->ticket, sizeof parcel->ticket);
    return self->transport->ops->send(self->transport, parcel->peer, &frame);
}

static covey_status empty_outbox(covey_exchange *self, partner *peer)
{
    for (queue *outbox = &peer->queues[QUEUE_OUTBOX]; outbox->first != NULL;) {
        COVEY_TRY(send_frames(self, outbox->first));
        covey_parcel *parcel = take_after(outbox, NULL);
        self->has_moved = true;
        if (is_small(parcel)) {
            finish(self, parcel);
        } else {
            push(&peer->queues[parcel->phase == PHASE_EXPOSED ? QUEUE_LANDING : QUEUE_OFFERED], parcel);
        }
    }
    return COVEY_OK;
}

static covey_status start_writes(covey_exchange *self, partner *peer)
{
    for (queue *ready = &peer->queues[QUEUE_READY]; ready->first != NULL;) {
        const covey_parcel *parcel = ready->first;
        const covey_transfer write = {.peer = peer->rank,
                                      .key = parcel->key,
                                      .local = {.memory = parcel->memory, .bytes = parcel->envelope.bytes},
                                      .cookie = parcel->ticket,
                                      .note = parcel->peer_ticket};
        COVEY_TRY(self->transport->ops->write(self->transport, &write));
        push(&peer->queues[QUEUE_WRITING], take_after(ready, NULL));
        self->has_moved = true;
    }
    return COVEY_OK;
}

/* Hands the transport what it will take, and leaves the rest to advancing. So it does if the transport knows of the
 * peer's end before this has heard, since the event will tell how it went. */
static covey_status flush(covey_exchange *self, partner *peer)
{
    const covey_status frames = empty_outbox(self, peer);
    const covey_status writes = frames > COVEY_IN_PROGRESS ? frames : start_writes(self, peer);
    if (writes > COVEY_IN_PROGRESS && (writes != COVEY_ERROR_PEER_LOST || peer->has_closed)) {
        return writes;
    }
    if ((frames != COVEY_OK || writes != COVEY_OK) && !peer->is_busy) {
        peer->is_busy = true;
        peer->next_busy = self->first_busy;
        self->first_busy = peer;
    }
    return COVEY_OK;
}

/* Lets a small send finish, by putting a copy in its place at the end of the outbox. */
static void hold(covey_exchange *self, queue *outbox, covey_parcel *before, covey_parcel *parcel)
{
    const uint64_t bytes = sizeof *parcel + parcel->envelope.bytes;
    covey_parcel *copy =
        self->held_bytes + bytes <= MOST_HELD ? own_parcel(parcel->peer, &parcel->envelope, PHASE_HELD) : NULL;
    if (copy == NULL) {
        return;
    }
    if (parcel->envelope.bytes > 0) {
        memcpy(copy->memory, parcel->memory, parcel->envelope.bytes);
    }
    copy->moved = parcel->moved;
    self->held_count++;
    self->held_bytes += bytes;
    take_after(outbox, before);
    push(outbox, copy);
    finish(self, parcel);
}

covey_status covey_exchange_send(covey_exchange *self, covey_parcel *parcel)
{
    partner *peer = partner_of(self, parcel->peer);
    if (peer == NULL) {
        return covey_fail_memory();
    }
    parcel->phase = PHASE_SEND;
    parcel->ticket = ++self->tickets;
    if (peer->has_closed) {
        if (peer->loss != NULL || !is_small(parcel)) {
            return fail_gone(self, peer);
        }
        finish(self, parcel);
        return COVEY_OK;
    }
    queue *outbox = &peer->queues[QUEUE_OUTBOX];
    covey_parcel *before = outbox->last;
    push(outbox, parcel);
    COVEY_TRY(flush(self, peer));
    if (outbox->first != NULL && is_small(parcel)) {
        hold(self, outbox, outbox->first == parcel ? NULL : before, parcel);
    }
    return COVEY_OK;
}

/* ---- Receiving -------------------------------------------------------------------------------------------------- */

static covey_status answer_offer(covey_exchange *self, partner *peer, covey_parcel *parcel, uint64_t ticket)
{
    if (peer->has_closed) {
        return fail_gone(self, peer);
    }
    const covey_extent extent = {.memory = parcel->memory, .bytes = parcel->envelope.bytes};
    COVEY_TRY(self->transport->ops->expose(self->transport, &extent, peer->rank, COVEY_RIGHT_WRITE, &parcel->key));
    parcel->phase = PHASE_EXPOSED;
    parcel->ticket = ++self->tickets;
    parcel->peer_ticket = ticket;
    push(&peer->queues[QUEUE_OUTBOX], parcel);
    return flush(self, peer);
}

static covey_status fill(covey_exchange *self, partner *peer, const void *data, size_t bytes)
{
    covey_parcel *parcel = peer->filling;
    if (parcel == NULL || bytes > parcel->envelope.bytes - parcel->moved) {
        return fail_malformed(peer);
    }
    if (bytes > 0) {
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

static covey_status take_early(covey_exchange *self, partner *peer, covey_parcel *parcel, const covey_parcel *early)
{
    covey_parcel *other = peer->filling != early ? peer->filling : NULL;
    peer->filling = other;
    COVEY_TRY(check_agreement(self, parcel, &early->envelope));
    if (!is_small(parcel)) {
        return answer_offer(self, peer, parcel, early->peer_ticket);
    }
    peer->filling = parcel;
    const covey_status status = fill(self, peer, early->memory, early->moved);
    peer->filling = other != NULL ? other : peer->filling;
    return status;
}

covey_status covey_exchange_receive(covey_exchange *self, covey_parcel *parcel)
{
    partner *peer = partner_of(self, parcel->peer);
    if (peer == NULL) {
        return covey_fail_memory();
    }
    parcel->phase = PHASE_RECEIVE;
    covey_parcel *early = take_match(&peer->queues[QUEUE_EARLY], &parcel->envelope);
    if (early == NULL && peer->has_closed) {
        return fail_gone(self, peer);
    }
    if (early == NULL) {
        push(&peer->queues[QUEUE_POSTED], parcel);
        return COVEY_OK;
    }
    const covey_status status = take_early(self, peer, parcel, early);
    self->early_count--;
    free(early);
    return status;
}

static covey_status take_message(covey_exchange *self, partner *peer, const covey_frame *frame, bool is_offer)
{
    const uint64_t channel = frame->header[0] >> 8 & 0xff;
    uint64_t ticket = 0;
    if (channel >= COVEY_CHANNELS || peer->filling != NULL || is_offer != (frame->header[2] > COVEY_EXCHANGE_SMALL) ||
        (is_offer && frame->bytes != sizeof ticket)) {
        return fail_malformed(peer);
    }
    const covey_envelope envelope = {(covey_channel)channel, frame->header[0] >> 16, frame->header[1], frame->header[2],
                                     frame->header[3]};
    if (is_offer) {
        memcpy(&ticket, frame->payload, sizeof ticket);
    }
    covey_parcel *parcel = take_match(&peer->queues[QUEUE_POSTED], &envelope);
    if (parcel != NULL) {
        COVEY_TRY(check_agreement(self, parcel, &envelope));
    } else if ((parcel = own_parcel(peer->rank, &envelope, PHASE_EARLY)) != NULL) {
        parcel->peer_ticket = ticket;
        push(&peer->queues[QUEUE_EARLY], parcel);
        self->early_count++;
    } else {
        return covey_fail_memory();
    }
    if (is_offer) {
        return parcel->phase == PHASE_EARLY ? COVEY_OK : answer_offer(self, peer, parcel, ticket);
    }
    peer->filling = parcel;
    return fill(self, peer, frame->payload, frame->bytes);
}

static covey_status take_ready(covey_exchange *self, partner *peer, const covey_frame *frame)
{
    covey_parcel *parcel = take_ticket(&peer->queues[QUEUE_OFFERED], frame->header[1]);
    if (parcel == NULL || frame->bytes != sizeof parcel->key) {
        return fail_malformed(peer);
    }
    memcpy(&parcel->key, frame->payload, sizeof parcel->key);
    parcel->peer_ticket = frame->header[2];
    push(&peer->queues[QUEUE_READY], parcel);
    return flush(self, peer);
}

static covey_status take_frame(covey_exchange *self, partner *peer, const covey_frame *frame)
{
    const uint64_t kind = frame->header[0] & 0xff;
    if (kind == FRAME_SMALL || kind == FRAME_OFFER) {
        return take_message(self, peer, frame, kind == FRAME_OFFER);
    }
    if (kind == FRAME_MORE) {
        return fill(self, peer, frame->payload, frame->bytes);
    }
    return kind == FRAME_READY ? take_ready(self, peer, frame) : fail_malformed(peer);
}

static covey_status take_frames(covey_exchange *self, int rank, uint64_t most)
{
    covey_transport *transport = self->transport;
    covey_frame frame;
    for (; most > 0 && transport->ops->receive(transport, rank, &frame) == COVEY_OK; most--) {
        partner *peer = partner_of(self, rank);
        COVEY_TRY(peer != NULL ? take_frame(self, peer, &frame) : covey_fail_memory());
        transport->ops->release(transport, rank);
        self->has_moved = true;
    }
    return COVEY_OK;
}

/* A peer's end is a failure only for work that needs it. Small sends to one that has closed are dropped. */
static covey_status take_end(covey_exchange *self, partner *peer, const covey_event *event)
{
    if (event->kind == COVEY_EVENT_LOST && peer->loss == NULL) {
        if ((peer->loss = malloc(sizeof *peer->loss)) == NULL) {
            return event->status;
        }
        *peer->loss = *covey_error_current();
    }
    COVEY_TRY(take_frames(self, peer->rank, UINT64_MAX));
    peer->has_closed = true;
    queue *outbox = &peer->queues[QUEUE_OUTBOX];
    while (peer->loss == NULL && outbox->first != NULL && is_small(outbox->first)) {
        finish(self, take_after(outbox, NULL));
    }
    bool is_needed = peer->filling != NULL;
    for (int name = 0; name < QUEUES; name++) {
        is_needed |= name != QUEUE_EARLY && name != QUEUE_WRITING && peer->queues[name].first != NULL;
    }
    return is_needed ? fail_gone(self, peer) : COVEY_OK;
}

static covey_status take_event(covey_exchange *self, const covey_event *event)
{
    partner *peer = partner_of(self, event->peer);
    if (peer == NULL) {
        return covey_fail_memory();
    }
    self->has_moved = true;
    if (event->kind == COVEY_EVENT_CLOSED || event->kind == COVEY_EVENT_LOST) {
        return take_end(self, peer, event);
    }
    COVEY_TRY(event->status);
    const bool has_landed = event->kind == COVEY_EVENT_LANDED;
    covey_parcel *parcel = take_ticket(&peer->queues[has_landed ? QUEUE_LANDING : QUEUE_WRITING], event->value);
    if (parcel == NULL) {
        return fail_malformed(peer);
    }
    if (has_landed) {
        self->transport->ops->conceal(self->transport, &parcel->key);
    }
    finish(self, parcel);
    return COVEY_OK;
}

static covey_status take_events(covey_exchange *self)
{
    for (int left = EVENTS_AT_ONCE; left > 0; left--) {
        covey_event event;
        const covey_status status = self->transport->ops->poll(self->transport, &event);
        if (status == COVEY_IN_PROGRESS) {
            break;
        }
        COVEY_TRY(status != COVEY_OK ? status : take_event(self, &event));
    }
    return COVEY_OK;
}

covey_status covey_exchange_advance(covey_exchange *self)
{
    covey_transport *transport = self->transport;
    self->has_moved = false;
    COVEY_TRY(take_events(self));
    for (int rank = 0; rank < self->size && (rank = transport->ops->next_sender(transport, rank)) >= 0; rank++) {
        COVEY_TRY(take_frames(self, rank, FRAMES_AT_ONCE));
    }
    partner *busy = self->first_busy;
    self->first_busy = NULL;
    while (busy != NULL) {
        partner *peer = busy;
        busy = peer->next_busy;
        peer->is_busy = false;
        COVEY_TRY(flush(self, peer));
    }
    const uint64_t before = self->traffic;
    self->traffic = transport->counters.bytes_sent + transport->counters.bytes_received;
    return self->has_moved || self->traffic != before ? COVEY_OK : COVEY_IN_PROGRESS;
}

bool covey_exchange_is_holding(const covey_exchange *self)
{
    return self->held_count > 0;
}

int covey_exchange_find_held(const covey_exchange *self)
{
    return self->held_count > 0 && self->first_busy != NULL ? self->first_busy->rank : -1;
}

int covey_exchange_find_stray(const covey_exchange *self, covey_channel channel, uint64_t number, uint64_t check)
{
    for (const partner *peer = self->first; self->early_count > 0 && peer != NULL; peer = peer->next) {
        for (const covey_parcel *each = peer->queues[QUEUE_EARLY].first; each != NULL; each = each->next) {
            const uint64_t ahead = (each->envelope.number - number) & NUMBER_MASK;
            if (each->envelope.channel == channel &&
                (ahead > NUMBER_MASK / 2 || (ahead == 0 && each->envelope.check != check))) {
                return peer->rank;
            }
        }
    }
    return -1;
}

const covey_envelope *covey_exchange_dispute(const covey_exchange *self)
{
    return self->has_dispute ? &self->dispute : NULL;
}

static void forget_all(covey_exchange *self)
{
    while (self->first != NULL) {
        partner *peer = self->first;
        for (queue *line = peer->queues; line < peer->queues + QUEUES; line++) {
            while (line->first != NULL) {
                covey_parcel *parcel = take_after(line, NULL);
                if (parcel->phase == PHASE_EXPOSED) {
                    self->transport->ops->conceal(self->transport, &parcel->key);
                } else if (parcel->phase == PHASE_HELD || parcel->phase == PHASE_EARLY) {
                    free(parcel);
                }
            }
        }
        self->first = peer->next;
        self->partners[peer->rank] = NULL;
        free(peer->loss);
        free(peer);
    }
    self->first_busy = NULL;
    self->held_count = self->held_bytes = self->early_count = 0;
}

void covey_exchange_drop(covey_exchange *self)
{
    self->transport->ops->quiesce(self->transport);
    forget_all(self);
}

covey_status covey_exchange_open(covey_transport *transport, int rank, int size, covey_exchange **exchange)
{
    covey_exchange *self = calloc(1, sizeof *self + (size_t)size * sizeof(partner *));
    if (self == NULL) {
        return covey_fail_memory();
    }
    self->transport = transport;
    self->rank = rank;
    self->size = size;
    *exchange = self;
    return COVEY_OK;
}

void covey_exchange_close(covey_exchange *self)
{
    if (self != NULL) {
        forget_all(self);
        free(self);
    }
}
