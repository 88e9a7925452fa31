/* Messages on a flow, from memory. */
#ifndef COVEY_DEVICE_FLOW_CUH
#define COVEY_DEVICE_FLOW_CUH

#include "covey_device_channel.cuh"
#include "covey_device_packets.cuh"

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

#endif
