/* Flows. A ring lies in its receiver's memory, and both ends count its steps. Step s uses slot s mod `slots`, once the
 * receiver's *credit*, its count of the steps that it has read, shows that the slot is free. A credit needs no fence:
 * it follows a meeting of the block, by which all its loads have their values. */
#ifndef COVEY_DEVICE_FLOW_CUH
#define COVEY_DEVICE_FLOW_CUH

#include "covey_device_slot.cuh"

/* Only the block's first thread changes it, between two meetings. */
struct Channel {
    covey_flow_shape shape;
    covey_flow_link *links; /* this rank's, in this channel */
    int index;
    bool failed;
    struct Peer {
        covey_word part, sent, received, credit;
    } peers[COVEY_DEVICE_MAX_RANKS];

    __device__ __forceinline__ covey_device_comm *comm() const
    {
        return at<covey_device_comm>(shape.comm);
    }

    __device__ __forceinline__ Slot slot(int sender, int receiver, covey_word step, Scope block) const
    {
        const covey_word ring = index * (shape.size - 1) + (sender - (sender > receiver));
        const covey_word number = ring * shape.slots + (step & (shape.slots - 1));
        return {at<char>(peers[receiver].part + shape.rings_offset + number * shape.slot_stride), step, shape.protocol,
                block.thread % WARP};
    }

    __device__ __forceinline__ bool leads_to(covey_device_function function, int peer) const
    {
        return !failed && (!CHECKED || (check_rank(comm(), function, peer, shape.size) &&
                                        check_use(peer != shape.rank, comm(), function, COVEY_MISUSE_SELF, peer)));
    }

    /* Unlike the other checks this one always runs, since the flow and the block are sized in different places. */
    __device__ __forceinline__ bool holds_packets(covey_device_function function, Scope block) const
    {
        if (block.threads * PACKET_BYTES > shape.slot_bytes) {
            complain(comm(), COVEY_COMPLAINT_MISUSE, function, COVEY_MISUSE_SLOT, block.threads);
            return false;
        }
        return true;
    }

    /* Ends a step of the whole block. If all went well, the first thread then runs `count`. */
    template <class Count> __device__ __forceinline__ bool settle(bool ok, Scope block, Count count)
    {
        ok = block.all(ok);
        if (block.leads() && ok) {
            count();
        } else if (block.leads()) {
            failed = true;
        }
        block.meet();
        return ok;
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
        channel.peers[peer] = {fixed(flow->parts[peer]), steps.x, steps.y, load_relaxed(&links[peer].credit)};
    }
    const bool fits = is_index && index < shape.channels, is_whole = block.threads % WARP == 0;
    if (block.leads()) {
        channel.shape = shape;
        channel.links = links;
        channel.index = index;
        channel.failed = !fits || !is_whole;
        if (!fits) {
            complain(channel.comm(), COVEY_COMPLAINT_INDEX, COVEY_FUNCTION_CHANNEL_OPEN, index, shape.channels);
        } else if (!is_whole) {
            complain(channel.comm(), COVEY_COMPLAINT_MISUSE, COVEY_FUNCTION_CHANNEL_OPEN, COVEY_MISUSE_BLOCK,
                     block.threads);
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

/* One step to the peer. fill(slot) writes the data, and returns how many rows of lines that took. */
template <class Fill> COVEY_INLINE bool send_step(Channel &channel, int peer, u64 left, Scope block, Fill fill)
{
    Channel::Peer &state = channel.peers[peer];
    const covey_word step = state.sent;
    if (step - state.credit >= channel.shape.slots) {
        covey_word credit = 0;
        bool ok = true;
        Patience patience = {};
        while (block.leads() && ok &&
               step - (credit = load_relaxed(&channel.links[peer].credit)) >= channel.shape.slots) {
            ok = keep_waiting(channel.comm(), patience, {COVEY_FUNCTION_CHANNEL_SEND, peer, channel.index});
        }
        if (!channel.settle(ok, block, [&] { state.credit = credit; })) {
            return false;
        }
    }
    const Slot slot = channel.slot(channel.shape.rank, peer, step, block);
    const unsigned rows = fill(slot);
    if (slot.protocol == COVEY_PROTOCOL_LINE16 && step % SCRUB_PERIOD < channel.shape.slots) {
        scrub(slot, rows + block.thread / WARP,
              (channel.shape.slot_stride - COVEY_FLOW_LABEL_BYTES) / (WARP * COVEY_LINE_BYTES), block.threads / WARP);
    }
    return channel.settle(true, block, [&] {
        if (slot.protocol == COVEY_PROTOCOL_BULK) {
            store_release(slot.label(), slot.flagged(static_cast<unsigned>(left))); /* pairs with await_label */
        } else {
            store_relaxed(slot.label(), slot.flagged(static_cast<unsigned>(left)));
        }
        state.sent = step + 1;
    });
}

/* One step from the peer. drain(slot) reads the data. */
template <class Drain> COVEY_INLINE bool receive_step(Channel &channel, int peer, Scope block, Drain drain)
{
    Channel::Peer &state = channel.peers[peer];
    const covey_word step = state.received;
    return channel.settle(drain(channel.slot(peer, channel.shape.rank, step, block)), block, [&] {
        store_relaxed(&links_of(state.part, channel.index)[channel.shape.rank].credit, step + 1);
        state.received = step + 1;
    });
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

/* A whole warp repeats `poll` until it is true in all lanes. */
template <class Poll> COVEY_INLINE bool await_lines(const Channel &channel, int peer, const Slot &slot, Poll poll)
{
    Patience patience = {};
    while (!__all_sync(ALL_LANES, poll())) {
        const bool ok = slot.lane != 0 ||
                        keep_waiting(channel.comm(), patience, {COVEY_FUNCTION_CHANNEL_RECEIVE, peer, channel.index});
        if (!__all_sync(ALL_LANES, ok)) {
            return false;
        }
    }
    return true;
}

/* Calls visit(number, offset) for this warp's share of a slot's lines, and returns how many shares there are. `offset`
 * is that of the lane's packet, and may be past the end. */
template <class Visit> COVEY_INLINE unsigned for_each_share(const Slot &slot, unsigned bytes, Scope block, Visit visit)
{
    const bool wide = slot.protocol == COVEY_PROTOCOL_LINE128;
    const unsigned share_bytes = (wide ? WIDE_ROW_PACKETS : WARP) * PACKET_BYTES;
    const unsigned own = (wide ? slot.wide_index() : slot.lane) * PACKET_BYTES;
#pragma unroll 1
    for (unsigned share = block.thread / WARP; share * share_bytes < bytes; share += block.threads / WARP) {
        visit(share, share * share_bytes + own);
    }
    return (bytes + share_bytes - 1) / share_bytes;
}

COVEY_DEVICE_API covey_device_status covey_device_channel_send(covey_device_channel *handle, int peer,
                                                               const void *input, unsigned long long bytes)
{
    Channel &channel = channel_of(handle);
    const Scope block(COVEY_DEVICE_BLOCK);
    bool ok = block.all(channel.leads_to(COVEY_FUNCTION_CHANNEL_SEND, peer));
#pragma unroll 1
    for (u64 done = 0; done < bytes && ok; done += channel.shape.slot_bytes) {
        const char *from = static_cast<const char *>(input) + done;
        const unsigned length = static_cast<unsigned>(min(bytes - done, static_cast<u64>(channel.shape.slot_bytes)));
        ok = send_step(channel, peer, bytes - done, block, [&](const Slot &slot) {
            if (slot.protocol == COVEY_PROTOCOL_BULK) {
                copy_by_threads(slot.data(), from, length, block);
                return 0u;
            }
            return 2 * for_each_share(slot, length, block, [&](unsigned share, unsigned i) {
                       const Packet packet = i < length ? fetch(from + i, length - i) : Packet{};
                       if (slot.protocol == COVEY_PROTOCOL_LINE16) {
                           slot.write_packets(share, packet);
                       } else {
                           slot.write_wide_row(share, packet);
                       }
                   });
        });
    }
    return status_of(ok);
}

/* Passes each packet of a message to sink(offset, packet). With `straight`, bulk data is copied there instead. */
template <class Sink>
COVEY_INLINE covey_device_status receive(Channel &channel, int peer, u64 bytes, char *straight, Sink sink)
{
    const Scope block(COVEY_DEVICE_BLOCK);
    bool ok = block.all(channel.leads_to(COVEY_FUNCTION_CHANNEL_RECEIVE, peer));
#pragma unroll 1
    for (u64 done = 0; done < bytes && ok; done += channel.shape.slot_bytes) {
        const unsigned length = static_cast<unsigned>(min(bytes - done, static_cast<u64>(channel.shape.slot_bytes)));
        ok = receive_step(channel, peer, block, [&](const Slot &slot) {
            /* The last warp is the likeliest to have no lines to wait for. */
            bool arrived = block.thread != block.threads - 1 || await_label(channel, peer, slot, bytes - done);
            const bool bulk = slot.protocol == COVEY_PROTOCOL_BULK, wide = slot.protocol == COVEY_PROTOCOL_LINE128;
            arrived = bulk ? block.all(arrived) : __all_sync(ALL_LANES, arrived) != 0;
            if (arrived && bulk && straight != nullptr) {
                copy_by_threads(straight + done, slot.data(), length, block);
                return true;
            }
            for_each_share(slot, length, block, [&](unsigned share, unsigned i) {
                Packet packet = {};
                if (!bulk) {
                    arrived = arrived && await_lines(channel, peer, slot, [&] {
                                  return wide ? slot.poll_wide_row(share, packet) : slot.poll_packets(share, packet);
                              });
                } else if (i < length) {
                    packet = fetch(slot.data() + i, PACKET_BYTES);
                }
                if (arrived && i < length && !(wide && slot.lane % 16 == 15)) {
                    sink(done + i, packet);
                }
            });
            return arrived;
        });
    }
    return status_of(ok);
}

COVEY_DEVICE_API covey_device_status covey_device_channel_receive(covey_device_channel *handle, int peer, void *output,
                                                                  unsigned long long bytes)
{
    char *to = static_cast<char *>(output);
    return receive(channel_of(handle), peer, bytes, to,
                   [&](u64 i, const Packet &packet) { place(to + i, packet, bytes - i); });
}

COVEY_DEVICE_FOLDED covey_device_status covey_device_channel_receive_reduce(covey_device_channel *handle, int peer,
                                                                            void *output, const void *input,
                                                                            unsigned long long count,
                                                                            covey_device_type type, covey_device_op op)
{
    const u64 bytes = count * bytes_of(type);
    return receive(channel_of(handle), peer, bytes, nullptr, [&](u64 i, const Packet &packet) {
        Sums sums = {};
        sums.add(type, op, true, packet);
        sums.add(type, op, false, fetch(static_cast<const char *>(input) + i, bytes - i));
        place(static_cast<char *>(output) + i, sums.result(type, op, 2), bytes - i);
    });
}

COVEY_DEVICE_FOLDED covey_device_status covey_device_channel_send_packet(covey_device_channel *handle, int peer,
                                                                         const covey_device_packet *packet)
{
    Channel &channel = channel_of(handle);
    const Scope block(COVEY_DEVICE_BLOCK);
    if (!channel.leads_to(COVEY_FUNCTION_CHANNEL_SEND, peer) ||
        !channel.holds_packets(COVEY_FUNCTION_CHANNEL_SEND, block)) {
        return status_of(channel.settle(false, block, [] {}));
    }
    return status_of(send_step(channel, peer, block.threads * PACKET_BYTES, block, [&](const Slot &slot) {
        if (slot.protocol == COVEY_PROTOCOL_BULK) {
            place(slot.data() + block.thread * PACKET_BYTES, *packet, PACKET_BYTES);
        } else {
            slot.write_packets(block.thread / WARP, *packet);
        }
        return 2 * block.threads / WARP;
    }));
}

COVEY_DEVICE_FOLDED covey_device_status covey_device_channel_receive_packet(covey_device_channel *handle, int peer,
                                                                            covey_device_packet *packet)
{
    Channel &channel = channel_of(handle);
    const Scope block(COVEY_DEVICE_BLOCK);
    Packet received = {};
    bool ok = channel.leads_to(COVEY_FUNCTION_CHANNEL_RECEIVE, peer) &&
              channel.holds_packets(COVEY_FUNCTION_CHANNEL_RECEIVE, block);
    if (!ok) {
        channel.settle(false, block, [] {});
    }
    ok = ok && receive_step(channel, peer, block, [&](const Slot &slot) {
             if (slot.protocol != COVEY_PROTOCOL_BULK) {
                 return await_lines(channel, peer, slot,
                                    [&] { return slot.poll_packets(block.thread / WARP, received); });
             }
             const bool arrived =
                 block.all(!block.leads() || await_label(channel, peer, slot, block.threads * PACKET_BYTES));
             received = fetch(slot.data() + block.thread * PACKET_BYTES, PACKET_BYTES);

             return arrived;
         });
    *packet = ok ? received : Packet{{~0u, ~0u, ~0u, ~0u}};
    return status_of(ok);
}

#endif
