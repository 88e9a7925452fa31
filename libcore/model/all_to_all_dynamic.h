/* The all-to-all whose counts lie with its data. */
#ifndef COVEY_MODEL_ALL_TO_ALL_DYNAMIC_H
#define COVEY_MODEL_ALL_TO_ALL_DYNAMIC_H

#include "kernels/all_to_all_dynamic_arguments.h"
#include "model/model.h"

/* The body. Its arguments are a covey_dynamic_call. */
covey_status covey_all_to_all_dynamic_run(covey_model_run *run, const void *arguments);

#endif
