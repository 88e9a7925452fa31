/* Modules, which are shared objects from the stand-in nvJitLink, and launches. */
#include <dlfcn.h>
#include <link.h>
#include <sys/mman.h>
#include <unistd.h>

#include "kernel.h"

using namespace simulator;

namespace
{

struct Module {
    const Library *library;
    Context *context;
    std::map<std::string, CUfunction> functions;
};

constexpr size_t max_parameter_bytes = 32764;

auto &libraries = *new std::map<std::string, Library>; /* by image */
auto &modules = *new Handles<Module>;
auto &kernels = *new Handles<std::shared_ptr<Kernel>>;

/* The loader takes two objects with one path for the same, and descriptors are reused, so each load spells its path in
 * a way of its own. */
std::string unique_path(int file)
{
    std::string path = "/proc/self/fd";
    for (uint64_t bits = state->next_id++; bits; bits >>= 1) {
        path += bits & 1 ? "/." : "//.";
    }
    return path + "/" + std::to_string(file);
}

const Library &load(const char *bytes)
{
    require(bytes);
    require(strncmp(bytes, ELFMAG, SELFMAG) == 0, INVALID_IMAGE);
    Elf64_Ehdr header;
    memcpy(&header, bytes, sizeof header);
    require(header.e_type == ET_DYN, INVALID_IMAGE);
    std::string image(bytes, header.e_shoff + size_t{header.e_shnum} * header.e_shentsize);
    if (libraries.count(image)) {
        return libraries[image];
    }

    Library library = {};
    for (size_t i = 0; i < header.e_phnum; i++) {
        Elf64_Phdr segment;
        memcpy(&segment, bytes + header.e_phoff + i * sizeof segment, sizeof segment);
        if (segment.p_type == PT_TLS) {
            library.shared_bytes = segment.p_memsz;
        }
    }
    library.symbols = symbols_of(image);
    const Symbol *dynamic = find_symbol(library.symbols, dynamic_shared_name);
    library.dynamic_begin = dynamic ? dynamic->st_value : library.shared_bytes;
    library.dynamic_end = library.dynamic_begin + (dynamic ? dynamic->st_size : 0);
    int file = memfd_create("simulated-module", MFD_CLOEXEC);
    if (write(file, image.data(), image.size()) == static_cast<ssize_t>(image.size())) {
        library.handle = dlopen(unique_path(file).c_str(), RTLD_NOW | RTLD_LOCAL);
    }
    close(file);
    require(library.handle, INVALID_IMAGE);
    library.self = reinterpret_cast<decltype(library.self)>(dlsym(library.handle, "simulator_self"));
    require(library.self && library.self(abi_version), INVALID_IMAGE);
    link_map *loaded = nullptr;
    dlinfo(library.handle, RTLD_DI_LINKMAP, &loaded);
    library.base = loaded->l_addr;
    return libraries[image] = library;
}

void *address_of(const Library &library, const std::string &name)
{
    const Symbol *symbol = find_symbol(library.symbols, name);
    require(symbol, NOT_FOUND);
    return pointer_to(library.base + symbol->st_value);
}

Kernel find_kernel(const Module &module, const std::string &name)
{
    const Library &library = *module.library;
    /* How the C++ ABI spells a static variable of the function. */
    std::string function = name.rfind("_Z", 0) == 0 ? name.substr(2) : std::to_string(name.size()) + name;
    auto *entry = static_cast<const Entry *>(address_of(library, "_ZZ" + function + "E15simulator_entry"));
    Kernel kernel = {name, &library, module.context, address_of(library, name), entry};
    size_t end = 0;
    for (unsigned i = 0; i < entry->parameter_count; i++) {
        auto [bytes, alignment] = entry->parameters[i];
        kernel.offsets.push_back((end + alignment - 1) / alignment * alignment);
        end = kernel.offsets.back() + bytes;
    }
    kernel.offsets.push_back(end);
    require(end <= max_parameter_bytes, INVALID_IMAGE);
    kernel.max_dynamic_bytes =
        shared_bytes_per_block - std::min<size_t>(library.static_shared_bytes(), shared_bytes_per_block);
    return kernel;
}

Shape shape_of(const CUlaunchConfig &config, const Kernel &kernel)
{
    Shape shape = {{config.gridDimX, config.gridDimY, config.gridDimZ},
                   {config.blockDimX, config.blockDimY, config.blockDimZ},
                   config.sharedMemBytes};
    require(shape.grid.x <= INT32_MAX && shape.grid.y <= UINT16_MAX && shape.grid.z <= UINT16_MAX);
    require(volume(shape.grid) > 0 && volume(shape.block) > 0 && shape.block.z <= 64);
    require(volume(shape.block) <= kernel.entry->max_threads && shape.dynamic_bytes <= kernel.max_dynamic_bytes);
    return shape;
}

struct alignas(256) Bytes {
    char bytes[256];
};

} // namespace

int simulator::resident_blocks_per_multiprocessor(const Kernel &kernel, unsigned threads, size_t dynamic_bytes)
{
    size_t shared_bytes = kernel.library->static_shared_bytes() + dynamic_bytes;
    return std::min({threads_per_multiprocessor / static_cast<int>((threads + 31) / 32 * 32),
                     static_cast<int>(shared_bytes_per_multiprocessor / shared_bytes), blocks_per_multiprocessor});
}

/* Loading and unloading wait for everything that the context runs. */
API cuModuleLoadData(CUmodule *module, const void *image)
{
    return enter([&] {
        Context &context = current_context();
        refuse_if_unsafe();
        drain(context);
        modules.add(module, {&load(static_cast<const char *>(image)), &context, {}});
    });
}

API cuModuleUnload(CUmodule handle)
{
    return enter([&] {
        current_context();
        refuse_if_unsafe();
        drain(*modules[handle].context);
        for (auto &[name, function] : modules[handle].functions) {
            kernels.remove(function);
        }
        modules.remove(handle);
    });
}

API cuModuleGetFunction(CUfunction *function, CUmodule handle, const char *name)
{
    return enter([&] {
        current_context();
        if (!modules[handle].functions.count(name)) {
            drain(*modules[handle].context); /* CUDA loads lazily, and this is when */
            Module &module = modules[handle];
            Kernel kernel = find_kernel(module, name);
            kernels.add(&module.functions[name], std::make_shared<Kernel>(kernel));
        }
        *function = modules[handle].functions[name];
    });
}

API cuFuncLoad(CUfunction function)
{
    return enter([&] { kernels[function]; });
}

API cuFuncGetAttribute(int *value, CUfunction_attribute attribute, CUfunction function)
{
    return enter([&] {
        const Kernel &kernel = *kernels[function];
        switch (attribute) {
        case CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK:
            *value = static_cast<int>(kernel.entry->max_threads);
            break;
        case CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES:
            *value = static_cast<int>(kernel.library->static_shared_bytes());
            break;
        case CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES:
            *value = static_cast<int>(kernel.max_dynamic_bytes);
            break;
        case CU_FUNC_ATTRIBUTE_NUM_REGS:
            *value = 64;
            break;
        default:
            *value = 0;
        }
    });
}

API cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value)
{
    return enter([&] {
        Kernel &kernel = *kernels[function];
        require(attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES && value >= 0);
        require(kernel.library->static_shared_bytes() + value <= most_shared_bytes_per_block);
        kernel.max_dynamic_bytes = value;
    });
}

API cuFuncGetParamInfo(CUfunction function, size_t index, size_t *offset, size_t *bytes)
{
    return enter([&] {
        const Kernel &kernel = *kernels[function];
        require(index < kernel.entry->parameter_count && offset);
        *offset = kernel.offsets[index];
        if (bytes) {
            *bytes = kernel.entry->parameters[index].bytes;
        }
    });
}

API cuOccupancyMaxActiveBlocksPerMultiprocessor(int *blocks, CUfunction function, int threads, size_t dynamic_bytes)
{
    return enter([&] {
        current_context();
        const Kernel &kernel = *kernels[function];
        require(threads > 0);
        bool fits =
            static_cast<unsigned>(threads) <= kernel.entry->max_threads && dynamic_bytes <= kernel.max_dynamic_bytes;
        *blocks = fits ? resident_blocks_per_multiprocessor(kernel, threads, dynamic_bytes) : 0;
    });
}

API cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction function, void **parameters, void **extra)
{
    return enter([&] {
        Context &context = current_context();
        std::shared_ptr<const Kernel> kernel = kernels[function];
        Stream &stream = stream_of(config->hStream);
        require(kernel->context == &context && stream.context == &context, INVALID_HANDLE);
        require(!extra, NOT_SUPPORTED);
        Shape shape = shape_of(*config, *kernel);
        std::vector<Bytes> values(kernel->offsets.back() / sizeof(Bytes) + 1);
        for (unsigned i = 0; i < kernel->entry->parameter_count; i++) {
            require(parameters && parameters[i]);
            memcpy(reinterpret_cast<char *>(values.data()) + kernel->offsets[i], parameters[i],
                   kernel->entry->parameters[i].bytes);
        }
        for (unsigned i = 0; i < config->numAttrs; i++) {
            /* Recorded just ahead of the kernel, which is as early as CUDA may fire it. */
            if (config->attrs[i].id == CU_LAUNCH_ATTRIBUTE_LAUNCH_COMPLETION_EVENT) {
                record_event(config->attrs[i].value.launchCompletionEvent.event, stream, false);
            }
        }
        submit(stream, [=, values = std::move(values)]() mutable {
            std::vector<void *> arguments;
            for (size_t offset : kernel->offsets) {
                arguments.push_back(reinterpret_cast<char *>(values.data()) + offset);
            }
            run_kernel(*kernel, shape, arguments.data());
        });
    });
}

API cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                   unsigned block_y, unsigned block_z, unsigned shared_bytes, CUstream stream, void **parameters,
                   void **extra)
{
    CUlaunchConfig config = {grid_x, grid_y, grid_z, block_x, block_y, block_z, shared_bytes, stream, nullptr, 0};
    return cuLaunchKernelEx(&config, function, parameters, extra);
}
