/* Picks the instruction set at run time. */
#include "cpu/reduce.h"

#include "cpu/level.h"

#if defined(__x86_64__)

#include <cpuid.h>
#include <stdatomic.h>

/* __builtin_cpu_supports also asks whether the kernel saves the registers, but not every compiler's knows F16C. */
static covey_simd detect(void)
{
    __builtin_cpu_init();
    unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
    if (!__builtin_cpu_supports("avx2") || !__get_cpuid(1, &eax, &ebx, &ecx, &edx) || !(ecx & bit_F16C)) {
        return COVEY_SIMD_PORTABLE;
    }
    const bool has_avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                            __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
    return has_avx512 ? COVEY_SIMD_AVX512 : COVEY_SIMD_AVX2;
}

/* Remembered, because in a virtual machine CPUID takes microseconds. Threads that race store the same value. */
static covey_simd widest(void)
{
    static _Atomic covey_simd known = COVEY_SIMD_AUTO;
    covey_simd simd = atomic_load_explicit(&known, memory_order_relaxed);
    if (simd == COVEY_SIMD_AUTO) {
        simd = detect();
        atomic_store_explicit(&known, simd, memory_order_relaxed);
    }
    return simd;
}

static const covey_cpu_level *level_of(covey_simd simd)
{
    if (simd == COVEY_SIMD_AVX512) {
        return &covey_cpu_avx512;
    }
    return simd == COVEY_SIMD_AVX2 ? &covey_cpu_avx2 : &covey_cpu_portable;
}

#else

static covey_simd widest(void)
{
    return COVEY_SIMD_PORTABLE;
}

static const covey_cpu_level *level_of(covey_simd simd)
{
    (void)simd;
    return &covey_cpu_portable;
}

#endif

covey_simd covey_cpu_simd(covey_simd limit)
{
    const covey_simd simd = widest();
    return limit != COVEY_SIMD_AUTO && limit < simd ? limit : simd;
}

covey_reducer covey_cpu_reducer(covey_simd simd, covey_type type, covey_op op)
{
    return level_of(simd)->reducers[type][op];
}

void covey_cpu_widen(covey_simd simd, covey_type type, bool shuffles, void *output, const void *input, size_t count)
{
    level_of(simd)->widen(type, shuffles, output, input, count);
}

void covey_cpu_narrow(covey_simd simd, covey_type type, bool shuffles, void *output, const void *input, size_t count)
{
    level_of(simd)->narrow(type, shuffles, output, input, count);
}

void covey_cpu_narrow_task(covey_simd simd, covey_type type, covey_wire wire, const covey_narrow_task *task,
                           size_t first, size_t end)
{
    level_of(simd)->narrow_task(type, wire, task, first, end);
}

/* Looking costs far less than rewriting, which a sum of one term does. */
void covey_cpu_make_canonical(covey_simd simd, covey_type type, void *elements, size_t count)
{
    if ((type == COVEY_FLOAT32 || type == COVEY_FLOAT64) && level_of(simd)->holds_nan(type, elements, count)) {
        covey_cpu_reducer(simd, type, COVEY_SUM)(&(covey_reduction){.inputs = &(const void *){elements},
                                                                    .input_count = 1,
                                                                    .outputs = &elements,
                                                                    .output_count = 1,
                                                                    .count = count});
    }
}

void covey_cpu_copy_streaming(covey_simd simd, void *output, const void *input, size_t bytes)
{
    if (bytes > 0) {
        level_of(simd)->copy_streaming(output, input, bytes);
    }
}
