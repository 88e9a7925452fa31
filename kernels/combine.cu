/* Expert combine, for the output type COVEY_KERNEL_TYPE. A rank adds up the rows that it has of a token, and pushes
 * that one partial sum to the token's rank.
 *
 *     stage s   pushes the weights of step s - 1 to the experts' ranks, pushes the partial sums of step s - 2, and adds
 *               up those that it got of step s - 3
 *
 * Each row is read once and each token written once; all else stays in the boxes.
 */
#include "experts.cuh"
#include "lanes.cuh"

constexpr int TYPE = COVEY_KERNEL_TYPE;
constexpr unsigned BYTES = bytes_of(TYPE), LANES = PACKET_BYTES / BYTES;

/* A step has a list for each token of each rank, and a stage also has those of this rank's own. */
constexpr unsigned MAX_LISTS = 2 * COVEY_EXPERTS_MAX_RANKS, MAX_TERMS = COVEY_EXPERTS_MAX_CHOICES + THREADS;

/* Adding a term to it gives that term, whatever its sign. */
__device__ __forceinline__ float neutral(unsigned terms)
{
    return terms != 0 ? -0.0f : 0.0f;
}

template <bool Weighs> __device__ __forceinline__ void add(float (&sums)[LANES], const Packet &packet, float weight)
{
#pragma unroll
    for (unsigned lane = 0; lane < LANES; lane++) {
        float value;
        decode(TYPE, element_of(packet, BYTES, lane), value);
        sums[lane] = __fadd_rn(sums[lane], Weighs ? __fmul_rn(value, weight) : value);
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

/* The terms of one sum. A partial sum takes streamed rows to a box, and lane i has the weight of term i. A token's sum
 * takes boxes to the streamed output. */
struct Sum {
    const char *const *terms;
    char *to;
    unsigned count, bytes;
    float weight;
};

/* A warp does the LOADS / Terms * WARP_BYTES from `tile` on, with all their loads under way at once. The sum has at
 * most `Terms` terms, unless that is LOADS. */
template <bool IsPartial, unsigned Terms> __device__ __forceinline__ void add_tile(const Sum &sum, unsigned tile)
{
    constexpr unsigned RUN = LOADS / Terms;
    const unsigned at = tile + threadIdx.x % WARP * PACKET_BYTES;
    float sums[LANES];
    unsigned first = 0;
    do {
        Packet packets[Terms][RUN] = {};
#pragma unroll
        for (unsigned term = 0; term < Terms; term++) {
            const bool exists = first + term < sum.count;
            const char *from = sum.terms[exists ? first + term : 0] + at;
#pragma unroll
            for (unsigned i = 0; i < RUN; i++) {
                if (exists && at + i * WARP_BYTES < sum.bytes) {
                    packets[term][i] = load_aligned(from + i * WARP_BYTES, IsPartial);
                }
            }
        }
#pragma unroll
        for (unsigned i = 0; i < RUN; i++) {
#pragma unroll
            for (unsigned lane = 0; lane < LANES; lane++) {
                sums[lane] = first == 0 ? neutral(sum.count) : sums[lane];
            }
#pragma unroll
            for (unsigned term = 0; term < Terms; term++) {
                if (first + term < sum.count) {
                    add<IsPartial>(sums, packets[term][i],
                                   IsPartial ? __shfl_sync(ALL_LANES, sum.weight, first + term) : 1);
                }
            }
            if ((Terms < LOADS || first + Terms >= sum.count) && at + i * WARP_BYTES < sum.bytes) {
                store_aligned(sum.to + at + i * WARP_BYTES, rounded(sums), !IsPartial);
            }
        }
        first += Terms;
    } while (Terms == LOADS && first < sum.count);
}

__device__ __forceinline__ u64 load_element(const char *row, unsigned bytes, unsigned index)
{
    return bytes == 1   ? __ldcg(reinterpret_cast<const unsigned char *>(row) + index)
           : bytes == 2 ? __ldcg(reinterpret_cast<const unsigned short *>(row) + index)
                        : __ldcg(reinterpret_cast<const unsigned *>(row) + index);
}

/* As add_tile for WARP_BYTES, of any alignment and input type. Each lane has LANES elements that lie a warp apart. */
static __device__ __noinline__ void add_ragged_tile(const Arguments &arguments, Sum sum, unsigned tile, bool is_partial)
{
    const bool is_narrow = is_partial && arguments.input_type != TYPE;
    const unsigned first = tile / BYTES + threadIdx.x % WARP, end = sum.bytes / BYTES;
    const unsigned run = is_narrow && arguments.scale_count != 0 ? arguments.hidden / arguments.scale_count : 0;
    float sums[LANES];
#pragma unroll
    for (unsigned i = 0; i < LANES; i++) {
        sums[i] = neutral(sum.count);
    }
#pragma unroll 1
    for (unsigned term = 0; term < sum.count; term++) {
        const char *from = sum.terms[term];
        const float weight = __shfl_sync(ALL_LANES, sum.weight, term);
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
            sums[i] = __fadd_rn(sums[i], __fmul_rn(__fmul_rn(value, factors[i]), weight));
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

/* It lies in shared memory. Of a stage's lists, the tokens' sums come first. Each has room for top_k terms. */
struct Combine {
    static constexpr bool PULLS = false;

    const char *terms[MAX_TERMS];
    unsigned char choices[MAX_TERMS]; /* of a partial sum's terms, among their token's */
    unsigned char counts[MAX_LISTS];
    struct {
        float weight;
        int rank; /* or -1 */
    } pushes[THREADS];
    Step partial, final;

    static __device__ __forceinline__ unsigned bytes_in(const Arguments &arguments, const Step &step)
    {
        return min(step.end, arguments.payload_bytes) - min(step.begin, arguments.payload_bytes);
    }

    static __device__ __forceinline__ unsigned place_in_box(const Plan &plan, unsigned token)
    {
        return plan.cut.choices_bytes + token * plan.cut.width;
    }

    /* A warp lists the boxes of the ranks that have a choice of the token, in rank order. */
    __device__ __forceinline__ void list_ranks(const Arguments &arguments, const Plan &plan, unsigned stage,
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
            counts[token] = __popc(firsts);
        }
    }

    /* A warp lists this rank's rows of a token of `source`, in the order of the choices. */
    __device__ __forceinline__ void list_rows(const Arguments &arguments, const Step &step, unsigned source,
                                              unsigned token, unsigned list)
    {
        const unsigned top_k = arguments.shape.top_k, lane = threadIdx.x % WARP;
        const unsigned row = lane < top_k ? __ldcg(rows_of(arguments, source, step.first + token) + lane) : ~0u;
        const unsigned lanes = __ballot_sync(ALL_LANES, row < arguments.capacity);
        if (row < arguments.capacity) {
            const unsigned term = list * top_k + __popc(lanes & ((1u << lane) - 1));
            const u64 element = static_cast<u64>(row) * arguments.hidden + step.begin / BYTES;
            terms[term] = pointer<const char>(arguments.input) + element * (arguments.input_type == TYPE ? BYTES : 1);
            choices[term] = lane;
        }
        if (lane == 0) {
            counts[list] = __popc(lanes);
        }
    }

    /* The first warp is left out, since it is still telling the peers of the stage before. */
    __device__ __forceinline__ void prepare(const Arguments &arguments, const Plan &plan, unsigned stage)
    {
        const Step weighed = plan.step(arguments, stage - 1), pushed = plan.step(arguments, stage - 2);
        Step added = plan.step(arguments, stage - 3);
        added.tokens = own_tokens(arguments, added);
        if (threadIdx.x == THREADS - 1) {
            partial = pushed;
            final = added;
        }
        const unsigned choice = THREADS - 1 - threadIdx.x, ranks = arguments.shape.ranks;
        const bool has_weight =
            arguments.weights != 0 && choice < own_tokens(arguments, weighed) * arguments.shape.top_k;
        const float *weights = pointer<const float>(arguments.weights) + weighed.first * arguments.shape.top_k;
        const float weight = has_weight ? __ldcg(weights + choice) : 1;
        const int expert = expert_of(arguments, weighed, choice);
        const unsigned lists = threadIdx.x >= WARP ? added.tokens + pushed.tokens * ranks : 0;
#pragma unroll 1
        for (unsigned list = threadIdx.x / WARP - 1; list < lists; list += WARPS - 1) {
            const unsigned index = list - added.tokens;
            if (list < added.tokens) {
                list_ranks(arguments, plan, stage, added, list);
            } else {
                list_rows(arguments, pushed, peer_at(arguments, plan, index % ranks), index / ranks, list);
            }
        }
        pushes[choice] = {weight, expert >= 0 ? static_cast<int>(expert / experts_of_rank(arguments)) : -1};
    }

    /* Tiles are dealt to the warps in turn, and the deal carries on from one sum to the next. `turn` is this warp's
     * next tile of the sum, and is returned for the next sum. */
    template <bool IsPartial>
    static __device__ __forceinline__ unsigned add_list(const Arguments &arguments, const Sum &sum, bool is_ragged,
                                                        unsigned turn)
    {
        const unsigned shift = shift_of(sum.count, is_ragged);
        unsigned tile = turn << shift;
#pragma unroll 1
        for (; tile < sum.bytes; tile += WARPS << shift, turn += WARPS) {
            if (is_ragged) {
                add_ragged_tile(arguments, sum, tile, IsPartial);
            } else if (sum.count <= 1) {
                add_tile<IsPartial, 1>(sum, tile);
            } else if (sum.count == 2) {
                add_tile<IsPartial, 2>(sum, tile);
            } else if (sum.count <= 4) {
                add_tile<IsPartial, 4>(sum, tile);
            } else {
                add_tile<IsPartial, LOADS>(sum, tile);
            }
        }
        return turn - ((sum.bytes + (1u << shift) - 1) >> shift);
    }

    /* The logarithm of a tile's bytes. */
    static __device__ __forceinline__ unsigned shift_of(unsigned count, bool is_ragged)
    {
        static_assert(WARP_BYTES == 1 << 9 && LOADS == 8, "these are the sizes of add_tile");
        return is_ragged || count > 4 ? 9 : count > 2 ? 10 : count > 1 ? 11 : 12;
    }

    __device__ __forceinline__ void work(const Arguments &arguments, const Plan &plan, unsigned stage, bool) const
    {
        const unsigned top_k = arguments.shape.top_k, ranks = arguments.shape.ranks, lane = threadIdx.x % WARP;
        const unsigned choice = THREADS - 1 - threadIdx.x;
        if (pushes[choice].rank >= 0) {
            __stcg(reinterpret_cast<float *>(plan.outbox(pushes[choice].rank, stage)) + choice, pushes[choice].weight);
        }
        unsigned turn = threadIdx.x / WARP;
#pragma unroll 1
        for (unsigned token = 0; token < final.tokens; token++) {
            const u64 offset = static_cast<u64>(final.first + token) * arguments.payload_bytes + final.begin;
            const Sum sum = {terms + token * top_k, pointer<char>(arguments.output) + offset, counts[token],
                             bytes_in(arguments, final), 1};
            turn = add_list<false>(arguments, sum, (arguments.output | arguments.payload_bytes) % PACKET_BYTES, turn);
        }
        const bool is_ragged =
            (arguments.input | arguments.payload_bytes) % PACKET_BYTES || arguments.input_type != TYPE;
        unsigned list = final.tokens;
#pragma unroll 1
        for (unsigned token = 0; token < partial.tokens; token++) {
#pragma unroll 1
            for (unsigned index = 0; index < ranks; index++, list++) {
                const unsigned count = counts[list], source = peer_at(arguments, plan, index);
                if (count == 0) {
                    continue;
                }
                const float *weights = reinterpret_cast<const float *>(plan.inbox(source, stage)) + token * top_k;
                const unsigned bytes = bytes_in(arguments, partial);
                const bool weighs = lane < count && turn << shift_of(count, is_ragged) < bytes;
                const Sum sum = {terms + list * top_k, plan.outbox(source, stage) + place_in_box(plan, token), count,
                                 bytes, weighs ? __ldcg(weights + choices[list * top_k + lane]) : 0};
                turn = add_list<true>(arguments, sum, is_ragged, turn);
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
