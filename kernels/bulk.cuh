/* Copies and reductions of many bytes. The work is cut into tiles, which are dealt to warps in turn, and the deal
 * carries on from one copy to the next, so that many short copies keep all warps as busy as one long one. */
#ifndef COVEY_KERNELS_BULK_CUH
#define COVEY_KERNELS_BULK_CUH

#include "packet.cuh"

constexpr unsigned ROW_BYTES = WARP * PACKET_BYTES; /* what a warp moves with one instruction */
constexpr unsigned COPY_ROWS = 4;

/* A buffer. One that is written may have a null base, and is then skipped. */
struct __align__(16) Place {
    char *base;
    bool streamed;
};

/* The bytes of every buffer that a team of warps works on, and this warp's turn among them. */
struct Share {
    u64 begin, end; /* `begin` is a multiple of PACKET_BYTES */
    unsigned turn, warps;

    /* Calls visit(offset, bytes) for this warp's tiles of a buffer of that length. */
    template <class Visit> __device__ __forceinline__ void deal(u64 length, unsigned tile_bytes, Visit visit)
    {
        const u64 stop = min(end, length);
        if (stop <= begin) {
            return;
        }
        u64 at = begin + static_cast<u64>(turn) * tile_bytes;
        for (; at < stop; at += warps * tile_bytes) {
            visit(at, static_cast<unsigned>(min(stop - at, static_cast<u64>(tile_bytes))));
        }
        turn = static_cast<unsigned>(at - stop) / tile_bytes;
    }
};

__device__ __forceinline__ unsigned lane_offset()
{
    return threadIdx.x % WARP * PACKET_BYTES;
}

__device__ __forceinline__ unsigned misalignment(const Place *places, int count)
{
    unsigned any = 0;
#pragma unroll 1
    for (int i = 0; i < count; i++) {
        any |= misalignment(places[i].base);
    }
    return any;
}

/* These two take whole, aligned tiles. `at` includes the lane's offset. */
template <unsigned Rows> __device__ __forceinline__ void load_rows(Packet (&packets)[Rows], Place from, u64 at)
{
#pragma unroll
    for (unsigned row = 0; row < Rows; row++) {
        packets[row] = load_aligned(from.base + at + row * ROW_BYTES, from.streamed);
    }
}

template <unsigned Rows>
__device__ __forceinline__ void store_rows(const Packet (&packets)[Rows], const Place *to, int count, u64 at)
{
#pragma unroll 1
    for (int i = 0; i < count; i++) {
        const Place place = to[i];
        if (place.base == nullptr) {
            continue;
        }
#pragma unroll
        for (unsigned row = 0; row < Rows; row++) {
            store_aligned(place.base + at + row * ROW_BYTES, packets[row], place.streamed);
        }
    }
}

__device__ __forceinline__ void store_everywhere(const Packet &packet, const Place *to, int count, u64 at,
                                                 unsigned left)
{
#pragma unroll 1
    for (int i = 0; i < count; i++) {
        if (to[i].base != nullptr) {
            store_packet(to[i].base + at, packet, left);
        }
    }
}

static __device__ __noinline__ void copy_ragged_tile(const char *from, const Place *to, int count, u64 at,
                                                     unsigned bytes)
{
#pragma unroll 1
    for (unsigned i = lane_offset(); i < bytes; i += ROW_BYTES) {
        store_everywhere(load_packet(from + at + i, bytes - i), to, count, at + i, bytes - i);
    }
}

/* Copies the share's part of `length` bytes to each of `count` places. */
__device__ __forceinline__ void copy(Place from, const Place *to, int count, u64 length, Share &share)
{
    const unsigned misaligned = misalignment(from.base) | misalignment(to, count);
    share.deal(length, COPY_ROWS * ROW_BYTES, [&](u64 at, unsigned bytes) {
        if (misaligned != 0 || bytes != COPY_ROWS * ROW_BYTES) {
            copy_ragged_tile(from.base, to, count, at, bytes);
            return;
        }
        Packet packets[COPY_ROWS];
        load_rows(packets, from, at + lane_offset());
        store_rows(packets, to, count, at + lane_offset());
    });
}

#endif
