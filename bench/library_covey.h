/* What the parts of the harness that call Covey share. */
#ifndef BENCH_LIBRARY_COVEY_H
#define BENCH_LIBRARY_COVEY_H

#include "covey.h"

/* Ends this rank with Covey's message, unless all is well. */
void require_covey(covey_status status);

#endif
