/* Windows, registered buffers, groups and requests in GPU memory, real or simulated. */
#include "comm/region.h"
#include "comm_check.h"
#include "tests/simulator/check_gpu.h"

#define COUNT ((size_t)1031)
#define BYTES (COUNT * sizeof(int32_t))

static void upload(const covey_comm *comm, void *memory, int round)
{
    int32_t data[COUNT];
    fill_terms(comm, data, COUNT, round);
    CHECK_CUDA(user_cuda.cuMemcpyHtoD((CUdeviceptr)memory, data, BYTES));
    CHECK_CUDA(covey_cuda.cuStreamSynchronize(NULL));
}

static void check_holds_terms(const void *memory, int rank, int round)
{
    int32_t data[COUNT];
    CHECK_CUDA(user_cuda.cuMemcpyDtoH(data, (CUdeviceptr)memory, BYTES));
    for (size_t index = 0; index < COUNT; index++) {
        CHECK_EQUAL(data[index], term(rank, index, round));
    }
}

static void check_holds_sums(const covey_comm *comm, const void *memory, int round)
{
    int32_t data[COUNT];
    CHECK_CUDA(user_cuda.cuMemcpyDtoH(data, (CUdeviceptr)memory, BYTES));
    check_sums(comm, data, COUNT, round);
}

static void *allocate(void)
{
    CUdeviceptr memory = 0;
    CHECK_CUDA(covey_cuda.cuMemAlloc(&memory, BYTES));
    return (void *)memory; /* NOLINT(performance-no-int-to-ptr) */
}

static void sum_in(covey_comm *comm, void *memory, int round)
{
    upload(comm, memory, round);
    CHECK_OK(covey_all_reduce(comm, memory, memory, COUNT, COVEY_INT32, COVEY_SUM, NULL));
    CHECK_OK(covey_comm_synchronize(comm));
    check_holds_sums(comm, memory, round);
}

static void use_window(covey_comm *comm, covey_window *window, bool shared)
{
    const int peer = 1 - covey_comm_rank(comm);
    CHECK_EQUAL(covey_window_is_shared(window), shared);
    CHECK_EQUAL(covey_window_device(window), covey_comm_device(comm));
    upload(comm, covey_window_local(window), 1);
    CHECK_OK(covey_barrier(comm, NULL));
    if (shared) {
        check_holds_terms(covey_window_peer(window, peer), peer, 1);
    }
    CHECK_OK(covey_barrier(comm, NULL));
    sum_in(comm, covey_window_local(window), 2);
    CHECK_OK(covey_window_free(window));
}

static void use_windows(covey_comm *comm, void *shared)
{
    const int device = check_gpu_open(covey_comm_rank(comm));
    covey_window *window = NULL;
    CHECK_OK(covey_window_allocate(comm, BYTES, device, &window));
    use_window(comm, window, *(bool *)shared);

    void *memory = allocate();
    CHECK_OK(covey_window_register(comm, memory, BYTES, &window));
    use_window(comm, window, *(bool *)shared);

    covey_buffer *buffer = NULL;
    CHECK_OK(covey_buffer_register(comm, memory, BYTES, &buffer));
    CHECK_EQUAL(covey_buffer_is_shared(buffer), *(bool *)shared);
    sum_in(comm, memory, 3);
    CHECK_OK(covey_buffer_deregister(buffer));
    CHECK_CUDA(covey_cuda.cuMemFree((CUdeviceptr)memory));
}

static void use_windows_on_threads(int rank, int size, void *shared)
{
    (void)rank, (void)size;
    check_comms(CHECK_THREADS, 2, NULL, use_windows, shared);
}

static void peers_reach_windows(void)
{
    check_comms(CHECK_PROCESSES, 2, NULL, use_windows, &(bool){true});
    check_ranks(CHECK_PROCESSES, 1, use_windows_on_threads, &(bool){true});
}

static void without_peer_access_windows_stage(void)
{
    CHECK(setenv("COVEY_PEER_ACCESS", "off", 1) == 0);
    check_comms(CHECK_PROCESSES, 2, NULL, use_windows, &(bool){false});
    CHECK(unsetenv("COVEY_PEER_ACCESS") == 0);
}

static void release_under_a_peer(covey_comm *parent, void *context)
{
    (void)context;
    const bool is_owner = covey_comm_rank(parent) == 0;
    covey_config config = COVEY_CONFIG_INIT;
    config.device = check_gpu_open(covey_comm_rank(parent));
    covey_comm *comm = NULL;
    CHECK_OK(covey_comm_split(parent, 0, 0, &config, &comm));
    void *memory = allocate();
    for (int closing = 0; closing < 2; closing++) {
        covey_buffer *buffer = NULL;
        uint64_t reference = 0;
        if (is_owner) {
            upload(comm, memory, closing);
            CHECK_OK(covey_buffer_register(comm, memory, BYTES, &buffer));
            reference = covey_region_find(comm, memory, BYTES, COVEY_MEMORY_GPU);
        }
        CHECK_OK(covey_broadcast(parent, &reference, &reference, 1, COVEY_UINT64, 0, NULL));
        CHECK(reference != 0);
        check_holds_terms(covey_region_resolve(comm, 0, reference), 0, closing);
        CHECK_OK(covey_barrier(parent, NULL));
        if (is_owner) {
            CHECK_OK(closing ? covey_comm_close(comm) : covey_buffer_deregister(buffer));
        }
        CHECK_OK(covey_barrier(parent, NULL));
        CHECK(is_owner || covey_region_resolve(comm, 0, reference) == NULL);
        CHECK_OK(covey_barrier(parent, NULL));
    }
    CHECK_OK(covey_comm_close(is_owner ? NULL : comm));
    CHECK_CUDA(covey_cuda.cuMemFree((CUdeviceptr)memory));
}

static void peers_have_unmapped_when_deregister_or_close_returns(void)
{
    check_comms(CHECK_PROCESSES, 2, NULL, release_under_a_peer, NULL);
}

static void mix_kinds(covey_comm *comm, void *context)
{
    (void)context;
    const int device = check_gpu_open(covey_comm_rank(comm));
    void *memory = allocate();
    int32_t on_host = 0;
    covey_options options = COVEY_OPTIONS_INIT;
    CHECK_ERROR(covey_all_reduce(comm, &on_host, memory, 1, COVEY_INT32, COVEY_SUM, NULL), COVEY_ERROR_ARGUMENT,
                "input is in host memory and output in GPU memory");
    options.scalar = memory;
    CHECK_ERROR(covey_all_reduce(comm, &on_host, &on_host, 1, COVEY_INT32, COVEY_PREMUL_SUM, &options),
                COVEY_ERROR_ARGUMENT, "scalar is in GPU memory");
    options.memory = COVEY_MEMORY_GPU;
    CHECK_ERROR(covey_send(comm, &on_host, 1, COVEY_INT32, 0, 0, &options), COVEY_ERROR_ARGUMENT, "pageable");
    CHECK_CUDA(covey_cuda.cuMemFree((CUdeviceptr)memory));

    covey_window *window = NULL;
    CHECK_ERROR(covey_window_allocate(comm, 8, covey_comm_rank(comm) ? device : COVEY_DEVICE_HOST, &window),
                COVEY_ERROR_MISMATCH, "rank 0 passed host memory, rank 1 passed GPU memory");
}

static void mixed_kinds_of_memory_are_named(void)
{
    check_comms(CHECK_PROCESSES, 2, NULL, mix_kinds, NULL);
}

static void group_both_kinds(covey_comm *comm, void *context)
{
    (void)context;
    const int rank = covey_comm_rank(comm);
    check_gpu_open(rank);
    void *memory = allocate();
    int32_t on_host[5];
    int32_t message = 7 * rank;
    upload(comm, memory, 1);
    fill_terms(comm, on_host, 5, 2);
    CHECK_OK(covey_group_begin());
    if (rank == 1) {
        CHECK_OK(covey_send(comm, &message, 1, COVEY_INT32, 0, 0, NULL));
    }
    CHECK_OK(covey_all_reduce(comm, memory, memory, COUNT, COVEY_INT32, COVEY_SUM, NULL));
    CHECK_OK(covey_all_reduce(comm, on_host, on_host, 5, COVEY_INT32, COVEY_SUM, NULL));
    if (rank == 0) {
        CHECK_OK(covey_recv(comm, &message, 1, COVEY_INT32, 1, 0, NULL));
    }
    CHECK_OK(covey_group_end(NULL));
    CHECK_OK(covey_comm_synchronize(comm));
    CHECK_EQUAL(message, 7);
    check_sums(comm, on_host, 5, 2);
    check_holds_sums(comm, memory, 1);
}

static void messages_do_not_reorder_a_group_of_both_kinds(void)
{
    check_comms(CHECK_PROCESSES, 2, NULL, group_both_kinds, NULL);
}

static void set_flag(void *flag)
{
    atomic_store((atomic_bool *)flag, true);
}

static void drive_two_ranks(int unused_rank, int unused_size, void *context)
{
    (void)unused_rank, (void)unused_size, (void)context;
    static atomic_bool done;
    covey_comm *comms[2];
    void *memory[2];
    int devices[2];
    for (int rank = 0; rank < 2; rank++) {
        devices[rank] = check_gpu_open(rank);
        memory[rank] = allocate();
    }
    CHECK_OK(covey_comm_create_all(2, devices, NULL, comms));
    for (int round = 0; round < 3; round++) {
        covey_request *request = NULL;
        CHECK_OK(covey_group_begin());
        for (int rank = 0; rank < 2; rank++) {
            check_gpu_open(rank);
            upload(comms[rank], memory[rank], round);
            CHECK_OK(covey_all_reduce(comms[rank], memory[rank], memory[rank], COUNT, COVEY_INT32, COVEY_SUM, NULL));
        }
        CHECK_OK(covey_group_end(round == 0 ? NULL : &request));
        if (round == 1) {
            CHECK_OK(covey_request_wait(request));
        } else if (round == 2) {
            CHECK_OK(covey_request_notify(request, set_flag, &done));
            while (!done) {
                check_sleep(0.001);
            }
            CHECK_OK(covey_request_test(request));
        }
        covey_request_free(request);
        for (int rank = 0; rank < 2; rank++) {
            check_gpu_open(rank);
            check_holds_sums(comms[rank], memory[rank], round); /* the copy waits for the default stream */
        }
    }
    close_all(comms, 2);
}

static void one_thread_drives_ranks_through_a_group(void)
{
    check_ranks(CHECK_PROCESSES, 1, drive_two_ranks, NULL);
}

int main(void)
{
    check_timeout(240);
    check_gpu_select();
    CHECK_RUN(peers_have_unmapped_when_deregister_or_close_returns);
    CHECK_RUN(mixed_kinds_of_memory_are_named);
    CHECK_RUN(messages_do_not_reorder_a_group_of_both_kinds);
    CHECK_RUN(peers_reach_windows);
    CHECK_RUN(without_peer_access_windows_stage);
    CHECK_RUN(one_thread_drives_ranks_through_a_group);
}
