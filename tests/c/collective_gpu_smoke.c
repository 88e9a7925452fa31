/* All-reduce and all-gather on GPU memory, small and large, in each placement of the ranks. */
#include "tests/simulator/check_gpu.h"

#define LARGE_COUNT 600001 /* several stages of the simulator's staging, and no multiple of a packet */
#define SMALL_CALLS 200

typedef struct placement {
    const char *name;
    check_mode mode;
    int ranks;
    bool share_a_gpu;
    const char *variable, *value; /* a setting of the simulator's, or NULL */
} placement;

typedef struct rank_state {
    covey_comm *comm;
    int rank, size, device;
    covey_options options;
    CUdeviceptr input, output;
    float *host;
} rank_state;

/* Small whole numbers, so that sums are exact. */
static float element(int rank, size_t position, int round)
{
    return (float)((position * 31 + (size_t)rank * 1009 + (size_t)round * 17) % 4093);
}

static void upload(const rank_state *self, size_t count, int round)
{
    for (size_t i = 0; i < count; i++) {
        self->host[i] = element(self->rank, i, round);
    }
    CHECK_CUDA(user_cuda.cuMemcpyHtoDAsync(self->input, self->host, count * sizeof(float), self->options.stream));
}

static void download(const rank_state *self, size_t count)
{
    CHECK_CUDA(covey_cuda.cuStreamSynchronize(self->options.stream));
    CHECK_OK(covey_comm_check(self->comm));
    CHECK_CUDA(user_cuda.cuMemcpyDtoHAsync(self->host, self->output, count * sizeof(float), self->options.stream));
    CHECK_CUDA(covey_cuda.cuStreamSynchronize(self->options.stream));
}

static void all_reduce(const rank_state *self, size_t count, int round)
{
    upload(self, count, round);
    CHECK_OK(covey_all_reduce(self->comm, (void *)self->input, (void *)self->output, count, COVEY_FLOAT32, COVEY_SUM,
                              &self->options));
    download(self, count);
    for (size_t i = 0; i < count; i++) {
        float sum = 0;
        for (int rank = 0; rank < self->size; rank++) {
            sum += element(rank, i, round);
        }
        CHECK_THAT(self->host[i] == sum, "sum %zu of %zu is %g, not %g (%s)", i, count, self->host[i], sum,
                   covey_comm_last_algorithm(self->comm));
    }
}

static void all_gather(const rank_state *self, size_t count, int round)
{
    upload(self, count, round);
    CHECK_OK(
        covey_all_gather(self->comm, (void *)self->input, (void *)self->output, count, COVEY_FLOAT32, &self->options));
    download(self, count * self->size);
    for (size_t i = 0; i < count * self->size; i++) {
        const float expected = element((int)(i / count), i % count, round);
        CHECK_THAT(self->host[i] == expected, "element %zu of %d x %zu is %g, not %g (%s)", i, self->size, count,
                   self->host[i], expected, covey_comm_last_algorithm(self->comm));
    }
}

/* The least that an all-reduce can move is 2(n-1)/n of the buffer. The allowance is for flags and uneven segments. */
static void large_all_reduce_moves_the_least(const rank_state *self)
{
    simulator_counters counters;
    CHECK_CUDA(user_cuda.reset_counters(self->device));
    all_reduce(self, LARGE_COUNT, 99);
    CHECK_CUDA(user_cuda.read_counters(self->device, &counters));
    const double least = 2.0 * (self->size - 1) / self->size * LARGE_COUNT * sizeof(float);
    const double moved = (double)(counters.peer_read + counters.peer_written);
    CHECK_THAT(moved > 0.98 * least && moved < 1.02 * least, "%.0f bytes crossed, and not %.0f", moved, least);
    CHECK_EQUAL(counters.launches, 1);
}

static void run_rank(covey_comm *comm, void *context)
{
    const placement *place = context;
    rank_state self = {comm, covey_comm_rank(comm), covey_comm_size(comm), .options = COVEY_OPTIONS_INIT};
    self.device = check_gpu_open(place->share_a_gpu ? 0 : self.rank);
    const size_t bytes = LARGE_COUNT * sizeof(float);
    CUstream stream = NULL;
    CHECK_CUDA(covey_cuda.cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING));
    self.options.stream = stream;
    CHECK_CUDA(covey_cuda.cuMemAlloc(&self.input, bytes));
    CHECK_CUDA(covey_cuda.cuMemAlloc(&self.output, bytes * self.size));
    CHECK_CUDA(covey_cuda.cuMemHostAlloc((void **)&self.host, bytes * self.size, 0));

    static const size_t counts[] = {1, 33, 4099, LARGE_COUNT, 5, 70001};
    for (int i = 0; i < (int)(sizeof counts / sizeof *counts); i++) {
        all_reduce(&self, counts[i], 2 * i);
        all_gather(&self, counts[i], 2 * i + 1);
    }
    for (int round = 0; round < SMALL_CALLS; round++) {
        (round % 3 ? all_reduce : all_gather)(&self, 1 + round % 40, round);
    }
    if (user_cuda.read_counters && !place->share_a_gpu && !place->variable) {
        large_all_reduce_moves_the_least(&self);
    }

    CHECK_OK(covey_comm_synchronize(comm));
    CHECK_CUDA(covey_cuda.cuMemFreeHost(self.host));
    CHECK_CUDA(covey_cuda.cuMemFree(self.output));
    CHECK_CUDA(covey_cuda.cuMemFree(self.input));
    CHECK_CUDA(covey_cuda.cuStreamDestroy(stream));
}

/* In a process of its own, so that main never initialises CUDA and can go on forking. */
static void run_placement(int rank, int size, void *context)
{
    (void)rank;
    (void)size;
    const placement *place = context;
    covey_config config = COVEY_CONFIG_INIT;
    config.timeout = 60;
    CHECK(!place->variable || setenv(place->variable, place->value, 1) == 0);
    check_comms(place->mode, place->ranks, &config, run_rank, context);
}

/* An argument picks the placements whose names contain it. */
int main(int argc, char **argv)
{
    static placement placements[] = {
        {"2 processes with a GPU each", CHECK_PROCESSES, 2, false, NULL, NULL},
        {"3 processes with a GPU each", CHECK_PROCESSES, 3, false, NULL, NULL},
        {"3 threads with a GPU each", CHECK_THREADS, 3, false, NULL, NULL},
        {"2 processes on one GPU", CHECK_PROCESSES, 2, true, NULL, NULL},
        {"3 processes on one GPU", CHECK_PROCESSES, 3, true, NULL, NULL},
        {"2 threads on one GPU", CHECK_THREADS, 2, true, NULL, NULL},
        {"3 threads on one GPU", CHECK_THREADS, 3, true, NULL, NULL},
        {"3 processes under MPS", CHECK_PROCESSES, 3, true, "SIMULATOR_MPS", "1"},
        {"3 processes without peer access", CHECK_PROCESSES, 3, false, "SIMULATOR_PEER_ACCESS", "0"},
        {"2 threads without peer access", CHECK_THREADS, 2, false, "SIMULATOR_PEER_ACCESS", "0"},
        {"2 processes without virtual memory", CHECK_PROCESSES, 2, false, "SIMULATOR_VMM", "0"},
    };
    check_timeout(240);
    const bool simulated = check_gpu_select();
    int ran = 0;
    for (size_t i = 0; i < sizeof placements / sizeof *placements; i++) {
        if ((simulated || !placements[i].variable) && (argc < 2 || strstr(placements[i].name, argv[1]))) {
            puts(placements[i].name);
            check_ranks(CHECK_PROCESSES, 1, run_placement, &placements[i]);
            ran++;
        }
    }
    CHECK(ran > 0);
}
