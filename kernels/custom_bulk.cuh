/* The phases of a large reduction whose op has a prologue or an epilogue. A rank reads only its own input and writes
 * only its own output, so each function runs where its arguments are. */
#ifndef COVEY_KERNELS_CUSTOM_BULK_CUH
#define COVEY_KERNELS_CUSTOM_BULK_CUH

#include "bulk_reduce.cuh"
#include "custom_maps.cuh"

constexpr unsigned WIDEST_SPAN = InputSpan::PACKETS > OutputSpan::PACKETS ? InputSpan::PACKETS : OutputSpan::PACKETS;
constexpr unsigned MAP_ROWS = WIDEST_SPAN == 1 && WIRE_LANES <= 4 ? 4 : WIDEST_SPAN <= 2 && WIRE_LANES <= 8 ? 2 : 1;

__device__ __forceinline__ bool input_is_aligned(const Arguments &arguments, const char *from)
{
    return MAPS_INPUT ? InputSpan::is_aligned(real_input(arguments, from)) : misalignment(from) == 0;
}

__device__ __forceinline__ bool output_is_aligned(const Arguments &arguments, const char *to)
{
    return MAPS_OUTPUT ? OutputSpan::is_aligned(real_output(arguments, to)) : misalignment(to) == 0;
}

/* As load_rows and store_rows. All loads are issued before the caller's code runs. */
template <unsigned Rows>
__device__ __forceinline__ void load_input_rows(const Arguments &arguments, Packet (&packets)[Rows], Place from, u64 at)
{
#ifdef COVEY_CUSTOM_PROLOGUE
    const char *real = real_input(arguments, from.base + at);
    InputSpan spans[Rows];
#pragma unroll
    for (unsigned row = 0; row < Rows; row++) {
        spans[row].load_whole(real + row * WARP * InputSpan::BYTES, from.streamed);
    }
#pragma unroll
    for (unsigned row = 0; row < Rows; row++) {
        packets[row] = {};
        map_lanes<Prologue, InputElement, WireElement>(arguments, spans[row].packets, &packets[row],
                                                       index_of(from.base + at) + row * WARP * WIRE_LANES, WIRE_LANES);
    }
#else
    load_rows(packets, from, at);
#endif
}

template <unsigned Rows>
__device__ __forceinline__ void store_output_rows(const Arguments &arguments, const Packet (&packets)[Rows], Place to,
                                                  u64 at)
{
#ifdef COVEY_CUSTOM_EPILOGUE
    char *real = real_output(arguments, to.base + at);
#pragma unroll
    for (unsigned row = 0; row < Rows; row++) {
        OutputSpan span = {};
        map_lanes<Epilogue, WireElement, OutputElement>(arguments, &packets[row], span.packets,
                                                        index_of(to.base + at) + row * WARP * WIRE_LANES, WIRE_LANES);
        span.store_whole(real + row * WARP * OutputSpan::BYTES, to.streamed);
    }
#else
    store_rows(packets, &to, 1, at);
#endif
}

template <bool Pushes>
static __device__ __noinline__ void move_ragged_tile(const Arguments &arguments, const char *from, char *to,
                                                     unsigned bytes)
{
#pragma unroll 1
    for (unsigned i = lane_offset(); i < bytes; i += ROW_BYTES) {
        if (Pushes) {
            store_packet(to + i, load_input(arguments, from + i, bytes - i), bytes - i);
        } else {
            store_output(arguments, to + i, load_packet(from + i, bytes - i), bytes - i);
        }
    }
}

/* From the input to the staging, or else from the staging to the output. The staging is aligned. */
template <bool Pushes>
__device__ __forceinline__ void move_mapped(const Arguments &arguments, Place from, Place to, u64 length, Share &share)
{
    const bool aligned = Pushes ? input_is_aligned(arguments, from.base) : output_is_aligned(arguments, to.base);
    share.deal(length, MAP_ROWS * ROW_BYTES, [&](u64 at, unsigned bytes) {
        if (!aligned || bytes != MAP_ROWS * ROW_BYTES) {
            move_ragged_tile<Pushes>(arguments, from.base + at, to.base + at, bytes);
            return;
        }
        Packet packets[MAP_ROWS];
        if (Pushes) {
            load_input_rows(arguments, packets, from, at + lane_offset());
            store_rows(packets, &to, 1, at + lane_offset());
        } else {
            load_rows(packets, from, at + lane_offset());
            store_output_rows(arguments, packets, to, at + lane_offset());
        }
    });
}

/* In these, source `own` is the input and destination 0 the output. */
static __device__ __noinline__ void reduce_mapped_ragged_tile(const Arguments &arguments, Reduction reduction, int own,
                                                              u64 at, unsigned bytes)
{
#pragma unroll 1
    for (unsigned i = lane_offset(); i < bytes; i += ROW_BYTES) {
        Accumulator sum = {};
#pragma unroll 1
        for (int source = 0; source < reduction.sources; source++) {
            const char *from = reduction.from[source].base + at + i;
            sum.add(reduction.type, reduction.op, source == 0,
                    source == own ? load_input(arguments, from, bytes - i) : load_packet(from, bytes - i),
                    reduction.scalar(source));
        }
        const Packet result = sum.result(reduction.type, reduction.op, reduction.sources);
        if (reduction.destinations > 1) {
            store_packet(reduction.to[1].base + at + i, result, bytes - i);
        }
        store_output(arguments, reduction.to[0].base + at + i, result, bytes - i);
    }
}

__device__ __forceinline__ void reduce_mapped_row(const Arguments &arguments, const Reduction &reduction, int own,
                                                  u64 at)
{
    constexpr int BATCH = sizeof(Accumulator) <= 32 ? 4 : 2;
    Packet mine[1];
    load_input_rows(arguments, mine, reduction.from[own], at);
    Accumulator sum = {};
#pragma unroll 1
    for (int first = 0; first < reduction.sources; first += BATCH) {
        Packet packets[BATCH][1];
#pragma unroll
        for (int j = 0; j < BATCH; j++) {
            packets[j][0] = mine[0];
            if (first + j < reduction.sources && first + j != own) {
                load_rows(packets[j], reduction.from[first + j], at);
            }
        }
#pragma unroll
        for (int j = 0; j < BATCH; j++) {
            if (first + j < reduction.sources) {
                sum.add(reduction.type, reduction.op, first + j == 0, packets[j][0], reduction.scalar(first + j));
            }
        }
    }
    const Packet result[1] = {sum.result(reduction.type, reduction.op, reduction.sources)};
    store_rows(result, reduction.to + 1, reduction.destinations - 1, at);
    store_output_rows(arguments, result, reduction.to[0], at);
}

__device__ __forceinline__ void reduce_mapped(const Arguments &arguments, const Reduction &reduction, int own,
                                              u64 length, Share &share)
{
    bool aligned =
        input_is_aligned(arguments, reduction.from[own].base) && output_is_aligned(arguments, reduction.to[0].base);
#pragma unroll 1
    for (int source = 0; source < reduction.sources; source++) {
        aligned &= source == own || misalignment(reduction.from[source].base) == 0;
    }
    share.deal(length, ROW_BYTES, [&](u64 at, unsigned bytes) {
        if (aligned && bytes == ROW_BYTES) {
            reduce_mapped_row(arguments, reduction, own, at + lane_offset());
        } else {
            reduce_mapped_ragged_tile(arguments, reduction, own, at, bytes);
        }
    });
}

#endif
