/* Calls the functions of the device ABI that report a wrong argument. The LTO-IR beside it was made from this file, and
 * neither may change. One thread, on one rank. */
#include "covey_device.h"

extern "C" __global__ void version_2(covey_device_comm *comm, int overflows)
{
    if (overflows) {
        covey_device_report_overflow(comm, 0, 12, 10);
    } else {
        covey_device_report_value(comm, 0, COVEY_DEVICE_EXPERT, 3, 70, 64);
    }
}
