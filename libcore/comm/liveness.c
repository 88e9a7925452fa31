/* Notices that a peer's process has ended, and decides whether that is a failure.
 *
 * Peers read a death from the rank's lifeline, which the kernel marks. Where it does not (qemu-user, a seccomp filter),
 * a rank whose heartbeat has stopped is looked up by its pid.
 *
 * A kill looks the same from here as the _exit() with which a worker process ends after its last call, while its peers
 * are still finishing that call. So a vanished rank is a failure
 *   - at once, for a wait that needs it;
 *   - after a grace, if a call on this rank has stayed unfinished that long, or when covey_comm_check asks.
 * On a lenient communicator neither a check nor, on one host, a GPU message with another peer counts.
 */
#include <errno.h>
#include <fcntl.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/integer.h"
#include "comm/cluster_state.h"

#define MISSED_BEATS (150 * COVEY_MILLISECOND)
#define LONGEST_TICK (150 * COVEY_MILLISECOND)

static const char vanished_words[] = "died: its process was killed, crashed, or ended without closing the communicator";

void covey_liveness_describe_self(covey_seat *seat)
{
    struct stat link;
    seat->pid = getpid();
    seat->pid_namespace = stat("/proc/self/ns/pid", &link) == 0 ? link.st_ino : 0;
    seat->process = covey_process_id();
    if (sched_getaffinity(0, sizeof seat->cores, (cpu_set_t *)seat->cores) != 0) {
        memset(seat->cores, 0xff, sizeof seat->cores);
    }
}

static uint32_t presence_of(const covey_comm *comm, int rank)
{
    return comm->cluster ? comm->cluster->ranks[rank].presence : comm->header->seats[rank].presence;
}

bool covey_health_has_closed(const covey_comm *comm, int rank)
{
    if (comm->cluster) {
        const uint64_t left_at = comm->cluster->ranks[rank].left_at;
        return left_at != 0 && covey_now() - left_at >= COVEY_LOSS_GRACE;
    }
    return presence_of(comm, rank) != COVEY_PRESENT;
}

bool covey_health_has_vanished(const covey_comm *comm, int rank)
{
    return presence_of(comm, rank) == COVEY_VANISHED;
}

/* The communicator in whose segment the rank has a seat, and its number there. NULL if it is on another host. */
static covey_comm *find_seat(covey_comm *comm, int *rank)
{
    if (!comm->cluster) {
        return comm;
    }
    const covey_layout *layout = covey_cluster_layout(comm);
    const bool is_near = layout->host_of[*rank] == layout->host_of[comm->rank];
    *rank = layout->local_rank_of[*rank];
    return is_near ? comm->cluster->local : NULL;
}

static uint64_t quiet_for(const covey_comm *local, int rank)
{
    return local && local->inquest.hushes ? local->inquest.hushes[rank].quiet_for : 0;
}

static bool is_blamed_as_silent(const covey_comm *comm, int rank)
{
    const covey_error *failure = &comm->failure;
    bool is_blamed = false;
    for (int index = 0; comm->failed && index < failure->job_rank_count; index++) {
        is_blamed |= failure->job_id == covey_comm_job_id(comm) && failure->job_causes[index] == COVEY_CAUSE_SILENT &&
                     failure->job_ranks[index] == covey_comm_job_rank(comm, rank);
    }
    return is_blamed;
}

covey_cause covey_health_condition(covey_comm *comm, int rank)
{
    const uint32_t presence = presence_of(comm, rank);
    if (presence != COVEY_PRESENT) {
        return presence == COVEY_VANISHED ? COVEY_CAUSE_DIED : COVEY_CAUSE_LEFT;
    }
    int seat = rank;
    const covey_comm *local = find_seat(comm, &seat);
    const bool is_silent = local ? quiet_for(local, seat) >= COVEY_ANSWER_PATIENCE : is_blamed_as_silent(comm, rank);
    return is_silent ? COVEY_CAUSE_SILENT : COVEY_CAUSE_NONE;
}

const char *covey_health_departure(const covey_comm *comm, int rank)
{
    switch (presence_of(comm, rank)) {
    case COVEY_EXITED:
        return "exited without closing the communicator";
    case COVEY_VANISHED:
        return vanished_words;
    default:
        return "closed the communicator";
    }
}

/* The process's state as /proc gives it, or 0. One whose main thread alone has ended is no zombie. */
static char state_of(int pid)
{
    char text[1024];
    (void)snprintf(text, sizeof text, "/proc/%d/stat", pid);
    const int descriptor = open(text, O_RDONLY | O_CLOEXEC);
    if (descriptor < 0) {
        return 0;
    }
    const ssize_t length = read(descriptor, text, sizeof text - 1);
    close(descriptor);
    text[length > 0 ? length : 0] = '\0';

    enum { FIELDS_FROM_NAME_TO_THREAD_COUNT = 18 };
    const char *field = strrchr(text, ')');
    if (!field || field[1] != ' ') {
        return 0;
    }
    const char state = field[2];
    for (int skipped = 0; field && skipped < FIELDS_FROM_NAME_TO_THREAD_COUNT; skipped++) {
        field = strchr(field + 1, ' ');
    }
    return (char)(state != 'Z' || (field && strtol(field, NULL, 10) <= 1) ? state : 0);
}

bool covey_liveness_is_stopped(covey_comm *comm, int rank)
{
    covey_comm *local = find_seat(comm, &rank);
    if (quiet_for(local, rank) < MISSED_BEATS) {
        return false;
    }
    pthread_mutex_lock(&local->lock);
    const int pid = local->header && local->header->seats[rank].stage != 0 ? covey_comm_pid_of(local, rank) : 0;
    pthread_mutex_unlock(&local->lock);
    return pid != 0 && state_of(pid) == 'T';
}

static bool has_ended(covey_comm *comm, int rank)
{
    covey_lifeline *lifeline = &comm->header->seats[rank].lifeline;
    if (lifeline->owner & FUTEX_OWNER_DIED) {
        return true;
    }
    const uint32_t heartbeat = lifeline->heartbeat;
    if (heartbeat != comm->watch.heartbeats[rank]) {
        comm->watch.heartbeats[rank] = heartbeat;
        return false;
    }
    const int pid = covey_comm_pid_of(comm, rank);
    if (pid == 0) {
        return false;
    }
    /* A process that its parent has not reaped still takes signals. */
    if ((kill(pid, 0) != 0 && errno == ESRCH) || state_of(pid) == 'Z') {
        return true;
    }
    /* A beat on its behalf spares the other ranks this look-up. On a crowded host, where many beats are late, every
     * rank looking up every other would make them later still. */
    comm->watch.heartbeats[rank] = ++lifeline->heartbeat;
    return false;
}

covey_status covey_liveness_describe_loss(const covey_comm *comm)
{
    int ranks[COVEY_ERROR_MAX_RANKS];
    int count = 0;
    for (int rank = 0; rank < comm->size && count < COVEY_ERROR_MAX_RANKS; rank++) {
        if (covey_health_has_vanished(comm, rank)) {
            ranks[count++] = covey_outer_rank(comm, rank);
        }
    }
    char names[1024];
    return covey_fail_cause(COVEY_ERROR_PEER_LOST, COVEY_CAUSE_DIED, ranks, count, "%s %s",
                            covey_format_ranks(names, sizeof names, ranks, count), vanished_words);
}

static covey_status fail_for_loss(covey_comm *comm)
{
    return covey_health_fail(comm, covey_liveness_describe_loss(comm));
}

/* Marks the peers that have ended, and returns whether any has vanished. */
static bool survey(covey_comm *comm)
{
    bool any_vanished = false;
    for (int rank = 0; rank < comm->size; rank++) {
        covey_seat *seat = &comm->header->seats[rank];
        if (seat->stage == 0 || seat->process == comm->process) {
            continue;
        }
        if (seat->presence == COVEY_PRESENT && has_ended(comm, rank)) {
            uint32_t present = COVEY_PRESENT;
            atomic_compare_exchange_strong(&seat->presence, &present, seat->exiting ? COVEY_EXITED : COVEY_VANISHED);
            covey_call_wake_all(comm);
        }
        any_vanished |= seat->presence == COVEY_VANISHED;
    }
    return any_vanished;
}

/* Time in which this monitor did not run counts as one tick, since it cannot tell what the peers did meanwhile. */
static void listen_for_beats(covey_comm *comm, uint64_t now)
{
    covey_inquest *inquest = &comm->inquest;
    const uint64_t passed = inquest->ticked_at != 0 ? covey_smaller(now - inquest->ticked_at, LONGEST_TICK) : 0;
    inquest->ticked_at = now;
    comm->header->seats[comm->rank].deposition.beat++;
    for (int rank = 0; rank < comm->size; rank++) {
        covey_hush *hush = &inquest->hushes[rank];
        const uint32_t beat = comm->header->seats[rank].deposition.beat;
        hush->quiet_for = beat == hush->beat ? hush->quiet_for + passed : 0;
        hush->beat = beat;
    }
}

void covey_liveness_tick(covey_comm *comm, bool busy)
{
    covey_watch *watch = &comm->watch;
    const uint64_t now = covey_now();
    comm->header->seats[comm->rank].lifeline.heartbeat++;
    listen_for_beats(comm, now);
    watch->was_busy = busy;
    if (!busy || watch->is_excused) {
        watch->idle_at = now;
    }
    watch->is_excused = false;
    if (!survey(comm) || comm->failed) {
        return;
    }
    if (watch->loss_at == 0) {
        watch->loss_at = now;
    }
    if (now - watch->loss_at >= COVEY_LOSS_GRACE && now - watch->idle_at >= COVEY_LOSS_GRACE) {
        fail_for_loss(comm);
    }
}

void covey_health_excuse(covey_comm *comm)
{
    comm->watch.is_excused = !comm->outer; /* across hosts, another watcher may have a collective */
}

covey_status covey_comm_inspect(covey_comm *comm)
{
    COVEY_TRY(covey_health_check(comm));
    const uint64_t loss_at = comm->watch.loss_at;
    return loss_at != 0 && covey_now() - loss_at >= COVEY_LOSS_GRACE ? fail_for_loss(comm) : COVEY_OK;
}
