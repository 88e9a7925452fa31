#include "device.h"

#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include "cuda_api.h"
#include "loader.h"
#include "report.h"

#define CONSTANT(name, value) name = (value),
enum { BENCH_CUDA_CONSTANTS(CONSTANT) };

#define PAGE_BYTES 4096
#define POISON 0xff /* NaN in every float type, and beyond the patterns' values in every other */
#define SELF_TEST_BYTES ((size_t)1 << 20)

static struct {
    BENCH_CUDA_FUNCTIONS(LOADER_FIELD)
} cuda;

static struct {
    CUdevice device;
    CUstream stream; /* NULL on the host */
    CUgraph graph;
    CUgraphExec executable;
    CUfunction differ; /* NULL if the driver cannot compile PTX; results are then compared on the host */
    void *flag;
} gpu;

/* Sets *flag if left[i] != right[i] for any i below bytes. */
static const char differ_ptx[] = ".version 6.3\n"
                                 ".target sm_75\n"
                                 ".address_size 64\n"
                                 ".visible .entry differ(.param .u64 left, .param .u64 right, .param .u64 bytes,\n"
                                 "                       .param .u64 flag)\n"
                                 "{\n"
                                 "    .reg .pred %test;\n"
                                 "    .reg .u32 %block, %blocks, %thread, %threads, %one, %other;\n"
                                 "    .reg .u64 %left, %right, %bytes, %flag, %at, %step, %address;\n"
                                 "    ld.param.u64 %left, [left];\n"
                                 "    ld.param.u64 %right, [right];\n"
                                 "    ld.param.u64 %bytes, [bytes];\n"
                                 "    ld.param.u64 %flag, [flag];\n"
                                 "    mov.u32 %block, %ctaid.x;\n"
                                 "    mov.u32 %blocks, %nctaid.x;\n"
                                 "    mov.u32 %thread, %tid.x;\n"
                                 "    mov.u32 %threads, %ntid.x;\n"
                                 "    cvt.u64.u32 %at, %thread;\n"
                                 "    mad.wide.u32 %at, %block, %threads, %at;\n"
                                 "    mul.wide.u32 %step, %blocks, %threads;\n"
                                 "next:\n"
                                 "    setp.ge.u64 %test, %at, %bytes;\n"
                                 "    @%test ret;\n"
                                 "    add.u64 %address, %left, %at;\n"
                                 "    ld.u8 %one, [%address];\n"
                                 "    add.u64 %address, %right, %at;\n"
                                 "    ld.u8 %other, [%address];\n"
                                 "    add.u64 %at, %at, %step;\n"
                                 "    setp.eq.u32 %test, %one, %other;\n"
                                 "    @%test bra next;\n"
                                 "    st.u32 [%flag], 1;\n"
                                 "    ret;\n"
                                 "}\n";

static void check(CUresult result, const char *function)
{
    if (result != 0) {
        const char *text = NULL;
        cuda.cuGetErrorString(result, &text);
        fail("%s failed with CUDA error %u: %s", function, result, text ? text : "unknown");
    }
}

#define CUDA(function, ...) check(cuda.function(__VA_ARGS__), #function)

static CUdeviceptr address_of(const void *memory)
{
    return (uintptr_t)memory;
}

static size_t smaller(size_t one, size_t other)
{
    return one < other ? one : other;
}

static void download(void *to, const void *from, size_t bytes)
{
    CUDA(cuMemcpyDtoHAsync_v2, to, address_of(from), bytes, gpu.stream);
    device_synchronize();
}

static bool differs_on_gpu(const void *left, const void *right, size_t bytes)
{
    uint32_t flag = 0;
    void *arguments[] = {(void *)&left, (void *)&right, &bytes, (void *)&gpu.flag};
    CUDA(cuMemsetD8Async, address_of(gpu.flag), 0, sizeof flag, gpu.stream);
    CUDA(cuLaunchKernel, gpu.differ, 1024, 1, 1, 256, 1, 1, 0, gpu.stream, arguments, NULL);
    download(&flag, gpu.flag, sizeof flag);
    return flag != 0;
}

/* The kernel vouches for every large result, so it must first find a planted difference. */
static void load_differ(void)
{
    CUmodule module = NULL;
    if (cuda.cuModuleLoadData(&module, differ_ptx) != 0 ||
        cuda.cuModuleGetFunction(&gpu.differ, module, "differ") != 0) {
        gpu.differ = NULL;
        return;
    }
    gpu.flag = device_allocate(sizeof(uint32_t));
    char *sample = device_allocate(SELF_TEST_BYTES);
    device_poison(sample + SELF_TEST_BYTES - 1, 1);
    if (differs_on_gpu(sample, sample + 1, SELF_TEST_BYTES - 2) ||
        !differs_on_gpu(sample, sample + 1, SELF_TEST_BYTES - 1)) {
        fail("the kernel that checks results failed its own test");
    }
    device_free(sample);
}

static void load_driver(int ordinal)
{
    void *library = loader_open("libcuda.so.1");
#define BIND(result, name, parameters) loader_bind(library, #name, (void *)&cuda.name);
    BENCH_CUDA_FUNCTIONS(BIND)
    CUDA(cuInit, 0);
    CUDA(cuDeviceGet, &gpu.device, ordinal);
}

const char *device_gpu_name(int ordinal)
{
    static char name[256];
    load_driver(ordinal);
    CUDA(cuDeviceGetName, name, sizeof name, gpu.device);
    return name;
}

void device_open_gpu(int ordinal)
{
    CUcontext context = NULL;
    load_driver(ordinal);
    CUDA(cuDevicePrimaryCtxRetain, &context, gpu.device);
    CUDA(cuCtxSetCurrent, context);
    CUDA(cuStreamCreate, &gpu.stream, CU_STREAM_NON_BLOCKING);
    load_differ();
}

bool device_uses_mps(void)
{
    int enabled = 0;
    return gpu.stream && cuda.cuDeviceGetAttribute(&enabled, CU_DEVICE_ATTRIBUTE_MPS_ENABLED, gpu.device) == 0 &&
           enabled;
}

void *device_stream(void)
{
    return gpu.stream;
}

size_t device_free_bytes(void)
{
    size_t free_bytes = 0;
    size_t total_bytes = 0;
    if (gpu.stream) {
        CUDA(cuMemGetInfo_v2, &free_bytes, &total_bytes);
    }
    return free_bytes;
}

static void *allocate_on_host(size_t bytes)
{
    void *memory = NULL;
    if (posix_memalign(&memory, PAGE_BYTES, bytes) != 0) {
        fail("cannot allocate %zu bytes of host memory; choose smaller sizes", bytes);
    }
    return memory;
}

void *device_allocate(size_t bytes)
{
    if (!gpu.stream) {
        return allocate_on_host(bytes);
    }
    CUdeviceptr memory = 0;
    CUDA(cuMemAlloc_v2, &memory, bytes);
    CUDA(cuMemsetD8Async, memory, 0, bytes, gpu.stream);
    device_synchronize();
    return (void *)(uintptr_t)memory; /* NOLINT(performance-no-int-to-ptr) */
}

void device_free(void *memory)
{
    if (gpu.stream) {
        CUDA(cuMemFree_v2, address_of(memory));
    } else {
        free(memory);
    }
}

void device_synchronize(void)
{
    if (gpu.stream) {
        CUDA(cuStreamSynchronize, gpu.stream);
    }
}

void device_copy(void *to, const void *from, size_t bytes)
{
    if (gpu.stream) {
        CUDA(cuMemcpyAsync, address_of(to), address_of(from), bytes, gpu.stream);
    } else {
        memcpy(to, from, bytes);
    }
}

void device_poison(void *memory, size_t bytes)
{
    if (gpu.stream) {
        CUDA(cuMemsetD8Async, address_of(memory), POISON, bytes, gpu.stream);
    } else {
        memset(memory, POISON, bytes);
    }
}

void device_fill(void *memory, size_t bytes, const void *pattern, size_t period)
{
    char *start = memory;
    if (!gpu.stream) {
        for (size_t at = 0; at < bytes; at += period) {
            memcpy(start + at, pattern, smaller(period, bytes - at));
        }
        return;
    }
    CUDA(cuMemcpyHtoDAsync_v2, address_of(start), pattern, smaller(period, bytes), gpu.stream);
    for (size_t at = period; at < bytes; at *= 2) {
        device_copy(start + at, start, smaller(at, bytes - at));
    }
    device_synchronize();
}

static bool matches_on_host(const char *memory, size_t bytes, const void *pattern, size_t period)
{
    for (size_t at = 0; at < bytes; at += period) {
        if (memcmp(memory + at, pattern, smaller(period, bytes - at)) != 0) {
            return false;
        }
    }
    return true;
}

bool device_matches(const void *memory, size_t bytes, const void *pattern, size_t period)
{
    if (!gpu.stream) {
        return matches_on_host(memory, bytes, pattern, period);
    }
    /* If the first period is right, and every byte equals the one a period later, then all are right. */
    size_t head = gpu.differ ? smaller(period, bytes) : bytes;
    char *copy = allocate_on_host(head);
    download(copy, memory, head);
    bool matches = matches_on_host(copy, head, pattern, period);
    free(copy);
    return matches && (head == bytes || !differs_on_gpu(memory, (const char *)memory + period, bytes - period));
}

void device_capture_begin(void)
{
    CUDA(cuStreamBeginCapture_v2, gpu.stream, CU_STREAM_CAPTURE_MODE_THREAD_LOCAL);
}

void device_capture_end(void)
{
    CUDA(cuStreamEndCapture, gpu.stream, &gpu.graph);
    CUDA(cuGraphInstantiateWithFlags, &gpu.executable, gpu.graph, 0);
}

void device_graph_launch(void)
{
    CUDA(cuGraphLaunch, gpu.executable, gpu.stream);
}

void device_graph_free(void)
{
    CUDA(cuGraphExecDestroy, gpu.executable);
    CUDA(cuGraphDestroy, gpu.graph);
}
