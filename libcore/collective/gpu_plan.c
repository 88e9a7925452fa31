#include "collective/gpu_plan.h"

#include <stdlib.h>
#include <string.h>

#include "base/types.h"
#include "collective/gpu_team.h"

#define KIB UINT64_C(1024)
#define ROW_BYTES (UINT64_C(32) * COVEY_KERNEL_PACKET_BYTES)

/* Packets double the bytes on the wire, and a one-hop all-reduce sends the whole buffer to every peer. Up to this many
 * bytes sent by a rank, that costs less than the meetings that it saves. */
#define SMALL_LIMIT (1024 * KIB)

/* Enough for NVLink, and it leaves most of the GPU to the job. */
#define BLOCKS_ON_OWN_GPU 32

#define BYTES_PER_LARGE_BLOCK (16 * KIB)

static uint64_t knob(const char *name, uint64_t fallback) /*TUNE*/
{
    const char *text = getenv(name);
    return text ? strtoull(text, NULL, 0) : fallback;
}

static uint64_t smaller(uint64_t a, uint64_t b)
{
    return a < b ? a : b;
}

static uint64_t larger(uint64_t a, uint64_t b)
{
    return a > b ? a : b;
}

static uint64_t divide_up(uint64_t a, uint64_t b)
{
    return a / b + (a % b != 0);
}

unsigned covey_gpu_block_budget(const covey_gpu *gpu, int sharers, int max_blocks)
{
    /* A multiprocessor holds two blocks. Ranks that share a GPU take one each by default, so two communicators fit. */
    const uint64_t multiprocessors = (uint64_t)gpu->device->identity.multiprocessors;
    const uint64_t resident = 2 * multiprocessors / larger((uint64_t)sharers, 1);
    uint64_t blocks = sharers == 0 ? resident : sharers == 1 ? smaller(BLOCKS_ON_OWN_GPU, resident / 2) : resident / 2;
    if (max_blocks != 0) {
        blocks = smaller((uint64_t)max_blocks, resident);
    }
    return (unsigned)larger(1, smaller(blocks, COVEY_DEVICE_MAX_BLOCKS));
}

uint64_t covey_gpu_offsets(const covey_operation *operation, const uint64_t *counts, int size, uint64_t *offsets)
{
    const uint64_t element = covey_type_size(operation->type);
    uint64_t longest = 0;
    offsets[0] = 0;
    for (int rank = 0; rank < size; rank++) {
        const uint64_t bytes = (counts != NULL ? counts[rank] : operation->count) * element;
        offsets[rank + 1] = offsets[rank] + bytes;
        longest = larger(longest, bytes);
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
    return (operation->input_bytes == 0 || *input != 0 ? COVEY_KERNEL_INPUT_EXPOSED : 0u) |
           (operation->output_bytes == 0 || *output != 0 ? COVEY_KERNEL_OUTPUT_EXPOSED : 0u);
}

static covey_kernel_work work_of(const covey_operation *operation)
{
    return (covey_kernel_work){.input = operation->input_bytes != 0 ? (uintptr_t)operation->input : 0,
                               .output = operation->output_bytes != 0 ? (uintptr_t)operation->output : 0,
                               .bytes = operation->count * covey_type_size(operation->type),
                               .verb = (unsigned char)operation->verb,
                               .type = (unsigned char)covey_type_real(operation->type),
                               .op = (unsigned char)operation->op,
                               .root = (unsigned char)operation->root};
}

static bool is_whole(unsigned verb)
{
    return verb == COVEY_VERB_ALL_REDUCE || verb == COVEY_VERB_REDUCE || verb == COVEY_VERB_BROADCAST;
}

static uint64_t packets_of(const covey_kernel_work *work)
{
    return divide_up(work->bytes, ROW_BYTES) * 32;
}

/* The most packets that a small call sends to each peer. */
static uint64_t small_packets(const covey_gpu *gpu)
{
    const uint64_t setting = covey_comm_settings(gpu->comm)->gpu_small_limit;
    const uint64_t capacity = gpu->team->layout->peer_packets;
    if (setting == 0 && gpu->team->gated) {
        return capacity; /* a stage costs a context switch, and a small call has the fewest */
    }
    const uint64_t bytes = (setting != 0 ? setting : SMALL_LIMIT) / larger((uint64_t)gpu->size - 1, 1);
    return smaller(capacity, divide_up(bytes, ROW_BYTES) * 32);
}

static bool can_fuse(const covey_operation *operation)
{
    return operation->counts == NULL && !operation->copy_engine && operation->op != COVEY_PREMUL_SUM;
}

/* Returns how many threads the works can keep busy. */
static uint64_t plan_small(const covey_gpu *gpu, const covey_operation *batch, int count, covey_gpu_plan *plan)
{
    covey_kernel_arguments *arguments = &plan->arguments;
    const uint64_t most = small_packets(gpu);
    uint64_t packets = 0;
    uint64_t threads = 0;
    for (const covey_kernel_work *work = &arguments->first;;) {
        packets += packets_of(work);
        threads += packets_of(work) * (work->verb == COVEY_VERB_ALL_REDUCE ? 1 : (uint64_t)gpu->size);
        const int index = plan->operations;
        if (index == count || index == COVEY_KERNEL_MAX_WORKS || !can_fuse(batch) || !can_fuse(&batch[index])) {
            break;
        }
        covey_kernel_work next = work_of(&batch[index]);
        if (packets + packets_of(&next) > most) {
            break;
        }
        next.first_packet = (unsigned)packets;
        arguments->rest.others[index - 1] = next;
        work = &arguments->rest.others[index - 1];
        plan->kernel = covey_gpu_kernel_of(&batch[index]) == plan->kernel ? plan->kernel : COVEY_KERNEL_ANY;
        plan->operations++;
    }
    arguments->flags |= COVEY_KERNEL_SMALL;
    plan->algorithm = "one-hop";
    return threads;
}

static unsigned chunk_of(const covey_gpu *gpu, unsigned verb, uint64_t staging_bytes)
{
    const uint64_t slots = 2 * (verb == COVEY_VERB_ALL_GATHER ? 1 : (uint64_t)gpu->size);
    return (unsigned)larger(staging_bytes / slots / COVEY_KERNEL_GRAIN, 1) * COVEY_KERNEL_GRAIN;
}

/* Returns how many bytes the blocks share out, at the least. */
static uint64_t plan_large(const covey_gpu *gpu, const covey_operation *operation, covey_gpu_plan *plan)
{
    covey_kernel_arguments *arguments = &plan->arguments;
    const covey_kernel_work *work = &arguments->first;
    const uint64_t size = (uint64_t)gpu->size;
    const uint64_t owners = larger(size - (work->verb == COVEY_VERB_BROADCAST), 1);
    arguments->segment = divide_up(divide_up(work->bytes, owners), COVEY_KERNEL_GRAIN) * COVEY_KERNEL_GRAIN;
    arguments->longest = is_whole(work->verb) ? arguments->segment : work->bytes;
    arguments->large_chunk = chunk_of(gpu, work->verb, gpu->team->live_bytes);
    arguments->spare_chunk = chunk_of(gpu, work->verb, gpu->team->layout->spare_bytes);

    uint64_t input = 0;
    uint64_t output = 0;
    const unsigned exposed = covey_gpu_expose(gpu, operation, &input, &output);
    arguments->input_reference = input;
    arguments->output_reference = output;
    arguments->flags |= exposed;
    const uint64_t touched = (operation->input_bytes + operation->output_bytes) * (uint64_t)gpu->team->sharers;
    const bool both = exposed == (COVEY_KERNEL_INPUT_EXPOSED | COVEY_KERNEL_OUTPUT_EXPOSED);
    if (touched > gpu->device->identity.l2_bytes / 2 * knob("COVEY_X_STREAM", 1)) {
        arguments->flags |= COVEY_KERNEL_STREAMING;
    }
    /* What this rank's buffers allow; the kernel stages unless all ranks' do. */
    const bool direct = is_whole(work->verb)                      ? both
                        : work->verb == COVEY_VERB_REDUCE_SCATTER ? (exposed & COVEY_KERNEL_INPUT_EXPOSED) != 0
                                                                  : exposed != 0;
    plan->algorithm = direct ? "direct" : gpu->team->direct ? "staged" : "host-staged";
    /* The grid is the least that any rank offers, so a rank with little to send must not judge by its own part. */
    return operation->recv_counts != NULL ? UINT64_MAX : arguments->longest * size;
}

void covey_gpu_plan_make(const covey_gpu *gpu, const covey_operation *batch, int count, bool captured,
                         covey_gpu_plan *plan)
{
    covey_kernel_arguments *arguments = &plan->arguments;
    memset(arguments, 0, offsetof(covey_kernel_arguments, rest));
    arguments->first = work_of(batch);
    arguments->scalar = batch->gpu_scalar != NULL ? (uintptr_t)batch->gpu_scalar : batch->scalar;
    arguments->flags = batch->gpu_scalar != NULL ? COVEY_KERNEL_SCALAR_ON_GPU : 0;
    if (batch->counts != NULL) {
        uint64_t offsets[2][COVEY_GPU_MAX_RANKS + 1];
        const uint64_t *received = batch->recv_counts != NULL ? batch->recv_counts : batch->counts;
        arguments->first.bytes = larger(covey_gpu_offsets(batch, batch->counts, gpu->size, offsets[0]),
                                        covey_gpu_offsets(batch, received, gpu->size, offsets[1]));
        memcpy(arguments->rest.offsets, offsets, sizeof offsets);
        arguments->flags |= COVEY_KERNEL_UNEVEN;
    }
    plan->operations = 1;
    plan->kernel = covey_gpu_kernel_of(batch);

    /* No rank knows all the sizes of an uneven all-to-all, so none can know that it is small. */
    const bool small = batch->recv_counts == NULL && packets_of(&arguments->first) <= small_packets(gpu);
    const uint64_t useful =
        small ? divide_up(plan_small(gpu, batch, count, plan), COVEY_KERNEL_THREADS)
              : divide_up(plan_large(gpu, batch, plan), knob("COVEY_X_PER_BLOCK", BYTES_PER_LARGE_BLOCK));
    arguments->work_count = (unsigned)plan->operations;

    const covey_gpu_team *team = gpu->team;
    const bool waits = gpu->size > 1 && !team->gated && (captured || !team->never_spins);
    plan->blocks = (unsigned)smaller(larger(useful, 1), COVEY_DEVICE_MAX_BLOCKS);
    plan->timeout = batch->timeout;
    for (int i = 0; i < plan->operations; i++) {
        plan->blocks = (unsigned)smaller(plan->blocks,
                                         covey_gpu_block_budget(gpu, waits ? team->sharers : 0, batch[i].max_blocks));
        plan->timeout = smaller(plan->timeout, batch[i].timeout);
    }
}

/* Mirrors `agree` in kernels/large.cuh, for the staged path, which has the more stages. */
unsigned covey_gpu_plan_stages(const covey_gpu *gpu, const covey_gpu_plan *plan, uint64_t longest)
{
    const covey_kernel_arguments *arguments = &plan->arguments;
    if (arguments->flags & COVEY_KERNEL_SMALL) {
        return 1;
    }
    const unsigned verb = arguments->first.verb;
    const bool large_staging = gpu->team->staging_lock != 0;
    const uint64_t chunks =
        larger(divide_up(longest, large_staging ? arguments->large_chunk : arguments->spare_chunk), 1);
    return (unsigned)chunks + (is_whole(verb) ? 3 : verb == COVEY_VERB_ALL_GATHER ? 2 : 1);
}
