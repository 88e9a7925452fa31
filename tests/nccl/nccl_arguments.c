/* NCCL's codes for bad arguments, and what a collective's config does. */
#include "bindings/nccl/comm.h"
#include "check_nccl.h"

enum { COUNT = 1 << 19 }; /* for which a call would take several blocks */

static void the_version_and_the_codes_have_texts(void)
{
    int version = 0;
    CHECK_STRING(ncclGetLastError(NULL), "");
    CHECK_NCCL(ncclGetVersion(&version));
    CHECK_EQUAL(version / 100, 232);
    CHECK_NCCL_ERROR(ncclGetVersion(NULL), ncclInvalidArgument, "version is NULL");
    CHECK_STRING(ncclGetErrorString(ncclSuccess), "no error");
    CHECK_STRING(ncclGetErrorString(ncclNumResults), ncclGetErrorString((ncclResult_t)-1));
    for (int first = 0; first < ncclNumResults; first++) {
        for (int second = first + 1; second <= ncclNumResults; second++) {
            CHECK(strcmp(ncclGetErrorString(first), ncclGetErrorString(second)) != 0);
        }
    }
}

static void bad_arguments_are_refused(ncclComm_t comm, float *buffer)
{
    static struct ncclComm zeros;
    static float pageable[2];
    const ncclResult_t invalid = ncclInvalidArgument;
    CHECK_NCCL_ERROR(ncclAllGather(buffer, buffer, 1, ncclFloat, NULL, NULL), invalid, "ncclAllGather: comm is NULL");
    CHECK_NCCL_ERROR(ncclAllGather(buffer, buffer, 1, ncclFloat, &zeros, NULL), invalid, "is no communicator");
    for (size_t count = 0; count < 2; count++) {
        CHECK_NCCL_ERROR(ncclAlltoAll(buffer, buffer, count, ncclNumTypes, comm, NULL), invalid,
                         "12 is no ncclDataType_t");
        CHECK_EQUAL(ncclSend(buffer, count, (ncclDataType_t)-1, 0, comm, NULL), invalid);
        CHECK_NCCL_ERROR(ncclAllReduce(buffer, buffer, count, ncclFloat, ncclNumOps, comm, NULL), invalid,
                         "5 is no op");
        CHECK_EQUAL(ncclReduceScatter(buffer, buffer, count, ncclFloat, (ncclRedOp_t)-1, comm, NULL), invalid);
        CHECK_NCCL_ERROR(ncclReduce(buffer, buffer, count, ncclFloat, ncclSum, 2, comm, NULL), invalid,
                         "root 2 is outside 0 to 1");
        CHECK_EQUAL(ncclBroadcast(buffer, buffer, count, ncclFloat, -1, comm, NULL), invalid);
        CHECK_EQUAL(ncclGather(buffer, buffer, count, ncclFloat, 2, comm, NULL), invalid);
        CHECK_EQUAL(ncclScatter(buffer, buffer, count, ncclFloat, 2, comm, NULL), invalid);
        CHECK_NCCL_ERROR(ncclRecv(buffer, count, ncclFloat, -1, comm, NULL), invalid, "peer -1");
    }
    CHECK_NCCL_ERROR(ncclAllReduce(buffer, NULL, 1, ncclFloat, ncclSum, comm, NULL), invalid, "output is NULL");
    CHECK_NCCL_ERROR(ncclAllReduce(pageable, pageable, 2, ncclFloat, ncclSum, comm, NULL), invalid, "host memory");
    CHECK_NCCL_ERROR(ncclAllReduce(buffer, buffer + 1, 2, ncclFloat, ncclSum, comm, NULL), invalid, "overlap");
    CHECK_EQUAL(ncclAllGather(buffer, buffer, SIZE_MAX / 2, ncclFloat, comm, NULL), invalid);
}

#define CONFIG_WITH(field, value) \
    (config = (ncclCollConfig_t)NCCL_COLLCONFIG_INITIALIZER, config.field = (value), &config)

static ncclResult_t try_config(ncclComm_t comm, const ncclCollConfig_t *config)
{
    return ncclAllReduceConfig(NULL, NULL, 0, ncclFloat, ncclSum, comm, NULL, config);
}

static void configs_are_validated(ncclComm_t comm)
{
    ncclCollConfig_t config;
    CHECK_NCCL(try_config(comm, NULL));
    CHECK_NCCL_ERROR(try_config(comm, CONFIG_WITH(magic, 1)), ncclInvalidArgument, "NCCL_COLLCONFIG_INITIALIZER");
    CHECK_EQUAL(try_config(comm, CONFIG_WITH(size, offsetof(ncclCollConfig_t, magic))), ncclInvalidArgument);
    CONFIG_WITH(CTAPolicy, 4)->size = offsetof(ncclCollConfig_t, CTAPolicy);
    CHECK_NCCL(try_config(comm, &config));
    CHECK_NCCL_ERROR(try_config(comm, CONFIG_WITH(forceAlgSelection, 2)), ncclInvalidArgument,
                     "forceAlgSelection is 2");
    CHECK_NCCL_ERROR(try_config(comm, CONFIG_WITH(CTAPolicy, 4)), ncclInvalidArgument, "CTAPolicy is 4");
    CHECK_EQUAL(try_config(comm, CONFIG_WITH(CTAPolicy, -1)), ncclInvalidArgument);
    CHECK_NCCL(try_config(comm, CONFIG_WITH(size, sizeof config + 64))); /* from a later release */
    CHECK_NCCL(try_config(comm, CONFIG_WITH(maxCTAs, -4)));
    CHECK_NCCL(try_config(comm, CONFIG_WITH(ext, &(ncclConfigExt_t){.key.vendorId = 7})));
}

static void selections_are_validated(ncclComm_t comm)
{
    static const char *const good[] = {"",           "ring",          "RING,Tree",    "^ring",
                                       " r ing , ,", "ring+^ring_ll", "SYMK_AGxLL_R", "pat,tree"};
    static const char *const bad[] = {
        "none", "ring,none", "^none",     "^",   "+",
        " ",    "ring;tree", "ring+tree", "pat", "symk_rsxtmald_agxtmast_and_then_much_more"};
    ncclCollConfig_t config;
    for (size_t index = 0; index < sizeof good / sizeof *good; index++) {
        CHECK_NCCL(try_config(comm, CONFIG_WITH(algSelection, good[index])));
    }
    for (size_t index = 0; index < sizeof bad / sizeof *bad; index++) {
        CHECK_NCCL_ERROR(try_config(comm, CONFIG_WITH(algSelection, bad[index])), ncclInvalidArgument, "algSelection");
        config.forceAlgSelection = 0;
        CHECK_NCCL(try_config(comm, &config));
    }
    CHECK_NCCL(ncclAllGatherConfig(NULL, NULL, 0, ncclFloat, comm, NULL, CONFIG_WITH(algSelection, "pat")));
    CHECK_EQUAL(ncclAlltoAllConfig(NULL, NULL, 0, ncclFloat, comm, NULL, CONFIG_WITH(algSelection, "ring")),
                ncclInvalidArgument);
}

/* Returns the most blocks that it launched, or 0 on a real GPU. */
static uint64_t broadcast(const check_nccl *self, float *buffer, const ncclCollConfig_t *config)
{
    static float turn;
    float value = self->rank ? 0 : ++turn;
    simulator_counters counters = {0};
    check_nccl_copy(self, buffer + COUNT - 1, &value, sizeof value);
    if (user_cuda.reset_counters) {
        CHECK_CUDA(user_cuda.reset_counters(self->device));
    }
    CHECK_NCCL(ncclBroadcastConfig(buffer, buffer, COUNT, ncclFloat, 0, self->comm, self->stream, config));
    check_nccl_copy(self, &value, buffer + COUNT - 1, sizeof value);
    CHECK_EQUAL(value, self->rank ? ++turn : turn);
    if (user_cuda.read_counters) {
        CHECK_CUDA(user_cuda.read_counters(self->device, &counters));
    }
    return counters.largest_grid;
}

static bool has_used_copy_engine(const check_nccl *self)
{
    return strcmp(covey_comm_last_algorithm(self->comm->core), "copy-engine") == 0;
}

static void a_config_bounds_the_blocks_and_picks_the_copy_engine(const check_nccl *self, float *buffer)
{
    ncclCollConfig_t config;
    const bool is_counted = user_cuda.read_counters != NULL;
    CHECK(broadcast(self, buffer, NULL) > 2 || !is_counted);
    CHECK(broadcast(self, buffer, CONFIG_WITH(maxCTAs, 2)) <= 2);
    broadcast(self, buffer, CONFIG_WITH(CTAPolicy, NCCL_CTA_POLICY_ZERO));
    CHECK(has_used_copy_engine(self));
    broadcast(self, buffer, CONFIG_WITH(CTAPolicy, NCCL_CTA_POLICY_EFFICIENCY));
    CHECK(!has_used_copy_engine(self));
}

static void variables_win_over_a_config(const check_nccl *self)
{
    ncclCollConfig_t config;
    CONFIG_WITH(CTAPolicy, NCCL_CTA_POLICY_ZERO)->maxCTAs = 8;
    CHECK(broadcast(self, check_nccl_allocate(COUNT * sizeof(float)), &config) <= 2);
    CHECK(!has_used_copy_engine(self));
}

/* An event that no call has recorded counts as done, so the stream is held up to tell the two apart. */
static void hold(void *context)
{
    while (!*(atomic_bool *)context) {
        check_sleep(0.001);
    }
}

static void the_launch_event_follows_the_launch(const check_nccl *self, float *buffer)
{
    static atomic_bool is_released;
    ncclCollConfig_t config;
    CUevent event = NULL;
    CHECK_CUDA(cuda.cuEventCreate(&event, CU_EVENT_DISABLE_TIMING));
    CHECK_NCCL(ncclBcast(buffer, 1, ncclFloat, 0, self->comm, self->stream)); /* loads the kernel */
    CHECK_CUDA(user_cuda.cuLaunchHostFunc(self->stream, hold, &is_released));

    CONFIG_WITH(launchCompletionEvent, event)->size = offsetof(ncclCollConfig_t, launchCompletionEvent); /* 2.31's */
    CHECK_NCCL(ncclBroadcastConfig(buffer, buffer, 1, ncclFloat, 0, self->comm, self->stream, &config));
    CHECK_CUDA(cuda.cuEventQuery(event));

    config.size = sizeof config;
    CHECK_NCCL(ncclBroadcastConfig(buffer, buffer, 1, ncclFloat, 0, self->comm, self->stream, &config));
    CHECK_EQUAL(cuda.cuEventQuery(event), CUDA_ERROR_NOT_READY);
    is_released = true;
    CHECK_CUDA(cuda.cuEventSynchronize(event));
    CHECK_OK(covey_stream_synchronize(self->device, self->stream));
    CHECK_CUDA(cuda.cuEventDestroy(event));
}

static void on_each_rank(const check_nccl *self)
{
    float *buffer = check_nccl_allocate(COUNT * sizeof(float));
    bad_arguments_are_refused(self->comm, buffer);
    configs_are_validated(self->comm);
    selections_are_validated(self->comm);
    a_config_bounds_the_blocks_and_picks_the_copy_engine(self, buffer);
    the_launch_event_follows_the_launch(self, buffer);
}

int main(void)
{
    check_timeout(240);
    check_gpu_select();
    CHECK_RUN(the_version_and_the_codes_have_texts);
    check_nccl_comms(CHECK_PROCESSES, 2, on_each_rank);
    CHECK(setenv("NCCL_MAX_CTAS", "2", 1) == 0 && setenv("NCCL_CTA_POLICY", "0", 1) == 0);
    check_nccl_comms(CHECK_PROCESSES, 2, variables_win_over_a_config);
}
