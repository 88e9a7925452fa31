/* A rank's death is seen from another pid namespace, where its pid means nothing. */
#include <sched.h>
#include <sys/syscall.h>

#include "comm/comm.h"
#include "comm_check.h"

/* The first process of a namespace ignores its own SIGKILL, so it ends without notice instead. */
static _Noreturn void join_and_vanish(const covey_unique_id *id, const covey_config *config)
{
    covey_comm *comm = NULL;
    CHECK_OK(covey_comm_create(id, 1, 2, config, &comm));
    check_works(comm, 1);
    _exit(EXIT_SUCCESS);
}

static void run_rank(int rank, int size, void *id)
{
    covey_config config = COVEY_CONFIG_INIT;
    config.timeout = INFINITY;
    if (rank == 1) {
        if (unshare(CLONE_NEWPID) != 0 && unshare(CLONE_NEWUSER | CLONE_NEWPID) != 0) {
            check_skip("this user may not make a pid namespace");
        }
        const pid_t child = fork();
        if (child == 0) {
            prctl(PR_SET_PDEATHSIG, SIGKILL);
            join_and_vanish(id, &config);
        }
        int status = -1;
        CHECK(child > 0 && waitpid(child, &status, 0) == child);
        _exit(status == 0 ? EXIT_SUCCESS : EXIT_FAILURE); /* the namespace is dead, so no leak checker can fork */
    }
    covey_comm *comm = NULL;
    CHECK_OK(covey_comm_create(id, rank, size, &config, &comm));
    CHECK_EQUAL(covey_comm_pid_of(comm, 1), 0);
    check_works(comm, 1);
    CHECK_ERROR(covey_barrier(comm, NULL), COVEY_ERROR_PEER_LOST, "rank 1 died");
    CHECK_OK(covey_comm_close(comm));
}

int main(void)
{
    check_timeout(30);
    void *list = NULL;
    size_t bytes = 0;
    if (syscall(SYS_get_robust_list, 0, &list, &bytes) != 0) {
        check_skip("robust futexes are missing");
    }
    covey_unique_id id;
    CHECK_OK(covey_unique_id_create(&id));
    check_ranks(CHECK_PROCESSES, 2, run_rank, &id);
}
