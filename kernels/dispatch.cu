/* Expert dispatch. A rank puts each token into its box once, and the ranks that have its experts pull it from there,
 * once each, and copy it to their rows.
 *
 *     stage 1          publishes a census: how many choices the rank has for each rank and each expert
 *     stage s          offers step s - 1, and takes step s - 2 of all ranks
 *     the last stage   knows that no peer still reads the boxes, and reports a refusal
 *
 * A choice's row is the first of its expert and source, from the censuses, plus its ordinal among that source's choices
 * of the expert. Each block counts all of its rank's choices, which is quicker than meeting the other blocks.
 *
 * Every block of every rank sees an overflow in the censuses before it has written anything. All have noted that by the
 * last stage, so the failure finds none that would go on to mark its output with NaN.
 */
#include "experts.cuh"

constexpr unsigned TILE_BYTES = LOADS * WARP_BYTES;
constexpr unsigned NOBODY = ~0u;

/* The bytes of a step that are payload, or scales. */
struct Part {
    unsigned row_bytes; /* in the caller's arrays */
    unsigned begin, end;
    unsigned boxed; /* where `begin` is in a box's row */

    __device__ __forceinline__ unsigned tiles() const
    {
        return (end - begin + TILE_BYTES - 1) / TILE_BYTES;
    }
};

__device__ __forceinline__ Part part_of(const Arguments &arguments, const Step &step, bool is_scales)
{
    const unsigned scale_bytes = arguments.scale_count * sizeof(float);
    const unsigned start = is_scales ? (arguments.payload_bytes + PACKET_BYTES - 1) / PACKET_BYTES * PACKET_BYTES : 0;
    const unsigned bytes = is_scales ? scale_bytes : arguments.payload_bytes;
    const unsigned begin = min(max(step.begin, start) - start, bytes), end = min(max(step.end, start) - start, bytes);
    return {bytes, begin, end, start + begin - step.begin};
}

/* A warp copies a tile to the `row` of each lane in `lanes`. One side is a box, and the other is streamed. */
template <bool FromBox>
__device__ __forceinline__ void spread(const char *from, char *to, unsigned row_bytes, unsigned bytes, unsigned lanes,
                                       int row)
{
    const unsigned at = threadIdx.x % WARP * PACKET_BYTES;
    if ((misalignment(from) | misalignment(to) | row_bytes | bytes) % PACKET_BYTES != 0) {
#pragma unroll 1
        for (; lanes != 0; lanes &= lanes - 1) {
            char *target = to + static_cast<u64>(__shfl_sync(ALL_LANES, row, __ffs(lanes) - 1)) * row_bytes;
#pragma unroll 1
            for (unsigned offset = at; offset < bytes; offset += WARP_BYTES) {
                store_packet(target + offset, load_packet(from + offset, bytes - offset), bytes - offset);
            }
        }
        return;
    }
    const int left = static_cast<int>(bytes - at);
    Packet packets[LOADS] = {};
#pragma unroll
    for (int i = 0; i < static_cast<int>(LOADS); i++) {
        if (i * static_cast<int>(WARP_BYTES) < left) {
            packets[i] = load_aligned(from + at + i * WARP_BYTES, !FromBox);
        }
    }
#pragma unroll 1
    for (; lanes != 0; lanes &= lanes - 1) {
        char *target = to + static_cast<u64>(__shfl_sync(ALL_LANES, row, __ffs(lanes) - 1)) * row_bytes + at;
#pragma unroll
        for (int i = 0; i < static_cast<int>(LOADS); i++) {
            if (i * static_cast<int>(WARP_BYTES) < left) {
                store_aligned(target + i * WARP_BYTES, packets[i], FromBox);
            }
        }
    }
}

/* A census lies before a rank's first box. */
struct Census {
    covey_experts_fault *fault;
    unsigned *for_ranks, *for_experts;

    __device__ __forceinline__ Census(const Arguments &arguments, char *box)
        : fault(reinterpret_cast<covey_experts_fault *>(box - arguments.shape.census_bytes)),
          for_ranks(reinterpret_cast<unsigned *>(fault + 1)), for_experts(for_ranks + arguments.shape.ranks)
    {
    }
};

/* It lies in shared memory. */
struct Dispatch {
    static constexpr bool PULLS = true;

    unsigned ordinals[COVEY_EXPERTS_MAX_EXPERTS];       /* of this rank's next choice of each expert */
    unsigned first_rows[COVEY_EXPERTS_MAX_EXPERTS + 1]; /* [this rank's expert][source], and the end */
    int rows[COVEY_EXPERTS_MAX_CHOICES];                /* of the step that is taken: [source][token][choice] */
    int experts[THREADS];                               /* of the step that is offered */
    unsigned fault;                                     /* the index of this rank's first */
    unsigned culprit;                                   /* a rank with a fault, or `ranks` plus one that overflows */
    unsigned next_job;
    Step offered, taken;

    /* Counts the choices below `split` into `ordinals`, and the others below `end` into `first_rows`. */
    __device__ __forceinline__ void count(const Arguments &arguments, unsigned split, unsigned end)
    {
        for (unsigned i = threadIdx.x; i < arguments.expert_count; i += THREADS) {
            ordinals[i] = first_rows[i] = 0;
        }
        __syncthreads();
#pragma unroll 1
        for (unsigned first = threadIdx.x; first < end; first += LOADS * THREADS) {
            long long choices[LOADS];
#pragma unroll
            for (unsigned i = 0; i < LOADS; i++) {
                choices[i] = first + i * THREADS < end ? given_choice(arguments, first + i * THREADS) : -1;
            }
#pragma unroll
            for (unsigned i = 0; i < LOADS; i++) {
                if (choices[i] >= static_cast<long long>(arguments.expert_count)) {
                    atomicMin(&fault, first + i * THREADS);
                } else if (choices[i] >= 0) {
                    atomicAdd((first + i * THREADS < split ? ordinals : first_rows) + choices[i], 1u);
                }
            }
        }
        __syncthreads();
    }

    __device__ __forceinline__ void publish_census(const Arguments &arguments, const Plan &plan)
    {
        const Census census(arguments, plan.outboxes[0]);
        if (threadIdx.x < arguments.shape.ranks) {
            rows[threadIdx.x] = 0;
        }
        __syncthreads();
        for (unsigned i = threadIdx.x; i < arguments.expert_count; i += THREADS) {
            const unsigned all = ordinals[i] + first_rows[i];
            __stcg(census.for_experts + i, all);
            atomicAdd(&rows[i / experts_of_rank(arguments)], static_cast<int>(all));
        }
        __syncthreads();
        if (threadIdx.x < arguments.shape.ranks) {
            __stcg(census.for_ranks + threadIdx.x, static_cast<unsigned>(rows[threadIdx.x]));
        }
        if (threadIdx.x == THREADS - 1) {
            __stcg(&census.fault->place, fault == NOBODY ? 0 : fault + 1ull);
            __stcg(&census.fault->value, fault == NOBODY ? 0 : given_choice(arguments, fault));
        }
    }

    static __device__ __forceinline__ u64 rows_for(const Arguments &arguments, const Plan &plan, unsigned rank)
    {
        u64 sum = 0;
#pragma unroll 4
        for (unsigned source = 0; source < arguments.shape.ranks; source++) {
            sum += __ldcg(Census(arguments, plan.inboxes[source]).for_ranks + rank);
        }
        return sum;
    }

    /* One warp turns the counts in `first_rows` into their running sum. */
    __device__ __forceinline__ void add_up(unsigned length)
    {
        const unsigned run = length / WARP + 1, begin = threadIdx.x * run, end = min(begin + run, length + 1);
        unsigned own = 0;
        for (unsigned i = begin; i < min(end, length); i++) {
            own += first_rows[i];
        }
        unsigned sum = own;
#pragma unroll
        for (unsigned distance = 1; distance < WARP; distance *= 2) {
            const unsigned below = __shfl_up_sync(ALL_LANES, sum, distance);
            sum += threadIdx.x >= distance ? below : 0;
        }
        sum -= own;
        for (unsigned i = begin; i < end; i++) {
            const unsigned count = i < length ? first_rows[i] : 0;
            first_rows[i] = sum;
            sum += count;
        }
    }

    __device__ __forceinline__ void read_censuses(const Arguments &arguments, const Plan &plan)
    {
        const unsigned ranks = arguments.shape.ranks, first = plan.rank * experts_of_rank(arguments);
        for (unsigned i = threadIdx.x; i < arguments.expert_count; i += THREADS) {
            first_rows[i] = __ldcg(Census(arguments, plan.inboxes[i % ranks]).for_experts + first + i / ranks);
        }
        const unsigned rank = THREADS - 1 - threadIdx.x;
        if (rank < ranks) {
            const bool has_fault = __ldcg(&Census(arguments, plan.inboxes[rank]).fault->place) != 0;
            if (rows_for(arguments, plan, rank) > arguments.capacity || has_fault) {
                atomicMin(&culprit, has_fault ? rank : ranks + rank);
            }
        }
        __syncthreads();
        if (threadIdx.x < WARP) {
            add_up(arguments.expert_count);
        }
        __syncthreads();
    }

    __device__ __forceinline__ void note_refusal(const Arguments &arguments, const Plan &plan) const
    {
        covey_experts_verdict *verdict = pointer<covey_experts_verdict>(arguments.verdict);
        const unsigned rank = culprit % arguments.shape.ranks;
        const covey_experts_fault *its = Census(arguments, plan.inboxes[rank]).fault;
        *verdict = {1, rank, rows_for(arguments, plan, rank), {__ldcg(&its->place), __ldcg(&its->value)}};
    }

    /* Writes the counts, and the rows of the tokens that no rank has. */
    __device__ __forceinline__ void begin_output(const Arguments &arguments, const Plan &plan) const
    {
        const unsigned ranks = arguments.shape.ranks;
        for (unsigned i = threadIdx.x; plan.block == 0 && i < experts_of_rank(arguments); i += THREADS) {
            pointer<int>(arguments.counts)[i] = first_rows[(i + 1) * ranks] - first_rows[i * ranks];
        }
        const unsigned covered = min(plan.cut.blocks * plan.cut.share, arguments.max_tokens);
        const unsigned missing = (arguments.max_tokens - covered) * arguments.shape.top_k;
#pragma unroll 1
        for (unsigned i = plan.block * THREADS + threadIdx.x; i < ranks * missing; i += plan.cut.blocks * THREADS) {
            rows_of(arguments, i / missing, covered)[i % missing] = -1;
        }
    }

    __device__ __forceinline__ void find_rows(const Arguments &arguments, const Plan &plan, unsigned stage)
    {
        const unsigned ranks = arguments.shape.ranks, choices = taken.tokens * arguments.shape.top_k;
#pragma unroll 1
        for (unsigned i = threadIdx.x; i < ranks * choices; i += THREADS) {
            const unsigned source = i / choices, index = i % choices;
            const uint2 choice = __ldcg(reinterpret_cast<const uint2 *>(plan.inbox(source, stage)) + index);
            const unsigned own = choice.x - plan.rank * experts_of_rank(arguments);
            const unsigned row = own < experts_of_rank(arguments) ? first_rows[own * ranks + source] + choice.y : ~0u;
            rows[i] = rows_of(arguments, source, taken.first)[index] = row < arguments.capacity ? row : -1;
        }
    }

    __device__ __forceinline__ void offer_choice(const Plan &plan, unsigned stage) const
    {
        const int expert = experts[own_choice()];
        unsigned ordinal = expert >= 0 ? ordinals[expert] : 0;
#pragma unroll 4
        for (unsigned i = 0; i < own_choice(); i++) {
            ordinal += experts[i] == expert;
        }
        __stcg(reinterpret_cast<uint2 *>(plan.outbox(0, stage)) + own_choice(), make_uint2(expert, ordinal));
    }

    /* Warps take the next tile as they become free, since tiles go to any number of rows. */
    __device__ __forceinline__ unsigned take_job()
    {
        return __shfl_sync(ALL_LANES, threadIdx.x % WARP == 0 ? atomicAdd(&next_job, 1u) : 0, 0);
    }

    /* Does the jobs from `job` on that move one part of a step. Returns the next, as numbered after these. */
    template <bool Takes>
    __device__ __forceinline__ unsigned move(const Arguments &arguments, const Plan &plan, unsigned stage,
                                             bool is_scales, unsigned job, unsigned &done)
    {
        const Step &step = Takes ? taken : offered;
        const Part part = part_of(arguments, step, is_scales);
        const unsigned sources = Takes ? arguments.shape.ranks : 1, tiles = part.tiles();
        const unsigned jobs = (Takes ? step.tokens : own_tokens(arguments, step)) * sources * tiles;
#pragma unroll 1
        for (; job - done < jobs; job = take_job()) {
            const unsigned list = (job - done) / tiles, offset = (job - done) % tiles * TILE_BYTES;
            const unsigned token = list / sources, bytes = min(TILE_BYTES, part.end - part.begin - offset);
            const unsigned boxed = plan.cut.choices_bytes + token * plan.cut.width + part.boxed + offset;
            if (Takes) {
                const unsigned source = peer_at(arguments, plan, list % sources), lane = threadIdx.x % WARP;
                const unsigned top_k = arguments.shape.top_k;
                const int row = lane < top_k ? rows[(source * step.tokens + token) * top_k + lane] : -1;
                const unsigned lanes = __ballot_sync(ALL_LANES, row >= 0);
                char *to = pointer<char>(is_scales ? arguments.output_scales : arguments.output) + part.begin + offset;
                if (lanes != 0) {
                    spread<true>(plan.inbox(source, stage) + boxed, to, part.row_bytes, bytes, lanes, row);
                }
            } else {
                const char *from = pointer<const char>(is_scales ? arguments.input_scales : arguments.input) +
                                   static_cast<u64>(step.first + token) * part.row_bytes + part.begin + offset;
                spread<false>(from, plan.outbox(0, stage) + boxed, 0, bytes, 1, 0);
            }
        }
        done += jobs;
        return job;
    }

    __device__ __forceinline__ void begin()
    {
        fault = culprit = NOBODY;
    }

    __device__ __forceinline__ void prepare(const Arguments &arguments, const Plan &plan, unsigned stage)
    {
        const Step next = plan.step(arguments, stage - 1);
        if (threadIdx.x == THREADS - 1) {
            offered = next;
            taken = plan.step(arguments, stage - 2);
            next_job = WARPS;
        }
        experts[own_choice()] = expert_of(arguments, next, own_choice());
    }

    __device__ __forceinline__ void work(const Arguments &arguments, const Plan &plan, unsigned stage)
    {
        const bool resumes = stage == plan.first_stage; /* shared memory does not outlast a launch */
        const unsigned top_k = arguments.shape.top_k;
        if (stage == covey_experts_last_stage(&plan.cut)) {
            return;
        }
        if (resumes) {
            const unsigned split = offered.tokens != 0 ? min(offered.first, arguments.tokens) * top_k : 0;
            count(arguments, split, stage == 1 ? arguments.tokens * top_k : split);
        }
        if (stage == 1) {
            publish_census(arguments, plan);
        } else if (stage == 2 || resumes) {
            read_censuses(arguments, plan);
        }
        if (culprit != NOBODY) {
            if (stage == 2 && plan.block == 0 && threadIdx.x == 0) {
                note_refusal(arguments, plan);
            }
            return;
        }
        if (stage == 2) {
            begin_output(arguments, plan);
        }
        find_rows(arguments, plan, stage);
        if (own_choice() < offered.tokens * top_k) {
            offer_choice(plan, stage);
        }
        __syncthreads();
        if (experts[own_choice()] >= 0 && stage % plan.cut.columns == 0) { /* it is the token's last part */
            atomicAdd(&ordinals[experts[own_choice()]], 1u);
        }
        unsigned job = threadIdx.x / WARP, done = 0;
#pragma unroll 1
        for (int part = 0; part < 2; part++) {
            job = move<true>(arguments, plan, stage, part, job, done);
        }
#pragma unroll 1
        for (int part = 0; part < 2; part++) {
            job = move<false>(arguments, plan, stage, part, job, done);
        }
    }
};

/* One thread of the rank, once all ranks have noted the refusal. Returns whether there was one. */
__device__ __forceinline__ bool report_refusal(const Arguments &arguments, covey_device_comm *comm)
{
    const covey_experts_verdict *verdict = pointer<const covey_experts_verdict>(arguments.verdict);
    if (__ldcg(&verdict->is_refused) == 0) {
        return false;
    }
    const int rank = static_cast<int>(__ldcg(&verdict->rank));
    const u64 place = __ldcg(&verdict->fault.place);
    if (place != 0) {
        covey_device_report_value(comm, rank, COVEY_DEVICE_EXPERT, place - 1, __ldcg(&verdict->fault.value),
                                  arguments.expert_count);
    } else {
        covey_device_report_overflow(comm, rank, __ldcg(&verdict->rows), arguments.capacity);
    }
    return true;
}

/* One block of the rank, after a failure. */
static __device__ __noinline__ void mark_output(const Arguments &arguments)
{
    u64 *is_refused = &pointer<covey_experts_verdict>(arguments.verdict)->is_refused;
    if (!__syncthreads_or(threadIdx.x == 0 && atomicExch(is_refused, 0ull) != 0)) {
        const u64 rows = arguments.capacity;
        fill_with_nan(pointer<char>(arguments.output), rows * arguments.payload_bytes, arguments.input_type);
        fill_with_nan(pointer<char>(arguments.output_scales), rows * arguments.scale_count * sizeof(float),
                      TYPE_FLOAT32);
    }
    for (unsigned i = threadIdx.x; i < experts_of_rank(arguments); i += THREADS) {
        pointer<int>(arguments.counts)[i] = 0;
    }
}

/* The last stage across hosts has one block. */
__device__ __forceinline__ void end_across_hosts(const Arguments &arguments)
{
    covey_device_comm *comm = pointer<covey_device_comm>(arguments.stage.comm);
    const bool is_refused = __syncthreads_or(threadIdx.x == 0 && report_refusal(arguments, comm));
    if (has_failed_across_hosts(arguments) || is_refused) {
        mark_output(arguments);
    }
}

__device__ __forceinline__ void end_call(covey_device_call *call, const Arguments &arguments, bool paused)
{
    covey_device_comm *comm = const_cast<covey_device_comm *>(covey_device_call_comm(call));
    if (!paused && blockIdx.x == 0 && threadIdx.x == 0 && report_refusal(arguments, comm)) {
        for (unsigned polls = 0; covey_device_call_keep_waiting(call, &polls) == COVEY_DEVICE_OK;) {
        }
    }
    if (covey_device_call_leave(call)) {
        mark_output(arguments);
    }
    covey_device_call_end(call, paused);
}

extern "C" __global__ void __launch_bounds__(COVEY_KERNEL_THREADS, 2)
    covey_dispatch_kernel(const __grid_constant__ covey_experts_arguments arguments)
{
    __shared__ covey_device_call call;
    __shared__ Plan plan;
    __shared__ Dispatch dispatch;
    bool runs = true;
    if (is_call(arguments)) {
        runs = covey_device_call_begin(&call, &arguments.launch, true) == COVEY_DEVICE_OK;
    } else {
        covey_device_follow_stream();
        if (arguments.stage.number == covey_experts_last_stage(&arguments.stage.cut)) {
            end_across_hosts(arguments);
            return;
        }
        runs = !has_failed_across_hosts(arguments);
    }
    const bool paused = runs && run_stages(&call, arguments, plan, dispatch);
    if (is_call(arguments)) {
        end_call(&call, arguments, paused);
    }
}
