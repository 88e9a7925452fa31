/* Entry points that change a communicator's ranks. */
#include "api/arguments.h"
#include "api/comm.h"
#include "api/group.h"
#include "base/os.h"
#include "collective/gpu.h"
#include "collective/gpu_backlog.h"
#include "collective/gpu_marks.h"
#include "comm/cluster.h"
#include "comm/health.h"

#define KNOWN_FLAGS ((uint64_t)(COVEY_SHRINK_AGREE | COVEY_SHRINK_MINORITY | COVEY_SHRINK_KEEP))

/* It reads only what any thread may. */
static bool is_at_work(covey_comm *comm)
{
    if (covey_monitor_is_busy(comm)) {
        return true;
    }
    if (covey_comm_device(comm) < 0) {
        return false;
    }
    const covey_gpu *gpu = covey_gpu_of(covey_comm_is_cluster(comm) ? covey_cluster_local(comm) : comm);
    if (covey_gpu_lane_is_idle(&gpu->lane)) {
        return !covey_gpu_marks_are_passed(gpu);
    }
    return covey_gpu_lane_refresh(gpu, &gpu->lane) == COVEY_OK; /* a context that has faulted runs nothing */
}

int covey_comm_is_busy(covey_comm *comm)
{
    if (!comm || covey_comm_is_inherited(comm)) {
        return false;
    }
    covey_comm_hold_open(comm);
    const bool is_busy = covey_comm_is_open(comm) &&
                         (covey_monitor_is_busy(comm) || (covey_comm_device(comm) >= 0 && covey_gpu_has_backlog(comm)));
    covey_comm_let_close(comm);
    return is_busy;
}

static covey_status revoke(covey_comm *comm)
{
    if (covey_comm_is_closed(comm)) {
        return COVEY_OK;
    }
    covey_comm_call_off(comm);
    /* A callback runs inside the very work that would be awaited. */
    if (!covey_comm_is_open(comm) || covey_health_is_in_callback(comm)) {
        return COVEY_OK;
    }
    for (const uint64_t start = covey_now(); is_at_work(comm); covey_gpu_pause(start)) {
        if (covey_now() - start >= COVEY_GPU_GRACE) {
            const int rank = covey_comm_rank(comm);
            return covey_fail_ranks(
                COVEY_ERROR_TIMEOUT, &rank, 1,
                "comm_revoke: the communicator is revoked, but work of rank %d has not ended; look "
                "for earlier work that holds up its stream, and keep its buffers until that has run",
                rank);
        }
    }
    return COVEY_OK;
}

covey_status covey_comm_revoke(covey_comm *comm)
{
    COVEY_TRY(covey_comm_validate(comm, "comm_revoke"));
    const covey_error earlier = *covey_error_current();
    covey_comm_hold_open(comm);
    const covey_status status = revoke(comm);
    covey_comm_let_close(comm);
    return covey_error_keep(&earlier, status);
}

static covey_status check_call(const char *function, covey_comm *comm, covey_comm **result)
{
    COVEY_TRY(covey_clear_result(function, result));
    COVEY_TRY(covey_comm_validate(comm, function));
    COVEY_TRY(covey_group_forbid(function));
    if (covey_health_is_in_callback(comm)) {
        return covey_fail(COVEY_ERROR_STATE,
                          "%s: a callback cannot replace the communicator whose work it interrupted; "
                          "revoke it here, and make the call afterwards",
                          function);
    }
    return COVEY_OK;
}

static covey_status inherit(const char *function, const covey_comm *comm, const covey_config *config,
                            covey_blueprint *blueprint)
{
    covey_comm_blueprint(comm, blueprint);
    COVEY_TRY(covey_blueprint_configure(function, config, blueprint));
    blueprint->flags &= ~(uint64_t)COVEY_CONFIG_SHARE; /* the old one is about to go */
    return COVEY_OK;
}

static covey_status read_list(const int *excluded, int count, int size, covey_rank_set *listed)
{
    if (count < 0 || (count > 0 && !excluded)) {
        return COVEY_REFUSE("comm_shrink: the list is %s, and its count is %d; pass the ranks to leave out",
                            excluded ? "given" : "NULL", count);
    }
    *listed = (covey_rank_set){0};
    for (int index = 0; index < count; index++) {
        const int rank = excluded[index];
        if (rank < 0 || rank >= size) {
            return COVEY_REFUSE("comm_shrink: the list has rank %d, which is outside 0 to %d", rank, size - 1);
        }
        if (covey_rank_set_has(listed, rank)) {
            return COVEY_REFUSE("comm_shrink: the list has rank %d twice; name each rank once", rank);
        }
        covey_rank_set_add_if(listed, rank, true);
    }
    return count < size ? COVEY_OK
                        : COVEY_REFUSE("comm_shrink: the list has all %d ranks; at least one must stay", size);
}

static covey_status shrink(covey_comm *comm, const int *excluded, int excluded_count, uint64_t flags,
                           const covey_config *config, covey_comm **shrunk)
{
    COVEY_TRY(check_call("comm_shrink", comm, shrunk));
    if (flags & ~KNOWN_FLAGS) {
        return COVEY_REFUSE("comm_shrink: unknown flags 0x%llx; pass covey_shrink_flag bits",
                            (unsigned long long)(flags & ~KNOWN_FLAGS));
    }
    if (flags & COVEY_SHRINK_KEEP && flags & COVEY_SHRINK_AGREE) {
        return COVEY_REFUSE("comm_shrink: the ranks agree on who is gone only as they replace the communicator; with "
                            "COVEY_SHRINK_KEEP, list the ranks to leave out");
    }
    COVEY_TRY(covey_comm_enter_to_shrink(comm));
    covey_rank_set listed;
    COVEY_TRY(read_list(excluded, excluded_count, covey_comm_size(comm), &listed));
    covey_blueprint blueprint;
    COVEY_TRY(inherit("comm_shrink", comm, config, &blueprint));
    return covey_comm_start_shrink(&blueprint, comm, &listed, flags, shrunk);
}

covey_status covey_comm_shrink(covey_comm *comm, const int *excluded, int excluded_count, uint64_t flags,
                               const covey_config *config, covey_comm **shrunk)
{
    const covey_error earlier = *covey_error_current();
    return covey_error_keep(&earlier, shrink(comm, excluded, excluded_count, flags, config, shrunk));
}

static covey_status read_address(const char *function, const char *address, covey_rendezvous *rendezvous)
{
    if (!address) {
        return COVEY_REFUSE("%s: the address is NULL; pass \"host:port\"", function);
    }
    return covey_rendezvous_from_address(address, 1, 2, rendezvous);
}

static covey_status grow(covey_comm *comm, const char *address, int count, const covey_config *config,
                         covey_comm **grown)
{
    COVEY_TRY(check_call("comm_grow", comm, grown));
    covey_rendezvous rendezvous;
    COVEY_TRY(read_address("comm_grow", address, &rendezvous));
    COVEY_TRY(covey_comm_enter(comm));
    const int most = COVEY_CLUSTER_MAX_RANKS - covey_comm_size(comm);
    if (count < 1 || count > most) {
        return COVEY_REFUSE("comm_grow: the count is %d; pass how many ranks join, from 1 to %d", count, most);
    }
    covey_blueprint blueprint;
    COVEY_TRY(inherit("comm_grow", comm, config, &blueprint));
    return covey_comm_start_grow(&blueprint, comm, address, count, grown);
}

covey_status covey_comm_grow(covey_comm *comm, const char *address, int count, const covey_config *config,
                             covey_comm **grown)
{
    const covey_error earlier = *covey_error_current();
    return covey_error_keep(&earlier, grow(comm, address, count, config, grown));
}

covey_status covey_comm_join(const char *address, int rank, const covey_config *config, covey_comm **comm)
{
    covey_blueprint blueprint;
    COVEY_TRY(covey_blueprint_prepare("comm_join", config, comm, &blueprint));
    if (rank < COVEY_RANK_ANY || rank >= COVEY_CLUSTER_MAX_RANKS) {
        return COVEY_REFUSE("comm_join: the rank is %d; pass one from 0 to %d, or COVEY_RANK_ANY", rank,
                            COVEY_CLUSTER_MAX_RANKS - 1);
    }
    covey_rendezvous rendezvous;
    COVEY_TRY(read_address("comm_join", address, &rendezvous));
    rendezvous.rank = rank;
    return covey_comm_start_join(&blueprint, &rendezvous, comm);
}
