/* A loaded kernel, and running one. */
#ifndef COVEY_SIMULATOR_KERNEL_H
#define COVEY_SIMULATOR_KERNEL_H

#include "../device/abi.h"
#include "state.h"

namespace simulator
{

/* A shared object. It stays loaded, and serves every module that has the same image. */
struct Library {
    void *handle;
    Thread **(*self)(unsigned version);
    size_t shared_bytes; /* its thread-local storage: the __shared__ variables and `self` */
};

struct Kernel {
    std::string name;
    const Library *library;
    Context *context;
    void (*entry)(const void *parameter);
    size_t parameter_bytes;
};

int resident_blocks_per_multiprocessor(unsigned threads);

/* Runs all blocks on this thread, and returns when they have ended. The caller does not hold the mutex. */
void run_kernel(const Kernel &kernel, unsigned blocks, unsigned threads, const void *parameter);

} // namespace simulator

#endif
