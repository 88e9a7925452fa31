/* All-reduce, residual and RMSNorm in one hop, for so few regular rows that each thread takes one packet. It is for two
 * to four ranks that spin. Its packets are those of norm_small.cu, so ranks may mix the two.
 *
 * A multiprocessor takes longer over a long row than a packet takes to arrive. So such a row is split among blocks,
 * whose warps swap their sums of squares as echoes. Block 0 alone awaits the greetings, and so is dealt rows last.
 *
 * A thread writes only the packet that it has read. After a failure it adds up anything, and the call's end overwrites
 * that.
 */
#include "norm_finish.cuh"

constexpr bool PAIR = COVEY_NORM_PAIR;

/* A warp's half of a strip. */
struct Part {
    const Arguments &arguments;
    unsigned row, number; /* within the row */
    bool exists;

    /* Of the thread's packet, within the row. */
    __device__ __forceinline__ unsigned column() const
    {
        return number * WARP + threadIdx.x % WARP;
    }

    /* Likewise among all. */
    __device__ __forceinline__ unsigned index() const
    {
        return row * arguments.strips * STRIP_PACKETS + column();
    }

    __device__ __forceinline__ char *in(u64 buffer) const
    {
        return reinterpret_cast<char *>(buffer) + index() * PACKET_BYTES;
    }

    __device__ __forceinline__ void load(Packet &residual, Packet &weights) const
    {
        residual = load_aligned(in(arguments.residual), false);
        weights = load_aligned(reinterpret_cast<const char *>(arguments.weight) + column() * PACKET_BYTES, false);
    }

    /* The echoes' indices follow those of the input. */
    __device__ __forceinline__ unsigned echo_index(unsigned of_part) const
    {
        return arguments.tokens * arguments.strips * STRIP_PACKETS + row * WARP + of_part;
    }
};

__device__ __forceinline__ Packet receive(covey_device_call *call, int peer, unsigned index)
{
    Packet packet;
    for (unsigned polls = 0; !covey_device_packet_poll(call, peer, index, &packet) &&
                             covey_device_call_keep_waiting(call, &polls) == COVEY_DEVICE_OK;) {
    }
    return packet;
}

/* In rank order. */
__device__ __forceinline__ Packet sum_of_all(covey_device_call *call, unsigned index, const Packet &own)
{
    constexpr int PEERS = COVEY_NORM_QUICK_RANKS - 1;
    const int rank = covey_device_call_rank(call), ranks = covey_device_call_size(call);
    Packet terms[PEERS];
    for (unsigned polls = 0;;) {
        bool all = true;
#pragma unroll
        for (int i = 0; i < PEERS; i++) {
            const int other = min(i, ranks - 2); /* a branch would make each poll wait for the one before */
            all &= covey_device_packet_poll(call, other + (other >= rank), index, &terms[i]) != 0;
        }
        if (all) {
            break;
        }
        if (covey_device_call_keep_waiting(call, &polls) != COVEY_DEVICE_OK) {
            return {};
        }
    }
    float sums[LANES];
#pragma unroll
    for (float &sum : sums) {
        sum = -0.0f; /* which changes no term, not even a zero */
    }
    const auto take = [&](const Packet &term) {
#pragma unroll
        for (unsigned lane = 0; lane < LANES; lane++) {
            sums[lane] = __fadd_rn(sums[lane], value_of(term, lane));
        }
    };
#pragma unroll
    for (int i = 0; i <= PEERS; i++) {
        if (i == rank) {
            take(own);
        }
        if (i < PEERS && i < ranks - 1) {
            take(terms[i]);
        }
    }
    return pack(sums);
}

/* Gives the new residual, and the weights. Both are loaded while the packets travel. */
__device__ __forceinline__ void reduce(covey_device_call *call, const Part &part, Packet input, Packet &residual,
                                       Packet &weights)
{
    const int rank = covey_device_call_rank(call), ranks = covey_device_call_size(call);
    if (PAIR) {
        covey_device_packet_send(call, 1 - rank, part.index(), input);
        part.load(residual, weights);
        constexpr unsigned QUICK_POLLS = 64;
        Packet term;
        bool arrived = false;
#pragma unroll 1
        for (unsigned polls = 0; !arrived && polls < QUICK_POLLS; polls++) {
            arrived = covey_device_packet_poll(call, 1 - rank, part.index(), &term);
        }
        if (!arrived) {
            term = receive(call, 1 - rank, part.index());
            /* Again, so that a slow wait has the registers, and nothing is spilled for its sake. */
            input = load_aligned(part.in(part.arguments.input), false);
            part.load(residual, weights);
        }
        residual = add(residual, add(input, term));
        return;
    }
#pragma unroll 1
    for (int peer = rank + 1; peer < rank + ranks; peer++) {
        covey_device_packet_send(call, peer < ranks ? peer : peer - ranks, part.index(), input);
    }
    part.load(residual, weights);
    residual = add(residual, sum_of_all(call, part.index(), input));
}

/* Warp. Each lane gives the sum of squares and the peak of one part of the row. */
__device__ __forceinline__ void store_output(const Part &part, const Packet &residual, const Packet &weights,
                                             float squares, unsigned peak)
{
    const Arguments &arguments = part.arguments;
    const float given_scale = given_scale_of(arguments);
    const float inverse = inverse_of(arguments, add_lanes<1, WARP / 2>(squares));
    if (arguments.output_type == TYPE) {
        store_aligned(part.in(arguments.output), norm_of(residual, weights, inverse), false);
        return;
    }
    const float scale = arguments.token_scales != 0 ? token_scale_of(arguments, peak, inverse) : given_scale;
    if (arguments.token_scales != 0 && part.column() == 0) {
        __stcg(reinterpret_cast<float *>(arguments.token_scales) + part.row, scale);
    }
    store_codes(reinterpret_cast<char *>(arguments.output) + part.index() * LANES,
                codes_of(residual, weights, inverse, __fdiv_rn(1.0f, scale), arguments.output_type));
}

__device__ __forceinline__ void run(covey_device_call *call, const Part &part, const Packet &input)
{
    __shared__ uint2 summaries[TILE];
    const Arguments &arguments = part.arguments;
    const unsigned warp = threadIdx.x / WARP, lane = threadIdx.x % WARP;
    const bool is_split = arguments.warp_bits <= arguments.span_bits;
    const int any_peer = covey_device_call_rank(call) == 0;
    Packet residual, weights;
    if (part.exists) {
        reduce(call, part, input, residual, weights);
        const float squares = add_lanes<1, WARP / 2>(sum_of_squares(residual));
        const unsigned peak = arguments.token_scales != 0 ? largest_of_lanes(peak_of(residual, weights)) : 0;
        if (lane == 0 && is_split) {
            covey_device_packet_echo(call, any_peer, part.echo_index(part.number), {{__float_as_uint(squares), peak}});
        } else if (lane == 0) {
            summaries[warp] = make_uint2(__float_as_uint(squares), peak);
        }
        if (squares != squares) {
            make_canonical<TYPE>(residual);
        }
        store_aligned(part.in(arguments.residual), residual, false);
    }
    if (blockIdx.x == 0) {
        covey_device_await_greetings(call, 0); /* a barrier too */
    } else {
        __syncthreads();
    }
    covey_device_admit_follower();
    if (!part.exists) {
        return;
    }
    uint2 summary = make_uint2(0, 0);
    if (lane < 2 * arguments.strips && is_split) {
        const Packet echo = receive(call, any_peer, part.echo_index(lane));
        summary = make_uint2(echo.words[0], echo.words[1]);
    } else if (lane < 2 * arguments.strips) {
        summary = summaries[warp - part.number + lane];
    }
    store_output(part, residual, weights, __uint_as_float(summary.x), summary.y);
}

extern "C" __global__ void __launch_bounds__(COVEY_KERNEL_THREADS, 2)
    covey_norm_quick(const __grid_constant__ covey_norm_arguments arguments)
{
    __shared__ covey_device_call call;
    const unsigned warp = threadIdx.x / WARP, row_bits = arguments.span_bits + 1;
    const unsigned place = ((gridDim.x - 1 - blockIdx.x) << arguments.warp_bits) + warp;
    const unsigned row = place >> row_bits, number = place - (row << row_bits);
    const Part part = {arguments, row, number,
                       warp >> arguments.warp_bits == 0 && row < arguments.tokens && number < 2 * arguments.strips};
    /* This load is under way while the call begins, which takes a trip to memory of its own. */
    covey_device_follow_stream();
    const Packet input = part.exists ? load_aligned(part.in(arguments.input), false) : Packet{};
    if (covey_device_call_begin(&call, &arguments.launch, false) == COVEY_DEVICE_OK) {
        run(&call, part, input);
    }
    end_norm(&call, arguments, false);
}
