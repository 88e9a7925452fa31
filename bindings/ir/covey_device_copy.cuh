/* Copies by a scope. Their pointers may be to shared memory, so the accesses are generic ones. */
#ifndef COVEY_DEVICE_COPY_CUH
#define COVEY_DEVICE_COPY_CUH

#include "covey_tma_ptx.cuh"

constexpr unsigned SCRATCH_HEADER = 128; /* the turnstiles, at the start of the scratch */
constexpr unsigned LEAST_TILE = 512;     /* below this, threads are faster than TMA */

COVEY_INLINE Packet packet_of(u64 lower, u64 upper)
{
    return {{static_cast<unsigned>(lower), static_cast<unsigned>(lower >> 32), static_cast<unsigned>(upper),
             static_cast<unsigned>(upper >> 32)}};
}

static __device__ __noinline__ Packet fetch_ragged(const char *from, unsigned bytes)
{
    const bool by_words = (misalignment(from) | bytes) % 4 == 0;
    u64 halves[2] = {};
#pragma unroll 1
    for (unsigned i = 0; i < bytes; i += by_words ? 4 : 1) {
        const u64 unit = by_words ? *reinterpret_cast<const unsigned *>(from + i) : static_cast<unsigned char>(from[i]);
        halves[0] |= i < 8 ? unit << i * 8 : 0;
        halves[1] |= i < 8 ? 0 : unit << i % 8 * 8;
    }
    return packet_of(halves[0], halves[1]);
}

COVEY_INLINE u64 half_of(const Packet &packet, bool upper)
{
    return static_cast<u64>(upper ? packet.words[3] : packet.words[1]) << 32 |
           (upper ? packet.words[2] : packet.words[0]);
}

static __device__ __noinline__ void place_ragged(char *to, Packet packet, unsigned bytes)
{
    const bool by_words = (misalignment(to) | bytes) % 4 == 0;
#pragma unroll 1
    for (unsigned i = 0; i < bytes; i += by_words ? 4 : 1) {
        const u64 unit = half_of(packet, i >= 8) >> i % 8 * 8;
        if (by_words) {
            *reinterpret_cast<unsigned *>(to + i) = static_cast<unsigned>(unit);
        } else {
            to[i] = static_cast<char>(unit);
        }
    }
}

COVEY_INLINE Packet fetch_aligned(const char *from)
{
    const uint4 value = *reinterpret_cast<const uint4 *>(from);
    return {{value.x, value.y, value.z, value.w}};
}

COVEY_INLINE void place_aligned(char *to, const Packet &packet)
{
    *reinterpret_cast<uint4 *>(to) = make_uint4(packet.words[0], packet.words[1], packet.words[2], packet.words[3]);
}

/* As load_packet and store_packet. */
COVEY_INLINE Packet fetch(const char *from, u64 left)
{
    if (left < PACKET_BYTES || misalignment(from) != 0) {
        return fetch_ragged(from, left < PACKET_BYTES ? static_cast<unsigned>(left) : PACKET_BYTES);
    }
    return fetch_aligned(from);
}

COVEY_INLINE void place(char *to, const Packet &packet, u64 left)
{
    if (left < PACKET_BYTES || misalignment(to) != 0) {
        place_ragged(to, packet, left < PACKET_BYTES ? static_cast<unsigned>(left) : PACKET_BYTES);
    } else {
        place_aligned(to, packet);
    }
}

template <class Unit>
COVEY_INLINE void copy_units(char *output, const char *input, u64 bytes, unsigned thread, unsigned threads)
{
    constexpr unsigned IN_FLIGHT = 4;
    Unit *to = reinterpret_cast<Unit *>(output);
    const Unit *from = reinterpret_cast<const Unit *>(input);
    const u64 count = bytes / sizeof(Unit);
    u64 i = thread;
#pragma unroll 1
    for (; i + (IN_FLIGHT - 1) * threads < count; i += IN_FLIGHT * threads) {
        Unit units[IN_FLIGHT];
#pragma unroll
        for (unsigned j = 0; j < IN_FLIGHT; j++) {
            units[j] = from[i + j * threads];
        }
#pragma unroll
        for (unsigned j = 0; j < IN_FLIGHT; j++) {
            to[i + j * threads] = units[j];
        }
    }
#pragma unroll 1
    for (; i < count; i += threads) {
        to[i] = from[i];
    }
}

/* The ends go by bytes, and the middle by the widest unit to which both pointers can be aligned at once. */
static __device__ __noinline__ void copy_ragged(char *to, const char *from, u64 bytes, unsigned thread,
                                                unsigned threads)
{
    const unsigned skew = misalignment(to) ^ misalignment(from);
    const unsigned unit = skew == 0 ? PACKET_BYTES : skew % 4 == 0 ? 4 : 1;
    const u64 head = min(bytes, static_cast<u64>(-misalignment(to) & (unit - 1)));
    const u64 middle = (bytes - head) & ~static_cast<u64>(unit - 1);
    if (unit == PACKET_BYTES) {
        copy_units<uint4>(to + head, from + head, middle, thread, threads);
    } else if (unit == 4) {
        copy_units<unsigned>(to + head, from + head, middle, thread, threads);
    } else {
        copy_units<char>(to, from, middle, thread, threads);
    }
#pragma unroll 1
    for (u64 i = thread; i < bytes - middle; i += threads) {
        const u64 byte = i < head ? i : i + middle;
        to[byte] = from[byte];
    }
}

/* It does not meet. */
COVEY_INLINE void copy_by_threads(void *output, const void *input, u64 bytes, Scope scope)
{
    char *to = static_cast<char *>(output);
    const char *from = static_cast<const char *>(input);
    if ((misalignment(to) | misalignment(from) | bytes % PACKET_BYTES) == 0) {
        copy_units<uint4>(to, from, bytes, scope.thread, scope.threads);
    } else {
        copy_ragged(to, from, bytes, scope.thread, scope.threads);
    }
}

/* The size of each of `tiles` buffers in the scratch, or 0 if they would not be worth having. */
COVEY_INLINE unsigned tile_in(const void *scratch, unsigned scratch_bytes, unsigned tiles, u64 bytes, Scope scope)
{
    constexpr unsigned MOST = 256 << 10; /* more than any GPU's shared memory, and less than a turnstile counts */
    /* Threads keep 64 bytes each under way by themselves, and TMA at least half of the scratch. */
    if (scratch == nullptr || scratch_bytes < 128 * scope.threads ||
        scratch_bytes < SCRATCH_HEADER + tiles * LEAST_TILE || bytes < LEAST_TILE) {
        return 0;
    }
    return (min(scratch_bytes, MOST) - SCRATCH_HEADER) / tiles / 128 * 128;
}

constexpr unsigned COPY_TILES = 4;

/* One thread keeps all tiles but one loading, while that one is stored. */
static __device__ __noinline__ void copy_by_tma(char *to, const char *from, u64 bytes, char *scratch, unsigned tile)
{
    covey_word *turnstiles = reinterpret_cast<covey_word *>(scratch);
    const u64 count = (bytes + tile - 1) / tile;
    const auto buffer = [&](u64 i) { return scratch + SCRATCH_HEADER + i % COPY_TILES * tile; };
    const auto length = [&](u64 i) { return static_cast<unsigned>(min(bytes - i * tile, static_cast<u64>(tile))); };
    for (unsigned i = 0; i < COPY_TILES; i++) {
        turnstile_open(&turnstiles[i]);
    }
    tma_fence();
    u64 loaded = 0;
#pragma unroll 1
    for (u64 i = 0; i < count; i++) {
        /* The store of tile i - 1 may still read its buffer. */
#pragma unroll 1
        for (; loaded < min(count, i + COPY_TILES - 1); loaded++) {
            tma_wait_for_earlier_reads();
            turnstile_expect(&turnstiles[loaded % COPY_TILES], length(loaded));
            tma_load(buffer(loaded), from + loaded * tile, length(loaded), &turnstiles[loaded % COPY_TILES]);
        }
        turnstile_wait(&turnstiles[i % COPY_TILES], static_cast<unsigned>(i / COPY_TILES));
        tma_store(to + i * tile, buffer(i), length(i));
    }
    tma_wait_for_stores();
    tma_fence();
    for (unsigned i = 0; i < COPY_TILES; i++) {
        turnstile_close(&turnstiles[i]);
    }
}

COVEY_DEVICE_FOLDED void covey_device_copy(void *output, const void *input, unsigned long long bytes,
                                           covey_device_scope kind, void *scratch, unsigned scratch_bytes)
{
    const Scope scope(kind);
    const unsigned tile = tile_in(scratch, scratch_bytes, COPY_TILES, bytes, scope);
    const u64 bulk = tile != 0 && tma_reaches(output) && tma_reaches(input) ? bytes / PACKET_BYTES * PACKET_BYTES : 0;
    char *to = static_cast<char *>(output);
    const char *from = static_cast<const char *>(input);
    if (bulk != 0) {
        tma_fence();
    }
    scope.meet();
    if (bulk != 0 && scope.leads()) {
        copy_by_tma(to, from, bulk, static_cast<char *>(scratch), tile);
    }
    copy_by_threads(to + bulk, from + bulk, bytes - bulk, scope);
    scope.meet();
}

#endif
