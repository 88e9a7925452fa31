/* All-reduce, residual and RMSNorm of a few tokens, by packets, which need no fence.
 *
 * One hop: each rank sends every peer all of its input, and all sum everything.
 * Two hops: a strip goes to its owner, which sends the sum to all. A row is one block's work, and with many ranks its
 * multiprocessor would take longer over all the packets of one hop than the second hop takes.
 *
 * A packet's index depends on its place in the buffer alone, so the ranks' grids may differ. Only the block that has a
 * row touches it, and it has read the input before it writes the output.
 */
#define COVEY_NORM_NEVER_STREAMS
#include "norm_finish.cuh"

constexpr bool TWO_HOPS = COVEY_NORM_HOPS == 2;

/* The sums' indices follow those of the first hop. */
__device__ __forceinline__ unsigned second_hop(const Chunk &chunk)
{
    return (__umulhi(chunk.rows * chunk.arguments.strips - 1, chunk.arguments.rank_divider) + 1) * WARP;
}

__device__ __forceinline__ void send_to_all(covey_device_call *call, unsigned index, const Packet &packet)
{
    const int rank = covey_device_call_rank(call), ranks = covey_device_call_size(call);
#pragma unroll 1
    for (int peer = rank + 1; peer < rank + ranks; peer++) {
        covey_device_packet_send(call, peer < ranks ? peer : peer - ranks, index, packet);
    }
}

/* `upcoming` starts as the first tile. */
__device__ __forceinline__ void send_input(covey_device_call *call, const Chunk &chunk, Packet (&upcoming)[DEPTH])
{
#pragma unroll 1
    for (unsigned tile = 0; chunk.reaches(tile); tile += TILE) {
        const Packet packets[DEPTH] = {upcoming[0], upcoming[1]};
        if (chunk.reaches(tile + TILE)) {
            load_tile(chunk, chunk.arguments.input, tile + TILE, upcoming);
        }
#pragma unroll
        for (unsigned depth = 0; depth < DEPTH; depth++) {
            const Spot spot = chunk.spot(tile, depth);
            if (spot.exists() && !TWO_HOPS) {
                send_to_all(call, chunk.index(spot), packets[depth]);
            } else if (spot.exists()) {
                const Holding holding = chunk.holding(spot, covey_device_call_size(call));
                if (holding.owner != covey_device_call_rank(call)) {
                    covey_device_packet_send(call, holding.owner, holding.index, packets[depth]);
                }
            }
        }
    }
}

/* Sums all ranks' packets of one index. Returns false if the call has failed. */
__device__ __forceinline__ bool gather_sum(covey_device_call *call, unsigned index, const Packet &own, Packet &result)
{
    constexpr int BATCH = 4; /* peers polled at once */
    const int rank = covey_device_call_rank(call), ranks = covey_device_call_size(call);
    Accumulator sum = {};
#pragma unroll 1
    for (int first = 0; first < ranks; first += BATCH) {
        Packet packets[BATCH];
        for (unsigned polls = 0;;) {
            bool all = true;
#pragma unroll
            for (int j = 0; j < BATCH; j++) {
                packets[j] = own;
                if (first + j < ranks && first + j != rank) {
                    all &= covey_device_packet_poll(call, first + j, index, &packets[j]) != 0;
                }
            }
            if (all) {
                break;
            }
            if (covey_device_call_keep_waiting(call, &polls) != COVEY_DEVICE_OK) {
                return false;
            }
        }
#pragma unroll
        for (int j = 0; j < BATCH; j++) {
            if (first + j < ranks) {
                sum.add(TYPE, OP_SUM, first + j == 0, packets[j], 0);
            }
        }
    }
    result = sum.result(TYPE, OP_SUM, ranks);
    return true;
}

/* A rank cannot send to itself, so an owner adds its sums into the residual here. */
__device__ __forceinline__ void pass_on_sums(covey_device_call *call, const Chunk &chunk)
{
    const Owned owned(chunk, covey_device_call_rank(call), covey_device_call_size(call));
#pragma unroll 1
    for (unsigned number = threadIdx.x / WARP; number < owned.count; number += WARPS) {
        const Spot spot = owned.spot(number);
        if (!spot.exists()) {
            continue;
        }
        const unsigned index = chunk.holding(spot, owned.ranks).index;
        const Packet own = chunk.load(chunk.arguments.input, spot);
        const Packet residual = chunk.load(chunk.arguments.residual, spot);
        Packet sum;
        if (!gather_sum(call, index, own, sum)) {
            return;
        }
        send_to_all(call, second_hop(chunk) + index, sum);
        chunk.store(chunk.arguments.residual, spot, add(residual, sum));
    }
}

/* After a failure it adds anything, since the block must stay together. The call's end overwrites that. */
struct FromPackets : Undisturbed {
    covey_device_call *call;
    const Chunk &chunk;
    Packet own[DEPTH];

    __device__ __forceinline__ void fetch(unsigned tile)
    {
        if (!TWO_HOPS) {
            load_tile(chunk, chunk.arguments.input, tile, own);
        }
    }

    /* Where one packet is awaited for each place, the owner's sum or the only peer's input, all are polled at once. */
    __device__ __forceinline__ void add_single(unsigned tile, Packet (&residuals)[DEPTH]) const
    {
        const int rank = covey_device_call_rank(call);
        Holding senders[DEPTH];
#pragma unroll
        for (unsigned depth = 0; depth < DEPTH; depth++) {
            const Spot spot = chunk.spot(tile, depth);
            senders[depth] = {1 - rank, chunk.index(spot)};
            if (TWO_HOPS) {
                senders[depth] = chunk.holding(spot, covey_device_call_size(call));
                senders[depth].index += second_hop(chunk);
            }
            senders[depth].owner = spot.exists() ? senders[depth].owner : rank;
        }
        Packet packets[DEPTH] = {};
        for (unsigned polls = 0;;) {
            bool all = true;
#pragma unroll
            for (unsigned depth = 0; depth < DEPTH; depth++) {
                const Holding sender = senders[depth];
                if (sender.owner != rank) {
                    all &= covey_device_packet_poll(call, sender.owner, sender.index, &packets[depth]) != 0;
                }
            }
            if (all || covey_device_call_keep_waiting(call, &polls) != COVEY_DEVICE_OK) {
                break;
            }
        }
#pragma unroll
        for (unsigned depth = 0; depth < DEPTH; depth++) {
            if (senders[depth].owner != rank) {
                residuals[depth] = add(residuals[depth], TWO_HOPS ? packets[depth] : add(own[depth], packets[depth]));
            }
        }
    }

    __device__ __forceinline__ void add_to(unsigned tile, Packet (&residuals)[DEPTH]) const
    {
        if (TWO_HOPS || covey_device_call_size(call) == 2) {
            add_single(tile, residuals);
            return;
        }
#pragma unroll
        for (unsigned depth = 0; depth < DEPTH; depth++) {
            const Spot spot = chunk.spot(tile, depth);
            Packet sum;
            if (spot.exists() && gather_sum(call, chunk.index(spot), own[depth], sum)) {
                residuals[depth] = add(residuals[depth], sum);
            }
        }
    }
};

/* Returns whether a stage remains for the next launch. */
__device__ __forceinline__ bool run(covey_device_call *call, const Chunk &chunk, Workspace &space,
                                    Packet (&first_tile)[DEPTH])
{
    const unsigned first = covey_device_first_stage(call), last = covey_device_last_stage(call);
    if (first == 0) {
        send_input(call, chunk, first_tile);
        if (last == 0) {
            return true;
        }
    }
    if (TWO_HOPS && first <= 1) {
        pass_on_sums(call, chunk);
        if (last == 1) {
            return covey_device_await_greetings(call, 0) == COVEY_DEVICE_OK;
        }
        __syncthreads(); /* other warps read what the owning ones have added */
    }
    keep_weights(chunk, space);
    finish_rows(chunk, space, FromPackets{{}, call, chunk, {}});
    /* Last, so that the check costs no latency of its own. If it fails, the outputs are overwritten. */
    covey_device_await_greetings(call, 0);
    return false;
}

extern "C" __global__ void __launch_bounds__(COVEY_KERNEL_THREADS, 2)
    covey_norm_small(const __grid_constant__ covey_norm_arguments arguments)
{
    __shared__ covey_device_call call;
    __shared__ Workspace space;
    const Chunk chunk = {arguments, 0, arguments.tokens, gridDim.x};
    /* These loads are under way while the call begins, which takes a trip to memory of its own. */
    covey_device_follow_stream();
    Packet first_tile[DEPTH];
    load_tile(chunk, arguments.input, 0, first_tile);
    const bool began = covey_device_call_begin(&call, &arguments.launch, false) == COVEY_DEVICE_OK;
    end_norm(&call, arguments, began && run(&call, chunk, space, first_tile));
}
