/* The same bits on every path, and collectives in groups, with requests, across wraps and on many ranks. */
#include <sys/resource.h>

#include "collective_host_check.h"

static const size_t path_counts[] = {3, 2500, 150001}; /* small, in between, and several steps */

/* Magnitudes differ widely, so a sum in any other order has other bits. */
static float float_at(int rank, size_t position)
{
    const uint32_t word = word_at(rank, position, 0);
    return (float)(int32_t)word / (float)(1U << (word >> 11) % 31);
}

static void reduce_floats(covey_comm *comm, void *context)
{
    (void)context;
    const int rank = covey_comm_rank(comm);
    const int size = covey_comm_size(comm);
    for (size_t trial = 0; trial < 3 * COUNT_OF(path_counts); trial++) {
        const size_t count = 2 * path_counts[trial / 3];
        const covey_op op = (covey_op[]){COVEY_SUM, COVEY_AVG, COVEY_PREMUL_SUM}[trial % 3];
        float *values = malloc(count * sizeof *values);
        for (size_t position = 0; position < count; position++) {
            values[position] = float_at(rank, position);
        }
        const float scalar = 0.3F + (float)rank;
        covey_options options = COVEY_OPTIONS_INIT;
        options.scalar = &scalar;
        CHECK_OK(op == COVEY_PREMUL_SUM ? covey_all_reduce(comm, values, values, count, COVEY_FLOAT32, op, &options)
                                        : covey_all_reduce(comm, values, values, count / 2, COVEY_COMPLEX64, op, NULL));
        for (size_t position = 0; position < count; position++) {
            float sum = 0;
            for (int peer = 0; peer < size; peer++) {
                sum += float_at(peer, position) * (op == COVEY_PREMUL_SUM ? 0.3F + (float)peer : 1);
            }
            sum = op == COVEY_AVG ? sum / (float)size : sum;
            CHECK_THAT(values[position] == sum, "%s, element %zu of %zu", covey_op_name(op), position, count);
        }
        free(values);
    }
}

static void floats_combine_in_rank_order(void)
{
    check_comms(CHECK_THREADS, 1, NULL, reduce_floats, NULL);
    check_comms(CHECK_PROCESSES, 2, NULL, reduce_floats, NULL);
    on_processes_and_threads(5, reduce_floats, NULL);
}

static void reduce_nan(covey_comm *comm, void *context)
{
    (void)context;
    uint32_t bits = 0xffc12345;
    CHECK_OK(covey_all_reduce(comm, &bits, &bits, 1, COVEY_FLOAT32, COVEY_MAX, NULL));
    CHECK_EQUAL(bits, 0x7fc00000);
}

static void a_lone_rank_makes_nan_canonical(void)
{
    check_comms(CHECK_THREADS, 1, NULL, reduce_nan, NULL);
}

static void run_group(covey_comm *comm, void *context)
{
    (void)context;
    enum { CALLS = 70, LARGE_CALL = 40 };
    const int rank = covey_comm_rank(comm);
    const int size = covey_comm_size(comm);
    const size_t large = 50000;
    uint32_t *buffers[CALLS];
    uint32_t *outgoing = new_words(large, rank, -1);
    uint32_t *incoming = new_words(large, rank, -2);
    const uint32_t one = 1;
    covey_options options = COVEY_OPTIONS_INIT;
    options.scalar = &one;
    CHECK_OK(covey_group_begin());
    for (int call = 0; call < CALLS; call++) {
        const size_t count = call == LARGE_CALL ? large : (size_t)call * 7;
        uint32_t *words = buffers[call] = new_words(count, rank, call);
        CHECK_OK(call % 3 == 0 ? covey_broadcast(comm, words, words, count, COVEY_UINT32, call % size, NULL)
                 : call % 3 == 1
                     ? covey_all_reduce(comm, words, words, count, COVEY_UINT32, COVEY_SUM, NULL)
                     : covey_all_reduce(comm, words, words, count, COVEY_UINT32, COVEY_PREMUL_SUM, &options));
        if (call == rank) { /* messages lie differently in each rank's group */
            CHECK_OK(covey_send(comm, outgoing, large, COVEY_UINT32, (rank + 1) % size, 0, NULL));
            CHECK_OK(covey_recv(comm, incoming, large, COVEY_UINT32, (rank + size - 1) % size, 0, NULL));
        }
    }
    CHECK_OK(covey_group_end(NULL));
    CHECK_STRING(covey_comm_last_algorithm(comm), "host_fused");
    for (int call = 0; call < CALLS; call++) {
        const size_t count = call == LARGE_CALL ? large : (size_t)call * 7;
        if (call % 3 == 0) {
            check_words(buffers[call], count, call % size, 0, call);
        } else {
            check_sums(buffers[call], count, size, 0, call);
        }
        free(buffers[call]);
    }
    check_words(incoming, large, (rank + size - 1) % size, 0, -1);
    free(incoming);
    free(outgoing);
}

static void a_group_mixes_collectives_and_messages(void)
{
    on_processes_and_threads(3, run_group, NULL);
}

/* Each rank asks for requests on other calls, and a window's exchange falls in between. */
static void run_requests(covey_comm *comm, void *context)
{
    (void)context;
    enum { CALLS = 24 };
    const int rank = covey_comm_rank(comm);
    uint32_t *buffers[CALLS];
    covey_request *requests[CALLS] = {0};
    for (int call = 0; call < CALLS; call++) {
        const size_t count = path_counts[call % 3];
        const covey_options options = with_request((call / 2 + rank) % 3 != 0 ? &requests[call] : NULL);
        buffers[call] = new_words(count, rank, call);
        CHECK_OK(covey_all_reduce(comm, buffers[call], buffers[call], count, COVEY_UINT32, COVEY_SUM, &options));
        if (call == CALLS / 2) {
            covey_window *window = NULL;
            CHECK_OK(covey_window_allocate(comm, 64, COVEY_DEVICE_HOST, &window));
        }
    }
    for (int call = CALLS - 1; call >= 0; call--) {
        while (requests[call] != NULL && covey_request_test(requests[call]) == COVEY_IN_PROGRESS) {
            check_sleep(0.001);
        }
        if (requests[call] != NULL) {
            finish_request(requests[call]);
        }
        check_sums(buffers[call], path_counts[call % 3], covey_comm_size(comm), 0, call);
        free(buffers[call]);
    }
}

static void requests_keep_call_order_and_progress_alone(void)
{
    on_processes_and_threads(3, run_requests, NULL);
}

static void counters_wrap(void)
{
    const char *const starts[] = {"4294967290", "9223372036854775800", "18446744073709551610"};
    for (size_t index = 0; index < COUNT_OF(starts); index++) {
        setenv("COVEY_FIRST_SEQUENCE", starts[index], 1);
        check_comms(CHECK_PROCESSES, 2, NULL, run_requests, NULL);
        check_comms(CHECK_PROCESSES, 2, NULL, run_group, NULL);
    }
    unsetenv("COVEY_FIRST_SEQUENCE");
}

static void *run_one_of_many(void *argument)
{
    covey_comm *comm = argument;
    const int rank = covey_comm_rank(comm);
    const int size = covey_comm_size(comm);
    for (int round = 0; round < 2; round++) {
        const size_t count = round == 0 ? 5 : 300;
        uint32_t *words = new_words(count, rank, round);
        CHECK_OK(covey_all_reduce(comm, words, words, count, COVEY_UINT32, COVEY_SUM, NULL));
        check_sums(words, count, size, 0, round);
        free(words);
    }
    uint32_t *words = new_words(20 * (size_t)size, rank, 0);
    CHECK_OK(covey_all_to_all(comm, words, words, 20, COVEY_UINT32, NULL));
    for (int peer = 0; peer < size; peer++) {
        check_words(words + 20 * (size_t)peer, 20, peer, 20 * (size_t)rank, 0);
    }
    CHECK_OK(covey_send(comm, &rank, 1, COVEY_INT32, (rank + 1) % size, 0, NULL));
    CHECK_OK(covey_recv(comm, words, 1, COVEY_INT32, (rank + size - 1) % size, 0, NULL));
    CHECK_EQUAL(words[0], (rank + size - 1) % size);
    free(words);
    CHECK_OK(covey_comm_close(comm));
    return NULL;
}

/* More than fill one word of a bitmap, and few enough for the default limit on descriptors. */
static void seventy_ranks_work(void)
{
    enum { SIZE = 70 };
    covey_comm *comms[SIZE];
    pthread_t threads[SIZE];
    CHECK_OK(covey_comm_create_all(SIZE, NULL, NULL, comms));
    for (int rank = 0; rank < SIZE; rank++) {
        CHECK_EQUAL(pthread_create(&threads[rank], NULL, run_one_of_many, comms[rank]), 0);
    }
    for (int rank = 0; rank < SIZE; rank++) {
        pthread_join(threads[rank], NULL);
    }
}

static void wait_for_latecomer(covey_comm *comm, void *context)
{
    (void)context;
    struct rusage before;
    struct rusage after;
    CHECK_OK(covey_barrier(comm, NULL));
    check_sleep(covey_comm_rank(comm) == 0 ? 1 : 0);
    const double start = check_now();
    const clock_t start_of_work = clock();
    getrusage(RUSAGE_THREAD, &before);
    CHECK_OK(covey_barrier(comm, NULL));
    getrusage(RUSAGE_THREAD, &after);
    const double waited = check_now() - start;
    CHECK((double)(clock() - start_of_work) / CLOCKS_PER_SEC < 0.1 + waited / 10);
    CHECK((double)(after.ru_nvcsw - before.ru_nvcsw) < 30 + waited * 30);
}

static void a_waiting_rank_sleeps(void)
{
    check_comms(CHECK_PROCESSES, 2, NULL, wait_for_latecomer, NULL);
}

int main(void)
{
    check_timeout(120);
    CHECK_RUN(floats_combine_in_rank_order);
    CHECK_RUN(a_lone_rank_makes_nan_canonical);
    CHECK_RUN(a_group_mixes_collectives_and_messages);
    CHECK_RUN(requests_keep_call_order_and_progress_alone);
    CHECK_RUN(counters_wrap);
    CHECK_RUN(a_waiting_rank_sleeps);
    CHECK_RUN(seventy_ranks_work);
}
