/* Narrow transport on host memory, in buffers of exactly the call's size, so that sanitizers see every stray access.
 * tests/acceptance/test_narrow_transport.py checks its rounding. */
#include <math.h>

#include "check.h"
#include "collective/cluster_engine.h"

enum { RANKS = 3 };

/* These, and their sums, fit a float8. */
static float term_of(int rank, size_t index)
{
    return (float)((int)((index * 7 + (size_t)rank * 5) % 11) - 5);
}

static float *terms_of(int rank, size_t count)
{
    float *terms = malloc((count > 0 ? count : 1) * sizeof *terms);
    CHECK(terms != NULL);
    for (size_t index = 0; index < count; index++) {
        terms[index] = term_of(rank, index);
    }
    return terms;
}

static void check_sums(const float *sums, size_t first, size_t count, covey_wire wire)
{
    const float bound = wire == COVEY_WIRE_INT8 ? 3.0F * RANKS * 5 / 250 : 0;
    for (size_t index = 0; index < count; index++) {
        const size_t at = first + index;
        CHECK(fabsf(sums[index] - (term_of(0, at) + term_of(1, at) + term_of(2, at))) <= bound);
    }
}

static void reduce_on(covey_comm *comm, covey_wire wire, size_t count)
{
    const int rank = covey_comm_rank(comm);
    const uint64_t counts[RANKS] = {count / 4, 0, count - count / 4};
    covey_options options = COVEY_OPTIONS_INIT;
    options.wire = wire;
    float *terms = terms_of(rank, count);
    float *piece = terms_of(rank, counts[rank]);
    CHECK_OK(covey_reduce_scatter_uneven(comm, terms, piece, counts, COVEY_FLOAT32, COVEY_SUM, &options));
    check_sums(piece, rank == 0 ? 0 : counts[0], counts[rank], wire);

    covey_request *request = NULL;
    options.request = &request;
    CHECK_OK(covey_all_reduce(comm, terms, terms, count, COVEY_FLOAT32, COVEY_SUM, &options));
    CHECK_OK(covey_request_wait(request));
    covey_request_free(request);
    check_sums(terms, 0, count, wire);
    free(piece);
    free(terms);
}

static uint64_t host_bytes(covey_comm *comm)
{
    covey_memory_stats stats = COVEY_MEMORY_STATS_INIT;
    CHECK_OK(covey_comm_memory_stats(comm, &stats));
    return stats.host;
}

static void reduce_on_every_wire(covey_comm *comm, void *context)
{
    (void)context;
    const uint64_t before = host_bytes(comm);
    const size_t counts[] = {0, 1, 129, 5003};
    for (size_t index = 0; index < sizeof counts / sizeof *counts; index++) {
        reduce_on(comm, COVEY_WIRE_FLOAT8, counts[index]);
        reduce_on(comm, COVEY_WIRE_INT8, counts[index]);
        reduce_on(comm, COVEY_WIRE_BFLOAT16, counts[index]);
    }
    CHECK(host_bytes(comm) > before);
}

static void every_wire_sums_on_one_host(void)
{
    check_comms(CHECK_THREADS, RANKS, NULL, reduce_on_every_wire, NULL);
}

static void every_wire_sums_across_hosts(void)
{
    setenv("COVEY_PRETEND_HOSTS", "0,1,0", 1);
    check_comms(CHECK_THREADS, RANKS, NULL, reduce_on_every_wire, NULL);
    setenv("COVEY_PRETEND_HOSTS", "0,1,2", 1);
    check_comms(CHECK_THREADS, RANKS, NULL, reduce_on_every_wire, NULL);
}

static void count_traffic(covey_comm *comm, void *context)
{
    (void)context;
    enum { COUNT = 300000 };
    covey_options options = COVEY_OPTIONS_INIT;
    options.wire = COVEY_WIRE_FLOAT8;
    float *terms = terms_of(covey_comm_rank(comm), COUNT);
    CHECK_OK(covey_all_reduce(comm, terms, terms, COUNT, COVEY_FLOAT32, COVEY_SUM, &options));
    check_sums(terms, 0, COUNT, COVEY_WIRE_FLOAT8);
    free(terms);
    uint64_t sent = covey_cluster_engine_counters(comm).bytes_sent;
    CHECK_OK(covey_all_reduce(comm, &sent, &sent, 1, COVEY_UINT64, COVEY_SUM, NULL));
    const double least = 2.0 * (covey_comm_host_count(comm) - 1) * COUNT * 132 / 128;
    CHECK((double)sent > 0.98 * least && (double)sent < 1.02 * least);
}

static void a_piece_crosses_once_from_each_host_and_once_back(void)
{
    setenv("COVEY_PRETEND_HOSTS", "0,0,1", 1);
    check_comms(CHECK_THREADS, RANKS, NULL, count_traffic, NULL);
    setenv("COVEY_PRETEND_HOSTS", "0,1,2", 1);
    check_comms(CHECK_THREADS, RANKS, NULL, count_traffic, NULL);
}

int main(void)
{
    check_timeout(120);
    setenv("COVEY_INTERFACE", "lo", 1);
    setenv("COVEY_TRANSPORT", "tcp", 1);
    CHECK_RUN(every_wire_sums_on_one_host);
    CHECK_RUN(every_wire_sums_across_hosts);
    CHECK_RUN(a_piece_crosses_once_from_each_host_and_once_back);
}
