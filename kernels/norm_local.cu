/* The residual and the norm, after an all-reduce that has run by itself. */
#include "norm_finish.cuh"

struct FromSums : Source {
    const Chunk &chunk;
    Packets sums;

    __device__ __forceinline__ void fetch(const Spot &spot)
    {
        sums = chunk.load(chunk.arguments.input, spot);
    }

    __device__ __forceinline__ void add_to(const Spot &, Packets &residual) const
    {
        residual = add(residual, sums);
    }
};

extern "C" __global__ void __launch_bounds__(COVEY_KERNEL_THREADS, 2)
    covey_norm_local(const __grid_constant__ covey_norm_arguments arguments)
{
    __shared__ Workspace space;
    covey_device_follow_stream();
    const Chunk chunk = {arguments, 0, arguments.tokens, blockIdx.x, gridDim.x, false};
    finish_rows(chunk, space, FromSums{{}, chunk, {}});
}
