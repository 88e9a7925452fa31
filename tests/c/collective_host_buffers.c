/* Once a call has ended, well or not, its buffers are the caller's again, and no peer can make it leave them. Buffers
 * here end at a page that faults, inputs are read-only, and each is unmapped as soon as its call has returned. */
#include "collective_host_check.h"
#include "comm/cluster.h"
#include "comm/request.h"
#include "comm/state.h"

enum { RANKS = 4 };

typedef struct guarded {
    char *pages;
    size_t mapped;
    void *data;
} guarded;

static guarded guard(size_t bytes, bool is_input)
{
    const size_t page = (size_t)sysconf(_SC_PAGESIZE);
    guarded made = {.mapped = (bytes / page + 1) * page};
    made.pages = map_guarded(made.mapped);
    made.data = made.pages + made.mapped - bytes;
    CHECK(!is_input || mprotect(made.pages, made.mapped, PROT_READ) == 0);
    return made;
}

/* The addresses stay taken, so that a late access faults and does not land in a later mapping. */
static void take_away(const guarded *buffer)
{
    for (const char *before = buffer->pages; before < (char *)buffer->data; before++) {
        CHECK_EQUAL(*before, 0);
    }
    CHECK(mmap(buffer->pages, buffer->mapped, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) != MAP_FAILED);
}

typedef enum verb {
    ALL_REDUCE,
    REDUCE,
    BROADCAST,
    ALL_GATHER,
    REDUCE_SCATTER,
    ALL_TO_ALL,
    GATHER,
    SCATTER,
    RING,
    VERBS
} verb;

typedef struct trial {
    verb verb;
    uint64_t count;
    int odd_rank;       /* or -1 */
    uint64_t odd_count; /* what it takes the piece of its left neighbour for */
    bool takes_request;
} trial;

static covey_status pass_around(covey_comm *comm, const void *input, uint64_t sent, void *output, uint64_t received,
                                covey_request **request)
{
    const int rank = covey_comm_rank(comm);
    CHECK_OK(covey_group_begin());
    covey_status status = covey_send(comm, input, sent, COVEY_INT32, (rank + 1) % RANKS, 0, NULL);
    if (status == COVEY_OK) {
        status = covey_recv(comm, output, received, COVEY_INT32, (rank + RANKS - 1) % RANKS, 0, NULL);
    }
    if (status != COVEY_OK) {
        CHECK_OK(covey_group_cancel());
        return status;
    }
    return covey_group_end(request);
}

static covey_status start(covey_comm *comm, verb chosen, const void *input, void *output, const uint64_t *counts,
                          const uint64_t *even, const covey_options *options)
{
    const int rank = covey_comm_rank(comm);
    const uint64_t left = counts[(rank + RANKS - 1) % RANKS];
    switch (chosen) {
    case ALL_REDUCE:
        return covey_all_reduce(comm, input, output, left, COVEY_INT32, COVEY_SUM, options);
    case REDUCE:
        return covey_reduce(comm, input, output, left, COVEY_INT32, COVEY_SUM, 0, options);
    case BROADCAST:
        return covey_broadcast(comm, input, output, left, COVEY_INT32, 0, options);
    case ALL_GATHER:
        return covey_all_gather_uneven(comm, input, output, counts, COVEY_INT32, options);
    case REDUCE_SCATTER:
        return covey_reduce_scatter_uneven(comm, input, output, counts, COVEY_INT32, COVEY_SUM, options);
    case ALL_TO_ALL:
        return covey_all_to_all_uneven(comm, input, even, output, counts, COVEY_INT32, options);
    case GATHER:
        return covey_gather_uneven(comm, input, output, counts, COVEY_INT32, 0, options);
    case SCATTER:
        return covey_scatter_uneven(comm, input, output, counts, COVEY_INT32, 0, options);
    default:
        return pass_around(comm, input, even[0], output, left, options->request);
    }
}

static covey_status call(covey_comm *comm, const trial *plan)
{
    const int rank = covey_comm_rank(comm);
    const uint64_t own = plan->count;
    const uint64_t left = rank == plan->odd_rank ? plan->odd_count : own;
    const uint64_t all = left + (RANKS - 1) * own;
    const uint64_t even[RANKS] = {own, own, own, own};
    uint64_t counts[RANKS] = {own, own, own, own};
    counts[(rank + RANKS - 1) % RANKS] = left;
    const uint64_t inputs[VERBS] = {left, left, left, own, all, RANKS * own, own, all, own};
    const uint64_t outputs[VERBS] = {left, left, left, all, own, all, all, own, left};
    const guarded input = guard(inputs[plan->verb] * sizeof(int32_t), true);
    const guarded output = guard(outputs[plan->verb] * sizeof(int32_t), false);

    covey_request *request = NULL;
    const covey_options options = with_request(plan->takes_request ? &request : NULL);
    covey_status status = start(comm, plan->verb, input.data, output.data, counts, even, &options);
    if (request) {
        status = covey_request_wait(request);
        covey_request_free(request);
    }
    take_away(&output);
    take_away(&input);
    return status;
}

/* A rank that only sends may finish early, and learns by its next call. */
static void disagree(covey_comm *comm, void *context)
{
    const covey_status status = call(comm, context);
    CHECK_STATUS(status != COVEY_OK ? status : covey_barrier(comm, NULL), COVEY_ERROR_MISMATCH);
}

static void wrong_counts_stay_within_the_buffers(void)
{
    for (int each = 0; each < 2 * VERBS; each++) {
        const uint64_t count = each < VERBS ? 100003 : 301;
        const uint64_t odd_count = each % 2 == 0 ? count / 2 : 2 * count;
        trial plan = {(verb)(each % VERBS), count, each % 3, odd_count, each % 4 == 3};
        check_comms(CHECK_THREADS, RANKS, NULL, disagree, &plan);
    }
}

static void *abort_soon(void *comm)
{
    check_sleep(0.01);
    covey_comm_abort(comm);
    return NULL;
}

static void call_until_aborted(covey_comm *comm, void *context)
{
    const trial *plan = context;
    const bool aborts = covey_comm_rank(comm) == (int)plan->verb % RANKS;
    pthread_t thread;
    CHECK_OK(call(comm, plan));
    const covey_status met = covey_barrier(comm, NULL); /* the abort may overtake a slow rank */
    CHECK(met == COVEY_OK || !aborts);
    CHECK(!aborts || pthread_create(&thread, NULL, abort_soon, comm) == 0);
    covey_status status = COVEY_OK;
    while (status == COVEY_OK) {
        status = call(comm, plan);
    }
    CHECK_STATUS(status, COVEY_ERROR_ABORTED);
    CHECK(!aborts || pthread_join(thread, NULL) == 0);
}

static void nothing_touches_the_buffers_of_an_aborted_call(void)
{
    for (int each = 0; each < VERBS; each++) {
        trial plan = {(verb)each, 300007, -1, 0, each % 2 == 1};
        check_comms(CHECK_THREADS, RANKS, NULL, call_until_aborted, &plan);
    }
}

/* Ranks 1 to 3 are thread ranks of one process, and rank 0 is another process, which is killed or stopped. */
typedef struct mixture {
    covey_unique_id id;
    atomic_bool has_id;
    pid_t victim;
    int signal_number;
} mixture;

static void run_among_threads(int rank, const mixture *job)
{
    covey_config config = COVEY_CONFIG_INIT;
    config.timeout = job->signal_number == SIGSTOP && rank != 0 ? 1 : 0;
    covey_comm *comm = NULL;
    CHECK_OK(covey_comm_create(&job->id, rank, RANKS, &config, &comm));
    covey_status status = COVEY_OK;
    for (int round = 0; status == COVEY_OK; round++) {
        CHECK(rank != 1 || round != 1 || kill(job->victim, job->signal_number) == 0);
        status = call(comm, &(trial){round % 2 == 0 ? ALL_TO_ALL : RING, 300007, -1, 0, rank == 2});
    }
    CHECK_STATUS(status, job->signal_number == SIGSTOP ? COVEY_ERROR_TIMEOUT : COVEY_ERROR_PEER_LOST);
    covey_comm_close(comm);
}

static void survive(int thread, int count, void *job)
{
    (void)count;
    run_among_threads(thread + 1, job);
}

static void nothing_touches_the_buffers_after_a_peer_died_or_stopped(void)
{
    for (int stops = 0; stops < 2; stops++) {
        mixture *job = check_shared(sizeof *job);
        job->signal_number = stops ? SIGSTOP : SIGKILL;
        const pid_t victim = check_fork();
        if (victim == 0) {
            CHECK_OK(covey_unique_id_create(&job->id));
            job->has_id = true;
            run_among_threads(0, job);
            _exit(EXIT_FAILURE);
        }
        job->victim = victim;
        while (!job->has_id) {
            check_sleep(0.001);
        }
        check_ranks(CHECK_THREADS, RANKS - 1, survive, job);
        CHECK(kill(victim, SIGKILL) == 0 && waitpid(victim, NULL, 0) == victim);
        munmap(job, sizeof *job);
    }
}

typedef struct tenancy {
    covey_comm *comms[RANKS];
    bool frees; /* after an abort; otherwise it just closes */
} tenancy;

/* Rank 1 leaves while the others put into its part and get from it. */
static void leave_a_window(int rank, int size, void *context)
{
    (void)size;
    const tenancy *job = context;
    covey_comm *comm = job->comms[rank];
    const guarded part = guard(RANKS * MIB, false);
    covey_window *window = NULL;
    CHECK_OK(covey_window_register(comm, part.data, RANKS * MIB, &window));
    if (rank == 1) {
        CHECK_OK(covey_window_wait(window, 0, RANKS - 1, NULL));
        CHECK_OK(job->frees ? covey_comm_abort(comm) : covey_comm_close(comm));
        CHECK(!job->frees || covey_window_free(window) == COVEY_ERROR_ABORTED);
        take_away(&part);
        CHECK_OK(job->frees ? covey_comm_close(comm) : COVEY_OK);
        return;
    }
    covey_status status = COVEY_OK;
    for (int round = 0; status == COVEY_OK; round++) {
        const bool puts = (round + rank) % 2 == 0;
        const guarded local = guard(MIB, puts);
        status = puts ? covey_window_put(window, 1, (size_t)rank * MIB, local.data, MIB, NULL)
                      : covey_window_get(window, 1, (size_t)rank * MIB, local.data, MIB, NULL);
        take_away(&local);
        if (round == 0) {
            CHECK_OK(status);
            status = covey_window_signal(window, 1, 0, 1, COVEY_SIGNAL_ADD, NULL);
        }
    }
    CHECK_STATUS(status, job->frees ? COVEY_ERROR_ABORTED : COVEY_ERROR_PEER_LOST);
    CHECK(covey_window_free(window) != COVEY_OK);
    take_away(&part);
    CHECK_OK(covey_comm_close(comm));
}

static void nothing_touches_registered_memory_after_its_owner_left(void)
{
    for (int round = 0; round < 4; round++) {
        tenancy job = {.frees = round % 2 == 1};
        CHECK_OK(covey_comm_create_all(RANKS, NULL, NULL, job.comms));
        check_ranks(CHECK_THREADS, RANKS, leave_a_window, &job);
    }
}

/* The verdict is where a thread of the same host would have posted it, and has not yet come over the network. */
static void put_after_a_local_verdict(covey_comm *comm, void *context)
{
    (void)context;
    int32_t part = 0;
    covey_window *window = NULL;
    CHECK_OK(covey_window_register(comm, &part, sizeof part, &window));
    covey_window_signal(window, 0, 0, 1, COVEY_SIGNAL_ADD, NULL); /* it may already see the failure that it causes */
    if (covey_comm_rank(comm) == 0) {
        CHECK_OK(covey_window_wait(window, 0, RANKS, NULL));
        covey_health_impose(covey_cluster_local(comm), &(covey_error){.status = COVEY_ERROR_ABORTED});
        CHECK_STATUS(covey_window_put(window, 1, 0, &(int32_t){1}, sizeof part, NULL), COVEY_ERROR_ABORTED);
    }
    CHECK_STATUS(covey_window_free(window), COVEY_ERROR_ABORTED);
    CHECK_EQUAL(part, 0);
}

static void a_put_heeds_a_failure_that_only_its_host_knows_of(void)
{
    check_comms(CHECK_THREADS, RANKS, NULL, put_after_a_local_verdict, NULL);
}

static void a_group_with_a_failed_communicator_waits_for_the_others(void)
{
    covey_comm *sound[2];
    covey_comm *doomed = NULL;
    CHECK_OK(covey_comm_create_all(2, NULL, NULL, sound));
    CHECK_OK(covey_comm_create_all(1, NULL, NULL, &doomed));
    int32_t received = 0;
    covey_request *request = NULL;
    CHECK_OK(covey_group_begin());
    CHECK_OK(covey_recv(sound[0], &received, 1, COVEY_INT32, 1, 0, NULL));
    CHECK_OK(covey_barrier(doomed, NULL));
    CHECK_OK(covey_comm_abort(doomed));
    CHECK_OK(covey_group_end(&request));
    CHECK_STATUS(covey_request_test(request), COVEY_IN_PROGRESS);
    CHECK_OK(covey_send(sound[1], &(int32_t){7}, 1, COVEY_INT32, 0, 0, NULL));
    CHECK_STATUS(covey_request_wait(request), COVEY_ERROR_ABORTED);
    CHECK_EQUAL(received, 7);
    covey_request_free(request);

    /* What a call does that runs out of memory when it has partly started. */
    const covey_options options = with_request(&request);
    CHECK_OK(covey_recv(sound[0], &received, 1, COVEY_INT32, 1, 0, &options));
    covey_request_wind_up(request, covey_fail_memory());
    CHECK_STATUS(covey_request_test(request), COVEY_ERROR_MEMORY);
    CHECK_STATUS(covey_comm_check(sound[1]), COVEY_ERROR_MEMORY);
    covey_request_free(request);
    CHECK_OK(covey_comm_close(sound[0]));
    CHECK_OK(covey_comm_close(sound[1]));
    CHECK_OK(covey_comm_close(doomed));
}

static void test_what_may_span_hosts(void)
{
    CHECK_RUN(wrong_counts_stay_within_the_buffers);
    CHECK_RUN(nothing_touches_the_buffers_of_an_aborted_call);
    CHECK_RUN(nothing_touches_the_buffers_after_a_peer_died_or_stopped);
    CHECK_RUN(nothing_touches_registered_memory_after_its_owner_left);
}

int main(void)
{
    check_timeout(200);
    setenv("COVEY_LOG", "off", 1);
    CHECK_RUN(a_group_with_a_failed_communicator_waits_for_the_others);
    test_what_may_span_hosts();
    setenv("COVEY_PRETEND_HOSTS", "2", 1);
    test_what_may_span_hosts();
    CHECK_RUN(a_put_heeds_a_failure_that_only_its_host_knows_of);
}
