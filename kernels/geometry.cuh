/* Which bytes of a collective's buffers concern which peer. */
#ifndef COVEY_KERNELS_GEOMETRY_CUH
#define COVEY_KERNELS_GEOMETRY_CUH

#include "collectives_arguments.h"
#include "packet.cuh"
#include "signature.h"

typedef covey_kernel_arguments Arguments;

#ifdef COVEY_CUSTOM_PROLOGUE
constexpr bool MAPS_INPUT = true;
#else
constexpr bool MAPS_INPUT = false;
#endif
#ifdef COVEY_CUSTOM_EPILOGUE
constexpr bool MAPS_OUTPUT = true;
#else
constexpr bool MAPS_OUTPUT = false;
#endif

/* Stands for a buffer that only a prologue or an epilogue may touch; see custom_maps.cuh. No memory lies there. */
constexpr u64 MAPPED_ORIGIN = 1ull << 62;

struct Piece {
    u64 offset, bytes;
};

struct Geometry {
    const Arguments &arguments;
    const covey_kernel_work &work;
    int rank, size;

    __device__ __forceinline__ char *input() const
    {
        return reinterpret_cast<char *>(MAPS_INPUT ? MAPPED_ORIGIN : work.input.address);
    }

    __device__ __forceinline__ char *output() const
    {
        return reinterpret_cast<char *>(MAPS_OUTPUT ? MAPPED_ORIGIN : work.output.address);
    }

    /* A kernel that is compiled for one type and op is given nothing but reductions. */
    __device__ __forceinline__ bool is(covey_verb verb) const
    {
#ifdef COVEY_KERNEL_TYPE
        if (verb > COVEY_VERB_REDUCE_SCATTER) {
            return false;
        }
#endif
        return work.verb == verb;
    }

    __device__ __forceinline__ bool reduces() const
    {
#ifdef COVEY_KERNEL_TYPE
        return true;
#else
        return work.verb <= COVEY_VERB_REDUCE_SCATTER;
#endif
    }

    /* Whether the call has one buffer for all ranks. If large, it is cut into segments, each with an owner. */
    __device__ __forceinline__ bool is_whole() const
    {
        return is(COVEY_VERB_ALL_REDUCE) || is(COVEY_VERB_REDUCE) || is(COVEY_VERB_BROADCAST);
    }

    __device__ __forceinline__ Piece piece(const covey_kernel_side &side, int row, int peer) const
    {
        Piece found = {side.cut == COVEY_CUT_EVEN ? peer * side.bytes : 0, side.bytes};
        if (side.cut == COVEY_CUT_LISTED) {
            found.offset = arguments.single.offsets[row][peer];
            found.bytes = arguments.single.offsets[row][peer + 1] - found.offset;
        }
        found.bytes = side.only == COVEY_KERNEL_EVERYONE || side.only == peer ? found.bytes : 0;
        return found;
    }

    /* The part of this rank's input that `peer` needs. */
    __device__ __forceinline__ Piece given(int peer) const
    {
        return piece(work.input, 0, peer);
    }

    /* The part of this rank's output that `peer` supplies, or has a share in. */
    __device__ __forceinline__ Piece taken(int peer) const
    {
        return piece(work.output, 1, peer);
    }

    __device__ __forceinline__ u64 output_bytes() const
    {
        const covey_kernel_side &side = work.output;
        return side.cut == COVEY_CUT_LISTED ? arguments.single.offsets[1][size]
                                            : side.bytes * (side.cut == COVEY_CUT_EVEN ? size : 1);
    }
};

__device__ __forceinline__ Geometry geometry_of(const covey_device_call *call, const Arguments &arguments,
                                                unsigned index)
{
    return {arguments, arguments.works[index], covey_device_call_rank(call), covey_device_call_size(call)};
}

/* The words of a greeting. A small call sends at most the first. */
enum {
    GREETING_SCALAR,
    GREETING_OFFER, /* the sender's blocks, and OFFER_ bits */
    GREETING_LONGEST,
    GREETING_INPUT,   /* a reference to what the receiver needs of the sender's input */
    GREETING_OUTPUT,  /* a reference to the receiver's part of the sender's output */
    GREETING_SENT,    /* the bytes of the first, */
    GREETING_EXPECTED /* and of the second */
};

__device__ __forceinline__ u64 own_scalar(const Arguments &arguments, unsigned bytes)
{
    if (!(arguments.flags & COVEY_KERNEL_SCALAR_ON_GPU)) {
        return arguments.scalar;
    }
    const Packet packet = load_ragged(reinterpret_cast<const char *>(arguments.scalar), bytes);
    return static_cast<u64>(packet.words[1]) << 32 | packet.words[0];
}

#endif
