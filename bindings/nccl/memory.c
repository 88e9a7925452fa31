#include "memory.h"

#include <stdlib.h>
#include <time.h>

#include "group.h"
#include "variables.h"

/* The program may free memory as soon as it is deregistered, and CUDA wants the peers to have unmapped it by then.
 * Their helper threads take milliseconds for that, unless their GPU waits for this rank. */
#define PATIENCE 0.25
#define BORROW_TRIES 50 /* a millisecond apart */

ncclResult_t ncclMemAlloc(void **memory, size_t bytes)
{
    NCCL_TRY(nccl_check_pointer(memory, __func__, "ptr"));
    *memory = NULL;
    if (bytes == 0) {
        return ncclSuccess;
    }
    int device = 0;
    NCCL_TRY(nccl_from_core(__func__, covey_gpu_current(&device)));
    const covey_status status = covey_memory_allocate(device, bytes, memory);
    if (status == COVEY_ERROR_MEMORY) { /* NCCL passes the driver's refusal on */
        return nccl_fail(ncclUnhandledCudaError, "%s: out of memory: %s", __func__, covey_error_message());
    }
    return nccl_from_core(__func__, status);
}
NCCL_EXPORT(ncclMemAlloc);

ncclResult_t ncclMemFree(void *memory)
{
    if (covey_memory_free(memory) != COVEY_OK) {
        return nccl_fail(ncclInvalidArgument, "%s: %p did not come from ncclMemAlloc, or has been freed already",
                         __func__, memory);
    }
    return ncclSuccess;
}
NCCL_EXPORT(ncclMemFree);

int nccl_memory_variable(const char *name, int otherwise)
{
    const int64_t value = nccl_variable_value(name);
    return value < 0 || value > INT_MAX ? otherwise : (int)value;
}

nccl_memory *nccl_memory_of(ncclComm_t comm)
{
    nccl_memory *memory = comm->memory;
    if (memory) {
        return memory;
    }
    nccl_memory *made = calloc(1, sizeof *made);
    if (!made) {
        return NULL;
    }
    pthread_mutex_init(&made->lock, NULL);
    if (atomic_compare_exchange_strong(&comm->memory, &memory, made)) {
        return made;
    }
    pthread_mutex_destroy(&made->lock);
    free(made);
    return memory;
}

void nccl_memory_free(ncclComm_t comm)
{
    nccl_memory *memory = comm->memory;
    if (!memory) {
        return;
    }
    for (nccl_chore *chore = memory->first_chore, *next; chore; chore = next) {
        next = chore->next;
        chore->drop(chore);
    }
    nccl_buffers_drop(memory);
    nccl_windows_drop(comm);
    pthread_mutex_destroy(&memory->lock);
    free(memory->signal_windows);
    free(memory);
    comm->memory = NULL;
}

void nccl_chore_queue(nccl_memory *memory, nccl_chore *chore)
{
    if (!chore->is_queued) {
        chore->is_queued = true;
        chore->next = NULL;
        *(memory->first_chore ? &memory->last_chore->next : &memory->first_chore) = chore;
        memory->last_chore = chore;
        memory->has_chores = true;
    }
}

void nccl_chores_do(ncclComm_t comm, const nccl_chore *urgent)
{
    /* After a failure the peers keep their mappings anyway, so closing does the rest. */
    if (covey_comm_check(comm->core) != COVEY_OK) {
        return;
    }
    nccl_memory *memory = comm->memory;
    pthread_mutex_lock(&memory->lock);
    nccl_chore *chore = memory->first_chore;
    memory->first_chore = NULL;
    memory->has_chores = false;
    for (nccl_chore *next; chore; chore = next) {
        next = chore->next;
        chore->is_queued = false;
        if (!chore->attempt(chore, comm, chore == urgent ? PATIENCE : 0)) {
            nccl_chore_queue(memory, chore);
        }
    }
    pthread_mutex_unlock(&memory->lock);
}

void nccl_chores_try(ncclComm_t comm, const nccl_chore *urgent)
{
    /* In a group it is likely to be this thread that has entered. */
    int tries = urgent && !nccl_group_is_open() ? BORROW_TRIES : 1;
    while (!nccl_comm_borrow(comm)) {
        if (--tries == 0) {
            return;
        }
        nanosleep(&(struct timespec){.tv_nsec = 1000000}, NULL);
    }
    if (comm->core && nccl_comm_state(comm) == ncclSuccess) {
        nccl_chores_do(comm, urgent);
    }
    nccl_comm_return(comm);
}
