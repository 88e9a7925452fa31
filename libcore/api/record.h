/* Enters checked calls in the flight recorder. These are on every call's path, and so are inline. */
#ifndef COVEY_API_RECORD_H
#define COVEY_API_RECORD_H

#include "collective/operation.h"
#include "comm/recorder.h"

/* Any batch. The inline function below takes only the commonest call. */
void covey_record_calls(const covey_comm *comm, covey_ring *ring, const covey_operation *batch, int count,
                        bool has_request);
void covey_record_error(const covey_comm *comm, covey_ring *ring, const covey_operation *batch, int count);

/* After covey_comm_enter, and before the engine gets the batch. */
static inline covey_ring *covey_record_batch(const covey_comm *comm, const covey_operation *batch, int count,
                                             bool has_request)
{
    covey_ring *ring = covey_recorder_of(comm);
    if (count != 1 || has_request || batch->counts || batch->custom || batch->verb > COVEY_VERB_BARRIER) {
        covey_record_calls(comm, ring, batch, count, has_request);
    } else {
        covey_ring_add(
            ring, batch->count, covey_ring_count(ring, batch->on_gpu),
            covey_recorded_pack(batch->verb, batch->type, batch->op, batch->on_gpu * COVEY_RECORDED_GPU, batch->root));
    }
    return ring;
}

/* With what the engine returned, which it passes on. */
static inline covey_status covey_record_return(const covey_comm *comm, covey_ring *ring, const covey_operation *batch,
                                               int count, covey_status status)
{
    if (status != COVEY_OK) {
        covey_record_error(comm, ring, batch, count);
    }
    covey_ring_leave(ring);
    return status;
}

/* NULL while another thread may be making calls for the user, in a creation or a split. */
static inline covey_ring *covey_record_synchronize(const covey_comm *comm)
{
    covey_ring *ring = covey_recorder_if_ready(comm);
    if (ring) {
        covey_ring_add(ring, 0, 0, covey_recorded_pack(COVEY_RECORDED_SYNCHRONIZE, 0, 0, 0, 0));
    }
    return ring;
}

#endif
