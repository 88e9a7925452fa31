/* What the messages' kernel tells the host and later work: its waits, its outcomes and its failure. */
#ifndef COVEY_KERNELS_MESSAGE_REPORT_CUH
#define COVEY_KERNELS_MESSAGE_REPORT_CUH

#include "collectives_arguments.h"
#include "message_channel.cuh"

constexpr unsigned WARPS = COVEY_KERNEL_THREADS / WARP;

/* The launch's links and messages. Its channels are numbered link by link. */
struct List {
    const Link *links;
    const Message *messages;
    unsigned link_count;

    __device__ __forceinline__ Channel channel(unsigned number) const
    {
        unsigned low = 0;
        for (unsigned high = link_count; high - low > 1;) {
            const unsigned middle = (low + high) / 2;
            const bool is_later = links[middle].first_channel <= number;
            low = is_later ? middle : low;
            high = is_later ? high : middle;
        }
        return Channel(links[low], messages, number - links[low].first_channel);
    }
};

/* The functions for a channel are for one lane. `stamp` is the time, or COVEY_MESSAGE_PAUSED. Returns whether the
 * channel is unfinished. */
static __device__ __noinline__ bool note_wait(const Arguments &arguments, Channel channel, u64 stamp)
{
    const Message *soonest = nullptr;
    bool matched = false;
#pragma unroll 1
    for (unsigned index = channel.state().cursor; index < channel.count; index++) {
        const unsigned stage = channel.stage(index);
        if (stage != FINISHED) {
            matched |= stage >= UNDER_WAY;
            soonest = soonest == nullptr || channel.messages[index].timeout < soonest->timeout
                          ? channel.messages + index
                          : soonest;
        }
    }
    if (soonest == nullptr) {
        return false;
    }
    covey_message_note *note = channel.note(arguments);
    channel.state().noted = 1;
    covey_device_word_store(&note->ticket, arguments.ticket);
    covey_device_word_store(&note->tag, soonest->tag);
    covey_device_word_store(&note->bytes, soonest->bytes);
    covey_device_word_store(&note->timeout, soonest->timeout);
    if (channel.stripe == 0 && !matched) {
        covey_device_word_store(&note->unmatched, stamp);
    }
    covey_device_word_release(&note->waiting, stamp); /* pairs with the monitor's acquire in gpu_message_watch.c */
    return true;
}

/* Channels that still wait will say so again. One that has noted a wait must move before it can finish, so the last
 * word on a link is that it waits no longer. */
__device__ __forceinline__ void note_move(const Arguments &arguments, const Channel &channel)
{
    if (channel.state().noted != 0 || arguments.outcomes != 0) {
        covey_message_note *note = channel.note(arguments);
        channel.state().noted = 0;
        covey_device_word_store(&note->moved, covey_device_clock());
        covey_device_word_store(&note->waiting, 0);
        if (channel.stripe == 0) {
            covey_device_word_store(&note->unmatched, 0);
        }
    }
    if (channel.link.bell != 0) {
        /* pairs with the wait of the peer's stream, whose next launch then sees this step */
        covey_device_word_release(pointer_to<u64>(channel.link.bell), 1);
    }
}

/* For a warp, once all blocks have left. */
__device__ __forceinline__ unsigned outcome_of(const Message &message)
{
    bool finished = true, begun = false;
#pragma unroll 1
    for (unsigned stripe = lane(); stripe < message.stripes; stripe += WARP) {
        const unsigned stage = pointer_to<unsigned char>(message.cells)[stripe];
        finished &= stage == FINISHED;
        begun |= stage >= UNDER_WAY;
    }
    return __all_sync(ALL_LANES, finished) ? COVEY_MESSAGE_FINISHED
           : __any_sync(ALL_LANES, begun)  ? COVEY_MESSAGE_UNDER_WAY
                                           : COVEY_MESSAGE_UNMATCHED;
}

/* The rest are for a block. */
static __device__ __noinline__ void report_outcomes(const Arguments &arguments, const Message *messages)
{
#pragma unroll 1
    for (unsigned index = threadIdx.x / WARP; index < arguments.message_count; index += WARPS) {
        const unsigned outcome = outcome_of(messages[index]);
        if (lane() == 0) {
            covey_device_word_store(pointer_to<u64>(arguments.outcomes) + index, outcome);
        }
    }
}

/* So that later work cannot take what a failed receive left for data. Integers have no such value. */
static __device__ __noinline__ void mark_failed_receives(const Arguments &arguments, const Message *messages)
{
#pragma unroll 1
    for (unsigned index = 0; index < arguments.message_count; index++) {
        const Message &message = messages[index];
        if (message.nan_bytes == 0 ||
            (!(arguments.flags & COVEY_MESSAGES_ABANDON) && outcome_of(message) == COVEY_MESSAGE_FINISHED)) {
            continue;
        }
        const unsigned top = message.nan_top;
        const unsigned high = message.nan_bytes == 1   ? (top >> 8) * 0x01010101u
                              : message.nan_bytes == 2 ? top * 0x10001u
                                                       : top << 16;
        const unsigned low = message.nan_bytes == 8 ? 0 : high;
#pragma unroll 1
        for (u64 at = threadIdx.x * PACKET_BYTES; at < message.bytes; at += COVEY_KERNEL_THREADS * PACKET_BYTES) {
            store_packet(pointer_to<char>(message.buffer) + at, {{low, high, low, high}}, message.bytes - at);
        }
    }
}

/* No kernel polls while the stream waits, so the last block leaves the notes. With nothing left to wait for, it lets
 * the stream through. */
static __device__ __noinline__ void pause_stream(const Arguments &arguments, List list)
{
    bool unfinished = false;
#pragma unroll 1
    for (unsigned number = threadIdx.x; number < arguments.channel_count; number += COVEY_KERNEL_THREADS) {
        unfinished |= note_wait(arguments, list.channel(number), COVEY_MESSAGE_PAUSED);
    }
    const bool waits = __syncthreads_or(unfinished);
    if (threadIdx.x == 0 && (!waits || covey_device_ask_for_failure(pointer_to<covey_device_comm>(arguments.comm)))) {
        covey_device_word_store(pointer_to<u64>(arguments.bell), 1);
    }
}

#endif
