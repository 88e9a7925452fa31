#include "comm.h"

#include <stdlib.h>
#include <time.h>

ncclComm_t nccl_comm_allocate(void)
{
    ncclComm_t comm = calloc(1, sizeof *comm);
    if (comm) {
        comm->magic = NCCL_COMM_MAGIC;
        comm->is_blocking = true;
        comm->options = (covey_options)COVEY_OPTIONS_INIT;
        comm->options.memory = COVEY_MEMORY_GPU;
    }
    return comm;
}

void nccl_comm_free(ncclComm_t comm)
{
    *(volatile uint64_t *)&comm->magic = 0; /* so that a later use is likely to be refused */
    free(comm->life);
    covey_kernel_free(comm->divider);
    free(comm->ops);
    free(comm);
}

ncclResult_t nccl_comm_check(ncclComm_t comm, const char *function)
{
    NCCL_TRY(nccl_check_pointer(comm, function, "comm"));
    if (comm->magic != NCCL_COMM_MAGIC) {
        return nccl_fail(ncclInvalidArgument, "%s: %p is no communicator, or has been destroyed", function,
                         (void *)comm);
    }
    return ncclSuccess;
}

ncclResult_t nccl_comm_refuse(ncclComm_t comm, const char *function)
{
    NCCL_TRY(nccl_comm_check(comm, function));
    const ncclResult_t state = nccl_comm_state(comm);
    if (state != ncclSuccess && state != ncclInProgress) {
        return state; /* the last error has the cause */
    }
    return nccl_fail(ncclInvalidArgument, "%s: the communicator is not ready; %s", function,
                     comm->is_blocking ? "end the group that creates it first"
                                       : "poll ncclCommGetAsyncError until it no longer gives ncclInProgress");
}

void nccl_comm_await_return(ncclComm_t comm)
{
    while (comm->users & NCCL_COMM_BORROWED) {
        nanosleep(&(struct timespec){.tv_nsec = 20000}, NULL);
    }
}
