/* Collectives and messages on host memory, between pretend hosts that talk over loopback. */
#include "check.h"
#include "collective/cluster_engine.h"

enum { LARGE = 100003 };

static void on_hosts(check_mode mode, const char *hosts, int size, check_comm_function function)
{
    setenv("COVEY_PRETEND_HOSTS", hosts, 1);
    check_comms(mode, size, NULL, function, NULL);
}

static int32_t value_at(int rank, size_t index, int round)
{
    return (int32_t)((index * 7 + (size_t)rank * 1009 + (size_t)round * 31) % 10007);
}

static int32_t *values_of(int rank, size_t count, int round)
{
    int32_t *values = malloc(count * sizeof *values);
    CHECK(values != NULL);
    for (size_t index = 0; index < count; index++) {
        values[index] = value_at(rank, index, round);
    }
    return values;
}

static void check_sums(const int32_t *found, size_t count, int size, int round, int divisor)
{
    for (size_t index = 0; index < count; index++) {
        int32_t sum = 0;
        for (int rank = 0; rank < size; rank++) {
            sum += value_at(rank, index, round);
        }
        CHECK_EQUAL(found[index], sum / divisor);
    }
}

static void mix_calls(covey_comm *comm, void *context)
{
    (void)context;
    const int rank = covey_comm_rank(comm);
    const int size = covey_comm_size(comm);
    for (int round = 0; round < 4; round++) {
        const size_t count = round % 2 == 0 ? 33 : LARGE;
        int32_t *early = values_of(rank, count, round);
        int32_t *late = values_of(rank, count, round + 1);
        int32_t *outgoing = values_of(rank, count, round + 2);
        int32_t *incoming = values_of(rank, count, 0);
        const int from = (rank + size - 1 - round % 2) % size;
        covey_request *request = NULL;
        CHECK_OK(covey_group_begin());
        CHECK_OK(covey_recv(comm, incoming, count, COVEY_INT32, from, round, NULL));
        CHECK_OK(covey_all_reduce(comm, early, early, count, COVEY_INT32, COVEY_AVG, NULL));
        CHECK_OK(covey_send(comm, outgoing, count, COVEY_INT32, (rank + 1 + round % 2) % size, round, NULL));
        CHECK_OK(covey_group_end(&request));
        check_sleep(0.002 * ((rank + round) % 3));
        CHECK_OK(covey_all_reduce(comm, late, late, count, COVEY_INT32, COVEY_SUM, NULL));
        CHECK_OK(covey_request_wait(request));
        covey_request_free(request);
        check_sums(early, count, size, round, size);
        check_sums(late, count, size, round + 1, 1);
        for (size_t index = 0; index < count; index++) {
            CHECK_EQUAL(incoming[index], value_at(from, index, round + 2));
        }
        free(early);
        free(late);
        free(outgoing);
        free(incoming);
    }
}

static void requests_messages_and_blocking_calls_mix(void)
{
    on_hosts(CHECK_THREADS, "0,1,0,2,1", 5, mix_calls);
    on_hosts(CHECK_PROCESSES, "0,1,1", 3, mix_calls);
}

/* A ring of h hosts sends 2 (h - 1) times the buffer over all its links. */
static void count_bytes(covey_comm *comm, void *context)
{
    (void)context;
    enum { HOSTS = 3 };
    int32_t *values = values_of(covey_comm_rank(comm), LARGE, 0);
    const covey_transport_counters before = covey_cluster_engine_counters(comm);
    CHECK_OK(covey_all_reduce(comm, values, values, LARGE, COVEY_INT32, COVEY_SUM, NULL));
    CHECK_OK(covey_comm_synchronize(comm));
    uint64_t sent = covey_cluster_engine_counters(comm).bytes_sent - before.bytes_sent;
    check_sums(values, LARGE, covey_comm_size(comm), 0, 1);
    CHECK_OK(covey_all_reduce(comm, &sent, &sent, 1, COVEY_UINT64, COVEY_SUM, NULL));
    const uint64_t ring = sizeof *values * LARGE * 2 * (HOSTS - 1);
    CHECK_THAT(sent >= ring / 2 && sent <= ring + ring / 100, "it sent %llu bytes, and a ring sends %llu",
               (unsigned long long)sent, (unsigned long long)ring);
    free(values);
}

static void an_all_reduce_sends_no_more_between_hosts_than_a_ring(void)
{
    on_hosts(CHECK_THREADS, "3", 6, count_bytes);
    on_hosts(CHECK_THREADS, "0,1,2,1", 4, count_bytes);
}

/* The buffer is freed at once, so the address sanitizer sees any later touch. */
static void abort_midway(covey_comm *comm, void *context)
{
    (void)context;
    const int rank = covey_comm_rank(comm);
    covey_status status = COVEY_OK;
    for (int round = 0; status == COVEY_OK; round++) {
        int32_t *values = values_of(rank, LARGE, round);
        covey_request *request = NULL;
        covey_options options = COVEY_OPTIONS_INIT;
        options.request = &request;
        status = covey_all_reduce(comm, values, values, LARGE, COVEY_INT32, COVEY_SUM, &options);
        if (status == COVEY_OK && rank == 1 && round == 2) {
            covey_comm_abort(comm);
        }
        status = status == COVEY_OK ? covey_request_wait(request) : status;
        covey_request_free(request);
        free(values);
    }
    CHECK_STATUS(status, COVEY_ERROR_ABORTED);
    CHECK_STATUS(covey_comm_check(comm), COVEY_ERROR_ABORTED);
}

static void an_abort_ends_every_call_and_leaves_its_buffers_alone(void)
{
    on_hosts(CHECK_THREADS, "2", 4, abort_midway);
}

static void send_and_close(covey_comm *comm, void *context)
{
    (void)context;
    int32_t value = covey_comm_rank(comm) == 0 ? 41 : 0;
    if (covey_comm_rank(comm) == 0) {
        CHECK_OK(covey_send(comm, &value, 1, COVEY_INT32, 1, 0, NULL));
    } else if (covey_comm_rank(comm) == 1) {
        check_sleep(0.05);
        CHECK_OK(covey_recv(comm, &value, 1, COVEY_INT32, 0, 0, NULL));
        CHECK_EQUAL(value, 41);
    }
}

static void a_first_send_outlives_a_close_that_follows_at_once(void)
{
    on_hosts(CHECK_PROCESSES, "0,1,0", 3, send_and_close);
}

/* The argument, if any, names the transport. */
int main(int count, char **arguments)
{
    check_timeout(120);
    setenv("COVEY_INTERFACE", "lo", 1);
    setenv("COVEY_TRANSPORT", count > 1 ? arguments[1] : "tcp", 1);
    CHECK_RUN(requests_messages_and_blocking_calls_mix);
    CHECK_RUN(an_all_reduce_sends_no_more_between_hosts_than_a_ring);
    CHECK_RUN(a_first_send_outlives_a_close_that_follows_at_once);
    CHECK_RUN(an_abort_ends_every_call_and_leaves_its_buffers_alone);
}
