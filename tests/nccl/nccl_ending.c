/* Aborting, revoking, and going on after a rank has died. */
#include "check_life.h"

static void *abort_once_there(void *place)
{
    while (!__atomic_load_n((ncclComm_t *)place, __ATOMIC_ACQUIRE)) {
        check_sleep(0.001);
    }
    CHECK_NCCL(ncclCommAbort(*(ncclComm_t *)place));
    return NULL;
}

static void an_abort_ends_a_creation(int rank, int size, void *context)
{
    (void)rank, (void)size, (void)context;
    check_gpu_open(0);
    ncclUniqueId id;
    CHECK_NCCL(ncclGetUniqueId(&id));
    ncclComm_t comms[2] = {NULL};
    pthread_t thread;
    CHECK(pthread_create(&thread, NULL, abort_once_there, (void *)comms) == 0);
    CHECK_EQUAL(ncclCommInitRank(comms, 2, id, 1), ncclRemoteError);
    pthread_join(thread, NULL);

    /* Rank 0 never comes, so neither hears of the other. */
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    CHECK_NCCL(ncclGroupStart());
    CHECK_NCCL(ncclCommInitRankConfig(&comms[0], 3, id, 1, &config));
    CHECK_NCCL(ncclCommInitRankConfig(&comms[1], 3, id, 2, &config));
    CHECK_EQUAL(ncclGroupEnd(), ncclInProgress);
    CHECK_NCCL(ncclCommAbort(comms[0]));
    CHECK_EQUAL(state_after(comms[1], ncclInProgress), ncclRemoteError);
    CHECK_NCCL(ncclCommAbort(comms[1]));

    CHECK_NCCL(ncclGroupStart());
    CHECK_NCCL(ncclCommInitRank(comms, 2, id, 0));
    CHECK_NCCL(ncclCommAbort(comms[0]));
    CHECK_EQUAL(ncclGroupEnd(), ncclRemoteError);
}

static void the_users_deadline_holds(int rank, int size, void *context)
{
    (void)rank, (void)size, (void)context;
    setenv("COVEY_CONNECT_TIMEOUT", "0.05", 1);
    ncclUniqueId id;
    CHECK_NCCL(ncclGetUniqueId(&id));
    ncclComm_t comm = NULL;
    CHECK_NCCL_ERROR(ncclCommInitRank(&comm, 2, id, 0), ncclTimeout, "rank 1");
    CHECK(comm == NULL);
}

static void an_idle_ranks_abort_spares_its_peers(int rank, int size, void *context)
{
    job *shared = context;
    member own = member_join(shared, rank, size, NULL);
    check_ranks_of(&own, own.self.comm, rank, 7);
    if (rank == 0) {
        CHECK_NCCL(ncclCommAbort(own.self.comm));
    }
    check_meet(&shared->arrivals, size);
    if (rank != 0) {
        CHECK_NCCL(state_of(own.self.comm));
        ncclComm_t shrunk = NULL;
        CHECK_NCCL(ncclCommShrink(own.self.comm, &(int){0}, 1, &shrunk, NULL, NCCL_SHRINK_DEFAULT));
        CHECK_NCCL(ncclCommAbort(own.self.comm));
        check_meet(&shared->arrivals, size + 2); /* on one GPU, the driver's freeing would wait for the peer's call */
        check_ranks_of(&own, shrunk, rank - 1, 6);
        CHECK_NCCL(ncclCommAbort(shrunk));
    }
}

static void an_abort_ends_a_call_that_waits(int rank, int size, void *context)
{
    job *shared = context;
    member own = member_join(shared, rank, size, NULL);
    check_ranks_of(&own, own.self.comm, rank, 3);
    check_meet(&shared->arrivals, size);
    if (rank == 0) {
        CHECK_NCCL(queue_sum(&own, own.self.comm));
        CHECK_NCCL(ncclGroupStart());
        CHECK_NCCL(ncclCommAbort(own.self.comm));
        CHECK_OK(covey_stream_synchronize(own.self.device, own.self.stream));
        CHECK_NCCL(ncclGroupEnd());
    } else {
        CHECK_EQUAL(state_after(own.self.comm, ncclSuccess), ncclRemoteError);
        CHECK_CONTAINS(ncclGetLastError(NULL), "rank 0");
        CHECK_NCCL(ncclCommDestroy(own.self.comm));
    }
}

/* The call is still behind other work of its stream, so no kernel has told anyone that it waits. */
static void an_abort_ends_a_call_that_has_not_begun(int rank, int size, void *context)
{
    job *shared = context;
    for (int receives = 0; receives < 2; receives++) {
        member own = member_open(rank, size);
        CHECK_NCCL(ncclCommInitRank(&own.self.comm, size, check_nccl_share_id(&shared->ids[receives], rank), rank));
        ncclComm_t comm = own.self.comm;
        check_ranks_of(&own, comm, rank, 3);
        CHECK_NCCL(rank == 0 ? ncclRecv(own.buffer, COUNT, ncclFloat, 1, comm, own.self.stream)
                             : ncclSend(own.buffer, COUNT, ncclFloat, 0, comm, own.self.stream));
        CHECK_OK(covey_stream_synchronize(own.self.device, own.self.stream));
        check_meet(&shared->arrivals, size * (receives + 1));
        if (rank != 0) {
            CHECK_EQUAL(state_after(comm, ncclSuccess), ncclRemoteError);
            CHECK_NCCL(ncclCommDestroy(comm));
            continue;
        }
        atomic_uint *gate = NULL;
        CHECK_CUDA(cuda.cuMemHostAlloc((void **)&gate, sizeof *gate, CU_MEMHOSTALLOC_DEVICEMAP));
        *gate = 0;
        CHECK_CUDA(cuda.cuStreamWaitValue32(own.self.stream, (uintptr_t)gate, 1, CU_STREAM_WAIT_VALUE_EQ));
        CHECK_NCCL(receives ? ncclRecv(own.buffer, COUNT, ncclFloat, 1, comm, own.self.stream) : queue_sum(&own, comm));
        CHECK_NCCL(ncclGroupStart());
        CHECK_NCCL(ncclCommAbort(comm));
        *gate = 1;
        CHECK_OK(covey_stream_synchronize(own.self.device, own.self.stream));
        CHECK_NCCL(ncclGroupEnd());
    }
}

static void *revoke_it(void *comm)
{
    CHECK_NCCL(ncclCommRevoke(comm, NCCL_REVOKE_DEFAULT));
    return NULL;
}

/* The group makes sure that the call has begun before the other thread comes. Rank 1 never makes it. */
static void another_thread_ends_a_blocked_call(int rank, int size, void *context)
{
    job *shared = context;
    for (int aborts = 0; aborts < 2; aborts++) {
        member own = member_open(rank, size);
        ncclComm_t child = NULL;
        CHECK_NCCL(ncclCommInitRank(&own.self.comm, size, check_nccl_share_id(&shared->ids[aborts], rank), rank));
        if (rank == 0) {
            pthread_t thread;
            CHECK_NCCL(ncclGroupStart());
            CHECK_NCCL(ncclCommSplit(own.self.comm, 0, 0, &child, NULL));
            CHECK(pthread_create(&thread, NULL, aborts ? abort_once_there : revoke_it,
                                 aborts ? (void *)&own.self.comm : own.self.comm) == 0);
            CHECK(ncclGroupEnd() != ncclSuccess && child == NULL);
            pthread_join(thread, NULL);
        }
        check_meet(&shared->arrivals, size * (aborts + 1));
        CHECK_NCCL(ncclCommDestroy(rank == 0 && aborts ? NULL : own.self.comm));
    }
}

static void an_abort_ends_a_replay(int rank, int size, void *context)
{
    job *shared = context;
    member own = member_join(shared, rank, size, NULL);
    check_ranks_of(&own, own.self.comm, rank, 3);
    covey_graph *graph = NULL;
    CHECK_OK(covey_graph_begin(own.self.device, own.self.stream));
    CHECK_NCCL(queue_sum(&own, own.self.comm));
    CHECK_OK(covey_graph_end(own.self.device, own.self.stream, &graph));
    check_meet(&shared->arrivals, size);
    if (rank == 0) {
        CHECK_OK(covey_graph_launch(graph, own.self.stream));
    } else {
        CHECK_EQUAL(state_after(own.self.comm, ncclSuccess), ncclRemoteError);
    }
    CHECK_NCCL(ncclCommAbort(own.self.comm));
    CHECK_OK(covey_stream_synchronize(own.self.device, own.self.stream));
    covey_graph_free(graph);
}

/* Rank 0's call waits for rank 1, which is idle, and already in the split when that call is ended. */
static void a_revoked_one_can_be_split(int rank, int size, void *context)
{
    job *shared = context;
    member own = member_join(shared, rank, size, NULL);
    ncclComm_t comm = own.self.comm;
    check_ranks_of(&own, comm, rank, 3);
    check_meet(&shared->arrivals, size);
    if (rank == 0) {
        CHECK_NCCL(queue_sum(&own, comm));
    }
    CHECK_NCCL(ncclCommRevoke(comm, NCCL_REVOKE_DEFAULT));
    CHECK_OK(covey_stream_synchronize(own.self.device, own.self.stream));
    CHECK_NCCL(state_of(comm));
    CHECK_EQUAL(queue_sum(&own, comm), ncclInvalidUsage);
    CHECK_EQUAL(ncclCommFinalize(comm), ncclInvalidArgument);
    for (int round = 0; round < 2; round++) {
        ncclComm_t child = NULL;
        CHECK_NCCL(ncclCommSplit(comm, 0, round ? rank : -rank, &child, NULL));
        check_ranks_of(&own, child, round ? rank : 1 - rank, 3);
        CHECK_NCCL(ncclCommDestroy(child));
    }
    CHECK_NCCL(ncclCommDestroy(comm));
}

static void a_parent_that_is_used_again_reports_failures(int rank, int size, void *context)
{
    job *shared = context;
    member own = member_join(shared, rank, size, NULL);
    ncclComm_t alone = NULL;
    CHECK_NCCL(ncclCommShrink(own.self.comm, &(int){1 - rank}, 1, &alone, NULL, NCCL_SHRINK_ABORT));
    check_ranks_of(&own, alone, 0, 1 << rank);
    CHECK_NCCL(ncclCommDestroy(alone));
    check_ranks_of(&own, own.self.comm, rank, 3);
    check_meet(&shared->arrivals, size);
    if (rank == 0) {
        const ncclResult_t queued = queue_sum(&own, own.self.comm);
        CHECK(queued == ncclSuccess || queued == ncclRemoteError);
        CHECK_EQUAL(state_after(own.self.comm, ncclSuccess), ncclRemoteError);
    }
    CHECK_NCCL(ncclCommAbort(own.self.comm));
}

/* Rank 1 frees the parent's pinned memory in rank 0's context, where a call of the child may wait for it. */
static void a_destroy_does_not_wait_for_another_communicator(int rank, int size, void *context)
{
    job *shared = context;
    member own = member_join(shared, rank, size, NULL);
    ncclComm_t child = NULL;
    CHECK_NCCL(ncclCommSplit(own.self.comm, 0, rank, &child, NULL));
    check_ranks_of(&own, child, rank, 3);
    fill(&own, 1);
    if (rank == 0) {
        CHECK_NCCL(ncclCommDestroy(own.self.comm));
    }
    check_meet(&shared->arrivals, size);
    if (rank == 0) {
        CHECK_NCCL(queue_sum(&own, child));
    }
    check_meet(&shared->arrivals, 2 * size);
    if (rank == 1) {
        CHECK_NCCL(ncclCommDestroy(own.self.comm));
        CHECK_NCCL(queue_sum(&own, child));
    }
    check_sum(&own, 3);
    CHECK_NCCL(ncclCommDestroy(child));
}

static void a_dead_rank_is_named_and_left_out(int rank, int size, void *context)
{
    job *shared = context;
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    char name[] = "trainer";
    config.commName = name;
    member own = member_join(shared, rank, size, &config);
    name[0] = '?';
    check_ranks_of(&own, own.self.comm, rank, 7);
    check_meet(&shared->arrivals, size);
    if (rank == 1) {
        raise(SIGKILL);
    }
    const ncclResult_t queued = queue_sum(&own, own.self.comm);
    CHECK(queued == ncclSuccess || queued == ncclRemoteError);
    CHECK_EQUAL(state_after(own.self.comm, ncclSuccess), ncclRemoteError);
    CHECK_CONTAINS(ncclGetLastError(NULL), "\"trainer\"");
    CHECK_CONTAINS(ncclGetLastError(NULL), getenv("COVEY_PRETEND_HOSTS") ? "rank 1" : "rank 1 died");
    ncclComm_t shrunk = NULL;
    CHECK_NCCL(ncclCommShrink(own.self.comm, &(int){1}, 1, &shrunk, NULL, NCCL_SHRINK_ABORT));
    CHECK_NCCL(ncclCommDestroy(own.self.comm));
    check_ranks_of(&own, shrunk, rank / 2, 5);
    CHECK_NCCL(ncclCommDestroy(shrunk));
}

/* As nccl-tests does when each thread has created its own communicator. */
static void a_reset_of_the_gpu_needs_no_destroy(int rank, int size, void *context)
{
    job *shared = context;
    member own = member_join(shared, rank, size, NULL);
    CHECK_NCCL(rank == 0 ? ncclSend(own.buffer, COUNT, ncclFloat, 1, own.self.comm, own.self.stream)
                         : ncclRecv(own.buffer, COUNT, ncclFloat, 0, own.self.comm, own.self.stream));
    check_ranks_of(&own, own.self.comm, rank, 3);
    check_meet(&shared->arrivals, size);
    CHECK_CUDA(user_cuda.cuDevicePrimaryCtxReset(own.self.device));
    check_sleep(0.3); /* some ticks of the monitor, which must find its memory still there */
    check_meet(&shared->arrivals, 2 * size);
}

int main(void)
{
    check_timeout(240);
    const bool has_several_gpus = check_gpu_select() && !getenv("SIMULATOR_GPUS");
    setenv("COVEY_LOG", "off", 0);
    RUN_ALONE(an_abort_ends_a_creation);
    RUN_ALONE(the_users_deadline_holds);
    RUN_BOTH_WAYS(3, an_idle_ranks_abort_spares_its_peers);
    RUN_JOB(CHECK_PROCESSES, 2, -1, an_abort_ends_a_call_that_waits);
    RUN_JOB(CHECK_PROCESSES, 2, -1, an_abort_ends_a_call_that_has_not_begun);
    RUN_JOB(CHECK_PROCESSES, 2, -1, another_thread_ends_a_blocked_call);
    RUN_JOB(CHECK_PROCESSES, 2, -1, an_abort_ends_a_replay);
    RUN_JOB(CHECK_PROCESSES, 2, -1, a_revoked_one_can_be_split);
    RUN_JOB(CHECK_PROCESSES, 2, -1, a_parent_that_is_used_again_reports_failures);
    RUN_JOB(CHECK_PROCESSES, 3, 1, a_dead_rank_is_named_and_left_out);
    RUN_JOB(CHECK_PROCESSES, 2, -1, a_reset_of_the_gpu_needs_no_destroy);
    if (has_several_gpus) { /* threads that share one wait for each other on the host */
        RUN_JOB(CHECK_THREADS, 2, -1, an_abort_ends_a_call_that_waits);
        RUN_JOB(CHECK_THREADS, 2, -1, a_revoked_one_can_be_split);
        RUN_JOB(CHECK_THREADS, 2, -1, a_destroy_does_not_wait_for_another_communicator);
    }
    setenv("COVEY_PRETEND_HOSTS", "0,1,2", 1);
    RUN_JOB(CHECK_PROCESSES, 2, -1, an_abort_ends_a_call_that_has_not_begun);
    RUN_JOB(CHECK_PROCESSES, 2, -1, a_revoked_one_can_be_split);
    RUN_JOB(CHECK_PROCESSES, 3, 1, a_dead_rank_is_named_and_left_out);
}
