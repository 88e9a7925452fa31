/* Splitting, shrinking and growing. Each leaves the parent as it was, and works on one that has been revoked. */
#include <stdlib.h>
#include <string.h>

#include "config.h"
#include "group.h"
#include "life.h"

typedef struct division {
    nccl_birth birth;
    int color, key;
    int excluded_count; /* 0 for a split */
    int excluded[];
} division;

/* What each member of a grow tells the others. */
typedef struct invitation {
    int32_t size, has_id;
    ncclUniqueId id;
} invitation;

typedef struct growth {
    nccl_birth birth;
    invitation own;
} growth;

typedef covey_status (*collective)(covey_comm *core, void *context);

/* A revoked core takes no collective, but can still give a copy of itself that does. A rank that was idle has not
 * revoked its core, and only the first try tells it whether a peer has. No rank can finish that try in that case. */
static covey_status run_on_parent(ncclComm_t parent, collective run, void *context)
{
    covey_status status = run(parent->core, context);
    const bool is_revoked = status == COVEY_ERROR_REVOKED ||
                            (status != COVEY_OK && parent->is_stopped && covey_comm_check(parent->core) != COVEY_OK);
    if (!is_revoked || nccl_life_is_interrupted(parent)) {
        return status;
    }
    /* The copy ends with the parent. Closing it now could wait for a call that a peer in this process has already made
     * on the result, and that waits for this thread. */
    covey_comm **copy = &parent->life->copy;
    status = *copy ? COVEY_OK : covey_comm_shrink(parent->core, NULL, 0, COVEY_SHRINK_KEEP, NULL, copy);
    status = status == COVEY_OK ? run(*copy, context) : status;
    if (status != COVEY_OK && *copy && covey_comm_check(*copy) != COVEY_OK) {
        covey_comm_close(*copy);
        *copy = NULL;
    }
    return status;
}

/* ---- Splitting and shrinking ---- */

typedef struct splitting {
    const division *work;
    covey_config config;
    covey_comm *child;
} splitting;

static covey_status split_core(covey_comm *core, void *context)
{
    splitting *self = context;
    ncclComm_t parent = self->work->birth.parent;
    covey_config config = self->config;
    config.flags |=
        core == parent->core && !parent->is_revoked && parent->config.splitShare == 1 ? COVEY_CONFIG_SHARE : 0;
    return covey_comm_split(core, self->work->color, self->work->key, &config, &self->child);
}

static ncclResult_t split(nccl_task *task)
{
    const division *work = (const division *)task;
    ncclComm_t made = work->birth.made;
    const uint64_t facts[] = {++task->comm->life->splits, (uint64_t)work->color};
    splitting self = {.work = work, .config = made ? nccl_config_for_core(made) : (covey_config)COVEY_CONFIG_INIT};
    const covey_status status = run_on_parent(task->comm, split_core, &self);
    if (!made) {
        return nccl_from_core(work->birth.function, status);
    }
    made->hash = nccl_life_mix(task->comm->hash, facts, sizeof facts);
    return nccl_life_open(made, work->birth.function, status, self.child);
}

static ncclResult_t shrink(nccl_task *task)
{
    const division *work = (const division *)task;
    ncclComm_t made = work->birth.made;
    const covey_config config = nccl_config_for_core(made);
    covey_comm *child = NULL;
    const covey_status status =
        covey_comm_shrink(task->comm->core, work->excluded, work->excluded_count, COVEY_SHRINK_KEEP, &config, &child);
    made->hash = nccl_life_mix(task->comm->hash, work->excluded, (size_t)work->excluded_count * sizeof(int));
    return nccl_life_open(made, work->birth.function, status, child);
}

/* Programs take the handle's arrival for the sign that the child is ready. */
static void finish_division(nccl_task *task)
{
    nccl_birth *birth = (nccl_birth *)task;
    if (birth->made && task->result == ncclSuccess) {
        __atomic_store_n(birth->place, birth->made, __ATOMIC_RELEASE);
    } else if (birth->made) {
        birth->made->life->ends_at = nccl_now();
        nccl_life_end(birth->made);
    }
    nccl_comm_leave(birth->parent);
    free(birth);
}

/* Takes the division. NCCL gives ncclSuccess for one that goes on in the background. */
static ncclResult_t submit_division(division *work, const ncclConfig_t *config, ncclResult_t (*run)(nccl_task *task))
{
    nccl_birth *birth = &work->birth;
    *birth->place = NULL;
    ncclResult_t result = work->color == NCCL_SPLIT_NOCOLOR
                              ? ncclSuccess
                              : nccl_life_begin(birth->function, config, birth->parent, &birth->made);
    if (result != ncclSuccess) {
        free(work);
        return result;
    }
    birth->task = (nccl_task){.kind = NCCL_TASK_MEETS, .comm = birth->parent, .run = run, .finish = finish_division};
    nccl_comm_enter(birth->parent);
    result = nccl_task_submit(&birth->task);
    return result == ncclInProgress ? ncclSuccess : result;
}

static ncclResult_t start_split(const char *function, ncclComm_t comm, int color, int key, ncclComm_t *child,
                                const ncclConfig_t *config)
{
    NCCL_TRY(nccl_comm_check_ready(comm, function));
    NCCL_TRY(nccl_check_pointer(child, function, "newcomm"));
    if (color < NCCL_SPLIT_NOCOLOR) {
        return nccl_fail(ncclInvalidArgument, "%s: color is %d; pass 0 or more, or NCCL_SPLIT_NOCOLOR", function,
                         color);
    }
    division *work = malloc(sizeof *work);
    if (!work) {
        return nccl_fail_memory(function);
    }
    *work = (division){.birth = {.function = function, .parent = comm, .place = child}, .color = color, .key = key};
    return submit_division(work, config, split);
}

ncclResult_t ncclCommSplit(ncclComm_t comm, int color, int key, ncclComm_t *child, ncclConfig_t *config)
{
    return nccl_group_note(start_split(__func__, comm, color, key, child, config));
}
NCCL_EXPORT(ncclCommSplit);

static ncclResult_t check_list(const char *function, ncclComm_t comm, const int *excluded, int count)
{
    NCCL_TRY(nccl_check_pointer(excluded, function, "excludeRanksList"));
    if (count < 1) {
        return nccl_fail(ncclInvalidArgument, "%s: excludeRanksCount is %d; list at least one rank, or split", function,
                         count);
    }
    for (int index = 0; index < count; index++) {
        if (excluded[index] == comm->rank) {
            return nccl_fail(ncclInvalidArgument, "%s: rank %d is on the list, and so must not make the call", function,
                             comm->rank);
        }
        if (excluded[index] < 0 || excluded[index] >= comm->size) {
            return nccl_fail(ncclInvalidArgument, "%s: the list has rank %d, which is outside 0 to %d", function,
                             excluded[index], comm->size - 1);
        }
    }
    return ncclSuccess;
}

static int compare_ranks(const void *left, const void *right)
{
    return *(const int *)left - *(const int *)right;
}

static ncclResult_t start_shrink(const char *function, ncclComm_t comm, const int *excluded, int count,
                                 ncclComm_t *child, const ncclConfig_t *config, int flags)
{
    NCCL_TRY(nccl_comm_check(comm, function));
    NCCL_TRY(nccl_check_pointer(child, function, "newcomm"));
    NCCL_TRY(check_list(function, comm, excluded, count));
    if (flags & NCCL_SHRINK_ABORT) {
        nccl_life_stop(comm);
    }
    NCCL_TRY(nccl_comm_check_ready(comm, function));
    division *work = malloc(sizeof *work + (size_t)count * sizeof(int));
    if (!work) {
        return nccl_fail_memory(function);
    }
    *work = (division){.birth = {.function = function, .parent = comm, .place = child}, .excluded_count = count};
    memcpy(work->excluded, excluded, (size_t)count * sizeof(int));
    qsort(work->excluded, (size_t)count, sizeof(int), compare_ranks);
    return submit_division(work, config, shrink);
}

ncclResult_t ncclCommShrink(ncclComm_t comm, int *excluded, int excluded_count, ncclComm_t *child, ncclConfig_t *config,
                            int flags)
{
    return nccl_group_note(start_shrink(__func__, comm, excluded, excluded_count, child, config, flags));
}
NCCL_EXPORT(ncclCommShrink);

/* ---- Growing: the members learn the id from the one that has it, and then all make an ordinary creation ---- */

ncclResult_t ncclCommGetUniqueId(ncclComm_t comm, ncclUniqueId *id)
{
    NCCL_TRY(nccl_comm_check_ready(comm, __func__));
    NCCL_TRY(nccl_check_pointer(id, __func__, "uniqueId"));
    NCCL_TRY(nccl_life_make_id(__func__, id));
    comm->life->grow_id = *id;
    comm->life->has_grow_id = true;
    return ncclSuccess;
}
NCCL_EXPORT(ncclCommGetUniqueId);

typedef struct gathering {
    const invitation *own;
    invitation *all;
} gathering;

static covey_status gather(covey_comm *core, void *context)
{
    const gathering *self = context;
    covey_options options = COVEY_OPTIONS_INIT;
    options.memory = COVEY_MEMORY_HOST;
    return covey_all_gather(core, self->own, self->all, sizeof *self->own, COVEY_UINT8, &options);
}

/* All members come to the same answer. */
static ncclResult_t choose_id(const char *function, const invitation *all, int count, ncclUniqueId *id)
{
    int holder = -1;
    for (int rank = 0; rank < count; rank++) {
        if (all[rank].size != all[0].size) {
            return nccl_fail(ncclInvalidUsage, "%s: rank 0 passed nRanks %d, and rank %d passed %d; pass the same",
                             function, all[0].size, rank, all[rank].size);
        }
        if (all[rank].has_id && holder >= 0 && memcmp(&all[rank].id, id, sizeof *id) != 0) {
            return nccl_fail(ncclInvalidUsage, "%s: ranks %d and %d have different ids; let one rank make the id",
                             function, holder, rank);
        }
        if (all[rank].has_id) {
            holder = rank;
            *id = all[rank].id;
        }
    }
    return holder >= 0 ? ncclSuccess
                       : nccl_fail(ncclInvalidUsage, "%s: no rank has an id; call ncclCommGetUniqueId on one of them",
                                   function);
}

static ncclResult_t grow(nccl_task *task)
{
    const growth *work = (const growth *)task;
    const char *function = work->birth.function;
    ncclComm_t parent = work->birth.parent;
    gathering self = {&work->own, calloc((size_t)parent->size, sizeof *self.all)};
    if (!self.all) {
        return nccl_fail_memory(function);
    }
    ncclUniqueId id;
    ncclResult_t result = nccl_from_core(function, run_on_parent(parent, gather, &self));
    result = result == ncclSuccess ? choose_id(function, self.all, parent->size, &id) : result;
    free(self.all);
    /* The wait for the newcomers must not hold up the parent's end. */
    ((nccl_birth *)task)->parent = NULL;
    nccl_comm_leave(parent);
    return result == ncclSuccess ? nccl_life_meet(task->comm, function, &id) : result;
}

static ncclResult_t start_grow(const char *function, ncclComm_t comm, int size, const ncclUniqueId *id, int rank,
                               ncclComm_t *child, const ncclConfig_t *config)
{
    NCCL_TRY(nccl_check_pointer(child, function, "newcomm"));
    if (!comm) {
        *child = NULL;
        NCCL_TRY(nccl_check_pointer(id, function, "the uniqueId of a new rank"));
        return nccl_life_join(function, child, size, rank, id, config);
    }
    NCCL_TRY(nccl_comm_check_ready(comm, function));
    if (size <= comm->size || rank != -1) {
        return nccl_fail(ncclInvalidArgument,
                         "%s: nRanks is %d and the rank is %d; a member passes more than its %d ranks, and -1",
                         function, size, rank, comm->size);
    }
    *child = NULL;
    ncclComm_t made = NULL;
    NCCL_TRY(nccl_life_begin(function, config, comm, &made));
    growth *work = calloc(1, sizeof *work);
    if (!work) {
        nccl_life_end(made);
        return nccl_fail_memory(function);
    }
    made->rank = comm->rank;
    made->size = size;
    work->birth = (nccl_birth){.function = function, .made = made, .parent = comm, .place = child};
    work->own = (invitation){size, id || comm->life->has_grow_id, id ? *id : comm->life->grow_id};
    comm->life->has_grow_id = false;
    return nccl_life_submit(&work->birth, grow);
}

ncclResult_t ncclCommGrow(ncclComm_t comm, int size, const ncclUniqueId *id, int rank, ncclComm_t *child,
                          ncclConfig_t *config)
{
    const ncclResult_t result = nccl_group_note(start_grow(__func__, comm, size, id, rank, child, config));
    return result == ncclInProgress ? ncclSuccess : result;
}
NCCL_EXPORT(ncclCommGrow);
