/* The two ends of an average whose sum is made elsewhere. Pointers are aligned to the element only. */
#ifndef COVEY_CPU_AVERAGE_H
#define COVEY_CPU_AVERAGE_H

#include "base/settings.h"
#include "covey.h"

/* From integers of `type` to 64 bits. The two arrays may end at the same place. */
void covey_cpu_extend(covey_type type, void *output, const void *input, size_t count);

/* Divides as COVEY_AVG does, and gives `type`, which is not complex. Sums of integers have 64 bits, and others have
 * `type`. The two arrays may start at the same place. */
void covey_cpu_divide(covey_simd simd, covey_type type, void *output, const void *sums, size_t count, int divisor);

#endif
