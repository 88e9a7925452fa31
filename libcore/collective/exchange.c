/* The exchange's life, and the transport's events. */
#include "collective/exchange_state.h"

enum { EVENTS_AT_ONCE = 64, FRAMES_AT_ONCE = 64 };

/* A peer's end is a failure only for work that needs it. Small sends to one that has closed are dropped. */
static covey_status take_end(covey_exchange *self, covey_partner *peer, const covey_event *event)
{
    if (event->kind == COVEY_EVENT_LOST && peer->loss == NULL) {
        if ((peer->loss = malloc(sizeof *peer->loss)) == NULL) {
            return event->status;
        }
        *peer->loss = *covey_error_current();
        self->first_lost = self->first_lost != NULL ? self->first_lost : peer;
    }
    COVEY_TRY(covey_exchange_take_frames(self, peer->rank, UINT64_MAX));
    peer->has_closed = true;
    covey_parcel_queue *outbox = &peer->queues[QUEUE_OUTBOX];
    while (outbox->first != NULL && may_drop(peer, outbox->first)) {
        finish(self, take_after(outbox, NULL));
    }
    bool is_needed = peer->filling != NULL;
    for (int name = 0; name < QUEUES; name++) {
        is_needed |= name < QUEUE_EARLY && name != QUEUE_WRITING && peer->queues[name].first != NULL;
    }
    return is_needed ? fail_gone(self, peer) : COVEY_OK;
}

static covey_status take_event(covey_exchange *self, const covey_event *event)
{
    covey_partner *peer = partner_of(self, event->peer);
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
    const uint64_t held = transport->counters.bytes_held;
    self->has_moved = false;
    COVEY_TRY(take_events(self));
    for (int rank = 0; rank < self->size && (rank = transport->ops->next_sender(transport, rank)) >= 0; rank++) {
        COVEY_TRY(covey_exchange_take_frames(self, rank, FRAMES_AT_ONCE));
    }
    covey_partner *busy = self->first_busy;
    self->first_busy = NULL;
    while (busy != NULL) {
        covey_partner *peer = busy;
        busy = peer->next_busy;
        peer->is_busy = false;
        COVEY_TRY(covey_exchange_flush(self, peer));
    }
    const uint64_t before = self->traffic;
    self->traffic = transport->counters.bytes_sent + transport->counters.bytes_received;
    const bool has_flowed = self->traffic != before || transport->counters.bytes_held != held;
    return self->has_moved || has_flowed ? COVEY_OK : COVEY_IN_PROGRESS;
}

covey_tally covey_exchange_tally(const covey_exchange *self, int peer, covey_channel channel)
{
    return self->partners[peer] != NULL ? self->partners[peer]->tallies[channel] : (covey_tally){0};
}

bool covey_exchange_is_holding(const covey_exchange *self)
{
    return self->held_count > 0 || self->transport->counters.bytes_held > 0;
}

int covey_exchange_find_held(const covey_exchange *self)
{
    return self->held_count > 0 && self->first_busy != NULL ? self->first_busy->rank : -1;
}

static bool holds_stray(const covey_parcel_queue *line, const covey_envelope *call, covey_excuse *excuses,
                        void *context)
{
    for (const covey_parcel *each = line->first; each != NULL; each = each->next) {
        const uint64_t ahead = (each->envelope.number - call->number) & NUMBER_MASK;
        if (each->envelope.channel == call->channel &&
            (ahead > NUMBER_MASK / 2 || (ahead == 0 && each->envelope.check != call->check)) &&
            (excuses == NULL || !excuses(context, &each->envelope))) {
            return true;
        }
    }
    return false;
}

int covey_exchange_find_stray(const covey_exchange *self, const covey_envelope *call, covey_excuse *excuses,
                              void *context)
{
    for (const covey_partner *peer = self->first; self->early_count > 0 && peer != NULL; peer = peer->next) {
        if (holds_stray(&peer->queues[QUEUE_EARLY], call, NULL, NULL) ||
            holds_stray(&peer->queues[QUEUE_INVITING], call, excuses, context)) {
            return peer->rank;
        }
    }
    return -1;
}

const covey_error *covey_exchange_find_loss(const covey_exchange *self, int *peer)
{
    if (self->first_lost == NULL) {
        return NULL;
    }
    *peer = self->first_lost->rank;
    return self->first_lost->loss;
}

void covey_exchange_excuse_loss(covey_exchange *self)
{
    self->first_lost->is_excused = true;
    self->first_lost = self->first;
    while (self->first_lost != NULL && (self->first_lost->loss == NULL || self->first_lost->is_excused)) {
        self->first_lost = self->first_lost->next;
    }
}

const covey_envelope *covey_exchange_dispute(const covey_exchange *self)
{
    return self->has_dispute ? &self->dispute : NULL;
}

static void forget_all(covey_exchange *self)
{
    while (self->first != NULL) {
        covey_partner *peer = self->first;
        for (covey_parcel_queue *line = peer->queues; line < peer->queues + QUEUES; line++) {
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
    self->transport->expected.is_set = false;
    self->first_busy = self->first_lost = NULL;
    self->held_count = self->held_bytes = self->early_count = self->posted_count = self->uninvited_count = 0;
}

void covey_exchange_drop(covey_exchange *self)
{
    self->transport->ops->quiesce(self->transport);
    forget_all(self);
}

covey_status covey_exchange_open(covey_transport *transport, int rank, int size, covey_exchange **exchange)
{
    covey_exchange *self = calloc(1, sizeof *self + (size_t)size * sizeof(covey_partner *));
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
