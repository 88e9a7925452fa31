/* Creating and destroying communicators. */
#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>

#include "group.h"
#include "task.h"

typedef struct creation {
    nccl_task task;
    covey_unique_id id;
} creation;

static int current_device(void)
{
    int device = 0;
    void *driver = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
    if (driver) {
        int (*get_device)(int *) = (int (*)(int *))dlsym(driver, "cuCtxGetDevice");
        get_device(&device);
        dlclose(driver);
    }
    return device;
}

ncclResult_t ncclGetUniqueId(ncclUniqueId *id)
{
    NCCL_TRY(nccl_check_pointer(id, __func__, "uniqueId"));
    return nccl_from_core(__func__, covey_unique_id_create((covey_unique_id *)id));
}
NCCL_EXPORT(ncclGetUniqueId);

static ncclResult_t create(nccl_task *task)
{
    covey_config config = COVEY_CONFIG_INIT;
    config.device = task->comm->device;
    covey_comm *core = NULL;
    const covey_status status =
        covey_comm_create(&((creation *)task)->id, task->comm->rank, task->comm->size, &config, &core);
    task->comm->core = core;
    return nccl_from_core("ncclCommInitRank", status);
}

static void free_task(nccl_task *task)
{
    free(task);
}

ncclResult_t ncclCommInitRank(ncclComm_t *comm, int size, ncclUniqueId id, int rank)
{
    NCCL_TRY(nccl_check_pointer(comm, __func__, "comm"));
    creation *work = calloc(1, sizeof *work);
    *comm = work ? nccl_comm_allocate() : NULL;
    if (!*comm) {
        free(work);
        return nccl_fail_memory(__func__);
    }
    (*comm)->rank = rank;
    (*comm)->size = size;
    (*comm)->device = current_device();
    work->task = (nccl_task){.kind = NCCL_TASK_MEETS, .comm = *comm, .run = create, .finish = free_task};
    memcpy(&work->id, &id, sizeof id);
    return nccl_task_submit(&work->task);
}
NCCL_EXPORT(ncclCommInitRank);

ncclResult_t ncclCommDestroy(ncclComm_t comm)
{
    NCCL_TRY(nccl_comm_check_ready(comm, __func__));
    const ncclResult_t result = nccl_from_core(__func__, covey_comm_close(comm->core));
    nccl_comm_free(comm);
    return result;
}
NCCL_EXPORT(ncclCommDestroy);
