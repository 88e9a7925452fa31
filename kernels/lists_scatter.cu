/* Reduce-scatter over a list of arrays: sums of float32, bfloat16 and float16. A rank pushes each piece to its owner's
 * staging, and the owner adds them up in rank order, into its output. If all ranks' inputs are narrower than the
 * outputs they travel as they are, which changes no bit, since widening is exact. */
#include "lists_pipeline.cuh"

constexpr unsigned SUM_ROWS = 4, SUM_COUNT = SUM_ROWS * WARP * QUAD; /* the elements that a warp adds up at once */

template <int Type> struct Quad {
    unsigned words[bytes_of(Type)];

    __device__ __forceinline__ void load(const char *from)
    {
        if (Type == TYPE_FLOAT32) {
            const Packet packet = load_aligned(from, false);
#pragma unroll
            for (unsigned i = 0; i < bytes_of(Type); i++) {
                words[i] = packet.words[i];
            }
        } else {
            const uint2 pair = __ldcg(reinterpret_cast<const uint2 *>(from));
            words[0] = pair.x;
            words[1] = pair.y;
        }
    }

    __device__ __forceinline__ float element(unsigned index) const
    {
        float value;
        decode(Type, words[index * bytes_of(Type) / 4] >> index * bytes_of(Type) % 4 * 8, value);
        return value;
    }
};

/* Stores those of a lane's four elements, from `at` on, that the span has. */
template <int Type>
__device__ __forceinline__ void store_quad(Span to, unsigned at, const float (&values)[QUAD], bool streamed)
{
    Packet packet = {};
    if (Type == TYPE_FLOAT32) {
#pragma unroll
        for (unsigned i = 0; i < QUAD; i++) {
            packet.words[i] = static_cast<unsigned>(encode(Type, values[i]));
        }
    } else {
        packet.words[0] = encode_pair<Type>(values[0], values[1]);
        packet.words[1] = encode_pair<Type>(values[2], values[3]);
    }
    char *place = to.base + at * bytes_of(Type);
    if (at + QUAD <= to.count && misalignment(place) % (QUAD * bytes_of(Type)) == 0) {
        if (Type == TYPE_FLOAT32) {
            store_aligned(place, packet, streamed);
        } else {
            store_half_packet(place, make_uint2(packet.words[0], packet.words[1]), streamed);
        }
    } else if (at < to.count && Type == TYPE_FLOAT32) {
        store_units<unsigned>(place, packet, min(to.count - at, QUAD) * bytes_of(Type));
    } else if (at < to.count) {
        store_units<unsigned short>(place, packet, min(to.count - at, QUAD) * bytes_of(Type));
    }
}

/* Where the ranks' elements lie. This rank's may be in its input. */
struct Sources {
    const char *first, *own;
    unsigned stride;
};

template <int Type, int Batch>
__device__ __forceinline__ void add_sources(const Pipeline &pipeline, Sources sources, int first,
                                            float (&sums)[SUM_ROWS][QUAD])
{
    constexpr unsigned QUAD_BYTES = QUAD * bytes_of(Type);
    Quad<Type> quads[Batch][SUM_ROWS];
#pragma unroll
    for (int j = 0; j < Batch; j++) {
        const char *from = first + j == pipeline.rank ? sources.own : sources.first + (first + j) * sources.stride;
#pragma unroll
        for (unsigned row = 0; row < SUM_ROWS; row++) {
            quads[j][row].load(from + (row * WARP + threadIdx.x % WARP) * QUAD_BYTES);
        }
    }
#pragma unroll
    for (int j = 0; j < Batch; j++) {
        const float scalar = pipeline.scalars[first + j];
#pragma unroll
        for (unsigned i = 0; i < SUM_ROWS * QUAD; i++) {
            float &sum = sums[i / QUAD][i % QUAD];
            sum = __fadd_rn(sum, __fmul_rn(quads[j][i / QUAD].element(i % QUAD), scalar));
        }
    }
}

/* The scalars of a plain sum are 1, and a sum starts from -0, so neither changes a bit. */
template <int Type>
__device__ __forceinline__ void add_up(const covey_list_arguments &arguments, const Pipeline &pipeline, Sources sources,
                                       Span to, bool is_wide)
{
    float sums[SUM_ROWS][QUAD];
#pragma unroll
    for (unsigned i = 0; i < SUM_ROWS * QUAD; i++) {
        sums[i / QUAD][i % QUAD] = -0.0f;
    }
    int first = 0;
    if (Type != TYPE_FLOAT32) {
#pragma unroll 1
        for (; first + 2 <= pipeline.size; first += 2) {
            add_sources<Type, 2>(pipeline, sources, first, sums);
        }
    }
#pragma unroll 1
    for (; first < pipeline.size; first++) {
        add_sources<Type, 1>(pipeline, sources, first, sums);
    }
    const int divisor = arguments.op == OP_AVG ? pipeline.size : 1;
    const bool has_exact_inverse = (divisor & (divisor - 1)) == 0;
    const float inverse = divide(1.0f, divisor);
#pragma unroll
    for (unsigned row = 0; row < SUM_ROWS; row++) {
#pragma unroll
        for (unsigned i = 0; i < QUAD; i++) {
            sums[row][i] = has_exact_inverse ? multiply(sums[row][i], inverse) : divide(sums[row][i], divisor);
        }
        const unsigned at = (row * WARP + threadIdx.x % WARP) * QUAD;
        if (is_wide) {
            store_quad<TYPE_FLOAT32>(to, at, sums[row], arguments.batch.streams);
        } else {
            store_quad<Type>(to, at, sums[row], arguments.batch.streams);
        }
    }
}

struct Scatter {
    static constexpr bool PULLS = false;

    /* In which the data travels. */
    static __device__ __forceinline__ int type_of(const covey_list_arguments &arguments, const Pipeline &pipeline)
    {
        return pipeline.narrow_type != 0 ? pipeline.narrow_type : arguments.batch.arrays[0].output_type;
    }

    static __device__ __forceinline__ char *slot(const Pipeline &pipeline, int holder, int writer, Slice slice,
                                                 unsigned index)
    {
        const unsigned start = (slice.half * pipeline.size + writer) * pipeline.chunk;
        return pipeline.staging[holder] + (start + slice.offset + index) * TILE_BYTES;
    }

    /* A rank's own tile, if it can be added up where it lies; else null. */
    static __device__ __forceinline__ const char *own_tile(const covey_list_array &array, int rank, unsigned tile,
                                                           int type, unsigned shift)
    {
        const unsigned most = TILE_BYTES >> shift;
        const Span span = input_span(array, rank, static_cast<u64>(tile) * most, most);
        return array.input_type == type && is_whole(span, most) ? span.base : nullptr;
    }

    static __device__ __forceinline__ void give(const covey_list_arguments &arguments, const Pipeline &pipeline,
                                                Slice slice, Cursor &cursor)
    {
        const int type = type_of(arguments, pipeline);
        const unsigned shift = type == TYPE_FLOAT32 ? 2 : 1, size = pipeline.size;
        /* The peers change from one round of jobs to the next, since the job for this rank is mostly empty. */
#pragma unroll 1
        for (unsigned job = first_job(false); job < slice.count * size; job += WARPS) {
            const unsigned index = job / size;
            const int peer = peer_after(pipeline, (job + index * size / WARPS) % size);
            unsigned tile = slice.first + index;
            const covey_list_array &array = cursor.seek(arguments.batch, tile, pipeline.narrow_type != 0);
            if (peer != pipeline.rank || own_tile(array, peer, tile, type, shift) == nullptr) {
                pack_tile(array, peer, tile, type, shift, slot(pipeline, peer, pipeline.rank, slice, index), {},
                          arguments.batch.streams);
            }
        }
    }

    static __device__ __forceinline__ void take(const covey_list_arguments &arguments, const Pipeline &pipeline,
                                                Slice slice, Cursor &cursor)
    {
        const int type = type_of(arguments, pipeline);
        const unsigned shift = type == TYPE_FLOAT32 ? 2 : 1, parts = TILE_BYTES / SUM_COUNT >> shift;
#pragma unroll 1
        for (unsigned job = first_job(true); job < slice.count * parts; job += WARPS) {
            const unsigned index = job >> (parts - 1), part = job & (parts - 1);
            unsigned tile = slice.first + index;
            const covey_list_array &array = cursor.seek(arguments.batch, tile, pipeline.narrow_type != 0);
            const Span to = output_span(array, 0, (static_cast<u64>(tile) * parts + part) * SUM_COUNT, SUM_COUNT);
            if (to.count == 0) {
                continue;
            }
            const unsigned skipped = part * SUM_COUNT << shift;
            const char *own = own_tile(array, pipeline.rank, tile, type, shift);
            const Sources sources = {
                slot(pipeline, pipeline.rank, 0, slice, index) + skipped,
                (own != nullptr ? own : slot(pipeline, pipeline.rank, pipeline.rank, slice, index)) + skipped,
                pipeline.chunk * TILE_BYTES};
            if (type == TYPE_FLOAT32) {
                add_up<TYPE_FLOAT32>(arguments, pipeline, sources, to, true);
            } else if (type == TYPE_BFLOAT16) {
                add_up<TYPE_BFLOAT16>(arguments, pipeline, sources, to, pipeline.narrow_type != 0);
            } else {
                add_up<TYPE_FLOAT16>(arguments, pipeline, sources, to, pipeline.narrow_type != 0);
            }
        }
    }
};

static_assert(TILE_BYTES / SUM_COUNT == 4, "a tile has one part or two");

extern "C" __global__ void __launch_bounds__(COVEY_KERNEL_THREADS, 2)
    covey_list_scatter(const __grid_constant__ covey_list_arguments arguments)
{
    run_call<Scatter>(arguments);
}
