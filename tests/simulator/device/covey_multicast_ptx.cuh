/* Stands in for bindings/ir/covey_multicast_ptx.cuh. The switch combines from the last GPU to the first, which is not
 * the order of the other algorithms. */
#ifndef COVEY_MULTICAST_PTX_CUH
#define COVEY_MULTICAST_PTX_CUH

constexpr bool HAS_MULTIMEM = __CUDA_ARCH__ >= 900;

struct Replicas {
    char *copies[simulator::max_replicas];
    unsigned count;

    Replicas(const void *address, simulator::Access access)
        : count(simulator::self->services->replicas(simulator::self, address, PACKET_BYTES, access, copies))
    {
    }
};

template <class Sum> static u64 fold_as(const u64 *elements, unsigned count, int type, int op)
{
    Sum sum = 0;
    for (unsigned i = count; i-- > 0;) {
        sum = accumulate(type, op, i == count - 1, sum, elements[i], 0);
    }
    return encode(type, sum);
}

static inline u64 fold_elements(const u64 *elements, unsigned count, int type, int op)
{
    assert(covey_multicast_takes(type, op));
    return type == TYPE_FLOAT64                       ? fold_as<double>(elements, count, type, op)
           : type >= TYPE_FLOAT16                     ? fold_as<float>(elements, count, type, op)
           : type == TYPE_INT32 || type == TYPE_INT64 ? fold_as<long long>(elements, count, type, op)
                                                      : fold_as<u64>(elements, count, type, op);
}

static inline Packet multimem_load(const void *from, int type, int op)
{
    const Replicas replicas(from, simulator::Access::read);
    const unsigned bytes = bytes_of(type);
    Packet packet;
    for (unsigned at = 0; at < PACKET_BYTES; at += bytes) {
        u64 elements[simulator::max_replicas];
        for (unsigned i = 0; i < replicas.count; i++) {
            elements[i] = 0;
            memcpy(&elements[i], replicas.copies[i] + at, bytes);
        }
        const u64 result = fold_elements(elements, replicas.count, type, op);
        memcpy(reinterpret_cast<char *>(&packet) + at, &result, bytes);
    }
    return packet;
}

static inline void multimem_store(void *to, Packet packet)
{
    const Replicas replicas(to, simulator::Access::write);
    for (unsigned i = 0; i < replicas.count; i++) {
        memcpy(replicas.copies[i], &packet, PACKET_BYTES);
    }
}

static inline void reduce_word(u64 *word, u64 operand, int type, int op)
{
    const unsigned bits = 8 * bytes_of(type);
    const u64 mask = ~0ull >> (64 - bits);
    u64 before = __atomic_load_n(word, __ATOMIC_RELAXED), after;
    do {
        after = 0;
        for (unsigned shift = 0; shift < 64; shift += bits) {
            const u64 elements[] = {before >> shift & mask, operand >> shift & mask};
            after |= fold_elements(elements, 2, type, op) << shift;
        }
    } while (!__atomic_compare_exchange_n(word, &before, after, false, __ATOMIC_SEQ_CST, __ATOMIC_RELAXED));
}

static inline void multimem_reduce(void *to, Packet packet, int type, int op)
{
    const Replicas replicas(to, simulator::Access::update);
    const ulonglong2 operand = simulator::bits_as<ulonglong2>(packet);
    for (unsigned i = 0; i < replicas.count; i++) {
        reduce_word(reinterpret_cast<u64 *>(replicas.copies[i]), operand.x, type, op);
        reduce_word(reinterpret_cast<u64 *>(replicas.copies[i]) + 1, operand.y, type, op);
    }
}

static inline void fence_aliases()
{
    __atomic_thread_fence(__ATOMIC_SEQ_CST);
}

#endif
