/* Small collectives, in one hop: each rank sends every peer the packets that it needs, and then reduces or places
 * those that it gets. The thread that writes a packet of the output is the one that read it, if the call is in place.
 */
#ifndef COVEY_KERNELS_SMALL_CUH
#define COVEY_KERNELS_SMALL_CUH

#include "accumulator.cuh"
#include "geometry.cuh"

#ifdef COVEY_CUSTOM_MAPS
#include "custom_maps.cuh"
#else
__device__ __forceinline__ Packet load_input(const Arguments &, const char *from, u64 left)
{
    return load_packet(from, left);
}

__device__ __forceinline__ void store_output(const Arguments &, char *to, const Packet &packet, u64 left)
{
    store_packet(to, packet, left);
}
#endif

/* A prologue runs once, so a thread keeps what it sent until it reduces it, perhaps in the next launch. */
__device__ __forceinline__ char *kept_packet(const Geometry &geometry, unsigned index)
{
    return reinterpret_cast<char *>(geometry.arguments.single.kept) + index * PACKET_BYTES;
}

/* Each work starts where the one before it ended, so that the works of a group run side by side. */
__device__ __forceinline__ unsigned thread_in_work(const covey_kernel_work &work)
{
    const unsigned threads = gridDim.x * COVEY_KERNEL_THREADS;
    const unsigned thread = blockIdx.x * COVEY_KERNEL_THREADS + threadIdx.x;
    return work.first_packet == 0 ? thread : (thread + threads - work.first_packet % threads) % threads;
}

/* Calls visit(peer, packet index) for this thread's share of all peers' packets. */
template <class Visit> __device__ __forceinline__ void for_each_packet(const Geometry &geometry, Visit visit)
{
    const unsigned packets = geometry.work.packets;
    for (unsigned i = thread_in_work(geometry.work); i < packets * geometry.size;
         i += gridDim.x * COVEY_KERNEL_THREADS) {
        visit(static_cast<int>(i / packets), i % packets);
    }
}

__device__ __forceinline__ void send_small(covey_device_call *call, const Geometry &geometry)
{
    const unsigned first = geometry.work.first_packet;
    if (geometry.work.input.cut == COVEY_CUT_NONE && geometry.work.input.only == COVEY_KERNEL_EVERYONE) {
        const unsigned bytes = static_cast<unsigned>(geometry.work.input.bytes);
        for (unsigned i = thread_in_work(geometry.work); i * PACKET_BYTES < bytes;
             i += gridDim.x * COVEY_KERNEL_THREADS) {
            const Packet packet =
                load_input(geometry.arguments, geometry.input() + i * PACKET_BYTES, bytes - i * PACKET_BYTES);
            if (MAPS_INPUT) {
                store_aligned(kept_packet(geometry, i), packet, false);
            }
#pragma unroll 1
            for (int step = 1; step < geometry.size; step++) {
                const int peer = geometry.rank + step;
                covey_device_packet_send(call, peer < geometry.size ? peer : peer - geometry.size, first + i, packet);
            }
        }
        return;
    }
    for_each_packet(geometry, [&](int peer, unsigned i) {
        const Piece piece = geometry.given(peer);
        const unsigned at = i * PACKET_BYTES;
        if (peer != geometry.rank && at < piece.bytes) {
            covey_device_packet_send(
                call, peer, first + i,
                load_input(geometry.arguments, geometry.input() + piece.offset + at, piece.bytes - at));
        }
    });
}

__device__ __forceinline__ void place_small(covey_device_call *call, const Geometry &geometry)
{
    for_each_packet(geometry, [&](int peer, unsigned i) {
        const Piece piece = geometry.taken(peer);
        const unsigned at = i * PACKET_BYTES;
        if (at >= piece.bytes) {
            return;
        }
        char *to = geometry.output() + piece.offset + at;
        Packet packet;
        if (peer == geometry.rank) {
            const char *from = geometry.input() + geometry.given(peer).offset + at;
            if (from == to) {
                return;
            }
            packet = load_packet(from, piece.bytes - at);
        } else {
            for (unsigned polls = 0; !covey_device_packet_poll(call, peer, geometry.work.first_packet + i, &packet);) {
                if (covey_device_call_keep_waiting(call, &polls) != COVEY_DEVICE_OK) {
                    return;
                }
            }
        }
        store_packet(to, packet, piece.bytes - at);
    });
}

__device__ __forceinline__ void reduce_small(covey_device_call *call, const Geometry &geometry)
{
    constexpr int BATCH = Accumulator::IS_FAST ? 4 : 1; /* peers polled at once */
    const covey_kernel_work &work = geometry.work;
    const unsigned bytes = static_cast<unsigned>(work.output.bytes);
    const char *own_input = geometry.input() + geometry.given(geometry.rank).offset;
    for (unsigned i = thread_in_work(work); i * PACKET_BYTES < bytes; i += gridDim.x * COVEY_KERNEL_THREADS) {
        const unsigned at = i * PACKET_BYTES;
        const Packet own = MAPS_INPUT && geometry.is(COVEY_VERB_ALL_REDUCE)
                               ? load_aligned(kept_packet(geometry, i), false)
                               : load_input(geometry.arguments, own_input + at, bytes - at);
        Accumulator sum = {};
#pragma unroll 1
        for (int first = 0; first < geometry.size; first += BATCH) {
            Packet packets[BATCH];
            for (unsigned polls = 0;;) {
                bool all = true;
#pragma unroll
                for (int j = 0; j < BATCH; j++) {
                    packets[j] = own;
                    if (first + j < geometry.size && first + j != geometry.rank) {
                        all &= covey_device_packet_poll(call, first + j, work.first_packet + i, &packets[j]) != 0;
                    }
                }
                if (all) {
                    break;
                }
                if (covey_device_call_keep_waiting(call, &polls) != COVEY_DEVICE_OK) {
                    return;
                }
            }
#pragma unroll
            for (int j = 0; j < BATCH; j++) {
                if (first + j < geometry.size) {
                    const u64 scalar =
                        Accumulator::has_scalars(work.op) ? covey_device_greeting(call, first + j, GREETING_SCALAR) : 0;
                    sum.add(work.type, work.op, first + j == 0, packets[j], scalar);
                }
            }
        }
        store_output(geometry.arguments, geometry.output() + at, sum.result(work.type, work.op, geometry.size),
                     bytes - at);
    }
}

/* Returns whether a stage remains for the next launch. */
__device__ __forceinline__ bool run_small(covey_device_call *call, const Arguments &arguments)
{
    /* A pre-multiplied sum is never fused, so there is one scalar. */
    const bool has_scalars = Accumulator::has_scalars(arguments.single.work.op);
    if (covey_device_first_stage(call) == 0) {
        if (has_scalars && blockIdx.x == 0 && static_cast<int>(threadIdx.x) < covey_device_call_size(call)) {
            covey_device_greet(call, threadIdx.x, GREETING_SCALAR,
                               own_scalar(arguments, bytes_of(arguments.single.work.type)));
        }
#pragma unroll 1
        for (unsigned index = 0; index < arguments.work_count; index++) {
            send_small(call, geometry_of(call, arguments, index));
        }
        if (covey_device_last_stage(call) == 0) {
            return true;
        }
    }
    /* What an epilogue writes elsewhere cannot be overwritten, so it must not run in a call that disagrees. */
    const bool checks_first = has_scalars || MAPS_OUTPUT;
    if (checks_first && covey_device_await_greetings(call, has_scalars ? 1 : 0) != COVEY_DEVICE_OK) {
        return false;
    }
#pragma unroll 1
    for (unsigned index = 0; index < arguments.work_count; index++) {
        const Geometry geometry = geometry_of(call, arguments, index);
        if (geometry.reduces()) {
            reduce_small(call, geometry);
        } else {
            place_small(call, geometry);
        }
    }
    /* Last, so that the check costs no latency of its own. If it fails, the output is overwritten. */
    if (!checks_first) {
        covey_device_await_greetings(call, 0);
    }
    return false;
}

#endif
