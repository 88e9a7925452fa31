/* An all-reduce in one hop, for small arrays: each thread sends four floats to every peer, and adds up what it gets, in
 * rank order. Launch a thread for each four floats, on a flow with a channel for each block. */
#include "covey_device.h"

extern "C" __global__ void one_shot(covey_device_flow *flow, const float *input, float *output, int count)
{
    __shared__ covey_device_channel channel;
    const int first = 4 * (blockIdx.x * blockDim.x + threadIdx.x);
    covey_device_follow_stream();

    covey_device_packet own;
    for (int i = 0; i < 4; i++) {
        own.words[i] = first + i < count ? __float_as_uint(input[first + i]) : 0;
    }
    covey_device_channel_open(&channel, flow, blockIdx.x);
    covey_device_channel_broadcast_packet(&channel, &own);

    float sums[4] = {-0.0f, -0.0f, -0.0f, -0.0f};
    const int size = covey_device_channel_size(&channel);
    for (int peer = 0; peer < size; peer += 4) {
        covey_device_packet packets[4] = {own, own, own, own};
        covey_device_channel_gather_packets(&channel, peer, 4, packets); /* NaN if the communicator has failed */
        for (int j = 0; j < 4; j++) {
            for (int i = 0; i < 4; i++) {
                sums[i] += peer + j < size ? __uint_as_float(packets[j].words[i]) : -0.0f;
            }
        }
    }
    for (int i = 0; i < 4 && first + i < count; i++) {
        output[first + i] = sums[i];
    }
    covey_device_channel_close(&channel);
}
