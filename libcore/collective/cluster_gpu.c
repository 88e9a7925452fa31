/* GPU calls across hosts: their life cycle, the proxy's turn, and the route that a batch takes. */
#include "collective/cluster_gpu.h"

#include <stdlib.h>

#include "base/error.h"
#include "collective/cluster_engine.h"
#include "collective/cluster_gpu_calls.h"
#include "collective/cluster_gpu_messages.h"
#include "collective/engine.h"
#include "collective/gpu_kernels.h"
#include "collective/gpu_side.h"
#include "collective/remark.h"
#include "comm/cluster.h"
#include "comm/health.h"
#include "comm/request.h"

/* A stream cannot wake a thread, so the proxy looks again after a part of the time that nothing has happened. */
#define EAGER_TIME (COVEY_MILLISECOND / 2)
#define REST_FRACTION 16
#define LONGEST_REST COVEY_MILLISECOND

/* ---- The proxy ------------------------------------------------------------------------------------------------- */

static uint64_t quiet_time(const covey_proxy *proxy)
{
    const uint64_t stirred_at = atomic_load(&proxy->stirred_at); /* before the clock, so that it is not later */
    return covey_now() - stirred_at;
}

static covey_status poll_proxy(void *context, covey_exchange *exchange, uint64_t *rest)
{
    covey_proxy *proxy = context;
    bool moved = false;
    if (atomic_load(&proxy->expected) > 0) {
        COVEY_TRY(covey_proxy_calls_poll(proxy, exchange, &moved));
        COVEY_TRY(covey_proxy_messages_poll(proxy, exchange, &moved));
    }
    if (moved) {
        atomic_store(&proxy->stirred_at, covey_now());
    }
    /* It stays keen for a while after the last call too, since waking it costs the next one more than its own work. */
    const bool is_keen = moved || quiet_time(proxy) < EAGER_TIME;
    if (is_keen != atomic_load(&proxy->is_keen)) {
        atomic_store(&proxy->is_keen, is_keen); /* pairs with covey_proxy_expect */
    }
    const uint64_t quiet = is_keen ? 0 : quiet_time(proxy);
    if (quiet < EAGER_TIME) {
        *rest = 0;
    } else if (atomic_load(&proxy->expected) > 0) {
        *rest = covey_smaller(*rest, covey_smaller(quiet / REST_FRACTION, LONGEST_REST));
    }
    return moved ? COVEY_OK : COVEY_IN_PROGRESS;
}

static void fail_proxy(void *context)
{
    covey_proxy *proxy = context;
    covey_proxy_release(proxy);
    atomic_store(&proxy->has_dropped, true);
}

/* The engine may be busy in a user's function, so the monitor releases the streams too. */
static bool watch_proxy(void *context)
{
    covey_proxy *proxy = context;
    covey_proxy_release_if_failed(proxy);
    return atomic_load(&proxy->active) != 0 && !atomic_load(&proxy->has_dropped);
}

/* ---- Life cycle ------------------------------------------------------------------------------------------------ */

static covey_status find_sibling(covey_proxy *proxy)
{
    const covey_layout *layout = proxy->layout;
    uint64_t *processes = malloc((size_t)layout->size * sizeof *processes);
    if (processes == NULL) {
        return covey_fail_memory();
    }
    const uint64_t own = covey_process_id();
    const covey_status status = covey_cluster_all_gather(proxy->comm, &own, sizeof own, processes);
    for (int rank = 0; rank < layout->size && status == COVEY_OK; rank++) {
        proxy->has_sibling |= processes[rank] == own && layout->host_of[rank] != layout->host_of[proxy->rank];
    }
    free(processes);
    return status;
}

static covey_status open_proxy(covey_comm *comm, covey_comm *parent)
{
    (void)parent;
    covey_proxy *proxy = calloc(1, sizeof *proxy);
    if (proxy == NULL) {
        return covey_fail_memory();
    }
    proxy->comm = comm;
    proxy->layout = covey_cluster_layout(comm);
    proxy->rank = covey_comm_rank(comm);
    proxy->gpu = covey_gpu_of(covey_cluster_local(comm));
    covey_status status = find_sibling(proxy);
    status = status != COVEY_OK ? status : covey_health_watch(comm, watch_proxy, proxy);
    if (status != COVEY_OK) {
        free(proxy);
        return status;
    }
    covey_comm_set_state(comm, COVEY_MODULE_GPU, proxy);
    return COVEY_OK;
}

/* Undoes as much of get_ready as was done. */
static void stand_down(covey_proxy *proxy)
{
    covey_proxy_messages_close(proxy);
    covey_proxy_calls_close(proxy);
    if (proxy->handover != NULL) {
        covey_cuda.cuEventDestroy(proxy->handover);
        proxy->handover = NULL;
    }
    covey_block_free(proxy, &proxy->pinned);
}

/* A transport that could have it, and does not, says why. */
static void ask_for_gpu_direct(covey_transport *transport, void *context)
{
    covey_proxy *proxy = context;
    proxy->transport = transport;
    proxy->is_direct = transport->ops->exposes_gpu(transport, proxy->gpu->device->ordinal);
}

static covey_status stand_up(covey_proxy *proxy)
{
    COVEY_TRY(covey_gpu_kernels_prepare_for_network(proxy->gpu));
    if (covey_comm_settings(proxy->comm)->gpu_combine != COVEY_GPU_COMBINE_CPU) {
        COVEY_TRY(covey_cluster_engine_lend(proxy->comm, ask_for_gpu_direct, proxy));
    }
    COVEY_TRY(covey_block_allocate(proxy, COVEY_BLOCK_PINNED, sizeof *proxy->page, &proxy->pinned));
    proxy->page = (covey_proxy_page *)proxy->pinned.memory;
    COVEY_TRY(COVEY_CUDA(cuEventCreate, &proxy->handover, CU_EVENT_DISABLE_TIMING));
    COVEY_TRY(covey_proxy_calls_open(proxy));
    COVEY_TRY(covey_proxy_messages_open(proxy));
    return covey_cluster_engine_attach(proxy->comm, &(covey_cluster_guest){poll_proxy, fail_proxy, proxy});
}

static covey_status get_ready(covey_proxy *proxy)
{
    if (atomic_load(&proxy->is_ready)) {
        return COVEY_OK;
    }
    const covey_status status = stand_up(proxy);
    if (status != COVEY_OK) {
        const covey_error error = *covey_error_current();
        stand_down(proxy);
        return covey_error_restore(&error);
    }
    atomic_store(&proxy->is_ready, true);
    return COVEY_OK;
}

static covey_status synchronize(covey_comm *comm)
{
    covey_proxy *proxy = covey_proxy_of(comm);
    if (!atomic_load(&proxy->is_ready)) {
        return COVEY_OK;
    }
    /* All of them run, so that nothing still touches the caller's buffers when a failure is returned. */
    const covey_status flushed = covey_gpu_side_flush(proxy->gpu);
    const covey_status drained = covey_gpu_lane_drain(proxy->gpu, &proxy->calls->lane);
    const covey_status delivered = covey_proxy_messages_drain(proxy);
    return flushed == COVEY_ERROR_INTERRUPTED || drained == COVEY_ERROR_INTERRUPTED
               ? covey_fail(COVEY_ERROR_INTERRUPTED, "rank %d was interrupted while it waited for its GPU", proxy->rank)
               : delivered;
}

/* Replays need the proxy, and failed work that other work still holds up would find its memory gone. */
static covey_status finish(covey_comm *comm)
{
    covey_proxy *proxy = covey_proxy_of(comm);
    if (!atomic_load(&proxy->is_ready) ||
        (!proxy->gpu->has_unseen_work && covey_gpu_lane_is_idle(&proxy->calls->lane) &&
         covey_proxy_messages_are_idle(proxy))) {
        return COVEY_OK;
    }
    return covey_gpu_side_drain_context(proxy->gpu);
}

/* The exchange holds parcels of ours until the engine has heard of the failure. */
static void await_dropping(covey_proxy *proxy)
{
    const bool holds = atomic_load(covey_health_word(proxy->comm)) != 0 && atomic_load(&proxy->active) != 0;
    for (const uint64_t start = covey_now();
         holds && !atomic_load(&proxy->has_dropped) && covey_now() - start < COVEY_GPU_GRACE; covey_gpu_pause(start)) {
        covey_cluster_engine_wake(proxy->comm);
    }
}

static void close_proxy(covey_comm *comm)
{
    covey_proxy *proxy = covey_proxy_of(comm);
    if (atomic_load(&proxy->is_ready)) {
        (void)watch_proxy(proxy);
        (void)covey_gpu_side_flush(proxy->gpu);
        await_dropping(proxy);
        (void)covey_cluster_engine_attach(comm, NULL);
        (void)covey_cluster_engine_lend(comm, covey_proxy_conceal_blocks, proxy);
        covey_cuda_scope scope;
        const bool entered = covey_cuda_enter_relaxed(proxy->gpu->device, &scope) == COVEY_OK;
        stand_down(proxy);
        if (entered) {
            covey_cuda_leave(&scope);
        }
    }
    covey_comm_set_state(comm, COVEY_MODULE_GPU, NULL);
    free(proxy);
}

const covey_module_ops covey_cluster_gpu_module = {
    .open = open_proxy, .synchronize = synchronize, .finish = finish, .close = close_proxy};

/* ---- A batch's route ------------------------------------------------------------------------------------------- */

enum kind { COLLECTIVES, FAR_MESSAGES, NEAR_MESSAGES, KINDS };

/* A batch, sorted by kind. Messages to this host have local ranks. */
typedef struct sorting {
    covey_operation *of[KINDS];
    int counts[KINDS];
} sorting;

static enum kind kind_of(const covey_proxy *proxy, const covey_operation *operation)
{
    const int *host_of = proxy->layout->host_of;
    return !covey_verb_is_message(operation->verb)            ? COLLECTIVES
           : host_of[operation->root] != host_of[proxy->rank] ? FAR_MESSAGES
                                                              : NEAR_MESSAGES;
}

static void sort(const covey_proxy *proxy, const covey_operation *batch, int count, covey_operation *space,
                 sorting *sorted)
{
    for (enum kind kind = 0; kind < KINDS; kind++) {
        sorted->of[kind] = space;
        for (const covey_operation *operation = batch; operation < batch + count; operation++) {
            if (kind_of(proxy, operation) == kind) {
                *space = *operation;
                space->root = kind == NEAR_MESSAGES ? proxy->layout->local_rank_of[operation->root] : operation->root;
                if (kind == COLLECTIVES && covey_operation_is_typeless(operation)) {
                    space->marked_type = operation->type;
                    covey_operation_take_as_bytes(space); /* schedules cut data between elements */
                }
                space++;
            }
        }
        sorted->counts[kind] = (int)(space - sorted->of[kind]);
    }
}

static covey_status run_near(const covey_proxy *proxy, const sorting *sorted, covey_request *request)
{
    if (sorted->counts[NEAR_MESSAGES] == 0) {
        return COVEY_OK;
    }
    COVEY_TRY(covey_gpu_run(proxy->gpu->comm, sorted->of[NEAR_MESSAGES], sorted->counts[NEAR_MESSAGES], request));
    if (sorted->counts[COLLECTIVES] + sorted->counts[FAR_MESSAGES] == 0) {
        covey_comm_set_algorithm(proxy->comm, covey_comm_last_algorithm(proxy->gpu->comm));
    }
    return COVEY_OK;
}

static covey_status submit_collectives(covey_proxy *proxy, const sorting *sorted, const covey_gpu_turn *start,
                                       covey_request *request)
{
    const int count = sorted->counts[COLLECTIVES];
    return count == 0 ? COVEY_OK
                      : covey_gpu_side_submit_for(proxy->gpu, proxy->comm, covey_proxy_calls_queue,
                                                  sorted->of[COLLECTIVES], count, start, request);
}

static covey_status submit_far(covey_proxy *proxy, const sorting *sorted, const covey_gpu_turn *start,
                               covey_request *request)
{
    return covey_proxy_messages_submit(proxy, sorted->of[FAR_MESSAGES], sorted->counts[FAR_MESSAGES], start, request);
}

/* The three kinds run side by side, since a peer may need any before it gets to the others. Those that cannot be
 * ordered on the stream go to `beside`. */
static covey_status run_kinds(covey_proxy *proxy, const sorting *sorted, const covey_gpu_turn *start,
                              covey_request *beside, covey_request *request)
{
    COVEY_TRY(submit_collectives(proxy, sorted, start, beside));
    if (sorted->counts[FAR_MESSAGES] == 0 || request != NULL || covey_proxy_is_escorted(proxy, start)) {
        COVEY_TRY(submit_far(proxy, sorted, start, beside));
        return run_near(proxy, sorted, request);
    }
    covey_voyage voyage;
    COVEY_TRY(covey_proxy_messages_begin(proxy, sorted->of[FAR_MESSAGES], sorted->counts[FAR_MESSAGES], start,
                                         sorted->counts[NEAR_MESSAGES] != 0, &voyage));
    const covey_status status = covey_proxy_fail(proxy, run_near(proxy, sorted, NULL));
    COVEY_TRY(covey_proxy_messages_end(proxy, &voyage, start));
    return status;
}

static covey_status run_sorted(covey_proxy *proxy, const sorting *sorted, int count, const covey_gpu_turn *start,
                               covey_request *request)
{
    if (request == NULL && sorted->counts[COLLECTIVES] == count) {
        COVEY_TRY(covey_gpu_side_flush(proxy->gpu));
        return covey_proxy_calls_queue(proxy->comm, sorted->of[COLLECTIVES], count, start);
    }
    if (sorted->counts[FAR_MESSAGES] != 0) {
        covey_comm_set_algorithm(proxy->comm, "gpu_message_proxy");
        covey_remark_choice(sorted->of[FAR_MESSAGES], sorted->counts[FAR_MESSAGES], "gpu_message_proxy",
                            covey_comm_transport(proxy->comm), start->captured);
    }
    covey_request *beside = request;
    COVEY_TRY(request == NULL ? covey_request_create(&beside) : COVEY_OK);
    covey_status status = run_kinds(proxy, sorted, start, beside, request);
    if (sorted->counts[COLLECTIVES] != count && sorted->counts[FAR_MESSAGES] != count &&
        sorted->counts[NEAR_MESSAGES] != count) {
        status = covey_proxy_fail(proxy, status); /* another kind may be under way */
    }
    if (request == NULL) {
        const bool blocks =
            status == COVEY_OK && sorted->counts[FAR_MESSAGES] != 0 && covey_proxy_is_escorted(proxy, start);
        const covey_status ordered = status == COVEY_OK || covey_health_check(proxy->comm) != COVEY_OK
                                         ? covey_proxy_messages_order(proxy, beside, blocks, start->stream)
                                         : COVEY_OK;
        status = status != COVEY_OK ? status : ordered;
        covey_request_free(beside);
    }
    return status;
}

/* A batch that has no request runs on its first stream, which first waits for the others, and then they for it. */
static covey_status tie_streams(const covey_proxy *proxy, const covey_operation *batch, int count, bool first_waits)
{
    for (int i = 1; i < count; i++) {
        if (batch[i].stream != batch[i - 1].stream && batch[i].stream != batch->stream) {
            COVEY_TRY(first_waits ? covey_gpu_stream_follow(batch->stream, batch[i].stream, proxy->handover)
                                  : covey_gpu_stream_follow(batch[i].stream, batch->stream, proxy->handover));
        }
    }
    return COVEY_OK;
}

static covey_status run(covey_proxy *proxy, const covey_operation *batch, int count, covey_operation *space,
                        covey_request *request)
{
    covey_gpu_turn start;
    COVEY_TRY(covey_gpu_begin_batch(proxy->gpu, batch, count, &start));
    COVEY_TRY(covey_proxy_calls_prepare(proxy, batch, count));
    COVEY_TRY(get_ready(proxy));
    sorting sorted;
    sort(proxy, batch, count, space, &sorted);
    covey_cluster_ask(proxy->comm, COVEY_TRACK_GPU, sorted.counts[COLLECTIVES], start.captured);
    if (request != NULL) {
        return run_sorted(proxy, &sorted, count, &start, request);
    }
    for (int i = 0; i < count; i++) {
        space[i].stream = batch->stream;
    }
    COVEY_TRY(tie_streams(proxy, batch, count, true));
    const covey_status status = run_sorted(proxy, &sorted, count, &start, NULL);
    COVEY_TRY(covey_proxy_fail(proxy, tie_streams(proxy, batch, count, false)));
    return status;
}

covey_status covey_cluster_gpu_run(covey_comm *comm, const covey_operation *batch, int count, covey_request *request)
{
    covey_proxy *proxy = covey_proxy_of(comm);
    for (int i = 0; i < count; i++) {
        if (batch[i].device != COVEY_DEVICE_AUTO) {
            COVEY_TRY(covey_gpu_attach(proxy->gpu->comm, batch[i].device));
        }
    }
    COVEY_TRY(covey_gpu_attach(proxy->gpu->comm, COVEY_DEVICE_AUTO));
    covey_cuda_scope scope;
    COVEY_TRY(covey_cuda_enter(proxy->gpu->device, &scope));
    covey_operation one;
    covey_operation *space = count == 1 ? &one : malloc((size_t)count * sizeof *space);
    const covey_status status = space == NULL ? covey_fail_memory() : run(proxy, batch, count, space, request);
    if (space != &one) {
        free(space);
    }
    covey_cuda_leave(&scope);
    return status;
}
