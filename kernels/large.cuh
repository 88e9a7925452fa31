/* Large collectives. The greetings tell every rank the same facts, from which all pick the same of two paths.
 *
 * Direct, if the buffers lie in windows: one pass over the peers' own memory, and a meeting before anyone leaves.
 *
 * Staged, otherwise: a pipeline of up to three phases, each a stage behind the one before.
 *     push     a chunk of the input goes to its owner's staging
 *     combine  the owner reduces or places what it got; a result that others need also goes to its own staging
 *     pull     the others copy that result to their output
 * The staging has two halves, for odd and even chunks, each with a slot for every rank. A block has the same slice of
 * every slot on all ranks, so blocks need to meet only their counterparts.
 *
 * Either way a byte crosses to its owner once and, if all need the result, once more to each.
 */
#ifndef COVEY_KERNELS_LARGE_CUH
#define COVEY_KERNELS_LARGE_CUH

#include "bulk_reduce.cuh"
#include "geometry.cuh"

#ifdef COVEY_CUSTOM_MAPS
#include "custom_bulk.cuh"
#endif

enum : unsigned { OFFER_BLOCKS = 0xffff, OFFER_INPUT = 1u << 16, OFFER_OUTPUT = 1u << 17, OFFER_STAGING = 1u << 18 };
enum { PUSH, COMBINE, PULL, PHASES };

/* A reduction of all of `from`, or `routes` copies from[i] -> to[i], or one copy from[0] -> `fan` places. */
struct Phase {
    Place from[COVEY_DEVICE_MAX_RANKS], to[COVEY_DEVICE_MAX_RANKS];
    u64 bytes[COVEY_DEVICE_MAX_RANKS];
    u64 begin, end; /* this block's share in this stage */
    int routes, fan;
};

/* What the ranks agreed on, and what the block does in this stage. It lies in shared memory. */
struct Plan {
    Phase phases[PHASES];
    u64 scalars[COVEY_DEVICE_MAX_RANKS];
    unsigned offers, blocks;
    unsigned chunk, chunks, slice;
    unsigned working_stages, stages;
    bool direct;
};

__device__ __forceinline__ void greet_large(covey_device_call *call, const Geometry &geometry, int peer)
{
    const Arguments &arguments = geometry.arguments;
    const Piece given = geometry.given(peer), taken = geometry.taken(peer);
    const unsigned offer = gridDim.x | (arguments.flags & COVEY_KERNEL_INPUT_EXPOSED ? OFFER_INPUT : 0u) |
                           (arguments.flags & COVEY_KERNEL_OUTPUT_EXPOSED ? OFFER_OUTPUT : 0u) |
                           (covey_device_has_large_staging(call) ? OFFER_STAGING : 0u);
    covey_device_greet(call, peer, GREETING_SCALAR, own_scalar(arguments, bytes_of(geometry.work.type)));
    covey_device_greet(call, peer, GREETING_OFFER, offer);
    covey_device_greet(call, peer, GREETING_LONGEST, arguments.longest);
    covey_device_greet(call, peer, GREETING_INPUT, arguments.input_reference + given.offset);
    covey_device_greet(call, peer, GREETING_OUTPUT, arguments.output_reference + taken.offset);
    covey_device_greet(call, peer, GREETING_SENT, given.bytes);
    covey_device_greet(call, peer, GREETING_EXPECTED, taken.bytes);
}

/* Only an uneven all-to-all has sizes that the signature cannot cover. Both ends report, since one's kernel may be
 * queued behind the other's. */
__device__ __forceinline__ bool sizes_disagree(covey_device_call *call, const Geometry &geometry, int peer)
{
    const u64 given = geometry.given(peer).bytes, expected = covey_device_greeting(call, peer, GREETING_EXPECTED);
    const u64 taken = geometry.taken(peer).bytes, sent = covey_device_greeting(call, peer, GREETING_SENT);
    if (sent != taken) {
        covey_device_report_size(call, peer, geometry.rank, sent, taken);
    } else if (given != expected) {
        covey_device_report_size(call, geometry.rank, peer, given, expected);
    }
    return sent != taken || given != expected;
}

__device__ __forceinline__ int first_phase(const Geometry &geometry)
{
    return geometry.is(COVEY_VERB_ALL_GATHER) ? COMBINE : PUSH;
}

__device__ __forceinline__ bool pulls(const Geometry &geometry)
{
    return geometry.is_whole() || geometry.is(COVEY_VERB_ALL_GATHER);
}

__device__ __forceinline__ unsigned round_to_grain(unsigned bytes)
{
    return (bytes + COVEY_KERNEL_GRAIN - 1) / COVEY_KERNEL_GRAIN * COVEY_KERNEL_GRAIN;
}

/* covey_gpu_plan_stages on the host mirrors the count of stages. */
__device__ __forceinline__ void agree(const covey_device_call *call, const Geometry &geometry, Plan &plan)
{
    unsigned offers = ~0u, blocks = OFFER_BLOCKS;
    u64 longest = 0;
#pragma unroll 1
    for (int peer = 0; peer < geometry.size; peer++) {
        const unsigned offer = static_cast<unsigned>(covey_device_greeting(call, peer, GREETING_OFFER));
        offers &= offer;
        blocks = min(blocks, offer & OFFER_BLOCKS);
        longest = max(longest, covey_device_greeting(call, peer, GREETING_LONGEST));
    }
    const bool inputs = offers & OFFER_INPUT, outputs = offers & OFFER_OUTPUT;
    plan.offers = offers;
    plan.blocks = blocks;
    plan.direct = geometry.is_whole() ? inputs && outputs : geometry.reduces() ? inputs : inputs || outputs;
    if (plan.direct) {
        plan.working_stages = 1;
        plan.stages = 2;
        return;
    }
    const unsigned most = offers & OFFER_STAGING ? geometry.arguments.large_chunk : geometry.arguments.spare_chunk;
    plan.chunks = longest <= most ? 1 : static_cast<unsigned>((longest + most - 1) / most);
    plan.chunk = longest <= most ? round_to_grain(static_cast<unsigned>(longest)) : most;
    plan.slice = round_to_grain((plan.chunk + blocks - 1) / blocks);
    plan.working_stages = plan.chunks + (pulls(geometry) ? PULL : COMBINE) - first_phase(geometry);
    /* Staging that peers pull from is free for another communicator only after one more meeting. */
    plan.stages =
        plan.working_stages + (pulls(geometry) && (offers & OFFER_STAGING) && covey_device_shares_large_staging(call));
}

/* Peers are listed starting from this rank, so that at any moment ranks use different links. */
__device__ __forceinline__ int turn_of(const Geometry &geometry, int peer)
{
    return peer >= geometry.rank ? peer - geometry.rank : peer + geometry.size - geometry.rank;
}

__device__ __forceinline__ void set_route(Phase &phase, int index, Place from, Place to, u64 bytes)
{
    phase.from[index] = from;
    phase.to[index] = to;
    phase.bytes[index] = from.base == to.base ? 0 : bytes;
}

/* Each of the first `size` threads fills in what concerns one peer. */
__device__ __forceinline__ void plan_direct(const covey_device_call *call, const Geometry &geometry, Plan &plan,
                                            int peer)
{
    const covey_device_comm *comm = covey_device_call_comm(call);
    const bool streamed = geometry.arguments.flags & COVEY_KERNEL_STREAMING;
    const bool own = peer == geometry.rank;
    const int turn = turn_of(geometry, peer), root = geometry.work.root;
    const Piece given = geometry.given(peer), taken = geometry.taken(peer);
    /* With no staging to keep in the cache, streaming the inputs would only slow them. */
    const Place my_input = {geometry.input() + given.offset, false};
    const Place my_output = {taken.bytes != 0 ? geometry.output() + taken.offset : nullptr, streamed};
    Place its_input = my_input, its_output = my_output;
    if (!own) {
        void *input = covey_device_resolve(comm, peer, covey_device_greeting(call, peer, GREETING_INPUT));
        void *output = covey_device_resolve(comm, peer, covey_device_greeting(call, peer, GREETING_OUTPUT));
        const bool takes = covey_device_greeting(call, peer, GREETING_EXPECTED) != 0;
        its_input.base = static_cast<char *>(input);
        its_output.base = takes ? static_cast<char *>(output) : nullptr;
    }

    Phase &phase = plan.phases[COMBINE];
    int routes = 1, fan = geometry.size;
    if (geometry.reduces()) {
        phase.from[peer] = its_input;
        phase.to[turn] = its_output;
        fan = geometry.is(COVEY_VERB_REDUCE_SCATTER) ? 1 : fan;
        if (own) {
            phase.bytes[0] = given.bytes;
        }
    } else if (geometry.is(COVEY_VERB_BROADCAST) && geometry.rank == root) {
        fan = 1;
        if (own) {
            set_route(phase, 0, {geometry.input(), false}, {geometry.output(), streamed}, geometry.output_bytes());
        }
    } else if (geometry.is(COVEY_VERB_BROADCAST)) {
        phase.to[turn] = {peer == root ? nullptr : its_output.base, streamed};
        if (peer == root) {
            phase.from[0] = its_input;
            phase.bytes[0] = geometry.taken(geometry.rank).bytes;
        }
    } else if (geometry.is(COVEY_VERB_ALL_GATHER) && (plan.offers & OFFER_OUTPUT)) {
        phase.to[turn] = {its_output.base == my_input.base ? nullptr : its_output.base, streamed};
        if (own) {
            phase.from[0] = my_input;
            phase.bytes[0] = given.bytes;
        }
    } else {
        routes = geometry.size;
        fan = 1;
        if (plan.offers & OFFER_OUTPUT) {
            set_route(phase, turn, my_input, its_output, given.bytes);
        } else {
            set_route(phase, turn, its_input, my_output, taken.bytes);
        }
    }
    if (own) {
        phase.routes = routes;
        phase.fan = fan;
        phase.begin = 0;
        phase.end = ~0ull;
        plan.phases[PUSH].end = plan.phases[PULL].end = 0;
    }
}

__device__ __forceinline__ void plan_staged(const covey_device_call *call, const Geometry &geometry, Plan &plan,
                                            int peer, unsigned stage)
{
    const bool streamed = geometry.arguments.flags & COVEY_KERNEL_STREAMING;
    const bool own = peer == geometry.rank;
    const int rank = geometry.rank, turn = turn_of(geometry, peer), root = geometry.work.root;
    const Piece given = geometry.given(peer), taken = geometry.taken(peer);
    const Place input = {geometry.input() + given.offset, streamed};
    const Place output = {taken.bytes != 0 ? geometry.output() + taken.offset : nullptr, streamed};

    const auto chunk_of = [&](int phase) { return stage - 1 - (phase - first_phase(geometry)); };
    /* Shifted back by the chunk's offset, so that one offset addresses both a buffer and its slot. */
    const auto slot = [&](int phase, int holder, int writer) {
        const unsigned half = chunk_of(phase) % 2;
        const unsigned index = geometry.is(COVEY_VERB_ALL_GATHER) ? half : half * geometry.size + writer;
        char *staging = static_cast<char *>(covey_device_staging(call, holder, plan.offers & OFFER_STAGING));
        return Place{staging + (static_cast<long long>(index) - chunk_of(phase)) * plan.chunk, false};
    };

    set_route(plan.phases[PUSH], turn, input, slot(PUSH, peer, rank), own ? 0 : given.bytes);

    Phase &combine = plan.phases[COMBINE];
    const Place received = own ? input : slot(COMBINE, rank, peer);
    const bool routed = !geometry.reduces() && !pulls(geometry);
    if (routed) {
        set_route(combine, turn, received, output, taken.bytes);
    } else {
        const bool broadcast = geometry.is(COVEY_VERB_BROADCAST);
        if (geometry.reduces()) {
            combine.from[peer] = received;
        } else if (broadcast ? peer == root : own) {
            combine.from[0] = received;
        }
        if (own) {
            const bool in_place = geometry.is(COVEY_VERB_ALL_GATHER) && output.base == input.base;
            combine.to[0] = {in_place ? nullptr : output.base, streamed};
            combine.to[1] = slot(COMBINE, rank, rank);
            combine.bytes[0] = broadcast ? taken.bytes : given.bytes;
        }
    }

    const bool has_it = geometry.is(COVEY_VERB_BROADCAST) && rank == root;
    set_route(plan.phases[PULL], turn, has_it ? input : slot(PULL, peer, peer), output, own ? 0 : taken.bytes);

    if (own) {
        for (int index = 0; index < PHASES; index++) {
            Phase &phase = plan.phases[index];
            const bool fans = index == COMBINE && !routed;
            const bool exists = index >= first_phase(geometry) && (index != PULL || pulls(geometry));
            const u64 start = static_cast<u64>(chunk_of(index)) * plan.chunk;
            phase.routes = fans ? 1 : geometry.size;
            phase.fan = fans && pulls(geometry) ? 2 : 1;
            phase.begin = start + min(blockIdx.x * plan.slice, plan.chunk);
            phase.end =
                exists && chunk_of(index) < plan.chunks ? start + min((blockIdx.x + 1) * plan.slice, plan.chunk) : 0;
        }
    }
}

#ifdef COVEY_CUSTOM_MAPS
/* Returns whether the phase was one that touches the input through a prologue, or the output through an epilogue. */
__device__ __forceinline__ bool run_mapped_phase(const Geometry &geometry, const Plan &plan, int index, Share &share)
{
    const Phase &phase = plan.phases[index];
    if (index == COMBINE) {
        reduce_mapped(
            geometry.arguments,
            {phase.from, phase.to, plan.scalars, geometry.size, phase.fan, geometry.work.type, geometry.work.op},
            geometry.rank, phase.bytes[0], share);
        return true;
    }
    const bool pushes = MAPS_INPUT && index == PUSH, pulls = MAPS_OUTPUT && index == PULL;
#pragma unroll 1
    for (int route = 0; route < phase.routes; route++) {
        if (pushes) {
            move_mapped<true>(geometry.arguments, phase.from[route], phase.to[route], phase.bytes[route], share);
        } else if (pulls) {
            move_mapped<false>(geometry.arguments, phase.from[route], phase.to[route], phase.bytes[route], share);
        }
    }
    return pushes || pulls;
}
#endif

__device__ __forceinline__ void run_phases(const Geometry &geometry, const Plan &plan)
{
    constexpr unsigned WARPS = COVEY_KERNEL_THREADS / WARP;
    const unsigned warp = threadIdx.x / WARP;
    Share share = {0, 0, plan.direct ? blockIdx.x * WARPS + warp : warp, plan.direct ? plan.blocks * WARPS : WARPS};
#pragma unroll 1
    for (int index = 0; index < PHASES; index++) {
        const Phase &phase = plan.phases[index];
        if (phase.end == 0) {
            continue;
        }
        share.begin = phase.begin;
        share.end = phase.end;
#ifdef COVEY_CUSTOM_MAPS
        if (run_mapped_phase(geometry, plan, index, share)) {
            continue;
        }
#endif
        if (index == COMBINE && geometry.reduces()) {
            reduce({phase.from, phase.to, plan.scalars, geometry.size, phase.fan, geometry.work.type, geometry.work.op},
                   phase.bytes[0], share);
            continue;
        }
#pragma unroll 1
        for (int route = 0; route < phase.routes; route++) {
            copy(phase.from[route], &phase.to[route], phase.fan, phase.bytes[route], share);
        }
    }
}

/* Returns whether a stage remains for the next launch. */
__device__ __forceinline__ bool run_large(covey_device_call *call, const Arguments &arguments, Plan &plan)
{
    const Geometry geometry = geometry_of(call, arguments, 0);
    /* Threads that plan are not those that meet, so that the two overlap. */
    const int peer = static_cast<int>(threadIdx.x) - COVEY_DEVICE_MAX_RANKS;
    const bool has_peer = peer >= 0 && peer < geometry.size;
    if (covey_device_first_stage(call) == 0) {
        if (blockIdx.x == 0 && has_peer) {
            greet_large(call, geometry, peer);
        }
        if (covey_device_last_stage(call) == 0) {
            return true;
        }
    }
    if (covey_device_await_greetings(call, COVEY_DEVICE_GREETING_WORDS) != COVEY_DEVICE_OK) {
        return false;
    }
    if (threadIdx.x == 0) {
        agree(call, geometry, plan);
    }
    if (has_peer) {
        plan.scalars[peer] = covey_device_greeting(call, peer, GREETING_SCALAR);
    }
    const bool checks = !geometry.reduces() && geometry.is(COVEY_VERB_ALL_TO_ALL) && has_peer;
    if (__syncthreads_or(checks && sizes_disagree(call, geometry, peer))) {
        return false;
    }

    const unsigned last = blockIdx.x < plan.blocks ? min(plan.stages, covey_device_last_stage(call)) : 0;
#pragma unroll 1
    for (unsigned stage = max(1u, covey_device_first_stage(call)); stage <= last; stage++) {
        const bool works = stage <= plan.working_stages;
        if (works && has_peer) {
            if (plan.direct) {
                plan_direct(call, geometry, plan, peer);
            } else {
                plan_staged(call, geometry, plan, peer, stage);
            }
        }
        if (stage == 1) {
            __syncthreads();
        } else if (covey_device_await(call, stage - 1) != COVEY_DEVICE_OK) {
            return false;
        }
        if (works) {
            run_phases(geometry, plan);
        }
        if (stage < plan.stages) {
            covey_device_arrive(call, stage);
        }
    }
    return covey_device_last_stage(call) < plan.stages;
}

#endif
