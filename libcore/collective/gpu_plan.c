#include "collective/gpu_plan.h"

#include <string.h>

#include "base/integer.h"
#include "base/types.h"
#include "collective/advice.h"
#include "collective/gpu_team.h"

#define KIB UINT64_C(1024)
#define ROW_BYTES (UINT64_C(32) * COVEY_KERNEL_PACKET_BYTES)

/* Packets double the bytes on the wire, and a one-hop all-reduce sends the whole buffer to every peer. Up to this many
 * bytes sent by a rank, that costs less than the meetings that it saves. */
#define SMALL_LIMIT (1024 * KIB)

/* Enough for NVLink, and it leaves most of the GPU to the job. */
#define BLOCKS_ON_OWN_GPU 32

#define BYTES_PER_LARGE_BLOCK (16 * KIB)

unsigned covey_gpu_block_budget(const covey_gpu *gpu, int sharers, int max_blocks)
{
    /* A multiprocessor holds two blocks. Ranks that share a GPU take one each by default, so two communicators fit. */
    const uint64_t multiprocessors = (uint64_t)gpu->device->identity.multiprocessors;
    const uint64_t resident = 2 * multiprocessors / covey_larger((uint64_t)sharers, 1);
    uint64_t blocks = sharers == 0   ? resident
                      : sharers == 1 ? covey_smaller(BLOCKS_ON_OWN_GPU, resident / 2)
                                     : resident / 2;
    if (max_blocks != 0) {
        blocks = covey_smaller((uint64_t)max_blocks, resident);
    }
    return (unsigned)covey_larger(1, covey_smaller(blocks, COVEY_DEVICE_MAX_BLOCKS));
}

unsigned covey_gpu_plan_budget(const covey_gpu *gpu, bool captured, int max_blocks)
{
    const covey_gpu_team *team = gpu->team;
    const bool waits = gpu->size > 1 && !team->gated && (captured || !team->one_context);
    return covey_gpu_block_budget(gpu, waits ? team->sharers : 0, max_blocks);
}

uint64_t covey_gpu_offsets(const covey_operation *operation, const uint64_t *counts, int size, covey_word *offsets)
{
    const uint64_t element = covey_type_size(operation->type);
    uint64_t longest = 0;
    offsets[0] = 0;
    for (int rank = 0; rank < size; rank++) {
        const uint64_t bytes = (counts != NULL ? counts[rank] : operation->count) * element;
        offsets[rank + 1] = offsets[rank] + bytes;
        longest = covey_larger(longest, bytes);
    }
    return longest;
}

unsigned covey_gpu_expose(const covey_gpu *gpu, const covey_operation *operation, uint64_t *input, uint64_t *output)
{
    *input = *output = 0;
    if (gpu->size == 1) {
        return COVEY_KERNEL_INPUT_EXPOSED | COVEY_KERNEL_OUTPUT_EXPOSED;
    }
    /* In place, a peer would overwrite a piece before it has been sent. */
    if (operation->verb == COVEY_VERB_ALL_TO_ALL && operation->input == operation->output &&
        operation->input_bytes != 0) {
        return 0;
    }
    if (operation->input_bytes != 0) {
        *input = covey_gpu_reference(gpu, -1, operation->input, operation->input_bytes);
    }
    if (operation->output_bytes != 0) {
        *output = covey_gpu_reference(gpu, -1, operation->output, operation->output_bytes);
    }
    return (operation->input_bytes == 0 || *input != 0 ? COVEY_KERNEL_INPUT_EXPOSED : 0U) |
           (operation->output_bytes == 0 || *output != 0 ? COVEY_KERNEL_OUTPUT_EXPOSED : 0U);
}

static bool is_whole(unsigned verb)
{
    return verb == COVEY_VERB_ALL_REDUCE || verb == COVEY_VERB_REDUCE || verb == COVEY_VERB_BROADCAST;
}

static covey_kernel_side side_of(const covey_operation *operation, const void *buffer, uint64_t bytes, bool is_cut,
                                 bool only_root)
{
    covey_kernel_side side = {.only = only_root ? (unsigned char)operation->root : COVEY_KERNEL_EVERYONE};
    if (bytes != 0) {
        side.address = (uintptr_t)buffer;
        side.bytes = is_cut ? operation->count * covey_type_size(operation->type) : bytes;
        side.cut = !is_cut ? COVEY_CUT_NONE : operation->counts != NULL ? COVEY_CUT_LISTED : COVEY_CUT_EVEN;
    }
    return side;
}

/* The work as one hop would do it. `longest` is the bytes of its longest piece. */
static covey_kernel_work work_of(const covey_operation *operation, uint64_t longest)
{
    const covey_verb verb = operation->verb;
    const bool scatters = verb == COVEY_VERB_REDUCE_SCATTER || verb == COVEY_VERB_SCATTER;
    const bool gathers = verb == COVEY_VERB_ALL_GATHER || verb == COVEY_VERB_GATHER;
    return (covey_kernel_work){
        .input = side_of(operation, operation->input, operation->input_bytes, scatters || verb == COVEY_VERB_ALL_TO_ALL,
                         verb == COVEY_VERB_REDUCE || verb == COVEY_VERB_GATHER),
        .output =
            side_of(operation, operation->output, operation->output_bytes, gathers || verb == COVEY_VERB_ALL_TO_ALL,
                    verb == COVEY_VERB_BROADCAST || verb == COVEY_VERB_SCATTER),
        .packets = (unsigned)covey_smaller(covey_divide_up(longest, ROW_BYTES) * 32, UINT32_MAX / 2),
        .verb = (unsigned char)verb,
        .type = (unsigned char)covey_type_real(operation->type),
        .op = (unsigned char)operation->op,
        .root = (unsigned char)operation->root};
}

static uint64_t packet_capacity(const covey_gpu *gpu)
{
    return (gpu->team != NULL ? gpu->team->layout : covey_gpu_arenas_layout(gpu, true))->peer_packets;
}

static uint64_t packets_within_limit(const covey_gpu *gpu)
{
    const uint64_t setting = covey_comm_settings(gpu->comm)->gpu_small_limit;
    const uint64_t bytes = (setting != 0 ? setting : SMALL_LIMIT) / covey_larger((uint64_t)gpu->size - 1, 1);
    return covey_divide_up(bytes, ROW_BYTES) * 32;
}

/* The most packets that a small call sends to each peer. */
static uint64_t small_packets(const covey_gpu *gpu)
{
    if (gpu->team != NULL && gpu->team->gated && covey_comm_settings(gpu->comm)->gpu_small_limit == 0) {
        return packet_capacity(gpu); /* a stage costs a context switch, and a small call has the fewest */
    }
    return covey_smaller(packet_capacity(gpu), packets_within_limit(gpu));
}

void covey_gpu_plan_one_hop_limits(const covey_gpu *gpu, uint64_t *usual, uint64_t *most)
{
    *most = (uint64_t)covey_gpu_arenas_layout(gpu, true)->peer_packets * COVEY_KERNEL_PACKET_BYTES;
    *usual = covey_smaller(*most, packets_within_limit(gpu) * COVEY_KERNEL_PACKET_BYTES);
}

static bool is_advised_to_stage(const covey_operation *operation)
{
    return operation->advice != 0 && covey_advice_unpack(operation->advice).algorithm == COVEY_GPU_STAGED;
}

covey_builtin covey_gpu_plan_kernel(const covey_gpu *gpu, const covey_operation *operation)
{
    const uint64_t longest = covey_operation_longest(operation, gpu->size);
    const uint64_t packets = operation->advice == 0 ? small_packets(gpu) : packet_capacity(gpu);
    /* No rank knows all the sizes of an uneven all-to-all, so none can know that it is small. */
    const bool small = operation->recv_counts == NULL && !is_advised_to_stage(operation) &&
                       longest * covey_type_size(operation->type) <= packets * COVEY_KERNEL_PACKET_BYTES;
    const covey_builtin family = operation->custom != NULL ? COVEY_KERNEL_ANY : covey_gpu_kernel_of(operation);
    return family + (small ? 0 : COVEY_KERNEL_LARGE);
}

/* Under NCCL's rules a lone rank's collectives run in order, and three verbs are messages, which each rank may group
 * in its own way. */
static bool must_run_alone(const covey_gpu *gpu, const covey_operation *operation)
{
    const covey_verb verb = operation->verb;
    return operation->is_lenient &&
           (gpu->size == 1 || verb == COVEY_VERB_ALL_TO_ALL || verb == COVEY_VERB_GATHER || verb == COVEY_VERB_SCATTER);
}

static bool can_fuse(const covey_gpu *gpu, const covey_operation *operation)
{
    return !must_run_alone(gpu, operation) && operation->counts == NULL && !operation->copy_engine &&
           operation->op != COVEY_PREMUL_SUM && !is_advised_to_stage(operation) &&
           !covey_operation_maps_input(operation) && !covey_operation_maps_output(operation);
}

/* The general kernel takes any mix of built-in ops. A custom op's takes only that op, and one type. */
static bool can_share_kernel(const covey_operation *a, const covey_operation *b)
{
    if (a->custom == NULL || b->custom == NULL) {
        return a->custom == b->custom;
    }
    return a->type == b->type && covey_digest_equal(&a->custom->digest, &b->custom->digest);
}

/* Returns how many blocks the works can keep busy. */
static uint64_t plan_small(const covey_gpu *gpu, const covey_operation *batch, int count, covey_gpu_plan *plan)
{
    uint64_t packets = 0;
    uint64_t threads = 0;
    for (;;) {
        const int index = plan->operations;
        const covey_kernel_work *work = &plan->arguments.works[index - 1];
        packets += work->packets;
        threads += work->packets * (work->verb == COVEY_VERB_ALL_REDUCE ? 1 : (uint64_t)gpu->size);
        if (index == count || index == COVEY_KERNEL_MAX_WORKS || !can_fuse(gpu, batch) ||
            !can_fuse(gpu, &batch[index]) || !can_share_kernel(batch, &batch[index])) {
            break;
        }
        covey_kernel_work next = work_of(&batch[index], batch[index].count * covey_type_size(batch[index].type));
        if (packets + next.packets > small_packets(gpu)) {
            break;
        }
        next.first_packet = (unsigned)packets;
        plan->arguments.works[index] = next;
        plan->kernel = covey_gpu_kernel_of(&batch[index]) == plan->kernel ? plan->kernel : COVEY_KERNEL_ANY;
        plan->operations++;
    }
    plan->algorithm = "one-hop";
    return covey_divide_up(threads, COVEY_KERNEL_THREADS);
}

/* Gives each rank a segment of a whole buffer, to reduce or to pass on. A broadcast's root gets none, since its links
 * already carry the whole buffer once. */
static void cut_into_segments(const covey_gpu *gpu, covey_kernel_arguments *arguments)
{
    covey_kernel_work *work = &arguments->single.work;
    const uint64_t bytes = arguments->longest;
    const int spared = work->verb == COVEY_VERB_BROADCAST && gpu->size > 1 ? work->root : -1;
    const uint64_t owners = (uint64_t)gpu->size - (spared >= 0);
    arguments->longest = covey_divide_up(covey_divide_up(bytes, owners), COVEY_KERNEL_GRAIN) * COVEY_KERNEL_GRAIN;
    covey_kernel_side *sides[] = {&work->input, &work->output};
    for (int row = 0; row < 2; row++) {
        covey_word *offsets = arguments->single.offsets[row];
        offsets[0] = 0;
        for (int rank = 0; rank < gpu->size; rank++) {
            offsets[rank + 1] = covey_smaller(offsets[rank] + (rank == spared ? 0 : arguments->longest), bytes);
        }
        sides[row]->only = COVEY_KERNEL_EVERYONE;
        sides[row]->cut = sides[row]->address != 0 ? COVEY_CUT_LISTED : COVEY_CUT_NONE;
    }
}

static unsigned chunk_of(const covey_gpu *gpu, unsigned verb, uint64_t staging_bytes)
{
    const uint64_t slots = 2 * (verb == COVEY_VERB_ALL_GATHER ? 1 : (uint64_t)gpu->size);
    return (unsigned)covey_larger(staging_bytes / slots / COVEY_KERNEL_GRAIN, 1) * COVEY_KERNEL_GRAIN;
}

/* What this rank's buffers allow. The kernel stages unless all ranks' allow the same. */
static bool could_be_direct(unsigned verb, unsigned exposed)
{
    if (is_whole(verb)) {
        return exposed == (COVEY_KERNEL_INPUT_EXPOSED | COVEY_KERNEL_OUTPUT_EXPOSED);
    }
    return (verb == COVEY_VERB_REDUCE_SCATTER ? exposed & COVEY_KERNEL_INPUT_EXPOSED : exposed) != 0;
}

/* Returns how many blocks the call can keep busy. */
static uint64_t plan_large(const covey_gpu *gpu, const covey_operation *operation, covey_gpu_plan *plan)
{
    covey_kernel_arguments *arguments = &plan->arguments;
    const covey_verb verb = operation->verb;
    if (is_whole(verb)) {
        cut_into_segments(gpu, arguments);
    }
    arguments->large_chunk = chunk_of(gpu, verb, gpu->team->live_bytes);
    arguments->spare_chunk = chunk_of(gpu, verb, gpu->team->layout->spare_bytes);

    uint64_t input = 0;
    uint64_t output = 0;
    /* A prologue or an epilogue runs on the rank that has its arguments, so no peer may touch that buffer. */
    plan->must_stage = gpu->size > 1 && (covey_operation_maps_input(operation) ||
                                         (covey_operation_maps_output(operation) && verb == COVEY_VERB_ALL_REDUCE));
    const unsigned exposed = plan->must_stage ? 0 : covey_gpu_expose(gpu, operation, &input, &output);
    arguments->input_reference = input;
    arguments->output_reference = output;
    arguments->flags |= exposed;
    const uint64_t touched = (operation->input_bytes + operation->output_bytes) * (uint64_t)gpu->team->sharers;
    if (touched > gpu->device->identity.l2_bytes / 2) {
        arguments->flags |= COVEY_KERNEL_STREAMING;
    }
    plan->algorithm = could_be_direct(verb, exposed) ? "direct" : gpu->team->direct ? "staged" : "host-staged";
    /* The grid is the least that any rank offers, so a rank with little to send must not judge by its own part. */
    return operation->recv_counts != NULL
               ? COVEY_DEVICE_MAX_BLOCKS
               : covey_divide_up(arguments->longest * (uint64_t)gpu->size, BYTES_PER_LARGE_BLOCK);
}

/* The kernels count in bytes of the call's type, whatever the buffers hold. */
static void plan_maps(const covey_gpu *gpu, const covey_operation *operation, covey_kernel_arguments *arguments)
{
    covey_kernel_work *work = &arguments->single.work;
    const uint64_t element = covey_type_size(operation->type);
    if (work->input.cut == COVEY_CUT_NONE) {
        work->input.bytes = work->input.bytes / covey_type_size(covey_operation_input_type(operation)) * element;
    }
    work->output.bytes = work->output.bytes / covey_type_size(covey_operation_output_type(operation)) * element;
    if (covey_operation_maps_input(operation) && operation->verb == COVEY_VERB_ALL_REDUCE) {
        arguments->single.kept = (uintptr_t)gpu->kept_packets;
    }
    if (operation->arguments != NULL) {
        _Static_assert(sizeof arguments->single.parameters == sizeof operation->arguments->words, "one word each");
        _Static_assert(sizeof arguments->single <= sizeof arguments->works, "so that the argument does not grow");
        memcpy(arguments->single.parameters, operation->arguments->words, sizeof arguments->single.parameters);
    }
}

void covey_gpu_plan_make(const covey_gpu *gpu, const covey_operation *batch, int count, bool captured,
                         covey_gpu_plan *plan)
{
    covey_kernel_arguments *arguments = &plan->arguments;
    memset(arguments, 0, sizeof *arguments);
    arguments->scalar = batch->gpu_scalar != NULL ? (uintptr_t)batch->gpu_scalar : batch->scalar;
    arguments->flags = batch->gpu_scalar != NULL ? COVEY_KERNEL_SCALAR_ON_GPU : 0;
    arguments->longest = batch->count * covey_type_size(batch->type);
    if (batch->counts != NULL) {
        const uint64_t *received = batch->recv_counts != NULL ? batch->recv_counts : batch->counts;
        arguments->longest =
            covey_larger(covey_gpu_offsets(batch, batch->counts, gpu->size, arguments->single.offsets[0]),
                         covey_gpu_offsets(batch, received, gpu->size, arguments->single.offsets[1]));
    }
    arguments->single.work = work_of(batch, arguments->longest);
    if (covey_operation_maps_input(batch) || covey_operation_maps_output(batch)) {
        plan_maps(gpu, batch, arguments);
    }
    plan->operations = 1;
    plan->must_stage = false;
    plan->kernel = covey_gpu_plan_kernel(gpu, batch);
    const uint64_t useful =
        plan->kernel < COVEY_KERNEL_LARGE ? plan_small(gpu, batch, count, plan) : plan_large(gpu, batch, plan);
    arguments->work_count = (unsigned)plan->operations;

    plan->blocks = (unsigned)covey_smaller(covey_larger(useful, 1), COVEY_DEVICE_MAX_BLOCKS);
    plan->timeout = batch->timeout;
    for (int i = 0; i < plan->operations; i++) {
        const unsigned budget = covey_gpu_plan_budget(gpu, captured, batch[i].max_blocks);
        plan->blocks = (unsigned)covey_smaller(plan->blocks, budget);
        plan->timeout = covey_smaller(plan->timeout, batch[i].timeout);
    }
}

/* Mirrors `agree` in kernels/large.cuh, for the staged path, which has the more stages. */
unsigned covey_gpu_plan_stages(const covey_gpu *gpu, const covey_gpu_plan *plan, uint64_t longest)
{
    if (plan->kernel < COVEY_KERNEL_LARGE) {
        return 1;
    }
    const covey_kernel_arguments *arguments = &plan->arguments;
    const unsigned verb = arguments->single.work.verb;
    /* In one context every rank exposes everything, but for an all-to-all in place and some custom ops. */
    if (gpu->team->one_context && gpu->team->direct && verb != COVEY_VERB_ALL_TO_ALL && !plan->must_stage) {
        return 2;
    }
    const unsigned chunk = gpu->team->keeps_staging ? arguments->large_chunk : arguments->spare_chunk;
    const unsigned drain = is_whole(verb) ? 2 : 1;
    return (unsigned)covey_larger(covey_divide_up(longest, chunk), 1) + drain;
}
