/* What a profiler plugin needs of the CUDA driver, which the core has loaded by then. */
#ifndef COVEY_NCCL_PLUGIN_DRIVER_H
#define COVEY_NCCL_PLUGIN_DRIVER_H

#include <stdbool.h>

bool nccl_stream_is_capturing(void *stream);

/* Makes the device current, since a plugin's init asks CUDA for it, and may run on a thread of the layer's. If this
 * returns true, leave afterwards. */
bool nccl_device_enter(int ordinal);
void nccl_device_leave(int ordinal);

#endif
