#include "cpu/level.h"

#if defined(__x86_64__)
#define VECTOR_BYTES 64
#define VECTOR_TARGET __attribute__((target("avx512f,avx512bw,avx512dq,avx512vl")))
#define LEVEL covey_cpu_avx512
#include "cpu/loops.h"
#endif
