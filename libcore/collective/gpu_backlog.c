/* Collectives are told apart by their tickets, so later ones do not hold a backlog up. Messages and other launches end
 * out of order, so for each of those it takes one look that finds none in flight. */
#include "collective/gpu_backlog.h"

#include "base/error.h"
#include "base/os.h"
#include "collective/cluster_gpu_calls.h"
#include "collective/cluster_gpu_messages.h"
#include "collective/gpu_marks.h"
#include "collective/gpu_meeting.h"
#include "collective/gpu_messages.h"
#include "collective/gpu_side.h"
#include "comm/lifecycle.h"

static covey_proxy *ready_proxy(covey_comm *comm)
{
    covey_proxy *proxy = covey_comm_is_cluster(comm) ? covey_proxy_of(comm) : NULL;
    return proxy != NULL && atomic_load(&proxy->is_ready) ? proxy : NULL;
}

static bool has_reached(const covey_gpu *gpu, const covey_gpu_lane *lane, uint64_t ticket)
{
    if (ticket == 0 || covey_board_load(lane->done) >= ticket) {
        return true;
    }
    (void)covey_gpu_fail(gpu, covey_gpu_lane_refresh(gpu, lane));
    return false;
}

static bool has_passed(covey_comm *comm, covey_backlog *backlog)
{
    const covey_gpu *gpu = covey_gpu_of(covey_comm_on_host(comm));
    covey_proxy *proxy = ready_proxy(comm);
    if (!backlog->has_tickets && covey_gpu_side_is_idle(gpu)) {
        backlog->has_tickets = true;
        backlog->near_ticket = atomic_load(&gpu->lane.issued);
        backlog->far_ticket = proxy != NULL ? atomic_load(&proxy->calls->lane.issued) : 0;
    }
    backlog->near_messages_ended |= covey_gpu_messages_are_quiet(gpu) && covey_gpu_messages_are_idle(gpu);
    backlog->far_messages_ended |= proxy == NULL || covey_proxy_messages_are_idle(proxy);
    backlog->launches_ended |= covey_gpu_marks_are_passed(gpu);
    return backlog->has_tickets && has_reached(gpu, &gpu->lane, backlog->near_ticket) &&
           (proxy == NULL || has_reached(gpu, &proxy->calls->lane, backlog->far_ticket)) &&
           backlog->near_messages_ended && backlog->far_messages_ended && backlog->launches_ended;
}

bool covey_gpu_has_backlog(covey_comm *comm)
{
    const covey_gpu *gpu = covey_gpu_of(covey_comm_on_host(comm));
    return !has_passed(comm, &(covey_backlog){0}) && covey_gpu_lane_refresh(gpu, &gpu->lane) == COVEY_OK;
}

covey_status covey_gpu_backlog_await(covey_comm *comm, covey_backlog *backlog, uint64_t deadline)
{
    for (const uint64_t start = covey_now();; covey_gpu_pause(start)) {
        COVEY_TRY(covey_comm_enter(comm));
        if (has_passed(comm, backlog)) {
            return COVEY_OK;
        }
        if (covey_now() >= deadline) {
            return COVEY_IN_PROGRESS;
        }
    }
}
