/* Whether the GPU calls that a rank had made by some moment have ended, for callers that must not wait for them. */
#ifndef COVEY_COLLECTIVE_GPU_BACKLOG_H
#define COVEY_COLLECTIVE_GPU_BACKLOG_H

#include "comm/window.h"

/* The moment is that of the first look with this backlog. It gives COVEY_IN_PROGRESS at the deadline, or the
 * communicator's failure. The GPU's progress is fetched for the next look, so the first is often too early. */
covey_status covey_gpu_backlog_await(covey_comm *comm, covey_backlog *backlog, uint64_t deadline);

/* One look, from any thread, at a communicator that has its GPU. A context that has faulted has no backlog. */
bool covey_gpu_has_backlog(covey_comm *comm);

#endif
