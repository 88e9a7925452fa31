/* The all-to-all whose counts lie in GPU memory, on one host.
 *
 * With its greeting each rank sends every peer all its counts, as packets. So all know where every piece goes, and all
 * find the same overflow, before any has written. The pieces then move as in large.cuh: directly, if all inputs or all
 * outputs lie in windows, and otherwise chunk by chunk through the two halves of the receiver's staging.
 *
 * A refusal is reported only after a meeting, by which every rank has noted that its output is to stay as it is.
 */
#include "all_to_all_dynamic_arguments.h"
#include "bulk.cuh"
#include "invalid.cuh"

typedef covey_dynamic_arguments Arguments;

enum { OFFER, INPUT, OUTPUT, INPUT_ROWS, WRONG_INDEX, WRONG_COUNT, WORDS };
enum : unsigned { OFFER_BLOCKS = 0xffff, OFFER_INPUT = 1u << 16, OFFER_OUTPUT = 1u << 17, OFFER_STAGING = 1u << 18 };

constexpr int RANKS = COVEY_DEVICE_MAX_RANKS, COUNTS_PER_PACKET = 4;
constexpr unsigned WARPS = COVEY_KERNEL_THREADS / WARP;

struct Route {
    Place from, to;
    u64 bytes;
};

/* Routes are listed starting from this rank, so that at any moment ranks use different links. */
struct Plan {
    long long own_counts[RANKS];
    unsigned counts[RANKS][RANKS + 1]; /* by sender and receiver; the padding spreads a column over the banks */
    u64 totals[RANKS];
    unsigned longest[RANKS];
    Route sends[RANKS], receipts[RANKS];
    unsigned offers, blocks, chunk, chunks, slice, stages;
    bool direct;
};

__device__ __forceinline__ int packets_of(int size)
{
    return (size + COUNTS_PER_PACKET - 1) / COUNTS_PER_PACKET;
}

__device__ __forceinline__ void greet(covey_device_call *call, const Arguments &arguments, const Plan &plan)
{
    const int rank = covey_device_call_rank(call), size = covey_device_call_size(call), packets = packets_of(size);
    for (int i = threadIdx.x; i < size * packets; i += COVEY_KERNEL_THREADS) {
        const unsigned *counts = &plan.counts[rank][i % packets * COUNTS_PER_PACKET];
        if (i / packets != rank) {
            covey_device_packet_send(call, i / packets, i % packets, {{counts[0], counts[1], counts[2], counts[3]}});
        }
    }
    const int peer = static_cast<int>(threadIdx.x) - RANKS;
    if (peer < 0 || peer >= size) {
        return;
    }
    int wrong = 0;
    for (u64 left = arguments.call.input_rows; wrong < size && static_cast<u64>(plan.own_counts[wrong]) <= left;) {
        left -= plan.own_counts[wrong++];
    }
    covey_device_greet(call, peer, OFFER,
                       gridDim.x | (arguments.flags & COVEY_KERNEL_INPUT_EXPOSED ? OFFER_INPUT : 0u) |
                           (arguments.flags & COVEY_KERNEL_OUTPUT_EXPOSED ? OFFER_OUTPUT : 0u) |
                           (covey_device_has_large_staging(call) ? OFFER_STAGING : 0u));
    covey_device_greet(call, peer, INPUT, arguments.input_reference);
    covey_device_greet(call, peer, OUTPUT, arguments.output_reference);
    covey_device_greet(call, peer, INPUT_ROWS, arguments.call.input_rows);
    covey_device_greet(call, peer, WRONG_INDEX, wrong);
    covey_device_greet(call, peer, WRONG_COUNT, wrong < size ? plan.own_counts[wrong] : 0);
}

/* Returns whether this thread's share has come. */
__device__ __forceinline__ bool receive_counts(covey_device_call *call, Plan &plan)
{
    const int rank = covey_device_call_rank(call), size = covey_device_call_size(call), packets = packets_of(size);
    for (int i = threadIdx.x; i < size * packets; i += COVEY_KERNEL_THREADS) {
        if (i / packets == rank) {
            continue;
        }
        Packet packet;
        for (unsigned polls = 0; !covey_device_packet_poll(call, i / packets, i % packets, &packet);) {
            if (covey_device_call_keep_waiting(call, &polls) != COVEY_DEVICE_OK) {
                return false;
            }
        }
#pragma unroll
        for (int word = 0; word < COUNTS_PER_PACKET; word++) {
            plan.counts[i / packets][i % packets * COUNTS_PER_PACKET + word] = packet.words[word];
        }
    }
    return true;
}

__device__ __forceinline__ bool has_wrong_counts(const covey_device_call *call, int peer)
{
    return covey_device_greeting(call, peer, WRONG_INDEX) < static_cast<u64>(covey_device_call_size(call));
}

/* Returns whether the call is to be refused on that peer's account. */
__device__ __forceinline__ bool add_up(const covey_device_call *call, const Arguments &arguments, Plan &plan, int peer)
{
    u64 total = 0;
    unsigned longest = 0;
#pragma unroll 1
    for (int sender = 0; sender < covey_device_call_size(call); sender++) {
        total += plan.counts[sender][peer];
        longest = max(longest, plan.counts[sender][peer]);
    }
    plan.totals[peer] = total;
    plan.longest[peer] = longest;
    return total > arguments.call.capacity || has_wrong_counts(call, peer);
}

static __device__ __noinline__ void report(covey_device_call *call, const Plan &plan, unsigned capacity)
{
    covey_device_comm *comm = const_cast<covey_device_comm *>(covey_device_call_comm(call));
    const int size = covey_device_call_size(call);
    int peer = 0;
    while (peer < size && !has_wrong_counts(call, peer)) {
        peer++;
    }
    if (peer < size) {
        covey_device_report_value(comm, peer, COVEY_DEVICE_COUNT, covey_device_greeting(call, peer, WRONG_INDEX),
                                  covey_device_greeting(call, peer, WRONG_COUNT),
                                  covey_device_greeting(call, peer, INPUT_ROWS));
    } else {
        for (peer = 0; plan.totals[peer] <= capacity;) {
            peer++;
        }
        covey_device_report_overflow(comm, peer, plan.totals[peer], capacity);
    }
    for (unsigned polls = 0; covey_device_call_keep_waiting(call, &polls) == COVEY_DEVICE_OK;) {
    }
}

/* Returns whether a stage remains for the next launch. */
__device__ __forceinline__ bool refuse(covey_device_call *call, const Arguments &arguments, const Plan &plan)
{
    if (blockIdx.x == 0 && covey_device_first_stage(call) <= 1) {
        if (threadIdx.x == 0) {
            covey_device_word_release(arguments.refused, 1); /* pairs with the acquire in mark_failure */
        }
        covey_device_arrive(call, 1);
    }
    if (covey_device_last_stage(call) < 2) {
        return true;
    }
    if (blockIdx.x == 0 && covey_device_await(call, 1) == COVEY_DEVICE_OK && threadIdx.x == 0) {
        report(call, plan, arguments.call.capacity);
    }
    return false;
}

__device__ __forceinline__ unsigned round_to_grain(unsigned bytes)
{
    return (bytes + COVEY_KERNEL_GRAIN - 1) / COVEY_KERNEL_GRAIN * COVEY_KERNEL_GRAIN;
}

/* The host bounds the stages by those of a piece that is all of an input. */
__device__ __forceinline__ void agree(const covey_device_call *call, const Arguments &arguments, Plan &plan)
{
    unsigned offers = ~0u, blocks = OFFER_BLOCKS, rows = 0;
#pragma unroll 1
    for (int peer = 0; peer < covey_device_call_size(call); peer++) {
        const unsigned offer = static_cast<unsigned>(covey_device_greeting(call, peer, OFFER));
        offers &= offer;
        blocks = min(blocks, offer & OFFER_BLOCKS);
        rows = max(rows, plan.longest[peer]);
    }
    const u64 longest = rows * arguments.call.row_bytes;
    const unsigned most = offers & OFFER_STAGING ? arguments.large_chunk : arguments.spare_chunk;
    plan.offers = offers;
    plan.blocks = blocks;
    plan.direct = (offers & (OFFER_INPUT | OFFER_OUTPUT)) != 0;
    plan.chunks = plan.direct || longest <= most ? 1 : static_cast<unsigned>((longest + most - 1) / most);
    plan.chunk = longest <= most ? round_to_grain(static_cast<unsigned>(longest)) : most;
    plan.slice = round_to_grain((plan.chunk + blocks - 1) / blocks);
    plan.stages = plan.chunks + 1;
}

/* Where a piece starts in its sender's input and in its receiver's output, and its length, in bytes. */
struct Piece {
    u64 from, to, bytes;
};

__device__ __forceinline__ Piece piece_of(const Plan &plan, int sender, int receiver, u64 row_bytes)
{
    unsigned from = 0, to = 0;
#pragma unroll 1
    for (int other = 0; other < max(sender, receiver); other++) {
        from += other < receiver ? plan.counts[sender][other] : 0;
        to += other < sender ? plan.counts[other][receiver] : 0;
    }
    return {from * row_bytes, to * row_bytes, plan.counts[sender][receiver] * row_bytes};
}

/* A staged route has its slot in the first half. */
__device__ __forceinline__ void plan_routes(const covey_device_call *call, const Arguments &arguments, Plan &plan,
                                            int peer)
{
    const int rank = covey_device_call_rank(call), size = covey_device_call_size(call);
    const bool streamed = arguments.flags & COVEY_KERNEL_STREAMING;
    const Piece given = piece_of(plan, rank, peer, arguments.call.row_bytes);
    const Piece taken = piece_of(plan, peer, rank, arguments.call.row_bytes);
    const Place input = {const_cast<char *>(arguments.call.input) + given.from, streamed && !plan.direct};
    const Place output = {arguments.call.output + taken.to, streamed};
    const auto its = [&](int word) {
        return static_cast<char *>(
            covey_device_resolve(covey_device_call_comm(call), peer, covey_device_greeting(call, peer, word)));
    };
    const auto slot = [&](int holder, int writer) {
        char *staging = static_cast<char *>(covey_device_staging(call, holder, (plan.offers & OFFER_STAGING) != 0));
        return Place{staging + static_cast<u64>(writer) * plan.chunk, false};
    };
    const int turn = peer >= rank ? peer - rank : peer + size - rank;
    Route &send = plan.sends[turn], &receipt = plan.receipts[turn];
    receipt = {output, output, 0};
    if (peer == rank) {
        send = {input, output, given.bytes};
    } else if (plan.offers & OFFER_OUTPUT) {
        send = {input, {its(OUTPUT) + given.to, streamed}, given.bytes};
    } else if (plan.offers & OFFER_INPUT) {
        send = {{its(INPUT) + taken.from, false}, output, taken.bytes};
    } else {
        send = {input, slot(peer, rank), given.bytes};
        receipt = {slot(rank, peer), output, taken.bytes};
    }
}

/* Moves this block's slice of one chunk of every piece, into the staging or out of it. */
__device__ __forceinline__ void move_chunk(const Plan &plan, int size, bool sends, unsigned chunk, Share &share)
{
    const u64 start = static_cast<u64>(chunk) * plan.chunk;
    /* Back by the chunk's offset, so that one offset addresses both a buffer and its slot. */
    const long long shift = plan.direct ? 0 : (static_cast<long long>(chunk % 2 * size) - chunk) * plan.chunk;
    if (!plan.direct) {
        share.begin = start + min(blockIdx.x * plan.slice, plan.chunk);
        share.end = start + min((blockIdx.x + 1) * plan.slice, plan.chunk);
    }
#pragma unroll 1
    for (int turn = 0; turn < size; turn++) {
        const Route &route = sends ? plan.sends[turn] : plan.receipts[turn];
        const Place from = {route.from.base + (sends ? 0 : shift), route.from.streamed};
        const Place to = {route.to.base + (sends && turn != 0 ? shift : 0), route.to.streamed};
        copy(from, &to, 1, route.bytes, share);
    }
}

/* Returns whether a stage remains for the next launch. */
__device__ __forceinline__ bool run(covey_device_call *call, const Arguments &arguments, Plan &plan)
{
    const int rank = covey_device_call_rank(call), size = covey_device_call_size(call), peer = threadIdx.x;
    if (peer < RANKS) {
        plan.own_counts[peer] = peer < size ? __ldcg(arguments.call.send_counts + peer) : 0;
        plan.counts[rank][peer] = static_cast<unsigned>(plan.own_counts[peer]);
    }
    __syncthreads();
    if (covey_device_first_stage(call) == 0 && blockIdx.x == 0) {
        greet(call, arguments, plan);
    }
    if (covey_device_last_stage(call) == 0) {
        return true;
    }
    const bool has_counts = receive_counts(call, plan);
    if (covey_device_await_greetings(call, WORDS) != COVEY_DEVICE_OK || __syncthreads_or(!has_counts)) {
        return false;
    }
    if (__syncthreads_or(peer < size && add_up(call, arguments, plan, peer))) {
        return refuse(call, arguments, plan);
    }
    if (threadIdx.x == 0) {
        agree(call, arguments, plan);
    }
    __syncthreads();
    if (peer < size) {
        plan_routes(call, arguments, plan, peer);
        if (blockIdx.x == 0 && covey_device_first_stage(call) <= 1) {
            arguments.call.recv_counts[peer] = plan.counts[peer][rank];
        }
    }
    __syncthreads();

    const unsigned warp = threadIdx.x / WARP;
    Share share = {0, ~0ull, plan.direct ? blockIdx.x * WARPS + warp : warp, plan.direct ? plan.blocks * WARPS : WARPS};
    const unsigned last = blockIdx.x < plan.blocks ? min(plan.stages, covey_device_last_stage(call)) : 0;
#pragma unroll 1
    for (unsigned stage = max(1u, covey_device_first_stage(call)); stage <= last; stage++) {
        if (stage > 1 && covey_device_await(call, stage - 1) != COVEY_DEVICE_OK) {
            return false;
        }
#pragma unroll 1
        for (unsigned behind = 1; behind <= (plan.direct ? 1 : 2); behind++) {
            if (stage - behind < plan.chunks) {
                move_chunk(plan, size, behind == 1, stage - behind, share);
            }
        }
        if (stage < plan.stages) {
            covey_device_arrive(call, stage);
        }
    }
    return covey_device_last_stage(call) < plan.stages;
}

__device__ __forceinline__ void mark_failure(const covey_device_call *call, const Arguments &arguments)
{
    if (static_cast<int>(threadIdx.x) < covey_device_call_size(call)) {
        arguments.call.recv_counts[threadIdx.x] = 0;
    }
    if (!__syncthreads_or(threadIdx.x == 0 && covey_device_word_acquire(arguments.refused) != 0)) {
        fill_with_nan(arguments.call.output, arguments.call.capacity * arguments.call.row_bytes, arguments.call.type);
    } else if (threadIdx.x == 0) {
        covey_device_word_store(arguments.refused, 0);
    }
}

extern "C" __global__ void __launch_bounds__(COVEY_KERNEL_THREADS, 2)
    covey_all_to_all_dynamic(const __grid_constant__ Arguments arguments)
{
    __shared__ covey_device_call call;
    __shared__ Plan plan;
    const bool began = covey_device_call_begin(&call, &arguments.launch, true) == COVEY_DEVICE_OK;
    const bool paused = began && run(&call, arguments, plan);
    if (covey_device_call_leave(&call)) {
        mark_failure(&call, arguments);
    }
    covey_device_call_end(&call, paused);
}
