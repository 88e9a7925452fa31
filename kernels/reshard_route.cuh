/* Copies along a route: a range of a box's bytes, which has gaps on either side or on both. */
#ifndef COVEY_KERNELS_RESHARD_ROUTE_CUH
#define COVEY_KERNELS_RESHARD_ROUTE_CUH

#include "bulk.cuh"
#include "reshard_arguments.h"

constexpr unsigned TILE_BYTES = COPY_ROWS * ROW_BYTES;

/* One end of a copy. */
struct End {
    u64 start;     /* the address of the range's first byte, were there no gaps */
    bool has_gaps; /* staging has none */
    bool streamed;
};

__device__ __forceinline__ End end_in_array(u64 array, const covey_reshard_route &route, int side, bool streamed)
{
    return {array + route.offsets[side] + route.first, true, streamed};
}

/* The addresses of a lane's units in some neighbouring rows, each but for its distance from the first row. */
struct Addresses {
    u64 from[COPY_ROWS], to[COPY_ROWS];
};

/* Adds the gaps of one level. Only the warp's first byte, x, takes a division in 64 bits. */
template <unsigned Stride>
__device__ __forceinline__ void skip_gaps(const covey_reshard_level &level, u64 from_gap, u64 to_gap, u64 x,
                                          unsigned lane, Addresses &addresses)
{
    u64 runs = __umul64hi(x, level.reciprocal); /* right, or one too small */
    u64 within = x - runs * level.span;
    if (within >= level.span) {
        runs++;
        within -= level.span;
    }
    /* Within a tile, a longer run looks like one of a tile's length that ends at the same byte. */
    const bool is_long = level.span >= TILE_BYTES;
    const unsigned span = is_long ? TILE_BYTES : static_cast<unsigned>(level.span);
    const unsigned start = span - static_cast<unsigned>(min(level.span - within, static_cast<u64>(span)));
    const unsigned inverse = is_long ? (1u << 31) / TILE_BYTES : static_cast<unsigned>(level.reciprocal >> 33) + 1;
    const u64 from_skipped = runs * from_gap, to_skipped = runs * to_gap;
#pragma unroll
    for (unsigned row = 0; row < COPY_ROWS; row++) {
        const unsigned more = __umulhi(2 * (start + lane + row * Stride), inverse); /* over span, exactly */
        addresses.from[row] += from_skipped + more * from_gap;
        addresses.to[row] += to_skipped + more * to_gap;
    }
}

template <class Unit>
__device__ __forceinline__ Addresses find_units(const covey_reshard_routes &routes, const covey_reshard_route &route,
                                                const End &from, const End &to, u64 at)
{
    const unsigned lane = threadIdx.x % WARP * sizeof(Unit);
    Addresses addresses;
#pragma unroll
    for (unsigned row = 0; row < COPY_ROWS; row++) {
        addresses.from[row] = from.start + at + lane;
        addresses.to[row] = to.start + at + lane;
    }
#pragma unroll 1
    for (unsigned index = 0; index < route.level_count; index++) {
        const covey_reshard_level &level = routes.levels[route.first_level + index];
        const u64 from_gap = from.has_gaps ? level.gaps[COVEY_FROM] : 0;
        const u64 to_gap = to.has_gaps ? level.gaps[COVEY_TO] : 0;
        if ((from_gap | to_gap) != 0) {
            skip_gaps<WARP * sizeof(Unit)>(level, from_gap, to_gap, route.first + at, lane, addresses);
        }
    }
    return addresses;
}

__device__ __forceinline__ void copy_whole_tile(const covey_reshard_routes &routes, const covey_reshard_route &route,
                                                const End &from, const End &to, u64 at)
{
    const Addresses addresses = find_units<Packet>(routes, route, from, to, at);
    Packet packets[COPY_ROWS];
#pragma unroll
    for (unsigned row = 0; row < COPY_ROWS; row++) {
        packets[row] = load_aligned(reinterpret_cast<char *>(addresses.from[row]) + row * ROW_BYTES, from.streamed);
    }
#pragma unroll
    for (unsigned row = 0; row < COPY_ROWS; row++) {
        store_aligned(reinterpret_cast<char *>(addresses.to[row]) + row * ROW_BYTES, packets[row], to.streamed);
    }
}

/* Neighbouring lanes take neighbouring units. No unit straddles a gap. */
template <class Unit>
__device__ __forceinline__ void copy_tile(const covey_reshard_routes &routes, const covey_reshard_route &route,
                                          const End &from, const End &to, u64 at, unsigned bytes)
{
    constexpr unsigned STRIDE = WARP * sizeof(Unit);
#pragma unroll 1
    for (unsigned done = 0; done < bytes; done += COPY_ROWS * STRIDE) {
        const Addresses addresses = find_units<Unit>(routes, route, from, to, at + done);
        const unsigned first = done + threadIdx.x % WARP * sizeof(Unit);
        Unit units[COPY_ROWS] = {};
#pragma unroll
        for (unsigned row = 0; row < COPY_ROWS; row++) {
            if (first + row * STRIDE < bytes) {
                units[row] = __ldcg(reinterpret_cast<const Unit *>(addresses.from[row]) + row * WARP);
            }
        }
#pragma unroll
        for (unsigned row = 0; row < COPY_ROWS; row++) {
            if (first + row * STRIDE < bytes) {
                __stcg(reinterpret_cast<Unit *>(addresses.to[row]) + row * WARP, units[row]);
            }
        }
    }
}

/* Copies the share's part of the route. */
__device__ __forceinline__ void copy_route(const covey_reshard_routes &routes, const covey_reshard_route &route,
                                           const End &from, const End &to, Share &share)
{
    const unsigned low_bits = static_cast<unsigned>(from.start | to.start) |
                              (from.has_gaps ? route.low_bits[COVEY_FROM] : 0) |
                              (to.has_gaps ? route.low_bits[COVEY_TO] : 0);
    share.deal(route.bytes, TILE_BYTES, [&](u64 at, unsigned bytes) {
        const unsigned odd = low_bits | bytes;
        if (odd % PACKET_BYTES == 0 && bytes == TILE_BYTES) {
            copy_whole_tile(routes, route, from, to, at);
        } else if (odd % PACKET_BYTES == 0) {
            copy_tile<uint4>(routes, route, from, to, at, bytes);
        } else if (odd % 4 == 0) {
            copy_tile<unsigned>(routes, route, from, to, at, bytes);
        } else if (odd % 2 == 0) {
            copy_tile<unsigned short>(routes, route, from, to, at, bytes);
        } else {
            copy_tile<unsigned char>(routes, route, from, to, at, bytes);
        }
    });
}

#endif
