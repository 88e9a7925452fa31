/* Finalizing, revoking, aborting and destroying.
 *
 * Under NCCL, an abort or a revocation concerns one rank, and programs make it while peers still finish their last
 * call. The core's reach all ranks. So they are used only if this rank has work that does not end within a grace. */
#include <stdlib.h>

#include "closer.h"
#include "group.h"
#include "life.h"
#include "log.h"

#define GRACE UINT64_C(500000000) /* nanoseconds */

/* By another thread. In an open group that cannot be told from what the group holds. */
static bool is_in_use(ncclComm_t comm)
{
    return comm->users != 0 && !nccl_group_is_open();
}

/* Whether the work of this rank and its threads has ended by then. */
static bool settles(ncclComm_t comm, uint64_t deadline)
{
    while (is_in_use(comm) || covey_comm_is_busy(comm->core)) {
        if (nccl_now() >= deadline) {
            return false;
        }
        nccl_pause();
    }
    return true;
}

/* ---- Finalizing ---- */

static void leave(nccl_task *task)
{
    nccl_comm_leave(task->comm);
    free(task);
}

static ncclResult_t submit(ncclComm_t comm, const char *function, ncclResult_t (*run)(nccl_task *task))
{
    nccl_task *task = malloc(sizeof *task);
    if (!task) {
        return nccl_fail_memory(function);
    }
    *task = (nccl_task){.kind = NCCL_TASK_MEETS, .comm = comm, .run = run, .finish = leave};
    nccl_comm_enter(comm);
    return nccl_task_submit(task);
}

static ncclResult_t drain(nccl_task *task)
{
    const covey_status status = covey_comm_synchronize(task->comm->core);
    return task->comm->is_stopped ? ncclSuccess : nccl_from_core("ncclCommFinalize", status);
}

static ncclResult_t finalize(ncclComm_t comm, const char *function)
{
    NCCL_TRY(nccl_comm_check_ready(comm, function));
    if (atomic_exchange(&comm->life->is_finalized, true)) {
        return nccl_fail(ncclInvalidArgument, "%s: the communicator has been %s already; destroy it", function,
                         comm->is_revoked ? "revoked" : "finalized");
    }
    return submit(comm, function, drain);
}

ncclResult_t ncclCommFinalize(ncclComm_t comm)
{
    return comm ? nccl_group_note(finalize(comm, __func__)) : ncclSuccess;
}
NCCL_EXPORT(ncclCommFinalize);

/* ---- Revoking ---- */

void nccl_life_stop(ncclComm_t comm)
{
    comm->is_stopped = true;
    if (comm->core && !settles(comm, nccl_now() + GRACE)) {
        covey_comm_revoke(comm->core);
    }
    if (comm->pending > 0 || is_in_use(comm)) { /* a creation or a shrink outlasts a revocation */
        comm->life->ends_at = nccl_now();
        nccl_task_await(comm);
        while (is_in_use(comm)) {
            nccl_pause();
        }
        comm->life->ends_at = 0;
    }
    if (comm->core) {
        comm->failure = ncclSuccess;
    }
}

/* Other work may hold up a call on its stream for any time. */
static ncclResult_t await_quiet(nccl_task *task)
{
    while (covey_comm_is_busy(task->comm->core) && !nccl_life_is_interrupted(task->comm)) {
        nccl_pause();
    }
    return ncclSuccess;
}

ncclResult_t ncclCommRevoke(ncclComm_t comm, int flags)
{
    if (!comm) {
        return ncclSuccess;
    }
    NCCL_TRY(nccl_comm_check(comm, __func__));
    if (flags != NCCL_REVOKE_DEFAULT) {
        return nccl_fail(ncclInvalidArgument, "%s: revokeFlags is %d; pass NCCL_REVOKE_DEFAULT", __func__, flags);
    }
    if (comm->life->is_ending || atomic_exchange(&comm->life->is_finalized, true)) {
        return nccl_fail(ncclInvalidArgument, "%s: the communicator has been %s already; destroy it", __func__,
                         comm->is_revoked ? "revoked" : "finalized");
    }
    comm->is_revoked = true;
    nccl_life_stop(comm);
    return covey_comm_is_busy(comm->core) ? nccl_group_note(submit(comm, __func__, await_quiet)) : ncclSuccess;
}
NCCL_EXPORT(ncclCommRevoke);

/* ---- Destroying and aborting ---- */

static ncclResult_t close_now(ncclComm_t comm)
{
    const bool is_abort = comm->life->is_aborted;
    if (is_abort) {
        comm->life->ends_at = nccl_now() + GRACE; /* for a replay that is queued, which nothing has shown so far */
    }
    const bool is_quiet = is_abort || comm->is_stopped;
    const uintptr_t address = (uintptr_t)comm;
    const int place[] = {comm->rank, comm->size, comm->device};
    const covey_status status = nccl_life_end(comm);
    nccl_log(NCCL_LOG_INFO, NCCL_LOG_INIT | NCCL_LOG_DESTROY, "comm %p rank %d nranks %d cudaDev %d - %s COMPLETE",
             (void *)address, place[0], place[1], place[2], is_abort ? "Abort" : "Destroy");
    const bool is_peers_end = status == COVEY_ERROR_ABORTED || status == COVEY_ERROR_REVOKED;
    return is_quiet || is_peers_end ? ncclSuccess : nccl_from_core("ncclCommDestroy", status);
}

static ncclResult_t close_and_free(nccl_task *task)
{
    nccl_task_await(task->comm);
    return nccl_closer_run(task->comm, close_now);
}

/* The program no longer has the handle, even if its group failed. */
static void finish_ending(nccl_task *task)
{
    if (!task->has_run) {
        close_and_free(task);
    }
    free(task);
}

/* It acts at once in a group too, since a program that meets an error there may never end the group. */
static void cut_short(ncclComm_t comm)
{
    const uint64_t deadline = nccl_now() + (comm->core ? GRACE : 0);
    comm->life->ends_at = deadline;
    if (comm->core && !settles(comm, deadline)) {
        covey_comm_abort(comm->core);
    }
}

static ncclResult_t end(ncclComm_t comm, const char *function, bool is_abort)
{
    if (!comm) {
        return ncclSuccess;
    }
    NCCL_TRY(nccl_comm_check(comm, function));
    nccl_task *work = malloc(sizeof *work);
    if (!work) {
        return nccl_fail_memory(function);
    }
    if (atomic_exchange(&comm->life->is_ending, true)) {
        free(work);
        return nccl_fail(ncclInvalidArgument, "%s: the communicator is being destroyed already", function);
    }
    if (is_abort) {
        cut_short(comm);
    }
    comm->life->is_aborted = is_abort;
    *work = (nccl_task){.kind = NCCL_TASK_DESTROYS, .comm = comm, .run = close_and_free, .finish = finish_ending};
    return nccl_task_submit(work);
}

ncclResult_t ncclCommDestroy(ncclComm_t comm)
{
    return end(comm, __func__, false);
}
NCCL_EXPORT(ncclCommDestroy);

ncclResult_t ncclCommAbort(ncclComm_t comm)
{
    return end(comm, __func__, true);
}
NCCL_EXPORT(ncclCommAbort);
