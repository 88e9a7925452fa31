/* Ends a call that is composed of several steps: if the communicator has failed, it marks the outputs. One block. */
#include "invalid.cuh"
#include "mark_arguments.h"

extern "C" __global__ void __launch_bounds__(COVEY_KERNEL_THREADS, 2)
    covey_mark(const __grid_constant__ covey_mark_arguments arguments)
{
    const u64 *word = reinterpret_cast<const u64 *>(arguments.failure_word);
    if (!__syncthreads_or(threadIdx.x == 0 && covey_device_word_poll(word) != 0)) {
        return;
    }
#pragma unroll 1
    for (int index = 0; index < COVEY_MARK_OUTPUTS; index++) {
        const auto &output = arguments.outputs[index];
        fill_with_nan(reinterpret_cast<char *>(output.address), output.bytes, output.type);
    }
}
