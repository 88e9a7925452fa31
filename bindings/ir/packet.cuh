/* Moves 16 bytes between registers and a buffer of any alignment, without touching a byte outside it. */
#ifndef COVEY_PACKET_CUH
#define COVEY_PACKET_CUH

#include "covey_device.h"

typedef unsigned long long u64;
typedef covey_device_packet Packet;

constexpr unsigned PACKET_BYTES = 16;
constexpr unsigned WARP = 32;

__device__ __forceinline__ unsigned misalignment(const void *pointer)
{
    return static_cast<unsigned>(reinterpret_cast<u64>(pointer)) % PACKET_BYTES;
}

/* Streamed data is marked to leave the L2 cache first, which keeps the staging there. */
__device__ __forceinline__ Packet load_aligned(const char *from, bool streamed)
{
    const uint4 *vector = reinterpret_cast<const uint4 *>(from);
    const uint4 value = streamed ? __ldcs(vector) : __ldcg(vector);
    return {{value.x, value.y, value.z, value.w}};
}

__device__ __forceinline__ void store_aligned(char *to, const Packet &packet, bool streamed)
{
    const uint4 value = make_uint4(packet.words[0], packet.words[1], packet.words[2], packet.words[3]);
    if (streamed) {
        __stcs(reinterpret_cast<uint4 *>(to), value);
    } else {
        __stcg(reinterpret_cast<uint4 *>(to), value);
    }
}

template <class Unit> __device__ __forceinline__ Packet load_units(const char *from, unsigned bytes)
{
    Packet packet = {};
#pragma unroll
    for (unsigned at = 0; at < PACKET_BYTES; at += sizeof(Unit)) {
        if (at < bytes) {
            packet.words[at / 4] |= static_cast<unsigned>(__ldcg(reinterpret_cast<const Unit *>(from + at)))
                                    << at % 4 * 8;
        }
    }
    return packet;
}

template <class Unit> __device__ __forceinline__ void store_units(char *to, const Packet &packet, unsigned bytes)
{
#pragma unroll
    for (unsigned at = 0; at < PACKET_BYTES; at += sizeof(Unit)) {
        if (at < bytes) {
            __stcg(reinterpret_cast<Unit *>(to + at), static_cast<Unit>(packet.words[at / 4] >> at % 4 * 8));
        }
    }
}

static __device__ __noinline__ Packet load_ragged(const char *from, unsigned bytes)
{
    const unsigned odd = misalignment(from) | bytes;
    return odd % 4 == 0   ? load_units<unsigned>(from, bytes)
           : odd % 2 == 0 ? load_units<unsigned short>(from, bytes)
                          : load_units<unsigned char>(from, bytes);
}

static __device__ __noinline__ void store_ragged(char *to, Packet packet, unsigned bytes)
{
    const unsigned odd = misalignment(to) | bytes;
    if (odd % 4 == 0) {
        store_units<unsigned>(to, packet, bytes);
    } else if (odd % 2 == 0) {
        store_units<unsigned short>(to, packet, bytes);
    } else {
        store_units<unsigned char>(to, packet, bytes);
    }
}

/* `left` is how many bytes of the buffer lie at or after the pointer. Those that are missing read as 0. */
__device__ __forceinline__ Packet load_packet(const char *from, u64 left)
{
    if (left >= PACKET_BYTES && misalignment(from) == 0) {
        return load_aligned(from, false);
    }
    return load_ragged(from, left < PACKET_BYTES ? static_cast<unsigned>(left) : PACKET_BYTES);
}

__device__ __forceinline__ void store_packet(char *to, const Packet &packet, u64 left)
{
    if (left >= PACKET_BYTES && misalignment(to) == 0) {
        store_aligned(to, packet, false);
    } else {
        store_ragged(to, packet, left < PACKET_BYTES ? static_cast<unsigned>(left) : PACKET_BYTES);
    }
}

#endif
