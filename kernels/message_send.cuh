/* A step of a channel's sender. */
#ifndef COVEY_KERNELS_MESSAGE_SEND_CUH
#define COVEY_KERNELS_MESSAGE_SEND_CUH

#include "message_channel.cuh"

__device__ __forceinline__ void send_packet(Line *lines, unsigned index, unsigned flag, const Packet &packet)
{
    covey_device_line_send(lines + 2 * index, flag, static_cast<u64>(packet.words[1]) << 32 | packet.words[0]);
    covey_device_line_send(lines + 2 * index + 1, flag, static_cast<u64>(packet.words[3]) << 32 | packet.words[2]);
}

__device__ __forceinline__ void send_small(const Channel &channel, const Message &message, unsigned slot, unsigned flag)
{
    Line *lines = channel.small_message(channel.link.outbox, slot);
    const unsigned bytes = static_cast<unsigned>(message.bytes);
#pragma unroll 1
    for (unsigned at = lane_offset(); at < bytes; at += ROW_BYTES) {
        send_packet(lines, at / PACKET_BYTES, flag, load_packet(pointer_to<char>(message.buffer) + at, bytes - at));
    }
}

/* Flags repeat after 2^31 uses of a slot. Each use refreshes one packet that it does not need, so none gets that old.
 * The lane is the one that would send it. */
__device__ __forceinline__ void refresh_one_packet(const Channel &channel, unsigned used, unsigned slot, unsigned flag)
{
    const unsigned index = flag & (channel.link.small_bytes / PACKET_BYTES - 1);
    if (index * PACKET_BYTES >= used && index % WARP == lane()) {
        send_packet(channel.small_message(channel.link.outbox, slot), index, flag, Packet{});
    }
}

/* Returns whether that finishes the send. */
__device__ __forceinline__ bool offer(const Channel &channel, const Message &message, u64 number, unsigned slot,
                                      unsigned flag)
{
    const bool is_small = message.bytes <= channel.link.small_bytes;
    if (is_small) {
        send_small(channel, message, slot, flag);
    }
    if (lane() < 4) {
        const u64 value = lane() == 0   ? number
                          : lane() == 1 ? message.tag
                          : lane() == 2 ? message.bytes
                                        : message.reference;
        Line *lines = reinterpret_cast<Line *>(channel.control(channel.link.outbox));
        covey_device_line_send(lines + lane() * COVEY_MESSAGE_SLOTS + slot, flag, value);
    }
    if (channel.stripe == 0) {
        refresh_one_packet(channel, is_small ? static_cast<unsigned>(message.bytes) : 0, slot, flag);
    }
    if (lane() == 0) {
        covey_message_channel &state = channel.state();
        state.number = number + 1;
        state.uses[slot] = flag;
        if (!is_small) {
            state.held |= 1u << slot;
        }
        *channel.cell(message) = is_small ? FINISHED : slot + 1;
    }
    return is_small;
}

__device__ __forceinline__ void finish_send(const Channel &channel, const Message &message, unsigned slot)
{
    channel.state().held &= ~(1u << slot);
    *channel.cell(message) = FINISHED;
}

/* For one lane. Returns whether this chunk finishes the send. */
__device__ __forceinline__ bool push(const Arguments &arguments, const Channel &channel, const Message &message,
                                     u64 grant, u64 reference, Job &job)
{
    covey_message_channel &state = channel.state();
    const unsigned slot = static_cast<unsigned>(grant);
    const Chunk chunk(message, channel.stripe, state.offset, static_cast<unsigned>(grant >> 32));
    const Place to = reference != 0 ? chunk.in(resolve(arguments, channel.link, reference), arguments)
                                    : channel.buffer(channel.link.outbox, state.chunks);
    job = {chunk.in(message.buffer, arguments), to, chunk.bytes, &channel.control(channel.link.outbox)->filled,
           word_of(++state.chunks)};
    if (!chunk.is_last) {
        state.offset += chunk.bytes;
        *channel.cell(message) = UNDER_WAY + slot + 1;
        return false;
    }
    state.offset = 0;
    state.grants++;
    finish_send(channel, message, slot);
    return true;
}

/* After a failure the buffers go back to their owner, so a receiver that comes later must not find their offers. */
__device__ __forceinline__ void withdraw_offers(const Channel &channel)
{
    if (channel.state().held >> lane() & 1) {
        covey_device_line_send(&channel.control(channel.link.outbox)->references[lane()],
                               channel.state().uses[lane()] - 1, 0);
    }
}

__device__ __forceinline__ unsigned step_sender(const Arguments &arguments, const Channel &channel, bool opens,
                                                Job &job)
{
    const covey_message_channel &state = channel.state();
    const Control *in = channel.control(channel.link.inbox);
    const u64 number = state.number;
    const unsigned uses = state.uses[lane()], held = state.held, chunks = state.chunks, grants = state.grants;
    const Glance glance(arguments, channel, opens);
    const Line grant = covey_device_line_poll(&in->granted_slot);
    const Line reference = covey_device_line_poll(&in->granted_reference);
    const u64 drained = covey_device_word_poll(&in->drained);
    const u64 freed_word = covey_device_word_poll(&in->freed[lane()]);
    if (const unsigned veto = glance.veto(arguments)) {
        return veto;
    }

    const unsigned freed = __ballot_sync(ALL_LANES, count_of(freed_word, arguments) == uses);
    const bool has_room = covey_device_line_value(reference) != 0 || chunks - count_of(drained, arguments) < 2;
    const bool may_push = __all_sync(ALL_LANES, has_room && covey_device_line_has_flag(grant, grants + 1) &&
                                                    covey_device_line_has_flag(reference, grants + 1));
    const unsigned granted = may_push ? static_cast<unsigned>(covey_device_line_value(grant)) : COVEY_MESSAGE_SLOTS;

    return scan(channel, glance, [&](unsigned first, unsigned stage) -> Action {
        const unsigned own_slot = stage % UNDER_WAY - 1;
        const bool is_offered = stage != NEW && stage != FINISHED;
        const bool was_pulled =
            is_offered && channel.messages[first + lane()].reference != 0 && (freed >> own_slot & 1);
        const unsigned fresh = __ballot_sync(ALL_LANES, stage == NEW);
        const unsigned ready = __ballot_sync(ALL_LANES, was_pulled || (is_offered && own_slot == granted));
        const unsigned vacant = freed & ~held;
        if (fresh != 0 && vacant != 0) {
            const unsigned slot = lowest(vacant);
            const unsigned flag = __shfl_sync(ALL_LANES, uses, slot) + 1;
            const Message &message = channel.messages[first + lowest(fresh)];
            if (is_remote(arguments) && message.reference != 0) {
                covey_device_fence(); /* pairs with the acquire in the receiver's take */
            }
            const bool finished = offer(channel, message, number, slot, flag);
            return {MOVED, finished ? 1u << lowest(fresh) : 0, false};
        }
        if (ready == 0) {
            return {0, 0, fresh == 0}; /* offers go out in order, so all later messages are new too */
        }
        bool finished = false;
        if (lane() == lowest(ready)) {
            const Message &message = channel.messages[first + lane()];
            if (was_pulled) {
                finish_send(channel, message, own_slot);
            }
            finished = was_pulled || push(arguments, channel, message, covey_device_line_value(grant),
                                          covey_device_line_value(reference), job);
            if (is_remote(arguments)) {
                /* Pairs with the release that ends the receiver's job, or with the fence before its grant. */
                const u64 *lent = covey_device_line_value(reference) != 0 ? in->granted_reference.opaque : &in->drained;
                covey_device_word_acquire(was_pulled ? &in->freed[own_slot] : lent);
            }
        }
        const bool copies = !__shfl_sync(ALL_LANES, static_cast<int>(was_pulled), lowest(ready));
        return {MOVED | (copies ? COPIES : 0u), __ballot_sync(ALL_LANES, finished), false};
    });
}

#endif
