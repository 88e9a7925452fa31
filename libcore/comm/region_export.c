/* The owner's side of a region. region_state.h has the protocol. */
#include <stdlib.h>

#include "base/log.h"
#include "comm/health.h"
#include "comm/region_state.h"

#define NAP (20 * COVEY_MILLISECOND)

static covey_board *own_board(const covey_regions *regions)
{
    return covey_regions_board(regions, regions->rank);
}

static bool are_peers_in_this_process(const covey_regions *regions)
{
    for (int rank = 0; rank < regions->size; rank++) {
        if (covey_comm_process_of(regions->comm, rank) != covey_process_id()) {
            return false;
        }
    }
    return true;
}

static void close_descriptors(covey_export *export, covey_slot *slot)
{
    for (int index = 0; index < export->descriptor_count; index++) {
        if (index < slot->ticket_count) {
            covey_courier_withdraw(&slot->tickets[index]);
        }
        if (slot->kind == COVEY_MEMORY_GPU) { /* host memory's stays with its allocation */
            covey_descriptor_close(export->descriptors[index]);
        }
    }
    export->descriptor_count = 0;
}

static covey_status describe_host(const covey_regions *regions, covey_export *export, covey_slot *slot)
{
    if (are_peers_in_this_process(regions)) {
        return COVEY_OK;
    }
    const covey_allocation *allocation = export->allocation;
    if (!allocation) {
        return covey_fail(COVEY_ERROR_UNAVAILABLE,
                          "other processes can map only the host memory from covey_memory_allocate or "
                          "covey_window_allocate");
    }
    slot->file_offset = (uint64_t)((char *)slot->address - allocation->memory);
    slot->file_bytes = allocation->bytes;
    export->descriptors[export->descriptor_count++] = allocation->descriptor;
    return COVEY_OK;
}

/* With the lock held. A peer that has no GPU yet judges for itself once it has one. */
static covey_status prepare_gpu(const covey_regions *regions, uint32_t index, void *memory)
{
    const covey_region_gpu *gpu = &regions->gpu;
    if (!gpu->device) {
        return covey_fail(COVEY_ERROR_UNAVAILABLE, "this rank has no GPU");
    }
    for (int peer = 0; peer < regions->size; peer++) {
        if (peer != regions->rank && covey_regions_board(regions, peer)->has_gpu &&
            !gpu->is_direct(gpu->context, peer)) {
            return covey_fail(COVEY_ERROR_UNAVAILABLE, "there is no peer access to the GPU of rank %d%s",
                              covey_outer_rank(regions->comm, peer),
                              covey_comm_settings(regions->comm)->peer_access ? "" : ", as COVEY_PEER_ACCESS is off");
        }
    }
    return gpu->mapped(gpu->context, regions->rank, index, memory);
}

static covey_status describe_gpu(covey_regions *regions, uint32_t index, covey_export *export, covey_slot *slot)
{
    pthread_mutex_lock(&regions->lock);
    covey_cuda_device *device = regions->gpu.device;
    const covey_status status = prepare_gpu(regions, index, slot->address);
    pthread_mutex_unlock(&regions->lock);
    if (status != COVEY_OK || regions->size == 1) {
        return status;
    }
    COVEY_TRY(covey_cuda_export_range(device, slot->address, slot->bytes, &slot->exported, export->descriptors));
    export->descriptor_count = slot->exported.segment_count;
    return COVEY_OK;
}

static covey_status describe(covey_regions *regions, uint32_t index, covey_export *export, covey_slot *slot)
{
    COVEY_TRY(slot->kind == COVEY_MEMORY_GPU ? describe_gpu(regions, index, export, slot)
                                             : describe_host(regions, export, slot));
    for (; slot->ticket_count < export->descriptor_count; slot->ticket_count++) {
        COVEY_TRY(covey_courier_offer(covey_comm_settings(regions->comm), export->descriptors[slot->ticket_count],
                                      &slot->tickets[slot->ticket_count]));
    }
    return COVEY_OK;
}

/* The region with just this range, or else the first free index, or else 0. */
static uint32_t choose_index(const covey_regions *regions, const void *memory, size_t bytes, covey_memory kind,
                             uint32_t last)
{
    uint32_t unused = 0;
    const uint32_t limit = regions->range_limit > 1 ? regions->range_limit : 1;
    for (uint32_t index = 1; index < limit; index++) {
        const covey_range *range = &regions->ranges[index];
        if (range->stamp % 4 == kind && range->start == (uintptr_t)memory && range->bytes == bytes) {
            return index;
        }
        unused = unused == 0 && !regions->exports[index] ? index : unused;
    }
    unused = unused == 0 ? limit : unused;
    return unused <= last ? unused : 0;
}

static void publish(covey_regions *regions, uint32_t index, const covey_slot *slot)
{
    covey_range *range = &regions->ranges[index];
    range->start = (uintptr_t)slot->address;
    range->bytes = slot->bytes;
    range->was_used = false;
    covey_regions_import(regions, regions->rank, index)->memory = slot->address;

    covey_board *board = own_board(regions);
    covey_slot_copy(&board->slots[index], slot);
    board->generations[index]++;
    if (index >= regions->range_limit) {
        regions->range_limit = board->index_limit = index + 1;
    }
}

covey_status covey_regions_offer(covey_regions *regions, void *memory, size_t bytes, covey_memory kind, bool is_slab,
                                 uint32_t *index)
{
    *index = 0;
    const uint32_t chosen =
        choose_index(regions, memory, bytes, kind, is_slab ? COVEY_REGION_LIMIT - 1 : COVEY_REGION_USER_COUNT);
    if (chosen == 0) {
        return covey_fail(COVEY_ERROR_UNAVAILABLE,
                          "this rank already shares %d ranges, which is the most it can; register fewer, larger ones",
                          COVEY_REGION_USER_COUNT);
    }
    if (regions->exports[chosen]) {
        regions->exports[chosen]->references++;
        *index = chosen;
        return COVEY_OK;
    }
    covey_export *export = malloc(sizeof *export);
    if (!export) {
        return covey_fail_memory();
    }
    *export = (covey_export){.references = 1, .allocation = covey_allocation_find(memory, bytes)};
    covey_slot slot = {.kind = kind, .is_durable = export->allocation != NULL, .address = memory, .bytes = bytes};
    const covey_status status = describe(regions, chosen, export, &slot);
    if (status != COVEY_OK) {
        close_descriptors(export, &slot);
        covey_allocation_release(export->allocation);
        free(export);
        return status;
    }
    regions->exports[chosen] = export;
    publish(regions, chosen, &slot);
    *index = chosen;
    return COVEY_OK;
}

void covey_regions_activate(covey_regions *regions, uint32_t index)
{
    covey_board *board = own_board(regions);
    close_descriptors(regions->exports[index], &board->slots[index]);
    regions->ranges[index].stamp = board->generations[index] * 4 + board->slots[index].kind;
}

void covey_regions_deactivate(covey_regions *regions, uint32_t index)
{
    regions->ranges[index].stamp = 0;
}

static void ring_peers(const covey_regions *regions)
{
    for (int peer = 0; peer < regions->size; peer++) {
        if (peer != regions->rank) {
            covey_regions_ring(regions, peer);
        }
    }
}

static bool is_gone(const covey_regions *regions, int peer)
{
    return covey_regions_board(regions, peer)->has_unmapped_all || covey_health_has_closed(regions->comm, peer);
}

/* The first peer that has yet to answer the region's current generation and is not gone, or -1. */
static int find_silent(const covey_regions *regions, uint32_t index)
{
    const uint64_t generation = own_board(regions)->generations[index];
    for (int peer = 0; peer < regions->size; peer++) {
        const uint64_t answer = *covey_regions_answer(regions, regions->rank, index, peer);
        if (peer != regions->rank && (answer & ~COVEY_ANSWER_REFUSED) != generation && !is_gone(regions, peer)) {
            return peer;
        }
    }
    return -1;
}

static uint64_t patience_deadline(const covey_regions *regions)
{
    const uint64_t timeout = covey_comm_settings(regions->comm)->timeout;
    return covey_deadline(timeout < COVEY_REGION_PATIENCE ? timeout : COVEY_REGION_PATIENCE);
}

static int find_peer_without_gpu(const covey_regions *regions)
{
    for (int peer = 0; peer < regions->size; peer++) {
        if (!covey_regions_board(regions, peer)->has_gpu && !is_gone(regions, peer)) {
            return peer;
        }
    }
    return -1;
}

static covey_status explain_silence(covey_regions *regions, uint32_t index, int silent)
{
    const int lacking = own_board(regions)->slots[index].kind == COVEY_MEMORY_GPU ? find_peer_without_gpu(regions) : -1;
    if (lacking < 0) {
        return covey_fail(COVEY_ERROR_UNAVAILABLE, "rank %d did not map it in time",
                          covey_outer_rank(regions->comm, silent));
    }
    regions->has_waited_for_gpus = true;
    return covey_fail(COVEY_ERROR_UNAVAILABLE, "rank %d has no GPU yet; give each rank its device at creation",
                      covey_outer_rank(regions->comm, lacking));
}

void covey_regions_ask_for_mapping(covey_regions *regions)
{
    if (regions->size > 1) {
        covey_regions_start_helper(regions); /* peers tend to register at the same time */
        ring_peers(regions);
    }
}

covey_status covey_regions_await_answers(covey_regions *regions, uint32_t index, uint64_t deadline)
{
    covey_board *board = own_board(regions);
    for (;;) {
        const uint32_t answer_count = board->answer_count;
        if (find_silent(regions, index) < 0) {
            break;
        }
        COVEY_TRY(covey_health_poll(regions->comm));
        if (covey_now() >= deadline) {
            return COVEY_IN_PROGRESS;
        }
        covey_futex_wait(&board->answer_count, answer_count, NAP);
    }
    for (int peer = 0; peer < regions->size; peer++) {
        if (*covey_regions_answer(regions, regions->rank, index, peer) ==
            (board->generations[index] | COVEY_ANSWER_REFUSED)) {
            return covey_fail(COVEY_ERROR_UNAVAILABLE, "rank %d cannot map it; with COVEY_LOG=info it says why",
                              covey_outer_rank(regions->comm, peer));
        }
    }
    return COVEY_OK;
}

covey_status covey_regions_await_mapping(covey_regions *regions, uint32_t index)
{
    if (regions->ranges[index].stamp != 0 || regions->size == 1) {
        return COVEY_OK;
    }
    if (regions->has_waited_for_gpus && own_board(regions)->slots[index].kind == COVEY_MEMORY_GPU &&
        find_peer_without_gpu(regions) >= 0) {
        return explain_silence(regions, index, -1);
    }
    covey_regions_ask_for_mapping(regions);
    const uint64_t deadline = patience_deadline(regions);
    covey_status status = COVEY_OK;
    while ((status = covey_regions_await_answers(regions, index, deadline)) == COVEY_IN_PROGRESS) {
        const int silent = find_silent(regions, index);
        if (silent >= 0) { /* else it has just answered */
            return explain_silence(regions, index, silent);
        }
    }
    return status;
}

bool covey_regions_withdraw(covey_regions *regions, uint32_t index)
{
    covey_export *export = regions->exports[index];
    if (--export->references > 0) {
        return false;
    }
    covey_board *board = own_board(regions);
    covey_regions_deactivate(regions, index);
    board->generations[index]++;
    close_descriptors(export, &board->slots[index]);
    covey_allocation_release(export->allocation);
    free(export);
    regions->exports[index] = NULL;
    return true;
}

/* Peers hold a mere pointer to host memory that is not durable. */
static bool needs_unmapping(const covey_regions *regions, uint32_t index)
{
    const covey_slot *slot = &own_board(regions)->slots[index];
    return slot->kind == COVEY_MEMORY_GPU && !slot->is_durable;
}

static bool wait_until_unmapped(const covey_regions *regions, uint32_t index, uint64_t deadline)
{
    covey_board *board = own_board(regions);
    while (needs_unmapping(regions, index) && *covey_health_word(regions->comm) == 0) {
        const uint32_t answer_count = board->answer_count;
        const int silent = find_silent(regions, index);
        if (silent < 0) {
            break;
        }
        if (covey_now() >= deadline) {
            covey_log(COVEY_LOG_WARN,
                      "rank %d: rank %d did not unmap %p in time; is it stopped? Freeing that memory is not safe yet",
                      covey_outer_rank(regions->comm, regions->rank), covey_outer_rank(regions->comm, silent),
                      board->slots[index].address);
            return false;
        }
        covey_futex_wait(&board->answer_count, answer_count, NAP);
    }
    return true;
}

void covey_regions_await_unmapping(covey_regions *regions, uint32_t index, bool peers_sweep)
{
    if (!peers_sweep) {
        ring_peers(regions);
    }
    wait_until_unmapped(regions, index, covey_deadline(COVEY_REGION_PATIENCE));
}

void covey_regions_begin_leaving(covey_regions *regions, uint32_t *index)
{
    if (*index != 0 && regions->exports[*index]->references > 1) {
        covey_regions_withdraw(regions, *index);
        *index = 0;
    } else if (*index != 0) {
        covey_regions_deactivate(regions, *index);
    }
}

void covey_regions_end_leaving(covey_regions *regions, uint32_t index, uint64_t deadline)
{
    if (index == 0 || !covey_regions_withdraw(regions, index)) {
        return;
    }
    ring_peers(regions);
    if (needs_unmapping(regions, index)) {
        const covey_error earlier = *covey_error_current();
        (void)covey_regions_await_answers(regions, index, deadline);
        covey_error_restore(&earlier);
    }
}

void covey_regions_withdraw_all(covey_regions *regions)
{
    bool awaited[COVEY_REGION_LIMIT] = {false};
    bool any = false;
    for (uint32_t index = 1; index < regions->range_limit; index++) {
        if (regions->exports[index]) {
            regions->exports[index]->references = 1;
            covey_regions_withdraw(regions, index);
            awaited[index] = needs_unmapping(regions, index);
            any |= awaited[index];
        }
    }
    if (!any) {
        return;
    }
    ring_peers(regions);
    const uint64_t deadline = covey_deadline(COVEY_REGION_PATIENCE);
    for (uint32_t index = 1; index < regions->range_limit; index++) {
        if (awaited[index] && !wait_until_unmapped(regions, index, deadline)) {
            return;
        }
    }
}
