/* A loaded kernel, and running one. */
#ifndef COVEY_SIMULATOR_KERNEL_H
#define COVEY_SIMULATOR_KERNEL_H

#include "../device/abi.h"
#include "../elf_file.h"
#include "state.h"

namespace simulator
{

/* A shared object. It stays loaded, and serves every module that has the same image. */
struct Library {
    void *handle;
    uintptr_t base;
    std::vector<Symbol> symbols;
    Thread **(*self)(unsigned version);
    size_t shared_bytes;               /* its thread-local storage: the __shared__ variables and `self` */
    size_t dynamic_begin, dynamic_end; /* the part of that for dynamic shared memory */

    size_t static_shared_bytes() const
    {
        return shared_bytes - (dynamic_end - dynamic_begin);
    }
};

struct Kernel {
    std::string name;
    const Library *library;
    Context *context;
    void *address;
    const Entry *entry;
    std::vector<size_t> offsets = {}; /* of each parameter, and of their end */
    size_t max_dynamic_bytes = 0;
};

struct Shape {
    Index grid, block;
    unsigned dynamic_bytes;
};

inline uint64_t volume(Index size)
{
    return uint64_t{size.x} * size.y * size.z;
}

int resident_blocks_per_multiprocessor(const Kernel &kernel, unsigned threads, size_t dynamic_bytes);

/* Runs all blocks on this thread, and returns when they have ended. The caller does not hold the mutex. */
void run_kernel(const Kernel &kernel, const Shape &shape, void *const *arguments);

} // namespace simulator

#endif
