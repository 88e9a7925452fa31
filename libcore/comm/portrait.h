/* What profilers know of a communicator, and the events of its life. */
#ifndef COVEY_COMM_PORTRAIT_H
#define COVEY_COMM_PORTRAIT_H

#include "covey_profiler.h"

/* A portrait with no handle, for the time of creation, which the caller frees. NULL if memory has run out. */
covey_profiler_comm *covey_portrait_sketch(covey_comm *comm);

/* When a creation has succeeded, and before any call can run. It passes over a cluster's local communicator. It also
 * starts what the communicator's settings ask for: a trace, and NVTX. */
void covey_portrait_open(covey_comm *comm);

/* After the modules have closed, whether or not it was opened. */
void covey_portrait_close(covey_comm *comm);

/* It lasts as long as the handle. For a local communicator it is the cluster's. NULL if memory had run out. */
const covey_profiler_comm *covey_portrait_of(const covey_comm *comm);

#endif
