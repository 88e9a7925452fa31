/* The cluster engine's slow waits. Clocks start at the first inspection that sees a wait, so the fast path never reads
 * the time. */
#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "base/integer.h"
#include "base/os.h"
#include "bootstrap/layout.h"
#include "collective/cluster_progress.h"
#include "collective/cluster_strays.h"
#include "comm/cluster_cycle.h"
#include "comm/stance.h"

#define LOSS_PATIENCE (3 * COVEY_SECOND) /* for news that a rank has left */

enum { MOST_NAMED = 64, MOST_STEPS = 1000 };

static uint64_t waited_since(uint64_t *since, uint64_t now)
{
    *since = *since != 0 ? *since : now;
    return now - *since;
}

static bool is_awaited(const covey_cluster_progress *self, const covey_cluster_job *job)
{
    return self->waiter != NULL && (self->waiter->job == NULL || self->waiter->job == job);
}

/* A queued collective whose timeout is shorter than the running one's also gives up when that one does not move. */
static covey_status inspect_collective(covey_cluster_progress *self, uint64_t now)
{
    const covey_cluster_collective *collective = &self->collective;
    const covey_envelope *envelope = &collective->envelope;
    COVEY_TRY(covey_cluster_check_strays(self->comm, self->exchange, envelope));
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
    for (int index = 0; index < count; index++) { /* this counts only if all have begun the call */
        covey_stance_note(self->comm, peers[index], COVEY_CAUSE_STALLED);
    }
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
    char what[64];
    snprintf(what, sizeof what, "%s rank %d with tag %" PRId64, sends ? "send to" : "recv from", parcel->peer,
             message->operation->tag);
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

/* ---- Cycles ---- */

/* Only what the data itself needs counts, so it holds for every algorithm. */
static int find_needed(const covey_operation *operation, int rank)
{
    if (operation->count == 0 && operation->verb != COVEY_VERB_BARRIER) {
        return COVEY_NEEDS_NOBODY;
    }
    switch (operation->verb) {
    case COVEY_VERB_BROADCAST:
    case COVEY_VERB_SCATTER:
        return operation->root;
    case COVEY_VERB_REDUCE:
    case COVEY_VERB_GATHER:
        return operation->root == rank ? COVEY_NEEDS_EVERYBODY : COVEY_NEEDS_NOBODY;
    default:
        return COVEY_NEEDS_EVERYBODY;
    }
}

/* One to a rank of this host may have been matched, which its peer then knows. */
static bool may_be_unmatched(const covey_cluster_message *message)
{
    const covey_parcel *parcel = &message->parcel;
    if (message->is_local) {
        return !covey_host_errand_is_done(&message->errand);
    }
    const bool is_small_send =
        message->operation->verb == COVEY_VERB_SEND && parcel->envelope.bytes <= COVEY_EXCHANGE_SMALL;
    return !parcel->is_done && !is_small_send && parcel->peer_ticket == 0 && parcel->moved == 0;
}

static covey_status list_needs(void *context, covey_needs *needs)
{
    covey_cluster_progress *self = context;
    covey_status status = COVEY_OK;
    for (int left = MOST_STEPS; left > 0 && status == COVEY_OK; left--) {
        status = covey_host_errands_help(self->local);
    }
    covey_host_errands_leave(self->local);
    if (status != COVEY_IN_PROGRESS) {
        return status;
    }
    const covey_cluster_job *job = self->waiter->job;
    for (const covey_cluster_message *each = self->messages; each != NULL && needs->count < COVEY_MOST_NEEDS;
         each = each->next) {
        const covey_operation *message = each->operation;
        if (is_awaited(self, each->job) && may_be_unmatched(each)) {
            needs->messages[needs->count++] =
                (covey_need){message->root, message->verb == COVEY_VERB_SEND ? COVEY_SENDS_TO : COVEY_RECEIVES_FROM,
                             (uint64_t)message->tag,
                             covey_exchange_tally(self->exchange, message->root, COVEY_CHANNEL_HOST_MESSAGES).arrived};
        }
    }
    if (self->collective.phase != COVEY_CLUSTER_IDLE && (job == NULL || job->cursor < job->count)) {
        needs->collective = self->collective.envelope.number;
        needs->collective_needs = find_needed(self->collective.operation, covey_comm_rank(self->comm));
    }
    return COVEY_OK;
}

/* A send that has finished here must also have reached the waiter: inside a host it has once it is not held. */
static bool bars(void *context, int waiter, const covey_need *need)
{
    const covey_cluster_progress *self = context;
    const covey_verb counterpart = need->kind == COVEY_SENDS_TO ? COVEY_VERB_RECV : COVEY_VERB_SEND;
    for (const covey_cluster_message *each = self->messages; each != NULL; each = each->next) {
        const covey_operation *message = each->operation;
        if (message->verb == counterpart && message->root == waiter && (uint64_t)message->tag == need->tag) {
            return false;
        }
    }
    const int *host_of = covey_cluster_layout(self->comm)->host_of;
    if (host_of[waiter] == host_of[covey_comm_rank(self->comm)]) {
        return !covey_health_holds_messages(self->comm);
    }
    return need->kind == COVEY_SENDS_TO ||
           covey_exchange_tally(self->exchange, waiter, COVEY_CHANNEL_HOST_MESSAGES).sent == need->arrived;
}

/* ---- The inspection ---- */

covey_status covey_cluster_progress_inspect(covey_cluster_progress *self, uint64_t now)
{
    const uint64_t traffic = self->transport->counters.bytes_sent + self->transport->counters.bytes_received;
    const bool has_traffic = traffic != self->inspected_traffic;
    self->inspected_traffic = traffic;
    if (self->collective.phase != COVEY_CLUSTER_IDLE) {
        COVEY_TRY(inspect_collective(self, now));
    }
    for (covey_cluster_message *message = self->messages; message != NULL; message = message->next) {
        if (message->is_local ? !covey_host_errand_is_done(&message->errand) : !message->parcel.is_done) {
            (is_awaited(self, message->job) ? covey_stance_note : covey_stance_note_request)(
                self->comm, message->operation->root,
                may_be_unmatched(message) ? COVEY_CAUSE_ABSENT : COVEY_CAUSE_STALLED);
        }
        if (!message->is_local && !message->parcel.is_done) {
            COVEY_TRY(inspect_message(self, message, now, has_traffic));
        }
    }
    memset(self->has_delivered, 0, (size_t)covey_comm_size(self->comm) * sizeof *self->has_delivered);
    COVEY_TRY(inspect_losses(self, now));
    COVEY_TRY(inspect_held(self, now, has_traffic));
    const covey_blockage blockage = {self->waiter != NULL ? self->waits : 0, list_needs, bars, self};
    return covey_cycle_search(self->comm, COVEY_TRACK_HOST, &blockage, now);
}
