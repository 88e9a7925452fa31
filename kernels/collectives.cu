/* The two kernels behind every collective. */
#include "large.cuh"
#include "small.cuh"

/* So that later work cannot take what a failed call left for data. Integers have no such value, and are left alone. */
static __device__ __noinline__ void fill_with_nan(char *output, u64 bytes, int type)
{
    if (class_of(type) != COVEY_CLASS_FLOAT) {
        return;
    }
    u64 pattern = nan_of(type);
    for (unsigned bits = 8 * bytes_of(type); bits < 64; bits *= 2) {
        pattern |= pattern << bits;
    }
    const unsigned low = static_cast<unsigned>(pattern), high = static_cast<unsigned>(pattern >> 32);
    for (u64 at = threadIdx.x * PACKET_BYTES; at < bytes; at += COVEY_KERNEL_THREADS * PACKET_BYTES) {
        store_packet(output + at, {{low, high, low, high}}, bytes - at);
    }
}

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
