/* Stands in for bindings/ir/covey_tma_ptx.cuh. A turnstile holds its phase above the bytes that it still expects. */
#ifndef COVEY_TMA_PTX_CUH
#define COVEY_TMA_PTX_CUH

static inline bool tma_reaches(const void *pointer)
{
    return __isGlobal(pointer) && reinterpret_cast<unsigned long long>(pointer) % 16 == 0;
}

static inline void tma_fence()
{
}

static inline void turnstile_open(unsigned long long *turnstile)
{
    *turnstile = 0;
}

static inline void turnstile_close(unsigned long long *turnstile)
{
    *turnstile = ~0ull;
}

static inline void turnstile_expect(unsigned long long *turnstile, unsigned bytes)
{
    if (static_cast<unsigned>(*turnstile) != 0) {
        __trap();
    }
    *turnstile += bytes;
}

static inline void turnstile_wait(unsigned long long *turnstile, unsigned phase)
{
    while ((*static_cast<volatile unsigned long long *>(turnstile) >> 32 & 1) == (phase & 1)) {
        __nanosleep(0);
    }
}

static inline void tma_load(void *shared, const void *global, unsigned bytes, unsigned long long *turnstile)
{
    if (bytes == 0 || bytes % 16 != 0 || bytes > static_cast<unsigned>(*turnstile)) {
        __trap();
    }
    for (unsigned i = 0; i < bytes / 16; i++) {
        static_cast<uint4 *>(shared)[i] = __ldcg(static_cast<const uint4 *>(global) + i);
    }
    *turnstile -= bytes;
    *turnstile += static_cast<unsigned>(*turnstile) == 0 ? 1ull << 32 : 0;
}

static inline void tma_store(void *global, const void *shared, unsigned bytes)
{
    if (bytes == 0 || bytes % 16 != 0) {
        __trap();
    }
    for (unsigned i = 0; i < bytes / 16; i++) {
        __stcg(static_cast<uint4 *>(global) + i, static_cast<const uint4 *>(shared)[i]);
    }
}

static inline void tma_wait_for_earlier_reads()
{
}

static inline void tma_wait_for_stores()
{
}

#endif
