/* Allocations, pinned host memory, legacy IPC, and what a pointer is.
 *
 * All of a process's allocations are ranges of one memfd, the arena, whose offsets are never reused. An IPC handle
 * names a range, and the importer opens the arena through /proc. */
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include "state.h"

using namespace simulator;

namespace
{

struct IpcHandle {
    uint64_t magic;
    pid_t process;
    int arena;
    int gpu;
    size_t offset, bytes;
};

constexpr uint64_t ipc_magic = 0x636f766579697063;
constexpr size_t guard_bytes = 64 << 10; /* a multiple of every page size */

int arena = -1;
size_t arena_bytes;
auto &import_counts = *new std::map<uintptr_t, int>;

size_t padded(size_t bytes)
{
    return (bytes + guard_bytes - 1) / guard_bytes * guard_bytes;
}

/* Maps between two guards: a file, or with -1 fresh memory. */
uintptr_t map_guarded(int file, size_t offset, size_t bytes)
{
    void *span = mmap(nullptr, padded(bytes) + 2 * guard_bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    require(span != MAP_FAILED, OUT_OF_MEMORY);
    uintptr_t base = reinterpret_cast<uintptr_t>(span) + guard_bytes;
    int flags = MAP_FIXED | MAP_SHARED | (file < 0 ? MAP_ANONYMOUS : 0);
    if (mmap(pointer_to(base), bytes, PROT_READ | PROT_WRITE, flags, file, static_cast<off_t>(offset)) == MAP_FAILED) {
        munmap(span, padded(bytes) + 2 * guard_bytes);
        throw OUT_OF_MEMORY;
    }
    return base;
}

uintptr_t allocate(Context &context, size_t bytes, Kind kind)
{
    require(bytes > 0);
    require(bytes <= state->machine.memory_bytes - context.gpu->used_bytes, OUT_OF_MEMORY);
    if (arena < 0) {
        arena = memfd_create("simulated-gpu-arena", MFD_CLOEXEC);
    }
    require(ftruncate(arena, static_cast<off_t>(arena_bytes + padded(bytes))) == 0, OUT_OF_MEMORY);
    Region &region = add_region({map_guarded(arena, arena_bytes, bytes), bytes, kind, context.gpu->index, &context});
    region.arena_offset = arena_bytes;
    arena_bytes += padded(bytes);
    charge(*context.gpu, bytes);
    poison(pointer_to(region.base), bytes);
    return region.base;
}

void remove_region(uintptr_t base)
{
    auto found = state->regions.find(base);
    if (found == state->regions.end()) {
        return;
    }
    const Region &region = found->second;
    if (region.kind == Kind::allocated || region.kind == Kind::pooled || region.kind == Kind::managed) {
        fallocate(arena, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, static_cast<off_t>(region.arena_offset),
                  static_cast<off_t>(padded(region.bytes)));
        region.context->gpu->used_bytes -= region.bytes;
    }
    if (region.kind != Kind::registered) {
        munmap(pointer_to(base - guard_bytes), padded(region.bytes) + 2 * guard_bytes);
    }
    import_counts.erase(base);
    state->regions.erase(found);
}

Region &region_at(uintptr_t base, std::initializer_list<Kind> kinds, Error error = INVALID_VALUE)
{
    Region *region = find_region(base);
    require(region && region->base == base && std::count(kinds.begin(), kinds.end(), region->kind), error);
    return *region;
}

/* Freeing waits for everything that the context runs, which is how threads that share one can deadlock. */
void drain_and_remove(const Region &region)
{
    uintptr_t base = region.base;
    refuse_if_unsafe();
    drain(*region.context);
    remove_region(base);
}

template <class T> void put(void *to, T value)
{
    // NOLINTNEXTLINE(bugprone-sizeof-expression): some attributes are pointers
    memcpy(to, &value, sizeof value);
}

void describe(const Region *region, uintptr_t address, int attribute, void *to)
{
    static const Region unknown = {0, 0, Kind::registered, -1, nullptr};
    const Region &it = region ? *region : unknown;
    switch (attribute) {
    case CU_POINTER_ATTRIBUTE_CONTEXT:
        return put(to, it.kind == Kind::pooled ? nullptr : it.context);
    case CU_POINTER_ATTRIBUTE_MEMORY_TYPE:
        return put<int>(to, !region ? 0 : it.gpu < 0 ? CU_MEMORYTYPE_HOST : CU_MEMORYTYPE_DEVICE);
    case CU_POINTER_ATTRIBUTE_DEVICE_POINTER:
        return put(to, region ? address : 0);
    case 4: /* the host pointer */
        return put(to, it.gpu < 0 || it.kind == Kind::managed ? address : 0);
    case CU_POINTER_ATTRIBUTE_BUFFER_ID:
        return put(to, it.id);
    case CU_POINTER_ATTRIBUTE_IS_MANAGED:
        return put<int>(to, it.kind == Kind::managed);
    case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL:
        return put<int>(to, !region ? -2 : it.context ? it.context->gpu->ordinal : ordinal_of(it.gpu));
    case CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE:
        return put<int>(to, it.kind == Kind::allocated);
    case 11: /* the range's start */
        return put(to, it.base);
    case 12: /* the range's size */
        return put(to, it.bytes);
    case CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE:
        return put(to, it.kind == Kind::pooled ? it.context->gpu : nullptr);
    default:
        throw INVALID_VALUE;
    }
}

} // namespace

Region *simulator::find_region(uintptr_t address)
{
    auto next = state->regions.upper_bound(address);
    if (next == state->regions.begin()) {
        return nullptr;
    }
    Region &region = std::prev(next)->second;
    return address - region.base < region.bytes ? &region : nullptr;
}

Region &simulator::add_region(Region region)
{
    region.id = state->next_id++;
    return state->regions[region.base] = region;
}

bool simulator::can_touch(const Context &context, const Region &region)
{
    switch (region.kind) {
    case Kind::mapped:
        return region.access >> context.gpu->index & 1;
    case Kind::allocated:
        return region.gpu == context.gpu->index || context.peers.count(region.context);
    case Kind::pooled:
    case Kind::imported:
        return region.context->gpu == context.gpu;
    default:
        return true;
    }
}

void simulator::charge(Gpu &gpu, size_t bytes)
{
    require(bytes <= state->machine.memory_bytes - gpu.used_bytes, OUT_OF_MEMORY);
    gpu.used_bytes += bytes;
}

/* Fresh memory is not zero on a GPU. Only the start is spoilt, so that large allocations stay cheap. */
void simulator::poison(void *memory, size_t bytes)
{
    memset(memory, 0xa5, std::min<size_t>(bytes, 256 << 10));
}

void simulator::free_regions(const Context &context)
{
    for (auto next = state->regions.begin(); next != state->regions.end();) {
        const Region &region = (next++)->second;
        if (region.context == &context) {
            remove_region(region.base);
        }
    }
}

API cuMemAlloc_v2(CUdeviceptr *memory, size_t bytes)
{
    return enter([&] {
        refuse_if_unsafe();
        *memory = allocate(current_context(), bytes, Kind::allocated);
    });
}

API cuMemAllocManaged(CUdeviceptr *memory, size_t bytes, unsigned)
{
    return enter([&] {
        refuse_if_unsafe();
        *memory = allocate(current_context(), bytes, Kind::managed);
    });
}

API cuMemAllocAsync(CUdeviceptr *memory, size_t bytes, CUstream handle)
{
    return enter([&] {
        require(!stream_of(handle).capture, NOT_SUPPORTED);
        *memory = allocate(*stream_of(handle).context, bytes, Kind::pooled);
    });
}

API cuMemFree_v2(CUdeviceptr memory)
{
    return enter([&] {
        current_context();
        if (memory) {
            drain_and_remove(region_at(memory, {Kind::allocated, Kind::pooled, Kind::managed}));
        }
    });
}

API cuMemFreeAsync(CUdeviceptr memory, CUstream handle)
{
    return enter([&] {
        require(!stream_of(handle).capture, NOT_SUPPORTED);
        region_at(memory, {Kind::allocated, Kind::pooled});
        submit(stream_of(handle), [=] {
            std::lock_guard<std::mutex> guard(state->mutex);
            remove_region(memory);
        });
    });
}

API cuMemGetInfo_v2(size_t *free_bytes, size_t *total_bytes)
{
    return enter([&] {
        *free_bytes = state->machine.memory_bytes - current_context().gpu->used_bytes;
        *total_bytes = state->machine.memory_bytes;
    });
}

API cuMemGetAddressRange_v2(CUdeviceptr *base, size_t *bytes, CUdeviceptr address)
{
    return enter([&] {
        current_context();
        const Region *region = find_region(address);
        require(region, NOT_FOUND);
        if (base) {
            *base = region->base;
        }
        if (bytes) {
            *bytes = region->bytes;
        }
    });
}

API cuMemHostAlloc(void **memory, size_t bytes, unsigned)
{
    return enter([&] {
        Context &context = current_context();
        refuse_if_unsafe();
        require(bytes > 0);
        *memory = pointer_to(add_region({map_guarded(-1, 0, bytes), bytes, Kind::pinned, -1, &context}).base);
        poison(*memory, bytes);
    });
}

API cuMemAllocHost_v2(void **memory, size_t bytes)
{
    return cuMemHostAlloc(memory, bytes, 0);
}

API cuMemFreeHost(void *memory)
{
    return enter([&] {
        current_context();
        if (memory) {
            drain_and_remove(region_at(reinterpret_cast<uintptr_t>(memory), {Kind::pinned}));
        }
    });
}

API cuMemHostRegister_v2(void *memory, size_t bytes, unsigned)
{
    return enter([&] {
        Context &context = current_context();
        auto base = reinterpret_cast<uintptr_t>(memory);
        refuse_if_unsafe();
        require(memory && bytes > 0);
        auto next = state->regions.lower_bound(base);
        require(!find_region(base) && (next == state->regions.end() || next->first >= base + bytes),
                HOST_MEMORY_ALREADY_REGISTERED);
        add_region({base, bytes, Kind::registered, -1, &context});
    });
}

API cuMemHostUnregister(void *memory)
{
    return enter([&] {
        current_context();
        drain_and_remove(
            region_at(reinterpret_cast<uintptr_t>(memory), {Kind::registered}, HOST_MEMORY_NOT_REGISTERED));
    });
}

API cuMemHostGetDevicePointer_v2(CUdeviceptr *on_device, void *memory, unsigned flags)
{
    return enter([&] {
        current_context();
        const Region *region = find_region(reinterpret_cast<uintptr_t>(memory));
        require(region && region->gpu < 0 && flags == 0);
        *on_device = reinterpret_cast<uintptr_t>(memory);
    });
}

API cuIpcGetMemHandle(CUipcMemHandle *handle, CUdeviceptr address)
{
    return enter([&] {
        current_context();
        const Region *region = find_region(address);
        require(region && region->kind == Kind::allocated);
        *handle = {};
        put(handle->reserved, IpcHandle{ipc_magic, getpid(), arena, region->gpu, region->arena_offset, region->bytes});
    });
}

API cuIpcOpenMemHandle_v2(CUdeviceptr *memory, CUipcMemHandle opaque, unsigned flags)
{
    return enter([&] {
        Context &context = current_context();
        IpcHandle handle;
        memcpy(&handle, opaque.reserved, sizeof handle);
        require(handle.magic == ipc_magic && flags == CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS);
        require(handle.process != getpid(), INVALID_CONTEXT);
        require(can_reach(context.gpu->index, handle.gpu), PEER_ACCESS_UNSUPPORTED);

        /* A context that opens a handle again gets the same address. */
        for (auto &[base, count] : import_counts) {
            const Region &region = state->regions.at(base);
            if (region.context == &context && region.exporter == handle.process &&
                region.arena_offset == handle.offset) {
                count++;
                *memory = base;
                return;
            }
        }
        std::string path = "/proc/" + std::to_string(handle.process) + "/fd/" + std::to_string(handle.arena);
        std::unique_ptr<FILE, int (*)(FILE *)> file(fopen(path.c_str(), "r+e"), fclose);
        require(file != nullptr, INVALID_HANDLE);
        *memory = map_guarded(fileno(file.get()), handle.offset, handle.bytes);
        Region &region = add_region({*memory, handle.bytes, Kind::imported, handle.gpu, &context});
        region.exporter = handle.process;
        region.arena_offset = handle.offset;
        import_counts[region.base] = 1;
    });
}

API cuIpcCloseMemHandle(CUdeviceptr memory)
{
    return enter([&] {
        current_context();
        region_at(memory, {Kind::imported});
        if (--import_counts[memory] == 0) {
            remove_region(memory);
        }
    });
}

API cuPointerGetAttribute(void *value, CUpointer_attribute attribute, CUdeviceptr address)
{
    return enter([&] {
        require(find_region(address));
        describe(find_region(address), address, attribute, value);
    });
}

API cuPointerGetAttributes(unsigned count, CUpointer_attribute *attributes, void **values, CUdeviceptr address)
{
    return enter([&] {
        for (unsigned i = 0; i < count; i++) {
            describe(find_region(address), address, attributes[i], values[i]);
        }
    });
}
