/* Expert dispatch and combine, once their arguments have been checked. covey_models.h defines the results. */
#ifndef COVEY_MODEL_EXPERTS_H
#define COVEY_MODEL_EXPERTS_H

#include "covey_models.h"
#include "model/model.h"

/* ranks * max_tokens * top_k and the capacity are below 2^31, and a row with its scales has at most 1 GiB. */
typedef struct covey_experts_call {
    covey_routing routing;
    covey_scales scales; /* with a count of 0 if there are none */
    const void *input;
    void *output;
    int32_t *counts;      /* of a dispatch */
    const float *weights; /* of a combine, or NULL */
    uint64_t hidden;
    covey_type input_type, output_type;
} covey_experts_call;

covey_status covey_dispatch_on_host(covey_model_run *run, const covey_experts_call *call);
covey_status covey_combine_on_host(covey_model_run *run, const covey_experts_call *call);

covey_status covey_dispatch_on_gpu(covey_model_run *run, const covey_experts_call *call);
covey_status covey_combine_on_gpu(covey_model_run *run, const covey_experts_call *call);

#endif
