/* The frame of the calls for models, through a made-up call of two steps. The real calls test the fused step. */
#include <math.h>

#include "api/model.h"
#include "tests/simulator/check_gpu.h"

enum { COUNT = 1001, RANKS = 3 };

typedef struct arguments {
    float *data;
    uint64_t count;
    bool breaks; /* between the steps */
} arguments;

/* Gives every rank the sum of the last rank's data over all ranks. */
static covey_status body(covey_model_run *run, const void *given)
{
    const arguments *call = given;
    const size_t bytes = call->count * sizeof(float);
    char *all = NULL;
    COVEY_TRY(covey_model_scratch(run, 0, bytes * (size_t)run->size, (void **)&all));
    covey_model_step step = {COVEY_VERB_ALL_GATHER, call->data, all, COVEY_FLOAT32, .count = call->count};
    COVEY_TRY(covey_model_collective(run, &step));
    if (call->breaks) {
        return covey_fail(COVEY_ERROR_ARGUMENT, "the body broke");
    }
    step = (covey_model_step){COVEY_VERB_ALL_REDUCE, all + bytes * (size_t)(run->size - 1), all, COVEY_FLOAT32,
                              .count = call->count};
    COVEY_TRY(covey_model_collective(run, &step));
    return covey_model_copy(run, call->data, all, bytes);
}

static covey_status made_up(covey_comm *comm, arguments given, uint64_t hash, const covey_options *options)
{
    covey_model_entry entry;
    const uint64_t bytes = given.count * sizeof(float);
    COVEY_TRY(covey_model_begin(&entry, comm, COVEY_VERB_RESHARD, options));
    COVEY_TRY(covey_model_buffer(&entry, "data", given.data, bytes, sizeof(float)));
    return covey_model_issue(&entry, &(covey_model_call){.terms = {COVEY_FLOAT32, given.count, .hash = hash},
                                                         .body = body,
                                                         .arguments = &given,
                                                         .argument_bytes = sizeof given,
                                                         .outputs = {{given.data, bytes, COVEY_FLOAT32}}});
}

/* ---- A rank's two arrays, in either kind of memory ---- */

typedef struct rank_state {
    covey_comm *comm;
    int rank, size, device;
    covey_options options;
    float *arrays[2];
} rank_state;

static bool on_gpu;

static rank_state open_rank(covey_comm *comm)
{
    rank_state self = {comm, covey_comm_rank(comm), covey_comm_size(comm), COVEY_DEVICE_HOST,
                       .options = COVEY_OPTIONS_INIT};
    if (on_gpu) {
        self.device = check_gpu_open(self.rank);
        CHECK_OK(covey_stream_create(self.device, &self.options.stream));
    }
    CHECK_OK(covey_memory_allocate(self.device, 2 * sizeof(float) * COUNT, (void **)&self.arrays[0]));
    self.arrays[1] = self.arrays[0] + COUNT;
    return self;
}

static void close_rank(const rank_state *self)
{
    if (on_gpu) {
        CHECK_OK(covey_stream_synchronize(self->device, self->options.stream));
        covey_stream_free(self->device, self->options.stream);
    }
    CHECK_OK(covey_memory_free(self->arrays[0]));
}

static float element(int rank, int position, int round)
{
    return (float)(position * 3 + rank * 101 + round * 17);
}

static void fill(const rank_state *self, int array, int round)
{
    float values[COUNT];
    for (int position = 0; position < COUNT; position++) {
        values[position] = element(self->rank, position, round);
    }
    CHECK_OK(covey_memory_copy(self->device, self->arrays[array], values, sizeof values, &self->options));
}

/* With a factor of NaN it expects NaN. */
static void expect(const rank_state *self, int array, int round, float factor)
{
    float values[COUNT];
    CHECK_OK(covey_memory_copy(self->device, values, self->arrays[array], sizeof values, &self->options));
    for (int position = 0; position < COUNT; position++) {
        const float expected = element(self->size - 1, position, round) * factor;
        CHECK_THAT(isnan(factor) ? isnan(values[position]) : values[position] == expected,
                   "element %d of round %d is %g, not %g", position, round, values[position], expected);
    }
}

static covey_status call_on(const rank_state *self, int array, covey_request **request)
{
    covey_options options = self->options;
    options.request = request;
    return made_up(self->comm, (arguments){self->arrays[array], COUNT, false}, 0, &options);
}

static void finish(covey_request *request)
{
    CHECK_OK(covey_request_wait(request));
    covey_request_free(request);
}

/* ---- Cases ---- */

/* Rank 0 has three requests out and receives, and only then do the others begin. */
static void later_calls_keep_their_order(const rank_state *self)
{
    covey_request *requests[3] = {NULL};
    const bool is_first = self->rank == 0;
    int token = self->rank;
    fill(self, 0, 1);
    fill(self, 1, 2);
    if (!is_first) {
        CHECK_OK(covey_recv(self->comm, &token, 1, COVEY_INT32, 0, 0, NULL));
    }
    covey_options options = self->options;
    options.request = is_first ? &requests[1] : NULL;
    CHECK_OK(call_on(self, 0, is_first ? &requests[0] : NULL));
    CHECK_OK(
        covey_broadcast(self->comm, self->arrays[1], self->arrays[1], COUNT, COVEY_FLOAT32, self->size - 1, &options));
    CHECK_OK(call_on(self, 1, is_first ? &requests[2] : NULL));
    if (is_first) {
        CHECK(covey_comm_is_busy(self->comm));
        CHECK_STATUS(covey_request_test(requests[0]), COVEY_IN_PROGRESS);
        for (int peer = 1; peer < self->size; peer++) {
            CHECK_OK(covey_send(self->comm, &token, 1, COVEY_INT32, peer, 0, NULL));
        }
        CHECK_OK(covey_recv(self->comm, &token, 1, COVEY_INT32, 1, 0, NULL));
    } else if (self->rank == 1) {
        CHECK_OK(covey_send(self->comm, &token, 1, COVEY_INT32, 0, 0, NULL));
    }
    CHECK_OK(covey_barrier(self->comm, NULL));
    CHECK_OK(covey_comm_synchronize(self->comm));
    for (int index = 0; is_first && index < 3; index++) {
        CHECK_OK(covey_request_test(requests[index]));
        finish(requests[index]);
    }
    expect(self, 0, 1, (float)self->size);
    expect(self, 1, 2, (float)self->size);
}

/* The others begin only once rank 0, whose request is out, has signalled them. */
static void signals_go_past_a_request(const rank_state *self)
{
    covey_window *window = NULL;
    covey_request *request = NULL;
    uint64_t value = 1;
    CHECK_OK(covey_window_allocate(self->comm, sizeof value, COVEY_DEVICE_HOST, &window));
    fill(self, 0, 7);
    if (self->rank != 0) {
        CHECK_OK(covey_window_wait(window, 0, 1, NULL));
    }
    CHECK_OK(call_on(self, 0, &request));
    if (self->rank == 0) {
        CHECK_OK(covey_window_read_signal(window, 0, &value));
        CHECK(value == 0);
        for (int peer = 1; peer < self->size; peer++) {
            CHECK_OK(covey_window_signal(window, peer, 0, 1, COVEY_SIGNAL_ADD, NULL));
        }
    }
    finish(request);
    expect(self, 0, 7, (float)self->size);
    CHECK_OK(covey_window_free(window));
}

static void graphs_replay(const rank_state *self)
{
    covey_graph *graph = NULL;
    covey_request *request = NULL;
    CHECK_OK(covey_graph_begin(self->device, self->options.stream));
    CHECK_OK(call_on(self, 0, &request));
    CHECK_OK(call_on(self, 1, NULL));
    CHECK_OK(covey_request_order(request, self->options.stream));
    covey_request_free(request);
    CHECK_OK(covey_graph_end(self->device, self->options.stream, &graph));
    for (int round = 3; round < 7; round += 2) {
        fill(self, 0, round);
        fill(self, 1, round + 1);
        CHECK_OK(covey_graph_launch(graph, self->options.stream));
        expect(self, 0, round, (float)self->size);
        expect(self, 1, round + 1, (float)self->size);
    }
    covey_graph_free(graph);
}

static void refusals_cost_nothing(const rank_state *self)
{
    CHECK_ERROR(made_up(self->comm, (arguments){NULL, 1, false}, 0, NULL), COVEY_ERROR_ARGUMENT, "data is NULL");
    CHECK_OK(covey_group_begin());
    CHECK_ERROR(call_on(self, 0, NULL), COVEY_ERROR_STATE, "reshard cannot be part of a group");
    CHECK_OK(covey_group_end(NULL));
}

static void scratch_is_counted_and_suspended(const rank_state *self)
{
    covey_memory_stats before = COVEY_MEMORY_STATS_INIT, after = COVEY_MEMORY_STATS_INIT;
    fill(self, 0, 0);
    CHECK_OK(covey_all_reduce(self->comm, self->arrays[1], self->arrays[1], COUNT, COVEY_FLOAT32, COVEY_SUM,
                              &self->options));
    CHECK_OK(covey_comm_memory_stats(self->comm, &before));
    CHECK_OK(call_on(self, 0, NULL));
    CHECK_OK(covey_comm_memory_stats(self->comm, &after));
    CHECK_STRING(covey_comm_last_algorithm(self->comm), "composed");
    expect(self, 0, 0, (float)self->size);
    const uint64_t grown = on_gpu ? after.gpu_suspendable - before.gpu_suspendable : after.host - before.host;
    CHECK(grown >= sizeof(float) * COUNT * (size_t)self->size);
    CHECK_OK(covey_comm_suspend(self->comm));
    CHECK_OK(covey_comm_resume(self->comm));
}

static void work(covey_comm *comm, void *context)
{
    (void)context;
    const rank_state self = open_rank(comm);
    refusals_cost_nothing(&self);
    scratch_is_counted_and_suspended(&self);
    later_calls_keep_their_order(&self);
    signals_go_past_a_request(&self);
    if (on_gpu) {
        graphs_replay(&self);
    }
    close_rank(&self);
}

/* The steps of the two sides are alike, so only the call's own signature can tell them apart. */
static void disagree(covey_comm *comm, void *context)
{
    (void)context;
    const rank_state self = open_rank(comm);
    fill(&self, 0, 0);
    covey_status status = made_up(comm, (arguments){self.arrays[0], COUNT, false}, self.rank == 1, &self.options);
    status = status != COVEY_OK ? status : covey_comm_synchronize(comm);
    CHECK_ERROR(status, COVEY_ERROR_MISMATCH, "reshard #1");
    CHECK_CONTAINS(covey_error_message(), "rank 1 passed float32 (");
    CHECK_CONTAINS(covey_error_message(), "all ranks must pass the same");
    if (on_gpu) {
        expect(&self, 0, 0, NAN);
    }
    close_rank(&self);
}

static void break_in_a_request(covey_comm *comm, void *context)
{
    (void)context;
    rank_state self = open_rank(comm);
    covey_request *request = NULL;
    covey_options options = self.options;
    options.request = &request;
    covey_status status = made_up(comm, (arguments){self.arrays[0], COUNT, self.rank == 1}, 0, &options);
    if (request != NULL) {
        status = covey_request_wait(request);
        covey_request_free(request);
    }
    CHECK_ERROR(status, COVEY_ERROR_ARGUMENT, "the body broke");
    CHECK_STATUS(covey_comm_synchronize(comm), COVEY_ERROR_ARGUMENT);
    close_rank(&self);
}

static void in_placement(const char *hosts, check_mode mode)
{
    printf("%s memory, hosts %s\n", on_gpu ? "GPU" : "host", hosts);
    setenv("COVEY_PRETEND_HOSTS", hosts, 1);
    covey_config config = COVEY_CONFIG_INIT;
    config.timeout = 60;
    check_comms(mode, RANKS, &config, work, NULL);
    check_comms(mode, RANKS, &config, disagree, NULL);
    check_comms(mode, RANKS, &config, break_in_a_request, NULL);
}

int main(void)
{
    check_timeout(240);
    in_placement("0,0,0", CHECK_THREADS);
    in_placement("0,1,0", CHECK_THREADS);
    check_gpu_select();
    on_gpu = true;
    in_placement("0,0,0", CHECK_PROCESSES);
    in_placement("0,1,0", CHECK_PROCESSES);
}
