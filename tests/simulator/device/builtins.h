/* CUDA's built-ins, for a kernel that is compiled as C++ and runs as fibers. It precedes every source file.
 * The marks __simulator_*__ are for compiler/translate.cpp. */
#ifndef COVEY_SIMULATOR_BUILTINS_H
#define COVEY_SIMULATOR_BUILTINS_H

#include "abi.h"

typedef decltype(sizeof(0)) size_t;
typedef decltype((char *)0 - (char *)0) ptrdiff_t;

#define __device__
#define __host__
#define __constant__
#define __forceinline__ inline
#define __noinline__ __attribute__((noinline))
#define __global__ __simulator_global__
#define __grid_constant__ __simulator_grid_constant__
#define __launch_bounds__(threads, ...) __simulator_bounds__(threads)
#define __maxnreg__(registers)
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __builtin_assume(condition) ((void)0)
/* One host thread runs all blocks of a launch, and swaps the module's thread-local storage with the block. */
#define __shared__ __simulator_shared__

#define SIMULATOR_EXPORT extern "C" __attribute__((visibility("default"), used))
#define SIMULATOR_INLINE inline __attribute__((always_inline))

namespace simulator
{

__attribute__((weak)) __thread Thread *self;

SIMULATOR_EXPORT inline Thread **simulator_self(unsigned version)
{
    return version == abi_version ? &self : nullptr;
}

template <class T> struct Same {
    typedef T Type;
};

template <class T> struct Value : Same<T> {};
template <class T> struct Value<T &> : Same<T> {};
template <int...> struct Indices {};

template <class Sequence, class... Types> struct Signature;
template <int... index, class... Types> struct Signature<Indices<index...>, Types...> {
    static constexpr Parameter parameters[] = {{sizeof(Types), alignof(Types)}..., {}};
    static void call(void *kernel, void *const *arguments)
    {
        ((void (*)(Types...))kernel)(*(typename Value<Types>::Type *)arguments[index]...);
    }
};

template <class... Types> constexpr Entry entry_of(void (*)(Types...), unsigned max_threads)
{
    typedef Signature<Indices<__integer_pack(sizeof...(Types))...>, Types...> Described;
    return {Described::call, Described::parameters, sizeof...(Types), max_threads};
}

template <class To, class From> SIMULATOR_INLINE To bits_as(From from)
{
    static_assert(sizeof(To) == sizeof(From));
    To to;
    __builtin_memcpy(&to, &from, sizeof to);
    return to;
}

template <class T> SIMULATOR_INLINE void touch(const volatile T *address, Access access)
{
    self->services->access(self, address, sizeof(T), access);
}

template <class T> SIMULATOR_INLINE T load(const T *address)
{
    touch(address, Access::read);
    return *address;
}

template <class T> SIMULATOR_INLINE void store(T *address, T value)
{
    touch(address, Access::write);
    *address = value;
}

template <class T, class Change> T update(T *address, Change change)
{
    touch(address, Access::update);
    T old = *(volatile T *)address;
    T changed;
    do {
        changed = change(old);
    } while (!__atomic_compare_exchange(address, &old, &changed, false, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST));
    unsigned long long bits = 0;
    __builtin_memcpy(&bits, &old, sizeof old);
    self->services->polled(self, address, bits);
    return old;
}

template <class T> T shuffle(unsigned mask, T value, unsigned source)
{
    static_assert(sizeof(T) <= 8);
    unsigned long long bits = 0;
    __builtin_memcpy(&bits, &value, sizeof value);
    bits = self->services->meet_warp(self, WarpOperation::shuffle, mask, bits, source);
    __builtin_memcpy(&value, &bits, sizeof value);
    return value;
}

SIMULATOR_INLINE unsigned lane()
{
    return self->number % 32;
}

} // namespace simulator

#define threadIdx (simulator::self->thread_index)
#define blockIdx (simulator::self->block_index)
#define blockDim (simulator::self->block_size)
#define gridDim (simulator::self->grid_size)
constexpr int warpSize = 32;
typedef simulator::Index uint3;

struct dim3 : uint3 {
    constexpr dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : uint3{x, y, z}
    {
    }
    constexpr dim3(uint3 index) : uint3(index)
    {
    }
};

/* The rest is a table, and reads best with an entry on each line. */
// clang-format off

#define SIMULATOR_PAIR(name, T) \
    struct alignas(2 * sizeof(T)) name { T x, y; }; \
    SIMULATOR_INLINE name make_##name(T x, T y) { return {x, y}; }
#define SIMULATOR_QUAD(name, T) \
    struct alignas(4 * sizeof(T)) name { T x, y, z, w; }; \
    SIMULATOR_INLINE name make_##name(T x, T y, T z, T w) { return {x, y, z, w}; }
#define SIMULATOR_TRIPLE(name, T) \
    struct name { T x, y, z; }; \
    SIMULATOR_INLINE name make_##name(T x, T y, T z) { return {x, y, z}; }
SIMULATOR_TRIPLE(int3, int)
SIMULATOR_TRIPLE(float3, float)
SIMULATOR_TRIPLE(double3, double)
SIMULATOR_PAIR(char2, signed char)
SIMULATOR_PAIR(uchar2, unsigned char)
SIMULATOR_PAIR(short2, short)
SIMULATOR_QUAD(char4, signed char)
SIMULATOR_QUAD(short4, short)
SIMULATOR_QUAD(ushort4, unsigned short)
SIMULATOR_PAIR(int2, int)
SIMULATOR_PAIR(uint2, unsigned)
SIMULATOR_PAIR(ushort2, unsigned short)
SIMULATOR_PAIR(longlong2, long long)
SIMULATOR_PAIR(ulonglong2, unsigned long long)
SIMULATOR_PAIR(float2, float)
SIMULATOR_PAIR(double2, double)
SIMULATOR_QUAD(uchar4, unsigned char)
SIMULATOR_QUAD(int4, int)
SIMULATOR_QUAD(uint4, unsigned)
SIMULATOR_QUAD(float4, float)

#define SIMULATOR_LOAD(name) template <class T> SIMULATOR_INLINE T name(const T *from) { return simulator::load(from); }
#define SIMULATOR_STORE(name) \
    template <class T> SIMULATOR_INLINE void name(T *to, typename simulator::Same<T>::Type value) \
    { simulator::store(to, value); }
SIMULATOR_LOAD(__ldg)
SIMULATOR_LOAD(__ldca)
SIMULATOR_LOAD(__ldcg)
SIMULATOR_LOAD(__ldcs)
SIMULATOR_LOAD(__ldcv)
SIMULATOR_LOAD(__ldlu)
SIMULATOR_STORE(__stcg)
SIMULATOR_STORE(__stcs)
SIMULATOR_STORE(__stwb)
SIMULATOR_STORE(__stwt)

#define SIMULATOR_ATOMIC(name, result) \
    template <class T> T name(T *address, typename simulator::Same<T>::Type value) \
    { return simulator::update(address, [=](T old) -> T { return result; }); } \
    template <class T> T name##_system(T *address, typename simulator::Same<T>::Type value) \
    { return name(address, value); } \
    template <class T> T name##_block(T *address, typename simulator::Same<T>::Type value) \
    { return name(address, value); }
SIMULATOR_ATOMIC(atomicAdd, old + value)
SIMULATOR_ATOMIC(atomicSub, old - value)
SIMULATOR_ATOMIC(atomicExch, value)
SIMULATOR_ATOMIC(atomicMax, old > value ? old : value)
SIMULATOR_ATOMIC(atomicMin, old < value ? old : value)
SIMULATOR_ATOMIC(atomicAnd, old & value)
SIMULATOR_ATOMIC(atomicOr, old | value)
SIMULATOR_ATOMIC(atomicXor, old ^ value)
SIMULATOR_ATOMIC(atomicInc, old >= value ? 0 : old + 1)
SIMULATOR_ATOMIC(atomicDec, old == 0 || old > value ? value : old - 1)
template <class T>
T atomicCAS(T *address, typename simulator::Same<T>::Type expected, typename simulator::Same<T>::Type value)
{ return simulator::update(address, [=](T old) { return old == expected ? value : old; }); }
#define atomicCAS_system atomicCAS

inline void __threadfence_block() { __atomic_thread_fence(__ATOMIC_SEQ_CST); }
inline void __threadfence() { __atomic_thread_fence(__ATOMIC_SEQ_CST); }
inline void __threadfence_system() { __atomic_thread_fence(__ATOMIC_SEQ_CST); }
inline void __nanosleep(unsigned) { simulator::self->services->pause(simulator::self); }
inline void __trap() { simulator::self->services->trap(simulator::self); }

inline long long clock64() { return simulator::self->services->nanoseconds(); }
#define assert(condition) ((condition) ? (void)0 : __trap())

inline size_t __cvta_generic_to_shared(const void *address) { return (const char *)address - simulator::self->shared; }
inline void *__cvta_shared_to_generic(size_t offset) { return simulator::self->shared + offset; }
inline size_t __cvta_generic_to_global(const void *address) { return (size_t)address; }
inline unsigned __isShared(const void *address)
{ return __cvta_generic_to_shared(address) < simulator::self->shared_bytes; }
__noinline__ inline unsigned __isLocal(const void *address) /* above this frame, on a stack of 32 KiB */
{ return (size_t)address - (size_t)__builtin_frame_address(0) < (32 << 10); }
inline unsigned __isGlobal(const void *address) { return !__isShared(address) && !__isLocal(address); }

inline int __syncthreads_count(int yes) { return simulator::self->services->meet_block(simulator::self, yes).yes; }
inline void __syncthreads() { __syncthreads_count(0); }
inline int __syncthreads_or(int yes) { return __syncthreads_count(yes) != 0; }
inline int __syncthreads_and(int yes) { return __syncthreads_count(!yes) == 0; }

inline unsigned __activemask() /* as if no warp ever diverged */
{
    unsigned lanes = blockDim.x * blockDim.y * blockDim.z - simulator::self->number / 32 * 32;
    return lanes < 32 ? (1u << lanes) - 1 : ~0u;
}
inline void __syncwarp(unsigned mask = ~0u)
{ simulator::self->services->meet_warp(simulator::self, simulator::WarpOperation::sync, mask, 0, 0); }
inline unsigned __ballot_sync(unsigned mask, int yes)
{ return simulator::self->services->meet_warp(simulator::self, simulator::WarpOperation::ballot, mask, yes != 0, 0); }
inline int __any_sync(unsigned mask, int yes) { return __ballot_sync(mask, yes) != 0; }
inline int __all_sync(unsigned mask, int yes) { return __ballot_sync(mask, !yes) == 0; }
template <class T> T __shfl_sync(unsigned mask, T value, int source, int width = 32)
{ return simulator::shuffle(mask, value, (simulator::lane() & -width) | (source & (width - 1))); }
template <class T> T __shfl_xor_sync(unsigned mask, T value, int flip, int width = 32)
{ return simulator::shuffle(mask, value, (simulator::lane() ^ flip) % 32 / width > simulator::lane() / width
                                          ? simulator::lane() : (simulator::lane() ^ flip) % 32); }
template <class T> T __shfl_up_sync(unsigned mask, T value, unsigned step, int width = 32)
{ return simulator::shuffle(mask, value, simulator::lane() - (simulator::lane() % width >= step ? step : 0)); }
template <class T> T __shfl_down_sync(unsigned mask, T value, unsigned step, int width = 32)
{ return simulator::shuffle(mask, value, simulator::lane() + (simulator::lane() % width + step < width ? step : 0)); }

SIMULATOR_INLINE float __uint_as_float(unsigned bits) { return simulator::bits_as<float>(bits); }
SIMULATOR_INLINE float __int_as_float(int bits) { return simulator::bits_as<float>(bits); }
SIMULATOR_INLINE unsigned __float_as_uint(float value) { return simulator::bits_as<unsigned>(value); }
SIMULATOR_INLINE int __float_as_int(float value) { return simulator::bits_as<int>(value); }
SIMULATOR_INLINE double __longlong_as_double(long long bits) { return simulator::bits_as<double>(bits); }
SIMULATOR_INLINE long long __double_as_longlong(double value) { return simulator::bits_as<long long>(value); }
inline double __hiloint2double(int high, int low) { return simulator::bits_as<double>(make_int2(low, high)); }
inline int __double2hiint(double value) { return simulator::bits_as<int2>(value).y; }
inline int __double2loint(double value) { return simulator::bits_as<int2>(value).x; }

#define SIMULATOR_ARITHMETIC(name, sign) \
    SIMULATOR_INLINE float __f##name##_rn(float a, float b) { return a sign b; } \
    SIMULATOR_INLINE double __d##name##_rn(double a, double b) { return a sign b; }
SIMULATOR_ARITHMETIC(add, +)
SIMULATOR_ARITHMETIC(sub, -)
SIMULATOR_ARITHMETIC(mul, *)
SIMULATOR_ARITHMETIC(div, /)

#define SIMULATOR_UNARY(name) \
    inline float name##f(float a) { return __builtin_##name##f(a); } \
    inline float name(float a) { return __builtin_##name##f(a); } \
    template <class T> double name(T a) { return __builtin_##name(a); }
#define SIMULATOR_BINARY(name) \
    inline float name##f(float a, float b) { return __builtin_##name##f(a, b); } \
    inline float name(float a, float b) { return __builtin_##name##f(a, b); } \
    template <class A, class B> double name(A a, B b) { return __builtin_##name(a, b); }
SIMULATOR_UNARY(fabs) SIMULATOR_UNARY(sqrt) SIMULATOR_UNARY(cbrt) SIMULATOR_UNARY(erf)
SIMULATOR_UNARY(exp) SIMULATOR_UNARY(exp2) SIMULATOR_UNARY(expm1)
SIMULATOR_UNARY(log) SIMULATOR_UNARY(log2) SIMULATOR_UNARY(log10) SIMULATOR_UNARY(log1p)
SIMULATOR_UNARY(sin) SIMULATOR_UNARY(cos) SIMULATOR_UNARY(tan) SIMULATOR_UNARY(tanh)
SIMULATOR_UNARY(asin) SIMULATOR_UNARY(acos) SIMULATOR_UNARY(atan)
SIMULATOR_UNARY(floor) SIMULATOR_UNARY(ceil) SIMULATOR_UNARY(trunc) SIMULATOR_UNARY(round) SIMULATOR_UNARY(rint)
SIMULATOR_BINARY(fmin) SIMULATOR_BINARY(fmax) SIMULATOR_BINARY(fmod) SIMULATOR_BINARY(copysign)
SIMULATOR_BINARY(pow) SIMULATOR_BINARY(hypot) SIMULATOR_BINARY(atan2)
inline float fmaf(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
inline float fma(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
inline double fma(double a, double b, double c) { return __builtin_fma(a, b, c); }
inline float rsqrtf(float a) { return 1 / sqrtf(a); }
template <class T> auto rsqrt(T a) { return 1 / sqrt(a); }
inline float __expf(float a) { return expf(a); }
inline float __logf(float a) { return logf(a); }
inline float __fdividef(float a, float b) { return a / b; }
inline float __fsqrt_rn(float a) { return sqrtf(a); }
inline float __fmaf_rn(float a, float b, float c) { return fmaf(a, b, c); }
inline int __float2int_rn(float a) { return (int)rintf(a); }
template <class T> T abs(T value) { return value <= 0 ? 0 - value : value; }
inline long long llabs(long long value) { return abs(value); }
template <class T> bool isinf(T value) { return __builtin_isinf(value); }
template <class T> bool isfinite(T value) { return __builtin_isfinite(value); }
template <class T> bool isnan(T value) { return value != value; }
template <class T> bool signbit(T value) { return __builtin_signbit(value); }
template <class A, class B> SIMULATOR_INLINE auto min(A a, B b) { return b < a || a != a ? +b : +a; }
template <class A, class B> SIMULATOR_INLINE auto max(A a, B b) { return a < b || a != a ? +b : +a; }

inline int __ffs(int bits) { return __builtin_ffs(bits); }
inline int __ffsll(long long bits) { return __builtin_ffsll(bits); }
inline int __clz(int bits) { return bits ? __builtin_clz(bits) : 32; }
inline int __clzll(long long bits) { return bits ? __builtin_clzll(bits) : 64; }
inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
inline int __popcll(unsigned long long bits) { return __builtin_popcountll(bits); }
inline unsigned __umulhi(unsigned a, unsigned b) { return (unsigned long long)a * b >> 32; }
inline unsigned long long __umul64hi(unsigned long long a, unsigned long long b)
{ return (unsigned __int128)a * b >> 64; }
inline unsigned __funnelshift_r(unsigned low, unsigned high, unsigned shift)
{ return ((unsigned long long)high << 32 | low) >> shift % 32; }
inline unsigned __funnelshift_l(unsigned low, unsigned high, unsigned shift)
{ return ((unsigned long long)high << 32 | low) << shift % 32 >> 32; }
inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selector)
{
    unsigned result = 0;
    for (int i = 0; i < 4; i++) {
        result |= (((unsigned long long)high << 32 | low) >> 8 * (selector >> 4 * i & 7) & 0xff) << 8 * i;
    }
    return result;
}

#define memcpy __builtin_memcpy
#define memset __builtin_memset
extern "C" int printf(const char *format, ...);

// clang-format on

#endif
