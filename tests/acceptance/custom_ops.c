/* The host functions of test_custom_ops.py, which has their twins for the GPU and for NumPy. */
#include <stdint.h>

void decay(float *accumulated, const float *next, uint64_t count, int type, void *context)
{
    (void)type, (void)context;
    for (uint64_t index = 0; index < count; index++) {
        accumulated[index] = accumulated[index] * 0.75f - next[index];
    }
}

float decay_one(float a, float b)
{
    return a * 0.75f - b;
}

typedef struct candidate {
    double score;
    int64_t token;
} candidate;

void arg_max(candidate *accumulated, const candidate *next, uint64_t count, int type, void *context)
{
    (void)type, (void)context;
    for (uint64_t index = 0; index < count; index++) {
        accumulated[index] = next[index].score > accumulated[index].score ? next[index] : accumulated[index];
    }
}

float scale(float x, uint64_t i, float factor)
{
    (void)i;
    return x * factor;
}

void add_bias(float *output, const float *input, uint64_t first, uint64_t count, const void *const *arguments,
              void *context)
{
    (void)context;
    const float *bias = *(const float *const *)arguments[1] + first;
    for (uint64_t index = 0; index < count; index++) {
        output[index] = input[index] + bias[index];
    }
}

float feed_back(float x, uint64_t i, float rate, float *error)
{
    error[i] = error[i] * rate + x;
    return error[i];
}

float step(float x, uint64_t i, float rate, const float *error, float *momentum)
{
    (void)error;
    momentum[i] = momentum[i] * 0.5f + x;
    return momentum[i] * rate;
}
