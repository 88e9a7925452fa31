/* Groups and requests, with one thread that drives every rank. */
#include "comm_check.h"

#define SIZE 3
#define COUNT 100003

static covey_comm *comms[SIZE];
static int32_t data[SIZE][COUNT];

static covey_status sum(int rank, int round, covey_request **request)
{
    covey_options options = COVEY_OPTIONS_INIT;
    options.request = request;
    fill_terms(comms[rank], data[rank], COUNT, round);
    return covey_all_reduce(comms[rank], data[rank], data[rank], COUNT, COVEY_INT32, COVEY_SUM, &options);
}

static void check_all_sums(int round)
{
    for (int rank = 0; rank < SIZE; rank++) {
        check_sums(comms[rank], data[rank], COUNT, round);
    }
}

static void a_group_spans_ranks_and_mixes_messages(void)
{
    int32_t sent[SIZE] = {7, 8, 9};
    int32_t received[SIZE] = {0};
    CHECK_OK(covey_group_begin());
    for (int rank = 0; rank < SIZE; rank++) {
        CHECK_OK(covey_recv(comms[rank], &received[rank], 1, COVEY_INT32, (rank + 1) % SIZE, 5, NULL));
    }
    for (int rank = 0; rank < SIZE; rank++) {
        CHECK_OK(sum(rank, 1, NULL));
        CHECK_OK(covey_send(comms[rank], &sent[rank], 1, COVEY_INT32, (rank + SIZE - 1) % SIZE, 5, NULL));
    }
    CHECK_OK(covey_group_end(NULL));
    check_all_sums(1);
    CHECK(received[0] == 8 && received[1] == 9 && received[2] == 7);
}

static void counts_are_read_when_the_call_is_made(void)
{
    const int32_t pieces[SIZE][2] = {{1, 2}, {0, 0}, {3, 0}};
    int32_t all[SIZE][3] = {{0}};
    uint64_t counts[SIZE] = {2, 0, 1};
    CHECK_OK(covey_group_begin());
    for (int rank = 0; rank < SIZE; rank++) {
        CHECK_OK(covey_all_gather_uneven(comms[rank], pieces[rank], all[rank], counts, COVEY_INT32, NULL));
    }
    memset(counts, 0xff, sizeof counts);
    CHECK_OK(covey_group_end(NULL));
    for (int rank = 0; rank < SIZE; rank++) {
        CHECK(all[rank][0] == 1 && all[rank][1] == 2 && all[rank][2] == 3);
    }
}

static void only_the_outermost_end_runs_and_cancel_drops_one_level(void)
{
    covey_request *request = NULL;
    CHECK_OK(covey_group_begin());
    CHECK_OK(sum(0, 2, NULL));
    CHECK_OK(covey_group_begin());
    CHECK_OK(covey_barrier(comms[1], NULL));
    CHECK_OK(covey_group_cancel());
    CHECK_OK(covey_group_begin());
    CHECK_OK(sum(1, 2, NULL));
    CHECK_ERROR(covey_group_end(&request), COVEY_ERROR_STATE, "outermost");
    CHECK_OK(covey_group_end(NULL));

    covey_comm *child = NULL;
    CHECK_ERROR(sum(2, 2, &request), COVEY_ERROR_STATE, "takes no request");
    CHECK_ERROR(covey_comm_split(comms[0], 0, 0, NULL, &child), COVEY_ERROR_STATE, "group");
    CHECK_OK(sum(2, 2, NULL));
    CHECK_OK(covey_group_end(&request));
    CHECK_OK(covey_request_wait(request));
    covey_request_free(request);
    check_all_sums(2);
    CHECK_ERROR(covey_group_end(NULL), COVEY_ERROR_STATE, "no open group");
    CHECK_ERROR(covey_group_cancel(), COVEY_ERROR_STATE, "no open group");
}

static void an_empty_group_is_done(void)
{
    covey_request *request = NULL;
    CHECK_OK(covey_group_begin());
    CHECK_OK(covey_group_end(&request));
    CHECK_OK(covey_request_test(request));
    covey_request_free(request);
}

static void count_call(void *calls)
{
    atomic_fetch_add((atomic_int *)calls, 1);
}

static void requests_progress_notify_and_may_be_freed_early(void)
{
    static atomic_int calls;
    covey_request *requests[SIZE];
    CHECK_OK(sum(0, 3, &requests[0]));
    CHECK_OK(sum(1, 3, &requests[1]));
    CHECK_OK(covey_request_notify(requests[0], count_call, &calls));
    CHECK_OK(covey_request_notify(requests[1], count_call, &calls));
    covey_request_free(requests[1]);
    CHECK_STATUS(covey_request_test(requests[0]), COVEY_IN_PROGRESS);
    CHECK_EQUAL(calls, 0);

    CHECK_OK(sum(2, 3, &requests[2]));
    while (calls < 2) {
        check_sleep(0.001);
    }
    CHECK_OK(covey_request_test(requests[0]));
    CHECK_OK(covey_request_order(requests[2], NULL));
    check_all_sums(3);
    CHECK_OK(covey_request_notify(requests[2], count_call, &calls));
    CHECK_EQUAL(calls, 3);
    covey_request_free(requests[0]);
    covey_request_free(requests[2]);
}

static void a_failed_communicator_does_not_hold_up_the_rest(void)
{
    covey_comm *other = NULL;
    CHECK_OK(covey_comm_create_all(1, NULL, NULL, &other));
    CHECK_OK(covey_group_begin());
    CHECK_OK(covey_barrier(other, NULL));
    for (int rank = 0; rank < SIZE; rank++) {
        CHECK_OK(sum(rank, 4, NULL));
    }
    CHECK_OK(covey_comm_abort(other));
    CHECK_STATUS(covey_group_end(NULL), COVEY_ERROR_ABORTED);
    check_all_sums(4);
    CHECK_OK(covey_comm_close(other));
}

static void closing_inside_a_group_is_reported_at_its_end(void)
{
    covey_comm *other = NULL;
    CHECK_OK(covey_comm_create_all(1, NULL, NULL, &other));
    CHECK_OK(covey_group_begin());
    CHECK_OK(covey_barrier(other, NULL));
    CHECK_OK(covey_comm_close(other));
    CHECK_ERROR(covey_group_end(NULL), COVEY_ERROR_STATE, "has been closed");
}

static void a_request_outlives_its_communicator(void)
{
    covey_request *request = NULL;
    CHECK_OK(sum(0, 5, &request));
    CHECK_OK(covey_comm_abort(comms[1]));
    CHECK_STATUS(covey_comm_close(comms[0]), COVEY_ERROR_ABORTED);
    CHECK_OK(covey_comm_close(comms[1]));
    CHECK_STATUS(covey_comm_close(comms[2]), COVEY_ERROR_ABORTED);
    CHECK_ERROR(covey_request_wait(request), COVEY_ERROR_ABORTED, "rank 1 aborted");
    check_blames(1);
    covey_request_free(request);
}

int main(void)
{
    check_timeout(60);
    CHECK_OK(covey_comm_create_all(SIZE, NULL, NULL, comms));
    CHECK_RUN(a_group_spans_ranks_and_mixes_messages);
    CHECK_RUN(counts_are_read_when_the_call_is_made);
    CHECK_RUN(only_the_outermost_end_runs_and_cancel_drops_one_level);
    CHECK_RUN(an_empty_group_is_done);
    CHECK_RUN(requests_progress_notify_and_may_be_freed_early);
    CHECK_RUN(a_failed_communicator_does_not_hold_up_the_rest);
    CHECK_RUN(closing_inside_a_group_is_reported_at_its_end);
    CHECK_RUN(a_request_outlives_its_communicator);
}
