/* NCCL's tuner, profiler and net plugins, through those of plugin/. Each job has fresh processes, since a process
 * looks for its plugins once. */
#include "check_nccl.h"
#include "covey_plugin.h"

enum { COUNT = 16384, BYTES = COUNT * sizeof(float), TEXT = 4096 };

typedef struct job {
    /* For each rank, "NAME=VALUE" until NULL. A leading digit keeps one to that rank. */
    const char *variables[8];
    const char *tuner, *profiler; /* libraries that are opened first, so that the loader knows their names */
    int version;
    void (*during)(const check_nccl *self);
    void (*after)(int rank); /* once the communicator is destroyed */
    check_nccl_id id;
} job;

static const job *current;
static bool is_simulated;
static void *tuner, *profiler;
static float *buffer; /* of 4 * COUNT */
static char warnings[TEXT], log_path[64];
static atomic_bool has_used_net_plugin;

static void *symbol(void *library, const char *name)
{
    void *found = dlsym(library, name);
    CHECK(found);
    return found;
}

#define JOURNAL(library, name) ((char *)symbol(library, name "_journal"))

__attribute__((format(printf, 1, 2))) static const char *text(const char *format, ...)
{
    static char made[TEXT];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(made, sizeof made, format, arguments);
    va_end(arguments);
    return made;
}

static int count_of(const char *whole, const char *part)
{
    int count = 0;
    for (; (whole = strstr(whole, part)); whole++) {
        count++;
    }
    return count;
}

static void *open_plugin(const char *name)
{
    void *library = name ? dlopen(text("%s/%s", PLUGIN_FOLDER, name), RTLD_NOW) : NULL;
    CHECK(library || !name);
    return library;
}

static void note_transport(const covey_profiler_event *event, void *context)
{
    (void)context;
    has_used_net_plugin = strcmp(event->comm->transport, "plugin") == 0;
}

/* The lines of the log that are about plugins. */
static void read_warnings(void)
{
    FILE *file = fopen(log_path, "r");
    CHECK(file);
    for (char line[TEXT]; fgets(line, sizeof line, file);) {
        if (strstr(line, "plugin") || strstr(line, "tuner") || strstr(line, "profiler")) {
            strncat(warnings, line, sizeof warnings - strlen(warnings) - 1);
        }
    }
    fclose(file);
}

static void run_rank(int rank, int size, void *context)
{
    job *self = context;
    current = self;
    snprintf(log_path, sizeof log_path, "/proc/self/fd/%d", memfd_create("log", 0));
    CHECK(setenv("COVEY_LOG_FILE", log_path, 1) == 0);
    for (const char *const *variable = self->variables; *variable; variable++) {
        const bool is_for_one = **variable >= '0' && **variable <= '9';
        if (!is_for_one || **variable == '0' + rank) {
            CHECK(putenv((char *)*variable + is_for_one) == 0);
        }
    }
    if (getenv("NCCL_DEBUG")) {
        CHECK(setenv("NCCL_DEBUG_FILE", log_path, 1) == 0);
    }
    tuner = open_plugin(self->tuner);
    profiler = open_plugin(self->profiler);
    const covey_profiler watcher = {sizeof watcher, COVEY_EVENT_COMM_CREATED, note_transport, NULL};
    CHECK_OK(covey_plugin_register(
        &(covey_plugin){.size = sizeof(covey_plugin), .abi = COVEY_PLUGIN_ABI, .name = "test", .profiler = &watcher}));

    check_nccl me = check_nccl_open(rank, size);
    buffer = check_nccl_allocate(4 * (size_t)BYTES);
    if (profiler) {
        *(void **)symbol(profiler, "profiler_base") = buffer;
    }
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.commName = "mine";
    CHECK_NCCL(ncclCommInitRankConfig(&me.comm, size, check_nccl_share_id(&self->id, rank), rank, &config));
    self->during(&me);
    CHECK_NCCL(ncclCommDestroy(me.comm));
    read_warnings();
    self->after(rank);
}

static void run(job described)
{
    job *shared = check_shared(sizeof *shared);
    memcpy(shared, &described, sizeof described);
    check_ranks(CHECK_PROCESSES, 2, run_rank, shared);
    munmap(shared, sizeof *shared);
}

static void fill(const check_nccl *self, size_t count)
{
    static float values[4 * COUNT];
    for (size_t index = 0; index < count; index++) {
        values[index] = (float)(index % 1000) + 1000.0F * (float)self->rank;
    }
    check_nccl_copy(self, buffer, values, count * sizeof *values);
}

static void check_sums(const check_nccl *self, const float *sums, size_t count)
{
    static float values[4 * COUNT];
    check_nccl_copy(self, values, sums, count * sizeof *values);
    for (size_t index = 0; index < count; index++) {
        CHECK(values[index] == 2.0F * (float)(index % 1000) + 1000);
    }
}

static void sum(const check_nccl *self, size_t count)
{
    fill(self, count);
    CHECK_NCCL(ncclAllReduce(buffer, buffer, count, ncclFloat, ncclSum, self->comm, self->stream));
    check_sums(self, buffer, count);
}

static void sum_a_little(const check_nccl *self)
{
    sum(self, 8);
}

/* ---- Every version ---------------------------------------------------------------------------------------------- */

static void make_calls(const check_nccl *self)
{
    simulator_counters counters = {0};
    CHECK(!is_simulated || user_cuda.reset_counters(self->device) == CUDA_SUCCESS);
    sum(self, COUNT);
    if (is_simulated) {
        CHECK_CUDA(user_cuda.read_counters(self->device, &counters));
        CHECK_EQUAL(counters.largest_grid, 3);
    }
    const int peer = 1 - self->rank;
    CHECK_NCCL(ncclGroupStart());
    CHECK_NCCL(ncclAllReduce(buffer, buffer + 8, 5, ncclFloat, ncclSum, self->comm, self->stream));
    CHECK_NCCL(ncclBroadcast(buffer + 16, buffer + 24, 6, ncclFloat, 1, self->comm, self->stream));
    CHECK_NCCL(ncclAllReduce(buffer, buffer, 0, ncclFloat, ncclSum, self->comm, self->stream));
    CHECK_NCCL(ncclSend(buffer + 32, 7, ncclFloat, peer, self->comm, self->stream));
    CHECK_NCCL(ncclRecv(buffer + 40, 7, ncclFloat, peer, self->comm, self->stream));
    CHECK_NCCL(ncclGroupEnd());
    CHECK_OK(covey_stream_synchronize(self->device, self->stream));
}

static void check_old_events(int rank)
{
    const char *init = current->version == 4 ? text("init rank=%d size=2 hosts=1 name=mine\n", rank) : "init\n";
    const char *journal = JOURNAL(profiler, "profiler");
    CHECK(strncmp(journal, init, strlen(init)) == 0);
    journal += strlen(init);
    CHECK_STRING(journal,
                 text("1<0 Group\n"
                      "2<1 AllReduce sequence=0 16384 ncclFloat32 root=0 at=0,0 RING/SIMPLE channels=1 rank=%d\n"
                      "stop 2\nstop 1\n"
                      "3<0 Group\n"
                      "4<3 AllReduce sequence=1 5 ncclFloat32 root=0 at=0,32 RING/SIMPLE channels=1 rank=%d\n"
                      "5<3 Broadcast sequence=0 6 ncclFloat32 root=1 at=64,96 RING/SIMPLE channels=1 rank=%d\n"
                      "6<3 Send 7 ncclFloat32 peer=%d at=128 rank=%d\n"
                      "7<3 Recv 7 ncclFloat32 peer=%d at=160 rank=%d\n"
                      "stop 4\nstop 5\nstop 6\nstop 7\nstop 3\nfinalize\n",
                      rank, rank, rank, 1 - rank, rank, 1 - rank, rank));
}

static void check_new_events(int rank)
{
    const char *more = current->version >= 7 ? " variant=" : "\n";
    const char *journal = JOURNAL(profiler, "profiler");
    CHECK_CONTAINS(
        journal,
        text("init rank=%d size=2 hosts=1 name=mine\n"
             "1<0 GroupApi depth=1 captured=0\nstate 23 of 1\n"
             "2<1 CollApi AllReduce 16384 ncclFloat32 root=0 stream=1 captured=0 tag=0\nstop 2\nstate 24 of 1\n"
             "3<1 Launch stream=1\n"
             "4<0 Group\n"
             "5<2 AllReduce sequence=0 16384 ncclFloat32 root=0 at=0,0 RING/SIMPLE channels=1 rank=%d group=4%s",
             rank, rank, more));
    CHECK_CONTAINS(
        journal,
        text("stop 5\nstop 4\nstop 3\nstop 1\n"
             "6<0 GroupApi depth=2 captured=0\nstate 23 of 6\n"
             "7<6 CollApi AllReduce 5 ncclFloat32 root=0 stream=1 captured=0 tag=0\nstop 7\n"
             "8<6 CollApi Broadcast 6 ncclFloat32 root=1 stream=1 captured=0 tag=0\nstop 8\n"
             "9<6 P2pApi Send 7 ncclFloat32 stream=1\nstop 9\n"
             "10<6 P2pApi Recv 7 ncclFloat32 stream=1\nstop 10\nstate 24 of 6\n"
             "11<6 Launch stream=1\n"
             "12<0 Group\n"
             "13<7 AllReduce sequence=1 5 ncclFloat32 root=0 at=0,32 RING/SIMPLE channels=1 rank=%d group=12%s",
             rank, more));
    CHECK_CONTAINS(journal, "14<8 Broadcast sequence=0 6 ncclFloat32 root=1 at=64,96 RING/SIMPLE channels=1");
    CHECK_CONTAINS(journal, text("15<9 Send 7 ncclFloat32 peer=%d at=128 rank=%d group=12\n"
                                 "16<10 Recv 7 ncclFloat32 peer=%d at=160 rank=%d group=12\n"
                                 "stop 13\nstop 14\nstop 15\nstop 16\nstop 12\nstop 11\nstop 6\nfinalize\n",
                                 1 - rank, rank, 1 - rank, rank));
}

static void check_version(int rank)
{
    const int version = current->version;
    const char *asked = JOURNAL(tuner, "tuner");
    CHECK_CONTAINS(asked, "init ranks=2 hosts=1\nask function=4 bytes=65536 calls=1\n");
    CHECK_CONTAINS(asked, "ask function=0 bytes=24 calls=1\n");
    CHECK_EQUAL(count_of(asked, "costs xxx xxx --- --- --- --- ---\n"), version >= 3 ? 3 : 0);
    CHECK_EQUAL(count_of(asked, "finalize\n"), 1);
    (version >= 5 ? check_new_events : check_old_events)(rank);

    const char *channels = JOURNAL(profiler, "channel");
    const int tasks[2][5] = {{2, 4, 5, 6, 7}, {5, 13, 14, 15, 16}};
    CHECK_EQUAL(count_of(channels, "\n"), version >= 3 ? 5 : 0);
    for (int index = 0; version >= 3 && index < 5; index++) {
        CHECK_CONTAINS(channels, text("channel 0 of %d%s\n", tasks[version >= 5][index], version >= 4 ? " timed" : ""));
    }
    if (version >= 5) {
        const uint64_t id = *(uint64_t *)symbol(tuner, "tuner_comm_id");
        CHECK(id != 0 && id == *(uint64_t *)symbol(profiler, "profiler_comm_id"));
    }
    CHECK_CONTAINS(warnings, "the test's tuner has started");
    CHECK_EQUAL(count_of(warnings, "the test's profiler has started"), version >= 4);
}

/* Left alone, Covey would take one hop for all of these, which a profiler sees as LL. */
static void every_version_is_heard_and_told(void)
{
    for (int version = 1; version <= 7; version++) {
        char tuner_name[64];
        char profiler_name[64];
        char tuner_variable[64];
        char profiler_variable[PATH_MAX];
        const int tuner_version = version < 2 ? 2 : version;
        snprintf(tuner_name, sizeof tuner_name, version < 6 ? "libnccl-tuner-test%d.so" : "libnccl-tuner.so",
                 tuner_version);
        snprintf(profiler_name, sizeof profiler_name,
                 version < 7 ? "libnccl-profiler-test%d.so" : "libnccl-profiler.so", version);
        /* By suffix and by path, and the newest by their default names. */
        snprintf(tuner_variable, sizeof tuner_variable,
                 version < 6 ? "NCCL_TUNER_PLUGIN=test%d" : "UNUSED=", tuner_version);
        snprintf(profiler_variable, sizeof profiler_variable, "%s=%s/%s",
                 version < 7 ? "NCCL_PROFILER_PLUGIN" : "UNUSED", PLUGIN_FOLDER, profiler_name);
        run((job){.variables = {tuner_variable, profiler_variable, "TEST_TUNER=1 2 3", "NCCL_DEBUG=INFO"},
                  .tuner = tuner_name,
                  .profiler = profiler_name,
                  .version = version,
                  .during = make_calls,
                  .after = check_version});
    }
}

/* ---- What a profiler hears -------------------------------------------------------------------------------------- */

static void use_covey_itself(const check_nccl *self)
{
    covey_comm *own = NULL;
    covey_options options = COVEY_OPTIONS_INIT;
    options.stream = self->stream;
    CHECK_OK(covey_comm_create_all(1, &self->device, NULL, &own));
    CHECK_OK(covey_all_reduce(own, buffer, buffer + 8, 3, COVEY_FLOAT32, COVEY_SUM, &options));
    CHECK_OK(covey_comm_close(own));
}

static void replay_twice(const check_nccl *self)
{
    CUstream stream = (CUstream)self->stream;
    CUgraph graph = NULL;
    CUgraphExec program = NULL;
    fill(self, 9);
    CHECK_CUDA(cuda.cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_THREAD_LOCAL));
    CHECK_NCCL(ncclAllReduce(buffer, buffer + 16, 9, ncclFloat, ncclSum, self->comm, self->stream));
    CHECK_CUDA(cuda.cuStreamEndCapture(stream, &graph));
    CHECK_CUDA(cuda.cuGraphInstantiateWithFlags(&program, graph, 0));
    CHECK_CUDA(cuda.cuGraphLaunch(program, stream));
    CHECK_CUDA(cuda.cuGraphLaunch(program, stream));
    check_sums(self, buffer + 16, 9);
    CHECK_CUDA(cuda.cuGraphExecDestroy(program));
    CHECK_CUDA(cuda.cuGraphDestroy(graph));
}

static void change_the_mask(const check_nccl *self)
{
    int *mask = *(int **)symbol(profiler, "profiler_mask");
    char *journal = JOURNAL(profiler, "profiler");
    const int rank = self->rank;
    journal[0] = '\0';
    sum(self, 8);
    CHECK_STRING(journal, "");

    *mask = 2;
    use_covey_itself(self);
    CHECK_STRING(journal, "");
    CHECK_EQUAL(count_of(JOURNAL(tuner, "tuner"), "init"), 1);
    CHECK_NCCL(ncclAlltoAll(buffer, buffer + 16, 4, ncclFloat, self->comm, self->stream));
    CHECK_STRING(journal, "1<0 GroupApi depth=1 captured=0\nstate 23 of 1\nstate 24 of 1\n2<0 Group\nstop 2\nstop 1\n");
    ncclCollConfig_t config = NCCL_COLLCONFIG_INITIALIZER;
    config.userProfilerTag = 77;
    CHECK_NCCL(ncclAllReduceConfig(buffer, buffer, 8, ncclFloat, ncclSum, self->comm, self->stream, &config));
    CHECK_CONTAINS(journal, "4<3 CollApi AllReduce 8 ncclFloat32 root=0 stream=1 captured=0 tag=77\n");
    CHECK_CONTAINS(journal, text("6<4 AllReduce sequence=1 8 ncclFloat32 root=0 at=0,0 RING/LL channels=1 rank=%d "
                                 "group=5 variant=one-hop tag=77\n",
                                 rank));

    *mask = 4;
    CHECK_NCCL(ncclAlltoAll(buffer, buffer + 16, 4, ncclFloat, self->comm, self->stream));
    CHECK_CONTAINS(journal, "8<7 P2pApi AlltoAll 4 ncclFloat32");
    CHECK_CONTAINS(journal, text("10<8 Send 4 ncclFloat32 peer=0 at=0 rank=%d group=9\n"
                                 "11<8 Recv 4 ncclFloat32 peer=0 at=64 rank=%d group=9\n"
                                 "12<8 Send 4 ncclFloat32 peer=1 at=16 rank=%d group=9\n"
                                 "13<8 Recv 4 ncclFloat32 peer=1 at=80 rank=%d group=9\n",
                                 rank, rank, rank, rank));
    journal[0] = '\0';
    CHECK_NCCL(ncclGather(buffer, buffer + 16, 4, ncclFloat, 1, self->comm, self->stream));
    CHECK(count_of(journal, " Send 4 ncclFloat32 peer=1 at=0 ") == 1 && count_of(journal, " Recv ") == 2 * rank);
    journal[0] = '\0';
    CHECK_NCCL(ncclScatter(buffer, buffer + 16, 4, ncclFloat, 1, self->comm, self->stream));
    CHECK(count_of(journal, " Recv 4 ncclFloat32 peer=1 at=64 ") == 1 && count_of(journal, " Send ") == 2 * rank);

    journal[0] = '\0';
    *mask = 64;
    replay_twice(self);
}

static void check_replays(int rank)
{
    (void)rank;
    const char *journal = JOURNAL(profiler, "profiler");
    CHECK_EQUAL(count_of(journal, "CollApi AllReduce 9 ncclFloat32 root=0 stream=1 captured=1"), 1);
    CHECK_EQUAL(count_of(journal, "AllReduce sequence="), 2);
    CHECK_CONTAINS(journal, "AllReduce sequence=4294967296 9 ");
    CHECK_CONTAINS(journal, "AllReduce sequence=4294967297 9 ");
    CHECK_EQUAL(count_of(JOURNAL(profiler, "channel"), " timed\n"), 2);
    CHECK_STRING(warnings, "");
}

static void a_profiler_hears_what_its_mask_asks_for_now(void)
{
    run((job){.variables = {"TEST_PROFILER=0"},
              .tuner = "libnccl-tuner.so",
              .profiler = "libnccl-profiler.so",
              .during = change_the_mask,
              .after = check_replays});
}

enum { STEPS = 20 };

/* Such a group's calls may end on other threads, and after their GPU times have come. */
static void drive_two_ranks(int rank, int size, void *context)
{
    (void)rank, (void)size, (void)context;
    CHECK(setenv("TEST_PROFILER", "64", 1) == 0);
    profiler = open_plugin("libnccl-profiler-test4.so");
    tuner = open_plugin("libnccl-tuner.so");
    CHECK(setenv("NCCL_PROFILER_PLUGIN", "test4", 1) == 0 && setenv("TEST_TUNER", "linger", 1) == 0);
    check_nccl ranks[2];
    float *buffers[2];
    int devices[2];
    ncclComm_t comms[2];
    for (int index = 0; index < 2; index++) {
        ranks[index] = check_nccl_open(index, 2);
        devices[index] = ranks[index].device;
        buffer = buffers[index] = check_nccl_allocate(BYTES);
        fill(&ranks[index], 8);
    }
    CHECK_NCCL(ncclCommInitAll(comms, 2, devices));
    CHECK_STRING(JOURNAL(tuner, "tuner"), "init ranks=2 hosts=1\nlingered\ninit ranks=2 hosts=1\nlingered\n");
    for (int step = 0; step < STEPS; step++) {
        CHECK_NCCL(ncclGroupStart());
        for (int index = 0; index < 2; index++) {
            CHECK_NCCL(ncclAllReduce(buffers[index], buffers[index] + 8, 8, ncclFloat, ncclSum, comms[index],
                                     ranks[index].stream));
        }
        CHECK_NCCL(ncclGroupEnd());
    }
    for (int index = 0; index < 2; index++) {
        check_sums(&ranks[index], buffers[index] + 8, 8);
        CHECK_NCCL(ncclCommDestroy(comms[index]));
    }
    const char *journal = JOURNAL(profiler, "profiler");
    CHECK(count_of(journal, "init") == 2 && count_of(journal, "finalize") == 2);
    for (int step = 0; step < STEPS; step++) {
        CHECK_EQUAL(count_of(journal, text("AllReduce sequence=%d 8 ", step)), 2);
    }
    CHECK_EQUAL(count_of(journal, "stop"), 4 * STEPS);
    CHECK_EQUAL(count_of(JOURNAL(profiler, "channel"), " timed\n"), 2 * STEPS);
}

static void one_thread_may_drive_several_ranks(void)
{
    check_ranks(CHECK_PROCESSES, 1, drive_two_ranks, NULL);
}

/* ---- Plugins that are of no use --------------------------------------------------------------------------------- */

static void sum_on_two_communicators(const check_nccl *self)
{
    check_nccl child = *self;
    CHECK_NCCL(ncclCommSplit(self->comm, 0, 0, &child.comm, NULL));
    sum(self, 8);
    sum(&child, 8);
    CHECK_NCCL(ncclCommDestroy(child.comm));
}

static void check_failed_starts(int rank)
{
    CHECK_EQUAL(count_of(warnings, "\n"), rank == 1 ? 2 : 0);
    CHECK_EQUAL(count_of(warnings, "init failed with error 2"), rank == 1 ? 2 : 0);
    CHECK_EQUAL(count_of(JOURNAL(tuner, "tuner"), "ask"), 0);
    CHECK_EQUAL(count_of(JOURNAL(tuner, "tuner"), "finalize"), rank == 0 ? 2 : 0);
    CHECK_EQUAL(count_of(JOURNAL(profiler, "profiler"), "sequence=0 8 ncclFloat32 root=0 at=0,0 RING/LL"),
                2 - 2 * rank);
    CHECK_EQUAL(count_of(JOURNAL(profiler, "profiler"), "finalize"), rank == 0 ? 2 : 0);
}

static void plugins_that_fail_on_one_rank_give_one_warning(void)
{
    run((job){.variables = {"0TEST_TUNER=1 2 0", "1TEST_TUNER=init", "0TEST_PROFILER=2", "1TEST_PROFILER=init"},
              .tuner = "libnccl-tuner.so",
              .profiler = "libnccl-profiler.so",
              .during = sum_on_two_communicators,
              .after = check_failed_starts});
}

static void check_missing(int rank)
{
    CHECK_STRING(JOURNAL(profiler, "profiler"), "");
    CHECK_EQUAL(count_of(JOURNAL(tuner, "tuner"), "ask"), 0);
    CHECK_EQUAL(count_of(warnings, "\n"), 1 + rank);
    if (rank == 0) {
        CHECK_CONTAINS(warnings, "no rank uses the tuner 'NCCL tuner Test'");
    } else {
        CHECK_CONTAINS(warnings, "libnccl-tuner-absent.so");
        CHECK_CONTAINS(warnings, "exports none of ncclProfiler_v1 to v7");
    }
}

static void plugins_that_one_rank_lacks_do_not_fail_the_job(void)
{
    run((job){.variables = {"TEST_TUNER=1 2 0", "1NCCL_TUNER_PLUGIN=absent", "0NCCL_PROFILER_PLUGIN=None",
                            "1NCCL_PROFILER_PLUGIN=libnccl-tuner.so"},
              .tuner = "libnccl-tuner.so",
              .profiler = "libnccl-profiler.so",
              .during = sum_a_little,
              .after = check_missing});
}

static void check_failed_advice(int rank)
{
    (void)rank;
    CHECK_EQUAL(count_of(JOURNAL(tuner, "tuner"), "ask"), 2);
    CHECK_EQUAL(count_of(warnings, "\n"), 1);
    CHECK_CONTAINS(warnings, "getCollInfo failed with error 3");
}

static void a_failed_answer_is_ignored(void)
{
    run((job){.variables = {"TEST_TUNER=getCollInfo"},
              .tuner = "libnccl-tuner.so",
              .during = sum_on_two_communicators,
              .after = check_failed_advice});
}

/* ---- Between hosts ---------------------------------------------------------------------------------------------- */

static void sum_a_lot(const check_nccl *self)
{
    sum(self, 4 * (size_t)COUNT);
}

static void check_mixed(int rank)
{
    CHECK(has_used_net_plugin);
    CHECK_STRING(JOURNAL(tuner, "tuner"), "init ranks=2 hosts=2\n"
                                          "ask function=4 bytes=262144 calls=1\n"
                                          "costs xxx xxx --x --- --- --- --x\n"
                                          "chunk function=4 bytes=262144 algorithm=6 protocol=2 channels=2 given=1\n"
                                          "finalize\n");
    const char *journal = JOURNAL(profiler, "profiler");
    CHECK_CONTAINS(journal, text("init rank=%d size=2 hosts=2", rank));
    CHECK_CONTAINS(journal, text("PAT/SIMPLE channels=1 rank=%d group=4 variant=logarithmic", rank));
    CHECK_STRING(JOURNAL(profiler, "channel"), "channel 0 of 5 timed\n");
    CHECK_EQUAL(count_of(warnings, "going on"), 0);
}

static void a_net_plugin_loads_and_may_hold_the_others(void)
{
    run((job){.variables = {"NCCL_NET_PLUGIN=mixed", "COVEY_PRETEND_HOSTS=2", "TEST_TUNER=6 2 2 196608"},
              .tuner = "libnccl-net-mixed.so",
              .profiler = "libnccl-net-mixed.so",
              .during = sum_a_lot,
              .after = check_mixed});
}

int main(void)
{
    check_timeout(280);
    is_simulated = check_gpu_select();
    const char *const cleared[] = {"NCCL_DEBUG",      "NCCL_DEBUG_SUBSYS",    "NCCL_TUNER_PLUGIN",
                                   "NCCL_NET_PLUGIN", "NCCL_PROFILER_PLUGIN", "COVEY_LOG"};
    for (size_t index = 0; index < sizeof cleared / sizeof *cleared; index++) {
        unsetenv(cleared[index]);
    }
    CHECK_RUN(every_version_is_heard_and_told);
    CHECK_RUN(a_profiler_hears_what_its_mask_asks_for_now);
    CHECK_RUN(one_thread_may_drive_several_ranks);
    CHECK_RUN(plugins_that_fail_on_one_rank_give_one_warning);
    CHECK_RUN(plugins_that_one_rank_lacks_do_not_fail_the_job);
    CHECK_RUN(a_failed_answer_is_ignored);
    CHECK_RUN(a_net_plugin_loads_and_may_hold_the_others);
}
