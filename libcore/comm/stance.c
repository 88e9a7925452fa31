#include "comm/stance.h"

#include <string.h>

#include "comm/blame.h"
#include "comm/cluster_state.h"
#include "comm/recorder.h"

#define NOTE_LIFETIME (700 * COVEY_MILLISECOND) /* below COVEY_ANSWER_PATIENCE */
#define BLOCKED_AFTER (20 * COVEY_MILLISECOND)
#define MOMENT (50 * COVEY_MILLISECOND)
#define STUCK_AFTER (200 * COVEY_MILLISECOND) /* the recorder's clock is the monitor's tick */

static covey_inquest *inquest_of(covey_comm *comm)
{
    return &covey_comm_whole(comm)->inquest;
}

static bool is_within(uint64_t at, uint64_t lifetime, uint64_t now)
{
    return at != 0 && at + lifetime > now;
}

bool covey_stance_is_valid(const covey_stance *stance, int size)
{
    const covey_holdup *holdup = &stance->holdup;
    bool is_valid = stance->wait_count <= COVEY_WAITS_TOLD && holdup->count <= COVEY_HOLDERS_TOLD &&
                    holdup->path_length <= COVEY_PATH_LIMIT && holdup->where[sizeof holdup->where - 1] == '\0';
    for (uint32_t index = 0; is_valid && index < stance->wait_count; index++) {
        const covey_wait *wait = &stance->waits[index];
        is_valid = wait->peer < size && (wait->cause == COVEY_CAUSE_NONE ||
                                         (wait->cause >= COVEY_CAUSE_ABSENT && covey_cause_name(wait->cause)));
    }
    for (int index = 0; is_valid && index < holdup->count; index++) {
        is_valid = holdup->job_ranks[index] >= 0 && covey_cause_name(holdup->causes[index]);
    }
    return is_valid;
}

/* ---- Notes ---- */

/* With the lock held. */
static void drop_lapsed(covey_inquest *inquest, uint64_t now)
{
    const uint64_t progress = inquest->progress;
    if (inquest->noted_in != progress) {
        inquest->noted_in = progress;
        inquest->note_count = 0;
        inquest->anyone_at = 0;
    }
    int kept = 0;
    for (int index = 0; index < inquest->note_count; index++) {
        if (is_within(inquest->notes[index].at, NOTE_LIFETIME, now)) {
            inquest->notes[kept++] = inquest->notes[index];
        }
    }
    inquest->note_count = kept;
    inquest->anyone_at = is_within(inquest->anyone_at, NOTE_LIFETIME, now) ? inquest->anyone_at : 0;
    if (kept == 0 && inquest->anyone_at == 0) {
        inquest->noted_since = now;
    }
}

/* The peer's own note, or else a free one, or else a request's, which counts for less. NULL if there is none. */
static covey_wait_note *place_note(covey_inquest *inquest, int peer, bool is_of_request)
{
    covey_wait_note *spare = NULL;
    for (covey_wait_note *note = inquest->notes; note < inquest->notes + inquest->note_count; note++) {
        if (note->wait.peer == peer && note->is_of_request == is_of_request) {
            return note;
        }
        spare = note->is_of_request && !is_of_request ? note : spare;
    }
    spare = inquest->note_count < COVEY_WAITS_TOLD ? &inquest->notes[inquest->note_count++] : spare;
    if (spare) {
        *spare = (covey_wait_note){.wait.peer = (uint16_t)peer, .is_of_request = is_of_request};
    }
    return spare;
}

static void add_note(covey_comm *comm, int peer, covey_cause cause, bool is_of_request)
{
    covey_inquest *inquest = inquest_of(comm);
    const uint64_t now = covey_now();
    pthread_mutex_lock(&inquest->lock);
    drop_lapsed(inquest, now);
    covey_wait_note *note =
        peer == COVEY_ANY_PEER ? NULL : place_note(inquest, covey_outer_rank(comm, peer), is_of_request);
    if (note) {
        note->wait.cause = cause != COVEY_CAUSE_NONE ? (uint16_t)cause : note->wait.cause;
        note->at = now;
    } else if (!is_of_request) {
        inquest->anyone_at = now;
    }
    pthread_mutex_unlock(&inquest->lock);
}

void covey_stance_note(covey_comm *comm, int peer, covey_cause cause)
{
    add_note(comm, peer, cause, false);
}

void covey_stance_note_request(covey_comm *comm, int peer, covey_cause cause)
{
    add_note(comm, peer, cause, true);
}

void covey_stance_count_blocked(covey_comm *comm, int change)
{
    covey_inquest *inquest = inquest_of(comm);
    if (inquest->blocked == 0) {
        inquest->blocked_since = covey_now(); /* before the count, which list_waits reads first */
    }
    inquest->blocked += change;
}

void covey_stance_set_splitting(covey_comm *comm, bool is_splitting)
{
    inquest_of(comm)->splitting_since = is_splitting ? covey_now() : 0;
}

void covey_stance_note_progress(covey_comm *comm)
{
    atomic_fetch_add_explicit(&inquest_of(comm)->progress, 1, memory_order_relaxed);
}

void covey_gpu_stance_add(covey_gpu_stance *gpu, int peer, covey_cause cause)
{
    if (peer == COVEY_ANY_PEER || gpu->wait_count == COVEY_WAITS_TOLD) {
        gpu->awaits_anyone = true;
    } else {
        gpu->waits[gpu->wait_count++] = (covey_wait){(uint16_t)peer, (uint16_t)cause};
    }
}

void covey_stance_set_gpu(covey_comm *comm, const covey_gpu_stance *gpu)
{
    covey_inquest *inquest = inquest_of(comm);
    const bool waits = gpu->wait_count != 0 || gpu->awaits_anyone;
    pthread_mutex_lock(&inquest->lock);
    inquest->gpu = *gpu;
    inquest->gpu_since = !waits ? 0 : inquest->gpu_since != 0 ? inquest->gpu_since : covey_now();
    pthread_mutex_unlock(&inquest->lock);
}

/* ---- The stance ---- */

/* With the lock held. Returns since when the rank has waited, or 0. */
static uint64_t list_waits(covey_inquest *inquest, uint64_t now, covey_gpu_stance *all)
{
    drop_lapsed(inquest, now);
    bool has_own = inquest->anyone_at != 0;
    for (int index = 0; index < inquest->note_count; index++) {
        has_own |= !inquest->notes[index].is_of_request;
    }
    const bool awaits_requests = !has_own && inquest->blocked != 0 && inquest->blocked_since + BLOCKED_AFTER <= now;
    *all = inquest->gpu;
    all->awaits_anyone |= inquest->anyone_at != 0;
    for (const covey_wait_note *note = inquest->notes; note < inquest->notes + inquest->note_count; note++) {
        if (!note->is_of_request || awaits_requests) {
            covey_gpu_stance_add(all, note->wait.peer, note->wait.cause);
        }
    }
    const uint64_t splitting_since = inquest->splitting_since;
    if (splitting_since != 0) {
        all->awaits_anyone = true;
        return splitting_since;
    }
    const bool waits_on_host = has_own || (awaits_requests && inquest->note_count != 0);
    return inquest->gpu_since != 0 ? inquest->gpu_since : waits_on_host ? inquest->noted_since : 0;
}

bool covey_stance_is_slow(covey_comm *comm)
{
    covey_inquest *inquest = inquest_of(comm);
    const uint64_t now = covey_now();
    covey_gpu_stance all;
    pthread_mutex_lock(&inquest->lock);
    const uint64_t since = list_waits(inquest, now, &all);
    const bool is_slow = inquest->is_frozen || (since != 0 && since + MOMENT <= now);
    pthread_mutex_unlock(&inquest->lock);
    return is_slow;
}

void covey_stance_freeze(covey_comm *comm)
{
    const covey_error *timeout = covey_error_current();
    const covey_comm *whole = covey_comm_whole(comm);
    covey_inquest *inquest = inquest_of(comm);
    covey_gpu_stance noted;
    covey_gpu_stance named = {0};
    pthread_mutex_lock(&inquest->lock);
    list_waits(inquest, covey_now(), &noted);
    for (const int *rank = timeout->ranks; rank < timeout->ranks + timeout->rank_count; rank++) {
        covey_cause cause = timeout->cause >= COVEY_CAUSE_ABSENT ? timeout->cause : COVEY_CAUSE_NONE;
        for (int index = 0; index < noted.wait_count; index++) {
            const covey_wait *wait = &noted.waits[index];
            cause = wait->peer == *rank && wait->cause != COVEY_CAUSE_NONE ? wait->cause : cause;
        }
        if (*rank != whole->rank && *rank >= 0 && *rank < whole->size) {
            covey_gpu_stance_add(&named, *rank, cause);
        }
    }
    if (!inquest->is_frozen) {
        inquest->frozen = named.wait_count != 0 ? named : noted;
        inquest->is_frozen = true;
    }
    pthread_mutex_unlock(&inquest->lock);
}

static void read_recorder(covey_comm *comm, covey_stance *stance)
{
    covey_last_calls last;
    if (!covey_comm_recall(comm, comm->rank, &last)) {
        return;
    }
    stance->made[COVEY_TRACK_GPU] = last.collectives[COVEY_TRACK_GPU];
    if (last.is_in_call && last.count > 0 && last.age >= STUCK_AFTER) {
        const bool synchronizes = last.calls[last.count - 1].verb == COVEY_RECORDED_SYNCHRONIZE;
        stance->host = synchronizes ? COVEY_HOST_SYNCHRONIZING : COVEY_HOST_STUCK;
    }
}

static void read_ledgers(covey_cluster *cluster, covey_stance *stance)
{
    covey_standing standing;
    covey_cluster_read_standing(cluster, NULL, &standing);
    for (int track = 0; track < COVEY_TRACK_COUNT; track++) {
        const covey_track_standing *told = &standing.tracks[track];
        stance->begun[track] = told->begun;
        stance->awaited[track] = told->finished < told->begun ? told->begun : 0;
    }
    stance->made[COVEY_TRACK_HOST] = standing.tracks[COVEY_TRACK_HOST].asked;
    const covey_track_standing *gpu = &standing.tracks[COVEY_TRACK_GPU];
    if (gpu->finished < gpu->begun) {
        stance->gpu = COVEY_GPU_INSIDE;
    } else if (gpu->asked != UINT64_MAX && gpu->asked > gpu->begun && stance->gpu != COVEY_GPU_INSIDE) {
        stance->gpu = COVEY_GPU_QUEUED;
    }
}

void covey_stance_take(covey_comm *comm, covey_stance *stance)
{
    comm = covey_comm_whole(comm);
    covey_inquest *inquest = &comm->inquest;
    memset(stance, 0, sizeof *stance);
    covey_gpu_stance all;
    pthread_mutex_lock(&inquest->lock);
    list_waits(inquest, covey_now(), &all);
    stance->gpu = (uint8_t)all.state;
    all = inquest->is_frozen ? inquest->frozen : all;
    stance->holdup = inquest->holdup;
    stance->holdup.is_pending |= inquest->holdup_at < inquest->asked_at && covey_comm_is_open(comm);
    pthread_mutex_unlock(&inquest->lock);

    stance->awaits_anyone = all.awaits_anyone;
    stance->wait_count = (uint32_t)all.wait_count;
    memcpy(stance->waits, all.waits, (size_t)all.wait_count * sizeof *all.waits);
    read_recorder(comm, stance);
    if (comm->cluster) {
        read_ledgers(comm->cluster, stance);
    }
    if (stance->gpu == COVEY_GPU_UNCONFIRMED) { /* synchronizing is when the host looks */
        stance->gpu = stance->host == COVEY_HOST_SYNCHRONIZING ? COVEY_GPU_QUEUED : COVEY_GPU_IDLE;
    }
}
