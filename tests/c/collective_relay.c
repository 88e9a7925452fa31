/* One-sided calls on host windows that loads and stores do not reach. */
#include "collective_relay_check.h"

enum { RANKS = 3 };

static unsigned char byte_of(int rank, size_t index, int round)
{
    return (unsigned char)(index % 251 + index / 4099 + 37 * (size_t)rank + 11 * (size_t)round);
}

static void fill(unsigned char *data, size_t bytes, int rank, int round)
{
    for (size_t index = 0; index < bytes; index++) {
        data[index] = byte_of(rank, index, round);
    }
}

static void check_bytes(const unsigned char *data, size_t bytes, int rank, int round)
{
    for (size_t index = 0; index < bytes; index++) {
        CHECK_THAT(data[index] == byte_of(rank, index, round), "byte %zu of %zu is wrong", index, bytes);
    }
}

/* Every rank sends at once, so with two of them each floods the other, with data and then with questions. */
static void pass_around(covey_comm *comm, void *context)
{
    (void)context;
    const int rank = covey_comm_rank(comm);
    const int size = covey_comm_size(comm);
    const size_t sizes[] = {1, 8, 4097, 32768, COVEY_RELAY_PIECE_BYTES + 1, size == 2 ? FLOOD_BYTES : 5};
    const relayed made = relayed_open(comm, FLOOD_BYTES + 16);
    unsigned char *buffer = malloc(FLOOD_BYTES);
    CHECK(buffer);
    for (int round = 0; round < (int)(sizeof sizes / sizeof *sizes); round++) {
        const size_t bytes = sizes[round];
        const size_t offset = 1 + (size_t)round;
        made.memory[offset - 1] = made.memory[offset + bytes] = 0xee;
        relayed_meet(comm, made.window);
        fill(buffer, bytes, rank, round);
        CHECK_OK(covey_window_put_signal(made.window, (rank + 1) % size, offset, buffer, bytes, 7, 1, COVEY_SIGNAL_ADD,
                                         NULL));
        memset(buffer, 0, bytes);
        CHECK_OK(covey_window_wait(made.window, 7, (uint64_t)round + 1, NULL));
        check_bytes(made.memory + offset, bytes, (rank + size - 1) % size, round);
        CHECK(made.memory[offset - 1] == 0xee && made.memory[offset + bytes] == 0xee);
        CHECK_OK(covey_window_get(made.window, (rank + 1) % size, offset, buffer, bytes, NULL));
        check_bytes(buffer, bytes, rank, round);
        relayed_meet(comm, made.window);
    }
    free(buffer);
    relayed_close(made, COVEY_OK);
}

static void a_signal_follows_its_put_and_floods_do_not_deadlock(void)
{
    check_comms(CHECK_PROCESSES, 2, NULL, pass_around, NULL);
    check_comms(CHECK_PROCESSES, RANKS, NULL, pass_around, NULL);
}

enum { THREADS = 3, DRAWS = 40, ELEMENTS = 9000 };

typedef struct drawer {
    covey_window *window;
    pthread_t thread;
    int64_t sum;
} drawer;

static void *draw(void *argument)
{
    drawer *self = argument;
    const int64_t one = 1;
    for (int64_t count = 0, last = -1; count < DRAWS; count++) {
        int64_t ticket = -1;
        CHECK_OK(covey_window_atomic_add(self->window, 0, 0, &one, &ticket, 1, COVEY_INT64, NULL));
        CHECK(ticket > last);
        self->sum += last = ticket;
        CHECK_OK(covey_window_signal(self->window, 0, 1, 2, COVEY_SIGNAL_ADD, NULL));
        CHECK_OK(count % 8 == 0 ? covey_window_flush(self->window, NULL) : COVEY_OK);
    }
    return NULL;
}

static void add_from_everywhere(covey_comm *comm, void *context)
{
    (void)context;
    const int rank = covey_comm_rank(comm);
    const relayed made = relayed_open(comm, 8 + ELEMENTS * sizeof(double));
    drawer drawers[THREADS] = {0};
    for (int index = 0; index < THREADS; index++) {
        drawers[index].window = made.window;
        CHECK_EQUAL(pthread_create(&drawers[index].thread, NULL, draw, &drawers[index]), 0);
    }
    static double terms[ELEMENTS];
    static double before[ELEMENTS];
    for (int index = 0; index < ELEMENTS; index++) {
        terms[index] = index + 0.5;
    }
    const int next = (rank + 1) % RANKS;
    CHECK_OK(covey_window_atomic_add(made.window, next, 8, terms, NULL, ELEMENTS, COVEY_FLOAT64, NULL));
    CHECK_OK(covey_window_atomic_add(made.window, next, 8, terms, before, ELEMENTS, COVEY_FLOAT64, NULL));
    int64_t sum = 0;
    for (int index = 0; index < THREADS; index++) {
        CHECK_EQUAL(pthread_join(drawers[index].thread, NULL), 0);
        sum += drawers[index].sum;
    }
    CHECK_OK(covey_all_reduce(comm, &sum, &sum, 1, COVEY_INT64, COVEY_SUM, NULL));
    const int64_t tickets = (int64_t)RANKS * THREADS * DRAWS;
    CHECK_EQUAL(sum, tickets * (tickets - 1) / 2);

    relayed_meet(comm, made.window);
    uint64_t signal = 0;
    CHECK_OK(covey_window_read_signal(made.window, 1, &signal));
    CHECK_EQUAL(signal, rank == 0 ? 2 * tickets : 0);
    const double *sums = (const double *)(const void *)(made.memory + 8);
    for (int index = 0; index < ELEMENTS; index++) {
        CHECK(before[index] == terms[index] && sums[index] == 2 * terms[index]);
    }
    relayed_close(made, COVEY_OK);
}

static void additions_are_atomic_among_ranks_and_threads(void)
{
    check_comms(CHECK_PROCESSES, RANKS, NULL, add_from_everywhere, NULL);
}

static void free_with_puts_in_flight(covey_comm *comm, void *context)
{
    (void)context;
    const int rank = covey_comm_rank(comm);
    static unsigned char data[100000];
    const relayed older = relayed_open(comm, 1);
    for (int round = 0; round < 5; round++) {
        const relayed made = relayed_open(comm, sizeof data);
        fill(data, sizeof data, rank, round);
        CHECK_OK(covey_window_put(made.window, 1 - rank, 0, data, sizeof data, NULL));
        CHECK_OK(covey_window_signal(older.window, 1 - rank, 0, 50 - (uint64_t)round, COVEY_SIGNAL_SET, NULL));
        CHECK_OK(covey_window_free(made.window));
        check_bytes(made.memory, sizeof data, 1 - rank, round);
        free(made.memory);
    }
    relayed_meet(comm, older.window);
    uint64_t signal = 0;
    CHECK_OK(covey_window_read_signal(older.window, 0, &signal));
    CHECK_EQUAL(signal, 46);
    relayed_close(older, COVEY_OK);
}

static void freeing_a_window_delivers_its_puts_first(void)
{
    check_comms(CHECK_PROCESSES, 2, NULL, free_with_puts_in_flight, NULL);
}

/* Of this process's relay thread: how often it has given up its core, or -1 if there is no such thread. */
static long count_relay_sleeps(void)
{
    DIR *tasks = opendir("/proc/self/task");
    CHECK(tasks);
    long sleeps = -1;
    for (const struct dirent *task = readdir(tasks); task; task = readdir(tasks)) {
        char text[4096];
        snprintf(text, sizeof text, "/proc/self/task/%s/status", task->d_name);
        FILE *status = fopen(text, "r");
        if (!status) {
            continue;
        }
        text[fread(text, 1, sizeof text - 1, status)] = '\0';
        fclose(status);
        const char field[] = "\nvoluntary_ctxt_switches:";
        if (strstr(text, "covey-relay")) {
            sleeps = strstr(text, field) ? strtol(strstr(text, field) + strlen(field), NULL, 10) : 0;
        }
    }
    closedir(tasks);
    return sleeps;
}

static double cpu_seconds(void)
{
    struct timespec used;
    clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &used);
    return (double)used.tv_sec + (double)used.tv_nsec * 1e-9;
}

static void watch_the_thread(covey_comm *parent, void *context)
{
    (void)context;
    const int rank = covey_comm_rank(parent);
    covey_comm *comm = NULL;
    covey_window *shared = NULL;
    CHECK_OK(covey_comm_split(parent, 0, rank, NULL, &comm));
    CHECK_OK(covey_window_allocate(comm, 8, COVEY_DEVICE_HOST, &shared));
    CHECK_EQUAL(count_relay_sleeps(), -1);
    const relayed made = relayed_open(comm, 8);
    CHECK_OK(covey_window_signal(made.window, 1 - rank, 0, 1, COVEY_SIGNAL_ADD, NULL));
    relayed_meet(comm, made.window);
    check_sleep(0.05);
    const long sleeps = count_relay_sleeps();
    const double used = cpu_seconds();
    check_sleep(0.2);
    CHECK(sleeps >= 0 && count_relay_sleeps() - sleeps <= 3 && cpu_seconds() - used < 0.05);
    CHECK_OK(covey_barrier(comm, NULL));
    CHECK_OK(covey_comm_close(comm));
    free(made.memory);
    /* A thread that has been joined may be listed for a moment longer. */
    while (count_relay_sleeps() != -1) {
        check_sleep(0.002);
    }
}

static void the_thread_starts_on_demand_sleeps_and_ends(void)
{
    check_comms(CHECK_PROCESSES, 2, NULL, watch_the_thread, NULL);
}

int main(void)
{
    check_timeout(60);
    CHECK(setenv("COVEY_LOG", "error", 1) == 0);
    CHECK_RUN(a_signal_follows_its_put_and_floods_do_not_deadlock);
    CHECK_RUN(additions_are_atomic_among_ranks_and_threads);
    CHECK_RUN(freeing_a_window_delivers_its_puts_first);
    CHECK_RUN(the_thread_starts_on_demand_sleeps_and_ends);
}
