/* Registered buffers: regions that one rank makes alone, and that its peers map on their helper threads. */
#include <stdlib.h>

#include "base/log.h"
#include "comm/health.h"
#include "comm/lifecycle.h"
#include "comm/region_state.h"
#include "comm/window.h"
#include "transport/transport.h"

struct covey_buffer {
    covey_region_user user;
    covey_comm *comm;
    const void *memory;
    size_t bytes;
    covey_memory kind;
    covey_backlog backlog; /* once it is leaving */
    bool is_shared;
    bool is_on_offer; /* its region is not active yet */
    uint32_t index;   /* of its region, or 0 */
    void (*on_end)(void *context);
    void *context;
};

static void drop_handle(covey_region_user *user)
{
    covey_buffer *buffer = (covey_buffer *)user;
    covey_transport_forget(buffer->memory, buffer->bytes);
    if (buffer->on_end) {
        buffer->on_end(buffer->context);
    }
    free(buffer);
}

static void withdraw(covey_regions *regions, uint32_t index)
{
    if (covey_regions_withdraw(regions, index)) {
        covey_regions_await_unmapping(regions, index, false);
    }
}

/* Ends the offer with `status`. That memory cannot be shared is no failure, unless the communicator has failed. */
static covey_status conclude(covey_buffer *buffer, covey_regions *regions, covey_status status)
{
    buffer->is_on_offer = false;
    buffer->is_shared = status == COVEY_OK;
    if (buffer->is_shared) {
        if (buffer->index != 0) {
            covey_regions_activate(regions, buffer->index);
        }
        return COVEY_OK;
    }
    if (buffer->index != 0) {
        withdraw(regions, buffer->index);
        buffer->index = 0;
    }
    if (*covey_health_word(buffer->comm) != 0) {
        return status == COVEY_ERROR_INTERRUPTED ? status : covey_health_check(buffer->comm);
    }
    if (!regions->warned_of_buffer) {
        regions->warned_of_buffer = true;
        covey_log(COVEY_LOG_SLOW, "rank %d: a registered buffer is not shared, so calls on it stage their data: %s",
                  covey_comm_rank(buffer->comm), covey_error_current()->message);
    }
    return COVEY_OK;
}

static covey_status share(covey_buffer *buffer, covey_regions *regions, void *memory, covey_memory kind, bool waits)
{
    const covey_status status =
        buffer->bytes > 0 ? covey_regions_offer(regions, memory, buffer->bytes, kind, false, &buffer->index) : COVEY_OK;
    if (buffer->index == 0) {
        return conclude(buffer, regions, status);
    }
    if (waits) {
        return conclude(buffer, regions, covey_regions_await_mapping(regions, buffer->index));
    }
    buffer->is_on_offer = true;
    covey_regions_ask_for_mapping(regions);
    return COVEY_OK;
}

covey_status covey_buffer_create(covey_comm *comm, void *memory, size_t bytes, covey_memory kind, bool waits,
                                 covey_buffer **buffer)
{
    covey_regions *regions = covey_regions_of(covey_comm_on_host(comm));
    covey_buffer *made = malloc(sizeof *made);
    if (!made) {
        return covey_fail_memory();
    }
    *made = (covey_buffer){.user.drop = drop_handle, .comm = comm, .memory = memory, .bytes = bytes, .kind = kind};
    const covey_status status = share(made, regions, memory, kind, waits);
    if (status != COVEY_OK) {
        free(made);
        return status;
    }
    covey_transport_keep(memory, bytes);
    covey_regions_add_user(regions, &made->user);
    *buffer = made;
    return COVEY_OK;
}

covey_status covey_buffer_await(covey_buffer *buffer, uint64_t deadline)
{
    if (!buffer->is_on_offer) {
        return COVEY_OK;
    }
    covey_regions *regions = covey_regions_of(covey_comm_on_host(buffer->comm));
    const covey_status status = covey_regions_await_answers(regions, buffer->index, deadline);
    return status == COVEY_IN_PROGRESS ? status : conclude(buffer, regions, status);
}

covey_comm *covey_buffer_comm(const covey_buffer *buffer)
{
    return buffer->comm;
}

int covey_buffer_is_shared(const covey_buffer *buffer)
{
    return buffer && buffer->is_shared;
}

void covey_buffer_notify(covey_buffer *buffer, void (*callback)(void *context), void *context)
{
    if (buffer) {
        buffer->on_end = callback;
        buffer->context = context;
    }
}

/* Before peers unmap a region, the calls that may have given them references to it must end. */
static covey_status finish_uses(covey_comm *comm, covey_regions *regions, uint32_t index)
{
    if (regions->exports[index]->references > 1) {
        return COVEY_OK;
    }
    covey_regions_deactivate(regions, index);
    return regions->ranges[index].was_used ? covey_comm_drain(comm) : COVEY_OK;
}

covey_status covey_buffer_destroy(covey_buffer *buffer)
{
    covey_regions *regions = covey_regions_of(covey_comm_on_host(buffer->comm));
    covey_status status = covey_comm_enter(buffer->comm);
    if (buffer->index != 0) {
        const covey_status finished = finish_uses(buffer->comm, regions, buffer->index);
        status = finished != COVEY_OK ? finished : status;
        if (status != COVEY_OK && *covey_health_word(buffer->comm) == 0) { /* refused, as in a graph capture */
            if (!buffer->is_on_offer) {
                covey_regions_activate(regions, buffer->index);
            }
            return status;
        }
        withdraw(regions, buffer->index);
    }
    covey_regions_remove_user(&buffer->user);
    drop_handle(&buffer->user);
    return status;
}

covey_memory covey_buffer_kind(const covey_buffer *buffer)
{
    return buffer->kind;
}

covey_backlog *covey_buffer_begin_leaving(covey_buffer *buffer)
{
    covey_regions *regions = covey_regions_of(covey_comm_on_host(buffer->comm));
    covey_regions_begin_leaving(regions, &buffer->index);
    buffer->is_shared = buffer->is_on_offer = false;
    return buffer->index != 0 && regions->ranges[buffer->index].was_used ? &buffer->backlog : NULL;
}

void covey_buffer_end_leaving(covey_buffer *buffer, uint64_t deadline)
{
    covey_regions_end_leaving(covey_regions_of(covey_comm_on_host(buffer->comm)), buffer->index, deadline);
    covey_regions_remove_user(&buffer->user);
    drop_handle(&buffer->user);
}
