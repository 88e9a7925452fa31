/* What `import covey` sees to in Python, for a process that has only this layer. */
#ifndef COVEY_NCCL_SURROUNDINGS_H
#define COVEY_NCCL_SURROUNDINGS_H

#include "interface.h"

/* Call it before creating a communicator, and not at load, so that a process that makes none pays nothing. It tells the
 * core where NVIDIA's wheels are, and fails if the process has loaded a core that is too old. */
ncclResult_t nccl_surroundings_prepare(const char *function);

#endif
