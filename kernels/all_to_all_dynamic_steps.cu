/* The local steps of the all-to-all whose counts lie in GPU memory, across hosts. No host knows the counts, so each
 * rank puts its pieces at their final places among zeroes, and a reduce-scatter with "or" joins them, a stretch at a
 * time. */
#include "all_to_all_dynamic_arguments.h"
#include "invalid.cuh"

typedef covey_dynamic_step_arguments Arguments;

__device__ __forceinline__ const long long *statement_of(const Arguments &arguments, int rank)
{
    return arguments.statements + static_cast<u64>(rank) * (arguments.size + 1);
}

/* The first of that rank's counts that its input cannot serve, or else the size. */
__device__ __forceinline__ int wrong_index(const Arguments &arguments, int rank)
{
    const long long *counts = statement_of(arguments, rank);
    int index = 0;
    for (u64 left = counts[arguments.size]; index < arguments.size && static_cast<u64>(counts[index]) <= left;) {
        left -= counts[index++];
    }
    return index;
}

/* How many rows the first `senders` ranks send to one. */
__device__ __forceinline__ u64 rows_for(const Arguments &arguments, int receiver, int senders)
{
    u64 rows = 0;
    for (int sender = 0; sender < senders; sender++) {
        rows += statement_of(arguments, sender)[receiver];
    }
    return rows;
}

/* Block. */
__device__ __forceinline__ bool has_failed_by_now(const Arguments &arguments)
{
    return __syncthreads_or(threadIdx.x == 0 && (arguments.has_failed || covey_device_word_poll(arguments.failed)));
}

__device__ __forceinline__ void state(const Arguments &arguments)
{
    for (int peer = threadIdx.x; peer <= arguments.size; peer += COVEY_KERNEL_THREADS) {
        arguments.statement[peer] =
            peer < arguments.size ? arguments.call.send_counts[peer] : arguments.call.input_rows;
    }
}

__device__ __forceinline__ void plan(const Arguments &arguments)
{
    __shared__ unsigned fault;
    const int rank = arguments.rank, size = arguments.size;
    if (threadIdx.x == 0) {
        fault = 2 * size;
    }
    const bool failed = has_failed_by_now(arguments);
    for (int peer = threadIdx.x; peer < size && !failed; peer += COVEY_KERNEL_THREADS) {
        if (wrong_index(arguments, peer) < size) {
            atomicMin(&fault, static_cast<unsigned>(peer));
        } else if (rows_for(arguments, peer, size) > arguments.call.capacity) {
            atomicMin(&fault, static_cast<unsigned>(size + peer));
        }
    }
    __syncthreads();
    const bool moves = !failed && fault == 2u * size;
    const u64 row_bytes = moves ? arguments.call.row_bytes : 0;
    const long long *own = statement_of(arguments, rank);
    for (int peer = threadIdx.x; peer < size; peer += COVEY_KERNEL_THREADS) {
        u64 before = 0;
        for (int other = 0; other < peer; other++) {
            before += own[other];
        }
        arguments.pieces[peer] = {before * row_bytes, rows_for(arguments, peer, rank) * row_bytes,
                                  own[peer] * row_bytes};
        arguments.call.recv_counts[peer] = moves ? statement_of(arguments, peer)[rank] : 0;
    }
    if (threadIdx.x == 0) {
        *arguments.plan = {rows_for(arguments, rank, size) * row_bytes, fault};
    }
}

/* The 16 bytes at that offset of the peer's output, as far as the piece covers them. */
__device__ __forceinline__ Packet packet_of(const char *input, const covey_dynamic_piece &piece, u64 at)
{
    if (at >= piece.to && at < piece.to + piece.bytes) {
        return load_packet(input + piece.from + (at - piece.to), piece.to + piece.bytes - at);
    }
    Packet packet = {};
    if (at < piece.to && at + PACKET_BYTES > piece.to) {
#pragma unroll
        for (unsigned byte = 1; byte < PACKET_BYTES; byte++) {
            if (at + byte - piece.to < piece.bytes) {
                const unsigned value = static_cast<unsigned char>(input[piece.from + (at + byte - piece.to)]);
                packet.words[byte / 4] |= value << byte % 4 * 8;
            }
        }
    }
    return packet;
}

template <class Visit> __device__ __forceinline__ void for_each_packet(u64 bytes, Visit visit)
{
    const u64 stride = gridDim.x * COVEY_KERNEL_THREADS * PACKET_BYTES;
    for (u64 at = (blockIdx.x * COVEY_KERNEL_THREADS + threadIdx.x) * PACKET_BYTES; at < bytes; at += stride) {
        visit(at);
    }
}

__device__ __forceinline__ void pack(const Arguments &arguments)
{
    for (int peer = 0; peer < arguments.size; peer++) {
        const covey_dynamic_piece piece = arguments.pieces[peer];
        for_each_packet(arguments.stretch, [&](u64 at) {
            store_aligned(arguments.packed + peer * arguments.stretch + at,
                          packet_of(arguments.call.input, piece, arguments.first + at), false);
        });
    }
}

__device__ __forceinline__ void unpack(const Arguments &arguments)
{
    const u64 received = arguments.plan->received, left = received - min(received, arguments.first);
    for_each_packet(min(left, arguments.stretch), [&](u64 at) {
        store_packet(arguments.call.output + arguments.first + at, load_aligned(arguments.arrived + at, false),
                     left - at);
    });
}

/* All ranks have planned by now, so a report cannot make another take the refusal for any other failure. */
__device__ __forceinline__ void finish(const Arguments &arguments)
{
    const int size = arguments.size, fault = static_cast<int>(arguments.plan->fault);
    const bool failed = has_failed_by_now(arguments);
    if (failed && fault == 2 * size) {
        for (int peer = threadIdx.x; peer < size; peer += COVEY_KERNEL_THREADS) {
            arguments.call.recv_counts[peer] = 0;
        }
        fill_with_nan(arguments.call.output, arguments.call.capacity * arguments.call.row_bytes, arguments.call.type);
    }
    if (failed || threadIdx.x != 0) {
        return;
    }
    if (fault < size) {
        const long long *counts = statement_of(arguments, fault);
        const int index = wrong_index(arguments, fault);
        covey_device_report_value(arguments.comm, fault, COVEY_DEVICE_COUNT, index, counts[index], counts[size]);
    } else if (fault < 2 * size) {
        covey_device_report_overflow(arguments.comm, fault - size, rows_for(arguments, fault - size, size),
                                     arguments.call.capacity);
    }
}

/* Packing and unpacking take any grid, and the others one block. */
extern "C" __global__ void __launch_bounds__(COVEY_KERNEL_THREADS, 2)
    covey_all_to_all_dynamic_step(const __grid_constant__ Arguments arguments)
{
    covey_device_follow_stream();
    switch (arguments.step) {
    case COVEY_DYNAMIC_STATE:
        return state(arguments);
    case COVEY_DYNAMIC_PLAN:
        return plan(arguments);
    case COVEY_DYNAMIC_PACK:
        return pack(arguments);
    case COVEY_DYNAMIC_UNPACK:
        return unpack(arguments);
    default:
        return finish(arguments);
    }
}
