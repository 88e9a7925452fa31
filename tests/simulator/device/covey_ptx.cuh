/* Stands in for bindings/ir/covey_ptx.cuh. */
#ifndef COVEY_PTX_CUH
#define COVEY_PTX_CUH

static inline unsigned long long load_relaxed(const unsigned long long *word)
{
    simulator::touch(word, simulator::Access::poll);
    unsigned long long value = __atomic_load_n(word, __ATOMIC_ACQUIRE);
    simulator::self->services->polled(simulator::self, word, value);
    return value;
}

static inline unsigned long long load_acquire(const unsigned long long *word)
{
    return load_relaxed(word);
}

static inline void store_relaxed(unsigned long long *word, unsigned long long value)
{
    simulator::touch(word, simulator::Access::write);
    __atomic_store_n(word, value, __ATOMIC_RELEASE);
}

static inline void store_release(unsigned long long *word, unsigned long long value)
{
    store_relaxed(word, value);
}

static inline void store_relaxed_bytes(void *to, unsigned long long value, int bytes)
{
    __atomic_thread_fence(__ATOMIC_RELEASE);
    if (bytes == 1) {
        __stcg(static_cast<unsigned char *>(to), value);
    } else if (bytes == 2) {
        __stcg(static_cast<unsigned short *>(to), value);
    } else if (bytes == 4) {
        __stcg(static_cast<unsigned *>(to), value);
    } else {
        store_relaxed(static_cast<unsigned long long *>(to), value);
    }
}

static inline void add_release(unsigned long long *word, unsigned long long amount)
{
    atomicAdd_system(word, amount);
}

/* The two words travel apart, as they may on a GPU. */
static inline ulonglong2 load_pair_relaxed(const ulonglong2 *pair)
{
    simulator::touch(pair, simulator::Access::poll);
    ulonglong2 value = {__atomic_load_n(&pair->x, __ATOMIC_ACQUIRE), __atomic_load_n(&pair->y, __ATOMIC_ACQUIRE)};
    simulator::self->services->polled(simulator::self, pair, value.x + 3 * value.y);
    return value;
}

static inline void store_pair_relaxed(ulonglong2 *pair, ulonglong2 value)
{
    simulator::touch(pair, simulator::Access::write);
    __atomic_store_n(&pair->x, value.x, __ATOMIC_RELEASE);
    __atomic_store_n(&pair->y, value.y, __ATOMIC_RELEASE);
}

/* Lanes do not move together here, so the last of each line writes after the others, and reads before them. */
static inline bool ends_wide_line(const ulonglong2 *pair)
{
    return reinterpret_cast<unsigned long long>(pair) % 128 == 112;
}

static inline ulonglong2 load_wide_line(const ulonglong2 *pair)
{
    const unsigned long long flag = ends_wide_line(pair) ? load_relaxed(&pair->y) : 0;
    __syncwarp();
    return {load_relaxed(&pair->x), ends_wide_line(pair) ? flag : load_relaxed(&pair->y)};
}

static inline void store_wide_line(ulonglong2 *pair, ulonglong2 value)
{
    if (!ends_wide_line(pair)) {
        store_pair_relaxed(pair, value);
    }
    __syncwarp();
    if (ends_wide_line(pair)) {
        store_pair_relaxed(pair, value);
    }
}

static inline void fence_acquire_release()
{
    __atomic_thread_fence(__ATOMIC_ACQ_REL);
}

static inline void fence_sequential()
{
    __atomic_thread_fence(__ATOMIC_SEQ_CST);
}

static inline unsigned long long add_to_own_counter(unsigned long long *word, unsigned long long amount)
{
    simulator::touch(word, simulator::Access::own_update);
    return __atomic_fetch_add(word, amount, __ATOMIC_ACQ_REL);
}

static inline unsigned long long clock_nanoseconds()
{
    return simulator::self->services->nanoseconds();
}

static inline void sleep_nanoseconds(unsigned duration)
{
    __nanosleep(duration);
}

/* Kernels of one stream never overlap here. */
static inline void wait_for_earlier_kernel()
{
}

static inline void start_later_kernel()
{
}

#endif
