/* What the tests of a communicator's life share. */
#ifndef COVEY_TESTS_CHECK_LIFE_H
#define COVEY_TESTS_CHECK_LIFE_H

#include "check_nccl.h"

enum { COUNT = 8 };

/* A rank, and its buffer. */
typedef struct member {
    check_nccl self;
    float *buffer;
    int round;
} member;

static inline member member_open(int rank, int size)
{
    const check_nccl self = check_nccl_open(rank, size);
    return (member){self, check_nccl_allocate(COUNT * sizeof(float)), 0};
}

/* Each rank gives a multiple of its own bit, so that a sum shows who took part. */
static inline void fill(member *own, int round)
{
    float values[COUNT];
    own->round = round;
    for (int index = 0; index < COUNT; index++) {
        values[index] = (float)((index + round + 1) << own->self.rank);
    }
    check_nccl_copy(&own->self, own->buffer, values, sizeof values);
}

static inline ncclResult_t queue_sum(const member *own, ncclComm_t comm)
{
    return ncclAllReduce(own->buffer, own->buffer, COUNT, ncclFloat, ncclSum, comm, own->self.stream);
}

static inline void check_sum(const member *own, int bits)
{
    float values[COUNT];
    check_nccl_copy(&own->self, values, own->buffer, sizeof values);
    for (int index = 0; index < COUNT; index++) {
        CHECK_THAT(values[index] == (float)((index + own->round + 1) * bits), "element %d is %g, with ranks 0x%x",
                   index, (double)values[index], bits);
    }
}

static inline void check_place(ncclComm_t comm, int rank, int size, int device)
{
    int found[3] = {-1, -1, -1};
    CHECK_NCCL(ncclCommUserRank(comm, &found[0]));
    CHECK_NCCL(ncclCommCount(comm, &found[1]));
    CHECK_NCCL(ncclCommCuDevice(comm, &found[2]));
    CHECK_EQUAL(found[0], rank);
    CHECK_EQUAL(found[1], size);
    CHECK_EQUAL(found[2], device);
}

/* The communicator has the ranks whose first numbers are those bits, and this one is `rank` in it. */
static inline void check_ranks_of(member *own, ncclComm_t comm, int rank, int bits)
{
    check_place(comm, rank, __builtin_popcount((unsigned)bits), own->self.device);
    fill(own, bits);
    CHECK_NCCL(queue_sum(own, comm));
    check_sum(own, bits);
}

static inline ncclResult_t state_of(ncclComm_t comm)
{
    ncclResult_t state = ncclInternalError;
    CHECK_NCCL(ncclCommGetAsyncError(comm, &state));
    return state;
}

static inline ncclResult_t state_after(ncclComm_t comm, ncclResult_t passing)
{
    while (state_of(comm) == passing) {
        check_sleep(0.001);
    }
    return state_of(comm);
}

typedef struct job {
    check_nccl_id ids[3];
    atomic_int arrivals;
    int size;
    check_rank_function function;
} job;

static inline member member_join(job *shared, int rank, int size, ncclConfig_t *config)
{
    member own = member_open(rank, size);
    CHECK_NCCL(ncclCommInitRankConfig(&own.self.comm, size, check_nccl_share_id(shared->ids, rank), rank, config));
    return own;
}

static inline void job_threads_(int rank, int size, void *context)
{
    (void)rank, (void)size;
    const job *shared = context;
    check_ranks(CHECK_THREADS, shared->size, shared->function, context);
}

/* The function's context is the job. Threads run in a child. */
static inline void run_job(check_mode mode, int size, int killed_rank, check_rank_function function)
{
    job *shared = check_shared(sizeof *shared);
    shared->size = size;
    shared->function = function;
    if (mode == CHECK_THREADS) {
        check_ranks(CHECK_PROCESSES, 1, job_threads_, shared);
    } else {
        check_launch_(CHECK_PROCESSES, size, killed_rank, function, shared);
    }
    munmap(shared, sizeof *shared);
}

#define RUN_JOB(mode, size, killed_rank, function) \
    (check_test_ = #function, puts(#function), fflush(stdout), run_job(mode, size, killed_rank, function))
#define RUN_ALONE(function) RUN_JOB(CHECK_PROCESSES, 1, -1, function)
#define RUN_BOTH_WAYS(size, function) \
    (RUN_JOB(CHECK_PROCESSES, size, -1, function), RUN_JOB(CHECK_THREADS, size, -1, function))

#endif
