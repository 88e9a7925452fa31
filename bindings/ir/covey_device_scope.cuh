/* The threads that call a function together. */
#ifndef COVEY_DEVICE_SCOPE_CUH
#define COVEY_DEVICE_SCOPE_CUH

constexpr unsigned ALL_LANES = 0xffffffffu;

struct Scope {
    covey_device_scope kind;
    unsigned thread, threads;

    __device__ __forceinline__ explicit Scope(covey_device_scope scope) : kind(scope)
    {
        const unsigned in_block = (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
        thread = kind == COVEY_DEVICE_THREAD ? 0 : kind == COVEY_DEVICE_WARP ? in_block % WARP : in_block;
        threads = kind == COVEY_DEVICE_THREAD ? 1
                  : kind == COVEY_DEVICE_WARP ? WARP
                                              : blockDim.x * blockDim.y * blockDim.z;
    }

    __device__ __forceinline__ bool leads() const
    {
        return thread == 0;
    }

    __device__ __forceinline__ void meet() const
    {
        if (kind == COVEY_DEVICE_WARP) {
            __syncwarp();
        } else if (kind != COVEY_DEVICE_THREAD) {
            __syncthreads();
        }
    }

    /* Meets, and tells whether all are `ok`. */
    __device__ __forceinline__ bool all(bool ok) const
    {
        if (kind == COVEY_DEVICE_WARP) {
            __syncwarp(); /* a vote orders no memory */
            return __all_sync(ALL_LANES, ok) != 0;
        }
        return kind == COVEY_DEVICE_THREAD ? ok : __syncthreads_and(ok) != 0;
    }
};

#endif
