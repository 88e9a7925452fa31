/* The sequences of calls that PyTorch's ProcessGroupNCCL, XLA and vLLM make, without those programs. */
#include "check_life.h"

enum { RANKS = 3, LARGE = 2003 /* too many floats for a small message */, MOST_COMMS = 4 };

static int blocking;

/* Polls every communicator of a process, beside the thread that makes the calls. */
typedef struct watchdog {
    pthread_mutex_t lock;
    pthread_t thread;
    ncclComm_t comms[MOST_COMMS];
    int count;
    atomic_bool stops;
} watchdog;

static void *watch(void *context)
{
    watchdog *self = context;
    while (!self->stops) {
        pthread_mutex_lock(&self->lock);
        for (int index = 0; index < self->count; index++) {
            const ncclResult_t state = state_of(self->comms[index]);
            CHECK_THAT(state == ncclSuccess || state == ncclInProgress, "%s", ncclGetLastError(NULL));
        }
        pthread_mutex_unlock(&self->lock);
        check_sleep(0.001);
    }
    return NULL;
}

static ncclComm_t watched(watchdog *self, ncclComm_t comm)
{
    pthread_mutex_lock(&self->lock);
    self->comms[self->count++] = comm;
    pthread_mutex_unlock(&self->lock);
    return comm;
}

/* It polls only if the call asks for that. */
static void settle(ncclResult_t result, ncclComm_t comm)
{
    CHECK_NCCL(result == ncclInProgress && !blocking ? state_after(comm, ncclInProgress) : result);
}

static ncclComm_t ready(ncclComm_t comm)
{
    CHECK_NCCL(blocking ? ncclSuccess : state_after(comm, ncclInProgress));
    return comm;
}

static ncclConfig_t make_config(void)
{
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = blocking;
    return config;
}

static ncclComm_t create(check_nccl_id *id, int rank, int size)
{
    ncclConfig_t config = make_config();
    ncclComm_t comm = NULL;
    const ncclResult_t result = ncclCommInitRankConfig(&comm, size, check_nccl_share_id(id, rank), rank, &config);
    settle(result, comm);
    return comm;
}

static ncclComm_t split(ncclComm_t parent, int color, int key)
{
    ncclConfig_t config = make_config();
    ncclComm_t child = NULL;
    settle(ncclCommSplit(ready(parent), color, key, &child, &config), parent);
    while (color >= 0 && !__atomic_load_n(&child, __ATOMIC_ACQUIRE)) {
        check_sleep(0.001);
    }
    ready(parent);
    return child;
}

static float value_of(int rank, int round, int index)
{
    return (float)(rank * 100000 + round * 10000 + index);
}

static float *floats(const check_nccl *self, int round)
{
    float values[LARGE];
    for (int index = 0; index < LARGE; index++) {
        values[index] = value_of(self->rank, round, index);
    }
    float *buffer = check_nccl_allocate(sizeof values);
    check_nccl_copy(self, buffer, values, sizeof values);
    return buffer;
}

static void expect(const check_nccl *self, const float *buffer, int rank, int round, int count)
{
    float values[LARGE];
    check_nccl_copy(self, values, buffer, sizeof values);
    for (int index = 0; index < LARGE; index++) {
        const float expected = index < count ? value_of(rank, round, index) : value_of(self->rank, 0, index);
        CHECK_THAT(values[index] == expected, "element %d of round %d is %g", index, round, (double)values[index]);
    }
}

static void sum(member *own, ncclComm_t comm, int bits)
{
    fill(own, bits);
    settle(queue_sum(own, ready(comm)), comm);
    check_sum(own, bits);
}

/* The first batch finds no communicator, so the open group is ended around the creation. */
static ncclComm_t batch_in_a_ring(const check_nccl *self, check_nccl_id *id)
{
    const int next = (self->rank + 1) % RANKS, previous = (self->rank + RANKS - 1) % RANKS;
    float *sent = floats(self, 1), *received = floats(self, 0);
    CHECK_NCCL(ncclGroupStart());
    CHECK_NCCL(ncclGroupEnd());
    ncclComm_t comm = create(id, self->rank, RANKS);
    CHECK_NCCL(ncclGroupStart());
    for (int count = 0; count <= LARGE; count += LARGE) { /* an empty tensor has no address */
        CHECK_NCCL(ncclGroupStart());
        CHECK_NCCL(ncclSend(count ? sent : NULL, count, ncclFloat, next, ready(comm), self->stream));
        CHECK_NCCL(ncclGroupEnd());
        CHECK_NCCL(ncclGroupStart());
        CHECK_NCCL(ncclRecv(count ? received : NULL, count, ncclFloat, previous, ready(comm), self->stream));
        CHECK_NCCL(ncclGroupEnd());
    }
    settle(ncclGroupEnd(), comm);
    expect(self, received, previous, 1, LARGE);
    return comm;
}

/* A broadcast from each rank, one of them empty. vLLM passes no input but on the root. */
static void gather_unevenly(const check_nccl *self, ncclComm_t comm)
{
    float *given = floats(self, 2), *parts[RANKS];
    CHECK_NCCL(ncclGroupStart());
    for (int root = 0; root < RANKS; root++) {
        parts[root] = floats(self, 0);
        CHECK_NCCL(ncclBroadcast(root == self->rank ? given : NULL, parts[root], (size_t)root * 5, ncclFloat, root,
                                 ready(comm), self->stream));
    }
    settle(ncclGroupEnd(), comm);
    for (int root = 0; root < RANKS; root++) {
        expect(self, parts[root], root, 2, root * 5);
    }
}

static void a_process_group_from_start_to_shutdown(int rank, int size, void *context)
{
    job *shared = context;
    member own = member_open(rank, size);
    const check_nccl *self = &own.self;
    watchdog dog = {.lock = PTHREAD_MUTEX_INITIALIZER};
    CHECK(pthread_create(&dog.thread, NULL, watch, &dog) == 0);

    ncclComm_t world = watched(&dog, batch_in_a_ring(self, &shared->ids[0]));
    ncclComm_t ends = split(world, rank == 1 ? NCCL_SPLIT_NOCOLOR : 0, rank);
    CHECK_EQUAL(ends == NULL, rank == 1);
    if (ends) {
        sum(&own, watched(&dog, ends), 5);
    }
    gather_unevenly(self, world);
    sum(&own, world, 7);

    /* A send outside a batch gets a communicator of the two ranks. Rank 2 shuts down meanwhile. */
    if (rank < 2) {
        ncclComm_t pair = watched(&dog, create(&shared->ids[1], rank, 2));
        float *buffer = floats(self, rank ? 0 : 3);
        CHECK_NCCL(ncclGroupStart());
        CHECK_NCCL(rank ? ncclRecv(buffer, LARGE, ncclFloat, 0, pair, self->stream)
                        : ncclSend(buffer, LARGE, ncclFloat, 1, pair, self->stream));
        settle(ncclGroupEnd(), pair);
        expect(self, buffer, 0, 3, LARGE);
    }

    for (int index = 0; index < dog.count; index++) {
        const ncclResult_t result = ncclCommFinalize(ready(dog.comms[index]));
        CHECK(result == ncclSuccess || result == ncclInProgress);
    }
    for (int index = 0; index < dog.count; index++) {
        ready(dog.comms[index]);
    }
    dog.stops = true;
    pthread_join(dog.thread, NULL);
    for (int index = 0; index < dog.count; index++) {
        CHECK_NCCL(ncclCommDestroy(dog.comms[index]));
    }
}

/* PyTorch aborts its communicators one by one, and the one that is stuck need not come first. */
static void an_idle_one_is_aborted_before_the_stuck_one(int rank, int size, void *context)
{
    job *shared = context;
    member own = member_open(rank, size);
    ncclComm_t idle = create(&shared->ids[0], rank, size), stuck = create(&shared->ids[1], rank, size);
    sum(&own, idle, 3);
    sum(&own, stuck, 3);
    check_meet(&shared->arrivals, size);
    if (rank == 0) {
        settle(queue_sum(&own, stuck), stuck);
    } else { /* both aborts arrive: rank 0 has not kept the idle one open */
        CHECK_EQUAL(state_after(stuck, ncclSuccess), ncclRemoteError);
        (void)queue_sum(&own, idle);
        CHECK_EQUAL(state_after(idle, ncclSuccess), ncclRemoteError);
    }
    CHECK_NCCL(ncclCommAbort(idle));
    CHECK_NCCL(ncclCommAbort(stuck));
    CHECK_OK(covey_stream_synchronize(own.self.device, own.self.stream));
}

static void *abort_it(void *comm)
{
    CHECK_NCCL(ncclCommAbort(comm));
    return NULL;
}

/* An exception in a batch leaves its group open, and PyTorch aborts on a thread of its own. */
static void another_thread_aborts_while_a_group_is_open(int rank, int size, void *context)
{
    job *shared = context;
    member own = member_open(rank, size);
    for (int registers = 0; registers < 2; registers++) {
        ncclComm_t comm = create(&shared->ids[registers], rank, size);
        ncclWindow_t window = NULL;
        CHECK_NCCL(ncclGroupStart());
        CHECK_NCCL(registers ? ncclCommWindowRegister(comm, own.buffer, COUNT, &window, 0) : queue_sum(&own, comm));
        pthread_t thread;
        CHECK(pthread_create(&thread, NULL, abort_it, comm) == 0);
        pthread_join(thread, NULL);
        CHECK_NCCL_ERROR(ncclGroupEnd(), ncclRemoteError, "abort");
        CHECK(window == NULL);
    }
    ncclComm_t next = create(&shared->ids[2], rank, size);
    sum(&own, next, 1);
    CHECK_NCCL(ncclCommDestroy(next));
}

/* PyTorch takes only ncclSuccess here, and copies the handle at once. */
static void a_window_is_registered_in_the_background(int rank, int size, void *context)
{
    job *shared = context;
    const member own = member_open(rank, size);
    ncclComm_t comm = create(&shared->ids[0], rank, size);
    if (rank == 1) {
        check_meet(&shared->arrivals, size);
    }
    ncclWindow_t window = NULL;
    CHECK_NCCL(ncclCommWindowRegister(comm, own.buffer, COUNT * sizeof(float), &window, NCCL_WIN_COLL_SYMMETRIC));
    ncclWindow_t copy = window;
    if (rank == 0) {
        CHECK_EQUAL(state_of(comm), ncclInProgress);
        check_meet(&shared->arrivals, size);
    }
    void *memory = NULL;
    CHECK_NCCL(ncclWinGetUserPtr(ready(comm), copy, &memory));
    CHECK(memory == own.buffer);
    CHECK_NCCL(ncclCommDestroy(comm));
}

/* The first stage of a pipeline ends while the next has yet to receive. */
static void a_message_outlives_its_sender(int rank, int size, void *context)
{
    job *shared = context;
    member own = member_open(rank, size);
    ncclComm_t comm = create(&shared->ids[0], rank, size);
    float *buffer = floats(&own.self, rank ? 0 : 1);
    sum(&own, comm, 3);
    if (rank == 0) {
        CHECK_NCCL(ncclSend(buffer, COUNT, ncclFloat, 1, comm, own.self.stream));
        settle(ncclCommFinalize(comm), comm);
        CHECK_NCCL(ncclCommDestroy(comm));
    }
    check_meet(&shared->arrivals, size);
    if (rank == 1) {
        CHECK_NCCL(ncclRecv(buffer, COUNT, ncclFloat, 0, comm, own.self.stream));
        expect(&own.self, buffer, 0, 1, COUNT);
        CHECK_NCCL(state_of(comm));
        CHECK_NCCL(ncclCommDestroy(comm));
    }
}

/* XLA: a thread for each device, children that share, and a permutation in which a rank may have no part. */
static void a_clique_is_split_and_permutes(int rank, int size, void *context)
{
    job *shared = context;
    member own = member_open(rank, size);
    ncclConfig_t config = make_config();
    config.splitShare = 1;
    config.maxCTAs = 2;
    ncclUniqueId id = check_nccl_share_id(shared->ids, rank);
    ncclComm_t world = NULL, child = NULL;
    const ncclResult_t result = ncclCommInitRankScalable(&world, size, rank, 1, &id, &config);
    settle(result, world);
    settle(ncclCommSplit(world, 0, -rank, &child, &config), world);
    ready(world);
    float *sent = floats(&own.self, 1), *received = floats(&own.self, 0);
    CHECK_NCCL(ncclGroupStart());
    CHECK_NCCL(rank == 0 ? ncclSend(sent, LARGE, ncclFloat, 0, child, own.self.stream) : ncclSuccess);
    CHECK_NCCL(rank == 2 ? ncclRecv(received, LARGE, ncclFloat, 2, child, own.self.stream) : ncclSuccess);
    settle(ncclGroupEnd(), child);
    expect(&own.self, received, 0, 1, rank == 2 ? LARGE : 0);
    sum(&own, world, 7);
    CHECK_NCCL(ncclCommDestroy(world));
    sum(&own, child, 7);
    CHECK_NCCL(ncclCommDestroy(child));
}

int main(void)
{
    check_timeout(240);
    check_gpu_select();
    setenv("COVEY_LOG", "off", 0);
    RUN_JOB(CHECK_PROCESSES, RANKS, -1, a_process_group_from_start_to_shutdown);
    RUN_JOB(CHECK_PROCESSES, 2, -1, a_window_is_registered_in_the_background);
    blocking = 1;
    RUN_JOB(CHECK_PROCESSES, RANKS, -1, a_process_group_from_start_to_shutdown);
    RUN_JOB(CHECK_PROCESSES, 2, -1, an_idle_one_is_aborted_before_the_stuck_one);
    RUN_ALONE(another_thread_aborts_while_a_group_is_open);
    RUN_JOB(CHECK_PROCESSES, 2, -1, a_message_outlives_its_sender);
    RUN_JOB(CHECK_THREADS, RANKS, -1, a_clique_is_split_and_permutes);
}
