/* Messages on host memory: sizes, tags, buffering, requests and cycles. */
#include "collective/host_plan.h"
#include "collective_host_check.h"

#define SMALL (COVEY_HOST_SMALL_SEND / sizeof(uint32_t))
#define LARGE (SMALL + 1)

static void send_words(covey_comm *comm, size_t count, int peer, int64_t tag, int round)
{
    uint32_t *words = new_words(count, covey_comm_rank(comm), round);
    CHECK_OK(covey_send(comm, words, count, COVEY_UINT32, peer, tag, NULL));
    free(memset(words, 0, count * sizeof *words));
}

static void receive_words(covey_comm *comm, size_t count, int peer, int64_t tag, int round)
{
    uint32_t *words = new_words(count, -1, round);
    CHECK_OK(covey_recv(comm, words, count, COVEY_UINT32, peer, tag, NULL));
    check_words(words, count, peer, 0, round);
    free(words);
}

/* Rank 0's buffer is a window and rank 1's is plain, so one direction is a get and the other a put. */
static void ping_pong(covey_comm *comm, void *context)
{
    const size_t counts[] = {0, 1, 6, 7, 63, 64, 4097, SMALL, LARGE, 700001};
    const size_t arena = 4 * MIB;
    const int rank = covey_comm_rank(comm);
    covey_window *window = NULL;
    CHECK_OK(covey_window_allocate(comm, arena, COVEY_DEVICE_HOST, &window));
    char *plain = map_guarded(arena);
    char *end = (context != NULL && rank == 0 ? (char *)covey_window_local(window) : plain) + arena;
    for (int round = 0; round < 2 * (int)COUNT_OF(counts); round++) {
        const size_t count = counts[round / 2];
        uint32_t *words = (uint32_t *)(void *)end - count;
        fill_words(words, count, rank, round);
        CHECK_OK(round % 2 == rank ? covey_send(comm, words, count, COVEY_UINT32, 1 - rank, round, NULL)
                                   : covey_recv(comm, words, count, COVEY_UINT32, 1 - rank, round, NULL));
        check_words(words, count, round % 2, 0, round);
    }
    unmap_guarded(plain, arena);
}

static void every_size_arrives(void)
{
    on_processes_and_threads(2, ping_pong, NULL);
    check_comms(CHECK_PROCESSES, 2, NULL, ping_pong, "with a window");
}

/* Far more than a channel holds, and all before the first receive. */
static void flood(covey_comm *comm, void *context)
{
    (void)context;
    enum { MESSAGES = 600 };
    const int64_t tags[] = {INT64_MIN, -1, INT64_MAX};
    const int rank = covey_comm_rank(comm);
    for (int peer = 0; peer < 2; peer++) {
        for (int round = 0; round < MESSAGES; round++) {
            send_words(comm, round % 50 == 0 ? SMALL : (size_t)round, peer ^ rank, tags[round % 3], round);
        }
    }
    for (int peer = 0; peer < 2; peer++) {
        for (int tag = 2; tag >= 0; tag--) {
            for (int round = tag; round < MESSAGES; round += 3) {
                receive_words(comm, round % 50 == 0 ? SMALL : (size_t)round, peer, tags[tag], round);
            }
        }
    }
}

static void small_sends_finish_at_once_and_keep_their_order(void)
{
    on_processes_and_threads(2, flood, NULL);
}

static void send_and_leave(covey_comm *comm, void *context)
{
    (void)context;
    const bool sends = covey_comm_rank(comm) == 0;
    check_sleep(sends ? 0 : 0.1);
    for (int round = 0; round < 20; round++) {
        (sends ? send_words : receive_words)(comm, SMALL, sends, 0, round);
    }
    if (!sends) {
        CHECK_ERROR(covey_recv(comm, NULL, 0, COVEY_UINT8, 0, 0, NULL), COVEY_ERROR_PEER_LOST, "rank 0 closed");
    }
}

static void messages_outlive_their_sender(void)
{
    on_processes_and_threads(2, send_and_leave, NULL);
}

static void exchange_with_requests(covey_comm *comm, void *context)
{
    (void)context;
    enum { MESSAGES = 32 };
    const size_t count = 100003;
    const int rank = covey_comm_rank(comm);
    const int peer = covey_comm_size(comm) - 1 - rank;
    uint32_t *buffers[MESSAGES];
    covey_request *requests[MESSAGES];
    for (int round = 0; round < MESSAGES; round++) {
        const covey_options options = with_request(&requests[round]);
        buffers[round] = new_words(count, rank, round);
        CHECK_OK(covey_send(comm, buffers[round], count, COVEY_UINT32, peer, round % 2, &options));
    }
    for (int round = 0; round < MESSAGES; round++) {
        receive_words(comm, count, peer, (round ^ 1) % 2, round ^ 1);
    }
    for (int round = 0; round < MESSAGES; round++) {
        finish_request(requests[round]);
        free(buffers[round]);
    }
}

static void ungrouped_requests_all_arrive(void)
{
    on_processes_and_threads(2, exchange_with_requests, NULL);
    check_comms(CHECK_THREADS, 1, NULL, exchange_with_requests, NULL);
}

static void differ_in_size(covey_comm *comm, void *context)
{
    const size_t *counts = context;
    const int rank = covey_comm_rank(comm);
    uint32_t *words = new_words(counts[rank], rank, 0);
    char text[128];
    snprintf(text, sizeof text, "rank 0 sends %zu bytes, and rank 1 receives %zu bytes", 4 * counts[0], 4 * counts[1]);
    if (rank == 0) {
        CHECK_STATUS(covey_send(comm, words, counts[0], COVEY_UINT32, 1, 0, NULL),
                     counts[0] <= SMALL ? COVEY_OK : COVEY_ERROR_MISMATCH);
    } else {
        CHECK_ERROR(covey_recv(comm, words, counts[1], COVEY_UINT32, 0, 0, NULL), COVEY_ERROR_MISMATCH, text);
    }
    CHECK_ERROR(await_failure(comm), COVEY_ERROR_MISMATCH, text);
    check_words(words, counts[rank], rank, 0, 0);
    free(words);
}

static void other_sizes_are_an_error(void)
{
    on_processes_and_threads(2, differ_in_size, (size_t[]){8, 4});
    on_processes_and_threads(2, differ_in_size, (size_t[]){8, LARGE});
    on_processes_and_threads(2, differ_in_size, (size_t[]){LARGE + 1, LARGE});
}

static void send_in_a_ring(covey_comm *comm, void *context)
{
    const int size = covey_comm_size(comm);
    uint32_t *words = new_words(LARGE, 0, 0);
    CHECK_ERROR(covey_send(comm, words, LARGE, COVEY_UINT32, (covey_comm_rank(comm) + 1) % size, 0, NULL),
                COVEY_ERROR_DEADLOCK, context);
    CHECK_CONTAINS(covey_error_message(), "group");
    check_blamed((1U << size) - 1);
    free(words);
}

static void block_each_other(covey_comm *comm, void *context)
{
    uint32_t *words = new_words(LARGE, 0, 0);
    CHECK_STATUS(covey_comm_rank(comm) == 0 ? covey_send(comm, words, LARGE, COVEY_UINT32, 1, 1, NULL)
                 : context != NULL          ? covey_recv(comm, words, LARGE, COVEY_UINT32, 0, 2, NULL)
                                            : covey_barrier(comm, NULL),
                 COVEY_ERROR_DEADLOCK);
    free(words);
}

static void a_cycle_is_named(void)
{
    on_processes_and_threads(1, send_in_a_ring, "rank 0 waits to send to rank 0");
    on_processes_and_threads(2, send_in_a_ring, "rank 0 waits to send to rank 1, rank 1 waits to send to rank 0");
    on_processes_and_threads(4, send_in_a_ring, "rank 2 waits to send to rank 3, rank 3 waits to send to rank 0");
    on_processes_and_threads(2, block_each_other, "with another tag");
    on_processes_and_threads(2, block_each_other, NULL);
}

/* Ranks 0 and 1 have sends pending to each other, but rank 1 is only held up by the slow rank 2. */
static void look_like_a_cycle(covey_comm *comm, void *context)
{
    (void)context;
    const int rank = covey_comm_rank(comm);
    uint32_t *words = new_words(LARGE, rank, 0);
    for (int round = 0; round < 30; round++) {
        if (rank == 0) {
            send_words(comm, LARGE, 1, 0, round);
            receive_words(comm, LARGE, 1, 0, 0);
        } else if (rank == 1) {
            covey_request *request = NULL;
            const covey_options options = with_request(&request);
            CHECK_OK(covey_send(comm, words, LARGE, COVEY_UINT32, 0, 0, &options));
            receive_words(comm, 1, 2, 0, round);
            receive_words(comm, LARGE, 0, 0, round);
            finish_request(request);
        } else {
            check_sleep(round == 0 ? 0.2 : 0.0003 * round);
            send_words(comm, 1, 1, 0, round);
        }
        CHECK_OK(covey_barrier(comm, NULL));
    }
    free(words);
}

static void a_slow_rank_is_no_deadlock(void)
{
    on_processes_and_threads(3, look_like_a_cycle, NULL);
}

int main(void)
{
    check_timeout(120);
    setenv("COVEY_LOG", "off", 1);
    CHECK_RUN(every_size_arrives);
    CHECK_RUN(small_sends_finish_at_once_and_keep_their_order);
    CHECK_RUN(messages_outlive_their_sender);
    CHECK_RUN(ungrouped_requests_all_arrive);
    CHECK_RUN(other_sizes_are_an_error);
    CHECK_RUN(a_cycle_is_named);
    CHECK_RUN(a_slow_rank_is_no_deadlock);
}
