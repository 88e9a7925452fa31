/* Which bytes of a collective's buffers concern which peer. */
#ifndef COVEY_KERNELS_GEOMETRY_CUH
#define COVEY_KERNELS_GEOMETRY_CUH

#include "collectives_arguments.h"
#include "packet.cuh"
#include "signature.h"

typedef covey_kernel_arguments Arguments;

struct Piece {
    u64 offset, bytes;
};

struct Geometry {
    const Arguments &arguments;
    const covey_kernel_work &work;
    int rank, size;

    __device__ __forceinline__ char *input() const
    {
        return reinterpret_cast<char *>(work.input);
    }

    __device__ __forceinline__ char *output() const
    {
        return reinterpret_cast<char *>(work.output);
    }

    __device__ __forceinline__ bool is(covey_verb verb) const
    {
        return work.verb == verb;
    }

    /* A kernel that is compiled for one type and op is given nothing but reductions. */
    __device__ __forceinline__ bool reduces() const
    {
#ifdef COVEY_KERNEL_TYPE
        return true;
#else
        return work.verb <= COVEY_VERB_REDUCE_SCATTER;
#endif
    }

    /* Whether the call has one buffer for all ranks, and no piece for each. */
    __device__ __forceinline__ bool is_whole() const
    {
        return is(COVEY_VERB_ALL_REDUCE) || is(COVEY_VERB_REDUCE) || is(COVEY_VERB_BROADCAST);
    }

    /* A large whole buffer is cut into segments, each with an owner who reduces it or passes it on. A broadcast's root
     * owns none, since its links already carry the whole buffer once. */
    __device__ __forceinline__ Piece segment(int owner) const
    {
        if (is(COVEY_VERB_BROADCAST)) {
            if (owner == work.root) {
                return {0, 0};
            }
            owner -= owner > work.root;
        }
        const u64 offset = min(owner * arguments.segment, work.bytes);
        return {offset, min(arguments.segment, work.bytes - offset)};
    }

    __device__ __forceinline__ Piece piece(int owner, int row = 0) const
    {
        if (is_whole()) {
            return arguments.flags & COVEY_KERNEL_SMALL ? Piece{0, work.bytes} : segment(owner);
        }
        if (arguments.flags & COVEY_KERNEL_UNEVEN) {
            const u64 *offsets = arguments.rest.offsets[row];
            return {offsets[owner], offsets[owner + 1] - offsets[owner]};
        }
        return {owner * work.bytes, work.bytes};
    }

    /* The part of this rank's input that `peer` needs. */
    __device__ __forceinline__ Piece given(int peer) const
    {
        const bool small = arguments.flags & COVEY_KERNEL_SMALL;
        const bool from_root = is(COVEY_VERB_BROADCAST) || is(COVEY_VERB_SCATTER);
        const bool to_root = is(COVEY_VERB_GATHER) || (is(COVEY_VERB_REDUCE) && small);
        if ((from_root && rank != work.root) || (to_root && peer != work.root)) {
            return {0, 0};
        }
        const bool own = is(COVEY_VERB_ALL_GATHER) || is(COVEY_VERB_GATHER);
        const Piece found = piece(own ? rank : peer);
        return {own ? 0 : found.offset, found.bytes};
    }

    /* The part of this rank's output that `peer` supplies, or has a share in. */
    __device__ __forceinline__ Piece taken(int peer) const
    {
        const bool small = arguments.flags & COVEY_KERNEL_SMALL;
        const bool to_root = is(COVEY_VERB_GATHER) || is(COVEY_VERB_REDUCE);
        const bool from_root = is(COVEY_VERB_SCATTER) || (is(COVEY_VERB_BROADCAST) && small);
        if ((to_root && rank != work.root) || (from_root && peer != work.root)) {
            return {0, 0};
        }
        const bool own = is(COVEY_VERB_REDUCE_SCATTER) || is(COVEY_VERB_SCATTER);
        const Piece found = piece(own ? rank : peer, is(COVEY_VERB_ALL_TO_ALL));
        return {own ? 0 : found.offset, found.bytes};
    }

    __device__ __forceinline__ u64 output_bytes() const
    {
        if (work.output == 0) {
            return 0;
        }
        if (is_whole()) {
            return work.bytes;
        }
        const Piece last = taken(is(COVEY_VERB_SCATTER) ? work.root : size - 1);
        return last.offset + last.bytes;
    }
};

__device__ __forceinline__ Geometry geometry_of(const covey_device_call *call, const Arguments &arguments,
                                                unsigned index)
{
    return {arguments, index == 0 ? arguments.first : arguments.rest.others[index - 1], covey_device_rank(call),
            covey_device_size(call)};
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
