/* Narrow transport's local work between the collectives of a call across hosts. */
#include "collectives_arguments.h"
#include "narrow.cuh"

template <int Type, int Wire> __device__ __forceinline__ void run_tasks(const covey_narrow_steps_arguments &arguments)
{
    Share share = share_of_grid(~0ull);
#pragma unroll 1
    for (unsigned index = 0; index < arguments.task_count; index++) {
        Narrow<Type, Wire>::template run<false>(arguments.tasks[index], share, false);
    }
}

template <int Type> __device__ __forceinline__ void run_tasks(const covey_narrow_steps_arguments &arguments)
{
    if (arguments.wire == WIRE_BFLOAT16) {
        run_tasks<Type, WIRE_BFLOAT16>(arguments);
    } else if (arguments.wire == WIRE_FLOAT8) {
        run_tasks<Type, WIRE_FLOAT8>(arguments);
    } else {
        run_tasks<Type, WIRE_INT8>(arguments);
    }
}

extern "C" __global__ void __launch_bounds__(COVEY_KERNEL_THREADS, 2)
    covey_narrow_steps(const __grid_constant__ covey_narrow_steps_arguments arguments)
{
    if (arguments.type == TYPE_FLOAT32) {
        run_tasks<TYPE_FLOAT32>(arguments);
    } else {
        run_tasks<TYPE_BFLOAT16>(arguments);
    }
}
