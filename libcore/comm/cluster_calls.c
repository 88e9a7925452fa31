/* Which collective each rank of a cluster is in. A rank that pauses, in a call or after one, tells its neighbours. The
 * overlay is connected, so if any two ranks disagree on a call then two neighbours do. */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/integer.h"
#include "comm/call.h"
#include "comm/cluster_state.h"

void covey_cluster_ask(covey_comm *comm, covey_track track, int count, bool is_captured)
{
    _Atomic uint64_t *asked = &comm->cluster->ledgers[track].asked;
    const uint64_t before = atomic_load_explicit(asked, memory_order_relaxed);
    const bool knows_no_end = before == UINT64_MAX || (is_captured && count > 0);
    /* A reader that has seen a later call begin has taken a ledger's lock since. */
    atomic_store_explicit(asked, knows_no_end ? UINT64_MAX : before + (uint64_t)count, memory_order_relaxed);
}

uint64_t covey_cluster_begin(covey_comm *comm, covey_track track, const covey_signature *signature)
{
    covey_ledger *ledger = &comm->cluster->ledgers[track];
    pthread_mutex_lock(&ledger->lock);
    const uint64_t number = ++ledger->begun;
    ledger->history[number % COVEY_CALL_HISTORY] = *signature;
    pthread_mutex_unlock(&ledger->lock);
    return number;
}

void covey_cluster_end(covey_comm *comm, covey_track track)
{
    covey_ledger *ledger = &comm->cluster->ledgers[track];
    pthread_mutex_lock(&ledger->lock);
    ledger->finished = ledger->begun;
    pthread_mutex_unlock(&ledger->lock);
    covey_stance_note_progress(comm);
}

bool covey_cluster_has_begun(covey_comm *comm, covey_track track, uint64_t number, uint64_t hash)
{
    covey_ledger *ledger = &comm->cluster->ledgers[track];
    pthread_mutex_lock(&ledger->lock);
    const bool has_begun = ledger->begun - number < COVEY_CALL_HISTORY &&
                           covey_signature_hash(&ledger->history[number % COVEY_CALL_HISTORY]) == hash;
    pthread_mutex_unlock(&ledger->lock);
    return has_begun;
}

void covey_cluster_read_standing(covey_cluster *cluster, const uint64_t *focus, covey_standing *standing)
{
    memset(standing, 0, sizeof *standing);
    for (int track = 0; track < COVEY_TRACK_COUNT; track++) {
        covey_ledger *ledger = &cluster->ledgers[track];
        covey_track_standing *told = &standing->tracks[track];
        pthread_mutex_lock(&ledger->lock);
        told->begun = told->last = ledger->begun;
        told->finished = ledger->finished;
        told->latest = ledger->history[ledger->begun % COVEY_CALL_HISTORY];
        if (focus && focus[track] < told->begun &&
            told->begun - focus[track] <= COVEY_CALL_HISTORY - COVEY_CALLS_TOLD) {
            told->last = focus[track];
        }
        for (uint64_t age = 0; age < COVEY_CALLS_TOLD && age < told->last; age++) {
            told->signatures[age] = ledger->history[(told->last - age) % COVEY_CALL_HISTORY];
        }
        pthread_mutex_unlock(&ledger->lock);
    }
    for (int track = 0; track < COVEY_TRACK_COUNT; track++) {
        covey_track_standing *told = &standing->tracks[track];
        told->asked = covey_larger(cluster->ledgers[track].asked, told->begun);
    }
}

const char *covey_call_name(const covey_comm *comm, covey_verb verb, uint64_t number, bool is_on_gpu, char *text,
                            size_t capacity)
{
    if (comm->outer) {
        covey_standing standing;
        covey_cluster_read_standing(comm->outer->cluster, NULL, &standing);
        const covey_track_standing *whole = &standing.tracks[is_on_gpu ? COVEY_TRACK_GPU : COVEY_TRACK_HOST];
        if (whole->finished < whole->begun) {
            verb = (covey_verb)whole->latest.verb;
            number = whole->begun;
        }
    }
    (void)snprintf(text, capacity, "%s #%" PRIu64, covey_verb_name(verb), number);
    return text;
}

bool covey_standing_is_valid(const covey_standing *standing)
{
    for (int track = 0; track < COVEY_TRACK_COUNT; track++) {
        const covey_track_standing *told = &standing->tracks[track];
        if (told->finished > told->begun || told->last > covey_larger(told->asked, told->begun)) {
            return false;
        }
    }
    return true;
}

const covey_signature *covey_standing_find(const covey_track_standing *standing, uint64_t number)
{
    const bool is_told = number >= 1 && number <= standing->last && standing->last - number < COVEY_CALLS_TOLD;
    return is_told ? &standing->signatures[standing->last - number] : NULL;
}

/* What the two know is the cause, for the inquiry to better. */
static void dispute(covey_cluster *cluster, int peer, const covey_signature *mine, const covey_signature *theirs,
                    const uint64_t *focus, uint64_t number)
{
    const covey_signature **known = (const covey_signature **)calloc((size_t)cluster->comm->size, sizeof *known);
    if (known) { /* else the next tick tries again */
        known[cluster->comm->rank] = mine;
        known[peer] = theirs;
        covey_inquiry_ask(cluster, covey_signature_mismatch(cluster->comm, number, known), focus);
    }
    free((void *)known);
}

static void compare_with(covey_cluster *cluster, const covey_neighbor *neighbor)
{
    if (covey_cluster_is_failing(cluster) || cluster->inquiry.conclude_at != 0) {
        return;
    }
    uint64_t focus[COVEY_TRACK_COUNT];
    for (int track = 0; track < COVEY_TRACK_COUNT; track++) {
        focus[track] = neighbor->standing.tracks[track].last;
    }
    covey_standing standing;
    covey_cluster_read_standing(cluster, focus, &standing);
    for (int track = 0; track < COVEY_TRACK_COUNT; track++) {
        for (uint64_t age = COVEY_CALLS_TOLD; age-- > 0;) {
            const uint64_t number = standing.tracks[track].last - age;
            const covey_signature *mine = covey_standing_find(&standing.tracks[track], number);
            const covey_signature *theirs = covey_standing_find(&neighbor->standing.tracks[track], number);
            if (mine && theirs && memcmp(mine, theirs, sizeof *mine) != 0) {
                focus[track] = number;
                dispute(cluster, neighbor->rank, mine, theirs, focus, number);
                return;
            }
        }
    }
    /* Each has begun a call that the other had not made when it began its own, on the other kind of memory. */
    for (int track = 0; track < COVEY_TRACK_COUNT; track++) {
        const covey_track_standing *mine = standing.tracks;
        const covey_track_standing *theirs = neighbor->standing.tracks;
        const int other = COVEY_TRACK_COUNT - 1 - track;
        if (mine[track].begun > theirs[track].asked && theirs[other].begun > mine[other].asked) {
            dispute(cluster, neighbor->rank, &mine[track].latest, &theirs[other].latest, NULL,
                    (track == COVEY_TRACK_HOST ? mine : theirs)[COVEY_TRACK_HOST].begun);
            return;
        }
    }
}

bool covey_cluster_hear_calls(covey_cluster *cluster, covey_neighbor *neighbor, const covey_standing *standing)
{
    if (!covey_standing_is_valid(standing)) {
        return false;
    }
    neighbor->standing = *standing;
    compare_with(cluster, neighbor);
    return true;
}

void covey_cluster_tell_calls(covey_cluster *cluster)
{
    covey_standing standing;
    covey_cluster_read_standing(cluster, NULL, &standing);
    for (int track = 0; track < COVEY_TRACK_COUNT; track++) {
        cluster->told[track] = standing.tracks[track].begun;
    }
    covey_gossip_tell(cluster, COVEY_NEWS_CALLS, &standing, sizeof standing);
}

bool covey_cluster_watch_calls(covey_cluster *cluster)
{
    covey_standing standing;
    covey_cluster_read_standing(cluster, NULL, &standing);
    bool is_running = false;
    for (int track = 0; track < COVEY_TRACK_COUNT; track++) {
        const covey_track_standing *mine = &standing.tracks[track];
        const covey_departure *earliest = &cluster->earliest[track];
        is_running |= mine->finished < mine->begun;
        if (mine->begun == cluster->seen[track] && mine->begun != cluster->told[track]) {
            covey_cluster_tell_calls(cluster);
        }
        cluster->seen[track] = mine->begun;
        if (mine->finished < mine->begun && earliest->presence != COVEY_PRESENT &&
            earliest->finished[track] < mine->begun && cluster->inquiry.conclude_at == 0) {
            covey_inquiry_ask(cluster,
                              covey_fail_ranks(COVEY_ERROR_PEER_LOST, &earliest->rank, 1,
                                               "%s #%" PRIu64 " cannot finish: rank %d %s",
                                               covey_verb_name((covey_verb)mine->latest.verb), mine->begun,
                                               earliest->rank, covey_health_departure(cluster->comm, earliest->rank)),
                              NULL);
        }
    }
    for (int index = 0; index < cluster->neighbor_count; index++) {
        compare_with(cluster, &cluster->neighbors[index]);
    }
    return is_running;
}

covey_status covey_cluster_disagree(covey_comm *comm, int peer)
{
    return covey_health_fail(comm, covey_fail_ranks(COVEY_ERROR_MISMATCH, &peer, 1,
                                                    "rank %d and rank %d disagree on a call; all ranks must make the "
                                                    "same collectives, in one order and with the same arguments",
                                                    comm->rank, peer));
}
