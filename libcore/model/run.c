/* Runs a call's body, and its steps. */
#include <string.h>

#include "base/integer.h"
#include "base/types.h"
#include "collective/engine.h"
#include "collective/gpu_collectives.h"
#include "collective/gpu_marks.h"
#include "collective/gpu_meeting.h"
#include "collective/gpu_plan.h"
#include "collective/gpu_side.h"
#include "collective/gpu_team.h"
#include "collective/remark.h"
#include "comm/cluster.h"
#include "comm/health.h"
#include "comm/request.h"
#include "kernels/mark_arguments.h"
#include "model/frame.h"

_Static_assert(COVEY_MARK_OUTPUTS == COVEY_MODEL_OUTPUTS, "one launch marks them all");

covey_gpu *covey_model_gpu_of(const covey_comm *comm)
{
    return covey_gpu_of(covey_comm_is_cluster(comm) ? covey_cluster_local(comm) : comm);
}

/* ---- The fused step -------------------------------------------------------------------------------------------- */

unsigned covey_model_blocks(const covey_model_run *run, uint64_t useful)
{
    const unsigned budget = covey_gpu_plan_budget(run->gpu, run->turn.captured, run->operation->max_blocks);
    return (unsigned)covey_smaller(covey_larger(useful, 1), budget);
}

/* The first step takes the launch event. */
static covey_operation next_step(covey_model_run *run)
{
    covey_operation step = *run->operation;
    step.model = NULL;
    step.no_capture = step.is_lenient = step.stays_on_streams = step.copy_engine = false;
    step.stream = run->stream;
    step.launch_event = run->steps == 0 ? step.launch_event : NULL;
    step.remark = run->steps++ == 0 ? step.remark : NULL;
    return step;
}

covey_status covey_model_fuse(covey_model_run *run, const covey_model_fusion *fusion)
{
    covey_gpu_call call = {.arguments = fusion->arguments,
                           .blocks = fusion->blocks,
                           .last_stage = fusion->last_stage,
                           .stages_differ = fusion->stages_differ};
    COVEY_TRY(covey_gpu_kernels_prepare_builtin(run->gpu, fusion->kernel, &call.function));
    const covey_operation step = next_step(run);
    return covey_gpu_collectives_queue_call(run->gpu, &step, &call, &run->turn);
}

/* ---- Composed steps -------------------------------------------------------------------------------------------- */

static bool has_outputs(const covey_model_run *run)
{
    const covey_model_output *outputs = run->operation->model->outputs;
    return outputs[0].bytes != 0 || outputs[1].bytes != 0 || outputs[2].bytes != 0;
}

/* The kernel that ends the call is loaded before any of its steps can make the stream wait. */
static covey_status compose(covey_model_run *run)
{
    if (run->on_gpu && !run->is_composed && has_outputs(run)) {
        COVEY_TRY(covey_gpu_kernels_prepare_builtin(run->gpu, COVEY_KERNEL_MARK, &run->marker));
    }
    run->is_composed = true;
    return COVEY_OK;
}

static uint64_t total_of(const uint64_t *counts, uint64_t count, int size)
{
    uint64_t total = 0;
    for (int rank = 0; rank < size; rank++) {
        total += counts != NULL ? counts[rank] : count;
    }
    return total;
}

static void measure(const covey_model_run *run, covey_operation *step)
{
    const covey_verb verb = step->verb;
    const uint64_t element = verb == COVEY_VERB_BARRIER ? 0 : covey_type_size(step->type);
    const uint64_t piece = step->counts != NULL ? step->counts[run->rank] : step->count;
    const uint64_t whole = total_of(step->counts, step->count, run->size);
    const bool is_all_to_all = verb == COVEY_VERB_ALL_TO_ALL;
    step->input_bytes = element * (is_all_to_all || verb == COVEY_VERB_REDUCE_SCATTER ? whole : piece);
    step->output_bytes = element * (is_all_to_all ? total_of(step->recv_counts, step->count, run->size)
                                    : verb == COVEY_VERB_ALL_GATHER ? whole
                                                                    : piece);
}

covey_status covey_model_run_beside(covey_comm *comm, const covey_operation *batch, int count)
{
    if (batch->on_gpu) {
        return covey_engine_run(comm, batch, count, NULL);
    }
    covey_request *request = NULL;
    COVEY_TRY(covey_request_create(&request));
    covey_status status = covey_engine_run(comm, batch, count, request);
    for (bool has_chore = status == COVEY_OK && batch->chore != NULL; has_chore;) {
        has_chore = batch->chore->step(batch->chore);
    }
    status = status != COVEY_OK ? status : covey_request_wait(request);
    covey_request_free(request);
    return status;
}

covey_status covey_model_collective(covey_model_run *run, const covey_model_step *wanted)
{
    COVEY_TRY(compose(run));
    covey_operation step = next_step(run);
    step.remark = NULL; /* the times of one step are not the call's */
    step.verb = wanted->verb;
    step.type = wanted->type;
    step.op = covey_verb_reduces(wanted->verb) ? wanted->op : 0;
    step.scalar = wanted->scalar;
    step.input = wanted->input;
    step.output = wanted->output;
    step.count = wanted->counts != NULL ? 0 : wanted->count;
    step.counts = wanted->counts;
    step.recv_counts = wanted->recv_counts;
    step.chore = wanted->chore;
    step.script = wanted->script;
    measure(run, &step);
    return run->is_deferred ? covey_model_run_beside(run->comm, &step, 1) : covey_engine_run(run->comm, &step, 1, NULL);
}

static covey_status launch(const covey_model_run *run, CUfunction function, unsigned blocks, void *arguments)
{
    const CUlaunchConfig config = {blocks, 1, 1, COVEY_KERNEL_THREADS, 1, 1, 0, run->stream, NULL, 0};
    return COVEY_CUDA(cuLaunchKernelEx, &config, function, &arguments, NULL);
}

covey_status covey_model_launch(covey_model_run *run, covey_builtin kernel, uint64_t useful, void *arguments)
{
    CUfunction function = NULL;
    COVEY_TRY(compose(run));
    COVEY_TRY(covey_gpu_kernels_prepare_builtin(run->gpu, kernel, &function));
    const unsigned budget = covey_gpu_block_budget(run->gpu, 0, run->operation->max_blocks);
    return useful == 0 ? COVEY_OK : launch(run, function, (unsigned)covey_smaller(useful, budget), arguments);
}

CUdeviceptr covey_model_failure_word(const covey_model_run *run)
{
    return covey_gpu_on_device(run->gpu, &run->gpu->board->failed);
}

covey_status covey_model_copy(covey_model_run *run, void *to, const void *from, size_t bytes)
{
    COVEY_TRY(compose(run));
    if (bytes == 0 || to == from) {
        return COVEY_OK;
    }
    if (run->on_gpu) {
        return COVEY_CUDA(cuMemcpyAsync, (uintptr_t)to, (uintptr_t)from, bytes, run->stream);
    }
    memcpy(to, from, bytes);
    return COVEY_OK;
}

/* ---- A whole call ---------------------------------------------------------------------------------------------- */

static covey_status fail(const covey_model_run *run, covey_status status)
{
    if (status == COVEY_OK) {
        return status;
    }
    const covey_status failure = covey_health_fail(run->comm, status);
    if (run->on_gpu) {
        covey_board_store(&run->gpu->board->failed, 1);
    }
    return status == COVEY_ERROR_INTERRUPTED ? status : failure;
}

static covey_status mark_if_failed(const covey_model_run *run)
{
    covey_mark_arguments arguments = {.failure_word = covey_model_failure_word(run)};
    for (int index = 0; index < COVEY_MODEL_OUTPUTS; index++) {
        const covey_model_output *output = &run->operation->model->outputs[index];
        arguments.outputs[index].address = (uintptr_t)output->memory;
        arguments.outputs[index].bytes = output->bytes;
        arguments.outputs[index].type = (int)covey_type_real(output->type);
    }
    return launch(run, run->marker, 1, &arguments);
}

/* No lane knows of the kernels that follow a call's last collective, so a mark lets synchronize wait for them. */
static covey_status end_on_gpu(const covey_model_run *run)
{
    COVEY_TRY(run->marker != NULL ? mark_if_failed(run) : COVEY_OK);
    COVEY_TRY(run->holds_scratch ? covey_model_scratch_release(run) : COVEY_OK);
    if (!run->is_composed || run->turn.captured) {
        return COVEY_OK;
    }
    unsigned long long stream_id = 0;
    COVEY_TRY(COVEY_CUDA(cuStreamGetId, run->stream, &stream_id));
    return covey_gpu_marks_set(run->gpu, run->stream, stream_id, run->operation->timeout);
}

static covey_status begin_on_gpu(const covey_model_run *run)
{
    COVEY_TRY(covey_gpu_side_flush(run->gpu));
    return run->can_fuse ? covey_gpu_team_form(run->gpu, run->operation->timeout) : COVEY_OK;
}

static void tell_choice(const covey_model_run *run)
{
    const char *algorithm = run->algorithm != NULL ? run->algorithm : run->is_composed ? "composed" : "fused";
    const char *protocol = covey_comm_is_cluster(run->comm) ? covey_comm_transport(run->comm)
                           : run->on_gpu                    ? "bulk"
                                                            : "shared_memory";
    covey_comm_set_algorithm(run->comm, algorithm);
    covey_remark_choice(run->operation, 1, algorithm, protocol, run->turn.captured);
}

covey_status covey_model_perform(covey_comm *comm, const covey_operation *operation, const covey_gpu_turn *turn,
                                 bool is_deferred)
{
    covey_model_run run = {.comm = comm,
                           .rank = covey_comm_rank(comm),
                           .size = covey_comm_size(comm),
                           .on_gpu = operation->on_gpu,
                           .can_fuse = operation->on_gpu && !covey_comm_is_cluster(comm),
                           .gpu = operation->on_gpu ? covey_model_gpu_of(comm) : NULL,
                           .stream = turn->stream,
                           .operation = operation,
                           .turn = *turn,
                           .is_deferred = is_deferred};
    covey_status status = run.on_gpu ? begin_on_gpu(&run) : COVEY_OK;
    status = fail(&run, status != COVEY_OK ? status : operation->model->body(&run, operation->model->arguments));
    tell_choice(&run);
    if (!run.on_gpu) {
        return status;
    }
    if (status == COVEY_OK) {
        return fail(&run, end_on_gpu(&run));
    }
    const covey_error cause = *covey_error_current();
    (void)end_on_gpu(&run);
    covey_error_restore(&cause);
    return status;
}
