/* NCCL's rules for groups and for non-blocking communicators, with one thread that drives both ranks. */
#include "check_nccl.h"

enum { RANKS = 2, LARGE = 1 << 20 };

static check_nccl ranks[RANKS];
static float *buffers[RANKS];

static ncclResult_t create(check_nccl *self, ncclUniqueId id, int blocking)
{
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = blocking;
    check_gpu_open(self->rank);
    return ncclCommInitRankConfig(&self->comm, self->size, id, self->rank, &config);
}

static ncclResult_t state_of(const check_nccl *self)
{
    ncclResult_t state = ncclInternalError;
    CHECK_NCCL(ncclCommGetAsyncError(self->comm, &state));
    return state;
}

static void await(const check_nccl *pair)
{
    for (int rank = 0; rank < RANKS; rank++) {
        while (state_of(&pair[rank]) == ncclInProgress) {
            check_sleep(0.001);
        }
        CHECK_NCCL(state_of(&pair[rank]));
    }
}

static void set(float first, float second)
{
    check_nccl_copy(&ranks[0], buffers[0], &first, sizeof first);
    check_nccl_copy(&ranks[1], buffers[1], &second, sizeof second);
}

static void check_values(float first, float second)
{
    for (int rank = 0; rank < RANKS; rank++) {
        float value = 0;
        check_nccl_copy(&ranks[rank], &value, buffers[rank], sizeof value);
        CHECK_EQUAL(value, rank ? second : first);
    }
}

static ncclResult_t add(const check_nccl *self, size_t count)
{
    return ncclAllReduce(buffers[self->rank], buffers[self->rank], count, ncclFloat, ncclSum, self->comm, self->stream);
}

static void begin_adding(const check_nccl *pair, size_t count)
{
    CHECK_NCCL(ncclGroupStart());
    CHECK_NCCL(add(&pair[0], count));
    CHECK_NCCL(add(&pair[1], count));
}

static void only_the_outermost_end_runs_the_calls(void)
{
    enum { DEPTH = 100 };
    set(1, 2);
    for (int depth = 1; depth < DEPTH; depth++) {
        CHECK_NCCL(ncclGroupStart());
    }
    begin_adding(ranks, 1);
    for (int depth = 1; depth < DEPTH; depth++) {
        CHECK_NCCL(ncclGroupEnd());
    }
    check_values(1, 2);
    CHECK_NCCL(ncclGroupEnd());
    check_values(3, 3);
    CHECK_NCCL_ERROR(ncclGroupEnd(), ncclInvalidUsage, "no open group");
    CHECK_NCCL(ncclGroupStart());
    CHECK_NCCL(ncclGroupEnd());
}

static void an_error_drops_the_whole_group(void)
{
    set(3, 4);
    begin_adding(ranks, 1);
    CHECK_NCCL(ncclGroupStart());
    CHECK_EQUAL(ncclSend(buffers[0], 1, ncclFloat, RANKS, ranks[0].comm, ranks[0].stream), ncclInvalidArgument);
    CHECK_NCCL(ncclGroupEnd());
    CHECK_NCCL_ERROR(ncclGroupEnd(), ncclInvalidArgument, "peer 2");

    begin_adding(ranks, 1);
    CHECK_NCCL(ncclSend(NULL, 1, ncclFloat, 1, ranks[0].comm, ranks[0].stream));
    CHECK_NCCL_ERROR(ncclGroupEnd(), ncclInvalidArgument, "input is NULL");
    check_values(3, 4);

    begin_adding(ranks, 1);
    CHECK_EQUAL(ncclAllGatherConfig(NULL, NULL, 1, ncclFloat, ranks[0].comm, NULL, &(ncclCollConfig_t){0}),
                ncclInvalidArgument);
    CHECK_NCCL(ncclGroupEnd());
    check_values(7, 7);
}

static void *find_no_group(void *context)
{
    CHECK_EQUAL(ncclGroupEnd(), ncclInvalidUsage);
    return context;
}

static void a_group_is_its_threads_and_the_last_error_is_everyones(void)
{
    pthread_t thread;
    CHECK_EQUAL(ncclGetVersion(NULL), ncclInvalidArgument);
    CHECK_NCCL(ncclGroupStart());
    CHECK_EQUAL(pthread_create(&thread, NULL, find_no_group, NULL), 0);
    CHECK_EQUAL(pthread_join(thread, NULL), 0);
    CHECK_NCCL(ncclGroupEnd());
    CHECK_CONTAINS(ncclGetLastError(NULL), "no open group");
}

static void a_group_holds_many_calls(void)
{
    enum { CALLS = 50 };
    float host[CALLS];
    for (int index = 0; index < CALLS; index++) {
        host[index] = (float)index + 1;
    }
    check_nccl_copy(&ranks[1], buffers[1], host, sizeof host);
    CHECK_NCCL(ncclGroupStart());
    for (int index = 0; index < RANKS * CALLS; index++) {
        const check_nccl *self = &ranks[index / CALLS];
        CHECK_NCCL(ncclBcast(buffers[self->rank] + index % CALLS, 1, ncclFloat, 1, self->comm, self->stream));
    }
    CHECK_NCCL(ncclGroupEnd());
    memset(host, 0, sizeof host);
    check_nccl_copy(&ranks[0], host, buffers[0], sizeof host);
    for (int index = 0; index < CALLS; index++) {
        CHECK_EQUAL(host[index], index + 1);
    }
}

static float simulate(void)
{
    ncclSimInfo_t info = NCCL_SIM_INFO_INITIALIZER;
    CHECK_NCCL(ncclGroupSimulateEnd(&info));
    return info.estimatedTime;
}

static void a_simulated_group_gives_a_time_and_runs_nothing(void)
{
    set(5, 6);
    begin_adding(ranks, 1);
    const float small = simulate();
    begin_adding(ranks, LARGE);
    const float large = simulate();
    CHECK(small > 0 && large > small);

    CHECK_NCCL(ncclGroupStart());
    begin_adding(ranks, LARGE);
    CHECK(simulate() == NCCL_UNDEF_FLOAT); /* an inner end */
    CHECK_NCCL(ncclAllReduce(buffers[0], buffers[0], LARGE, ncclFloat, ncclMax, ranks[0].comm, NULL));
    CHECK(simulate() == 2 * large);

    CHECK_NCCL(ncclGroupStart());
    CHECK_NCCL(ncclRecv(buffers[0], LARGE, ncclFloat, 1, ranks[0].comm, NULL));
    CHECK(simulate() > small);
    CHECK_NCCL(ncclGroupStart());
    CHECK(simulate() == NCCL_UNDEF_FLOAT);

    begin_adding(ranks, 1);
    CHECK_NCCL_ERROR(ncclGroupSimulateEnd(&(ncclSimInfo_t){0}), ncclInvalidArgument, "NCCL_SIM_INFO_INITIALIZER");
    CHECK_EQUAL(ncclGroupSimulateEnd(&(ncclSimInfo_t)NCCL_SIM_INFO_INITIALIZER), ncclInvalidUsage);
    check_values(5, 6);

    begin_adding(ranks, 1);
    CHECK_NCCL(ncclGroupSimulateEnd(NULL));
    check_values(11, 11);
}

static void creations_of_both_kinds_need_separate_groups(void)
{
    check_nccl pair[RANKS] = {ranks[0], ranks[1]};
    ncclUniqueId id;
    CHECK_NCCL(ncclGetUniqueId(&id));
    CHECK_NCCL(ncclGroupStart());
    CHECK_NCCL(create(&pair[0], id, 1));
    CHECK_NCCL_ERROR(create(&pair[1], id, 0), ncclInvalidArgument, "both blocking and non-blocking");
    CHECK_EQUAL(ncclGroupEnd(), ncclInvalidArgument);
    CHECK_NCCL(ncclCommAbort(pair[0].comm));
    CHECK_NCCL(ncclCommAbort(pair[1].comm));
}

static void a_non_blocking_communicator_never_waits_for_its_peer(void)
{
    check_nccl pair[RANKS] = {ranks[0], ranks[1]};
    ncclUniqueId id;
    CHECK_NCCL(ncclGetUniqueId(&id));
    CHECK_EQUAL(create(&pair[0], id, 0), ncclInProgress);
    CHECK_NCCL_ERROR(add(&pair[0], 1), ncclInvalidArgument, "not ready");
    CHECK_EQUAL(create(&pair[1], id, 0), ncclInProgress);
    await(pair);

    set(7, 8);
    CHECK_EQUAL(add(&pair[0], 1), ncclInProgress);
    CHECK_EQUAL(state_of(&pair[0]), ncclInProgress);
    CHECK_NCCL_ERROR(add(&pair[0], 1), ncclInvalidArgument, "not ready");
    CHECK_EQUAL(add(&pair[1], 1), ncclInProgress);
    await(pair);
    check_values(15, 15);

    begin_adding(pair, 1); /* now that the ranks have met, it is queued at once */
    CHECK_NCCL(ncclGroupEnd());
    check_values(30, 30);

    CHECK_EQUAL(ncclBcast(buffers[0], 1, ncclFloat, -1, pair[0].comm, NULL), ncclInvalidArgument);
    CHECK_EQUAL(state_of(&pair[0]), ncclInvalidArgument);
    CHECK_NCCL(ncclCommAbort(pair[0].comm));
    CHECK_NCCL(ncclCommAbort(pair[1].comm));
}

static void the_background_joins_a_capture(void)
{
    check_nccl pair[RANKS] = {ranks[0], ranks[1]};
    covey_graph *graphs[RANKS];
    ncclUniqueId id;
    CHECK_NCCL(ncclGetUniqueId(&id));
    for (int rank = 0; rank < RANKS; rank++) {
        CHECK_EQUAL(create(&pair[rank], id, 0), ncclInProgress);
    }
    await(pair);
    set(11, 12);
    for (int rank = 0; rank < RANKS; rank++) {
        CHECK_OK(covey_graph_begin(pair[rank].device, pair[rank].stream));
    }
    begin_adding(pair, 1);
    CHECK_EQUAL(ncclGroupEnd(), ncclInProgress);
    await(pair);
    for (int rank = 0; rank < RANKS; rank++) {
        CHECK_OK(covey_graph_end(pair[rank].device, pair[rank].stream, &graphs[rank]));
    }
    check_values(11, 12);
    for (int rank = 0; rank < RANKS; rank++) {
        CHECK_OK(covey_graph_launch(graphs[rank], pair[rank].stream));
    }
    check_values(23, 23);
    for (int rank = 0; rank < RANKS; rank++) {
        covey_graph_free(graphs[rank]);
        CHECK_NCCL(ncclCommDestroy(pair[rank].comm));
    }
}

static void a_group_destroys_after_its_calls(void)
{
    set(9, 10);
    begin_adding(ranks, 1);
    CHECK_NCCL(ncclCommDestroy(ranks[0].comm));
    CHECK_NCCL(ncclCommDestroy(ranks[1].comm));
    CHECK_NCCL(ncclGroupEnd());
    check_values(19, 19);
}

int main(void)
{
    check_timeout(240);
    check_gpu_select();
    ncclUniqueId id;
    CHECK_NCCL(ncclGetUniqueId(&id));
    CHECK_NCCL(ncclGroupStart());
    for (int rank = 0; rank < RANKS; rank++) {
        ranks[rank] = check_nccl_open(rank, RANKS);
        buffers[rank] = check_nccl_allocate(LARGE * sizeof(float));
        CHECK_NCCL(create(&ranks[rank], id, 1));
    }
    CHECK_NCCL(ncclGroupEnd());

    CHECK_RUN(only_the_outermost_end_runs_the_calls);
    CHECK_RUN(an_error_drops_the_whole_group);
    CHECK_RUN(a_group_is_its_threads_and_the_last_error_is_everyones);
    CHECK_RUN(a_group_holds_many_calls);
    CHECK_RUN(a_simulated_group_gives_a_time_and_runs_nothing);
    CHECK_RUN(creations_of_both_kinds_need_separate_groups);
    CHECK_RUN(a_non_blocking_communicator_never_waits_for_its_peer);
    CHECK_RUN(the_background_joins_a_capture);
    CHECK_RUN(a_group_destroys_after_its_calls);
}
