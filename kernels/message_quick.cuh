/* A short cut for launches in which each link has one small message. A warp takes its link straight from the argument,
 * and waits for it by itself for a moment. Whatever it leaves unfinished, the sweeps take up from the message's cell.
 */
#ifndef COVEY_KERNELS_MESSAGE_QUICK_CUH
#define COVEY_KERNELS_MESSAGE_QUICK_CUH

#include "message_receive.cuh"
#include "message_send.cuh"

constexpr unsigned QUICK_POLLS = 64;

/* Each gives whether the message has finished. `busy` is what lane 0 found in the channel's lock. */
__device__ __forceinline__ bool send_quickly(const Arguments &arguments, const Channel &channel, const Message &message,
                                             unsigned busy)
{
    const covey_message_channel &state = channel.state();
    const u64 number = state.number;
    const unsigned uses = state.uses[lane()], held = state.held;
    const u64 freed = covey_device_word_poll(&channel.control(channel.link.inbox)->freed[lane()]);
    const int failed = covey_device_has_failed(pointer_to<covey_device_comm>(arguments.comm));
    const unsigned vacant = __ballot_sync(ALL_LANES, count_of(freed, arguments) == uses) & ~held;
    __syncwarp();
    if (__any_sync(ALL_LANES, busy | failed) || vacant == 0) {
        return false;
    }
    return offer(channel, message, number, lowest(vacant), __shfl_sync(ALL_LANES, uses, lowest(vacant)) + 1);
}

__device__ __forceinline__ bool receive_quickly(const Arguments &arguments, const Channel &channel,
                                                const Message &message, unsigned busy)
{
    const Control *in = channel.control(channel.link.inbox);
    u64 arrived = channel.state().number;
    const unsigned flag = channel.state().uses[lane()] + 1;
    const int failed = covey_device_has_failed(pointer_to<covey_device_comm>(arguments.comm));
    __syncwarp();
    if (__any_sync(ALL_LANES, busy | failed)) {
        return false;
    }
    Offer offer;
    unsigned slots = 0;
#pragma unroll 1
    for (unsigned polls = 0; slots == 0; polls++) {
        if (polls == QUICK_POLLS) {
            return false;
        }
        offer = read_offer(poll_offer(in), flag);
        if (__any_sync(ALL_LANES, offer.is_there)) {
            arrived = hide_early_offers(channel, arrived, offer);
            slots = __ballot_sync(ALL_LANES, offer.is_there && offer.tag == message.tag);
        }
    }
    const unsigned slot = oldest(slots, offer);
    return __shfl_sync(ALL_LANES, offer.bytes, slot) == message.bytes && accept_small(channel, message, slot, offer);
}

/* For a block. Returns whether all messages have finished. */
__device__ __forceinline__ bool run_quickly(const Arguments &arguments)
{
    const unsigned index = threadIdx.x / WARP;
    bool finished = true;
    if (index < arguments.link_count) {
        const Link *links = reinterpret_cast<const Link *>(arguments.list);
        const Message *messages = reinterpret_cast<const Message *>(links + arguments.link_count);
        const Channel channel(links[index], messages, 0);
        unsigned busy = 0;
        if (lane() == 0) {
            busy = atomicExch(&channel.state().busy, 1u);
        }
        finished = channel.link.is_receive ? receive_quickly(arguments, channel, messages[index], busy)
                                           : send_quickly(arguments, channel, messages[index], busy);
        if (lane() == 0 && !finished) {
            *channel.cell(messages[index]) = NEW;
        }
        if (lane() == 0 && busy == 0) {
            atomicExch(&channel.state().busy, 0u);
        }
    }
    return !__syncthreads_or(!finished);
}

#endif
