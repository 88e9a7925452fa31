/* The events that a transport has not yet handed over, oldest first. */
#ifndef COVEY_TRANSPORT_EVENTS_H
#define COVEY_TRANSPORT_EVENTS_H

#include "transport/transport.h"

/* Valid as zeroes. */
typedef struct covey_events {
    struct covey_queued_event *ring;
    size_t first, count, capacity;
    bool has_overflowed;
} covey_events;

/* A `failure` makes the event's status COVEY_ERROR_PEER_LOST. It is the whole message, and must last until the event is
 * taken. If memory runs out, taking fails from then on. */
void covey_events_add(covey_events *self, covey_event_kind kind, int peer, uint64_t value, const char *failure);

/* Returns as a transport's poll does. */
covey_status covey_events_take(covey_events *self, covey_event *event);
void covey_events_free(covey_events *self);

#endif
