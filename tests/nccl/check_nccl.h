/* For C tests of libnccl.so.2, on a real or simulated GPU. They have tests/c/check.h, but only the core's public
 * functions, and they reach the driver through `cuda`.
 *
 *     static void sums(const check_nccl *self) { ... CHECK_NCCL(ncclAllReduce(..., self->comm, self->stream)); }
 *
 *     int main(void)
 *     {
 *         check_timeout(60);
 *         check_gpu_select();
 *         check_nccl_comms(CHECK_PROCESSES, 2, sums);
 *     }
 *
 * A process that has opened a GPU cannot fork ranks that use one, so the main process never opens one.
 */
#ifndef COVEY_TESTS_CHECK_NCCL_H
#define COVEY_TESTS_CHECK_NCCL_H

#include <stdio.h>

#include "base/error.h"
#include "bindings/nccl/interface.h"

/* The shared core does not export what check.h prints after a failure. */
static inline const covey_error *check_nccl_error_(void)
{
    static _Thread_local covey_error error;
    snprintf(error.message, sizeof error.message, "%s",
             *ncclGetLastError(NULL) ? ncclGetLastError(NULL) : covey_error_message());
    return &error;
}
#define covey_error_current check_nccl_error_

#include "tests/simulator/check_gpu.h"

#define CHECK_NCCL(call) CHECK_EQUAL(call, ncclSuccess)

/* The call gives `expected`, and the last error contains `part`. Threads share the last error, so one calls it. */
#define CHECK_NCCL_ERROR(call, expected, part) \
    (CHECK_EQUAL(call, expected), CHECK_CONTAINS(ncclGetLastError(NULL), part))

typedef struct check_nccl {
    ncclComm_t comm;
    cudaStream_t stream;
    int rank, size, device;
} check_nccl;

/* Plain GPU memory on the current device, as from cudaMalloc. It lasts as long as the process. */
static inline void *check_nccl_allocate(size_t bytes)
{
    CUdeviceptr memory = 0;
    CHECK_CUDA(cuda.cuMemAlloc(&memory, bytes));
    return (void *)(uintptr_t)memory;
}

/* In either direction, after the stream's work. It has ended on return. */
static inline void check_nccl_copy(const check_nccl *self, void *target, const void *source, size_t bytes)
{
    covey_options options = COVEY_OPTIONS_INIT;
    options.stream = self->stream;
    CHECK_OK(covey_memory_copy(self->device, target, source, bytes, &options));
    CHECK_OK(covey_stream_synchronize(self->device, self->stream));
}

/* Sets the device and makes a stream, but no communicator. */
static inline check_nccl check_nccl_open(int rank, int size)
{
    check_nccl self = {.rank = rank, .size = size, .device = check_gpu_open(rank)};
    void *stream = NULL;
    CHECK_OK(covey_stream_create(self.device, &stream));
    self.stream = stream;
    return self;
}

/* Lies in check_shared memory. */
typedef struct check_nccl_id {
    ncclUniqueId id;
    atomic_bool is_set;
} check_nccl_id;

/* Rank 0 makes the id, and the others wait for it. */
static inline ncclUniqueId check_nccl_share_id(check_nccl_id *shared, int rank)
{
    if (rank == 0) {
        CHECK_NCCL(ncclGetUniqueId(&shared->id));
        shared->is_set = true;
    }
    while (!shared->is_set) {
        check_sleep(0.001);
    }
    return shared->id;
}

typedef struct check_nccl_job_ {
    void (*function)(const check_nccl *self);
    int size;
    check_nccl_id id;
} check_nccl_job_;

static inline void check_nccl_main_(int rank, int size, void *context)
{
    check_nccl_job_ *job = context;
    check_nccl self = check_nccl_open(rank, size);
    CHECK_NCCL(ncclCommInitRank(&self.comm, size, check_nccl_share_id(&job->id, rank), rank));
    job->function(&self);
    CHECK_NCCL(ncclCommDestroy(self.comm));
    covey_stream_free(self.device, self.stream);
}

static inline void check_nccl_threads_(int rank, int size, void *context)
{
    (void)rank, (void)size;
    check_ranks(CHECK_THREADS, ((check_nccl_job_ *)context)->size, check_nccl_main_, context);
}

/* Runs `function` on each rank of a new communicator, which must then be destroyed cleanly. Threads run in a child. */
static inline void check_nccl_comms(check_mode mode, int size, void (*function)(const check_nccl *self))
{
    check_nccl_job_ *job = check_shared(sizeof *job);
    job->function = function;
    job->size = size;
    if (mode == CHECK_THREADS) {
        check_ranks(CHECK_PROCESSES, 1, check_nccl_threads_, job);
    } else {
        check_ranks(CHECK_PROCESSES, size, check_nccl_main_, job);
    }
    munmap(job, sizeof *job);
}

#endif
