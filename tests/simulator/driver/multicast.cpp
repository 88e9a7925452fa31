/* Multicast objects. One is a memfd that holds a roll of its GPUs and of the memory that each has bound, which other
 * processes open through /proc. A GPU binds once, and the whole object. */
#include <fcntl.h>
#include <sys/mman.h>

#include "virtual_memory.h"

using namespace simulator;

namespace
{

struct Roll {
    size_t bytes;
    int gpu_count;
    std::atomic<uint64_t> added; /* a bit for each GPU */
    struct {
        std::atomic<int> process; /* written last; 0 if nothing is bound */
        int file;
        size_t offset;
    } bindings[max_gpus];
};

/* As in CUDA, releasing an object's handle is not relied on to unbind: what is not unbound leaks. */
auto &bound = *new std::multiset<std::shared_ptr<Physical>>;

} // namespace

struct simulator::Multicast {
    Roll *roll = nullptr;
    std::vector<char *> copies;
    std::map<int, std::shared_ptr<Physical>> own_bindings; /* by GPU */

    ~Multicast()
    {
        for (char *copy : copies) {
            munmap(copy, roll->bytes);
        }
        munmap(roll, sizeof *roll);
    }
};

namespace
{

std::shared_ptr<Physical> object_of(Handle handle)
{
    auto object = physical_of(handle);
    require(object->multicast != nullptr);
    return object;
}

bool is_complete(const Roll &roll)
{
    return __builtin_popcountll(roll.added) == roll.gpu_count;
}

void await_all_gpus(const Roll &roll)
{
    Unlocked unlocked;
    for (unsigned rounds = 1; !is_complete(roll); rounds++) {
        rest(rounds);
    }
}

void check_properties(const CUmulticastObjectProp *properties)
{
    require(state->machine.multicast, NOT_SUPPORTED);
    require(properties->numDevices >= 2 && properties->numDevices <= max_gpus && properties->flags == 0);
}

} // namespace

void simulator::open_multicast(Physical &object)
{
    require(state->machine.multicast, NOT_SUPPORTED);
    void *roll = mmap(nullptr, sizeof(Roll), PROT_READ | PROT_WRITE, MAP_SHARED, object.file, 0);
    require(roll != MAP_FAILED, OUT_OF_MEMORY);
    object.multicast = std::make_shared<Multicast>();
    object.multicast->roll = static_cast<Roll *>(roll);
    object.bytes = object.multicast->roll->bytes;
}

void simulator::map_copies(Physical &object)
{
    Multicast &multicast = *object.multicast;
    await_all_gpus(*multicast.roll);
    if (!multicast.copies.empty()) {
        return;
    }
    for (const auto &binding : multicast.roll->bindings) {
        int process = binding.process;
        if (process == 0) {
            continue;
        }
        std::string path = "/proc/" + std::to_string(process) + "/fd/" + std::to_string(binding.file);
        int file = open(path.c_str(), O_RDWR | O_CLOEXEC);
        require(file >= 0, OPERATING_SYSTEM);
        void *copy =
            mmap(nullptr, object.bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file, static_cast<off_t>(binding.offset));
        close(file);
        require(copy != MAP_FAILED, OUT_OF_MEMORY);
        multicast.copies.push_back(static_cast<char *>(copy));
    }
}

const std::vector<char *> &simulator::copies_of(const Physical &object)
{
    return object.multicast->copies;
}

API cuMulticastGetGranularity(size_t *bytes, const CUmulticastObjectProp *properties, CUmulticastGranularity_flags)
{
    return enter([&] {
        check_properties(properties);
        *bytes = granularity;
    });
}

API cuMulticastCreate(Handle *handle, const CUmulticastObjectProp *properties)
{
    return enter([&] {
        check_properties(properties);
        require(properties->size > 0 && properties->size % granularity == 0);
        auto object = std::make_shared<Physical>();
        object->shareable_as = static_cast<CUmemAllocationHandleType>(properties->handleTypes);
        object->file = memfd_create(multicast_file_name, MFD_CLOEXEC);
        require(ftruncate(object->file, sizeof(Roll)) == 0, OUT_OF_MEMORY);
        open_multicast(*object);
        object->bytes = object->multicast->roll->bytes = properties->size;
        object->multicast->roll->gpu_count = static_cast<int>(properties->numDevices);
        *handle = retain(object);
    });
}

API cuMulticastAddDevice(Handle handle, CUdevice device)
{
    return enter([&] {
        Roll &roll = *object_of(handle)->multicast->roll;
        uint64_t bit = uint64_t{1} << gpu_of(device).index;
        require(!is_complete(roll));
        require(!(roll.added.fetch_or(bit) & bit), INVALID_DEVICE);
    });
}

API cuMulticastBindMem(Handle handle, size_t offset, Handle memory_handle, size_t memory_offset, size_t bytes,
                       unsigned long long flags)
{
    return enter([&] {
        auto object = object_of(handle);
        auto memory = physical_of(memory_handle);
        Roll &roll = *object->multicast->roll;
        await_all_gpus(roll);
        require(offset == 0 && bytes == object->bytes && memory->charged, NOT_SUPPORTED);
        require(flags == 0 && memory_offset % granularity == 0 && memory_offset + bytes <= memory->bytes);
        require(memory->shareable_as != CU_MEM_HANDLE_TYPE_NONE);
        auto &binding = roll.bindings[memory->gpu];
        require((roll.added >> memory->gpu & 1) && binding.process == 0);
        require(memory->charged->multicast_bindings < state->machine.multicast_bindings, OUT_OF_MEMORY);
        memory->charged->multicast_bindings++;
        bound.insert(memory);
        object->multicast->own_bindings[memory->gpu] = memory;
        binding.file = memory->file;
        binding.offset = memory_offset;
        binding.process = getpid();
    });
}

API cuMulticastUnbind(Handle handle, CUdevice device, size_t offset, size_t bytes)
{
    return enter([&] {
        auto object = object_of(handle);
        Multicast &multicast = *object->multicast;
        Gpu &gpu = gpu_of(device);
        require(offset == 0 && bytes == object->bytes && multicast.own_bindings.count(gpu.index));
        multicast.roll->bindings[gpu.index].process = 0;
        bound.erase(bound.find(multicast.own_bindings[gpu.index]));
        multicast.own_bindings.erase(gpu.index);
        gpu.multicast_bindings--;
    });
}
