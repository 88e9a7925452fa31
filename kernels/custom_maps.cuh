/* A custom op's prologue and epilogue, between the caller's buffers and packets of the call's type.
 *
 * The rest of the kernels counts in bytes of the call's type, which a buffer of another type does not have. So they are
 * given MAPPED_ORIGIN for such a buffer's address, and bring whatever they add to it here. */
#ifndef COVEY_KERNELS_CUSTOM_MAPS_CUH
#define COVEY_KERNELS_CUSTOM_MAPS_CUH

#include "custom_element.cuh"
#include "geometry.cuh"

/* The elements of a buffer that one packet of the call's type stands for: from 1 byte to 16 packets. */
template <class Kind> struct Span {
    static constexpr unsigned BYTES = WIRE_LANES * Kind::BYTES;
    static constexpr unsigned PACKETS = (BYTES + PACKET_BYTES - 1) / PACKET_BYTES;
    static constexpr unsigned ALIGNMENT = BYTES < PACKET_BYTES ? BYTES : PACKET_BYTES;
    Packet packets[PACKETS];

    /* These two need a whole span at its alignment. */
    __device__ __forceinline__ void load_whole(const char *from, bool streamed)
    {
        if constexpr (BYTES >= PACKET_BYTES) {
#pragma unroll
            for (unsigned i = 0; i < PACKETS; i++) {
                packets[i] = load_aligned(from + i * PACKET_BYTES, streamed);
            }
        } else {
            const u64 bits = BYTES == 8   ? __ldcg(reinterpret_cast<const u64 *>(from))
                             : BYTES == 4 ? __ldcg(reinterpret_cast<const unsigned *>(from))
                             : BYTES == 2 ? __ldcg(reinterpret_cast<const unsigned short *>(from))
                                          : __ldcg(reinterpret_cast<const unsigned char *>(from));
            packets[0] = {{static_cast<unsigned>(bits), static_cast<unsigned>(bits >> 32), 0, 0}};
        }
    }

    __device__ __forceinline__ void store_whole(char *to, bool streamed) const
    {
        if constexpr (BYTES >= PACKET_BYTES) {
#pragma unroll
            for (unsigned i = 0; i < PACKETS; i++) {
                store_aligned(to + i * PACKET_BYTES, packets[i], streamed);
            }
        } else if constexpr (BYTES == 8) {
            __stcg(reinterpret_cast<u64 *>(to), element_of(packets[0], 8, 0));
        } else if constexpr (BYTES == 4) {
            store_units<unsigned>(to, packets[0], BYTES);
        } else if constexpr (BYTES == 2) {
            store_units<unsigned short>(to, packets[0], BYTES);
        } else {
            store_units<unsigned char>(to, packets[0], BYTES);
        }
    }

    static __device__ __forceinline__ bool is_aligned(const char *address)
    {
        return misalignment(address) % ALIGNMENT == 0;
    }

    __device__ __forceinline__ void load(const char *from, unsigned lanes)
    {
        if (lanes == WIRE_LANES && is_aligned(from)) {
            load_whole(from, false);
            return;
        }
        const unsigned bytes = lanes * Kind::BYTES;
#pragma unroll
        for (unsigned at = 0; at < BYTES; at += PACKET_BYTES) {
            packets[at / PACKET_BYTES] = at < bytes ? load_ragged(from + at, min(bytes - at, PACKET_BYTES)) : Packet{};
        }
    }

    __device__ __forceinline__ void store(char *to, unsigned lanes) const
    {
        if (lanes == WIRE_LANES && is_aligned(to)) {
            store_whole(to, false);
            return;
        }
        const unsigned bytes = lanes * Kind::BYTES;
#pragma unroll
        for (unsigned at = 0; at < BYTES; at += PACKET_BYTES) {
            if (at < bytes) {
                store_ragged(to + at, packets[at / PACKET_BYTES], min(bytes - at, PACKET_BYTES));
            }
        }
    }
};

typedef Span<InputElement> InputSpan;
typedef Span<OutputElement> OutputSpan;

__device__ __forceinline__ u64 index_of(const char *mapped)
{
    return (reinterpret_cast<u64>(mapped) - MAPPED_ORIGIN) / WireElement::BYTES;
}

__device__ __forceinline__ unsigned lanes_in(u64 left)
{
    return left < PACKET_BYTES ? static_cast<unsigned>(left) / WireElement::BYTES : WIRE_LANES;
}

__device__ __forceinline__ const char *real_input(const Arguments &arguments, const char *mapped)
{
    return reinterpret_cast<const char *>(arguments.single.work.input.address) + index_of(mapped) * InputElement::BYTES;
}

__device__ __forceinline__ char *real_output(const Arguments &arguments, const char *mapped)
{
    return reinterpret_cast<char *>(arguments.single.work.output.address) + index_of(mapped) * OutputElement::BYTES;
}

/* Declared only, for sizeof. */
template <class Function, class... Values>
__device__ auto can_call(int, Values... values) -> decltype(Function::call(values...), char());
template <class Function, class... Values> __device__ int can_call(long, Values...);

/* Whether the function takes the `Given` values and then at least one of those that are `Left`. */
template <class Function, class Given, class Left> constexpr bool TAKES_MORE = false;
template <class Function, class... Given, class Next, class... Rest>
constexpr bool TAKES_MORE<Function, void(Given...), void(Next, Rest...)> =
    sizeof(can_call<Function>(0, Given()..., Next())) == 1 || TAKES_MORE<Function, void(Given..., Next), void(Rest...)>;

/* Appends as many parameters as the function takes, each from the low bytes of a word, and calls it. */
template <class Function, class... Values>
__device__ __forceinline__ auto call_with(const u64 *, void (*)(), Values... values)
{
    return Function::call(values...);
}

template <class Function, class Next, class... Rest, class... Values>
__device__ __forceinline__ auto call_with(const u64 *words, void (*)(Next, Rest...), Values... values)
{
    if constexpr (TAKES_MORE<Function, void(Values...), void(Next, Rest...)>) {
        const u64 word = *words;
        Next next;
        memcpy(&next, &word, sizeof next);
        return call_with<Function>(words + 1, static_cast<void (*)(Rest...)>(nullptr), values..., next);
    } else {
        return Function::call(values...);
    }
}

template <class Function, class Operand, class... Parameters>
__device__ __forceinline__ auto call_map(const Arguments &arguments, Operand x, covey_custom::uint64_t i,
                                         void (*parameters)(Parameters...))
{
    if constexpr (TAKES_MORE<Function, void(Operand), void(covey_custom::uint64_t, Parameters...)>) {
        return call_with<Function>(arguments.single.parameters, parameters, x, i);
    } else {
        static_assert(sizeof(can_call<Function>(0, x)) == 1,
                      "a prologue or an epilogue takes x, then i, then the parameters in order, and may stop early");
        return Function::call(x);
    }
}

/* The function runs for the first `lanes` elements only, since it may read or write memory by their index. */
template <class Function, class From, class To>
__device__ __forceinline__ void map_lanes(const Arguments &arguments, const Packet *from, Packet *to, u64 first,
                                          unsigned lanes)
{
    typedef typename From::template Held<typename Function::Operand>::type Operand;
    const auto apply = [&](unsigned lane) {
        return call_map<Function>(arguments, From::template read<Operand>(from, lane), first + lane,
                                  static_cast<COVEY_CUSTOM_PARAMETERS *>(nullptr));
    };
    typedef typename To::template Held<decltype(apply(0))>::type Result;
    To::template write_all<WIRE_LANES>(
        to, [&](unsigned lane) { return lane < lanes ? static_cast<Result>(apply(lane)) : Result(); });
}

#ifdef COVEY_CUSTOM_PROLOGUE
COVEY_WRAP_FUNCTION(Prologue, "prologue", COVEY_CUSTOM_PROLOGUE, input_t);
#endif
#ifdef COVEY_CUSTOM_EPILOGUE
COVEY_WRAP_FUNCTION(Epilogue, "epilogue", COVEY_CUSTOM_EPILOGUE, value_t);
#endif

/* For a place in Geometry::input(), of which `left` bytes remain. No element may be loaded twice. */
__device__ __forceinline__ Packet load_input(const Arguments &arguments, const char *from, u64 left)
{
#ifdef COVEY_CUSTOM_PROLOGUE
    InputSpan span;
    span.load(real_input(arguments, from), lanes_in(left));
    Packet packet = {};
    map_lanes<Prologue, InputElement, WireElement>(arguments, span.packets, &packet, index_of(from), lanes_in(left));
    return packet;
#else
    return load_packet(from, left);
#endif
}

/* Likewise, in Geometry::output(). */
__device__ __forceinline__ void store_output(const Arguments &arguments, char *to, const Packet &packet, u64 left)
{
#ifdef COVEY_CUSTOM_EPILOGUE
    OutputSpan span = {};
    map_lanes<Epilogue, WireElement, OutputElement>(arguments, &packet, span.packets, index_of(to), lanes_in(left));
    span.store(real_output(arguments, to), lanes_in(left));
#else
    store_packet(to, packet, left);
#endif
}

#endif
