#include "collective/gpu_watch.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/os.h"
#include "collective/gpu_messages.h"
#include "comm/call.h"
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

/* Fails if one of the `absent` ranks has closed, or if the deadline has passed. */
static covey_status judge(const covey_gpu *gpu, stall *wait, const char *call, uint64_t timeout, const int *absent,
                          int count)
{
    const uint64_t now = covey_now();
    for (int i = 0; i < count; i++) {
        if (covey_health_has_closed(gpu->comm, absent[i]) && has_lasted(&wait->closed_at, now, GRACE)) {
            return covey_fail_ranks(COVEY_ERROR_PEER_LOST, &absent[i], 1,
                                    "rank %d %s before %s, which rank %d's GPU waits in", absent[i],
                                    covey_health_departure(gpu->comm, absent[i]), call, gpu->rank);
        }
    }
    if (!has_lasted(&wait->since, now, timeout)) {
        return COVEY_OK;
    }
    const double seconds = (double)timeout / COVEY_SECOND;
    if (count == 0) {
        return covey_fail(COVEY_ERROR_TIMEOUT,
                          "%s did not end within %g s, although all ranks began it; if several communicators run at "
                          "once, lower max_blocks so that all their blocks fit on the GPU together",
                          call, seconds);
    }
    char names[256];
    return covey_fail_ranks(COVEY_ERROR_TIMEOUT, absent, count,
                            "%s timed out after %g s on the GPU, waiting for %s; check that every rank makes the call, "
                            "and that nothing holds up its stream",
                            call, seconds, covey_format_ranks(names, sizeof names, absent, count));
}

covey_status covey_gpu_fail_pair(int sender, int receiver, uint64_t sent, uint64_t expected)
{
    const int pair[] = {sender < receiver ? sender : receiver, sender < receiver ? receiver : sender};
    return covey_fail_ranks(COVEY_ERROR_MISMATCH, pair, sender == receiver ? 1 : 2,
                            "all_to_all disagrees: rank %d sends %" PRIu64 " bytes to rank %d, which expects %" PRIu64
                            " bytes; each receive count must equal the peer's send count",
                            sender, sent, receiver, expected);
}

static covey_status hear_complaint(const covey_gpu *gpu, const covey_device_slot *slot)
{
    switch (covey_board_load(&slot->complaint)) { /* pairs with the release in the device library's complaint */
    case COVEY_COMPLAINT_SIZE:
        return covey_gpu_fail_pair((int)slot->details[0], (int)slot->details[1], slot->details[2],
                                   slot->details[3]);
    case COVEY_COMPLAINT_OVERLAP:
        return covey_fail_ranks(COVEY_ERROR_STATE, &gpu->rank, 1,
                                "two collectives of one communicator ran at once on rank %d's GPU; order a graph's "
                                "replay with the communicator's other work, or give it a communicator of its own",
                                gpu->rank);
    default:
        return COVEY_OK;
    }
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
    const uint64_t number = ((own->call >> 1) - covey_comm_settings(gpu->comm)->first_sequence + 1) & (UINT64_MAX >> 1);
    const uint64_t patience = own->timeout < GRACE ? 0 : GRACE;
    if (disagree && (count == 0 || has_lasted(&watch->kernel.disagreed_at, covey_now(), patience))) {
        return covey_signature_mismatch(gpu->comm, number, signatures);
    }
    /* If all began a call of several launches, those whose next launch is missing hold it up. */
    for (int rank = 0, all_began = count == 0; rank < gpu->size && all_began; rank++) {
        if ((int64_t)(own->arrival - seen[rank].arrival) > 0) {
            absent[count++] = rank;
        }
    }
    char call[64];
    (void)snprintf(call, sizeof call, "%s #%" PRIu64, covey_verb_name((covey_verb)own->signature.verb), number);
    return judge(gpu, &watch->kernel, call, own->timeout, absent, count);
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
                 absent, count);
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
    const covey_device_slot *slot = &gpu->board->slots[gpu->rank];
    const sighting own = sight(slot);
    if (atomic_load(failed) == 0) {
        covey_status status = hear_complaint(gpu, slot);
        status = status != COVEY_OK ? status : inspect_kernel(gpu, &own);
        status = status != COVEY_OK ? status : inspect_copy(gpu);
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
    return own.call % 2 != 0 || covey_gpu_messages_are_unfinished(gpu);
}

covey_status covey_gpu_watch_create(covey_gpu *gpu)
{
    gpu->watch = calloc(1, sizeof *gpu->watch);
    return gpu->watch == NULL ? covey_fail_memory() : covey_health_watch(gpu->comm, watch_gpu, gpu);
}

void covey_gpu_watch_start(covey_gpu *gpu)
{
    atomic_store(&gpu->watch->started, true);
}

void covey_gpu_watch_destroy(covey_gpu *gpu)
{
    free(gpu->watch);
}
