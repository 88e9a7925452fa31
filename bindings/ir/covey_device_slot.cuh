/* How the data of one step lies in a flow's slot, in each protocol. A slot starts with a *label*, which gives its step
 * and the bytes that the message has left.
 *
 * Bulk      The data as it is. The label is released after it.
 * Line16    Each 8-byte word has 4 bytes of data and the step's flag, as in a call's packets.
 * Line128   Eight lanes write a 128-byte line with one instruction, and its last word is the flag. A warp's four lines
 *           carry 30 packets: two flag lanes share one. A message from registers takes 8 bytes of each lane instead.
 *
 * The functions for lines are called by whole warps. */
#ifndef COVEY_DEVICE_SLOT_CUH
#define COVEY_DEVICE_SLOT_CUH

constexpr unsigned WIDE_ROW_PACKETS = 30;

/* The 32-bit flags repeat after twice this many steps, so each slot is written whole this often. */
constexpr covey_word SCRUB_PERIOD = 1ull << 30;

/* What one lane holds of two rows. */
struct Lines {
    ulonglong2 lower, upper;
};

struct Slot {
    char *memory;
    covey_word step;
    int protocol;
    unsigned lane;

    __device__ __forceinline__ covey_word *label() const
    {
        return reinterpret_cast<covey_word *>(memory);
    }

    __device__ __forceinline__ char *data() const
    {
        return memory + COVEY_FLOW_LABEL_BYTES;
    }

    /* Neither flag is ever 0, which is what a fresh slot holds. */
    __device__ __forceinline__ covey_word flagged(unsigned data) const
    {
        return (step | 0x80000000u) << 32 | data;
    }

    __device__ __forceinline__ covey_word wide_flag() const
    {
        return step | 1ull << 63;
    }

    __device__ __forceinline__ bool has_flag(covey_word word) const
    {
        return static_cast<unsigned>(word >> 32) == (static_cast<unsigned>(step) | 0x80000000u);
    }

    /* This lane's 16 bytes of the 512 that a warp moves at once. */
    __device__ __forceinline__ ulonglong2 *line(unsigned row) const
    {
        return reinterpret_cast<ulonglong2 *>(data()) + (row * WARP + lane);
    }

    __device__ __forceinline__ bool is_flag_lane() const
    {
        return lane % 8 == 7;
    }

    /* Which of its row's packets a lane holds. Lane 15 of each half-warp has the same as lane 7. */
    __device__ __forceinline__ unsigned wide_index() const
    {
        return lane / 16 * 15 + (is_flag_lane() ? 14 : lane % 16 - lane % 16 / 8);
    }

    /* One packet from each lane, in two rows. */
    __device__ __forceinline__ void write_packets(unsigned warp, const Packet &packet) const
    {
        if (protocol == COVEY_PROTOCOL_LINE16) {
            store_pair_relaxed(line(2 * warp), make_ulonglong2(flagged(packet.words[0]), flagged(packet.words[1])));
            store_pair_relaxed(line(2 * warp + 1), make_ulonglong2(flagged(packet.words[2]), flagged(packet.words[3])));
        } else {
            store_wide_line(line(2 * warp), make_ulonglong2(half_of(packet, false), wide_flag()));
            store_wide_line(line(2 * warp + 1), make_ulonglong2(half_of(packet, true), wide_flag()));
        }
    }

    __device__ __forceinline__ Lines load_packets(unsigned warp) const
    {
        if (protocol == COVEY_PROTOCOL_LINE16) {
            return {load_pair_relaxed(line(2 * warp)), load_pair_relaxed(line(2 * warp + 1))};
        }
        return {load_wide_line(line(2 * warp)), load_wide_line(line(2 * warp + 1))};
    }

    /* Returns whether this lane sees the flags that it should. */
    __device__ __forceinline__ bool unpack(const Lines &seen, Packet &packet) const
    {
        const ulonglong2 lower = seen.lower, upper = seen.upper;
        if (protocol == COVEY_PROTOCOL_LINE16) {
            packet = {{static_cast<unsigned>(lower.x), static_cast<unsigned>(lower.y), static_cast<unsigned>(upper.x),
                       static_cast<unsigned>(upper.y)}};
            return has_flag(lower.x) & has_flag(lower.y) & has_flag(upper.x) & has_flag(upper.y);
        }
        packet = packet_of(lower.x, upper.x);
        return !is_flag_lane() | (lower.y == wide_flag() && upper.y == wide_flag());
    }

    __device__ __forceinline__ void write_wide_row(unsigned row, const Packet &packet) const
    {
        store_wide_line(line(row), make_ulonglong2(half_of(packet, lane % 16 == 15),
                                                   is_flag_lane() ? wide_flag() : half_of(packet, true)));
    }

    __device__ __forceinline__ bool poll_wide_row(unsigned row, Packet &packet) const
    {
        const ulonglong2 seen = load_wide_line(line(row));
        const covey_word shared_upper = __shfl_sync(ALL_LANES, seen.x, lane | 15);
        packet = packet_of(seen.x, is_flag_lane() ? shared_upper : seen.y);
        return !is_flag_lane() | (seen.y == wide_flag());
    }
};

/* Gives the rows from `first` on this step's flags, so that none keeps old ones until they mean another step. */
static __device__ __noinline__ void scrub(Slot slot, unsigned first, unsigned rows, unsigned warps)
{
    for (unsigned row = first; row < rows; row += warps) {
        store_pair_relaxed(slot.line(row), make_ulonglong2(slot.flagged(0), slot.flagged(0)));
    }
}

#endif
