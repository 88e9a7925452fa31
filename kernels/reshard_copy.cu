/* Packs and unpacks, around the all-to-alls of a composed reshard. */
#include "reshard_route.cuh"

extern "C" __global__ void __launch_bounds__(COVEY_KERNEL_THREADS, 2)
    covey_reshard_copy(const __grid_constant__ covey_reshard_copy_arguments arguments)
{
    covey_device_follow_stream();
    Share share = share_of_grid(~0ull);
#pragma unroll 1
    for (unsigned index = 0; index < arguments.routes.count; index++) {
        const covey_reshard_route &route = arguments.routes.routes[index];
        copy_route(arguments.routes, route, end_in_array(arguments.from, route, COVEY_FROM, false),
                   end_in_array(arguments.to, route, COVEY_TO, false), share);
    }
}
