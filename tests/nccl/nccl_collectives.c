#include "check_nccl.h"

static void sums(const check_nccl *self)
{
    float value = (float)self->rank + 1;
    float *buffer = check_nccl_allocate(sizeof value);
    check_nccl_copy(self, buffer, &value, sizeof value);
    CHECK_NCCL(ncclAllReduce(buffer, buffer, 1, ncclFloat, ncclSum, self->comm, self->stream));
    check_nccl_copy(self, &value, buffer, sizeof value);
    CHECK(value == 3);
}

int main(void)
{
    check_timeout(120);
    check_gpu_select();
    check_nccl_comms(CHECK_PROCESSES, 2, sums);
    check_nccl_comms(CHECK_THREADS, 2, sums);
}
