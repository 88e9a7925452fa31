/* Puts, signals and waits.
 *
 * NCCL's signals belong to the communicator, with one for each sender, context and index. Here they are those of empty
 * windows. A wait takes what it waited for off the signal again, on the stream, so the count lives on the GPU: a
 * captured wait replays, and mixes with eager ones. A put's kernel ends only when its data has arrived, so the signal
 * that follows it on the stream needs no flush.
 */
#include "one_sided.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "group.h"
#include "memory.h"
#include "task.h"
#include "types.h"
#include "window.h"

#define MOST_SIGNALS (1 << 20)

typedef struct put {
    nccl_task task;
    const char *function;
    cudaStream_t stream;
    int peer, signal;
    ncclWindow_t window; /* NULL for a bare signal */
    const void *input;
    size_t offset, bytes;
} put;

typedef struct waiting {
    nccl_task task;
    cudaStream_t stream;
    int count;
    struct awaited {
        int signal;
        uint64_t arrivals;
    } each[];
} waiting;

static int context_count(ncclComm_t comm)
{
    return ((const nccl_memory *)comm->memory)->context_count;
}

static int index_count(ncclComm_t comm)
{
    return ((const nccl_memory *)comm->memory)->index_count;
}

static int count_or_one(int configured)
{
    return configured == NCCL_CONFIG_UNDEF_INT ? 1 : configured;
}

static int configured_contexts(ncclComm_t comm)
{
    return nccl_memory_variable("NCCL_NUM_RMA_CTX", count_or_one(comm->config.numRmaCtx));
}

bool nccl_one_sided_is_enabled(ncclComm_t comm)
{
    return configured_contexts(comm) > 0 && count_or_one(comm->config.numRmaSig) > 0 && nccl_windows_are_enabled() &&
           nccl_memory_variable("NCCL_RMA_DISABLE", 0) == 0;
}

/* Ranks that differ would make different numbers of windows, or count on each other's signals. */
static ncclResult_t check_agreement(ncclComm_t comm, const covey_window *window, const char *function)
{
    for (int rank = 1; rank < comm->size; rank++) {
        if (strcmp(covey_window_label(window, rank), covey_window_label(window, 0)) != 0) {
            return nccl_fail(ncclInvalidUsage, "%s: rank 0 has %s, but rank %d has %s; give all ranks the same",
                             function, covey_window_label(window, 0), rank, covey_window_label(window, rank));
        }
    }
    return ncclSuccess;
}

ncclResult_t nccl_signals_create(ncclComm_t comm, const char *function)
{
    nccl_memory *memory = nccl_memory_of(comm);
    if (!memory) {
        return nccl_fail_memory(function);
    }
    if (memory->has_signals || !nccl_one_sided_is_enabled(comm)) {
        return ncclSuccess;
    }
    if (!memory->signal_windows) {
        memory->context_count = configured_contexts(comm);
        memory->index_count = count_or_one(comm->config.numRmaSig);
    }
    const int64_t each = (int64_t)context_count(comm) * index_count(comm);
    if (each > MOST_SIGNALS / comm->size) {
        return nccl_fail(ncclInvalidUsage, "%s: numRmaCtx times numRmaSig is %lld; with %d ranks keep it to %d",
                         function, (long long)each, comm->size, MOST_SIGNALS / comm->size);
    }
    const int count = ((int)each * comm->size - 1) / COVEY_WINDOW_SIGNALS + 1;
    if (!memory->signal_windows) {
        memory->signal_windows = calloc((size_t)count, sizeof(covey_window *));
    }
    if (!memory->signal_windows) {
        return nccl_fail_memory(function);
    }
    char label[64];
    (void)snprintf(label, sizeof label, "numRmaCtx %d and numRmaSig %d", context_count(comm), index_count(comm));
    covey_window_config config = COVEY_WINDOW_CONFIG_INIT;
    config.device = comm->device;
    config.label = label;
    for (int index = 0; index < count; index++) {
        covey_window **window = &memory->signal_windows[index];
        NCCL_TRY(*window ? ncclSuccess : nccl_from_core(function, covey_window_create(comm->core, &config, window)));
        NCCL_TRY(check_agreement(comm, *window, function));
    }
    memory->has_signals = true;
    return ncclSuccess;
}

ncclResult_t nccl_signals_create_eagerly(ncclComm_t comm, const char *function)
{
    if (nccl_memory_variable("NCCL_RMA_EAGER_INIT", comm->config.rmaEagerInit) != 1) {
        return ncclSuccess;
    }
    nccl_comm_enter(comm);
    const ncclResult_t result = nccl_signals_create(comm, function);
    nccl_comm_leave(comm);
    return result;
}

static ncclResult_t check_usable(ncclComm_t comm, const char *function)
{
    NCCL_TRY(nccl_comm_check_ready(comm, function));
    const nccl_memory *memory = comm->memory;
    if (memory && memory->has_signals) {
        return ncclSuccess;
    }
    if (!nccl_one_sided_is_enabled(comm)) {
        nccl_fail(ncclInvalidArgument,
                  "%s: one-sided calls are turned off; see numRmaCtx, numRmaSig, NCCL_NUM_RMA_CTX, "
                  "NCCL_RMA_DISABLE and NCCL_WIN_ENABLE",
                  function);
        return ncclInvalidArgument;
    }
    nccl_fail(ncclInvalidUsage,
              "%s: the communicator has no signals yet; register a window first, or create it with rmaEagerInit or "
              "NCCL_RMA_EAGER_INIT=1",
              function);
    return ncclInvalidUsage;
}

static ncclResult_t check_below(int value, int limit, const char *function, const char *name, const char *limit_name)
{
    if (value < 0 || value >= limit) {
        return nccl_fail(ncclInvalidArgument, "%s: %s is %d, but must be 0 to %d, as %s is %d", function, name, value,
                         limit - 1, limit_name, limit);
    }
    return ncclSuccess;
}

static ncclResult_t check_signal(ncclComm_t comm, const char *function, int peer, int index, int context)
{
    NCCL_TRY(check_below(peer, comm->size, function, "peer", "the number of ranks"));
    NCCL_TRY(check_below(index, index_count(comm), function, "sigIdx", "numRmaSig"));
    return check_below(context, context_count(comm), function, "ctx", "numRmaCtx");
}

static int signal_of(ncclComm_t comm, int sender, int index, int context)
{
    return (context * index_count(comm) + index) * comm->size + sender;
}

static covey_window *window_of(ncclComm_t comm, int signal)
{
    const nccl_memory *memory = comm->memory;
    return memory->signal_windows[signal / COVEY_WINDOW_SIGNALS];
}

static covey_status add(ncclComm_t comm, int peer, int signal, uint64_t value, const covey_options *options)
{
    return covey_window_signal(window_of(comm, signal), peer, signal % COVEY_WINDOW_SIGNALS, value, COVEY_SIGNAL_ADD,
                               options);
}

static covey_options options_of(ncclComm_t comm, cudaStream_t stream)
{
    covey_options options = comm->options;
    options.stream = stream;
    options.flags |= COVEY_CALL_IN_ORDER;
    return options;
}

static ncclResult_t issue_put(const put *work)
{
    ncclComm_t comm = work->task.comm;
    const covey_options options = options_of(comm, work->stream);
    if (work->window) {
        nccl_window_view view; /* it may have been deregistered since the call was grouped */
        NCCL_TRY(nccl_window_look_up(work->window, comm, work->function, &view));
        NCCL_TRY(nccl_from_core(
            work->function, covey_window_put(view.core, work->peer, work->offset, work->input, work->bytes, &options)));
    }
    return nccl_from_core(work->function, add(comm, work->peer, work->signal, 1, &options));
}

static ncclResult_t run_put(nccl_task *task)
{
    nccl_memory_catch_up(task->comm);
    return issue_put((put *)task);
}

static void leave(nccl_task *task)
{
    nccl_comm_leave(task->comm);
    free(task);
}

static ncclResult_t submit_put(ncclComm_t comm, const put *call, int index, int context, unsigned flags)
{
    NCCL_TRY(check_signal(comm, call->function, call->peer, index, context));
    if (flags != 0) {
        return nccl_fail(ncclInvalidArgument, "%s: the flags are %u; they are reserved, so pass 0", call->function,
                         flags);
    }
    put *work = malloc(sizeof *work);
    if (!work) {
        return nccl_fail_memory(call->function);
    }
    *work = *call;
    work->signal = signal_of(comm, comm->rank, index, context);
    /* A put that follows a wait in a group may pass on what that wait receives, so it stays behind it. */
    const nccl_memory *memory = comm->memory;
    const nccl_task_kind kind = memory->waits_in_group > 0 ? NCCL_TASK_WAITS : NCCL_TASK_PUTS;
    work->task = (nccl_task){.kind = kind, .comm = comm, .run = run_put, .finish = leave};
    nccl_comm_enter(comm);
    return nccl_task_submit(&work->task);
}

static ncclResult_t check_put(ncclComm_t comm, put *call, size_t count, ncclDataType_t type)
{
    const char *function = call->function;
    NCCL_TRY(check_usable(comm, function));
    covey_type element;
    NCCL_TRY(nccl_type_convert(type, function, &element));
    nccl_window_view view;
    NCCL_TRY(nccl_window_look_up(call->window, comm, function, &view));
    NCCL_TRY(count > 0 ? nccl_check_pointer(call->input, function, "localbuff") : ncclSuccess);
    NCCL_TRY(check_below(call->peer, comm->size, function, "peer", "the number of ranks"));
    const size_t part = covey_window_bytes(view.core, call->peer);
    if (call->offset > part || count > (part - call->offset) / covey_type_size(element)) {
        return nccl_fail(
            ncclInvalidArgument,
            "%s: %zu %s at offset %zu lie outside the window, which has %zu bytes of GPU memory on rank %d", function,
            count, covey_type_name(element), call->offset, part, call->peer);
    }
    call->bytes = count * covey_type_size(element);
    return ncclSuccess;
}

ncclResult_t ncclPutSignal(const void *input, size_t count, ncclDataType_t type, int peer, ncclWindow_t window,
                           size_t offset, int index, int context, unsigned flags, ncclComm_t comm, cudaStream_t stream)
{
    put call = {
        .function = __func__, .stream = stream, .peer = peer, .window = window, .input = input, .offset = offset};
    const ncclResult_t result = check_put(comm, &call, count, type);
    return nccl_group_note(result == ncclSuccess ? submit_put(comm, &call, index, context, flags) : result);
}
NCCL_EXPORT(ncclPutSignal);

ncclResult_t ncclSignal(int peer, int index, int context, unsigned flags, ncclComm_t comm, cudaStream_t stream)
{
    const put call = {.function = __func__, .stream = stream, .peer = peer};
    const ncclResult_t result = check_usable(comm, __func__);
    return nccl_group_note(result == ncclSuccess ? submit_put(comm, &call, index, context, flags) : result);
}
NCCL_EXPORT(ncclSignal);

/* A subtraction may travel by the relay, and the flush keeps the next wait from seeing the value before it. */
static covey_status issue_waits(const waiting *work)
{
    ncclComm_t comm = work->task.comm;
    const covey_options options = options_of(comm, work->stream);
    covey_status status = COVEY_OK;
    for (const struct awaited *each = work->each; each < work->each + work->count && status == COVEY_OK; each++) {
        covey_window *window = window_of(comm, each->signal);
        status = covey_window_wait(window, each->signal % COVEY_WINDOW_SIGNALS, each->arrivals, &options);
        if (status == COVEY_OK) {
            status = add(comm, comm->rank, each->signal, -each->arrivals, &options);
        }
        const bool is_last = each + 1 == work->each + work->count || window_of(comm, each[1].signal) != window;
        if (status == COVEY_OK && is_last) {
            status = covey_window_flush(window, &options);
        }
    }
    return status;
}

static ncclResult_t run_waits(nccl_task *task)
{
    nccl_memory_catch_up(task->comm);
    return nccl_from_core("ncclWaitSignal", issue_waits((waiting *)task));
}

static void finish_waits(nccl_task *task)
{
    nccl_memory *memory = task->comm->memory;
    memory->waits_in_group--;
    leave(task);
}

/* Descriptors of one signal add up. */
static void note(waiting *work, int signal, int arrivals)
{
    int place = 0;
    while (place < work->count && work->each[place].signal != signal) {
        place++;
    }
    if (place == work->count) {
        work->each[work->count++] = (struct awaited){signal, 0};
    }
    work->each[place].arrivals += (uint64_t)arrivals;
}

static ncclResult_t submit_waits(const char *function, int count, const ncclWaitSignalDesc_t *waits, ncclComm_t comm,
                                 cudaStream_t stream)
{
    NCCL_TRY(check_usable(comm, function));
    NCCL_TRY(nccl_check_pointer(waits, function, "signalDescs"));
    if (count <= 0) {
        return nccl_fail(ncclInvalidArgument, "%s: nDesc is %d; pass at least one descriptor", function, count);
    }
    for (int index = 0; index < count; index++) {
        if (waits[index].opCnt <= 0) {
            return nccl_fail(ncclInvalidArgument, "%s: opCnt is %d in descriptor %d; wait for at least one signal",
                             function, waits[index].opCnt, index);
        }
        NCCL_TRY(check_signal(comm, function, waits[index].peer, waits[index].sigIdx, waits[index].ctx));
    }
    waiting *work = malloc(sizeof *work + (size_t)count * sizeof *work->each);
    if (!work) {
        return nccl_fail_memory(function);
    }
    *work = (waiting){{.kind = NCCL_TASK_WAITS, .comm = comm, .run = run_waits, .finish = finish_waits}, stream, 0};
    for (const ncclWaitSignalDesc_t *each = waits; each < waits + count; each++) {
        note(work, signal_of(comm, each->peer, each->sigIdx, each->ctx), each->opCnt);
    }
    nccl_memory *memory = comm->memory;
    memory->waits_in_group++;
    nccl_comm_enter(comm);
    return nccl_task_submit(&work->task);
}

ncclResult_t ncclWaitSignal(int count, ncclWaitSignalDesc_t *waits, ncclComm_t comm, cudaStream_t stream)
{
    return nccl_group_note(submit_waits(__func__, count, waits, comm, stream));
}
NCCL_EXPORT(ncclWaitSignal);
