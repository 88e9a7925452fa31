/* Marks the output of a failed call. */
#ifndef COVEY_KERNELS_INVALID_CUH
#define COVEY_KERNELS_INVALID_CUH

#include "collectives_arguments.h"
#include "element.cuh"

/* So that later work cannot take what a failed call left for data. Integers have no such value, and are left alone. */
static __device__ __noinline__ void fill_with_nan(char *output, u64 bytes, int type)
{
    if (class_of(type) != COVEY_CLASS_FLOAT) {
        return;
    }
    u64 pattern = nan_of(type);
    for (unsigned bits = 8 * bytes_of(type); bits < 64; bits *= 2) {
        pattern |= pattern << bits;
    }
    const unsigned low = static_cast<unsigned>(pattern), high = static_cast<unsigned>(pattern >> 32);
    for (u64 at = threadIdx.x * PACKET_BYTES; at < bytes; at += COVEY_KERNEL_THREADS * PACKET_BYTES) {
        store_packet(output + at, {{low, high, low, high}}, bytes - at);
    }
}

#endif
