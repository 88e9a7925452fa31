/* The reduction of many bytes from every rank, in rank order. */
#ifndef COVEY_KERNELS_BULK_REDUCE_CUH
#define COVEY_KERNELS_BULK_REDUCE_CUH

#include "accumulator.cuh"
#include "bulk.cuh"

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
        store_everywhere(sum.result(reduction.type, reduction.op, reduction.sources), reduction.to,
                         reduction.destinations, at + i, bytes - i);
    }
}

__device__ __forceinline__ void reduce_aligned_tile(const Reduction &reduction, u64 at, int left)
{
    constexpr unsigned ROWS = Accumulator::AT_ONCE;
    constexpr int BATCH = sizeof(Accumulator) * ROWS <= 32 || ROWS == 1 ? 4 : 2; /* sources loaded at once */
    Accumulator sums[ROWS] = {};
#pragma unroll 1
    for (int first = 0; first < reduction.sources; first += BATCH) {
        Packet packets[BATCH][ROWS] = {};
#pragma unroll
        for (int j = 0; j < BATCH; j++) {
            if (first + j < reduction.sources) {
                load_rows(packets[j], reduction.from[first + j], at, left);
            }
        }
#pragma unroll
        for (int j = 0; j < BATCH; j++) {
#pragma unroll
            for (unsigned row = 0; row < ROWS; row++) {
                if (first + j < reduction.sources) {
                    sums[row].add(reduction.type, reduction.op, j == 0 && first == 0, packets[j][row],
                                  reduction.scalar(first + j));
                }
            }
        }
    }
    Packet results[ROWS];
#pragma unroll
    for (unsigned row = 0; row < ROWS; row++) {
        results[row] = sums[row].result(reduction.type, reduction.op, reduction.sources);
    }
    store_rows(results, reduction.to, reduction.destinations, at, left);
}

/* Reduces the share's part of `length` bytes. A destination may be one of the sources. */
__device__ __forceinline__ void reduce(const Reduction &reduction, u64 length, Share &share)
{
    const unsigned misaligned =
        misalignment(reduction.from, reduction.sources) | misalignment(reduction.to, reduction.destinations);
    share.deal(length, Accumulator::AT_ONCE * ROW_BYTES, [&](u64 at, unsigned bytes) {
        if ((misaligned | bytes % PACKET_BYTES) != 0) {
            reduce_ragged_tile(reduction, at, bytes);
        } else {
            reduce_aligned_tile(reduction, at + lane_offset(), static_cast<int>(bytes - lane_offset()));
        }
    });
}

#endif
