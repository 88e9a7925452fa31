/* Waits on the host for the other ranks of a GPU call, for the few calls that must know something of their peers before
 * they can be queued. These meetings are counted apart from host collectives, since another thread may hold them. */
#ifndef COVEY_COLLECTIVE_GPU_MEETING_H
#define COVEY_COLLECTIVE_GPU_MEETING_H

#include "collective/gpu.h"

/* Makes a failed status the communicator's, and passes COVEY_OK on. */
covey_status covey_gpu_fail(const covey_gpu *gpu, covey_status status);

/* Waits until `is_there` holds for every rank. The error says that the missing ones did not make `what`. */
covey_status covey_gpu_await_ranks(const covey_gpu *gpu, const char *what, uint64_t timeout,
                                   bool (*is_there)(const covey_gpu *gpu, int rank, void *context), void *context);

/* Every collective is logged as it is queued, so that a meeting can tell a rank that went past it from a late one. */
void covey_gpu_meeting_log(const covey_gpu *gpu, const covey_signature *signature, bool captured);

/* The note to fill in for the next meeting. */
covey_gpu_note *covey_gpu_meeting_note(const covey_gpu *gpu);

/* Meets all ranks, for the call logged last, and checks that their signatures agree. Their notes stay valid until this
 * rank's next meeting. */
covey_status covey_gpu_meet(const covey_gpu *gpu, uint64_t timeout, const covey_gpu_note *notes[COVEY_GPU_MAX_RANKS]);

#endif
