/* Creating communicators, and deriving one from another. */
#include "bindings/nccl/comm.h"
#include "check_life.h"

static ncclUniqueId new_id(void)
{
    ncclUniqueId id;
    CHECK_NCCL(ncclGetUniqueId(&id));
    return id;
}

#define CHECK_FIELD_REFUSED(field, value)                                                                   \
    do {                                                                                                    \
        ncclConfig_t bad = NCCL_CONFIG_INITIALIZER;                                                         \
        bad.field = value;                                                                                  \
        CHECK_NCCL_ERROR(ncclCommInitRankConfig(&comm, 1, id, 0, &bad), ncclInvalidArgument, "'s " #field); \
    } while (0)

static void bad_arguments_are_refused(int rank, int size, void *context)
{
    (void)rank, (void)size, (void)context;
    ncclUniqueId id = new_id();
    ncclComm_t comm = NULL;
    CHECK_FIELD_REFUSED(blocking, 2);
    CHECK_FIELD_REFUSED(cgaClusterSize, -1);
    CHECK_FIELD_REFUSED(maxCTAs, 0);
    CHECK_FIELD_REFUSED(splitShare, 2);
    CHECK_FIELD_REFUSED(CTAPolicy, 4);
    CHECK_FIELD_REFUSED(nChannelsPerNetPeer, 65);
    CHECK_FIELD_REFUSED(graphUsageMode, 3);
    CHECK_FIELD_REFUSED(numRmaSig, -1);
    CHECK_FIELD_REFUSED(hostCftMode, 0);
    CHECK_FIELD_REFUSED(nvlsHostMode, 4);
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.minCTAs = 3;
    config.maxCTAs = 2;
    CHECK_NCCL_ERROR(ncclCommInitRankConfig(&comm, 1, id, 0, &config), ncclInvalidArgument, "above its maxCTAs");
    CHECK_NCCL_ERROR(ncclCommInitRankConfig(&comm, 1, id, 0, &(ncclConfig_t){0}), ncclInvalidArgument, "INITIALIZER");
    CHECK_NCCL_ERROR(ncclCommInitRank(&comm, 2, id, 2), ncclInvalidArgument, "the rank is 2");
    CHECK_NCCL_ERROR(ncclCommInitRank(&comm, 1, (ncclUniqueId){{1}}, 0), ncclInvalidArgument, "id is not valid");
    CHECK_NCCL_ERROR(ncclCommInitRankScalable(&comm, 1, 0, 2, &id, NULL), ncclInvalidArgument, "nId is 2");
    CHECK_NCCL_ERROR(ncclCommInitAll(&comm, 1, &(int){999}), ncclInvalidArgument, "no GPU 999");
    CHECK(comm == NULL);

    /* This thread has set no device. The struct is that of 2.18, whose padding is now trafficClass. */
    config = (ncclConfig_t)NCCL_CONFIG_INITIALIZER;
    config.size = offsetof(ncclConfig_t, commName);
    config.version = NCCL_VERSION(2, 18, 1);
    memset(&config.trafficClass, 0x7f, sizeof config - offsetof(ncclConfig_t, trafficClass));
    CHECK_NCCL(ncclCommInitRankConfig(&comm, 1, id, 0, &config));
    check_place(comm, 0, 1, 0);
    ncclComm_t child = NULL;
    CHECK_NCCL_ERROR(ncclCommSplit(comm, -2, 0, &child, NULL), ncclInvalidArgument, "color is -2");
    CHECK_NCCL_ERROR(ncclCommShrink(comm, &(int){0}, 1, &child, NULL, 0), ncclInvalidArgument, "must not make");
    CHECK_NCCL_ERROR(ncclCommShrink(comm, &(int){1}, 1, &child, NULL, 0), ncclInvalidArgument, "outside 0 to 0");
    CHECK_NCCL_ERROR(ncclCommGrow(comm, 1, &id, -1, &child, NULL), ncclInvalidArgument, "nRanks is 1");
    CHECK_NCCL_ERROR(ncclCommGrow(comm, 2, NULL, -1, &child, NULL), ncclInvalidUsage, "no rank has an id");
    CHECK_NCCL(ncclCommAbort(child));
    CHECK_NCCL_ERROR(ncclCommRevoke(comm, 1), ncclInvalidArgument, "NCCL_REVOKE_DEFAULT");
    CHECK_NCCL_ERROR(ncclCommResume(comm), ncclInvalidUsage, "not suspended");
    CHECK_NCCL_ERROR(ncclCommMemStats(comm, (ncclCommMemStat_t)4, &(uint64_t){0}), ncclInvalidArgument, "stat is 4");
    CHECK_NCCL(ncclCommFinalize(comm));
    CHECK_NCCL_ERROR(ncclCommFinalize(comm), ncclInvalidArgument, "finalized already");
    CHECK_NCCL(ncclCommDestroy(comm));
    CHECK(ncclCommDestroy(NULL) == ncclSuccess && ncclCommAbort(NULL) == ncclSuccess);
}

/* The statement, for each rank from `first`, in one group. */
#define FOR_ALL(first, statement)                    \
    do {                                             \
        CHECK_NCCL(ncclGroupStart());                \
        for (int each = (first); each < 3; each++) { \
            statement;                               \
        }                                            \
        CHECK_NCCL(ncclGroupEnd());                  \
    } while (0)

static void sum_together(member *all, const ncclComm_t *comms, int first, int round)
{
    for (int each = first; each < 3; each++) {
        fill(&all[each], round);
    }
    FOR_ALL(first, CHECK_NCCL(queue_sum(&all[each], comms[each])));
    for (int each = first; each < 3; each++) {
        check_sum(&all[each], 7 >> first << first);
    }
}

static uint64_t stat_of(ncclComm_t comm, ncclCommMemStat_t stat)
{
    uint64_t value = UINT64_MAX;
    CHECK_NCCL(ncclCommMemStats(comm, stat, &value));
    return value;
}

static void one_thread_drives_all_ranks(int rank, int size, void *context)
{
    (void)rank, (void)size, (void)context;
    member all[3] = {member_open(0, 3), member_open(1, 3), member_open(2, 3)};
    ncclComm_t comms[3], halves[3], shrunk[3] = {NULL}, cliques[3];
    const ncclUniqueId id = new_id();
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.splitShare = 1;
    config.maxCTAs = 2;
    FOR_ALL(0, check_gpu_open(each); CHECK_NCCL(ncclCommInitRankConfig(&comms[each], 3, id, each, &config)));
    FOR_ALL(0, CHECK_NCCL(ncclCommSplit(comms[each], each ? 5 : NCCL_SPLIT_NOCOLOR, -each, &halves[each], NULL)));
    FOR_ALL(1, CHECK_NCCL(ncclCommShrink(comms[each], &(int){0}, 1, &shrunk[each], NULL, NCCL_SHRINK_DEFAULT)));
    CHECK_NCCL(ncclCommInitAll(cliques, 3, (int[]){all[0].self.device, all[1].self.device, all[2].self.device}));
    CHECK(halves[0] == NULL);
    check_place(comms[1], 1, 3, all[1].self.device);
    check_place(halves[2], 0, 2, all[2].self.device);
    check_place(shrunk[1], 0, 2, all[1].self.device);
    sum_together(all, halves, 1, 0);
    sum_together(all, shrunk, 1, 1);
    sum_together(all, cliques, 0, 2);

    const uint64_t suspendable = stat_of(cliques[0], ncclStatGpuMemSuspend);
    CHECK(suspendable > 0 && stat_of(cliques[0], ncclStatGpuMemSuspended) == 0);
    CHECK(stat_of(cliques[0], ncclStatGpuMemTotal) == suspendable + stat_of(cliques[0], ncclStatGpuMemPersist));
    FOR_ALL(0, CHECK_NCCL(ncclCommSuspend(cliques[each], NCCL_SUSPEND_MEM)));
    CHECK(stat_of(cliques[0], ncclStatGpuMemSuspended) == 1);
    CHECK_EQUAL(stat_of(cliques[0], ncclStatGpuMemSuspend), suspendable);
    CHECK_EQUAL(queue_sum(all, cliques[0]), ncclInvalidUsage);
    FOR_ALL(0, CHECK_NCCL(ncclCommResume(cliques[each])));
    sum_together(all, cliques, 0, 3);

    FOR_ALL(0, CHECK_NCCL(ncclCommAbort(halves[each])));
    FOR_ALL(0, CHECK_NCCL(ncclCommFinalize(cliques[each])); CHECK_NCCL(ncclCommDestroy(cliques[each])));
    for (int each = 0; each < 3; each++) {
        CHECK_NCCL(ncclCommDestroy(shrunk[each]));
        fill(&all[each], 4);
    }
    FOR_ALL(0, CHECK_NCCL(queue_sum(&all[each], comms[each])));
    for (int each = 0; each < 3; each++) { /* in turn, with the call unfinished */
        CHECK_NCCL(ncclCommDestroy(comms[each]));
        check_sum(&all[each], 7);
    }
}

static void a_non_blocking_one_is_in_progress_until_its_peer_comes(int rank, int size, void *context)
{
    (void)rank, (void)size, (void)context;
    const int device = check_gpu_open(1);
    const ncclUniqueId id = new_id();
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    ncclComm_t comms[2], children[2];
    CHECK_EQUAL(ncclCommInitRankConfig(&comms[0], 2, id, 0, &config), ncclInProgress);
    CHECK_EQUAL(state_of(comms[0]), ncclInProgress);
    CHECK_NCCL_ERROR(ncclCommCount(comms[0], &(int){0}), ncclInvalidArgument, "poll ncclCommGetAsyncError");
    CHECK_EQUAL(ncclCommInitRankConfig(&comms[1], 2, id, 1, &config), ncclInProgress);
    for (int each = 0; each < 2; each++) {
        CHECK_NCCL(state_after(comms[each], ncclInProgress));
    }
    CHECK_NCCL(ncclCommSplit(comms[0], 0, 0, &children[0], NULL));
    CHECK(state_of(comms[0]) == ncclInProgress && children[0] == NULL);
    CHECK_NCCL(ncclCommSplit(comms[1], 0, 0, &children[1], NULL));
    for (int each = 0; each < 2; each++) {
        CHECK_NCCL(state_after(comms[each], ncclInProgress));
        check_place(children[each], each, 2, device);
        CHECK_EQUAL(ncclCommFinalize(children[each]), ncclInProgress); /* it has inherited the config */
        CHECK_NCCL(state_after(children[each], ncclInProgress));
        CHECK_NCCL(ncclCommDestroy(children[each]));
    }
    CHECK_NCCL(ncclCommSplit(comms[0], 0, 0, &children[0], NULL));
    CHECK_NCCL(ncclCommAbort(comms[0]));
    CHECK(children[0] == NULL);
    CHECK_NCCL(ncclCommAbort(comms[1]));
}

static void the_zero_policy_takes_the_copy_engines(int rank, int size, void *context)
{
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.CTAPolicy = NCCL_CTA_POLICY_ZERO;
    member own = member_join(context, rank, size, &config);
    fill(&own, 5);
    CHECK_NCCL(ncclBcast(own.buffer, COUNT, ncclFloat, 1, own.self.comm, own.self.stream));
    check_sum(&own, 2);
    CHECK_STRING(covey_comm_last_algorithm(own.self.comm->core), "copy-engine");
    check_ranks_of(&own, own.self.comm, rank, 3);
    CHECK_NCCL(ncclCommDestroy(own.self.comm));
}

static void ranks_that_disagree_keep_the_error(int rank, int size, void *context)
{
    ncclComm_t comm = NULL;
    const ncclUniqueId id = check_nccl_share_id(((job *)context)->ids, rank);
    CHECK_NCCL_ERROR(ncclCommInitRankConfig(&comm, size + rank, id, rank, NULL), ncclInvalidUsage, "size");
    CHECK_EQUAL(state_of(comm), ncclInvalidUsage);
    CHECK_NCCL(ncclCommAbort(comm));
}

static void each_rank_makes_the_id_from_an_address(int rank, int size, void *context)
{
    (void)context;
    member own = member_open(rank, size);
    CHECK_NCCL(ncclCommInitRank(&own.self.comm, size, new_id(), rank));
    check_ranks_of(&own, own.self.comm, rank, 3);
    CHECK_NCCL(ncclCommDestroy(own.self.comm));
}

static void a_bad_address_is_refused(int rank, int size, void *context)
{
    (void)rank, (void)size, (void)context;
    setenv("NCCL_COMM_ID", "localhost", 1);
    CHECK_NCCL_ERROR(ncclGetUniqueId(&(ncclUniqueId){0}), ncclInvalidArgument, "host:port");
}

/* Rank 1 makes each id, and rank 3 comes by the grow. */
static void the_parent_outlives_a_shrink_and_a_grow(int rank, int size, void *context)
{
    job *shared = context;
    member own = member_open(rank, size);
    ncclComm_t comm = NULL, child = NULL;
    if (rank < 3) {
        ncclUniqueId ids[2] = {check_nccl_share_id(&shared->ids[0], rank - 1),
                               check_nccl_share_id(&shared->ids[1], rank - 1)};
        CHECK_NCCL(ncclCommInitRankScalable(&comm, 3, rank, 2, ids, NULL));
    }
    if (rank == 1 || rank == 2) {
        CHECK_NCCL(ncclCommShrink(comm, &(int){0}, 1, &child, NULL, NCCL_SHRINK_DEFAULT));
        check_ranks_of(&own, child, rank - 1, 6);
        CHECK_NCCL(ncclCommDestroy(child));
    }
    if (rank == 1) {
        CHECK_NCCL(ncclCommGetUniqueId(comm, &shared->ids[2].id));
        shared->ids[2].is_set = true;
    }
    if (rank < 3) {
        CHECK_NCCL(ncclCommGrow(comm, 4, NULL, -1, &child, NULL));
        check_ranks_of(&own, comm, rank, 7);
        CHECK_NCCL(ncclCommDestroy(comm));
    } else {
        const ncclUniqueId id = check_nccl_share_id(&shared->ids[2], rank);
        CHECK_NCCL(ncclCommGrow(NULL, 4, &id, 3, &child, NULL));
    }
    check_meet(&shared->arrivals, size); /* on one GPU, the driver's freeing would wait for a peer's call */
    check_ranks_of(&own, child, rank, 15);
    CHECK_NCCL(ncclCommDestroy(child));
}

int main(void)
{
    check_timeout(240);
    check_gpu_select();
    setenv("COVEY_LOG", "off", 0);
    RUN_ALONE(bad_arguments_are_refused);
    RUN_ALONE(one_thread_drives_all_ranks);
    RUN_ALONE(a_non_blocking_one_is_in_progress_until_its_peer_comes);
    RUN_ALONE(a_bad_address_is_refused);
    RUN_JOB(CHECK_PROCESSES, 2, -1, ranks_that_disagree_keep_the_error);
    RUN_JOB(CHECK_PROCESSES, 2, -1, the_zero_policy_takes_the_copy_engines);
    RUN_BOTH_WAYS(4, the_parent_outlives_a_shrink_and_a_grow);
    setenv("COVEY_PRETEND_HOSTS", "0,1,0,1", 1);
    RUN_JOB(CHECK_PROCESSES, 4, -1, the_parent_outlives_a_shrink_and_a_grow);
    unsetenv("COVEY_PRETEND_HOSTS");
    char address[32];
    snprintf(address, sizeof address, "127.0.0.1:%d", check_port());
    setenv("NCCL_COMM_ID", address, 1);
    RUN_JOB(CHECK_PROCESSES, 2, -1, each_rank_makes_the_id_from_an_address);
}
