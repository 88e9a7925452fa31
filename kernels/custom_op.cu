/* The collectives' kernels, with a custom op inside. The caller's code comes first, in a namespace of its own, so that
 * it sees none of the kernels' names and they see none of its. libcore/collective/gpu_custom_op_source.c writes it. */
#include "custom_op_code.h"

#include "collectives.cu"
