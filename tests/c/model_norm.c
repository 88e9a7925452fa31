/* All-reduce, residual and RMSNorm on host memory, in buffers of exactly the call's size, so that sanitizers see every
 * stray access. tests/acceptance/test_norm.py checks its rounding. */
#include <math.h>

#include "check.h"
#include "covey_models.h"

enum { RANKS = 3, TOKENS = 3 };

#define REFUSED(call, part) CHECK_ERROR(call, COVEY_ERROR_ARGUMENT, part)

static float sign_of(size_t index)
{
    return index % 3 == 0 ? -1 : 1;
}

/* Token t's new residual is 2 << t throughout, but for signs, so that its norm is exact. */
static void norm_rows(covey_comm *comm, size_t hidden, bool quantizes)
{
    const size_t count = TOKENS * hidden;
    float *x = malloc(count * sizeof *x);
    float *residual = malloc(count * sizeof *residual);
    float *weight = malloc(hidden * sizeof *weight);
    float *scales = malloc(TOKENS * sizeof *scales);
    uint8_t *codes = malloc(count);
    CHECK(x != NULL && residual != NULL && weight != NULL && scales != NULL && codes != NULL);
    for (size_t i = 0; i < count; i++) {
        x[i] = sign_of(i) * (float)(covey_comm_rank(comm) + 1);
        residual[i] = sign_of(i) * (float)((2 << i / hidden) - 6);
        weight[i % hidden] = i % hidden == 0 ? 7 : 3.5F;
    }
    covey_quantization quantization = COVEY_QUANTIZATION_INIT;
    quantization.token_scales = scales;
    CHECK_OK(covey_all_reduce_rms_norm(comm, x, residual, weight, quantizes ? (void *)codes : x, TOKENS, hidden,
                                       COVEY_FLOAT32, 0, quantizes ? &quantization : NULL, NULL));
    for (size_t i = 0; i < count; i++) {
        CHECK(residual[i] == sign_of(i) * (float)(2 << i / hidden));
        if (quantizes) {
            CHECK(scales[i / hidden] == 7.0F / 448);
            CHECK(codes[i] == ((i % hidden == 0 ? 0x7e : 0x76) | (sign_of(i) < 0 ? 0x80 : 0)));
        } else {
            CHECK(x[i] == sign_of(i) * weight[i % hidden]);
        }
    }
    free(codes);
    free(scales);
    free(weight);
    free(residual);
    free(x);
}

static void refuse_mistakes(covey_comm *comm)
{
    float x[4] = {0};
    float sum[4] = {0};
    const float weight[4] = {0};
    uint8_t codes[4];
    const covey_type type = COVEY_FLOAT32;
    REFUSED(covey_all_reduce_rms_norm(comm, x, NULL, weight, x, 1, 4, type, 0, NULL, NULL), "residual is NULL");
    REFUSED(covey_all_reduce_rms_norm(comm, x, sum, NULL, x, 1, 4, type, 0, NULL, NULL), "weight is NULL");
    REFUSED(covey_all_reduce_rms_norm(comm, x, (char *)sum + 1, weight, x, 1, 2, type, 0, NULL, NULL), "aligned");
    REFUSED(covey_all_reduce_rms_norm(comm, x, sum, weight, x + 1, 1, 2, type, 0, NULL, NULL), "overlap");
    REFUSED(covey_all_reduce_rms_norm(comm, x, sum, weight, x, UINT64_MAX / 2, 4, type, 0, NULL, NULL), "too large");
    REFUSED(covey_all_reduce_rms_norm(comm, x, sum, weight, x, 1, 4, (covey_type)99, 0, NULL, NULL), "no covey_type");
    REFUSED(covey_all_reduce_rms_norm(comm, x, sum, weight, x, 1, 4, type, INFINITY, NULL, NULL), "eps");
    covey_quantization wrong = {0};
    REFUSED(covey_all_reduce_rms_norm(comm, x, sum, weight, codes, 1, 4, type, 0, &wrong, NULL), "QUANTIZATION_INIT");
    wrong = (covey_quantization){.size = sizeof wrong, .type = COVEY_INT8};
    REFUSED(covey_all_reduce_rms_norm(comm, x, sum, weight, codes, 1, 4, type, 0, &wrong, NULL), "is int8");
}

static void norm_every_size(covey_comm *comm, void *context)
{
    (void)context;
    if (covey_comm_rank(comm) == 1) {
        refuse_mistakes(comm);
    }
    const float weight = 1;
    CHECK_OK(covey_all_reduce_rms_norm(comm, NULL, NULL, &weight, NULL, 0, 1, COVEY_FLOAT32, 0, NULL, NULL));
    const size_t sizes[] = {1, 67, COVEY_MAX_HIDDEN};
    for (size_t index = 0; index < sizeof sizes / sizeof *sizes; index++) {
        norm_rows(comm, sizes[index], false);
        norm_rows(comm, sizes[index], covey_comm_rank(comm) != 0);
    }
}

static void rows_are_normed_on_one_host(void)
{
    check_comms(CHECK_THREADS, RANKS, NULL, norm_every_size, NULL);
}

static void rows_are_normed_across_hosts(void)
{
    setenv("COVEY_PRETEND_HOSTS", "0,1,0", 1);
    check_comms(CHECK_THREADS, RANKS, NULL, norm_every_size, NULL);
}

int main(void)
{
    check_timeout(120);
    setenv("COVEY_INTERFACE", "lo", 1);
    setenv("COVEY_TRANSPORT", "tcp", 1);
    CHECK_RUN(rows_are_normed_on_one_host);
    CHECK_RUN(rows_are_normed_across_hosts);
}
