/* What one instruction set provides. Each level_*.c compiles the same loops for its own vectors. */
#ifndef COVEY_CPU_LEVEL_H
#define COVEY_CPU_LEVEL_H

#include "base/type_table.h"
#include "cpu/narrow.h"
#include "cpu/reduce.h"

#define COVEY_CPU_TYPE_SLOT(value, SUFFIX, ...) COVEY_CPU_TYPE_##SUFFIX,
#define COVEY_CPU_OP_SLOT(value, SUFFIX, ...) COVEY_CPU_OP_##SUFFIX,
enum { COVEY_REAL_TYPES(COVEY_CPU_TYPE_SLOT) COVEY_CPU_TYPES };
enum { COVEY_OPS(COVEY_CPU_OP_SLOT) COVEY_CPU_OPS };

typedef struct covey_cpu_level {
    covey_reducer reducers[COVEY_CPU_TYPES][COVEY_CPU_OPS]; /* NULL where the op does not take the type */
    void (*copy_streaming)(void *output, const void *input, size_t bytes);
    void (*widen)(covey_type type, bool shuffles, void *output, const void *input, size_t count);
    void (*narrow)(covey_type type, bool shuffles, void *output, const void *input, size_t count);
    bool (*holds_nan)(covey_type type, const void *elements, size_t count); /* of float32 or float64 */
    void (*narrow_task)(covey_type type, covey_wire wire, const covey_narrow_task *task, size_t first, size_t end);
} covey_cpu_level;

extern const covey_cpu_level covey_cpu_portable;
#if defined(__x86_64__)
extern const covey_cpu_level covey_cpu_avx2;
extern const covey_cpu_level covey_cpu_avx512;
#endif

/* COVEY_AVG of integers, which all levels share because no vector unit divides them. */
void covey_cpu_average_integers(const covey_reduction *reduction, covey_type type);

#endif
