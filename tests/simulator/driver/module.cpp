/* Modules, which are shared objects from the stand-in nvJitLink, and launches. */
#include <dlfcn.h>
#include <elf.h>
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
auto &kernels = *new Handles<std::shared_ptr<const Kernel>>;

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
    int file = memfd_create("simulated-module", MFD_CLOEXEC);
    if (write(file, image.data(), image.size()) == static_cast<ssize_t>(image.size())) {
        library.handle = dlopen(unique_path(file).c_str(), RTLD_NOW | RTLD_LOCAL);
    }
    close(file);
    require(library.handle, INVALID_IMAGE);
    library.self = reinterpret_cast<decltype(library.self)>(dlsym(library.handle, "simulator_self"));
    require(library.self && library.self(abi_version), INVALID_IMAGE);
    return libraries[image] = library;
}

} // namespace

int simulator::resident_blocks_per_multiprocessor(unsigned threads)
{
    return std::min(threads_per_multiprocessor / static_cast<int>((threads + 31) / 32 * 32), blocks_per_multiprocessor);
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
            void *entry = dlsym(module.library->handle, name);
            void *bytes = dlsym(module.library->handle, (std::string(name) + "_parameter_bytes").c_str());
            require(entry && bytes, NOT_FOUND);
            Kernel kernel = {name, module.library, module.context, reinterpret_cast<void (*)(const void *)>(entry),
                             *static_cast<const size_t *>(bytes)};
            require(kernel.parameter_bytes <= max_parameter_bytes, INVALID_IMAGE);
            kernels.add(&module.functions[name], std::make_shared<const Kernel>(kernel));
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
            *value = threads_per_multiprocessor;
            break;
        case CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES:
            *value = static_cast<int>(kernel.library->shared_bytes);
            break;
        case CU_FUNC_ATTRIBUTE_NUM_REGS:
            *value = 64;
            break;
        default:
            *value = 0;
        }
    });
}

API cuFuncSetAttribute(CUfunction function, CUfunction_attribute, int)
{
    return cuFuncLoad(function);
}

API cuOccupancyMaxActiveBlocksPerMultiprocessor(int *blocks, CUfunction function, int threads, size_t)
{
    return enter([&] {
        current_context();
        kernels[function];
        require(threads > 0);
        *blocks = resident_blocks_per_multiprocessor(threads);
    });
}

API cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction function, void **parameters, void **extra)
{
    return enter([&] {
        Context &context = current_context();
        std::shared_ptr<const Kernel> kernel = kernels[function];
        Stream &stream = stream_of(config->hStream);
        unsigned blocks = config->gridDimX;
        unsigned threads = config->blockDimX;
        require(kernel->context == &context && stream.context == &context, INVALID_HANDLE);
        require(blocks > 0 && threads > 0 && threads <= threads_per_multiprocessor && parameters && parameters[0]);
        require(config->gridDimY == 1 && config->gridDimZ == 1 && config->blockDimY == 1 && config->blockDimZ == 1 &&
                    config->sharedMemBytes == 0 && !extra,
                NOT_SUPPORTED);
        for (unsigned i = 0; i < config->numAttrs; i++) {
            /* Recorded just ahead of the kernel, which is as early as CUDA may fire it. */
            if (config->attrs[i].id == CU_LAUNCH_ATTRIBUTE_LAUNCH_COMPLETION_EVENT) {
                record_event(config->attrs[i].value.launchCompletionEvent.event, stream, false);
            }
        }
        std::vector<max_align_t> parameter(kernel->parameter_bytes / sizeof(max_align_t) + 1);
        memcpy(parameter.data(), parameters[0], kernel->parameter_bytes);
        submit(stream,
               [=, parameter = std::move(parameter)] { run_kernel(*kernel, blocks, threads, parameter.data()); });
    });
}

API cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                   unsigned block_y, unsigned block_z, unsigned shared_bytes, CUstream stream, void **parameters,
                   void **extra)
{
    CUlaunchConfig config = {grid_x, grid_y, grid_z, block_x, block_y, block_z, shared_bytes, stream, nullptr, 0};
    return cuLaunchKernelEx(&config, function, parameters, extra);
}
