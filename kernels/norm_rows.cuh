/* Which thread has which packets of which row.
 *
 * A row is cut into *strips*, each a warp's work. Rows are dealt to the blocks in turn. A block lays the strips of its
 * rows in a line of *places*, each row padded to a power of two, and takes them a *tile* at a time, one for each warp.
 * Between ranks a strip travels whole, padded with zeroes.
 *
 * Where the ranks share the summing, they are dealt the strips in turn too. A strip's *owner* sums it.
 *
 * With COVEY_NORM_REGULAR, a kernel takes only aligned rows of whole strips that fit a tile, and has a third of the
 * instructions to run. Ranks may mix the two kinds.
 */
#ifndef COVEY_KERNELS_NORM_ROWS_CUH
#define COVEY_KERNELS_NORM_ROWS_CUH

#include "collectives_arguments.h"
#include "norm_arguments.h"
#include "packet.cuh"

typedef covey_norm_arguments Arguments;

constexpr bool REGULAR = COVEY_NORM_REGULAR;
constexpr unsigned TILE = COVEY_NORM_TILE_STRIPS, STRIP_BYTES = COVEY_NORM_STRIP_BYTES;
constexpr unsigned HALF_BYTES = WARP * PACKET_BYTES, STRIP_PACKETS = 2 * WARP;
static_assert(TILE * WARP == COVEY_KERNEL_THREADS && STRIP_BYTES == 2 * HALF_BYTES, "two packets for each thread");

/* A thread's packets of a strip, one from each half. */
struct Packets {
    Packet of[2];
};

/* A strip. */
struct Spot {
    unsigned row, strip; /* the row counts from the chunk's first */
    bool exists;

    /* Where the thread's packet lies in the row. */
    __device__ __forceinline__ unsigned column(unsigned half) const
    {
        return strip * STRIP_BYTES + threadIdx.x % WARP * PACKET_BYTES + half * HALF_BYTES;
    }
};

/* A rank, and the index of the thread's first packet of a strip among those that go there. */
struct Holding {
    int owner;
    unsigned index;
};

/* Some neighbouring rows, as one block sees them. */
struct Chunk {
    const Arguments &arguments;
    unsigned first, rows, block, blocks;
    bool is_large; /* so that the residual, which is not needed soon, should leave the L2 cache first */

    __device__ __forceinline__ unsigned row_at(unsigned place) const
    {
        return block + (place >> arguments.span_bits) * blocks;
    }

    /* Whether the block has a row at that place. */
    __device__ __forceinline__ bool reaches(unsigned place) const
    {
        return row_at(place) < rows;
    }

    __device__ __forceinline__ Spot spot_at(unsigned row, unsigned strip) const
    {
        return {row, strip, row < rows && strip < arguments.strips};
    }

    /* This warp's, of the tile that starts at that place. */
    __device__ __forceinline__ Spot spot(unsigned tile) const
    {
        const unsigned warp = threadIdx.x / WARP;
        return spot_at(row_at(tile + warp), (REGULAR ? warp : tile + warp) & ((1u << arguments.span_bits) - 1));
    }

    /* How many bytes of that packet lie within the row. */
    __device__ __forceinline__ unsigned bytes_at(const Spot &spot, unsigned half) const
    {
        const unsigned column = spot.column(half);
        return REGULAR ? PACKET_BYTES : min(max(arguments.row_bytes, column) - column, PACKET_BYTES);
    }

    __device__ __forceinline__ bool is_ragged() const
    {
        return !REGULAR && (arguments.flags & COVEY_NORM_RAGGED);
    }

    __device__ __forceinline__ char *row_of(u64 buffer, const Spot &spot) const
    {
        return reinterpret_cast<char *>(buffer + static_cast<u64>(first + spot.row) * arguments.row_bytes);
    }

    /* These are for the caller's buffers. What lies past the row's end reads as 0. */
    __device__ __forceinline__ Packet load_half(const char *row, const Spot &spot, unsigned half, bool streamed) const
    {
        const char *from = row + spot.column(0) + half * HALF_BYTES;
        const unsigned bytes = bytes_at(spot, half);
        return bytes == 0 ? Packet{} : is_ragged() ? load_ragged(from, bytes) : load_aligned(from, streamed);
    }

    __device__ __forceinline__ Packets load_row(const char *row, const Spot &spot, bool streamed) const
    {
        return {{load_half(row, spot, 0, streamed), load_half(row, spot, 1, streamed)}};
    }

    __device__ __forceinline__ Packets load(u64 buffer, const Spot &spot, bool streamed = false) const
    {
        return load_row(row_of(buffer, spot), spot, streamed);
    }

    __device__ __forceinline__ void store_half(u64 buffer, const Spot &spot, unsigned half, const Packet &packet,
                                               bool streamed) const
    {
        char *to = row_of(buffer, spot) + spot.column(0) + half * HALF_BYTES;
        const unsigned bytes = bytes_at(spot, half);
        if (bytes != 0 && is_ragged()) {
            store_ragged(to, packet, bytes);
        } else if (bytes != 0) {
            store_aligned(to, packet, streamed);
        }
    }

    __device__ __forceinline__ Packets load_residual(const Spot &spot) const
    {
        return load(arguments.residual, spot, is_large);
    }

    __device__ __forceinline__ void store_residual(const Spot &spot, const Packets &packets) const
    {
        store_half(arguments.residual, spot, 0, packets.of[0], is_large);
        store_half(arguments.residual, spot, 1, packets.of[1], is_large);
    }

    /* Of the thread's first packet, among all the chunk's. Its second lies WARP further on. */
    __device__ __forceinline__ unsigned index(const Spot &spot) const
    {
        return (spot.row * arguments.strips + spot.strip) * STRIP_PACKETS + threadIdx.x % WARP;
    }

    /* For two ranks or more, and a small number. */
    __device__ __forceinline__ unsigned divide_by_ranks(unsigned number) const
    {
        return __umulhi(number, arguments.rank_divider);
    }

    __device__ __forceinline__ Holding holding(const Spot &spot, int ranks) const
    {
        const unsigned strip = spot.row * arguments.strips + spot.strip, round = divide_by_ranks(strip);
        return {static_cast<int>(strip - round * ranks), round * STRIP_PACKETS + threadIdx.x % WARP};
    }

    /* The strips of the block's rows that one rank owns are numbered from 0, and some numbers have none. */
    __device__ __forceinline__ Spot owned(unsigned number, int rank, int ranks) const
    {
        const unsigned row = block + (number >> arguments.share_bits) * blocks;
        const int ahead = rank - holding({row, 0, true}, ranks).owner;
        const unsigned within = number & ((1u << arguments.share_bits) - 1);
        return spot_at(row, (ahead < 0 ? ahead + ranks : ahead) + within * ranks);
    }
};

#endif
