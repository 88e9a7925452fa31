/* The relay when a peer closes, stops or dies, and when a frame is wrong. */
#include "collective/relay_state.h"
#include "collective_relay_check.h"
#include "comm/health.h"

static covey_config patient = COVEY_CONFIG_INIT;
static unsigned char flood[FLOOD_BYTES];
static atomic_bool *is_relay_held;

static void await_departure(covey_comm *comm, int rank)
{
    while (!covey_health_has_closed(comm, rank)) {
        check_sleep(0.002);
    }
}

static covey_comm *duplicate(covey_comm *parent)
{
    covey_comm *comm = NULL;
    CHECK_OK(covey_comm_split(parent, 0, covey_comm_rank(parent), NULL, &comm));
    return comm;
}

/* Neither flushes before the other has gone. */
static void close_after_use(covey_comm *parent, void *context)
{
    (void)context;
    covey_comm *comm = duplicate(parent);
    const int rank = covey_comm_rank(comm);
    const relayed made = relayed_open(comm, 8);
    uint64_t word = 40 + (uint64_t)rank;
    if (rank == 1) {
        CHECK_OK(covey_window_wait(made.window, 0, 1, NULL));
    }
    CHECK_OK(covey_window_put_signal(made.window, 1 - rank, 0, &word, 8, 0, 1, COVEY_SIGNAL_ADD, NULL));
    if (rank == 0) {
        await_departure(comm, 1);
        CHECK_OK(covey_window_wait(made.window, 0, 1, NULL));
        CHECK_OK(covey_window_flush(made.window, NULL));
        CHECK_ERROR(covey_window_get(made.window, 1, 0, &word, 8, NULL), COVEY_ERROR_PEER_LOST,
                    "rank 1, which closed the communicator");
        check_blames(1);
    }
    CHECK_OK(covey_comm_close(comm));
    memcpy(&word, made.memory, 8);
    CHECK_EQUAL(word, 41 - rank);
    free(made.memory);
}

static void a_peer_that_closed_fails_only_what_it_did_not_serve(void)
{
    check_comms(CHECK_PROCESSES, 2, &patient, close_after_use, NULL);
}

static void put_to_the_closed(covey_comm *parent, void *flushes)
{
    covey_comm *comm = duplicate(parent);
    const relayed made = relayed_open(comm, 8);
    if (covey_comm_rank(comm) == 0) {
        await_departure(comm, 1);
        CHECK_OK(covey_window_put(made.window, 1, 0, flood, 8, NULL));
        if (flushes) {
            CHECK_ERROR(covey_window_flush(made.window, NULL), COVEY_ERROR_PEER_LOST, "rank 1, which closed");
        }
    }
    CHECK_OK(covey_comm_close(comm));
    free(made.memory);
}

static void a_lost_put_fails_a_flush_but_not_a_close(void)
{
    check_comms(CHECK_PROCESSES, 2, &patient, put_to_the_closed, flood);
    check_comms(CHECK_PROCESSES, 2, &patient, put_to_the_closed, NULL);
}

static void *hold_the_relay(void *comm)
{
    covey_relay *relay = covey_comm_state(comm, COVEY_MODULE_RELAY);
    covey_relay_lock(relay);
    *is_relay_held = true;
    await_departure(comm, 1);
    check_sleep(0.03);
    covey_relay_unlock(relay);
    return NULL;
}

static void signal_and_exit(covey_comm *comm, void *context)
{
    (void)context;
    static uint64_t word;
    covey_window *window = NULL;
    CHECK_OK(covey_window_register(comm, &word, sizeof word, &window));
    if (covey_comm_rank(comm) == 1) {
        while (!*is_relay_held) {
            check_sleep(0.002);
        }
        CHECK_OK(covey_window_signal(window, 0, 0, 1, COVEY_SIGNAL_ADD, NULL));
        exit(EXIT_SUCCESS);
    }
    pthread_t thread;
    CHECK_EQUAL(pthread_create(&thread, NULL, hold_the_relay, comm), 0);
    CHECK_OK(covey_window_wait(window, 0, 1, NULL));
    CHECK_EQUAL(pthread_join(thread, NULL), 0);
    CHECK_ERROR(covey_window_wait(window, 0, 2, NULL), COVEY_ERROR_PEER_LOST, "exited");
}

static void the_last_signal_of_a_peer_that_exited_counts_though_the_relay_is_late(void)
{
    is_relay_held = check_shared(sizeof *is_relay_held);
    check_comms(CHECK_PROCESSES, 2, &patient, signal_and_exit, NULL);
    munmap(is_relay_held, sizeof *is_relay_held);
}

static void flood_the_dead(covey_comm *comm, void *context)
{
    (void)context;
    const relayed made = relayed_open(comm, FLOOD_BYTES);
    if (covey_comm_rank(comm) == 1) {
        CHECK_OK(covey_window_wait(made.window, 0, 1, NULL));
        raise(SIGKILL);
    }
    covey_status status = COVEY_OK;
    while (status == COVEY_OK) {
        status = covey_window_put_signal(made.window, 1, 0, flood, FLOOD_BYTES, 0, 1, COVEY_SIGNAL_ADD, NULL);
    }
    CHECK_ERROR(status, COVEY_ERROR_PEER_LOST, "died");
    check_blames(1);
    relayed_close(made, COVEY_ERROR_PEER_LOST);
}

static void a_killed_target_fails_the_put(void)
{
    check_comms_with_death(2, 1, &patient, flood_the_dead, NULL);
}

typedef struct stall {
    enum { PUT_TIMES_OUT, GET_TIMES_OUT, FLUSH_TIMES_OUT, GET_IS_ABORTED, ENDING_COUNT } ending;
    atomic_bool is_held;
} stall;

/* Rank 1 holds its relay's lock, which is as if its process were stopped. */
static void call_the_stalled(covey_comm *comm, void *context)
{
    stall *plan = context;
    const relayed made = relayed_open(comm, FLOOD_BYTES);
    const covey_status expected = plan->ending == GET_IS_ABORTED ? COVEY_ERROR_ABORTED : COVEY_ERROR_TIMEOUT;
    covey_options hurried = COVEY_OPTIONS_INIT;
    hurried.timeout = 0.03;
    CHECK_OK(covey_barrier(comm, NULL));
    if (covey_comm_rank(comm) == 1) {
        covey_relay *relay = covey_comm_state(comm, COVEY_MODULE_RELAY);
        covey_relay_lock(relay);
        plan->is_held = true;
        if (plan->ending == GET_IS_ABORTED) {
            check_sleep(0.05);
            CHECK_OK(covey_comm_abort(comm));
        }
        CHECK_STATUS(check_until_not(comm, COVEY_OK), expected);
        covey_relay_unlock(relay);
        relayed_close(made, expected);
        return;
    }
    while (!plan->is_held) {
        check_sleep(0.002);
    }
    if (plan->ending == PUT_TIMES_OUT) {
        CHECK_ERROR(covey_window_put(made.window, 1, 0, flood, FLOOD_BYTES, &hurried), expected,
                    "window_put timed out");
    } else if (plan->ending == FLUSH_TIMES_OUT) {
        CHECK_OK(covey_window_put(made.window, 1, 0, flood, 8, &hurried));
        CHECK_ERROR(covey_window_flush(made.window, &hurried), expected, "relay of rank 1");
    } else {
        const covey_options *options = plan->ending == GET_TIMES_OUT ? &hurried : NULL;
        CHECK_STATUS(covey_window_get(made.window, 1, 0, flood, FLOOD_BYTES, options), expected);
    }
    check_blames(1);
    relayed_close(made, expected);
}

static void every_wait_ends_by_deadline_or_abort(void)
{
    stall *plan = check_shared(sizeof *plan);
    for (plan->ending = 0; plan->ending < ENDING_COUNT; plan->ending++) {
        plan->is_held = false;
        check_comms(CHECK_PROCESSES, 2, &patient, call_the_stalled, plan);
    }
    munmap(plan, sizeof *plan);
}

enum { PART = 64, GUARD = 64, FREED = 1, LIVE = 2, SHARED = 3 };

static const uint64_t ones[2] = {UINT64_MAX, UINT64_MAX};

static const struct {
    covey_relay_frame frame;
    const char *complaint;
} wrong_frames[] = {
    {{COVEY_FRAME_PUT, 0, LIVE, PART - 7, 0, ones, 8}, "8 bytes at offset 57 lie outside its 64 bytes"},
    {{COVEY_FRAME_PUT, 0, LIVE, UINT64_MAX - 3, 0, ones, 8}, "outside"},
    {{COVEY_FRAME_PUT, 0, FREED, 0, 0, ones, 8}, "freed"},
    {{COVEY_FRAME_PUT, 0, SHARED, 0, 0, ones, 8}, "freed"},
    {{COVEY_FRAME_GET, 0, LIVE, 1, PART, NULL, 0}, "outside"},
    {{COVEY_FRAME_GET, 0, LIVE, 0, UINT64_MAX, NULL, 0}, "impossible size"},
    {{COVEY_FRAME_SIGNAL, 0, LIVE, COVEY_WINDOW_SIGNALS, 1, NULL, 0}, "no such signal"},
    {{COVEY_FRAME_SIGNAL, 2, LIVE, 0, 1, NULL, 0}, "no such op"},
    {{COVEY_FRAME_ADD, COVEY_INT64, LIVE, PART - 8, 0, ones, 16}, "outside"},
    {{COVEY_FRAME_ADD, COVEY_INT8, LIVE, 0, 0, ones, 8}, "32 or 64 bits"},
    {{COVEY_FRAME_FETCH_ADD, COVEY_INT64, LIVE, 4, 0, ones, 8}, "aligned"},
    {{COVEY_FRAME_ADD, COVEY_INT64, LIVE, 0, 0, ones, 12}, "aligned"},
    {{COVEY_FRAME_DATA, 1, 0, 0, 0, ones, 8}, "not asked for"},
    {{COVEY_FRAME_CONFIRM, 0, 0, 0, 1, NULL, 0}, "not sent"},
    {{99, 0, LIVE, 0, 0, ones, 8}, "unknown kind"},
};

static void send_wrong_frames(covey_comm *parent, void *context)
{
    (void)context;
    static uint64_t memory[(GUARD + PART + GUARD) / 8];
    for (size_t index = 0; index < sizeof wrong_frames / sizeof *wrong_frames; index++) {
        covey_comm *comm = duplicate(parent);
        covey_window *window = NULL;
        relayed_close(relayed_open(comm, PART), COVEY_OK);
        CHECK_OK(covey_window_register(comm, memory + GUARD / 8, PART, &window));
        CHECK_EQUAL(covey_window_number(window), LIVE);
        CHECK_OK(covey_window_allocate(comm, PART, COVEY_DEVICE_HOST, &window));
        CHECK_EQUAL(covey_window_number(window), SHARED);
        CHECK_OK(covey_barrier(parent, NULL));
        if (covey_comm_rank(comm) == 0) {
            covey_relay *relay = covey_comm_state(comm, COVEY_MODULE_RELAY);
            covey_relay_lock(relay);
            CHECK_OK(covey_relay_send(relay, 1, &wrong_frames[index].frame));
            covey_relay_unlock(relay);
        }
        CHECK_ERROR(check_until_not(comm, COVEY_OK), COVEY_ERROR_MISMATCH, wrong_frames[index].complaint);
        check_blames(0);
        CHECK_OK(covey_comm_close(comm));
        for (size_t word = 0; word < sizeof memory / sizeof *memory; word++) {
            CHECK_EQUAL(memory[word], 0);
        }
    }
}

static void a_wrong_frame_is_refused_and_writes_nothing(void)
{
    check_comms(CHECK_PROCESSES, 2, &patient, send_wrong_frames, NULL);
}

int main(void)
{
    check_timeout(60);
    CHECK(setenv("COVEY_LOG", "off", 1) == 0);
    patient.timeout = INFINITY;
    CHECK_RUN(a_peer_that_closed_fails_only_what_it_did_not_serve);
    CHECK_RUN(a_lost_put_fails_a_flush_but_not_a_close);
    CHECK_RUN(the_last_signal_of_a_peer_that_exited_counts_though_the_relay_is_late);
    CHECK_RUN(a_killed_target_fails_the_put);
    CHECK_RUN(every_wait_ends_by_deadline_or_abort);
    CHECK_RUN(a_wrong_frame_is_refused_and_writes_nothing);
}
