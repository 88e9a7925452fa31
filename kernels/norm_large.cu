/* All-reduce, residual and RMSNorm of many tokens: a pipeline over chunks of rows, each phase a stage behind the last.
 *     push    a strip goes to its owner's staging; skipped if all inputs lie in windows, where owners read them
 *     sum     the owner leaves the sum in its staging
 *     finish  every rank reads the sums from there, straight into its residual and its norm
 * With COVEY_NORM_PAIR, for two ranks, each gets all of the other's input, which is no more, and sums as it finishes.
 *
 * The staging has halves for odd and even chunks, each with a slot for every rank; an owner's own slot takes the sums.
 * A row belongs to the block of one index on all ranks, so blocks need to meet only their counterparts.
 *
 * A *receipt* is a packet that says that a block has read what it needs of the peer's memory. It follows a barrier
 * before which every thread has used what it loaded, and publishes nothing, so it needs no fence.
 */
#include "norm_finish.cuh"

constexpr bool PAIR = COVEY_NORM_PAIR;

enum { GREETING_OFFER, GREETING_INPUT, GREETING_WORDS };
enum : unsigned { OFFER_BLOCKS = 0xffff, OFFER_INPUT = 1u << 16, OFFER_STAGING = 1u << 17 };

/* What the ranks agreed on. It lies in shared memory. */
struct Plan {
    u64 inputs[COVEY_DEVICE_MAX_RANKS]; /* the peers' only if it is direct */
    char *stagings[COVEY_DEVICE_MAX_RANKS];
    unsigned blocks, chunk_rows, chunks, stages;
    unsigned slot_bytes, half_bytes; /* without a push the slots all coincide */
    bool direct, has_large_staging;
};

/* The host's count of stages, in libcore/model/norm_gpu.c, mirrors this. */
__device__ __forceinline__ void agree(const covey_device_call *call, const Arguments &arguments, Plan &plan, int peer)
{
    const int ranks = covey_device_call_size(call);
    unsigned offers = ~0u, blocks = OFFER_BLOCKS;
#pragma unroll 1
    for (int other = 0; other < ranks; other++) {
        const unsigned offer = static_cast<unsigned>(covey_device_greeting(call, other, GREETING_OFFER));
        offers &= offer;
        blocks = min(blocks, offer & OFFER_BLOCKS);
    }
    const bool direct = offers & OFFER_INPUT, large = offers & OFFER_STAGING;
    plan.stagings[peer] = static_cast<char *>(covey_device_staging(call, peer, large));
    if (peer != covey_device_call_rank(call)) {
        const u64 reference = covey_device_greeting(call, peer, GREETING_INPUT);
        plan.inputs[peer] =
            direct ? reinterpret_cast<u64>(covey_device_resolve(covey_device_call_comm(call), peer, reference)) : 0;
        return;
    }
    plan.inputs[peer] = arguments.input;
    plan.blocks = blocks;
    plan.direct = direct;
    plan.has_large_staging = large;
    plan.chunk_rows = arguments.chunk_rows[large][direct];
    plan.chunks = (arguments.tokens + plan.chunk_rows - 1) / plan.chunk_rows;
    plan.stages = plan.chunks + !direct + !PAIR;
    const unsigned strips = plan.chunk_rows * arguments.strips;
    const unsigned slot_bytes = (PAIR ? strips : __umulhi(strips - 1, arguments.rank_divider) + 1) * STRIP_BYTES;
    plan.slot_bytes = PAIR || direct ? 0 : slot_bytes;
    plan.half_bytes = PAIR || direct ? slot_bytes : slot_bytes * ranks;
}

/* One chunk, and where it is staged. */
struct Load : Chunk {
    const Plan &plan;
    int rank, ranks;
    unsigned start; /* of its half */

    __device__ __forceinline__ Load(const covey_device_call *call, const Arguments &arguments, const Plan &plan,
                                    unsigned number)
        : Chunk{arguments,
                number * plan.chunk_rows,
                min(plan.chunk_rows, arguments.tokens - number * plan.chunk_rows),
                blockIdx.x,
                plan.blocks,
                true},
          plan(plan), rank(covey_device_call_rank(call)), ranks(covey_device_call_size(call)),
          start(number % 2 * plan.half_bytes)
    {
    }

    __device__ __forceinline__ char *staged(int holder, int writer, unsigned index) const
    {
        return plan.stagings[holder] + (start + writer * plan.slot_bytes + index * PACKET_BYTES);
    }
};

__device__ __forceinline__ Packets load_whole(const char *from)
{
    return {{load_aligned(from, false), load_aligned(from + HALF_BYTES, false)}};
}

__device__ __forceinline__ void push(const Load &load)
{
    constexpr unsigned IN_FLIGHT = REGULAR ? 4 : 2; /* tiles */
#pragma unroll 1
    for (unsigned tile = 0; load.reaches(tile); tile += IN_FLIGHT * TILE) {
        Packets packets[IN_FLIGHT] = {};
        char *to[IN_FLIGHT];
#pragma unroll
        for (unsigned i = 0; i < IN_FLIGHT; i++) {
            const Spot spot = load.spot(tile + i * TILE);
            const Holding holding = PAIR ? Holding{1 - load.rank, load.index(spot)} : load.holding(spot, load.ranks);
            to[i] = nullptr;
            if (spot.exists && holding.owner != load.rank) {
                packets[i] = load.load(load.arguments.input, spot, !PAIR); /* a pair reads it again */
                to[i] = load.staged(holding.owner, load.rank, holding.index);
            }
        }
#pragma unroll
        for (unsigned i = 0; i < IN_FLIGHT; i++) {
            if (to[i] != nullptr) {
                store_aligned(to[i], packets[i].of[0], false);
                store_aligned(to[i] + HALF_BYTES, packets[i].of[1], false);
            }
        }
    }
}

/* A warp takes half a strip, and reads it from many ranks at once. */
__device__ __forceinline__ void sum_owned(const Load &load)
{
    constexpr int BATCH = REGULAR ? 8 : 4;
    const unsigned warp = threadIdx.x / WARP, half = warp % 2;
#pragma unroll 1
    for (unsigned number = warp / 2;; number += TILE / 2) {
        const Spot spot = load.owned(number, load.rank, load.ranks);
        if (spot.row >= load.rows) {
            return;
        }
        if (!spot.exists) {
            continue;
        }
        const unsigned index = load.holding(spot, load.ranks).index + half * WARP;
        Accumulator sum = {};
#pragma unroll 1
        for (int first = 0; first < load.ranks; first += BATCH) {
            Packet packets[BATCH] = {};
#pragma unroll
            for (int j = 0; j < BATCH; j++) {
                if (first + j < load.ranks) {
                    const u64 input = load.plan.inputs[first + j];
                    const char *staged = load.staged(load.rank, first + j, index);
                    if (REGULAR) {
                        packets[j] =
                            load_aligned(input != 0 ? load.row_of(input, spot) + spot.column(half) : staged, false);
                    } else {
                        packets[j] = input != 0 ? load.load_half(load.row_of(input, spot), spot, half, false)
                                                : load_aligned(staged, false);
                    }
                }
            }
#pragma unroll
            for (int j = 0; j < BATCH; j++) {
                if (first + j < load.ranks) {
                    sum.add(TYPE, OP_SUM, first + j == 0, packets[j], 0);
                }
            }
        }
        store_aligned(load.staged(load.rank, load.rank, index), sum.result(TYPE, OP_SUM, load.ranks), false);
    }
}

/* With four ranks and regular rows, a warp has the registers for a whole strip of each. */
__device__ __forceinline__ void sum_owned_of_four(const Load &load)
{
#pragma unroll 1
    for (unsigned number = threadIdx.x / WARP;; number += TILE) {
        const Spot spot = load.owned(number, load.rank, load.ranks);
        if (spot.row >= load.rows) {
            return;
        }
        if (!spot.exists) {
            continue;
        }
        const unsigned index = load.holding(spot, load.ranks).index;
        Packets packets[4];
#pragma unroll
        for (int j = 0; j < 4; j++) {
            const u64 input = load.plan.inputs[j];
            packets[j] =
                load_whole(input != 0 ? load.row_of(input, spot) + spot.column(0) : load.staged(load.rank, j, index));
        }
#pragma unroll
        for (int half = 0; half < 2; half++) {
            Accumulator sum = {};
#pragma unroll
            for (int j = 0; j < 4; j++) {
                sum.add(TYPE, OP_SUM, j == 0, packets[j].of[half], 0);
            }
            store_aligned(load.staged(load.rank, load.rank, index + half * WARP), sum.result(TYPE, OP_SUM, 4), false);
        }
    }
}

__device__ __forceinline__ bool await_receipt(covey_device_call *call, int peer, unsigned index)
{
    Packet receipt;
    for (unsigned polls = 0; !covey_device_packet_poll(call, peer, index, &receipt);) {
        if (covey_device_call_keep_waiting(call, &polls) != COVEY_DEVICE_OK) {
            return false;
        }
    }
    return true;
}

struct FromOwners : Source {
    const Load &load;
    Packets sums;

    __device__ __forceinline__ void fetch(const Spot &spot)
    {
        const Holding holding = load.holding(spot, load.ranks);
        sums = load_whole(load.staged(holding.owner, holding.owner, holding.index));
    }

    __device__ __forceinline__ void add_to(const Spot &, Packets &residual) const
    {
        residual = add(residual, sums);
    }
};

/* If it is direct, there is one chunk and one stage, and a row's output, which may be its input, waits for a receipt.
 * So only ranks that spin offer their input. */
struct FromPeer {
    covey_device_call *call;
    const Load &load;
    Packets own, others;

    __device__ __forceinline__ void fetch(const Spot &spot)
    {
        own = load.load(load.arguments.input, spot);
        if (REGULAR) {
            const char *from = load.plan.direct ? load.row_of(load.plan.inputs[1 - load.rank], spot) + spot.column(0)
                                                : load.staged(load.rank, 0, load.index(spot));
            others = load_whole(from);
        } else {
            others = load.plan.direct ? load.load(load.plan.inputs[1 - load.rank], spot)
                                      : load_whole(load.staged(load.rank, 0, load.index(spot)));
        }
    }

    __device__ __forceinline__ void add_to(const Spot &, Packets &residual) const
    {
        residual = add(residual, add(own, others));
    }

    __device__ __forceinline__ void release(unsigned tile) const
    {
        if (load.plan.direct && threadIdx.x == 0) {
            covey_device_packet_send(call, 1 - load.rank, load.row_at(tile), {});
        }
    }

    __device__ __forceinline__ bool may_write(unsigned tile) const
    {
        constexpr unsigned QUICK_POLLS = 16;
        bool may = !load.plan.direct;
#pragma unroll 1
        for (unsigned polls = 0; !may && polls < QUICK_POLLS; polls++) {
            Packet receipt;
            may = __all_sync(ALL_LANES, covey_device_packet_poll(call, 1 - load.rank, load.row_at(tile), &receipt));
        }
        return may;
    }

    __device__ __forceinline__ bool wait_to_write(unsigned tile) const
    {
        return __all_sync(ALL_LANES, await_receipt(call, 1 - load.rank, load.row_at(tile)));
    }

    __device__ __forceinline__ void forget()
    {
        own = others = {};
    }
};

__device__ __forceinline__ void run_stage(covey_device_call *call, const Arguments &arguments, const Plan &plan,
                                          Workspace &space, unsigned stage)
{
    /* A chunk before the first wraps around, and so is past the last. */
    const unsigned pushed = stage - 1, summed = pushed - !plan.direct, finished = summed - !PAIR;
    if (!plan.direct && pushed < plan.chunks) {
        push(Load(call, arguments, plan, pushed));
    }
    if (!PAIR && summed < plan.chunks) {
        if (REGULAR && covey_device_call_size(call) == 4) {
            sum_owned_of_four(Load(call, arguments, plan, summed));
        } else {
            sum_owned(Load(call, arguments, plan, summed));
        }
    }
    if (finished < plan.chunks) {
        const Load load(call, arguments, plan, finished);
        if (PAIR) {
            finish_rows(load, space, FromPeer{call, load, {}, {}});
        } else {
            finish_rows(load, space, FromOwners{{}, load, {}});
        }
    }
}

/* Block. Another communicator may get the large staging next, so no peer must still be reading this rank's sums. */
__device__ __forceinline__ void exchange_receipts(covey_device_call *call)
{
    __syncthreads();
    const int peer = static_cast<int>(threadIdx.x);
    if (peer < covey_device_call_size(call) && peer != covey_device_call_rank(call)) {
        covey_device_packet_send(call, peer, blockIdx.x, {});
        await_receipt(call, peer, blockIdx.x);
    }
}

/* Returns whether a stage remains for the next launch. */
__device__ __forceinline__ bool run(covey_device_call *call, const Arguments &arguments, Plan &plan, Workspace &space)
{
    const int peer = static_cast<int>(threadIdx.x);
    const bool has_peer = peer < covey_device_call_size(call);
    if (covey_device_first_stage(call) == 0) {
        if (blockIdx.x == 0 && has_peer) {
            covey_device_greet(call, peer, GREETING_OFFER,
                               gridDim.x | (arguments.input_reference != 0 ? OFFER_INPUT : 0u) |
                                   (covey_device_has_large_staging(call) ? OFFER_STAGING : 0u));
            covey_device_greet(call, peer, GREETING_INPUT, arguments.input_reference);
        }
        if (covey_device_last_stage(call) == 0) {
            return true;
        }
    }
    if (covey_device_await_greetings(call, GREETING_WORDS) != COVEY_DEVICE_OK) {
        return false;
    }
    if (has_peer) {
        agree(call, arguments, plan, peer);
    }
    __syncthreads();

    const unsigned last = blockIdx.x < plan.blocks ? min(plan.stages, covey_device_last_stage(call)) : 0;
#pragma unroll 1
    for (unsigned stage = max(1u, covey_device_first_stage(call)); stage <= last; stage++) {
        if (stage > 1 && covey_device_await(call, stage - 1) != COVEY_DEVICE_OK) {
            return false;
        }
        if (stage == plan.stages && stage > 1 && covey_device_first_stage(call) == 0) {
            covey_device_admit_follower(); /* the peers' blocks have come to a meeting, so they have started */
        }
        run_stage(call, arguments, plan, space, stage);
        if (stage < plan.stages) {
            covey_device_arrive(call, stage);
        } else if (!PAIR && plan.has_large_staging && covey_device_shares_large_staging(call)) {
            exchange_receipts(call); /* ranks that share it spin */
        }
    }
    return covey_device_last_stage(call) < plan.stages;
}

extern "C" __global__ void __launch_bounds__(COVEY_KERNEL_THREADS, 2)
    covey_norm_large(const __grid_constant__ covey_norm_arguments arguments)
{
    __shared__ covey_device_call call;
    __shared__ Plan plan;
    __shared__ Workspace space;
    const bool began = covey_device_call_begin(&call, &arguments.launch, true) == COVEY_DEVICE_OK;
    end_norm(&call, arguments, began && run(&call, arguments, plan, space));
}
