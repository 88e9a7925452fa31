/* The simulator runs kernels as users write them. */
#include "cuda/compiler.h"
#include "tests/simulator/check_gpu.h"

static const char kernels[] =
    "struct alignas(32) Wide { char tag; double value; };\n"
    "extern \"C\" __device__ float from_other_unit(float);\n"
    "namespace space {\n"
    "template <class T, int factor> __global__ void __launch_bounds__(factor * 32)\n"
    "reverse(char tag, T *__restrict__ out, const __grid_constant__ Wide wide, short bias = 0)\n"
    "{\n"
    "    extern __shared__ __align__(16) T cells[];\n"
    "    __shared__ int block;\n"
    "    const int threads = blockDim.x * blockDim.y * blockDim.z;\n"
    "    const int me = (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;\n"
    "    if (me == 0) block = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;\n"
    "    cells[me] = me * factor + 1000 * blockIdx.z;\n"
    "    __nanosleep(1);\n"
    "    __syncthreads();\n"
    "    assert(__isShared(cells) && __isShared(&block) && __isGlobal(out) && !__isGlobal(&me));\n"
    "    out[block * threads + me] = from_other_unit(threads - 1 - me) + tag + wide.value + bias;\n"
    "}\n"
    "}\n"
    "static __global__ void nothing() {}\n";

static const char other_unit[] = "extern __shared__ float same_cells[];\n"
                                 "extern \"C\" __device__ float from_other_unit(float at)\n"
                                 "{ return same_cells[(int)powf(at, 1.0f)] + floorf(expf(-at - 1)); }\n";

static const char *const expressions[] = {"space::reverse<float, 2>", "&nothing"};
static const covey_compiler *compiler;

static nvrtcProgram create(const char *source)
{
    nvrtcProgram program = NULL;
    CHECK_CUDA(compiler->nvrtcCreateProgram(&program, source, "mine.cu", 0, NULL, NULL));
    return program;
}

static void compile_into(nvJitLinkHandle linker, nvrtcProgram program)
{
    size_t size = 0;
    CHECK_CUDA(compiler->nvrtcCompileProgram(program, 0, NULL));
    CHECK_CUDA(compiler->nvrtcGetLTOIRSize(program, &size));
    char *ir = malloc(size);
    CHECK_CUDA(compiler->nvrtcGetLTOIR(program, ir));
    CHECK_CUDA(compiler->nvJitLinkAddData(linker, NVJITLINK_INPUT_LTOIR, ir, size, "unit"));
    free(ir);
}

static void build(CUfunction functions[2])
{
    nvrtcProgram programs[] = {create(kernels), create(other_unit)};
    nvJitLinkHandle linker = NULL;
    CHECK_CUDA(compiler->nvJitLinkCreate(&linker, 0, NULL));
    for (int i = 0; i < 2; i++) {
        CHECK_CUDA(compiler->nvrtcAddNameExpression(programs[0], expressions[i]));
    }
    compile_into(linker, programs[0]);
    compile_into(linker, programs[1]);
    size_t size = 0;
    CHECK_CUDA(compiler->nvJitLinkComplete(linker));
    CHECK_CUDA(compiler->nvJitLinkGetLinkedCubinSize(linker, &size));
    char *cubin = malloc(size);
    CHECK_CUDA(compiler->nvJitLinkGetLinkedCubin(linker, cubin));
    CUmodule module = NULL;
    CHECK_CUDA(covey_cuda.cuModuleLoadData(&module, cubin));
    for (int i = 0; i < 2; i++) {
        const char *name = NULL;
        CHECK_CUDA(compiler->nvrtcGetLoweredName(programs[0], expressions[i], &name));
        CHECK_CUDA(covey_cuda.cuModuleGetFunction(&functions[i], module, name));
    }
    free(cubin);
    compiler->nvJitLinkDestroy(&linker);
    compiler->nvrtcDestroyProgram(&programs[0]);
    compiler->nvrtcDestroyProgram(&programs[1]);
}

static void a_template_runs_in_three_dimensions_with_dynamic_shared_memory(CUfunction reverse)
{
    enum { THREADS = 5 * 3 * 3, BLOCKS = 2 * 3 * 4, SHARED = 100 << 10 };
    char tag = 3;
    short bias = 20;
    struct {
        _Alignas(32) char tag;
        double value;
    } wide = {0, 0.5};
    CUdeviceptr out = 0;
    CHECK_CUDA(covey_cuda.cuMemAlloc(&out, sizeof(float[BLOCKS][THREADS])));
    void *arguments[] = {&tag, &out, &wide, &bias};
    size_t offset = 0;
    size_t bytes = 0;
    CHECK_CUDA(covey_cuda.cuFuncGetParamInfo(reverse, 3, &offset, &bytes));
    CHECK(offset == 64 && bytes == 2);

    CHECK(covey_cuda.cuLaunchKernel(reverse, 1, 1, 1, 65, 1, 1, 512, NULL, arguments, NULL) != CUDA_SUCCESS);
    CHECK(covey_cuda.cuLaunchKernel(reverse, 2, 3, 4, 5, 3, 3, SHARED, NULL, arguments, NULL) != CUDA_SUCCESS);
    CHECK_CUDA(covey_cuda.cuFuncSetAttribute(reverse, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, SHARED));
    int resident = 0;
    CHECK_CUDA(covey_cuda.cuOccupancyMaxActiveBlocksPerMultiprocessor(&resident, reverse, THREADS, SHARED));
    CHECK_EQUAL(resident, 2);
    CHECK_CUDA(covey_cuda.cuLaunchKernel(reverse, 2, 3, 4, 5, 3, 3, SHARED, NULL, arguments, NULL));

    float got[BLOCKS][THREADS];
    CHECK_CUDA(covey_cuda.cuMemcpyAsync((CUdeviceptr)got, out, sizeof got, NULL));
    CHECK_CUDA(covey_cuda.cuCtxSynchronize());
    for (int block = 0; block < BLOCKS; block++) {
        for (int thread = 0; thread < THREADS; thread++) {
            const int cell = (THREADS - 1 - thread) * 2 + 1000 * (block / 6);
            CHECK(got[block][thread] == (float)cell + 23.5F);
        }
    }
    CHECK_CUDA(covey_cuda.cuMemFree(out));
}

static void a_compile_error_shows_its_line(void)
{
    nvrtcProgram program = create("__global__ void k(int a,\n int b)\n{\n    a = missing + b;\n}\n");
    CHECK_EQUAL(compiler->nvrtcCompileProgram(program, 0, NULL), NVRTC_ERROR_COMPILATION);
    size_t size = 0;
    CHECK_CUDA(compiler->nvrtcGetProgramLogSize(program, &size));
    char *log = malloc(size);
    CHECK_CUDA(compiler->nvrtcGetProgramLog(program, log));
    CHECK(strstr(log, "mine.cu(4): error") && strstr(log, "a = missing + b;"));
    free(log);
    compiler->nvrtcDestroyProgram(&program);
}

int main(void)
{
    check_timeout(60);
    check_gpu_select_simulator();
    CHECK_OK(covey_cuda_load());
    CUcontext context = NULL;
    CHECK_CUDA(covey_cuda.cuDevicePrimaryCtxRetain(&context, 0));
    CHECK_CUDA(covey_cuda.cuCtxPushCurrent(context));
    covey_settings settings;
    CHECK_OK(covey_settings_read(&settings));
    CHECK_OK(covey_compiler_find(&settings, 90, 13, &compiler));

    CUfunction functions[2];
    build(functions);
    a_template_runs_in_three_dimensions_with_dynamic_shared_memory(functions[0]);
    CHECK_CUDA(covey_cuda.cuLaunchKernel(functions[1], 1, 1, 1, 1, 1, 1, 0, NULL, NULL, NULL));
    CHECK_CUDA(covey_cuda.cuCtxSynchronize());
    a_compile_error_shows_its_line();
}
