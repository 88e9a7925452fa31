/* Narrow transport's task (kernels/narrow_arguments.h) on host memory. */
#ifndef COVEY_CPU_NARROW_H
#define COVEY_CPU_NARROW_H

#include "base/settings.h"
#include "covey.h"
#include "kernels/narrow_arguments.h"

/* Does the elements from `first`, which starts a block, to `end`, which ends one or the task. `type` is float32 or
 * bfloat16, and `simd` comes from covey_cpu_simd. Every level writes the same bytes, since ranks may differ in it. */
void covey_cpu_narrow_task(covey_simd simd, covey_type type, covey_wire wire, const covey_narrow_task *task,
                           size_t first, size_t end);

#endif
