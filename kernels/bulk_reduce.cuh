/* The reduction of many bytes from every rank, in rank order. */
#ifndef COVEY_KERNELS_BULK_REDUCE_CUH
#define COVEY_KERNELS_BULK_REDUCE_CUH

#include "accumulator.cuh"
#include "bulk.cuh"

constexpr unsigned REDUCE_ROWS = sizeof(Accumulator) <= 32 ? 2 : 1; /* what a thread has registers for */

struct Reduction {
    const Place *from, *to;
    const u64 *scalars; /* one for each source */
    int sources, destinations, type, op;

    __device__ __forceinline__ u64 scalar(int source) const
    {
        return Accumulator::has_scalars(op) ? scalars[source] : 0;
    }
};

static __device__ __noinline__ void reduce_ragged_tile(Reduction reduction, u64 at, unsigned bytes)
{
#pragma unroll 1
    for (unsigned i = lane_offset(); i < bytes; i += ROW_BYTES) {
        Accumulator sum = {};
#pragma unroll 1
        for (int source = 0; source < reduction.sources; source++) {
            sum.add(reduction.type, reduction.op, source == 0,
                    load_packet(reduction.from[source].base + at + i, bytes - i), reduction.scalar(source));
        }
        const Packet result = sum.result(reduction.type, reduction.op, reduction.sources);
#pragma unroll 1
        for (int place = 0; place < reduction.destinations; place++) {
            if (reduction.to[place].base != nullptr) {
                store_packet(reduction.to[place].base + at + i, result, bytes - i);
            }
        }
    }
}

template <int Batch>
__device__ __forceinline__ void add_sources(const Reduction &reduction, Accumulator (&sums)[REDUCE_ROWS], int first,
                                            u64 at)
{
    Packet packets[Batch][REDUCE_ROWS];
#pragma unroll
    for (int j = 0; j < Batch; j++) {
        load_rows(packets[j], reduction.from[first + j], at);
    }
#pragma unroll
    for (int j = 0; j < Batch; j++) {
#pragma unroll
        for (unsigned row = 0; row < REDUCE_ROWS; row++) {
            sums[row].add(reduction.type, reduction.op, j == 0 && first == 0, packets[j][row],
                          reduction.scalar(first + j));
        }
    }
}

__device__ __forceinline__ void reduce_whole_tile(const Reduction &reduction, u64 at)
{
    Accumulator sums[REDUCE_ROWS] = {};
    int first = 0;
    if (sizeof(sums) <= 32) {
#pragma unroll 1
        for (; first + 4 <= reduction.sources; first += 4) {
            add_sources<4>(reduction, sums, first, at);
        }
    }
#pragma unroll 1
    for (; first + 2 <= reduction.sources; first += 2) {
        add_sources<2>(reduction, sums, first, at);
    }
    if (first < reduction.sources) {
        add_sources<1>(reduction, sums, first, at);
    }
    Packet results[REDUCE_ROWS];
#pragma unroll
    for (unsigned row = 0; row < REDUCE_ROWS; row++) {
        results[row] = sums[row].result(reduction.type, reduction.op, reduction.sources);
    }
    store_rows(results, reduction.to, reduction.destinations, at);
}

/* Reduces the share's part of `length` bytes. A destination may be one of the sources. */
__device__ __forceinline__ void reduce(const Reduction &reduction, u64 length, Share &share)
{
    const unsigned misaligned =
        misalignment(reduction.from, reduction.sources) | misalignment(reduction.to, reduction.destinations);
    share.deal(length, REDUCE_ROWS * ROW_BYTES, [&](u64 at, unsigned bytes) {
        if (!Accumulator::IS_FAST || misaligned != 0 || bytes != REDUCE_ROWS * ROW_BYTES) {
            reduce_ragged_tile(reduction, at, bytes);
        } else {
            reduce_whole_tile(reduction, at + lane_offset());
        }
    });
}

#endif
