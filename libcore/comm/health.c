/* Posting and reading a communicator's failure.
 *
 * Protocol: a rank writes the error into its own seat, and then swaps its number into the header's failure word. The
 * first swap wins, and its release pairs with the acquire in adopt(). No rank ever waits for another, so one that dies
 * half-way leaves nothing to wait for. Each rank copies the winner once, and that copy outlives the segment.
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/log.h"
#include "comm/blame.h"
#include "comm/call.h"
#include "comm/cluster_state.h"

#define NAME_LIMIT 200

const _Atomic uint32_t *covey_health_word(const covey_comm *comm)
{
    return comm->failure_word;
}

/* With the lock held. */
static void keep(covey_comm *comm, const covey_error *error)
{
    comm->failure = *error;
    covey_error_mend(&comm->failure);
    comm->inquest.failed_at = covey_comm_is_open(comm) ? covey_now() : 0;
    comm->failed = 1;
}

/* With the lock held. Returns whether this made the failure known on this rank. */
static bool adopt(covey_comm *comm)
{
    if (comm->failed || !comm->header) {
        return false;
    }
    const uint32_t poster = atomic_load_explicit(&comm->header->failure, memory_order_acquire);
    if (poster == 0) {
        return false;
    }
    keep(comm, &comm->header->seats[poster - 1].error);
    return true;
}

/* With the lock held, and the error in this rank's seat. */
static void post(covey_comm *comm)
{
    uint32_t none = 0;
    atomic_compare_exchange_strong(&comm->header->failure, &none, (uint32_t)comm->rank + 1);
    covey_futex_wake(&comm->header->arrivals);
    covey_call_wake_all(comm);
}

static void announce(covey_comm *comm)
{
    covey_futex_wake(&comm->failed);
    covey_monitor_poke();
    if (!comm->outer) {
        const bool is_meant = comm->failure.status == COVEY_ERROR_REVOKED;
        covey_log_lines(is_meant ? COVEY_LOG_INFO : COVEY_LOG_ERROR, "rank %d: %s", comm->rank, comm->failure.message);
    }
}

const covey_error *covey_health_failure(covey_comm *comm)
{
    if (!comm->failed) {
        pthread_mutex_lock(&comm->lock);
        const bool is_news = adopt(comm);
        pthread_mutex_unlock(&comm->lock);
        if (is_news) {
            announce(comm);
        }
    }
    /* Only verdicts are posted on a local communicator, and a peer's may come sooner than the overlay's. */
    if (comm->failed && comm->outer && !comm->outer->failed) {
        covey_cluster_adopt(comm->outer->cluster, &comm->failure);
    }
    return comm->failed ? &comm->failure : NULL;
}

void covey_health_catch_up(covey_comm *comm)
{
    if (!covey_comm_is_open(comm) || !comm->cluster) {
        return;
    }
    covey_comm_hold_open(comm);
    if (covey_comm_is_open(comm) && *comm->cluster->local->failure_word != 0) {
        covey_health_failure(comm->cluster->local);
    }
    covey_comm_let_close(comm);
}

covey_status covey_health_check(covey_comm *comm)
{
    if (*comm->failure_word == 0) {
        return COVEY_OK;
    }
    if (!covey_thread_is_ours()) {
        covey_comm_whole(comm)->reported = true;
    }
    return covey_error_restore(covey_health_failure(comm));
}

static void number_in_job(const covey_comm *comm, covey_error *error)
{
    error->job_id = covey_comm_job_id(comm);
    error->job_rank_count = error->rank_count;
    for (int index = 0; index < error->rank_count; index++) {
        const int job_rank = covey_comm_job_rank(comm, error->ranks[index]);
        error->job_ranks[index] = job_rank >= 0 ? job_rank : error->ranks[index];
        error->job_causes[index] = (uint8_t)error->cause;
    }
}

/* Gives the ranks' numbers in the job, where they differ and are all that is at fault. */
static void write_job_ranks(covey_writer *writer, const covey_comm *comm, const covey_error *error)
{
    bool are_parallel = error->job_id == covey_comm_job_id(comm) && error->job_rank_count == error->rank_count;
    bool differ = false;
    for (int index = 0; are_parallel && index < error->rank_count; index++) {
        are_parallel = error->job_ranks[index] == covey_comm_job_rank(comm, error->ranks[index]);
        differ |= error->job_ranks[index] != error->ranks[index];
    }
    if (are_parallel && differ) {
        char here[128];
        char there[128];
        covey_write(writer, " (%s here %s job %s)",
                    covey_format_ranks(here, sizeof here, error->ranks, error->rank_count),
                    error->rank_count == 1 ? "is" : "are",
                    covey_format_ranks(there, sizeof there, error->job_ranks, error->rank_count));
    }
}

/* For the failure of another communicator, whose numbers mean nothing here. */
static void renumber(const covey_comm *comm, covey_error *error)
{
    error->rank_count = 0;
    for (int rank = 0; error->job_id == covey_comm_job_id(comm) && rank < comm->size; rank++) {
        for (int index = 0; index < error->job_rank_count && error->rank_count < COVEY_ERROR_MAX_RANKS; index++) {
            if (error->job_ranks[index] == covey_comm_job_rank(comm, rank)) {
                error->ranks[error->rank_count++] = rank;
            }
        }
    }
}

static void compose(const covey_comm *comm, covey_error *error)
{
    covey_verdict_write(comm, &(covey_finding){0}, error);
    if (error->job_rank_count == 0) {
        number_in_job(comm, error);
    }
    char message[sizeof error->message];
    char name[NAME_LIMIT + 1];
    covey_writer writer = covey_writer_on(message, sizeof message);
    if (*covey_one_line(name, sizeof name, comm->blueprint.name)) {
        covey_write(&writer, "communicator \"%s\": ", name);
        if (strncmp(error->message, message, writer.length) == 0) {
            writer.length = 0;
        }
    }
    if (error->is_composed && comm->lineage) {
        renumber(comm, error);
        covey_write(&writer, "another communicator has failed: ");
    }
    const int first_line = (int)strcspn(error->message, "\n");
    covey_write(&writer, "%.*s", first_line, error->message);
    if (!error->is_composed) {
        write_job_ranks(&writer, comm, error);
    }
    covey_write(&writer, "%s", error->message + first_line);
    memcpy(error->message, message, sizeof message);
    error->is_composed = true;
}

void covey_health_compose(const covey_comm *comm, covey_status status, covey_error *error)
{
    *error = *covey_error_current();
    /* Only the wait that was interrupted says so. To everything else it is an abort. */
    error->status = status == COVEY_ERROR_INTERRUPTED ? COVEY_ERROR_ABORTED : status;
    compose(comm, error);
}

void covey_health_explain(covey_comm *comm, covey_status status, covey_error *error)
{
    *error = *covey_error_current();
    error->status = status == COVEY_ERROR_INTERRUPTED ? COVEY_ERROR_ABORTED : status;
    const bool is_new = !error->is_composed;
    if (covey_blame_is_open_loss(status, error) && (comm->header || comm->cluster)) {
        covey_finding finding;
        covey_blame_examine_lost(comm, error, &finding);
        covey_verdict_write(comm, &finding, error);
        free(finding.culprits);
    }
    compose(comm, error);
    if (is_new) {
        covey_history_append(comm, error);
    }
}

void covey_health_impose(covey_comm *comm, const covey_error *error)
{
    pthread_mutex_lock(&comm->lock);
    bool is_news = false;
    if (!comm->failed && comm->header) {
        comm->header->seats[comm->rank].error = *error;
        post(comm);
        is_news = adopt(comm);
    } else if (!comm->failed) {
        keep(comm, error);
        is_news = comm->cluster != NULL;
    }
    pthread_mutex_unlock(&comm->lock);
    if (is_news) {
        announce(comm);
    }
}

void covey_health_propose(covey_comm *comm, covey_status status, bool is_urgent)
{
    covey_cluster *cluster = comm->cluster;
    if (!cluster) {
        covey_error error;
        covey_health_explain(comm, status, &error);
        covey_health_impose(comm, &error);
        return;
    }
    pthread_mutex_lock(&cluster->lock);
    if (is_urgent) {
        covey_cluster_propose(cluster, status);
    } else {
        covey_inquiry_ask(cluster, status, NULL);
    }
    pthread_mutex_unlock(&cluster->lock);
}

static void record(covey_comm *comm, covey_status status)
{
    covey_cluster *cluster = covey_comm_whole(comm)->cluster;
    if (cluster) {
        covey_cluster_fail(cluster, status);
    } else if (!covey_health_failure(comm) && !covey_inquest_hold(comm, status, !covey_monitor_is_held())) {
        covey_health_propose(comm, status, true);
    }
}

covey_status covey_health_fail(covey_comm *comm, covey_status status)
{
    if (status != COVEY_OK) {
        record(comm, status);
    }
    /* A split whose child has no rank yet is inside a collective on the parent, and that cannot be taken back. */
    if (status != COVEY_OK && comm->lender && comm->rank < 0 && covey_comm_is_creating(comm)) {
        const int rank = comm->lender->rank;
        const covey_error cause = *covey_error_current();
        record(comm->lender,
               covey_fail_ranks(COVEY_ERROR_ABORTED, &rank, 1, "rank %d cancelled a split, shrink or grow", rank));
        covey_error_restore(&cause);
    }
    if (status == COVEY_ERROR_INTERRUPTED) {
        covey_comm_whole(comm)->reported = true;
        return status;
    }
    return covey_health_check(comm);
}

static void give_up(covey_comm *comm, covey_status status, covey_cause cause, const char *verb, const char *given)
{
    char reason[2048];
    covey_one_line(reason, sizeof reason, given);
    const int rank = covey_comm_whole(comm)->rank;
    const char *stage = covey_comm_is_creating(comm) ? " during its creation" : "";
    comm->revoked = true;
    covey_comm_whole(comm)->reported = true;
    covey_fail_cause(status, cause, &rank, rank >= 0, "rank %d %s the communicator%s%s%s", rank, verb, stage,
                     *reason ? ": " : "", reason);
    covey_error error = *covey_error_current();
    error.status = status;
    error.is_abandonment = cause == COVEY_CAUSE_DIED;
    covey_health_fail(comm, covey_error_restore(&error));
}

void covey_comm_give_up(covey_comm *comm)
{
    give_up(comm, COVEY_ERROR_ABORTED, COVEY_CAUSE_NONE, "aborted", "");
}

void covey_comm_desert(covey_comm *comm, const char *reason)
{
    give_up(comm, COVEY_ERROR_PEER_LOST, COVEY_CAUSE_DIED, "abandoned", reason);
}

covey_status covey_health_fail_interrupted(covey_comm *comm)
{
    const int rank = covey_comm_whole(comm)->rank;
    return covey_health_fail(comm, covey_fail_ranks(COVEY_ERROR_INTERRUPTED, &rank, rank >= 0,
                                                    "rank %d was interrupted, which aborts the communicator", rank));
}

static _Thread_local const covey_comm *calling_back;

const covey_comm *covey_health_swap_callback(const covey_comm *comm)
{
    const covey_comm *previous = calling_back;
    calling_back = comm;
    return previous;
}

bool covey_health_is_in_callback(const covey_comm *comm)
{
    return calling_back == comm || (calling_back && calling_back->outer == comm);
}

covey_status covey_health_poll_interrupt(covey_comm *comm)
{
    const covey_blueprint *blueprint = &comm->blueprint;
    if (!blueprint->interrupt || covey_thread_is_ours() || comm->phase == COVEY_PHASE_CLOSED) {
        return COVEY_OK;
    }
    const covey_comm *previous = covey_health_swap_callback(comm);
    const bool is_interrupted = blueprint->interrupt(blueprint->interrupt_context) != 0;
    covey_health_swap_callback(previous);
    if (!is_interrupted) {
        return COVEY_OK;
    }
    covey_comm_whole(comm)->interrupt_count++;
    return covey_health_fail_interrupted(comm);
}

covey_status covey_health_poll(covey_comm *comm)
{
    COVEY_TRY(covey_health_poll_interrupt(comm));
    return covey_health_check(comm);
}

void covey_health_connect(covey_comm *comm, covey_header *header)
{
    pthread_mutex_lock(&comm->lock);
    comm->header = header;
    if (comm->failed) { /* aborted just as the rendezvous ended */
        header->seats[comm->rank].error = comm->failure;
        post(comm);
    }
    comm->failure_word = &header->failure;
    pthread_mutex_unlock(&comm->lock);
}

void covey_health_disconnect(covey_comm *comm)
{
    pthread_mutex_lock(&comm->lock);
    comm->failure_word = &comm->failed;
    comm->header = NULL;
    pthread_mutex_unlock(&comm->lock);
}
