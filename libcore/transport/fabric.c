#include "transport/fabric.h"

#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>

#include "base/integer.h"
#include "base/log.h"
#include "base/os.h"

#define CREDIT_BYTES ((size_t)512 << 10)
enum { MOST_TRANSFERS = 64, CONTROL_EVENTS_AT_ONCE = 16, MOST_DRAINS = 1024 };

static covey_fabric *fabric_of(covey_transport *transport)
{
    return (covey_fabric *)transport;
}

/* ---- Parcels --------------------------------------------------------------------------------------------------- */

static covey_status append(covey_parcels *queue, const covey_label *label, const void *payload, size_t bytes)
{
    covey_parcel *parcel = malloc(sizeof *parcel + bytes);
    if (parcel == NULL) {
        return covey_fail_memory();
    }
    *parcel = (covey_parcel){.bytes = bytes, .label = *label};
    if (bytes > 0) {
        memcpy(parcel->payload, payload, bytes);
    }
    *(queue->first == NULL ? &queue->first : &queue->last->next) = parcel;
    queue->last = parcel;
    return COVEY_OK;
}

static void remove_first(covey_parcels *queue, size_t *count)
{
    covey_parcel *parcel = queue->first;
    queue->first = parcel->next;
    free(parcel);
    --*count;
}

static void empty(covey_parcels *queue, size_t *count)
{
    while (queue->first != NULL) {
        remove_first(queue, count);
    }
}

static size_t cost_of(size_t payload_bytes)
{
    return sizeof(covey_parcel) + payload_bytes;
}

covey_status covey_fabric_tell(covey_fabric *fabric, covey_link *link, covey_route route, const covey_label *label,
                               const void *payload, size_t bytes)
{
    route = fabric->hooks->post == NULL ? COVEY_ROUTE_CONTROL : route;
    covey_label signed_label = *label;
    signed_label.sender = fabric->rank;
    COVEY_TRY(append(&link->outboxes[route], &signed_label, payload, bytes));
    link->sent += route == COVEY_ROUTE_FAST;
    fabric->queued++;
    return COVEY_OK;
}

static void flush_link(covey_fabric *fabric, covey_link *link)
{
    covey_parcels *outbox = &link->outboxes[COVEY_ROUTE_FAST];
    while (outbox->first != NULL) {
        const covey_status status = fabric->hooks->post(fabric, link, outbox->first);
        if (status == COVEY_IN_PROGRESS) {
            break;
        }
        if (status == COVEY_OK) {
            remove_first(outbox, &fabric->queued);
        } else {
            covey_fabric_lose(fabric, link);
        }
    }
    outbox = &link->outboxes[COVEY_ROUTE_CONTROL];
    while (outbox->first != NULL) {
        const covey_frame frame = {.payload = &outbox->first->label,
                                   .bytes = sizeof(covey_label) + outbox->first->bytes};
        const covey_status status = fabric->control->ops->send(fabric->control, link->peer, &frame);
        if (status == COVEY_IN_PROGRESS) {
            break;
        }
        if (status == COVEY_OK) {
            remove_first(outbox, &fabric->queued);
            continue;
        }
        if (status != COVEY_ERROR_PEER_LOST) { /* else the control's event will say how the peer ended */
            covey_fabric_lose(fabric, link);
        }
        empty(outbox, &fabric->queued);
    }
}

static void flush(covey_fabric *fabric)
{
    for (covey_link *link = fabric->first_link; link != NULL && fabric->queued > 0; link = link->next) {
        flush_link(fabric, link);
    }
}

/* ---- Links ----------------------------------------------------------------------------------------------------- */

static void end_link(covey_fabric *fabric, covey_link *link, covey_event_kind kind, const char *reason)
{
    if (link->has_ended) {
        return;
    }
    link->has_ended = true;
    (void)snprintf(link->reason, sizeof link->reason, "rank %d has no %s link to rank %d any more: %.400s",
                   fabric->rank, fabric->ops.name, link->peer, reason);
    for (int route = 0; route < COVEY_ROUTES; route++) {
        empty(&link->outboxes[route], &fabric->queued);
    }
    covey_events_add(&fabric->events, kind, link->peer, 0, kind == COVEY_EVENT_LOST ? link->reason : NULL);
    fabric->hooks->drop(fabric, link);
    fabric->control->ops->wake(fabric->control);
}

void covey_fabric_lose(covey_fabric *fabric, covey_link *link)
{
    if (link->has_ended) {
        return;
    }
    char reason[sizeof link->reason];
    (void)snprintf(reason, sizeof reason, "%.*s", (int)sizeof reason - 1, covey_error_current()->message);
    end_link(fabric, link, COVEY_EVENT_LOST, reason);
    (void)covey_fabric_tell(fabric, link, COVEY_ROUTE_CONTROL, &(covey_label){.kind = COVEY_PARCEL_BROKEN}, reason,
                            strlen(reason));
}

/* NULL if memory has run out. */
static covey_link *link_to(covey_fabric *fabric, int peer)
{
    if (fabric->links[peer] != NULL) {
        return fabric->links[peer];
    }
    covey_link *link = calloc(1, fabric->hooks->link_bytes);
    if (link == NULL) {
        return NULL;
    }
    link->peer = peer;
    link->next = fabric->first_link;
    fabric->first_link = fabric->links[peer] = link;
    if (fabric->hooks->greet != NULL && fabric->hooks->greet(fabric, link) != COVEY_OK) {
        covey_fabric_lose(fabric, link);
    }
    return link;
}

static covey_status check_alive(const covey_link *link)
{
    if (link == NULL) {
        return covey_fail_memory();
    }
    return link->has_ended ? covey_fail_ranks(COVEY_ERROR_PEER_LOST, &link->peer, 1, "%s", link->reason) : COVEY_OK;
}

void covey_fabric_finish(covey_fabric *fabric, covey_link *link, uint64_t cookie)
{
    link->transfers--;
    covey_events_add(&fabric->events, COVEY_EVENT_DONE, link->peer, cookie, link->has_ended ? link->reason : NULL);
}

void covey_fabric_land(covey_fabric *fabric, covey_link *link, uint64_t note)
{
    covey_events_add(&fabric->events, COVEY_EVENT_LANDED, link->peer, note, NULL);
}

static covey_status hear(covey_fabric *fabric, covey_link *link, const covey_label *label, const char *payload,
                         size_t bytes)
{
    switch (label->kind) {
    case COVEY_PARCEL_FRAME:
        link->waiting += cost_of(bytes);
        if (link->waiting > CREDIT_BYTES || bytes > COVEY_FABRIC_PAYLOAD) {
            return covey_fail(COVEY_ERROR_PEER_LOST, "rank %d sent more than it had credit for", link->peer);
        }
        COVEY_TRY(append(&link->inbox, label, payload, bytes));
        fabric->unread++;
        fabric->transport.counters.bytes_received += bytes;
        return COVEY_OK;
    case COVEY_PARCEL_CREDIT:
        link->spent -= covey_smaller(link->spent, label->words[0]);
        return COVEY_OK;
    case COVEY_PARCEL_GOODBYE:
        link->promised = label->words[0];
        return COVEY_OK;
    case COVEY_PARCEL_BROKEN: {
        char reason[sizeof link->reason];
        (void)snprintf(reason, sizeof reason, "it reports: %.*s", (int)covey_smaller(bytes, 400), payload);
        end_link(fabric, link, COVEY_EVENT_LOST, reason);
        return COVEY_OK;
    }
    default:
        return fabric->hooks->hear(fabric, link, label, payload, bytes);
    }
}

void covey_fabric_deliver(covey_fabric *fabric, covey_link *link, covey_route route, const void *data, size_t bytes)
{
    if (link->has_ended) {
        return;
    }
    covey_label label;
    if (bytes < sizeof label) {
        (void)covey_fail(COVEY_ERROR_PEER_LOST, "rank %d sent a message that is too short", link->peer);
        covey_fabric_lose(fabric, link);
        return;
    }
    memcpy(&label, data, sizeof label);
    link->received += route == COVEY_ROUTE_FAST;
    if (hear(fabric, link, &label, (const char *)data + sizeof label, bytes - sizeof label) != COVEY_OK) {
        covey_fabric_lose(fabric, link);
    }
}

/* ---- Progress -------------------------------------------------------------------------------------------------- */

static covey_status read_control(covey_fabric *fabric)
{
    covey_transport *control = fabric->control;
    for (int peer = control->ops->next_sender(control, 0); peer >= 0;
         peer = control->ops->next_sender(control, peer + 1)) {
        covey_frame frame;
        while (control->ops->receive(control, peer, &frame) == COVEY_OK) {
            covey_link *link = link_to(fabric, peer);
            if (link == NULL) {
                return covey_fail_memory();
            }
            covey_fabric_deliver(fabric, link, COVEY_ROUTE_CONTROL, frame.payload, frame.bytes);
            control->ops->release(control, peer);
        }
    }
    return COVEY_OK;
}

/* A peer that departs first waits for its parcels to be acknowledged, so all of them are here to be taken. */
static covey_status take_end(covey_fabric *fabric, const covey_event *event)
{
    const covey_error cause = *covey_error_current();
    COVEY_TRY(read_control(fabric));
    covey_link *link = fabric->links[event->peer];
    if (link == NULL) {
        return COVEY_OK;
    }
    for (int round = 0; round < MOST_DRAINS && fabric->hooks->progress(fabric); round++) {
    }
    if (event->kind == COVEY_EVENT_LOST) {
        end_link(fabric, link, COVEY_EVENT_LOST, cause.message);
    } else if (link->received < link->promised) {
        end_link(fabric, link, COVEY_EVENT_LOST, "it left before all that it sent had come");
    } else {
        end_link(fabric, link, COVEY_EVENT_CLOSED, "it has closed its communicator");
    }
    return COVEY_OK;
}

static covey_status work(covey_fabric *fabric)
{
    covey_status status = COVEY_OK;
    for (int round = 0; round < CONTROL_EVENTS_AT_ONCE && status == COVEY_OK; round++) {
        covey_event event;
        status = fabric->control->ops->poll(fabric->control, &event);
        if (status == COVEY_OK) {
            COVEY_TRY(take_end(fabric, &event));
        } else if (status != COVEY_IN_PROGRESS) {
            return status;
        }
    }
    COVEY_TRY(read_control(fabric));
    if (fabric->hooks->progress(fabric) || status == COVEY_OK) {
        fabric->control->ops->wake(fabric->control); /* nothing else announces what is left */
    }
    flush(fabric);
    return COVEY_OK;
}

static covey_status fabric_poll(covey_transport *transport, covey_event *event)
{
    covey_fabric *fabric = fabric_of(transport);
    COVEY_TRY(fabric->events.count == 0 ? work(fabric) : COVEY_OK);
    return covey_events_take(&fabric->events, event);
}

static void fabric_arm(covey_transport *transport)
{
    covey_fabric *fabric = fabric_of(transport);
    fabric->control->ops->arm(fabric->control);
    fabric->hooks->arm(fabric);
}

static void fabric_sleep(covey_transport *transport, uint64_t duration)
{
    covey_transport *control = fabric_of(transport)->control;
    if (duration > 0) {
        const struct timespec limit = {(time_t)(duration / COVEY_SECOND), (long)(duration % COVEY_SECOND)};
        ppoll(&(struct pollfd){.fd = transport->descriptor, .events = POLLIN}, 1,
              duration == COVEY_NEVER ? NULL : &limit, NULL);
    }
    control->ops->sleep(control, 0);
}

static void fabric_wake(covey_transport *transport)
{
    covey_transport *control = fabric_of(transport)->control;
    control->ops->wake(control);
}

/* ---- Frames and transfers -------------------------------------------------------------------------------------- */

static covey_status fabric_send(covey_transport *transport, int peer, const covey_frame *frame)
{
    covey_fabric *fabric = fabric_of(transport);
    COVEY_TRY(covey_transport_check_frame(transport, frame));
    covey_link *link = link_to(fabric, peer);
    COVEY_TRY(check_alive(link));
    if (link->spent + cost_of(frame->bytes) > CREDIT_BYTES) {
        return COVEY_IN_PROGRESS;
    }
    covey_label label = {.kind = COVEY_PARCEL_FRAME};
    memcpy(label.words, frame->header, sizeof label.words);
    COVEY_TRY(covey_fabric_tell(fabric, link, COVEY_ROUTE_FAST, &label, frame->payload, frame->bytes));
    link->spent += cost_of(frame->bytes);
    transport->counters.bytes_sent += frame->bytes;
    flush_link(fabric, link);
    return COVEY_OK;
}

static covey_status fabric_receive(covey_transport *transport, int peer, covey_frame *frame)
{
    const covey_link *link = fabric_of(transport)->links[peer];
    const covey_parcel *parcel = link != NULL ? link->inbox.first : NULL;
    if (parcel == NULL) {
        return COVEY_IN_PROGRESS;
    }
    *frame = (covey_frame){.payload = parcel->payload, .bytes = parcel->bytes};
    memcpy(frame->header, parcel->label.words, sizeof frame->header);
    return COVEY_OK;
}

static void fabric_release(covey_transport *transport, int peer)
{
    covey_fabric *fabric = fabric_of(transport);
    covey_link *link = fabric->links[peer];
    link->released += cost_of(link->inbox.first->bytes);
    remove_first(&link->inbox, &fabric->unread);
    if (link->released < CREDIT_BYTES / 4 || link->has_ended) {
        return;
    }
    const covey_label label = {.kind = COVEY_PARCEL_CREDIT, .words = {link->released}};
    link->waiting -= link->released;
    link->released = 0;
    if (covey_fabric_tell(fabric, link, COVEY_ROUTE_FAST, &label, NULL, 0) != COVEY_OK) {
        covey_fabric_lose(fabric, link);
    }
    flush_link(fabric, link);
}

static int fabric_next_sender(covey_transport *transport, int first)
{
    const covey_fabric *fabric = fabric_of(transport);
    int lowest = -1;
    for (const covey_link *link = fabric->first_link; link != NULL && fabric->unread > 0; link = link->next) {
        if (link->inbox.first != NULL && link->peer >= first && (lowest < 0 || link->peer < lowest)) {
            lowest = link->peer;
        }
    }
    return lowest;
}

static covey_status start_transfer(covey_fabric *fabric, const covey_transfer *transfer, bool is_write)
{
    covey_link *link = link_to(fabric, transfer->peer);
    COVEY_TRY(check_alive(link));
    if (link->transfers == MOST_TRANSFERS) {
        return COVEY_IN_PROGRESS;
    }
    link->transfers++;
    const covey_status status = fabric->hooks->start(fabric, link, transfer, is_write);
    if (status != COVEY_OK) {
        link->transfers--;
        return status;
    }
    covey_transport_counters *counters = &fabric->transport.counters;
    *(is_write ? &counters->bytes_sent : &counters->bytes_received) += transfer->local.bytes;
    flush_link(fabric, link);
    return COVEY_OK;
}

static covey_status fabric_write(covey_transport *transport, const covey_transfer *transfer)
{
    return start_transfer(fabric_of(transport), transfer, true);
}

static covey_status fabric_read(covey_transport *transport, const covey_transfer *transfer)
{
    return start_transfer(fabric_of(transport), transfer, false);
}

/* ---- Start and end --------------------------------------------------------------------------------------------- */

static bool is_sending(const covey_fabric *fabric)
{
    for (const covey_link *link = fabric->first_link; link != NULL; link = link->next) {
        if (!link->has_ended && fabric->hooks->is_sending != NULL && fabric->hooks->is_sending(link)) {
            return true;
        }
    }
    return fabric->queued > 0;
}

static void drain(covey_fabric *fabric, uint64_t deadline)
{
    for (uint64_t now = covey_now(); is_sending(fabric) && now < deadline; now = covey_now()) {
        fabric_arm(&fabric->transport);
        const bool has_failed = work(fabric) != COVEY_OK;
        fabric_sleep(&fabric->transport, !has_failed && is_sending(fabric) ? deadline - now : 0);
        if (has_failed) {
            return;
        }
    }
}

static void fabric_depart(covey_transport *transport, uint64_t deadline)
{
    covey_fabric *fabric = fabric_of(transport);
    drain(fabric, deadline);
    for (covey_link *link = fabric->first_link; link != NULL; link = link->next) {
        const covey_label label = {.kind = COVEY_PARCEL_GOODBYE, .words = {link->sent}};
        if (!link->has_ended && covey_fabric_tell(fabric, link, COVEY_ROUTE_CONTROL, &label, NULL, 0) != COVEY_OK) {
            return;
        }
    }
    flush(fabric);
    drain(fabric, deadline);
    if (fabric->queued == 0) {
        fabric->control->ops->depart(fabric->control, deadline);
    }
}

static void end_links(covey_fabric *fabric)
{
    for (covey_link *link = fabric->first_link; link != NULL; link = link->next) {
        end_link(fabric, link, COVEY_EVENT_LOST, "this rank has stopped");
    }
}

static void fabric_quiesce(covey_transport *transport)
{
    covey_fabric *fabric = fabric_of(transport);
    end_links(fabric);
    fabric->control->ops->quiesce(fabric->control);
}

static void fabric_close(covey_transport *transport)
{
    covey_transport *control = fabric_of(transport)->control;
    covey_fabric_discard(fabric_of(transport));
    control->ops->close(control);
}

void covey_fabric_discard(covey_fabric *fabric)
{
    end_links(fabric);
    covey_fabric remains = *fabric;
    fabric->hooks->close(fabric);
    while (remains.first_link != NULL) {
        covey_link *link = remains.first_link;
        remains.first_link = link->next;
        empty(&link->outboxes[COVEY_ROUTE_CONTROL], &remains.queued);
        empty(&link->inbox, &remains.unread);
        free(link);
    }
    free((void *)remains.links);
    covey_events_free(&remains.events);
    covey_exposures_free(&remains.exposures);
    covey_descriptor_close(remains.transport.descriptor);
}

covey_status covey_fabric_check_privacy(const covey_network_site *site, const char *name)
{
    static atomic_flag has_warned = ATOMIC_FLAG_INIT;
    if (!site->access.uses_tls) {
        return COVEY_OK;
    }
    if (site->settings->transport == COVEY_TRANSPORT_AUTO) {
        return covey_fail(COVEY_ERROR_UNAVAILABLE, "COVEY_TLS is on, and its traffic would not be encrypted");
    }
    if (site->rank == 0 && !atomic_flag_test_and_set(&has_warned)) {
        covey_log(COVEY_LOG_WARN,
                  "COVEY_TLS covers only Covey's sockets: with COVEY_TRANSPORT=%s, data is not encrypted", name);
    }
    return COVEY_OK;
}

covey_status covey_fabric_watch(covey_fabric *fabric, int descriptor)
{
    struct epoll_event interest = {.events = EPOLLIN};
    return epoll_ctl(fabric->transport.descriptor, EPOLL_CTL_ADD, descriptor, &interest) == 0
               ? COVEY_OK
               : covey_fail_errno("cannot watch a descriptor of the %s transport", fabric->ops.name);
}

covey_status covey_fabric_start(covey_fabric *fabric, const char *name, const covey_fabric_hooks *hooks,
                                const covey_network_site *site, covey_transport *control)
{
    fabric->ops = (covey_transport_ops){.size = sizeof fabric->ops,
                                        .name = name,
                                        .send = fabric_send,
                                        .receive = fabric_receive,
                                        .release = fabric_release,
                                        .next_sender = fabric_next_sender,
                                        .write = fabric_write,
                                        .read = fabric_read,
                                        .poll = fabric_poll,
                                        .arm = fabric_arm,
                                        .sleep = fabric_sleep,
                                        .wake = fabric_wake,
                                        .depart = fabric_depart,
                                        .quiesce = fabric_quiesce,
                                        .close = fabric_close};
    fabric->hooks = hooks;
    fabric->control = control;
    fabric->rank = site->rank;
    fabric->size = site->size;
    covey_fork_block();
    const int descriptor = covey_descriptor_take(epoll_create1(EPOLL_CLOEXEC));
    covey_fork_allow();
    fabric->transport =
        (covey_transport){.ops = &fabric->ops, .most_payload = COVEY_FABRIC_PAYLOAD, .descriptor = descriptor};
    if (descriptor < 0) {
        return covey_fail_errno("cannot create an epoll set");
    }
    fabric->links = (covey_link **)calloc((size_t)site->size, sizeof(covey_link *));
    return fabric->links == NULL ? covey_fail_memory() : covey_fabric_watch(fabric, control->descriptor);
}
