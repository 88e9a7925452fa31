#include "collective/gpu_lane.h"

#include <sched.h>

#include "base/error.h"
#include "base/os.h"
#include "collective/gpu.h"
#include "collective/gpu_arena.h"
#include "collective/gpu_side.h"
#include "comm/health.h"
#include "cuda/graph_leaf.h"

covey_status covey_gpu_lane_open(const covey_gpu *gpu, covey_word *done, covey_gpu_lane *lane)
{
    *lane = (covey_gpu_lane){.done = done, .done_on_device = covey_gpu_on_device(gpu, done)};
    lane->orders_replays = (covey_comm_flags(gpu->comm) & COVEY_CONFIG_ORDER_REPLAYS) != 0;
    return COVEY_CUDA(cuEventCreate, &lane->captured, CU_EVENT_DISABLE_TIMING);
}

void covey_gpu_lane_close(covey_gpu_lane *lane)
{
    if (lane->captured != NULL) {
        covey_cuda.cuEventDestroy(lane->captured);
        lane->captured = NULL;
    }
    if (lane->latest != NULL) {
        covey_cuda.cuEventDestroy(lane->latest);
        lane->latest = NULL;
    }
    if (lane->opener != NULL) {
        covey_cuda.cuStreamDestroy(lane->opener);
        lane->opener = NULL;
    }
}

covey_status covey_gpu_turn_begin(CUstream stream, covey_gpu_turn *turn)
{
    CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
    cuuint64_t id = 0;
    const CUresult result = covey_cuda.cuStreamGetCaptureInfo(stream, &status, &id, NULL, NULL, NULL);
    if (result == CUDA_ERROR_STREAM_CAPTURE_IMPLICIT) {
        return covey_fail(COVEY_ERROR_STATE, "the default stream cannot be used while a graph is being captured; pass "
                                             "the stream that is being captured");
    }
    if (result == CUDA_ERROR_INVALID_HANDLE || result == CUDA_ERROR_CONTEXT_IS_DESTROYED) {
        return covey_fail(COVEY_ERROR_ARGUMENT, "%p is not a live CUDA stream", (void *)stream);
    }
    COVEY_TRY(covey_cuda_check("cuStreamGetCaptureInfo", result));
    if (status == CU_STREAM_CAPTURE_STATUS_INVALIDATED) {
        return covey_fail(COVEY_ERROR_STATE, "an earlier error has spoilt this stream's capture; end the capture");
    }
    *turn = (covey_gpu_turn){.stream = stream, .captured = status == CU_STREAM_CAPTURE_STATUS_ACTIVE, .capture_id = id};
    return COVEY_OK;
}

covey_status covey_gpu_refuse_capture(const char *name)
{
    return covey_fail(COVEY_ERROR_STATE,
                      "%.200s: its stream is capturing a graph, and this call cannot be captured; make it before or "
                      "after the capture, or on another stream",
                      name);
}

bool covey_gpu_lane_is_idle(const covey_gpu_lane *lane)
{
    return lane->done == NULL || covey_board_load(lane->done) >= atomic_load(&lane->issued);
}

/* The calls so far have recorded nothing, and may still be running when the first replay starts. */
static covey_status open_latest(covey_gpu_lane *lane)
{
    COVEY_TRY(lane->opener == NULL ? covey_gpu_stream_create(&lane->opener) : COVEY_OK);
    if (!covey_gpu_lane_is_idle(lane)) {
        COVEY_TRY(COVEY_CUDA(cuStreamWaitValue64, lane->opener, lane->done_on_device, atomic_load(&lane->issued),
                             CU_STREAM_WAIT_VALUE_GEQ));
    }
    COVEY_TRY(COVEY_CUDA(cuEventCreate, &lane->latest, CU_EVENT_DISABLE_TIMING));
    return COVEY_CUDA(cuEventRecord, lane->latest, lane->opener);
}

covey_status covey_gpu_lane_open_without_tickets(covey_gpu_lane *lane)
{
    *lane = (covey_gpu_lane){.orders_replays = true};
    COVEY_TRY(COVEY_CUDA(cuEventCreate, &lane->captured, CU_EVENT_DISABLE_TIMING));
    return open_latest(lane);
}

static covey_status enter_capture(covey_gpu_lane *lane, const covey_gpu_turn *turn)
{
    /* Plus 1, so that 0 is no capture. */
    if (lane->capture_id == turn->capture_id + 1) {
        return COVEY_CUDA(cuStreamWaitEvent, turn->stream, lane->captured, 0);
    }
    if (!lane->orders_replays) {
        return COVEY_OK;
    }
    COVEY_TRY(lane->latest == NULL ? open_latest(lane) : COVEY_OK);
    return COVEY_CUDA(cuStreamWaitEvent, turn->stream, lane->latest, CU_EVENT_WAIT_EXTERNAL);
}

covey_status covey_gpu_lane_enter(covey_gpu_lane *lane, covey_gpu_turn *turn, uint64_t timeout)
{
    if (turn->captured) {
        return enter_capture(lane, turn);
    }
    if (lane->latest != NULL) {
        COVEY_TRY(COVEY_CUDA(cuStreamWaitEvent, turn->stream, lane->latest, 0));
    }
    const uint64_t issued = atomic_load_explicit(&lane->issued, memory_order_relaxed);
    unsigned long long stream_id = 0;
    COVEY_TRY(COVEY_CUDA(cuStreamGetId, turn->stream, &stream_id));
    if (stream_id != lane->stream_id && !covey_gpu_lane_is_idle(lane)) {
        COVEY_TRY(
            COVEY_CUDA(cuStreamWaitValue64, turn->stream, lane->done_on_device, issued, CU_STREAM_WAIT_VALUE_GEQ));
    }
    lane->stream_id = stream_id;
    lane->longest_timeout = timeout > lane->longest_timeout ? timeout : lane->longest_timeout;
    turn->ticket = issued + 1;
    return COVEY_OK;
}

covey_status covey_gpu_lane_leave(covey_gpu_lane *lane, const covey_gpu_turn *turn)
{
    if (!turn->captured) {
        atomic_store_explicit(&lane->issued, turn->ticket, memory_order_release);
        return lane->latest != NULL ? COVEY_CUDA(cuEventRecord, lane->latest, turn->stream) : COVEY_OK;
    }
    if (lane->latest != NULL) {
        lane->leaf = lane->capture_id == turn->capture_id + 1 ? lane->leaf : NULL;
        COVEY_TRY(covey_cuda_graph_record_last(turn->stream, lane->latest, &lane->leaf));
    }
    lane->capture_id = turn->capture_id + 1;
    return COVEY_CUDA(cuEventRecord, lane->captured, turn->stream);
}

covey_status covey_gpu_lane_refresh(const covey_gpu *gpu, const covey_gpu_lane *lane)
{
    return covey_gpu_side_fetch(gpu, lane->done, lane->done_on_device);
}

covey_status covey_gpu_check_stall(int rank, const char *noun, uint64_t waited, uint64_t timeout)
{
    if (waited <= COVEY_GPU_GRACE || waited - COVEY_GPU_GRACE <= timeout) {
        return COVEY_OK;
    }
    return covey_fail_late(COVEY_CAUSE_GPU_BEFORE, &rank, 1, "", "rank %d's next %s on the GPU timed out after %.1f s",
                           rank, noun, (double)waited / COVEY_SECOND);
}

covey_status covey_gpu_drain(covey_comm *comm, const char *noun, uint64_t *longest_timeout, covey_gpu_look look,
                             void *context)
{
    const uint64_t start = covey_now();
    uint64_t seen = 0;
    uint64_t progressed_at = start;
    uint64_t give_up_at = COVEY_NEVER;
    covey_status failure = COVEY_OK;
    for (uint64_t now = start; now < give_up_at; now = covey_now()) {
        uint64_t progress = 0;
        const covey_status status = look(context, &progress);
        if (status == COVEY_OK) {
            break;
        }
        if (status != COVEY_IN_PROGRESS) {
            return covey_health_fail(comm, status);
        }
        covey_gpu_pause(start);
        if (failure != COVEY_OK || now - start < COVEY_MILLISECOND) {
            continue;
        }
        progressed_at = progress != seen ? now : progressed_at;
        seen = progress;
        const covey_status stall = covey_gpu_check_stall(covey_outer_rank(comm, covey_comm_rank(comm)), noun,
                                                         now - progressed_at, *longest_timeout);
        if (stall != COVEY_OK) {
            covey_health_fail(comm, stall);
        }
        failure = covey_health_poll(comm);
        give_up_at = failure == COVEY_OK ? COVEY_NEVER : now + COVEY_GPU_GRACE;
    }
    *longest_timeout = 0;
    return failure != COVEY_OK ? failure : covey_health_check(comm);
}

typedef struct drained_lane {
    const covey_gpu *gpu;
    const covey_gpu_lane *lane;
    unsigned looks;
} drained_lane;

static covey_status look_at_lane(void *context, uint64_t *progress)
{
    enum { LOOKS_PER_PROBE = 64 };
    drained_lane *drained = context;
    const covey_gpu *gpu = drained->gpu;
    covey_word *running = &gpu->board->slots[gpu->rank].running;
    if (covey_gpu_lane_is_idle(drained->lane)) {
        if (drained->looks >= LOOKS_PER_PROBE) {
            covey_board_store(running, 0);
        }
        return COVEY_OK;
    }
    *progress = covey_board_load(drained->lane->done);
    /* If no peer waits for a kernel that is stuck, none can tell the monitor that it has begun. */
    if (++drained->looks % LOOKS_PER_PROBE == 0 && drained->lane == &gpu->lane) {
        COVEY_TRY(
            covey_gpu_side_fetch(gpu, running, covey_gpu_device_comm(gpu) + offsetof(covey_device_comm, running)));
    }
    COVEY_TRY(covey_gpu_lane_refresh(gpu, drained->lane));
    return COVEY_IN_PROGRESS;
}

covey_status covey_gpu_lane_drain(covey_gpu *gpu, covey_gpu_lane *lane)
{
    return covey_gpu_drain(gpu->comm, "call", &lane->longest_timeout, look_at_lane, &(drained_lane){gpu, lane, 0});
}

covey_status covey_gpu_stream_follow(CUstream waiter, CUstream stream, CUevent event)
{
    COVEY_TRY(COVEY_CUDA(cuEventRecord, event, stream));
    return COVEY_CUDA(cuStreamWaitEvent, waiter, event, 0);
}

covey_status covey_gpu_stream_create(CUstream *stream)
{
    int lowest = 0;
    int highest = 0;
    COVEY_TRY(COVEY_CUDA(cuCtxGetStreamPriorityRange, &lowest, &highest));
    return COVEY_CUDA(cuStreamCreateWithPriority, stream, CU_STREAM_NON_BLOCKING, highest);
}

void covey_gpu_pause(uint64_t start)
{
    const uint64_t waited = covey_now() - start;
    if (waited < COVEY_MILLISECOND) {
        sched_yield();
    } else {
        covey_sleep(waited < 160 * COVEY_MILLISECOND ? waited / 16 : 10 * COVEY_MILLISECOND);
    }
}
