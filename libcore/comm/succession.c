#include "comm/succession.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/integer.h"
#include "base/log.h"
#include "comm/cluster_state.h"

#define MOST_REPEATS 3
#define EXPLANATION_PATIENCE (100 * COVEY_MILLISECOND) /* a dying process closes its connections one by one */

/* As covey_trouble's weights. */
enum { TROUBLE_CALLED_OFF = 1, TROUBLE_ECHO, TROUBLE_CAUSE };

/* ---- News of the decision, for a rank that was stopped, and wakes when nobody is left to ask ---- */

static void spread(covey_cluster *cluster)
{
    const uint64_t successor = cluster->comm->successor;
    if (!cluster->comm->has_spread_successor) {
        cluster->comm->has_spread_successor = true;
        covey_gossip_tell(cluster, COVEY_NEWS_SUCCESSION, &successor, sizeof successor);
    }
}

bool covey_succession_hear(covey_cluster *cluster, const void *bytes, size_t count)
{
    uint64_t successor = 0;
    if (count == sizeof successor) {
        memcpy(&successor, bytes, count);
    }
    if (successor != 0) {
        cluster->comm->successor = successor;
        spread(cluster);
    }
    return successor != 0;
}

/* Reads what lies unread, and passes on a decision. */
static void trade_news(const covey_comm *comm)
{
    covey_cluster *cluster = comm->cluster;
    if (cluster) {
        pthread_mutex_lock(&cluster->lock);
        covey_gossip_take_turn(cluster);
        covey_gossip_ring(cluster);
        if (comm->successor != 0) {
            spread(cluster);
        }
        pthread_mutex_unlock(&cluster->lock);
    }
}

/* ---- The old communicator ---- */

void covey_comm_call_off(covey_comm *comm)
{
    const int rank = comm->rank;
    comm->revoked = true;
    comm->reported = true;
    covey_health_fail(comm, covey_fail_ranks(COVEY_ERROR_REVOKED, &rank, rank >= 0,
                                             "rank %d revoked the communicator; shrink it, or close it", rank));
    comm->blueprint.note_failure(comm);
}

void covey_comm_withdraw(covey_comm *comm, bool is_for_good)
{
    comm->give_ups++;
    if (is_for_good && covey_comm_is_open(comm)) {
        comm->has_deserted = true;
        covey_forum_desert(comm);
    }
}

covey_status covey_comm_enter_to_shrink(covey_comm *comm)
{
    COVEY_TRY(covey_comm_await(comm));
    const int rank = comm->rank;
    if (!covey_comm_is_open(comm)) {
        return covey_fail(COVEY_ERROR_STATE,
                          "comm_shrink: the creation of this communicator failed, so it has no ranks "
                          "to shrink; close it, and repeat the call that was to make it");
    }
    if (comm->is_replaced) {
        return covey_fail(COVEY_ERROR_STATE,
                          "comm_shrink: a shrink or a grow has already replaced this communicator; shrink the new one");
    }
    if (comm->has_deserted) {
        return covey_fail_cause(COVEY_ERROR_PEER_LOST, COVEY_CAUSE_DIED, &rank, 1,
                                "comm_shrink: rank %d has abandoned the communicator, and can only join again", rank);
    }
    if (covey_health_failure(comm)) {
        comm->blueprint.note_failure(comm);
    }
    return COVEY_OK;
}

/* ---- A provisional communicator ---- */

void covey_comm_fail_at_once(covey_comm *comm, covey_status status)
{
    const covey_error cause = *covey_error_current();
    covey_error error;
    covey_health_compose(comm, status, &error);
    if (comm->cluster) {
        covey_cluster_adopt(comm->cluster, &error);
    } else {
        covey_health_impose(comm, &error);
    }
    covey_error_restore(&cause);
}

bool covey_status_is_echo(covey_status status)
{
    return status == COVEY_ERROR_PEER_LOST || status == COVEY_ERROR_TIMEOUT || status == COVEY_ERROR_ABORTED ||
           status == COVEY_ERROR_REVOKED;
}

covey_status covey_comm_oversee(covey_comm *comm)
{
    covey_comm *whole = comm->outer ? comm->outer : comm;
    const covey_status status = whole->overseer.poll ? whole->overseer.poll(whole->overseer.context) : COVEY_OK;
    if (status != COVEY_OK) {
        covey_comm_fail_at_once(whole, status);
    }
    return status;
}

static covey_status poll_provisional(void *comm)
{
    COVEY_TRY(covey_comm_oversee(comm));
    return covey_health_check(comm);
}

covey_status covey_comm_form_at(covey_comm *comm, const covey_visit *visit, covey_comm *parent,
                                covey_status (*poll)(void *context), void *context)
{
    comm->overseer.poll = poll;
    comm->overseer.context = context;
    const covey_settings *settings = covey_comm_settings(comm);
    const covey_join join = {
        .settings = settings, .timeout = settings->connect_timeout, .poll = poll_provisional, .context = comm};
    covey_joined joined;
    covey_status status = covey_venue_join(visit, &join, &joined);
    status = status == COVEY_OK ? covey_cluster_form(comm, &joined, parent, poll_provisional, comm) : status;
    comm->overseer.poll = NULL;
    if (status != COVEY_OK) {
        covey_comm_fail_at_once(comm, status);
    }
    return status;
}

static void abandon(covey_comm *comm)
{
    const covey_error cause = *covey_error_current();
    covey_comm_fail_at_once(comm, covey_fail(COVEY_ERROR_REVOKED, "a rank gave up on the new communicator"));
    covey_error_restore(&cause);
}

covey_status covey_comm_settle(covey_comm *comm, covey_status status)
{
    if (status == COVEY_OK) {
        covey_comm_release(atomic_exchange(&comm->lender, NULL)); /* or a long job would keep all its ancestors */
        return covey_comm_conclude(comm, status);
    }
    abandon(comm);
    comm->stillbirth = malloc(sizeof *comm->stillbirth);
    if (comm->stillbirth) {
        *comm->stillbirth = *covey_error_current();
        comm->stillbirth->status = status == COVEY_ERROR_INTERRUPTED ? COVEY_ERROR_ABORTED : status;
    }
    covey_comm_set_phase(comm, COVEY_PHASE_STILLBORN);
    return status;
}

/* ---- Waiting ---- */

static covey_status check_cancellation(const covey_succession *self)
{
    const int rank = self->old->rank;
    if (self->child->interrupt_count != 0 || self->old->interrupt_count != self->interrupts) {
        return covey_fail_ranks(COVEY_ERROR_INTERRUPTED, &rank, 1, "rank %d was interrupted in %s", rank,
                                self->change->verb);
    }
    if (self->child->revoked || self->old->give_ups != self->give_ups) {
        return covey_fail_ranks(COVEY_ERROR_ABORTED, &rank, 1, "rank %d cancelled its %s", rank, self->change->verb);
    }
    return COVEY_OK;
}

/* With the thread's error. Returns whether `status` is one. */
static bool note_trouble(covey_succession *self, covey_status status, uint32_t weight)
{
    covey_trouble *trouble = &self->entry.position.trouble;
    if (status != COVEY_OK && weight > trouble->weight) {
        *trouble = (covey_trouble){.weight = weight,
                                   .status = (int32_t)(status == COVEY_ERROR_REVOKED ? COVEY_ERROR_PEER_LOST : status),
                                   .cause = (int32_t)covey_error_current()->cause,
                                   .rank = -1};
        (void)snprintf(trouble->message, sizeof trouble->message, "%.*s", (int)strcspn(covey_error_message(), "\n"),
                       covey_error_message());
    }
    return status != COVEY_OK;
}

static covey_status poll_caller(covey_succession *self)
{
    (void)covey_health_poll_interrupt(self->child);
    return check_cancellation(self);
}

static covey_status watch(covey_succession *self)
{
    return self->change->watch ? self->change->watch(self) : COVEY_OK;
}

static bool keeps_old(const covey_succession *self)
{
    return self->entry.position.wish.flags & COVEY_SHRINK_KEEP;
}

/* Whether the new communicator notices its own faults, and no decision is to follow. */
static bool stands_alone(const covey_succession *self)
{
    return keeps_old(self) && (self->child->header || self->child->cluster);
}

covey_status covey_succession_poll(void *context)
{
    covey_succession *self = context;
    covey_ruling ruling;
    if (poll_caller(self) != COVEY_OK || watch(self) != COVEY_OK ||
        (covey_forum_hear(self->old, 0, &ruling) != COVEY_RULING_NONE && !stands_alone(self)) ||
        (self->change->explain && self->change->explain(self, 0) != COVEY_OK)) {
        return covey_fail(COVEY_ERROR_REVOKED, "the ranks gave up this attempt to %s", self->change->verb);
    }
    return COVEY_OK;
}

/* The leader keeps the deadline. This one is for a rank that can hear nobody who does. */
static covey_status await_ruling(covey_succession *self, covey_ruling_kind *kind)
{
    const uint64_t timeout = covey_comm_settings(self->child)->connect_timeout;
    const uint64_t since = covey_now();
    for (;;) {
        *kind = covey_forum_hear(self->old, COVEY_POLL_INTERVAL, &self->ruling);
        if (*kind != COVEY_RULING_NONE) {
            return COVEY_OK;
        }
        COVEY_TRY(poll_caller(self));
        /* It stays for the ruling, which may yet be a decision, but waits for no other rank to come. */
        if (self->entry.deadline != 0 && note_trouble(self, watch(self), TROUBLE_ECHO)) {
            self->entry.deadline = 0;
            covey_forum_amend(self->old, &self->entry);
        }
        const uint64_t waited = covey_now() - since;
        if (waited / 2 > timeout && waited - 2 * timeout > 4 * COVEY_FORUM_PATIENCE) {
            return covey_fail(COVEY_ERROR_TIMEOUT,
                              "%s timed out: rank %d heard no decision within %.1f s; some ranks cannot reach others",
                              self->change->verb, self->old->rank, (double)waited / (double)COVEY_SECOND);
        }
    }
}

/* ---- Attempts ---- */

covey_status covey_succession_form(covey_succession *self, const covey_digest *secret, uint64_t host,
                                   covey_comm *parent)
{
    const covey_visit visit = {.venue = &self->ruling.offer.venue,
                               .secret = secret,
                               .rank = self->child->rank,
                               .size = self->child->size,
                               .host = host,
                               .door = self->door};
    self->door = NULL;
    return covey_comm_form_at(self->child, &visit, parent, covey_succession_poll, self);
}

static void make_offer(covey_succession *self)
{
    covey_offer *offer = &self->entry.offer;
    covey_switchboard_destroy(self->door);
    self->door = NULL;
    covey_status status = covey_random(&offer->id, sizeof offer->id);
    offer->id |= 1;
    status = status == COVEY_OK ? covey_random(&offer->venue.salt, sizeof offer->venue.salt) : status;
    status = status == COVEY_OK && self->change->offer ? self->change->offer(self) : status;
    note_trouble(self, status, status == COVEY_ERROR_REVOKED ? TROUBLE_CALLED_OFF : TROUBLE_CAUSE);
}

static covey_status allocate_child(covey_succession *self, const covey_blueprint *blueprint)
{
    covey_comm *made = NULL;
    COVEY_TRY(covey_comm_allocate(blueprint, -1, 0, &made));
    made->is_provisional = true;
    made->lender = self->old;
    covey_comm_retain(self->old);
    self->child = made;
    self->is_spent = false;
    return COVEY_OK;
}

/* A handle that the caller already has cannot be formed twice. */
static bool can_repeat(const covey_succession *self)
{
    return self->change->can_repeat && !(covey_comm_flags(self->child) & COVEY_CONFIG_NONBLOCKING);
}

static covey_status renew_child(covey_succession *self)
{
    covey_comm *spent = self->child;
    COVEY_TRY(allocate_child(self, &spent->blueprint));
    self->child->interrupt_count = spent->interrupt_count;
    abandon(spent);
    return covey_comm_discard(spent, COVEY_OK);
}

static void note_failed_attempt(covey_succession *self, covey_status status)
{
    const covey_error cause = *covey_error_current();
    covey_log(COVEY_LOG_INFO, "rank %d: an attempt to %s failed: %s", self->old->rank, self->change->verb,
              cause.message);
    self->repeats = memcmp(&self->tried, &self->ruling.ranks, sizeof self->tried) == 0 ? self->repeats + 1 : 1;
    self->tried = self->ruling.ranks;
    if (!covey_status_is_echo(status)) {
        note_trouble(self, status, TROUBLE_CAUSE);
    } else if (!can_repeat(self) || self->repeats >= MOST_REPEATS) {
        note_trouble(self, status, status == COVEY_ERROR_REVOKED ? TROUBLE_CALLED_OFF : TROUBLE_ECHO);
    }
    note_trouble(self, self->change->explain ? self->change->explain(self, EXPLANATION_PATIENCE) : COVEY_OK,
                 TROUBLE_CAUSE + 1);
}

static void attempt(covey_succession *self)
{
    covey_status status = COVEY_OK;
    if (self->is_spent) { /* it holds one that was never decided on */
        status = can_repeat(self)
                     ? renew_child(self)
                     : covey_fail(COVEY_ERROR_PEER_LOST, "a rank was lost just as the ranks had met again");
    }
    self->entry.position.held = 0;
    status = status == COVEY_OK ? self->change->form(self) : status;
    self->is_spent = true;
    if (status == COVEY_OK) {
        self->entry.position.held = self->ruling.offer.id;
    } else {
        note_failed_attempt(self, status);
    }
    if (can_repeat(self)) {
        note_trouble(self, status != COVEY_OK ? renew_child(self) : COVEY_OK, TROUBLE_CAUSE);
        make_offer(self);
    }
}

static covey_status attempt_once(covey_succession *self)
{
    const covey_status status = self->change->form(self);
    if (status != COVEY_ERROR_REVOKED) {
        return status;
    }
    COVEY_TRY(check_cancellation(self));
    for (int rank = 0; rank < self->old->size; rank++) {
        const covey_cause cause = covey_health_condition(self->old, rank);
        if (covey_rank_set_has(&self->ruling.ranks, rank) && (cause == COVEY_CAUSE_DIED || cause == COVEY_CAUSE_LEFT)) {
            return covey_fail_cause(COVEY_ERROR_PEER_LOST, cause, &rank, 1, "shrink cannot finish: rank %d %s", rank,
                                    covey_health_departure(self->old, rank));
        }
    }
    return covey_fail(COVEY_ERROR_PEER_LOST, "shrink cannot finish: another rank cancelled it, failed or was lost");
}

static covey_status fail_left_out(const covey_succession *self)
{
    const int rank = self->old->rank;
    return covey_fail_ranks(COVEY_ERROR_PEER_LOST, &rank, 1,
                            "%s: the other ranks have gone on without rank %d, which they found late, stopped or cut "
                            "off, or had on their list; it can join them again when they grow",
                            self->change->verb, rank);
}

/* Leaves in `ruling` the plan of the communicator that it holds. */
static covey_status deliberate(covey_succession *self)
{
    for (;;) {
        trade_news(self->old);
        self->entry.position.attendance = COVEY_ATTENDANCE_WAITING;
        covey_forum_amend(self->old, &self->entry);
        covey_ruling_kind kind = COVEY_RULING_NONE;
        COVEY_TRY(await_ruling(self, &kind));
        if (kind == COVEY_RULING_COMMIT) {
            return self->old->successor == self->entry.position.held ? COVEY_OK : fail_left_out(self);
        }
        if (kind == COVEY_RULING_REFUSE) {
            COVEY_TRY(watch(self));
            return covey_error_restore_brief(&self->ruling.error);
        }
        if (kind == COVEY_RULING_FORM && keeps_old(self)) {
            return attempt_once(self);
        }
        if (kind == COVEY_RULING_FORM) {
            attempt(self);
        }
        COVEY_TRY(check_cancellation(self));
    }
}

/* ---- The call ---- */

/* Every rank comes to the same text, so none waits for another. */
static void retire(const covey_succession *self)
{
    covey_comm *old = self->old;
    const covey_error cause = *covey_error_current();
    trade_news(old);
    old->reported = true;
    covey_comm_fail_at_once(old, covey_fail(COVEY_ERROR_REVOKED,
                                            "the communicator was revoked, because a %s has "
                                            "replaced it; use the new one, and close this one",
                                            self->change->verb));
    old->blueprint.note_failure(old);
    covey_error_restore(&cause);
}

static covey_status take_part(covey_succession *self)
{
    covey_comm *old = self->old;
    (void)covey_comm_drain_modules(old); /* what fails there is no obstacle */
    COVEY_TRY(check_cancellation(self));
    COVEY_TRY(self->change->begin ? self->change->begin(self) : COVEY_OK);
    self->entry.deadline = covey_deadline(covey_comm_settings(self->child)->connect_timeout);
    self->entry.position.job_size = covey_lineage_job_size(old);
    self->entry.position.attendance = COVEY_ATTENDANCE_PREPARING;
    COVEY_TRY(covey_forum_enter(old, &self->entry));
    make_offer(self);
    covey_status status = check_cancellation(self);
    status = status == COVEY_OK ? deliberate(self) : status;
    covey_forum_leave(old);
    return status;
}

static covey_status run(covey_succession *self)
{
    covey_comm *old = self->old;
    const covey_status status = take_part(self);
    covey_error cause = *covey_error_current();
    if (status != COVEY_OK) { /* its ranks are the old communicator's */
        covey_health_compose(old, status, &cause);
        cause.status = status;
        covey_error_restore(&cause);
    }
    covey_switchboard_destroy(self->door);
    if (self->change->end) {
        self->change->end(self, status);
    }
    if (status == COVEY_OK && !keeps_old(self)) {
        old->is_replaced = true;
        covey_forum_bequeath(old, self->child, self->ruling.has_strays);
        covey_log(COVEY_LOG_INFO, "rank %d of %d is now rank %d of %d, after a %s", old->rank, old->size,
                  self->child->rank, self->child->size, self->change->verb);
    }
    if (old->successor != 0) {
        retire(self);
    }
    covey_error_restore(&cause);
    return covey_comm_settle(self->child, status);
}

static void *run_in_background(void *argument)
{
    covey_succession *self = argument;
    run(self);
    covey_comm_release(self->child);
    covey_comm_set_phase(self->old, COVEY_PHASE_READY);
    free(self);
    return NULL;
}

covey_status covey_succession_start(covey_succession *self, const covey_blueprint *blueprint, covey_comm **child)
{
    self->give_ups = self->old->give_ups;
    self->interrupts = self->old->interrupt_count;
    covey_status status = allocate_child(self, blueprint);
    covey_comm *made = self->child;
    if (status == COVEY_OK && blueprint->flags & COVEY_CONFIG_NONBLOCKING) {
        covey_comm_retain(made);
        status = covey_comm_lend(self->old, "covey-change", run_in_background, self);
        if (status == COVEY_OK) {
            *child = made;
            return COVEY_IN_PROGRESS;
        }
        covey_comm_release(made);
    } else if (status == COVEY_OK) {
        status = run(self);
        made = self->child;
    }
    free(self);
    if (status != COVEY_OK) {
        return made ? covey_comm_discard(made, status) : status;
    }
    *child = made;
    return COVEY_OK;
}
