/* The kernel that serves GPU calls across hosts. It makes the copies between a message's buffer and pinned memory in
 * whatever order the proxy finds them possible, which a stream could not, and it marks the output of a failed call.
 * It also packs and converts for collectives. Order i belongs to block i modulo the grid. */
#include "bulk.cuh"
#include "covey_ptx.cuh"
#include "ferry_arguments.h"
#include "invalid.cuh"

constexpr unsigned NAP_NANOSECONDS = 1000;
constexpr unsigned LOOKS_BEFORE_NAP = 16;

template <class T> __device__ __forceinline__ T *at(u64 address)
{
    return reinterpret_cast<T *>(address);
}

__device__ __forceinline__ bool has_failed(const covey_ferry_arguments &arguments)
{
    return __syncthreads_or(threadIdx.x < 2 && load_relaxed(at<u64>(arguments.failed[threadIdx.x])) != 0);
}

/* Returns whether it found an order. */
static __device__ bool sweep(const covey_ferry_arguments &arguments)
{
    __shared__ u64 found[COVEY_FERRY_ORDERS][3];
    covey_ferry_order *orders = at<covey_ferry_order>(arguments.orders);
    const unsigned own = blockIdx.x + threadIdx.x * gridDim.x;
    /* Pairs with the release of `owner` in cluster_gpu_parcels.c. */
    const bool is_due = own < COVEY_FERRY_ORDERS && load_acquire(&orders[own].owner) == arguments.owner;
    if (own < COVEY_FERRY_ORDERS) {
        found[own][0] = is_due ? load_relaxed(&orders[own].from) : 0;
        found[own][1] = is_due ? load_relaxed(&orders[own].to) : 0;
        found[own][2] = is_due ? load_relaxed(&orders[own].bytes) : 0;
    }
    if (!__syncthreads_or(is_due)) {
        return false;
    }
    for (unsigned index = blockIdx.x; index < COVEY_FERRY_ORDERS; index += gridDim.x) {
        const u64 bytes = found[index][2];
        if (bytes == 0) {
            continue;
        }
        const Place to = {at<char>(found[index][1]), false};
        Share share = {0, bytes, threadIdx.x / WARP, COVEY_KERNEL_THREADS / WARP};
        copy({at<char>(found[index][0]), false}, &to, 1, bytes, share);
        __syncthreads();
        if (threadIdx.x == 0) {
            store_release(&orders[index].owner, 0); /* pairs with the proxy's acquire */
        }
    }
    __syncthreads();
    return true;
}

__device__ __forceinline__ bool is_finished(const covey_ferry_arguments &arguments)
{
    return __syncthreads_or(threadIdx.x == 0 && load_acquire(&at<covey_ferry_desk>(arguments.desk)->finished) != 0);
}

static __device__ void copy_rows(const covey_ferry_arguments::covey_ferry_copy &job)
{
    constexpr unsigned BLOCK_WARPS = COVEY_KERNEL_THREADS / WARP;
    Share share = {0, job.count, blockIdx.x * BLOCK_WARPS + threadIdx.x / WARP, gridDim.x * BLOCK_WARPS};
    for (u64 row = 0; row < job.rows; row++) {
        const Place to = {at<char>(job.to + row * job.to_pitch), false};
        copy({at<char>(job.from + row * job.from_pitch), false}, &to, 1, job.count, share);
    }
}

template <class Narrow> static __device__ void convert(const covey_ferry_arguments::covey_ferry_copy &job, bool widens)
{
    for (u64 i = u64(blockIdx.x) * blockDim.x + threadIdx.x; i < job.count; i += u64(gridDim.x) * blockDim.x) {
        if (widens) {
            at<long long>(job.to)[i] = at<const Narrow>(job.from)[i];
        } else {
            at<Narrow>(job.to)[i] = static_cast<Narrow>(at<const long long>(job.from)[i]);
        }
    }
}

static __device__ void convert(const covey_ferry_arguments::covey_ferry_copy &job, bool widens)
{
    const bool is_signed = class_of(static_cast<int>(job.type)) == COVEY_CLASS_SIGNED;
    switch (bytes_of(static_cast<int>(job.type))) {
    case 1:
        return is_signed ? convert<signed char>(job, widens) : convert<unsigned char>(job, widens);
    case 2:
        return is_signed ? convert<short>(job, widens) : convert<unsigned short>(job, widens);
    default:
        return is_signed ? convert<int>(job, widens) : convert<unsigned>(job, widens);
    }
}

extern "C" __global__ void __launch_bounds__(COVEY_KERNEL_THREADS, 2)
    covey_ferry(const __grid_constant__ covey_ferry_arguments arguments)
{
    wait_for_earlier_kernel();
    if (arguments.work == COVEY_FERRY_CONCLUDE) {
        const unsigned count = has_failed(arguments) ? arguments.output_count : 0;
        for (unsigned index = 0; index < count; index++) {
            const auto &output = arguments.outputs[index];
            fill_with_nan(at<char>(output.address), output.bytes, static_cast<int>(output.type));
        }
        return;
    }
    if (arguments.work == COVEY_FERRY_ROWS) {
        return copy_rows(arguments.copy);
    }
    if (arguments.work == COVEY_FERRY_WIDEN || arguments.work == COVEY_FERRY_NARROW) {
        return convert(arguments.copy, arguments.work == COVEY_FERRY_WIDEN);
    }
    for (unsigned looks = 0;; looks++) {
        if (sweep(arguments)) {
            looks = 0;
            continue;
        }
        if (arguments.desk != 0 && is_finished(arguments)) {
            /* The stream has just cleared the bell, and the proxy will not ring again. */
            if (arguments.work == COVEY_FERRY_SWEEP && threadIdx.x == 0) {
                store_relaxed_bytes(&at<covey_ferry_desk>(arguments.desk)->bell, 1, 4);
            }
            return;
        }
        if (arguments.work == COVEY_FERRY_SWEEP || has_failed(arguments)) {
            return;
        }
        if (looks >= LOOKS_BEFORE_NAP) {
            sleep_nanoseconds(NAP_NANOSECONDS);
        }
    }
}
