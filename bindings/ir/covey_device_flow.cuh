/* Messages on a flow, from memory and from registers. */
#ifndef COVEY_DEVICE_FLOW_CUH
#define COVEY_DEVICE_FLOW_CUH

#include "covey_device_channel.cuh"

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
    bool ok = channel.admits(channel.leads_to(COVEY_FUNCTION_CHANNEL_SEND, peer), block);
#pragma unroll 1
    for (u64 done = 0; done < bytes && ok; done += channel.shape.slot_bytes) {
        const char *from = static_cast<const char *>(input) + done;
        const unsigned length = static_cast<unsigned>(min(bytes - done, static_cast<u64>(channel.shape.slot_bytes)));
        ok = send_step(channel, {peer, peer + 1}, bytes - done, block, [&](const Slot &slot) {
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

/* Passes each slot of a bulk message to take_slot(offset, data, bytes), and each packet of one in lines to
 * take_packet(offset, packet). */
template <class TakeSlot, class TakePacket>
COVEY_INLINE covey_device_status receive(Channel &channel, int peer, u64 bytes, TakeSlot take_slot,
                                         TakePacket take_packet)
{
    const Scope block(COVEY_DEVICE_BLOCK);
    block.meet();
    bool ok = channel.admits(channel.leads_to(COVEY_FUNCTION_CHANNEL_RECEIVE, peer), block);
#pragma unroll 1
    for (u64 done = 0; done < bytes && ok; done += channel.shape.slot_bytes) {
        const unsigned length = static_cast<unsigned>(min(bytes - done, static_cast<u64>(channel.shape.slot_bytes)));
        const Slot slot = channel.incoming(peer, block);
        /* The last warp is the likeliest to have no lines to wait for. */
        ok = block.thread != block.threads - 1 || await_label(channel, peer, slot, bytes - done);
        if (slot.protocol == COVEY_PROTOCOL_BULK) {
            if (block.all(ok)) {
                take_slot(done, slot.data(), length);
            }
        } else {
            const bool wide = slot.protocol == COVEY_PROTOCOL_LINE128;
            ok = __all_sync(ALL_LANES, ok) != 0;
            for_each_share(slot, length, block, [&](unsigned share, unsigned i) {
                Packet packet = {};
                ok = ok && await_lines(channel, block, [&] {
                         return (wide ? slot.poll_wide_row(share, packet)
                                      : slot.unpack(slot.load_packets(share), packet))
                                    ? -1
                                    : peer;
                     });
                if (ok && i < length && !(wide && slot.lane % 16 == 15)) {
                    take_packet(done + i, packet);
                }
            });
        }
        ok = give_credit(channel, ok, {peer, peer + 1}, block);
    }
    return status_of(ok);
}

COVEY_DEVICE_API covey_device_status covey_device_channel_receive(covey_device_channel *handle, int peer, void *output,
                                                                  unsigned long long bytes)
{
    char *to = static_cast<char *>(output);
    return receive(
        channel_of(handle), peer, bytes,
        [&](u64 i, const char *data, unsigned length) {
            copy_by_threads(to + i, data, length, Scope(COVEY_DEVICE_BLOCK));
        },
        [&](u64 i, const Packet &packet) { place(to + i, packet, bytes - i); });
}

COVEY_DEVICE_FOLDED covey_device_status covey_device_channel_receive_reduce(covey_device_channel *handle, int peer,
                                                                            void *output, const void *input,
                                                                            unsigned long long count,
                                                                            covey_device_type type, covey_device_op op)
{
    const u64 bytes = count * bytes_of(type);
    const char *own = static_cast<const char *>(input);
    return receive(
        channel_of(handle), peer, bytes,
        [&](u64 i, const char *data, unsigned length) {
            const auto source = [&](int which) { return which == 0 ? data : own + i; };
            reduce_by_threads(&output, 1, i, source, 2, length, type, op, Scope(COVEY_DEVICE_BLOCK));
        },
        [&](u64 i, const Packet &packet) {
            Sums sums = {};
            sums.add(type, op, true, packet);
            sums.add(type, op, false, fetch(own + i, bytes - i));
            place(static_cast<char *>(output) + i, sums.result(type, op, 2), bytes - i);
        });
}

COVEY_INLINE covey_device_status send_packets(Channel &channel, bool ok, Peers peers, const Packet &packet)
{
    const Scope block(COVEY_DEVICE_BLOCK);
    return status_of(channel.admits(ok && channel.holds_packets(COVEY_FUNCTION_CHANNEL_SEND, block), block) &&
                     send_step(channel, peers, block.threads * PACKET_BYTES, block, [&](const Slot &slot) {
                         if (slot.protocol == COVEY_PROTOCOL_BULK) {
                             store_aligned(slot.data() + block.thread * PACKET_BYTES, packet, false);
                         } else {
                             slot.write_packets(block.thread / WARP, packet);
                         }
                         return 2 * block.threads / WARP;
                     }));
}

constexpr int GATHER_BATCH = 4;

/* Waits for the packets of up to GATHER_BATCH of the peers, with all their loads under way at once. */
COVEY_INLINE bool await_packets(const Channel &channel, Peers peers, int count, Packet *packets, Scope block)
{
    const int rank = channel.shape.rank;
    const auto sends = [&](int i) { return i < count && peers.first + i < peers.end && peers.first + i != rank; };
    return await_lines(channel, block, [&] {
        Lines seen[GATHER_BATCH];
#pragma unroll
        for (int i = 0; i < GATHER_BATCH; i++) {
            if (sends(i)) {
                seen[i] = channel.incoming(peers.first + i, block).load_packets(block.thread / WARP);
            }
        }
        int missing = -1;
#pragma unroll
        for (int i = 0; i < GATHER_BATCH; i++) {
            if (sends(i) && !channel.incoming(peers.first + i, block).unpack(seen[i], packets[i])) {
                missing = peers.first + i;
            }
        }
        return missing;
    });
}

COVEY_INLINE covey_device_status receive_packets(Channel &channel, bool ok, int first, int count, Packet *packets)
{
    const Scope block(COVEY_DEVICE_BLOCK);
    const Peers peers = {first, min(first + count, channel.shape.size)};
    if (!channel.admits(ok && channel.holds_packets(COVEY_FUNCTION_CHANNEL_RECEIVE, block), block)) {
        ok = false;
    } else if (channel.shape.protocol == COVEY_PROTOCOL_BULK) {
        channel.for_own(peers, block, [&](int peer) {
            ok = ok && await_label(channel, peer, channel.incoming(peer, block), block.threads * PACKET_BYTES);
        });
        block.meet();
        for (int i = 0; i < count; i++) {
            if (first + i < peers.end && first + i != channel.shape.rank) {
                packets[i] =
                    load_aligned(channel.incoming(first + i, block).data() + block.thread * PACKET_BYTES, false);
            }
        }
        ok = give_credit(channel, ok, peers, block);
    } else {
        for (int i = 0; i < count; i += GATHER_BATCH) {
            ok = ok && await_packets(channel, {first + i, peers.end}, count - i, packets + i, block);
        }
        ok = give_credit(channel, ok, peers, block);
    }
    for (int i = 0; i < count; i++) {
        packets[i] = ok ? packets[i] : Packet{{~0u, ~0u, ~0u, ~0u}};
    }
    return status_of(ok);
}

COVEY_DEVICE_FOLDED covey_device_status covey_device_channel_send_packet(covey_device_channel *handle, int peer,
                                                                         const covey_device_packet *packet)
{
    Channel &channel = channel_of(handle);
    return send_packets(channel, channel.leads_to(COVEY_FUNCTION_CHANNEL_SEND, peer), {peer, peer + 1}, *packet);
}

COVEY_DEVICE_FOLDED covey_device_status covey_device_channel_broadcast_packet(covey_device_channel *handle,
                                                                              const covey_device_packet *packet)
{
    Channel &channel = channel_of(handle);
    return send_packets(channel, true, {0, channel.shape.size}, *packet);
}

COVEY_DEVICE_FOLDED covey_device_status covey_device_channel_receive_packet(covey_device_channel *handle, int peer,
                                                                            covey_device_packet *packet)
{
    Channel &channel = channel_of(handle);
    return receive_packets(channel, channel.leads_to(COVEY_FUNCTION_CHANNEL_RECEIVE, peer), peer, 1, packet);
}

COVEY_DEVICE_FOLDED covey_device_status covey_device_channel_gather_packets(covey_device_channel *handle, int first,
                                                                            int count, covey_device_packet *packets)
{
    Channel &channel = channel_of(handle);
    const bool ok = check_rank(channel.comm(), COVEY_FUNCTION_CHANNEL_RECEIVE, first, channel.shape.size);
    return receive_packets(channel, ok, first, count, packets);
}

#endif
