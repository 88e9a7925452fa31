/* Which thread has which packet of which row.
 *
 * A row is cut into *strips*, one for a warp. Rows are dealt to the blocks in turn. A block lays the strips of its rows
 * in a line of *places*, each row padded to a power of two, and takes them a *tile* at a time, two for each warp.
 *
 * Where the ranks share the summing, they are dealt the strips in turn too. A strip's *owner* sums it.
 */
#ifndef COVEY_KERNELS_NORM_ROWS_CUH
#define COVEY_KERNELS_NORM_ROWS_CUH

#include "collectives_arguments.h"
#include "norm_arguments.h"
#include "packet.cuh"

typedef covey_norm_arguments Arguments;

constexpr unsigned WARPS = COVEY_KERNEL_THREADS / WARP, STRIP_BYTES = COVEY_NORM_STRIP_BYTES;
constexpr unsigned TILE = COVEY_NORM_TILE_STRIPS, DEPTH = TILE / WARPS;
static_assert(STRIP_BYTES == WARP * PACKET_BYTES && TILE == WARP, "a warp takes a strip, or the sums of a tile");

/* One thread's packet. */
struct Spot {
    unsigned row, strip; /* the row counts from the chunk's first */
    int left;            /* bytes of the row from the packet on; 0 or less if there is no packet */

    __device__ __forceinline__ bool exists() const
    {
        return left > 0;
    }
    __device__ __forceinline__ unsigned column() const
    {
        return strip * STRIP_BYTES + threadIdx.x % WARP * PACKET_BYTES;
    }
};

/* A strip's owner, and the packet's index among all that this rank owns of the chunk. */
struct Holding {
    int owner;
    unsigned index;
};

/* Some neighbouring rows, as one block sees them. */
struct Chunk {
    const Arguments &arguments;
    unsigned first, rows, blocks;

    __device__ __forceinline__ unsigned own_rows() const
    {
        return (rows + blocks - 1 - blockIdx.x) / blocks;
    }

    /* Whether the block has a row at that place, or later. */
    __device__ __forceinline__ bool reaches(unsigned place) const
    {
        return blockIdx.x + (place >> arguments.span_bits) * blocks < rows;
    }

    __device__ __forceinline__ Spot spot_at(unsigned row, unsigned strip) const
    {
        Spot spot = {row, strip, 0};
        spot.left = row < rows ? static_cast<int>(arguments.row_bytes - spot.column()) : 0;
        return spot;
    }

    /* This thread's packet number `depth`, from the tile that starts at that place. */
    __device__ __forceinline__ Spot spot(unsigned tile, unsigned depth) const
    {
        const unsigned place = tile + depth * WARPS + threadIdx.x / WARP;
        return spot_at(blockIdx.x + (place >> arguments.span_bits) * blocks, place & ((1u << arguments.span_bits) - 1));
    }

    __device__ __forceinline__ char *address(u64 buffer, const Spot &spot) const
    {
        return reinterpret_cast<char *>(buffer + spot.column() +
                                        static_cast<u64>(first + spot.row) * arguments.row_bytes);
    }

    __device__ __forceinline__ Packet load_from(const char *from, const Spot &spot, bool streamed) const
    {
        if (!spot.exists()) {
            return {};
        }
        return arguments.flags & COVEY_NORM_RAGGED
                   ? load_ragged(from, min(static_cast<unsigned>(spot.left), PACKET_BYTES))
                   : load_aligned(from, streamed);
    }

    __device__ __forceinline__ bool streams() const
    {
#ifdef COVEY_NORM_NEVER_STREAMS
        return false;
#else
        return arguments.flags & COVEY_NORM_STREAMING;
#endif
    }

    /* Of one of the caller's buffers. What lies past the row's end reads as 0. */
    __device__ __forceinline__ Packet load(u64 buffer, const Spot &spot) const
    {
        return load_from(address(buffer, spot), spot, streams());
    }

    __device__ __forceinline__ void store(u64 buffer, const Spot &spot, const Packet &packet) const
    {
        if (arguments.flags & COVEY_NORM_RAGGED) {
            store_ragged(address(buffer, spot), packet, min(static_cast<unsigned>(spot.left), PACKET_BYTES));
        } else {
            store_aligned(address(buffer, spot), packet, streams());
        }
    }

    /* Among all the chunk's packets. */
    __device__ __forceinline__ unsigned index(const Spot &spot) const
    {
        return (spot.row * arguments.strips + spot.strip) * WARP + threadIdx.x % WARP;
    }

    /* For two ranks or more. */
    __device__ __forceinline__ Holding holding(const Spot &spot, int ranks) const
    {
        const unsigned strip = spot.row * arguments.strips + spot.strip;
        const unsigned round = __umulhi(strip, arguments.rank_divider);
        return {static_cast<int>(strip - round * ranks), round * WARP + threadIdx.x % WARP};
    }
};

/* The strips of a block's rows that one rank owns, numbered from 0. Some numbers have no strip. */
struct Owned {
    const Chunk &chunk;
    int rank, ranks;
    unsigned bits, count;

    __device__ __forceinline__ Owned(const Chunk &chunk, int rank, int ranks) : chunk(chunk), rank(rank), ranks(ranks)
    {
        bits = 32 - __clz(static_cast<int>(__umulhi(chunk.arguments.strips - 1, chunk.arguments.rank_divider)));
        count = chunk.own_rows() << bits;
    }

    __device__ __forceinline__ Spot spot(unsigned number) const
    {
        const unsigned row = blockIdx.x + (number >> bits) * chunk.blocks;
        const int ahead = rank - chunk.holding({row, 0, 0}, ranks).owner;
        return chunk.spot_at(row, (ahead < 0 ? ahead + ranks : ahead) + (number & ((1u << bits) - 1)) * ranks);
    }
};

#endif
