/* Custom ops on every path of the GPU engine. */
#include <math.h>

#include "tests/c/collective_gpu_messages_check.h"

#define MOST_RANKS 5
#define LONGEST 13001 /* elements for each rank; as float32 on the most ranks, two chunks of the spare staging */
#define GUARD 64
#define REGION ((size_t)MOST_RANKS * LONGEST * 16 + 4 * GUARD - (size_t)MOST_RANKS * LONGEST * 16 % GUARD)

static const size_t lengths[] = {1, 37, 1024, LONGEST};

/* It depends on the order of ranks, has a struct of 16 bytes, and takes names that the kernels use too. */
static const covey_op_config chain = {
    .size = sizeof(covey_op_config),
    .element_type = COVEY_TYPE_NONE,
    .input_type = COVEY_TYPE_NONE,
    .output_type = COVEY_TYPE_NONE,
    .combine = "#define WARP 3\n"
               "struct Packet { uint64_t low, high; };\n"
               "Packet combine(const Packet &a, Packet b) { return {a.low * WARP + b.low, a.high - b.high}; }"};

/* Each function counts its runs for each index. */
static const covey_op_config counted = {.size = sizeof(covey_op_config),
                                        .element_type = COVEY_TYPE_NONE,
                                        .input_type = COVEY_INT16,
                                        .output_type = COVEY_FLOAT64,
                                        .prologue = "runs[i]++, x * scale + i % 5",
                                        .epilogue = "double epilogue(float x, size_t i, unsigned *, float scale, "
                                                    "unsigned *late) { late[i]++; return x + scale * (i % 3); }",
                                        .parameters = "unsigned *runs, float scale, unsigned *late"};

static const covey_op_config narrowed = {.size = sizeof(covey_op_config),
                                         .base = COVEY_MAX,
                                         .element_type = COVEY_TYPE_NONE,
                                         .input_type = COVEY_TYPE_NONE,
                                         .output_type = COVEY_BFLOAT16,
                                         .epilogue = "x + i % 3"};

/* One call. A reduce-scatter's last rank gets nothing if it is uneven. */
typedef struct shape {
    bool scatters, uneven;
    size_t count, shift; /* both buffers start `shift` elements past an aligned address */
    uint64_t counts[MOST_RANKS];
    size_t inputs, outputs, first; /* `first` is the index in the inputs of this rank's first output */
    int round;
} shape;

static shape shape_of(const rank_state *self, int round)
{
    shape made = {
        .scatters = round % 3 != 0, .uneven = round % 3 == 2, .count = lengths[round / 3 % 4], .round = round};
    made.shift = round / 12 % 2;
    for (int rank = 0; rank < self->size; rank++) {
        made.counts[rank] = !made.uneven ? made.count : rank > 0 && rank == self->size - 1 ? 0 : made.count - rank % 2;
        made.first += made.scatters && rank < self->rank ? made.counts[rank] : 0;
        made.inputs += made.scatters || rank == 0 ? made.counts[rank] : 0;
    }
    made.outputs = made.counts[self->rank];
    return made;
}

#define ROUNDS 24

static covey_status run_shape(const rank_state *self, const shape *call, const void *input, void *output,
                              covey_type type, covey_op op)
{
    if (call->uneven) {
        return covey_reduce_scatter_uneven(self->comm, input, output, call->counts, type, op, &self->options);
    }
    return (call->scatters ? covey_reduce_scatter : covey_all_reduce)(self->comm, input, output, call->count, type, op,
                                                                      &self->options);
}

static char *wiped_output(const rank_state *self, const shape *call, size_t element)
{
    wipe(self, self->output, (call->outputs + 1) * element + 2 * GUARD);
    return self->output + GUARD + call->shift * element;
}

/* Leaves the output in self->host. */
static void fetch_output(const rank_state *self, const char *output, size_t bytes)
{
    expect_untouched(self, output - GUARD, GUARD);
    expect_untouched(self, output + bytes, GUARD);
    if (bytes != 0) {
        download(self, output, bytes);
    }
}

static covey_op op_of(const covey_op_config *config)
{
    covey_op op = COVEY_SUM;
    CHECK_OK(covey_op_create(config, &op));
    return op;
}

static void a_compile_error_costs_nothing(rank_state *self)
{
    covey_op_config config = COVEY_OP_CONFIG_INIT;
    config.combine = "a +\nmisspelt";
    const covey_op op = op_of(&config);
    if (self->rank == 0 && strcmp(self->place->name, "threads on one GPU") == 0) {
        CHECK_EQUAL(covey_all_reduce(self->comm, self->input, self->output, 4, COVEY_FLOAT32, op, &self->options),
                    COVEY_ERROR_COMPILE);
        CHECK_THAT(strstr(covey_error_message(), "misspelt"), "%s", covey_error_message());
    }
    CHECK_OK(covey_op_free(op));
}

static uint64_t word_of(int rank, size_t index, int round)
{
    return ~(uint64_t)0 - byte_of(rank, index, round) * (uint64_t)0x10001; /* as a double, a NaN */
}

static void upload_words(const rank_state *self, void *input, size_t elements, int round)
{
    for (size_t i = 0; i < 2 * elements; i++) {
        ((uint64_t *)self->host)[i] = word_of(self->rank, i, round);
    }
    upload(self, input, elements * 16);
}

static void expect_chain(const rank_state *self, const shape *call, const char *output)
{
    fetch_output(self, output, call->outputs * 16);
    CHECK_OK(covey_comm_check(self->comm));
    for (size_t i = 0; i < 2 * call->outputs; i++) {
        uint64_t wanted = word_of(0, 2 * call->first + i, call->round);
        for (int rank = 1; rank < self->size; rank++) {
            const uint64_t next = word_of(rank, 2 * call->first + i, call->round);
            wanted = i % 2 == 0 ? wanted * 3 + next : wanted - next;
        }
        CHECK_THAT(((uint64_t *)self->host)[i] == wanted, "word %zu in round %d", i, call->round);
    }
}

static void the_first_use_may_be_captured_and_the_op_freed(rank_state *self)
{
    const covey_op op = op_of(&chain);
    shape call = shape_of(self, 3);
    char *output = wiped_output(self, &call, 16);
    begin_capture(self);
    CHECK_OK(run_shape(self, &call, self->input, output, COVEY_COMPLEX128, op));
    CUgraphExec graph = end_capture(self);
    CHECK_OK(covey_op_free(op));
    for (call.round = 0; call.round < 2; call.round++) {
        upload_words(self, self->input, call.inputs, call.round);
        meet_on_host(self->comm);
        CHECK_CUDA(user_cuda.cuGraphLaunch(graph, self->options.stream));
        meet_on_host(self->comm); /* a copy behind one replay could hold up another in its hardware queue */
        expect_chain(self, &call, output);
    }
    meet_on_host(self->comm);
    CHECK_CUDA(user_cuda.cuGraphExecDestroy(graph));
}

static void a_combine_runs_in_rank_order(rank_state *self)
{
    const covey_op op = op_of(&chain);
    for (int round = 0; round < ROUNDS / 2; round++) {
        const shape call = shape_of(self, round);
        upload_words(self, self->input, call.inputs, round);
        char *output = wiped_output(self, &call, 16);
        CHECK_OK(run_shape(self, &call, self->input, output, COVEY_COMPLEX128, op));
        expect_chain(self, &call, output);
    }
    CHECK_OK(covey_op_free(op));
}

static void a_group_mixes_custom_and_built_in_ops(rank_state *self)
{
    const covey_op op = op_of(&chain);
    const shape call = shape_of(self, 3);
    const size_t step = 1024;
    upload_words(self, self->input, call.inputs, call.round);
    wipe(self, self->output, 5 * step);
    CHECK_OK(covey_group_begin());
    for (size_t i = 1; i < 5; i++) {
        CHECK_OK(i == 3 ? covey_broadcast(self->comm, self->input, self->output + i * step, 8, COVEY_UINT8, 0,
                                          &self->options)
                        : run_shape(self, &call, self->input, self->output + i * step, COVEY_COMPLEX128, op));
    }
    CHECK_OK(covey_op_free(op));
    CHECK_OK(covey_group_end(NULL));
    expect_chain(self, &call, self->output + step);
    expect_chain(self, &call, self->output + 2 * step);
    expect_chain(self, &call, self->output + 4 * step);
}

static void expect_one_run_each(const rank_state *self, const char *runs, size_t count)
{
    download(self, runs, (count + GUARD) * sizeof(unsigned));
    for (size_t i = 0; i < count + GUARD; i++) {
        CHECK_EQUAL(((unsigned *)self->host)[i] - UNTOUCHED * 0x01010101U, i < count);
    }
}

static covey_status run_counted(rank_state *self, const shape *call, char *output, covey_op op)
{
    const float scale = (float)self->rank + 1;
    const covey_argument arguments[] = {{COVEY_ARGUMENT_ARRAY, COVEY_UINT32, self->input + REGION / 4, 0},
                                        {COVEY_ARGUMENT_SCALAR, COVEY_FLOAT32, &scale, 0},
                                        {COVEY_ARGUMENT_ARRAY, COVEY_UINT32, self->input + REGION / 4 * 3, 0}};
    self->options.arguments = arguments;
    self->options.argument_count = 3;
    const covey_status status = run_shape(self, call, self->input + call->shift * 2, output, COVEY_FLOAT32, op);
    self->options.arguments = NULL;
    self->options.argument_count = 0;
    return status;
}

static void maps_run_once_on_their_own_rank(rank_state *self)
{
    const covey_op op = op_of(&counted);
    covey_config sharing = COVEY_CONFIG_INIT;
    sharing.flags = COVEY_CONFIG_SHARE;
    CHECK_OK(covey_comm_split(self->whole, 0, self->rank, &sharing, &self->comm));
    for (int round = 0; round < ROUNDS; round++) {
        const shape call = shape_of(self, round);
        for (size_t i = 0; i < call.inputs; i++) {
            ((int16_t *)self->host)[i] = (int16_t)(byte_of(self->rank, i, round) - 100);
        }
        upload(self, self->input + call.shift * 2, call.inputs * 2);
        wipe(self, self->input + REGION / 4, (call.inputs + GUARD) * sizeof(unsigned));
        wipe(self, self->input + REGION / 4 * 3, (call.outputs + GUARD) * sizeof(unsigned));
        char *output = wiped_output(self, &call, 8);
        CHECK_OK(run_counted(self, &call, output, op));
        fetch_output(self, output, call.outputs * 8);
        CHECK_OK(covey_comm_check(self->comm));
        for (size_t i = 0; i < call.outputs; i++) {
            int wanted = (self->rank + 1) * (int)(i % 3);
            for (int rank = 0; rank < self->size; rank++) {
                wanted += (byte_of(rank, call.first + i, round) - 100) * (rank + 1) + (int)((call.first + i) % 5);
            }
            CHECK_THAT(((double *)self->host)[i] == wanted, "element %zu in round %d", i, round);
        }
        expect_one_run_each(self, self->input + REGION / 4, call.inputs);
        expect_one_run_each(self, self->input + REGION / 4 * 3, call.outputs);
    }
    CHECK_OK(covey_comm_close(self->comm));
    self->comm = self->whole;
    CHECK_OK(covey_op_free(op));
}

/* Rank 0 cannot load the kernels until its barrier has ended, which the others join only after it has returned. */
static void a_first_use_with_a_request_returns_while_another_call_waits(rank_state *self)
{
    if (self->size == 1 || self->place->mode != CHECK_PROCESSES) {
        return;
    }
    const covey_op op = op_of(&narrowed);
    covey_comm *other = NULL;
    covey_request *request = NULL;
    covey_options on_gpu = self->options;
    on_gpu.memory = COVEY_MEMORY_GPU;
    covey_options later = on_gpu;
    later.request = &request;
    CHECK_OK(covey_comm_split(self->comm, 0, self->rank, NULL, &other));
    CHECK_OK(covey_barrier(other, &on_gpu));
    memset(self->host, 0, 3 * sizeof(float));
    upload(self, self->input, 3 * sizeof(float));
    covey_comm *idle = NULL;
    CHECK_OK(covey_comm_split(self->comm, 0, self->rank, NULL, &idle));

    if (self->rank == 0) {
        CHECK_OK(covey_barrier(other, &on_gpu));
    } else {
        meet_on_host(idle);
    }
    CHECK_OK(covey_all_reduce(self->comm, self->input, self->output, 3, COVEY_FLOAT32, op, &later));
    CHECK_OK(covey_op_free(op));
    if (self->rank == 0) {
        meet_on_host(idle);
    } else {
        CHECK_OK(covey_barrier(other, &on_gpu));
    }
    CHECK_OK(covey_comm_synchronize(self->comm));
    covey_request_free(request);
    download(self, self->output, 3 * sizeof(uint16_t));
    CHECK(memcmp(self->host, (uint16_t[]){0, 0x3f80, 0x4000}, 3 * sizeof(uint16_t)) == 0);
    CHECK_OK(covey_comm_close(idle));
    CHECK_OK(covey_comm_close(other));
}

static void an_epilogue_follows_a_built_in_op(rank_state *self)
{
    const covey_op op = op_of(&narrowed);
    for (int round = 6; round < ROUNDS; round++) {
        const shape call = shape_of(self, round);
        for (size_t i = 0; i < call.inputs; i++) {
            ((float *)self->host)[i] = byte_of(self->rank, i, round);
        }
        upload(self, self->input + call.shift * 4, call.inputs * 4);
        char *output = wiped_output(self, &call, 2);
        CHECK_OK(run_shape(self, &call, self->input + call.shift * 4, output, COVEY_FLOAT32, op));
        fetch_output(self, output, call.outputs * 2);
        CHECK_OK(covey_comm_check(self->comm));
        for (size_t i = 0; i < call.outputs; i++) {
            float wanted = 0;
            for (int rank = 0; rank < self->size; rank++) {
                const float next = (float)(byte_of(rank, call.first + i, round) + i % 3);
                wanted = next > wanted ? next : wanted;
            }
            uint32_t bits = 0;
            memcpy(&bits, &wanted, sizeof bits);
            CHECK_THAT(((uint16_t *)self->host)[i] == bits >> 16, "element %zu in round %d", i, round);
        }
    }
    CHECK_OK(covey_op_free(op));
}

/* Threads find a mismatch on the host, before any kernel has run. */
static void a_failed_call_gives_nan_and_runs_no_epilogue(rank_state *self)
{
    if (self->size == 1 || self->place->mode != CHECK_PROCESSES) {
        return;
    }
    const covey_op op = op_of(&counted);
    shape call = shape_of(self, 3);
    CHECK_OK(covey_comm_split(self->whole, 0, self->rank, NULL, &self->comm));
    char *output = wiped_output(self, &call, 8);
    CHECK_OK(run_counted(self, &call, output, op));
    output = wiped_output(self, &call, 8);
    wipe(self, self->input + REGION / 4 * 3, GUARD * sizeof(unsigned));
    begin_capture(self);
    call.count = call.outputs -= self->rank == 0;
    CHECK_OK(run_counted(self, &call, output, op));
    CUgraphExec graph = end_capture(self);
    meet_on_host(self->whole);
    CHECK_CUDA(user_cuda.cuGraphLaunch(graph, self->options.stream));
    fetch_output(self, output, call.outputs * 8);
    for (size_t i = 0; i < call.outputs; i++) {
        CHECK(isnan(((double *)self->host)[i]));
    }
    expect_one_run_each(self, self->input + REGION / 4 * 3, 0);
    CHECK_EQUAL(covey_comm_synchronize(self->comm), COVEY_ERROR_MISMATCH);
    CHECK_CUDA(user_cuda.cuGraphExecDestroy(graph));
    (void)covey_comm_close(self->comm);
    self->comm = self->whole;
    CHECK_OK(covey_op_free(op));
}

static void run_all(rank_state *self)
{
    STEP(a_compile_error_costs_nothing, self);
    STEP(the_first_use_may_be_captured_and_the_op_freed, self);
    STEP(a_combine_runs_in_rank_order, self);
    STEP(a_group_mixes_custom_and_built_in_ops, self);
    STEP(maps_run_once_on_their_own_rank, self);
    STEP(a_first_use_with_a_request_returns_while_another_call_waits, self);
    STEP(an_epilogue_follows_a_built_in_op, self);
    STEP(a_failed_call_gives_nan_and_runs_no_epilogue, self);
}

int main(int count, char **words)
{
    static const placement places[] = {
        {"threads on one GPU", CHECK_THREADS, MOST_RANKS, true, true, NULL, NULL},
        {"a GPU each", CHECK_PROCESSES, 3, false, false, NULL, NULL},
        {"processes on one GPU", CHECK_PROCESSES, 2, true, true, NULL, NULL},
        {"through the host", CHECK_PROCESSES, 2, false, false, "COVEY_PEER_ACCESS", "off"},
        {"alone", CHECK_THREADS, 1, true, false, NULL, NULL},
    };
    /* So that the longest length is large in every placement. */
    CHECK(setenv("COVEY_GPU_SMALL_LIMIT", "32768", 1) == 0);
    check_timeout(280);
    run_placements(places, sizeof places / sizeof *places, count > 1 ? words[1] : NULL, run_all, REGION);
    return 0;
}
