/* Flows. A flow is a GPU window whose tag holds its config, and whose memory the device library lays out. */
#ifndef COVEY_COLLECTIVE_GPU_FLOW_H
#define COVEY_COLLECTIVE_GPU_FLOW_H

#include "comm/window.h"

#define COVEY_FLOW_MAX_SLOTS 1024
#define COVEY_FLOW_MAX_SLOT_BYTES (16 << 20)

/* Collective, with a config that has been checked, on a communicator that has been entered. */
covey_status covey_gpu_flow_create(covey_comm *comm, const covey_flow_config *config, covey_flow **flow);

static inline covey_window *covey_flow_window(const covey_flow *flow)
{
    return (covey_window *)flow;
}

/* Its covey_device_flow. */
static inline void *covey_flow_address(const covey_flow *flow)
{
    return covey_window_local(covey_flow_window(flow));
}

#endif
