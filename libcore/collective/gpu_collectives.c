#include "collective/gpu_collectives.h"

#include <string.h>

#include "base/error.h"
#include "collective/gpu_custom_op.h"
#include "collective/gpu_launch.h"
#include "collective/gpu_meeting.h"
#include "collective/gpu_multicast.h"
#include "collective/gpu_plan.h"
#include "collective/gpu_stamps.h"
#include "collective/gpu_team.h"
#include "comm/call.h"

bool covey_gpu_collectives_may_block(const covey_gpu *gpu, const covey_operation *batch, int count)
{
    bool may = gpu->team == NULL || gpu->team->cohort != NULL || !covey_gpu_multicast_is_ready(gpu);
    for (int i = 0; i < count && !may; i++) {
        const covey_builtin kernel = covey_gpu_plan_kernel(gpu, &batch[i]);
        /* A large stepped call may meet on the host, or have more launches than a stream takes without waiting. */
        may = batch[i].copy_engine || (gpu->team->stepped && kernel >= COVEY_KERNEL_LARGE) ||
              !(batch[i].custom != NULL ? covey_gpu_custom_op_is_loaded(gpu, &batch[i])
                                        : covey_gpu_kernel_is_loaded(gpu, kernel));
    }
    return may;
}

/* One call on its way to the stream. */
typedef struct call {
    covey_gpu *gpu;
    covey_gpu_plan plan;
    covey_signature signature;
    covey_launch_layout launch;
    covey_gpu_turn turn;
    CUfunction function;
    void *arguments; /* the plan's or `multicast`; both start with a covey_device_launch */
    covey_multicast_arguments multicast;
    const covey_gpu_call *given; /* NULL for a collective; else the plan has only what a launch needs */
} call;

static covey_status launch_stages(call *next, unsigned first, unsigned last, CUevent started)
{
    next->launch.first_stage = first;
    next->launch.last_stage = last;
    memcpy(next->arguments, &next->launch, sizeof next->launch);
    return covey_gpu_launch(next->gpu, next->function, next->plan.blocks, &next->turn, next->arguments, started);
}

/* An uneven all-to-all takes as many stages as its longest piece on any rank. */
static covey_status find_longest(const call *next, uint64_t *longest)
{
    covey_gpu_note *own = covey_gpu_meeting_note(next->gpu);
    own->signature = next->signature;
    own->longest = *longest;
    const covey_gpu_note *notes[COVEY_GPU_MAX_RANKS];
    COVEY_TRY(covey_gpu_meet(next->gpu, next->plan.timeout, notes));
    for (int rank = 0; rank < next->gpu->size; rank++) {
        *longest = notes[rank]->longest > *longest ? notes[rank]->longest : *longest;
    }
    return COVEY_OK;
}

static covey_status launch_stage(call *next, unsigned stage)
{
    const covey_gpu *gpu = next->gpu;
    COVEY_TRY(launch_stages(next, stage, stage, NULL));
    COVEY_TRY(covey_gpu_team_step(next->gpu, &next->turn));
    if (!gpu->team->gated) {
        return COVEY_OK;
    }
    const CUdeviceptr gate = covey_gpu_on_device(gpu, &gpu->board->slots[gpu->rank].gate);
    return COVEY_CUDA(cuStreamWaitValue32, next->turn.stream, gate, 1, CU_STREAM_WAIT_VALUE_EQ);
}

/* Queues all but the call's last launch, and gives the stage at which that must start. */
static covey_status launch_early_stages(call *next, const covey_operation *operation, unsigned *stage)
{
    const covey_gpu_team *team = next->gpu->team;
    if (!team->stepped) {
        return COVEY_OK;
    }
    const covey_gpu_call *given = next->given;
    uint64_t longest = given != NULL ? given->last_stage : next->plan.arguments.longest;
    if (given != NULL ? given->stages_differ : operation->recv_counts != NULL) {
        COVEY_TRY(find_longest(next, &longest));
    }
    if (!team->gated && (team->cohort == NULL || next->turn.captured)) {
        return COVEY_OK;
    }
    next->launch.flags |= COVEY_LAUNCH_STEPPED | (team->gated ? COVEY_LAUNCH_GATED : 0);
    const unsigned stages = given != NULL ? (unsigned)longest : covey_gpu_plan_stages(next->gpu, &next->plan, longest);
    while (*stage < stages) {
        COVEY_TRY(launch_stage(next, (*stage)++));
    }
    return COVEY_OK;
}

/* Tells profilers of the plan, and returns the id that the launch stamps. */
static uint64_t remark_on(const call *next, const covey_operation *batch)
{
    const covey_gpu_plan *plan = &next->plan;
    const char *protocol = next->arguments == &next->multicast ? "multimem"
                           : plan->kernel < COVEY_KERNEL_LARGE ? "line16"
                                                               : "bulk";
    covey_remark_choice(batch, plan->operations, plan->algorithm, protocol, next->turn.captured);
    return covey_gpu_stamps_order_batch(next->gpu, batch, plan->operations, next->turn.captured).id;
}

static covey_status launch_call(call *next, const covey_operation *batch)
{
    covey_gpu *gpu = next->gpu;
    CUstream stream = next->turn.stream;
    COVEY_TRY(covey_gpu_team_enter(gpu, &next->turn, next->plan.timeout));
    next->launch = covey_gpu_describe_call(gpu, &next->signature, &next->turn, next->plan.timeout);
    next->launch.stamp_id = covey_remark_of(batch) != NULL ? remark_on(next, batch) : 0;

    unsigned stage = 0;
    const covey_status early = covey_gpu_fail(gpu, launch_early_stages(next, batch, &stage));
    if (early != COVEY_OK) {
        next->launch.flags |= COVEY_LAUNCH_STEPPED; /* the last launch then hears of it, and only marks the output */
    }
    COVEY_TRY(launch_stages(next, stage, COVEY_ALL_STAGES, batch->launch_event));
    for (int i = 1; i < next->plan.operations; i++) {
        if (batch[i].launch_event != NULL && batch[i].launch_event != batch->launch_event) {
            COVEY_TRY(COVEY_CUDA(cuEventRecord, batch[i].launch_event, next->turn.stream));
        }
    }
    const covey_status left = covey_gpu_team_leave(gpu, &next->turn, stream);
    return early != COVEY_OK ? early : left;
}

static covey_status log_and_launch(call *next, const covey_operation *batch)
{
    covey_gpu_meeting_log(next->gpu, &next->signature, next->turn.captured);
    covey_gpu_kernels_hold(next->gpu);
    const covey_status status = launch_call(next, batch);
    covey_gpu_kernels_unhold(next->gpu);
    return status;
}

/* Queues the first collective, and those that share its launch. */
static covey_status queue_kernel(covey_gpu *gpu, const covey_operation *batch, int count, const covey_gpu_turn *start,
                                 int *queued)
{
    call next;
    next.gpu = gpu;
    next.given = NULL;
    next.turn = *start;
    covey_gpu_plan_make(gpu, batch, count, start->captured, &next.plan);
    next.signature = covey_operation_signature(batch, next.plan.operations, gpu->size);
    next.function = covey_gpu_multicast_plan(gpu, batch, &next.plan, &next.multicast);
    next.arguments = next.function != NULL ? (void *)&next.multicast : &next.plan.arguments;
    if (batch->custom != NULL) {
        const bool large = next.plan.kernel >= COVEY_KERNEL_LARGE;
        COVEY_TRY(covey_gpu_custom_op_get(gpu, batch, large, start->captured, &next.function));
    } else if (next.function == NULL) {
        next.function = covey_gpu_kernel_get(gpu, next.plan.kernel);
    }
    *queued = next.plan.operations;
    covey_comm_set_algorithm(gpu->comm, next.plan.algorithm);
    return log_and_launch(&next, batch);
}

covey_status covey_gpu_collectives_queue_call(covey_gpu *gpu, const covey_operation *operation,
                                              const covey_gpu_call *given, const covey_gpu_turn *start)
{
    call next;
    next.gpu = gpu;
    next.given = given;
    next.turn = *start;
    next.plan.operations = 1;
    next.plan.kernel = COVEY_KERNEL_LARGE;
    next.plan.blocks = given->blocks;
    next.plan.timeout = operation->timeout;
    next.plan.algorithm = "fused";
    next.signature = operation->whole;
    next.function = given->function;
    next.arguments = given->arguments;
    covey_call_note_gpu(gpu->comm, &next.signature, start->captured);
    return covey_gpu_fail(gpu, log_and_launch(&next, operation));
}

covey_status covey_gpu_collectives_queue(covey_gpu *gpu, const covey_operation *batch, int count,
                                         const covey_gpu_turn *start)
{
    covey_status status = covey_gpu_team_form(gpu, batch->timeout);
    status = status != COVEY_OK ? status : covey_gpu_multicast_prepare(gpu, batch->timeout);
    for (int at = 0, queued = 0; at < count && status == COVEY_OK; at += queued) {
        queued = 1;
        status = batch[at].copy_engine ? covey_gpu_copy_engine_queue(gpu, &batch[at], start)
                                       : queue_kernel(gpu, &batch[at], count - at, start, &queued);
    }
    return covey_gpu_fail(gpu, status);
}
