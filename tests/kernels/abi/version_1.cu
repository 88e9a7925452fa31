/* Calls every function of version 1 of the device ABI. The LTO-IR beside it was made from this file, and stands for
 * kernels that users built then: neither may change. Functions that are added later get a file of their own.
 *
 * One block of 64 threads on each of two ranks, with windows of 8 KiB. `result` gets the first line whose expectation
 * failed, or -1. */
#include "covey_device.h"

#define THREADS 64
#define EXPECT(condition) ((condition) ? 0 : atomicCAS(result, 0, __LINE__))
#define SUCCEEDS(call) EXPECT((call) == COVEY_DEVICE_OK)

typedef unsigned long long word;

/* The parts of a window, in ints. */
enum { OWN = 0, PUT = 64, GOT = 128, COPY = 192, SUM = 256, RECEIVED = 320, REDUCED = 384, WORDS = 448 };

static __device__ int value_of(int rank)
{
    return 1000 * (rank + 1) + (int)threadIdx.x;
}

static __device__ void take_call(const covey_device_launch *launch, covey_device_comm *comm, int never, int *result)
{
    __shared__ covey_device_call call;
    SUCCEEDS(covey_device_call_begin(&call, launch, 0));
    const int rank = covey_device_call_rank(&call), peer = 1 - rank;
    EXPECT(rank == covey_device_rank(comm) && covey_device_call_size(&call) == 2);
    EXPECT(covey_device_call_comm(&call) == comm);
    EXPECT(covey_device_first_stage(&call) == 0 && covey_device_last_stage(&call) >= 1);
    if (threadIdx.x < 2) {
        covey_device_greet(&call, threadIdx.x, 0, 70 + rank);
    }
    covey_device_packet packet = {{(unsigned)value_of(rank), 1, 2, 3}};
    covey_device_packet_send(&call, peer, threadIdx.x, packet);
    SUCCEEDS(covey_device_await_greetings(&call, 1));
    EXPECT(covey_device_greeting(&call, peer, 0) == (word)(70 + peer));
    for (unsigned polls = 0; !covey_device_packet_poll(&call, peer, threadIdx.x, &packet) &&
                             covey_device_call_keep_waiting(&call, &polls) == COVEY_DEVICE_OK;) {
    }
    EXPECT(packet.words[0] == (unsigned)value_of(peer) && packet.words[3] == 3);
    covey_device_arrive(&call, 1);
    SUCCEEDS(covey_device_await(&call, 1));
    if (never) {
        EXPECT(covey_device_has_large_staging(&call) && covey_device_staging(&call, rank, 0));
        EXPECT(covey_device_shares_large_staging(&call) && covey_device_resolve(comm, peer, never));
        covey_device_report_size(&call, rank, peer, 1, 2);
    }
    EXPECT(!covey_device_call_leave(&call));
    covey_device_call_end(&call, 0);
}

static __device__ void ask_and_meet(covey_device_comm *comm, int rank, int *result)
{
    EXPECT(covey_device_abi_version() >= 1 && covey_device_size(comm) == 2);
    EXPECT(covey_device_team_size(comm, COVEY_DEVICE_NEAR) == 2);
    EXPECT(covey_device_team_rank(comm, COVEY_DEVICE_WORLD) == rank);
    EXPECT(covey_device_team_peer(comm, COVEY_DEVICE_RAIL, 0) == rank);
    EXPECT(!covey_device_has_failed(comm) && !covey_device_ask_for_failure(comm));
    covey_device_patience patience = {};
    SUCCEEDS(covey_device_keep_waiting(comm, &patience, -1));
    SUCCEEDS(covey_device_barrier(comm, COVEY_DEVICE_WORLD, 0, COVEY_DEVICE_ACQUIRE_RELEASE, COVEY_DEVICE_BLOCK));
    SUCCEEDS(covey_device_barrier_arrive(comm, COVEY_DEVICE_NEAR, 1, COVEY_DEVICE_RELEASE, COVEY_DEVICE_BLOCK));
    SUCCEEDS(covey_device_barrier_wait(comm, COVEY_DEVICE_NEAR, 1, COVEY_DEVICE_ACQUIRE, COVEY_DEVICE_BLOCK));
}

static __device__ void use_window(covey_device_window *window, int *local, int rank, int *result)
{
    const int peer = 1 - rank, own = threadIdx.x;
    EXPECT(covey_device_window_bytes(window, peer) == 8192 && covey_device_window_reaches(window, peer));
    EXPECT(covey_device_window_peer(window, rank, 4 * PUT) == local + PUT);
    SUCCEEDS(covey_device_put(window, peer, 4 * PUT, local + OWN, 4 * THREADS, COVEY_DEVICE_BLOCK));
    SUCCEEDS(covey_device_get(window, peer, 4 * OWN, local + GOT, 4 * THREADS, COVEY_DEVICE_BLOCK));
    if (own == 0) {
        word before = 1;
        SUCCEEDS(covey_device_put_value(window, peer, 4 * WORDS, 50 + rank, 4));
        SUCCEEDS(covey_device_atomic_add(window, peer, 4 * (WORDS + 1), COVEY_DEVICE_INT32, 60 + rank, &before));
        EXPECT(before == 0);
    }
    SUCCEEDS(covey_device_counter_add(window, 2, COVEY_DEVICE_BLOCK));
    SUCCEEDS(covey_device_counter_wait(window, 2, 1, COVEY_DEVICE_BLOCK));
    SUCCEEDS(covey_device_flush(window, COVEY_DEVICE_BLOCK));
    SUCCEEDS(covey_device_signal(window, peer, 3, 5, COVEY_DEVICE_SIGNAL_SET, COVEY_DEVICE_BLOCK));
    SUCCEEDS(covey_device_signal_wait(window, 3, 5, COVEY_DEVICE_BLOCK));
    SUCCEEDS(covey_device_signal_wait_for(window, 3, 5, 1000000000, COVEY_DEVICE_WARP));
    EXPECT(covey_device_signal_read(window, 3) == 5 && covey_device_counter_read(window, 2) == 1);
    EXPECT(local[PUT + own] == value_of(peer) && local[GOT + own] == value_of(peer));
    EXPECT(local[WORDS] == 50 + peer && local[WORDS + 1] == 60 + peer);

    covey_device_copy(local + COPY, local + GOT, 4 * THREADS, COVEY_DEVICE_BLOCK, 0, 0);
    void *const outputs[] = {local + SUM};
    const void *const inputs[] = {local + OWN, local + COPY};
    covey_device_reduce_copy(outputs, 1, inputs, 2, THREADS, COVEY_DEVICE_INT32, COVEY_DEVICE_SUM, COVEY_DEVICE_BLOCK,
                             0, 0);
    EXPECT(local[SUM + own] == value_of(0) + value_of(1));
}

static __device__ void use_flow(covey_device_flow *flow, int *local, int rank, int *result)
{
    __shared__ covey_device_channel channel;
    const int peer = 1 - rank;
    SUCCEEDS(covey_device_channel_open(&channel, flow, 0));
    EXPECT(covey_device_channel_rank(&channel) == rank && covey_device_channel_size(&channel) == 2);
    EXPECT(covey_device_channel_slot_bytes(&channel) >= 16 * THREADS);
    covey_device_packet packet = {{(unsigned)value_of(rank), 1, 2, 3}};
    SUCCEEDS(covey_device_channel_send(&channel, peer, local + OWN, 4 * THREADS));
    SUCCEEDS(covey_device_channel_send(&channel, peer, local + OWN, 4 * THREADS));
    SUCCEEDS(covey_device_channel_send_packet(&channel, peer, &packet));
    SUCCEEDS(covey_device_channel_receive(&channel, peer, local + RECEIVED, 4 * THREADS));
    SUCCEEDS(covey_device_channel_receive_reduce(&channel, peer, local + REDUCED, local + OWN, THREADS,
                                                 COVEY_DEVICE_INT32, COVEY_DEVICE_MAX));
    SUCCEEDS(covey_device_channel_receive_packet(&channel, peer, &packet));
    covey_device_packet all[2] = {};
    SUCCEEDS(covey_device_channel_broadcast_packet(&channel, &packet));
    SUCCEEDS(covey_device_channel_gather_packets(&channel, 0, 2, all));
    EXPECT(all[peer].words[0] == (unsigned)value_of(rank));
    SUCCEEDS(covey_device_channel_close(&channel));
    EXPECT(local[RECEIVED + threadIdx.x] == value_of(peer) && local[REDUCED + threadIdx.x] == value_of(1));
    EXPECT(packet.words[0] == (unsigned)value_of(peer));
}

static __device__ void use_lines_and_words(word *words, int *result)
{
    covey_device_line *line = (covey_device_line *)words;
    EXPECT(!covey_device_line_has_flag(covey_device_line_poll(line), 9));
    covey_device_line_send(line, 9, 0x123456789ull);
    const covey_device_line seen = covey_device_line_poll(line);
    EXPECT(covey_device_line_has_flag(seen, 9) && covey_device_line_value(seen) == 0x123456789ull);
    covey_device_word_store(words + 2, 11);
    covey_device_fence();
    covey_device_word_release(words + 3, 12);
    EXPECT(covey_device_word_poll(words + 2) == 11 && covey_device_word_acquire(words + 3) == 12);
    EXPECT(covey_device_count(words + 4) == 0 && covey_device_count(words + 4) == 1);
    const word before = covey_device_clock();
    covey_device_sleep(100);
    EXPECT(covey_device_clock() >= before);
}

/* `never` is 0: what it guards is linked, but cannot run on every machine. */
extern "C" __global__ void version_1(const __grid_constant__ covey_device_launch launch, covey_device_window *window,
                                     covey_device_flow *flow, int never, int *result)
{
    covey_device_follow_stream();
    covey_device_comm *comm = covey_device_window_comm(window);
    const int rank = covey_device_rank(comm);
    int *local = (int *)covey_device_window_local(window, 0);
    local[OWN + threadIdx.x] = value_of(rank);
    take_call(&launch, comm, never, result);
    ask_and_meet(comm, rank, result);
    use_window(window, local, rank, result);
    use_flow(flow, local, rank, result);
    if (threadIdx.x == 0) {
        use_lines_and_words((word *)(local + WORDS + 4), result);
    }
    if (never && covey_device_multicast_supports(COVEY_DEVICE_FLOAT32, COVEY_DEVICE_SUM)) {
        void *everywhere = covey_device_window_multicast(window, 0);
        covey_device_packet packet;
        covey_device_multicast_fence(COVEY_DEVICE_BLOCK);
        covey_device_multicast_load(&packet, everywhere, COVEY_DEVICE_FLOAT32, COVEY_DEVICE_SUM);
        covey_device_multicast_store(everywhere, &packet);
        covey_device_multicast_reduce(everywhere, &packet, COVEY_DEVICE_FLOAT32, COVEY_DEVICE_SUM);
    }
    __syncthreads();
    atomicCAS(result, 0, -1);
}
