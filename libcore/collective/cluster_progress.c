#include "collective/cluster_progress.h"

#include <sched.h>
#include <stdlib.h>

#include "base/integer.h"
#include "base/os.h"
#include "bootstrap/layout.h"
#include "collective/remark.h"
#include "comm/cluster_cycle.h"
#include "comm/stance.h"

#define INSPECTION_PERIOD (40 * COVEY_MILLISECOND)

enum { BUSY_TURNS_PER_CLOCK = 32, STEPS_PER_POLL = 8 };

static void note_work(covey_cluster_progress *self)
{
    const bool is_holding = covey_exchange_is_holding(self->exchange);
    if (is_holding != self->is_holding) {
        self->is_holding = is_holding;
        covey_health_count_held(self->comm, is_holding ? 1 : -1);
    }
    atomic_store_explicit(&self->is_unfinished, self->first != NULL || self->messages != NULL, memory_order_relaxed);
}

static void finish_piece(covey_cluster_progress *self, covey_cluster_job *job)
{
    if (--job->unfinished > 0 || job->part == NULL) {
        return;
    }
    covey_part *part = job->part;
    covey_operation_free(job->batch, job->count);
    free(job);
    note_work(self); /* first, since the user may exit as soon as the request is done */
    const covey_comm *previous = covey_health_swap_callback(self->comm);
    covey_part_finish(part, self->failure == COVEY_OK ? COVEY_OK : covey_health_check(self->comm));
    covey_health_swap_callback(previous);
}

static void finish_first(covey_cluster_progress *self)
{
    covey_cluster_job *job = self->first;
    self->first = job->next;
    finish_piece(self, job);
}

static void finish_message(covey_cluster_progress *self, covey_cluster_message **link)
{
    const covey_cluster_message *message = *link;
    *link = message->next;
    self->has_delivered[message->operation->root] = true;
    covey_stance_note_progress(self->comm);
    finish_piece(self, message->job);
}

/* A header that differs shows another call, which only the ranks together can name. A size alone is a pair's matter. */
static covey_status report(covey_cluster_progress *self, covey_status status)
{
    const covey_envelope *dispute = covey_exchange_dispute(self->exchange);
    if (status == COVEY_ERROR_MISMATCH && dispute != NULL && dispute->channel == COVEY_CHANNEL_HOST_CALLS &&
        dispute->check != self->collective.envelope.check) {
        const int *pair = covey_error_current()->ranks;
        return covey_cluster_disagree(self->comm, pair[pair[0] == covey_comm_rank(self->comm)]);
    }
    return covey_health_fail(self->comm, status);
}

void covey_cluster_progress_fail(covey_cluster_progress *self, covey_status status)
{
    if (self->failure != COVEY_OK) {
        return;
    }
    self->failure = report(self, status);
    /* Before any call returns, since its caller may then free the buffers. */
    covey_host_errands_fail(self->local, self->failure);
    covey_exchange_drop(self->exchange);
    self->collective.phase = COVEY_CLUSTER_IDLE;
    self->guest_rest = COVEY_NEVER;
    if (self->guest.fail != NULL) {
        self->guest.fail(self->guest.context);
    }
    while (self->first != NULL) {
        finish_first(self);
    }
    while (self->messages != NULL) {
        finish_message(self, &self->messages);
    }
    note_work(self);
}

static covey_status post_message(covey_cluster_progress *self, covey_cluster_message *message)
{
    const covey_layout *layout = covey_cluster_layout(self->comm);
    const covey_operation *operation = message->operation;
    const int peer = operation->root;
    const bool sends = operation->verb == COVEY_VERB_SEND;
    const uint64_t bytes = sends ? operation->input_bytes : operation->output_bytes;
    const char *algorithm = bytes <= COVEY_EXCHANGE_SMALL ? "host_eager" : "host_rendezvous";
    covey_comm_set_algorithm(self->comm, algorithm);
    covey_remark_choice(operation, 1, algorithm, covey_comm_transport(self->comm), false);
    message->is_local = layout->host_of[peer] == layout->host_of[covey_comm_rank(self->comm)];
    if (message->is_local) {
        covey_operation local = *operation;
        local.root = layout->local_rank_of[peer];
        self->is_helping = true;
        return covey_host_errand_start(self->local, &message->errand, &local);
    }
    message->parcel = (covey_parcel){
        .peer = peer,
        .envelope = {.channel = COVEY_CHANNEL_HOST_MESSAGES, .tag = (uint64_t)operation->tag, .bytes = bytes},
        .memory = sends ? (void *)operation->input : operation->output,
    };
    if (!sends) {
        return covey_exchange_receive(self->exchange, &message->parcel);
    }
    if (covey_health_has_vanished(self->comm, peer)) {
        return covey_fail_ranks(COVEY_ERROR_PEER_LOST, &peer, 1, "send to rank %d cannot finish: rank %d %s", peer,
                                peer, covey_health_departure(self->comm, peer));
    }
    message->parcel.is_done = bytes <= COVEY_EXCHANGE_SMALL && covey_health_has_closed(self->comm, peer);
    return message->parcel.is_done ? COVEY_OK : covey_exchange_send(self->exchange, &message->parcel);
}

static covey_status reap_messages(covey_cluster_progress *self)
{
    covey_status status = COVEY_IN_PROGRESS;
    for (covey_cluster_message **link = &self->messages; *link != NULL;) {
        const covey_cluster_message *message = *link;
        if (message->is_local ? !covey_host_errand_is_done(&message->errand) : !message->parcel.is_done) {
            link = &(*link)->next;
            continue;
        }
        if (message->is_local && message->errand.has_failed) {
            return covey_health_check(self->local);
        }
        finish_message(self, link);
        status = COVEY_OK;
    }
    return status;
}

/* Moves the cursor to the job's next collective, and says whether there is one. */
static bool find_collective(covey_cluster_job *job)
{
    while (job->cursor < job->count && covey_verb_is_message(job->batch[job->cursor].verb)) {
        job->cursor++;
    }
    return job->cursor < job->count;
}

void covey_cluster_progress_submit(covey_cluster_progress *self, covey_cluster_job *job)
{
    covey_status status = COVEY_OK;
    covey_cluster_message *message = job->messages;
    job->timeout = COVEY_NEVER;
    job->unfinished = 1; /* so that it cannot finish while it is being posted */
    atomic_store_explicit(&self->is_unfinished, true, memory_order_relaxed);
    for (const covey_operation *each = job->batch; each < job->batch + job->count && status == COVEY_OK; each++) {
        if (!covey_verb_is_message(each->verb)) {
            job->timeout = covey_smaller(job->timeout, each->timeout);
            covey_cluster_ask(self->comm, COVEY_TRACK_HOST, 1, false);
            continue;
        }
        *message = (covey_cluster_message){.next = self->messages, .job = job, .operation = each};
        self->messages = message;
        job->unfinished++;
        status = post_message(self, message++);
    }
    status = status == COVEY_OK && message != job->messages ? reap_messages(self) : status;
    if (status > COVEY_IN_PROGRESS) {
        covey_cluster_progress_fail(self, status);
    }
    if (status > COVEY_IN_PROGRESS || !find_collective(job)) {
        finish_piece(self, job);
        return;
    }
    *(self->first == NULL ? &self->first : &self->last->next) = job;
    self->last = job;
}

static covey_status advance_collective(covey_cluster_progress *self)
{
    covey_cluster_job *job = self->first;
    covey_cluster_collective *collective = &self->collective;
    if (collective->phase == COVEY_CLUSTER_IDLE) {
        if (atomic_load_explicit(self->health, memory_order_relaxed) != 0) {
            return covey_health_check(self->comm);
        }
        covey_cluster_collective_start(collective, &job->batch[job->cursor], job->signature);
    }
    COVEY_TRY(covey_cluster_collective_advance(collective));
    self->stalled_since = 0;
    self->is_helping |= collective->has_errand;
    if (collective->phase == COVEY_CLUSTER_IDLE) {
        job->cursor++;
        if (!find_collective(job)) {
            finish_first(self);
        }
    }
    return COVEY_OK;
}

/* Folds in one more outcome, and says whether to go on. */
static bool gather(covey_status *outcome, covey_status status)
{
    *outcome = status != COVEY_IN_PROGRESS ? status : *outcome;
    return *outcome <= COVEY_IN_PROGRESS;
}

static bool is_done(const covey_cluster_progress *self, const covey_cluster_job *job)
{
    return job != NULL ? job->unfinished == 0 : !covey_cluster_progress_has_work(self);
}

/* All that takes no system call. */
static covey_status advance_within_host(covey_cluster_progress *self)
{
    covey_status outcome = COVEY_IN_PROGRESS;
    if (self->first != NULL && !gather(&outcome, advance_collective(self))) {
        return outcome;
    }
    if (self->is_helping && (self->collective.has_errand || self->messages != NULL) &&
        !gather(&outcome, covey_host_errands_help(self->local))) {
        return outcome;
    }
    gather(&outcome, reap_messages(self));
    return outcome;
}

static covey_status advance_all(covey_cluster_progress *self, const covey_cluster_job *job)
{
    covey_status outcome = COVEY_IN_PROGRESS;
    covey_status status = COVEY_OK;
    for (int left = STEPS_PER_POLL; left > 0 && status == COVEY_OK; left = self->collective.has_paused ? 0 : left - 1) {
        status = advance_within_host(self);
        if (!gather(&outcome, status) || (job != NULL && job->unfinished == 0)) {
            return outcome;
        }
    }
    if (gather(&outcome, covey_exchange_advance(self->exchange)) && self->guest.poll != NULL) {
        self->guest_rest = COVEY_NEVER;
        gather(&outcome, self->guest.poll(self->guest.context, self->exchange, &self->guest_rest));
    }
    return outcome;
}

/* COVEY_IN_PROGRESS if nothing could be done. A failure ends only work that still has to wait: a call that its peers
 * completed before they failed succeeds here too. */
static covey_status advance(covey_cluster_progress *self, const covey_cluster_job *job)
{
    const bool had_failed = atomic_load_explicit(self->health, memory_order_acquire) != 0;
    if (had_failed) {
        self->transport->expected.is_set = false; /* so that nothing which has come is overlooked */
    }
    const covey_status status = advance_all(self, job);
    return had_failed && status == COVEY_IN_PROGRESS ? covey_health_check(self->comm) : status;
}

/* Work that keeps moving must not hide an interrupt, a failure, or other work that is stuck. */
static covey_status inspect_if_due(covey_cluster_progress *self, uint64_t now)
{
    if (now < self->next_inspection && !covey_cycle_has_probes(self->comm, COVEY_TRACK_HOST)) {
        return COVEY_OK;
    }
    self->next_inspection = now + INSPECTION_PERIOD;
    COVEY_TRY(covey_exchange_make_offers(self->exchange));
    COVEY_TRY(covey_cluster_progress_inspect(self, now));
    return covey_health_poll(self->comm);
}

void covey_cluster_progress_leave(covey_cluster_progress *self)
{
    if (self->is_helping) {
        self->is_helping = false;
        covey_host_errands_leave(self->local);
    }
    note_work(self);
}

static void sleep_for(const covey_cluster_progress *self, const covey_cluster_driver *driver, uint64_t duration)
{
    if (driver->lock == NULL || duration == 0) {
        self->transport->ops->sleep(self->transport, duration);
        return;
    }
    atomic_store(driver->is_asleep, true);
    pthread_mutex_unlock(driver->lock);
    self->transport->ops->sleep(self->transport, duration);
    atomic_store(driver->is_asleep, false);
    pthread_mutex_lock(driver->lock);
}

/* COVEY_IN_PROGRESS if it slept, and COVEY_OK if it found work instead. */
static covey_status rest(covey_cluster_progress *self, const covey_cluster_driver *driver)
{
    if (driver->lock == NULL && atomic_load(driver->is_asleep)) {
        sched_yield();
        return COVEY_IN_PROGRESS;
    }
    covey_cluster_progress_leave(self);
    self->transport->ops->arm(self->transport);
    covey_status status = advance(self, driver->job);
    if (status == COVEY_IN_PROGRESS) {
        COVEY_TRY(covey_exchange_make_offers(self->exchange));
    }
    const bool has_work =
        covey_cluster_progress_has_work(self) || covey_exchange_find_loss(self->exchange, &(int){0}) != NULL;
    if (status == COVEY_IN_PROGRESS && has_work) {
        const covey_status verdict = inspect_if_due(self, covey_now());
        status = verdict != COVEY_OK ? verdict : status;
    }
    const uint64_t longest = covey_smaller(self->guest_rest, has_work ? INSPECTION_PERIOD : COVEY_NEVER);
    sleep_for(self, driver, status == COVEY_IN_PROGRESS ? longest : 0);
    return status;
}

static bool does_chore(const covey_cluster_driver *driver)
{
    covey_chore *chore = driver->job != NULL ? driver->job->batch->chore : NULL;
    return chore != NULL && chore->step(chore);
}

void covey_cluster_progress_turn(covey_cluster_progress *self, covey_cluster_driver *driver)
{
    covey_status status = advance(self, driver->job);
    if (status == COVEY_IN_PROGRESS && does_chore(driver)) {
        status = COVEY_OK;
    } else if (status == COVEY_IN_PROGRESS) {
        const bool is_keen = covey_cluster_progress_has_work(self) || self->guest_rest == 0;
        /* The engine's thread may have the core of the user's. */
        if (!is_keen || !covey_backoff_pause(&driver->backoff, &self->patience, driver->lock != NULL)) {
            status = rest(self, driver);
        }
    }
    if (status == COVEY_OK) {
        driver->backoff = (covey_backoff){0};
        if (++self->busy_turns % BUSY_TURNS_PER_CLOCK == 0 && !is_done(self, driver->job)) {
            status = inspect_if_due(self, covey_now());
        }
    }
    if (status > COVEY_IN_PROGRESS) {
        covey_cluster_progress_fail(self, status);
    }
}

covey_status covey_cluster_progress_wait(covey_cluster_progress *self, covey_cluster_driver *driver)
{
    self->waiter = driver;
    self->waits++;
    while (!is_done(self, driver->job)) {
        covey_cluster_progress_turn(self, driver);
    }
    self->waiter = NULL;
    return self->failure == COVEY_OK ? COVEY_OK : covey_health_check(self->comm);
}

static void release(covey_cluster_progress *self)
{
    covey_cluster_collective_close(&self->collective);
    covey_exchange_close(self->exchange);
    if (self->transport != NULL) {
        self->transport->ops->close(self->transport);
    }
    if (self->planner != NULL) {
        covey_planner_close(self->planner);
    }
    free(self->has_delivered);
}

static covey_status acquire(covey_cluster_progress *self, void (*wake)(void *context), void *context)
{
    const int size = covey_comm_size(self->comm);
    COVEY_TRY(covey_cluster_open_network(self->comm, "engine", &self->transport));
    COVEY_TRY(covey_planner_open(self->comm, &self->planner));
    COVEY_TRY(covey_exchange_open(self->transport, covey_comm_rank(self->comm), size, &self->exchange));
    self->has_delivered = calloc((size_t)size, sizeof *self->has_delivered);
    return self->has_delivered != NULL ? covey_host_errands_open(self->local, wake, context) : covey_fail_memory();
}

covey_status covey_cluster_progress_open(covey_cluster_progress *self, covey_comm *comm, void (*wake)(void *context),
                                         void *context)
{
    self->comm = self->collective.comm = comm;
    self->local = self->collective.local = covey_cluster_local(comm);
    self->health = covey_health_word(comm);
    self->guest_rest = COVEY_NEVER;
    self->patience.crowded = covey_comm_is_crowded(comm);
    const covey_status status = acquire(self, wake, context);
    if (status != COVEY_OK) {
        release(self);
        return status;
    }
    self->collective.planner = self->planner;
    self->collective.exchange = self->exchange;
    return COVEY_OK;
}

void covey_cluster_progress_close(covey_cluster_progress *self)
{
    if (covey_cluster_progress_has_work(self)) {
        const int rank = covey_comm_rank(self->comm);
        covey_cluster_progress_fail(
            self, covey_fail_ranks(COVEY_ERROR_ABORTED, &rank, 1, "rank %d closed with calls unfinished", rank));
    }
    covey_host_errands_leave(self->local); /* after which nothing wakes the transport */
    release(self);
}
