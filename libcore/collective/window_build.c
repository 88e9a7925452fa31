#include "collective/window_build.h"

#include "base/error.h"
#include "collective/cluster_window.h"
#include "collective/gpu_arena.h"
#include "collective/gpu_multicast.h"
#include "collective/relay.h"

static const covey_window_attachment *const attachments[COVEY_WINDOW_ATTACHMENT_LIMIT + 1] = {
    &covey_relay_attachment,
    &covey_gpu_multicast_attachment,
    NULL,
};

static const covey_window_attachment *const attachments_across_hosts[] = {&covey_relay_attachment, NULL};

static covey_status connect_gpus(covey_comm *comm, uint64_t *device_comm)
{
    COVEY_TRY(covey_kernels_connect(comm));
    *device_comm = covey_gpu_device_comm(covey_gpu_of(covey_comm_on_host(comm)));
    return COVEY_OK;
}

covey_status covey_window_build(covey_comm *comm, covey_window_plan *plan, int device, covey_window **window)
{
    const covey_error earlier = *covey_error_current();
    plan->connect_gpus = connect_gpus;
    plan->attachments = attachments;
    if (covey_comm_is_cluster(comm)) {
        COVEY_TRY(covey_relay_connect(comm));
        plan->attachments = attachments_across_hosts;
    }
    plan->kinds |= device >= 0 ? COVEY_MEMORY_GPU : COVEY_MEMORY_HOST;
    if (plan->status == COVEY_OK && device >= 0) {
        plan->status = covey_kernels_attach(comm, device);
    }
    return covey_error_keep(&earlier, covey_window_construct(comm, plan, window));
}
