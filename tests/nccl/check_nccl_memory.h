/* What the tests of registration, windows and one-sided calls share. */
#ifndef COVEY_TESTS_CHECK_NCCL_MEMORY_H
#define COVEY_TESTS_CHECK_NCCL_MEMORY_H

#include "bindings/nccl/comm.h"
#include "check_nccl.h"

static inline float value_of(int rank, size_t position, int round)
{
    return (float)(rank * 7 + (int)(position % 251) + round * 3 + 1);
}

static inline float *allocate(size_t count)
{
    void *memory = NULL;
    CHECK_NCCL(ncclMemAlloc(&memory, count * sizeof(float)));
    return memory;
}

static inline void fill(const check_nccl *self, float *buffer, size_t count, int round)
{
    float *values = malloc(count * sizeof *values);
    CHECK(values);
    for (size_t position = 0; position < count; position++) {
        values[position] = value_of(self->rank, position, round);
    }
    check_nccl_copy(self, buffer, values, count * sizeof *values);
    free(values);
}

/* The buffer holds the sum of what the ranks `first` to `last` filled theirs with. */
static inline void expect(const check_nccl *self, const float *buffer, size_t count, int first, int last, int round)
{
    float *values = malloc(count * sizeof *values);
    CHECK(values);
    check_nccl_copy(self, values, buffer, count * sizeof *values);
    for (size_t position = 0; position < count; position++) {
        float sum = 0;
        for (int rank = first; rank <= last; rank++) {
            sum += value_of(rank, position, round);
        }
        CHECK_THAT(values[position] == sum, "element %zu of round %d is %g, not %g", position, round, values[position],
                   sum);
    }
    free(values);
}

static inline void sum_and_check(const check_nccl *self, float *buffer, size_t count, int round)
{
    fill(self, buffer, count, round);
    CHECK_NCCL(ncclAllReduce(buffer, buffer, count, ncclFloat, ncclSum, self->comm, self->stream));
    expect(self, buffer, count, 0, self->size - 1, round);
}

static inline ncclWindow_t register_window(const check_nccl *self, float *buffer, size_t count)
{
    ncclWindow_t window = NULL;
    CHECK_NCCL(ncclCommWindowRegister(self->comm, buffer, count * sizeof *buffer, &window, NCCL_WIN_COLL_SYMMETRIC));
    CHECK(window);
    return window;
}

/* Whether this process has freed its memory from ncclMemAlloc, which lasts while a registration holds it. */
static inline bool is_freed(const void *memory)
{
    CUdeviceptr base = 0;
    size_t bytes = 0;
    return cuda.cuMemGetAddressRange(&base, &bytes, (CUdeviceptr)(uintptr_t)memory) != CUDA_SUCCESS;
}

#endif
