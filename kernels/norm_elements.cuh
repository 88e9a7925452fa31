/* The arithmetic of a norm on one packet, for the type COVEY_KERNEL_TYPE. libcore/model/norm_host.c is its twin.
 * A few tokens keep a few multiprocessors busy, so that the count of instructions here shows in the latency. */
#ifndef COVEY_KERNELS_NORM_ELEMENTS_CUH
#define COVEY_KERNELS_NORM_ELEMENTS_CUH

#define COVEY_KERNEL_OP OP_SUM
#include "accumulator.cuh"
#include "pairs_ptx.cuh"

constexpr int TYPE = COVEY_KERNEL_TYPE;
constexpr unsigned BYTES = bytes_of(TYPE), LANES = PACKET_BYTES / BYTES;

__device__ __forceinline__ float value_of(const Packet &packet, unsigned lane)
{
    if (TYPE == TYPE_BFLOAT16 && lane % 2 == 1) {
        return __uint_as_float(packet.words[lane / 2] & 0xffff0000u);
    }
    float value;
    decode(TYPE, element_of(packet, BYTES, lane), value);
    return value;
}

/* A NaN need not be the canonical one. */
__device__ __forceinline__ Packet pack(const float (&values)[LANES])
{
    Packet packet = {};
#pragma unroll
    for (unsigned lane = 0; lane < LANES; lane++) {
#ifdef COVEY_CONVERTS_BFLOAT16_PAIRS
        if (TYPE == TYPE_BFLOAT16) {
            packet.words[lane / 2] = floats_to_bfloat16_pair(values[lane & ~1u], values[lane | 1]);
            continue;
        }
#endif
        set_element(packet, BYTES, lane,
                    TYPE == TYPE_FLOAT32   ? __float_as_uint(values[lane])
                    : TYPE == TYPE_FLOAT16 ? float_to_float16(values[lane])
                                           : encode(TYPE, values[lane]));
    }
    return packet;
}

/* Likewise. One rounding gives the bits of two, through float32, which has more than twice the digits. */
__device__ __forceinline__ Packet add(const Packet &a, const Packet &b)
{
    if (TYPE == TYPE_FLOAT16) {
        return {{add_float16_pairs(a.words[0], b.words[0]), add_float16_pairs(a.words[1], b.words[1]),
                 add_float16_pairs(a.words[2], b.words[2]), add_float16_pairs(a.words[3], b.words[3])}};
    }
#ifdef COVEY_ADDS_BFLOAT16_PAIRS
    if (TYPE == TYPE_BFLOAT16) {
        return {{add_bfloat16_pairs(a.words[0], b.words[0]), add_bfloat16_pairs(a.words[1], b.words[1]),
                 add_bfloat16_pairs(a.words[2], b.words[2]), add_bfloat16_pairs(a.words[3], b.words[3])}};
    }
#endif
    float sums[LANES];
#pragma unroll
    for (unsigned lane = 0; lane < LANES; lane++) {
        sums[lane] = __fadd_rn(value_of(a, lane), value_of(b, lane));
    }
    return pack(sums);
}

/* Replaces each NaN of that type by the canonical one. */
template <int Type> __device__ __forceinline__ void make_canonical(Packet &packet)
{
    constexpr unsigned BITS = 8 * bytes_of(Type), ELEMENT = ~0u >> (32 - BITS), EACH = ~0u / ELEMENT;
    constexpr unsigned MAGNITUDES = (ELEMENT >> 1) * EACH, NANS = static_cast<unsigned>(nan_of(Type)) * EACH;
    constexpr unsigned LAST_NUMBER = Type == TYPE_FLOAT8_E4M3   ? 0x7e
                                     : Type == TYPE_FLOAT8_E5M2 ? 0x7c
                                     : Type == TYPE_FLOAT16     ? 0x7c00
                                     : Type == TYPE_BFLOAT16    ? 0x7f80
                                                                : 0x7f800000;
    /* Only a NaN's magnitude carries into the place of its sign. */
    const auto carries = [](unsigned word) { return (word & MAGNITUDES) + (MAGNITUDES - LAST_NUMBER * EACH); };
    unsigned (&words)[4] = packet.words;
    if (((carries(words[0]) | carries(words[1]) | carries(words[2]) | carries(words[3])) & ~MAGNITUDES) == 0) {
        return;
    }
#pragma unroll
    for (unsigned &word : words) {
        const unsigned mask = ((carries(word) & ~MAGNITUDES) >> (BITS - 1)) * ELEMENT;
        word = (word & ~mask) | (NANS & mask);
    }
}

__device__ constexpr float largest_of(int type)
{
    return type == TYPE_FLOAT8_E4M3 ? 448.0f : 57344.0f;
}

/* Fills the packet's first LANES bytes. */
template <int Type> __device__ __forceinline__ Packet saturate(const float (&values)[LANES])
{
    Packet packet = {};
#ifdef COVEY_SATURATES_FLOAT8_PAIRS
#pragma unroll
    for (unsigned lane = 0; lane < LANES; lane += 2) {
        set_element(packet, 2, lane / 2,
                    Type == TYPE_FLOAT8_E4M3 ? saturate_to_e4m3_pair(values[lane], values[lane + 1])
                                             : saturate_to_e5m2_pair(values[lane], values[lane + 1]));
    }
    make_canonical<Type>(packet);
#else
#pragma unroll
    for (unsigned lane = 0; lane < LANES; lane++) {
        const float value = values[lane], most = largest_of(Type);
        set_element(packet, 1, lane, encode(Type, value > most ? most : value < -most ? -most : value));
    }
#endif
    return packet;
}

/* Adds neighbours, then neighbouring sums, and so on. Zeroes at the end change nothing in a sum of squares. */
template <unsigned Count> __device__ __forceinline__ float add_pairwise(float (&terms)[Count])
{
#pragma unroll
    for (unsigned step = 1; step < Count; step *= 2) {
#pragma unroll
        for (unsigned i = 0; i < Count; i += 2 * step) {
            terms[i] = __fadd_rn(terms[i], terms[i + step]);
        }
    }
    return terms[0];
}

__device__ __forceinline__ float sum_of_squares(const Packet &packet)
{
    float squares[LANES];
#pragma unroll
    for (unsigned lane = 0; lane < LANES; lane++) {
        squares[lane] = __fmul_rn(value_of(packet, lane), value_of(packet, lane));
    }
    return add_pairwise(squares);
}

/* The bits of the largest magnitude among the products. Those of a NaN are larger than any number's. */
__device__ __forceinline__ unsigned peak_of(const Packet &residual, const Packet &weight)
{
    unsigned peak = 0;
#pragma unroll
    for (unsigned lane = 0; lane < LANES; lane++) {
        peak = max(peak, __float_as_uint(__fmul_rn(value_of(residual, lane), value_of(weight, lane))) & 0x7fffffffu);
    }
    return peak;
}

#endif
