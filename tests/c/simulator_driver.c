/* The GPU simulator itself: that it runs kernels as a GPU would, and refuses what CUDA refuses. */
#include <sys/resource.h>

#include "cuda/compiler.h"
#include "tests/simulator/check_gpu.h"

#define THREADS 512
#define BLOCKS 16
#define WORDS ((size_t)THREADS * BLOCKS)

typedef struct arguments {
    CUdeviceptr mine, other;
    uint64_t value;
} arguments;

static const char source[] =
    "#include \"covey_ptx.cuh\"\n"
    "typedef unsigned long long word;\n"
    "struct Arguments { word *mine, *other, value; };\n"
    "#define KERNEL(name) extern \"C\" __global__ void name(const __grid_constant__ Arguments a)\n"
    "#define INDEX (blockIdx.x * blockDim.x + threadIdx.x)\n"
    "KERNEL(cooperate) {\n"
    "    __shared__ word ring[512];\n"
    "    ring[threadIdx.x] = INDEX + a.value;\n"
    "    word odd = __syncthreads_count(threadIdx.x & 1);\n"
    "    if (threadIdx.x == 0) { atomicAdd(a.other, 1); while (load_acquire(a.other) < gridDim.x) {} }\n"
    "    __syncthreads();\n"
    "    word first = __shfl_sync(~0u, ring[(threadIdx.x + 1) % 512], 0);\n"
    "    __stcg(a.mine + INDEX, first + odd + __ballot_sync(~0u, threadIdx.x % 32 < 3));\n"
    "}\n"
    "KERNEL(forget_barrier) {\n"
    "    __shared__ word flag;\n"
    "    if (threadIdx.x == 0) flag = a.value;\n"
    "    if (flag != a.value) atomicAdd(a.mine, 1);\n"
    "}\n"
    "KERNEL(exchange) {\n"
    "    store_release(a.other + INDEX, a.value);\n"
    "    while (load_acquire(a.mine + INDEX) < a.value) {}\n"
    "}\n"
    "KERNEL(copy) { __stcs(a.mine + INDEX, __ldcs(a.other + INDEX) + a.value); }\n";

static covey_jit_image cubin;

static void compile(void)
{
    covey_settings settings;
    const covey_compiler *compiler = NULL;
    CHECK_OK(covey_settings_read(&settings));
    CHECK_OK(covey_compiler_find(&settings, 90, 13, &compiler));
    const char *name = "covey_ptx.cuh";
    const char *text = "#error replaced by the simulator's";
    nvrtcProgram program = NULL;
    covey_jit_image ir = {0};
    CHECK_CUDA(compiler->nvrtcCreateProgram(&program, source, "test.cu", 1, &text, &name));
    CHECK_CUDA(compiler->nvrtcCompileProgram(program, 0, NULL));
    CHECK_CUDA(compiler->nvrtcGetLTOIRSize(program, &ir.size));
    CHECK(ir.bytes = malloc(ir.size));
    CHECK_CUDA(compiler->nvrtcGetLTOIR(program, ir.bytes));
    CHECK_CUDA(compiler->nvrtcDestroyProgram(&program));
    const covey_compiler_step step = {.name = "test", .arch = 90, .output = COVEY_CODE_CUBIN};
    const covey_code input = {COVEY_CODE_LTO_IR, "test", ir.bytes, ir.size};
    CHECK_OK(covey_compiler_link(compiler, &step, &input, 1, NULL, &cubin));
    free(ir.bytes);
}

static CUfunction load(const char *name)
{
    CUmodule module = NULL;
    CUfunction function = NULL;
    CHECK_CUDA(covey_cuda.cuModuleLoadData(&module, cubin.bytes));
    CHECK_CUDA(covey_cuda.cuModuleGetFunction(&function, module, name));
    return function;
}

static void launch(CUfunction function, unsigned blocks, CUstream stream, arguments values)
{
    CHECK_CUDA(covey_cuda.cuLaunchKernel(function, blocks, 1, 1, THREADS, 1, 1, 0, stream, (void *[]){&values}, NULL));
}

static CUdeviceptr zeroed_words(size_t count)
{
    CUdeviceptr memory = 0;
    CHECK_CUDA(covey_cuda.cuMemAlloc(&memory, count * 8));
    CHECK_CUDA(user_cuda.cuMemsetD8(memory, 0, count * 8));
    CHECK_CUDA(covey_cuda.cuStreamSynchronize(NULL));
    return memory;
}

static uint64_t word_at(CUdeviceptr memory, size_t index)
{
    uint64_t word = 0;
    CHECK_CUDA(user_cuda.cuMemcpyDtoH(&word, memory + index * 8, sizeof word));
    return word;
}

static CUstream new_stream(unsigned flags)
{
    CUstream stream = NULL;
    CHECK_CUDA(covey_cuda.cuStreamCreate(&stream, flags));
    return stream;
}

static void blocks_run_together_with_shared_memory_of_their_own(void)
{
    check_gpu_open(0);
    const CUdeviceptr output = zeroed_words(WORDS);
    launch(load("cooperate"), BLOCKS, NULL, (arguments){output, zeroed_words(1), 1000});
    for (size_t i = 0; i < WORDS; i += 7) {
        CHECK_EQUAL(word_at(output, i), i / 32 * 32 + 1 + 1000 + THREADS / 2 + 7);
    }
}

static void a_missing_barrier_shows(void)
{
    check_gpu_open(0);
    const CUdeviceptr stale_reads = zeroed_words(1);
    launch(load("forget_barrier"), 64, NULL, (arguments){stale_reads, 0, 5});
    CHECK(word_at(stale_reads, 0) > 0);
}

static void exchange_with_other_process(int rank, int size, void *context)
{
    (void)size;
    struct {
        CUipcMemHandle handle;
        atomic_int step;
    } *ranks = context;
    const int rounds = 200;
    CHECK(setenv("CUDA_VISIBLE_DEVICES", rank ? "2" : "1", 1) == 0);
    check_gpu_open(0);
    const CUdeviceptr mine = zeroed_words(WORDS);
    CUdeviceptr other = 0;
    CHECK_CUDA(covey_cuda.cuIpcGetMemHandle(&ranks[rank].handle, mine));
    for (ranks[rank].step = 1; ranks[!rank].step < 1;) {
        check_sleep(0.001);
    }
    CHECK_CUDA(covey_cuda.cuIpcOpenMemHandle(&other, ranks[!rank].handle, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS));
    CUfunction exchange = load("exchange");
    for (int round = 1; round <= rounds; round++) {
        launch(exchange, round == 1 ? BLOCKS : 1, NULL, (arguments){mine, other, round});
    }
    CHECK_CUDA(covey_cuda.cuCtxSynchronize());
    simulator_counters counters;
    CHECK_CUDA(user_cuda.read_counters(0, &counters));
    CHECK_EQUAL(counters.launches, rounds);
    CHECK_EQUAL(counters.largest_grid, BLOCKS);
    CHECK_EQUAL(counters.peer_written, (BLOCKS + rounds - 1) * THREADS * 8);
    CHECK_EQUAL(counters.peer_read + counters.peer_polled, 0);
}

static void kernels_of_two_processes_wait_for_each_other(void)
{
    check_ranks(CHECK_PROCESSES, 2, exchange_with_other_process, check_shared(4096));
}

static CUdeviceptr map_for(int ordinal, CUmemGenericAllocationHandle handle, size_t bytes)
{
    CUdeviceptr memory = 0;
    const CUmemAccessDesc grant = {{CU_MEM_LOCATION_TYPE_DEVICE, ordinal}, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    CHECK_CUDA(covey_cuda.cuMemAddressReserve(&memory, bytes, 0, 0, 0));
    CHECK_CUDA(covey_cuda.cuMemMap(memory, bytes, 0, handle, 0));
    CHECK_CUDA(covey_cuda.cuMemRelease(handle));
    CHECK_CUDA(covey_cuda.cuMemSetAccess(memory, bytes, &grant, 1));
    return memory;
}

static void exported_memory_keeps_its_owner(void)
{
    const size_t bytes = 2 << 20;
    const CUmemAllocationHandleType type = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
    const CUmemAllocationProp properties = {
        CU_MEM_ALLOCATION_TYPE_PINNED, type, {CU_MEM_LOCATION_TYPE_DEVICE, 1}, NULL, {0}};
    CUmemGenericAllocationHandle handle = 0;
    int descriptor = -1;
    check_gpu_open(1);
    CHECK_CUDA(covey_cuda.cuMemCreate(&handle, bytes, &properties, 0));
    CHECK_CUDA(covey_cuda.cuMemExportToShareableHandle(&descriptor, handle, type, 0));
    CHECK_CUDA(user_cuda.cuMemsetD8(map_for(1, handle, bytes), 1, bytes));
    CHECK_CUDA(covey_cuda.cuCtxSynchronize());

    check_gpu_open(0);
    CHECK_CUDA(covey_cuda.cuMemImportFromShareableHandle(&handle, (void *)(intptr_t)descriptor, type));
    const CUdeviceptr output = zeroed_words(WORDS);
    launch(load("copy"), BLOCKS, NULL, (arguments){output, map_for(0, handle, bytes), 1});
    CHECK_EQUAL(word_at(output, WORDS - 1), 0x0101010101010102);
    simulator_counters counters;
    CHECK_CUDA(user_cuda.read_counters(0, &counters));
    CHECK_EQUAL(counters.peer_read, WORDS * 8);
    CHECK_EQUAL(counters.host_written, 8);
}

static void a_graph_replays_its_branches_side_by_side(void)
{
    check_gpu_open(0);
    CUstream origin = new_stream(CU_STREAM_DEFAULT);
    CUstream branch = new_stream(CU_STREAM_NON_BLOCKING);
    const CUdeviceptr flag = zeroed_words(1);
    const CUdeviceptr sums = zeroed_words(THREADS);
    CUfunction copy = load("copy");
    CUevent event = NULL;
    CUgraph graph = NULL;
    CUgraphExec executable = NULL;
    CHECK_CUDA(covey_cuda.cuEventCreate(&event, CU_EVENT_DISABLE_TIMING));

    CHECK_CUDA(user_cuda.cuStreamBeginCapture(origin, CU_STREAM_CAPTURE_MODE_GLOBAL));
    CHECK_CUDA(covey_cuda.cuEventRecord(event, origin));
    CHECK_CUDA(covey_cuda.cuStreamWaitEvent(branch, event, 0));
    CHECK_CUDA(covey_cuda.cuStreamWaitValue64(origin, flag, 1, CU_STREAM_WAIT_VALUE_EQ));
    CHECK_CUDA(covey_cuda.cuStreamWriteValue64(branch, flag, 1, 0));
    CHECK_CUDA(covey_cuda.cuEventRecord(event, branch));
    CHECK_CUDA(covey_cuda.cuStreamWaitEvent(origin, event, 0));
    CHECK_CUDA(covey_cuda.cuStreamWriteValue64(origin, flag, 0, 0));
    launch(copy, 1, origin, (arguments){sums, sums, 3});
    CHECK_CUDA(user_cuda.cuStreamEndCapture(origin, &graph));
    CHECK_EQUAL(word_at(sums, 9), 0);

    CHECK_CUDA(user_cuda.cuGraphInstantiateWithFlags(&executable, graph, 0));
    CHECK_CUDA(user_cuda.cuGraphDestroy(graph));
    for (int i = 0; i < 10; i++) {
        CHECK_CUDA(user_cuda.cuGraphLaunch(executable, origin));
    }
    CHECK_CUDA(user_cuda.cuGraphExecDestroy(executable));
    CHECK_EQUAL(word_at(sums, 9), 30);
}

static void a_capture_refuses_what_cuda_refuses(void)
{
    enum { invalidated = 901, unjoined = 904 };
    check_gpu_open(0);
    CUstream stream = new_stream(CU_STREAM_DEFAULT);
    CUstream branch = new_stream(CU_STREAM_NON_BLOCKING);
    CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;
    CUdeviceptr memory = 0;
    CUgraph graph = NULL;
    CHECK_CUDA(user_cuda.cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
    CHECK_CUDA(covey_cuda.cuThreadExchangeStreamCaptureMode(&mode));
    CHECK_CUDA(covey_cuda.cuMemAlloc(&memory, 8));
    CHECK_CUDA(covey_cuda.cuThreadExchangeStreamCaptureMode(&mode));
    CHECK_EQUAL(covey_cuda.cuMemFree(memory), CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
    CHECK_EQUAL(user_cuda.cuMemsetD8(memory, 0, 8), CUDA_ERROR_STREAM_CAPTURE_IMPLICIT);
    CHECK_EQUAL(user_cuda.cuStreamEndCapture(stream, &graph), invalidated);

    CUevent event = NULL;
    CHECK_CUDA(covey_cuda.cuEventCreate(&event, 0));
    CHECK_CUDA(user_cuda.cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
    CHECK_CUDA(covey_cuda.cuEventRecord(event, stream));
    CHECK_CUDA(covey_cuda.cuStreamWaitEvent(branch, event, 0));
    CHECK_CUDA(covey_cuda.cuMemsetD8Async(memory, 0, 8, branch));
    CHECK_EQUAL(user_cuda.cuStreamEndCapture(stream, &graph), unjoined);

    CHECK_CUDA(user_cuda.cuCtxSetCurrent(NULL));
    CHECK_EQUAL(covey_cuda.cuMemAlloc(&memory, 8), CUDA_ERROR_INVALID_CONTEXT);
}

static void *set_later(void *word)
{
    check_sleep(0.05);
    atomic_store((atomic_uint *)word, 1);
    return NULL;
}

static void freeing_waits_for_a_waiting_stream(void)
{
    check_gpu_open(0);
    const CUdeviceptr memory = zeroed_words(1);
    atomic_uint *word = NULL;
    pthread_t thread;
    CHECK_CUDA(covey_cuda.cuMemHostAlloc((void **)&word, sizeof *word, 0));
    *word = 0;
    CUstream stream = new_stream(CU_STREAM_NON_BLOCKING);
    CHECK_CUDA(covey_cuda.cuStreamWaitValue32(stream, (CUdeviceptr)word, 1, CU_STREAM_WAIT_VALUE_GEQ));
    CHECK_EQUAL(covey_cuda.cuStreamQuery(stream), CUDA_ERROR_NOT_READY);
    CHECK_EQUAL(pthread_create(&thread, NULL, set_later, word), 0);
    CHECK_CUDA(covey_cuda.cuMemFree(memory));
    CHECK_EQUAL(*word, 1);
    CHECK_EQUAL(pthread_join(thread, NULL), 0);
}

static void expect_fault(int source_ordinal, size_t offset, const char *complaint)
{
    int ends[2];
    CHECK(pipe(ends) == 0);
    const pid_t child = check_fork();
    if (child == 0) {
        CHECK(setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0}) == 0 && dup2(ends[1], STDERR_FILENO) >= 0);
        check_gpu_open(source_ordinal);
        const CUdeviceptr input = zeroed_words(THREADS);
        check_gpu_open(0);
        launch(load("copy"), 1, NULL, (arguments){zeroed_words(THREADS), input + offset, 0});
        _exit((int)covey_cuda.cuCtxSynchronize());
    }
    int status = 0;
    char text[512] = "";
    CHECK(waitpid(child, &status, 0) == child && WIFSIGNALED(status) && WTERMSIG(status) == SIGABRT);
    CHECK(close(ends[1]) == 0 && read(ends[0], text, sizeof text - 1) > 0 && close(ends[0]) == 0);
    CHECK_CONTAINS(text, complaint);
}

static void a_bad_access_aborts(void)
{
    expect_fault(0, 4, "misaligned");
    expect_fault(0, 8, "outside every allocation");
    expect_fault(1, 0, "not given access");
}

static void run_test(int rank, int size, void *test)
{
    (void)rank;
    (void)size;
    (*(void (**)(void))test)();
}

/* Each test gets a process, and so a driver, of its own. */
#define RUN_ALONE(test) (puts(#test), check_ranks(CHECK_PROCESSES, 1, run_test, (void *)&(void (*)(void)){test}))

int main(void)
{
    check_timeout(120);
    check_gpu_select_simulator();
    CHECK(setenv("SIMULATOR_GPUS", "3", 1) == 0 && setenv("SIMULATOR_PEER_ACCESS", "1", 1) == 0);
    CHECK(setenv("SIMULATOR_VMM", "1", 1) == 0);
    compile();
    RUN_ALONE(blocks_run_together_with_shared_memory_of_their_own);
    RUN_ALONE(a_missing_barrier_shows);
    RUN_ALONE(kernels_of_two_processes_wait_for_each_other);
    RUN_ALONE(exported_memory_keeps_its_owner);
    RUN_ALONE(a_graph_replays_its_branches_side_by_side);
    RUN_ALONE(a_capture_refuses_what_cuda_refuses);
    RUN_ALONE(freeing_waits_for_a_waiting_stream);
    RUN_ALONE(a_bad_access_aborts);
    free(cubin.bytes);
}
