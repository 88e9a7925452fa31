/* One-sided calls on host windows that work: by load and store, and on heap memory, which other processes cannot map.
 */
#include "comm_check.h"

#define COUNT ((size_t)4099)
#define BYTES (COUNT * sizeof(int32_t))

static covey_window *make_window(covey_comm *comm, size_t bytes, const void *on_heap)
{
    covey_window *window = NULL;
    if (on_heap) {
        CHECK_OK(covey_window_register(comm, calloc(1, bytes), bytes, &window));
    } else {
        CHECK_OK(covey_window_allocate(comm, bytes, COVEY_DEVICE_HOST, &window));
    }
    for (int rank = 0; rank < covey_comm_size(comm); rank++) {
        CHECK_EQUAL(covey_window_reaches(window, rank), !on_heap || rank == covey_comm_rank(comm));
    }
    return window;
}

static void free_window(covey_window *window, const void *on_heap)
{
    void *memory = covey_window_local(window);
    CHECK_OK(covey_window_free(window));
    free(on_heap ? memory : NULL);
}

static void by_every_route(int size, check_comm_function function)
{
    in_both_modes(size, function);
#if !defined(__SANITIZE_THREAD__) /* it cannot see an order that passes through another process */
    check_comms(CHECK_PROCESSES, size, NULL, function, "on the heap");
#endif
}

static void check_terms(const int32_t *data, size_t count, int rank, int round)
{
    for (size_t index = 0; index < count; index++) {
        CHECK_EQUAL(data[index], term(rank, index, round));
    }
}

static void check_signal(covey_window *window, int index, uint64_t expected)
{
    uint64_t value = ~expected;
    CHECK_OK(covey_window_read_signal(window, index, &value));
    CHECK_EQUAL(value, expected);
}

static void put_to_all_and_get_back(covey_comm *comm, void *on_heap)
{
    const int rank = covey_comm_rank(comm), size = covey_comm_size(comm);
    covey_window *window = make_window(comm, BYTES * (size_t)size, on_heap);
    int32_t *local = covey_window_local(window);
    int32_t *mine = local + COUNT * (size_t)rank;
    int32_t fetched[COUNT];
    for (int round = 0; round < 3; round++) {
        fill_terms(comm, mine, COUNT, round);
        for (int peer = 0; peer < size; peer++) { /* to this rank it is a copy onto itself */
            CHECK_OK(covey_window_put(window, peer, BYTES * (size_t)rank, mine, BYTES, NULL));
        }
        CHECK_OK(covey_window_flush(window, NULL));
        CHECK_OK(covey_barrier(comm, NULL));
        for (int peer = 0; peer < size; peer++) {
            const int writer = (peer + 1) % size;
            check_terms(local + COUNT * (size_t)peer, COUNT, peer, round);
            CHECK_OK(covey_window_get(window, peer, BYTES * (size_t)writer, fetched, BYTES, NULL));
            check_terms(fetched, COUNT, writer, round);
        }
        CHECK_OK(covey_barrier(comm, NULL));
    }
    free_window(window, on_heap);
}

static void puts_arrive_by_a_flush_and_gets_read_them(void)
{
    by_every_route(3, put_to_all_and_get_back);
    check_comms(CHECK_THREADS, 1, NULL, put_to_all_and_get_back, NULL);
}

/* The size is past the one from which copies bypass the cache. */
static void put_much_at_an_odd_offset(covey_comm *comm, void *on_heap)
{
    const size_t count = ((size_t)2 << 20) + 3, bytes = count * sizeof(int32_t);
    const int peer = 1 - covey_comm_rank(comm);
    covey_window *window = make_window(comm, bytes + 2, on_heap);
    int32_t *data = malloc(bytes);
    fill_terms(comm, data, count, 1);
    CHECK_OK(covey_window_put_signal(window, peer, 1, data, bytes, 0, 1, COVEY_SIGNAL_ADD, NULL));
    CHECK_OK(covey_window_wait(window, 0, 1, NULL));
    CHECK_OK(covey_window_get(window, 1 - peer, 1, data, bytes, NULL));
    check_terms(data, count, peer, 1);
    const char *local = covey_window_local(window);
    CHECK(local[0] == 0 && local[bytes + 1] == 0);
    free(data);
    free_window(window, on_heap);
}

static void a_large_put_touches_only_its_range(void)
{
    check_comms(CHECK_PROCESSES, 2, NULL, put_much_at_an_odd_offset, NULL);
}

/* Nothing but the signals orders the ring, and its pauses send the waiters to sleep. */
static void pass_round_a_ring(covey_comm *comm, void *on_heap)
{
    enum { ARRIVED = 0, CONSUMED = COVEY_WINDOW_SIGNALS - 1, ROUNDS = 100 };
    const int rank = covey_comm_rank(comm), size = covey_comm_size(comm);
    const int next = (rank + 1) % size, previous = (rank + size - 1) % size;
    covey_window *window = make_window(comm, BYTES, on_heap);
    int32_t data[COUNT];
    for (int round = 1; round <= ROUNDS; round++) {
        const size_t count = 1 + (size_t)round * 997 % COUNT;
        fill_terms(comm, data, count, round);
        if (round % 20 == rank) {
            check_sleep(0.003);
        }
        if (round % 2) {
            CHECK_OK(covey_window_put(window, next, 0, data, count * sizeof *data, NULL));
            CHECK_OK(covey_window_signal(window, next, ARRIVED, (uint64_t)round, COVEY_SIGNAL_SET, NULL));
        } else {
            CHECK_OK(covey_window_put_signal(window, next, 0, data, count * sizeof *data, ARRIVED, 1, COVEY_SIGNAL_ADD,
                                             NULL));
        }
        CHECK_OK(covey_window_wait(window, ARRIVED, (uint64_t)round, NULL));
        check_terms(covey_window_local(window), count, previous, round);
        CHECK_OK(covey_window_put_signal(window, previous, 0, NULL, 0, CONSUMED, 1, COVEY_SIGNAL_ADD, NULL));
        CHECK_OK(covey_window_wait(window, CONSUMED, (uint64_t)round, NULL));
    }
    CHECK_OK(covey_window_wait(window, ARRIVED, 1, NULL));
    check_signal(window, ARRIVED, ROUNDS);
    check_signal(window, 1, 0);
    free_window(window, on_heap);
}

static void a_signal_arrives_after_earlier_puts(void)
{
    by_every_route(3, pass_round_a_ring);
}

/* Each rank draws tickets from element 1, and no ticket may be drawn twice. */
#define DEFINE_DRAW(name, element, type)                                                                            \
    static void name(covey_comm *comm, void *on_heap)                                                               \
    {                                                                                                               \
        enum { DRAWS = 50, MOST_RANKS = 4 };                                                                        \
        const int size = covey_comm_size(comm);                                                                     \
        covey_window *window = make_window(comm, 4 * sizeof(element), on_heap);                                     \
        const element step[2] = {1, (element)(covey_comm_rank(comm) + 1)};                                          \
        int32_t drawn[DRAWS * MOST_RANKS] = {0};                                                                    \
        for (int draw = 0; draw < DRAWS; draw++) {                                                                  \
            element before[2];                                                                                      \
            CHECK_OK(covey_window_atomic_add(window, 1, sizeof(element), step, before, 2, type, NULL));             \
            CHECK((int)before[0] < DRAWS * size);                                                                   \
            drawn[(int)before[0]]++;                                                                                \
            CHECK_OK(covey_window_atomic_add(window, 1, 2 * sizeof(element), step, NULL, 1, type, NULL));           \
        }                                                                                                           \
        CHECK_OK(covey_window_flush(window, NULL));                                                                 \
        CHECK_OK(covey_all_reduce(comm, drawn, drawn, (uint64_t)DRAWS * MOST_RANKS, COVEY_INT32, COVEY_SUM, NULL)); \
        for (int ticket = 0; ticket < DRAWS * size; ticket++) {                                                     \
            CHECK_EQUAL(drawn[ticket], 1);                                                                          \
        }                                                                                                           \
        element totals[4];                                                                                          \
        CHECK_OK(covey_window_get(window, 1, 0, totals, sizeof totals, NULL));                                      \
        CHECK(totals[0] == 0 && (int)totals[1] == DRAWS * size && totals[3] == 0);                                  \
        CHECK_EQUAL(totals[2], DRAWS * (size + size * (size + 1) / 2));                                             \
        free_window(window, on_heap);                                                                               \
    }

DEFINE_DRAW(draw_int32, int32_t, COVEY_INT32)
DEFINE_DRAW(draw_uint64, uint64_t, COVEY_UINT64)
DEFINE_DRAW(draw_float32, float, COVEY_FLOAT32)
DEFINE_DRAW(draw_float64, double, COVEY_FLOAT64)

static void draw_tickets(covey_comm *comm, void *on_heap)
{
    draw_int32(comm, on_heap);
    draw_uint64(comm, on_heap);
    draw_float32(comm, on_heap);
    draw_float64(comm, on_heap);
}

static void additions_from_all_ranks_are_atomic(void)
{
    by_every_route(4, draw_tickets);
}

/* More windows than a slab has slots, so every slot comes round again, beside one window that stays. */
static void churn(covey_comm *comm, void *context)
{
    (void)context;
    const int peer = 1 - covey_comm_rank(comm);
    covey_window *lasting = make_window(comm, 0, NULL);
    CHECK_OK(covey_window_signal(lasting, peer, 7, UINT64_MAX, COVEY_SIGNAL_SET, NULL));
    for (int round = 1; round <= 300; round++) {
        covey_window *window = make_window(comm, 0, NULL);
        check_signal(window, 7 + peer, 0);
        CHECK_OK(covey_window_signal(window, peer, 7 + peer, (uint64_t)round, COVEY_SIGNAL_ADD, NULL));
        CHECK_OK(covey_window_wait(window, 8 - peer, 1, NULL));
        check_signal(window, 8 - peer, (uint64_t)round);
        CHECK_OK(covey_window_signal(window, 1 - peer, 7 + peer, 1, COVEY_SIGNAL_ADD, NULL));
        CHECK_OK(covey_window_free(window));
    }
    check_signal(lasting, 7, UINT64_MAX);
    check_signal(lasting, 8, 0);
}

static void every_window_starts_with_its_own_signals_at_zero(void)
{
    in_both_modes(2, churn);
}

/* Rank 0's request cannot finish until rank 1 has had its signal. */
static void signal_beside_a_request(covey_comm *comm, void *on_heap)
{
    const int rank = covey_comm_rank(comm);
    covey_window *window = make_window(comm, 8, on_heap);
    int32_t data[COUNT];
    fill_terms(comm, data, COUNT, 1);
    covey_request *request = NULL;
    covey_options options = COVEY_OPTIONS_INIT;
    options.request = &request;
    if (rank == 0) {
        CHECK_OK(covey_all_reduce(comm, data, data, COUNT, COVEY_INT32, COVEY_SUM, &options));
    }
    for (uint64_t round = 1; round <= 5; round++) {
        check_sleep(rank * 0.003);
        CHECK_OK(covey_window_signal(window, 1 - rank, 0, 1, COVEY_SIGNAL_ADD, NULL));
        CHECK_OK(covey_window_wait(window, 0, round, NULL));
    }
    if (rank == 1) {
        CHECK_OK(covey_all_reduce(comm, data, data, COUNT, COVEY_INT32, COVEY_SUM, &options));
        CHECK_OK(covey_request_wait(request));
    }
    CHECK_OK(covey_window_signal(window, 1 - rank, 0, 1, COVEY_SIGNAL_ADD, NULL));
    CHECK_OK(covey_window_wait(window, 0, 6, NULL)); /* the request progresses meanwhile */
    CHECK_OK(covey_request_wait(request));
    covey_request_free(request);
    check_sums(comm, data, COUNT, 1);
    free_window(window, on_heap);
}

static void calls_work_beside_unfinished_requests(void)
{
    by_every_route(2, signal_beside_a_request);
}

int main(void)
{
    check_timeout(120);
    CHECK_RUN(a_large_put_touches_only_its_range);
    CHECK_RUN(every_window_starts_with_its_own_signals_at_zero);
    CHECK_RUN(puts_arrive_by_a_flush_and_gets_read_them);
    CHECK_RUN(a_signal_arrives_after_earlier_puts);
    CHECK_RUN(additions_from_all_ranks_are_atomic);
    CHECK_RUN(calls_work_beside_unfinished_requests);
}
