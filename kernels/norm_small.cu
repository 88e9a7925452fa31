/* All-reduce, residual and RMSNorm of a few tokens, by packets, which need no fence.
 *
 * One hop: each rank sends every peer all of its input, and all sum everything. The regular kind is for two ranks.
 * Two hops: a strip goes to its owner, which sends the sum to all. A row is one block's work, and with more ranks its
 * multiprocessor would take longer over all the packets of one hop than the second hop takes.
 *
 * A packet's index depends on its place in the buffer alone, so the ranks' grids may differ. Only the block that has a
 * row touches it, and it has read the input before it writes the output.
 *
 * After a failure a block adds up anything, since it must stay together, and the call's end overwrites that. No such
 * sum is sent on.
 */
#include "norm_finish.cuh"

constexpr bool TWO_HOPS = COVEY_NORM_HOPS == 2;

__device__ __forceinline__ void send(covey_device_call *call, int peer, unsigned index, const Packets &packets)
{
    covey_device_packet_send(call, peer, index, packets.of[0]);
    covey_device_packet_send(call, peer, index + WARP, packets.of[1]);
}

/* Returns false if the call has failed. */
__device__ __forceinline__ bool receive(covey_device_call *call, int peer, unsigned index, Packets &packets)
{
    for (unsigned polls = 0;;) {
        const bool has_first = covey_device_packet_poll(call, peer, index, &packets.of[0]);
        const bool has_second = covey_device_packet_poll(call, peer, index + WARP, &packets.of[1]);
        if (has_first & has_second) {
            return true;
        }
        if (covey_device_call_keep_waiting(call, &polls) != COVEY_DEVICE_OK) {
            return false;
        }
    }
}

/* The sums' indices follow those of the first hop. */
__device__ __forceinline__ unsigned second_hop(const Chunk &chunk)
{
    return (chunk.divide_by_ranks(chunk.rows * chunk.arguments.strips - 1) + 1) * STRIP_PACKETS;
}

__device__ __forceinline__ void send_strip(covey_device_call *call, const Chunk &chunk, const Spot &spot,
                                           const Packets &packets)
{
    const int rank = covey_device_call_rank(call), ranks = covey_device_call_size(call);
    if (TWO_HOPS) {
        const Holding holding = chunk.holding(spot, ranks);
        if (holding.owner != rank) {
            send(call, holding.owner, holding.index, packets);
        }
    } else if (REGULAR) {
        send(call, 1 - rank, chunk.index(spot), packets);
    } else {
#pragma unroll 1
        for (int peer = rank + 1; peer < rank + ranks; peer++) {
            send(call, peer < ranks ? peer : peer - ranks, chunk.index(spot), packets);
        }
    }
}

/* `upcoming` starts as the first tile. */
__device__ __forceinline__ void send_input(covey_device_call *call, const Chunk &chunk, Packets upcoming)
{
    Spot next = chunk.spot(0);
#pragma unroll 1
    for (unsigned tile = 0; chunk.reaches(tile); tile += TILE) {
        const Spot spot = next;
        const Packets packets = upcoming;
        next = chunk.spot(tile + TILE);
        if (next.exists) {
            upcoming = chunk.load(chunk.arguments.input, next);
        }
        if (spot.exists) {
            send_strip(call, chunk, spot, packets);
        }
    }
}

constexpr unsigned STRIP_WORDS = STRIP_BYTES / sizeof(unsigned);

/* An owner's table, in shared memory. The terms lie where the weights will. */
struct Table {
    SharedStrip (&terms)[TILE];
    SharedStrip (&sums)[TILE / 3];
};

/* Block. Sums `count` strips of the table, whose terms lie in rank order, with a word for each thread. */
__device__ __forceinline__ void sum_terms(const Table &table, unsigned count, int ranks)
{
#pragma unroll 1
    for (unsigned word = threadIdx.x; word < count * STRIP_WORDS; word += COVEY_KERNEL_THREADS) {
        const SharedStrip *terms = &table.terms[word / STRIP_WORDS * ranks];
        const auto term = [&](int rank) {
            Packet packet = {};
            memcpy(packet.words, reinterpret_cast<const unsigned *>(terms + rank) + word % STRIP_WORDS,
                   sizeof(unsigned));
            return packet;
        };
        Accumulator sum = {};
        sum.add(TYPE, OP_SUM, true, term(0), 0);
#pragma unroll 4
        for (int rank = 1; rank < ranks; rank++) {
            sum.add(TYPE, OP_SUM, false, term(rank), 0);
        }
        const Packet result = sum.result(TYPE, OP_SUM, ranks);
        memcpy(reinterpret_cast<unsigned *>(table.sums) + word, result.words, sizeof(unsigned));
    }
}

/* Block. An owner's work on a strip is spread over a warp for each rank, which gets that rank's term and gives it the
 * sum. A rank cannot send to itself, so its own warp adds the sum into the residual. */
__device__ __forceinline__ void pass_on_sums(covey_device_call *call, const Chunk &chunk, const Table &table)
{
    const int rank = covey_device_call_rank(call), ranks = covey_device_call_size(call);
    const unsigned warp = threadIdx.x / WARP, at_once = chunk.divide_by_ranks(TILE), turn = chunk.divide_by_ranks(warp);
    const int peer = static_cast<int>(warp - turn * ranks);
#pragma unroll 1
    for (unsigned first = 0; chunk.owned(first, rank, ranks).row < chunk.rows; first += at_once) {
        const Spot spot = chunk.owned(first + turn, rank, ranks);
        const bool works = spot.exists && turn < at_once;
        const unsigned index = chunk.holding(spot, ranks).index;
        Packets term = {}, residual = {};
        bool failed = false;
        if (works && peer == rank) {
            term = chunk.load(chunk.arguments.input, spot);
            residual = chunk.load_residual(spot);
        } else if (works) {
            failed = !receive(call, peer, index, term);
        }
        table.terms[warp].set(term);
        if (__syncthreads_or(failed)) {
            return;
        }
        sum_terms(table, at_once, ranks);
        __syncthreads();
        if (!works) {
            continue;
        }
        const Packets sums = {{table.sums[turn].get(0), table.sums[turn].get(1)}};
        if (peer == rank) {
            chunk.store_residual(spot, add(residual, sums));
        } else {
            send(call, peer, second_hop(chunk) + index, sums);
        }
    }
}

struct FromOwners : Source {
    covey_device_call *call;
    const Chunk &chunk;

    __device__ __forceinline__ void fetch(const Spot &) const
    {
    }

    __device__ __forceinline__ void add_to(const Spot &spot, Packets &residual) const
    {
        const Holding holding = chunk.holding(spot, covey_device_call_size(call));
        if (holding.owner != covey_device_call_rank(call)) {
            Packets sums;
            receive(call, holding.owner, second_hop(chunk) + holding.index, sums);
            residual = add(residual, sums);
        }
    }
};

struct FromAll : Source {
    covey_device_call *call;
    const Chunk &chunk;
    Packets own;
    bool has_own; /* the first tile's are there from the start */

    __device__ __forceinline__ void fetch(const Spot &spot)
    {
        if (!has_own) {
            own = chunk.load(chunk.arguments.input, spot);
        }
        has_own = false;
    }

    __device__ __forceinline__ void add_to(const Spot &spot, Packets &residual) const
    {
        const int rank = covey_device_call_rank(call), ranks = covey_device_call_size(call);
        Packets term;
        if (REGULAR) {
            receive(call, 1 - rank, chunk.index(spot), term);
            residual = add(residual, add(own, term));
            return;
        }
        Accumulator low = {}, high = {};
#pragma unroll 1
        for (int peer = 0; peer < ranks; peer++) {
            term = own;
            if (peer != rank) {
                receive(call, peer, chunk.index(spot), term);
            }
            low.add(TYPE, OP_SUM, peer == 0, term.of[0], 0);
            high.add(TYPE, OP_SUM, peer == 0, term.of[1], 0);
        }
        residual = add(residual, {{low.result(TYPE, OP_SUM, ranks), high.result(TYPE, OP_SUM, ranks)}});
    }
};

/* Returns whether a stage remains for the next launch. */
__device__ __forceinline__ bool run(covey_device_call *call, const Chunk &chunk, const Packets &first_tile)
{
    __shared__ Workspace space;
    __shared__ SharedStrip sums[TILE / 3];
    const unsigned first = covey_device_first_stage(call), last = covey_device_last_stage(call);
    if (first == 0) {
        send_input(call, chunk, first_tile);
        if (last == 0) {
            return true;
        }
    }
    if (TWO_HOPS && first <= 1) {
        pass_on_sums(call, chunk, {space.weights, sums});
        if (last == 1) {
            return covey_device_await_greetings(call, 0) == COVEY_DEVICE_OK;
        }
        __syncthreads(); /* other warps read what the owner's has added */
    }
    if (TWO_HOPS) {
        finish_rows(chunk, space, FromOwners{{}, call, chunk});
    } else {
        finish_rows(chunk, space, FromAll{{}, call, chunk, first_tile, true});
    }
    /* Last, so that the check costs no latency of its own. If it fails, the outputs are overwritten. */
    const bool spins = covey_device_first_stage(call) == 0;
    if (blockIdx.x == 0 || !spins) {
        covey_device_await_greetings(call, 0);
    } else {
        __syncthreads();
    }
    if (spins) {
        covey_device_admit_follower();
    }
    return false;
}

extern "C" __global__ void __launch_bounds__(COVEY_KERNEL_THREADS, 2)
    covey_norm_small(const __grid_constant__ covey_norm_arguments arguments)
{
    __shared__ covey_device_call call;
    /* Block 0 has the greetings to see to, and so is dealt rows last. */
    const Chunk chunk = {arguments, 0, arguments.tokens, gridDim.x - 1 - blockIdx.x, gridDim.x, false};
    const Spot spot = chunk.spot(0);
    /* These loads are under way while the call begins, which takes a trip to memory of its own. */
    covey_device_follow_stream();
    const Packets first_tile = spot.exists ? chunk.load(arguments.input, spot) : Packets{};
    const bool began = covey_device_call_begin(&call, &arguments.launch, false) == COVEY_DEVICE_OK;
    end_norm(&call, arguments, began && run(&call, chunk, first_tile));
}
