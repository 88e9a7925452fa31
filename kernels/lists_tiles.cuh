/* A warp's moves of one tile between an array of a list and a place that is whole and aligned, such as staging. */
#ifndef COVEY_KERNELS_LISTS_TILES_CUH
#define COVEY_KERNELS_LISTS_TILES_CUH

#include "bulk.cuh"
#include "invalid.cuh"
#include "lanes.cuh"
#include "lists_arguments.h"

constexpr unsigned TILE_BYTES = COVEY_LIST_TILE_BYTES, WARPS = COVEY_KERNEL_THREADS / WARP;
constexpr unsigned QUAD = 4; /* the elements that a lane converts at once */
static_assert(TILE_BYTES == COPY_ROWS * ROW_BYTES, "a tile is what load_rows takes");

/* Finds the arrays of tiles that are asked for in rising order. */
struct Cursor {
    unsigned index;

    /* Gives the tile's number within its array. With `pairs`, tiles are counted in twos. */
    __device__ __forceinline__ const covey_list_array &seek(const covey_list_batch &batch, unsigned &tile, bool pairs)
    {
        while (tile >= batch.arrays[index].end >> pairs) {
            index++;
        }
        tile -= index != 0 ? batch.arrays[index - 1].end >> pairs : 0;
        return batch.arrays[index];
    }
};

/* The elements of a buffer that belong to a tile. */
struct Span {
    char *base;
    unsigned count;
};

__device__ __forceinline__ Span span_of(u64 buffer, unsigned shift, u64 held, u64 count, int piece, u64 at,
                                        unsigned most)
{
    const u64 first = piece * count + at, end = min(held, (piece + 1) * count);
    return {reinterpret_cast<char *>(buffer + (first << shift)),
            first < end ? static_cast<unsigned>(min(end - first, static_cast<u64>(most))) : 0};
}

/* Up to `most` elements of a piece, from its element `at` on. */
__device__ __forceinline__ Span input_span(const covey_list_array &array, int piece, u64 at, unsigned most)
{
    return span_of(array.input, array.input_shift, array.input_count, array.count, piece, at, most);
}

__device__ __forceinline__ Span output_span(const covey_list_array &array, int piece, u64 at, unsigned most)
{
    return span_of(array.output, array.output_shift, array.output_count, array.count, piece, at, most);
}

__device__ __forceinline__ bool is_whole(Span span, unsigned count)
{
    return span.count == count && misalignment(span.base) == 0;
}

template <int Type> __device__ __forceinline__ unsigned encode_pair(float low, float high)
{
#ifdef COVEY_CONVERTS_BFLOAT16_PAIRS
    if (Type == TYPE_BFLOAT16) {
        return encode_bfloat16_pair(low, high);
    }
#endif
    return static_cast<unsigned>(encode(Type, low) | encode(Type, high) << 16);
}

__device__ __forceinline__ void store_half_packet(char *to, uint2 value, bool streamed)
{
    if (streamed) {
        __stcs(reinterpret_cast<uint2 *>(to), value);
    } else {
        __stcg(reinterpret_cast<uint2 *>(to), value);
    }
}

/* From float32. Stores have 8 bytes, so that both they and the loads are contiguous across the warp. */
template <int Type> __device__ __forceinline__ void narrow_tile(const char *from, char *to, char *also, bool streamed)
{
    Packet packets[2 * COPY_ROWS];
    load_rows(packets, {const_cast<char *>(from), streamed}, lane_offset());
#pragma unroll
    for (unsigned row = 0; row < 2 * COPY_ROWS; row++) {
        const unsigned *words = packets[row].words;
        const uint2 narrow = make_uint2(encode_pair<Type>(__uint_as_float(words[0]), __uint_as_float(words[1])),
                                        encode_pair<Type>(__uint_as_float(words[2]), __uint_as_float(words[3])));
        const unsigned at = (row * ROW_BYTES + lane_offset()) / 2;
        store_half_packet(to + at, narrow, false);
        if (also != nullptr) {
            store_half_packet(also + at, narrow, streamed);
        }
    }
}

__device__ __forceinline__ void copy_tile(Place from, Place to, Place also)
{
    Packet packets[COPY_ROWS];
    load_rows(packets, from, lane_offset());
    store_rows(packets, &to, 1, lane_offset());
    store_rows(packets, &also, 1, lane_offset());
}

/* As covey_cpu_widen and covey_cpu_narrow. One of the two types is float32. */
__device__ __forceinline__ void convert_ragged(Span from, int from_type, char *to, int to_type)
{
    constexpr unsigned IN_FLIGHT = 8;
    const bool narrows = from_type == TYPE_FLOAT32, is_half = from_type == TYPE_FLOAT16 || to_type == TYPE_FLOAT16;
#pragma unroll 1
    for (unsigned first = threadIdx.x % WARP; first < from.count; first += IN_FLIGHT * WARP) {
        unsigned bits[IN_FLIGHT];
#pragma unroll
        for (unsigned i = 0; i < IN_FLIGHT; i++) {
            const unsigned at = first + i * WARP;
            bits[i] = at >= from.count ? 0
                      : narrows        ? __ldcg(reinterpret_cast<const unsigned *>(from.base) + at)
                                       : __ldcg(reinterpret_cast<const unsigned short *>(from.base) + at);
        }
#pragma unroll
        for (unsigned i = 0; i < IN_FLIGHT; i++) {
            const unsigned at = first + i * WARP;
            if (at < from.count && narrows) {
                const float value = __uint_as_float(bits[i]);
                const u64 code = is_half ? encode(TYPE_FLOAT16, value) : encode(TYPE_BFLOAT16, value);
                __stcg(reinterpret_cast<unsigned short *>(to) + at, static_cast<unsigned short>(code));
            } else if (at < from.count) {
                const u64 wide = encode(TYPE_FLOAT32, float16_to_float(static_cast<unsigned short>(bits[i])));
                __stcg(reinterpret_cast<unsigned *>(to) + at, is_half ? static_cast<unsigned>(wide) : bits[i] << 16);
            }
        }
    }
}

/* Fills `to`, with zeros where `from` has ended. `shift` is that of `to_type`. */
static __device__ __noinline__ void move_ragged(Span from, int from_type, Span to, int to_type, unsigned shift)
{
    from.count = min(from.count, to.count);
    const unsigned bytes = from.count << shift;
    if (from_type != to_type) {
        convert_ragged(from, from_type, to.base, to_type);
    } else {
        const Place place = {to.base, false};
        copy_ragged_tile(from.base, &place, 1, 0, bytes, misalignment(from.base) | misalignment(to.base));
    }
#pragma unroll 1
    for (unsigned at = bytes + threadIdx.x % WARP; at < to.count << shift; at += WARP) {
        __stcg(reinterpret_cast<unsigned char *>(to.base) + at, static_cast<unsigned char>(0));
    }
}

/* Writes a tile of a piece of the input to `to`, as `type`, and gives the same to `also`, which may be empty. What lies
 * past the piece's end is left as it is. */
__device__ __forceinline__ void pack_tile(const covey_list_array &array, int piece, unsigned tile, int type,
                                          unsigned shift, char *to, Span also, bool streamed)
{
    const unsigned most = TILE_BYTES >> shift;
    const u64 at = static_cast<u64>(tile) * most;
    const Span from = input_span(array, piece, at, most);
    if (is_whole(from, most) && (array.input_type == type || array.input_type == TYPE_FLOAT32)) {
        char *const twin = is_whole(also, most) ? also.base : nullptr;
        if (array.input_type == type) {
            copy_tile({from.base, streamed}, {to, false}, {twin, streamed});
        } else if (type == TYPE_BFLOAT16) {
            narrow_tile<TYPE_BFLOAT16>(from.base, to, twin, streamed);
        } else {
            narrow_tile<TYPE_FLOAT16>(from.base, to, twin, streamed);
        }
        also.count = twin != nullptr ? 0 : also.count;
    } else {
        move_ragged(from, array.input_type, {to, span_of(0, 0, array.count, array.count, 0, at, most).count}, type,
                    shift);
    }
    if (also.count != 0) {
        move_ragged(from, array.input_type, also, type, shift);
    }
}

__device__ __forceinline__ Span output_tile(const covey_list_array &array, int piece, unsigned tile)
{
    const unsigned most = TILE_BYTES >> array.output_shift;
    return output_span(array, piece, static_cast<u64>(tile) * most, most);
}

__device__ __forceinline__ void unpack_tile(const covey_list_array &array, int piece, unsigned tile, char *from,
                                            bool streamed)
{
    const Span to = output_tile(array, piece, tile);
    if (is_whole(to, TILE_BYTES >> array.output_shift)) {
        copy_tile({from, false}, {to.base, streamed}, {nullptr, false});
    } else if (to.count != 0) {
        move_ragged({from, to.count}, array.output_type, to, array.output_type, array.output_shift);
    }
}

/* For one block. */
__device__ __forceinline__ void mark_outputs(const covey_list_batch &batch)
{
#pragma unroll 1
    for (unsigned index = 0; index < batch.count; index++) {
        const covey_list_array &array = batch.arrays[index];
        fill_with_nan(reinterpret_cast<char *>(array.output), array.output_count << array.output_shift,
                      array.output_type);
    }
}

#endif
