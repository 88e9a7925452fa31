/* XLA maps a large result in host memory afresh for each run, and to fault its pages in takes longer than the
 * collective. So they are made huge, and idle cores fault them in ahead of it. Without one the caller does that first:
 * it is cheaper in bulk, and ranks do it side by side, whereas a fault inside the collective holds up all of them. */
#ifndef COVEY_XLA_PAGES_H
#define COVEY_XLA_PAGES_H

#include "call.h"

typedef struct covey_xla_pages covey_xla_pages;

/* It only saves time, so it cannot fail. The result, which may be NULL, is finished before the call returns to XLA. */
covey_xla_pages *covey_xla_pages_prepare(const covey_xla_call *call, int local_ranks);
void covey_xla_pages_finish(covey_xla_pages *pages);

#endif
