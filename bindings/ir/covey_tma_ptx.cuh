/* Bulk copies between global and shared memory by the tensor memory accelerator. Addresses and sizes are multiples of
 * 16. A load completes one phase of a *turnstile* (an mbarrier), and stores complete in the order of their groups. */
#ifndef COVEY_TMA_PTX_CUH
#define COVEY_TMA_PTX_CUH

#if __CUDA_ARCH__ >= 900
#define COVEY_TMA(...) asm volatile(__VA_ARGS__)
#else
#define COVEY_TMA(...)
#endif

static __device__ __forceinline__ bool tma_reaches(const void *pointer)
{
#if __CUDA_ARCH__ >= 900
    return __isGlobal(pointer) && reinterpret_cast<unsigned long long>(pointer) % 16 == 0;
#else
    return false;
#endif
}

static __device__ __forceinline__ unsigned shared_address(const void *pointer)
{
    return static_cast<unsigned>(__cvta_generic_to_shared(pointer));
}

/* Orders this thread's ordinary accesses with the accelerator's, both ways. */
static __device__ __forceinline__ void tma_fence()
{
    COVEY_TMA("fence.proxy.async;" :: : "memory");
}

static __device__ __forceinline__ void turnstile_open(unsigned long long *turnstile)
{
    COVEY_TMA("mbarrier.init.shared::cta.b64 [%0], 1;" ::"r"(shared_address(turnstile)) : "memory");
}

static __device__ __forceinline__ void turnstile_close(unsigned long long *turnstile)
{
    COVEY_TMA("mbarrier.inval.shared::cta.b64 [%0];" ::"r"(shared_address(turnstile)) : "memory");
}

/* The next phase ends once loads of this many bytes have. */
static __device__ __forceinline__ void turnstile_expect(unsigned long long *turnstile, unsigned bytes)
{
    COVEY_TMA("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(turnstile)),
              "r"(bytes) : "memory");
}

/* It waits for this GPU's own loads, which always end. Phases count from 0. */
static __device__ __forceinline__ void turnstile_wait(unsigned long long *turnstile, unsigned phase)
{
#if __CUDA_ARCH__ >= 900
    for (unsigned ended = 0; !ended;) {
        asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
                     : "=r"(ended)
                     : "r"(shared_address(turnstile)), "r"(phase & 1)
                     : "memory");
    }
#endif
}

static __device__ __forceinline__ void tma_load(void *shared, const void *global, unsigned bytes,
                                                unsigned long long *turnstile)
{
    COVEY_TMA("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(
                  shared_address(shared)),
              "l"(__cvta_generic_to_global(global)), "r"(bytes), "r"(shared_address(turnstile)) : "memory");
}

/* One store, as a group of its own. */
static __device__ __forceinline__ void tma_store(void *global, const void *shared, unsigned bytes)
{
    COVEY_TMA("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;" ::"l"(__cvta_generic_to_global(global)),
              "r"(shared_address(shared)), "r"(bytes) : "memory");
    COVEY_TMA("cp.async.bulk.commit_group;" :: : "memory");
}

/* Waits until all stores but the latest have read their shared memory. */
static __device__ __forceinline__ void tma_wait_for_earlier_reads()
{
    COVEY_TMA("cp.async.bulk.wait_group.read 1;" :: : "memory");
}

static __device__ __forceinline__ void tma_wait_for_stores()
{
    COVEY_TMA("cp.async.bulk.wait_group 0;" :: : "memory");
}

#endif
