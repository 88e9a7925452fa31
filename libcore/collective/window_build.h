/* Makes a window with all that the layers above comm/ attach to it. */
#ifndef COVEY_COLLECTIVE_WINDOW_BUILD_H
#define COVEY_COLLECTIVE_WINDOW_BUILD_H

#include "comm/window.h"

/* Collective, on a communicator that has been entered. `device` is a CUDA ordinal or COVEY_DEVICE_HOST. The plan gives
 * the memory and the tag, and this fills in the rest. */
covey_status covey_window_build(covey_comm *comm, covey_window_plan *plan, int device, covey_window **window);

#endif
