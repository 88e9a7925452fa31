/* Loads, stores and reductions on multicast addresses. */
#ifndef COVEY_DEVICE_MULTICAST_CUH
#define COVEY_DEVICE_MULTICAST_CUH

#include "covey_multicast_ops.h"
#include "covey_multicast_ptx.cuh"

COVEY_DEVICE_API int covey_device_multicast_supports(covey_device_type type, covey_device_op op)
{
    return HAS_MULTIMEM && covey_multicast_takes(type, op);
}

COVEY_DEVICE_FOLDED void covey_device_multicast_load(covey_device_packet *packet, const void *address,
                                                     covey_device_type type, covey_device_op op)
{
    *packet = multimem_load(address, type, op);
}

COVEY_DEVICE_API void covey_device_multicast_store(void *address, const covey_device_packet *packet)
{
    multimem_store(address, *packet);
}

COVEY_DEVICE_FOLDED void covey_device_multicast_reduce(void *address, const covey_device_packet *packet,
                                                       covey_device_type type, covey_device_op op)
{
    multimem_reduce(address, *packet, type, op);
}

/* The fence need only lie somewhere on the chain of synchronisation from one access to the other. It is as slow as a
 * sequentially consistent one, so one thread makes it. */
COVEY_DEVICE_API void covey_device_multicast_fence(covey_device_scope kind)
{
    const Scope scope(kind);
    scope.meet();
    if (scope.leads()) {
        fence_aliases();
    }
    scope.meet();
}

#endif
