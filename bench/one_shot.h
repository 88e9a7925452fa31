/* Runs the example one-shot all-reduce, examples/kernels/one_shot.cu, as a caller of Covey would. */
#ifndef BENCH_ONE_SHOT_H
#define BENCH_ONE_SHOT_H

#include "library.h"

/* Returns why the call cannot be made, or NULL. */
const char *one_shot_prepare(const job *job, const call *call);

/* The first call of each size is collective, and must not be captured. */
covey_status one_shot_launch(covey_comm *comm, const call *call);

#endif
