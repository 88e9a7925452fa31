#include "transport/events.h"

#include <stdlib.h>

#include "base/error.h"

enum { FIRST_CAPACITY = 64 };

typedef struct covey_queued_event {
    covey_event event;
    const char *failure;
} queued_event;

static queued_event *event_at(const covey_events *self, size_t place)
{
    return &self->ring[(self->first + place) & (self->capacity - 1)];
}

static bool grow(covey_events *self)
{
    const size_t capacity = self->capacity == 0 ? FIRST_CAPACITY : 2 * self->capacity;
    queued_event *ring = malloc(capacity * sizeof *ring);
    if (ring == NULL) {
        return false;
    }
    for (size_t place = 0; place < self->count; place++) {
        ring[place] = *event_at(self, place);
    }
    free(self->ring);
    self->ring = ring;
    self->first = 0;
    self->capacity = capacity;
    return true;
}

void covey_events_add(covey_events *self, covey_event_kind kind, int peer, uint64_t value, const char *failure)
{
    if (self->count == self->capacity && !grow(self)) {
        self->has_overflowed = true;
        return;
    }
    *event_at(self, self->count++) =
        (queued_event){{kind, peer, value, failure != NULL ? COVEY_ERROR_PEER_LOST : COVEY_OK}, failure};
}

covey_status covey_events_take(covey_events *self, covey_event *event)
{
    if (self->has_overflowed) {
        return covey_fail_memory();
    }
    if (self->count == 0) {
        return COVEY_IN_PROGRESS;
    }
    const queued_event *oldest = event_at(self, 0);
    self->first++;
    self->count--;
    *event = oldest->event;
    if (oldest->failure != NULL) {
        (void)covey_fail_ranks(event->status, &event->peer, 1, "%s", oldest->failure);
    }
    return COVEY_OK;
}

void covey_events_free(covey_events *self)
{
    free(self->ring);
    *self = (covey_events){0};
}
