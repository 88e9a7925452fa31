/* Calls that need no GPU tell the verdict that a neighbour has posted. */
#include "comm_cluster_verdict_check.h"

static void a_check_tells_it(void)
{
    check_verdict_is_told_by(covey_comm_check);
}

static void synchronizing_tells_it(void)
{
    check_verdict_is_told_by(covey_comm_synchronize);
}

/* It needs nothing of this rank's host. */
static covey_status send_far(covey_comm *comm)
{
    return covey_send(comm, &(int32_t){7}, 1, COVEY_INT32, FAR, 0, NULL);
}

static void the_next_call_tells_it(void)
{
    check_verdict_is_told_by(send_far);
}

static covey_status put_near(covey_comm *comm)
{
    return covey_window_put(windows[covey_comm_rank(comm)], POSTER, 0, &(int32_t){7}, sizeof(int32_t), NULL);
}

static covey_status read_signal(covey_comm *comm)
{
    return covey_window_read_signal(windows[covey_comm_rank(comm)], 0, &(uint64_t){0});
}

static void a_call_on_a_window_tells_it(void)
{
    check_verdict_is_told_by(put_near);
    check_verdict_is_told_by(read_signal);
}

int main(void)
{
    check_timeout(60);
    CHECK_RUN(a_check_tells_it);
    CHECK_RUN(synchronizing_tells_it);
    CHECK_RUN(the_next_call_tells_it);
    CHECK_RUN(a_call_on_a_window_tells_it);
}
