/* What every processor has: SSE2 on x86-64, and Advanced SIMD on aarch64. */
#define VECTOR_BYTES 16
#define VECTOR_TARGET
#define LEVEL covey_cpu_portable
#include "cpu/loops.h"
