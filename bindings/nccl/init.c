/* Unique ids, and the communicators that are made from them. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "config.h"
#include "group.h"
#include "life.h"
#include "settings.h"
#include "surroundings.h"

/* An id is one of the core's, or this and the text of NCCL_COMM_ID. */
#define ADDRESS_MARK "covey-at"
#define MARK_BYTES (sizeof ADDRESS_MARK - 1)

_Static_assert(sizeof(ncclUniqueId) == sizeof(covey_unique_id), "either holds the other");

typedef struct creation {
    nccl_birth birth;
    ncclUniqueId id;
    bool has_spare;
    ncclUniqueId spare; /* an id that is not needed, and that this rank is to use up */
} creation;

static ncclResult_t make_address_id(const char *function, const char *address, ncclUniqueId *id)
{
    const char *colon = strrchr(address, ':');
    char *end = NULL;
    const long port = colon && colon != address ? strtol(colon + 1, &end, 10) : 0;
    if (port < 1 || port > UINT16_MAX || *end != '\0' || strlen(address) >= sizeof *id - MARK_BYTES) {
        return nccl_fail(ncclInvalidArgument,
                         "%s: NCCL_COMM_ID=%.300s is not valid; expected host:port or [ipv6]:port, in under %zu bytes",
                         function, address, sizeof *id - MARK_BYTES);
    }
    memset(id, 0, sizeof *id);
    snprintf(id->internal, sizeof id->internal, ADDRESS_MARK "%s", address);
    return ncclSuccess;
}

ncclResult_t nccl_life_make_id(const char *function, ncclUniqueId *id)
{
    NCCL_TRY(nccl_surroundings_prepare(function));
    NCCL_TRY(nccl_settings_begin(NULL));
    const covey_status status = covey_unique_id_create_brokered((covey_unique_id *)id);
    nccl_settings_end();
    return nccl_from_core(function, status);
}

ncclResult_t ncclGetUniqueId(ncclUniqueId *id)
{
    NCCL_TRY(nccl_check_pointer(id, __func__, "uniqueId"));
    const char *address = nccl_variable("NCCL_COMM_ID");
    return address ? make_address_id(__func__, address, id) : nccl_life_make_id(__func__, id);
}
NCCL_EXPORT(ncclGetUniqueId);

static bool is_address(const ncclUniqueId *id)
{
    return memcmp(id->internal, ADDRESS_MARK, MARK_BYTES) == 0 && id->internal[sizeof *id - 1] == '\0';
}

ncclResult_t nccl_life_meet(ncclComm_t comm, const char *function, const ncclUniqueId *id)
{
    comm->hash = nccl_life_mix(0, id, sizeof *id);
    NCCL_TRY(nccl_settings_begin(comm->config.netName));
    const covey_config config = nccl_config_for_core(comm);
    covey_comm *core = NULL;
    const covey_status status =
        is_address(id) ? covey_comm_connect(id->internal + MARK_BYTES, comm->rank, comm->size, &config, &core)
                       : covey_comm_create((const covey_unique_id *)id, comm->rank, comm->size, &config, &core);
    nccl_settings_end();
    return nccl_life_open(comm, function, status, core);
}

/* The maker of an id listens until a creation has used it. */
static void use_up(ncclComm_t comm, const ncclUniqueId *id)
{
    if (!is_address(id) && nccl_settings_begin(comm->config.netName) == ncclSuccess) {
        covey_config config = nccl_config_for_core(comm);
        config.device = COVEY_DEVICE_AUTO;
        config.connect_timeout = 1;
        config.flags = 0; /* so that a tuner does not hear of it */
        covey_comm *alone = NULL;
        covey_comm_create((const covey_unique_id *)id, 0, 1, &config, &alone);
        covey_comm_close(alone);
        nccl_settings_end();
    }
}

static ncclResult_t create(nccl_task *task)
{
    const creation *work = (const creation *)task;
    if (work->has_spare) {
        use_up(task->comm, &work->spare);
    }
    return nccl_life_meet(task->comm, work->birth.function, &work->id);
}

/* A handle whose creation failed keeps the error, until the program aborts or destroys it. */
static void finish(nccl_task *task)
{
    nccl_birth *birth = (nccl_birth *)task;
    birth->made->failure = task->result;
    if (birth->parent) {
        nccl_comm_leave(birth->parent);
    }
    nccl_comm_leave(birth->made);
    free(birth);
}

ncclResult_t nccl_life_submit(nccl_birth *birth, ncclResult_t (*run)(nccl_task *task))
{
    birth->task = (nccl_task){.kind = NCCL_TASK_MEETS, .comm = birth->made, .run = run, .finish = finish};
    if (birth->parent) {
        nccl_comm_enter(birth->parent);
    }
    nccl_comm_enter(birth->made);
    __atomic_store_n(birth->place, birth->made, __ATOMIC_RELEASE); /* another thread may take it, to abort */
    return nccl_task_submit(&birth->task);
}

/* On success the caller has the creation. With COVEY_DEVICE_AUTO it takes the current device. */
static ncclResult_t plan(const char *function, ncclComm_t *comm, int size, int rank, int device,
                         const ncclConfig_t *config, creation **planned)
{
    NCCL_TRY(nccl_check_pointer(comm, function, "comm"));
    __atomic_store_n(comm, NULL, __ATOMIC_RELAXED);
    if (rank < 0 || rank >= size) {
        nccl_fail(ncclInvalidArgument, "%s: the rank is %d and nranks is %d; pass a rank from 0 to nranks - 1",
                  function, rank, size);
        return ncclInvalidArgument;
    }
    ncclComm_t made = NULL;
    NCCL_TRY(nccl_life_begin(function, config, NULL, &made));
    made->rank = rank;
    made->size = size;
    made->device = device;
    const ncclResult_t result =
        device == COVEY_DEVICE_AUTO ? nccl_from_core(function, covey_gpu_current(&made->device)) : ncclSuccess;
    *planned = result == ncclSuccess ? calloc(1, sizeof **planned) : NULL;
    if (!*planned) {
        nccl_life_end(made);
        NCCL_TRY(result);
        nccl_fail_memory(function);
        return ncclSystemError;
    }
    (*planned)->birth = (nccl_birth){.function = function, .made = made, .place = comm};
    return ncclSuccess;
}

ncclResult_t nccl_life_join(const char *function, ncclComm_t *comm, int size, int rank, const ncclUniqueId *id,
                            const ncclConfig_t *config)
{
    creation *work = NULL;
    NCCL_TRY(plan(function, comm, size, rank, COVEY_DEVICE_AUTO, config, &work));
    work->id = *id;
    return nccl_life_submit(&work->birth, create);
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t *comm, int size, ncclUniqueId id, int rank, ncclConfig_t *config)
{
    return nccl_group_note(nccl_life_join(__func__, comm, size, rank, &id, config));
}
NCCL_EXPORT(ncclCommInitRankConfig);

/* Outside a group it blocks whatever NCCL_COMM_BLOCKING says, and leaves no handle if it fails. */
ncclResult_t ncclCommInitRank(ncclComm_t *comm, int size, ncclUniqueId id, int rank)
{
    if (nccl_group_is_open()) {
        return nccl_group_note(nccl_life_join(__func__, comm, size, rank, &id, NULL));
    }
    creation *work = NULL;
    NCCL_TRY(plan(__func__, comm, size, rank, COVEY_DEVICE_AUTO, NULL, &work));
    ncclComm_t made = work->birth.made;
    free(work);
    nccl_comm_enter(made);
    __atomic_store_n(comm, made, __ATOMIC_RELEASE);
    const ncclResult_t result = nccl_life_meet(made, __func__, &id);
    const bool is_discarded = result != ncclSuccess && !atomic_exchange(&made->life->is_ending, true);
    nccl_comm_leave(made);
    if (is_discarded) {
        *comm = NULL;
        nccl_life_end(made);
    }
    return result;
}
NCCL_EXPORT(ncclCommInitRank);

/* One id serves any number of ranks. */
static ncclResult_t join_by_ids(const char *function, ncclComm_t *comm, int size, int rank, int id_count,
                                const ncclUniqueId *ids, const ncclConfig_t *config)
{
    if (id_count < 1 || id_count > size) {
        return nccl_fail(ncclInvalidArgument, "%s: nId is %d; pass from 1 to nranks, which is %d", function, id_count,
                         size);
    }
    NCCL_TRY(nccl_check_pointer(ids, function, "commIds"));
    creation *work = NULL;
    NCCL_TRY(plan(function, comm, size, rank, COVEY_DEVICE_AUTO, config, &work));
    work->id = ids[0];
    work->has_spare = rank < id_count && memcmp(&ids[rank], &ids[0], sizeof *ids) != 0;
    if (work->has_spare) {
        work->spare = ids[rank];
    }
    return nccl_life_submit(&work->birth, create);
}

ncclResult_t ncclCommInitRankScalable(ncclComm_t *comm, int size, int rank, int id_count, ncclUniqueId *ids,
                                      ncclConfig_t *config)
{
    return nccl_group_note(join_by_ids(__func__, comm, size, rank, id_count, ids, config));
}
NCCL_EXPORT(ncclCommInitRankScalable);

static ncclResult_t check_devices(const char *function, int size, const int *devices)
{
    if (size < 0) {
        return nccl_fail(ncclInvalidArgument, "%s: ndev is %d; pass how many communicators to make", function, size);
    }
    int count = 0;
    NCCL_TRY(nccl_from_core(function, covey_gpu_count(&count)));
    for (int rank = 0; rank < size; rank++) {
        const int device = devices ? devices[rank] : rank;
        if (device < 0 || device >= count) {
            return nccl_fail(devices ? ncclInvalidArgument : ncclUnhandledCudaError,
                             "%s: there is no GPU %d for rank %d: this process sees %d, numbered from 0", function,
                             device, rank, count);
        }
    }
    return ncclSuccess;
}

static ncclResult_t submit_all(const char *function, ncclComm_t *comms, int size, const int *devices)
{
    covey_unique_id id;
    NCCL_TRY(nccl_from_core(function, covey_unique_id_create_local(&id)));
    for (int rank = 0; rank < size; rank++) {
        creation *work = NULL;
        NCCL_TRY(plan(function, &comms[rank], size, rank, devices ? devices[rank] : rank, NULL, &work));
        memcpy(&work->id, &id, sizeof id);
        NCCL_TRY(nccl_life_submit(&work->birth, create));
    }
    return ncclSuccess;
}

ncclResult_t ncclCommInitAll(ncclComm_t *comms, int size, const int *devices)
{
    NCCL_TRY(nccl_check_pointer(comms, __func__, "comms"));
    NCCL_TRY(check_devices(__func__, size, devices));
    memset((void *)comms, 0, (size_t)size * sizeof(ncclComm_t));
    ncclGroupStart();
    const ncclResult_t submitted = nccl_group_note(submit_all(__func__, comms, size, devices));
    const ncclResult_t ended = ncclGroupEnd();
    for (int rank = 0; ended != ncclSuccess && ended != ncclInProgress && rank < size && comms[rank]; rank++) {
        nccl_life_end(comms[rank]);
        comms[rank] = NULL;
    }
    return submitted == ncclSuccess ? ended : submitted;
}
NCCL_EXPORT(ncclCommInitAll);
