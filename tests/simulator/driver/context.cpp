/* Initialisation, errors, devices and contexts. */
#include <cstdarg>
#include <pthread.h>
#include <unistd.h>

#include "state.h"

using namespace simulator;

State *simulator::state = new State;
thread_local bool simulator::in_host_function;

namespace
{

std::atomic<bool> initialised;
std::atomic<bool> forked;

/* Plain data, so that it still works while a thread or the process exits. */
constexpr int max_depth = 64;
thread_local Context *context_stack[max_depth];
thread_local int depth;

int parse_device(const std::string &word)
{
    for (int gpu = 0; gpu < state->machine.gpus; gpu++) {
        if (word == std::to_string(gpu) || (word.size() > 5 && uuid_text(gpu).rfind(word, 0) == 0)) {
            return gpu;
        }
    }
    return -1;
}

void add_gpu(int index)
{
    Gpu &gpu = state->gpus.emplace_back();
    gpu.index = index;
    gpu.ordinal = static_cast<int>(state->gpus.size()) - 1;
    gpu.primary = new Context;
    gpu.primary->gpu = &gpu;
    state->contexts.insert(gpu.primary);
}

void find_gpus()
{
    state->machine = Machine();
    const char *visible = getenv("CUDA_VISIBLE_DEVICES");
    for (int index = 0; !visible && index < state->machine.gpus; index++) {
        add_gpu(index);
    }
    /* As in CUDA, the list ends at the first entry that names no GPU. */
    while (visible && *visible) {
        size_t length = strcspn(visible, ",");
        int index = parse_device(std::string(visible, length));
        if (index < 0 || ordinal_of(index) >= 0) {
            return;
        }
        add_gpu(index);
        visible += length + (visible[length] == ',');
    }
}

Context &context_of(CUcontext handle)
{
    auto *context = reinterpret_cast<Context *>(handle);
    require(state->contexts.count(context), INVALID_CONTEXT);
    return *context;
}

void push(Context &context)
{
    require(depth < max_depth, OUT_OF_MEMORY);
    context_stack[depth++] = &context;
}

void activate(Context &context)
{
    if (!context.active) {
        context.legacy = open_stream(context, true);
        context.active = true;
    }
}

void deactivate(Context &context)
{
    std::vector<std::shared_ptr<Stream>> streams;
    for (auto &[handle, stream] : state->streams) {
        if (stream->context == &context) {
            streams.push_back(stream);
        }
    }
    context.active = false;
    context.legacy = nullptr;
    context.peers.clear();
    for (Context *other : state->contexts) {
        other->peers.erase(&context);
    }
    free_regions(context);
    for (auto &stream : streams) {
        close_stream(stream);
    }
}

int attribute_of(int attribute)
{
    switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Z:
        return 64;
    case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X:
        return INT32_MAX;
    case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Y:
    case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Z:
        return UINT16_MAX;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK:
        return shared_bytes_per_block;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN:
        return most_shared_bytes_per_block;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR:
        return shared_bytes_per_multiprocessor;
    case CU_DEVICE_ATTRIBUTE_MAX_BLOCKS_PER_MULTIPROCESSOR:
        return blocks_per_multiprocessor;
    case CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_X:
    case CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Y:
    case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK:
    case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR:
        return threads_per_multiprocessor;
    case 10: /* threads in a warp */
        return 32;
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT:
        return multiprocessors;
    case CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE:
        return 1 << 20;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR:
        return static_cast<int>(planted("major", 0, 9));
    case CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED:
        return static_cast<int>(planted("dma_buf", 0, 0));
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR:
        return 0;
    case CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED:
    case CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED:
    case CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_FABRIC_SUPPORTED:
        return state->machine.virtual_memory;
    case 41:  /* unified addressing */
    case 115: /* memory pools */
    case CU_DEVICE_ATTRIBUTE_CAN_USE_64_BIT_STREAM_MEM_OPS:
        return 1;
    case CU_DEVICE_ATTRIBUTE_PCI_DOMAIN_ID:
    case CU_DEVICE_ATTRIBUTE_PCI_DEVICE_ID:
        return 0;
    case CU_DEVICE_ATTRIBUTE_MEM_SYNC_DOMAIN_COUNT:
        return 4;
    case CU_DEVICE_ATTRIBUTE_MULTICAST_SUPPORTED:
        return state->machine.multicast;
    case CU_DEVICE_ATTRIBUTE_MPS_ENABLED:
        return state->machine.mps;
    default:
        throw INVALID_VALUE;
    }
}

} // namespace

CUresult simulator::admit()
{
    if (!initialised) {
        return CUDA_ERROR_NOT_INITIALIZED;
    }
    return in_host_function ? static_cast<CUresult>(NOT_PERMITTED) : CUDA_SUCCESS;
}

Context &simulator::current_context()
{
    require(depth > 0, INVALID_CONTEXT);
    require(context_stack[depth - 1]->active, CONTEXT_IS_DESTROYED);
    return *context_stack[depth - 1];
}

Gpu &simulator::gpu_of(int ordinal)
{
    require(ordinal >= 0 && static_cast<size_t>(ordinal) < state->gpus.size(), INVALID_DEVICE);
    return state->gpus[ordinal];
}

int simulator::ordinal_of(int gpu_index)
{
    for (const Gpu &gpu : state->gpus) {
        if (gpu.index == gpu_index) {
            return gpu.ordinal;
        }
    }
    return -1;
}

bool simulator::can_reach(int gpu_index, int other_index)
{
    return gpu_index == other_index || state->machine.peer_access;
}

uint64_t simulator::now_nanoseconds()
{
    return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
}

void simulator::fault(const char *format, ...)
{
    char text[512];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    dprintf(STDERR_FILENO, "GPU simulator: %s\n", text);
    abort();
}

API cuInit(unsigned flags)
{
    if (forked || flags) {
        return forked ? CUDA_ERROR_NOT_INITIALIZED : CUDA_ERROR_INVALID_VALUE;
    }
    if (const int result = planted_start("cuda")) {
        return static_cast<CUresult>(result);
    }
    std::lock_guard<std::mutex> guard(state->mutex);
    if (initialised) {
        return CUDA_SUCCESS;
    }
    find_gpus();
    if (state->gpus.empty()) {
        return CUDA_ERROR_NO_DEVICE;
    }
    /* As with CUDA, a child of an initialised process can never use the driver. */
    pthread_atfork(nullptr, nullptr, [] {
        forked = true;
        initialised = false;
    });
    initialised = true;
    return CUDA_SUCCESS;
}

API cuDriverGetVersion(int *version)
{
    *version = static_cast<int>(planted("cuda_version", 0, 13000));
    return CUDA_SUCCESS;
}

API cuGetErrorName(CUresult result, const char **name)
{
#define SIMULATOR_NAME(error, code) \
    {                               \
        code, "CUDA_ERROR_" #error  \
    }                               \
    ,
    static const std::pair<int, const char *> names[] = {{0, "CUDA_SUCCESS"}, SIMULATOR_ERRORS(SIMULATOR_NAME)};
    *name = nullptr;
    for (auto [code, text] : names) {
        if (code == result) {
            *name = text;
        }
    }
    return *name ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

API cuGetErrorString(CUresult result, const char **text)
{
    return cuGetErrorName(result, text);
}

API cuDeviceGet(CUdevice *device, int ordinal)
{
    return enter([&] { *device = gpu_of(ordinal).ordinal; });
}

API cuDeviceGetCount(int *count)
{
    return enter([&] { *count = static_cast<int>(state->gpus.size()); });
}

API cuDeviceGetName(char *name, int capacity, CUdevice device)
{
    return enter([&] { snprintf(name, capacity, "Simulated GPU %d", gpu_of(device).index); });
}

API cuDeviceGetUuid_v2(CUuuid *uuid, CUdevice device)
{
    return enter([&] {
        for (int i = 0; i < 16; i++) {
            uuid->bytes[i] = static_cast<char>(uuid_byte(gpu_of(device).index, i));
        }
    });
}

API cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device)
{
    return enter([&] {
        const int bus = gpu_of(device).index + 1;
        *value = attribute == CU_DEVICE_ATTRIBUTE_PCI_BUS_ID ? bus : attribute_of(attribute);
    });
}

API cuDeviceCanAccessPeer(int *can, CUdevice device, CUdevice peer)
{
    return enter([&] { *can = can_reach(gpu_of(device).index, gpu_of(peer).index) && device != peer; });
}

API cuDeviceGetP2PAttribute(int *value, CUdevice_P2PAttribute attribute, CUdevice device, CUdevice peer)
{
    return enter([&] {
        require(&gpu_of(device) != &gpu_of(peer), INVALID_DEVICE);
        require(attribute == CU_DEVICE_P2P_ATTRIBUTE_NATIVE_ATOMIC_SUPPORTED);
        *value = state->machine.atomics;
    });
}

API cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device)
{
    if (const int result = planted_start("context")) {
        return static_cast<CUresult>(result);
    }
    return enter([&] {
        Gpu &gpu = gpu_of(device);
        activate(*gpu.primary);
        gpu.primary_references++;
        *context = reinterpret_cast<CUcontext>(gpu.primary);
    });
}

API cuDevicePrimaryCtxRelease_v2(CUdevice device)
{
    return enter([&] {
        Gpu &gpu = gpu_of(device);
        require(gpu.primary_references > 0, INVALID_CONTEXT);
        if (gpu.primary_references == 1) {
            drain(*gpu.primary);
        }
        if (--gpu.primary_references == 0) {
            deactivate(*gpu.primary);
        }
    });
}

API cuDevicePrimaryCtxReset_v2(CUdevice device)
{
    return enter([&] {
        drain(*gpu_of(device).primary);
        deactivate(*gpu_of(device).primary);
    });
}

API cuDevicePrimaryCtxGetState(CUdevice device, unsigned *flags, int *active)
{
    return enter([&] {
        *active = gpu_of(device).primary->active;
        *flags = 0;
    });
}

API cuCtxCreate_v2(CUcontext *handle, unsigned, CUdevice device)
{
    return enter([&] {
        Gpu &gpu = gpu_of(device);
        auto *context = new Context;
        context->gpu = &gpu;
        state->contexts.insert(context);
        activate(*context);
        push(*context);
        *handle = reinterpret_cast<CUcontext>(context);
    });
}

API cuCtxDestroy_v2(CUcontext handle)
{
    return enter([&] {
        Context &context = context_of(handle);
        require(context.active && &context != context.gpu->primary, INVALID_CONTEXT);
        drain(context);
        deactivate(context);
        depth -= depth > 0 && context_stack[depth - 1] == &context;
    });
}

API cuCtxGetCurrent(CUcontext *context)
{
    return enter([&] { *context = depth ? reinterpret_cast<CUcontext>(context_stack[depth - 1]) : nullptr; });
}

API cuCtxSetCurrent(CUcontext handle)
{
    return enter([&] {
        Context *context = handle ? &context_of(handle) : nullptr;
        depth -= depth > 0;
        if (context) {
            push(*context);
        }
    });
}

API cuCtxPushCurrent_v2(CUcontext handle)
{
    return enter([&] { push(context_of(handle)); });
}

API cuCtxPopCurrent_v2(CUcontext *context)
{
    return enter([&] {
        require(depth > 0, INVALID_CONTEXT);
        depth--;
        if (context) {
            *context = reinterpret_cast<CUcontext>(context_stack[depth]);
        }
    });
}

API cuCtxGetDevice(CUdevice *device)
{
    return enter([&] { *device = current_context().gpu->ordinal; });
}

API cuCtxSynchronize()
{
    return enter([&] {
        refuse_if_capturing(current_context(), false, STREAM_CAPTURE_UNSUPPORTED);
        drain(current_context());
    });
}

API cuCtxGetStreamPriorityRange(int *least, int *greatest)
{
    return enter([&] {
        current_context();
        if (least) {
            *least = 0;
        }
        if (greatest) {
            *greatest = -5;
        }
    });
}

API cuCtxEnablePeerAccess(CUcontext handle, unsigned flags)
{
    return enter([&] {
        Context &context = current_context();
        const Context &peer = context_of(handle);
        require(flags == 0);
        require(peer.gpu != context.gpu && state->machine.peer_access, PEER_ACCESS_UNSUPPORTED);
        require(context.peers.insert(&peer).second, PEER_ACCESS_ALREADY_ENABLED);
    });
}

API simulator_read_counters(int ordinal, simulator_counters *counters)
{
    return enter([&] { *counters = gpu_of(ordinal).counters; });
}

API simulator_count_objects(uint64_t *count)
{
    return enter([&] { *count = state->handles + state->streams.size() + state->regions.size(); });
}

API simulator_reset_counters(int ordinal)
{
    return enter([&] { gpu_of(ordinal).counters = {}; });
}
