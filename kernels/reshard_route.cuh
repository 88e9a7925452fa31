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

/* For x below 2^63 the estimate is right, or one too small. */
__device__ __forceinline__ u64 quotient(u64 x, const covey_reshard_level &level)
{
    const u64 estimate = __umul64hi(x, level.reciprocal);
    return estimate + (x - estimate * level.span >= level.span);
}

/* Neighbouring lanes take neighbouring units, and each has COPY_ROWS loads in flight. No unit straddles a gap. */
template <class Unit>
__device__ __forceinline__ void copy_tile(const covey_reshard_routes &routes, const covey_reshard_route &route,
                                          const End &from, const End &to, u64 at, unsigned bytes)
{
    constexpr unsigned STRIDE = WARP * sizeof(Unit);
#pragma unroll 1
    for (unsigned first = threadIdx.x % WARP * sizeof(Unit); first < bytes; first += COPY_ROWS * STRIDE) {
        u64 sources[COPY_ROWS], targets[COPY_ROWS];
#pragma unroll
        for (unsigned row = 0; row < COPY_ROWS; row++) {
            sources[row] = from.start + at + first;
            targets[row] = to.start + at + first;
        }
#pragma unroll 1
        for (unsigned index = 0; index < route.level_count; index++) {
            const covey_reshard_level &level = routes.levels[route.first_level + index];
            const u64 from_gap = from.has_gaps ? level.gaps[COVEY_FROM] : 0;
            const u64 to_gap = to.has_gaps ? level.gaps[COVEY_TO] : 0;
            if ((from_gap | to_gap) == 0) {
                continue;
            }
#pragma unroll
            for (unsigned row = 0; row < COPY_ROWS; row++) {
                const u64 runs = quotient(route.first + at + first + row * STRIDE, level);
                sources[row] += runs * from_gap;
                targets[row] += runs * to_gap;
            }
        }
        Unit units[COPY_ROWS] = {};
#pragma unroll
        for (unsigned row = 0; row < COPY_ROWS; row++) {
            if (row * STRIDE < bytes - first) {
                const Unit *source = reinterpret_cast<const Unit *>(sources[row]) + row * WARP;
                units[row] = sizeof(Unit) == PACKET_BYTES && from.streamed ? __ldcs(source) : __ldcg(source);
            }
        }
#pragma unroll
        for (unsigned row = 0; row < COPY_ROWS; row++) {
            Unit *target = reinterpret_cast<Unit *>(targets[row]) + row * WARP;
            if (row * STRIDE >= bytes - first) {
                continue;
            }
            if (sizeof(Unit) == PACKET_BYTES && to.streamed) {
                __stcs(target, units[row]);
            } else {
                __stcg(target, units[row]);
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
        if (odd % PACKET_BYTES == 0) {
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
