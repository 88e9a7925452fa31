#include "life.h"

#include <stdlib.h>
#include <string.h>

#include "closer.h"
#include "config.h"
#include "log.h"
#include "memory.h"
#include "one_sided.h"
#include "profiler.h"
#include "settings.h"
#include "surroundings.h"
#include "tuner.h"

static size_t bytes_of(const char *text)
{
    return text ? strlen(text) + 1 : 0;
}

ncclResult_t nccl_life_begin(const char *function, const ncclConfig_t *given, ncclComm_t parent, ncclComm_t *made)
{
    NCCL_TRY(nccl_surroundings_prepare(function));
    nccl_tuner_load();
    ncclConfig_t config;
    NCCL_TRY(nccl_config_read(!given && parent ? &parent->config : given, function, &config));
    nccl_settings_override(&config);
    const size_t name_bytes = bytes_of(config.commName);
    const size_t net_bytes = bytes_of(config.netName);
    struct nccl_life *life = calloc(1, sizeof *life + name_bytes + net_bytes);
    ncclComm_t comm = life ? nccl_comm_allocate() : NULL;
    if (!comm) {
        free(life);
        nccl_fail_memory(function);
        return ncclSystemError;
    }
    config.commName = config.commName ? memcpy(life->names, config.commName, name_bytes) : NULL;
    config.netName = config.netName ? memcpy(life->names + name_bytes, config.netName, net_bytes) : NULL;
    comm->life = life;
    comm->config = config;
    comm->is_blocking = config.blocking != 0;
    comm->device = parent ? parent->device : 0;
    if (config.CTAPolicy != NCCL_CONFIG_UNDEF_INT && config.CTAPolicy & NCCL_CTA_POLICY_ZERO) {
        comm->options.flags |= COVEY_CALL_COPY_ENGINE;
    }
    *made = comm;
    return ncclSuccess;
}

ncclResult_t nccl_life_open(ncclComm_t comm, const char *function, covey_status status, covey_comm *core)
{
    NCCL_TRY(nccl_from_core(function, status));
    comm->rank = covey_comm_rank(core);
    comm->size = covey_comm_size(core);
    comm->core = core;
    nccl_closer_add(comm);
    nccl_profiler_open(comm);
    nccl_log(NCCL_LOG_INFO, NCCL_LOG_INIT, "%s comm %p rank %d nranks %d cudaDev %d commId 0x%llx - Init COMPLETE",
             function, (void *)comm, comm->rank, comm->size, comm->device, (unsigned long long)comm->hash);
    NCCL_TRY(nccl_signals_create_eagerly(comm, function));
    return ncclSuccess;
}

covey_status nccl_life_end(ncclComm_t comm)
{
    nccl_closer_remove(comm);
    nccl_comm_enter(comm); /* for good, so that nobody borrows it */
    covey_comm_close(comm->life->copy);
    const covey_status status = covey_comm_close(comm->core);
    nccl_profiler_close(comm);
    nccl_memory_free(comm);
    nccl_comm_free(comm);
    return status;
}

static bool is_overdue(ncclComm_t comm)
{
    const uint64_t ends_at = comm->life->ends_at;
    return ends_at != 0 && nccl_now() >= ends_at;
}

int nccl_life_is_interrupted(void *comm)
{
    return is_overdue(comm) || nccl_task_is_cancelled(is_overdue);
}

/* FNV-1a */
uint64_t nccl_life_mix(uint64_t hash, const void *bytes, size_t count)
{
    hash ^= UINT64_C(0xcbf29ce484222325);
    for (size_t index = 0; index < count; index++) {
        hash = (hash ^ ((const uint8_t *)bytes)[index]) * UINT64_C(0x100000001b3);
    }
    return hash;
}

/* Programs call it in a tight loop, so it takes no lock until something has failed. */
ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t *state)
{
    NCCL_TRY(nccl_comm_check(comm, __func__));
    NCCL_TRY(nccl_check_pointer(state, __func__, "asyncError"));
    *state = nccl_comm_state(comm);
    if (*state != ncclSuccess) {
        return ncclSuccess;
    }
    covey_comm *core = comm->core;
    const covey_status status = core ? covey_comm_check(core) : COVEY_IN_PROGRESS;
    if (status == COVEY_OK || comm->is_stopped) {
        return ncclSuccess;
    }
    /* For a rank that did not ask for it, a revocation is another rank's doing, and no misuse. */
    *state = status == COVEY_ERROR_REVOKED ? ncclRemoteError : nccl_result_of(status);
    if (core && !comm->life->has_told) {
        nccl_fail(*state, "%s", covey_error_message());
        comm->life->has_told = true;
    }
    return ncclSuccess;
}
NCCL_EXPORT(ncclCommGetAsyncError);

static ncclResult_t check_query(ncclComm_t comm, const char *function, const int *place)
{
    NCCL_TRY(nccl_comm_check_ready(comm, function));
    return nccl_check_pointer(place, function, "the place for the result");
}

ncclResult_t ncclCommCount(ncclComm_t comm, int *size)
{
    NCCL_TRY(check_query(comm, __func__, size));
    *size = comm->size;
    return ncclSuccess;
}
NCCL_EXPORT(ncclCommCount);

ncclResult_t ncclCommCuDevice(ncclComm_t comm, int *device)
{
    NCCL_TRY(check_query(comm, __func__, device));
    *device = comm->device;
    return ncclSuccess;
}
NCCL_EXPORT(ncclCommCuDevice);

ncclResult_t ncclCommUserRank(ncclComm_t comm, int *rank)
{
    NCCL_TRY(check_query(comm, __func__, rank));
    *rank = comm->rank;
    return ncclSuccess;
}
NCCL_EXPORT(ncclCommUserRank);
