/* Giving a communicator's GPU memory back, and counting it. */
#include <stdlib.h>

#include "group.h"
#include "task.h"

typedef struct change {
    nccl_task task;
    const char *function;
    covey_status (*make)(covey_comm *core);
} change;

static ncclResult_t run(nccl_task *task)
{
    const change *work = (const change *)task;
    return nccl_from_core(work->function, work->make(task->comm->core));
}

static void finish(nccl_task *task)
{
    nccl_comm_leave(task->comm);
    free(task);
}

static ncclResult_t submit(ncclComm_t comm, const char *function, covey_status (*make)(covey_comm *core))
{
    change *work = malloc(sizeof *work);
    if (!work) {
        return nccl_group_note(nccl_fail_memory(function));
    }
    *work = (change){{.kind = NCCL_TASK_MEETS, .comm = comm, .run = run, .finish = finish}, function, make};
    nccl_comm_enter(comm);
    return nccl_task_submit(&work->task);
}

ncclResult_t ncclCommSuspend(ncclComm_t comm, int flags)
{
    NCCL_TRY(nccl_comm_check_ready(comm, __func__));
    return flags & NCCL_SUSPEND_MEM ? submit(comm, __func__, covey_comm_suspend) : ncclSuccess;
}
NCCL_EXPORT(ncclCommSuspend);

ncclResult_t ncclCommResume(ncclComm_t comm)
{
    NCCL_TRY(nccl_comm_check_ready(comm, __func__));
    return submit(comm, __func__, covey_comm_resume);
}
NCCL_EXPORT(ncclCommResume);

/* As under NCCL, the bytes that can be suspended are counted while they are. */
ncclResult_t ncclCommMemStats(ncclComm_t comm, ncclCommMemStat_t stat, uint64_t *value)
{
    NCCL_TRY(nccl_comm_check_ready(comm, __func__));
    NCCL_TRY(nccl_check_pointer(value, __func__, "value"));
    covey_memory_stats stats = COVEY_MEMORY_STATS_INIT;
    NCCL_TRY(nccl_from_core(__func__, covey_comm_memory_stats(comm->core, &stats)));
    const uint64_t suspendable = stats.gpu_suspendable + stats.gpu_suspended;
    const uint64_t persistent = stats.gpu - stats.gpu_suspendable + stats.gpu_windows;
    const uint64_t values[] = {[ncclStatGpuMemSuspend] = suspendable,
                               [ncclStatGpuMemSuspended] = stats.is_suspended != 0,
                               [ncclStatGpuMemPersist] = persistent,
                               [ncclStatGpuMemTotal] = suspendable + persistent};
    if ((unsigned)stat >= sizeof values / sizeof *values) {
        return nccl_fail(ncclInvalidArgument, "%s: stat is %d; pass an ncclCommMemStat_t", __func__, (int)stat);
    }
    *value = values[stat];
    return ncclSuccess;
}
NCCL_EXPORT(ncclCommMemStats);
