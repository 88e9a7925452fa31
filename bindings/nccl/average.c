#include "average.h"

#define THREADS 256
#define MOST_BLOCKS 1024

static const char source[] =
    "template <class T> __device__ void divide_all(T *sums, unsigned long long count, int ranks)\n"
    "{\n"
    "    for (unsigned long long i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += gridDim.x * blockDim.x) {\n"
    "        sums[i] = (T)(sums[i] / ranks);\n"
    "    }\n"
    "}\n"
    "extern \"C\" __global__ void divide(void *sums, unsigned long long count, int ranks, int bytes, int is_signed)\n"
    "{\n"
    "    if (bytes == 1 && is_signed) {\n"
    "        divide_all((signed char *)sums, count, ranks);\n"
    "    } else if (bytes == 1) {\n"
    "        divide_all((unsigned char *)sums, count, ranks);\n"
    "    } else if (is_signed) {\n"
    "        divide_all((int *)sums, count, ranks);\n"
    "    } else {\n"
    "        divide_all((unsigned *)sums, count, ranks);\n"
    "    }\n"
    "}\n";

static bool has_output(const nccl_call *call)
{
    return call->count != 0 && (call->verb != NCCL_VERB_REDUCE || call->peer == call->comm->rank);
}

ncclResult_t nccl_average_prepare(const nccl_call *call)
{
    ncclComm_t comm = call->comm;
    if (comm->divider || !has_output(call)) {
        return ncclSuccess;
    }
    const covey_code code = {.kind = COVEY_CODE_SOURCE, .name = "ncclAvg", .bytes = source};
    covey_kernel_config config = COVEY_KERNEL_CONFIG_INIT;
    config.name = "divide";
    config.code = &code;
    config.code_count = 1;
    covey_kernel *kernel = NULL;
    NCCL_TRY(nccl_from_core(call->function, covey_kernel_create(&config, &kernel)));
    const ncclResult_t result = nccl_from_core(call->function, covey_kernel_load(kernel, comm->device));
    if (result != ncclSuccess) {
        covey_kernel_free(kernel);
        return result;
    }
    comm->divider = kernel;
    return ncclSuccess;
}

static ncclResult_t divide(const nccl_call *call)
{
    const uint64_t count = call->count;
    const int32_t ranks = call->comm->size;
    const int32_t bytes = (int32_t)covey_type_size(call->type);
    const int32_t is_signed = call->type == COVEY_INT8 || call->type == COVEY_INT32;
    const covey_argument arguments[] = {{COVEY_ARGUMENT_ARRAY, COVEY_TYPE_NONE, call->output, 0},
                                        {COVEY_ARGUMENT_SCALAR, COVEY_UINT64, &count, 0},
                                        {COVEY_ARGUMENT_SCALAR, COVEY_INT32, &ranks, 0},
                                        {COVEY_ARGUMENT_SCALAR, COVEY_INT32, &bytes, 0},
                                        {COVEY_ARGUMENT_SCALAR, COVEY_INT32, &is_signed, 0}};
    const uint64_t blocks = (count + THREADS - 1) / THREADS;
    covey_launch_config launch = COVEY_LAUNCH_CONFIG_INIT;
    launch.grid[0] = blocks < MOST_BLOCKS ? (uint32_t)blocks : MOST_BLOCKS;
    launch.block[0] = THREADS;
    launch.stream = call->options.stream;
    launch.device = call->comm->device;
    return nccl_from_core(call->function, covey_kernel_launch(call->comm->divider, &launch, arguments,
                                                              sizeof arguments / sizeof *arguments));
}

ncclResult_t nccl_average_finish(const nccl_call *calls, size_t count)
{
    for (const nccl_call *call = calls; call < calls + count; call++) {
        if (nccl_average_wraps(call) && has_output(call)) {
            NCCL_TRY(divide(call));
        }
    }
    return ncclSuccess;
}
