/* Puts into words why a kernel has failed its communicator. */
#ifndef COVEY_COLLECTIVE_GPU_COMPLAINT_H
#define COVEY_COLLECTIVE_GPU_COMPLAINT_H

#include "collective/gpu.h"

/* COVEY_OK, or the complaint in this rank's slot, as the thread's error. It never calls CUDA. */
covey_status covey_gpu_hear_complaint(const covey_gpu *gpu);

/* Sets the thread's error for a pair of an uneven all-to-all that disagrees. */
covey_status covey_gpu_fail_pair(const covey_gpu *gpu, int sender, int receiver, uint64_t sent, uint64_t expected);

/* These set the thread's error in the words of covey_device_report_overflow and _value, for host memory too. */
covey_status covey_fail_overflow(int rank, uint64_t rows, uint64_t capacity);
covey_status covey_fail_value(int rank, covey_device_value what, uint64_t index, int64_t value, uint64_t limit);

/* The communicator whose ranks the caller's kernels count: this GPU's own, or the cluster around that. */
covey_comm *covey_gpu_job(const covey_gpu *gpu);

#endif
