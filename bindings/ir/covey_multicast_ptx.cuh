/* The multimem instructions, on a packet. Only floats of up to 32 bits have a vector form. A type and op that is not
 * listed traps, as does everything where the GPU or the compiler (before CUDA 12.2) lacks them. */
#ifndef COVEY_MULTICAST_PTX_CUH
#define COVEY_MULTICAST_PTX_CUH

#if __CUDA_ARCH__ >= 900 && !(__CUDACC_VER_MAJOR__ == 12 && __CUDACC_VER_MINOR__ < 2)

constexpr bool HAS_MULTIMEM = true;

/* X(type, op, form, the instruction's op, what ld_reduce accumulates in, the instruction's type) */
#define COVEY_MULTIMEM_INTEGER(X, type, form, sign, bits) \
    X(type, SUM, form, "add", "", ".u" bits)              \
    X(type, MIN, form, "min", "", sign bits)              \
    X(type, MAX, form, "max", "", sign bits)              \
    X(type, AND, form, "and", "", ".b" bits)              \
    X(type, OR, form, "or", "", ".b" bits)                \
    X(type, XOR, form, "xor", "", ".b" bits)
#define COVEY_MULTIMEM_FORMS(X)                                \
    X(FLOAT16, SUM, VECTOR, "add", ".acc::f32", ".v4.f16x2")   \
    X(BFLOAT16, SUM, VECTOR, "add", ".acc::f32", ".v4.bf16x2") \
    X(FLOAT32, SUM, VECTOR, "add", "", ".v4.f32")              \
    X(FLOAT64, SUM, LONGS, "add", "", ".f64")                  \
    COVEY_MULTIMEM_INTEGER(X, INT32, WORDS, ".s", "32")        \
    COVEY_MULTIMEM_INTEGER(X, UINT32, WORDS, ".u", "32")       \
    COVEY_MULTIMEM_INTEGER(X, INT64, LONGS, ".s", "64")        \
    COVEY_MULTIMEM_INTEGER(X, UINT64, LONGS, ".u", "64")

// clang-format off
#define COVEY_MULTIMEM_READ_VECTOR(instruction) \
    asm volatile(instruction " {%0, %1, %2, %3}, [%4];" \
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3]) : "l"(address) : "memory");
#define COVEY_MULTIMEM_READ_WORDS(instruction) \
    for (int i = 0; i < 4; i++) { \
        asm volatile(instruction " %0, [%1];" : "=r"(words[i]) : "l"(address + 4 * i) : "memory"); \
    }
#define COVEY_MULTIMEM_READ_LONGS(instruction) \
    for (int i = 0; i < 4; i += 2) { \
        u64 both; \
        asm volatile(instruction " %0, [%1];" : "=l"(both) : "l"(address + 4 * i) : "memory"); \
        words[i] = static_cast<unsigned>(both); \
        words[i + 1] = static_cast<unsigned>(both >> 32); \
    }
#define COVEY_MULTIMEM_WRITE_VECTOR(instruction) \
    asm volatile(instruction " [%0], {%1, %2, %3, %4};" \
                 : : "l"(address), "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]) : "memory");
#define COVEY_MULTIMEM_WRITE_WORDS(instruction) \
    for (int i = 0; i < 4; i++) { \
        asm volatile(instruction " [%0], %1;" : : "l"(address + 4 * i), "r"(words[i]) : "memory"); \
    }
#define COVEY_MULTIMEM_WRITE_LONGS(instruction) \
    for (int i = 0; i < 4; i += 2) { \
        const u64 both = static_cast<u64>(words[i + 1]) << 32 | words[i]; \
        asm volatile(instruction " [%0], %1;" : : "l"(address + 4 * i), "l"(both) : "memory"); \
    }
// clang-format on

#define COVEY_MULTIMEM_LOAD(TYPE, OP, form, verb, precision, suffix)                                \
    if (type == TYPE_##TYPE && op == OP_##OP) {                                                     \
        COVEY_MULTIMEM_READ_##form("multimem.ld_reduce.relaxed.sys.global." verb precision suffix); \
        return packet;                                                                              \
    }
#define COVEY_MULTIMEM_REDUCE(TYPE, OP, form, verb, precision, suffix)               \
    if (type == TYPE_##TYPE && op == OP_##OP) {                                      \
        COVEY_MULTIMEM_WRITE_##form("multimem.red.relaxed.sys.global." verb suffix); \
        return;                                                                      \
    }

__device__ __forceinline__ Packet multimem_load(const void *from, int type, int op)
{
    const u64 address = __cvta_generic_to_global(from);
    Packet packet = {};
    unsigned *words = packet.words;
    COVEY_MULTIMEM_FORMS(COVEY_MULTIMEM_LOAD)
    __trap();
    return packet;
}

__device__ __forceinline__ void multimem_store(void *to, Packet packet)
{
    const u64 address = __cvta_generic_to_global(to);
    const unsigned *words = packet.words;
    COVEY_MULTIMEM_WRITE_VECTOR("multimem.st.relaxed.sys.global.v4.f32")
}

__device__ __forceinline__ void multimem_reduce(void *to, Packet packet, int type, int op)
{
    const u64 address = __cvta_generic_to_global(to);
    const unsigned *words = packet.words;
    COVEY_MULTIMEM_FORMS(COVEY_MULTIMEM_REDUCE)
    __trap();
}

__device__ __forceinline__ void fence_aliases()
{
    asm volatile("fence.proxy.alias;" : : : "memory");
}

#else

constexpr bool HAS_MULTIMEM = false;

__device__ __forceinline__ Packet multimem_load(const void *, int, int)
{
    __trap();
    return {};
}

__device__ __forceinline__ void multimem_store(void *, Packet)
{
    __trap();
}

__device__ __forceinline__ void multimem_reduce(void *, Packet, int, int)
{
    __trap();
}

__device__ __forceinline__ void fence_aliases()
{
}

#endif
#endif
