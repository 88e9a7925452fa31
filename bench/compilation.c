#include "compilation.h"

#include <stdio.h>

#include "board.h"
#include "device.h"
#include "library_covey.h"
#include "report.h"

/* It meets its peers and reads their memory, as a collective does, so the linker has the usual work. The check launches
 * it with no window. */
static const char source[] =
    "#include <covey_device.h>\n"
    "__global__ void small(const void *handle, int *out)\n"
    "{\n"
    "    const covey_device_window *window = (const covey_device_window *)handle;\n"
    "    int sum = FIRST;\n"
    "    if (window) {\n"
    "        covey_device_comm *comm = covey_device_window_comm(window);\n"
    "        covey_device_barrier(comm, COVEY_DEVICE_WORLD, 0, COVEY_DEVICE_ACQUIRE, COVEY_DEVICE_BLOCK);\n"
    "        for (int peer = 0; peer < covey_device_size(comm); peer++) {\n"
    "            sum += *(const int *)covey_device_window_peer(window, peer, 0);\n"
    "        }\n"
    "    }\n"
    "    *out = sum;\n"
    "}\n";

/* Each number gives another kernel. */
static double time_kernel(int device, void *memory, int number, bool *right)
{
    char text[sizeof source + 32];
    snprintf(text, sizeof text, "#define FIRST %d\n%s", number, source);
    covey_kernel_config config = COVEY_KERNEL_CONFIG_INIT;
    config.name = "small";
    config.code = &(covey_code){.kind = COVEY_CODE_SOURCE, .bytes = text};
    config.code_count = 1;

    covey_kernel *kernel = NULL;
    double start = seconds_now();
    require_covey(covey_kernel_create(&config, &kernel));
    require_covey(covey_kernel_load(kernel, device));
    double seconds = seconds_now() - start;

    covey_launch_config launch = COVEY_LAUNCH_CONFIG_INIT;
    launch.stream = device_stream();
    launch.device = device;
    const covey_argument none = {COVEY_ARGUMENT_ARRAY, COVEY_TYPE_NONE, NULL, 0};
    const covey_argument arguments[] = {none, {COVEY_ARGUMENT_ARRAY, COVEY_INT32, memory, sizeof number}};
    require_covey(covey_kernel_launch(kernel, &launch, arguments, 2));
    device_synchronize();
    *right = device_matches(memory, sizeof number, &number, sizeof number) && *right;
    covey_kernel_free(kernel);
    return seconds;
}

void compilation_measure(int device, void *memory)
{
    bool right = true;
    double first = time_kernel(device, memory, 1, &right);
    double second = time_kernel(device, memory, 2, &right);
    report_begin("compilation");
    report_number("first_seconds", first);
    report_number("second_seconds", second);
    report_flag("correct", right);
    report_end();
}
