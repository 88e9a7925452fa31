/* A pipelined ring all-reduce on a flow, in place. Each block has a channel, and takes every gridDim.x-th round. In a
 * round each rank starts one piece on its way round the ring, so all links are busy at once. */
#include "covey_device.h"

extern "C" __global__ void ring_pipeline(covey_device_flow *flow, float *data, long long count)
{
    __shared__ covey_device_channel channel;
    bool ok = covey_device_channel_open(&channel, flow, blockIdx.x) == COVEY_DEVICE_OK;
    const int rank = covey_device_channel_rank(&channel), size = covey_device_channel_size(&channel);
    const int next = (rank + 1) % size, previous = (rank + size - 1) % size;
    const long long piece = covey_device_channel_slot_bytes(&channel) / sizeof(float);

    for (long long round = blockIdx.x; ok && round * size * piece < count; round += gridDim.x) {
        const auto start = [&](int step) {
            return min((round * size + (rank + 2 * size - step) % size) * piece, count);
        };
        const auto length = [&](int step) { return min(piece, count - start(step)); };
        /* A piece gathers its sum for size - 1 steps, and spreads it for as many more. */
        for (int step = 0; ok && step < 2 * (size - 1); step++) {
            covey_device_channel_send(&channel, next, data + start(step), length(step) * sizeof(float));
            float *arriving = data + start(step + 1);
            const covey_device_status status =
                step < size - 1
                    ? covey_device_channel_receive_reduce(&channel, previous, arriving, arriving, length(step + 1),
                                                          COVEY_DEVICE_FLOAT32, COVEY_DEVICE_SUM)
                    : covey_device_channel_receive(&channel, previous, arriving, length(step + 1) * sizeof(float));
            ok = status == COVEY_DEVICE_OK;
        }
    }
    covey_device_channel_close(&channel);
}
