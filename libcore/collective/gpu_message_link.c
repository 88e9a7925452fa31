#include "collective/gpu_message_link.h"

#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/integer.h"
#include "collective/gpu_arena.h"
#include "collective/gpu_team.h"
#include "comm/account.h"
#include "comm/health.h"

#define KIB ((size_t)1024)
#define MOST_SMALL_BYTES (4 * KIB)
#define LEAST_BUFFER_BYTES (8 * KIB) /* unless the mailbox is too small even for one stripe's */
#define STRIPES_BETWEEN_GPUS 32
#define ALIGNMENT 256

/* One allocation, which is handed out from its start. */
typedef struct covey_gpu_slab {
    struct covey_gpu_slab *next;
    covey_gpu_scratch memory;
    size_t used;
    bool is_borrowed; /* from the arena */
} slab;

static covey_account account_of(const covey_gpu_scratch *memory)
{
    return memory->on_host != NULL ? COVEY_ACCOUNT_HOST_PINNED : COVEY_ACCOUNT_GPU_FIXED;
}

static covey_status allocate(const covey_gpu *gpu, covey_gpu_scratch *memory, bool pinned)
{
    return pinned ? covey_cuda_allocate_pinned(gpu->device, memory->bytes, &memory->on_host, &memory->on_device)
                  : COVEY_CUDA(cuMemAlloc, &memory->on_device, memory->bytes);
}

/* With the lock held, and the context entered relaxed. Pinned memory comes zeroed. */
static covey_status take(const covey_gpu *gpu, size_t bytes, bool pinned, covey_gpu_scratch *taken)
{
    struct covey_gpu_messages *self = gpu->messages;
    bytes = covey_round_up(bytes, ALIGNMENT);
    slab *found = self->slabs;
    while (found != NULL && ((found->memory.on_host != NULL) != pinned || found->memory.bytes - found->used < bytes)) {
        found = found->next;
    }
    if (found == NULL) {
        found = malloc(sizeof *found);
        if (found == NULL) {
            return covey_fail_memory();
        }
        *found = (slab){.next = self->slabs, .memory = {.bytes = covey_larger(bytes, pinned ? 32 * KIB : 128 * KIB)}};
        const covey_status status = allocate(gpu, &found->memory, pinned);
        if (status != COVEY_OK) {
            free(found);
            return status;
        }
        covey_account_add(gpu->comm, account_of(&found->memory), found->memory.bytes);
        self->slabs = found;
    }
    *taken = (covey_gpu_scratch){found->memory.on_device + found->used,
                                 pinned ? (char *)found->memory.on_host + found->used : NULL, bytes};
    found->used += bytes;
    return COVEY_OK;
}

covey_status covey_gpu_scratch_reserve(covey_gpu *gpu, covey_gpu_scratch *scratch, size_t bytes, bool pinned)
{
    if (scratch->bytes >= bytes) {
        return COVEY_OK;
    }
    covey_cuda_scope scope;
    COVEY_TRY(covey_cuda_enter_relaxed(gpu->device, &scope));
    pthread_mutex_lock(&gpu->messages->lock);
    const covey_status status = take(gpu, covey_larger(bytes, 2 * scratch->bytes), pinned, scratch);
    pthread_mutex_unlock(&gpu->messages->lock);
    covey_cuda_leave(&scope);
    return status;
}

/* About as many stripes as each end has blocks. It rests on the two cards alone, so both ends agree. */
static size_t stripes_wanted(const covey_gpu *gpu, int peer)
{
    const covey_cuda_identity *own = &gpu->board->cards[gpu->rank].identity;
    const covey_cuda_identity *other = &gpu->board->cards[peer].identity;
    const size_t multiprocessors = covey_smaller((size_t)own->multiprocessors, (size_t)other->multiprocessors);
    if (own->gpu != other->gpu) {
        return covey_smaller(STRIPES_BETWEEN_GPUS, multiprocessors);
    }
    if (!own->under_mps || !other->under_mps) {
        return multiprocessors;
    }
    return covey_larger(multiprocessors / (size_t)gpu->size, multiprocessors / 8);
}

/* Small messages get a quarter of the mailbox at most, and the stripes share the rest. */
size_t covey_gpu_link_small_bytes(const covey_gpu *gpu, int peer)
{
    const size_t mailbox = covey_gpu_mailbox_bytes(gpu, peer);
    size_t small = MOST_SMALL_BYTES;
    while (small * 2 * COVEY_MESSAGE_SLOTS > mailbox / 4) {
        small /= 2;
    }
    return small;
}

static void lay_out(const covey_gpu *gpu, int peer, covey_gpu_link *link)
{
    const size_t small = covey_gpu_link_small_bytes(gpu, peer);
    const size_t rest = covey_gpu_mailbox_bytes(gpu, peer) - small * 2 * COVEY_MESSAGE_SLOTS;
    const size_t fit = rest / (COVEY_MESSAGE_CONTROL_BYTES + 2 * LEAST_BUFFER_BYTES);
    const size_t stripes =
        covey_larger(1, covey_smaller(covey_smaller(stripes_wanted(gpu, peer), fit), COVEY_MESSAGE_MAX_STRIPES));
    link->max_stripes = (unsigned)stripes;
    link->facts.small_bytes = (unsigned short)small;
    /* A rank can always pull from itself, and needs no buffers for that. */
    link->facts.buffer_bytes =
        peer == gpu->rank ? 0 : (unsigned)((rest / stripes - COVEY_MESSAGE_CONTROL_BYTES) / 2 / KIB * KIB);
}

static covey_status read_mailboxes(const covey_gpu *gpu, int peer, covey_message_link *facts)
{
    const covey_device_comm *comm = (const covey_device_comm *)(uintptr_t)covey_gpu_device_comm(gpu);
    COVEY_TRY(covey_cuda_read(gpu->device, &facts->inbox, &comm->inbox[peer], sizeof facts->inbox));
    return covey_cuda_read(gpu->device, &facts->outbox, &comm->outbox[peer], sizeof facts->outbox);
}

/* A peer that has gone can no longer be mapped, but what it sent is in this rank's arena. Answers go to a stand-in. */
static covey_status connect_to_departed(covey_gpu *gpu, int peer, covey_message_link *facts)
{
    const size_t bytes = covey_gpu_mailbox_bytes(gpu, peer);
    covey_gpu_scratch stand_in = {0};
    COVEY_TRY(covey_gpu_connect(gpu, gpu->rank));
    COVEY_TRY(read_mailboxes(gpu, gpu->rank, facts));
    COVEY_TRY(take(gpu, bytes, false, &stand_in));
    facts->inbox = facts->inbox - (size_t)gpu->rank * bytes + (size_t)peer * bytes;
    facts->outbox = stand_in.on_device;
    return COVEY_OK;
}

static covey_status find_mailboxes(covey_gpu *gpu, int peer, covey_message_link *facts)
{
    const bool is_direct = covey_gpu_is_direct(gpu, gpu->rank, peer);
    if (is_direct && covey_health_has_closed(gpu->comm, peer)) {
        return connect_to_departed(gpu, peer, facts);
    }
    const covey_status status = covey_gpu_connect(gpu, peer);
    if (status == COVEY_OK) {
        return read_mailboxes(gpu, peer, facts);
    }
    /* A rank withdraws its memory a moment before it counts as closed. */
    const bool has_left = status == COVEY_ERROR_PEER_LOST || covey_health_has_closed(gpu->comm, peer);
    return is_direct && has_left && covey_health_check(gpu->comm) == COVEY_OK ? connect_to_departed(gpu, peer, facts)
                                                                              : status;
}

/* The counter of leavers follows the channels. */
static covey_status start_channels(covey_gpu *gpu, covey_gpu_link *link)
{
    const uint64_t origin = covey_comm_settings(gpu->comm)->first_sequence;
    const size_t bytes = link->max_stripes * sizeof(covey_message_channel) + sizeof(covey_word);
    covey_gpu_scratch memory = {0};
    COVEY_TRY(take(gpu, bytes, false, &memory));
    covey_message_channel *channels = calloc(1, bytes);
    if (channels == NULL) {
        return covey_fail_memory();
    }
    for (unsigned stripe = 0; stripe < link->max_stripes; stripe++) {
        channels[stripe].number = origin;
        channels[stripe].chunks = channels[stripe].grants = (unsigned)origin;
        for (int slot = 0; slot < COVEY_MESSAGE_SLOTS; slot++) {
            channels[stripe].uses[slot] = (unsigned)origin;
        }
    }
    link->facts.channels = memory.on_device;
    link->leavers = memory.on_device + bytes - sizeof(covey_word);
    const covey_status status = covey_cuda_write(gpu->device, (void *)(uintptr_t)memory.on_device, channels, bytes);
    free(channels);
    return status;
}

/* The first slab is what the arena has to spare, so few ranks need another. Kernels follow the pointers in it, so it
 * must outlast a suspension. In an arena that does, it is what this rank's stripes leave of its mailbox to itself. */
static covey_status borrow_from_arena(covey_gpu *gpu)
{
    covey_gpu_link own = {0};
    lay_out(gpu, gpu->rank, &own);
    COVEY_TRY(covey_gpu_connect(gpu, gpu->rank));
    COVEY_TRY(read_mailboxes(gpu, gpu->rank, &own.facts));
    slab *first = malloc(sizeof *first);
    if (first == NULL) {
        return covey_fail_memory();
    }
    *first = (slab){.memory = {.on_device = own.facts.inbox, .bytes = covey_gpu_mailbox_bytes(gpu, gpu->rank)},
                    .used = (size_t)2 * COVEY_MESSAGE_SLOTS * own.facts.small_bytes +
                            (size_t)own.max_stripes * COVEY_MESSAGE_CONTROL_BYTES,
                    .is_borrowed = true};
    if (covey_gpu_arenas_are_loose(gpu)) {
        first->memory.on_device = covey_gpu_arenas_leftover(gpu, &first->memory.bytes);
        first->used = 0;
    }
    gpu->messages->slabs = first;
    return COVEY_OK;
}

/* What all links share. */
static covey_status start_rank(covey_gpu *gpu)
{
    struct covey_gpu_messages *self = gpu->messages;
    const covey_word none = 0;
    covey_gpu_scratch done = {0};
    covey_gpu_scratch notes = {0};
    COVEY_TRY(self->slabs == NULL ? borrow_from_arena(gpu) : COVEY_OK);
    COVEY_TRY(take(gpu, sizeof none, false, &done));
    COVEY_TRY(covey_cuda_write(gpu->device, (void *)(uintptr_t)done.on_device, &none, sizeof none));
    COVEY_TRY(take(gpu, (size_t)COVEY_GPU_LINKS * sizeof(covey_message_note), true, &notes));
    self->lane.done_on_device = done.on_device;
    self->notes_on_device = notes.on_device;
    atomic_store(&self->notes, notes.on_host);
    return COVEY_OK;
}

static covey_status connect_link(covey_gpu *gpu, int index)
{
    struct covey_gpu_messages *self = gpu->messages;
    covey_gpu_link *link = &self->links[index];
    const int peer = index % COVEY_GPU_MAX_RANKS;
    if (atomic_load(&self->notes) == NULL) {
        COVEY_TRY(start_rank(gpu));
    }
    link->facts = (covey_message_link){.peer = (unsigned char)peer, .is_receive = index >= COVEY_GPU_MAX_RANKS};
    if (covey_gpu_take_turns(gpu, gpu->rank, peer)) {
        link->facts.bell = covey_gpu_on_device(gpu, &gpu->board->desks[peer].bell);
    }
    lay_out(gpu, peer, link);
    COVEY_TRY(find_mailboxes(gpu, peer, &link->facts));
    COVEY_TRY(start_channels(gpu, link));
    atomic_store(&link->is_connected, true);
    return COVEY_OK;
}

covey_status covey_gpu_link_connect(covey_gpu *gpu, int link)
{
    struct covey_gpu_messages *self = gpu->messages;
    if (atomic_load(&self->links[link].is_connected)) {
        return COVEY_OK;
    }
    if (!covey_gpu_has_attached(gpu, link % COVEY_GPU_MAX_RANKS)) {
        return COVEY_IN_PROGRESS;
    }
    covey_cuda_scope scope;
    COVEY_TRY(covey_cuda_enter_relaxed(gpu->device, &scope));
    pthread_mutex_lock(&self->lock);
    const covey_status status = atomic_load(&self->links[link].is_connected) ? COVEY_OK : connect_link(gpu, link);
    pthread_mutex_unlock(&self->lock);
    covey_cuda_leave(&scope);
    return status;
}

void covey_gpu_links_close(covey_gpu *gpu)
{
    struct covey_gpu_messages *self = gpu->messages;
    for (int index = 0; index < COVEY_GPU_LINKS; index++) {
        const covey_gpu_link *link = &self->links[index];
        if (link->captured != NULL) {
            covey_cuda.cuEventDestroy(link->captured);
        }
        if (link->side != NULL) {
            covey_cuda.cuStreamDestroy(link->side);
        }
    }
    while (self->slabs != NULL) {
        slab *freed = self->slabs;
        self->slabs = freed->next;
        if (freed->memory.on_host != NULL) {
            covey_cuda_free_pinned(gpu->device, freed->memory.on_host, freed->memory.bytes);
        } else if (!freed->is_borrowed) {
            covey_cuda.cuMemFree(freed->memory.on_device);
        }
        free(freed);
    }
}
