/* What the tests of GPU messages share: placements, and buffers with known contents. */
#ifndef COVEY_TESTS_COLLECTIVE_GPU_MESSAGES_CHECK_H
#define COVEY_TESTS_COLLECTIVE_GPU_MESSAGES_CHECK_H

#include "tests/simulator/check_gpu.h"

#define UNTOUCHED 0xee

typedef struct placement {
    const char *name;
    check_mode mode;
    int ranks;
    bool shares_a_gpu;
    bool is_for_real_gpus;        /* each process takes a second to start there, so only some are */
    const char *variable, *value; /* a setting, or NULL */
} placement;

typedef struct rank_state {
    const placement *place;
    covey_comm *comm, *whole; /* a test may replace the first by a split */
    int rank, size, device, next, previous;
    bool is_simulated;
    covey_options options;
    char *input, *output; /* on the GPU */
    unsigned char *host;
} rank_state;

typedef struct placed_test {
    const placement *place;
    void (*run)(rank_state *self);
    size_t bytes;
} placed_test;

static inline unsigned char byte_of(int rank, size_t position, int round)
{
    return (
        unsigned char)((position * 7 + (position >> 8) * 13 + (position >> 16) + (size_t)(rank * 101 + round * 29)) %
                       223);
}

static inline void finish_stream(const rank_state *self)
{
    CHECK_CUDA(covey_cuda.cuStreamSynchronize(self->options.stream));
}

static inline void upload(const rank_state *self, void *to, size_t bytes)
{
    CHECK_CUDA(user_cuda.cuMemcpyHtoDAsync((CUdeviceptr)to, self->host, bytes, self->options.stream));
    finish_stream(self);
}

static inline void download(const rank_state *self, const void *from, size_t bytes)
{
    CHECK_CUDA(user_cuda.cuMemcpyDtoHAsync(self->host, (CUdeviceptr)from, bytes, self->options.stream));
    finish_stream(self);
}

static inline void fill(const rank_state *self, void *to, size_t bytes, int round)
{
    for (size_t i = 0; i < bytes; i++) {
        self->host[i] = byte_of(self->rank, i, round);
    }
    upload(self, to, bytes);
}

static inline void wipe(const rank_state *self, void *to, size_t bytes)
{
    memset(self->host, UNTOUCHED, bytes);
    upload(self, to, bytes);
}

static inline void expect(const rank_state *self, const void *from, size_t bytes, int sender, int round)
{
    download(self, from, bytes);
    CHECK_OK(covey_comm_check(self->comm));
    for (size_t i = 0; i < bytes; i++) {
        CHECK_THAT(self->host[i] == byte_of(sender, i, round), "byte %zu of %zu from rank %d is wrong in round %d (%s)",
                   i, bytes, sender, round, covey_comm_last_algorithm(self->comm));
    }
}

static inline void expect_untouched(const rank_state *self, const void *from, size_t bytes)
{
    download(self, from, bytes);
    for (size_t i = 0; i < bytes; i++) {
        CHECK_EQUAL(self->host[i], UNTOUCHED);
    }
}

static inline covey_status send_bytes(const rank_state *self, const void *from, size_t bytes, int peer, int64_t tag)
{
    return covey_send(self->comm, from, bytes, COVEY_UINT8, peer, tag, &self->options);
}

static inline covey_status receive_bytes(const rank_state *self, void *to, size_t bytes, int peer, int64_t tag)
{
    return covey_recv(self->comm, to, bytes, COVEY_UINT8, peer, tag, &self->options);
}

static inline void begin_capture(const rank_state *self)
{
    CHECK_CUDA(user_cuda.cuStreamBeginCapture(self->options.stream, CU_STREAM_CAPTURE_MODE_THREAD_LOCAL));
}

static inline CUgraphExec end_capture(const rank_state *self)
{
    CUgraph graph = NULL;
    CUgraphExec runnable = NULL;
    CHECK_CUDA(user_cuda.cuStreamEndCapture(self->options.stream, &graph));
    CHECK_CUDA(user_cuda.cuGraphInstantiateWithFlags(&runnable, graph, 0));
    CHECK_CUDA(user_cuda.cuGraphDestroy(graph));
    return runnable;
}

static inline void meet_on_host(covey_comm *comm)
{
    covey_options options = COVEY_OPTIONS_INIT;
    options.memory = COVEY_MEMORY_HOST;
    CHECK_OK(covey_barrier(comm, &options));
}

static inline void run_rank(covey_comm *comm, void *context)
{
    const placed_test *test = context;
    rank_state self = {
        test->place, comm, comm, covey_comm_rank(comm), covey_comm_size(comm), .options = COVEY_OPTIONS_INIT};
    self.next = (self.rank + 1) % self.size;
    self.previous = (self.rank + self.size - 1) % self.size;
    self.device = check_gpu_open(test->place->shares_a_gpu ? 0 : self.rank);
    self.is_simulated = user_cuda.read_counters != NULL;
    CUstream stream = NULL;
    CUdeviceptr memory = 0;
    CHECK_CUDA(covey_cuda.cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING));
    CHECK_CUDA(covey_cuda.cuMemAlloc(&memory, 2 * test->bytes));
    CHECK_CUDA(covey_cuda.cuMemHostAlloc((void **)&self.host, test->bytes, 0));
    self.options.stream = stream;
    self.input = (char *)memory;
    self.output = self.input + test->bytes;

    test->run(&self);

    meet_on_host(comm);
    CHECK_CUDA(covey_cuda.cuMemFreeHost(self.host));
    CHECK_CUDA(covey_cuda.cuMemFree(memory));
    CHECK_CUDA(covey_cuda.cuStreamDestroy(stream));
}

/* In a process of its own, so that main never initialises CUDA and can go on forking. */
static inline void run_placement(int rank, int size, void *context)
{
    (void)rank;
    (void)size;
    const placement *place = ((const placed_test *)context)->place;
    covey_config config = COVEY_CONFIG_INIT;
    config.timeout = 60;
    CHECK(!place->variable || setenv(place->variable, place->value, 1) == 0);
    check_comms(place->mode, place->ranks, &config, run_rank, context);
}

/* A program's argument picks the placements whose names contain it. Each buffer has `bytes`. */
static inline void run_placements(const placement *places, size_t count, const char *filter, void (*run)(rank_state *),
                                  size_t bytes)
{
    const bool simulated = check_gpu_select();
    int ran = 0;
    for (size_t i = 0; i < count; i++) {
        if (filter ? strstr(places[i].name, filter) != NULL : simulated || places[i].is_for_real_gpus) {
            puts(places[i].name);
            check_ranks(CHECK_PROCESSES, 1, run_placement, &(placed_test){&places[i], run, bytes});
            ran++;
        }
    }
    CHECK(ran > 0);
}

#define STEP(test, ...) (check_test_name(#test), test(__VA_ARGS__))

static inline void check_test_name(const char *name)
{
    if (check_rank_ == 0 && getenv("CHECK_VERBOSE")) {
        printf("  %.2f %s\n", check_now(), name);
        fflush(stdout);
    }
}

#endif
