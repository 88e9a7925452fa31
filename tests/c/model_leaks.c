/* The calls on lists in buffers of exactly their size, so that sanitizers see every stray access; and that no call for
 * a model holds more with each use, or leaves anything behind once its communicator has closed. */
#include "comm_check.h"
#include "covey_models.h"
#include "tests/simulator/check_gpu.h"

enum { RANKS = 3, ENTRIES = 66, HIDDEN = 8, MOST_BUFFERS = 4 * ENTRIES + 16 };

typedef struct rank_state {
    covey_comm *comm;
    int rank, round, device;
    covey_options options;
    covey_request *request;
    void *buffers[MOST_BUFFERS];
    int buffer_count;
} rank_state;

static bool on_gpu;

static void copy(const rank_state *self, void *to, const void *from, size_t bytes)
{
    if (on_gpu) {
        CHECK_CUDA(user_cuda.cuMemcpy((uintptr_t)to, (uintptr_t)from, bytes));
        CHECK_OK(covey_stream_synchronize(self->device, NULL));
    } else {
        memcpy(to, from, bytes);
    }
}

/* It lasts until the round ends, and starts with `data` unless that is NULL. */
static void *buffer(rank_state *self, const void *data, size_t bytes)
{
    void *memory = NULL;
    if (bytes == 0) {
        return NULL;
    }
    if (on_gpu) {
        CHECK_OK(covey_memory_allocate(self->device, bytes, &memory));
    } else {
        memory = malloc(bytes);
    }
    CHECK(memory != NULL && self->buffer_count < MOST_BUFFERS);
    if (data != NULL) {
        copy(self, memory, data, bytes);
    }
    self->buffers[self->buffer_count++] = memory;
    return memory;
}

static void finish(rank_state *self, covey_status status)
{
    CHECK_OK(status);
    if (self->request != NULL) {
        CHECK_OK(covey_request_wait(self->request));
        covey_request_free(self->request);
        self->request = NULL;
    }
    CHECK_OK(covey_comm_synchronize(self->comm));
}

/* Small enough for bfloat16 to hold the sums. */
static float element(const rank_state *self, size_t entry, size_t at)
{
    return (float)((entry + at + (size_t)self->round) % 31);
}

static uint16_t bfloat16_of(float value)
{
    uint32_t bits = 0;
    memcpy(&bits, &value, sizeof bits);
    return (uint16_t)(bits >> 16);
}

/* More entries than a batch has, of which some leave ranks short or empty pieces, and two take several tiles. */
static void reduce_and_gather_lists(rank_state *self)
{
    enum { LONGEST = 3 * 1024 + 2 };
    covey_list_entry scatters[ENTRIES];
    covey_list_entry gathers[ENTRIES];
    uint16_t values[LONGEST];
    for (size_t entry = 0; entry < ENTRIES; entry++) {
        const size_t whole = entry % 64 == 1 ? LONGEST : entry < 8 ? entry : 0;
        const size_t count = (whole + RANKS - 1) / RANKS;
        const size_t start = count * (size_t)self->rank;
        const size_t own = start >= whole ? 0 : whole - start < count ? whole - start : count;
        for (size_t at = 0; at < whole; at++) {
            values[at] = bfloat16_of(element(self, entry, at) * (float)(self->rank + 1));
        }
        const void *input = buffer(self, values, whole * sizeof *values);
        void *piece = buffer(self, NULL, own * sizeof(float));
        void *output = buffer(self, NULL, whole * sizeof *values);
        const size_t size = sizeof *gathers;
        scatters[entry] = (covey_list_entry){size, input, piece, count, whole, own, COVEY_BFLOAT16, COVEY_FLOAT32};
        gathers[entry] = (covey_list_entry){size, piece, output, count, own, whole, COVEY_FLOAT32, COVEY_BFLOAT16};
    }
    gathers[ENTRIES - 1].output_count += RANKS;
    CHECK_ERROR(covey_all_gather_list(self->comm, gathers, ENTRIES, &self->options), COVEY_ERROR_ARGUMENT, "entry 65");
    gathers[ENTRIES - 1].output_count -= RANKS;
    finish(self, covey_reduce_scatter_list(self->comm, scatters, ENTRIES, COVEY_SUM, &self->options));
    finish(self, covey_all_gather_list(self->comm, gathers, ENTRIES, &self->options));
    for (size_t entry = 0; entry < ENTRIES; entry++) {
        for (size_t at = 0; at < gathers[entry].output_count; at++) {
            if (at == 0) {
                copy(self, values, gathers[entry].output, gathers[entry].output_count * sizeof *values);
            }
            CHECK_EQUAL(values[at], bfloat16_of(6 * element(self, entry, at)));
        }
    }
}

/* Their own tests check their results. */
static void make_the_other_calls(rank_state *self)
{
    const covey_type type = COVEY_FLOAT32;
    const float zeros[RANKS * HIDDEN] = {0};
    const int64_t ones[RANKS] = {1, 1, 1};
    const int32_t expert = (self->rank + 1) % RANKS;
    float *x = buffer(self, zeros, sizeof zeros);
    float *y = buffer(self, zeros, sizeof zeros);
    covey_comm *comm = self->comm;
    const covey_options *options = &self->options;
    finish(self, covey_all_reduce_rms_norm(comm, x, y, buffer(self, zeros, sizeof zeros), x, RANKS, HIDDEN, type, 1,
                                           NULL, options));
    finish(self, covey_all_to_all_dynamic(comm, x, RANKS, buffer(self, ones, sizeof ones), y, RANKS,
                                          buffer(self, NULL, sizeof ones), HIDDEN, type, options));

    covey_routing routing = COVEY_ROUTING_INIT;
    routing.experts = buffer(self, &expert, sizeof expert);
    routing.rows = buffer(self, NULL, RANKS * sizeof(int32_t));
    routing.tokens = routing.max_tokens = routing.capacity = 1;
    routing.top_k = 1;
    routing.expert_count = RANKS;
    finish(self,
           covey_dispatch(comm, x, y, buffer(self, NULL, sizeof(int32_t)), HIDDEN, type, &routing, NULL, options));
    finish(self, covey_combine(comm, y, x, NULL, HIDDEN, type, type, &routing, NULL, options));

    const int32_t ranks[RANKS] = {0, 1, 2};
    const uint64_t shape[] = {RANKS, HIDDEN};
    const covey_sharding by_rows = {sizeof by_rows, ranks, &(covey_mesh_axis){RANKS, 0, NULL}, 1};
    const covey_sharding by_columns = {sizeof by_columns, ranks + 1, &(covey_mesh_axis){2, 1, NULL}, 1};
    finish(self, covey_reshard(comm, x, y, shape, 2, type, &by_rows, &by_columns, options));

    covey_options narrow = *options;
    narrow.wire = COVEY_WIRE_INT8;
    finish(self, covey_all_reduce(comm, x, x, HIDDEN, type, COVEY_SUM, &narrow));
}

/* Odd rounds make requests. After round 1 the communicator has all the GPU memory that it needs; its figure for host
 * memory goes on rising as rings touch their pages. */
static void run_rounds(covey_comm *comm, void *context)
{
    (void)context;
    rank_state self = {.comm = comm, .rank = covey_comm_rank(comm), .options = COVEY_OPTIONS_INIT};
    covey_memory_stats held[2] = {COVEY_MEMORY_STATS_INIT, COVEY_MEMORY_STATS_INIT};
    self.device = on_gpu ? check_gpu_open(self.rank) : COVEY_DEVICE_HOST;
    for (; self.round < 4; self.round++) {
        self.options.request = self.round % 2 != 0 ? &self.request : NULL;
        reduce_and_gather_lists(&self);
        make_the_other_calls(&self);
        while (self.buffer_count != 0) {
            void *memory = self.buffers[--self.buffer_count];
            if (on_gpu) {
                CHECK_OK(covey_memory_free(memory));
            } else {
                free(memory);
            }
        }
        CHECK_OK(covey_comm_memory_stats(comm, &held[self.round / 2]));
    }
    CHECK_EQUAL(held[1].gpu, held[0].gpu);
}

/* The first communicator leaves what a process keeps, such as kernels. LeakSanitizer watches the heap. */
static void leave_nothing(const char *hosts)
{
    CHECK(setenv("COVEY_PRETEND_HOSTS", hosts, 1) == 0);
    uint64_t objects[2] = {0};
    int descriptors[2];
    int mappings[2];
    for (int life = 0; life < 2; life++) {
        check_comms(CHECK_THREADS, RANKS, NULL, run_rounds, NULL);
        descriptors[life] = count_files("/proc/self/fd");
        mappings[life] = count_mappings();
        if (on_gpu) {
            CHECK_CUDA(user_cuda.count_objects(&objects[life]));
        }
    }
    CHECK_EQUAL(descriptors[1], descriptors[0]);
    CHECK_EQUAL(mappings[1], mappings[0]);
    CHECK_EQUAL(objects[1], objects[0]);
}

static void nothing_is_left_on_one_host_or_two(void)
{
    leave_nothing("0,0,0");
    leave_nothing("0,1,0");
}

/* With any argument it goes on to the simulator's GPUs, whose compiler takes long over so many kernels. */
int main(int argc, char **argv)
{
    (void)argv;
    check_timeout(argc < 2 ? 120 : 1200);
    setenv("COVEY_INTERFACE", "lo", 1);
    setenv("COVEY_TRANSPORT", "tcp", 1);
    CHECK_RUN(nothing_is_left_on_one_host_or_two);
    if (argc >= 2) {
        check_gpu_select_simulator();
        on_gpu = true;
        CHECK_RUN(nothing_is_left_on_one_host_or_two);
    }
}
