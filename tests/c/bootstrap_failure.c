/* A join that cannot succeed fails on every rank that came, and names those at fault. */
#include "bootstrap/wire.h"
#include "bootstrap_check.h"

static covey_unique_id id;

static void run(int processes, check_rank_function function, int parameter)
{
    CHECK_OK(covey_bootstrap_unique_id(&id));
    check_ranks(CHECK_PROCESSES, processes, function, &parameter);
}

/* Speaks for a rank by hand, and returns its connection once rank 0 has admitted it. */
static int arrive(const covey_rendezvous *rendezvous, int version)
{
    covey_hello hello = {.proof = covey_digest_with(covey_rendezvous_place(rendezvous).key, COVEY_WIRE_HELLO_PROOF),
                         .wire_version = COVEY_WIRE_VERSION,
                         .library_version = (uint32_t)version,
                         .rank = rendezvous->rank,
                         .size = rendezvous->size,
                         .shared_bytes = JOIN_BYTES};
    covey_settings settings;
    CHECK_OK(covey_settings_read(&settings));
    covey_settings_agreed(&settings, hello.agreed);
    const int connection = connect_to(rendezvous);
    CHECK(covey_socket_send(connection, &hello, sizeof hello, -1));
    covey_socket_wait(connection, JOIN_PATIENCE);
    return connection;
}

static void claim_twice(int process, int processes, void *context)
{
    (void)processes;
    const int twice = *(int *)context;
    const covey_rendezvous rendezvous = rendezvous_of(&id, process == 2 ? twice : process, 3);
    join_fails(&rendezvous, JOIN_PATIENCE, COVEY_ERROR_MISMATCH, "claimed more than once");
    check_blames_only(twice);
}

static void two_processes_claim_one_rank(void)
{
    run(3, claim_twice, 1);
    run(3, claim_twice, 0);
}

static void miss_rank_2(int rank, int processes, void *context)
{
    const covey_rendezvous rendezvous = rendezvous_of(&id, rank, processes + 1);
    const bool is_impatient = rank == *(int *)context;
    join_fails(&rendezvous, is_impatient ? COVEY_SECOND : COVEY_NEVER, COVEY_ERROR_TIMEOUT,
               "rank 2 of 3 did not arrive");
    check_blames_only(2);
}

static void a_missing_rank_is_named_whoever_runs_out_of_time(void)
{
    run(2, miss_rank_2, 0);
    run(2, miss_rank_2, 1);
    const covey_rendezvous rendezvous = rendezvous_of(&id, 1, 2);
    join_fails(&rendezvous, 50 * COVEY_MILLISECOND, COVEY_ERROR_TIMEOUT, "rank 0 did not arrive");
    check_blames_only(0);
}

static void differ_in_size(int rank, int size, void *context)
{
    (void)context;
    const covey_rendezvous rendezvous = rendezvous_of(&id, rank, rank == 1 ? 2 : size);
    join_fails(&rendezvous, JOIN_PATIENCE, COVEY_ERROR_MISMATCH, "ranks 0, 2 have size 3, rank 1 has size 2");
    check_blames_only(1);
}

static void differ_in_setting(int rank, int size, void *context)
{
    (void)context;
    setenv("COVEY_PEER_ACCESS", rank == 0 ? "0" : "1", 1);
    setenv("COVEY_TIMEOUT", rank == 1 ? "5" : "6", 1);
    const covey_rendezvous rendezvous = rendezvous_of(&id, rank, size);
    if (rank == 3) {
        check_sleep(0.2);
    }
    join_fails(&rendezvous, JOIN_PATIENCE, COVEY_ERROR_MISMATCH,
               "rank 0 has COVEY_PEER_ACCESS=off, ranks 1-3 have COVEY_PEER_ACCESS=on");
    check_blames_only(0);
}

static void differ_in_version(int rank, int size, void *context)
{
    (void)context;
    const covey_rendezvous rendezvous = rendezvous_of(&id, rank, size);
    if (rank == 2) {
        arrive(&rendezvous, 990203);
        return;
    }
    join_fails(&rendezvous, JOIN_PATIENCE, COVEY_ERROR_MISMATCH, "rank 2 has Covey version 99.2.3");
    check_blames_only(2);
}

static void ranks_that_disagree_are_named_with_their_values(void)
{
    run(3, differ_in_size, 0);
    run(4, differ_in_setting, 0);
    run(3, differ_in_version, 0);
}

static void lose_rank_2(int rank, int processes, void *context)
{
    (void)context;
    const covey_rendezvous rendezvous = rendezvous_of(&id, rank, processes + 1);
    if (rank == 2) {
        arrive(&rendezvous, covey_version());
        return;
    }
    join_fails(&rendezvous, COVEY_NEVER, COVEY_ERROR_PEER_LOST, "rank 2 died");
    check_blames_only(2);
}

static pid_t start_rank_0(void)
{
    CHECK_OK(covey_bootstrap_unique_id(&id));
    const covey_rendezvous rendezvous = rendezvous_of(&id, 0, 4);
    const pid_t child = check_fork();
    if (child == 0) {
        join_succeeds(&rendezvous, 0);
    }
    covey_descriptor_close(connect_to(&rendezvous));
    return child;
}

/* Rank 0 admits in order, so once it has admitted rank 2 it has admitted the rank that polls. */
static covey_status kill_rank_0(void *context)
{
    pid_t *child = context;
    if (*child != 0) {
        const covey_rendezvous rendezvous = rendezvous_of(&id, 2, 4);
        const int connection = arrive(&rendezvous, covey_version());
        CHECK(kill(*child, SIGKILL) == 0 && waitpid(*child, NULL, 0) == *child);
        covey_descriptor_close(connection);
        *child = 0;
    }
    return COVEY_OK;
}

static void a_rank_that_dies_is_named(void)
{
    run(3, lose_rank_2, 0);
    pid_t child = start_rank_0();
    const covey_rendezvous rendezvous = rendezvous_of(&id, 1, 4);
    int descriptor;
    CHECK_ERROR(join_polling(&rendezvous, COVEY_NEVER, kill_rank_0, &child, &descriptor), COVEY_ERROR_PEER_LOST,
                "rank 0 died");
    check_blames_only(0);
}

static void a_stopped_rank_0_is_named(void)
{
    const pid_t child = start_rank_0();
    CHECK(kill(child, SIGSTOP) == 0 && waitpid(child, NULL, WUNTRACED) == child);
    const covey_rendezvous rendezvous = rendezvous_of(&id, 1, 4);
    join_fails(&rendezvous, 50 * COVEY_MILLISECOND, COVEY_ERROR_TIMEOUT, "may be stopped");
    check_blames_only(0);
    CHECK(kill(child, SIGKILL) == 0 && waitpid(child, NULL, 0) == child);
}

static covey_status interrupt_later(void *context)
{
    return covey_now() < *(uint64_t *)context ? COVEY_OK : covey_fail(COVEY_ERROR_INTERRUPTED, "interrupted");
}

static void cancel_then_retry(int rank, int processes, void *context)
{
    const int canceller = *(int *)context;
    covey_rendezvous rendezvous = rendezvous_of(&id, rank, processes + 1);
    if (rank == canceller) {
        uint64_t when = covey_deadline(COVEY_SECOND);
        int descriptor;
        CHECK_STATUS(join_polling(&rendezvous, COVEY_NEVER, interrupt_later, &when, &descriptor),
                     COVEY_ERROR_INTERRUPTED);
    } else {
        join_fails(&rendezvous, COVEY_NEVER, COVEY_ERROR_ABORTED, "aborted");
        check_blames_only(canceller);
    }
    rendezvous = rendezvous_of(&id, rank, processes);
    join_succeeds(&rendezvous, 0);
}

static void a_cancelled_join_ends_on_all_and_can_be_retried_at_once(void)
{
    run(2, cancel_then_retry, 0);
    run(2, cancel_then_retry, 1);
}

static void an_id_from_another_host_is_refused_at_once(void)
{
    /* The maker's host follows the magic, the format and the secret; the checksum comes last. */
    id.bytes[48] ^= 1;
    const covey_digest checksum = covey_digest_of(id.bytes, 120);
    memcpy(id.bytes + 120, checksum.bytes, 8);
    const covey_rendezvous rendezvous = rendezvous_of(&id, 1, 2);
    join_fails(&rendezvous, COVEY_NEVER, COVEY_ERROR_UNAVAILABLE, "another host");
}

int main(void)
{
    check_timeout(120);
    unsetenv("COVEY_RUNTIME_DIR");
    const int descriptors = count_entries("/proc/self/fd");
    CHECK_RUN(two_processes_claim_one_rank);
    CHECK_RUN(a_missing_rank_is_named_whoever_runs_out_of_time);
    CHECK_RUN(ranks_that_disagree_are_named_with_their_values);
    CHECK_RUN(a_rank_that_dies_is_named);
    CHECK_RUN(a_stopped_rank_0_is_named);
    CHECK_RUN(a_cancelled_join_ends_on_all_and_can_be_retried_at_once);
    CHECK_RUN(an_id_from_another_host_is_refused_at_once);
    CHECK_EQUAL(count_entries("/proc/self/fd"), descriptors);
}
