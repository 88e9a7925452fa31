/* A vector of VECTOR_BYTES, which the including level defines, and everything that needs an intrinsic. */
#ifndef COVEY_CPU_VECTOR_H
#define COVEY_CPU_VECTOR_H

#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#if defined(__x86_64__)
#include <immintrin.h>
#else
#include <arm_neon.h>
#endif

/* Every caller passes constants, so that only one branch of each function is left. */
#define FOLDED static inline __attribute__((always_inline)) VECTOR_TARGET

#define VECTOR_OF(element, name) typedef element name __attribute__((vector_size(VECTOR_BYTES)))
VECTOR_OF(int8_t, int8s);
VECTOR_OF(uint8_t, uint8s);
VECTOR_OF(int16_t, int16s);
VECTOR_OF(uint16_t, uint16s);
VECTOR_OF(int32_t, int32s);
VECTOR_OF(uint32_t, uint32s);
VECTOR_OF(int64_t, int64s);
VECTOR_OF(uint64_t, uint64s);
VECTOR_OF(float, floats);
VECTOR_OF(double, doubles);

/* Bits of any type. A cast between vectors keeps the bits. */
typedef uint32s vector;
typedef vector unaligned_vector __attribute__((aligned(1), may_alias));

FOLDED vector vector_splat(uint64_t bits, int size)
{
    switch (size) {
    case 1:
        return (vector)((uint8s){0} + (uint8_t)bits);
    case 2:
        return (vector)((uint16s){0} + (uint16_t)bits);
    case 4:
        return (uint32s){0} + (uint32_t)bits;
    default:
        return (vector)((uint64s){0} + bits);
    }
}

/* `mask` is the result of a comparison. */
FOLDED vector vector_select(vector mask, vector chosen, vector otherwise)
{
    return (mask & chosen) | (~mask & otherwise);
}

FOLDED vector vector_load(const char *address)
{
    return *(const unaligned_vector *)address;
}

FOLDED void vector_store(char *address, vector value)
{
    *(unaligned_vector *)address = value;
}

/* The upper half is not defined. */
FOLDED vector vector_load_half(const char *address)
{
#if VECTOR_BYTES == 64
    return (vector)_mm512_castsi256_si512(_mm256_loadu_si256((const void *)address));
#elif VECTOR_BYTES == 32
    return (vector)_mm256_castsi128_si256(_mm_loadu_si128((const void *)address));
#else
    uint64_t half = 0;
    memcpy(&half, address, sizeof half);
    return (vector)(uint64s){half};
#endif
}

/* The _part forms touch only 1 to VECTOR_BYTES bytes. The lanes that are not loaded are 0. */
#if VECTOR_BYTES == 64

FOLDED vector vector_load_part(const char *address, size_t bytes)
{
    return (vector)_mm512_maskz_loadu_epi8(UINT64_MAX >> (64 - bytes), address);
}

FOLDED void vector_store_part(char *address, vector value, size_t bytes)
{
    _mm512_mask_storeu_epi8(address, UINT64_MAX >> (64 - bytes), (__m512i)value);
}

#else

/* A vector load of bytes that were just copied stalls, so a single float32 or float64 is moved in directly. */
static __attribute__((noinline)) VECTOR_TARGET vector vector_load_short(const char *address, size_t bytes)
{
    uint64_t word = 0;
    if (bytes == 4) {
        memcpy(&word, address, 4);
        return (vector)(uint64s){word};
    }
    if (bytes == 8) {
        memcpy(&word, address, 8);
        return (vector)(uint64s){word};
    }
    vector value = {0};
    memcpy(&value, address, bytes);
    return value;
}

static __attribute__((noinline)) VECTOR_TARGET void vector_store_short(char *address, vector value, size_t bytes)
{
    memcpy(address, &value, bytes);
}

FOLDED vector vector_load_part(const char *address, size_t bytes)
{
    return bytes == VECTOR_BYTES ? vector_load(address) : vector_load_short(address, bytes);
}

FOLDED void vector_store_part(char *address, vector value, size_t bytes)
{
    if (bytes == VECTOR_BYTES) {
        vector_store(address, value);
    } else {
        vector_store_short(address, value, bytes);
    }
}

#endif

/* `address` is aligned to the vector. Arm cores notice a stream of whole lines by themselves. */
FOLDED void vector_stream(char *address, vector value)
{
#if VECTOR_BYTES == 64
    _mm512_stream_si512((void *)address, (__m512i)value);
#elif VECTOR_BYTES == 32
    _mm256_stream_si256((__m256i *)address, (__m256i)value);
#elif defined(__x86_64__)
    _mm_stream_si128((__m128i *)address, (__m128i)value);
#else
    vector_store(address, value);
#endif
}

/* A release store does not order streamed stores. This does, for the acquire load that pairs with the caller's next. */
FOLDED void vector_stream_fence(void)
{
#if defined(__x86_64__)
    _mm_sfence();
#endif
}

/* The low or high half of a vector of float16, as float32, and back. */
#if VECTOR_BYTES == 64
#define VECTOR_HAS_FLOAT16 1

FOLDED vector vector_from_float16(vector packed, int half)
{
    const __m512i bits = (__m512i)packed;
    return (vector)_mm512_cvtph_ps(half ? _mm512_extracti64x4_epi64(bits, 1) : _mm512_castsi512_si256(bits));
}

FOLDED vector vector_to_float16(vector low, vector high)
{
    return (vector)_mm512_inserti64x4(_mm512_castsi256_si512(_mm512_cvtps_ph((__m512)low, _MM_FROUND_TO_NEAREST_INT)),
                                      _mm512_cvtps_ph((__m512)high, _MM_FROUND_TO_NEAREST_INT), 1);
}

#elif VECTOR_BYTES == 32
#define VECTOR_HAS_FLOAT16 1

FOLDED vector vector_from_float16(vector packed, int half)
{
    const __m256i bits = (__m256i)packed;
    return (vector)_mm256_cvtph_ps(half ? _mm256_extracti128_si256(bits, 1) : _mm256_castsi256_si128(bits));
}

FOLDED vector vector_to_float16(vector low, vector high)
{
    return (vector)_mm256_set_m128i(_mm256_cvtps_ph((__m256)high, _MM_FROUND_TO_NEAREST_INT),
                                    _mm256_cvtps_ph((__m256)low, _MM_FROUND_TO_NEAREST_INT));
}

#elif defined(__aarch64__)
#define VECTOR_HAS_FLOAT16 1

FOLDED vector vector_from_float16(vector packed, int half)
{
    const float16x8_t values = (float16x8_t)packed;
    return (vector)(half ? vcvt_high_f32_f16(values) : vcvt_f32_f16(vget_low_f16(values)));
}

FOLDED vector vector_to_float16(vector low, vector high)
{
    return (vector)vcvt_high_f16_f32(vcvt_f16_f32((float32x4_t)low), (float32x4_t)high);
}

#else
#define VECTOR_HAS_FLOAT16 0
#endif

#endif
