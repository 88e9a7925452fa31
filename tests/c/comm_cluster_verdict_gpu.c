/* A request on the GPU tells the verdict that a neighbour has posted. */
#include "comm/request.h"
#include "comm_cluster_verdict_check.h"
#include "tests/simulator/check_gpu.h"

static covey_status await_gpu_work(covey_comm *comm)
{
    covey_cuda_device *device = NULL;
    CHECK_OK(covey_cuda_device_acquire(check_gpu_open(0), &device));
    CUevent event = NULL;
    CHECK_CUDA(covey_cuda.cuEventCreate(&event, CU_EVENT_DISABLE_TIMING));
    CHECK_CUDA(covey_cuda.cuEventRecord(event, NULL));
    CHECK_CUDA(covey_cuda.cuStreamSynchronize(NULL));
    covey_request *request = NULL;
    covey_part *part = NULL;
    CHECK_OK(covey_request_create(&request));
    CHECK_OK(covey_request_add(request, comm, &part));
    covey_part_launched(part, COVEY_OK, device, event, false);
    const covey_status status = covey_request_wait(request);
    covey_request_free(request);
    covey_cuda_device_release(device);
    return status;
}

static void a_request_on_the_gpu_tells_it(void)
{
    check_verdict_is_told_by(await_gpu_work);
}

int main(void)
{
    check_timeout(60);
    check_gpu_select();
    CHECK_RUN(a_request_on_the_gpu_tells_it);
}
