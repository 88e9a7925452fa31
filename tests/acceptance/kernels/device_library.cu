/* The kernels of test_device_library.py. */
#include "covey_device.h"

typedef unsigned long long u64;

/* A grid cut into scopes of one kind. */
struct Group {
    covey_device_scope scope;
    int number, thread, threads;

    __device__ explicit Group(int kind) : scope(static_cast<covey_device_scope>(kind))
    {
        const int block = blockDim.x * blockDim.y;
        const int in_grid = blockIdx.x * block + threadIdx.y * blockDim.x + threadIdx.x;
        threads = kind == COVEY_DEVICE_THREAD ? 1 : kind == COVEY_DEVICE_WARP ? 32 : block;
        number = in_grid / threads;
        thread = in_grid % threads;
    }
};

extern "C" __global__ void describe(covey_device_comm *comm, covey_device_window *window, long long *facts)
{
    *facts++ = covey_device_abi_version();
    *facts++ = covey_device_window_comm(window) == comm;
    *facts++ = covey_device_has_failed(comm);
    *facts++ = covey_device_rank(comm);
    for (int peer = 0; peer < covey_device_size(comm); peer++) {
        const int *part = static_cast<const int *>(covey_device_window_peer(window, peer, 4));
        *facts++ = covey_device_window_bytes(window, peer);
        *facts++ = covey_device_window_reaches(window, peer);
        *facts++ = part != nullptr ? *part : -1;
    }
    *facts++ = *static_cast<const int *>(covey_device_window_local(window, 8));
    for (int kind = COVEY_DEVICE_WORLD; kind <= COVEY_DEVICE_RAIL; kind++) {
        const covey_device_team team = static_cast<covey_device_team>(kind);
        *facts++ = covey_device_team_rank(comm, team);
        for (int member = 0; member < covey_device_team_size(comm, team); member++) {
            *facts++ = covey_device_team_peer(comm, team, member);
        }
    }
}

/* In each round every thread passes a number to the next rank, and adds what it was passed to its sum. */
extern "C" __global__ void pass_around(covey_device_window *window, int *sums, int first, int rounds, int scope)
{
    const Group group(scope);
    covey_device_comm *comm = covey_device_window_comm(window);
    const int rank = covey_device_rank(comm), next = (rank + 1) % covey_device_size(comm);
    const int own = group.number * group.threads + group.thread;
    for (int round = first; round < first + rounds; round++) {
        covey_device_put_value(window, next, 4 * own, (rank + 1) * 1000 * round + own, 4);
        if (!covey_device_window_reaches(window, next)) {
            covey_device_flush(window, group.scope);
        }
        covey_device_barrier(comm, COVEY_DEVICE_WORLD, group.number, COVEY_DEVICE_ACQUIRE_RELEASE, group.scope);
        const int passed = *static_cast<const int *>(covey_device_window_local(window, 4 * own));
        covey_device_barrier_arrive(comm, COVEY_DEVICE_WORLD, group.number, COVEY_DEVICE_RELEASE, group.scope);
        sums[own] += passed;
        covey_device_barrier_wait(comm, COVEY_DEVICE_WORLD, group.number, COVEY_DEVICE_ACQUIRE, group.scope);
        /* A smaller team on the same index must not put the ranks' counts out of step. */
        const covey_device_team team = round % 2 ? COVEY_DEVICE_NEAR : COVEY_DEVICE_RAIL;
        covey_device_barrier(comm, team, group.number, COVEY_DEVICE_RELAXED, group.scope);
    }
}

/* Each scope puts its piece to the next rank, copies out what the previous one put, and gets its own piece back. */
extern "C" __global__ void put_and_get(covey_device_window *window, const char *input, char *arrived, char *returned,
                                       int bytes, int offset, int round, int scope)
{
    const Group group(scope);
    covey_device_comm *comm = covey_device_window_comm(window);
    const int next = (covey_device_rank(comm) + 1) % covey_device_size(comm), start = group.number * bytes;
    covey_device_put(window, next, offset + start, input + start, bytes, group.scope);
    covey_device_signal(window, next, group.number, round % 2 ? 1 : round,
                        round % 2 ? COVEY_DEVICE_SIGNAL_ADD : COVEY_DEVICE_SIGNAL_SET, group.scope);
    covey_device_signal_wait(window, group.number, round, group.scope);
    covey_device_copy(arrived + start, covey_device_window_local(window, offset + start), bytes, group.scope, nullptr,
                      0);
    covey_device_flush(window, group.scope);
    covey_device_get(window, next, offset + start, returned + start, bytes, group.scope);
    covey_device_counter_add(window, group.number, group.scope);
    covey_device_counter_wait(window, group.number, round, group.scope);
    const bool counted = covey_device_counter_read(window, group.number) == static_cast<u64>(round) &&
                         covey_device_signal_read(window, group.number) == static_cast<u64>(round);
    for (int i = group.thread; i < bytes; i += group.threads) {
        returned[start + i] += counted ? 1 : 2;
    }
}

/* Every thread adds to rank 0's first element, and one puts a value of each size after it. */
extern "C" __global__ void add_up(covey_device_window *window, u64 *before, u64 bits, int type)
{
    covey_device_atomic_add(window, 0, 0, static_cast<covey_device_type>(type), bits, &before[threadIdx.x]);
    const int rank = covey_device_rank(covey_device_window_comm(window));
    for (int bytes = 1; bytes <= 8 && threadIdx.x == 0; bytes *= 2) {
        covey_device_put_value(window, 0, 16 * (rank + 1) + bytes, 0x0807060504030201ull * (rank + bytes), bytes);
    }
    covey_device_flush(window, COVEY_DEVICE_BLOCK);
}

/* One scope copies to `first`, and from there to any `second`, by way of shared memory if the data fits. */
extern "C" __global__ void copy(char *first, char *second, const char *input, int bytes, int scope, int scratch_bytes)
{
    __shared__ __align__(16) char scratch[16384];
    const Group group(scope);
    covey_device_copy(first, input, bytes, group.scope, scratch_bytes != 0 ? scratch : nullptr, scratch_bytes);
    if (second == nullptr) {
        return;
    }
    if (bytes <= 4096) {
        covey_device_copy(scratch + 4096, first, bytes, group.scope, scratch, 4096);
        covey_device_copy(second, scratch + 4096, bytes, group.scope, scratch, 4096);
    } else {
        covey_device_copy(second, first, bytes, group.scope, scratch, scratch_bytes);
    }
}

/* The inputs lie `stride` bytes apart. The second output is the last of them. */
extern "C" __global__ void reduce(char *output, char *input, int stride, int inputs, int count, int type, int op,
                                  int scope, int scratch_bytes)
{
    __shared__ __align__(16) char scratch[16384];
    const void *from[9];
    for (int i = 0; i < inputs; i++) {
        from[i] = input + i * stride;
    }
    void *to[] = {output, input + (inputs - 1) * stride};
#ifdef TYPE
    type = TYPE;
    op = COVEY_DEVICE_SUM;
#endif
    covey_device_reduce_copy(to, 2, from, inputs, count, static_cast<covey_device_type>(type),
                             static_cast<covey_device_op>(op), Group(scope).scope, scratch, scratch_bytes);
}

/* Each block passes its piece round the ring twice, to be kept and to be added, with a packet from each thread
 * in between. Then all three ranks exchange those packets. */
extern "C" __global__ void stream(covey_device_flow *flow, const char *input, char *kept, char *added,
                                  unsigned *packets, int bytes)
{
    __shared__ covey_device_channel channel;
    covey_device_channel_open(&channel, flow, blockIdx.x);
    const int rank = covey_device_channel_rank(&channel), size = covey_device_channel_size(&channel);
    const int next = (rank + 1) % size, previous = (rank + size - 1) % size, start = blockIdx.x * bytes;
    unsigned *own = packets + 4 * (blockIdx.x * blockDim.x + threadIdx.x);
    const covey_device_packet packet = {{own[0], own[1], own[2], own[3]}};
    covey_device_packet received;
    for (int turn = 0; turn < 2; turn++) {
        if ((rank == 0) == (turn == 0)) {
            covey_device_channel_send(&channel, next, input + start, bytes);
            covey_device_channel_send_packet(&channel, next, &packet);
            covey_device_channel_send(&channel, next, input + start, bytes / 2 * 2);
        } else {
            covey_device_channel_receive(&channel, previous, kept + start, bytes);
            covey_device_channel_receive_packet(&channel, previous, &received);
            covey_device_channel_receive_reduce(&channel, previous, added + start, input + start, bytes / 2 * 2,
                                                COVEY_DEVICE_UINT8, COVEY_DEVICE_SUM);
        }
    }
    covey_device_packet all[3] = {packet, packet, packet};
    covey_device_channel_broadcast_packet(&channel, &packet);
    covey_device_channel_gather_packets(&channel, 0, 2, all);
    covey_device_channel_gather_packets(&channel, 2, 1, all + 2);
    for (int i = 0; i < 4; i++) {
        own[i] = received.words[i] + 2 * all[0].words[i] + 4 * all[1].words[i] + 8 * all[2].words[i];
    }
    covey_device_channel_close(&channel);
}

/* Rank 0 sends, and rank 1 receives. While the ring holds it all, they can run one after the other. */
extern "C" __global__ void one_way(covey_device_flow *flow, const char *input, char *kept, char *added,
                                   covey_device_packet *packets, int bytes)
{
    __shared__ covey_device_channel channel;
    covey_device_channel_open(&channel, flow, 0);
    if (covey_device_channel_rank(&channel) == 0) {
        covey_device_channel_send(&channel, 1, input, bytes);
        covey_device_channel_send_packet(&channel, 1, &packets[threadIdx.x]);
        covey_device_channel_send(&channel, 1, input, bytes);
    } else {
        covey_device_channel_receive(&channel, 0, kept, bytes);
        covey_device_channel_receive_packet(&channel, 0, &packets[threadIdx.x]);
        covey_device_channel_receive_reduce(&channel, 0, added, input, bytes, COVEY_DEVICE_UINT8, COVEY_DEVICE_SUM);
    }
    covey_device_channel_close(&channel);
}

/* Waits in one of several ways for what rank 1 never does, and stores every thread's status. */
extern "C" __global__ void wait_in_vain(covey_device_window *window, covey_device_flow *flow, int *statuses, int way)
{
    __shared__ covey_device_channel channel;
    covey_device_comm *comm = covey_device_window_comm(window);
    covey_device_status status = covey_device_channel_open(&channel, flow, 0);
    covey_device_packet packet = {};
    covey_device_patience patience = {};
    if (way == 0) {
        status = covey_device_signal_wait(window, 5, 7, COVEY_DEVICE_BLOCK);
    } else if (way == 1) {
        status = covey_device_signal_wait_for(window, 5, 7, 100000000, COVEY_DEVICE_WARP);
    } else if (way == 2) {
        status = covey_device_counter_wait(window, 3, 2, COVEY_DEVICE_THREAD);
    } else if (way == 3) {
        status = covey_device_barrier(comm, COVEY_DEVICE_WORLD, 9, COVEY_DEVICE_ACQUIRE, COVEY_DEVICE_BLOCK);
    } else if (way == 4) {
        status = covey_device_channel_receive_packet(&channel, 1, &packet);
        status = packet.words[3] == ~0u ? status : COVEY_DEVICE_OK;
    } else if (way == 5) {
        status = covey_device_channel_receive(&channel, 1, statuses, 64);
    } else if (way == 8) {
        status = covey_device_signal_wait_for(window, 5, 7, 0, COVEY_DEVICE_BLOCK);
    }
    while ((way == 6 || way == 7) && status == COVEY_DEVICE_OK) {
        status = way == 6 ? covey_device_channel_send_packet(&channel, 1, &packet)
                          : covey_device_keep_waiting(comm, &patience, 1);
    }
    const bool closed_well = covey_device_channel_close(&channel) == COVEY_DEVICE_OK;
    statuses[threadIdx.x] =
        status == COVEY_DEVICE_FAILED && covey_device_has_failed(comm) && closed_well == (way < 4 || way > 6);
}

/* The window comes as a bare handle, as it would to a kernel that Covey does not launch. */
extern "C" __global__ void err(u64 handle, covey_device_flow *flow, int *refused, int way, int peer, long long offset,
                               int number)
{
    __shared__ covey_device_channel channel;
    covey_device_window *window = reinterpret_cast<covey_device_window *>(handle);
    const covey_device_scope block = COVEY_DEVICE_BLOCK;
    covey_device_status status = COVEY_DEVICE_OK;
    if (way == 0) {
        status = covey_device_put(window, peer, offset, refused, number, block);
    } else if (way == 1) {
        status = covey_device_get(window, peer, offset, refused, number, block);
    } else if (way == 2) {
        status = covey_device_put_value(window, peer, offset, 1, number);
    } else if (way == 3) {
        status = covey_device_atomic_add(window, peer, offset, static_cast<covey_device_type>(number), 1, nullptr);
    } else if (way == 4) {
        status = covey_device_signal(window, peer, number, 1, COVEY_DEVICE_SIGNAL_ADD, block);
    } else if (way == 5) {
        status = covey_device_signal_wait(window, number, 0, block);
    } else if (way == 6) {
        status = covey_device_window_peer(window, peer, offset) == nullptr ? COVEY_DEVICE_FAILED : COVEY_DEVICE_OK;
    } else if (way == 7) {
        status = covey_device_barrier(covey_device_window_comm(window), COVEY_DEVICE_RAIL, number, COVEY_DEVICE_RELAXED,
                                      block);
    } else if (way == 10) {
        status = covey_device_put(window, peer, offset, refused, 64, static_cast<covey_device_scope>(number));
    } else if (way == 11) {
        status = covey_device_signal(window, peer, 0, 1, static_cast<covey_device_signal_op>(number), block);
    } else {
        covey_device_channel_open(&channel, flow, static_cast<int>(offset));
        status = way == 8 ? covey_device_channel_send(&channel, peer, refused, number)
                          : covey_device_channel_receive(&channel, peer, refused, number);
        covey_device_channel_close(&channel);
    }
    refused[threadIdx.x] = status == COVEY_DEVICE_FAILED;
}
