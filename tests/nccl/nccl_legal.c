/* Programs that NCCL accepts, and that Covey's own interface would refuse, fail or hold up. */
#include <math.h>

#include "check_nccl.h"

enum { COUNT = 67, LARGE = 1501 /* too many floats for a small message */, MOST_RANKS = 3 };

static atomic_int *arrivals;

static float value_of(int rank, int round, int index)
{
    return (float)(rank * 100000 + round * 10000 + index);
}

/* Pinned, so that the host can fill and read it without any call that would wait for a held stream. */
static void *pinned(size_t bytes)
{
    void *memory = NULL;
    CHECK_CUDA(cuda.cuMemHostAlloc(&memory, bytes, CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP));
    return memset(memory, 0, bytes);
}

static float *fill(float *buffer, int rank, int round, int count)
{
    for (int index = 0; index < count; index++) {
        buffer[index] = value_of(rank, round, index);
    }
    return buffer;
}

static float *floats(int rank, int round, int count)
{
    return fill(pinned((size_t)count * sizeof(float)), rank, round, count);
}

static void expect(const void *buffer, int rank, int round, int first, int count)
{
    for (int index = 0; index < count; index++) {
        float value = 0;
        memcpy(&value, (const char *)buffer + (size_t)index * sizeof value, sizeof value);
        CHECK_THAT(value == value_of(rank, round, first + index), "element %d of round %d is %g", index, round, value);
    }
}

/* Of two ranks. */
static void expect_sums(const float *buffer, int round, int count, float factor)
{
    for (int index = 0; index < count; index++) {
        CHECK_THAT(buffer[index] == factor * (value_of(0, round, index) + value_of(1, round, index)),
                   "sum %d of round %d is %g", index, round, buffer[index]);
    }
}

static void finish(const check_nccl *self, cudaStream_t stream)
{
    CHECK_OK(covey_stream_synchronize(self->device, stream));
    ncclResult_t state = ncclInternalError;
    CHECK_NCCL(ncclCommGetAsyncError(self->comm, &state));
    CHECK_NCCL(state);
}

static cudaStream_t new_stream(const check_nccl *self)
{
    void *stream = NULL;
    CHECK_OK(covey_stream_create(self->device, &stream));
    return stream;
}

/* The stream goes on once the host has stored 1 in the gate. */
static void hold(cudaStream_t stream, atomic_uint *gate)
{
    *gate = 0;
    CHECK_CUDA(cuda.cuStreamWaitValue32(stream, (uintptr_t)gate, 1, CU_STREAM_WAIT_VALUE_EQ));
}

static CUgraph end_capture(cudaStream_t stream)
{
    CUgraph graph = NULL;
    CHECK_CUDA(cuda.cuStreamEndCapture(stream, &graph));
    return graph;
}

static CUgraphExec instantiate(CUgraph graph)
{
    CUgraphExec executable = NULL;
    CHECK_CUDA(cuda.cuGraphInstantiateWithFlags(&executable, graph, 0));
    CHECK_CUDA(cuda.cuGraphDestroy(graph));
    return executable;
}

/* ---- Two processes --------------------------------------------------------------------------------------------- */

static void an_empty_collective_needs_no_peer(const check_nccl *self)
{
    float *buffer = floats(self->rank, 0, COUNT);
    if (self->rank == 0) {
        CHECK_NCCL(ncclAllReduce(NULL, NULL, 0, ncclFloat, ncclSum, self->comm, self->stream));
    }
    CHECK_NCCL(ncclAllReduce(buffer, buffer, COUNT, ncclFloat, ncclSum, self->comm, self->stream));
    finish(self, self->stream);
    expect_sums(buffer, 0, COUNT, 1);
}

static void data_that_only_moves_has_any_type_and_address(const check_nccl *self)
{
    const size_t bytes = COUNT * sizeof(float);
    for (size_t offset = 0; offset < 2; offset++) {
        const float *own = floats(self->rank, (int)offset, COUNT);
        char *all = (char *)pinned(2 * bytes + 1) + offset;
        const bool in_bytes = self->rank == 1 && offset == 0;
        CHECK_NCCL(ncclAllGather(own, all, in_bytes ? bytes : COUNT, in_bytes ? ncclInt8 : ncclFloat, self->comm,
                                 self->stream));
        finish(self, self->stream);
        expect(all, 0, (int)offset, 0, COUNT);
        expect(all + bytes, 1, (int)offset, 0, COUNT);
    }
}

static void a_group_sends_to_itself_in_place(const check_nccl *self)
{
    float *parts[2] = {floats(self->rank, 0, LARGE), floats(self->rank, 1, LARGE)};
    float *received = floats(0, 2, LARGE);
    CHECK_NCCL(ncclGroupStart());
    for (int peer = 0; peer < 2; peer++) {
        CHECK_NCCL(ncclSend(parts[peer], LARGE, ncclFloat, peer, self->comm, self->stream));
        CHECK_NCCL(
            ncclRecv(peer == self->rank ? parts[peer] : received, LARGE, ncclFloat, peer, self->comm, self->stream));
    }
    CHECK_NCCL(ncclGroupEnd());
    finish(self, self->stream);
    expect(parts[self->rank], self->rank, self->rank, 0, LARGE);
    expect(received, 1 - self->rank, self->rank, 0, LARGE);
}

static void only_one_rank_groups_its_all_to_alls(const check_nccl *self)
{
    float *inputs[2] = {floats(self->rank, 0, 2 * COUNT), floats(self->rank, 1, 2 * COUNT)};
    float *outputs[2] = {floats(0, 2, 2 * COUNT), floats(0, 2, 2 * COUNT)};
    CHECK_NCCL(self->rank == 0 ? ncclGroupStart() : ncclSuccess);
    for (int round = 0; round < 2; round++) {
        CHECK_NCCL(ncclAlltoAll(inputs[round], outputs[round], COUNT, ncclFloat, self->comm, self->stream));
    }
    CHECK_NCCL(self->rank == 0 ? ncclGroupEnd() : ncclSuccess);
    finish(self, self->stream);
    for (int round = 0; round < 2; round++) {
        expect(outputs[round], 0, round, self->rank * COUNT, COUNT);
        expect(outputs[round] + COUNT, 1, round, self->rank * COUNT, COUNT);
    }
}

/* The first round connects and loads, which waits for the GPU under NCCL too. */
static void a_mixed_group_returns_while_its_streams_are_held(const check_nccl *self)
{
    atomic_uint *gate = pinned(sizeof *gate);
    cudaStream_t other = new_stream(self);
    float *sent = floats(0, 0, 2 * LARGE);
    float *received = floats(0, 0, 2 * LARGE);
    float *sums = floats(0, 0, COUNT);
    for (int round = 1; round < 3; round++) {
        if (round == 2) {
            hold(other, gate);
        }
        CHECK_NCCL(ncclGroupStart());
        for (size_t half = 0; half < 2; half++) {
            CHECK_NCCL(ncclSend(sent + half * LARGE, LARGE, ncclFloat, 1 - self->rank, self->comm, self->stream));
            CHECK_NCCL(ncclRecv(received + half * LARGE, LARGE, ncclFloat, 1 - self->rank, self->comm, other));
        }
        CHECK_NCCL(ncclAllReduce(sums, sums, COUNT, ncclFloat, ncclSum, self->comm, other));
        fill(sent, self->rank, round, 2 * LARGE);
        fill(sums, self->rank, round, COUNT);
        CHECK_NCCL(ncclGroupEnd());
        *gate = 1;
        finish(self, self->stream);
        expect(received, 1 - self->rank, round, 0, 2 * LARGE);
        expect_sums(sums, round, COUNT, 1);
    }
    covey_stream_free(self->device, other);
}

/* Each call reads what the one before wrote, and nothing but the communicator orders their streams. */
static void replays_take_their_turn_among_calls(const check_nccl *self)
{
    atomic_uint *gate = pinned(sizeof *gate);
    cudaStream_t others[2] = {new_stream(self), new_stream(self)};
    float *buffer = floats(self->rank, 1, COUNT);
    float *middle = floats(0, 0, COUNT);
    float *last = floats(0, 0, COUNT);
    CHECK_CUDA(cuda.cuStreamBeginCapture(others[0], CU_STREAM_CAPTURE_MODE_GLOBAL));
    CHECK_NCCL(ncclAllReduce(last, last, COUNT, ncclFloat, ncclSum, self->comm, others[0]));
    CHECK_NCCL(ncclAllReduce(buffer, middle, COUNT, ncclFloat, ncclSum, self->comm, others[0]));
    CUgraphExec graph = instantiate(end_capture(others[0]));

    hold(self->stream, gate);
    CHECK_NCCL(ncclAllReduce(buffer, buffer, COUNT, ncclFloat, ncclSum, self->comm, self->stream));
    CHECK_CUDA(cuda.cuGraphLaunch(graph, others[0]));
    CHECK_NCCL(ncclAllReduce(middle, last, COUNT, ncclFloat, ncclSum, self->comm, others[1]));
    check_sleep(0.02); /* so that a replay which does not wait has time to show it */
    *gate = 1;
    finish(self, others[1]);
    expect_sums(last, 1, COUNT, 4);

    hold(others[0], gate);
    fill(buffer, self->rank, 2, COUNT);
    CHECK_CUDA(cuda.cuGraphLaunch(graph, others[0]));
    CHECK_NCCL(ncclAllReduce(middle, last, COUNT, ncclFloat, ncclSum, self->comm, others[1]));
    check_sleep(0.02);
    *gate = 1;
    finish(self, others[1]);
    expect_sums(last, 2, COUNT, 2);
    CHECK_CUDA(cuda.cuGraphExecDestroy(graph));
    covey_stream_free(self->device, others[0]);
    covey_stream_free(self->device, others[1]);
}

/* Asserts that the graph records one event, right behind what the stream holds now. */
static void expect_one_leaf(cudaStream_t stream)
{
    CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
    CUgraph graph = NULL;
    const CUgraphNode *ends = NULL;
    CUgraphNode nodes[32];
    size_t end_count = 0, count = sizeof nodes / sizeof(CUgraphNode), leaves = 0;
    CHECK_CUDA(cuda.cuStreamGetCaptureInfo(stream, &status, NULL, &graph, &ends, &end_count));
    CHECK_CUDA(cuda.cuGraphGetNodes(graph, nodes, &count));
    for (size_t index = 0; index < count; index++) {
        CUgraphNodeType type = CU_GRAPH_NODE_TYPE_KERNEL;
        CHECK_CUDA(cuda.cuGraphNodeGetType(nodes[index], &type));
        if (type == CU_GRAPH_NODE_TYPE_EVENT_RECORD) {
            CUgraphNode before[2];
            size_t before_count = 2;
            CHECK_CUDA(cuda.cuGraphNodeGetDependencies(nodes[index], before, &before_count));
            CHECK(end_count == 1 && before_count == 1 && before[0] == ends[0]);
            leaves++;
        }
    }
    CHECK(leaves == 1);
}

static void a_graph_records_once_behind_its_last_call(const check_nccl *self)
{
    enum { CALLS = 3 };
    cudaStream_t streams[2] = {new_stream(self), new_stream(self)};
    float *buffers[2] = {floats(self->rank, 0, COUNT), floats(self->rank, 1, COUNT)};
    for (int which = 0; which < 2; which++) {
        CHECK_CUDA(cuda.cuStreamBeginCapture(streams[which], CU_STREAM_CAPTURE_MODE_RELAXED));
    }
    for (int call = 0; call < 2 * CALLS; call++) {
        const int which = call / 2 % 2 == 1 || call == 2 * CALLS - 1; /* 0, 0, 1, 1, 0, 1 */
        CHECK_NCCL(
            ncclAllReduce(buffers[which], buffers[which], COUNT, ncclFloat, ncclSum, self->comm, streams[which]));
        expect_one_leaf(streams[which]);
    }
    CUgraphExec graphs[2] = {instantiate(end_capture(streams[0])), instantiate(end_capture(streams[1]))};
    for (int which = 0; which < 2; which++) {
        CHECK_CUDA(cuda.cuGraphLaunch(graphs[which], streams[which]));
    }
    for (int which = 0; which < 2; which++) {
        finish(self, streams[which]);
        expect_sums(buffers[which], which, COUNT, 1 << (CALLS - 1));
        CHECK_CUDA(cuda.cuGraphExecDestroy(graphs[which]));
        covey_stream_free(self->device, streams[which]);
    }
}

static void swap(const check_nccl *self, const float *sent, float *received, cudaStream_t stream)
{
    CHECK_NCCL(ncclSend(sent, LARGE, ncclFloat, 1 - self->rank, self->comm, stream));
    CHECK_NCCL(ncclRecv(received, LARGE, ncclFloat, 1 - self->rank, self->comm, stream));
}

static void replayed_messages_are_not_overtaken(const check_nccl *self)
{
    atomic_uint *gate = pinned(sizeof *gate);
    cudaStream_t other = new_stream(self);
    const float *sent[2] = {floats(self->rank, 1, LARGE), floats(self->rank, 2, LARGE)};
    float *received[2] = {floats(0, 0, LARGE), floats(0, 0, LARGE)};
    CHECK_CUDA(cuda.cuStreamBeginCapture(other, CU_STREAM_CAPTURE_MODE_GLOBAL));
    CHECK_NCCL(ncclGroupStart());
    swap(self, sent[0], received[0], other);
    CHECK_NCCL(ncclGroupEnd());
    CUgraphExec graph = instantiate(end_capture(other));
    if (self->rank == 0) {
        hold(other, gate);
    }
    CHECK_CUDA(cuda.cuGraphLaunch(graph, other));
    CHECK_NCCL(ncclGroupStart());
    swap(self, sent[1], received[1], self->stream);
    CHECK_NCCL(ncclGroupEnd());
    check_sleep(0.02);
    *gate = 1;
    finish(self, self->stream);
    expect(received[0], 1 - self->rank, 1, 0, LARGE);
    expect(received[1], 1 - self->rank, 2, 0, LARGE);
    CHECK_CUDA(cuda.cuGraphExecDestroy(graph));
    covey_stream_free(self->device, other);
}

static uint32_t bits_of(int rank, int index)
{
    return (uint32_t)(rank * 977 + index + 1) * 0x9e3779b1U;
}

static void integer_averages_wrap(const check_nccl *self)
{
    uint32_t *input = pinned(2 * sizeof *input * COUNT);
    int32_t *outputs = pinned(3 * sizeof *outputs * COUNT);
    for (int index = 0; index < 2 * COUNT; index++) {
        input[index] = bits_of(self->rank, index);
    }
    CHECK_NCCL(ncclAllReduce(input, outputs, COUNT, ncclInt32, ncclAvg, self->comm, self->stream));
    CHECK_NCCL(ncclGroupStart());
    CHECK_NCCL(ncclReduce(input, outputs + COUNT, COUNT, ncclInt32, ncclAvg, 1, self->comm, self->stream));
    CHECK_NCCL(
        ncclReduceScatter(input, outputs + (size_t)2 * COUNT, COUNT, ncclInt32, ncclAvg, self->comm, self->stream));
    CHECK_NCCL(ncclGroupEnd());
    finish(self, self->stream);
    for (int index = 0; index < COUNT; index++) {
        const int own = self->rank * COUNT + index;
        const int32_t average = (int32_t)(bits_of(0, index) + bits_of(1, index)) / 2;
        CHECK_EQUAL(outputs[index], average);
        CHECK_EQUAL(outputs[COUNT + index], self->rank == 1 ? average : 0);
        CHECK_EQUAL(outputs[2 * COUNT + index], (int32_t)(bits_of(0, own) + bits_of(1, own)) / 2);
    }
}

static void two_processes(const check_nccl *self)
{
    an_empty_collective_needs_no_peer(self);
    data_that_only_moves_has_any_type_and_address(self);
    a_group_sends_to_itself_in_place(self);
    only_one_rank_groups_its_all_to_alls(self);
    a_mixed_group_returns_while_its_streams_are_held(self);
    replays_take_their_turn_among_calls(self);
    a_graph_records_once_behind_its_last_call(self);
    replayed_messages_are_not_overtaken(self);
    integer_averages_wrap(self);
}

static void on_one_host(void)
{
    check_nccl_comms(CHECK_PROCESSES, 2, two_processes);
}

static void across_hosts(void)
{
    CHECK(setenv("COVEY_PRETEND_HOSTS", "2", 1) == 0);
    check_nccl_comms(CHECK_PROCESSES, 2, two_processes);
    CHECK(unsetenv("COVEY_PRETEND_HOSTS") == 0);
}

/* ---- One process ----------------------------------------------------------------------------------------------- */

static void pass_along(const check_nccl *self)
{
    float *buffers[3] = {floats(0, 0, LARGE), floats(0, 1, LARGE), floats(0, 2, LARGE)};
    CHECK_NCCL(ncclGroupStart());
    CHECK_NCCL(ncclAllReduce(buffers[0], buffers[1], LARGE, ncclFloat, ncclSum, self->comm, self->stream));
    CHECK_NCCL(ncclAllGather(buffers[1] + 1, buffers[2], LARGE - 1, ncclFloat, self->comm, self->stream));
    CHECK_NCCL(ncclGroupEnd());
    finish(self, self->stream);
    expect(buffers[2], 0, 0, 1, LARGE - 1);
}

static void a_lone_rank_runs_a_group_in_order(void)
{
    check_nccl_comms(CHECK_PROCESSES, 1, pass_along);
}

typedef struct driven {
    check_nccl rank;
    float *sent, *received;
} driven;

static void swap_messages(const driven ranks[2])
{
    CHECK_NCCL(ncclGroupStart());
    for (int rank = 0; rank < 2; rank++) {
        swap(&ranks[rank].rank, ranks[rank].sent, ranks[rank].received, ranks[rank].rank.stream);
    }
    CHECK_NCCL(ncclGroupEnd());
}

static void drive_two_ranks(int process, int processes, void *context)
{
    (void)process, (void)processes, (void)context;
    enum { FIRST, HELD, CAPTURED, ROUNDS };
    driven ranks[2];
    for (int rank = 0; rank < 2; rank++) {
        ranks[rank] = (driven){.rank = check_nccl_open(rank, 2)};
        ranks[rank].sent = floats(0, 0, LARGE);
        ranks[rank].received = floats(0, 0, LARGE);
    }
    ncclComm_t comms[2];
    CHECK_NCCL(ncclCommInitAll(comms, 2, (int[]){ranks[0].rank.device, ranks[1].rank.device}));
    atomic_uint *gate = pinned(sizeof *gate);
    CUgraphExec replays[2] = {NULL, NULL};
    for (int round = FIRST; round < ROUNDS; round++) {
        CUgraph graphs[2] = {NULL, NULL};
        for (int rank = 0; rank < 2; rank++) {
            ranks[rank].rank.comm = comms[rank];
            fill(ranks[rank].sent, rank, round, LARGE);
            if (round == CAPTURED) {
                CHECK_CUDA(cuda.cuStreamBeginCapture(ranks[rank].rank.stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
            }
        }
        /* Messages between ranks in one context block the host; NCCL has no such ranks. */
        if (round == HELD && ranks[0].rank.device != ranks[1].rank.device) {
            hold(ranks[1].rank.stream, gate);
        }
        swap_messages(ranks);
        *gate = 1;
        for (int rank = 0; rank < 2 && round == CAPTURED; rank++) {
            graphs[rank] = end_capture(ranks[rank].rank.stream);
        }
        for (int rank = 0; rank < 2 && round == CAPTURED; rank++) {
            check_gpu_open(rank);
            replays[rank] = instantiate(graphs[rank]);
        }
        for (int rank = 0; rank < 2 && round == CAPTURED; rank++) {
            CHECK_CUDA(cuda.cuGraphLaunch(replays[rank], ranks[rank].rank.stream));
        }
        for (int rank = 0; rank < 2; rank++) {
            finish(&ranks[rank].rank, ranks[rank].rank.stream);
            expect(ranks[rank].received, 1 - rank, round, 0, LARGE);
        }
    }
    for (int rank = 0; rank < 2; rank++) {
        CHECK_NCCL(ncclCommDestroy(comms[rank])); /* while its graph still exists */
        CHECK_CUDA(cuda.cuGraphExecDestroy(replays[rank]));
        covey_stream_free(ranks[rank].rank.device, ranks[rank].rank.stream);
    }
}

static void one_thread_queues_the_messages_of_two_ranks(void)
{
    check_ranks(CHECK_PROCESSES, 1, drive_two_ranks, NULL);
}

/* ---- Ranks that go, and ranks that are wrong ------------------------------------------------------------------- */

static ncclResult_t await_failure(const check_nccl *self)
{
    CHECK_OK(covey_stream_synchronize(self->device, self->stream));
    ncclResult_t state = ncclSuccess;
    while (state == ncclSuccess) {
        CHECK_NCCL(ncclCommGetAsyncError(self->comm, &state));
        check_sleep(0.001);
    }
    return state;
}

static check_nccl join(int rank, int size, void *shared_id)
{
    check_nccl self = check_nccl_open(rank, size);
    CHECK_NCCL(ncclCommInitRank(&self.comm, size, check_nccl_share_id(shared_id, rank), rank));
    return self;
}

static void run_ranks(int size, check_rank_function function)
{
    check_nccl_id *id = check_shared(sizeof *id);
    *arrivals = 0;
    check_ranks(CHECK_PROCESSES, size, function, id);
    munmap(id, sizeof *id);
}

static void outlive_a_rank(int rank, int size, void *id)
{
    const check_nccl self = join(rank, size, id);
    float *buffer = floats(rank, 0, COUNT);
    CHECK_NCCL(ncclBroadcast(buffer, buffer, COUNT, ncclFloat, 0, self.comm, self.stream));
    finish(&self, self.stream);
    check_meet(arrivals, MOST_RANKS);
    if (rank == 2) {
        _exit(EXIT_SUCCESS); /* as a forked worker of Python's multiprocessing ends */
    }
    if (rank == 0) {
        CHECK_NCCL(ncclRecv(buffer, COUNT, ncclFloat, 1, self.comm, self.stream));
    } else {
        check_sleep(1); /* longer than Covey's own interface bears with such a loss */
        finish(&self, self.stream);
        CHECK_NCCL(ncclSend(fill(buffer, 1, 1, COUNT), COUNT, ncclFloat, 0, self.comm, self.stream));
    }
    finish(&self, self.stream);
    expect(buffer, 1, 1, 0, COUNT);

    check_meet(arrivals, MOST_RANKS + 2);
    (void)ncclRecv(buffer, COUNT, ncclFloat, 2, self.comm, self.stream); /* the other may have failed already */
    CHECK_EQUAL(await_failure(&self), ncclRemoteError);
    CHECK_CONTAINS(ncclGetLastError(NULL), "rank 2 died");
    CHECK_NCCL(ncclCommAbort(self.comm));
    covey_stream_free(self.device, self.stream);
}

static void a_rank_that_vanishes_fails_only_calls_that_need_it(void)
{
    run_ranks(MOST_RANKS, outlive_a_rank);
}

static void disagree_on_bytes(int rank, int size, void *id)
{
    const check_nccl self = join(rank, size, id);
    float *all = floats(0, 0, 2 * COUNT);
    const ncclResult_t result =
        ncclAllGather(floats(rank, 0, COUNT), all, COUNT, rank == 0 ? ncclFloat : ncclInt8, self.comm, self.stream);
    CHECK_EQUAL(await_failure(&self), ncclInvalidUsage);
    CHECK_CONTAINS(ncclGetLastError(NULL), "disagrees");
    CHECK(rank != 0 || result != ncclSuccess || isnan(all[2 * COUNT - 1]));
    check_meet(arrivals, 2);
    CHECK_NCCL(ncclCommAbort(self.comm));
    covey_stream_free(self.device, self.stream);
}

static void unequal_bytes_are_still_a_mismatch(void)
{
    run_ranks(2, disagree_on_bytes);
    CHECK(setenv("COVEY_PRETEND_HOSTS", "2", 1) == 0);
    run_ranks(2, disagree_on_bytes);
    CHECK(unsetenv("COVEY_PRETEND_HOSTS") == 0);
}

int main(void)
{
    check_timeout(240);
    check_gpu_select();
    arrivals = check_shared(sizeof *arrivals);
    CHECK_RUN(on_one_host);
    CHECK_RUN(across_hosts);
    CHECK_RUN(a_lone_rank_runs_a_group_in_order);
    CHECK_RUN(one_thread_queues_the_messages_of_two_ranks);
    CHECK_RUN(a_rank_that_vanishes_fails_only_calls_that_need_it);
    CHECK_RUN(unequal_bytes_are_still_a_mismatch);
}
