/* The frame of dispatch and combine.
 *
 * Blocks with one index take the same tokens of every rank, and need meet only each other. Each has a slice of its
 * rank's staging, with *boxes* in two halves: what a stage writes to one half, the next stage reads there.
 *
 * Across hosts the same stages run, each as a launch that waits for nobody, and a collective takes the place of the
 * meeting. It carries the boxes from one buffer to another, so there are no halves.
 */
#ifndef COVEY_KERNELS_EXPERTS_CUH
#define COVEY_KERNELS_EXPERTS_CUH

#include "experts_arguments.h"
#include "invalid.cuh"

typedef covey_experts_arguments Arguments;

constexpr unsigned THREADS = COVEY_KERNEL_THREADS, WARPS = THREADS / WARP, ALL_LANES = ~0u;
constexpr unsigned WARP_BYTES = WARP * PACKET_BYTES; /* what a warp moves with one instruction */
constexpr unsigned LOADS = 8;                        /* that a thread has under way */

enum { GREETING_BLOCKS, GREETING_TOKENS, GREETING_STAGING, GREETINGS };

/* The tokens of a step, and the bytes of their rows. */
struct Step {
    unsigned first, tokens;
    unsigned begin, end;
};

/* It lies in shared memory. */
struct Plan {
    char *outboxes[COVEY_EXPERTS_MAX_RANKS]; /* in the first half: where this block writes for each rank */
    char *inboxes[COVEY_EXPERTS_MAX_RANKS];  /* and where it reads what each has written */
    covey_experts_cut cut;
    unsigned half_bytes;
    unsigned rank, block;
    unsigned first_stage, last_stage; /* of this launch */
    bool has_large_staging;

    __device__ __forceinline__ char *outbox(unsigned peer, unsigned stage) const
    {
        return outboxes[peer] + stage % 2 * half_bytes;
    }

    __device__ __forceinline__ const char *inbox(unsigned peer, unsigned stage) const
    {
        return inboxes[peer] + (stage - 1) % 2 * half_bytes;
    }

    /* A step that there is not, before the first too, has no tokens. */
    __device__ __forceinline__ Step step(const Arguments &arguments, unsigned index) const
    {
        const unsigned first = block * cut.share + index / cut.columns * cut.batch;
        const unsigned end = min((block + 1) * cut.share, arguments.max_tokens);
        const unsigned begin = index % cut.columns * cut.width;
        return {first, index < cut.steps && first < end ? min(cut.batch, end - first) : 0, begin, begin + cut.width};
    }
};

template <class T> __device__ __forceinline__ T *pointer(u64 address)
{
    return reinterpret_cast<T *>(address);
}

__device__ __forceinline__ bool is_call(const Arguments &arguments)
{
    return arguments.stage.sent == 0;
}

__device__ __forceinline__ unsigned experts_of_rank(const Arguments &arguments)
{
    return arguments.expert_count / arguments.shape.ranks;
}

/* How many of the step's tokens this rank has. */
__device__ __forceinline__ unsigned own_tokens(const Arguments &arguments, const Step &step)
{
    return step.first < arguments.tokens ? min(step.tokens, arguments.tokens - step.first) : 0;
}

__device__ __forceinline__ long long given_choice(const Arguments &arguments, unsigned index)
{
    return arguments.has_wide_indices ? __ldcg(pointer<const long long>(arguments.experts) + index)
                                      : __ldcg(pointer<const int>(arguments.experts) + index);
}

/* The expert of the step's choice `index`, or -1. */
__device__ __forceinline__ int expert_of(const Arguments &arguments, const Step &step, unsigned index)
{
    if (index >= own_tokens(arguments, step) * arguments.shape.top_k) {
        return -1;
    }
    const long long expert = given_choice(arguments, step.first * arguments.shape.top_k + index);
    return static_cast<u64>(expert) < arguments.expert_count ? static_cast<int>(expert) : -1;
}

/* The choice of a step that this thread looks after. The first threads have the peers. */
__device__ __forceinline__ unsigned own_choice()
{
    return THREADS - 1 - threadIdx.x;
}

/* The element of `rows` for the first choice of a token. */
__device__ __forceinline__ int *rows_of(const Arguments &arguments, unsigned rank, unsigned token)
{
    return pointer<int>(arguments.rows) + (rank * arguments.max_tokens + token) * arguments.shape.top_k;
}

/* Each rank starts with another peer, so that at any moment they use different links. */
__device__ __forceinline__ unsigned peer_at(const Arguments &arguments, const Plan &plan, unsigned turn)
{
    const unsigned peer = plan.rank + 1 + turn;
    return peer < arguments.shape.ranks ? peer : peer - arguments.shape.ranks;
}

static __device__ __noinline__ void agree(const covey_device_call *call, const Arguments &arguments, Plan &plan)
{
    unsigned blocks = gridDim.x, tokens = 0;
    bool large = true;
#pragma unroll 1
    for (unsigned peer = 0; peer < arguments.shape.ranks; peer++) {
        blocks = min(blocks, static_cast<unsigned>(covey_device_greeting(call, peer, GREETING_BLOCKS)));
        tokens = max(tokens, static_cast<unsigned>(covey_device_greeting(call, peer, GREETING_TOKENS)));
        large &= covey_device_greeting(call, peer, GREETING_STAGING) != 0;
    }
    const unsigned room = large ? arguments.large_bytes : arguments.spare_bytes;
    plan.cut = covey_experts_cut_up(&arguments.shape, tokens, blocks, arguments.live_bytes, room);
    plan.half_bytes = arguments.shape.boxes / 2 * plan.cut.box_bytes;
    plan.rank = covey_device_call_rank(call);
    plan.has_large_staging = large;
    plan.first_stage = max(1u, covey_device_first_stage(call));
    plan.last_stage = min(covey_experts_last_stage(&plan.cut), covey_device_last_stage(call));
}

/* Returns whether the block has a plan, and stages to run in this launch. */
__device__ __forceinline__ bool make_plan(covey_device_call *call, const Arguments &arguments, Plan &plan)
{
    if (!is_call(arguments)) {
        if (threadIdx.x == 0) {
            plan.cut = arguments.stage.cut;
            plan.half_bytes = 0;
            plan.rank = arguments.stage.rank;
            plan.first_stage = plan.last_stage = arguments.stage.number;
        }
        __syncthreads();
        return true;
    }
    if (covey_device_first_stage(call) == 0 && blockIdx.x == 0 && threadIdx.x < arguments.shape.ranks) {
        covey_device_greet(call, threadIdx.x, GREETING_BLOCKS, gridDim.x);
        covey_device_greet(call, threadIdx.x, GREETING_TOKENS, arguments.tokens);
        covey_device_greet(call, threadIdx.x, GREETING_STAGING, covey_device_has_large_staging(call));
    }
    if (covey_device_last_stage(call) == 0 || covey_device_await_greetings(call, GREETINGS) != COVEY_DEVICE_OK) {
        return false;
    }
    if (threadIdx.x == 0) {
        agree(call, arguments, plan);
    }
    __syncthreads();
    return true;
}

/* A rank that pulls has one box in each half, which all read. One that is pushed to has a box for each rank. */
template <bool Pulls>
__device__ __forceinline__ void find_boxes(const covey_device_call *call, const Arguments &arguments, Plan &plan,
                                           unsigned block)
{
    const unsigned peer = threadIdx.x, census = arguments.shape.census_bytes, box = plan.cut.box_bytes;
    if (peer >= arguments.shape.ranks) {
        return;
    }
    if (is_call(arguments)) {
        const unsigned start = block * (census + arguments.shape.boxes * box) + census;
        char *own = static_cast<char *>(covey_device_staging(call, plan.rank, plan.has_large_staging)) + start;
        char *its = static_cast<char *>(covey_device_staging(call, peer, plan.has_large_staging)) + start;
        plan.outboxes[peer] = Pulls ? own : its + plan.rank * box;
        plan.inboxes[peer] = Pulls ? its : own + peer * box;
    } else {
        const auto &stage = arguments.stage;
        const unsigned slice = peer * plan.cut.blocks + block;
        plan.outboxes[peer] = pointer<char>(stage.sent) + (Pulls ? block : slice) * stage.sent_bytes + census;
        plan.inboxes[peer] = pointer<char>(stage.received) + slice * stage.received_bytes + census;
    }
    if (peer == 0) {
        plan.block = block;
    }
}

/* For a launch that is no call. */
__device__ __forceinline__ bool has_failed_across_hosts(const Arguments &arguments)
{
    const u64 *word = pointer<const u64>(arguments.stage.failure_word);
    return __syncthreads_or(threadIdx.x == 0 && (arguments.stage.has_failed || covey_device_word_poll(word) != 0));
}

/* Runs this launch's stages, and returns whether one remains for the next. Of a Verb, one thread runs `begin` first.
 * Then `prepare` runs while the block waits for the stage before, and `work` after. What the loops need stays in shared
 * memory, since a register that is spilt has to come back from beyond the cache that each meeting clears. */
template <class Verb>
__device__ __forceinline__ bool run_stages(covey_device_call *call, const Arguments &arguments, Plan &plan, Verb &verb)
{
    if (!make_plan(call, arguments, plan)) {
        return true;
    }
#pragma unroll 1
    for (unsigned block = blockIdx.x; block < plan.cut.blocks;) {
        find_boxes<Verb::PULLS>(call, arguments, plan, block);
        if (threadIdx.x == 0) {
            verb.begin();
        }
        __syncthreads();
#pragma unroll 1
        for (unsigned stage = plan.first_stage; stage <= plan.last_stage; stage++) {
            verb.prepare(arguments, plan, stage);
            if (!is_call(arguments) || stage == 1) {
                __syncthreads();
            } else if (covey_device_await(call, stage - 1) != COVEY_DEVICE_OK) {
                return false;
            }
            verb.work(arguments, plan, stage);
            if (is_call(arguments) && stage < covey_experts_last_stage(&plan.cut)) {
                covey_device_arrive(call, stage);
            }
        }
        block = plan.block + gridDim.x;
        __syncthreads();
    }
    return plan.last_stage < covey_experts_last_stage(&plan.cut);
}

#endif
