/* How GPU messages fail: each case has a communicator of its own, split from the test's. */
#include <math.h>

#include "tests/c/collective_gpu_messages_check.h"

#define LARGE ((size_t)1 << 18)
#define SHORT_TIMEOUT 0.3

/* What a call gives, at once if it blocks on the host, or else once its stream has run. */
static covey_status outcome(const rank_state *self, covey_status status)
{
    const covey_status later = covey_comm_synchronize(self->comm);
    finish_stream(self);
    return status != COVEY_OK ? status : later;
}

static covey_status receive_floats(const rank_state *self, size_t bytes, int peer)
{
    return covey_recv(self->comm, self->output, bytes / sizeof(float), COVEY_FLOAT32, peer, 3, &self->options);
}

static void expect_nan(const rank_state *self, size_t bytes)
{
    download(self, self->output, bytes);
    for (size_t i = 0; i < bytes / sizeof(float); i++) {
        CHECK_THAT(isnan(((const float *)self->host)[i]), "element %zu is not NaN", i);
    }
    expect_untouched(self, self->output + bytes, LARGE);
}

static void expect_blame(int rank)
{
    CHECK_EQUAL(covey_error_current()->rank_count, 1);
    CHECK_EQUAL(covey_error_current()->ranks[0], rank);
}

static void sizes_that_differ_are_both_named(rank_state *self)
{
    const covey_status status =
        self->rank == 0 ? send_bytes(self, self->input, LARGE, 1, 3) : receive_floats(self, 40000, 0);
    CHECK_ERROR(outcome(self, status), COVEY_ERROR_MISMATCH,
                "rank 0 sends 262144 bytes, and rank 1 receives 40000 bytes");
    if (self->rank == 1) {
        expect_nan(self, 40000);
    }
}

static void a_receive_times_out_and_its_replays_stay_failed(rank_state *self)
{
    if (self->rank == 0) {
        return;
    }
    self->options.timeout = SHORT_TIMEOUT;
    begin_capture(self);
    CHECK_OK(receive_floats(self, LARGE, 0));
    CUgraphExec graph = end_capture(self);
    for (int round = 0; round < 2; round++) {
        wipe(self, self->output, LARGE);
        CHECK_CUDA(user_cuda.cuGraphLaunch(graph, self->options.stream));
        expect_nan(self, LARGE);
        CHECK_ERROR(covey_comm_check(self->comm), COVEY_ERROR_TIMEOUT, "rank 1's recv of 262144 bytes with tag 3");
        expect_blame(0);
    }
    CHECK_CUDA(user_cuda.cuGraphExecDestroy(graph));
}

static void a_request_times_out(rank_state *self)
{
    if (self->rank == 0) {
        return;
    }
    covey_request *request = NULL;
    self->options.timeout = SHORT_TIMEOUT;
    self->options.request = &request;
    CHECK_OK(receive_floats(self, 400, 0));
    CHECK_ERROR(covey_request_wait(request), COVEY_ERROR_TIMEOUT, "rank 0 did not arrive");
    expect_blame(0);
    covey_request_free(request);
    expect_nan(self, 400);
}

static void a_small_message_outlives_its_sender(rank_state *self)
{
    if (self->rank == 0) {
        fill(self, self->input, 100, 1);
        CHECK_OK(send_bytes(self, self->input, 100, 1, 3));
        CHECK_OK(covey_comm_close(self->comm));
        self->comm = NULL;
    }
    meet_on_host(self->whole);
    if (self->rank == 1) {
        CHECK_OK(receive_bytes(self, self->input, 100, 0, 3));
        expect(self, self->input, 100, 0, 1);
        CHECK_ERROR(outcome(self, receive_floats(self, 400, 0)), COVEY_ERROR_PEER_LOST, "cannot finish: rank 0");
        expect_blame(0);
        expect_nan(self, 400);
    }
}

static void large_sends_to_each_other_name_the_cycle(rank_state *self)
{
    covey_status status = send_bytes(self, self->input, LARGE, self->next, 3);
    status = status != COVEY_OK ? status : receive_floats(self, LARGE, self->previous);
    CHECK_ERROR(outcome(self, status), COVEY_ERROR_DEADLOCK,
                "rank 0 waits to send to rank 1, rank 1 waits to send to rank 0");
    CHECK_CONTAINS(covey_error_current()->message, "group");
}

static void large_tags_out_of_order_name_the_cycle(rank_state *self)
{
    const covey_status status =
        self->rank == 0 ? send_bytes(self, self->input, LARGE, 1, 4) : receive_floats(self, LARGE, 0);
    CHECK_ERROR(outcome(self, status), COVEY_ERROR_DEADLOCK,
                "rank 0 waits to send to rank 1, rank 1 waits to receive from rank 0");
}

/* Both sends wait for longer than a deadlock takes to be found, and then requests on another stream end them. */
static void a_cycle_that_a_request_can_end_is_no_deadlock(rank_state *self)
{
    if (self->place->mode == CHECK_THREADS) {
        return; /* there the send blocks its caller */
    }
    CUstream other = NULL;
    covey_request *request = NULL;
    CHECK_CUDA(covey_cuda.cuStreamCreate(&other, CU_STREAM_NON_BLOCKING));
    covey_options options = self->options;
    options.stream = other;
    options.request = &request;
    fill(self, self->input, LARGE, 2);
    CHECK_OK(send_bytes(self, self->input, LARGE, self->next, 3));
    check_sleep(1.0);
    CHECK_OK(covey_recv(self->comm, self->output, LARGE, COVEY_UINT8, self->previous, 3, &options));
    CHECK_OK(covey_request_wait(request));
    covey_request_free(request);
    expect(self, self->output, LARGE, self->previous, 2);
    CHECK_CUDA(covey_cuda.cuStreamDestroy(other));
}

/* The first replay waits for a message that never comes, so the second must run into it. */
static void replays_that_overlap_are_refused(rank_state *self)
{
    if (self->rank == 0 || self->place->variable != NULL || !self->is_simulated) {
        return; /* a launch that pauses, or a hardware queue, could keep the two apart */
    }
    CUgraphExec graphs[2];
    CUstream streams[2];
    for (int i = 0; i < 2; i++) {
        begin_capture(self);
        CHECK_OK(receive_floats(self, 400, 0));
        graphs[i] = end_capture(self);
        CHECK_CUDA(covey_cuda.cuStreamCreate(&streams[i], CU_STREAM_NON_BLOCKING));
    }
    for (int i = 0; i < 2; i++) {
        CHECK_CUDA(user_cuda.cuGraphLaunch(graphs[i], streams[i]));
    }
    for (int i = 0; i < 2; i++) {
        CHECK_CUDA(covey_cuda.cuStreamSynchronize(streams[i]));
        CHECK_CUDA(covey_cuda.cuStreamDestroy(streams[i]));
        CHECK_CUDA(user_cuda.cuGraphExecDestroy(graphs[i]));
    }
    CHECK_ERROR(covey_comm_check(self->comm), COVEY_ERROR_STATE, "ran at once");
}

/* The sender gives up, and reuses its buffer, before the receiver's replay starts. */
static void a_failed_send_is_not_pulled_later(rank_state *self)
{
    covey_buffer *exposed = NULL;
    CUgraphExec graph = NULL;
    self->options.timeout = SHORT_TIMEOUT;
    if (self->rank == 0) {
        CHECK_OK(covey_buffer_register(self->comm, self->input, LARGE, &exposed));
    } else {
        begin_capture(self);
        CHECK_OK(receive_floats(self, LARGE, 0));
        graph = end_capture(self);
    }
    meet_on_host(self->whole);
    if (self->rank == 0) {
        CHECK_ERROR(outcome(self, send_bytes(self, self->input, LARGE, 1, 3)), COVEY_ERROR_TIMEOUT, "rank 0's send");
        wipe(self, self->input, LARGE);
    }
    meet_on_host(self->whole);
    if (self->rank == 1) {
        CHECK_CUDA(user_cuda.cuGraphLaunch(graph, self->options.stream));
        expect_nan(self, LARGE);
        CHECK_CUDA(user_cuda.cuGraphExecDestroy(graph));
    }
}

static void with_own_communicator(const rank_state *outer, void (*test)(rank_state *))
{
    rank_state self = *outer;
    CHECK_OK(covey_comm_split(outer->comm, 0, self.rank, NULL, &self.comm));
    wipe(&self, self.output, 2 * LARGE);
    /* So that each has its GPU and its kernels, and no link but to itself. */
    CHECK_OK(send_bytes(&self, self.input, 4, self.rank, 0));
    CHECK_OK(receive_bytes(&self, self.input, 4, self.rank, 0));
    finish_stream(&self);
    meet_on_host(outer->comm);
    test(&self);
    meet_on_host(outer->comm);
    if (self.comm != NULL) {
        (void)covey_comm_close(self.comm); /* the test has seen its failure */
    }
    meet_on_host(outer->comm);
}

#define CASE(test) (check_test_name(#test), with_own_communicator(self, test))

static void run(rank_state *self)
{
    CASE(sizes_that_differ_are_both_named);
    CASE(a_receive_times_out_and_its_replays_stay_failed);
    CASE(a_request_times_out);
    CASE(replays_that_overlap_are_refused);
    CASE(a_failed_send_is_not_pulled_later);
    CASE(a_small_message_outlives_its_sender);
    CASE(large_sends_to_each_other_name_the_cycle);
    CASE(large_tags_out_of_order_name_the_cycle);
    CASE(a_cycle_that_a_request_can_end_is_no_deadlock);
}

int main(int argc, char **argv)
{
    static const placement places[] = {
        {"2 processes with a GPU each", CHECK_PROCESSES, 2, false, true, NULL, NULL},
        {"2 processes that yield", CHECK_PROCESSES, 2, true, false, "COVEY_GPU_WAIT", "yield"},
        {"2 processes without peer access", CHECK_PROCESSES, 2, false, false, "COVEY_PEER_ACCESS", "off"},
        {"2 threads on one GPU", CHECK_THREADS, 2, true, true, NULL, NULL},
    };
    check_timeout(240);
    run_placements(places, sizeof places / sizeof *places, argc > 1 ? argv[1] : NULL, run, 2 * LARGE);
}
