/* IEEE arithmetic whatever the calling thread has set: round to nearest, keep subnormals, trap nothing.
 *
 * Reading the mode is cheap and writing it is not, so it is written only if it differs. The memory clobbers keep the
 * loads after the first write and the stores before the second, and with them the arithmetic in between.
 */
#ifndef COVEY_CPU_FLOAT_MODE_H
#define COVEY_CPU_FLOAT_MODE_H

#include <stdbool.h>
#include <stdint.h>

#if defined(__x86_64__)

typedef uint32_t covey_float_mode; /* MXCSR */
#define COVEY_FLOAT_MODE_IEEE 0x1f80U
#define COVEY_FLOAT_MODE_FLAGS 0x3fU

static inline covey_float_mode covey_float_mode_get(void)
{
    covey_float_mode mode = 0;
    __asm__ volatile("stmxcsr %0" : "=m"(mode));
    return mode;
}

static inline void covey_float_mode_set(covey_float_mode mode)
{
    __asm__ volatile("ldmxcsr %0" : : "m"(mode) : "memory");
}

#elif defined(__aarch64__)

typedef uint64_t covey_float_mode; /* FPCR */
#define COVEY_FLOAT_MODE_IEEE 0U
#define COVEY_FLOAT_MODE_FLAGS 0U

static inline covey_float_mode covey_float_mode_get(void)
{
    covey_float_mode mode = 0;
    __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
}

static inline void covey_float_mode_set(covey_float_mode mode)
{
    __asm__ volatile("msr fpcr, %0" : : "r"(mode) : "memory");
}

#else
#error "Covey runs on x86-64 and aarch64"
#endif

static inline bool covey_float_mode_is_ieee(covey_float_mode mode)
{
    return (mode & ~(covey_float_mode)COVEY_FLOAT_MODE_FLAGS) == COVEY_FLOAT_MODE_IEEE;
}

/* Returns the caller's mode, for covey_float_mode_leave. */
static inline covey_float_mode covey_float_mode_enter(void)
{
    const covey_float_mode mode = covey_float_mode_get();
    if (!covey_float_mode_is_ieee(mode)) {
        covey_float_mode_set(COVEY_FLOAT_MODE_IEEE);
    }
    return mode;
}

static inline void covey_float_mode_leave(covey_float_mode mode)
{
    if (!covey_float_mode_is_ieee(mode)) {
        covey_float_mode_set(mode);
    }
}

#endif
