#include "cpu/level.h"

#if defined(__x86_64__)
#define VECTOR_BYTES 32
#define VECTOR_TARGET __attribute__((target("avx2,f16c")))
#define LEVEL covey_cpu_avx2
#include "cpu/loops.h"
#endif
