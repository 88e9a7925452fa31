// Each has a block for each sequence of the batch, and a thread for each number that it writes.

extern "C" __global__ void embed(const unsigned *inputs, const float *tokens, unsigned token_count,
                                 const float *positions, unsigned position_count, float *x)
{
    const unsigned token = inputs[2 * blockIdx.x] % token_count;
    const unsigned position = inputs[2 * blockIdx.x + 1] % position_count;
    x[blockIdx.x * blockDim.x + threadIdx.x] =
        tokens[token * blockDim.x + threadIdx.x] + positions[position * blockDim.x + threadIdx.x];
}

// out = in * weights, added to what `out` holds if `adds`, and no less than `least`.
extern "C" __global__ void linear(const float *in, const float *weights, float *out, int width, int adds, float least)
{
    float *result = &out[blockIdx.x * blockDim.x + threadIdx.x];
    float sum = adds ? *result : 0.0f;
    for (int i = 0; i < width; i++) {
        sum += in[blockIdx.x * width + i] * weights[i * blockDim.x + threadIdx.x];
    }
    *result = sum < least ? least : sum;
}
