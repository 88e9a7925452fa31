/* Registered buffers. Registering only ever saves copies, so memory that the core will not take is no error. */
#include <stdlib.h>

#include "log.h"
#include "memory.h"

typedef struct nccl_buffer {
    nccl_chore chore;
    struct nccl_buffer *next;
    void *memory;
    size_t bytes;
    int registrations;  /* at 0 it has left the list, and belongs to its chore */
    covey_buffer *core; /* only chores touch it */
} nccl_buffer;

static bool share(nccl_buffer *buffer, ncclComm_t comm)
{
    covey_status status =
        buffer->core ? COVEY_OK : covey_buffer_offer(comm->core, buffer->memory, buffer->bytes, &buffer->core);
    if (status == COVEY_OK) {
        status = covey_buffer_settle(buffer->core, 0);
    }
    if (status == COVEY_IN_PROGRESS || status == COVEY_ERROR_STATE) { /* the latter while it is suspended */
        return false;
    }
    nccl_log(NCCL_LOG_INFO, NCCL_LOG_REG, "rank %d: %zu bytes at %p are registered, and %s%s", comm->rank,
             buffer->bytes, buffer->memory, covey_buffer_is_shared(buffer->core) ? "shared" : "staged. ",
             status != COVEY_OK ? covey_error_message() : "");
    return true;
}

static bool attempt(nccl_chore *chore, ncclComm_t comm, double patience)
{
    nccl_buffer *buffer = (nccl_buffer *)chore;
    nccl_memory *memory = comm->memory;
    const bool is_wanted = buffer->registrations > 0;
    pthread_mutex_unlock(&memory->lock);
    const bool is_done =
        is_wanted ? share(buffer, comm) : covey_buffer_withdraw(buffer->core, patience) != COVEY_IN_PROGRESS;
    pthread_mutex_lock(&memory->lock);
    if (is_done && !is_wanted) {
        free(buffer);
    }
    return is_done;
}

static void drop(nccl_chore *chore)
{
    if (((nccl_buffer *)chore)->registrations == 0) {
        free(chore);
    }
}

void nccl_buffers_drop(nccl_memory *memory)
{
    for (nccl_buffer *buffer = memory->buffers, *next; buffer; buffer = next) {
        next = buffer->next;
        free(buffer);
    }
}

/* With the lock held. NULL for want of memory. */
static nccl_buffer *find_or_add(nccl_memory *memory, void *start, size_t bytes)
{
    nccl_buffer *buffer = memory->buffers;
    while (buffer && (buffer->memory != start || buffer->bytes != bytes)) {
        buffer = buffer->next;
    }
    if (buffer) {
        buffer->registrations++;
        return buffer;
    }
    buffer = malloc(sizeof *buffer);
    if (buffer) {
        *buffer = (nccl_buffer){{.attempt = attempt, .drop = drop}, memory->buffers, start, bytes, 1, NULL};
        memory->buffers = buffer;
        nccl_chore_queue(memory, &buffer->chore);
    }
    return buffer;
}

ncclResult_t ncclCommRegister(ncclComm_t comm, void *memory, size_t bytes, void **handle)
{
    NCCL_TRY(nccl_comm_check(comm, __func__));
    NCCL_TRY(nccl_check_pointer(handle, __func__, "handle"));
    *handle = NULL;
    NCCL_TRY(bytes > 0 ? nccl_check_pointer(memory, __func__, "buff") : ncclSuccess);
    if (nccl_memory_variable("NCCL_LOCAL_REGISTER", 1) == 0) {
        return ncclSuccess;
    }
    nccl_memory *state = nccl_memory_of(comm);
    if (state) {
        pthread_mutex_lock(&state->lock);
        *handle = find_or_add(state, memory, bytes);
        pthread_mutex_unlock(&state->lock);
    }
    if (!*handle) {
        return nccl_fail_memory(__func__);
    }
    nccl_chores_try(comm, NULL);
    return ncclSuccess;
}
NCCL_EXPORT(ncclCommRegister);

/* Returns how many registrations are left, or -1 if it is no handle. */
static int release(nccl_memory *memory, nccl_buffer *buffer)
{
    pthread_mutex_lock(&memory->lock);
    nccl_buffer **link = &memory->buffers;
    while (*link && *link != buffer) {
        link = &(*link)->next;
    }
    const int left = *link ? --buffer->registrations : -1;
    if (left == 0) {
        *link = buffer->next;
        nccl_chore_queue(memory, &buffer->chore);
    }
    pthread_mutex_unlock(&memory->lock);
    return left;
}

ncclResult_t ncclCommDeregister(ncclComm_t comm, void *handle)
{
    NCCL_TRY(nccl_comm_check(comm, __func__));
    if (!handle) {
        return ncclSuccess;
    }
    const int left = comm->memory ? release(comm->memory, handle) : -1;
    if (left < 0) {
        return nccl_fail(ncclInvalidUsage, "%s: %p is no registration of this communicator, or has been deregistered",
                         __func__, handle);
    }
    if (left == 0) {
        nccl_chores_try(comm, handle);
    }
    return ncclSuccess;
}
NCCL_EXPORT(ncclCommDeregister);
