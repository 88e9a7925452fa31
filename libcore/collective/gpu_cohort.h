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

/* The rest is for launches that wait, which the other threads may or may not have. */

/* Waits a short while for all threads to gather, and tells whether they did. Vain waits get shorter. */
bool covey_gpu_cohort_gather(covey_gpu_cohort *cohort);

/* Notes the stream of a rank's next launch, and whether its kernel will wait there rather than on another. */
void covey_gpu_cohort_choose(covey_gpu_cohort *cohort, int rank, unsigned long long stream_id, bool occupies);

/* Another rank that chose this stream last, and with `occupies` also waits there; or -1. */
int covey_gpu_cohort_find(covey_gpu_cohort *cohort, int rank, unsigned long long stream_id, bool occupies);

#endif
