#include "collective/gpu_watch.h"

#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/os.h"
#include "collective/gpu_complaint.h"
#include "collective/gpu_message_watch.h"
#include "collective/gpu_messages.h"
#include "collective/gpu_outlook.h"
#include "collective/gpu_pulse.h"
#include "collective/gpu_suspend.h"
#include "comm/call.h"
#include "comm/cluster.h"
#include "comm/health.h"

/* How long a mismatch waits for the remaining ranks, so that the minority is blamed; and how long a call may go on
 * after a peer has finished its part and closed. */
#define GRACE COVEY_SECOND

/* A wait that the monitor has been seeing. */
typedef struct stall {
    uint64_t since;
    uint64_t disagreed_at, closed_at; /* 0 until seen */
} stall;

struct covey_gpu_watch {
    _Atomic bool started;
    uint64_t call; /* the slot's word during `kernel` */
    stall kernel, copy;
    covey_gpu_outlook outlook;
    uint64_t closed_at[COVEY_GPU_MAX_RANKS]; /* when a wait outside calls first needed a rank that had closed */
};

/* A consistent copy of a rank's slot. */
typedef struct sighting {
    uint64_t call, timeout, arrival;
    covey_signature signature;
} sighting;

static sighting sight(const covey_device_slot *slot)
{
    sighting seen;
    do {
        seen.call = covey_board_load(&slot->call); /* pairs with the release in the device library's publish */
        uint64_t words[3];
        for (int i = 0; i < 3; i++) {
            words[i] = covey_board_load(&slot->signature[i]);
        }
        memcpy(&seen.signature, words, sizeof words);
        seen.timeout = covey_board_load(&slot->timeout);
        seen.arrival = covey_board_load(&slot->arrival);
    } while (seen.call != covey_board_load(&slot->call));
    return seen;
}

static bool has_lasted(uint64_t *since, uint64_t now, uint64_t duration)
{
    *since = *since != 0 ? *since : now;
    return now - *since >= duration;
}

/* Fails if one of the `absent` ranks has closed, or for the laggards if the deadline has passed. */
static covey_status judge(const covey_gpu *gpu, stall *wait, const char *call, uint64_t timeout, const int *absent,
                          int count, const covey_gpu_laggards *laggards)
{
    const uint64_t now = covey_now();
    for (int i = 0; i < count; i++) {
        if (covey_health_has_closed(gpu->comm, absent[i]) && has_lasted(&wait->closed_at, now, GRACE)) {
            const int gone = covey_outer_rank(gpu->comm, absent[i]);
            return covey_fail_ranks(
                COVEY_ERROR_PEER_LOST, &gone, 1, "rank %d %s before %s, which rank %d's GPU waits in", gone,
                covey_health_departure(gpu->comm, absent[i]), call, covey_outer_rank(gpu->comm, gpu->rank));
        }
    }
    if (!has_lasted(&wait->since, now, timeout)) {
        return COVEY_OK;
    }
    const int own = covey_outer_rank(gpu->comm, gpu->rank);
    const bool is_stuck = laggards->count == 0;
    return covey_fail_late(is_stuck ? COVEY_CAUSE_GPU_INSIDE : laggards->causes[0], is_stuck ? &own : laggards->ranks,
                           is_stuck ? 1 : laggards->count, "", "%s timed out after %g s on the GPU", call,
                           (double)timeout / COVEY_SECOND);
}

static covey_status inspect_kernel(const covey_gpu *gpu, const sighting *own)
{
    struct covey_gpu_watch *watch = gpu->watch;
    if (own->call != watch->call) {
        watch->call = own->call;
        watch->kernel = (stall){0};
    }
    if (own->call % 2 == 0) {
        return COVEY_OK;
    }
    sighting seen[COVEY_GPU_MAX_RANKS];
    const covey_signature *signatures[COVEY_GPU_MAX_RANKS];
    int absent[COVEY_GPU_MAX_RANKS];
    int count = 0;
    bool disagree = false;
    for (int rank = 0; rank < gpu->size; rank++) {
        seen[rank] = rank == gpu->rank ? *own : sight(&gpu->board->slots[rank]);
        signatures[rank] = seen[rank].call == own->call ? &seen[rank].signature : NULL;
        disagree |= signatures[rank] != NULL && memcmp(signatures[rank], &own->signature, sizeof own->signature) != 0;
        /* A rank can be in the next call, but no further. */
        if (signatures[rank] == NULL && seen[rank].call != own->call + 2) {
            absent[count++] = rank;
        }
    }
    const uint64_t number = covey_gpu_call_number(gpu, own->call);
    const uint64_t patience = own->timeout < GRACE ? 0 : GRACE;
    if (disagree && (count == 0 || has_lasted(&watch->kernel.disagreed_at, covey_now(), patience))) {
        return covey_cluster_dispute_stage(gpu->comm, covey_signature_mismatch(gpu->comm, number, signatures), false);
    }
    /* If all began a call of several launches, those whose next launch is missing hold it up. */
    for (int rank = 0, all_began = count == 0; rank < gpu->size && all_began; rank++) {
        if ((int64_t)(own->arrival - seen[rank].arrival) > 0) {
            absent[count++] = rank;
        }
    }
    char call[64];
    covey_call_name(gpu->comm, (covey_verb)own->signature.verb, number, true, call, sizeof call);
    return judge(gpu, &watch->kernel, call, own->timeout, absent, count, &watch->outlook.laggards);
}

static covey_status inspect_copy(const covey_gpu *gpu)
{
    covey_gpu_copy_slot *slots = gpu->board->copy_slots;
    covey_word state = COVEY_COPY_STARTED;
    if (__atomic_compare_exchange_n(&slots[gpu->rank].state, &state, COVEY_COPY_SEEN, false, __ATOMIC_ACQ_REL,
                                    __ATOMIC_ACQUIRE)) {
        gpu->watch->copy = (stall){0};
    } else if (state != COVEY_COPY_SEEN) {
        return COVEY_OK;
    }
    int absent[COVEY_GPU_MAX_RANKS];
    int count = 0;
    for (int rank = 0; rank < gpu->size; rank++) {
        if (covey_board_load(&slots[rank].state) == COVEY_COPY_IDLE) {
            absent[count++] = rank;
        }
    }
    return judge(gpu, &gpu->watch->copy, "a copy-engine collective", covey_board_load(&slots[gpu->rank].timeout),
                 absent, count, &gpu->watch->outlook.copy_laggards);
}

/* A wait outside calls keeps its own deadline, but cannot know that nobody is left to end it. */
static covey_status inspect_wait(const covey_gpu *gpu, int peer)
{
    covey_comm *job = covey_gpu_job(gpu);
    const int own = covey_comm_rank(job);
    int needed[COVEY_GPU_MAX_RANKS];
    int count = 0;
    bool have_lasted = true;
    for (int rank = 0; rank < covey_comm_size(job); rank++) {
        if (rank == own || (rank != peer && peer != COVEY_AWAITS_ANYONE)) {
            continue;
        }
        if (!covey_health_has_closed(job, rank)) {
            return COVEY_OK;
        }
        have_lasted &= has_lasted(&gpu->watch->closed_at[rank % COVEY_GPU_MAX_RANKS], covey_now(), GRACE);
        if (count < COVEY_GPU_MAX_RANKS) {
            needed[count++] = rank;
        }
    }
    if (count == 0 || !have_lasted) {
        return COVEY_OK;
    }
    if (count == 1) {
        return covey_health_fail(job, covey_fail_ranks(COVEY_ERROR_PEER_LOST, needed, 1,
                                                       "rank %d %s while a kernel of rank %d waits for it", needed[0],
                                                       covey_health_departure(job, needed[0]), own));
    }
    return covey_health_fail(
        job, covey_fail_ranks(COVEY_ERROR_PEER_LOST, needed, count,
                              "all other ranks have left, while a kernel of rank %d waits for one of them", own));
}

void covey_gpu_release(const covey_gpu *gpu)
{
    covey_gpu_board *board = gpu->board;
    covey_board_store(&board->failed, 1);
    /* Everyone's, since a dead or stopped rank cannot release its own stream, which may share a GPU with ours. */
    for (int rank = 0; rank < gpu->size; rank++) {
        covey_board_store(&board->slots[rank].gate, 1);
        for (int peer = 0; peer < gpu->size; peer++) {
            atomic_store(&board->copy_slots[rank].flags[0][peer].released, 1);
            atomic_store(&board->copy_slots[rank].flags[1][peer].released, 1);
        }
    }
    covey_gpu_messages_release(gpu);
}

static bool watch_gpu(void *context)
{
    const covey_gpu *gpu = context;
    if (!atomic_load(&gpu->watch->started)) {
        return false;
    }
    const _Atomic uint32_t *failed = covey_health_word(gpu->comm);
    covey_gpu_outlook *outlook = &gpu->watch->outlook;
    const sighting own = sight(&gpu->board->slots[gpu->rank]);
    const bool waits = covey_gpu_outlook_sees_wait(gpu, outlook);
    covey_gpu_pulse_tick(gpu, waits);
    if (atomic_load(failed) == 0) {
        covey_gpu_outlook_take(gpu, own.call, outlook);
        covey_status status = covey_gpu_find_replay(gpu);
        status = status != COVEY_OK ? status : covey_gpu_hear_complaint(gpu);
        status = status != COVEY_OK ? status : inspect_kernel(gpu, &own);
        status = status != COVEY_OK ? status : inspect_copy(gpu);
        status = status != COVEY_OK || !waits ? status : inspect_wait(gpu, covey_gpu_outlook_awaited(outlook));
        status = status != COVEY_OK ? status : covey_gpu_messages_inspect(gpu);
        if (status != COVEY_OK) {
            covey_health_fail(gpu->comm, status);
        }
    }
    if (atomic_load(failed) != 0) {
        covey_gpu_release(
            gpu); /* on every tick, since a kernel that had not heard yet may have closed its gate again */
    }
    /* The lane cannot tell without CUDA. A call that is queued but not yet waiting shows here once it waits. */
    if (own.call % 2 != 0 || waits) {
        return true;
    }
    const bool has_messages = covey_gpu_messages_are_unfinished(gpu);
    if (has_messages && (covey_comm_flags(gpu->comm) & COVEY_CONFIG_LENIENT)) {
        covey_health_excuse(gpu->comm);
    }
    return has_messages;
}

covey_status covey_gpu_watch_create(covey_gpu *gpu)
{
    gpu->watch = calloc(1, sizeof *gpu->watch);
    return gpu->watch == NULL ? covey_fail_memory() : covey_health_watch(gpu->comm, watch_gpu, gpu);
}

void covey_gpu_watch_start(covey_gpu *gpu)
{
    covey_gpu_pulse_start(gpu);
    atomic_store(&gpu->watch->started, true);
}

void covey_gpu_watch_destroy(covey_gpu *gpu)
{
    free(gpu->watch);
}
