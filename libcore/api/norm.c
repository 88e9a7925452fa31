/* The entry point of all-reduce, residual and RMSNorm. */
#include "model/norm.h"

#include <math.h>

#include "api/model.h"

typedef struct array {
    const char *role;
    const void *memory;
    uint64_t bytes;
    size_t alignment;
    bool is_written;
} array;

static const char *name_of(covey_type type)
{
    const char *name = covey_type_name(type);
    return name != NULL ? name : "no covey_type";
}

static covey_status check_numbers(const char *name, const covey_norm *norm)
{
    if (norm->type != COVEY_FLOAT16 && norm->type != COVEY_BFLOAT16 && norm->type != COVEY_FLOAT32) {
        return COVEY_REFUSE("%s: the type is %s; it must be float16, bfloat16 or float32", name, name_of(norm->type));
    }
    if (norm->hidden == 0 || norm->hidden > COVEY_MAX_HIDDEN) {
        return COVEY_REFUSE("%s: the hidden size is %llu; it must be from 1 to %d", name,
                            (unsigned long long)norm->hidden, COVEY_MAX_HIDDEN);
    }
    if (!isfinite(norm->eps) || norm->eps < 0) {
        return COVEY_REFUSE("%s: eps is %g; it must be finite, and not negative", name, (double)norm->eps);
    }
    return COVEY_OK;
}

static covey_status read_quantization(const char *name, const covey_quantization *given, covey_norm *norm)
{
    covey_quantization known = COVEY_QUANTIZATION_INIT;
    COVEY_TRY(covey_read_struct(name, "COVEY_QUANTIZATION_INIT", given, &known, sizeof known));
    if (known.type != COVEY_FLOAT8_E4M3 && known.type != COVEY_FLOAT8_E5M2) {
        return COVEY_REFUSE("%s: the quantized output is %s; it must be float8_e4m3 or float8_e5m2", name,
                            name_of((covey_type)known.type));
    }
    if (known.scale != NULL && known.token_scales != NULL) {
        return COVEY_REFUSE("%s: pass a scale to use, or token_scales to compute, but not both", name);
    }
    if (known.reserved != 0) {
        return COVEY_REFUSE("%s: the quantization's reserved field must be 0", name);
    }
    norm->output_type = (covey_type)known.type;
    norm->scale = known.scale;
    norm->token_scales = known.token_scales;
    return COVEY_OK;
}

enum { INPUT, OUTPUT, RESIDUAL, WEIGHT, SCALE, TOKEN_SCALES, ARRAYS };

static covey_status check_arrays(covey_model_entry *entry, const array arrays[ARRAYS], bool is_in_place)
{
    for (int i = 0; i < ARRAYS; i++) {
        const array *one = &arrays[i];
        if (is_in_place && i == INPUT) {
            continue;
        }
        COVEY_TRY(covey_model_buffer(entry, one->role, one->memory, one->bytes, one->alignment));
        for (const array *other = arrays + is_in_place; other < one; other++) {
            if (one->is_written || other->is_written) {
                COVEY_TRY(covey_model_apart(entry, other->role, other->memory, other->bytes, one->role, one->memory,
                                            one->bytes));
            }
        }
    }
    return COVEY_OK;
}

covey_status covey_all_reduce_rms_norm(covey_comm *comm, const void *input, void *residual, const void *weight,
                                       void *output, uint64_t tokens, uint64_t hidden, covey_type type, float eps,
                                       const covey_quantization *quantization, const covey_options *options)
{
    covey_model_entry entry;
    COVEY_TRY(covey_model_begin(&entry, comm, COVEY_VERB_ALL_REDUCE_RMS_NORM, options));
    covey_norm norm = {input, residual, weight, output, NULL, NULL, tokens, hidden, type, type, eps};
    COVEY_TRY(check_numbers(entry.name, &norm));
    if (quantization != NULL) {
        COVEY_TRY(read_quantization(entry.name, quantization, &norm));
    }
    const size_t element = covey_type_size(type);
    const size_t output_element = covey_type_size(norm.output_type);
    uint64_t bytes = 0;
    COVEY_TRY(covey_model_bytes(&entry, "input", tokens, hidden, element, &bytes));
    const bool is_in_place = output == input && quantization == NULL;
    const array arrays[ARRAYS] = {
        [INPUT] = {"input", input, bytes, element, false},
        [OUTPUT] = {is_in_place ? "input" : "output", output, tokens * hidden * output_element, output_element, true},
        [RESIDUAL] = {"residual", residual, bytes, element, true},
        [WEIGHT] = {"weight", weight, hidden * element, element, false},
        [SCALE] = {"scale", norm.scale, norm.scale != NULL ? sizeof(float) : 0, sizeof(float), false},
        [TOKEN_SCALES] = {"token_scales", norm.token_scales, norm.token_scales != NULL ? tokens * sizeof(float) : 0,
                          sizeof(float), true}};
    COVEY_TRY(check_arrays(&entry, arrays, is_in_place));
    const covey_model_call call = {.terms = {.type = type, .count = tokens, .width = (uint32_t)hidden},
                                   .bytes = bytes,
                                   .body = covey_norm_run,
                                   .arguments = &norm,
                                   .argument_bytes = sizeof norm,
                                   .outputs = {{output, arrays[OUTPUT].bytes, norm.output_type},
                                               {residual, bytes, type},
                                               {norm.token_scales, arrays[TOKEN_SCALES].bytes, COVEY_FLOAT32}}};
    return covey_model_issue(&entry, &call);
}
