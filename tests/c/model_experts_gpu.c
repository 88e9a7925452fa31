/* Expert dispatch and combine on GPU memory: the bits, in each placement of the ranks, and what a failure leaves.
 *
 * An argument picks the placements whose names contain it, and gives each of them every check. */
#include "comm_check.h"
#include "model_experts_check.h"

#define BF16 .input_type = COVEY_BFLOAT16, .output_type = COVEY_BFLOAT16

enum checks { SHAPES = 1, TYPES = 2, REPLAYS = 4, FAILURES = 8, EVERYTHING = 15 };

typedef struct placement {
    const char *name;
    check_mode mode;
    int ranks;
    bool shares_a_gpu;
    const char *variable, *value;
    unsigned checks; /* beyond the first shape */
    bool is_simulated;
    void (*failure)(trial *self);
    atomic_int *arrivals;
} placement;

static const shape plain = {"plain", 9, 72, 3, 2, BF16};

static const shape shapes[] = {
    {"several steps", 150, 16, 32, 5, BF16, .pattern = SOME_DROPPED, .is_uneven = true, .max_blocks = 2},
    {"rows of several tiles", 4, 2312, 8, 32, BF16},
    {"all to one expert", 3, 264, 11, 3, BF16, .pattern = ONE_EXPERT, .is_narrow = true, .has_no_weights = true},
    {"odd and unaligned", 5, 259, 4, 1, BF16, .is_shifted = true},
    {"float8 with scales", 5, 384, 3, 4, COVEY_FLOAT8_E4M3, COVEY_BFLOAT16, .scales = 3},
    {"odd float8", 2, 35, 2, 400, COVEY_FLOAT8_E5M2, COVEY_BFLOAT16, .scales = 5, .is_shifted = true},
    {"all dropped", 2, 8, 1, 2, BF16, .pattern = ALL_DROPPED},
    {"no tokens", 0, 8, 2, 2, BF16},
    {"empty rows", 2, 0, 2, 2, BF16},
};

/* Each is a kernel of its own. */
static const shape other_types[] = {
    {"float32", 5, 1100, 8, 2, COVEY_FLOAT32, COVEY_FLOAT32, .pattern = SOME_DROPPED},
    {"float8 to float32", 3, 131, 3, 2, COVEY_FLOAT8_E4M3, COVEY_FLOAT32, .is_shifted = true},
    {"float16", 5, 1096, 8, 2, COVEY_FLOAT16, COVEY_FLOAT16, .pattern = SOME_DROPPED},
    {"odd float16", 3, 131, 3, 2, COVEY_FLOAT16, COVEY_FLOAT16, .is_narrow = true},
    {"a model's size", 48, 7168, 8, 32, BF16},
};

static void a_graph_follows_the_routing(trial *self)
{
    const unsigned capacity = (unsigned)self->size * plain.max_tokens * plain.top_k;
    covey_graph *graph = NULL;
    lay_out(self, &plain, capacity);
    CHECK_OK(covey_graph_begin(self->device, self->options.stream));
    CHECK_OK(dispatch(self));
    CHECK_OK(combine(self));
    CHECK_OK(covey_graph_end(self->device, self->options.stream, &graph));
    for (pattern kind = SOME_DROPPED; kind <= ONE_EXPERT; kind += 2) {
        shape next = plain;
        next.pattern = kind;
        lay_out(self, &next, capacity);
        CHECK_OK(covey_graph_launch(graph, self->options.stream));
        expect_both(self);
    }
    covey_graph_free(graph);
}

static void requests_work(trial *self)
{
    lay_out(self, &plain, 0);
    covey_status (*const calls[])(const trial *) = {dispatch, combine};
    for (int i = 0; i < 2; i++) {
        covey_request *request = NULL;
        self->options.request = &request;
        CHECK_OK(calls[i](self));
        self->options.request = NULL;
        CHECK_OK(covey_request_wait(request));
        covey_request_free(request);
    }
    expect_both(self);
}

/* A split that shares, and whose ranks launch stage by stage, has only the spare staging. */
static void long_rows_go_in_parts(trial *self)
{
    static const shape long_rows = {"long rows", 2, 70000, 2, 1, COVEY_FLOAT8_E4M3, COVEY_BFLOAT16, .scales = 70000};
    covey_config config = COVEY_CONFIG_INIT;
    config.flags = COVEY_CONFIG_SHARE;
    covey_comm *whole = self->comm;
    CHECK_OK(covey_comm_split(whole, 0, 0, &config, &self->comm));
    try_shape(self, &long_rows);
    CHECK_OK(covey_comm_close(self->comm));
    self->comm = whole;
}

/* However many of a token's experts a rank has, the token crosses to it once, and one sum comes back. */
static void a_token_crosses_once(trial *self)
{
    static const shape repeated = {"one crossing", 4, 4096, 8, 2, BF16, .pattern = ONE_EXPERT};
    const double rows = self->rank + 1 == self->size ? (self->size - 1.0) * repeated.max_tokens : 0;
    const double row_bytes = 2.0 * repeated.hidden;
    lay_out(self, &repeated, 0);
    covey_status (*const calls[])(const trial *) = {dispatch, combine};
    for (int i = 0; i < 2; i++) {
        simulator_counters counters;
        CHECK_CUDA(user_cuda.reset_counters(self->device));
        CHECK_OK(calls[i](self));
        CHECK_OK(covey_stream_synchronize(self->device, self->options.stream));
        CHECK_CUDA(user_cuda.read_counters(self->device, &counters));
        const double moved = (double)(counters.peer_read + counters.peer_written) / row_bytes;
        CHECK_THAT(moved >= rows && moved < rows + 1, "%.2f rows crossed, and not %.0f", moved, rows);
        CHECK_EQUAL(counters.launches, 1);
    }
    expect_both(self);
}

static void check_results(covey_comm *comm, void *context)
{
    const placement *place = context;
    trial self = open_trial(comm, place->shares_a_gpu);
    for (size_t i = 0; i < (place->checks & SHAPES ? sizeof shapes / sizeof *shapes : 1); i++) {
        try_shape(&self, &shapes[i]);
    }
    CHECK_STRING(covey_comm_last_algorithm(comm), covey_comm_host_count(comm) > 1 ? "composed" : "fused");
    for (size_t i = 0; (place->checks & TYPES) && i < sizeof other_types / sizeof *other_types; i++) {
        try_shape(&self, &other_types[i]);
    }
    const bool spins_apart = !place->shares_a_gpu && !place->variable;
    if (place->checks & REPLAYS) {
        requests_work(&self);
        a_graph_follows_the_routing(&self);
    }
    if ((place->checks & SHAPES) && spins_apart && user_cuda.read_counters) {
        a_token_crosses_once(&self);
    }
    if ((place->checks & REPLAYS) && place->shares_a_gpu) {
        long_rows_go_in_parts(&self);
    }
    CHECK_OK(covey_comm_synchronize(comm));
    CHECK_OK(covey_barrier(comm, NULL)); /* freeing waits for the context, where a peer's replay may wait */
    close_trial(&self);
}

/* ---- Failures -------------------------------------------------------------------------------------------------- */

static void expect_refusal(trial *self, covey_status status, int culprit, const char *words)
{
    CHECK_ERROR(status != COVEY_OK ? status : covey_comm_synchronize(self->comm), COVEY_ERROR_ARGUMENT, words);
    check_blames(culprit);
    memset(in_image(self, COUNTS), 0, self->shape.local_experts * sizeof(int32_t));
    compare(self);
}

static void an_overflow_overwrites_nothing(trial *self)
{
    shape crowded = plain;
    crowded.pattern = ONE_EXPERT;
    const unsigned rows = (unsigned)self->size * plain.max_tokens * plain.top_k;
    char words[96];
    snprintf(words, sizeof words, "rank %d would receive %u rows, but the capacity is %u", self->size - 1, rows,
             rows - 1);
    lay_out(self, &crowded, rows - 1);
    expect_refusal(self, dispatch(self), self->size - 1, words);
}

static void an_unknown_expert_is_named(trial *self)
{
    lay_out(self, &plain, 0);
    if (self->rank == 1) {
        ((int64_t *)in_image(self, EXPERTS))[25] = INT64_C(1) << 32;
        upload(self);
    }
    expect_refusal(self, dispatch(self), 1, "element 25 of rank 1's experts is 4294967296");
}

static void a_mismatch_leaves_nan(trial *self)
{
    lay_out(self, &plain, 100 + (self->rank == 1));
    const covey_status status = dispatch(self);
    CHECK_ERROR(status != COVEY_OK ? status : covey_comm_synchronize(self->comm), COVEY_ERROR_MISMATCH, "capacity 101");
    if (status != COVEY_OK && self->size > 2) {
        return; /* two others may have disagreed before this rank came, and then it queued nothing */
    }
    expect_nan(self, ROUTED, COVEY_BFLOAT16, self->routing.capacity * plain.hidden);
    memset(in_image(self, COUNTS), 0, plain.local_experts * sizeof(int32_t));
    compare(self);
}

static void a_deadline_leaves_nan(trial *self)
{
    try_shape(self, &plain);
    if (self->rank == 0) {
        self->options.timeout = 0.05;
        const covey_status status = combine(self);
        CHECK_STATUS(status != COVEY_OK ? status : covey_comm_synchronize(self->comm), COVEY_ERROR_TIMEOUT);
        expect_nan(self, SUMS, COVEY_BFLOAT16, (size_t)plain.max_tokens * plain.hidden);
        compare(self);
    }
    CHECK_STATUS(check_until_not(self->comm, COVEY_OK), COVEY_ERROR_TIMEOUT);
}

/* The first call waits on the host for all ranks, so each failure follows one that works. */
static void check_failure(covey_comm *comm, void *context)
{
    const placement *place = context;
    trial self = open_trial(comm, place->shares_a_gpu);
    try_shape(&self, &plain);
    check_meet(place->arrivals, self.size);
    place->failure(&self);
    check_meet(place->arrivals, 2 * self.size);
    close_trial(&self);
}

static void a_dead_peer_leaves_nan(covey_comm *comm, void *context)
{
    const placement *place = context;
    trial self = open_trial(comm, place->shares_a_gpu);
    try_shape(&self, &plain);
    check_meet(place->arrivals, self.size);
    if (self.rank != 1) {
        CHECK_OK(dispatch(&self));
    }
    check_meet(place->arrivals, 2 * self.size);
    if (self.rank == 1) {
        raise(SIGKILL);
    }
    CHECK_STATUS(covey_comm_synchronize(comm), COVEY_ERROR_PEER_LOST);
    check_blames(1);
    expect_nan(&self, ROUTED, COVEY_BFLOAT16, self.routing.capacity * plain.hidden);
    memset(in_image(&self, COUNTS), 0, plain.local_experts * sizeof(int32_t));
    compare(&self);
    close_trial(&self);
}

/* In a process of its own, so that main never initialises CUDA and can go on forking. */
static void run_placement(int rank, int size, void *context)
{
    (void)rank;
    (void)size;
    placement *place = context;
    covey_config config = COVEY_CONFIG_INIT;
    config.timeout = 120;
    CHECK(!place->variable || setenv(place->variable, place->value, 1) == 0);
    check_comms(place->mode, place->ranks, &config, check_results, place);
    void (*const failures[])(trial *) = {an_overflow_overwrites_nothing, an_unknown_expert_is_named,
                                         a_mismatch_leaves_nan, a_deadline_leaves_nan};
    place->arrivals = check_shared(sizeof *place->arrivals);
    for (size_t i = 0; (place->checks & FAILURES) && place->ranks > 1 && i < sizeof failures / sizeof *failures; i++) {
        place->failure = failures[i];
        atomic_store(place->arrivals, 0);
        check_comms(place->mode, place->ranks, &config, check_failure, place);
    }
    /* Only where the call returns without its peers. A real GPU may be shared by them. */
    if ((place->checks & FAILURES) && place->ranks == 2 && !place->shares_a_gpu && place->is_simulated) {
        atomic_store(place->arrivals, 0);
        check_comms_with_death(place->ranks, 1, &config, a_dead_peer_leaves_nan, place);
    }
    munmap(place->arrivals, sizeof *place->arrivals);
}

int main(int argc, char **argv)
{
    static placement placements[] = {
        {"3 processes with a GPU each", CHECK_PROCESSES, 3, false, NULL, NULL, .checks = SHAPES | REPLAYS},
        {"2 processes with a GPU each", CHECK_PROCESSES, 2, false, NULL, NULL, .checks = FAILURES},
        {"1 process", CHECK_PROCESSES, 1, false, NULL, NULL, .checks = 0},
        {"2 processes on one GPU", CHECK_PROCESSES, 2, true, NULL, NULL, .checks = REPLAYS},
        {"2 threads on one GPU", CHECK_THREADS, 2, true, NULL, NULL, .checks = 0},
        {"5 processes under MPS", CHECK_PROCESSES, 5, true, "SIMULATOR_MPS", "1", .checks = 0},
        {"2 processes without peer access", CHECK_PROCESSES, 2, false, "COVEY_PEER_ACCESS", "off", .checks = 0},
        {"3 processes on 2 hosts", CHECK_PROCESSES, 3, false, "COVEY_PRETEND_HOSTS", "2", .checks = REPLAYS | FAILURES},
    };
    check_timeout(argc < 2 ? 240 : 1200);
    const bool simulated = check_gpu_select();
    int ran = 0;
    for (placement *place = placements; place < placements + sizeof placements / sizeof *placements; place++) {
        const bool needs_simulator = place->variable && strstr(place->variable, "SIMULATOR");
        if ((simulated || !needs_simulator) && (argc < 2 || strstr(place->name, argv[1]))) {
            place->checks |= argc < 2 && simulated ? 0 : EVERYTHING;
            place->is_simulated = simulated;
            puts(place->name);
            check_ranks(CHECK_PROCESSES, 1, run_placement, place);
            ran++;
        }
    }
    CHECK(ran > 0);
}
