/* Collectives through the switch, and the kernel of the self-check.
 *
 * Each rank's staging has two halves, for odd and even chunks, each with a slot for every rank. A chunk of every piece
 * passes through three phases, each a stage behind the one before:
 *     push     a rank copies it from its input to its own staging
 *     spread   the piece's owner loads the reduction of all stagings, or its own input, and stores that to all
 * stagings, or to its own output pull     a rank copies it from its own staging to its output Only the owner computes a
 * result, so all ranks get the same bits. A thread has the same packets of every slot in all phases and on all ranks.
 * So blocks meet only their counterparts, and a push may reuse what the thread has just pulled.
 *
 * Work starts after the greetings, when the peers' earlier calls have ended. The last stage touches no peer's memory,
 * so a rank that has ended the call may free its staging. */
#include "invalid.cuh"
#include "multicast_arguments.h"

typedef covey_multicast_arguments Arguments;

constexpr unsigned IN_FLIGHT = 4; /* loads of one thread */

template <class T> __device__ __forceinline__ T *at(u64 address)
{
    return reinterpret_cast<T *>(address);
}

/* One chunk of one piece. */
struct Chunk {
    u64 in_piece, in_whole, in_staging; /* offsets */
    unsigned bytes;
};

__device__ __forceinline__ Chunk chunk_of(const Arguments &arguments, int size, int owner, unsigned index)
{
    const u64 in_piece = static_cast<u64>(index) * arguments.slot_bytes;
    const u64 in_whole = owner * arguments.piece_bytes + in_piece;
    const u64 end = min((owner + 1) * arguments.piece_bytes, arguments.whole_bytes);
    const u64 bytes = min(end - min(in_whole, end), static_cast<u64>(arguments.slot_bytes));
    return {in_piece, in_whole, static_cast<u64>(index % 2 * size + owner) * arguments.slot_bytes,
            static_cast<unsigned>(bytes)};
}

/* Sources and targets of packets. A slot has room for the whole of a chunk's last packet. */
struct Buffer {
    u64 address;
    unsigned bytes;

    __device__ __forceinline__ Packet load(unsigned offset) const
    {
        return load_packet(at<char>(address + offset), bytes - offset);
    }
    __device__ __forceinline__ void store(unsigned offset, const Packet &packet) const
    {
        store_packet(at<char>(address + offset), packet, bytes - offset);
    }
};

struct OwnSlot {
    u64 address;

    __device__ __forceinline__ Packet load(unsigned offset) const
    {
        return load_aligned(at<char>(address + offset), false);
    }
    __device__ __forceinline__ void store(unsigned offset, const Packet &packet) const
    {
        store_aligned(at<char>(address + offset), packet, false);
    }
};

struct AllSlots {
    u64 address;
    int type, op;

    __device__ __forceinline__ Packet load(unsigned offset) const
    {
        Packet packet;
        covey_device_multicast_load(&packet, at<char>(address + offset), static_cast<covey_device_type>(type),
                                    static_cast<covey_device_op>(op));
        return packet;
    }
    __device__ __forceinline__ void store(unsigned offset, const Packet &packet) const
    {
        covey_device_multicast_store(at<char>(address + offset), &packet);
    }
};

template <class Source, class Target>
__device__ __forceinline__ void move(Source source, Target target, unsigned bytes, unsigned blocks)
{
    const unsigned stride = blocks * COVEY_KERNEL_THREADS * PACKET_BYTES;
    unsigned offset = (blockIdx.x * COVEY_KERNEL_THREADS + threadIdx.x) * PACKET_BYTES;
#pragma unroll 1
    for (; offset < bytes; offset += IN_FLIGHT * stride) {
        Packet packets[IN_FLIGHT];
#pragma unroll
        for (unsigned i = 0; i < IN_FLIGHT; i++) {
            if (offset + i * stride < bytes) {
                packets[i] = source.load(offset + i * stride);
            }
        }
#pragma unroll
        for (unsigned i = 0; i < IN_FLIGHT; i++) {
            if (offset + i * stride < bytes) {
                target.store(offset + i * stride, packets[i]);
            }
        }
    }
}

__device__ __forceinline__ void reduce(const Arguments &arguments, Chunk chunk, unsigned blocks, int type, int op)
{
    const AllSlots slots = {arguments.multicast + chunk.in_staging, type, op};
    if (arguments.gathers) {
        move(slots, slots, chunk.bytes, blocks);
    } else {
        move(slots, Buffer{arguments.output + chunk.in_piece, chunk.bytes}, chunk.bytes, blocks);
    }
}

/* The sums of training get loops of their own, with no choice inside. */
__device__ __forceinline__ void spread(const Arguments &arguments, Chunk chunk, unsigned blocks)
{
    if (!arguments.reduces) {
        move(Buffer{arguments.input + chunk.in_piece, chunk.bytes}, AllSlots{arguments.multicast + chunk.in_staging},
             chunk.bytes, blocks);
    } else if (arguments.type == TYPE_FLOAT32) {
        reduce(arguments, chunk, blocks, TYPE_FLOAT32, OP_SUM);
    } else if (arguments.type == TYPE_BFLOAT16) {
        reduce(arguments, chunk, blocks, TYPE_BFLOAT16, OP_SUM);
    } else if (arguments.type == TYPE_FLOAT16) {
        reduce(arguments, chunk, blocks, TYPE_FLOAT16, OP_SUM);
    } else {
        reduce(arguments, chunk, blocks, arguments.type, arguments.op);
    }
}

/* A chunk's index that is out of range, by wrapping around too, leaves its phase out. */
__device__ __forceinline__ void run_step(const covey_device_call *call, const Arguments &arguments, unsigned step,
                                         unsigned chunks, unsigned blocks)
{
    const int size = covey_device_call_size(call);
    if (step - 1 < chunks) {
        spread(arguments, chunk_of(arguments, size, covey_device_call_rank(call), step - 1), blocks);
    }
#pragma unroll 1
    for (int owner = 0; owner < size; owner++) {
        if (arguments.gathers && step - 2 < chunks) {
            const Chunk chunk = chunk_of(arguments, size, owner, step - 2);
            move(OwnSlot{arguments.staging + chunk.in_staging}, Buffer{arguments.output + chunk.in_whole, chunk.bytes},
                 chunk.bytes, blocks);
        }
        if (arguments.reduces && step < chunks) {
            const Chunk chunk = chunk_of(arguments, size, owner, step);
            move(Buffer{arguments.input + chunk.in_whole, chunk.bytes}, OwnSlot{arguments.staging + chunk.in_staging},
                 chunk.bytes, blocks);
        }
    }
}

/* The ranks work with as many blocks as the one with the fewest has. It gives 0 if the call has failed. */
__device__ __forceinline__ unsigned agree_on_blocks(covey_device_call *call)
{
    const int size = covey_device_call_size(call);
    if (blockIdx.x == 0 && threadIdx.x < size) {
        covey_device_greet(call, threadIdx.x, 0, gridDim.x);
    }
    if (covey_device_await_greetings(call, 1) != COVEY_DEVICE_OK) {
        return 0;
    }
    u64 blocks = gridDim.x;
#pragma unroll 1
    for (int peer = 0; peer < size; peer++) {
        blocks = min(blocks, covey_device_greeting(call, peer, 0));
    }
    return static_cast<unsigned>(blocks);
}

__device__ __forceinline__ void run(covey_device_call *call, const Arguments &arguments)
{
    const unsigned blocks = agree_on_blocks(call);
    if (blockIdx.x >= blocks) {
        return;
    }
    const unsigned chunks =
        static_cast<unsigned>((arguments.piece_bytes + arguments.slot_bytes - 1) / arguments.slot_bytes);
#pragma unroll 1
    for (unsigned stage = 1, step = arguments.reduces ? 0 : 1;; stage++, step++) {
        covey_device_multicast_fence(
            COVEY_DEVICE_BLOCK); /* between the last stage's accesses, on all ranks, and these */
        run_step(call, arguments, step, chunks, blocks);
        if (step > chunks) {
            return;
        }
        covey_device_arrive(call, stage);
        if (covey_device_await(call, stage) != COVEY_DEVICE_OK) {
            return;
        }
    }
}

extern "C" __global__ void __launch_bounds__(COVEY_KERNEL_THREADS, 2)
    covey_multicast(const __grid_constant__ covey_multicast_arguments arguments)
{
    __shared__ covey_device_call call;
    if (covey_device_call_begin(&call, &arguments.launch, false) == COVEY_DEVICE_OK) {
        run(&call, arguments);
    }
    if (covey_device_call_leave(&call)) {
        fill_with_nan(at<char>(arguments.output), arguments.gathers ? arguments.whole_bytes : arguments.piece_bytes,
                      arguments.type);
    }
    covey_device_call_end(&call, false);
}

/* One block, with a thread for each trial. */
extern "C" __global__ void __launch_bounds__(COVEY_KERNEL_THREADS)
    covey_multicast_try(const __grid_constant__ covey_multicast_trials arguments)
{
    covey_multicast_sheet *own = at<covey_multicast_sheet>(arguments.sheet);
    covey_multicast_sheet *all = at<covey_multicast_sheet>(arguments.multicast);
    const unsigned trial = threadIdx.x;
    const covey_device_type type = static_cast<covey_device_type>(trial % COVEY_MULTICAST_TRIALS / COVEY_MULTICAST_OPS);
    const covey_device_op op = static_cast<covey_device_op>(trial % COVEY_MULTICAST_OPS);
    covey_device_follow_stream();
    if (!covey_device_multicast_supports(COVEY_DEVICE_FLOAT32, COVEY_DEVICE_SUM)) {
        own->is_lacking = 1;
        return;
    }
    covey_device_multicast_fence(COVEY_DEVICE_BLOCK); /* after the hosts' writes */
    if (trial == 0) {
        covey_device_multicast_store(&all->stored[arguments.rank], &own->operands[0]);
    }
    if (trial < COVEY_MULTICAST_TRIALS && covey_device_multicast_supports(type, op)) {
        covey_device_multicast_load(&own->loaded[trial], &all->operands[trial], type, op);
        covey_device_multicast_reduce(&all->reduced[trial], &own->operands[trial], type, op);
    }
    covey_device_multicast_fence(COVEY_DEVICE_BLOCK); /* before their reads */
}
