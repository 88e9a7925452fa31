/* The GPU engine's entry points: its life cycle, and the route that a batch takes. */
#include <stdlib.h>

#include "base/error.h"
#include "base/integer.h"
#include "collective/engine.h"
#include "collective/gpu_collectives.h"
#include "collective/gpu_complaint.h"
#include "collective/gpu_custom_op.h"
#include "collective/gpu_holdings.h"
#include "collective/gpu_launch.h"
#include "collective/gpu_marks.h"
#include "collective/gpu_messages.h"
#include "collective/gpu_multicast.h"
#include "collective/gpu_plan.h"
#include "collective/gpu_side.h"
#include "collective/gpu_stamps.h"
#include "collective/gpu_suspend.h"
#include "collective/gpu_team.h"
#include "collective/gpu_watch.h"
#include "comm/account.h"
#include "comm/call.h"
#include "comm/health.h"
#include "comm/recorder.h"
#include "comm/request.h"

typedef struct engine {
    covey_gpu gpu;
    _Atomic bool attached;
    _Atomic bool failure_noted;
} engine;

static engine *engine_of(const covey_comm *comm)
{
    return covey_comm_state(comm, COVEY_MODULE_GPU);
}

static size_t area_bytes(int size)
{
    return size > COVEY_GPU_MAX_RANKS
               ? 0
               : covey_round_up(sizeof(covey_gpu_board), COVEY_GPU_PAGE) + covey_gpu_arenas_host_bytes(size);
}

static void destroy(engine *state)
{
    covey_gpu_watch_destroy(&state->gpu);
    covey_gpu_arenas_destroy(&state->gpu);
    covey_gpu_holdings_destroy(&state->gpu);
    free(state);
}

static covey_status open_engine(covey_comm *comm, covey_comm *parent)
{
    engine *state = calloc(1, sizeof *state);
    if (state == NULL) {
        return covey_fail_memory();
    }
    covey_gpu *gpu = &state->gpu;
    *gpu = (covey_gpu){.comm = comm, .rank = covey_comm_rank(comm), .size = covey_comm_size(comm)};
    if (gpu->size <= COVEY_GPU_MAX_RANKS) {
        gpu->board = covey_comm_area(comm, COVEY_MODULE_GPU);
        covey_status status = covey_gpu_arenas_create(gpu, parent != NULL ? &engine_of(parent)->gpu : NULL);
        status = status != COVEY_OK ? status : covey_gpu_holdings_create(gpu);
        status = status != COVEY_OK ? status : covey_gpu_watch_create(gpu);
        if (status != COVEY_OK) {
            destroy(state);
            return status;
        }
    }
    covey_comm_set_state(comm, COVEY_MODULE_GPU, state);
    return COVEY_OK;
}

static size_t share_of_board(const covey_gpu *gpu)
{
    return COVEY_GPU_PINNED_BYTES / (size_t)gpu->size;
}

/* Undoes as much of attach as was done. */
static void detach(covey_gpu *gpu)
{
    covey_cuda_scope scope;
    const bool entered = covey_cuda_enter_relaxed(gpu->device, &scope) == COVEY_OK;
    covey_gpu_stamps_close(gpu);
    covey_gpu_kernels_close(gpu);
    covey_gpu_launch_close(gpu);
    covey_gpu_marks_close(gpu);
    covey_gpu_side_close(gpu);
    covey_gpu_messages_close(gpu);
    covey_gpu_multicast_close(gpu);
    covey_gpu_custom_op_close(gpu);
    covey_gpu_team_disband(gpu);
    covey_gpu_arenas_detach(gpu);
    covey_cuda_stand_in_release(gpu->stand_in);
    gpu->stand_in = NULL;
    covey_gpu_lane_close(&gpu->lane);
    if (gpu->board_on_device != 0) {
        covey_cuda_unpin(gpu->device, gpu->board);
        covey_account_subtract(gpu->comm, COVEY_ACCOUNT_SHARED_PINNED, share_of_board(gpu));
        gpu->board_on_device = 0;
    }
    if (entered) {
        covey_cuda_leave(&scope);
    }
    covey_cuda_device_release(gpu->device);
    gpu->device = NULL;
}

static covey_status attach(covey_gpu *gpu)
{
    void *board = NULL;
    COVEY_TRY(covey_cuda_pin(gpu->device, gpu->board, COVEY_GPU_PINNED_BYTES, &board));
    gpu->board_on_device = (uintptr_t)board;
    covey_account_add(gpu->comm, COVEY_ACCOUNT_SHARED_PINNED, share_of_board(gpu));
    COVEY_TRY(covey_gpu_lane_open(gpu, &gpu->board->slots[gpu->rank].done, &gpu->lane));
    gpu->lane.orders_replays &= covey_gpu_job(gpu) == gpu->comm; /* across hosts, the whole call's lane does that */
    COVEY_TRY(covey_gpu_side_open(gpu));
    COVEY_TRY(covey_gpu_messages_open(gpu));
    COVEY_TRY(covey_gpu_multicast_open(gpu));
    COVEY_TRY(covey_gpu_marks_open(gpu));
    COVEY_TRY(covey_gpu_kernels_open(gpu));
    COVEY_TRY(covey_gpu_arenas_attach(gpu)); /* the last step that can fail, since peers then rely on this rank */
    gpu->lane.done_on_device = covey_gpu_device_comm(gpu) + offsetof(covey_device_comm, done);
    covey_gpu_stamps_open(gpu);
    return COVEY_OK;
}

covey_status covey_gpu_attach(covey_comm *comm, int ordinal)
{
    engine *state = engine_of(comm);
    covey_gpu *gpu = &state->gpu;
    if (covey_gpu_is_suspended(gpu)) {
        return covey_gpu_refuse_suspended(gpu);
    }
    if (gpu->device != NULL) {
        if (ordinal == COVEY_DEVICE_AUTO || ordinal == gpu->device->ordinal) {
            return COVEY_OK;
        }
        return covey_fail(COVEY_ERROR_ARGUMENT,
                          "rank %d uses GPU %d, and cannot take memory on GPU %d; a rank has one GPU",
                          covey_outer_rank(gpu->comm, gpu->rank), gpu->device->ordinal, ordinal);
    }
    if (gpu->board == NULL) {
        return covey_fail(COVEY_ERROR_UNAVAILABLE,
                          "GPU calls take at most %d ranks, and this communicator has %d; split it",
                          COVEY_GPU_MAX_RANKS, gpu->size);
    }
    COVEY_TRY(covey_cuda_load());
    if (ordinal == COVEY_DEVICE_AUTO && covey_cuda.cuCtxGetDevice(&ordinal) != CUDA_SUCCESS) {
        return covey_fail(COVEY_ERROR_ARGUMENT,
                          "nothing tells which GPU rank %d should use; give the communicator a device",
                          covey_outer_rank(gpu->comm, gpu->rank));
    }
    COVEY_TRY(covey_cuda_device_acquire(ordinal, &gpu->device));
    covey_cuda_scope scope;
    covey_status status = covey_cuda_enter_relaxed(gpu->device, &scope);
    if (status == COVEY_OK) {
        status = attach(gpu);
        covey_cuda_leave(&scope);
    }
    if (status != COVEY_OK) {
        const covey_error error = *covey_error_current();
        detach(gpu);
        return covey_error_restore(&error);
    }
    covey_comm_set_device(comm, ordinal);
    covey_gpu_watch_start(gpu);
    atomic_store(&state->attached, true);
    return COVEY_OK;
}

covey_status covey_gpu_connect_all(covey_comm *comm)
{
    covey_gpu *gpu = &engine_of(comm)->gpu;
    COVEY_TRY(covey_gpu_side_flush(gpu));
    return covey_gpu_team_form(gpu, covey_comm_settings(comm)->timeout);
}

covey_gpu *covey_gpu_of(const covey_comm *comm)
{
    return &engine_of(comm)->gpu;
}

covey_status covey_gpu_lend(covey_comm *comm, void **handle)
{
    covey_gpu *gpu = &engine_of(comm)->gpu;
    COVEY_TRY(covey_gpu_attach(comm, COVEY_DEVICE_AUTO));
    COVEY_TRY(covey_gpu_connect_all(comm));
    COVEY_TRY(covey_gpu_kernels_prepare_for_waits(gpu));
    gpu->has_unseen_work = true;
    if (handle != NULL) {
        *handle = (void *)(uintptr_t)covey_gpu_device_comm(gpu);
    }
    return COVEY_OK;
}

void covey_gpu_note_failure(covey_comm *comm)
{
    engine *state = engine_of(comm);
    if (state != NULL && atomic_load(&state->attached) && !atomic_exchange(&state->failure_noted, true)) {
        covey_gpu_release(&state->gpu);
        covey_gpu_side_post_failure(&state->gpu);
    }
}

static covey_status synchronize(covey_comm *comm)
{
    covey_gpu *gpu = &engine_of(comm)->gpu;
    if (gpu->device == NULL) {
        return COVEY_OK;
    }
    covey_gpu_notice_replay(comm);
    /* All of them run, so that nothing still touches the caller's buffers when a failure is returned. */
    const covey_status flushed = covey_gpu_side_flush(gpu);
    const covey_status drained = covey_gpu_lane_drain(gpu, &gpu->lane);
    const covey_status ended = covey_gpu_marks_drain(gpu, NULL);
    const covey_status delivered = covey_gpu_messages_drain(gpu);
    const bool interrupted =
        flushed == COVEY_ERROR_INTERRUPTED || drained == COVEY_ERROR_INTERRUPTED || ended == COVEY_ERROR_INTERRUPTED;
    return interrupted ? covey_fail(COVEY_ERROR_INTERRUPTED, "rank %d was interrupted while it waited for its GPU",
                                    covey_outer_rank(gpu->comm, gpu->rank))
                       : delivered;
}

/* Unseen work, and failed launches that other work still holds up, would find their memory gone. */
static covey_status finish(covey_comm *comm)
{
    covey_gpu *gpu = &engine_of(comm)->gpu;
    if (gpu->device == NULL || (!gpu->has_unseen_work && covey_gpu_lane_is_idle(&gpu->lane) &&
                                covey_gpu_messages_are_idle(gpu) && covey_gpu_marks_are_passed(gpu))) {
        return COVEY_OK;
    }
    return covey_gpu_side_drain_context(gpu);
}

static void close_engine(covey_comm *comm)
{
    engine *state = engine_of(comm);
    if (state->gpu.device != NULL) {
        detach(&state->gpu);
    }
    covey_comm_set_state(comm, COVEY_MODULE_GPU, NULL);
    destroy(state);
}

const covey_module_ops covey_gpu_module = {
    .area_bytes = area_bytes, .open = open_engine, .synchronize = synchronize, .finish = finish, .close = close_engine};

/* All of one kind: collectives, or messages. */
static covey_status run_kind(covey_gpu *gpu, const covey_operation *batch, int count, const covey_gpu_turn *start,
                             covey_request *request)
{
    if (count == 0) {
        return COVEY_OK;
    }
    if (covey_verb_is_message(batch->verb)) {
        return covey_gpu_messages_run(gpu, batch, count, request);
    }
    const covey_signature signature = covey_operation_signature(batch, 1, gpu->size);
    covey_call_note_gpu(gpu->comm, &signature, start->captured);
    if (request != NULL) {
        return covey_gpu_side_submit(gpu, batch, count, start, request);
    }
    COVEY_TRY(covey_gpu_side_flush(gpu));
    return covey_gpu_collectives_queue(gpu, batch, count, start);
}

/* Collectives and messages run side by side, since a peer may need either before it gets to the other. */
static covey_status run_both_kinds(covey_gpu *gpu, const covey_operation *batch, int count, const covey_gpu_turn *start,
                                   covey_request *request)
{
    covey_operation *sorted = malloc((size_t)count * sizeof *sorted);
    if (sorted == NULL) {
        return covey_fail_memory();
    }
    int filled = 0;
    int collectives = 0;
    for (int messages = 0; messages < 2; messages++) {
        collectives = filled;
        for (int i = 0; i < count; i++) {
            if (covey_verb_is_message(batch[i].verb) == messages) {
                sorted[filled++] = batch[i];
            }
        }
    }
    covey_status status = run_kind(gpu, sorted, collectives, start, request);
    status = status != COVEY_OK ? status : run_kind(gpu, sorted + collectives, filled - collectives, start, request);
    free(sorted);
    return status;
}

static covey_status run_and_join(covey_gpu *gpu, const covey_operation *batch, int count, const covey_gpu_turn *start)
{
    covey_request *request = NULL;
    COVEY_TRY(covey_request_create(&request));
    covey_status status = run_both_kinds(gpu, batch, count, start, request);
    if (status != COVEY_OK) {
        covey_request_wind_up(request, status);
    }
    /* After a failure too, since what has been launched may still touch the buffers. */
    for (int i = 0; i < count; i++) {
        if (i == 0 || batch[i].stream != batch[i - 1].stream) {
            const covey_status ordered = covey_request_order_comm(request, NULL, batch[i].stream);
            status = status != COVEY_OK ? status : ordered;
        }
    }
    status = status != COVEY_OK ? status : covey_request_wait_launched(request);
    covey_request_free(request);
    return status;
}

/* A stream of another GPU would fail only at the launch, when peers already wait. */
covey_status covey_gpu_begin_turn(const covey_gpu *gpu, CUstream stream, covey_gpu_turn *turn)
{
    COVEY_TRY(covey_gpu_turn_begin(stream, turn));
    if (covey_gpu_is_suspended(gpu)) {
        return covey_gpu_refuse_suspended(gpu);
    }
    CUcontext context = NULL;
    if (covey_cuda.cuStreamGetCtx(stream, &context) != CUDA_SUCCESS || context == gpu->device->context) {
        return COVEY_OK;
    }
    /* Another context on the same GPU may be a partition of ours, and then works. */
    CUdevice device = gpu->device->handle;
    if (covey_cuda.cuCtxPushCurrent(context) == CUDA_SUCCESS) {
        covey_cuda.cuCtxGetDevice(&device);
        covey_cuda.cuCtxPopCurrent(&context);
    }
    if (device != gpu->device->handle) {
        return covey_fail(COVEY_ERROR_ARGUMENT,
                          "rank %d uses GPU %d, but the stream belongs to GPU %d; pass a stream of GPU %d",
                          covey_outer_rank(gpu->comm, gpu->rank), gpu->device->ordinal, device, gpu->device->ordinal);
    }
    return COVEY_OK;
}

covey_status covey_gpu_begin_batch(covey_gpu *gpu, const covey_operation *batch, int count, covey_gpu_turn *start)
{
    COVEY_TRY(covey_gpu_begin_turn(gpu, batch->stream, start));
    if (start->captured) {
        for (int i = 0; i < count; i++) {
            if (batch[i].no_capture) {
                return covey_gpu_refuse_capture(covey_verb_name(batch[i].verb));
            }
        }
        gpu->has_unseen_work = true;
        covey_recorder_note_captured(gpu->comm, count);
    }
    for (int i = 1; i < count; i++) {
        if (batch[i].stream != batch[i - 1].stream) {
            covey_gpu_turn other;
            COVEY_TRY(covey_gpu_begin_turn(gpu, batch[i].stream, &other));
            if (other.captured != start->captured || (other.captured && other.capture_id != start->capture_id)) {
                return covey_fail(COVEY_ERROR_STATE, "a group's streams on one communicator must all belong to one "
                                                     "graph capture, or all to none");
            }
        }
    }
    return COVEY_OK;
}

static covey_status run(covey_gpu *gpu, const covey_operation *batch, int count, covey_request *request)
{
    covey_gpu_turn start;
    COVEY_TRY(covey_gpu_begin_batch(gpu, batch, count, &start));
    bool one_kind = true;
    bool one_stream = true;
    for (int i = 1; i < count; i++) {
        one_kind &= covey_verb_is_message(batch[i].verb) == covey_verb_is_message(batch->verb);
        one_stream &= batch[i].stream == batch->stream;
    }
    COVEY_TRY(covey_gpu_custom_op_prepare(gpu, batch, count));
    COVEY_TRY(covey_gpu_kernels_prepare(gpu, batch));
    if (one_kind && (one_stream || request != NULL)) {
        return run_kind(gpu, batch, count, &start, request);
    }
    return request != NULL ? run_both_kinds(gpu, batch, count, &start, request)
                           : run_and_join(gpu, batch, count, &start);
}

covey_status covey_gpu_run(covey_comm *comm, const covey_operation *batch, int count, covey_request *request)
{
    covey_gpu *gpu = &engine_of(comm)->gpu;
    for (int i = 0; i < count; i++) {
        if (batch[i].device != COVEY_DEVICE_AUTO) {
            COVEY_TRY(covey_gpu_attach(comm, batch[i].device));
        }
    }
    COVEY_TRY(covey_gpu_attach(comm, COVEY_DEVICE_AUTO));
    covey_cuda_scope scope;
    COVEY_TRY(covey_cuda_enter(gpu->device, &scope));
    const covey_status status = run(gpu, batch, count, request);
    covey_cuda_leave(&scope);
    return status;
}
