/* This rank's operations on their way to its peers. Each link keeps them in order. A flush or a count is a *whole* that
 * leaves a *mark* in every link with work outstanding, and ends with the last of those. */
#include <stdlib.h>
#include <string.h>

#include "base/integer.h"
#include "collective/relay_state.h"

static bool is_question(const covey_relay_operation *operation)
{
    return operation->verb == COVEY_RELAY_GET || operation->verb == COVEY_RELAY_FETCH_ADD;
}

static void append(covey_relay_link *link, covey_relay_operation *operation)
{
    *(link->oldest != NULL ? &link->newest->next : &link->oldest) = operation;
    link->newest = operation;
    if (link->unsent == NULL) {
        link->unsent = operation;
    }
}

/* A whole's `value` says whether any of its marks was abandoned. */
static covey_status drop_mark(covey_relay *relay, covey_relay_operation *whole, bool is_done)
{
    whole->value |= !is_done;
    return --whole->marks > 0 ? COVEY_OK : whole->end(relay, whole, whole->value == 0);
}

static covey_status end_mark(covey_relay *relay, covey_relay_operation *mark, bool is_done)
{
    covey_relay_operation *whole = mark->whole;
    free(mark);
    return drop_mark(relay, whole, is_done);
}

static covey_status leave_marks(covey_relay *relay, covey_relay_operation *whole)
{
    for (int peer = 0; peer < relay->size; peer++) {
        covey_relay_link *link = &relay->links[peer];
        if (link->oldest == NULL && (whole->verb == COVEY_RELAY_COUNT || link->confirmed == link->writes)) {
            continue;
        }
        covey_relay_operation *mark = malloc(sizeof *mark);
        if (mark == NULL) {
            return covey_fail_memory();
        }
        *mark = (covey_relay_operation){.verb = whole->verb, .peer = peer, .end = end_mark, .whole = whole};
        whole->marks++;
        append(link, mark);
        COVEY_TRY(covey_relay_origin_advance(relay, peer));
    }
    return COVEY_OK;
}

covey_status covey_relay_origin_submit(covey_relay *relay, covey_relay_operation *operation)
{
    if (!covey_relay_is_whole(operation)) {
        append(&relay->links[operation->peer], operation);
        return covey_relay_origin_advance(relay, operation->peer);
    }
    operation->value = 0;
    operation->marks = 1; /* so that it cannot end before all have been left */
    const covey_status status = leave_marks(relay, operation);
    const covey_status ended = drop_mark(relay, operation, status == COVEY_OK);
    return status != COVEY_OK ? status : ended;
}

/* Gives the frame the operation's next bytes. Those on the GPU are read a piece at a time, to the peer's shelf. */
static covey_status load(covey_relay *relay, const covey_relay_operation *operation, covey_relay_frame *frame)
{
    const uint64_t rest = operation->bytes - operation->sent;
    frame->bytes = covey_smaller(rest, relay->frame_bytes);
    if (!operation->on_gpu) {
        frame->payload = operation->input + operation->sent;
        return COVEY_OK;
    }
    covey_relay_link *link = &relay->links[operation->peer];
    const size_t within = operation->sent % COVEY_RELAY_PIECE_BYTES;
    const int shelf = operation->peer % COVEY_RELAY_SHELVES;
    if ((within == 0 && !link->is_staged) || relay->shelf_users[shelf] != operation->peer) {
        COVEY_TRY(covey_relay_copier_read(relay->copier, shelf, operation->input + operation->sent - within,
                                          covey_smaller(within + rest, COVEY_RELAY_PIECE_BYTES)));
        relay->shelf_users[shelf] = operation->peer;
        link->is_staged = true;
    }
    frame->payload = (const char *)covey_relay_copier_shelf(relay->copier, shelf) + within;
    frame->bytes = covey_smaller(frame->bytes, COVEY_RELAY_PIECE_BYTES - within);
    return COVEY_OK;
}

static covey_relay_kind kind_of(enum covey_relay_verb verb)
{
    switch (verb) {
    case COVEY_RELAY_GET:
        return COVEY_FRAME_GET;
    case COVEY_RELAY_ADD:
        return COVEY_FRAME_ADD;
    case COVEY_RELAY_FETCH_ADD:
        return COVEY_FRAME_FETCH_ADD;
    case COVEY_RELAY_SIGNAL:
        return COVEY_FRAME_SIGNAL;
    default:
        return COVEY_FRAME_PUT;
    }
}

static covey_status send_next_frame(covey_relay *relay, covey_relay_operation *operation)
{
    covey_relay_link *link = &relay->links[operation->peer];
    covey_relay_frame frame = {.kind = kind_of(operation->verb),
                               .detail = operation->detail,
                               .window = operation->window,
                               .place = operation->place + operation->sent};
    size_t step = 0;
    if (frame.kind == COVEY_FRAME_SIGNAL) {
        frame.value = operation->value;
    } else if (frame.kind == COVEY_FRAME_GET) {
        frame.value = step = covey_smaller(operation->bytes - operation->sent, COVEY_RELAY_PIECE_BYTES);
    } else {
        COVEY_TRY(load(relay, operation, &frame));
        step = frame.bytes;
    }
    if (is_question(operation) &&
        (link->open_questions == COVEY_RELAY_OPEN_QUESTIONS || link->open_bytes + step > COVEY_RELAY_OPEN_BYTES)) {
        return COVEY_IN_PROGRESS;
    }
    COVEY_TRY(covey_relay_send(relay, operation->peer, &frame));
    operation->sent += step;
    link->is_staged = false;
    link->writes += frame.kind != COVEY_FRAME_GET;
    if (is_question(operation)) {
        link->open_questions++;
        link->open_bytes += step;
    }
    return COVEY_OK;
}

/* COVEY_OK once nothing of it remains to be sent. */
static covey_status send_more(covey_relay *relay, covey_relay_operation *operation)
{
    const covey_relay_link *link = &relay->links[operation->peer];
    if (operation->verb == COVEY_RELAY_COUNT) {
        return COVEY_OK;
    }
    if (operation->verb == COVEY_RELAY_FLUSH) {
        operation->writes = link->writes;
        const covey_relay_frame inquiry = {.kind = COVEY_FRAME_INQUIRY};
        return link->confirmed == link->writes ? COVEY_OK : covey_relay_send(relay, operation->peer, &inquiry);
    }
    if (operation->key != NULL) {
        COVEY_TRY(covey_relay_network_transfer(relay, operation));
        if (operation->key != NULL) {
            return COVEY_OK;
        }
    }
    /* A quick peer may never let the transport fill, and the other links want their turn. */
    const uint64_t turn_end = operation->sent + COVEY_RELAY_OPEN_BYTES;
    do {
        COVEY_TRY(send_next_frame(relay, operation));
    } while (operation->sent < covey_smaller(operation->bytes, turn_end));
    return operation->sent < operation->bytes ? COVEY_IN_PROGRESS : COVEY_OK;
}

static covey_status end_oldest(covey_relay *relay, covey_relay_link *link, bool is_done)
{
    covey_relay_operation *operation = link->oldest;
    link->oldest = operation->next;
    relay->moves++;
    return operation->end(relay, operation, is_done);
}

static bool is_complete(const covey_relay_link *link, const covey_relay_operation *operation)
{
    return is_question(operation) ? operation->received == operation->bytes : link->confirmed >= operation->writes;
}

covey_status covey_relay_origin_advance(covey_relay *relay, int peer)
{
    covey_relay_link *link = &relay->links[peer];
    while (link->unsent != NULL) {
        const covey_status status = send_more(relay, link->unsent);
        if (status == COVEY_IN_PROGRESS) {
            break;
        }
        COVEY_TRY(status);
        link->unsent = link->unsent->next;
    }
    while (link->oldest != link->unsent && is_complete(link, link->oldest)) {
        COVEY_TRY(end_oldest(relay, link, true));
    }
    return COVEY_OK;
}

static covey_status accept_data(covey_relay *relay, int peer, const covey_relay_frame *frame)
{
    covey_relay_link *link = &relay->links[peer];
    covey_relay_operation *asker = link->oldest;
    while (asker != NULL && (!is_question(asker) || asker->received == asker->bytes)) {
        asker = asker->next;
    }
    if (asker == NULL || link->open_questions == 0 || frame->bytes == 0 ||
        frame->bytes > asker->sent - asker->received) {
        return covey_relay_fail_frame(relay, peer, "it holds data that was not asked for");
    }
    char *place = asker->output + asker->received;
    asker->received += frame->bytes;
    link->open_bytes -= frame->bytes;
    link->open_questions -= frame->detail != 0;
    if (asker->on_gpu) {
        return covey_relay_copier_write(relay->copier, place, frame->payload, frame->bytes);
    }
    memcpy(place, frame->payload, frame->bytes);
    return COVEY_OK;
}

covey_status covey_relay_origin_accept(covey_relay *relay, int peer, const covey_relay_frame *frame)
{
    if (frame->kind == COVEY_FRAME_DATA) {
        return accept_data(relay, peer, frame);
    }
    covey_relay_link *link = &relay->links[peer];
    if (frame->value < link->confirmed || frame->value > link->writes) {
        return covey_relay_fail_frame(relay, peer, "it confirms writes that were not sent");
    }
    link->confirmed = frame->value;
    return COVEY_OK;
}

void covey_relay_origin_abandon(covey_relay *relay, int peer, bool is_done)
{
    covey_relay_link *link = &relay->links[peer];
    link->unsent = NULL;
    link->transfer = COVEY_TRANSFER_NONE;
    link->is_staged = false;
    while (link->oldest != NULL) {
        (void)end_oldest(relay, link, is_done);
    }
}
