#include "bootstrap/broker.h"

#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/integer.h"
#include "bootstrap/channel.h"
#include "bootstrap/meeting.h"

#define SHORTEST_PAUSE (5 * COVEY_MILLISECOND)

enum { WHEREABOUTS = 1, JOINED };

typedef struct broker {
    covey_switchboard *board;
    covey_channel root; /* rank 0's, once it has called */
    bool has_root, has_whereabouts, has_joined;
    uint64_t size, answered;
    covey_unique_id whereabouts;
    covey_settings settings; /* the switchboard points into them */
} broker;

static covey_access access_of(const covey_digest *key, const covey_settings *settings)
{
    return (covey_access){.key = *key,
                          .uses_tls = settings->tls,
                          .interfaces = settings->interface,
                          .directory = settings->runtime_dir[0] != '\0' ? settings->runtime_dir : NULL,
                          .directory_key = covey_digest_with(*key, "directory")};
}

static bool read_whereabouts(const covey_message *message, covey_unique_id *whereabouts)
{
    const bool is_valid = message->kind == WHEREABOUTS && message->count == sizeof *whereabouts;
    if (is_valid) {
        memcpy(whereabouts, message->bytes, sizeof *whereabouts);
    }
    return is_valid;
}

/* ---- The broker ---- */

/* A second rank 0 is told of the first, which then reports the clash. */
static void answer(broker *self, const covey_line *line)
{
    covey_channel channel = {.connection = line->connection, .longest = sizeof(covey_unique_id)};
    if (line->note.words[0] == 0 && !self->has_root) {
        self->root = channel;
        self->has_root = true;
        self->size = line->note.words[1];
        return;
    }
    if (self->has_whereabouts) {
        covey_channel_send(&channel, WHEREABOUTS, &self->whereabouts, sizeof self->whereabouts, NULL, 0);
        self->answered++;
    }
    covey_channel_close(&channel);
}

static void hear_root(broker *self)
{
    for (covey_message message; covey_channel_receive(&self->root, &message);) {
        self->has_joined |= message.kind == JOINED;
        if (read_whereabouts(&message, &self->whereabouts)) {
            self->has_whereabouts = true;
            covey_channel_send(&self->root, WHEREABOUTS, &self->whereabouts, sizeof self->whereabouts, NULL, 0);
        }
    }
}

static void *serve(void *argument)
{
    broker *self = argument;
    while (!self->root.has_ended || (self->has_joined && self->answered + 1 < self->size)) {
        struct pollfd watches[2] = {{covey_switchboard_descriptor(self->board), POLLIN, 0},
                                    self->has_root ? covey_channel_watch(&self->root) : (struct pollfd){.fd = -1}};
        (void)poll(watches, 2, -1);
        for (covey_line line; covey_switchboard_next(self->board, &line);) {
            answer(self, &line);
        }
        if (self->has_root) {
            hear_root(self);
        }
    }
    covey_switchboard_destroy(self->board);
    covey_channel_close(&self->root);
    free(self);
    return NULL;
}

covey_status covey_broker_start(const covey_digest *key, const covey_settings *settings, covey_endpoint *endpoint)
{
    broker *self = calloc(1, sizeof *self);
    if (self == NULL) {
        return covey_fail_memory();
    }
    self->settings = *settings;
    const covey_access access = access_of(key, &self->settings);
    pthread_t thread = 0;
    covey_status status = covey_switchboard_create(&access, &self->board);
    status = status == COVEY_OK ? covey_switchboard_listen(self->board, 0, 0, endpoint) : status;
    status = status == COVEY_OK ? covey_thread_start(&thread, "covey-broker", serve, self) : status;
    if (status != COVEY_OK) {
        covey_switchboard_destroy(self->board);
        free(self);
        return status;
    }
    pthread_detach(thread);
    return COVEY_OK;
}

/* ---- A rank ---- */

static covey_status await_news(covey_meeting *meeting, struct pollfd watch, uint64_t most)
{
    (void)poll(&watch, 1, (int)(covey_smaller(most, COVEY_MEETING_POLL_PERIOD) / COVEY_MILLISECOND) + 1);
    if (covey_now() >= meeting->deadline) {
        const int root = 0;
        return covey_fail_cause(COVEY_ERROR_TIMEOUT, COVEY_CAUSE_ABSENT, &root, meeting->hello.rank != 0,
                                "within %.1f s, rank %d did not hear where rank 0 is from the process that made the "
                                "unique id: " COVEY_REACH_ADVICE,
                                (double)(covey_now() - meeting->start) / (double)COVEY_SECOND, meeting->hello.rank);
    }
    return covey_meeting_poll(meeting);
}

static covey_status call(covey_meeting *meeting, covey_switchboard *board, covey_channel *channel)
{
    const covey_dial dial = {.endpoint = meeting->place.root,
                             .note = {{(uint64_t)meeting->hello.rank, (uint64_t)meeting->hello.size}},
                             .deadline = meeting->deadline};
    COVEY_TRY(covey_switchboard_dial(board, &dial));
    covey_line line;
    while (!covey_switchboard_next(board, &line)) {
        COVEY_TRY(await_news(meeting, (struct pollfd){covey_switchboard_descriptor(board), POLLIN, 0}, COVEY_NEVER));
    }
    if (line.status != COVEY_OK) {
        const covey_error cause = *covey_error_current();
        return covey_fail(line.status,
                          "rank %d cannot reach the process that made the unique id (%.1200s): that must live until "
                          "all ranks have joined, and an id serves one creation, which rank 0 may have given up",
                          meeting->hello.rank, cause.message);
    }
    *channel = (covey_channel){.connection = line.connection, .longest = sizeof(covey_unique_id)};
    return COVEY_OK;
}

/* Leaves the last connection in `channel`. */
static covey_status ask(covey_meeting *meeting, covey_switchboard *board, covey_channel *channel,
                        covey_unique_id *whereabouts)
{
    for (;;) {
        COVEY_TRY(call(meeting, board, channel));
        if (meeting->hello.rank == 0) {
            COVEY_TRY(covey_bootstrap_public_id(whereabouts));
            covey_channel_send(channel, WHEREABOUTS, whereabouts, sizeof *whereabouts, NULL, 0);
        }
        covey_message message = {0};
        while (!covey_channel_receive(channel, &message) && !channel->has_ended) {
            COVEY_TRY(await_news(meeting, covey_channel_watch(channel), COVEY_NEVER));
        }
        if (read_whereabouts(&message, whereabouts)) {
            return COVEY_OK;
        }
        covey_channel_close(channel);
        const uint64_t pause = SHORTEST_PAUSE + covey_smaller((covey_now() - meeting->start) / 16, COVEY_SECOND);
        for (const uint64_t end = covey_deadline(pause); covey_now() < end;) {
            COVEY_TRY(await_news(meeting, (struct pollfd){.fd = -1}, pause));
        }
    }
}

covey_status covey_broker_join(const covey_rendezvous *rendezvous, const covey_join *join, covey_joined *joined)
{
    covey_place place = covey_rendezvous_place(rendezvous);
    if (!place.has_broker) {
        return covey_cluster_join(rendezvous, join, joined);
    }
    covey_meeting meeting;
    covey_meeting_start(&meeting, rendezvous, join);
    const covey_access access = access_of(&place.broker_key, join->settings);
    covey_switchboard *board = NULL;
    COVEY_TRY(covey_switchboard_create(&access, &board));
    covey_channel channel = {.connection.socket = -1};
    covey_unique_id whereabouts;
    covey_status status = ask(&meeting, board, &channel, &whereabouts);
    covey_switchboard_destroy(board);
    if (rendezvous->rank != 0) {
        covey_channel_close(&channel);
    }
    if (status == COVEY_OK) {
        covey_place_move_root(&place, &whereabouts);
        covey_rendezvous direct;
        covey_rendezvous_store(&direct, &place, rendezvous->rank, rendezvous->size);
        status = covey_cluster_join(&direct, join, joined);
    }
    if (status == COVEY_OK && rendezvous->rank == 0) {
        covey_channel_send(&channel, JOINED, &whereabouts, sizeof whereabouts, NULL, 0);
    }
    covey_channel_close(&channel);
    return status;
}
