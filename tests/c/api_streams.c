/* Streams, copies and graphs for a program with no other GPU library, and calls that refuse to be captured. */
#include "api_kernel_check.h"
#include "collective_host_check.h"
#include "tests/simulator/check_gpu.h"

#define WORDS (64 * KIB) /* more than a copy that does not wait */
#define BYTES (WORDS * sizeof(uint32_t))

#define CHECK_REFUSED(call) CHECK_ERROR(call, COVEY_ERROR_STATE, "is capturing")

/* A stream, and two arrays on GPU 0. No context is current, unless a test opens one. */
typedef struct bench {
    void *stream;
    covey_options options;
    void *first, *second;
} bench;

static bench open_bench(void)
{
    bench made = {.options = COVEY_OPTIONS_INIT};
    CHECK_OK(covey_stream_create(0, &made.stream));
    made.options.stream = made.stream;
    CHECK_OK(covey_memory_allocate(0, BYTES, &made.first));
    CHECK_OK(covey_memory_allocate(0, BYTES, &made.second));
    return made;
}

static void close_bench(const bench *self)
{
    CHECK_OK(covey_stream_synchronize(0, self->stream));
    CHECK_OK(covey_memory_free(self->first));
    CHECK_OK(covey_memory_free(self->second));
    covey_stream_free(0, self->stream);
}

static void upload(const bench *self, size_t count, int rank, int round)
{
    uint32_t *words = new_words(count, rank, round);
    CHECK_OK(covey_memory_copy(0, self->first, words, count * sizeof *words, &self->options));
    memset(words, 0, count * sizeof *words);
    free(words);
}

/* The caller frees them. */
static uint32_t *download(const bench *self, size_t count)
{
    uint32_t *words = new_words(count, 9, 9);
    CHECK_OK(covey_memory_copy(0, words, self->second, count * sizeof *words, &self->options));
    return words;
}

static void check_second(const bench *self, size_t count, int rank, int round)
{
    uint32_t *words = download(self, count);
    check_words(words, count, rank, 0, round);
    free(words);
}

static void bad_arguments_are_refused(void)
{
    char bytes[16] = "0123456";
    void *stream = NULL;
    covey_graph *graph = NULL;
    CHECK_OK(covey_memory_copy(COVEY_DEVICE_HOST, bytes + 8, bytes, 8, NULL));
    CHECK_STRING(bytes + 8, "0123456");
    CHECK_OK(covey_memory_copy(COVEY_DEVICE_HOST, NULL, NULL, 0, NULL));
    CHECK_ERROR(covey_memory_copy(COVEY_DEVICE_HOST, bytes + 1, bytes, 8, NULL), COVEY_ERROR_ARGUMENT, "overlaps");
    CHECK_ERROR(covey_memory_copy(0, NULL, bytes, 8, NULL), COVEY_ERROR_ARGUMENT, "target is NULL");
    CHECK_ERROR(covey_stream_create(0, NULL), COVEY_ERROR_ARGUMENT, "NULL");
    CHECK_ERROR(covey_stream_create(COVEY_DEVICE_AUTO, &stream), COVEY_ERROR_ARGUMENT, "CUDA ordinal");
    CHECK_ERROR(covey_stream_create(999, &stream), COVEY_ERROR_ARGUMENT, "no GPU 999");
    CHECK_ERROR(covey_stream_notify(0, NULL, NULL, NULL), COVEY_ERROR_ARGUMENT, "callback is NULL");
    CHECK_ERROR(covey_graph_begin(0, NULL), COVEY_ERROR_ARGUMENT, "default stream");
    CHECK_ERROR(covey_graph_launch(NULL, NULL), COVEY_ERROR_ARGUMENT, "graph is NULL");
    covey_graph_free(NULL);
    covey_stream_free(0, NULL);

    const bench self = open_bench();
    CHECK_ERROR(covey_memory_copy(COVEY_DEVICE_HOST, bytes, self.first, 8, NULL), COVEY_ERROR_ARGUMENT, "GPU memory");
    CHECK_ERROR(covey_graph_end(0, self.stream, &graph), COVEY_ERROR_STATE, "not capturing");
    int count = 0;
    CHECK_OK(covey_gpu_count(&count));
    if (count > 1) {
        CHECK_ERROR(covey_stream_synchronize(1, self.stream), COVEY_ERROR_ARGUMENT, "belongs to GPU 0");
    }
    close_bench(&self);
}

static bool is_primary_context_active(void)
{
    unsigned flags = 0;
    int active = 0;
    CHECK_CUDA(covey_cuda.cuDevicePrimaryCtxGetState(0, &flags, &active));
    return active != 0;
}

static void a_stream_and_a_graph_keep_their_context_and_then_let_it_go(void)
{
    void *stream = NULL;
    covey_graph *graph = NULL;
    CUcontext current = NULL;
    CHECK_OK(covey_stream_create(0, &stream));
    CHECK_OK(covey_graph_begin(0, stream));
    CHECK_OK(covey_graph_end(0, stream, &graph));
    CHECK_OK(covey_stream_synchronize(0, stream));
    covey_stream_free(0, stream);
    CHECK(is_primary_context_active());
    CHECK_OK(covey_graph_launch(graph, NULL));
    covey_graph_free(graph);
    CHECK(!is_primary_context_active());
    CHECK_CUDA(covey_cuda.cuCtxGetCurrent(&current));
    CHECK(current == NULL);
}

static void copies_and_replays_follow_the_stream(void)
{
    const bench self = open_bench();
    upload(&self, WORDS, 0, 0);
    CHECK_OK(covey_memory_copy(0, self.second, self.first, BYTES, &self.options));
    check_second(&self, WORDS, 0, 0);

    covey_graph *graph = NULL;
    CHECK_OK(covey_graph_begin(0, self.stream));
    CHECK_OK(covey_memory_copy(0, self.second, self.first, BYTES, &self.options));
    CHECK_OK(covey_graph_end(0, self.stream, &graph));
    for (int round = 1; round < 4; round++) {
        upload(&self, 100, 0, round);
        check_second(&self, 100, 0, round - 1);
        CHECK_OK(covey_graph_launch(graph, self.stream));
    }
    covey_graph_free(graph);
    check_second(&self, 100, 0, 3);
    close_bench(&self);
}

static void count_call(void *count)
{
    ++*(atomic_int *)count;
}

static void await_count(const atomic_int *count, int expected)
{
    while (*count < expected) {
        check_sleep(0.001);
    }
}

static atomic_bool is_gate_due;

/* If a call waits that should not, the gate opens anyway, and the test then says so. */
static void *open_gate_when_due(void *gate)
{
    for (const double start = check_now(); !is_gate_due && check_now() - start < 10;) {
        check_sleep(0.001);
    }
    check_sleep(0.2);
    *(_Atomic uint32_t *)gate = 1;
    return NULL;
}

static double thread_seconds(void)
{
    struct timespec used;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &used);
    return (double)used.tv_sec + (double)used.tv_nsec * 1e-9;
}

static void only_what_must_wait_for_a_busy_stream_does(void)
{
    check_gpu_open(0);
    const bench self = open_bench();
    bench later = self;
    CHECK_OK(covey_stream_create(0, &later.stream));
    later.options.stream = later.stream;
    void *pinned = NULL;
    CHECK_CUDA(covey_cuda.cuMemHostAlloc(&pinned, BYTES, CU_MEMHOSTALLOC_DEVICEMAP));
    _Atomic uint32_t *gate = pinned;
    uint32_t *words = (uint32_t *)pinned + 16;
    *gate = 0;
    CHECK_CUDA(covey_cuda.cuStreamWaitValue32(self.stream, (uintptr_t)gate, 1, CU_STREAM_WAIT_VALUE_EQ));

    pthread_t opener;
    CHECK_EQUAL(pthread_create(&opener, NULL, open_gate_when_due, pinned), 0);
    atomic_int calls = 0;
    upload(&self, 16 * KIB, 1, 1);
    CHECK_THAT(*gate == 0, "a copy of 64 KiB waited for the stream");
    CHECK_OK(covey_stream_order(0, later.stream, self.stream));
    CHECK_OK(covey_memory_copy(0, self.second, self.first, BYTES, &later.options));
    CHECK_OK(covey_stream_notify(0, later.stream, count_call, &calls));
    check_sleep(0.02);
    CHECK_EQUAL(*gate, 0);
    CHECK_EQUAL(calls, 0);

    is_gate_due = true;
    const double before = thread_seconds();
    fill_words(words, 256, 2, 2);
    CHECK_OK(covey_memory_copy(0, self.first, words, 256 * sizeof *words, &later.options));
    CHECK_EQUAL(*gate, 1);
    CHECK_THAT(thread_seconds() - before < 0.1, "the wait spun");
    memset(words, 0, 256 * sizeof *words);
    check_second(&later, 256, 1, 1);
    CHECK_OK(covey_memory_copy(0, words, self.first, 256 * sizeof *words, &later.options));
    check_words(words, 256, 2, 0, 2);
    await_count(&calls, 1);
    CHECK_OK(covey_stream_notify(0, later.stream, count_call, &calls));
    await_count(&calls, 2);
    CHECK_EQUAL(pthread_join(opener, NULL), 0);
    covey_stream_free(0, later.stream);
    close_bench(&self);
    CHECK_CUDA(covey_cuda.cuMemFreeHost(pinned));
}

static void refusals_leave_a_capture_intact(void)
{
    const bench self = open_bench();
    covey_options eager = self.options;
    eager.flags = COVEY_CALL_NO_CAPTURE;
    covey_graph *graph = NULL;
    covey_graph *empty = NULL;
    atomic_int calls = 0;
    uint32_t word = 0;
    CHECK_OK(covey_graph_begin(0, self.stream));
    CHECK_OK(covey_graph_end(0, self.stream, &empty));
    upload(&self, 8, 0, 5);

    CHECK_OK(covey_graph_begin(0, self.stream));
    CHECK_REFUSED(covey_graph_begin(0, self.stream));
    CHECK_REFUSED(covey_stream_synchronize(0, self.stream));
    CHECK_REFUSED(covey_stream_notify(0, self.stream, count_call, &calls));
    CHECK_REFUSED(covey_stream_order(0, self.stream, NULL));
    CHECK_REFUSED(covey_stream_order(0, NULL, self.stream));
    CHECK_REFUSED(covey_memory_copy(0, self.first, &word, sizeof word, &self.options));
    CHECK_REFUSED(covey_memory_copy(0, &word, self.first, sizeof word, &self.options));
    CHECK_REFUSED(covey_memory_copy(0, self.first, self.second, BYTES, &eager));
    CHECK_REFUSED(covey_graph_launch(empty, self.stream));
    CHECK_OK(covey_memory_copy(0, self.second, self.first, BYTES, &self.options));
    CHECK_OK(covey_graph_end(0, self.stream, &graph));
    CHECK_OK(covey_graph_launch(graph, self.stream));
    check_second(&self, 8, 0, 5);
    CHECK_EQUAL(calls, 0);
    covey_graph_free(graph);
    covey_graph_free(empty);

    for (int keeps = 0; keeps < 2; keeps++) {
        CHECK_OK(covey_graph_begin(0, self.stream));
        CHECK(covey_cuda.cuStreamQuery(self.stream) != CUDA_SUCCESS);
        CHECK_STATUS(covey_stream_synchronize(0, self.stream), COVEY_ERROR_STATE);
        CHECK_STATUS(covey_stream_notify(0, self.stream, count_call, &calls), COVEY_ERROR_STATE);
        CHECK_STATUS(covey_graph_end(0, self.stream, keeps ? &graph : NULL), keeps ? COVEY_ERROR_STATE : COVEY_OK);
    }
    close_bench(&self);
}

typedef struct contest {
    bench bench;
    covey_comm *comm;
    atomic_int stage;
} contest;

static void capture_or_meddle(int thread, int count, void *context)
{
    (void)count;
    contest *job = context;
    const bench *self = &job->bench;
    for (int round = 0; thread == 0 && round < 300; round++) {
        covey_graph *graph = NULL;
        CHECK_OK(covey_graph_begin(0, self->stream));
        CHECK_OK(covey_memory_copy(0, self->second, self->first, 64, &self->options));
        CHECK_OK(covey_graph_end(0, self->stream, &graph));
        CHECK_OK(covey_graph_launch(graph, self->stream));
        covey_graph_free(graph);
    }
    job->stage += thread == 0;
    atomic_int calls = 0;
    int accepted = 0;
    while (job->stage == 0) {
        const covey_status status = thread == 1 ? covey_stream_notify(0, self->stream, count_call, &calls)
                                                : covey_stream_synchronize(0, self->stream);
        CHECK(status == COVEY_OK || status == COVEY_ERROR_STATE);
        accepted += thread == 1 && status == COVEY_OK;
    }
    await_count(&calls, accepted);
}

static void other_threads_cannot_spoil_a_capture(void)
{
    contest job = {.bench = open_bench()};
    check_ranks(CHECK_THREADS, 3, capture_or_meddle, &job);
    close_bench(&job.bench);
}

static void capture_or_close(int thread, int count, void *context)
{
    (void)count;
    contest *job = context;
    const bench *self = &job->bench;
    if (thread == 1) {
        bench other = open_bench();
        job->stage++;
        await_count(&job->stage, 2);
        close_bench(&other);
        job->stage++;
        CHECK_OK(covey_comm_close(job->comm));
        return;
    }
    covey_graph *graph = NULL;
    await_count(&job->stage, 1);
    CHECK_OK(covey_graph_begin(0, self->stream));
    job->stage++;
    await_count(&job->stage, 3);
    check_sleep(0.1);
    CHECK_OK(covey_memory_copy(0, self->second, self->first, 64, &self->options));
    CHECK_OK(covey_graph_end(0, self->stream, &graph));
    covey_graph_free(graph);
}

/* Having lent its handle, the communicator waits for the whole context as it closes. */
static void freeing_and_closing_spare_another_threads_capture(void)
{
    contest job = {.bench = open_bench()};
    void *handle = NULL;
    CHECK_OK(covey_comm_create_all(1, &(int){0}, NULL, &job.comm));
    CHECK_OK(covey_comm_device_handle(job.comm, &handle));
    check_ranks(CHECK_THREADS, 2, capture_or_close, &job);
    close_bench(&job.bench);
}

static void refuse_launches(const bench *self, covey_comm *comm, covey_kernel *kernel)
{
    covey_launch_config config = COVEY_LAUNCH_CONFIG_INIT;
    config.stream = self->stream;
    config.device = 0;
    config.flags = COVEY_LAUNCH_NO_CAPTURE;
    const covey_argument arguments[] = {{.kind = COVEY_ARGUMENT_COMM, .value = comm},
                                        {COVEY_ARGUMENT_ARRAY, COVEY_UINT32, self->first, sizeof(uint32_t)},
                                        {COVEY_ARGUMENT_SCALAR, COVEY_INT32, &(int){1}, 0},
                                        {COVEY_ARGUMENT_SCALAR, COVEY_BOOL, &(bool){false}, 0}};
    CHECK_REFUSED(covey_kernel_launch(kernel, &config, arguments, COUNT_OF(arguments)));
}

static void refuse_calls(const bench *self, covey_comm *comm, covey_window *window)
{
    const int peer = 1 - covey_comm_rank(comm);
    covey_request *request = NULL;
    covey_options eager = self->options;
    eager.flags = COVEY_CALL_NO_CAPTURE;
    CHECK_REFUSED(covey_all_reduce(comm, self->first, self->first, 8, COVEY_UINT32, COVEY_SUM, &eager));
    CHECK_REFUSED(covey_send(comm, self->first, 8, COVEY_UINT32, peer, 0, &eager));
    CHECK_REFUSED(covey_window_put_signal(window, peer, 0, self->first, 8, 0, 1, COVEY_SIGNAL_ADD, &eager));
    CHECK_REFUSED(covey_window_wait(window, 0, 1, &eager));
    for (int with_host_call = 0; with_host_call < 2; with_host_call++) {
        CHECK_OK(covey_group_begin());
        CHECK_OK(with_host_call ? covey_barrier(comm, NULL) : COVEY_OK);
        CHECK_OK(covey_send(comm, self->first, 8, COVEY_UINT32, peer, 0, &self->options));
        CHECK_OK(covey_recv(comm, self->second, 8, COVEY_UINT32, peer, 0, &eager));
        CHECK_REFUSED(covey_group_end(&request));
    }
    eager.request = &request;
    CHECK_REFUSED(covey_broadcast(comm, self->first, self->first, 8, COVEY_UINT32, 0, &eager));
    CHECK(request == NULL);
}

/* Only rank 0 makes the calls that are refused, so the ranks would disagree if any had been sent. */
static void capture_side_by_side(covey_comm *comm, void *kernel)
{
    const int rank = covey_comm_rank(comm);
    const bench self = open_bench();
    covey_options eager = self.options;
    eager.flags = COVEY_CALL_NO_CAPTURE;
    covey_window *window = NULL;
    covey_graph *graph = NULL;
    CHECK_OK(covey_window_allocate(comm, 64, 0, &window));
    CHECK_OK(covey_window_flush(window, &eager));
    CHECK_OK(covey_all_reduce(comm, self.first, self.second, 8, COVEY_UINT32, COVEY_SUM, &eager));
    CHECK_OK(covey_comm_synchronize(comm));
    CHECK_OK(covey_barrier(comm, NULL));

    CHECK_OK(covey_graph_begin(0, self.stream));
    if (rank == 0) {
        refuse_calls(&self, comm, window);
    }
    if (kernel) {
        refuse_launches(&self, comm, kernel);
    }
    CHECK_OK(covey_all_reduce(comm, self.first, self.second, 8, COVEY_UINT32, COVEY_SUM, &self.options));
    CHECK_OK(covey_barrier(comm, NULL));
    CHECK_OK(covey_graph_end(0, self.stream, &graph));
    CHECK_OK(covey_barrier(comm, NULL));
    for (int round = 0; round < 3; round++) {
        upload(&self, 8, rank, round);
        CHECK_OK(covey_graph_launch(graph, self.stream));
        uint32_t *sums = download(&self, 8);
        check_sums(sums, 8, 2, 0, round);
        free(sums);
    }
    uint64_t signal = 1;
    CHECK_OK(covey_window_read_signal(window, 0, &signal));
    CHECK_EQUAL(signal, 0);
    CHECK_OK(covey_barrier(comm, NULL));
    covey_graph_free(graph);
    CHECK_OK(covey_window_free(window));
    close_bench(&self);
}

static void a_call_that_must_not_be_captured_is_refused(void)
{
    covey_config config = COVEY_CONFIG_INIT;
    config.device = 0;
    config.timeout = 60;
    covey_kernel *kernel = make_counting_kernel();
    CHECK_OK(covey_kernel_load(kernel, 0));
    check_comms(CHECK_THREADS, 2, &config, capture_side_by_side, kernel);
    covey_kernel_free(kernel);
}

static void run_on_one_host(int rank, int size, void *context)
{
    (void)rank, (void)size, (void)context;
    CHECK_RUN(bad_arguments_are_refused);
    CHECK_RUN(a_stream_and_a_graph_keep_their_context_and_then_let_it_go);
    CHECK_RUN(copies_and_replays_follow_the_stream);
    CHECK_RUN(refusals_leave_a_capture_intact);
    CHECK_RUN(other_threads_cannot_spoil_a_capture);
    CHECK_RUN(freeing_and_closing_spare_another_threads_capture);
    CHECK_RUN(a_call_that_must_not_be_captured_is_refused);
    CHECK_RUN(only_what_must_wait_for_a_busy_stream_does);
}

static void a_call_across_hosts_that_must_not_be_captured_is_refused(void)
{
    covey_config config = COVEY_CONFIG_INIT;
    config.device = 0;
    config.timeout = 60;
    setenv("COVEY_PRETEND_HOSTS", "2", 1);
    check_comms(CHECK_PROCESSES, 2, &config, capture_side_by_side, NULL);
}

int main(void)
{
    check_timeout(240);
    check_gpu_select();
    check_ranks(CHECK_PROCESSES, 1, run_on_one_host, NULL);
    CHECK_RUN(a_call_across_hosts_that_must_not_be_captured_is_refused);
}
