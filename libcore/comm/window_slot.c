/* A window's signals, and on a GPU the descriptor that holds them, lie in a slot of a slab: a window of Covey's own.
 *
 * Ranks make and free windows in one order, so their queues of free slots are alike, and a window has the same slot on
 * all of them. The slot that has been free longest is taken first, so that a stale handle stays recognisable for long.
 * Ranks leave windows in any order, so those slots stay out of the queue until it is empty and the ranks compare notes.
 */
#include <stdlib.h>
#include <string.h>

#include "base/integer.h"
#include "comm/health.h"
#include "comm/window_state.h"
#include "covey_device_layout.h"

#define FIRST_SLAB_BYTES ((size_t)2 << 20) /* the least that a GPU can share */
#define LARGEST_SLAB_BYTES ((size_t)64 << 20)
#define SIGNALS_BYTES (COVEY_WINDOW_SIGNALS * sizeof(uint64_t))

_Static_assert(COVEY_WINDOW_SIGNALS == COVEY_DEVICE_SIGNALS, "hosts and kernels must count the same signals");

typedef struct covey_device_window descriptor;

static bool is_on_gpu(const covey_window *window)
{
    return window->device != COVEY_DEVICE_HOST;
}

static covey_slot_queue *queue_of(const covey_window *window)
{
    return &covey_regions_of(window->local)->free_slots[is_on_gpu(window)];
}

static void enqueue(covey_slot_queue *queue, covey_window_slot *slot)
{
    slot->next = NULL;
    *(queue->oldest ? &queue->newest->next : &queue->oldest) = slot;
    queue->newest = slot;
}

static size_t table_offset(const covey_window *window, size_t table)
{
    return offsetof(descriptor, tables) + table * (size_t)window->size * sizeof(covey_word);
}

/* A slot has the same size on all ranks, so all have room for far signals if any may need it. */
static size_t descriptor_bytes(const covey_window *window)
{
    return table_offset(window, COVEY_TABLE_COUNT) + (covey_domain_of(window->local)->is_in_job ? SIGNALS_BYTES : 0);
}

static covey_status add_slab(const covey_window *window, covey_slot_queue *queue)
{
    const size_t stride =
        is_on_gpu(window) ? covey_round_up(descriptor_bytes(window), COVEY_WINDOW_ALIGNMENT) : SIGNALS_BYTES;
    const size_t bytes =
        covey_larger(covey_smaller(queue->slab_bytes, LARGEST_SLAB_BYTES), covey_round_up(stride, FIRST_SLAB_BYTES));
    covey_window *slab = NULL;
    COVEY_TRY(covey_window_create_slab(window->comm, bytes, window->device, &slab));
    slab->slab_slots = calloc(bytes / stride, sizeof *slab->slab_slots);
    if (!slab->slab_slots) {
        return covey_health_fail(window->comm, covey_fail_memory());
    }
    for (size_t index = 0; index < bytes / stride; index++) {
        slab->slab_slots[index] = (covey_window_slot){.slab = slab, .offset = index * stride};
        enqueue(queue, &slab->slab_slots[index]);
    }
    queue->slab_bytes += bytes;
    slab->slab_slot_count = bytes / stride;
    slab->older_slab = queue->slabs;
    queue->slabs = slab;
    return COVEY_OK;
}

/* Queues those of the slots that every rank has left. `all` has room for each rank's note. */
static covey_status reclaim_run(covey_window *window, covey_window_slot *slots, size_t count, uint8_t *all)
{
    uint8_t left[COVEY_WINDOW_NOTE_BYTES] = {0};
    for (size_t index = 0; index < count; index++) {
        left[index / 8] |= (uint8_t)(slots[index].is_left << index % 8);
    }
    COVEY_TRY(covey_window_exchange(window, left, sizeof left, all));
    for (size_t byte = 0; byte < sizeof left * (size_t)window->size; byte++) {
        left[byte % sizeof left] &= all[byte];
    }
    for (size_t index = 0; index < count; index++) {
        if (left[index / 8] >> index % 8 & 1) {
            slots[index].is_left = false;
            queue_of(window)->left_count--;
            enqueue(queue_of(window), &slots[index]);
        }
    }
    return COVEY_OK;
}

static covey_status reclaim(covey_window *window)
{
    const size_t run = (size_t)8 * COVEY_WINDOW_NOTE_BYTES;
    uint8_t *all = malloc(COVEY_WINDOW_NOTE_BYTES * (size_t)window->size);
    if (!all) {
        return covey_health_fail(window->comm, covey_fail_memory());
    }
    covey_status status = COVEY_OK;
    for (const covey_window *slab = queue_of(window)->slabs; slab; slab = slab->older_slab) {
        for (size_t first = 0; first < slab->slab_slot_count && status == COVEY_OK; first += run) {
            status =
                reclaim_run(window, slab->slab_slots + first, covey_smaller(run, slab->slab_slot_count - first), all);
        }
    }
    free(all);
    return status;
}

static char *slot_of(const covey_window *window, int rank)
{
    return (char *)window->slot->slab->parts[rank].memory + window->slot->offset;
}

covey_status covey_window_take_slot(covey_window *window)
{
    covey_slot_queue *queue = queue_of(window);
    if (!queue->oldest && window->finds_left_slots) {
        COVEY_TRY(reclaim(window));
    }
    while (!queue->oldest) {
        COVEY_TRY(add_slab(window, queue));
    }
    covey_window_slot *slot = window->slot = queue->oldest;
    queue->oldest = slot->next;
    if (slot->generation != 0 && !is_on_gpu(window)) { /* a new one is zeroes, and takes no memory until it is used */
        memset(slot_of(window, window->rank), 0, SIGNALS_BYTES);
    }
    slot->generation = slot->generation % (COVEY_WINDOW_ALIGNMENT - 1) + 1;
    return COVEY_OK;
}

covey_status covey_window_fill_slot(const covey_window *window)
{
    if (!is_on_gpu(window)) {
        return COVEY_OK;
    }
    descriptor *filled = calloc(1, descriptor_bytes(window));
    if (!filled) {
        return covey_fail_memory();
    }
    *filled = (descriptor){.generation = window->slot->generation,
                           .comm = window->device_comm,
                           .number = window->number,
                           .multicast = window->multicast,
                           .relay = window->relay,
                           .far_signals = (uintptr_t)covey_window_far_signals(window),
                           .rank = window->rank,
                           .size = window->size};
    covey_word *tables = filled->tables;
    /* Across hosts, and with no domain, the relay alone may write signals, so a peer's are of no use. */
    const bool lends_signals = !window->spans_hosts || window->domain_size > 0;
    for (int rank = 0; rank < window->size; rank++) {
        tables[COVEY_TABLE_PARTS * window->size + rank] = (uintptr_t)window->parts[rank].memory;
        tables[COVEY_TABLE_BYTES * window->size + rank] = window->parts[rank].bytes;
        if (lends_signals || rank == window->rank) {
            tables[COVEY_TABLE_SIGNALS * window->size + rank] = (uintptr_t)covey_window_signals(window, rank);
        }
    }
    const covey_status status =
        covey_cuda_write(covey_window_gpu(window), slot_of(window, window->rank), filled, descriptor_bytes(window));
    free(filled);
    return status;
}

static void mark_freed(const covey_window *window)
{
    if (is_on_gpu(window)) { /* a GPU that cannot take this runs no kernel that would look */
        const covey_error earlier = *covey_error_current();
        const covey_word freed = 0;
        (void)covey_cuda_write(covey_window_gpu(window),
                               slot_of(window, window->rank) + offsetof(descriptor, generation), &freed, sizeof freed);
        covey_error_restore(&earlier);
    }
}

void covey_window_return_slot(covey_window *window)
{
    if (window->slot) {
        mark_freed(window);
        enqueue(queue_of(window), window->slot);
        window->slot = NULL;
    }
}

void covey_window_leave_slot(covey_window *window)
{
    mark_freed(window);
    window->slot->is_left = true;
    queue_of(window)->left_count++;
    window->slot = NULL;
}

void *covey_window_signals(const covey_window *window, int rank)
{
    if (!covey_window_maps(window, rank)) {
        return NULL;
    }
    return slot_of(window, rank) + (is_on_gpu(window) ? offsetof(descriptor, signals) : 0);
}

void *covey_window_far_signals(const covey_window *window)
{
    const bool is_split = window->domain_size > 0 && window->domain_size < window->size;
    return is_split ? slot_of(window, window->rank) + table_offset(window, COVEY_TABLE_COUNT) : NULL;
}

covey_status covey_window_fetch_signal(const covey_window *window, int index, uint64_t *value)
{
    covey_cuda_device *device = covey_window_gpu(window);
    const uint64_t *near = covey_window_signals(window, window->rank);
    const uint64_t *far = covey_window_far_signals(window);
    uint64_t before = 0;
    uint64_t after = 0;
    do {
        COVEY_TRY(far ? covey_cuda_read(device, &before, far + index, sizeof before) : COVEY_OK);
        COVEY_TRY(covey_cuda_read(device, value, near + index, sizeof *value));
        COVEY_TRY(far ? covey_cuda_read(device, &after, far + index, sizeof after) : COVEY_OK);
    } while (after != before);
    *value += after;
    return COVEY_OK;
}

uint64_t covey_window_descriptor(const covey_window *window)
{
    return is_on_gpu(window) ? (uintptr_t)slot_of(window, window->rank) : 0;
}

uint64_t covey_window_handle(const covey_window *window)
{
    return is_on_gpu(window) ? covey_window_descriptor(window) + window->slot->generation : 0;
}

uint64_t covey_window_parts_table(const covey_window *window)
{
    return covey_window_descriptor(window) + table_offset(window, COVEY_TABLE_PARTS);
}

uint64_t covey_window_signals_table(const covey_window *window)
{
    return covey_window_descriptor(window) + table_offset(window, COVEY_TABLE_SIGNALS);
}

covey_cuda_device *covey_window_gpu(const covey_window *window)
{
    return window->slot->slab->allocation->device;
}
