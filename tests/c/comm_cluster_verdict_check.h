/* A rank whose neighbour on its host has posted the verdict, while its own threads have yet to hear of it. Its kernels
 * may already have filled their output with NaN, so nothing may report success. */
#ifndef COVEY_TESTS_COMM_CLUSTER_VERDICT_CHECK_H
#define COVEY_TESTS_COMM_CLUSTER_VERDICT_CHECK_H

#include "comm/cluster_state.h"
#include "comm_check.h"

enum { SIZE = 3, POSTER = 0, FAR = 1, LATE = 2 };
enum { RUNNING, HELD, RELEASED };

static inline bool hold_monitor(void *context)
{
    atomic_int *state = context;
    atomic_compare_exchange_strong(state, &(int){RUNNING}, HELD);
    while (*state == HELD) {
        check_sleep(0.001);
    }
    return false;
}

static covey_window *windows[SIZE];

static inline void *make_window(void *comm)
{
    covey_window_config config = COVEY_WINDOW_CONFIG_INIT;
    config.bytes = sizeof(int32_t);
    config.device = COVEY_DEVICE_HOST;
    CHECK_OK(covey_window_create(comm, &config, &windows[covey_comm_rank(comm)]));
    return NULL;
}

static inline void check_verdict_is_told_by(covey_status (*ask)(covey_comm *comm))
{
    setenv("COVEY_TRANSPORT", "tcp", 1);
    setenv("COVEY_PRETEND_HOSTS", "0,1,0", 1);
    covey_comm *comms[SIZE];
    CHECK_OK(covey_comm_create_all(SIZE, NULL, NULL, comms));
    pthread_t makers[SIZE];
    for (int rank = 0; rank < SIZE; rank++) {
        CHECK_EQUAL(pthread_create(&makers[rank], NULL, make_window, comms[rank]), 0);
    }
    for (int rank = 0; rank < SIZE; rank++) {
        CHECK_EQUAL(pthread_join(makers[rank], NULL), 0);
    }
    CHECK_OK(ask(comms[LATE]));
    atomic_int monitor = RUNNING;
    CHECK_OK(covey_health_watch(comms[FAR], hold_monitor, &monitor));
    while (monitor != HELD) {
        check_sleep(0.001);
    }
    covey_error verdict;
    covey_health_compose(comms[POSTER], covey_fail(COVEY_ERROR_ABORTED, "planted"), &verdict);
    covey_health_impose(covey_cluster_local(comms[POSTER]), &verdict);

    CHECK_ERROR(ask(comms[LATE]), COVEY_ERROR_ABORTED, "planted");
    monitor = RELEASED;
    for (int rank = 0; rank < SIZE; rank++) {
        CHECK_ERROR(check_until_not(comms[rank], COVEY_OK), COVEY_ERROR_ABORTED, "planted");
    }
    close_all(comms, SIZE);
}

#endif
