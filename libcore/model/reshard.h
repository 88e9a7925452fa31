/* The two ways to carry out a reshard's plan. */
#ifndef COVEY_MODEL_RESHARD_H
#define COVEY_MODEL_RESHARD_H

#include "model/model.h"
#include "model/reshard_plan.h"

/* In one kernel, if every rank's routes fit its argument. Otherwise it does nothing, and all ranks store false. */
covey_status covey_reshard_fuse(covey_model_run *run, const covey_reshard_plan *plan, bool *fits);

covey_status covey_reshard_compose(covey_model_run *run, const covey_reshard_plan *plan);

#endif
