/* The device library. COVEY_DEVICE_CHECKED builds it with checks of its arguments, and COVEY_DEVICE_CALLS_ONLY with no
 * more than the collectives and messages need, which is quicker to compile. */
#include "covey_device_layout.h"

/* A kernel may be compiled together with this source, and keeps all names but ours. */
namespace covey_library
{

/* The parts build on each other in this order. */
// clang-format off
#include "covey_device_wait.cuh"
#include "covey_device_call.cuh"
#include "covey_device_line.cuh"
#ifndef COVEY_DEVICE_CALLS_ONLY
#include "element.cuh"
#include "covey_device_scope.cuh"
#include "covey_device_check.cuh"
#include "covey_device_relay.cuh"
#include "covey_device_team.cuh"
#include "covey_device_copy.cuh"
#include "covey_device_reduce.cuh"
#include "covey_device_window.cuh"
#include "covey_device_flow.cuh"
#include "covey_device_multicast.cuh"
#endif
// clang-format on

} // namespace covey_library
