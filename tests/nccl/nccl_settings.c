/* What NCCL's variables and ncclSetEncryption do to communicators. test_nccl_settings.py has the reading of them. */
#include "bindings/nccl/comm.h"
#include "check_nccl.h"

enum { SMALL = 1024, LARGE = 320 * 1024 }; /* floats, on either side of the usual limit of one hop */

#define KEY "a key of no fewer than thirty-two bytes"

static const char *expected;
static bool is_simulated;

static const char *algorithm_of_sum(const check_nccl *self, size_t count)
{
    float *values = malloc(count * sizeof *values);
    float *buffer = check_nccl_allocate(count * sizeof *values);
    for (size_t index = 0; index < count; index++) {
        values[index] = (float)(index % 1000 * (size_t)(self->rank + 1));
    }
    check_nccl_copy(self, buffer, values, count * sizeof *values);
    CHECK_NCCL(ncclAllReduce(buffer, buffer, count, ncclFloat, ncclSum, self->comm, self->stream));
    check_nccl_copy(self, values, buffer, count * sizeof *values);
    for (size_t index = 0; index < count; index++) {
        CHECK(values[index] == (float)(index % 1000 * 3));
    }
    free(values);
    return covey_comm_last_algorithm(self->comm->core);
}

/* `variables` are names and values in turn. */
static void run(void (*function)(const check_nccl *), const char *result, const char *const *variables)
{
    expected = result;
    for (const char *const *pair = variables; *pair; pair += 2) {
        setenv(pair[0], pair[1], 1);
    }
    check_nccl_comms(CHECK_PROCESSES, 2, function);
    for (const char *const *pair = variables; *pair; pair += 2) {
        unsetenv(pair[0]);
    }
}
#define RUN(function, result, ...) run(function, result, (const char *const[]){__VA_ARGS__, NULL})

static void sums_small(const check_nccl *self)
{
    CHECK_CONTAINS(algorithm_of_sum(self, SMALL), expected);
}

static void a_protocol_and_a_switch_choose_the_path_within_a_host(void)
{
    RUN(sums_small, "one-hop", "NCCL_PROTO", "Simple", "COVEY_GPU_SMALL_LIMIT", "64K");
    RUN(sums_small, "host-staged", "NCCL_PROTO", "Simple", "NCCL_P2P_DISABLE", "1");
}

static void sums_through_the_network(const check_nccl *self)
{
    FILE *log = tmpfile();
    CHECK(log && dup2(fileno(log), STDOUT_FILENO) >= 0);
    CHECK_EQUAL(covey_comm_host_count(self->comm->core), 2);
    CHECK_STRING(covey_comm_transport(self->comm->core), "tcp");
    sums_small(self);
    static char text[1 << 16];
    CHECK(pread(fileno(log), text, sizeof text - 1, 0) > 0 && fclose(log) == 0);
    CHECK_CONTAINS(text, "NCCL INFO AllReduce: sendbuff");
    CHECK_CONTAINS(text, self->rank == 0 ? "as COVEY_ALGORITHM says" : "count 1024 datatype float32 op sum");
}

static void without_p2p_and_shm_the_network_carries_the_named_algorithm(void)
{
    RUN(sums_through_the_network, "ring", "NCCL_P2P_DISABLE", "1", "NCCL_SHM_DISABLE", "1", "NCCL_IB_DISABLE", "1",
        "NCCL_ALGO", "Tree;AllReduce:Ring", "NCCL_DEBUG", "INFO", "NCCL_DEBUG_SUBSYS", "COLL,TUNING");
}

static void has_transport(const check_nccl *self)
{
    CHECK_STRING(covey_comm_transport(self->comm->core), expected);
}

static void the_file_reaches_a_net_plugin_and_its_own_variables(void)
{
    FILE *file = tmpfile();
    char path[64];
    CHECK(file && fputs("NCCL_NET_PLUGIN=" NET_PLUGIN "\nNCCL_IB_DISABLE=1\n", file) >= 0 && fflush(file) == 0);
    snprintf(path, sizeof path, "/proc/self/fd/%d", fileno(file));
    RUN(has_transport, "plugin", "COVEY_PRETEND_HOSTS", "2", "NCCL_CONF_FILE", path);
    CHECK(fputs("SOCKET_PLUGIN_FAILS=1\n", file) >= 0 && fflush(file) == 0);
    RUN(has_transport, "tcp", "COVEY_PRETEND_HOSTS", "2", "NCCL_CONF_FILE", path, "COVEY_LOG", "off");
    fclose(file);
}

static void keeps_to_its_blocks(const check_nccl *self)
{
    algorithm_of_sum(self, LARGE);
    if (is_simulated) {
        simulator_counters counters;
        CHECK_CUDA(user_cuda.read_counters(self->device, &counters));
        CHECK_EQUAL(counters.largest_grid, strtol(expected, NULL, 10));
    }
}

static void the_lowest_maximum_bounds_the_blocks_unless_covey_has_its_own(void)
{
    RUN(keeps_to_its_blocks, "2", "NCCL_MAX_CTAS", "3", "NCCL_MAX_NCHANNELS", "2", "NCCL_MIN_CTAS", "40");
    RUN(keeps_to_its_blocks, "3", "NCCL_MAX_CTAS", "1", "COVEY_MAX_BLOCKS", "3");
}

static ncclResult_t create(check_nccl_id *id, int rank, int size, ncclConfig_t *config, ncclComm_t *comm)
{
    check_gpu_open(rank);
    return ncclCommInitRankConfig(comm, size, check_nccl_share_id(id, rank), rank, config);
}

static void overrides(int rank, int size, void *id)
{
    setenv("NCCL_COMM_BLOCKING", "1", 1);
    setenv("NCCL_CTA_POLICY", "efficiency|ZERO|other", 1);
    setenv("NCCL_COMM_SPLIT_SHARE_RESOURCES", "1", 1);
    setenv("NCCL_MAX_CTAS", "0", 1);
    setenv("NCCL_MIN_CTAS", "99999999999", 1);
    setenv("NCCL_GRAPH_MIXING_SUPPORT", "0", 1);
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = config.splitShare = 0;
    config.graphUsageMode = 2;
    config.maxCTAs = 5;
    ncclComm_t comm;
    CHECK_NCCL(create(id, rank, size, &config, &comm));
    CHECK(comm->is_blocking && comm->config.splitShare == 1 && comm->config.CTAPolicy == NCCL_CTA_POLICY_ZERO);
    CHECK(comm->config.minCTAs == 5 && comm->config.maxCTAs == 5 && comm->config.graphUsageMode == 0);

    /* A call's own maxCTAs is held to the config's, so that must have the bound on channels too. */
    ncclComm_t child;
    config.maxCTAs = 1000;
    CHECK_NCCL(ncclCommSplit(comm, 0, 0, &child, &config));
    CHECK(child->config.minCTAs == 64 && child->config.maxCTAs == 64);
    CHECK_NCCL(ncclCommDestroy(child));
    setenv("NCCL_MAX_NCHANNELS", "2", 1);
    CHECK_NCCL(ncclCommSplit(comm, 0, 0, &child, NULL));
    CHECK_EQUAL(child->config.maxCTAs, 2);
    CHECK_NCCL(ncclCommDestroy(child));
    CHECK_NCCL(ncclCommDestroy(comm));
}

static void variables_replace_the_fields_of_a_config(void)
{
    check_ranks(CHECK_PROCESSES, 1, overrides, check_shared(sizeof(check_nccl_id)));
}

static void disagrees(int rank, int size, void *id)
{
    setenv("COVEY_LOG", "off", 1);
    setenv("NCCL_P2P_DISABLE", rank == 1 ? "1" : "0", 1);
    ncclComm_t comm;
    CHECK_NCCL_ERROR(create(id, rank, size, NULL, &comm), ncclInvalidUsage,
                     rank == 1 ? "NCCL_P2P_DISABLE gives COVEY_PEER_ACCESS" : "rank 1 has COVEY_PEER_ACCESS=off");
    CHECK_NCCL(ncclCommAbort(comm));
}

static void ranks_that_differ_are_named(void)
{
    check_ranks(CHECK_PROCESSES, 2, disagrees, check_shared(sizeof(check_nccl_id)));
}

static int note_tls(covey_log_level level, const char *line, void *has_tls)
{
    (void)level;
    if (strstr(line, "with TLS")) {
        *(atomic_bool *)has_tls = true;
    }
    return 1;
}

/* `expected` is the key of rank 1. */
static void encrypts(int rank, int size, void *id)
{
    static atomic_bool has_tls;
    const bool keys_differ = strcmp(expected, KEY) != 0;
    covey_log_redirect(note_tls, &has_tls);
    setenv("COVEY_PRETEND_HOSTS", "2", 1);
    setenv("COVEY_TLS", "off", 1);
    setenv("COVEY_SECRET", rank == 0 ? "one" : "another", 1);
    setenv("COVEY_CONNECT_TIMEOUT", keys_differ ? "1s" : "inf", 1);
    ncclEncryptionConfig_t config = NCCL_ENCRYPTION_CONFIG_INITIALIZER;
    config.mode = NCCL_ENCRYPTION_MODE_PSK;
    config.psk = rank == 0 ? KEY : expected;
    CHECK_NCCL(ncclSetEncryption(&config));
    ncclComm_t comm;
    const ncclResult_t result = create(id, rank, size, NULL, &comm);
    if (result != ncclSuccess && strstr(ncclGetLastError(NULL), "libssl")) {
        printf("skipped: %s\n", ncclGetLastError(NULL));
    } else {
        CHECK_THAT((result != ncclSuccess) == keys_differ && has_tls != keys_differ, "%s", ncclGetLastError(NULL));
    }
    CHECK_NCCL(ncclCommDestroy(comm));
}

static void a_key_turns_tls_on_and_keeps_others_out(void)
{
    expected = KEY;
    check_ranks(CHECK_PROCESSES, 2, encrypts, check_shared(sizeof(check_nccl_id)));
    expected = KEY " ";
    check_ranks(CHECK_PROCESSES, 2, encrypts, check_shared(sizeof(check_nccl_id)));
}

static void a_bad_request_for_encryption_is_refused(void)
{
    ncclEncryptionConfig_t config = NCCL_ENCRYPTION_CONFIG_INITIALIZER;
    CHECK_NCCL(ncclSetEncryption(&config));
    config.mode = NCCL_ENCRYPTION_MODE_PSK;
    CHECK_NCCL_ERROR(ncclSetEncryption(&config), ncclInvalidArgument, "psk is NULL");
    config.psk = "short";
    CHECK_NCCL_ERROR(ncclSetEncryption(&config), ncclInvalidArgument, "32 bytes");
    config.mode = 2;
    CHECK_NCCL_ERROR(ncclSetEncryption(&config), ncclInvalidArgument, "the mode is 2");
    config.magic = 0;
    CHECK_NCCL_ERROR(ncclSetEncryption(&config), ncclInvalidArgument, "INITIALIZER");
    CHECK_NCCL(ncclSetEncryption(NULL));
}

int main(void)
{
    check_timeout(240);
    is_simulated = check_gpu_select();
    CHECK_RUN(a_protocol_and_a_switch_choose_the_path_within_a_host);
    CHECK_RUN(without_p2p_and_shm_the_network_carries_the_named_algorithm);
    CHECK_RUN(the_file_reaches_a_net_plugin_and_its_own_variables);
    CHECK_RUN(the_lowest_maximum_bounds_the_blocks_unless_covey_has_its_own);
    CHECK_RUN(variables_replace_the_fields_of_a_config);
    CHECK_RUN(ranks_that_differ_are_named);
    CHECK_RUN(a_key_turns_tls_on_and_keeps_others_out);
    CHECK_RUN(a_bad_request_for_encryption_is_refused);
}
