/* Creations and splits that one rank cannot finish. No timeout helps here: all are infinite. */
#include <sys/resource.h>
#include <sys/syscall.h>

#include "comm_check.h"

static covey_config patient = COVEY_CONFIG_INIT;
static _Thread_local bool dies_when_mapping;

/* Covey calls this just after it has mapped a communicator's memory, and before it has written there. */
int madvise(void *memory, size_t bytes, int advice) /* NOLINT(readability-inconsistent-declaration-parameter-name) */
{
    if (dies_when_mapping && advice == MADV_DONTFORK) {
        _exit(EXIT_SUCCESS);
    }
    return (int)syscall(SYS_madvise, memory, bytes, advice);
}

typedef struct plot {
    covey_unique_id id;
    int victim;
} plot;

static void die_before_the_seat(int rank, int size, void *context)
{
    const plot *planned = context;
    covey_comm *comm = NULL;
    dies_when_mapping = rank == planned->victim;
    CHECK_ERROR(covey_comm_create(&planned->id, rank, size, &patient, &comm), COVEY_ERROR_PEER_LOST, "died");
    check_blames(planned->victim);
}

static void a_death_just_after_the_rendezvous_is_named(void)
{
    for (int victim = 0; victim < 3; victim++) {
        plot planned = {.victim = victim};
        CHECK_OK(covey_unique_id_create(&planned.id));
        check_ranks(CHECK_PROCESSES, 3, die_before_the_seat, &planned);
    }
}

static void split_without_descriptors(covey_comm *comm, void *victim)
{
    const bool is_victim = covey_comm_rank(comm) == *(int *)victim;
    struct rlimit limit;
    CHECK_EQUAL(getrlimit(RLIMIT_NOFILE, &limit), 0);
    CHECK_EQUAL(setrlimit(RLIMIT_NOFILE, &(struct rlimit){is_victim ? 0 : limit.rlim_cur, limit.rlim_max}), 0);
    covey_comm *child = NULL;
    const covey_status status = covey_comm_split(comm, 0, 0, NULL, &child);
    CHECK_EQUAL(setrlimit(RLIMIT_NOFILE, &limit), 0);
    CHECK(status > COVEY_IN_PROGRESS && child == NULL);
    if (!is_victim) {
        check_blames(*(int *)victim);
    }
    check_works(comm, 1);
    CHECK_OK(covey_comm_split(comm, 0, 0, NULL, &child));
    check_works(child, 2);
    CHECK_OK(covey_comm_close(child));
}

static void a_split_that_one_rank_gives_up_ends_on_all(void)
{
    for (int victim = 0; victim < 6; victim++) {
        check_comms(CHECK_PROCESSES, 6, &patient, split_without_descriptors, &victim);
    }
}

/* Rank 1 asks for a GPU that does not exist, which fails the creation after the rendezvous. */
static void retry_from_the_environment(int rank, int size, void *port)
{
    setenv("RANK", rank == 0 ? "0" : "1", 1);
    setenv("WORLD_SIZE", "2", 1);
    setenv("MASTER_PORT", port, 1);
    covey_config config = patient;
    config.device = rank == 1 ? 1 << 20 : COVEY_DEVICE_AUTO;
    covey_comm *comm = NULL;
    CHECK(covey_comm_create_from_environment(&config, &comm) > COVEY_IN_PROGRESS);
    check_blames(1);
    if (rank == 1) { /* as if it had been started again */
        const pid_t child = check_fork();
        int status = -1;
        if (child != 0) {
            CHECK(waitpid(child, &status, 0) == child && status == 0);
            return;
        }
    }
    CHECK_OK(covey_comm_create_from_environment(&patient, &comm));
    CHECK_EQUAL(covey_comm_size(comm), size);
    check_works(comm, 1);
    CHECK_OK(covey_comm_close(comm));
    if (rank == 1) {
        _exit(EXIT_SUCCESS);
    }
}

static void a_creation_that_fails_late_does_not_count(void)
{
    char port[16];
    snprintf(port, sizeof port, "%d", (int)getpid());
    check_ranks(CHECK_PROCESSES, 2, retry_from_the_environment, port);
}

int main(void)
{
    check_timeout(20);
    patient.timeout = patient.connect_timeout = INFINITY;
    CHECK_RUN(a_death_just_after_the_rendezvous_is_named);
    CHECK_RUN(a_split_that_one_rank_gives_up_ends_on_all);
    CHECK_RUN(a_creation_that_fails_late_does_not_count);
}
