/* Ranks in containers: each has network and pid namespaces of its own. */
#include <sched.h>

#include "bootstrap/courier.h"
#include "bootstrap_check.h"

static covey_unique_id id;
static covey_ticket *tickets;

/* Runs the function at `context` as process 1. */
static void in_container(int rank, int size, void *context)
{
    if (unshare(CLONE_NEWNET | CLONE_NEWPID) != 0 && unshare(CLONE_NEWUSER | CLONE_NEWNET | CLONE_NEWPID) != 0) {
        check_skip("this process may not create namespaces");
    }
    const pid_t child = fork();
    CHECK(child >= 0);
    if (child == 0) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        (*(check_rank_function *)context)(rank, size, NULL);
        _exit(EXIT_SUCCESS);
    }
    check_exits_cleanly(child);
    _exit(EXIT_SUCCESS); /* the leak checker needs a new process, and this namespace can have no more */
}

static void stay_apart(int rank, int size, void *context)
{
    (void)context;
    covey_rendezvous rendezvous = rendezvous_of(&id, rank, size);
    join_fails(&rendezvous, 200 * COVEY_MILLISECOND, COVEY_ERROR_TIMEOUT, "COVEY_RUNTIME_DIR");
    check_blames_only(1 - rank);
}

static void meet(int rank, int size, void *context)
{
    (void)context;
    covey_settings settings;
    CHECK_OK(covey_settings_read(&settings));
    int descriptor;
    CHECK_OK(covey_shared_memory_create("test", 1, &descriptor));
    CHECK_OK(covey_courier_offer(&settings, descriptor, &tickets[rank]));
    covey_rendezvous rendezvous = rendezvous_of(&id, rank, size);
    join_succeeds(&rendezvous, 0);
    CHECK_OK(covey_courier_fetch(&settings, &tickets[(rank + 1) % size], NULL, NULL, &descriptor));
    CHECK_OK(covey_rendezvous_from_address("[::1]:29400", rank, size, &rendezvous));
    join_succeeds(&rendezvous, 1);
    covey_courier_withdraw(&tickets[rank]);
}

static void containers_that_share_nothing_are_told_what_to_share(void)
{
    unsetenv("COVEY_RUNTIME_DIR");
    check_ranks(CHECK_PROCESSES, 2, in_container, &(check_rank_function){stay_apart});
}

static void containers_meet_in_a_shared_directory(void)
{
    char directory[] = "/tmp/covey-test-XXXXXX";
    CHECK(mkdtemp(directory) != NULL);
    setenv("COVEY_RUNTIME_DIR", directory, 1);
    tickets = check_shared(3 * sizeof *tickets);
    check_ranks(CHECK_PROCESSES, 3, in_container, &(check_rank_function){meet});
    CHECK(rmdir(directory) == 0);
}

int main(void)
{
    check_timeout(60);
    CHECK_OK(covey_bootstrap_unique_id(&id));
    CHECK_RUN(containers_that_share_nothing_are_told_what_to_share);
    CHECK_RUN(containers_meet_in_a_shared_directory);
}
