#include <sys/stat.h>

#include "bootstrap/courier.h"
#include "bootstrap_check.h"

static covey_settings settings;

typedef struct offered {
    int descriptor;
    covey_ticket ticket;
} offered;

/* Its size tells which one arrived. */
static offered offer(size_t bytes)
{
    offered result;
    CHECK_OK(covey_shared_memory_create("test", bytes, &result.descriptor));
    CHECK_OK(covey_courier_offer(&settings, result.descriptor, &result.ticket));
    return result;
}

static void withdraw(const offered *memory)
{
    covey_courier_withdraw(&memory->ticket);
    covey_descriptor_close(memory->descriptor);
}

static void check_fetches(const covey_ticket *ticket, size_t bytes)
{
    int descriptor;
    struct stat file;
    CHECK_OK(covey_courier_fetch(&settings, ticket, NULL, NULL, &descriptor));
    CHECK(fstat(descriptor, &file) == 0);
    CHECK_EQUAL(file.st_size, bytes);
    covey_descriptor_close(descriptor);
}

static void check_is_gone(const covey_ticket *ticket)
{
    int descriptor;
    CHECK_STATUS(covey_courier_fetch(&settings, ticket, NULL, NULL, &descriptor), COVEY_ERROR_PEER_LOST);
}

typedef struct board {
    pthread_barrier_t barrier;
    covey_ticket tickets[4][2];
} board;

static void exchange(int rank, int size, void *context)
{
    board *shared = context;
    for (size_t round = 1; round <= 5; round++) {
        const offered kept = offer(100 * round + (size_t)rank);
        const offered dropped = offer(1);
        withdraw(&dropped);
        shared->tickets[rank][0] = kept.ticket;
        shared->tickets[rank][1] = dropped.ticket;
        pthread_barrier_wait(&shared->barrier);
        for (int peer = 0; peer < size; peer++) {
            check_fetches(&shared->tickets[peer][0], 100 * round + (size_t)peer);
            check_is_gone(&shared->tickets[peer][1]);
        }
        pthread_barrier_wait(&shared->barrier);
        withdraw(&kept);
    }
}

static void ranks_fetch_what_is_on_offer_and_nothing_else(void)
{
    board *shared = check_shared(sizeof *shared);
    pthread_barrierattr_t attributes;
    pthread_barrierattr_init(&attributes);
    pthread_barrierattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED);
    pthread_barrier_init(&shared->barrier, &attributes, 4);
    const int descriptors = count_entries("/proc/self/fd");
    check_ranks(CHECK_PROCESSES, 4, exchange, shared);

    char directory[] = "/tmp/covey-test-XXXXXX";
    CHECK(mkdtemp(directory) != NULL);
    memcpy(settings.runtime_dir, directory, sizeof directory);
    check_ranks(CHECK_PROCESSES, 4, exchange, shared);
    check_ranks(CHECK_THREADS, 4, exchange, shared);
    CHECK(rmdir(directory) == 0);
    settings.runtime_dir[0] = '\0';
    CHECK_EQUAL(count_entries("/proc/self/fd"), descriptors);
}

static covey_status give_up(void *context)
{
    (void)context;
    return covey_fail(COVEY_ERROR_TIMEOUT, "gave up");
}

static void a_stopped_owner_is_polled_and_a_dead_one_is_lost(void)
{
    covey_ticket *ticket = check_shared(sizeof *ticket);
    const pid_t owner = check_fork();
    if (owner == 0) {
        *ticket = offer(7).ticket;
        raise(SIGSTOP);
        _exit(EXIT_FAILURE);
    }
    CHECK(waitpid(owner, NULL, WUNTRACED) == owner);
    int descriptor;
    CHECK_STATUS(covey_courier_fetch(&settings, ticket, give_up, NULL, &descriptor), COVEY_ERROR_TIMEOUT);
    CHECK(kill(owner, SIGKILL) == 0 && waitpid(owner, NULL, 0) == owner);
    check_is_gone(ticket);
}

static void a_forked_child_cannot_withdraw_its_parents_offer(void)
{
    const offered memory = offer(9);
    const pid_t child = check_fork();
    if (child == 0) {
        covey_courier_withdraw(&memory.ticket);
        check_fetches(&memory.ticket, 9);
        _exit(EXIT_SUCCESS);
    }
    check_exits_cleanly(child);
    check_fetches(&memory.ticket, 9);
    withdraw(&memory);
    check_is_gone(&memory.ticket);
}

int main(void)
{
    check_timeout(60);
    CHECK_RUN(a_stopped_owner_is_polled_and_a_dead_one_is_lost);
    CHECK_RUN(ranks_fetch_what_is_on_offer_and_nothing_else);
    CHECK_RUN(a_forked_child_cannot_withdraw_its_parents_offer);
}
