/* The kernel that the tests of launching share, so that it is compiled once. */
#ifndef COVEY_TESTS_API_KERNEL_CHECK_H
#define COVEY_TESTS_API_KERNEL_CHECK_H

#include "check.h"

static const char counting_source[] =
    "#include <covey_device.h>\n"
    "extern \"C\" __global__ void count(covey_device_comm *comm, unsigned *total, unsigned char step, bool meets)\n"
    "{\n"
    "    if (!meets || !covey_device_barrier(comm, COVEY_DEVICE_WORLD, 0, COVEY_DEVICE_RELAXED, COVEY_DEVICE_THREAD))\n"
    "        atomicAdd(total, step * (covey_device_rank(comm) + 1u));\n"
    "}\n";

static inline covey_kernel *make_counting_kernel(void)
{
    const covey_code code = {.kind = COVEY_CODE_SOURCE, .bytes = counting_source};
    covey_kernel_config config = COVEY_KERNEL_CONFIG_INIT;
    config.name = "count";
    config.code = &code;
    config.code_count = 1;
    covey_kernel *kernel = NULL;
    CHECK_OK(covey_kernel_create(&config, &kernel));
    return kernel;
}

#endif
