/* Every instruction with which the device library synchronises. Peers may be other GPUs or the host, so whatever
 * they can see has system scope: GPU scope passes every test on one card, and is wrong on two. */
#ifndef COVEY_PTX_CUH
#define COVEY_PTX_CUH

static __device__ __forceinline__ unsigned long long load_relaxed(const unsigned long long *word)
{
    unsigned long long value;
    asm volatile("ld.relaxed.sys.global.u64 %0, [%1];" : "=l"(value) : "l"(word) : "memory");
    return value;
}

static __device__ __forceinline__ unsigned long long load_acquire(const unsigned long long *word)
{
    unsigned long long value;
    asm volatile("ld.acquire.sys.global.u64 %0, [%1];" : "=l"(value) : "l"(word) : "memory");
    return value;
}

static __device__ __forceinline__ void store_relaxed(unsigned long long *word, unsigned long long value)
{
    asm volatile("st.relaxed.sys.global.u64 [%0], %1;" ::"l"(word), "l"(value) : "memory");
}

static __device__ __forceinline__ void store_release(unsigned long long *word, unsigned long long value)
{
    asm volatile("st.release.sys.global.u64 [%0], %1;" ::"l"(word), "l"(value) : "memory");
}

/* The low 1, 2, 4 or 8 bytes. */
static __device__ __forceinline__ void store_relaxed_bytes(void *to, unsigned long long value, int bytes)
{
    const unsigned low = static_cast<unsigned>(value);
    if (bytes == 1) {
        asm volatile("st.relaxed.sys.global.u8 [%0], %1;" ::"l"(to), "r"(low) : "memory");
    } else if (bytes == 2) {
        asm volatile("st.relaxed.sys.global.u16 [%0], %1;" ::"l"(to), "r"(low) : "memory");
    } else if (bytes == 4) {
        asm volatile("st.relaxed.sys.global.u32 [%0], %1;" ::"l"(to), "r"(low) : "memory");
    } else {
        store_relaxed(static_cast<unsigned long long *>(to), value);
    }
}

static __device__ __forceinline__ void add_release(unsigned long long *word, unsigned long long amount)
{
    asm volatile("red.release.sys.global.add.u64 [%0], %1;" ::"l"(word), "l"(amount) : "memory");
}

/* Two words in one 16-byte access. Each word is atomic by itself; the pair is not. */
static __device__ __forceinline__ ulonglong2 load_pair_relaxed(const ulonglong2 *pair)
{
    ulonglong2 value;
    asm volatile("ld.relaxed.sys.global.v2.u64 {%0, %1}, [%2];" : "=l"(value.x), "=l"(value.y) : "l"(pair) : "memory");
    return value;
}

static __device__ __forceinline__ void store_pair_relaxed(ulonglong2 *pair, ulonglong2 value)
{
    asm volatile("st.relaxed.sys.global.v2.u64 [%0], {%1, %2};" ::"l"(pair), "l"(value.x), "l"(value.y) : "memory");
}

/* A whole warp, with neighbouring pairs. Within a GPU and over NVLink, each 128 aligned bytes then move as one. */
static __device__ __forceinline__ ulonglong2 load_wide_line(const ulonglong2 *pair)
{
    __syncwarp();
    return load_pair_relaxed(pair);
}

static __device__ __forceinline__ void store_wide_line(ulonglong2 *pair, ulonglong2 value)
{
    __syncwarp();
    store_pair_relaxed(pair, value);
}

static __device__ __forceinline__ void fence_acquire_release()
{
    asm volatile("fence.acq_rel.sys;" ::: "memory");
}

/* Also orders an earlier store before a later load. */
static __device__ __forceinline__ void fence_sequential()
{
    asm volatile("fence.sc.sys;" ::: "memory");
}

/* Adds to a counter that only this GPU touches, and returns its old value. Whoever adds later sees all that this
 * thread had written or seen. */
static __device__ __forceinline__ unsigned long long add_to_own_counter(unsigned long long *word,
                                                                        unsigned long long amount)
{
    unsigned long long old;
    asm volatile("atom.acq_rel.gpu.global.add.u64 %0, [%1], %2;" : "=l"(old) : "l"(word), "l"(amount) : "memory");
    return old;
}

static __device__ __forceinline__ unsigned long long clock_nanoseconds()
{
    unsigned long long now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    return now;
}

static __device__ __forceinline__ void sleep_nanoseconds(unsigned duration)
{
    asm volatile("nanosleep.u32 %0;" ::"r"(duration));
}

/* In a launch that may overlap the end of the kernel before it: waits for that kernel and its writes. */
static __device__ __forceinline__ void wait_for_earlier_kernel()
{
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

/* Lets such a launch start before this kernel ends. */
static __device__ __forceinline__ void start_later_kernel()
{
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

#endif
