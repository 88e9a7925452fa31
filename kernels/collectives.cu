/* The two kernels behind every collective. */
#include "invalid.cuh"
#include "large.cuh"
#include "small.cuh"

__device__ __forceinline__ void finish(covey_device_call *call, const Arguments &arguments, bool paused)
{
    if (covey_device_call_leave(call)) {
#pragma unroll 1
        for (unsigned index = 0; index < arguments.work_count; index++) {
            const Geometry geometry = geometry_of(call, arguments, index);
#ifdef COVEY_CUSTOM_EPILOGUE
            fill_with_nan(real_output(arguments, geometry.output()),
                          geometry.output_bytes() / WireElement::BYTES * OutputElement::BYTES, OutputElement::REAL);
#else
            fill_with_nan(geometry.output(), geometry.output_bytes(), geometry.work.type);
#endif
        }
    }
    covey_device_call_end(call, paused);
}

#ifndef COVEY_WITHOUT_SMALL
extern "C" __global__ void __launch_bounds__(COVEY_KERNEL_THREADS, 2)
    covey_small(const __grid_constant__ covey_kernel_arguments arguments)
{
    __shared__ covey_device_call call;
    const bool began = covey_device_call_begin(&call, &arguments.launch, false) == COVEY_DEVICE_OK;
    finish(&call, arguments, began && run_small(&call, arguments));
}
#endif

#ifndef COVEY_WITHOUT_LARGE
extern "C" __global__ void __launch_bounds__(COVEY_KERNEL_THREADS, 2)
    covey_large(const __grid_constant__ covey_kernel_arguments arguments)
{
    __shared__ covey_device_call call;
    __shared__ Plan plan;
    const bool began = covey_device_call_begin(&call, &arguments.launch, true) == COVEY_DEVICE_OK;
    finish(&call, arguments, began && run_large(&call, arguments, plan));
}
#endif
