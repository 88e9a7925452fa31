/* One-sided calls on host windows that are refused, and waits that end without their signal. */
#include "comm/health.h"
#include "comm_check.h"

#define REFUSED(call, part) CHECK_ERROR(call, COVEY_ERROR_ARGUMENT, part)

static covey_window *make_window(covey_comm *comm)
{
    covey_window *window = NULL;
    CHECK_OK(covey_window_allocate(comm, 64 - 32 * (size_t)(covey_comm_rank(comm) == 1), COVEY_DEVICE_HOST, &window));
    return window;
}

static void check_all_calls_give(covey_window *window, const covey_options *options, covey_status status,
                                 const char *part)
{
    uint64_t word = 1;
    CHECK_ERROR(covey_window_put(window, 0, 0, &word, 8, options), status, part);
    CHECK_ERROR(covey_window_get(window, 0, 0, &word, 8, options), status, part);
    CHECK_ERROR(covey_window_signal(window, 0, 0, 1, COVEY_SIGNAL_ADD, options), status, part);
    CHECK_ERROR(covey_window_put_signal(window, 0, 0, &word, 8, 0, 1, COVEY_SIGNAL_ADD, options), status, part);
    CHECK_ERROR(covey_window_wait(window, 0, 0, options), status, part);
    CHECK_ERROR(covey_window_atomic_add(window, 0, 0, &word, NULL, 1, COVEY_UINT64, options), status, part);
    CHECK_ERROR(covey_window_flush(window, options), status, part);
}

static void pass_bad_ranges(covey_window *window)
{
    uint64_t data[8] = {1, 1, 1, 1, 1, 1, 1, 1};
    REFUSED(covey_window_put(window, 2, 0, data, 8, NULL), "the peer is 2, but the ranks are 0 to 1");
    REFUSED(covey_window_get(window, -1, 0, data, 0, NULL), "the peer is -1");
    REFUSED(covey_window_signal(window, 2, 0, 1, COVEY_SIGNAL_ADD, NULL), "the peer is 2");
    REFUSED(covey_window_put(window, 1, 25, data, 8, NULL),
            "8 bytes at offset 25 lie outside the window, whose part on rank 1 has 32 bytes");
    REFUSED(covey_window_get(window, 1, 33, data, 0, NULL), "outside");
    REFUSED(covey_window_put(window, 0, SIZE_MAX - 3, data, 8, NULL), "outside");
    REFUSED(covey_window_put_signal(window, 0, 8, data, SIZE_MAX - 3, 0, 1, COVEY_SIGNAL_ADD, NULL), "outside");
    REFUSED(covey_window_put(window, 0, 0, NULL, 8, NULL), "input is NULL");
    REFUSED(covey_window_get(window, 0, 0, NULL, 8, NULL), "output is NULL");
    REFUSED(covey_window_put(window, 0, 7, covey_window_peer(window, 0), 8, NULL), "overlaps");
    REFUSED(covey_window_get(window, 0, 0, (char *)covey_window_peer(window, 0) + 7, 8, NULL), "overlaps");
    CHECK_OK(covey_window_put(window, 1, 32, NULL, 0, NULL));

    REFUSED(covey_window_signal(window, 0, -1, 1, COVEY_SIGNAL_ADD, NULL), "index is -1");
    REFUSED(covey_window_put_signal(window, 0, 0, data, 8, COVEY_WINDOW_SIGNALS, 1, COVEY_SIGNAL_SET, NULL),
            "0 to 1023");
    REFUSED(covey_window_signal(window, 0, 0, 1, (covey_signal_op)2, NULL), "the op is 2");
    REFUSED(covey_window_wait(window, COVEY_WINDOW_SIGNALS, 0, NULL), "index is 1024");
    REFUSED(covey_window_read_signal(window, -1, data), "index is -1");
    REFUSED(covey_window_read_signal(window, 0, NULL), "NULL");

    REFUSED(covey_window_atomic_add(window, 0, 0, data, NULL, 1, COVEY_FLOAT16, NULL), "the type is float16");
    REFUSED(covey_window_atomic_add(window, 0, 0, data, NULL, 1, (covey_type)99, NULL), "no covey_type");
    REFUSED(covey_window_atomic_add(window, 0, 4, data, NULL, 1, COVEY_INT64, NULL), "multiple");
    REFUSED(covey_window_atomic_add(window, 1, 0, data, NULL, 5, COVEY_INT64, NULL), "outside");
    REFUSED(covey_window_atomic_add(window, 0, 0, data, NULL, (UINT64_C(1) << 61) + 1, COVEY_INT64, NULL), "outside");
    REFUSED(covey_window_atomic_add(window, 0, 0, (char *)data + 1, NULL, 1, COVEY_INT32, NULL),
            "input is not aligned");
    REFUSED(covey_window_atomic_add(window, 0, 0, data, (char *)data + 9, 1, COVEY_INT32, NULL),
            "before is not aligned");
    REFUSED(covey_window_atomic_add(window, 0, 0, data, data + 1, 2, COVEY_INT64, NULL), "input overlaps before");
    REFUSED(covey_window_atomic_add(window, 0, 0, NULL, data, 1, COVEY_INT64, NULL), "input is NULL");
}

static void pass_bad_options(covey_window *window)
{
    covey_request *request = NULL;
    const covey_options plain = COVEY_OPTIONS_INIT;
    covey_options options = plain;
    options.request = &request;
    check_all_calls_give(window, &options, COVEY_ERROR_ARGUMENT, "takes no request");
    options = plain, options.memory = COVEY_MEMORY_GPU;
    check_all_calls_give(window, &options, COVEY_ERROR_ARGUMENT, "the window is in host memory");
    options = plain, options.timeout = -1;
    check_all_calls_give(window, &options, COVEY_ERROR_ARGUMENT, "timeout is -1");
    options = plain, options.size = 3;
    check_all_calls_give(window, &options, COVEY_ERROR_ARGUMENT, "COVEY_OPTIONS_INIT");
}

static void make_mistakes(covey_comm *comm, void *context)
{
    (void)context;
    covey_window *window = make_window(comm);
    pass_bad_ranges(window);
    pass_bad_options(window);
    check_all_calls_give(NULL, NULL, COVEY_ERROR_ARGUMENT, "the window is NULL");
    CHECK_OK(covey_group_begin());
    check_all_calls_give(window, NULL, COVEY_ERROR_STATE, "group");
    CHECK_OK(covey_group_end(NULL));
    void *handle = NULL;
    REFUSED(covey_window_device_handle(window, &handle), "host memory");
    REFUSED(covey_window_device_tables(window, NULL, NULL), "host memory");

    const pid_t child = check_fork();
    if (child == 0) {
        check_all_calls_give(window, NULL, COVEY_ERROR_STATE, "forked");
        CHECK(!covey_window_reaches(window, 0));
        _exit(EXIT_SUCCESS);
    }
    int outcome = -1;
    CHECK(waitpid(child, &outcome, 0) == child && outcome == 0);

    check_works(comm, 1);
    uint64_t signal = 1;
    CHECK_OK(covey_window_read_signal(window, 0, &signal));
    CHECK(signal == 0 && memcmp(covey_window_local(window), (char[32]){0}, 32) == 0);

    char *odd = (char *)covey_window_local(window) + covey_comm_rank(comm);
    CHECK_OK(covey_window_register(comm, odd, 16, &window));
    REFUSED(covey_window_atomic_add(window, 1, 0, &signal, NULL, 1, COVEY_UINT64, NULL),
            "rank 1 registered memory that is not aligned");
}

static void mistakes_are_refused_and_cost_nothing(void)
{
    check_comms(CHECK_PROCESSES, 2, NULL, make_mistakes, NULL);
}

static void check_is_refused_as_freed(covey_window *window)
{
    uint64_t value = 0;
    void *handle = NULL;
    check_all_calls_give(window, NULL, COVEY_ERROR_STATE, "has been freed");
    CHECK_ERROR(covey_window_read_signal(window, 0, &value), COVEY_ERROR_STATE, "has been freed");
    CHECK_ERROR(covey_window_device_handle(window, &handle), COVEY_ERROR_STATE, "has been freed");
    CHECK_ERROR(covey_window_free(window), COVEY_ERROR_STATE, "has been freed");
    covey_window_retain(window);
    covey_window_release(window);
    CHECK(!covey_window_local(window) && !covey_window_reaches(window, 0) && covey_window_bytes(window, 0) == 0);
}

static void a_freed_window_is_refused(void)
{
    covey_comm *comm = NULL;
    CHECK_OK(covey_comm_create_all(1, NULL, NULL, &comm));
    covey_window *freed = NULL;
    for (int round = 0; round < 5000; round++) { /* enough for handles to be in use again */
        CHECK_OK(covey_window_register(comm, NULL, 0, &freed));
        CHECK_OK(covey_window_free(freed));
    }
    covey_window *closed = make_window(comm);
    check_is_refused_as_freed(freed);
    CHECK_OK(covey_window_signal(closed, 0, 0, 1, COVEY_SIGNAL_ADD, NULL));
    CHECK_OK(covey_comm_close(comm));
    check_is_refused_as_freed(closed);
}

static void a_release_without_a_retain_does_nothing(void)
{
    covey_comm *comm = NULL;
    CHECK_OK(covey_comm_create_all(1, NULL, NULL, &comm));
    covey_window *window = make_window(comm);
    covey_window_release(window);
    CHECK_OK(covey_window_put(window, 0, 0, "x", 1, NULL));
    CHECK_OK(covey_comm_close(comm));
}

static _Thread_local covey_comm *interrupted;
static _Thread_local covey_window *being_freed;

static int free_and_interrupt(void *context)
{
    (void)context;
    covey_window *window = being_freed;
    being_freed = NULL;
    if (window) {
        CHECK_OK(covey_comm_abort(interrupted));
        CHECK_ERROR(covey_window_free(window), COVEY_ERROR_STATE, "a callback cannot free");
    }
    return window != NULL;
}

static void free_alone(covey_comm *comm, void *context)
{
    (void)context;
    covey_window *window = make_window(comm);
    if (covey_comm_rank(comm) == 0) {
        CHECK_OK(covey_window_wait(window, 0, 1, NULL));
        interrupted = comm;
        being_freed = window;
        CHECK_STATUS(covey_window_free(window), COVEY_ERROR_INTERRUPTED);
        return;
    }
    CHECK_OK(covey_window_signal(window, 0, 0, 1, COVEY_SIGNAL_ADD, NULL));
    CHECK_STATUS(check_until_not(comm, COVEY_OK), COVEY_ERROR_ABORTED);
}

static void a_callback_cannot_free_a_window_under_its_call(void)
{
    covey_config config = COVEY_CONFIG_INIT;
    config.interrupt = free_and_interrupt;
    check_comms(CHECK_THREADS, 2, &config, free_alone, NULL);
}

static void time_out(covey_comm *comm, void *context)
{
    (void)context;
    covey_window *window = make_window(comm);
    covey_options options = COVEY_OPTIONS_INIT;
    options.timeout = covey_comm_rank(comm) == 0 ? 0.1 : INFINITY;
    CHECK_OK(covey_window_signal(window, covey_comm_rank(comm), 5, 2, COVEY_SIGNAL_ADD, NULL));
    CHECK_OK(covey_barrier(comm, NULL));
    const double start = check_now();
    CHECK_ERROR(covey_window_wait(window, 5, 3, &options), COVEY_ERROR_TIMEOUT,
                "rank 0 waited 0.1 s for signal 5 of window 1 to reach 3, and it is 2");
    CHECK(covey_comm_rank(comm) != 0 || check_now() - start >= 0.1);
    check_all_calls_give(window, NULL, COVEY_ERROR_TIMEOUT, "signal 5");
}

static void a_deadline_names_the_signal_and_fails_every_rank(void)
{
    in_both_modes(2, time_out);
}

static void abort_under_a_wait(covey_comm *comm, void *context)
{
    (void)context;
    covey_window *window = make_window(comm);
    if (covey_comm_rank(comm) == 1) {
        check_sleep(0.05);
        CHECK_OK(covey_comm_abort(comm));
    }
    CHECK_ERROR(covey_window_wait(window, 0, 1, NULL), COVEY_ERROR_ABORTED, "rank 1 aborted");
}

static void abort_ends_a_wait(void)
{
    in_both_modes(2, abort_under_a_wait);
}

static int interrupt_when_armed(void *armed)
{
    return *(bool *)armed;
}

static void an_interrupt_ends_a_wait(void)
{
    bool armed = false;
    covey_config config = COVEY_CONFIG_INIT;
    config.interrupt = interrupt_when_armed;
    config.interrupt_context = &armed;
    covey_comm *comm = NULL;
    CHECK_OK(covey_comm_create_all(1, NULL, &config, &comm));
    covey_window *window = make_window(comm);
    armed = true;
    const clock_t start = clock();
    const double wall_start = check_now();
    CHECK_STATUS(covey_window_wait(window, 0, 1, NULL), COVEY_ERROR_INTERRUPTED);
    CHECK_THAT((double)(clock() - start) / CLOCKS_PER_SEC < 0.9 * (check_now() - wall_start), "the wait never slept");
    CHECK_ERROR(covey_comm_check(comm), COVEY_ERROR_ABORTED, "rank 0 was interrupted");
    CHECK_OK(covey_comm_close(comm));
}

/* Rank 1 closes at once, and rank 2 signals only later. */
static void outlast_the_peers(covey_comm *comm, void *context)
{
    (void)context;
    covey_window *window = make_window(comm);
    if (covey_comm_rank(comm) == 2) {
        check_sleep(0.05);
        CHECK_OK(covey_window_signal(window, 0, 0, 1, COVEY_SIGNAL_ADD, NULL));
    } else if (covey_comm_rank(comm) == 0) {
        CHECK_OK(covey_window_wait(window, 0, 1, NULL));
        CHECK_ERROR(covey_window_wait(window, 0, 2, NULL), COVEY_ERROR_PEER_LOST,
                    "it is 1, and no peer is left: rank 1 closed the communicator");
    }
}

static void a_wait_ends_once_every_peer_has_closed(void)
{
    in_both_modes(3, outlast_the_peers);
}

static void wait_for_one_that_left(covey_comm *comm, void *context)
{
    (void)context;
    covey_window *window = make_window(comm);
    if (covey_comm_rank(comm) == 1) {
        return;
    }
    while (!covey_health_has_closed(comm, 1)) {
        check_sleep(0.002);
    }
    covey_options options = COVEY_OPTIONS_INIT;
    options.timeout = covey_comm_rank(comm) == 0 ? 0.01 : INFINITY;
    CHECK_ERROR(covey_window_wait(window, 0, 1, &options), COVEY_ERROR_TIMEOUT, "from rank 1, which closed");
}

static void a_deadline_names_a_peer_that_has_left(void)
{
    check_comms(CHECK_THREADS, 3, NULL, wait_for_one_that_left, NULL);
}

static void put_to_a_closed_peer(covey_comm *parent, void *context)
{
    (void)context;
    covey_comm *comm = NULL;
    covey_window *registered = NULL;
    uint64_t memory = 0;
    CHECK_OK(covey_comm_split(parent, 0, 0, NULL, &comm));
    covey_window *allocated = make_window(comm);
    CHECK_OK(covey_window_register(comm, &memory, sizeof memory, &registered));
    const bool stays = covey_comm_rank(comm) == 0;
    CHECK_OK(covey_comm_close(stays ? NULL : comm));
    CHECK_OK(covey_barrier(parent, NULL));
    if (stays) {
        CHECK_OK(covey_window_put(allocated, 1, 0, &memory, sizeof memory, NULL));
        CHECK_ERROR(covey_window_put(registered, 1, 0, &memory, sizeof memory, NULL), COVEY_ERROR_PEER_LOST, "closed");
        check_blames(1);
        CHECK_OK(covey_comm_close(comm));
    }
}

static void the_own_memory_of_a_closed_peer_is_left_alone(void)
{
    check_comms(CHECK_THREADS, 2, NULL, put_to_a_closed_peer, NULL);
}

/* Rank 1 takes away its memory as soon as it may, while rank 0 is all but certain to be in the middle of a copy. */
static void leave_under_a_put(covey_comm *parent, void *aborts)
{
    enum { BYTES = 8 << 20 };
    covey_comm *comm = NULL;
    covey_window *window = NULL;
    char *memory = check_shared(BYTES);
    CHECK_OK(covey_comm_split(parent, 0, 0, NULL, &comm));
    CHECK_OK(covey_window_register(comm, memory, BYTES, &window));
    if (covey_comm_rank(comm) == 0) {
        covey_status status = covey_window_signal(window, 1, 0, 1, COVEY_SIGNAL_ADD, NULL);
        while (status == COVEY_OK) {
            status = covey_window_put(window, 1, 0, memory, BYTES, NULL);
        }
        CHECK_STATUS(status, aborts ? COVEY_ERROR_ABORTED : COVEY_ERROR_PEER_LOST);
    } else {
        CHECK_OK(covey_window_wait(window, 0, 1, NULL));
    }
    if (aborts) {
        CHECK_OK(covey_comm_abort(comm));
        CHECK_STATUS(covey_window_free(window), COVEY_ERROR_ABORTED);
    }
    CHECK_OK(covey_comm_close(aborts ? NULL : comm));
    CHECK_EQUAL(mprotect(memory, BYTES, PROT_NONE), 0);
    CHECK_OK(covey_barrier(parent, NULL));
    CHECK_OK(covey_comm_close(aborts ? comm : NULL));
    munmap(memory, BYTES);
}

static void closing_or_freeing_after_a_failure_waits_for_a_copy_in_flight(void)
{
    check_comms(CHECK_THREADS, 2, NULL, leave_under_a_put, NULL);
    check_comms(CHECK_THREADS, 2, NULL, leave_under_a_put, "aborts");
}

static void die_under_a_wait(covey_comm *comm, void *context)
{
    (void)context;
    covey_window *window = make_window(comm);
    CHECK_OK(covey_barrier(comm, NULL));
    if (covey_comm_rank(comm) == 1) {
        raise(SIGKILL);
    }
    CHECK_ERROR(covey_window_wait(window, 0, 1, NULL), COVEY_ERROR_PEER_LOST, "rank 1 died");
    check_blames(1);
}

static void a_killed_peer_ends_a_wait(void)
{
    check_comms_with_death(3, 1, NULL, die_under_a_wait, NULL);
}

int main(void)
{
    check_timeout(120);
    CHECK_RUN(mistakes_are_refused_and_cost_nothing);
    CHECK_RUN(a_freed_window_is_refused);
    CHECK_RUN(a_release_without_a_retain_does_nothing);
    CHECK_RUN(a_callback_cannot_free_a_window_under_its_call);
    CHECK_RUN(a_deadline_names_the_signal_and_fails_every_rank);
    CHECK_RUN(abort_ends_a_wait);
    CHECK_RUN(an_interrupt_ends_a_wait);
    CHECK_RUN(a_wait_ends_once_every_peer_has_closed);
    CHECK_RUN(a_deadline_names_a_peer_that_has_left);
    CHECK_RUN(the_own_memory_of_a_closed_peer_is_left_alone);
    CHECK_RUN(closing_or_freeing_after_a_failure_waits_for_a_copy_in_flight);
    CHECK_RUN(a_killed_peer_ends_a_wait);
}
