/* Protocol. A small message travels at once, as a SMALL frame and as many MORE frames as it needs. If its channel is
 * full, the sender keeps a copy, so that the send still finishes. A large message is announced by an OFFER and moves
 * only once a receive has matched it. If the receiver can reach the sender's buffer, it gets the data and answers
 * TAKEN. Otherwise it answers CLEAR, and the sender follows with DATA frames, in the order of the CLEARs. Those carry
 * the data, unless the sender can reach the receiver's buffer and has put it there.
 *
 * Frames between two ranks keep their order, and so do the queues, so each receive takes the oldest message of its tag.
 */
#include "collective/host_message.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "collective/host_plan.h"
#include "comm/health.h"

enum frame_kind { SMALL = 1, MORE, OFFER, TAKEN, CLEAR, DATA };
enum header_word { KIND_AND_ID, TAG, BYTES, REFERENCE };
enum { KIND_BITS = 8, FRAMES_PER_PASS = 4 };

static void push(covey_host_queue *queue, covey_host_message *message)
{
    message->next = NULL;
    *(queue->head == NULL ? &queue->head : &queue->tail->next) = message;
    queue->tail = message;
}

/* Removes the entry after `previous`, or with NULL the first. */
static covey_host_message *remove_after(covey_host_queue *queue, covey_host_message *previous)
{
    covey_host_message **place = previous == NULL ? &queue->head : &previous->next;
    covey_host_message *message = *place;
    *place = message->next;
    if (queue->tail == message) {
        queue->tail = previous;
    }
    return message;
}

static covey_host_message *remove_match(covey_host_queue *queue, bool by_tag, uint64_t key)
{
    covey_host_message *previous = NULL;
    for (covey_host_message *message = queue->head; message != NULL; previous = message, message = message->next) {
        if ((by_tag ? (uint64_t)message->tag : message->id) == key) {
            return remove_after(queue, previous);
        }
    }
    return NULL;
}

static void enqueue(covey_host_messages *self, covey_host_message *message, covey_host_stage_of_message stage)
{
    covey_host_link *link = &self->links[message->peer];
    push(&link->queues[stage], message);
    if (!link->is_listed) {
        link->is_listed = true;
        self->busy[self->busy_count++] = message->peer;
    }
}

static void note_progress(covey_host_messages *self, int peer)
{
    self->has_moved = true;
    self->links[peer].stalled_since = 0;
}

static void finish(covey_host_messages *self, covey_host_message *message)
{
    self->unfinished--;
    if (message->owner != NULL) {
        self->finished(message->owner);
        return;
    }
    self->backlog -= sizeof *message + message->bytes;
    covey_health_count_held(self->calls->comm, -1);
    free(message);
}

static uint32_t transfer_flags(const covey_host_messages *self, const covey_host_message *message)
{
    return covey_host_plan_streams(self->calls->size, message->bytes) ? COVEY_TRANSFER_STREAMED : 0;
}

static size_t next_bytes(const covey_host_message *message, size_t limit)
{
    return message->bytes - message->done < limit ? (size_t)(message->bytes - message->done) : limit;
}

/* ---- Sending ---------------------------------------------------------------------------------------------------- */

static covey_status send_frame(covey_host_messages *self, const covey_host_message *message, uint64_t bytes_word,
                               uint64_t reference, size_t payload_bytes)
{
    const covey_frame frame = {
        .header = {message->id << KIND_BITS | (uint64_t)message->kind, (uint64_t)message->tag, bytes_word, reference},
        .payload = payload_bytes > 0 ? message->buffer + message->done : NULL,
        .bytes = payload_bytes,
    };
    COVEY_TRY(self->transport->ops->send(self->transport, message->peer, &frame));
    note_progress(self, message->peer);
    return COVEY_OK;
}

static covey_status send_small(covey_host_messages *self, covey_host_message *message)
{
    /* Several frames let the receiver start while the sender still copies. */
    const size_t most = self->transport->most_payload;
    const size_t limit = most < COVEY_HOST_SMALL_SEND / 4 ? most : COVEY_HOST_SMALL_SEND / 4;
    do {
        const size_t bytes = next_bytes(message, limit);
        COVEY_TRY(send_frame(self, message, message->bytes, 0, bytes));
        message->kind = MORE;
        message->done += bytes;
    } while (message->done < message->bytes);
    return COVEY_OK;
}

static covey_status send_control(covey_host_messages *self, covey_host_queue *control)
{
    covey_transport *transport = self->transport;
    while (control->head != NULL) {
        covey_host_message *message = control->head;
        const int kind = message->kind;
        if (kind == SMALL || kind == MORE) {
            COVEY_TRY(send_small(self, message));
        } else {
            const uint64_t reference =
                kind == TAKEN ? 0 : transport->ops->reference(transport, message->buffer, message->bytes);
            COVEY_TRY(send_frame(self, message, message->bytes, reference, 0));
        }
        remove_after(control, NULL);
        if (kind == OFFER || kind == CLEAR) {
            enqueue(self, message, kind == OFFER ? COVEY_QUEUE_OFFERED : COVEY_QUEUE_CLEARED);
        } else {
            finish(self, message);
        }
    }
    return COVEY_OK;
}

/* Does one burst of a put or a get. COVEY_IN_PROGRESS if more is left. */
static covey_status transfer(covey_host_messages *self, covey_host_message *message)
{
    const covey_transport_ops *ops = self->transport->ops;
    const size_t bytes = next_bytes(message, COVEY_HOST_BURST);
    if (bytes > 0) {
        const uint64_t remote = message->reference + message->done;
        char *local = message->buffer + message->done;
        const uint32_t flags = transfer_flags(self, message);
        COVEY_TRY(message->is_send ? ops->put(self->transport, message->peer, remote, local, bytes, flags)
                                   : ops->get(self->transport, message->peer, remote, local, bytes, flags));
        message->done += bytes;
        note_progress(self, message->peer);
    }
    return message->done < message->bytes ? COVEY_IN_PROGRESS : COVEY_OK;
}

static covey_status push_data(covey_host_messages *self, covey_host_queue *pushing)
{
    covey_host_message *message = pushing->head;
    if (message->reference != 0) {
        COVEY_TRY(transfer(self, message));
        COVEY_TRY(send_frame(self, message, message->bytes, 0, 0));
    }
    for (int frames = 0; message->done < message->bytes; frames++) {
        if (frames == FRAMES_PER_PASS) {
            return COVEY_IN_PROGRESS;
        }
        const size_t bytes = next_bytes(message, self->transport->most_payload);
        COVEY_TRY(send_frame(self, message, bytes, 0, bytes));
        message->done += bytes;
    }
    finish(self, remove_after(pushing, NULL));
    return COVEY_OK;
}

static covey_status pull_data(covey_host_messages *self, covey_host_queue *pulling)
{
    COVEY_TRY(transfer(self, pulling->head));
    covey_host_message *message = remove_after(pulling, NULL);
    message->kind = TAKEN;
    enqueue(self, message, COVEY_QUEUE_CONTROL);
    self->has_moved = true;
    return COVEY_OK;
}

/* ---- Receiving -------------------------------------------------------------------------------------------------- */

static void fill(const covey_host_messages *self, covey_host_message *message, const void *payload, size_t bytes)
{
    if (bytes == 0) {
        return;
    }
    if (transfer_flags(self, message) != 0) {
        covey_cpu_copy_streaming(self->simd, message->buffer + message->done, payload, bytes);
    } else {
        memcpy(message->buffer + message->done, payload, bytes);
    }
    message->done += bytes;
}

/* `sent` describes the message, and holds as much of a small one as has come. */
static covey_status match(covey_host_messages *self, covey_host_message *receive, const covey_host_message *sent)
{
    if (sent->bytes != receive->bytes) {
        const int rank = covey_outer_rank(self->calls->comm, self->calls->rank);
        const int peer = covey_outer_rank(self->calls->comm, receive->peer);
        const int pair[2] = {rank < peer ? rank : peer, rank < peer ? peer : rank};
        enqueue(self, receive, COVEY_QUEUE_POSTED); /* to be dropped with the rest */
        return covey_fail_ranks(COVEY_ERROR_MISMATCH, pair, rank == peer ? 1 : 2,
                                "a message with tag %" PRId64 " disagrees: rank %d sends %" PRIu64
                                " bytes, and rank %d receives %" PRIu64 " bytes; the sizes must be equal",
                                receive->tag, peer, sent->bytes, rank, receive->bytes);
    }
    if (sent->kind == OFFER) {
        const bool pulls = self->transport->ops->reaches(self->transport, receive->peer, sent->reference);
        receive->id = sent->id;
        receive->reference = sent->reference;
        receive->kind = CLEAR;
        enqueue(self, receive, pulls ? COVEY_QUEUE_PULLING : COVEY_QUEUE_CONTROL);
        return COVEY_OK;
    }
    fill(self, receive, sent->buffer, sent->done);
    if (receive->done == receive->bytes) {
        finish(self, receive);
    } else {
        enqueue(self, receive, COVEY_QUEUE_FILLING);
    }
    return COVEY_OK;
}

/* A copy that owns room for `capacity` bytes of data, and starts with the first `bytes` of the original's. */
static covey_host_message *copy_message(const covey_host_message *original, size_t capacity, size_t bytes)
{
    covey_host_message *copy = malloc(sizeof *copy + capacity);
    if (copy == NULL) {
        return NULL;
    }
    *copy = *original;
    copy->owner = NULL;
    copy->buffer = (char *)(copy + 1);
    if (bytes > 0) {
        memcpy(copy->buffer, original->buffer, bytes);
    }
    return copy;
}

static covey_status take_announcement(covey_host_messages *self, int peer, int kind, const covey_frame *frame)
{
    covey_host_link *link = &self->links[peer];
    const covey_host_message sent = {
        .kind = kind,
        .peer = peer,
        .tag = (int64_t)frame->header[TAG],
        .buffer = (char *)frame->payload,
        .bytes = frame->header[BYTES],
        .done = frame->bytes,
        .id = frame->header[KIND_AND_ID] >> KIND_BITS,
        .reference = frame->header[REFERENCE],
    };
    covey_host_message *receive = remove_match(&link->queues[COVEY_QUEUE_POSTED], true, frame->header[TAG]);
    if (receive != NULL) {
        return match(self, receive, &sent);
    }
    covey_host_message *copy = copy_message(&sent, kind == SMALL ? sent.bytes : 0, sent.done);
    if (copy == NULL) {
        return covey_fail_memory();
    }
    push(&link->early, copy);
    return COVEY_OK;
}

static covey_status out_of_step(const covey_host_messages *self, int sender, int kind)
{
    const int peer = covey_outer_rank(self->calls->comm, sender);
    return covey_fail_ranks(COVEY_ERROR_SYSTEM, &peer, 1,
                            "rank %d sent a frame (kind %d) that fits no message; was shared memory overwritten?", peer,
                            kind);
}

static covey_status take_data(covey_host_messages *self, int peer, int kind, const covey_frame *frame)
{
    covey_host_link *link = &self->links[peer];
    covey_host_queue *queue = &link->queues[kind == DATA ? COVEY_QUEUE_CLEARED : COVEY_QUEUE_FILLING];
    /* With no receive to fill, this is more of the latest message to have come early. */
    covey_host_message *message = queue->head != NULL || kind == DATA ? queue->head : link->early.tail;
    if (message == NULL || frame->bytes > message->bytes - message->done) {
        return out_of_step(self, peer, kind);
    }
    fill(self, message, frame->payload, frame->bytes);
    if (message == queue->head && (frame->bytes == 0 || message->done == message->bytes)) {
        finish(self, remove_after(queue, NULL));
    }
    return COVEY_OK;
}

static covey_status take_answer(covey_host_messages *self, int peer, int kind, const covey_frame *frame)
{
    covey_host_queue *offered = &self->links[peer].queues[COVEY_QUEUE_OFFERED];
    covey_host_message *send = remove_match(offered, false, frame->header[KIND_AND_ID] >> KIND_BITS);
    if (send == NULL) {
        return out_of_step(self, peer, kind);
    }
    if (kind == TAKEN) {
        finish(self, send);
        return COVEY_OK;
    }
    const uint64_t reference = frame->header[REFERENCE];
    send->kind = DATA;
    send->reference = self->transport->ops->reaches(self->transport, peer, reference) ? reference : 0;
    enqueue(self, send, COVEY_QUEUE_PUSHING);
    return COVEY_OK;
}

static covey_status take_frame(covey_host_messages *self, int peer)
{
    covey_frame frame;
    COVEY_TRY(self->transport->ops->receive(self->transport, peer, &frame));
    const int kind = (int)(frame.header[KIND_AND_ID] & ((1 << KIND_BITS) - 1));
    if (kind == SMALL || kind == OFFER) {
        COVEY_TRY(take_announcement(self, peer, kind, &frame));
    } else if (kind == MORE || kind == DATA) {
        COVEY_TRY(take_data(self, peer, kind, &frame));
    } else {
        COVEY_TRY(take_answer(self, peer, kind, &frame));
    }
    self->transport->ops->release(self->transport, peer);
    note_progress(self, peer);
    return COVEY_OK;
}

/* ---- Driving ---------------------------------------------------------------------------------------------------- */

static covey_status unless_pending(covey_status status)
{
    return status == COVEY_IN_PROGRESS ? COVEY_OK : status;
}

static bool is_busy(const covey_host_link *link)
{
    for (int stage = 0; stage < COVEY_QUEUE_COUNT; stage++) {
        if (link->queues[stage].head != NULL) {
            return true;
        }
    }
    return false;
}

/* Frames stay in the channel while the link is idle, so that a receive posted later copies them only once. */
static covey_status take_frames(covey_host_messages *self, int peer, bool thorough)
{
    for (int frames = 0; frames < FRAMES_PER_PASS && (thorough || is_busy(&self->links[peer])); frames++) {
        COVEY_TRY(take_frame(self, peer));
    }
    return COVEY_OK;
}

static covey_status advance_link(covey_host_messages *self, int peer)
{
    covey_host_queue *queues = self->links[peer].queues;
    COVEY_TRY(unless_pending(take_frames(self, peer, false)));
    if (queues[COVEY_QUEUE_PULLING].head != NULL) {
        COVEY_TRY(unless_pending(pull_data(self, &queues[COVEY_QUEUE_PULLING])));
    }
    COVEY_TRY(unless_pending(send_control(self, &queues[COVEY_QUEUE_CONTROL])));
    if (queues[COVEY_QUEUE_PUSHING].head != NULL) {
        COVEY_TRY(unless_pending(push_data(self, &queues[COVEY_QUEUE_PUSHING])));
    }
    return COVEY_OK;
}

covey_status covey_host_messages_advance(covey_host_messages *self, bool thorough)
{
    covey_transport *transport = self->transport;
    self->has_moved = false;
    for (int index = 0; index < self->busy_count;) {
        const int peer = self->busy[index];
        COVEY_TRY(advance_link(self, peer));
        if (is_busy(&self->links[peer])) {
            index++;
            continue;
        }
        self->links[peer].is_listed = false;
        self->busy[index] = self->busy[--self->busy_count];
    }
    for (int peer = thorough ? transport->ops->next_sender(transport, 0) : -1; peer >= 0;
         peer = transport->ops->next_sender(transport, peer + 1)) {
        COVEY_TRY(unless_pending(take_frames(self, peer, true)));
    }
    return self->has_moved ? COVEY_OK : COVEY_IN_PROGRESS;
}

covey_status covey_host_messages_drain(covey_host_messages *self, int peer)
{
    covey_status status = COVEY_OK;
    while (status == COVEY_OK) {
        status = take_frame(self, peer);
    }
    return unless_pending(status);
}

bool covey_host_messages_holds(const covey_host_messages *self, int peer, int64_t tag)
{
    const covey_host_message *message = self->links[peer].early.head;
    while (message != NULL && message->tag != tag) {
        message = message->next;
    }
    return message != NULL;
}

static covey_status post_small_send(covey_host_messages *self, covey_host_message *message)
{
    covey_host_queue *control = &self->links[message->peer].queues[COVEY_QUEUE_CONTROL];
    const bool is_lost = covey_health_has_vanished(self->calls->comm, message->peer);
    covey_status status = is_lost ? covey_host_message_fail_for_loss(self, message) : send_control(self, control);
    if (status == COVEY_OK) {
        status = send_small(self, message);
    }
    if (status == COVEY_OK) {
        finish(self, message);
        return COVEY_OK;
    }
    /* Without a copy, the send simply waits for room. */
    const size_t cost = sizeof *message + message->bytes;
    const bool may_copy = status == COVEY_IN_PROGRESS && self->backlog + cost <= COVEY_HOST_BACKLOG;
    covey_host_message *copy = may_copy ? copy_message(message, message->bytes, message->bytes) : NULL;
    enqueue(self, copy != NULL ? copy : message, COVEY_QUEUE_CONTROL);
    if (copy != NULL) {
        self->backlog += cost;
        covey_health_count_held(self->calls->comm, 1);
        self->unfinished++;
        finish(self, message);
    }
    return unless_pending(status);
}

covey_status covey_host_message_post(covey_host_messages *self, covey_host_message *message,
                                     const covey_operation *operation, void *owner)
{
    const bool is_send = operation->verb == COVEY_VERB_SEND;
    covey_host_link *link = &self->links[operation->root];
    *message = (covey_host_message){
        .owner = owner,
        .kind = SMALL,
        .peer = operation->root,
        .is_send = is_send,
        .tag = operation->tag,
        .buffer = is_send ? (char *)operation->input : operation->output,
        .bytes = is_send ? operation->input_bytes : operation->output_bytes,
        .timeout = operation->timeout,
    };
    self->unfinished++;
    if (is_send && message->bytes <= COVEY_HOST_SMALL_SEND) {
        return post_small_send(self, message);
    }
    if (is_send) {
        message->kind = OFFER;
        message->id = self->next_id++ & (UINT64_MAX >> KIND_BITS);
        enqueue(self, message, COVEY_QUEUE_CONTROL);
        return unless_pending(send_control(self, &link->queues[COVEY_QUEUE_CONTROL]));
    }
    covey_host_message *sent = remove_match(&link->early, true, (uint64_t)message->tag);
    if (sent == NULL) {
        enqueue(self, message, COVEY_QUEUE_POSTED);
        return COVEY_OK;
    }
    const covey_status status = match(self, message, sent);
    free(sent);
    return status;
}

void covey_host_messages_drop(covey_host_messages *self, int peer)
{
    for (int stage = 0; stage < COVEY_QUEUE_COUNT; stage++) {
        covey_host_queue *queue = &self->links[peer].queues[stage];
        while (queue->head != NULL) {
            finish(self, remove_after(queue, NULL));
        }
    }
}

covey_status covey_host_messages_open(covey_host_messages *self, covey_comm *comm, covey_transport *transport,
                                      void (*finished)(void *owner))
{
    const size_t size = (size_t)covey_comm_size(comm);
    *self = (covey_host_messages){
        .calls = covey_calls_of(comm),
        .transport = transport,
        .simd = covey_cpu_simd((covey_simd)covey_comm_settings(comm)->simd),
        .finished = finished,
        .links = calloc(size, sizeof(covey_host_link) + sizeof(int)),
        .next_id = covey_comm_settings(comm)->first_sequence,
    };
    if (self->links == NULL) {
        return covey_fail_memory();
    }
    self->busy = (int *)(self->links + size);
    return COVEY_OK;
}

void covey_host_messages_close(covey_host_messages *self)
{
    for (int peer = 0; peer < self->calls->size; peer++) {
        while (self->links[peer].early.head != NULL) {
            free(remove_after(&self->links[peer].early, NULL));
        }
    }
    free(self->links);
}
