/* What every kernel of a norm ends with: a block adds the sums of its rows into the residual, and stores their norm.
 * A row of at most a tile stays in registers in between, and the next tile's loads are under way meanwhile.
 *
 * The sum of squares is one pairwise tree over the row: within a packet, then a strip, then among the strips.
 *
 * A *source* has the sums. For each tile it is asked to
 *     fetch(spot)                start a warp's loads
 *     forget()                   drop what it has fetched, which frees the registers
 *     add_to(spot, residual)     add the warp's sums
 *     release(tile)              note that the whole block has read the rows that end in this tile
 *     may_write(tile)            tell a warp, soon, whether their output may be written
 *     wait_to_write(tile)        if not, wait for that; false if the call has failed
 */
#ifndef COVEY_KERNELS_NORM_FINISH_CUH
#define COVEY_KERNELS_NORM_FINISH_CUH

#include "invalid.cuh"
#include "norm_elements.cuh"
#include "norm_rows.cuh"

constexpr unsigned ALL_LANES = ~0u, MAX_TILES_OF_ROW = COVEY_NORM_MAX_STRIPS / TILE;

/* A strip in shared memory. */
struct SharedStrip {
    uint4 halves[2][WARP];

    __device__ __forceinline__ void set(const Packets &packets)
    {
#pragma unroll
        for (unsigned half = 0; half < 2; half++) {
            const unsigned (&words)[4] = packets.of[half].words;
            halves[half][threadIdx.x % WARP] = make_uint4(words[0], words[1], words[2], words[3]);
        }
    }

    __device__ __forceinline__ Packet get(unsigned half) const
    {
        const uint4 value = halves[half][threadIdx.x % WARP];
        return {{value.x, value.y, value.z, value.w}};
    }
};

/* In shared memory. */
struct Workspace {
    SharedStrip weights[TILE]; /* each warp's own, for a row's first tile */
    /* Of each strip. Rows take the two sides in turn, so that one barrier for each is enough. */
    float squares[2][COVEY_NORM_MAX_STRIPS];
    unsigned peaks[2][COVEY_NORM_MAX_STRIPS];
};

__device__ __forceinline__ Packets add(const Packets &a, const Packets &b)
{
    return {{add(a.of[0], b.of[0]), add(a.of[1], b.of[1])}};
}

__device__ __forceinline__ Packet weights_at(const Chunk &chunk, const Workspace &space, const Spot &spot,
                                             unsigned half)
{
    return REGULAR || spot.strip < TILE
               ? space.weights[threadIdx.x / WARP].get(half)
               : chunk.load_half(reinterpret_cast<const char *>(chunk.arguments.weight), spot, half, false);
}

/* Adds the lanes that differ in those bits, the lowest first. */
template <unsigned From, unsigned To> __device__ __forceinline__ float add_lanes(float value)
{
#pragma unroll
    for (unsigned step = From; step <= To; step *= 2) {
        value = __fadd_rn(value, __shfl_xor_sync(ALL_LANES, value, step));
    }
    return value;
}

__device__ __forceinline__ unsigned largest_of_lanes(unsigned value)
{
#pragma unroll
    for (unsigned step = 1; step < WARP; step *= 2) {
        value = max(value, __shfl_xor_sync(ALL_LANES, value, step));
    }
    return value;
}

/* Stores a strip of the residual, and returns its sum of squares. */
__device__ __forceinline__ float store_and_square(const Chunk &chunk, const Spot &spot, Packets &residual)
{
    const float low = sum_of_squares(residual.of[0]), high = sum_of_squares(residual.of[1]);
    if (low != low || high != high) {
        make_canonical<TYPE>(residual.of[0]);
        make_canonical<TYPE>(residual.of[1]);
    }
    chunk.store_residual(spot, residual);
    /* Even lanes add up the first half, and odd ones the second. */
    const bool odd = threadIdx.x % 2;
    const float pair = __fadd_rn(odd ? high : low, __shfl_xor_sync(ALL_LANES, odd ? low : high, 1));
    return add_lanes<1, 1>(add_lanes<2, WARP / 2>(pair));
}

/* What a row's products are multiplied by, and for float8 then divided by. */
struct Factors {
    float inverse, scale;
};

__device__ __forceinline__ float inverse_of(const Arguments &arguments, float squares)
{
    const float mean = __fdiv_rn(squares, static_cast<float>(arguments.hidden));
    return __fdiv_rn(1.0f, __fsqrt_rn(__fadd_rn(mean, arguments.eps)));
}

/* Warp. Each lane gives the peak of a part of the row. */
__device__ __forceinline__ float token_scale_of(const Arguments &arguments, unsigned peak, float inverse)
{
    const float largest = __fmul_rn(__uint_as_float(largest_of_lanes(peak)), inverse);
    const float scale = __fdiv_rn(largest, largest_of(arguments.output_type));
    const float least = __uint_as_float(0x00800000); /* the least normal number */
    return __uint_as_float(static_cast<unsigned>(encode(TYPE_FLOAT32, scale < least ? least : scale)));
}

__device__ __forceinline__ float given_scale_of(const Arguments &arguments)
{
    return arguments.scale != 0 ? __ldcg(reinterpret_cast<const float *>(arguments.scale)) : 1.0f;
}

/* Of this warp's row. A tile's worth of lanes each take a strip, or with a row of several `tiles` that many. */
__device__ __forceinline__ Factors factors_of(const Arguments &arguments, const Workspace &space, unsigned side,
                                              unsigned tiles, float given_scale)
{
    const unsigned span = 1u << arguments.span_bits, lane = threadIdx.x % TILE;
    const unsigned first = (threadIdx.x / WARP & ~(span - 1)) + lane * tiles, count = lane < span ? tiles : 0;
    float terms[REGULAR ? 1 : MAX_TILES_OF_ROW];
#pragma unroll
    for (unsigned i = 0; i < sizeof terms / sizeof(float); i++) {
        terms[i] = i < count ? space.squares[side][first + i] : 0;
    }
    Factors factors = {inverse_of(arguments, add_lanes<1, TILE / 2>(add_pairwise(terms))), given_scale};
    if (arguments.token_scales != 0) {
        unsigned peak = 0;
#pragma unroll 1
        for (unsigned i = 0; i < count; i++) {
            peak = max(peak, space.peaks[side][first + i]);
        }
        factors.scale = token_scale_of(arguments, peak, factors.inverse);
    }
    return factors;
}

__device__ __forceinline__ void normalize(const Packet &residual, const Packet &weights, float inverse,
                                          float (&values)[LANES])
{
#pragma unroll
    for (unsigned lane = 0; lane < LANES; lane++) {
        values[lane] = __fmul_rn(__fmul_rn(value_of(residual, lane), value_of(weights, lane)), inverse);
    }
}

__device__ __forceinline__ Packet norm_of(const Packet &residual, const Packet &weights, float inverse)
{
    float values[LANES];
    normalize(residual, weights, inverse, values);
    Packet output = pack(values);
    make_canonical<TYPE>(output);
    return output;
}

/* Fills the packet's first LANES bytes. */
__device__ __forceinline__ Packet codes_of(const Packet &residual, const Packet &weights, float inverse,
                                           float reciprocal, int type)
{
    float values[LANES];
    normalize(residual, weights, inverse, values);
#pragma unroll
    for (float &value : values) {
        value = __fmul_rn(value, reciprocal);
    }
    return type == TYPE_FLOAT8_E4M3 ? saturate<TYPE_FLOAT8_E4M3>(values) : saturate<TYPE_FLOAT8_E5M2>(values);
}

__device__ __forceinline__ void store_codes(char *to, const Packet &codes)
{
    if (LANES == 8) {
        __stcg(reinterpret_cast<uint2 *>(to), make_uint2(codes.words[0], codes.words[1]));
    } else {
        __stcg(reinterpret_cast<unsigned *>(to), codes.words[0]);
    }
}

__device__ __forceinline__ void store_float8(const Chunk &chunk, const Workspace &space, const Spot &spot,
                                             const Packets &residual, const Factors &factors)
{
    const Arguments &arguments = chunk.arguments;
    const u64 row = chunk.first + spot.row;
    if (arguments.token_scales != 0 && spot.column(0) == 0) {
        __stcg(reinterpret_cast<float *>(arguments.token_scales) + row, factors.scale);
    }
    const float reciprocal = __fdiv_rn(1.0f, factors.scale);
#pragma unroll
    for (unsigned half = 0; half < 2; half++) {
        const Packet packet = codes_of(residual.of[half], weights_at(chunk, space, spot, half), factors.inverse,
                                       reciprocal, arguments.output_type);
        char *to = reinterpret_cast<char *>(arguments.output) + row * arguments.hidden + spot.column(half) / BYTES;
        const unsigned count = chunk.bytes_at(spot, half) / BYTES;
        if (count != 0 && chunk.is_ragged()) {
            store_ragged(to, packet, count);
        } else if (count != 0) {
            store_codes(to, packet);
        }
    }
}

__device__ __forceinline__ void store_norm(const Chunk &chunk, const Workspace &space, const Spot &spot,
                                           const Packets &residual, const Factors &factors)
{
    if (chunk.arguments.output_type != TYPE) {
        store_float8(chunk, space, spot, residual, factors);
        return;
    }
    const bool streamed = chunk.is_large && (chunk.arguments.flags & COVEY_NORM_STREAMING);
#pragma unroll
    for (unsigned half = 0; half < 2; half++) {
        const Packet output = norm_of(residual.of[half], weights_at(chunk, space, spot, half), factors.inverse);
        chunk.store_half(chunk.arguments.output, spot, half, output, streamed);
    }
}

/* Block. A barrier must lie between two of these. */
template <class From> __device__ __forceinline__ void finish_rows(const Chunk &chunk, Workspace &space, From source)
{
    const Arguments &arguments = chunk.arguments;
    const unsigned row_places = REGULAR ? TILE : max(1u << arguments.span_bits, TILE);
    const float given_scale = given_scale_of(arguments);
    Spot next = chunk.spot(0);
    Packets upcoming = {};
    if (next.exists) {
        const Packets weights = chunk.load_row(reinterpret_cast<const char *>(arguments.weight), next, false);
        upcoming = chunk.load_residual(next);
        source.fetch(next);
        space.weights[threadIdx.x / WARP].set(weights);
    }
    const auto fetch_next = [&] {
        upcoming = {};
        source.forget();
        if (next.exists) {
            upcoming = chunk.load_residual(next);
            source.fetch(next);
        }
    };
#pragma unroll 1
    for (unsigned tile = 0; chunk.reaches(tile); tile += TILE) {
        const Spot spot = next;
        Packets residual = upcoming;
        if (spot.exists) {
            source.add_to(spot, residual);
        }
        next = chunk.spot(tile + TILE);
        fetch_next();

        const unsigned side = (tile & row_places) != 0, within = REGULAR ? 0 : tile & (row_places - 1);
        const float squares = spot.exists ? store_and_square(chunk, spot, residual) : 0;
        unsigned peak = 0;
        if (arguments.token_scales != 0 && spot.exists) {
            peak = largest_of_lanes(max(peak_of(residual.of[0], weights_at(chunk, space, spot, 0)),
                                        peak_of(residual.of[1], weights_at(chunk, space, spot, 1))));
        }
        if (threadIdx.x % WARP == 0) {
            space.squares[side][within + threadIdx.x / WARP] = squares;
            space.peaks[side][within + threadIdx.x / WARP] = peak;
        }
        if (within + TILE < row_places) {
            continue;
        }

        __syncthreads();
        source.release(tile);
        if (!spot.exists && within == 0) {
            continue;
        }
        const Factors factors = factors_of(arguments, space, side, row_places / TILE, given_scale);
        if (!source.may_write(tile)) {
            const bool may = source.wait_to_write(tile);
            fetch_next(); /* again, so that a slow wait has the registers, and nothing is spilled for its sake */
            if (!may) {
                continue;
            }
        }
#pragma unroll 1
        for (unsigned back = 0; back <= within; back += TILE) {
            const Spot earlier = REGULAR ? spot : chunk.spot(tile - back);
            if (earlier.exists) {
                residual = back == 0 ? residual : chunk.load_residual(earlier);
                store_norm(chunk, space, earlier, residual, factors);
            }
        }
    }
}

/* The defaults of a source: no peer reads this rank's input, and there are registers to spare. */
struct Source {
    __device__ __forceinline__ void release(unsigned) const
    {
    }
    __device__ __forceinline__ bool may_write(unsigned) const
    {
        return true;
    }
    __device__ __forceinline__ bool wait_to_write(unsigned) const
    {
        return true;
    }
    __device__ __forceinline__ void forget() const
    {
    }
};

/* Block. Marks what a failed call leaves, and ends the launch. */
__device__ __forceinline__ void end_norm(covey_device_call *call, const Arguments &arguments, bool paused)
{
    if (covey_device_call_leave(call)) {
        const u64 count = static_cast<u64>(arguments.tokens) * arguments.hidden;
        fill_with_nan(reinterpret_cast<char *>(arguments.residual), count * BYTES, TYPE);
        fill_with_nan(reinterpret_cast<char *>(arguments.output), count * bytes_of(arguments.output_type),
                      arguments.output_type);
        if (arguments.token_scales != 0) {
            fill_with_nan(reinterpret_cast<char *>(arguments.token_scales), arguments.tokens * sizeof(float),
                          TYPE_FLOAT32);
        }
    }
    covey_device_call_end(call, paused);
}

#endif
