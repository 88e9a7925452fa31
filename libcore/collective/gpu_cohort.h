/* The ranks of one communicator that share a CUDA context: their one stream, and a barrier for their threads. */
#ifndef COVEY_COLLECTIVE_GPU_COHORT_H
#define COVEY_COLLECTIVE_GPU_COHORT_H

#include "cuda/device.h"

typedef struct covey_gpu_cohort covey_gpu_cohort;

/* The device's context is current in join and leave. */
covey_status covey_gpu_cohort_join(uint64_t comm_id, const covey_cuda_device *device, int size,
                                   covey_gpu_cohort **cohort);
void covey_gpu_cohort_leave(covey_gpu_cohort *cohort);

CUstream covey_gpu_cohort_stream(const covey_gpu_cohort *cohort);

/* It has no deadline of its own: the stage queued before it has published the call, which the monitor times. */
covey_status covey_gpu_cohort_meet(covey_gpu_cohort *cohort, covey_comm *comm);

#endif
