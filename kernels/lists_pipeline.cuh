/* The stages of a call on a list of arrays. The row of tiles is cut into chunks, and in stage s a block gives its slice
 * of chunk s - 1 to the staging, and takes its slice of chunk s - 2 from there. Odd and even chunks have a half of the
 * staging each. A block has the same slice on all ranks, so it meets only its counterparts: their arrival from stage
 * s - 1 says both that chunk s - 2 is there, and that they have finished with the half that chunk s - 1 goes to.
 */
#ifndef COVEY_KERNELS_LISTS_PIPELINE_CUH
#define COVEY_KERNELS_LISTS_PIPELINE_CUH

#include "lists_tiles.cuh"

enum { WORD_BLOCKS, WORD_STAGING, WORD_NARROW_TYPE, WORD_SCALAR, WORDS };

/* What the ranks agreed on. It lies in shared memory. */
struct Pipeline {
    char *staging[COVEY_DEVICE_MAX_RANKS];
    float scalars[COVEY_DEVICE_MAX_RANKS];
    int rank, size;
    unsigned narrow_type; /* in which pairs of tiles travel as one, or 0 */
    unsigned tiles, chunk, slice, blocks, stages;
};

/* A block's tiles of a chunk. */
struct Slice {
    unsigned first, count;
    unsigned half, offset; /* in the staging, and in the chunk */
};

/* The count of stages in libcore/model/lists_gpu.c is an upper bound of this one. */
__device__ __forceinline__ void agree(const covey_device_call *call, const covey_list_arguments &arguments,
                                      Pipeline &pipeline, bool pulls)
{
    const int size = covey_device_call_size(call), peer = threadIdx.x;
    if (peer >= size) {
        return;
    }
    unsigned blocks = gridDim.x, narrow_type = arguments.narrow_type;
    bool is_large = true;
#pragma unroll 1
    for (int rank = 0; rank < size; rank++) {
        blocks = min(blocks, static_cast<unsigned>(covey_device_greeting(call, rank, WORD_BLOCKS)));
        is_large &= covey_device_greeting(call, rank, WORD_STAGING) != 0;
        narrow_type = covey_device_greeting(call, rank, WORD_NARROW_TYPE) == narrow_type ? narrow_type : 0;
    }
    pipeline.staging[peer] = static_cast<char *>(covey_device_staging(call, peer, is_large));
    pipeline.scalars[peer] = __uint_as_float(static_cast<unsigned>(covey_device_greeting(call, peer, WORD_SCALAR)));
    if (peer == 0) {
        const unsigned tiles = arguments.batch.tiles >> (narrow_type != 0);
        const unsigned chunk = max(1u, min(tiles, is_large ? arguments.large_chunk : arguments.spare_chunk));
        pipeline.rank = covey_device_call_rank(call);
        pipeline.size = size;
        pipeline.narrow_type = narrow_type;
        pipeline.tiles = tiles;
        pipeline.chunk = chunk;
        pipeline.slice = (chunk + blocks - 1) / blocks;
        pipeline.blocks = blocks;
        /* Staging that peers pull from is free for another communicator only after one more meeting. */
        pipeline.stages =
            (tiles + chunk - 1) / chunk + 1 + (pulls && is_large && covey_device_shares_large_staging(call));
    }
}

__device__ __forceinline__ Slice slice_of(const Pipeline &pipeline, unsigned chunk)
{
    const unsigned offset = blockIdx.x * pipeline.slice, first = chunk * pipeline.chunk + offset;
    const unsigned end = min(min(first + pipeline.slice, (chunk + 1) * pipeline.chunk), pipeline.tiles);
    return {first, first < end ? end - first : 0, chunk % 2, offset};
}

/* The peer that is so many places after this rank, so that at any moment ranks use different links. */
__device__ __forceinline__ int peer_after(const Pipeline &pipeline, unsigned turn)
{
    const int peer = pipeline.rank + static_cast<int>(turn);
    return peer < pipeline.size ? peer : peer - pipeline.size;
}

/* Returns whether a stage remains for the next launch. */
template <class Work>
__device__ __forceinline__ bool run_stages(covey_device_call *call, const covey_list_arguments &arguments,
                                           Pipeline &pipeline)
{
    if (covey_device_first_stage(call) == 0) {
        const int peer = threadIdx.x;
        if (blockIdx.x == 0 && peer < covey_device_call_size(call)) {
            covey_device_greet(call, peer, WORD_BLOCKS, gridDim.x);
            covey_device_greet(call, peer, WORD_STAGING, covey_device_has_large_staging(call));
            covey_device_greet(call, peer, WORD_NARROW_TYPE, arguments.narrow_type);
            covey_device_greet(call, peer, WORD_SCALAR, arguments.scalar);
        }
        if (covey_device_last_stage(call) == 0) {
            return true;
        }
    }
    if (covey_device_await_greetings(call, WORDS) != COVEY_DEVICE_OK) {
        return false;
    }
    agree(call, arguments, pipeline, Work::PULLS);
    __syncthreads();

    Cursor giving = {0}, taking = {0};
    const unsigned last = blockIdx.x < pipeline.blocks ? min(pipeline.stages, covey_device_last_stage(call)) : 0;
#pragma unroll 1
    for (unsigned stage = max(1u, covey_device_first_stage(call)); stage <= last; stage++) {
        if (stage > 1 && covey_device_await(call, stage - 1) != COVEY_DEVICE_OK) {
            return false;
        }
        Work::give(arguments, pipeline, slice_of(pipeline, stage - 1), giving);
        if (stage > 1) {
            Work::take(arguments, pipeline, slice_of(pipeline, stage - 2), taking);
        }
        if (stage < pipeline.stages) {
            covey_device_arrive(call, stage);
        }
    }
    return covey_device_last_stage(call) < pipeline.stages;
}

template <class Work> __device__ __forceinline__ void run_call(const covey_list_arguments &arguments)
{
    __shared__ covey_device_call call;
    __shared__ Pipeline pipeline;
    const bool began = covey_device_call_begin(&call, &arguments.launch, true) == COVEY_DEVICE_OK;
    const bool paused = began && run_stages<Work>(&call, arguments, pipeline);
    if (covey_device_call_leave(&call)) {
        mark_outputs(arguments.batch);
    }
    covey_device_call_end(&call, paused);
}

/* Two kinds of job are dealt from opposite ends of the block, so that few of each keep different warps busy. */
__device__ __forceinline__ unsigned first_job(bool from_top)
{
    return from_top ? WARPS - 1 - threadIdx.x / WARP : threadIdx.x / WARP;
}

#endif
