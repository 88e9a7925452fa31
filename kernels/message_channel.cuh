/* Channels: how messages travel.
 *
 * A *link* is one direction between two ranks. A message is cut into *stripes* by its size alone, and stripe s of all
 * the link's messages forms a *channel*. Channels share nothing, and within a launch each belongs to one warp. That
 * warp takes *steps*, none of which waits, and leaves large copies to its block. All state lies in GPU memory between
 * steps, so a launch can stop after any of them, and another can go on.
 *
 * The sender writes an *offer* into a free slot of the receiver's mailbox, flagged with the count of that slot's uses.
 * Offers are numbered, and the receiver looks only at those before the first gap, so it takes the oldest with its tag.
 * It frees the slot by storing that count in the sender's mailbox. The data goes one of three ways:
 *
 *   small   It lies beside the offer, under the same flag, and the send is finished at once.
 *   pull    The offer refers to the source. The receiver copies, and only then frees the slot, which ends the send.
 *   push    The receiver sends a *grant*, one at a time. The sender writes chunks to the destination if the grant
 *           refers to it, and else to the channel's two buffers in turn. Each side publishes its count of chunks.
 *
 * Ordering. Pushed chunks are always released and acquired. Lines need neither: each word carries its flag, and a slot
 * is freed only after those flags have been seen. The other words lend a buffer (an offer or grant that refers to one)
 * or hand it back (`freed` after a pull, and `drained`). They are released and acquired on *remote* links. Within one
 * GPU's memory all accesses meet in its L2 cache, where earlier kernels' have ended and a load has been made once it
 * returns, so there they go without.
 */
#ifndef COVEY_KERNELS_MESSAGE_CHANNEL_CUH
#define COVEY_KERNELS_MESSAGE_CHANNEL_CUH

#include "bulk.cuh"
#include "messages_arguments.h"

typedef covey_messages_arguments Arguments;
typedef covey_message_link Link;
typedef covey_message Message;
typedef covey_device_line Line;

constexpr unsigned ALL_LANES = 0xffffffffu;
constexpr unsigned SLICE_BYTES = 1u << 20; /* of a copy that needs no buffer, so that other channels get their turn */

/* A cell's stages. An offered send's is 1 more than its slot, with UNDER_WAY added once it has been granted. */
constexpr unsigned NEW = 0, UNDER_WAY = 64, FINISHED = 128;

/* What one rank writes for one stripe: about its sends, and then about its receives. */
struct Control {
    Line numbers[COVEY_MESSAGE_SLOTS], tags[COVEY_MESSAGE_SLOTS];
    Line sizes[COVEY_MESSAGE_SLOTS], references[COVEY_MESSAGE_SLOTS];
    u64 filled, padding[15];
    u64 freed[COVEY_MESSAGE_SLOTS];
    Line granted_slot, granted_reference; /* the first has the size of a chunk in its upper half */
    u64 drained;
};

static_assert(sizeof(Control) <= COVEY_MESSAGE_CONTROL_BYTES, "a stripe's buffers would overlap its control");
static_assert(COVEY_MESSAGE_SLOTS == WARP, "each lane watches one slot");

/* A copy that a step leaves to its block, and the word that the warp sets after it. */
struct Job {
    Place from, to;
    unsigned bytes;
    u64 *word; /* may be null */
    u64 value;
};

enum Result : unsigned { UNFINISHED = 1, MOVED = 2, COPIES = 4, FAILED = 8, OVERLAPS = 16 };

template <class T> __device__ __forceinline__ T *pointer_to(u64 address)
{
    return reinterpret_cast<T *>(address);
}

__device__ __forceinline__ unsigned lane()
{
    return threadIdx.x % WARP;
}

__device__ __forceinline__ unsigned lowest(unsigned lanes)
{
    return __ffs(lanes) - 1;
}

/* A count as it travels. A word that is still 0 stands for the origin. */
__device__ __forceinline__ u64 word_of(unsigned count)
{
    return 1ull << 32 | count;
}

__device__ __forceinline__ unsigned count_of(u64 word, const Arguments &arguments)
{
    return word == 0 ? arguments.origin : static_cast<unsigned>(word);
}

__device__ __forceinline__ bool is_remote(const Arguments &arguments)
{
    return (arguments.flags & COVEY_MESSAGES_REMOTE) != 0;
}

struct Channel {
    const Link &link;
    const Message *messages; /* the link's */
    unsigned stripe;
    unsigned count; /* of the messages */
    covey_message_channel *remembered;

    __device__ __forceinline__ Channel(const Link &link, const Message *all, unsigned stripe)
        : link(link), messages(all + link.first_message), stripe(stripe), count(link.message_count),
          remembered(pointer_to<covey_message_channel>(link.channels) + stripe)
    {
    }

    __device__ __forceinline__ covey_message_channel &state() const
    {
        return *remembered;
    }

    /* A mailbox starts with the slots' small messages, at two bytes of lines for each byte. The stripes follow. */
    __device__ __forceinline__ Line *small_message(u64 mailbox, unsigned slot) const
    {
        return pointer_to<Line>(mailbox + slot * 2 * link.small_bytes);
    }

    __device__ __forceinline__ Control *control(u64 mailbox) const
    {
        return pointer_to<Control>(mailbox + (COVEY_MESSAGE_SLOTS * 2 * link.small_bytes +
                                              stripe * (COVEY_MESSAGE_CONTROL_BYTES + 2 * link.buffer_bytes)));
    }

    __device__ __forceinline__ Place buffer(u64 mailbox, unsigned chunk) const
    {
        return {reinterpret_cast<char *>(control(mailbox)) + COVEY_MESSAGE_CONTROL_BYTES +
                    chunk % 2 * link.buffer_bytes,
                false};
    }

    __device__ __forceinline__ unsigned char *cell(const Message &message) const
    {
        return pointer_to<unsigned char>(message.cells) + stripe;
    }

    __device__ __forceinline__ bool carries(unsigned index) const
    {
        return index < count && stripe < messages[index].stripes;
    }

    __device__ __forceinline__ unsigned stage(unsigned index) const
    {
        return carries(index) ? *cell(messages[index]) : FINISHED;
    }

    __device__ __forceinline__ covey_message_note *note(const Arguments &arguments) const
    {
        return pointer_to<covey_message_note>(arguments.notes) + (link.is_receive * COVEY_DEVICE_MAX_RANKS + link.peer);
    }
};

/* The next part of a message's stripe. */
struct Chunk {
    u64 at; /* in the message */
    unsigned bytes;
    bool is_last;

    __device__ __forceinline__ Chunk(const Message &message, unsigned stripe, u64 offset, unsigned most)
    {
        const u64 end = min(message.bytes, (stripe + 1) * message.stripe_bytes);
        at = min(end, stripe * message.stripe_bytes + offset);
        is_last = end - at <= most;
        bytes = is_last ? static_cast<unsigned>(end - at) : most;
    }

    __device__ __forceinline__ Place in(u64 buffer, const Arguments &arguments) const
    {
        return {pointer_to<char>(buffer + at), (arguments.flags & COVEY_MESSAGES_STREAMING) != 0};
    }
};

__device__ __forceinline__ u64 resolve(const Arguments &arguments, const Link &link, u64 reference)
{
    return reinterpret_cast<u64>(
        covey_device_resolve(pointer_to<covey_device_comm>(arguments.comm), link.peer, reference));
}

/* What a step reads before it polls. Nothing here is used until the polls are on their way, so all takes one trip. */
struct Glance {
    unsigned cursor;
    unsigned stage; /* of the lane's message, counting from the cursor */
    unsigned busy;
    bool opens;

    __device__ __forceinline__ Glance(const Arguments &arguments, const Channel &channel, bool opens)
        : cursor(0), busy(0), opens(opens)
    {
        if (!opens) {
            cursor = channel.count > WARP ? channel.state().cursor : 0;
            stage = channel.stage(cursor + lane());
            return;
        }
#pragma unroll 1
        for (unsigned index = lane(); index < channel.count; index += WARP) {
            if (channel.carries(index) && is_fresh(arguments, channel.messages[index])) {
                *channel.cell(channel.messages[index]) = NEW;
            }
        }
        const bool is_known = channel.carries(lane()) && is_fresh(arguments, channel.messages[lane()]);
        stage = is_known ? NEW : channel.stage(lane());
        if (lane() == 0) {
            channel.state().cursor = 0;
            busy = atomicExch(&channel.state().busy, 1u);
        }
    }

    static __device__ __forceinline__ bool is_fresh(const Arguments &arguments, const Message &message)
    {
        return message.is_fresh && !(arguments.flags & COVEY_MESSAGES_RESUME);
    }

    /* Non-zero if the step must not act. It also puts every lane's reads before any lane's writes. */
    __device__ __forceinline__ unsigned veto(const Arguments &arguments) const
    {
        const int failed = opens && covey_device_has_failed(pointer_to<covey_device_comm>(arguments.comm));
        __syncwarp();
        if (!__any_sync(ALL_LANES, busy | failed)) {
            return 0;
        }
        return UNFINISHED | (__any_sync(ALL_LANES, failed) ? FAILED : OVERLAPS);
    }
};

/* What became of a group of a warp's worth of messages. */
struct Action {
    unsigned result;   /* MOVED and COPIES */
    unsigned finished; /* the bit of the message that it finished */
    bool looks_further;
};

/* Calls act(first message, lane's stage) for the groups that have unfinished messages, until one ends the step. */
template <class Act> __device__ __forceinline__ unsigned scan(const Channel &channel, const Glance &glance, Act act)
{
    const unsigned count = channel.count;
    unsigned result = 0;
    unsigned cursor = glance.cursor;
#pragma unroll 1
    for (unsigned first = glance.cursor; first < count; first += WARP) {
        const unsigned stage = first == glance.cursor ? glance.stage : channel.stage(first + lane());
        const unsigned open = __ballot_sync(ALL_LANES, stage != FINISHED);
        const Action action = open != 0 ? act(first, stage) : Action{0, 0, true};
        result |= action.result | (open != action.finished ? UNFINISHED : 0);
        cursor = result & UNFINISHED ? cursor : min(first + WARP, count);
        if (!action.looks_further) {
            break;
        }
    }
    if (lane() == 0 && cursor != glance.cursor) {
        channel.state().cursor = cursor;
    }
    return result | (cursor < count ? UNFINISHED : 0);
}

#endif
