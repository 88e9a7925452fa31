/* A step of a channel's receiver. */
#ifndef COVEY_KERNELS_MESSAGE_RECEIVE_CUH
#define COVEY_KERNELS_MESSAGE_RECEIVE_CUH

#include "message_channel.cuh"

/* The offer in a lane's slot. */
struct Offer {
    u64 number, tag, bytes, reference;
    unsigned flag;
    bool is_there;
};

struct OfferLines {
    Line number, tag, size, reference;
};

__device__ __forceinline__ OfferLines poll_offer(const Control *in)
{
    return {covey_device_line_poll(&in->numbers[lane()]), covey_device_line_poll(&in->tags[lane()]),
            covey_device_line_poll(&in->sizes[lane()]), covey_device_line_poll(&in->references[lane()])};
}

__device__ __forceinline__ Offer read_offer(const OfferLines &lines, unsigned flag)
{
    const int is_there = covey_device_line_has_flag(lines.number, flag) & covey_device_line_has_flag(lines.tag, flag) &
                         covey_device_line_has_flag(lines.size, flag) &
                         covey_device_line_has_flag(lines.reference, flag);
    return {covey_device_line_value(lines.number),
            covey_device_line_value(lines.tag),
            covey_device_line_value(lines.size),
            covey_device_line_value(lines.reference),
            flag,
            is_there != 0};
}

/* Hides the offers that lie beyond a gap, since an older one with their tag may still be on its way. Returns the number
 * at which the gap starts. */
__device__ __forceinline__ u64 hide_early_offers(const Channel &channel, u64 arrived, Offer &offer)
{
    const u64 before = arrived;
    while (__any_sync(ALL_LANES, offer.is_there && offer.number == arrived)) {
        arrived++;
    }
    if (arrived != before && lane() == 0) {
        channel.state().number = arrived;
    }
    offer.is_there &= static_cast<long long>(arrived - offer.number) > 0;
    return arrived;
}

__device__ __forceinline__ unsigned oldest(unsigned slots, const Offer &offer)
{
    unsigned best = lowest(slots);
    for (slots &= slots - 1; slots != 0; slots &= slots - 1) {
        const u64 ahead =
            __shfl_sync(ALL_LANES, offer.number, best) - __shfl_sync(ALL_LANES, offer.number, lowest(slots));
        best = static_cast<long long>(ahead) > 0 ? lowest(slots) : best;
    }
    return best;
}

/* Returns whether all of it had arrived. */
__device__ __forceinline__ bool receive_small(const Channel &channel, const Message &message, unsigned slot,
                                              unsigned flag)
{
    const Line *lines = channel.small_message(channel.link.inbox, slot);
    const unsigned bytes = static_cast<unsigned>(message.bytes);
    bool whole = true;
#pragma unroll 1
    for (unsigned at = lane_offset(); at < bytes && whole; at += ROW_BYTES) {
        const Line first = covey_device_line_poll(lines + at / 8);
        const Line second = covey_device_line_poll(lines + at / 8 + 1);
        whole = covey_device_line_has_flag(first, flag) & covey_device_line_has_flag(second, flag);
        if (whole) {
            const u64 low = covey_device_line_value(first), high = covey_device_line_value(second);
            const Packet packet = {{static_cast<unsigned>(low), static_cast<unsigned>(low >> 32),
                                    static_cast<unsigned>(high), static_cast<unsigned>(high >> 32)}};
            store_packet(pointer_to<char>(message.buffer) + at, packet, bytes - at);
        }
    }
    return __all_sync(ALL_LANES, whole);
}

/* The functions from here to `take` are for one lane. The receive stays open until the host fails the communicator. */
static __device__ __noinline__ void complain_of_size(covey_message_note *note, const Message &message, u64 sent)
{
    covey_device_word_store(&note->complaint_tag, message.tag);
    covey_device_word_store(&note->complaint_sent, sent);
    covey_device_word_store(&note->complaint_expected, message.bytes);
    covey_device_word_release(&note->complaint, COVEY_MESSAGE_WRONG_SIZE); /* pairs with gpu_message_watch.c */
}

__device__ __forceinline__ void free_slot(const Channel &channel, unsigned slot, unsigned flag)
{
    channel.state().uses[slot] = flag;
    covey_device_word_store(&channel.control(channel.link.outbox)->freed[slot], word_of(flag));
}

__device__ __forceinline__ void start_transfer(const Channel &channel, const Message &message, const Offer &offer)
{
    covey_message_channel &state = channel.state();
    state.taken = lane() + 1;
    state.reference = offer.reference;
    state.chunk_bytes = (offer.reference | message.reference) != 0 ? SLICE_BYTES : channel.link.chunk_bytes;
    *channel.cell(message) = UNDER_WAY;
    if (offer.reference != 0) {
        return;
    }
    Control *out = channel.control(channel.link.outbox);
    const unsigned flag = ++state.grants;
    covey_device_line_send(&out->granted_slot, flag, static_cast<u64>(state.chunk_bytes) << 32 | lane());
    covey_device_line_send(&out->granted_reference, flag, message.reference);
    free_slot(channel, lane(), offer.flag);
}

/* The next chunk of the transfer under way. Returns whether it finishes the receive. */
__device__ __forceinline__ bool take(const Arguments &arguments, const Channel &channel, const Message &message,
                                     Job &job)
{
    covey_message_channel &state = channel.state();
    const Control *in = channel.control(channel.link.inbox);
    const u64 *witness = state.reference == 0 ? &in->filled : in->references[state.taken - 1].opaque;
    Control *out = channel.control(channel.link.outbox);
    const Chunk chunk(message, channel.stripe, state.offset, state.chunk_bytes);
    const Place to = chunk.in(message.buffer, arguments);
    if (state.reference == 0) {
        const Place from = channel.buffer(channel.link.inbox, state.chunks++);
        job = {from, to, message.reference != 0 ? 0 : chunk.bytes, &out->drained, word_of(state.chunks)};
    } else {
        job = {chunk.in(resolve(arguments, channel.link, state.reference), arguments), to, chunk.bytes, nullptr, 0};
        if (chunk.is_last) {
            job.word = &out->freed[state.taken - 1];
            job.value = word_of(++state.uses[state.taken - 1]);
        }
    }
    state.offset = chunk.is_last ? 0 : state.offset + chunk.bytes;
    if (chunk.is_last) {
        state.taken = 0;
        *channel.cell(message) = FINISHED;
    }
    /* Pairs with the release that ends the sender's job or, for a pull, with the fence before its offer. It comes
     * last because it empties the cache that holds the state. */
    covey_device_word_acquire(witness);
    return chunk.is_last;
}

/* Returns whether the receive has finished. */
__device__ __forceinline__ bool accept_small(const Channel &channel, const Message &message, unsigned slot,
                                             const Offer &offer)
{
    if (!receive_small(channel, message, slot, __shfl_sync(ALL_LANES, offer.flag, slot))) {
        return false;
    }
    if (lane() == slot) {
        free_slot(channel, slot, offer.flag); /* the vote on the lines' flags has put all reads before this */
        *channel.cell(message) = FINISHED;
    }
    return true;
}

/* `bit` is the message's in its group. */
__device__ __forceinline__ Action accept(const Arguments &arguments, const Channel &channel, const Message &message,
                                         unsigned bit, unsigned slot, const Offer &offer, Job &job)
{
    if (__shfl_sync(ALL_LANES, offer.bytes, slot) != message.bytes) {
        if (lane() == slot && channel.stripe == 0) {
            complain_of_size(channel.note(arguments), message, offer.bytes);
        }
        return {0, 0, false};
    }
    if (message.bytes <= channel.link.small_bytes) {
        return accept_small(channel, message, slot, offer) ? Action{MOVED, bit, false} : Action{0, 0, false};
    }
    const bool pulls = __shfl_sync(ALL_LANES, offer.reference, slot) != 0;
    bool finished = false;
    if (lane() == slot) {
        if (is_remote(arguments) && !pulls && message.reference != 0) {
            covey_device_fence(); /* pairs with the acquire in step_sender */
        }
        start_transfer(channel, message, offer);
        finished = pulls && take(arguments, channel, message, job);
    }
    return {MOVED | (pulls ? COPIES : 0u), __any_sync(ALL_LANES, finished) ? bit : 0, false};
}

/* After a failure the buffer goes back to its owner, so a sender that comes later must not find its grant. */
__device__ __forceinline__ void withdraw_grant(const Channel &channel)
{
    if (lane() == 0) {
        covey_device_line_send(&channel.control(channel.link.outbox)->granted_slot, channel.state().grants - 1, 0);
    }
}

__device__ __forceinline__ unsigned step_receiver(const Arguments &arguments, const Channel &channel, bool opens,
                                                  Job &job)
{
    const covey_message_channel &state = channel.state();
    const Control *in = channel.control(channel.link.inbox);
    const u64 arrived = state.number;
    const unsigned flag = state.uses[lane()] + 1, taken = state.taken, chunks = state.chunks;
    const u64 source = state.reference;
    const Glance glance(arguments, channel, opens);
    const OfferLines lines = poll_offer(in);
    const u64 filled = covey_device_word_poll(&in->filled);
    if (const unsigned veto = glance.veto(arguments)) {
        return veto;
    }

    const bool has_chunk = __all_sync(ALL_LANES, source != 0 || count_of(filled, arguments) != chunks);
    Offer offer = read_offer(lines, flag);
    hide_early_offers(channel, arrived, offer);
    const bool can_act = taken != 0 ? has_chunk : __any_sync(ALL_LANES, offer.is_there);

    return scan(channel, glance, [&](unsigned first, unsigned stage) -> Action {
        if (!can_act) {
            return {0, 0, false};
        }
        if (taken != 0) {
            if (!__any_sync(ALL_LANES, stage == UNDER_WAY)) {
                return {0, 0, true};
            }
            const bool finished = stage == UNDER_WAY && take(arguments, channel, channel.messages[first + lane()], job);
            return {MOVED | COPIES, __ballot_sync(ALL_LANES, finished), false};
        }
        const u64 own_tag = stage == NEW ? channel.messages[first + lane()].tag : 0;
        for (unsigned open = __ballot_sync(ALL_LANES, stage == NEW); open != 0; open &= open - 1) {
            const u64 wanted = __shfl_sync(ALL_LANES, own_tag, lowest(open));
            if (const unsigned slots = __ballot_sync(ALL_LANES, offer.is_there && offer.tag == wanted)) {
                return accept(arguments, channel, channel.messages[first + lowest(open)], 1u << lowest(open),
                              oldest(slots, offer), offer, job);
            }
        }
        return {0, 0, true};
    });
}

#endif
