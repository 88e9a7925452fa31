/* An all-reduce or a reduce-scatter with narrow transport, among the GPUs of one host. It is the staged pipeline of
 * large.cuh, with the same meetings, and with tasks in place of copies:
 *
 *     push     a chunk of each peer's piece is packed into that peer's staging
 *     combine  the owner adds them to its own; in an all-reduce it packs the sum into its staging
 *     pull     every rank unpacks all the sums, its own too, and so all get the same bits
 *
 * Each half of a rank's staging has a slot for every other rank, and last one for the sum. A block has the same slice
 * of every slot on all ranks, and of its scales.
 */
#include "invalid.cuh"
#include "narrow.cuh"

typedef covey_narrow_arguments Arguments;
typedef Narrow<COVEY_NARROW_TYPE, COVEY_NARROW_WIRE> Work;

enum : unsigned { OFFER_BLOCKS = 0xffff, OFFER_STAGING = 1u << 16 };
enum { PUSH, COMBINE, PULL };

/* What the ranks agreed on, and the tasks of this stage. It lies in shared memory. */
struct Plan {
    Task tasks[2 * COVEY_DEVICE_MAX_RANKS]; /* the pushes, the combining and the pulls */
    unsigned blocks, chunk, chunks, slice, slot_bytes;
    unsigned stages;
    bool is_large;
};

__device__ __forceinline__ unsigned round_up(unsigned value, unsigned unit)
{
    return (value + unit - 1) / unit * unit;
}

/* The host mirrors the count of stages, and leaves room for the rounding of a slot. */
__device__ __forceinline__ void agree(const covey_device_call *call, const Arguments &arguments, Plan &plan)
{
    unsigned offers = ~0u, blocks = OFFER_BLOCKS;
#pragma unroll 1
    for (int peer = 0; peer < covey_device_call_size(call); peer++) {
        const unsigned offer = static_cast<unsigned>(covey_device_greeting(call, peer, 0));
        offers &= offer;
        blocks = min(blocks, offer & OFFER_BLOCKS);
    }
    plan.blocks = blocks;
    plan.is_large = offers & OFFER_STAGING;
    const unsigned most = plan.is_large ? arguments.large_chunk : arguments.spare_chunk;
    const u64 longest = arguments.longest;
    plan.chunks = longest <= most ? 1 : static_cast<unsigned>((longest + most - 1) / most);
    plan.chunk = longest <= most ? round_up(static_cast<unsigned>(longest), COVEY_NARROW_GRAIN) : most;
    plan.slice = round_up((plan.chunk + blocks - 1) / blocks, COVEY_NARROW_GRAIN);
    const unsigned scale_bytes = Work::PACKED == 1 ? plan.chunk / COVEY_NARROW_BLOCK * sizeof(float) : 0;
    plan.slot_bytes = round_up(plan.chunk * Work::PACKED + scale_bytes, LINE_BYTES);
    /* Staging that peers pull from is free for another communicator only after one more meeting. */
    const bool lingers = plan.is_large && covey_device_shares_large_staging(call);
    plan.stages = plan.chunks + (arguments.gathers ? PULL + lingers : COMBINE);
}

/* Peers are listed starting after this rank, so that at any moment ranks use different links. */
__device__ __forceinline__ Task plan_task(const covey_device_call *call, const Arguments &arguments, const Plan &plan,
                                          int index, unsigned stage)
{
    const int rank = covey_device_call_rank(call), size = covey_device_call_size(call);
    const int phase = index < size - 1 ? PUSH : index == size - 1 ? COMBINE : PULL;
    const int owner = (rank + 1 + index) % size;
    const unsigned chunk = stage - 1 - phase;
    const u64 skipped = static_cast<u64>(chunk) * plan.chunk;
    const u64 length = arguments.starts[owner + 1] - arguments.starts[owner];
    Task task = {};
    if (chunk >= plan.chunks || skipped >= length) {
        return task;
    }
    const u64 offset = (arguments.starts[owner] + skipped) * Work::PLAIN;
    char *slots = static_cast<char *>(covey_device_staging(call, owner, plan.is_large)) +
                  static_cast<u64>(chunk % 2 * size) * plan.slot_bytes;
    char *sum = slots + static_cast<u64>(size - 1) * plan.slot_bytes;
    task.count = static_cast<unsigned>(min(length - skipped, static_cast<u64>(plan.chunk)));
    task.stride = plan.slot_bytes;
    task.scales_offset = plan.chunk;
    if (phase == PUSH) {
        task.own = arguments.input + offset;
        task.target = slots + static_cast<u64>(rank - (rank > owner)) * plan.slot_bytes;
        task.packs = 1;
    } else if (phase == COMBINE) {
        task.own = arguments.input + offset;
        task.own_place = rank;
        task.packed = slots;
        task.packed_terms = size - 1;
        task.divisor = arguments.divisor;
        task.target = arguments.gathers ? sum : arguments.output + skipped * Work::PLAIN;
        task.packs = arguments.gathers;
    } else {
        task.packed = sum;
        task.packed_terms = 1;
        task.target = arguments.output + offset;
    }
    return task;
}

/* Returns whether a stage remains for the next launch. */
__device__ __forceinline__ bool run_narrow(covey_device_call *call, const Arguments &arguments, Plan &plan)
{
    const int size = covey_device_call_size(call), tasks = arguments.gathers ? 2 * size : size;
    /* Threads that plan are not those that meet, so that the two overlap. */
    const int planner = static_cast<int>(threadIdx.x) - COVEY_DEVICE_MAX_RANKS;
    if (covey_device_first_stage(call) == 0) {
        if (blockIdx.x == 0 && planner >= 0 && planner < size) {
            covey_device_greet(call, planner, 0,
                               gridDim.x | (covey_device_has_large_staging(call) ? OFFER_STAGING : 0u));
        }
        if (covey_device_last_stage(call) == 0) {
            return true;
        }
    }
    if (covey_device_await_greetings(call, 1) != COVEY_DEVICE_OK) {
        return false;
    }
    if (threadIdx.x == 0) {
        agree(call, arguments, plan);
    }
    __syncthreads();

    const unsigned last = blockIdx.x < plan.blocks ? min(plan.stages, covey_device_last_stage(call)) : 0;
#pragma unroll 1
    for (unsigned stage = max(1u, covey_device_first_stage(call)); stage <= last; stage++) {
        if (planner >= 0 && planner < tasks) {
            plan.tasks[planner] = plan_task(call, arguments, plan, planner, stage);
        }
        if (stage == 1) {
            __syncthreads();
        } else if (covey_device_await(call, stage - 1) != COVEY_DEVICE_OK) {
            return false;
        }
        Share share = {blockIdx.x * plan.slice, (blockIdx.x + 1) * plan.slice, threadIdx.x / WARP,
                       COVEY_KERNEL_THREADS / WARP};
#pragma unroll 1
        for (int index = 0; index < tasks; index++) {
            Work::run<true>(plan.tasks[index], share, arguments.is_streamed);
        }
        if (stage < plan.stages) {
            covey_device_arrive(call, stage);
        }
    }
    return covey_device_last_stage(call) < plan.stages;
}

extern "C" __global__ void __launch_bounds__(COVEY_KERNEL_THREADS, 2)
    covey_narrow(const __grid_constant__ covey_narrow_arguments arguments)
{
    __shared__ covey_device_call call;
    __shared__ Plan plan;
    const bool began = covey_device_call_begin(&call, &arguments.launch, true) == COVEY_DEVICE_OK;
    const bool paused = began && run_narrow(&call, arguments, plan);
    if (covey_device_call_leave(&call)) {
        const int rank = covey_device_call_rank(&call), size = covey_device_call_size(&call);
        const u64 count =
            arguments.gathers ? arguments.starts[size] : arguments.starts[rank + 1] - arguments.starts[rank];
        fill_with_nan(arguments.output, count * Work::PLAIN, COVEY_NARROW_TYPE);
    }
    covey_device_call_end(&call, paused);
}
