/* A call's algSelection. It names NCCL's kernels, so Covey checks it, and then chooses among its own. */
#ifndef COVEY_NCCL_SELECTION_H
#define COVEY_NCCL_SELECTION_H

#include "call.h"

/* Whether the text is well formed, and leaves an algorithm that NCCL has for that collective. */
bool nccl_selection_allows(const char *text, nccl_verb verb);

#endif
