#include "bindings/nccl/memory.h"
#include "check_nccl_memory.h"

enum { COUNT = 600000 }; /* too many for one hop, where registration makes no difference */

static atomic_int *arrivals;

static void meet(const check_nccl *self, int meeting)
{
    check_meet(arrivals, meeting * self->size);
}

static void on_ranks(int size, void (*function)(const check_nccl *self))
{
    *arrivals = 0;
    check_nccl_comms(CHECK_PROCESSES, size, function);
}

/* Registering anything also looks after what earlier registrations have left to do. */
static void settle(const check_nccl *self)
{
    const nccl_memory *memory = self->comm->memory;
    for (char nothing = 0; memory->has_chores; check_sleep(0.001)) {
        void *handle = NULL;
        CHECK_NCCL(ncclCommRegister(self->comm, &nothing, 0, &handle));
        CHECK_NCCL(ncclCommDeregister(self->comm, handle));
    }
}

static void *register_buffer(const check_nccl *self, void *buffer, size_t count)
{
    void *handle = NULL;
    CHECK_NCCL(ncclCommRegister(self->comm, buffer, count * sizeof(float), &handle));
    CHECK(handle);
    return handle;
}

static void allocates(int rank, int size, void *context)
{
    (void)rank, (void)size, (void)context;
    void *memory = &memory;
    CHECK_NCCL(ncclMemAlloc(&memory, 0));
    CHECK(memory == NULL);
    CHECK_NCCL(ncclMemFree(NULL));
    CHECK_NCCL_ERROR(ncclMemAlloc(NULL, 1), ncclInvalidArgument, "ptr is NULL");
    const int device = check_gpu_open(1);
    CHECK_NCCL_ERROR(ncclMemAlloc(&memory, (size_t)1 << 45), ncclUnhandledCudaError, "out of memory");
    CHECK_NCCL(ncclGroupStart());
    float *buffer = allocate(5);
    CHECK(buffer && (uintptr_t)buffer % NCCL_WIN_REQUIRED_ALIGNMENT == 0);
    CHECK_NCCL(ncclGroupEnd());
    int owner = -1;
    CHECK_CUDA(cuda.cuPointerGetAttributes(1, &(CUpointer_attribute){CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL},
                                           (void *[]){&owner}, (CUdeviceptr)(uintptr_t)buffer));
    CHECK_EQUAL(owner, device);
    check_gpu_open(0);
    CHECK_NCCL_ERROR(ncclMemFree(buffer + 1), ncclInvalidArgument, "did not come from ncclMemAlloc");
    CHECK_NCCL(ncclMemFree(buffer));
    CHECK(is_freed(buffer));
    CHECK_NCCL_ERROR(ncclMemFree(buffer), ncclInvalidArgument, "freed already");
}

static void memory_is_on_the_current_device(void)
{
    check_ranks(CHECK_PROCESSES, 1, allocates, NULL);
}

static void expect_algorithm(const check_nccl *self, float *buffer, int round, const char *algorithm)
{
    settle(self);
    sum_and_check(self, buffer, COUNT, round);
    CHECK_STRING(covey_comm_last_algorithm(self->comm->core), algorithm);
}

static void overlaps(const check_nccl *self)
{
    float *buffer = check_nccl_allocate(sizeof(float) * 2 * COUNT);
    void *whole = register_buffer(self, buffer, (size_t)2 * COUNT);
    void *half = register_buffer(self, buffer, COUNT);
    void *again = register_buffer(self, buffer, COUNT);
    expect_algorithm(self, buffer + COUNT, 0, "direct");
    CHECK_NCCL(ncclCommDeregister(self->comm, whole));
    CHECK_NCCL(ncclCommDeregister(self->comm, again));
    expect_algorithm(self, buffer, 1, "direct");
    CHECK_NCCL(ncclCommDeregister(self->comm, half));
    expect_algorithm(self, buffer, 2, "staged");

    CHECK_NCCL_ERROR(ncclCommDeregister(self->comm, half), ncclInvalidUsage, "has been deregistered");
    CHECK_NCCL(ncclCommDeregister(self->comm, NULL));
    CHECK_NCCL_ERROR(ncclCommRegister(self->comm, NULL, 4, &half), ncclInvalidArgument, "buff is NULL");
    CHECK_NCCL_ERROR(ncclCommRegister(self->comm, buffer, 4, NULL), ncclInvalidArgument, "handle is NULL");
    CHECK_NCCL_ERROR(ncclCommRegister(NULL, buffer, 4, &half), ncclInvalidArgument, "comm is NULL");
    float unshareable[4];
    CHECK_NCCL(ncclCommDeregister(self->comm, register_buffer(self, unshareable, 4)));
    register_buffer(self, buffer, COUNT); /* for good */
    meet(self, 1);
}

static void registrations_overlap_and_repeat(void)
{
    on_ranks(2, overlaps);
}

static void *allocator_hook(void *context)
{
    const check_nccl *self = context;
    check_gpu_open(self->device);
    for (int round = 0; round < 8; round++) {
        float *buffer = allocate(4);
        CHECK_NCCL(ncclCommDeregister(self->comm, register_buffer(self, buffer, 4)));
        CHECK_NCCL(ncclMemFree(buffer));
    }
    return NULL;
}

static void registers_on_another_thread(const check_nccl *self)
{
    float *small = check_nccl_allocate(sizeof *small);
    pthread_t hook;
    fill(self, small, 1, 0);
    CHECK_NCCL(ncclGroupStart());
    CHECK_NCCL(ncclAllReduce(small, small, 1, ncclFloat, ncclSum, self->comm, self->stream));
    CHECK_EQUAL(pthread_create(&hook, NULL, allocator_hook, (void *)self), 0);
    CHECK_EQUAL(pthread_join(hook, NULL), 0); /* while this thread has the communicator */
    CHECK_NCCL(ncclGroupEnd());
    expect(self, small, 1, 0, 1, 0);
    CHECK_EQUAL(pthread_create(&hook, NULL, allocator_hook, (void *)self), 0);
    for (int round = 1; round < 30; round++) {
        sum_and_check(self, small, 1, round);
    }
    CHECK_EQUAL(pthread_join(hook, NULL), 0);
}

static void other_threads_register_beside_calls(void)
{
    on_ranks(2, registers_on_another_thread);
}

/* PyTorch's allocator grows during a capture, whose default mode forbids most of CUDA to all threads. */
static void registers_at_odd_times(const check_nccl *self)
{
    float *buffer = allocate(COUNT);
    sum_and_check(self, buffer, 1, 0);
    CHECK_CUDA(cuda.cuStreamBeginCapture((CUstream)self->stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
    void *handle = register_buffer(self, buffer, COUNT);
    allocator_hook((void *)self);
    CUgraph graph = NULL;
    CHECK_CUDA(cuda.cuStreamEndCapture((CUstream)self->stream, &graph));
    CHECK_CUDA(cuda.cuGraphDestroy(graph));
    expect_algorithm(self, buffer, 1, "direct");

    CHECK_NCCL(ncclCommSuspend(self->comm, NCCL_SUSPEND_MEM));
    CHECK_NCCL(ncclCommDeregister(self->comm, handle));
    register_buffer(self, buffer, COUNT);
    CHECK_NCCL(ncclCommResume(self->comm));
    expect_algorithm(self, buffer, 2, "direct");
}

static void captures_and_suspensions_allow_it(void)
{
    on_ranks(2, registers_at_odd_times);
}

/* Rank 1 makes the call only once rank 0 has got past deregistering its buffer. */
static void deregisters_in_flight(const check_nccl *self)
{
    float *buffer = allocate(COUNT);
    void *handle = register_buffer(self, buffer, COUNT);
    expect_algorithm(self, buffer, 1, "direct");
    fill(self, buffer, COUNT, 2);
    if (self->rank == 1) {
        meet(self, 1);
    }
    CHECK_NCCL(ncclAllReduce(buffer, buffer, COUNT, ncclFloat, ncclSum, self->comm, self->stream));
    CHECK_NCCL(ncclCommDeregister(self->comm, handle));
    if (self->rank == 0) {
        CHECK(((const nccl_memory *)self->comm->memory)->has_chores);
        meet(self, 1);
    }
    expect(self, buffer, COUNT, 0, 1, 2);
    CHECK_NCCL(ncclMemFree(buffer));
    settle(self);
    CHECK(is_freed(buffer));
}

static void deregistering_waits_for_no_call(void)
{
    on_ranks(2, deregisters_in_flight);
}

/* As nccl-tests does it. */
static void drives_both(int rank, int size, void *context)
{
    (void)rank, (void)size, (void)context;
    check_nccl ranks[2] = {check_nccl_open(0, 2), check_nccl_open(1, 2)};
    ncclUniqueId id;
    CHECK_NCCL(ncclGetUniqueId(&id));
    CHECK_NCCL(ncclGroupStart());
    for (check_nccl *self = ranks; self < ranks + 2; self++) {
        check_gpu_open(self->device);
        CHECK_NCCL(ncclCommInitRank(&self->comm, 2, id, self->rank));
    }
    CHECK_NCCL(ncclGroupEnd());
    float *inputs[2], *outputs[2];
    void *handles[2];
    ncclWindow_t input_windows[2], output_windows[2];
    CHECK_NCCL(ncclGroupStart());
    for (int i = 0; i < 2; i++) {
        check_gpu_open(ranks[i].device);
        inputs[i] = allocate(64);
        outputs[i] = allocate(64);
        handles[i] = register_buffer(&ranks[i], inputs[i], 64);
        CHECK_NCCL(ncclCommWindowRegister(ranks[i].comm, inputs[i], 256, &input_windows[i], NCCL_WIN_COLL_SYMMETRIC));
        CHECK_NCCL(ncclCommWindowRegister(ranks[i].comm, outputs[i], 256, &output_windows[i], NCCL_WIN_DEFAULT));
    }
    CHECK_NCCL(ncclGroupEnd());
    for (int round = 0; round < 2; round++) {
        fill(&ranks[0], inputs[0], 64, round);
        fill(&ranks[1], inputs[1], 64, round);
        CHECK_NCCL(ncclGroupStart());
        for (int i = 0; i < 2; i++) {
            CHECK_NCCL(ncclPutSignal(inputs[i], 64, ncclFloat, 1 - i, output_windows[i], 0, 0, 0, 0, ranks[i].comm,
                                     ranks[i].stream));
            CHECK_NCCL(ncclWaitSignal(1, &(ncclWaitSignalDesc_t){1, 1 - i, 0, 0}, ranks[i].comm, ranks[i].stream));
        }
        CHECK_NCCL(ncclGroupEnd());
        expect(&ranks[0], outputs[0], 64, 1, 1, round);
        expect(&ranks[1], outputs[1], 64, 0, 0, round);
    }
    CHECK_NCCL_ERROR(ncclCommWindowDeregister(ranks[0].comm, input_windows[1]), ncclInvalidArgument,
                     "no window of this communicator");
    for (int i = 0; i < 2; i++) {
        CHECK_NCCL(ncclCommWindowDeregister(ranks[i].comm, input_windows[i]));
        CHECK_NCCL(ncclCommWindowDeregister(ranks[i].comm, output_windows[i]));
        CHECK_NCCL(ncclCommDeregister(ranks[i].comm, handles[i]));
        CHECK_NCCL(ncclCommDestroy(ranks[i].comm));
    }
    for (int i = 0; i < 2; i++) {
        CHECK_NCCL(ncclMemFree(inputs[i]));
        CHECK_NCCL(ncclMemFree(outputs[i]));
        CHECK(is_freed(inputs[i]) && is_freed(outputs[i]));
    }
}

static void one_thread_drives_two_ranks(void)
{
    check_ranks(CHECK_PROCESSES, 1, drives_both, NULL);
}

static void leaves_in_any_order(const check_nccl *self)
{
    float *buffers[3] = {allocate(COUNT), allocate(4), check_nccl_allocate(16)};
    ncclWindow_t windows[3] = {register_window(self, buffers[0], COUNT), register_window(self, buffers[1], 4),
                               register_window(self, buffers[2], 4)};
    expect_algorithm(self, buffers[0], 0, "direct");
    void *pointer = NULL;
    CHECK_NCCL(ncclWinGetUserPtr(self->comm, windows[1], &pointer));
    CHECK(pointer == buffers[1]);
    if (self->rank == 1) {
        meet(self, 1);
    }
    CHECK_NCCL(ncclCommWindowDeregister(self->comm, windows[self->rank]));
    CHECK_NCCL(ncclCommWindowDeregister(self->comm, windows[1 - self->rank]));
    CHECK_NCCL_ERROR(ncclWinGetUserPtr(self->comm, windows[1], &pointer), ncclInvalidArgument, "deregistered");
    if (self->rank == 0) { /* rank 1 never does */
        CHECK_NCCL(ncclCommWindowDeregister(self->comm, windows[2]));
        CHECK_NCCL(ncclMemFree(buffers[1]));
        settle(self);
        CHECK(is_freed(buffers[1]));
        meet(self, 1);
    }
    expect_algorithm(self, buffers[0], 1, "staged");

    ncclWindow_t window = windows[0];
    CHECK_NCCL_ERROR(ncclCommWindowRegister(self->comm, NULL, 4, &window, 0), ncclInvalidArgument, "buff is NULL");
    CHECK(window == NULL);
    CHECK_NCCL_ERROR(ncclCommWindowRegister(self->comm, buffers[0], 0, &window, 0), ncclInvalidArgument, "size is 0");
    CHECK_NCCL_ERROR(ncclCommWindowRegister(self->comm, buffers[0], 4, NULL, 0), ncclInvalidArgument, "win is NULL");
    CHECK_NCCL_ERROR(
        ncclCommWindowRegister(self->comm, buffers[0], 4, &window, NCCL_WIN_COLL_SYMMETRIC | NCCL_WIN_GIN_ONLY),
        ncclInvalidArgument, "excludes");
    CHECK_NCCL(ncclCommWindowDeregister(self->comm, NULL));
    static float on_host[4];
    window = register_window(self, self->rank == 0 ? on_host : buffers[0], 4);
    CHECK_NCCL_ERROR(ncclPutSignal(buffers[0], 1, ncclFloat, 0, window, 0, 0, 0, 0, self->comm, self->stream),
                     ncclInvalidArgument, "0 bytes of GPU memory on rank 0");
    meet(self, 2);
}

static void windows_are_deregistered_alone(void)
{
    on_ranks(2, leaves_in_any_order);
}

static uint64_t window_bytes(const check_nccl *self)
{
    covey_memory_stats stats = COVEY_MEMORY_STATS_INIT;
    CHECK_OK(covey_comm_memory_stats(self->comm->core, &stats));
    return stats.gpu_windows;
}

/* More windows than the first slab has room for. One that only rank 0 has left must keep its place. */
static void churns(const check_nccl *self)
{
    float *kept = allocate(4);
    float *buffer = allocate(4);
    ncclWindow_t half_left = register_window(self, kept, 4);
    ncclWindow_t holder = register_window(self, buffer, 4); /* so that the memory is mapped only once */
    const uint64_t before = window_bytes(self);
    CHECK_NCCL(ncclCommWindowDeregister(self->comm, self->rank == 0 ? half_left : NULL));
    for (int round = 0; round < 180; round++) {
        CHECK_NCCL(ncclCommWindowDeregister(self->comm, register_window(self, buffer, 4)));
    }
    CHECK_EQUAL(window_bytes(self), before);
    if (self->rank == 1) {
        fill(self, buffer, 4, 5);
        CHECK_NCCL(ncclPutSignal(buffer, 4, ncclFloat, 1, half_left, 0, 0, 0, 0, self->comm, self->stream));
        expect(self, kept, 4, 1, 1, 5);
    }
    CHECK_NCCL(ncclCommWindowDeregister(self->comm, holder));
}

static void left_windows_give_their_room_back(void)
{
    on_ranks(2, churns);
}

static void registers_nothing(const check_nccl *self)
{
    float *buffer = allocate(4);
    void *handle = buffer;
    ncclWindow_t window = handle;
    CHECK_NCCL(ncclCommRegister(self->comm, buffer, 16, &handle));
    CHECK_NCCL(ncclCommWindowRegister(self->comm, buffer, 16, &window, 0));
    CHECK(handle == NULL && window == NULL);
    CHECK_NCCL_ERROR(ncclSignal(0, 0, 0, 0, self->comm, self->stream), ncclInvalidArgument, "turned off");
}

static void variables_turn_it_off(void)
{
    setenv("NCCL_LOCAL_REGISTER", "0", 1);
    setenv("NCCL_WIN_ENABLE", "0", 1);
    on_ranks(1, registers_nothing);
}

int main(void)
{
    check_timeout(240);
    check_gpu_select();
    arrivals = check_shared(sizeof *arrivals);
    CHECK_RUN(memory_is_on_the_current_device);
    CHECK_RUN(registrations_overlap_and_repeat);
    CHECK_RUN(other_threads_register_beside_calls);
    CHECK_RUN(captures_and_suspensions_allow_it);
    CHECK_RUN(deregistering_waits_for_no_call);
    CHECK_RUN(one_thread_drives_two_ranks);
    CHECK_RUN(windows_are_deregistered_alone);
    CHECK_RUN(left_windows_give_their_room_back);
    CHECK_RUN(variables_turn_it_off);
}
