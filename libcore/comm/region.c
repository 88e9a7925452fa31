/* The regions module, and the look-ups that calls make. region_state.h has the protocol. */
#include <stdlib.h>

#include "comm/health.h"
#include "comm/region_state.h"

#define OFFSET_MASK ((UINT64_C(1) << COVEY_REGION_OFFSET_BITS) - 1)

static size_t board_bytes(int size)
{
    return sizeof(covey_board) + sizeof(uint64_t) * COVEY_REGION_LIMIT * (size_t)size;
}

covey_regions *covey_regions_of(const covey_comm *comm)
{
    return covey_comm_state(comm, COVEY_MODULE_REGIONS);
}

covey_board *covey_regions_board(const covey_regions *regions, int rank)
{
    char *area = covey_comm_area(regions->comm, COVEY_MODULE_REGIONS);
    return (covey_board *)(area + board_bytes(regions->size) * (size_t)rank);
}

uint64_t covey_region_find(const covey_comm *comm, const void *memory, size_t bytes, covey_memory kind)
{
    covey_regions *regions = covey_regions_of(comm);
    const uint32_t limit = regions->range_limit;
    for (uint32_t index = 1; index < limit; index++) {
        covey_range *range = &regions->ranges[index];
        const uint64_t stamp = range->stamp;
        const uint64_t offset = (uintptr_t)memory - range->start;
        const uint64_t length = range->bytes;
        if (stamp % 4 != kind || offset >= length || bytes > length - offset) {
            continue;
        }
        /* Deregistration clears the stamp and then reads `was_used`, so one of the two sees the other. */
        if (!range->was_used) {
            range->was_used = true;
        }
        if (range->stamp == stamp) {
            return (uint64_t)index << COVEY_REGION_OFFSET_BITS | offset;
        }
    }
    return 0;
}

void *covey_region_resolve(const covey_comm *comm, int rank, uint64_t reference)
{
    const uint32_t index = (uint32_t)(reference >> COVEY_REGION_OFFSET_BITS);
    char *memory = covey_regions_import(covey_regions_of(comm), rank, index)->memory;
    return memory ? memory + (reference & OFFSET_MASK) : NULL;
}

void covey_region_set_gpu(covey_comm *comm, const covey_region_gpu *gpu)
{
    covey_regions *regions = covey_regions_of(comm);
    pthread_mutex_lock(&regions->lock);
    regions->gpu = gpu ? *gpu : (covey_region_gpu){0};
    pthread_mutex_unlock(&regions->lock);

    covey_board *board = covey_regions_board(regions, regions->rank);
    board->has_gpu = gpu != NULL;
    if (gpu && board->doorbell != 0) { /* a peer's offer may have been waiting for this */
        covey_regions_ring(regions, regions->rank);
    }
}

covey_cuda_device *covey_regions_device(covey_regions *regions)
{
    pthread_mutex_lock(&regions->lock);
    covey_cuda_device *device = regions->gpu.device;
    pthread_mutex_unlock(&regions->lock);
    return device;
}

void covey_regions_add_user(covey_regions *regions, covey_region_user *user)
{
    user->previous = &regions->users;
    user->next = regions->users.next;
    user->next->previous = user;
    regions->users.next = user;
}

void covey_regions_remove_user(covey_region_user *user)
{
    user->previous->next = user->next;
    user->next->previous = user->previous;
}

/* A rank whose peers register no buffer never has a helper thread. */
static bool watch_doorbell(void *context)
{
    covey_regions *regions = context;
    if (covey_regions_board(regions, regions->rank)->doorbell != 0) {
        covey_regions_start_helper(regions);
    }
    return false;
}

static size_t area_bytes(int size)
{
    return board_bytes(size) * (size_t)size;
}

static covey_status open_regions(covey_comm *comm, covey_comm *parent)
{
    (void)parent;
    const int size = covey_comm_size(comm);
    covey_regions *regions = calloc(1, sizeof *regions + sizeof(covey_import) * COVEY_REGION_LIMIT * (size_t)size);
    if (!regions) {
        return covey_fail_memory();
    }
    regions->comm = comm;
    regions->rank = covey_comm_rank(comm);
    regions->size = size;
    regions->users.next = regions->users.previous = &regions->users;
    pthread_mutex_init(&regions->lock, NULL);

    const covey_status status = covey_health_watch(comm, watch_doorbell, regions);
    if (status != COVEY_OK) {
        free(regions);
        return status;
    }
    covey_comm_set_state(comm, COVEY_MODULE_REGIONS, regions);
    return COVEY_OK;
}

/* Unmapping comes first, so that two ranks which close together do not wait for each other. */
static void close_regions(covey_comm *comm)
{
    covey_regions *regions = covey_regions_of(comm);
    covey_regions_unmap_all(regions);
    covey_regions_withdraw_all(regions);
    for (covey_region_user *user = regions->users.next, *next = NULL; user != &regions->users; user = next) {
        next = user->next;
        user->drop(user);
    }
    pthread_mutex_destroy(&regions->lock);
    free(regions);
    covey_comm_set_state(comm, COVEY_MODULE_REGIONS, NULL);
}

const covey_module_ops covey_regions_module = {.area_bytes = area_bytes, .open = open_regions, .close = close_regions};
