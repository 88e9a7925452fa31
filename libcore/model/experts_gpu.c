/* Expert dispatch and combine on GPU memory. kernels/experts.cuh describes the stages. */
#include "base/integer.h"
#include "base/types.h"
#include "collective/gpu_staging.h"
#include "collective/gpu_team.h"
#include "kernels/experts_arguments.h"
#include "model/experts.h"

_Static_assert(COVEY_MAX_EXPERTS == COVEY_EXPERTS_MAX_EXPERTS, "the kernels have a table of the experts");
_Static_assert(COVEY_MAX_TOP_K <= 32, "each of a token's choices has a lane of a warp");

/* With fewer tokens a step, a block spends more between steps than the L2 cache saves it. A combine can afford more,
 * since it discards the boxes that it has read. */
#define LEAST_DISPATCH_BATCH 2
#define LEAST_COMBINE_BATCH 4

/* Across hosts: how many slices a rank's buffer has, and what a rank receives in one collective. */
#define SLICES 64
#define RECEIVED_BYTES ((unsigned)32 << 20)

enum { SLOT_SENT, SLOT_RECEIVED };

/* A dispatch pulls from the boxes, and a combine pushes to them. */
typedef struct job {
    covey_experts_arguments arguments;
    covey_builtin kernel;
    bool pulls;
} job;

static covey_experts_arguments arguments_of(const covey_model_run *run, const covey_experts_call *call)
{
    const covey_routing *routing = &call->routing;
    const unsigned payload_bytes = (unsigned)(call->hidden * covey_type_size(call->output_type));
    return (covey_experts_arguments){
        .input = (uintptr_t)call->input,
        .output = (uintptr_t)call->output,
        .input_scales = (uintptr_t)call->scales.input,
        .output_scales = (uintptr_t)call->scales.output,
        .experts = (uintptr_t)routing->experts,
        .rows = (uintptr_t)routing->rows,
        .counts = (uintptr_t)call->counts,
        .weights = (uintptr_t)call->weights,
        .shape = {.ranks = (unsigned)run->size,
                  .top_k = (unsigned)routing->top_k,
                  .row_bytes = (unsigned)covey_round_up(payload_bytes, COVEY_KERNEL_PACKET_BYTES),
                  .boxes = 1,
                  .least_batch = 1},
        .tokens = (unsigned)routing->tokens,
        .max_tokens = (unsigned)routing->max_tokens,
        .capacity = (unsigned)routing->capacity,
        .hidden = (unsigned)call->hidden,
        .scale_count = (unsigned)call->scales.count,
        .expert_count = (unsigned)routing->expert_count,
        .payload_bytes = payload_bytes,
        .input_type = (unsigned char)covey_type_real(call->input_type),
        .has_wide_indices = routing->index_type == COVEY_INT64};
}

/* Before sm_80 a multiprocessor has the shared memory for only one block. */
static uint64_t useful_blocks(const covey_model_run *run, uint64_t tokens)
{
    const covey_cuda_identity *identity = &run->gpu->device->identity;
    const uint64_t resident = (uint64_t)(identity->multiprocessors / run->gpu->team->sharers);
    return identity->arch < 80 ? covey_smaller(tokens, resident) : tokens;
}

static covey_status fuse(covey_model_run *run, job *work)
{
    const covey_gpu_team *team = run->gpu->team;
    covey_experts_arguments *arguments = &work->arguments;
    arguments->shape.boxes = 2 * (work->pulls ? 1 : (unsigned)run->size);
    const unsigned least_batch = work->pulls ? LEAST_DISPATCH_BATCH : LEAST_COMBINE_BATCH;
    arguments->shape.least_batch = covey_comm_settings(run->comm)->gpu_staging != 0 ? 1 : least_batch;
    arguments->live_bytes = (unsigned)team->live_bytes;
    arguments->large_bytes = (unsigned)COVEY_GPU_STAGING_BYTES;
    arguments->spare_bytes = (unsigned)team->layout->spare_bytes;

    /* The call has the fewest blocks that any rank offers, so that rank counts enough stages. */
    const unsigned blocks = covey_model_blocks(run, useful_blocks(run, arguments->max_tokens));
    const unsigned room = team->keeps_staging ? arguments->large_bytes : arguments->spare_bytes;
    const covey_experts_cut cut =
        covey_experts_cut_up(&arguments->shape, arguments->max_tokens, blocks, arguments->live_bytes, room);
    return covey_model_fuse(run, &(covey_model_fusion){.kernel = work->kernel,
                                                       .arguments = arguments,
                                                       .blocks = blocks,
                                                       .last_stage = covey_experts_last_stage(&cut),
                                                       .stages_differ = true});
}

/* The host knows no counts, so whole boxes cross, full or not. */
static covey_status exchange(covey_model_run *run, job *work, void *sent, void *received)
{
    struct covey_experts_stage *stage = &work->arguments.stage;
    const unsigned slice_bytes = work->arguments.shape.census_bytes + stage->cut.box_bytes;
    const unsigned last = covey_experts_last_stage(&stage->cut);
    for (stage->number = 1; stage->number < last; stage->number++) {
        const bool has_only_weights = !work->pulls && stage->number == 1;
        stage->sent_bytes = has_only_weights ? stage->cut.choices_bytes : slice_bytes;
        COVEY_TRY(covey_model_launch(run, work->kernel, stage->cut.blocks, &work->arguments));
        /* A dispatch has nothing to send in the end, but no rank may report a refusal before all have noted it. */
        const bool only_meets = work->pulls && stage->number + 1 == last;
        const covey_model_step step = {.verb = work->pulls ? COVEY_VERB_ALL_GATHER : COVEY_VERB_ALL_TO_ALL,
                                       .input = sent,
                                       .output = received,
                                       .type = COVEY_UINT8,
                                       .count = only_meets ? 1 : (uint64_t)stage->cut.blocks * stage->sent_bytes};
        COVEY_TRY(covey_model_collective(run, &step));
        stage->received_bytes = stage->sent_bytes;
    }
    return COVEY_OK;
}

static covey_status compose(covey_model_run *run, job *work)
{
    covey_experts_arguments *arguments = &work->arguments;
    struct covey_experts_stage *stage = &arguments->stage;
    const unsigned room = RECEIVED_BYTES / (unsigned)run->size;
    stage->cut = covey_experts_cut_up(&arguments->shape, arguments->max_tokens, SLICES, room, room);
    const size_t piece = (size_t)stage->cut.blocks * (arguments->shape.census_bytes + stage->cut.box_bytes);
    void *sent = NULL;
    void *received = NULL;
    COVEY_TRY(covey_model_scratch(run, SLOT_SENT, piece * (work->pulls ? 1 : (size_t)run->size), &sent));
    COVEY_TRY(covey_model_scratch(run, SLOT_RECEIVED, piece * (size_t)run->size, &received));
    stage->sent = (uintptr_t)sent;
    stage->received = (uintptr_t)received;
    stage->comm = covey_gpu_device_comm(run->gpu);
    stage->failure_word = covey_model_failure_word(run);
    stage->rank = (unsigned)run->rank;

    const covey_status status = exchange(run, work, sent, received);
    const unsigned blocks = work->pulls ? 1 : stage->cut.blocks;
    if (status == COVEY_OK) {
        return covey_model_launch(run, work->kernel, blocks, arguments);
    }
    if (work->pulls) { /* its last stage marks the output */
        const covey_error cause = *covey_error_current();
        stage->number = covey_experts_last_stage(&stage->cut);
        stage->has_failed = true;
        (void)covey_model_launch(run, work->kernel, blocks, arguments);
        return covey_error_restore(&cause);
    }
    return status;
}

covey_status covey_dispatch_on_gpu(covey_model_run *run, const covey_experts_call *call)
{
    job work = {arguments_of(run, call), COVEY_KERNEL_DISPATCH, true};
    covey_experts_arguments *arguments = &work.arguments;
    const size_t counts = (size_t)run->size + arguments->expert_count;
    arguments->shape.census_bytes =
        covey_experts_lines((unsigned)(sizeof(covey_experts_fault) + counts * sizeof(unsigned)));
    arguments->shape.row_bytes +=
        (unsigned)covey_round_up(call->scales.count * sizeof(float), COVEY_KERNEL_PACKET_BYTES);
    void *verdict = NULL;
    COVEY_TRY(covey_model_scratch(run, COVEY_MODEL_KEPT, sizeof(covey_experts_verdict), &verdict));
    arguments->verdict = (uintptr_t)verdict;
    return run->can_fuse ? fuse(run, &work) : compose(run, &work);
}

covey_status covey_combine_on_gpu(covey_model_run *run, const covey_experts_call *call)
{
    const covey_builtin kernel = call->output_type == COVEY_FLOAT16    ? COVEY_KERNEL_COMBINE_FLOAT16
                                 : call->output_type == COVEY_BFLOAT16 ? COVEY_KERNEL_COMBINE_BFLOAT16
                                                                       : COVEY_KERNEL_COMBINE_FLOAT32;
    job work = {arguments_of(run, call), kernel, false};
    return run->can_fuse ? fuse(run, &work) : compose(run, &work);
}
