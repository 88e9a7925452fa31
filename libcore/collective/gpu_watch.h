/* The monitor's view of this rank's GPU calls. It turns a wait that cannot end into the communicator's failure, and
 * releases kernels and streams once there is one. It reads and writes the board, and never calls CUDA. */
#ifndef COVEY_COLLECTIVE_GPU_WATCH_H
#define COVEY_COLLECTIVE_GPU_WATCH_H

#include "collective/gpu.h"

covey_status covey_gpu_watch_create(covey_gpu *gpu);
void covey_gpu_watch_destroy(covey_gpu *gpu);

/* Starts watching, once the rank's lanes exist. */
void covey_gpu_watch_start(covey_gpu *gpu);

/* Ends every wait of this rank's kernels and streams. Safe from any thread. */
void covey_gpu_release(const covey_gpu *gpu);

#endif
