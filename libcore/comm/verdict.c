/* Puts a finding into an error's ranks and words. */
#include <stdlib.h>
#include <string.h>

#include "comm/blame.h"
#include "comm/comm.h"
#include "comm/health.h"

enum { NAMES_BYTES = 256 };

static const struct wording {
    const char *one, *several, *advice;
} wordings[] = {
    [COVEY_CAUSE_DIED] = {"died", "died", "see its own output for why, and shrink to go on without it"},
    [COVEY_CAUSE_SILENT] = {"is stopped or cut off", "are stopped or cut off",
                            "look for a SIGSTOP, a debugger or a dead link, or shrink to go on without it"},
    [COVEY_CAUSE_LEFT] = {"closed the communicator or exited", "closed the communicator or exited",
                          "see its own output for why it ended early"},
    [COVEY_CAUSE_ABSENT] = {"did not arrive: it is alive, but has not made the call",
                            "did not arrive: they are alive, but have not made the call", COVEY_SLOWNESS_ADVICE},
    [COVEY_CAUSE_GPU_BEFORE] = {"made the call, but its GPU has not reached it",
                                "made the call, but their GPUs have not reached it",
                                "look for earlier work that holds up the stream, or a graph that was not launched; "
                                "under MPS, lower max_blocks to leave room for that work"},
    [COVEY_CAUSE_GPU_INSIDE] =
        {"has its GPU stuck inside the kernel", "have their GPUs stuck inside the kernel",
         "look for a custom op or kernel that does not end, or for a GPU fault (covey doctor); if "
         "several communicators run at once, lower max_blocks so that all their blocks fit"},
    [COVEY_CAUSE_STALLED] = {"is in the call on the host, but gets no further",
                             "are in the call on the host, but get no further",
                             "look for a custom op or callback that blocks, or for swapping; " COVEY_SLOWNESS_ADVICE},
};

const char *covey_cause_words(covey_cause cause, int count)
{
    return count == 1 ? wordings[cause].one : wordings[cause].several;
}

const char *covey_cause_advice(covey_cause cause)
{
    return wordings[cause].advice;
}

void covey_write_other_name(covey_writer *writer, const covey_comm *comm)
{
    char name[40];
    if (*covey_one_line(name, sizeof name, covey_comm_name(comm))) {
        covey_write(writer, "communicator \"%s\"", name);
    } else {
        covey_write(writer, "another communicator");
    }
}

static int compare_ranks(const void *a, const void *b)
{
    return *(const int *)a - *(const int *)b;
}

/* ---- Ranks ---- */

static void add_rank(covey_error *error, int rank)
{
    bool is_new = error->rank_count < COVEY_ERROR_MAX_RANKS;
    for (int index = 0; is_new && index < error->rank_count; index++) {
        is_new = error->ranks[index] != rank;
    }
    if (is_new) {
        error->ranks[error->rank_count++] = rank;
    }
}

static void add_job_rank(covey_error *error, int job_rank, covey_cause cause)
{
    error->cause = error->cause == COVEY_CAUSE_NONE || cause < error->cause ? cause : error->cause;
    int index = 0;
    while (index < error->job_rank_count && error->job_ranks[index] != job_rank) {
        index++;
    }
    if (index < error->job_rank_count) {
        error->job_causes[index] = cause < error->job_causes[index] ? (uint8_t)cause : error->job_causes[index];
    } else if (index < COVEY_ERROR_MAX_RANKS) {
        error->job_ranks[error->job_rank_count] = job_rank;
        error->job_causes[error->job_rank_count++] = (uint8_t)cause;
    }
}

/* A rank that is held up is named only in place of a holder that has no number here. */
static void name_ranks(const covey_comm *comm, const covey_finding *finding, covey_error *error)
{
    const uint64_t own_job = covey_comm_job_id(comm);
    error->job_id = covey_finding_job_id(comm, finding);
    error->rank_count = error->job_rank_count = 0;
    error->cause = COVEY_CAUSE_NONE;
    for (const struct covey_culprit *culprit = finding->culprits; culprit < finding->culprits + finding->count;
         culprit++) {
        const covey_holdup *holdup = &culprit->holdup;
        if (holdup->count == 0) {
            add_rank(error, culprit->rank);
        }
        if (holdup->count == 0 && error->job_id == own_job) {
            add_job_rank(error, covey_comm_job_rank(comm, culprit->rank), culprit->cause);
        }
        for (int index = 0; index < holdup->count; index++) {
            const int here =
                holdup->job_id == own_job ? covey_comm_rank_of_job_rank(comm, holdup->job_ranks[index]) : -1;
            add_rank(error, here >= 0 ? here : culprit->rank);
            if (holdup->job_id == error->job_id) {
                add_job_rank(error, holdup->job_ranks[index], holdup->causes[index]);
            }
        }
    }
    qsort(error->ranks, (size_t)error->rank_count, sizeof(int), compare_ranks);
}

/* ---- Words ---- */

static bool is_held_up(const struct covey_culprit *culprit)
{
    return culprit->holdup.where[0] != '\0';
}

static void write_holders(covey_writer *writer, const struct covey_culprit *culprit)
{
    const covey_holdup *holdup = &culprit->holdup;
    const covey_cause cause = covey_culprit_cause(culprit);
    int ranks[COVEY_HOLDERS_TOLD];
    int count = 0;
    for (int index = 0; index < holdup->count; index++) {
        if (holdup->causes[index] == cause) {
            ranks[count++] = holdup->job_ranks[index];
        }
    }
    qsort(ranks, (size_t)count, sizeof(int), compare_ranks);
    char text[NAMES_BYTES];
    covey_write(writer, "%s", covey_one_line(text, sizeof text, holdup->where));
    if (count > 0) {
        covey_write(writer, ", held up by job %s, which %s", covey_format_ranks(text, sizeof text, ranks, count),
                    covey_cause_words(cause, count));
    } else if (culprit->is_in_cycle) {
        covey_write(writer, ", for ranks that wait here in turn");
    }
}

/* Whether all that hold it up are named anyway, and for the same. */
static bool is_only_a_victim(const covey_comm *comm, const covey_finding *finding, const covey_holdup *holdup)
{
    int named = 0;
    for (const struct covey_culprit *other = finding->culprits; other < finding->culprits + finding->count; other++) {
        for (int index = 0; !is_held_up(other) && index < holdup->count; index++) {
            named += holdup->job_ranks[index] == covey_comm_job_rank(comm, other->rank) &&
                     holdup->causes[index] == other->cause;
        }
    }
    return holdup->job_id == covey_comm_job_id(comm) && named > 0 && named == holdup->count;
}

/* The worst of those that another communicator holds up, or NULL. */
static const struct covey_culprit *find_held_up(const covey_comm *comm, const covey_finding *finding, int *count)
{
    const struct covey_culprit *worst = NULL;
    *count = 0;
    for (const struct covey_culprit *culprit = finding->culprits; culprit < finding->culprits + finding->count;
         culprit++) {
        if (is_held_up(culprit) && !is_only_a_victim(comm, finding, &culprit->holdup)) {
            worst = !worst || covey_culprit_cause(culprit) < covey_culprit_cause(worst) ? culprit : worst;
            ++*count;
        }
    }
    return worst;
}

/* Returns the advice. */
static const char *write_finding(covey_writer *writer, const covey_comm *comm, const covey_finding *finding,
                                 covey_cause worst)
{
    const char *separator = "";
    for (covey_cause cause = COVEY_CAUSE_DIED; cause <= COVEY_CAUSE_STALLED; cause++) {
        int ranks[COVEY_ERROR_MAX_RANKS];
        int count = 0;
        for (int index = 0; index < finding->count; index++) {
            if (finding->culprits[index].cause == cause && !is_held_up(&finding->culprits[index])) {
                ranks[count++] = finding->culprits[index].rank;
            }
        }
        if (count > 0) {
            char names[NAMES_BYTES];
            covey_write(writer, "%s%s %s", separator, covey_format_ranks(names, sizeof names, ranks, count),
                        covey_cause_words(cause, count));
            separator = "; ";
        }
    }
    int held_count = 0;
    const struct covey_culprit *held = find_held_up(comm, finding, &held_count);
    if (held) {
        covey_write(writer, "%srank %d%s %s: it ", separator, held->rank, held_count > 1 ? ", among others," : "",
                    held->cause == COVEY_CAUSE_LEFT ? "has left" : "did not arrive");
        write_holders(writer, held);
    }
    covey_write(writer, "%s%s", finding->is_indirect ? ", and others wait in turn" : "",
                finding->is_guess ? ", and no other rank is free to send the signal" : "");
    return held && held->is_in_cycle && worst == held->cause
               ? "all ranks must order their calls on the two communicators alike"
               : covey_cause_advice(worst);
}

/* Whether the finding says more than an error in its own words does. */
static bool adds_to(const covey_finding *finding, const covey_error *error)
{
    bool adds = finding->count != error->rank_count;
    for (int index = 0; index < finding->count && !adds; index++) {
        const struct covey_culprit *culprit = &finding->culprits[index];
        adds = culprit->rank != error->ranks[index] || is_held_up(culprit) ||
               (culprit->cause != error->cause && culprit->cause != COVEY_CAUSE_ABSENT);
    }
    return adds;
}

static void write_timeout(const covey_comm *comm, const covey_finding *finding, covey_error *error)
{
    char message[sizeof error->message];
    covey_writer writer = covey_writer_on(message, sizeof message);
    const bool says_more = error->gap != 0 || adds_to(finding, error);
    const char *hint = error->gap != 0 ? error->message + error->gap : "";
    name_ranks(comm, finding, error);
    if (!says_more) {
        return;
    }
    covey_write(&writer, "%.*s%s", error->gap != 0 ? error->gap : 1000, error->message, error->gap != 0 ? ": " : "; ");
    const char *advice = write_finding(&writer, comm, finding, error->cause);
    covey_write(&writer, "; %s%s", advice, error->cause == COVEY_CAUSE_ABSENT ? hint : "");
    memcpy(error->message, message, sizeof message);
}

static void write_loss(const covey_comm *comm, const covey_finding *finding, covey_error *error)
{
    int held_count = 0;
    const struct covey_culprit *held = find_held_up(comm, finding, &held_count);
    name_ranks(comm, finding, error);
    covey_writer writer = {error->message, sizeof error->message, strlen(error->message)};
    if (held) {
        covey_write(&writer, "; rank %d ", held->rank);
        write_holders(&writer, held);
    } else if (error->cause == COVEY_CAUSE_LEFT && !strstr(error->message, "closed the communicator") &&
               !strstr(error->message, "exited")) { /* a transport knows only that the rank is not there */
        char names[NAMES_BYTES];
        covey_write(&writer, "; %s %s", covey_format_ranks(names, sizeof names, error->ranks, error->rank_count),
                    covey_cause_words(COVEY_CAUSE_LEFT, error->rank_count));
    }
}

void covey_verdict_write(const covey_comm *comm, const covey_finding *finding, covey_error *error)
{
    if (finding->count > 0) {
        (error->status == COVEY_ERROR_TIMEOUT ? write_timeout : write_loss)(comm, finding, error);
    } else if (error->gap != 0 && error->rank_count > 0) {
        char hint[512];
        char names[NAMES_BYTES];
        error->cause = error->cause != COVEY_CAUSE_NONE ? error->cause : COVEY_CAUSE_ABSENT;
        covey_one_line(hint, sizeof hint, error->message + error->gap);
        covey_writer writer = {error->message, sizeof error->message, (size_t)error->gap};
        covey_write(&writer, ": %s %s; %s%s", covey_format_ranks(names, sizeof names, error->ranks, error->rank_count),
                    covey_cause_words(error->cause, error->rank_count), covey_cause_advice(error->cause), hint);
    }
    error->gap = 0;
}
