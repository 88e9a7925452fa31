/* A reshard on one host. Between any two ranks there is at most one route each way, and both ends know it.
 *
 * If all outputs lie in windows, senders push straight into them, and if all inputs do, receivers pull. A meeting
 * follows, so that no rank leaves while a peer uses its buffer.
 *
 * Otherwise every route is cut into the same number of chunks. In each stage a sender puts one chunk in its slot of the
 * receiver's staging, and the receiver takes out the chunk before. A slot has two halves, for odd and even chunks. A
 * block has the same slice of a chunk at both ends, so it needs to meet only its counterparts.
 */
#include "invalid.cuh"
#include "reshard_route.cuh"

typedef covey_reshard_arguments Arguments;

enum { GREETING_OFFER, GREETING_INPUT, GREETING_OUTPUT, GREETING_WORDS };
enum : unsigned { OFFER_BLOCKS = 0xffff, OFFER_INPUT = 1u << 16, OFFER_OUTPUT = 1u << 17, OFFER_STAGING = 1u << 18 };

/* What all ranks conclude from the greetings. */
struct Terms {
    unsigned blocks, stages;
    unsigned chunks, slot_bytes;
    bool pushes, pulls, large;

    __device__ __forceinline__ bool direct() const
    {
        return pushes || pulls;
    }
};

/* This rank's work on one route. It lies in shared memory. */
struct Leg {
    End from, to;
    u64 chunk, slice; /* the bytes of a stage, and of a block in it */
    unsigned first_stage;
};

__device__ __forceinline__ void greet(covey_device_call *call, const Arguments &arguments, int peer)
{
    const unsigned offer = gridDim.x | (arguments.flags & COVEY_KERNEL_INPUT_EXPOSED ? OFFER_INPUT : 0u) |
                           (arguments.flags & COVEY_KERNEL_OUTPUT_EXPOSED ? OFFER_OUTPUT : 0u) |
                           (covey_device_has_large_staging(call) ? OFFER_STAGING : 0u);
    covey_device_greet(call, peer, GREETING_OFFER, offer);
    covey_device_greet(call, peer, GREETING_INPUT, arguments.input_reference);
    covey_device_greet(call, peer, GREETING_OUTPUT, arguments.output_reference);
}

/* libcore/model/reshard_fused.c mirrors the count of stages. */
__device__ __forceinline__ Terms agree(const covey_device_call *call, const Arguments &arguments)
{
    unsigned offers = ~0u;
    Terms terms = {OFFER_BLOCKS};
#pragma unroll 1
    for (int peer = 0; peer < covey_device_call_size(call); peer++) {
        const unsigned offer = static_cast<unsigned>(covey_device_greeting(call, peer, GREETING_OFFER));
        offers &= offer;
        terms.blocks = min(terms.blocks, offer & OFFER_BLOCKS);
    }
    terms.pushes = (offers & OFFER_OUTPUT) && (arguments.prefers_pushing || !(offers & OFFER_INPUT));
    terms.pulls = (offers & OFFER_INPUT) && !terms.pushes;
    terms.large = offers & OFFER_STAGING;
    terms.chunks = terms.direct() ? 1 : arguments.pipelines[terms.large].chunks;
    terms.slot_bytes = arguments.pipelines[terms.large].slot_bytes;
    terms.stages = terms.chunks + 1;
    return terms;
}

__device__ __forceinline__ u64 share_of(u64 bytes, unsigned count)
{
    return ((bytes + count - 1) / count + TILE_BYTES - 1) / TILE_BYTES * TILE_BYTES;
}

/* The far end of a route that leaves this rank, or comes to it. */
__device__ __forceinline__ End far_end(const covey_device_call *call, const Terms &terms,
                                       const covey_reshard_route &route, bool streamed)
{
    const bool sends = route.way == COVEY_RESHARD_SEND;
    if (terms.direct()) {
        const u64 reference = covey_device_greeting(call, route.peer, sends ? GREETING_OUTPUT : GREETING_INPUT);
        const void *array = covey_device_resolve(covey_device_call_comm(call), route.peer, reference);
        return end_in_array(reinterpret_cast<u64>(array), route, sends ? COVEY_TO : COVEY_FROM, streamed && sends);
    }
    const void *staging = covey_device_staging(call, sends ? route.peer : covey_device_call_rank(call), terms.large);
    return {reinterpret_cast<u64>(staging) + 2ull * route.slot * terms.slot_bytes, false, false};
}

__device__ __forceinline__ Leg plan_leg(const covey_device_call *call, const Arguments &arguments, const Terms &terms,
                                        const covey_reshard_route &route)
{
    const bool streamed = arguments.flags & COVEY_KERNEL_STREAMING;
    const bool sends = route.way == COVEY_RESHARD_SEND, receives = route.way == COVEY_RESHARD_RECEIVE;
    if (sends ? terms.pulls : receives && terms.pushes) {
        return {};
    }
    Leg leg;
    /* With no staging to keep in the cache, streaming the input would only slow it. */
    leg.from = receives ? far_end(call, terms, route, streamed)
                        : end_in_array(arguments.input, route, COVEY_FROM, streamed && !terms.direct());
    leg.to = sends ? far_end(call, terms, route, streamed) : end_in_array(arguments.output, route, COVEY_TO, streamed);
    leg.chunk = share_of(route.bytes, sends || receives || terms.direct() ? terms.chunks : terms.stages);
    leg.slice = share_of(leg.chunk, terms.blocks);
    leg.first_stage = receives && !terms.direct() ? 2 : 1;
    return leg;
}

__device__ __forceinline__ void run_stage(const Arguments &arguments, const Terms &terms, const Leg *legs,
                                          unsigned stage)
{
    constexpr unsigned WARPS = COVEY_KERNEL_THREADS / WARP;
    const unsigned warp = threadIdx.x / WARP;
    const bool direct = terms.direct();
    Share share = {0, 0, direct ? blockIdx.x * WARPS + warp : warp, direct ? terms.blocks * WARPS : WARPS};
#pragma unroll 1
    for (unsigned index = 0; index < arguments.routes.count; index++) {
        const Leg &leg = legs[index];
        if (stage < leg.first_stage) {
            continue;
        }
        const unsigned chunk = stage - leg.first_stage;
        const u64 start = chunk * leg.chunk;
        share.begin = start + (direct ? 0 : min(blockIdx.x * leg.slice, leg.chunk));
        share.end = start + (direct ? leg.chunk : min((blockIdx.x + 1) * leg.slice, leg.chunk));
        /* A slot is shifted back by the chunk's start, so that one offset addresses both ends. */
        const u64 shift = chunk % 2 * terms.slot_bytes - start;
        End from = leg.from, to = leg.to;
        from.start += from.has_gaps ? 0 : shift;
        to.start += to.has_gaps ? 0 : shift;
        copy_route(arguments.routes, arguments.routes.routes[index], from, to, share);
    }
}

/* Returns whether a stage remains for the next launch. */
__device__ __forceinline__ bool run(covey_device_call *call, const Arguments &arguments, Terms &terms, Leg *legs)
{
    if (covey_device_first_stage(call) == 0) {
        if (blockIdx.x == 0 && static_cast<int>(threadIdx.x) < covey_device_call_size(call)) {
            greet(call, arguments, threadIdx.x);
        }
        if (covey_device_last_stage(call) == 0) {
            return true;
        }
    }
    if (covey_device_await_greetings(call, GREETING_WORDS) != COVEY_DEVICE_OK) {
        return false;
    }
    if (threadIdx.x < COVEY_RESHARD_ROUTES) {
        const Terms agreed = agree(call, arguments);
        if (threadIdx.x < arguments.routes.count) {
            legs[threadIdx.x] = plan_leg(call, arguments, agreed, arguments.routes.routes[threadIdx.x]);
        }
        if (threadIdx.x == 0) {
            terms = agreed;
        }
    }
    __syncthreads();

    const unsigned last = blockIdx.x < terms.blocks ? min(terms.stages, covey_device_last_stage(call)) : 0;
#pragma unroll 1
    for (unsigned stage = max(1u, covey_device_first_stage(call)); stage <= last; stage++) {
        if (stage > 1 && covey_device_await(call, stage - 1) != COVEY_DEVICE_OK) {
            return false;
        }
        run_stage(arguments, terms, legs, stage);
        /* The last stage reads only this rank's own staging, so no meeting need follow it. */
        if (stage < terms.stages) {
            covey_device_arrive(call, stage);
        }
    }
    return covey_device_last_stage(call) < terms.stages;
}

extern "C" __global__ void __launch_bounds__(COVEY_KERNEL_THREADS, 2)
    covey_reshard_call(const __grid_constant__ covey_reshard_arguments arguments)
{
    __shared__ covey_device_call call;
    __shared__ Terms terms;
    __shared__ Leg legs[COVEY_RESHARD_ROUTES];
    const bool began = covey_device_call_begin(&call, &arguments.launch, true) == COVEY_DEVICE_OK;
    const bool paused = began && run(&call, arguments, terms, legs);
    if (covey_device_call_leave(&call)) {
        fill_with_nan(reinterpret_cast<char *>(arguments.output), arguments.output_bytes, arguments.type);
    }
    covey_device_call_end(&call, paused);
}
