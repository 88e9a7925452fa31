/* Puts, signals, and the host entry points of the device API. */
#include "bindings/nccl/device_api.h"
#include "bindings/nccl/memory.h"
#include "check_nccl_memory.h"

enum { COUNT = 20000 }; /* several thread blocks' worth */

typedef struct ring {
    const check_nccl *self;
    int next, previous;
    float *input, *output;
    ncclWindow_t window;
} ring;

static ring open_ring(const check_nccl *self)
{
    ring made = {self,
                 (self->rank + 1) % self->size,
                 (self->rank + self->size - 1) % self->size,
                 allocate(COUNT),
                 allocate((size_t)2 * COUNT),
                 NULL};
    made.window = register_window(self, made.output, (size_t)2 * COUNT);
    return made;
}

static void put(const ring *own, const float *input, int peer, size_t first)
{
    CHECK_NCCL(ncclPutSignal(input, COUNT, ncclFloat, peer, own->window, first * sizeof(float), 0, 0, 0,
                             own->self->comm, own->self->stream));
}

static void send_signal(const check_nccl *self, int peer)
{
    CHECK_NCCL(ncclSignal(peer, 0, 0, 0, self->comm, self->stream));
}

static void await(const check_nccl *self, int peer, int arrivals)
{
    CHECK_NCCL(ncclWaitSignal(1, &(ncclWaitSignalDesc_t){arrivals, peer, 0, 0}, self->comm, self->stream));
}

static void finish_stream(const check_nccl *self)
{
    CHECK_OK(covey_stream_synchronize(self->device, self->stream));
}

/* Each rank tells the one before it when there is room. With three ranks that signal and the data's have different
 * senders, so a wait that counted both would pass too soon. */
static void pass_on(const ring *own)
{
    send_signal(own->self, own->previous);
    await(own->self, own->next, 1);
    put(own, own->input, own->next, COUNT);
    await(own->self, own->previous, 1);
}

static void mixes_calls_and_replays(const ring *own)
{
    const check_nccl *self = own->self;
    covey_graph *graph = NULL;
    CHECK_OK(covey_graph_begin(self->device, self->stream));
    pass_on(own);
    CHECK_OK(covey_graph_end(self->device, self->stream, &graph));
    for (int round = 0; round < 6; round++) {
        fill(self, own->input, COUNT, round);
        if ((round + self->rank) % 3 == 0) {
            pass_on(own);
        } else {
            CHECK_OK(covey_graph_launch(graph, self->stream));
        }
        expect(self, own->output + COUNT, COUNT, own->previous, own->previous, round);
    }
    covey_graph_free(graph);
}

/* In a group, each rank passes on what it is still to receive. */
static void forwards(const ring *own)
{
    const check_nccl *self = own->self;
    fill(self, own->input, COUNT, 9);
    CHECK_NCCL(ncclGroupStart());
    if (self->rank == 0) {
        put(own, own->input, own->next, 0);
    }
    await(self, own->previous, 1);
    if (self->rank != 0) {
        put(own, own->output, own->next, 0);
    }
    CHECK_NCCL(ncclGroupEnd());
    expect(self, own->output, COUNT, 0, 0, 9);
}

static void counts_up(const ring *own)
{
    const check_nccl *self = own->self;
    fill(self, own->input, COUNT, 10);
    put(own, own->input, self->rank, 0);
    await(self, self->rank, 1);
    expect(self, own->output, COUNT, self->rank, self->rank, 10);
    send_signal(self, own->next);
    CHECK_NCCL(ncclPutSignal(NULL, 0, ncclInt8, own->next, own->window, 0, 0, 0, 0, self->comm, self->stream));
    send_signal(self, own->next);
    send_signal(self, self->rank);
    ncclWaitSignalDesc_t waits[] = {{1, own->previous, 0, 0}, {1, self->rank, 0, 0}, {2, own->previous, 0, 0}};
    CHECK_NCCL(ncclWaitSignal(3, waits, self->comm, self->stream));
    finish_stream(self);
}

static void expect_team(ncclTeam_t team, int size, int rank, int stride)
{
    CHECK_THAT(team.nRanks == size && team.rank == rank && team.stride == stride, "the team is %d, %d, %d", team.nRanks,
               team.rank, team.stride);
}

static int team_size; /* of the load-store teams */
static bool is_mapped, is_simulated;

static void answers_queries(const ring *own)
{
    const check_nccl *self = own->self;
    const int member = self->rank % team_size;
    expect_team(ncclTeamWorld(self->comm), self->size, self->rank, 1);
    expect_team(ncclTeamLsa(self->comm), team_size, member, 1);
    expect_team(ncclTeamRail(self->comm), self->size / team_size, self->rank / team_size, team_size);
    CHECK_EQUAL(ncclTeamRankToWorld(self->comm, ncclTeamRail(self->comm), 0), member);
    CHECK_EQUAL(ncclTeamRankToLsa(self->comm, ncclTeamWorld(self->comm), self->rank - member), 0);
    ncclCommProperties_t properties = NCCL_COMM_PROPERTIES_INITIALIZER;
    CHECK_NCCL(ncclCommQueryProperties(self->comm, &properties));
    CHECK(properties.rank == self->rank && properties.nRanks == self->size && properties.cudaDev == self->device);
    CHECK(properties.hostRmaSupport && properties.nLsaTeams == self->size / team_size);
    uint64_t hashes[2];
    hashes[0] = properties.commHash;
    check_nccl_copy(self, own->input, hashes, sizeof *hashes);
    CHECK_NCCL(ncclBroadcast(own->input, own->input, sizeof *hashes, ncclUint8, 0, self->comm, self->stream));
    check_nccl_copy(self, hashes + 1, own->input, sizeof *hashes);
    CHECK(hashes[0] == hashes[1] && hashes[0] != 0);

    for (int peer = 0; peer < self->size; peer++) {
        const bool is_near =
            covey_comm_host_of(self->comm->core, peer) == covey_comm_host_of(self->comm->core, self->rank);
        void *pointer = NULL;
        CHECK_NCCL(ncclGetPeerDevicePointer(own->window, sizeof(float) * COUNT, peer, &pointer));
        CHECK_EQUAL(pointer != NULL, peer == self->rank || (is_near && is_mapped));
        const int sender = (peer + self->size - 1) % self->size;
        if (pointer) {
            expect(self, pointer, COUNT, sender, sender, 5);
        }
        if (peer / team_size == self->rank / team_size) {
            void *same = NULL;
            CHECK_EQUAL(ncclGetLsaDevicePointer(own->window, sizeof(float) * COUNT, peer % team_size, &same),
                        pointer ? ncclSuccess : ncclInvalidUsage);
            CHECK(same == pointer);
        }
    }
}

static void exchanges(const check_nccl *self)
{
    const ring own = open_ring(self);
    mixes_calls_and_replays(&own);
    forwards(&own);
    counts_up(&own);
    answers_queries(&own);
    sum_and_check(self, own.input, 1, 0); /* no rank leaves while another reads its window */
    CHECK_NCCL(ncclCommWindowDeregister(self->comm, own.window));
    send_signal(self, own.next); /* the signals outlast the windows */
    await(self, own.previous, 1);
    sum_and_check(self, own.input, 1, 1);
}

static void on_one_host(void)
{
    team_size = 3;
    is_mapped = true;
    check_nccl_comms(CHECK_PROCESSES, 3, exchanges);
}

static void in_threads(void)
{
    team_size = 2;
    is_mapped = true;
    check_nccl_comms(CHECK_THREADS, 2, exchanges);
}

static void without_peer_access(void)
{
    team_size = 2;
    is_mapped = false;
    setenv("COVEY_PEER_ACCESS", "off", 1);
    check_nccl_comms(CHECK_PROCESSES, 2, exchanges);
    unsetenv("COVEY_PEER_ACCESS");
}

static void across_hosts(void)
{
    team_size = 2;
    is_mapped = true;
    setenv("COVEY_PRETEND_HOSTS", "2", 1);
    check_nccl_comms(CHECK_PROCESSES, 4, exchanges);
    unsetenv("COVEY_PRETEND_HOSTS");
}

/* Rank 0's put is on a stream of its own, and must still follow its wait. */
static void keeps_order(const check_nccl *self)
{
    const ring own = open_ring(self);
    void *other = NULL;
    CHECK_OK(covey_stream_create(self->device, &other));
    if (self->rank == 0) {
        send_signal(self, 1);
        await(self, 1, 1);
        CHECK_NCCL(ncclPutSignal(own.output, COUNT, ncclFloat, 1, own.window, 0, 0, 0, 0, self->comm, other));
    } else {
        await(self, 0, 1);
        fill(self, own.input, COUNT, 1);
        put(&own, own.input, 0, 0);
        await(self, 0, 1);
        expect(self, own.output, COUNT, 1, 1, 1);
    }
    CHECK_OK(covey_stream_synchronize(self->device, other));
    covey_stream_free(self->device, other);
}

static void streams_keep_the_order_of_calls(void)
{
    check_nccl_comms(CHECK_PROCESSES, 2, keeps_order);
}

static void signals_with_no_window(int rank, int size, void *context)
{
    check_nccl self = check_nccl_open(rank, size);
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.numRmaCtx = 2;
    config.numRmaSig = 300; /* more in all than one of Covey's windows has */
    config.rmaEagerInit = 1;
    CHECK_NCCL(ncclCommInitRankConfig(&self.comm, size, check_nccl_share_id(context, rank), rank, &config));
    const int peer = 1 - rank;
    CHECK_NCCL(ncclSignal(peer, 299, 1, 0, self.comm, self.stream));
    CHECK_NCCL(ncclSignal(peer, 0, 1, 0, self.comm, self.stream));
    CHECK_NCCL(ncclSignal(peer, 0, 1, 0, self.comm, self.stream));
    CHECK_NCCL(ncclWaitSignal(2, (ncclWaitSignalDesc_t[]){{1, peer, 299, 1}, {2, peer, 0, 1}}, self.comm, self.stream));
    finish_stream(&self);
    CHECK_NCCL_ERROR(ncclSignal(peer, 300, 0, 0, self.comm, self.stream), ncclInvalidArgument, "numRmaSig is 300");

    /* No other index or context has been signalled, and those two have been used up. */
    CHECK_NCCL(ncclSignal(peer, 1, 0, 0, self.comm, self.stream));
    CHECK_NCCL(ncclWaitSignal(1, &(ncclWaitSignalDesc_t){1, peer, 1, 0}, self.comm, self.stream));
    finish_stream(&self);
    covey_window *const *windows = ((const nccl_memory *)self.comm->memory)->signal_windows;
    for (int signal = 0; signal < 2 * 300 * size; signal++) {
        uint64_t value = 1;
        CHECK_OK(
            covey_window_read_signal(windows[signal / COVEY_WINDOW_SIGNALS], signal % COVEY_WINDOW_SIGNALS, &value));
        CHECK_EQUAL(value, 0);
    }
    CHECK_NCCL(ncclCommDestroy(self.comm));
}

static void the_config_gives_more_signals(void)
{
    check_ranks(CHECK_PROCESSES, 2, signals_with_no_window, check_shared(sizeof(check_nccl_id)));
}

static void await_readiness(ncclComm_t comm, ncclResult_t state)
{
    for (; state == ncclInProgress; check_sleep(0.001)) {
        CHECK_NCCL(ncclCommGetAsyncError(comm, &state));
    }
    CHECK_NCCL(state);
}

static void waits_in_vain(int rank, int size, void *context)
{
    check_nccl self = check_nccl_open(rank, size);
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    const ncclResult_t begun =
        ncclCommInitRankConfig(&self.comm, size, check_nccl_share_id(context, rank), rank, &config);
    await_readiness(self.comm, begun);
    float *buffer = allocate(4);
    ncclWindow_t window = NULL;
    CHECK_NCCL(ncclCommWindowRegister(self.comm, buffer, 16, &window, NCCL_WIN_STRICT_ORDERING));
    await_readiness(self.comm, ncclInProgress);
    CHECK(window);
    await(&self, 0, 1);
    CHECK_NCCL(ncclCommWindowDeregister(self.comm, window));
    CHECK_EQUAL(cuda.cuStreamQuery((CUstream)self.stream), CUDA_ERROR_NOT_READY);
    CHECK_NCCL(ncclCommAbort(self.comm));
    finish_stream(&self);
    CHECK_NCCL(ncclMemFree(buffer));
    CHECK(is_freed(buffer));
}

static void an_abort_ends_a_wait(void)
{
    check_ranks(CHECK_PROCESSES, 1, waits_in_vain, check_shared(sizeof(check_nccl_id)));
}

static void disagrees(int rank, int size, void *context)
{
    check_nccl self = check_nccl_open(rank, size);
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.numRmaSig = 1 + 1000 * rank;
    CHECK_NCCL(ncclCommInitRankConfig(&self.comm, size, check_nccl_share_id(context, rank), rank, &config));
    float *buffer = allocate(4);
    ncclWindow_t window = NULL;
    CHECK_NCCL_ERROR(ncclCommWindowRegister(self.comm, buffer, 16, &window, 0), ncclInvalidUsage,
                     "rank 1 has numRmaCtx 1 and numRmaSig 1001");
    sum_and_check(&self, buffer, 1, 0);
    CHECK_NCCL(ncclCommDestroy(self.comm));
}

static void ranks_must_agree_on_the_signals(void)
{
    check_ranks(CHECK_PROCESSES, 2, disagrees, check_shared(sizeof(check_nccl_id)));
}

static void refuses_calls(const check_nccl *self)
{
    ncclComm_t comm = self->comm;
    CHECK_NCCL_ERROR(ncclSignal(0, 0, 0, 0, comm, NULL), ncclInvalidUsage, "register a window first");
    const ring own = open_ring(self);
    const ncclResult_t bad = ncclInvalidArgument;
    CHECK_NCCL_ERROR(ncclSignal(1, 0, 0, 0, comm, NULL), bad, "peer is 1");
    CHECK_NCCL_ERROR(ncclSignal(0, 1, 0, 0, comm, NULL), bad, "sigIdx is 1");
    CHECK_NCCL_ERROR(ncclSignal(0, 0, -1, 0, comm, NULL), bad, "ctx is -1");
    CHECK_NCCL_ERROR(ncclSignal(0, 0, 0, 1, comm, NULL), bad, "reserved");
    CHECK_NCCL_ERROR(ncclPutSignal(own.input, 1, ncclFloat, 0, NULL, 0, 0, 0, 0, comm, NULL), bad, "window is NULL");
    CHECK_NCCL_ERROR(ncclPutSignal(NULL, 1, ncclFloat, 0, own.window, 0, 0, 0, 0, comm, NULL), bad, "localbuff");
    CHECK_NCCL_ERROR(ncclPutSignal(own.input, 1, ncclNumTypes, 0, own.window, 0, 0, 0, 0, comm, NULL), bad,
                     "ncclDataType_t");
    CHECK_NCCL_ERROR(ncclPutSignal(own.input, COUNT, ncclDouble, 0, own.window, 1, 0, 0, 0, comm, NULL), bad,
                     "outside");
    CHECK_NCCL_ERROR(ncclPutSignal(own.input, (size_t)1 << 62, ncclFloat, 0, own.window, 0, 0, 0, 0, comm, NULL), bad,
                     "outside");
    CHECK_NCCL_ERROR(ncclWaitSignal(1, NULL, comm, NULL), bad, "signalDescs");
    CHECK_NCCL_ERROR(ncclWaitSignal(0, &(ncclWaitSignalDesc_t){0}, comm, NULL), bad, "nDesc");
    CHECK_NCCL_ERROR(ncclWaitSignal(1, &(ncclWaitSignalDesc_t){0}, comm, NULL), bad, "opCnt");
    CHECK_NCCL(ncclGroupStart());
    await(self, 0, 1); /* it would never end, but the group is dropped */
    CHECK_NCCL_ERROR(ncclWaitSignal(1, &(ncclWaitSignalDesc_t){1, 0, 0, 1}, comm, NULL), bad, "ctx is 1");
    CHECK_EQUAL(ncclGroupEnd(), bad);
    counts_up(&own);
}

static void lacks_the_device_api(const check_nccl *self)
{
    ncclComm_t comm = self->comm;
    ncclCommProperties_t properties;
    memset(&properties, 1, sizeof properties);
    CHECK_NCCL_ERROR(ncclCommQueryProperties(comm, &properties), ncclInvalidUsage, "INITIALIZER");
    properties.magic = NCCL_API_MAGIC;
    properties.size = offsetof(ncclCommProperties_t, nLsaTeams);
    properties.version = NCCL_VERSION(2, 29, 2);
    CHECK_NCCL(ncclCommQueryProperties(comm, &properties));
    CHECK(properties.nRanks == 1 && properties.nLsaTeams == 0x01010101);
    properties.size = sizeof properties;
    properties.version = NCCL_VERSION_CODE;
    CHECK_NCCL(ncclCommQueryProperties(comm, &properties));
    CHECK(!properties.deviceApiSupport && !properties.multimemSupport && !properties.cftSupport);
    CHECK(properties.ginType == NCCL_GIN_TYPE_NONE && properties.railedGinType == NCCL_GIN_TYPE_NONE &&
          !properties.ginSupport[2]);
    CHECK(is_simulated ? properties.nvmlDev == 2 : properties.nvmlDev >= -1);

    char unread = 0;
    CHECK_NCCL_ERROR(ncclDevCommCreate(comm, (void *)&unread, (void *)&unread), ncclInvalidUsage, "covey_device.h");
    CHECK_NCCL(ncclDevCommDestroy(comm, (void *)&unread));
    ncclWindow_t window = register_window(self, allocate(4), 4);
    void *pointer = &unread;
    CHECK_NCCL(ncclGetLsaMultimemDevicePointer(window, 0, &pointer));
    CHECK(pointer == NULL);
    CHECK_NCCL_ERROR(ncclGetMultimemDevicePointer(window, 0, (ncclMultimemHandle_t){NULL}, &pointer),
                     ncclInvalidArgument, "mcBasePtr");
    CHECK_NCCL_ERROR(ncclGetPeerDevicePointer(window, 16, 0, &pointer), ncclInvalidArgument, "offset is 16");
    CHECK_NCCL_ERROR(ncclGetPeerDevicePointer(window, 0, 1, &pointer), ncclInvalidArgument, "peer is 1");
    CHECK_NCCL_ERROR(ncclGetLsaDevicePointer(window, 0, 1, &pointer), ncclInvalidArgument, "lsaRank is 1");
    CHECK_NCCL_ERROR(ncclGetLsaDevicePointer((void *)&unread, 0, 0, &pointer), ncclInvalidArgument, "no window");
    uint32_t endpoint = 0;
    size_t offset = 0;
    const ncclTeam_t alone = ncclTeamCft(comm, NCCL_CFT_TEAM_FLAT);
    expect_team(alone, 1, 0, 1);
    expect_team(ncclTeamCftMultimem(comm), 1, 0, 1);
    expect_team(ncclTeamLsa(NULL), 0, 0, 0);
    CHECK_EQUAL(ncclTeamRankToWorld(NULL, alone, 0), -1);
    CHECK_EQUAL(ncclGetMultimemDeviceLeInfo(window, 0, &endpoint, &offset), ncclInvalidArgument);
    CHECK_EQUAL(ncclGetPeerDeviceLeInfo(window, 0, 0, &endpoint, &offset), ncclInvalidArgument);
    CHECK_EQUAL(ncclGetCftDeviceLeInfo(window, 0, 0, alone, &endpoint, &offset), ncclInvalidArgument);
    ncclDevResourceRequirements_t needs;
    CHECK_EQUAL(ncclGinOutboxCreateRequirement(1, 7, (void *)&unread, &needs), ncclInvalidUsage);
    CHECK_EQUAL(ncclGinInboxA2ACreateRequirement(alone, 1, 7, (void *)&unread, &needs), ncclInvalidUsage);
    CHECK_NCCL_ERROR(ncclLLA2ACreateRequirement(1, 1, NULL, &needs), ncclInvalidArgument, "outHandle");
}

static void bad_calls_are_refused(void)
{
    check_nccl_comms(CHECK_PROCESSES, 1, refuses_calls);
}

static void the_device_api_is_reported_missing(void)
{
    if (is_simulated) {
        setenv("SIMULATOR_GPUS", "4", 1);
        setenv("CUDA_VISIBLE_DEVICES", "2", 1);
    }
    check_nccl_comms(CHECK_PROCESSES, 1, lacks_the_device_api);
}

int main(void)
{
    check_timeout(240);
    is_simulated = check_gpu_select();
    CHECK_RUN(on_one_host);
    CHECK_RUN(in_threads);
    CHECK_RUN(without_peer_access);
    CHECK_RUN(across_hosts);
    CHECK_RUN(streams_keep_the_order_of_calls);
    CHECK_RUN(the_config_gives_more_signals);
    CHECK_RUN(ranks_must_agree_on_the_signals);
    CHECK_RUN(an_abort_ends_a_wait);
    CHECK_RUN(bad_calls_are_refused);
    CHECK_RUN(the_device_api_is_reported_missing);
}
