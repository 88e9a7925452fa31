/* The residual and the norm on host memory, to the bits of kernels/norm_finish.cuh. */
#include <float.h>
#include <math.h>
#include <string.h>

#include "comm/comm.h"
#include "cpu/float_mode.h"
#include "cpu/reduce.h"
#include "model/norm.h"

/* Each has room for a row. */
typedef struct workspace {
    covey_simd simd;
    float *weights, *values, *terms, *sums;
} workspace;

static void widen(covey_simd simd, covey_type type, float *values, const void *stored, size_t count)
{
    if (type == COVEY_FLOAT32) {
        memcpy(values, stored, count * sizeof *values);
    } else {
        covey_cpu_widen(simd, type, false, values, stored, count);
    }
}

static void narrow(covey_simd simd, covey_type type, void *stored, const float *values, size_t count)
{
    if (type == COVEY_FLOAT32) {
        memcpy(stored, values, count * sizeof *values);
        covey_cpu_make_canonical(simd, type, stored, count);
    } else {
        covey_cpu_narrow(simd, type, false, stored, values, count);
    }
}

/* Returns how many sums there are. A last term without a neighbour is one of them. */
static size_t add_neighbours(float *restrict sums, const float *restrict terms, size_t count)
{
    for (size_t i = 0; i < count / 2; i++) {
        sums[i] = terms[2 * i] + terms[2 * i + 1];
    }
    if (count % 2 != 0) {
        sums[count / 2] = terms[count - 1];
    }
    return (count + 1) / 2;
}

static float sum_of_squares(const workspace *space, size_t count)
{
    float *terms = space->terms;
    float *sums = space->sums;
    for (size_t i = 0; i < count; i++) {
        terms[i] = space->values[i] * space->values[i];
    }
    while (count > 1) {
        count = add_neighbours(sums, terms, count);
        float *const spare = terms;
        terms = sums;
        sums = spare;
    }
    return terms[0];
}

/* The largest magnitude, or NaN if there is one: its bits are larger than any number's. */
static float peak_of(const float *values, size_t count)
{
    int32_t most = 0;
    for (size_t i = 0; i < count; i++) {
        int32_t bits = 0;
        memcpy(&bits, &values[i], sizeof bits);
        bits &= INT32_MAX;
        most = bits > most ? bits : most;
    }
    float peak = 0;
    memcpy(&peak, &most, sizeof peak);
    return peak;
}

/* Turns the products of residual and weight into what is rounded to float8. */
static void quantize(const covey_norm *norm, const workspace *space, uint64_t token, float inverse)
{
    const float largest = norm->output_type == COVEY_FLOAT8_E4M3 ? 448.0F : 57344.0F;
    float *values = space->values;
    float scale = norm->scale != NULL ? *norm->scale : 1;
    if (norm->token_scales != NULL) {
        scale = peak_of(values, norm->hidden) * inverse / largest;
        scale = scale < FLT_MIN ? FLT_MIN : scale;
        narrow(space->simd, COVEY_FLOAT32, &norm->token_scales[token], &scale, 1);
    }
    const float reciprocal = 1 / scale;
    for (size_t i = 0; i < norm->hidden; i++) {
        const float value = values[i] * inverse * reciprocal;
        const float capped = value > largest ? largest : value;
        values[i] = capped < -largest ? -largest : capped;
    }
}

static void finish_token(const covey_norm *norm, const workspace *space, uint64_t token)
{
    const size_t hidden = norm->hidden;
    void *residual = norm->residual + token * covey_norm_row_bytes(norm);
    const void *addends[] = {residual, norm->input + token * covey_norm_row_bytes(norm)};
    covey_cpu_reducer(space->simd, norm->type, COVEY_SUM)(&(covey_reduction){
        .inputs = addends, .input_count = 2, .outputs = &residual, .output_count = 1, .count = hidden});

    float *values = space->values;
    widen(space->simd, norm->type, values, residual, hidden);
    const float inverse = 1 / sqrtf(sum_of_squares(space, hidden) / (float)hidden + norm->eps);
    const bool quantizes = norm->output_type != norm->type;
    const float factor = quantizes ? 1 : inverse;
    for (size_t i = 0; i < hidden; i++) {
        values[i] = values[i] * space->weights[i] * factor;
    }
    if (quantizes) {
        quantize(norm, space, token, inverse);
    }
    narrow(space->simd, norm->output_type, norm->output + token * hidden * covey_type_size(norm->output_type), values,
           hidden);
}

covey_status covey_norm_finish_on_host(covey_model_run *run, const covey_norm *norm)
{
    const size_t hidden = norm->hidden;
    void *memory = NULL;
    COVEY_TRY(covey_model_scratch(run, COVEY_NORM_SLOT_FLOATS, 4 * hidden * sizeof(float), &memory));
    float *floats = memory;
    const workspace space = {covey_cpu_simd((covey_simd)covey_comm_settings(run->comm)->simd), floats, floats + hidden,
                             floats + 2 * hidden, floats + 3 * hidden};
    const covey_float_mode mode = covey_float_mode_enter();
    widen(space.simd, norm->type, space.weights, norm->weight, hidden);
    for (uint64_t token = 0; token < norm->tokens; token++) {
        finish_token(norm, &space, token);
    }
    covey_float_mode_leave(mode);
    return COVEY_OK;
}
