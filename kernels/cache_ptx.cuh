/* Instructions for the L2 cache. */
#ifndef COVEY_KERNELS_CACHE_PTX_CUH
#define COVEY_KERNELS_CACHE_PTX_CUH

constexpr unsigned CACHE_LINE_BYTES = 128;

/* Spares an aligned line of this GPU's memory its way back from the cache. It counts as a plain store of any value. */
static __device__ __forceinline__ void discard_line(const char *line)
{
#if __CUDA_ARCH__ >= 800
    asm volatile("discard.global.L2 [%0], 128;" ::"l"(line) : "memory");
#endif
}

#endif
