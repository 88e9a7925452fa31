#include "collective/gpu_launch.h"

#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "collective/engine.h"
#include "collective/gpu_cohort.h"
#include "collective/gpu_kernels.h"
#include "collective/gpu_marks.h"
#include "collective/gpu_meeting.h"
#include "collective/gpu_side.h"
#include "collective/gpu_stamps.h"
#include "collective/gpu_team.h"
#include "comm/call.h"
#include "cuda/capture.h"

struct covey_gpu_launcher {
    int rivals;
    CUstream detour; /* these two only in a cohort */
    CUevent handover;
};

/* One order on its way to the stream. */
typedef struct passage {
    covey_gpu_order *order;
    covey_gpu_turn turn;
    unsigned long long stream_id; /* of turn.stream, unless it is captured */
    covey_gpu_cohort *gathered;   /* set if the other threads of the context launch now too */
    const covey_gpu *detoured;    /* set if it runs on that rank's own stream */
} passage;

static int count_rivals(const covey_gpu *gpu)
{
    const covey_cuda_identity *own = &gpu->board->cards[gpu->rank].identity;
    int rivals = 0;
    for (int rank = 0; rank < gpu->size; rank++) {
        const covey_cuda_identity *other = &gpu->board->cards[rank].identity;
        rivals += covey_gpu_share_context(gpu, gpu->rank, rank) ||
                  (other->gpu == own->gpu && other->under_mps && own->under_mps);
    }
    return rivals;
}

static covey_status open_detour(const covey_gpu *gpu)
{
    struct covey_gpu_launcher *launcher = gpu->launcher;
    covey_cuda_scope scope;
    COVEY_TRY(covey_cuda_enter_relaxed(gpu->device, &scope));
    covey_status status = COVEY_OK;
    if (launcher->handover == NULL) {
        status = COVEY_CUDA(cuEventCreate, &launcher->handover, CU_EVENT_DISABLE_TIMING);
    }
    status = status != COVEY_OK ? status : covey_gpu_stream_create(&launcher->detour);
    covey_cuda_leave(&scope);
    return status;
}

covey_status covey_gpu_launch_prepare(covey_gpu *gpu, bool waits)
{
    if (gpu->launcher == NULL) {
        COVEY_TRY(covey_gpu_connect_all(gpu->comm));
        gpu->launcher = calloc(1, sizeof *gpu->launcher);
        if (gpu->launcher == NULL) {
            return covey_fail_memory();
        }
        gpu->launcher->rivals = count_rivals(gpu);
    }
    if (!waits) {
        return COVEY_OK;
    }
    if (gpu->team->cohort != NULL && gpu->launcher->detour == NULL) {
        COVEY_TRY(open_detour(gpu));
    }
    return covey_gpu_kernels_prepare_for_waits(gpu);
}

void covey_gpu_launch_close(covey_gpu *gpu)
{
    struct covey_gpu_launcher *launcher = gpu->launcher;
    if (launcher == NULL) {
        return;
    }
    if (launcher->detour != NULL) {
        covey_cuda.cuStreamDestroy(launcher->detour);
    }
    if (launcher->handover != NULL) {
        covey_cuda.cuEventDestroy(launcher->handover);
    }
    free(launcher);
    gpu->launcher = NULL;
}

int covey_gpu_launch_rivals(const covey_gpu *gpu)
{
    return gpu->launcher->rivals;
}

bool covey_gpu_launch_is_detoured(const covey_gpu *gpu, CUstream stream)
{
    return gpu->team->cohort != NULL && (stream == NULL || stream == CU_STREAM_LEGACY);
}

static bool is_busy(const covey_gpu *gpu, CUstream stream)
{
    covey_cuda_scope scope;
    if (covey_cuda_enter_relaxed(gpu->device, &scope) != COVEY_OK) {
        return false;
    }
    const bool busy = covey_cuda.cuStreamQuery(stream) == CUDA_ERROR_NOT_READY;
    covey_cuda_leave(&scope);
    return busy;
}

/* Gathers the cohort, and moves the launch off a stream that another of its threads uses. */
static covey_status make_way(passage *way, const covey_gpu *gpu)
{
    covey_gpu_cohort *cohort = gpu->team->cohort;
    const int occupant = covey_gpu_cohort_find(cohort, gpu->rank, way->stream_id, true);
    if (occupant >= 0 && is_busy(gpu, way->turn.stream)) {
        return covey_fail(COVEY_ERROR_STATE,
                          "%s: rank %d, a thread in the same CUDA context, has put a kernel that waits on this stream, "
                          "and rank %d's would queue behind it; give each rank a stream of its own",
                          way->order->name, covey_outer_rank(gpu->comm, occupant),
                          covey_outer_rank(gpu->comm, gpu->rank));
    }
    covey_gpu_cohort_choose(cohort, gpu->rank, way->stream_id, false);
    way->gathered = !way->order->alone && covey_gpu_cohort_gather(cohort) ? cohort : NULL;
    const bool shared = covey_gpu_launch_is_detoured(gpu, way->turn.stream) ||
                        covey_gpu_cohort_find(cohort, gpu->rank, way->stream_id, false) >= 0;
    covey_gpu_cohort_choose(cohort, gpu->rank, way->stream_id, !shared);
    if (!shared) {
        return COVEY_OK;
    }
    COVEY_TRY(covey_gpu_stream_follow(gpu->launcher->detour, way->turn.stream, gpu->launcher->handover));
    way->detoured = gpu;
    way->turn.stream = gpu->launcher->detour;
    return COVEY_CUDA(cuStreamGetId, way->turn.stream, &way->stream_id);
}

static uint64_t timeout_of(const covey_gpu_order *order, const covey_gpu *gpu)
{
    return order->timeout != 0 ? order->timeout : covey_comm_settings(gpu->comm)->timeout;
}

static covey_status start_kernel(const covey_gpu_order *order, CUstream stream)
{
    CUlaunchAttribute early = {CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
                               {.programmaticStreamSerializationAllowed = 1}};
    const bool is_early = order->early && covey_cuda.version >= 12030 && order->device->identity.arch >= 90;
    const CUlaunchConfig config = {order->grid[0],  order->grid[1],  order->grid[2],      order->block[0],
                                   order->block[1], order->block[2], order->shared_bytes, stream,
                                   &early,          is_early};
    return COVEY_CUDA(cuLaunchKernelEx, &config, order->function, order->parameters, NULL);
}

covey_launch_layout covey_gpu_describe_call(const covey_gpu *gpu, const covey_signature *signature,
                                            const covey_gpu_turn *turn, uint64_t timeout)
{
    covey_launch_layout call = {.comm = covey_gpu_device_comm(gpu),
                                .hash = covey_signature_hash(signature),
                                .timeout = timeout,
                                .ticket = turn->ticket,
                                .last_stage = COVEY_ALL_STAGES,
                                .flags = gpu->team->keeps_staging ? COVEY_LAUNCH_KEEPS_STAGING : 0,
                                .staging_lock = gpu->team->staging_lock};
    memcpy(call.signature, signature, sizeof *signature);
    return call;
}

static covey_status start_call(passage *way)
{
    covey_gpu_order *order = way->order;
    covey_gpu *gpu = order->caller;
    const uint64_t timeout = timeout_of(order, gpu);
    COVEY_TRY(covey_gpu_lane_enter(&gpu->lane, &way->turn, timeout));
    order->call.layout = covey_gpu_describe_call(gpu, &order->signature, &way->turn, timeout);
    if (order->remark != NULL) {
        order->call.layout.stamp_id = covey_gpu_stamps_expect(order->remark, order->remark->id, way->turn.captured);
    }
    COVEY_TRY(start_kernel(order, way->turn.stream));
    covey_call_note_gpu(gpu->comm, &order->signature, way->turn.captured);
    covey_gpu_meeting_log(gpu, &order->signature, way->turn.captured);
    return covey_gpu_fail(gpu, covey_gpu_lane_leave(&gpu->lane, &way->turn));
}

static covey_status start_and_mark(passage *way)
{
    const covey_gpu_order *order = way->order;
    COVEY_TRY(order->caller != NULL ? start_call(way) : start_kernel(order, way->turn.stream));
    if (way->gathered != NULL) {
        /* Streams can share a hardware queue, where a mark would keep a later thread's kernel from starting. */
        covey_gpu_cohort_gather(way->gathered);
    }
    covey_status status = COVEY_OK;
    for (int i = 0; i < order->gpu_count; i++) {
        covey_gpu *gpu = order->gpus[i];
        covey_status marked = COVEY_OK;
        if (!way->turn.captured) {
            marked = covey_gpu_marks_set(gpu, way->turn.stream, way->stream_id, timeout_of(order, gpu));
        }
        if (way->turn.captured || marked != COVEY_OK) {
            gpu->has_unseen_work = true;
        }
        status = marked != COVEY_OK ? covey_gpu_fail(gpu, marked) : status;
    }
    return status;
}

static covey_status end_detour(const passage *way)
{
    const covey_gpu *gpu = way->detoured;
    const covey_status status = covey_gpu_marks_drain(gpu, &way->stream_id);
    if (status != COVEY_OK) {
        const covey_error error = *covey_error_current(); /* the kernel may still run */
        (void)covey_gpu_stream_follow(way->order->stream, way->turn.stream, gpu->launcher->handover);
        return covey_error_restore(&error);
    }
    return COVEY_OK;
}

static covey_status launch(covey_gpu_order *order)
{
    passage way = {.order = order};
    COVEY_TRY(order->gpu_count == 0 ? covey_gpu_turn_begin(order->stream, &way.turn)
                                    : covey_gpu_begin_turn(order->gpus[0], order->stream, &way.turn));
    if (way.turn.captured && order->no_capture) {
        return covey_gpu_refuse_capture(order->name);
    }
    order->captured = way.turn.captured;
    if (order->gpu_count == 0) {
        return start_kernel(order, order->stream);
    }
    if (order->remark != NULL && order->stamp != NULL) {
        *order->stamp = covey_gpu_stamps_order(order->gpus[0], order->remark, way.turn.captured);
        order->stamp->is_last = !order->is_followed;
    }
    if (order->caller != NULL) {
        COVEY_TRY(covey_gpu_side_flush(order->caller));
    }
    if (!way.turn.captured) {
        COVEY_TRY(COVEY_CUDA(cuStreamGetId, order->stream, &way.stream_id));
    }
    if (order->in_order && !way.turn.captured) {
        COVEY_TRY(covey_gpu_marks_follow(order->gpus[0], order->stream, way.stream_id));
    }
    for (int i = 0; i < order->gpu_count && order->waits && !way.turn.captured; i++) {
        if (order->gpus[i]->team->cohort != NULL) {
            COVEY_TRY(make_way(&way, order->gpus[i]));
            break;
        }
    }
    covey_gpu_kernels_hold(order->gpus[0]);
    const covey_status status = start_and_mark(&way);
    covey_gpu_kernels_unhold(order->gpus[0]);
    return status == COVEY_OK && way.detoured != NULL ? end_detour(&way) : status;
}

covey_status covey_gpu_launch_order(covey_gpu_order *order)
{
    covey_cuda_scope scope;
    COVEY_TRY(covey_cuda_enter(order->device, &scope));
    covey_cuda_stream_user *user = order->no_capture ? covey_cuda_stream_use(order->stream) : NULL;
    const covey_status status = launch(order);
    covey_cuda_stream_unuse(user);
    covey_cuda_leave(&scope);
    return status;
}
