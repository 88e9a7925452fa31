/* The host's one-sided calls on GPU windows. */
#ifndef COVEY_COLLECTIVE_GPU_ONE_SIDED_H
#define COVEY_COLLECTIVE_GPU_ONE_SIDED_H

#include "collective/one_sided.h"

/* Orders the call on its stream. Among threads that share a context, a wait also waits on the host for a while. */
covey_status covey_gpu_one_sided(covey_comm *comm, const covey_one_sided *call);

#endif
