/* Send and receive on GPU memory, in each placement of the ranks. */
#include "tests/c/collective_gpu_messages_check.h"

#define BYTES ((size_t)9 << 20) /* more than a mailbox holds */
#define MEDIUM ((size_t)70001)  /* several stripes */
#define GUARD ((size_t)32)

static void shift(const rank_state *self, const char *input, char *output, size_t bytes)
{
    CHECK_OK(covey_group_begin());
    CHECK_OK(send_bytes(self, input, bytes, self->next, -5));
    CHECK_OK(receive_bytes(self, output, bytes, self->previous, -5));
    CHECK_OK(covey_group_end(NULL));
}

static void shift_and_check(const rank_state *self, char *input, char *output, size_t bytes, int round)
{
    fill(self, input, bytes, round);
    wipe(self, output - GUARD, GUARD);
    wipe(self, output + bytes, GUARD);
    shift(self, input, output, bytes);
    expect(self, output, bytes, self->previous, round);
    expect_untouched(self, output - GUARD, GUARD);
    expect_untouched(self, output + bytes, GUARD);
}

static void replays_a_graph_that_was_its_first_use(const rank_state *self)
{
    begin_capture(self);
    shift(self, self->input, self->output, 100);
    shift(self, self->input + 128, self->output + 128, MEDIUM);
    CUgraphExec graph = end_capture(self);
    meet_on_host(self->comm);
    for (int round = 0; round < 3; round++) {
        fill(self, self->input, 100, round);
        fill(self, self->input + 128, MEDIUM, round + 1);
        CHECK_CUDA(user_cuda.cuGraphLaunch(graph, self->options.stream));
        expect(self, self->output, 100, self->previous, round);
        expect(self, self->output + 128, MEDIUM, self->previous, round + 1);
    }
    meet_on_host(self->comm);
    CHECK_CUDA(user_cuda.cuGraphExecDestroy(graph));
}

static void moves_any_size_and_alignment(const rank_state *self)
{
    static const size_t sizes[] = {0, 1, 128, 1001, 4096, 4097, 16385, MEDIUM, 1 << 20};
    for (int i = 0; i < (int)(sizeof sizes / sizeof *sizes); i++) {
        shift_and_check(self, self->input, self->output + GUARD, sizes[i], i);
        shift_and_check(self, self->input + 1 + i % 4, self->output + GUARD + i % 3 * 2, sizes[i] % 100000, i + 50);
    }
    shift_and_check(self, self->input, self->output + GUARD, BYTES - 2 * GUARD - 3, 99);
}

static void works_with_any_number_of_blocks(rank_state *self)
{
    self->options.max_blocks = 1 + 2 * self->rank;
    shift_and_check(self, self->input, self->output + GUARD, 300000, 1);
    self->options.max_blocks = 0;
}

static void uses_a_window_at_either_end(const rank_state *self)
{
    covey_window *window = NULL;
    CHECK_OK(covey_window_allocate(self->comm, 2 * BYTES, self->device, &window));
    char *exposed = covey_window_local(window);
    for (int ends = 1; ends < 4; ends++) {
        const size_t bytes =
            ends == 3 ? MEDIUM : BYTES - 2 * GUARD - 5; /* stripes of several slices, if there are few */
        shift_and_check(self, ends & 1 ? exposed : self->input, (ends & 2 ? exposed + BYTES : self->output) + GUARD,
                        bytes, ends);
    }
    shift_and_check(self, self->input, self->output + GUARD, MEDIUM, 4);
    CHECK_OK(covey_window_free(window));
}

static void small_sends_finish_alone_and_tags_overtake(const rank_state *self)
{
    enum { COUNT = 32, SIZE = 48 };
    for (int round = 0; round < 2; round++) {
        for (int i = 0; i < COUNT; i++) {
            fill(self, self->input, SIZE, round + i);
            CHECK_OK(send_bytes(self, self->input, SIZE, self->next, (int64_t)(i % 4) << 40));
        }
        finish_stream(self);
        meet_on_host(self->comm);
        for (int i = 0; i < COUNT; i++) {
            const int tag = 3 - i / 8;
            CHECK_OK(receive_bytes(self, self->output, SIZE, self->previous, (int64_t)tag << 40));
            expect(self, self->output, SIZE, self->previous, round + i % 8 * 4 + tag);
        }
        meet_on_host(self->comm);
    }
}

static void an_old_message_does_not_block_later_ones(const rank_state *self)
{
    fill(self, self->input, 64, 7);
    CHECK_OK(send_bytes(self, self->input, 64, self->next, 1));
    for (int i = 0; i < 40; i++) {
        shift(self, self->input, self->output, 16);
    }
    CHECK_OK(receive_bytes(self, self->output, 64, self->previous, 1));
    expect(self, self->output, 64, self->previous, 7);
}

/* More than a launch's argument holds and more than a channel has slots, to every rank and this one too. */
static void members_of_a_group_never_wait_for_each_other(const rank_state *self)
{
    enum { COUNT = 40, STRIDE = 20000 };
    const size_t all = (size_t)COUNT * STRIDE;
    fill(self, self->input, all, 3);
    CHECK_OK(covey_group_begin());
    for (int i = 0; i < COUNT * self->size; i++) {
        const size_t at = (size_t)(i % COUNT) * STRIDE;
        CHECK_OK(send_bytes(self, self->input + at, i % COUNT % 8 ? 40 : STRIDE, i / COUNT, i % COUNT));
    }
    for (int i = COUNT * self->size - 1; i >= 0; i--) {
        CHECK_OK(
            receive_bytes(self, self->output + (size_t)i * STRIDE, i % COUNT % 8 ? 40 : STRIDE, i / COUNT, i % COUNT));
    }
    CHECK_OK(covey_group_end(NULL));
    download(self, self->output, all * (size_t)self->size);
    for (int i = 0; i < COUNT * self->size; i++) {
        for (size_t at = 0; at < (i % COUNT % 8 ? 40 : STRIDE); at++) {
            CHECK_EQUAL(self->host[(size_t)i * STRIDE + at], byte_of(i / COUNT, (size_t)(i % COUNT) * STRIDE + at, 3));
        }
    }
}

static covey_request *post(rank_state *self, bool is_send, char *buffer, size_t bytes, int64_t tag)
{
    covey_request *request = NULL;
    self->options.request = &request;
    CHECK_OK(is_send ? send_bytes(self, buffer, bytes, self->next, tag)
                     : receive_bytes(self, buffer, bytes, self->previous, tag));
    self->options.request = NULL;
    return request;
}

static void finish(const rank_state *self, covey_request *request)
{
    CHECK_OK(covey_request_order(request, self->options.stream));
    covey_request_free(request);
}

static void requests_progress_independently(rank_state *self)
{
    enum { COUNT = 36 };
    covey_request *requests[2 * COUNT];
    fill(self, self->input, COUNT * MEDIUM, 5);
    for (int i = 0; i < 2 * COUNT; i++) {
        requests[i] = post(self, i < COUNT, (i < COUNT ? self->input : self->output) + i % COUNT * MEDIUM, MEDIUM, 0);
    }
    for (int i = 2 * COUNT - 1; i >= 0; i--) {
        finish(self, requests[i]);
    }
    expect(self, self->output, COUNT * MEDIUM, self->previous, 5);
}

static void requests_keep_order_with_other_calls(rank_state *self)
{
    fill(self, self->input, 3 * MEDIUM, 6);
    covey_request *send = post(self, true, self->input, MEDIUM, 0);
    CHECK_OK(receive_bytes(self, self->output, MEDIUM, self->previous, 0));
    covey_request *receive = post(self, false, self->output + MEDIUM, MEDIUM, 0);
    CHECK_OK(covey_group_begin());
    CHECK_OK(receive_bytes(self, self->output + 2 * MEDIUM, MEDIUM, self->previous, 0));
    CHECK_OK(send_bytes(self, self->input + MEDIUM, MEDIUM, self->next, 0));
    CHECK_OK(send_bytes(self, self->input + 2 * MEDIUM, MEDIUM, self->next, 0));
    CHECK_OK(covey_group_end(NULL));
    finish(self, send);
    finish(self, receive);
    expect(self, self->output, 3 * MEDIUM, self->previous, 6);
}

/* Where ranks take turns the group's stream has paused by then, and only this rank's own request can wake it. */
static void a_request_meets_a_waiting_send_to_its_own_rank(const rank_state *self)
{
    if (self->place->mode == CHECK_THREADS) {
        return; /* there the group may block its caller */
    }
    covey_request *request = NULL;
    covey_options options = self->options;
    options.request = &request;
    CHECK_CUDA(covey_cuda.cuStreamCreate((CUstream *)&options.stream, CU_STREAM_NON_BLOCKING));
    fill(self, self->input, MEDIUM, 9);
    CHECK_OK(send_bytes(self, self->input, 16, self->next, 0));
    finish_stream(self);
    meet_on_host(self->comm);
    CHECK_OK(covey_group_begin());
    CHECK_OK(send_bytes(self, self->input, MEDIUM, self->rank, 0));
    CHECK_OK(receive_bytes(self, self->output + MEDIUM, 16, self->previous, 0));
    CHECK_OK(covey_group_end(NULL));
    check_sleep(0.2);
    CHECK_OK(covey_recv(self->comm, self->output, MEDIUM, COVEY_UINT8, self->rank, 0, &options));
    CHECK_OK(covey_request_wait(request));
    covey_request_free(request);
    expect(self, self->output, MEDIUM, self->rank, 9);
    meet_on_host(self->comm);
    CHECK_CUDA(covey_cuda.cuStreamDestroy(options.stream));
}

static void captured_requests_run_side_by_side(rank_state *self)
{
    begin_capture(self);
    covey_request *send = post(self, true, self->input, MEDIUM, 0);
    covey_request *receive = post(self, false, self->output, MEDIUM, 0);
    finish(self, send);
    finish(self, receive);
    CUgraphExec graph = end_capture(self);
    meet_on_host(self->comm);
    for (int round = 0; round < 2; round++) {
        fill(self, self->input, MEDIUM, round);
        CHECK_CUDA(user_cuda.cuGraphLaunch(graph, self->options.stream));
        expect(self, self->output, MEDIUM, self->previous, round);
    }
    meet_on_host(self->comm);
    CHECK_CUDA(user_cuda.cuGraphExecDestroy(graph));
}

/* Each link may have a captured request that waits, and one that is kept off the GPU could hold up all the others. */
static void captured_requests_on_all_links_fit_the_gpu(rank_state *self)
{
    enum { RESIDENT_BLOCKS = 16 }; /* on the simulator */
    simulator_counters counters;
    finish_stream(self);
    CHECK_CUDA(user_cuda.reset_counters(self->device));
    self->options.max_blocks = RESIDENT_BLOCKS;
    captured_requests_run_side_by_side(self);
    self->options.max_blocks = 0;
    CHECK_CUDA(user_cuda.read_counters(self->device, &counters));
    CHECK(counters.largest_grid != 0 && counters.largest_grid * 2 * (uint64_t)self->size <= RESIDENT_BLOCKS);
}

/* A link goes from the short cut to the sweeps and to the progress thread, and its two ends differ in each round. */
static void each_end_may_call_replay_or_request(rank_state *self)
{
    enum { SIZE = 200 };
    if (self->place->mode == CHECK_THREADS && self->place->shares_a_gpu && !self->is_simulated) {
        return; /* a replay that waits could share a hardware queue with its peer's progress thread */
    }
    begin_capture(self);
    shift(self, self->input, self->output, SIZE);
    CUgraphExec graph = end_capture(self);
    meet_on_host(self->comm);
    for (int round = 0; round < 6; round++) {
        fill(self, self->input, SIZE, round);
        check_sleep(round % 2 == self->rank ? 0.01 : 0);
        const int way = (round + self->rank) % 3;
        if (way == 0) {
            shift(self, self->input, self->output, SIZE);
        } else if (way == 1) {
            CHECK_CUDA(user_cuda.cuGraphLaunch(graph, self->options.stream));
        } else {
            covey_request *send = post(self, true, self->input, SIZE, -5);
            finish(self, post(self, false, self->output, SIZE, -5));
            finish(self, send);
        }
        expect(self, self->output, SIZE, self->previous, round);
    }
    meet_on_host(self->comm);
    CHECK_CUDA(user_cuda.cuGraphExecDestroy(graph));
}

static void calls_on_different_streams_keep_their_order(rank_state *self)
{
    rank_state other = *self;
    CHECK_CUDA(covey_cuda.cuStreamCreate((CUstream *)&other.options.stream, CU_STREAM_NON_BLOCKING));
    fill(self, self->input, 6 * MEDIUM, 8);
    for (int i = 0; i < 6; i++) {
        shift(i % 2 ? self : &other, self->input + i * MEDIUM, self->output + i * MEDIUM, MEDIUM);
    }
    expect(self, self->output, 6 * MEDIUM, self->previous, 8);
    CHECK_CUDA(covey_cuda.cuStreamDestroy(other.options.stream));
}

static void works_in_the_small_mailboxes_of_a_split_that_shares(const rank_state *self)
{
    covey_config config = COVEY_CONFIG_INIT;
    config.flags = COVEY_CONFIG_SHARE;
    rank_state child = *self;
    CHECK_OK(covey_comm_split(self->comm, 0, self->rank, &config, &child.comm));
    shift_and_check(&child, self->input, self->output + GUARD, 1000, 1);
    shift_and_check(&child, self->input, self->output + GUARD, 1000001, 2);
    meet_on_host(self->comm);
    CHECK_OK(covey_comm_close(child.comm));
    meet_on_host(self->comm);
}

/* The ends and the 4 GiB mark carry data. The simulator would take minutes. */
static void moves_more_than_4_gib(const rank_state *self)
{
    const size_t bytes = ((size_t)4 << 30) + 3 * MEDIUM;
    const size_t marks[] = {0, ((size_t)4 << 30) - 1000, bytes - MEDIUM};
    const size_t gap = (size_t)5 << 30;
    CUdeviceptr memory = 0;
    if (self->is_simulated || covey_cuda.cuMemAlloc(&memory, gap + bytes) != CUDA_SUCCESS) {
        puts("  a message over 4 GiB is skipped: it needs a real GPU with 10 GiB free");
        return;
    }
    char *input = (char *)memory;
    for (int i = 0; i < 3; i++) {
        fill(self, input + marks[i], MEDIUM, i);
    }
    shift(self, input, input + gap, bytes);
    for (int i = 0; i < 3; i++) {
        expect(self, input + gap + marks[i], MEDIUM, self->rank, i);
    }
    CHECK_CUDA(covey_cuda.cuMemFree(memory));
}

static void a_message_crosses_once_in_one_launch(const rank_state *self)
{
    simulator_counters counters;
    CHECK_CUDA(user_cuda.reset_counters(self->device));
    shift(self, self->input, self->output, 1 << 20);
    finish_stream(self);
    CHECK_CUDA(user_cuda.read_counters(self->device, &counters));
    const uint64_t crossed = counters.peer_read + counters.peer_written;
    CHECK_THAT(crossed >= 1 << 20 && crossed < 1.01 * (1 << 20), "%llu bytes crossed", (unsigned long long)crossed);
    CHECK_EQUAL(counters.launches, 1);
}

static void run(rank_state *self)
{
    STEP(replays_a_graph_that_was_its_first_use, self);
    STEP(moves_any_size_and_alignment, self);
    STEP(works_with_any_number_of_blocks, self);
    STEP(uses_a_window_at_either_end, self);
    STEP(small_sends_finish_alone_and_tags_overtake, self);
    STEP(an_old_message_does_not_block_later_ones, self);
    STEP(members_of_a_group_never_wait_for_each_other, self);
    STEP(requests_progress_independently, self);
    STEP(requests_keep_order_with_other_calls, self);
    STEP(a_request_meets_a_waiting_send_to_its_own_rank, self);
    STEP(captured_requests_run_side_by_side, self);
    STEP(each_end_may_call_replay_or_request, self);
    STEP(calls_on_different_streams_keep_their_order, self);
    STEP(works_in_the_small_mailboxes_of_a_split_that_shares, self);
    if (self->size == 1) {
        STEP(moves_more_than_4_gib, self);
    }
    CHECK_OK(covey_comm_synchronize(self->comm));
    if (self->is_simulated && !self->place->shares_a_gpu && !self->place->variable) {
        a_message_crosses_once_in_one_launch(self);
        captured_requests_on_all_links_fit_the_gpu(self);
    }
}

int main(int argc, char **argv)
{
    static const placement places[] = {
        {"3 processes with a GPU each", CHECK_PROCESSES, 3, false, true, NULL, NULL},
        {"3 processes on 2 GPUs", CHECK_PROCESSES, 3, false, false, "SIMULATOR_GPUS", "2"},
        {"2 processes that yield", CHECK_PROCESSES, 2, true, false, "COVEY_GPU_WAIT", "yield"},
        {"2 processes that spin", CHECK_PROCESSES, 2, true, true, "COVEY_GPU_WAIT", "spin"},
        {"2 processes under MPS", CHECK_PROCESSES, 2, true, false, "SIMULATOR_MPS", "1"},
        {"2 processes without peer access", CHECK_PROCESSES, 2, false, true, "COVEY_PEER_ACCESS", "off"},
        {"2 threads on one GPU", CHECK_THREADS, 2, true, true, NULL, NULL},
        {"2 threads whose counters wrap", CHECK_THREADS, 2, false, false, "COVEY_FIRST_SEQUENCE", "4294967290"},
        {"1 rank whose flags wrap", CHECK_THREADS, 1, true, true, "COVEY_FIRST_SEQUENCE", "2147483640"},
    };
    check_timeout(300);
    run_placements(places, sizeof places / sizeof *places, argc > 1 ? argv[1] : NULL, run, BYTES);
}
