/* Expert combine, for the output type COVEY_KERNEL_TYPE. A rank adds up the rows that it has of a token, and pushes
 * that one partial sum to the token's rank.
 *
 *     stage s   pushes the weights of step s - 1 to the experts' ranks, pushes the partial sums of step s - 2, and adds
 *               up those that it got of step s - 3
 *
 * Each row is read once and each token written once; all else stays in the boxes.
 */
#include "cache_ptx.cuh"
#include "experts.cuh"
#include "lanes.cuh"

constexpr int TYPE = COVEY_KERNEL_TYPE;
constexpr unsigned BYTES = bytes_of(TYPE), LANES = PACKET_BYTES / BYTES;

/* A step has a partial sum for each token of each rank, and a stage also has the sums of this rank's own. */
constexpr unsigned MAX_SUMS = COVEY_EXPERTS_MAX_RANKS + COVEY_EXPERTS_MAX_BATCH;
constexpr unsigned MAX_TERMS = COVEY_EXPERTS_MAX_CHOICES + THREADS;

template <bool Weighs>
__device__ __forceinline__ void add(float (&sums)[LANES], bool is_first, const Packet &packet, float weight)
{
#pragma unroll
    for (unsigned lane = 0; lane < LANES; lane++) {
        float value;
        decode(TYPE, element_of(packet, BYTES, lane), value);
        value = Weighs ? __fmul_rn(value, weight) : value;
        sums[lane] = is_first ? value : __fadd_rn(sums[lane], value);
    }
}

__device__ __forceinline__ Packet rounded(const float (&sums)[LANES])
{
    Packet packet = {};
#ifdef COVEY_CONVERTS_BFLOAT16_PAIRS
    if (TYPE == TYPE_BFLOAT16) {
#pragma unroll
        for (unsigned lane = 0; lane < LANES; lane += 2) {
            packet.words[lane / 2] = encode_bfloat16_pair(sums[lane], sums[lane + 1]);
        }
        return packet;
    }
#endif
#pragma unroll
    for (unsigned lane = 0; lane < LANES; lane++) {
        set_element(packet, BYTES, lane, encode(TYPE, sums[lane]));
    }
    return packet;
}

/* A partial sum takes streamed rows to a box. A token's sum takes boxes to the streamed output. Each of its tiles is a
 * job for one warp, and a stage's jobs are numbered through all its sums. */
struct Sum {
    char *to;
    const float *weights; /* of the token's choices; null in a token's sum */
    unsigned bytes;
    unsigned first_job, end_job;
    unsigned short first_term;
    unsigned char count; /* with none, a token's sum is 0, and a partial sum NaN */
    bool is_ragged;
};

/* The logarithm of a tile's bytes, which are as many as a warp can have under way at once. */
__device__ __forceinline__ unsigned tile_shift(unsigned count, bool is_ragged)
{
    static_assert(WARP_BYTES == 1 << 9 && LOADS == 8, "these are the sizes of add_tile");
    return is_ragged || count > 4 ? 9 : count > 2 ? 10 : count > 1 ? 11 : 12;
}

/* For a sum of more than half of `Terms` terms, and at most that many unless it is LOADS. With 1, it may have none.
 * Lane i has the weight of term i. */
template <bool IsPartial, unsigned Terms>
__device__ __forceinline__ void add_tile(const Sum &sum, const char *const *terms, unsigned tile, float weight)
{
    constexpr unsigned RUN = LOADS / Terms;
    const unsigned at = (tile * RUN * WARP + threadIdx.x % WARP) * PACKET_BYTES;
    const int left = static_cast<int>(sum.bytes - at);
    const unsigned count = sum.count;
    float sums[LANES];
    Packet packets[Terms][RUN] = {};
#pragma unroll
    for (unsigned term = 0; term < Terms; term++) {
        const bool exists = (Terms > 1 && term <= Terms / 2) || term < count;
        const char *from = terms[exists ? term : 0] + at;
#pragma unroll
        for (unsigned i = 0; i < RUN; i++) {
            if (exists && static_cast<int>(i * WARP_BYTES) < left) {
                packets[term][i] = load_aligned(from + i * WARP_BYTES, IsPartial);
            }
        }
    }
    float weights[Terms];
#pragma unroll
    for (unsigned term = 0; term < Terms; term++) {
        weights[term] = IsPartial ? __shfl_sync(ALL_LANES, weight, term) : 1;
    }
    char *to = sum.to + at;
#pragma unroll
    for (unsigned i = 0; i < RUN; i++) {
#pragma unroll
        for (unsigned term = 0; term < Terms; term++) {
            if (term <= Terms / 2 || term < count) {
                add<IsPartial>(sums, term == 0, packets[term][i], weights[term]);
            }
        }
#pragma unroll 2
        for (unsigned term = Terms; Terms == LOADS && term < count; term++) {
            add<IsPartial>(sums, false, left > 0 ? load_aligned(terms[term] + at, IsPartial) : Packet{},
                           IsPartial ? __shfl_sync(ALL_LANES, weight, term) : 1);
        }
        if (static_cast<int>(i * WARP_BYTES) < left) {
            store_aligned(to + i * WARP_BYTES, rounded(sums), !IsPartial);
        }
    }
}

template <bool IsPartial>
__device__ __forceinline__ void add_aligned_tile(const Sum &sum, const char *const *terms, unsigned tile, float weight)
{
    if (sum.count <= 1) {
        add_tile<IsPartial, 1>(sum, terms, tile, weight);
    } else if (sum.count == 2) {
        add_tile<IsPartial, 2>(sum, terms, tile, weight);
    } else if (sum.count <= 4) {
        add_tile<IsPartial, 4>(sum, terms, tile, weight);
    } else {
        add_tile<IsPartial, LOADS>(sum, terms, tile, weight);
    }
}

/* The warp has added a tile of a token's boxes, which nobody else reads. Each lane discards one of its lines. A peer
 * writes there again only after the next meeting, which orders this like any store. */
__device__ __forceinline__ void discard_tile(const Sum &sum, const char *const *terms, unsigned tile)
{
    static_assert(COVEY_EXPERTS_LINE % CACHE_LINE_BYTES == 0, "a token's place in a box is whole lines");
    const unsigned shift = tile_shift(sum.count, false), offset = threadIdx.x % WARP * CACHE_LINE_BYTES;
    const unsigned term = offset >> shift, at = (tile << shift) + (offset & ((1u << shift) - 1));
    __syncwarp();
    if (term < sum.count && at < sum.bytes) {
        discard_line(terms[term] + at);
    }
}

__device__ __forceinline__ u64 load_element(const char *row, unsigned bytes, unsigned index)
{
    return bytes == 1   ? __ldcg(reinterpret_cast<const unsigned char *>(row) + index)
           : bytes == 2 ? __ldcg(reinterpret_cast<const unsigned short *>(row) + index)
                        : __ldcg(reinterpret_cast<const unsigned *>(row) + index);
}

/* As add_tile for WARP_BYTES, of any alignment and input type. Each lane has LANES elements that lie a warp apart. */
static __device__ __noinline__ void add_ragged_tile(const Arguments &arguments, const Sum &sum,
                                                    const char *const *terms, unsigned tile, float weights)
{
    const bool is_narrow = sum.weights != nullptr && arguments.input_type != TYPE;
    const unsigned first = tile * WARP * LANES + threadIdx.x % WARP, end = sum.bytes / BYTES;
    const unsigned run = is_narrow && arguments.scale_count != 0 ? arguments.hidden / arguments.scale_count : 0;
    float sums[LANES];
#pragma unroll
    for (unsigned i = 0; i < LANES; i++) {
        sums[i] = __fmul_rn(0, weights);
    }
#pragma unroll 1
    for (unsigned term = 0; term < sum.count; term++) {
        const char *from = terms[term];
        const float weight = __shfl_sync(ALL_LANES, weights, term);
        /* The scales divide the rows, so they are also one for each `run` elements of the whole input. */
        const u64 start = reinterpret_cast<u64>(from) - arguments.input, first_scale = run != 0 ? start / run : 0;
        const unsigned skipped = static_cast<unsigned>(start - first_scale * run);
        const float *scales = pointer<const float>(arguments.input_scales) + first_scale;
        unsigned bits[LANES];
        float factors[LANES];
#pragma unroll
        for (unsigned i = 0; i < LANES; i++) {
            const unsigned index = min(first + i * WARP, end - 1);
            bits[i] = static_cast<unsigned>(load_element(from, is_narrow ? 1 : BYTES, index));
            factors[i] = run != 0 ? __ldcg(scales + (skipped + index) / run) : 1;
        }
#pragma unroll
        for (unsigned i = 0; i < LANES; i++) {
            float value;
            decode(!is_narrow                                 ? TYPE
                   : arguments.input_type == TYPE_FLOAT8_E4M3 ? TYPE_FLOAT8_E4M3
                                                              : TYPE_FLOAT8_E5M2,
                   bits[i], value);
            value = __fmul_rn(__fmul_rn(value, factors[i]), weight);
            sums[i] = term == 0 ? value : __fadd_rn(sums[i], value);
        }
    }
#pragma unroll
    for (unsigned i = 0; i < LANES; i++) {
        const unsigned index = first + i * WARP, bits = static_cast<unsigned>(encode(TYPE, sums[i]));
        if (index < end && BYTES == 2) {
            __stcg(reinterpret_cast<unsigned short *>(sum.to) + index, static_cast<unsigned short>(bits));
        } else if (index < end) {
            __stcg(reinterpret_cast<unsigned *>(sum.to) + index, bits);
        }
    }
}

/* It lies in shared memory. A stage is planned while the block waits, so that the jobs need few registers. */
struct Combine {
    static constexpr bool PULLS = false;

    Sum sums[MAX_SUMS];               /* in the order of their jobs */
    const char *terms[MAX_TERMS];     /* top_k places for each sum */
    unsigned char choices[MAX_TERMS]; /* of a partial sum's terms, among their token's */
    float weights[THREADS];           /* to push */
    short holders[THREADS];           /* where to, or -1 */
    u64 planned[2];                   /* for odd and even stages: how many jobs, times 2^32, and how many sums */

    static __device__ __forceinline__ unsigned place_in_box(const Plan &plan, unsigned token)
    {
        return plan.cut.choices_bytes + token * plan.cut.width;
    }

    /* One thread gives a sum its size and its jobs. */
    __device__ __forceinline__ void append(const Arguments &arguments, unsigned stage, const Step &step, Sum sum)
    {
        sum.bytes = min(step.end, arguments.payload_bytes) - min(step.begin, arguments.payload_bytes);
        const unsigned shift = tile_shift(sum.count, sum.is_ragged), jobs = (sum.bytes + (1u << shift) - 1) >> shift;
        const u64 before = atomicAdd(&planned[stage % 2], static_cast<u64>(jobs) << 32 | 1);
        sum.first_job = static_cast<unsigned>(before >> 32);
        sum.end_job = sum.first_job + jobs;
        sums[static_cast<unsigned>(before)] = sum;
    }

    /* A warp lists the boxes of the ranks that have a choice of the token, in rank order. */
    __device__ __forceinline__ void plan_token(const Arguments &arguments, const Plan &plan, unsigned stage,
                                               const Step &step, unsigned token)
    {
        const unsigned top_k = arguments.shape.top_k, lane = threadIdx.x % WARP;
        const int expert = lane < top_k ? expert_of(arguments, step, token * top_k + lane) : -1;
        const unsigned rank = expert >= 0 ? expert / experts_of_rank(arguments) : ~0u;
        unsigned lower = 0;
        bool is_first = expert >= 0;
#pragma unroll 1
        for (unsigned other = 0; other < top_k; other++) {
            const unsigned its = __shfl_sync(ALL_LANES, rank, other);
            lower |= static_cast<unsigned>(its < rank) << other;
            is_first &= its != rank || other >= lane;
        }
        const unsigned firsts = __ballot_sync(ALL_LANES, is_first);
        if (is_first) {
            terms[token * top_k + __popc(firsts & lower)] = plan.inbox(rank, stage) + place_in_box(plan, token);
        }
        if (lane == 0) {
            Sum sum = {};
            sum.to = pointer<char>(arguments.output) + static_cast<u64>(step.first + token) * arguments.payload_bytes +
                     step.begin;
            sum.first_term = token * top_k;
            sum.count = __popc(firsts);
            sum.is_ragged = (arguments.output | arguments.payload_bytes) % PACKET_BYTES != 0;
            append(arguments, stage, step, sum);
        }
    }

    /* A warp lists this rank's rows of a token of another, or its own, in the order of the choices. */
    __device__ __forceinline__ void plan_partial(const Arguments &arguments, const Plan &plan, unsigned stage,
                                                 const Step &step, unsigned index)
    {
        const unsigned top_k = arguments.shape.top_k, lane = threadIdx.x % WARP;
        const unsigned token = index / arguments.shape.ranks, first_term = (plan.cut.batch + index) * top_k;
        const unsigned source = peer_at(arguments, plan, index % arguments.shape.ranks);
        const int row = lane < top_k ? __ldcg(rows_of(arguments, source, step.first + token) + lane) : -1;
        const unsigned lanes = __ballot_sync(ALL_LANES, row >= 0);
        const bool lacks_a_row = __ballot_sync(ALL_LANES, row >= static_cast<int>(arguments.capacity)) != 0;
        const bool is_narrow = arguments.input_type != TYPE;
        if (row >= 0) {
            const unsigned term = first_term + __popc(lanes & ((1u << lane) - 1));
            const u64 element = static_cast<u64>(row) * arguments.hidden + step.begin / BYTES;
            terms[term] = pointer<const char>(arguments.input) + element * (is_narrow ? 1 : BYTES);
            choices[term] = lane;
        }
        if (lane == 0 && lanes != 0) {
            Sum sum = {};
            sum.to = plan.outbox(source, stage) + place_in_box(plan, token);
            sum.weights = reinterpret_cast<const float *>(plan.inbox(source, stage)) + token * top_k;
            sum.first_term = first_term;
            sum.count = lacks_a_row ? 0 : __popc(lanes);
            sum.is_ragged = (arguments.input | arguments.payload_bytes) % PACKET_BYTES != 0 || is_narrow;
            append(arguments, stage, step, sum);
        }
    }

    __device__ __forceinline__ void begin()
    {
        planned[0] = planned[1] = 0;
    }

    /* The first warp is left out, since it is still telling the peers of the stage before. */
    __device__ __forceinline__ void prepare(const Arguments &arguments, const Plan &plan, unsigned stage)
    {
        const Step weighed = plan.step(arguments, stage - 1);
        const unsigned choice = own_choice(), top_k = arguments.shape.top_k;
        const bool has_weight = arguments.weights != 0 && choice < own_tokens(arguments, weighed) * top_k;
        const float weight =
            has_weight ? __ldcg(pointer<const float>(arguments.weights) + weighed.first * top_k + choice) : 1;
        const int expert = expert_of(arguments, weighed, choice);

        const Step pushed = plan.step(arguments, stage - 2), added = plan.step(arguments, stage - 3);
        const unsigned tokens = own_tokens(arguments, added);
        const unsigned end = threadIdx.x >= WARP ? tokens + pushed.tokens * arguments.shape.ranks : 0;
#pragma unroll 1
        for (unsigned index = threadIdx.x / WARP - 1; index < end; index += WARPS - 1) {
            if (index < tokens) {
                plan_token(arguments, plan, stage, added, index);
            } else {
                plan_partial(arguments, plan, stage, pushed, index - tokens);
            }
        }
        weights[choice] = weight;
        holders[choice] = expert >= 0 ? expert / experts_of_rank(arguments) : -1;
    }

    __device__ __forceinline__ void work(const Arguments &arguments, const Plan &plan, unsigned stage)
    {
        if (holders[own_choice()] >= 0) {
            __stcg(reinterpret_cast<float *>(plan.outbox(holders[own_choice()], stage)) + own_choice(),
                   weights[own_choice()]);
        }
        if (threadIdx.x == 0) {
            planned[(stage + 1) % 2] = 0;
        }
        const Sum *sum = sums;
#pragma unroll 1
        for (unsigned job = threadIdx.x / WARP; job < planned[stage % 2] >> 32; job += WARPS) {
            while (job >= sum->end_job) {
                sum++;
            }
            const unsigned tile = job - sum->first_job, lane = threadIdx.x % WARP;
            const bool is_partial = sum->weights != nullptr;
            float weight = is_partial ? __uint_as_float(static_cast<unsigned>(nan_of(TYPE_FLOAT32))) : 1;
            if (is_partial && lane < sum->count) {
                weight = __ldcg(sum->weights + choices[sum->first_term + lane]);
            }
            if (sum->is_ragged) {
                add_ragged_tile(arguments, *sum, terms + sum->first_term, tile, weight);
            } else if (is_partial) {
                add_aligned_tile<true>(*sum, terms + sum->first_term, tile, weight);
            } else {
                add_aligned_tile<false>(*sum, terms + sum->first_term, tile, weight);
                if (is_call(arguments) && plan.has_large_staging) { /* the spare one may be host memory */
                    discard_tile(*sum, terms + sum->first_term, tile);
                }
            }
        }
    }
};

extern "C" __global__ void __launch_bounds__(COVEY_KERNEL_THREADS, 2)
    covey_combine_kernel(const __grid_constant__ covey_experts_arguments arguments)
{
    __shared__ covey_device_call call;
    __shared__ Plan plan;
    __shared__ Combine combine;
    bool runs = true;
    if (is_call(arguments)) {
        runs = covey_device_call_begin(&call, &arguments.launch, true) == COVEY_DEVICE_OK;
    } else {
        covey_device_follow_stream();
    }
    const bool paused = runs && run_stages(&call, arguments, plan, combine);
    if (!is_call(arguments)) {
        return;
    }
    if (covey_device_call_leave(&call)) {
        fill_with_nan(pointer<char>(arguments.output), static_cast<u64>(arguments.tokens) * arguments.payload_bytes,
                      TYPE);
    }
    covey_device_call_end(&call, paused);
}
