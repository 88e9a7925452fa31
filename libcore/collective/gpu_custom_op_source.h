/* Writes the header through which a custom op's code enters kernels/custom_op.cu. */
#ifndef COVEY_COLLECTIVE_GPU_CUSTOM_OP_SOURCE_H
#define COVEY_COLLECTIVE_GPU_CUSTOM_OP_SOURCE_H

#include "collective/custom_op.h"

/* For calls of `type`. The text is for free(). */
covey_status covey_gpu_custom_op_write_source(const covey_custom_op *op, covey_type type, char **text);

#endif
