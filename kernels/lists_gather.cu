/* All-gather over a list of arrays. A rank converts its pieces into its own staging and its own outputs, and pulls the
 * others' from theirs. So an input is read once, an output is written once, and a byte crosses once to each peer. */
#include "lists_pipeline.cuh"

struct Gather {
    static constexpr bool PULLS = true;

    static __device__ __forceinline__ char *slot(const Pipeline &pipeline, int holder, Slice slice, unsigned index)
    {
        return pipeline.staging[holder] + (slice.half * pipeline.chunk + slice.offset + index) * TILE_BYTES;
    }

    static __device__ __forceinline__ void give(const covey_list_arguments &arguments, const Pipeline &pipeline,
                                                Slice slice, Cursor &cursor)
    {
#pragma unroll 1
        for (unsigned index = first_job(false); index < slice.count; index += WARPS) {
            unsigned tile = slice.first + index;
            const covey_list_array &array = cursor.seek(arguments.batch, tile, false);
            pack_tile(array, 0, tile, array.output_type, array.output_shift,
                      slot(pipeline, pipeline.rank, slice, index), output_tile(array, pipeline.rank, tile),
                      arguments.batch.streams);
        }
    }

    static __device__ __forceinline__ void take(const covey_list_arguments &arguments, const Pipeline &pipeline,
                                                Slice slice, Cursor &cursor)
    {
        const unsigned peers = pipeline.size - 1;
#pragma unroll 1
        for (unsigned job = first_job(true); job < slice.count * peers; job += WARPS) {
            const unsigned index = job / peers;
            const int peer = peer_after(pipeline, 1 + job % peers);
            unsigned tile = slice.first + index;
            const covey_list_array &array = cursor.seek(arguments.batch, tile, false);
            unpack_tile(array, peer, tile, slot(pipeline, peer, slice, index), arguments.batch.streams);
        }
    }
};

extern "C" __global__ void __launch_bounds__(COVEY_KERNEL_THREADS, 2)
    covey_list_gather(const __grid_constant__ covey_list_arguments arguments)
{
    run_call<Gather>(arguments);
}
