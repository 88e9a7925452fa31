/* What a kernel compiled for the CPU and the simulated driver know of each other. It includes nothing, because kernels
 * are compiled without system headers. */
#ifndef COVEY_SIMULATOR_ABI_H
#define COVEY_SIMULATOR_ABI_H

namespace simulator
{

/* Raise it with any change to this file: a module from an older cache is then refused. */
constexpr unsigned abi_version = 2;

/* The thread-local array that every `extern __shared__` stands for, with room for a canary. */
constexpr char dynamic_shared_name[] = "simulator_dynamic_shared";
constexpr unsigned dynamic_shared_capacity = 228 << 10;

struct Parameter {
    unsigned bytes, alignment;
};

/* A static variable of each kernel, named simulator_entry. */
struct Entry {
    void (*call)(void *kernel, void *const *arguments);
    const Parameter *parameters;
    unsigned parameter_count;
    unsigned max_threads;
};

struct Index {
    unsigned x, y, z;
};

/* An update may be of shared memory too. An own update has the scope of one GPU, so it must stay in that GPU's memory.
 */
enum class Access { read, write, poll, update, own_update };
enum class WarpOperation { sync, ballot, shuffle };

struct Vote {
    unsigned yes, all;
};

constexpr unsigned max_replicas = 64;

struct Thread;

struct Services {
    /* Checks and counts an access to memory. */
    void (*access)(Thread *, const volatile void *address, unsigned bytes, Access);
    /* Reports what a polling load saw, and lets others run if the thread is going round in circles. */
    void (*polled)(Thread *, const volatile void *address, unsigned long long value);
    void (*pause)(Thread *);
    Vote (*meet_block)(Thread *, bool predicate);
    unsigned long long (*meet_warp)(Thread *, WarpOperation, unsigned mask, unsigned long long value, unsigned source);
    unsigned long long (*nanoseconds)();
    void (*trap)(Thread *);
    /* Checks and counts an access to a multicast address, and gives the address of each GPU's copy. */
    unsigned (*replicas)(Thread *, const void *address, unsigned bytes, Access, char *copies[max_replicas]);
};

struct Thread {
    Index thread_index, block_index, block_size, grid_size;
    const Services *services;
    unsigned number; /* within its block */
    char *shared;
    unsigned shared_bytes;
};

} // namespace simulator

#endif
