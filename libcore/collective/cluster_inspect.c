/* The cluster engine's slow waits. Clocks start at the first inspection that sees a wait, so the fast path never reads
 * the time. */
#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "base/integer.h"
#include "base/os.h"
#include "collective/cluster_progress.h"
#include "comm/cluster.h"

#define LOSS_PATIENCE (3 * COVEY_SECOND) /* for news that a rank has left */

enum { MOST_NAMED = 64 };

static uint64_t waited_since(uint64_t *since, uint64_t now)
{
    *since = *since != 0 ? *since : now;
    return now - *since;
}

/* A queued collective whose timeout is shorter than the running one's also gives up when that one does not move. */
static covey_status inspect_collective(covey_cluster_progress *self, uint64_t now)
{
    const covey_cluster_collective *collective = &self->collective;
    const covey_envelope *envelope = &collective->envelope;
    const int stray = covey_exchange_find_stray(self->exchange, envelope->channel, envelope->number, envelope->check);
    if (stray >= 0) {
        return covey_cluster_disagree(self->comm, stray);
    }
    const uint64_t stalled = waited_since(&self->stalled_since, now);
    uint64_t waited = stalled;
    uint64_t timeout = collective->operation->timeout;
    for (covey_cluster_job *job = self->first; job != NULL; job = job->next) {
        const uint64_t own = covey_smaller(waited_since(&job->queued_since, now), stalled);
        if (own >= job->timeout) {
            waited = own;
            timeout = job->timeout;
        }
    }
    char what[64];
    snprintf(what, sizeof what, "%s #%" PRIu64, covey_verb_name(collective->verb), envelope->number);
    int peers[MOST_NAMED];
    const int count = covey_cluster_collective_list_waits(collective, peers, MOST_NAMED);
    return covey_cluster_inspect(self->comm, what, peers, count, waited, timeout);
}

static covey_status inspect_message(covey_cluster_progress *self, covey_cluster_message *message, uint64_t now,
                                    bool has_traffic)
{
    const covey_parcel *parcel = &message->parcel;
    const bool is_moving = self->has_delivered[parcel->peer] || (has_traffic && parcel->peer_ticket != 0);
    message->since = is_moving ? now : message->since;
    const uint64_t waited = waited_since(&message->since, now);
    if (waited < message->operation->timeout && !covey_health_has_closed(self->comm, parcel->peer)) {
        return COVEY_OK;
    }
    const bool sends = message->operation->verb == COVEY_VERB_SEND;
    char what[192];
    snprintf(what, sizeof what, "%s rank %d with tag %" PRId64 "%s", sends ? "send to" : "recv from", parcel->peer,
             message->operation->tag,
             sends ? " (a large send waits for its receive, so ranks that both send first need a group)" : "");
    return covey_cluster_inspect(self->comm, what, &parcel->peer, 1, waited, message->operation->timeout);
}

static covey_status inspect_held(covey_cluster_progress *self, uint64_t now, bool has_traffic)
{
    const int peer = covey_exchange_find_held(self->exchange);
    if (!covey_exchange_is_holding(self->exchange) || has_traffic) {
        self->held_since = 0;
        return COVEY_OK;
    }
    return covey_cluster_inspect(self->comm, "an earlier send", &peer, peer >= 0, waited_since(&self->held_since, now),
                                 covey_comm_settings(self->comm)->timeout);
}

static covey_status inspect_losses(covey_cluster_progress *self, uint64_t now)
{
    const covey_error *loss = NULL;
    int peer = 0;
    while ((loss = covey_exchange_find_loss(self->exchange, &peer)) != NULL &&
           covey_health_has_closed(self->comm, peer)) {
        covey_exchange_excuse_loss(self->exchange);
        self->lost_since = 0;
    }
    return loss != NULL && waited_since(&self->lost_since, now) >= LOSS_PATIENCE ? covey_error_restore(loss) : COVEY_OK;
}

covey_status covey_cluster_progress_inspect(covey_cluster_progress *self, uint64_t now)
{
    const uint64_t traffic = self->transport->counters.bytes_sent + self->transport->counters.bytes_received;
    const bool has_traffic = traffic != self->inspected_traffic;
    self->inspected_traffic = traffic;
    if (self->collective.phase != COVEY_CLUSTER_IDLE) {
        COVEY_TRY(inspect_collective(self, now));
    }
    for (covey_cluster_message *message = self->messages; message != NULL; message = message->next) {
        if (!message->is_local && !message->parcel.is_done) {
            COVEY_TRY(inspect_message(self, message, now, has_traffic));
        }
    }
    memset(self->has_delivered, 0, (size_t)covey_comm_size(self->comm) * sizeof *self->has_delivered);
    COVEY_TRY(inspect_losses(self, now));
    return inspect_held(self, now, has_traffic);
}
