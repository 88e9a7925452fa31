/* The checks of a call that has a custom op. */
#ifndef COVEY_API_CUSTOM_OP_H
#define COVEY_API_CUSTOM_OP_H

#include "collective/operation.h"

/* Replaces the operation's op with its base and a reference to the custom op, which the caller releases even if this
 * fails, and checks it against the verb and the type. */
covey_status covey_custom_op_resolve(covey_operation *operation);

/* Once the buffers are located: checks that the op has code for their memory, and points the operation at its
 * arguments, which it converts into `values`. */
covey_status covey_custom_op_bind(const covey_comm *comm, covey_operation *operation, const covey_options *options,
                                  covey_parameter_values *values);

#endif
