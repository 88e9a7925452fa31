/* What a program that has gone wrong is told, and that cleaning up after it does no further harm. */
#include "comm_check.h"

static void refuse_something(covey_comm *comm)
{
    CHECK_ERROR(covey_broadcast(comm, NULL, NULL, 0, COVEY_INT32, 99, NULL), COVEY_ERROR_ARGUMENT, "root 99");
}

static void clean_up_and_then_report(covey_comm *comm, void *context)
{
    (void)context;
    static int32_t plain[64];
    covey_comm *child = NULL;
    covey_buffer *buffer = NULL;
    covey_window *window = NULL;
    refuse_something(comm);
    CHECK_OK(covey_comm_split(comm, 0, 0, NULL, &child));
    check_works(child, 1);
    CHECK_CONTAINS(covey_error_message(), "root 99");
    CHECK_OK(covey_buffer_register(child, plain, sizeof plain, &buffer)); /* succeeds, unshared */
    CHECK_CONTAINS(covey_error_message(), "root 99");
    CHECK_OK(covey_window_register(child, plain, sizeof plain, &window));
    CHECK_CONTAINS(covey_error_message(), "root 99");
    CHECK_OK(covey_barrier(comm, NULL));
    CHECK_OK(covey_comm_abort(child));
    CHECK_CONTAINS(covey_error_message(), "root 99");
    CHECK_OK(covey_comm_close(child));
    CHECK_CONTAINS(covey_error_message(), "root 99");
}

static void a_call_that_succeeds_keeps_the_last_error(void)
{
    check_comms(CHECK_PROCESSES, 2, NULL, clean_up_and_then_report, NULL);
}

static int close_and_interrupt(void *comm)
{
    if (!*(covey_comm **)comm) {
        return 0;
    }
    CHECK_ERROR(covey_comm_close(*(covey_comm **)comm), COVEY_ERROR_STATE, "callback");
    return 1;
}

static void close_when_done(void *comm)
{
    CHECK_ERROR(covey_comm_close(comm), COVEY_ERROR_STATE, "callback");
}

static void a_callback_cannot_close_the_communicator_under_its_call(void)
{
    covey_comm *comms[2];
    covey_comm *closed_by_callback = NULL;
    covey_config config = COVEY_CONFIG_INIT;
    config.interrupt = close_and_interrupt;
    config.interrupt_context = &closed_by_callback;
    CHECK_OK(covey_comm_create_all(2, NULL, &config, comms));

    covey_request *request = NULL;
    covey_options options = COVEY_OPTIONS_INIT;
    options.request = &request;
    CHECK_OK(covey_barrier(comms[0], &options));
    CHECK_OK(covey_request_notify(request, close_when_done, comms[0]));
    CHECK_OK(covey_barrier(comms[1], NULL));
    CHECK_OK(covey_comm_synchronize(comms[0]));
    covey_request_free(request);

    closed_by_callback = comms[0];
    CHECK_STATUS(covey_barrier(comms[0], NULL), COVEY_ERROR_INTERRUPTED);
    closed_by_callback = NULL;
    CHECK_OK(covey_comm_close(comms[0]));
    CHECK_STATUS(covey_comm_close(comms[1]), COVEY_ERROR_ABORTED);
}

static void disagree_beside_a_message(covey_comm *comm, void *context)
{
    (void)context;
    int32_t data[2] = {0};
    int32_t message = 0;
    const int rank = covey_comm_rank(comm);
    check_sleep(rank == 0 ? 0.15 : 0);
    CHECK_OK(covey_group_begin());
    CHECK_OK(covey_all_reduce(comm, data, data, rank == 0 ? 1 : 2, COVEY_INT32, COVEY_SUM, NULL));
    if (rank == 0) {
        CHECK_OK(covey_recv(comm, &message, 1, COVEY_INT32, 1, 0, NULL));
    }
    CHECK_ERROR(covey_group_end(NULL), COVEY_ERROR_MISMATCH, "disagrees");
}

static void a_mismatch_is_not_taken_for_a_deadlock(void)
{
    check_comms(CHECK_THREADS, 2, NULL, disagree_beside_a_message, NULL);
}

static void one_thread_that_blocks_for_its_own_rank_is_told_so(void)
{
    covey_comm *comms[2];
    covey_window *window = NULL;
    covey_config config = COVEY_CONFIG_INIT;
    config.timeout = 0.1;
    CHECK_OK(covey_comm_create_all(2, NULL, &config, comms));
    CHECK_ERROR(covey_window_allocate(comms[0], 64, COVEY_DEVICE_HOST, &window), COVEY_ERROR_TIMEOUT,
                "a thread for each rank");
    check_blames(1);
    CHECK_OK(covey_comm_close(comms[0]));
    CHECK_STATUS(covey_comm_close(comms[1]), COVEY_ERROR_TIMEOUT);
}

static void share_buffers_in_a_group(covey_comm *comm, void *context)
{
    (void)context;
    const int rank = covey_comm_rank(comm);
    int32_t data[4] = {1 + rank, 2, 3, 4};
    int32_t other[4];
    for (int writes = 0; writes < 2; writes++) {
        CHECK_OK(covey_group_begin());
        CHECK_OK(covey_all_reduce(comm, data, data, 3, COVEY_INT32, COVEY_SUM, NULL));
        CHECK_OK(covey_all_reduce(comm, data + 2, writes ? data + 2 : other, 2, COVEY_INT32, COVEY_SUM, NULL));
        CHECK_ERROR(covey_group_end(NULL), COVEY_ERROR_ARGUMENT, "also uses");
    }
    /* A rank's own piece of an all-gather in place is only read. */
    CHECK_OK(covey_group_begin());
    CHECK_OK(covey_all_gather(comm, data + rank, data, 1, COVEY_INT32, NULL));
    CHECK_OK(covey_all_reduce(comm, data + rank, other, 1, COVEY_INT32, COVEY_SUM, NULL));
    CHECK_OK(covey_group_end(NULL));
    CHECK(data[0] == 1 && data[1] == 2 && data[2] == 3 && other[0] == 3);
}

static void calls_of_a_group_may_not_write_each_others_buffers(void)
{
    check_comms(CHECK_THREADS, 2, NULL, share_buffers_in_a_group, NULL);
}

int main(void)
{
    check_timeout(30);
    CHECK_RUN(a_call_that_succeeds_keeps_the_last_error);
    CHECK_RUN(a_callback_cannot_close_the_communicator_under_its_call);
    CHECK_RUN(a_mismatch_is_not_taken_for_a_deadlock);
    CHECK_RUN(calls_of_a_group_may_not_write_each_others_buffers);
    CHECK_RUN(one_thread_that_blocks_for_its_own_rank_is_told_so);
}
