/* Facts about element types that covey.h does not export. */
#ifndef COVEY_BASE_TYPES_H
#define COVEY_BASE_TYPES_H

#include <stdbool.h>

#include "base/type_table.h"
#include "covey.h"

enum covey_type_class covey_type_class_of(covey_type type);

/* The type of a complex type's parts; any other type is its own. */
covey_type covey_type_real(covey_type type);

/* As in C, a complex number is aligned as its parts are. */
size_t covey_type_alignment(covey_type type);

/* What a custom op's functions see for a type: float32 for the narrower floats, and else the type itself. */
covey_type covey_type_widened(covey_type type);

/* As covey_op_name and covey_op_supports, for which a custom op is no op. */
const char *covey_builtin_op_name(covey_op op);
bool covey_builtin_op_supports(covey_op op, covey_type type);

#endif
