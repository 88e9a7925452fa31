/* The parameters of a custom op, parsed from their C declarations. */
#ifndef COVEY_COLLECTIVE_CUSTOM_OP_PARAMETERS_H
#define COVEY_COLLECTIVE_CUSTOM_OP_PARAMETERS_H

#include <stdbool.h>

#include "covey.h"

#define COVEY_PARAMETER_NAME_BYTES 64

typedef struct covey_op_parameter {
    char name[COVEY_PARAMETER_NAME_BYTES];
    const char *declaration; /* as written, within the text that was parsed, so without a NUL */
    int declaration_length;
    int32_t type; /* of the scalar or of what is pointed to, where COVEY_TYPE_NONE is void or the caller's own type */
    bool is_pointer;
} covey_op_parameter;

typedef struct covey_parameters {
    int count;
    covey_op_parameter each[COVEY_OP_MAX_PARAMETERS];
} covey_parameters;

/* One call's arguments. Word k has parameter k in its low bytes, as the parameter's own type, and zeroes above. */
typedef struct covey_parameter_values {
    uint64_t words[COVEY_OP_MAX_PARAMETERS];
} covey_parameter_values;

/* `text` may be NULL, and must outlive the result. `op` is a name for errors. */
covey_status covey_parameters_parse(const char *op, const char *text, covey_parameters *parameters);

#endif
