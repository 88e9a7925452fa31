/* The residual and the norm, after an all-reduce that has run by itself. */
#include "norm_finish.cuh"

struct FromSums : Undisturbed {
    const Chunk &chunk;
    Packet sums[DEPTH];

    __device__ __forceinline__ void fetch(unsigned tile)
    {
        load_tile(chunk, chunk.arguments.input, tile, sums);
    }

    __device__ __forceinline__ void add_to(unsigned, Packet (&residuals)[DEPTH]) const
    {
#pragma unroll
        for (unsigned depth = 0; depth < DEPTH; depth++) {
            residuals[depth] = add(residuals[depth], sums[depth]);
        }
    }
};

extern "C" __global__ void __launch_bounds__(COVEY_KERNEL_THREADS, 2)
    covey_norm_local(const __grid_constant__ covey_norm_arguments arguments)
{
    __shared__ Workspace space;
    covey_device_follow_stream();
    const Chunk chunk = {arguments, 0, arguments.tokens, gridDim.x};
    keep_weights(chunk, space);
    finish_rows(chunk, space, FromSums{{}, chunk, {}});
}
