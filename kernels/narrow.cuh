/* Narrow transport's task on a GPU. Eight neighbouring threads hold a block, 16 elements each, and each of their
 * accesses covers 128 bytes. So a warp takes a *row* of four blocks at a time. */
#ifndef COVEY_KERNELS_NARROW_CUH
#define COVEY_KERNELS_NARROW_CUH

#include "bulk.cuh"
#include "lanes.cuh"
#include "narrow_arguments.h"
#include "pairs_ptx.cuh"

enum { WIRE_BFLOAT16 = 1, WIRE_FLOAT8 = 2, WIRE_INT8 = 3 }; /* as in covey_wire */

typedef covey_narrow_task Task;

constexpr unsigned HOLDERS = 8, HELD = COVEY_NARROW_BLOCK / HOLDERS;
constexpr unsigned LINE_BYTES = HOLDERS * PACKET_BYTES;
constexpr unsigned ROW = WARP * HELD;
constexpr unsigned PACKETS_IN_FLIGHT = 4;

/* A thread's elements as they are stored, with `Bytes` each. */
template <unsigned Bytes> struct Stored {
    Packet packets[Bytes];
    float scale;
};

struct Values {
    float of[HELD];
};

/* ---- Between stored elements and float32 ---- */

template <unsigned Bytes> __device__ __forceinline__ Values widen(const Stored<Bytes> &stored)
{
    Values values;
#pragma unroll
    for (unsigned i = 0; i < HELD; i++) {
        const unsigned word = stored.packets[i * Bytes / PACKET_BYTES].words[i * Bytes / 4 % 4];
        values.of[i] = __uint_as_float(Bytes == 4 ? word : i % 2 ? word & 0xffff0000 : word << 16);
    }
    return values;
}

__device__ __forceinline__ unsigned bfloat16_pair(float low, float high)
{
#ifdef COVEY_CONVERTS_BFLOAT16_PAIRS
    return encode_bfloat16_pair(low, high);
#else
    return static_cast<unsigned>(encode(TYPE_BFLOAT16, low) | encode(TYPE_BFLOAT16, high) << 16);
#endif
}

template <unsigned Bytes> __device__ __forceinline__ Stored<Bytes> round_to(const Values &values)
{
    Stored<Bytes> stored = {};
#pragma unroll
    for (unsigned word = 0; word < 4 * Bytes; word++) {
        stored.packets[word / 4].words[word % 4] =
            Bytes == 4 ? static_cast<unsigned>(encode(TYPE_FLOAT32, values.of[word]))
                       : bfloat16_pair(values.of[2 * word % HELD], values.of[(2 * word + 1) % HELD]);
    }
    return stored;
}

/* Two scaled values, as the low two bytes. */
template <int Wire> __device__ __forceinline__ unsigned code_pair(float low, float high)
{
    if (Wire == WIRE_INT8) {
        return __byte_perm(__float_as_uint(__fadd_rn(low, COVEY_NARROW_ROUNDER)),
                           __float_as_uint(__fadd_rn(high, COVEY_NARROW_ROUNDER)), 0x40);
    }
#ifdef COVEY_SATURATES_FLOAT8_PAIRS
    return saturate_to_e4m3_pair(low, high);
#else
    return static_cast<unsigned>(encode(TYPE_FLOAT8_E4M3, low) | encode(TYPE_FLOAT8_E4M3, high) << 8);
#endif
}

template <int Wire> __device__ __forceinline__ float value_of_code(unsigned word, unsigned byte)
{
    if (Wire == WIRE_INT8) { /* a conversion instruction has an eighth of the speed */
        const unsigned sum = __byte_perm(word ^ 0x80808080, __float_as_uint(COVEY_NARROW_ROUNDER), 0x7650 + byte);
        return __fadd_rn(__uint_as_float(sum), -COVEY_NARROW_ROUNDER - 128);
    }
#ifdef COVEY_SATURATES_FLOAT8_PAIRS
    const unsigned halves = e4m3_pair_to_float16_pair(static_cast<unsigned short>(word >> byte / 2 * 16));
    return float16_to_float(static_cast<unsigned short>(halves >> byte % 2 * 16));
#else
    float value;
    decode(TYPE_FLOAT8_E4M3, word >> 8 * byte, value);
    return value;
#endif
}

/* The whole warp calls this. */
template <int Wire> __device__ __forceinline__ Stored<1> quantise(const Values &values)
{
    unsigned peak = COVEY_NARROW_LEAST_PEAK; /* as bits, so that a NaN is the greatest */
#pragma unroll
    for (unsigned i = 0; i < HELD; i++) {
        peak = max(peak, __float_as_uint(values.of[i]) & 0x7fffffff);
    }
#pragma unroll
    for (unsigned distance = 1; distance < HOLDERS; distance *= 2) {
        peak = max(peak, __shfl_xor_sync(~0u, peak, distance));
    }
    const unsigned power = (peak & 0x7f800000) - (7u << 23);
    const float scale = Wire == WIRE_INT8 ? __fdiv_rn(__uint_as_float(peak), 127) : __uint_as_float(power);
    const float inverse =
        Wire == WIRE_INT8 ? __fdiv_rn(127, __uint_as_float(peak)) : __uint_as_float((254u << 23) - power);
    Stored<1> stored;
    stored.scale = peak < 0x7f800000 ? scale : __uint_as_float(0x7fc00000);
#pragma unroll
    for (unsigned word = 0; word < 4; word++) {
        const float *four = values.of + 4 * word;
        stored.packets[0].words[word] =
            __byte_perm(code_pair<Wire>(__fmul_rn(four[0], inverse), __fmul_rn(four[1], inverse)),
                        code_pair<Wire>(__fmul_rn(four[2], inverse), __fmul_rn(four[3], inverse)), 0x5410);
    }
    return stored;
}

template <int Wire> struct Format {
    static constexpr unsigned BYTES = 1;

    static __device__ __forceinline__ Stored<1> pack(const Values &values)
    {
        return quantise<Wire>(values);
    }

    static __device__ __forceinline__ Values unpack(const Stored<1> &stored)
    {
        Values values;
#pragma unroll
        for (unsigned i = 0; i < HELD; i++) {
            values.of[i] = __fmul_rn(value_of_code<Wire>(stored.packets[0].words[i / 4], i % 4), stored.scale);
        }
        return values;
    }
};

template <> struct Format<WIRE_BFLOAT16> {
    static constexpr unsigned BYTES = 2;

    static __device__ __forceinline__ Stored<2> pack(const Values &values)
    {
        return round_to<2>(values);
    }

    static __device__ __forceinline__ Values unpack(const Stored<2> &stored)
    {
        return widen(stored);
    }
};

/* ---- Memory. `row` is the row's first element ---- */

__device__ __forceinline__ unsigned block_of(unsigned row)
{
    return row / COVEY_NARROW_BLOCK + threadIdx.x % WARP / HOLDERS;
}

template <unsigned Bytes> __device__ __forceinline__ unsigned offset_of(unsigned row)
{
    return block_of(row) * Bytes * LINE_BYTES + threadIdx.x % HOLDERS * PACKET_BYTES;
}

template <unsigned Bytes>
__device__ __forceinline__ Stored<Bytes> load_row(const char *from, unsigned row, bool streamed)
{
    Stored<Bytes> stored = {};
#pragma unroll
    for (unsigned line = 0; line < Bytes; line++) {
        stored.packets[line] = load_aligned(from + offset_of<Bytes>(row) + line * LINE_BYTES, streamed);
    }
    return stored;
}

template <unsigned Bytes>
__device__ __forceinline__ void store_row(char *to, unsigned row, const Stored<Bytes> &stored, bool streamed)
{
#pragma unroll
    for (unsigned line = 0; line < Bytes; line++) {
        store_aligned(to + offset_of<Bytes>(row) + line * LINE_BYTES, stored.packets[line], streamed);
    }
}

/* These two take any alignment, and a row that the count cuts short. */
template <unsigned Bytes> __device__ __forceinline__ Stored<Bytes> load_ragged_row(const Task &task, unsigned row)
{
    Stored<Bytes> stored = {};
#pragma unroll
    for (unsigned line = 0; line < Bytes; line++) {
        const unsigned at = offset_of<Bytes>(row) + line * LINE_BYTES;
        if (at < task.count * Bytes) {
            stored.packets[line] = load_packet(task.own + at, task.count * Bytes - at);
        }
    }
    return stored;
}

template <unsigned Bytes>
__device__ __forceinline__ void store_ragged_row(const Task &task, unsigned row, const Stored<Bytes> &stored)
{
#pragma unroll
    for (unsigned line = 0; line < Bytes; line++) {
        const unsigned at = offset_of<Bytes>(row) + line * LINE_BYTES;
        if (at < task.count * Bytes) {
            store_packet(task.target + at, stored.packets[line], task.count * Bytes - at);
        }
    }
}

template <unsigned Bytes>
__device__ __forceinline__ Stored<Bytes> load_packed(const Task &task, unsigned term, unsigned row)
{
    const char *from = task.packed + static_cast<u64>(term) * task.stride;
    Stored<Bytes> stored = load_row<Bytes>(from, row, false);
    if (Bytes == 1) {
        stored.scale = __ldcg(reinterpret_cast<const float *>(from + task.scales_offset) + block_of(row));
    }
    return stored;
}

template <unsigned Bytes>
__device__ __forceinline__ void store_packed(const Task &task, unsigned row, const Stored<Bytes> &stored)
{
    store_row(task.target, row, stored, false);
    if (Bytes == 1 && threadIdx.x % HOLDERS == 0) {
        __stcg(reinterpret_cast<float *>(task.target + task.scales_offset) + block_of(row), stored.scale);
    }
}

/* ---- Tasks ---- */

__device__ __forceinline__ void add(Values &sum, const Values &term)
{
#pragma unroll
    for (unsigned i = 0; i < HELD; i++) {
        sum.of[i] = __fadd_rn(sum.of[i], term.of[i]);
    }
}

template <int Type, int Wire> struct Narrow {
    typedef Format<Wire> Packing;
    static constexpr unsigned PLAIN = bytes_of(Type), PACKED = Packing::BYTES;
    static constexpr unsigned PACKING_ROWS = PACKETS_IN_FLIGHT / PLAIN, UNPACKING_ROWS = PACKETS_IN_FLIGHT / PACKED;

    static __device__ __forceinline__ void pack_rows(const Task &task, unsigned first, bool streamed)
    {
        Stored<PLAIN> rows[PACKING_ROWS];
#pragma unroll
        for (unsigned i = 0; i < PACKING_ROWS; i++) {
            rows[i] = load_row<PLAIN>(task.own, first + i * ROW, streamed);
        }
#pragma unroll
        for (unsigned i = 0; i < PACKING_ROWS; i++) {
            store_packed(task, first + i * ROW, Packing::pack(widen(rows[i])));
        }
    }

    static __device__ __forceinline__ void unpack_rows(const Task &task, unsigned first, bool streamed)
    {
        Stored<PACKED> rows[UNPACKING_ROWS];
#pragma unroll
        for (unsigned i = 0; i < UNPACKING_ROWS; i++) {
            rows[i] = load_packed<PACKED>(task, 0, first + i * ROW);
        }
#pragma unroll
        for (unsigned i = 0; i < UNPACKING_ROWS; i++) {
            store_row(task.target, first + i * ROW, round_to<PLAIN>(Packing::unpack(rows[i])), streamed);
        }
    }

    /* One row of any task. Each packed term is loaded while the one before it is added. */
    static __device__ __forceinline__ void sum_row(const Task &task, unsigned row, bool is_ragged, bool streamed)
    {
        const bool exists = block_of(row) * COVEY_NARROW_BLOCK < task.count;
        Stored<PLAIN> own = {};
        if (task.own != nullptr) {
            own = is_ragged ? load_ragged_row<PLAIN>(task, row) : load_row<PLAIN>(task.own, row, streamed);
        }
        Stored<PACKED> next = {};
        if (exists && task.packed_terms > 0) {
            next = load_packed<PACKED>(task, 0, row);
        }
        Values sum;
#pragma unroll
        for (unsigned i = 0; i < HELD; i++) {
            sum.of[i] = -0.0f; /* which changes no term, not even -0 */
        }
#pragma unroll 1
        for (unsigned term = 0;; term++) {
            if (term == task.own_place && task.own != nullptr) {
                add(sum, widen(own));
            }
            if (term == task.packed_terms) {
                break;
            }
            const Stored<PACKED> present = next;
            if (exists && term + 1 < task.packed_terms) {
                next = load_packed<PACKED>(task, term + 1, row);
            }
            add(sum, Packing::unpack(present));
        }
        if (task.divisor != 0) {
#pragma unroll
            for (unsigned i = 0; i < HELD; i++) {
                sum.of[i] = divide(sum.of[i], static_cast<int>(task.divisor));
            }
        }
        if (task.packs) {
            const Stored<PACKED> packed = Packing::pack(sum);
            if (exists) {
                store_packed(task, row, packed);
            }
        } else if (is_ragged) {
            store_ragged_row(task, row, round_to<PLAIN>(sum));
        } else {
            store_row(task.target, row, round_to<PLAIN>(sum), streamed);
        }
    }

    /* Does the share's part of a task. The share counts elements, and begins with a block. Without `Hurries` the code
     * is smaller, and has fewer loads under way. */
    template <bool Hurries> static __device__ __forceinline__ void run(const Task &task, Share &share, bool streamed)
    {
        const bool is_aligned = (misalignment(task.own) | misalignment(task.target)) == 0;
        const bool only_packs = Hurries && is_aligned && task.packed_terms == 0;
        const bool only_unpacks = Hurries && is_aligned && task.own == nullptr;
        const unsigned tile = ROW * (only_packs ? PACKING_ROWS : only_unpacks ? UNPACKING_ROWS : 1);
        share.deal(task.count, tile, [&](u64 at, unsigned count) {
            const unsigned first = static_cast<unsigned>(at);
            if (only_packs && count == tile) {
                pack_rows(task, first, streamed);
            } else if (only_unpacks && count == tile) {
                unpack_rows(task, first, streamed);
            } else {
#pragma unroll 1
                for (unsigned done = 0; done < count; done += ROW) {
                    sum_row(task, first + done, !Hurries || !is_aligned || count - done < ROW, streamed);
                }
            }
        });
    }
};

#endif
