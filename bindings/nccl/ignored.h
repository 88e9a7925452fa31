/* The one line that lists what is set and has no effect. */
#ifndef COVEY_NCCL_IGNORED_H
#define COVEY_NCCL_IGNORED_H

#include "twins.h"

/* It goes to Covey's own log, so that it shows by default. It holds names, and never a value. */
void nccl_ignored_report(const nccl_reading *reading);

#endif
