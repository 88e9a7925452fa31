/* What a binding needs to share a communicator with owners that it does not know: handles that outlive a close, claims,
 * abandoning, and the log. */
#include "base/log.h"
#include "bootstrap/place.h"
#include "collective_host_check.h"

static void create_pair(covey_comm *comms[2])
{
    covey_config config = COVEY_CONFIG_INIT;
    config.name = "pair";
    CHECK_OK(covey_comm_create_all(2, NULL, &config, comms));
}

static void check_queries(const covey_comm *comm, int rank)
{
    const int hosts = getenv("COVEY_PRETEND_HOSTS") ? 2 : 1;
    CHECK_EQUAL(covey_comm_rank(comm), rank);
    CHECK_EQUAL(covey_comm_size(comm), 2);
    CHECK_EQUAL(covey_comm_local_rank(comm), hosts == 1 ? rank : 0);
    CHECK_EQUAL(covey_comm_local_size(comm), 2 / hosts);
    CHECK_EQUAL(covey_comm_device(comm), COVEY_DEVICE_AUTO);
    CHECK_STRING(covey_comm_name(comm), "pair");
    CHECK_EQUAL(covey_comm_host_count(comm), hosts);
    CHECK_EQUAL(covey_comm_host_of(comm, 1), hosts - 1);
    CHECK_EQUAL(*covey_comm_transport(comm) != '\0', hosts > 1);
    CHECK(strlen(covey_comm_last_algorithm(comm)) < 64);
}

#define CHECK_CLOSED(call) CHECK_ERROR(call, COVEY_ERROR_STATE, "closed")

static void check_calls_are_refused(covey_comm *comm, covey_window *window)
{
    int32_t word = 0;
    uint64_t signal = 0;
    void *handle = NULL;
    covey_comm *child = NULL;
    covey_window *other = NULL;
    covey_buffer *buffer = NULL;
    covey_flow *flow = NULL;
    covey_request *request = NULL;
    const covey_options options = with_request(&request);
    CHECK_CLOSED(covey_comm_check(comm));
    CHECK_CLOSED(covey_comm_synchronize(comm));
    CHECK_CLOSED(covey_comm_split(comm, 0, 0, NULL, &child));
    CHECK_CLOSED(covey_comm_device_handle(comm, &handle));
    CHECK_CLOSED(covey_barrier(comm, NULL));
    CHECK_CLOSED(covey_all_reduce(comm, &word, &word, 1, COVEY_INT32, COVEY_SUM, &options));
    CHECK_CLOSED(covey_send(comm, &word, 1, COVEY_INT32, 0, 0, NULL));
    CHECK_CLOSED(covey_window_allocate(comm, 8, COVEY_DEVICE_HOST, &other));
    CHECK_CLOSED(covey_window_register(comm, &word, sizeof word, &other));
    CHECK_CLOSED(covey_buffer_register(comm, &word, sizeof word, &buffer));
    CHECK_CLOSED(covey_flow_create(comm, NULL, &flow));
    CHECK_OK(covey_group_begin());
    CHECK_CLOSED(covey_recv(comm, &word, 1, COVEY_INT32, 0, 0, NULL));
    CHECK_OK(covey_group_end(NULL));

    CHECK_CLOSED(covey_window_put(window, 0, 0, &word, sizeof word, NULL));
    CHECK_CLOSED(covey_window_get(window, 1, 0, &word, sizeof word, NULL));
    CHECK_CLOSED(covey_window_signal(window, 1, 0, 1, COVEY_SIGNAL_ADD, NULL));
    CHECK_CLOSED(covey_window_atomic_add(window, 1, 0, &word, NULL, 1, COVEY_INT32, NULL));
    CHECK_CLOSED(covey_window_wait(window, 0, 0, NULL));
    CHECK_CLOSED(covey_window_read_signal(window, 0, &signal));
    CHECK_CLOSED(covey_window_flush(window, NULL));
    CHECK_CLOSED(covey_window_device_handle(window, &handle));
    CHECK_CLOSED(covey_window_free(window));
}

static void outlive_the_close(int rank, int size, void *comms)
{
    (void)size;
    covey_comm *comm = ((covey_comm **)comms)[rank];
    covey_window *window = NULL;
    CHECK_OK(covey_window_allocate(comm, 64, COVEY_DEVICE_HOST, &window));
    CHECK_OK(covey_barrier(comm, NULL));
    const char *name = covey_comm_name(comm);
    covey_window_retain(window);
    covey_comm_retain(comm);
    CHECK_OK(covey_comm_claim(comm));
    CHECK_OK(covey_comm_close(comm));
    covey_comm_unclaim(comm);

    check_queries(comm, rank);
    check_calls_are_refused(comm, window);
    CHECK_OK(covey_comm_claim(comm));
    CHECK_OK(covey_comm_close(comm));
    CHECK_OK(covey_comm_abort(comm));
    CHECK_OK(covey_comm_abandon(comm, "too late"));
    covey_comm_unclaim(comm);
    CHECK_CLOSED(covey_comm_check(comm));
    CHECK_STRING(name, "pair");
    covey_comm_release(comm);
    CHECK_EQUAL(covey_window_bytes(window, 1), 64);
    memset(covey_window_local(window), rank, 64);
    covey_window_release(window);
}

static void a_retained_handle_outlives_its_close(void)
{
    covey_comm *comms[2];
    create_pair(comms);
    check_ranks(CHECK_THREADS, 2, outlive_the_close, comms);
}

/* Threads 0 and 1 close, and the others use what any thread may at any time. Each has a reference. */
static void race_with_close(int thread, int count, void *comm)
{
    (void)count;
    if (thread < 2) {
        check_sleep(0.002);
        const covey_status status = covey_comm_close(comm);
        CHECK(status == COVEY_OK || status == COVEY_ERROR_ABORTED || status == COVEY_ERROR_PEER_LOST);
    }
    while (covey_comm_check(comm) != COVEY_ERROR_STATE) {
        check_queries(comm, 1);
        CHECK_OK(thread == 3 ? covey_comm_abort(comm) : thread == 4 ? covey_comm_abandon(comm, "why not") : COVEY_OK);
        sched_yield();
    }
    covey_comm_release(comm);
}

static void other_threads_may_use_a_handle_while_it_closes(void)
{
    for (int round = 0; round < 9; round++) {
        const int threads = 3 + round % 3;
        covey_comm *comms[2];
        create_pair(comms);
        for (int thread = 0; thread < threads; thread++) {
            covey_comm_retain(comms[1]);
        }
        check_ranks(CHECK_THREADS, threads, race_with_close, comms[1]);
        covey_comm_close(comms[0]);
    }
}

static uint64_t guarded_count;

static void count_under_claim(int thread, int count, void *comm)
{
    (void)thread, (void)count;
    for (int done = 0; done < 2000; sched_yield()) {
        if (covey_comm_claim(comm) == COVEY_OK) {
            CHECK_OK(covey_all_reduce(comm, &guarded_count, &guarded_count, 1, COVEY_UINT64, COVEY_SUM, NULL));
            guarded_count++;
            covey_comm_unclaim(comm);
            done++;
        }
    }
}

static void a_claim_admits_one_owner(void)
{
    covey_comm *comm = NULL;
    CHECK_OK(covey_comm_create_all(1, NULL, NULL, &comm));
    CHECK_ERROR(covey_comm_claim(NULL), COVEY_ERROR_ARGUMENT, "NULL");
    covey_comm_unclaim(NULL);
    covey_comm_retain(NULL);
    covey_comm_release(NULL);
    CHECK_OK(covey_comm_claim(comm));
    CHECK_ERROR(covey_comm_claim(comm), COVEY_ERROR_STATE, "rank 0's communicator is in use");
    covey_comm_unclaim(comm);
    check_ranks(CHECK_THREADS, 3, count_under_claim, comm);
    CHECK_EQUAL(guarded_count, 6000);
    CHECK_OK(covey_comm_close(comm));
}

static void expect_no_group(int thread, int count, void *context)
{
    (void)thread, (void)count, (void)context;
    CHECK_EQUAL(covey_group_depth(), 0);
}

static void the_depth_counts_this_threads_groups(void)
{
    CHECK_OK(covey_group_begin());
    CHECK_OK(covey_group_begin());
    CHECK_EQUAL(covey_group_depth(), 2);
    check_ranks(CHECK_THREADS, 1, expect_no_group, NULL);
    CHECK_OK(covey_group_cancel());
    CHECK_EQUAL(covey_group_depth(), 1);
    CHECK_OK(covey_group_end(NULL));
    CHECK_EQUAL(covey_group_depth(), 0);
}

static void abandon_on_rank_2(covey_comm *comm, void *context)
{
    (void)context;
    if (covey_comm_rank(comm) == 2) {
        check_sleep(0.02);
        CHECK_OK(covey_comm_abandon(comm, "its thread panicked at 100%s"));
    }
    CHECK_ERROR(covey_barrier(comm, NULL), COVEY_ERROR_PEER_LOST,
                "rank 2 abandoned the communicator: its thread panicked at 100%s");
    check_blamed(1 << 2);
}

static void a_rank_that_abandons_is_lost_to_all(void)
{
    on_processes_and_threads(4, abandon_on_rank_2, NULL);
}

static void abandoning_cancels_a_creation(void)
{
    covey_unique_id id;
    covey_config config = COVEY_CONFIG_INIT;
    config.flags = COVEY_CONFIG_NONBLOCKING;
    covey_comm *comm = NULL;
    CHECK_OK(covey_unique_id_create(&id));
    CHECK_STATUS(covey_comm_create(&id, 0, 2, &config, &comm), COVEY_IN_PROGRESS);
    CHECK_OK(covey_comm_abandon(comm, NULL));
    CHECK_ERROR(covey_barrier(comm, NULL), COVEY_ERROR_PEER_LOST, "abandoned the communicator during its creation");
    CHECK_OK(covey_comm_close(comm));
}

static void join_by_id(int rank, int size, void *id)
{
    covey_comm *comm = NULL;
    CHECK_OK(covey_comm_create(id, rank, size, NULL, &comm));
    CHECK_OK(covey_barrier(comm, NULL));
    CHECK_OK(covey_comm_close(comm));
}

static void a_local_id_names_no_port(void)
{
    covey_unique_id id;
    covey_place place;
    CHECK_ERROR(covey_unique_id_create_local(NULL), COVEY_ERROR_ARGUMENT, "NULL");
    CHECK_OK(covey_unique_id_create_local(&id));
    covey_place_from_id(&id, &place);
    CHECK_EQUAL(place.root.port, 0);
    check_ranks(CHECK_PROCESSES, 2, join_by_id, &id);
}

typedef struct listener {
    int answer;
    double pause;
    atomic_int entered, left;
    covey_log_level level;
    char line[128];
} listener;

static int hear(covey_log_level level, const char *line, void *context)
{
    listener *self = context;
    self->entered++;
    self->level = level;
    snprintf(self->line, sizeof self->line, "%s", line);
    check_sleep(self->pause);
    self->left++;
    return self->answer;
}

/* How many bytes a line puts on stderr. */
static long log_a_line(covey_log_level level)
{
    const int saved = dup(STDERR_FILENO);
    const int file = memfd_create("stderr", 0);
    CHECK(saved >= 0 && file >= 0 && dup2(file, STDERR_FILENO) >= 0);
    covey_log(level, "one\n%s", "line");
    const long bytes = lseek(file, 0, SEEK_CUR);
    CHECK(dup2(saved, STDERR_FILENO) >= 0);
    close(saved);
    close(file);
    return bytes;
}

static void a_callback_is_offered_every_line(void)
{
    listener taker = {.answer = 1};
    listener passer = {.answer = 0};
    covey_log_set_level(COVEY_LOG_WARN);
    covey_log_redirect(hear, &taker);
    CHECK_EQUAL(log_a_line(COVEY_LOG_ERROR), 0);
    CHECK_EQUAL(log_a_line(COVEY_LOG_DEBUG), 0);
    CHECK_EQUAL(taker.level, COVEY_LOG_DEBUG);
    CHECK_STRING(taker.line, "one line");
    covey_log_redirect(hear, &passer);
    CHECK(log_a_line(COVEY_LOG_WARN) > 0);
    CHECK_EQUAL(log_a_line(COVEY_LOG_INFO), 0);
    covey_log_redirect(NULL, NULL);
    CHECK(log_a_line(COVEY_LOG_WARN) > 0);
    CHECK(taker.left == 2 && passer.left == 2);
    covey_log_set_level(COVEY_LOG_OFF);
}

static void log_or_redirect(int thread, int count, void *context)
{
    (void)count;
    const listener *slow = context;
    if (thread == 0) {
        covey_log(COVEY_LOG_DEBUG, "slowly");
        return;
    }
    while (slow->entered == 0) {
        sched_yield();
    }
    covey_log_redirect(NULL, NULL);
    CHECK_EQUAL(slow->left, 1);
}

static void redirecting_waits_for_the_earlier_callback(void)
{
    listener slow = {.answer = 1, .pause = 0.05};
    covey_log_redirect(hear, &slow);
    check_ranks(CHECK_THREADS, 2, log_or_redirect, &slow);
}

static int count_line(covey_log_level level, const char *line, void *count)
{
    (void)level, (void)line;
    ++*(atomic_int *)count;
    return 1;
}

static void make_calls(covey_comm *comm, void *context)
{
    const atomic_int *lines = context;
    uint32_t *words = new_words(MIB, 0, 0);
    int after_first_round = 0;
    for (int round = 0; round < 4; round++) {
        CHECK_OK(covey_all_reduce(comm, words, words, 1, COVEY_UINT32, COVEY_SUM, NULL));
        CHECK_OK(covey_all_reduce(comm, words, words, MIB, COVEY_UINT32, COVEY_SUM, NULL));
        CHECK_OK(covey_comm_rank(comm) == 0 ? covey_send(comm, words, MIB, COVEY_UINT32, 1, 0, NULL)
                                            : covey_recv(comm, words, MIB, COVEY_UINT32, 0, 0, NULL));
        CHECK_OK(covey_barrier(comm, NULL));
        after_first_round = round == 0 ? *lines : after_first_round;
    }
    CHECK_EQUAL(*lines, after_first_round);
    CHECK_OK(covey_barrier(comm, NULL));
    free(words);
}

static void calls_log_nothing(void)
{
    atomic_int lines = 0;
    covey_log_redirect(count_line, &lines);
    check_comms(CHECK_THREADS, 2, NULL, make_calls, &lines);
    covey_log_redirect(NULL, NULL);
}

static void test_what_may_span_hosts(void)
{
    CHECK_RUN(a_retained_handle_outlives_its_close);
    CHECK_RUN(other_threads_may_use_a_handle_while_it_closes);
    CHECK_RUN(a_rank_that_abandons_is_lost_to_all);
    CHECK_RUN(abandoning_cancels_a_creation);
    CHECK_RUN(calls_log_nothing);
}

int main(void)
{
    check_timeout(120);
    setenv("COVEY_LOG", "off", 1);
    test_what_may_span_hosts();
    setenv("COVEY_PRETEND_HOSTS", "2", 1);
    test_what_may_span_hosts();
    unsetenv("COVEY_PRETEND_HOSTS");
    CHECK_RUN(a_local_id_names_no_port);
    CHECK_RUN(a_claim_admits_one_owner);
    CHECK_RUN(the_depth_counts_this_threads_groups);
    CHECK_RUN(a_callback_is_offered_every_line);
    CHECK_RUN(redirecting_waits_for_the_earlier_callback);
}
