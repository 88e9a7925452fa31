/* Stands in for kernels/cache_ptx.cuh. A discarded line is spoilt, so that whoever still needs it gets wrong data. */
#ifndef COVEY_KERNELS_CACHE_PTX_CUH
#define COVEY_KERNELS_CACHE_PTX_CUH

constexpr unsigned CACHE_LINE_BYTES = 128;

static inline void discard_line(const char *line)
{
    if (reinterpret_cast<unsigned long long>(line) % CACHE_LINE_BYTES != 0) {
        __trap();
    }
    for (unsigned i = 0; i < CACHE_LINE_BYTES / sizeof(uint4); i++) {
        __stcg(reinterpret_cast<uint4 *>(const_cast<char *>(line)) + i, make_uint4(~0u, ~0u, ~0u, ~0u));
    }
}

#endif
