#include "one_shot.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "device.h"
#include "library_covey.h"
#include "report.h"

#define MOST_THREADS 256
#define FLOATS_A_THREAD 4
#define MOST_BYTES (64 << 10)

static covey_kernel *kernels[2]; /* linked, inlined */
static covey_flow *flow;         /* made for `flow_count` floats, as `launch` is */
static size_t flow_count;
static covey_launch_config launch = COVEY_LAUNCH_CONFIG_INIT;

static covey_kernel *create_kernel(const char *path, uint64_t flags)
{
    char *text = NULL;
    size_t capacity = 0;
    FILE *file = fopen(path, "re");
    if (!file || getdelim(&text, &capacity, '\0', file) < 0) {
        fail("cannot read %s: %s", path, file ? "it is empty" : strerror(errno));
    }
    fclose(file);
    covey_kernel_config config = COVEY_KERNEL_CONFIG_INIT;
    config.name = "one_shot";
    config.code = &(covey_code){.kind = COVEY_CODE_SOURCE, .name = "one_shot.cu", .bytes = text};
    config.code_count = 1;
    config.flags = flags;
    covey_kernel *kernel = NULL;
    require_covey(covey_kernel_create(&config, &kernel));
    free(text);
    return kernel;
}

const char *one_shot_prepare(const job *job, const call *call)
{
    if (!job->one_shot_path) {
        return "--one-shot gave no source";
    }
    if (call->type != COVEY_FLOAT32 || call->count * sizeof(float) > MOST_BYTES) {
        return "the example is for up to 64 KiB of float32";
    }
    bool inlined = call->variant == ONE_SHOT_INLINED;
    if (!kernels[inlined]) {
        kernels[inlined] = create_kernel(job->one_shot_path, inlined ? COVEY_BUILD_INLINE : 0);
        require_covey(covey_kernel_load(kernels[inlined], job->device));
    }
    return NULL;
}

static void fit_flow(covey_comm *comm, size_t count)
{
    uint32_t threads = (uint32_t)((count + FLOATS_A_THREAD - 1) / FLOATS_A_THREAD);
    launch.block[0] = threads < MOST_THREADS ? (threads + 31) / 32 * 32 : MOST_THREADS;
    launch.grid[0] = (threads + launch.block[0] - 1) / launch.block[0];
    launch.stream = device_stream();
    launch.flags = COVEY_LAUNCH_EARLY;
    if (flow) {
        require_covey(covey_flow_free(flow));
    }
    covey_flow_config config = COVEY_FLOW_CONFIG_INIT;
    config.protocol = COVEY_FLOW_LINE16;
    config.channels = (int32_t)launch.grid[0];
    config.slot_bytes = launch.block[0] * FLOATS_A_THREAD * sizeof(float);
    require_covey(covey_flow_create(comm, &config, &flow));
    flow_count = count;
}

covey_status one_shot_launch(covey_comm *comm, const call *call)
{
    if (call->count != flow_count) {
        fit_flow(comm, call->count);
    }
    const int32_t count = (int32_t)call->count;
    const covey_argument arguments[] = {{COVEY_ARGUMENT_FLOW, COVEY_TYPE_NONE, flow, 0},
                                        {COVEY_ARGUMENT_ARRAY, COVEY_FLOAT32, call->input, 0},
                                        {COVEY_ARGUMENT_ARRAY, COVEY_FLOAT32, call->output, 0},
                                        {COVEY_ARGUMENT_SCALAR, COVEY_INT32, &count, 0}};
    return covey_kernel_launch(kernels[call->variant == ONE_SHOT_INLINED], &launch, arguments, 4);
}
