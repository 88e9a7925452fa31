/* What follows the peer's all-reduce: residual += x, and x = RMSNorm(residual) * weight, in bfloat16.
 *
 * A block takes a token, and a thread 16 bytes of it, which stay in registers. So all loads are in flight at once,
 * memory is passed over once, and there is one barrier.
 */
#include <covey_device.h>

constexpr unsigned LANES = 32, PAIRS = 4;

struct alignas(16) Packet {
    unsigned pairs[PAIRS];
};

static __device__ __forceinline__ float low(unsigned pair)
{
    return __uint_as_float(pair << 16);
}

static __device__ __forceinline__ float high(unsigned pair)
{
    return __uint_as_float(pair & 0xffff0000U);
}

static __device__ __forceinline__ unsigned round_pair(float first, float second)
{
#if __CUDA_ARCH__ >= 800 && !defined(__GNUC__) /* the simulator has no PTX */
    unsigned pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
    return pair;
#else
    const auto rounded = [](unsigned bits) { return (bits + 0x7fff + (bits >> 16 & 1)) >> 16; };
    return rounded(__float_as_uint(first)) | rounded(__float_as_uint(second)) << 16;
#endif
}

static __device__ __forceinline__ float warp_sum(float value)
{
#pragma unroll
    for (int distance = LANES / 2; distance != 0; distance /= 2) {
        value += __shfl_xor_sync(~0U, value, distance);
    }
    return value;
}

extern "C" __global__ void __launch_bounds__(1024, 2)
    add_and_norm(Packet *x, Packet *residual, const Packet *weight, float eps)
{
    __shared__ float warps[LANES];
    const unsigned at = blockIdx.x * blockDim.x + threadIdx.x, lane = threadIdx.x % LANES;
    const float per_value = 1.0F / (float)(blockDim.x * PAIRS * 2);
    covey_device_follow_stream();
    Packet values = x[at];
    const Packet before = residual[at], factors = weight[threadIdx.x];

    float squares = 0;
#pragma unroll
    for (unsigned index = 0; index < PAIRS; index++) {
        const unsigned a = values.pairs[index], b = before.pairs[index];
        const unsigned sum = values.pairs[index] = round_pair(low(a) + low(b), high(a) + high(b));
        squares += low(sum) * low(sum) + high(sum) * high(sum);
    }
    residual[at] = values;
    squares = warp_sum(squares);
    if (lane == 0) {
        warps[threadIdx.x / LANES] = squares;
    }
    __syncthreads();

    const float scale = rsqrtf(warp_sum(lane < blockDim.x / LANES ? warps[lane] : 0.0F) * per_value + eps);
#pragma unroll
    for (unsigned index = 0; index < PAIRS; index++) {
        const unsigned sum = values.pairs[index], factor = factors.pairs[index];
        values.pairs[index] = round_pair(low(sum) * low(factor) * scale, high(sum) * high(factor) * scale);
    }
    x[at] = values;
}
