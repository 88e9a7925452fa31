/* Calls the functions of the device ABI that echo a packet and admit the next kernel. The LTO-IR beside it was made
 * from this file, and neither may change. One thread, on each of two ranks. */
#include "covey_device.h"

extern "C" __global__ void version_3(covey_device_launch launch, unsigned *result)
{
    __shared__ covey_device_call call;
    if (covey_device_call_begin(&call, &launch, 0) == COVEY_DEVICE_OK) {
        const unsigned rank = covey_device_call_rank(&call);
        covey_device_packet packet = {{rank, rank + 10, rank + 20, rank + 30}}, seen;
        covey_device_packet_echo(&call, 1 - rank, 5, packet);
        for (unsigned polls = 0; !covey_device_packet_poll(&call, 1 - rank, 5, &seen) &&
                                 covey_device_call_keep_waiting(&call, &polls) == COVEY_DEVICE_OK;) {
        }
        covey_device_await_greetings(&call, 0);
        covey_device_admit_follower();
        for (int word = 0; word < 4; word++) {
            result[word] = seen.words[word];
        }
    }
    covey_device_call_leave(&call);
    covey_device_call_end(&call, 0);
}
