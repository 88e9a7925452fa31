/* Revoking, and shrinking while no process dies. */
#include "bootstrap/tls.h"
#include "comm/comm.h"
#include "comm_elastic_check.h"

enum { SIZE = 4 };

static void on_threads(int size, check_comm_function function, void *context)
{
    check_comms(CHECK_THREADS, size, NULL, function, context);
}

static void shrink_twice(covey_comm *comm, void *arrivals)
{
    const int rank = covey_comm_rank(comm);
    CHECK_EQUAL(covey_comm_old_size(comm), 0);
    CHECK_EQUAL(covey_comm_old_rank(comm, 0), -1);
    covey_comm *first = comm;
    CHECK_OK(covey_comm_shrink(comm, &(int){0}, 1, 0, NULL, &first));
    if (rank == 0) {
        CHECK(first == NULL);
        return;
    }
    check_members(first, rank, 234);
    CHECK_EQUAL(covey_comm_old_size(first), SIZE);
    CHECK_EQUAL(covey_comm_old_rank(first, 0), 1);
    CHECK_EQUAL(covey_comm_new_rank(first, 0), -1);
    CHECK_EQUAL(covey_comm_new_rank(first, 3), 2);
    CHECK_EQUAL(covey_comm_job_rank(first, 3), -1);
    CHECK(covey_comm_job_id(first) == covey_comm_job_id(comm) && covey_comm_old_id(first) == covey_comm_id(comm));
    CHECK_ERROR(covey_barrier(comm, NULL), COVEY_ERROR_REVOKED, "a shrink has replaced it");
    covey_comm *second = NULL;
    CHECK_ERROR(covey_comm_shrink(comm, NULL, 0, 0, NULL, &second), COVEY_ERROR_STATE, "shrink the new one");
    CHECK_OK(covey_barrier(first, NULL));
    check_meet(arrivals, SIZE - 1); /* the shrink would revoke a call that rank 2 was still in */

    if (rank != 2) { /* a rank on the list need not call */
        CHECK_OK(covey_comm_shrink(first, &(int){1}, 1, COVEY_SHRINK_AGREE, NULL, &second));
    }
    CHECK_OK(covey_comm_close(first));
    if (second) {
        CHECK_EQUAL(covey_comm_old_rank(second, 1), 2);
        check_members_and_close(second, rank, 24);
    }
}

static void a_list_is_left_out_and_the_ranks_are_mapped(void)
{
    atomic_int *arrivals = check_shared(sizeof *arrivals);
    check_comms(CHECK_PROCESSES, SIZE, NULL, shrink_twice, arrivals);
    *arrivals = 0;
    on_threads(SIZE, shrink_twice, arrivals);
    munmap(arrivals, sizeof *arrivals);
}

static void split_in_reverse(covey_comm *comm, void *context)
{
    (void)context;
    const int rank = covey_comm_rank(comm);
    covey_comm *child = NULL;
    CHECK_OK(covey_comm_split(comm, rank == 1, -rank, NULL, &child));
    check_members(child, rank, rank == 1 ? 2 : 431);
    CHECK_EQUAL(covey_comm_old_rank(child, covey_comm_rank(child)), rank);
    CHECK_EQUAL(covey_comm_new_rank(child, 1), rank == 1 ? 0 : -1);
    covey_comm *shrunk = NULL;
    CHECK_OK(covey_comm_shrink(child, NULL, 0, 0, NULL, &shrunk));
    check_members_and_close(shrunk, rank, rank == 1 ? 2 : 431);
    CHECK_OK(covey_comm_close(child));
    check_works(comm, 1);
}

static void a_split_has_the_map_and_shrinks_without_its_parent(void)
{
    on_threads(SIZE, split_in_reverse, NULL);
}

static void create_in_reverse(job *self, int rank)
{
    char text[16];
    snprintf(text, sizeof text, "%d", 2 * rank + 1);
    setenv("RANK", text, 1);
    setenv("WORLD_SIZE", "8", 1);
    setenv("MASTER_PORT", "1", 1);
    covey_comm *comm = job_connect(self, 2 - rank, 3);
    self->results[rank] = covey_comm_job_id(comm);
    check_members_and_close(comm, 2 * rank + 1, 642);
    covey_comm *threads[2]; /* which cannot both have the launcher's rank */
    CHECK_OK(covey_comm_create_all(2, NULL, NULL, threads));
    CHECK(roll_of(threads[1]) == 12 && covey_comm_job_id(threads[1]) != self->results[rank]);
    close_all(threads, 2);
    CHECK_OK(covey_comm_create_all(1, NULL, NULL, threads));
    CHECK(covey_comm_job_rank(threads[0], 0) == 2 * rank + 1 && covey_comm_job_id(threads[0]) == self->results[rank]);
    close_all(threads, 1);
}

static void job_ranks_are_the_launchers(void)
{
    in_job(3, create_in_reverse);
}

static void pass_bad_lists(covey_comm *comm, void *context)
{
    (void)context;
    const int rank = covey_comm_rank(comm);
    covey_comm *shrunk = comm;
    CHECK_ERROR(covey_comm_shrink(comm, &(int){SIZE}, 1, 0, NULL, &shrunk), COVEY_ERROR_ARGUMENT, "outside 0 to 3");
    CHECK(shrunk == NULL);
    CHECK_ERROR(covey_comm_shrink(comm, &(int){-1}, 1, 0, NULL, &shrunk), COVEY_ERROR_ARGUMENT, "rank -1");
    CHECK_ERROR(covey_comm_shrink(comm, (int[]){2, 2}, 2, 0, NULL, &shrunk), COVEY_ERROR_ARGUMENT, "rank 2 twice");
    CHECK_ERROR(covey_comm_shrink(comm, (int[]){3, 1, 2, 0}, 4, 0, NULL, &shrunk), COVEY_ERROR_ARGUMENT, "all 4 ranks");
    CHECK_ERROR(covey_comm_shrink(comm, NULL, 1, 0, NULL, &shrunk), COVEY_ERROR_ARGUMENT, "NULL");
    CHECK_ERROR(covey_comm_shrink(comm, NULL, 0, 64, NULL, &shrunk), COVEY_ERROR_ARGUMENT, "unknown flags");
    CHECK_ERROR(covey_comm_shrink(comm, NULL, 0, 0, NULL, NULL), COVEY_ERROR_ARGUMENT, "NULL");
    check_works(comm, 0);
    if (rank != 3) {
        CHECK_ERROR(covey_comm_shrink(comm, &(int){3}, 1, rank == 1 ? COVEY_SHRINK_AGREE : 0, NULL, &shrunk),
                    COVEY_ERROR_MISMATCH,
                    "ranks 0, 2 passed a list of rank 3, rank 1 passed a list of rank 3 with AGREE");
        check_blames(1);
    }
    check_works(comm, 1);
    const covey_config brief = patient_for(0.1);
    if (rank != 3) {
        CHECK_ERROR(covey_comm_shrink(comm, NULL, 0, 0, &brief, &shrunk), COVEY_ERROR_TIMEOUT, "3 did not call it");
    }
    check_works(comm, 2);
    CHECK_OK(covey_comm_shrink(comm, NULL, 0, 0, NULL, &shrunk));
    check_members_and_close(shrunk, rank, 1234);
}

static void a_bad_list_or_a_missing_rank_costs_nothing(void)
{
    on_threads(SIZE, pass_bad_lists, NULL);
}

static void fail_and_shrink(covey_comm *comm, void *context)
{
    _Atomic int *meetings = context;
    const int rank = covey_comm_rank(comm);
    static const covey_status failures[] = {COVEY_ERROR_MISMATCH, COVEY_ERROR_ABORTED, COVEY_ERROR_REVOKED,
                                            COVEY_ERROR_PEER_LOST};
    covey_comm *current = NULL;
    CHECK_OK(covey_comm_split(comm, 0, 0, NULL, &current));
    for (int turn = 0; turn < 4; turn++) {
        int32_t data[2] = {0};
        if (rank == 1 && turn > 0) {
            CHECK_OK(turn == 1   ? covey_comm_abort(current)
                     : turn == 2 ? covey_comm_revoke(current)
                                 : covey_comm_abandon(current, "it panicked"));
        }
        CHECK_STATUS(covey_all_reduce(current, data, data, 1 + (rank == 1), COVEY_INT32, COVEY_SUM, NULL),
                     failures[turn]);
        covey_comm *next = NULL;
        const bool is_out = rank == 1 && turn == 3;
        CHECK_STATUS(covey_comm_shrink(current, NULL, 0, COVEY_SHRINK_AGREE, NULL, &next),
                     is_out ? COVEY_ERROR_PEER_LOST : COVEY_OK);
        CHECK_OK(covey_comm_close(current));
        current = next;
        if (!is_out) {
            check_members(current, rank, turn == 3 ? 134 : 1234);
        }
        check_meet(meetings, SIZE * (turn + 1));
    }
    CHECK_OK(covey_comm_close(current));
    check_works(comm, 3); /* none of that reaches the parent */
}

static void it_works_after_any_failure(void)
{
    _Atomic int meetings = 0;
    on_threads(SIZE, fail_and_shrink, &meetings);
}

static void *revoke_soon(void *comm)
{
    check_sleep(0.02);
    CHECK_OK(covey_comm_revoke(comm));
    return NULL;
}

static void wait_until_revoked(covey_comm *comm, void *context)
{
    (void)context;
    const int rank = covey_comm_rank(comm);
    covey_window *window = NULL;
    covey_window_config shape = COVEY_WINDOW_CONFIG_INIT;
    shape.device = COVEY_DEVICE_HOST;
    shape.bytes = sizeof(int32_t);
    CHECK_OK(covey_window_create(comm, &shape, &window));
    int32_t *local = covey_window_local(window);
    *local = 40 + rank;
    int32_t data = 0;
    covey_request *request = NULL;
    covey_options options = COVEY_OPTIONS_INIT;
    options.request = &request;
    CHECK_OK(covey_recv(comm, &data, 1, COVEY_INT32, 1 - rank, 7, &options));
    CHECK_OK(covey_barrier(comm, NULL));
    pthread_t thread;
    if (rank == 1) {
        CHECK_OK(covey_send(comm, &data, 1, COVEY_INT32, 0, 1, NULL));
        CHECK_ERROR(covey_request_wait(request), COVEY_ERROR_REVOKED, "rank 0 revoked");
        CHECK_OK(covey_comm_revoke(comm));
    } else {
        CHECK_OK(covey_recv(comm, &(int32_t){0}, 1, COVEY_INT32, 1, 1, NULL));
        CHECK_EQUAL(pthread_create(&thread, NULL, revoke_soon, comm), 0);
        CHECK_STATUS(covey_barrier(comm, NULL), COVEY_ERROR_REVOKED);
        check_blames(0);
        CHECK_EQUAL(pthread_join(thread, NULL), 0);
        CHECK_STATUS(covey_request_wait(request), COVEY_ERROR_REVOKED);
    }
    covey_request_free(request);
    covey_comm *shrunk = NULL;
    CHECK_OK(covey_comm_shrink(comm, NULL, 0, 0, NULL, &shrunk));
    CHECK_STATUS(covey_window_put(window, 1 - rank, 0, &data, sizeof data, NULL), COVEY_ERROR_REVOKED);
    check_members_and_close(shrunk, rank, 12);
    CHECK_EQUAL(*local, 40 + rank);
}

static void revoking_ends_every_wait_and_keeps_windows(void)
{
    on_threads(2, wait_until_revoked, NULL);
}

static void start_all(covey_comm **comms, int count, int listed, covey_comm **shrunk)
{
    covey_config config = COVEY_CONFIG_INIT;
    config.flags = COVEY_CONFIG_NONBLOCKING;
    for (int rank = 0; rank < count; rank++) {
        CHECK_STATUS(covey_comm_shrink(comms[rank], &listed, 1, 0, &config, &shrunk[rank]),
                     rank == listed ? COVEY_OK : COVEY_IN_PROGRESS);
    }
}

static int interrupt(void *polls)
{
    return ++*(int *)polls > 2;
}

static void one_thread_drives_all_ranks_and_can_cancel(void)
{
    const int descriptors = count_files("/proc/self/fd");
    const int mappings = count_mappings();
    covey_comm *comms[3];
    covey_comm *shrunk[3];
    CHECK_OK(covey_comm_create_all(3, NULL, NULL, comms));

    start_all(comms, 1, 1, shrunk);
    CHECK_STATUS(covey_comm_check(shrunk[0]), COVEY_IN_PROGRESS);
    CHECK_OK(covey_comm_abort(shrunk[0]));
    CHECK_ERROR(check_until_not(shrunk[0], COVEY_IN_PROGRESS), COVEY_ERROR_ABORTED, "cancelled its shrink");
    CHECK_ERROR(covey_comm_shrink(shrunk[0], NULL, 0, 0, NULL, &shrunk[1]), COVEY_ERROR_STATE, "repeat the call");
    CHECK_OK(covey_comm_close(shrunk[0]));

    start_all(comms, 1, 1, shrunk);
    CHECK_OK(covey_comm_abort(comms[0]));
    CHECK_STATUS(covey_barrier(shrunk[0], NULL), COVEY_ERROR_ABORTED);
    CHECK_OK(covey_comm_close(shrunk[0]));

    covey_config config = COVEY_CONFIG_INIT;
    config.interrupt = interrupt;
    config.interrupt_context = &(int){0};
    CHECK_STATUS(covey_comm_shrink(comms[2], NULL, 0, 0, &config, &shrunk[2]), COVEY_ERROR_INTERRUPTED);

    start_all(comms, 3, 1, shrunk);
    CHECK_OK(check_until_not(shrunk[0], COVEY_IN_PROGRESS));
    for (int rank = 0; rank < 3; rank++) {
        (void)covey_comm_close(comms[rank]);
    }
    int32_t data[2] = {3, 4};
    CHECK_OK(covey_group_begin());
    CHECK_OK(covey_all_reduce(shrunk[0], &data[0], &data[0], 1, COVEY_INT32, COVEY_SUM, NULL));
    CHECK_OK(covey_all_reduce(shrunk[2], &data[1], &data[1], 1, COVEY_INT32, COVEY_SUM, NULL));
    CHECK_OK(covey_group_end(NULL));
    CHECK(data[0] == 7 && data[1] == 7 && roll_of(shrunk[2]) == 13);
    /* Both that are left are on one host. */
    CHECK(covey_comm_host_count(shrunk[0]) == 1 && count_listeners() == 0);
    CHECK_OK(covey_comm_close(shrunk[0]));
    CHECK_OK(covey_comm_close(shrunk[2]));
    CHECK(count_files("/proc/self/fd") == descriptors && count_mappings() == mappings);
}

static covey_comm *keep_without(covey_comm *comm, int count, const int *excluded)
{
    covey_comm *shrunk = NULL;
    CHECK_OK(covey_comm_shrink(comm, excluded, count, COVEY_SHRINK_KEEP, NULL, &shrunk));
    return shrunk;
}

static void shrink_and_keep(covey_comm *comm, void *arrivals)
{
    const int rank = covey_comm_rank(comm);
    covey_comm *shrunk = NULL;
    CHECK_ERROR(covey_comm_shrink(comm, NULL, 0, COVEY_SHRINK_KEEP | COVEY_SHRINK_AGREE, NULL, &shrunk),
                COVEY_ERROR_ARGUMENT, "list the ranks");
    if (rank != 0) { /* which is in the next shrink meanwhile */
        check_members_and_close(keep_without(comm, 1, (int[]){0}), rank, 234);
    }
    check_members_and_close(keep_without(comm, 2, rank < 2 ? (int[]){2, 3} : (int[]){0, 1}), rank, rank < 2 ? 12 : 34);
    check_members(comm, rank, 1234);
    CHECK(!covey_comm_is_busy(NULL));
    check_meet(arrivals, SIZE);
    CHECK_OK(covey_comm_revoke(comm));
    for (int again = 0; again < 2; again++) {
        check_members_and_close(keep_without(comm, 0, NULL), rank, 1234);
    }
    CHECK_OK(covey_comm_shrink(comm, NULL, 0, 0, NULL, &shrunk));
    check_members_and_close(shrunk, rank, 1234);
}

static void keeping_leaves_the_old_one_as_it_was(void)
{
    atomic_int *arrivals = check_shared(sizeof *arrivals);
    check_comms(CHECK_PROCESSES, SIZE, NULL, shrink_and_keep, arrivals);
    munmap(arrivals, sizeof *arrivals);
}

static void tests(void)
{
    CHECK_RUN(keeping_leaves_the_old_one_as_it_was);
    CHECK_RUN(a_list_is_left_out_and_the_ranks_are_mapped);
    CHECK_RUN(a_split_has_the_map_and_shrinks_without_its_parent);
    CHECK_RUN(job_ranks_are_the_launchers);
    CHECK_RUN(a_bad_list_or_a_missing_rank_costs_nothing);
    CHECK_RUN(it_works_after_any_failure);
    CHECK_RUN(revoking_ends_every_wait_and_keeps_windows);
    CHECK_RUN(one_thread_drives_all_ranks_and_can_cancel);
}

int main(void)
{
    check_timeout(120);
    on_one_host_and_several(tests);
    if (covey_tls_load() != COVEY_OK) {
        printf("not run under TLS: %s\n", covey_error_message());
        return 0;
    }
    setenv("COVEY_PRETEND_HOSTS", "2", 1);
    setenv("COVEY_TLS", "on", 1);
    CHECK_RUN(a_list_is_left_out_and_the_ranks_are_mapped);
}
