/* The kernel behind every collective. */
#include "large.cuh"
#include "small.cuh"

/* So that later work cannot take what a failed call left for data. Integers have no such value, and stay as they are.
 */
static __device__ __noinline__ void fill_with_nan(char *output, u64 bytes, int type)
{
    if (class_of(type) != COVEY_CLASS_FLOAT) {
        return;
    }
    Packet packet = {};
    for (unsigned lane = 0; lane * bytes_of(type) < PACKET_BYTES; lane++) {
        set_element(packet, bytes_of(type), lane, nan_of(type));
    }
    for (u64 at = threadIdx.x * PACKET_BYTES; at < bytes; at += COVEY_KERNEL_THREADS * PACKET_BYTES) {
        store_packet(output + at, packet, bytes - at);
    }
}

extern "C" __global__ void __launch_bounds__(COVEY_KERNEL_THREADS, 2)
    covey_collectives(const __grid_constant__ covey_kernel_arguments arguments)
{
    __shared__ covey_device_call call;
    __shared__ Plan plan;
    const bool small = arguments.flags & COVEY_KERNEL_SMALL;

    bool paused = false;
    if (covey_device_call_begin(&call, &arguments.launch, !small) == COVEY_DEVICE_OK) {
        paused = small ? run_small(&call, arguments) : run_large(&call, arguments, plan);
    }
    if (covey_device_call_leave(&call)) {
#pragma unroll 1
        for (unsigned index = 0; index < arguments.work_count; index++) {
            const Geometry geometry = geometry_of(&call, arguments, index);
            fill_with_nan(geometry.output(), geometry.output_bytes(), geometry.work.type);
        }
    }
    covey_device_call_end(&call, paused);
}
