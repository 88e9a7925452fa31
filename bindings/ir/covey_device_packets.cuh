/* Messages on a flow, from registers. A small collective's time is that of the instructions on its way, so the usual
 * case has a short way of its own: lines of 16 bytes, room in every ring, and a thread for each peer. All else is out
 * of line. */
#ifndef COVEY_DEVICE_PACKETS_CUH
#define COVEY_DEVICE_PACKETS_CUH

#include "covey_device_channel.cuh"

constexpr int GATHER_BATCH = 4; /* peers whose loads are under way at once */

COVEY_INLINE Slot in_narrow_lines(Slot slot)
{
    slot.protocol = COVEY_PROTOCOL_LINE16;
    return slot;
}

COVEY_INLINE bool is_among(const Channel &channel, Peers peers, int peer)
{
    return (peer >= peers.first) & (peer < peers.end) & (peer != channel.shape.rank);
}

static __device__ __noinline__ bool send_packets_any_way(Channel &channel, bool ok, Peers peers, Packet packet)
{
    const Scope block(COVEY_DEVICE_BLOCK);
    return channel.admits(ok && channel.holds_packets(COVEY_FUNCTION_CHANNEL_SEND, block), block) &&
           send_step(channel, peers, block.threads * PACKET_BYTES, block, [&](const Slot &slot) {
               if (slot.protocol == COVEY_PROTOCOL_BULK) {
                   store_aligned(slot.data() + block.thread * PACKET_BYTES, packet, false);
               } else {
                   slot.write_packets(block.thread / WARP, packet);
               }
               return 2 * block.threads / WARP;
           });
}

COVEY_INLINE covey_device_status send_packets(Channel &channel, bool ok, Peers peers, const Packet &packet)
{
    const Scope block(COVEY_DEVICE_BLOCK);
    const bool has_peer = is_among(channel, peers, block.thread);
    const int rank = channel.shape.rank, own_peer = has_peer ? block.thread : 0;
    const Slot own_slot = in_narrow_lines(channel.outgoing(own_peer, block));
    const covey_word used = own_slot.step - channel.peers[own_peer].credit;
    const bool is_plain = (used < channel.shape.slots) & (own_slot.step % SCRUB_PERIOD >= channel.shape.slots);
    if (__builtin_expect(!block.all(ok & channel.quick & (!has_peer | is_plain)), 0)) {
        return status_of(send_packets_any_way(channel, ok, peers, packet));
    }
#pragma unroll 1
    for (int peer = peers.first + (peers.first == rank); peer < peers.end; peer += 1 + (peer + 1 == rank)) {
        in_narrow_lines(channel.outgoing(peer, block)).write_packets(block.thread / WARP, packet);
    }
    block.meet();
    if (has_peer) {
        end_sending(channel, own_peer, own_slot, block.threads * PACKET_BYTES);
    }
    block.meet();
    return COVEY_DEVICE_OK;
}

/* A failure shows in the channel. */
static __device__ __noinline__ Packet receive_packet_any_way(Channel &channel, int peer)
{
    const Scope block(COVEY_DEVICE_BLOCK);
    Packet packet = {};
    if (!channel.admits(channel.holds_packets(COVEY_FUNCTION_CHANNEL_RECEIVE, block), block)) {
        return packet;
    }
    const Slot slot = channel.incoming(peer, block);
    bool ok = true;
    if (slot.protocol == COVEY_PROTOCOL_BULK) {
        ok = block.all(!block.leads() || await_label(channel, peer, slot, block.threads * PACKET_BYTES));
        packet = load_aligned(slot.data() + block.thread * PACKET_BYTES, false);
    } else {
        ok = await_lines(channel, block,
                         [&] { return slot.unpack(slot.load_packets(block.thread / WARP), packet) ? -1 : peer; });
    }
    give_credit(channel, ok, {peer, peer + 1}, block);
    return packet;
}

/* Up to GATHER_BATCH of the peers. */
COVEY_INLINE bool await_packets(const Channel &channel, Peers peers, int count, Packet *packets, Scope block)
{
    bool sends[GATHER_BATCH];
#pragma unroll
    for (int i = 0; i < GATHER_BATCH; i++) {
        sends[i] = i < count && is_among(channel, peers, peers.first + i);
    }
    for (Patience patience = {};;) {
        Lines seen[GATHER_BATCH];
#pragma unroll
        for (int i = 0; i < GATHER_BATCH; i++) {
            if (sends[i]) {
                seen[i] = in_narrow_lines(channel.incoming(peers.first + i, block)).load_packets(block.thread / WARP);
            }
        }
        int missing = -1;
#pragma unroll
        for (int i = 0; i < GATHER_BATCH; i++) {
            if (sends[i]) {
                const Slot slot = in_narrow_lines(channel.incoming(peers.first + i, block));
                missing = slot.unpack(seen[i], packets[i]) ? missing : peers.first + i;
            }
        }
        if (missing < 0) {
            return true;
        }
        if (!keep_waiting(channel.comm(), patience, {COVEY_FUNCTION_CHANNEL_RECEIVE, missing, channel.index})) {
            return false;
        }
    }
}

COVEY_INLINE covey_device_status receive_packets(Channel &channel, bool ok, int first, int count, Packet *packets)
{
    const Scope block(COVEY_DEVICE_BLOCK);
    const Peers peers = {first, min(first + count, channel.shape.size)};
    if (__builtin_expect(ok && channel.quick, 1)) {
        for (int i = 0; i < count; i += GATHER_BATCH) {
            ok = ok && await_packets(channel, {first + i, peers.end}, count - i, packets + i, block);
        }
        ok = block.all(ok);
        if (__builtin_expect(ok, 1)) {
            if (is_among(channel, peers, block.thread)) {
                end_receiving(channel, block.thread);
            }
            block.meet();
            return COVEY_DEVICE_OK;
        }
    }
    channel.admits(ok, block);
    for (int i = 0; i < count; i++) {
        if (ok && is_among(channel, peers, first + i)) {
            packets[i] = receive_packet_any_way(channel, first + i);
        }
    }
    const bool failed = channel.failed;
    for (int i = 0; i < count; i++) {
        packets[i] = failed ? Packet{{~0u, ~0u, ~0u, ~0u}} : packets[i];
    }
    return status_of(!failed);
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
    const bool ok = first >= 0 || check_rank(channel.comm(), COVEY_FUNCTION_CHANNEL_RECEIVE, first, channel.shape.size);
    return receive_packets(channel, ok, first, count, packets);
}

#endif
