/* What every kernel of a norm ends with: a block adds the sums of its rows into the residual, and stores their norm.
 * A row of at most a tile stays in registers in between, and the next tile's loads are under way meanwhile.
 *
 * The sum of squares is one pairwise tree over the row: within a packet, then a warp, then the strips.
 *
 * A *source* has the sums. For each tile it is asked, by all threads, to
 *     fetch(tile)                start its loads
 *     add_to(tile, residuals)    add the sums
 *     release(tile)              note that the whole block has read the rows that end in this tile
 *     may_write(tile)            say whether their output may be written; a warp gets one answer
 */
#ifndef COVEY_KERNELS_NORM_FINISH_CUH
#define COVEY_KERNELS_NORM_FINISH_CUH

#include "invalid.cuh"
#include "norm_elements.cuh"
#include "norm_rows.cuh"

constexpr unsigned ALL_LANES = ~0u, MAX_TILES_OF_ROW = COVEY_NORM_MAX_STRIPS / TILE;

/* In shared memory. */
struct Workspace {
    uint4 weights[DEPTH][COVEY_KERNEL_THREADS]; /* each thread's own, for a row's first tile */
    /* Of each strip. Rows take the halves in turn, so that one barrier for each is enough. */
    float squares[2][COVEY_NORM_MAX_STRIPS];
    unsigned peaks[2][COVEY_NORM_MAX_STRIPS];
};

/* What a row's products are multiplied by, and for float8 then divided by. */
struct Factors {
    float inverse, scale;
};

__device__ __forceinline__ Packet load_weight(const Chunk &chunk, const Spot &spot)
{
    const Spot in_any_row = {0, spot.strip, static_cast<int>(chunk.arguments.row_bytes - spot.column())};
    return chunk.load_from(reinterpret_cast<const char *>(chunk.arguments.weight) + spot.column(), in_any_row, false);
}

__device__ __forceinline__ void keep_weights(const Chunk &chunk, Workspace &space)
{
    Packet weights[DEPTH];
#pragma unroll
    for (unsigned depth = 0; depth < DEPTH; depth++) {
        weights[depth] = load_weight(chunk, chunk.spot(0, depth));
    }
#pragma unroll
    for (unsigned depth = 0; depth < DEPTH; depth++) {
        const unsigned (&words)[4] = weights[depth].words;
        space.weights[depth][threadIdx.x] = make_uint4(words[0], words[1], words[2], words[3]);
    }
}

__device__ __forceinline__ Packet weight_at(const Chunk &chunk, const Workspace &space, const Spot &spot,
                                            unsigned depth)
{
    if (spot.strip >= TILE) {
        return load_weight(chunk, spot);
    }
    const uint4 kept = space.weights[depth][threadIdx.x];
    return {{kept.x, kept.y, kept.z, kept.w}};
}

/* Among each `width` neighbouring lanes. */
__device__ __forceinline__ float add_lanes(float value, unsigned width)
{
#pragma unroll
    for (unsigned step = 1; step < WARP; step *= 2) {
        if (step < width) {
            value = __fadd_rn(value, __shfl_xor_sync(ALL_LANES, value, step));
        }
    }
    return value;
}

__device__ __forceinline__ unsigned largest_of_lanes(unsigned value, unsigned width)
{
#pragma unroll 1
    for (unsigned step = 1; step < width; step *= 2) {
        value = max(value, __shfl_xor_sync(ALL_LANES, value, step));
    }
    return value;
}

/* Stores the tile's residuals, and leaves each strip's sum of squares and peak at its index from `first` on. */
__device__ __forceinline__ void measure(const Chunk &chunk, Workspace &space, unsigned tile, Packet (&residuals)[DEPTH],
                                        unsigned half, unsigned first)
{
    const Arguments &arguments = chunk.arguments;
    float squares[DEPTH];
#pragma unroll
    for (unsigned depth = 0; depth < DEPTH; depth++) {
        const Spot spot = chunk.spot(tile, depth);
        squares[depth] = 0;
        if (spot.exists()) {
            squares[depth] = sum_of_squares(residuals[depth]);
            if (squares[depth] != squares[depth]) {
                make_canonical<TYPE>(residuals[depth]);
            }
            chunk.store(arguments.residual, spot, residuals[depth]);
        }
    }
#pragma unroll
    for (unsigned depth = 0; depth < DEPTH; depth++) {
        squares[depth] = add_lanes(squares[depth], WARP);
    }
#pragma unroll
    for (unsigned depth = 0; depth < DEPTH; depth++) {
        const unsigned index = first + depth * WARPS + threadIdx.x / WARP;
        if (threadIdx.x % WARP == 0) {
            space.squares[half][index] = squares[depth];
        }
        if (arguments.token_scales != 0) {
            const Spot spot = chunk.spot(tile, depth);
            const unsigned own = spot.exists() ? peak_of(residuals[depth], weight_at(chunk, space, spot, depth)) : 0;
            const unsigned peak = largest_of_lanes(own, WARP);
            if (threadIdx.x % WARP == 0) {
                space.peaks[half][index] = peak;
            }
        }
    }
}

/* Each lane gets those of the row that has its place in the tile. A row may instead take several `tiles`. */
__device__ __forceinline__ Factors factors_of(const Arguments &arguments, const Workspace &space, unsigned half,
                                              unsigned tiles, float given_scale)
{
    const unsigned first = threadIdx.x % WARP * tiles, width = min(1u << arguments.span_bits, WARP);
    float total = space.squares[half][first];
    if (tiles > 1) {
        float terms[MAX_TILES_OF_ROW];
#pragma unroll
        for (unsigned i = 0; i < MAX_TILES_OF_ROW; i++) {
            terms[i] = i < tiles ? space.squares[half][first + i] : 0;
        }
        total = add_pairwise(terms);
    }
    const float mean = __fdiv_rn(add_lanes(total, width), static_cast<float>(arguments.hidden));
    Factors factors = {__fdiv_rn(1.0f, __fsqrt_rn(__fadd_rn(mean, arguments.eps))), given_scale};
    if (arguments.token_scales != 0) {
        unsigned peak = 0;
#pragma unroll 1
        for (unsigned i = 0; i < tiles; i++) {
            peak = max(peak, space.peaks[half][first + i]);
        }
        const float largest = __fmul_rn(__uint_as_float(largest_of_lanes(peak, width)), factors.inverse);
        const float scale = __fdiv_rn(largest, largest_of(arguments.output_type));
        const float least = __uint_as_float(0x00800000); /* the least normal number */
        factors.scale = __uint_as_float(static_cast<unsigned>(encode(TYPE_FLOAT32, scale < least ? least : scale)));
    }
    return factors;
}

__device__ __forceinline__ void store_float8(const Chunk &chunk, const Spot &spot, float (&values)[LANES], float scale)
{
    const Arguments &arguments = chunk.arguments;
    const u64 row = chunk.first + spot.row;
    if (arguments.token_scales != 0 && spot.column() == 0) {
        __stcg(reinterpret_cast<float *>(arguments.token_scales) + row, scale);
    }
    const float reciprocal = __fdiv_rn(1.0f, scale);
#pragma unroll
    for (float &value : values) {
        value = __fmul_rn(value, reciprocal);
    }
    const Packet packet = arguments.output_type == TYPE_FLOAT8_E4M3 ? saturate<TYPE_FLOAT8_E4M3>(values)
                                                                    : saturate<TYPE_FLOAT8_E5M2>(values);
    char *to = reinterpret_cast<char *>(arguments.output) + row * arguments.hidden + spot.column() / BYTES;
    if (arguments.flags & COVEY_NORM_RAGGED) {
        store_ragged(to, packet, min(spot.left / BYTES, LANES));
    } else if (LANES == 8) {
        __stcg(reinterpret_cast<uint2 *>(to), make_uint2(packet.words[0], packet.words[1]));
    } else {
        __stcg(reinterpret_cast<unsigned *>(to), packet.words[0]);
    }
}

__device__ __forceinline__ void store_norm(const Chunk &chunk, const Workspace &space, unsigned tile,
                                           const Packet (&residuals)[DEPTH], const Factors &of_lanes)
{
    const bool quantizes = chunk.arguments.output_type != TYPE;
#pragma unroll
    for (unsigned depth = 0; depth < DEPTH; depth++) {
        const int place = static_cast<int>(depth * WARPS + threadIdx.x / WARP);
        const float inverse = __shfl_sync(ALL_LANES, of_lanes.inverse, place);
        const float scale = quantizes ? __shfl_sync(ALL_LANES, of_lanes.scale, place) : 0;
        const Spot spot = chunk.spot(tile, depth);
        if (!spot.exists()) {
            continue;
        }
        const Packet weight = weight_at(chunk, space, spot, depth);
        float values[LANES];
#pragma unroll
        for (unsigned lane = 0; lane < LANES; lane++) {
            values[lane] = __fmul_rn(__fmul_rn(value_of(residuals[depth], lane), value_of(weight, lane)), inverse);
        }
        if (quantizes) {
            store_float8(chunk, spot, values, scale);
        } else {
            Packet packet = pack(values);
            make_canonical<TYPE>(packet);
            chunk.store(chunk.arguments.output, spot, packet);
        }
    }
}

__device__ __forceinline__ void load_tile(const Chunk &chunk, u64 buffer, unsigned tile, Packet (&packets)[DEPTH])
{
#pragma unroll
    for (unsigned depth = 0; depth < DEPTH; depth++) {
        packets[depth] = chunk.load(buffer, chunk.spot(tile, depth));
    }
}

/* Block. The weights must have been kept, and a barrier must lie between two of these. */
template <class Source> __device__ __forceinline__ void finish_rows(const Chunk &chunk, Workspace &space, Source source)
{
    const Arguments &arguments = chunk.arguments;
    const unsigned row_places = max(1u << arguments.span_bits, TILE);
    const float given_scale = arguments.scale != 0 ? __ldcg(reinterpret_cast<const float *>(arguments.scale)) : 1.0f;
    Packet upcoming[DEPTH];
    load_tile(chunk, arguments.residual, 0, upcoming);
    source.fetch(0);
#pragma unroll 1
    for (unsigned tile = 0; chunk.reaches(tile); tile += TILE) {
        source.add_to(tile, upcoming);
        Packet residuals[DEPTH] = {upcoming[0], upcoming[1]};
        if (chunk.reaches(tile + TILE)) {
            load_tile(chunk, arguments.residual, tile + TILE, upcoming);
            source.fetch(tile + TILE);
        }
        const unsigned half = (tile & row_places) != 0, within = tile & (row_places - 1);
        measure(chunk, space, tile, residuals, half, within);
        if (within + TILE < row_places) {
            continue;
        }
        __syncthreads();
        source.release(tile);
        const Factors factors = factors_of(arguments, space, half, row_places / TILE, given_scale);
        if (!source.may_write(tile)) {
            continue;
        }
#pragma unroll 1
        for (unsigned back = 0;; back += TILE) {
            store_norm(chunk, space, tile - back, residuals, factors);
            if (back == within) {
                break;
            }
            load_tile(chunk, arguments.residual, tile - back - TILE, residuals);
        }
    }
}

/* For a source whose peers do not read this rank's input. */
struct Undisturbed {
    __device__ __forceinline__ void release(unsigned) const
    {
    }
    __device__ __forceinline__ bool may_write(unsigned) const
    {
        return true;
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
