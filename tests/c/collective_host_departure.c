/* Small sends finish before they are received, so either side may be gone by then. */
#include <math.h>

#include "collective_host_check.h"
#include "comm/health.h"

#define WORDS (16 * KIB)
#define MESSAGES 24 /* several times what a channel holds */

static covey_config patient = COVEY_CONFIG_INIT;

static void send_many(covey_comm *comm, int peer)
{
    static uint32_t words[WORDS];
    for (int round = 0; round < MESSAGES; round++) {
        fill_words(words, WORDS, covey_comm_rank(comm), round);
        CHECK_OK(covey_send(comm, words, WORDS, COVEY_UINT32, peer, 0, NULL));
    }
}

static void send_to_the_dead(covey_comm *comm, void *context)
{
    (void)context;
    if (covey_comm_rank(comm) == 1) {
        raise(SIGKILL);
    }
    while (!covey_health_has_closed(comm, 1)) {
        check_sleep(0.005);
    }
    const uint32_t word = 1;
    CHECK_ERROR(covey_send(comm, &word, 1, COVEY_UINT32, 1, 0, NULL), COVEY_ERROR_PEER_LOST, "rank 1 died");
    check_blamed(1U << 1);
}

static void a_small_send_to_a_killed_rank_fails(void)
{
    check_comms_with_death(2, 1, &patient, send_to_the_dead, NULL);
}

static void die_before_receiving(covey_comm *comm, void *has_sent)
{
    if (covey_comm_rank(comm) == 1) {
        while (!atomic_load((atomic_bool *)has_sent)) {
            check_sleep(0.005);
        }
        raise(SIGKILL);
    }
    send_many(comm, 1);
    atomic_store((atomic_bool *)has_sent, true);
    CHECK_ERROR(covey_comm_synchronize(comm), COVEY_ERROR_PEER_LOST, "rank 1 died");
}

static void held_messages_for_a_killed_rank_fail_synchronize(void)
{
    check_comms_with_death(2, 1, &patient, die_before_receiving, check_shared(sizeof(atomic_bool)));
}

static void exit_after_sending(covey_comm *comm, void *has_sent)
{
    if (covey_comm_rank(comm) == 1) {
        send_many(comm, 0);
        atomic_store((atomic_bool *)has_sent, true);
        exit(EXIT_SUCCESS);
    }
    while (!atomic_load((atomic_bool *)has_sent)) {
        check_sleep(0.005);
    }
    check_sleep(0.2);
    static uint32_t words[WORDS];
    for (int round = 0; round < MESSAGES; round++) {
        CHECK_OK(covey_recv(comm, words, WORDS, COVEY_UINT32, 1, 0, NULL));
        check_words(words, WORDS, 1, 0, round);
    }
}

static void exit_hands_over_the_messages_that_were_sent(void)
{
    check_comms(CHECK_PROCESSES, 2, &patient, exit_after_sending, check_shared(sizeof(atomic_bool)));
}

int main(void)
{
    check_timeout(30);
    patient.timeout = INFINITY;
    CHECK_RUN(a_small_send_to_a_killed_rank_fails);
    CHECK_RUN(held_messages_for_a_killed_rank_fail_synchronize);
    CHECK_RUN(exit_hands_over_the_messages_that_were_sent);
}
