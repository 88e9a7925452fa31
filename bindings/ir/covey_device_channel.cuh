/* A flow's channels. A ring lies in its receiver's memory, and both ends count its steps. Step s uses slot s mod
 * `slots`, once the receiver's *credit*, its count of the steps that it has read, shows that the slot is free. A credit
 * needs no fence: it follows a meeting of the block, by which all its loads have their values. */
#ifndef COVEY_DEVICE_CHANNEL_CUH
#define COVEY_DEVICE_CHANNEL_CUH

#include "covey_device_slot.cuh"

/* The ranks from `first` up to `end`, but for the block's own. */
struct Peers {
    int first, end;
};

/* It changes only between two meetings of the block, in which one thread looks after each peer. */
struct Channel {
    covey_flow_shape shape;
    covey_flow_link *links; /* this rank's, in this channel */
    int index;
    bool failed;
    bool quick; /* nothing has failed, and packets may take the short way; see covey_device_packets.cuh */
    struct Peer {
        /* The next step each way, and where its slot lies. */
        covey_word sent, outbox, received, inbox;
        covey_word credit, part;
    } peers[COVEY_DEVICE_MAX_RANKS];

    __device__ __forceinline__ covey_device_comm *comm() const
    {
        return at<covey_device_comm>(shape.comm);
    }

    __device__ __forceinline__ Slot outgoing(int peer, Scope block) const
    {
        return {at<char>(peers[peer].outbox), peers[peer].sent, shape.protocol, block.thread % WARP};
    }

    __device__ __forceinline__ Slot incoming(int peer, Scope block) const
    {
        return {at<char>(peers[peer].inbox), peers[peer].received, shape.protocol, block.thread % WARP};
    }

    __device__ __forceinline__ bool leads_to(covey_device_function function, int peer) const
    {
        return !CHECKED || failed ||
               (check_rank(comm(), function, peer, shape.size) &&
                check_use(peer != shape.rank, comm(), function, COVEY_MISUSE_SELF, peer));
    }

    /* Unlike the other checks this one always runs, since the flow and the block are sized in different places. */
    __device__ __forceinline__ bool holds_packets(covey_device_function function, Scope block) const
    {
        if (!failed && block.threads * PACKET_BYTES > shape.slot_bytes) {
            complain(comm(), COVEY_COMPLAINT_MISUSE, function, COVEY_MISUSE_SLOT, block.threads);
            return false;
        }
        return true;
    }

    /* Calls visit(peer) for those that this thread looks after. */
    template <class Visit> __device__ __forceinline__ void for_own(Peers some, Scope block, Visit visit) const
    {
#pragma unroll 1
        for (int peer = some.first + block.thread; peer < some.end; peer += block.threads) {
            if (peer != shape.rank) {
                visit(peer);
            }
        }
    }

    /* Ends a step of the whole block. If all went well, it runs count(peer) once for each peer. */
    template <class Count> __device__ __forceinline__ bool settle(bool ok, Peers some, Scope block, Count count)
    {
        ok = block.all(ok);
        if (ok) {
            for_own(some, block, count);
        } else if (block.leads()) {
            failed = true;
            quick = false;
        }
        block.meet();
        return ok;
    }

    /* Begins a function whose threads all have the same `ok`. */
    __device__ __forceinline__ bool admits(bool ok, Scope block)
    {
        return ok ? !failed : settle(false, {}, block, [](int) {});
    }
};

static_assert(sizeof(Channel) <= sizeof(covey_device_channel), "the ABI's storage is too small");

COVEY_INLINE Channel &channel_of(const covey_device_channel *handle)
{
    return *reinterpret_cast<Channel *>(const_cast<covey_device_channel *>(handle));
}

COVEY_INLINE covey_flow_link *links_of(covey_word part, int index)
{
    return at<covey_flow_link>(part + sizeof(covey_device_flow)) + index * COVEY_DEVICE_MAX_RANKS;
}

/* Where a step's slot lies, in the ring from `sender` to the `receiver` whose part is given. */
COVEY_INLINE covey_word slot_address(const covey_flow_shape &shape, int index, int sender, int receiver,
                                     covey_word part, covey_word step)
{
    const unsigned ring = index * (shape.size - 1) + (sender - (sender > receiver));
    const covey_word number = ring * shape.slots + (static_cast<unsigned>(step) & (shape.slots - 1));
    return part + shape.rings_offset + number * shape.slot_stride;
}

/* The address for `step`, from that for the step before it. */
COVEY_INLINE covey_word next_slot(const covey_flow_shape &shape, covey_word address, covey_word step)
{
    const bool wraps = (static_cast<unsigned>(step) & (shape.slots - 1)) == 0;
    return wraps ? address - static_cast<covey_word>(shape.slots - 1) * shape.slot_stride : address + shape.slot_stride;
}

static __device__ __noinline__ void refuse_to_open(const Channel &channel, unsigned threads)
{
    if (threads % WARP != 0) {
        complain(channel.comm(), COVEY_COMPLAINT_MISUSE, COVEY_FUNCTION_CHANNEL_OPEN, COVEY_MISUSE_BLOCK, threads);
    } else {
        complain(channel.comm(), COVEY_COMPLAINT_INDEX, COVEY_FUNCTION_CHANNEL_OPEN, channel.index,
                 channel.shape.channels);
    }
}

/* All of its loads are at fixed offsets from the handle, so together they cost one trip to memory. */
COVEY_DEVICE_FOLDED covey_device_status covey_device_channel_open(covey_device_channel *handle, covey_device_flow *flow,
                                                                  int index)
{
    Channel &channel = channel_of(handle);
    const Scope block(COVEY_DEVICE_BLOCK);
    covey_flow_link *links = links_of(reinterpret_cast<covey_word>(flow), index);
    const covey_flow_shape shape = flow->shape;
    const bool is_index = static_cast<unsigned>(index) < COVEY_FLOW_MAX_CHANNELS;
    int peers = is_index ? COVEY_DEVICE_MAX_RANKS : 0; /* a thread's first load does not wait to learn the size */
#pragma unroll 1
    for (int peer = block.thread; peer < peers; peer += block.threads, peers = shape.size) {
        const ulonglong2 steps = load_pair_relaxed(reinterpret_cast<const ulonglong2 *>(&links[peer].sent));
        const covey_word credit = load_relaxed(&links[peer].credit), part = fixed(flow->parts[peer]);
        channel.peers[peer] = {
            steps.x, slot_address(shape, index, shape.rank, peer, part, steps.x),
            steps.y, slot_address(shape, index, peer, shape.rank, reinterpret_cast<covey_word>(flow), steps.y),
            credit,  part};
    }
    const bool fits = is_index && index < shape.channels, is_whole = block.threads % WARP == 0;
    if (block.leads()) {
        channel.shape = shape;
        channel.links = links;
        channel.index = index;
        channel.failed = !fits || !is_whole;
        channel.quick = fits & is_whole & (shape.protocol == COVEY_PROTOCOL_LINE16) & (shape.size <= block.threads) &
                        (block.threads * PACKET_BYTES <= shape.slot_bytes);
        if (!fits || !is_whole) {
            refuse_to_open(channel, block.threads);
        }
    }
    block.meet();
    return status_of(fits && is_whole);
}

COVEY_DEVICE_FOLDED covey_device_status covey_device_channel_close(covey_device_channel *handle)
{
    const Channel &channel = channel_of(handle);
    const Scope block(COVEY_DEVICE_BLOCK);
    const bool ok = !channel.failed;
#pragma unroll 1
    for (int peer = block.thread; peer < channel.shape.size && ok; peer += block.threads) {
        store_pair_relaxed(reinterpret_cast<ulonglong2 *>(&channel.links[peer].sent),
                           make_ulonglong2(channel.peers[peer].sent, channel.peers[peer].received));
    }
    block.meet();
    return status_of(ok);
}

COVEY_DEVICE_API int covey_device_channel_rank(const covey_device_channel *channel)
{
    return channel_of(channel).shape.rank;
}

COVEY_DEVICE_API int covey_device_channel_size(const covey_device_channel *channel)
{
    return channel_of(channel).shape.size;
}

COVEY_DEVICE_API unsigned covey_device_channel_slot_bytes(const covey_device_channel *channel)
{
    return channel_of(channel).shape.slot_bytes;
}

/* The thread that looks after the peer ends a step with it, once the block has written or read the slot. */
COVEY_INLINE void end_sending(Channel &channel, int peer, const Slot &slot, u64 left)
{
    if (slot.protocol == COVEY_PROTOCOL_BULK) {
        store_release(slot.label(), slot.flagged(static_cast<unsigned>(left))); /* pairs with await_label */
    } else {
        store_relaxed(slot.label(), slot.flagged(static_cast<unsigned>(left)));
    }
    channel.peers[peer].sent = slot.step + 1;
    channel.peers[peer].outbox = next_slot(channel.shape, reinterpret_cast<covey_word>(slot.memory), slot.step + 1);
}

COVEY_INLINE void end_receiving(Channel &channel, int peer)
{
    const Channel::Peer state = channel.peers[peer];
    const covey_word inbox = next_slot(channel.shape, state.inbox, state.received + 1);
    store_relaxed(&links_of(state.part, channel.index)[channel.shape.rank].credit, state.received + 1);
    channel.peers[peer].received = state.received + 1;
    channel.peers[peer].inbox = inbox;
}

/* One step to each of the peers. fill(slot) writes the data, and returns how many rows of lines that took. */
template <class Fill> COVEY_INLINE bool send_step(Channel &channel, Peers peers, u64 left, Scope block, Fill fill)
{
    const covey_flow_shape shape = channel.shape;
    bool ok = true;
    channel.for_own(peers, block, [&](int peer) {
        Channel::Peer &state = channel.peers[peer];
        for (Patience patience = {}; ok && state.sent - state.credit >= shape.slots;) {
            ok = keep_waiting(channel.comm(), patience, {COVEY_FUNCTION_CHANNEL_SEND, peer, channel.index});
            state.credit = load_relaxed(&channel.links[peer].credit);
        }
    });
    ok = block.all(ok);
#pragma unroll 1
    for (int peer = peers.first; peer < peers.end && ok; peer++) {
        if (peer == shape.rank) {
            continue;
        }
        const Slot slot = channel.outgoing(peer, block);
        const unsigned rows = fill(slot);
        if (slot.protocol == COVEY_PROTOCOL_LINE16 && slot.step % SCRUB_PERIOD < shape.slots) {
            scrub(slot, rows + block.thread / WARP,
                  (shape.slot_stride - COVEY_FLOW_LABEL_BYTES) / (WARP * COVEY_LINE_BYTES), block.threads / WARP);
        }
    }
    return channel.settle(ok, peers, block,
                          [&](int peer) { end_sending(channel, peer, channel.outgoing(peer, block), left); });
}

COVEY_INLINE bool give_credit(Channel &channel, bool ok, Peers peers, Scope block)
{
    return channel.settle(ok, peers, block, [&](int peer) { end_receiving(channel, peer); });
}

/* One thread. */
COVEY_INLINE bool await_label(const Channel &channel, int peer, const Slot &slot, u64 left)
{
    covey_word label = 0;
    Patience patience = {};
    while (!slot.has_flag(label = slot.protocol == COVEY_PROTOCOL_BULK ? load_acquire(slot.label())
                                                                       : load_relaxed(slot.label()))) {
        if (!keep_waiting(channel.comm(), patience, {COVEY_FUNCTION_CHANNEL_RECEIVE, peer, channel.index})) {
            return false;
        }
    }
    if (static_cast<unsigned>(label) != static_cast<unsigned>(left)) {
        complain(channel.comm(), COVEY_COMPLAINT_FLOW_SIZE, peer, channel.index, static_cast<unsigned>(label), left);
        return false;
    }
    return true;
}

/* A whole warp repeats `poll` until no lane misses anything. It gives the peer that the lane waits for, or -1. */
template <class Poll> COVEY_INLINE bool await_lines(const Channel &channel, Scope block, Poll poll)
{
    for (Patience patience = {};;) {
        const int missing = poll();
        const unsigned lanes = __ballot_sync(ALL_LANES, missing >= 0);
        if (lanes == 0) {
            return true;
        }
        const int peer = __shfl_sync(ALL_LANES, missing, __ffs(lanes) - 1);
        const bool ok = block.thread % WARP != 0 ||
                        keep_waiting(channel.comm(), patience, {COVEY_FUNCTION_CHANNEL_RECEIVE, peer, channel.index});
        if (!__all_sync(ALL_LANES, ok)) {
            return false;
        }
    }
}

#endif
