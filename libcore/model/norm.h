/* All-reduce, residual and RMSNorm. */
#ifndef COVEY_MODEL_NORM_H
#define COVEY_MODEL_NORM_H

#include "model/model.h"

/* The checked arguments of a call, or of some of its tokens. */
typedef struct covey_norm {
    const char *input;
    char *residual;
    const char *weight;
    char *output;
    const float *scale;
    float *token_scales;
    uint64_t tokens, hidden;
    covey_type type, output_type;
    float eps;
} covey_norm;

static inline uint64_t covey_norm_row_bytes(const covey_norm *norm)
{
    return norm->hidden * covey_type_size(norm->type);
}

/* A covey_model_body, for a covey_norm. */
covey_status covey_norm_run(covey_model_run *run, const void *arguments);

/* All of it in one kernel. */
covey_status covey_norm_fuse(covey_model_run *run, const covey_norm *norm);

/* What follows the all-reduce: `input` holds the sums. */
covey_status covey_norm_finish_on_host(covey_model_run *run, const covey_norm *norm);
covey_status covey_norm_finish_on_gpu(covey_model_run *run, const covey_norm *norm);

enum { COVEY_NORM_SLOT_SUMS, COVEY_NORM_SLOT_FLOATS };

/* Loads the kernel that finishes. After the all-reduce is queued, that would wait for the peers. */
covey_status covey_norm_prepare_on_gpu(covey_model_run *run, const covey_norm *norm);

#endif
