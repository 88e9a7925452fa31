/* Between the bits of an element and what a custom op's functions take and return. Real numbers are converted as the
 * built-in ops do it. Complex ones, and structs of the caller's own, are the element's bits as they are. */
#ifndef COVEY_KERNELS_CUSTOM_ELEMENT_CUH
#define COVEY_KERNELS_CUSTOM_ELEMENT_CUH

#include "lanes.cuh"

template <class A, class B> constexpr bool IS_SAME = false;
template <class A> constexpr bool IS_SAME<A, A> = true;
template <class A> constexpr bool IS_COMPLEX = false;
template <class Real> constexpr bool IS_COMPLEX<covey_custom::covey_complex<Real>> = true;
template <class A> constexpr bool IS_OWN_STRUCT = (__is_class(A) || __is_union(A)) && !IS_COMPLEX<A>;
template <class A> constexpr bool IS_FLOAT = IS_SAME<A, float> || IS_SAME<A, double> || IS_COMPLEX<A>;

/* Whether a parameter keeps every value of an element, which C++ would convert without a word. */
template <class Parameter, class Value>
constexpr bool CAN_HOLD = IS_OWN_STRUCT<Parameter> || (IS_FLOAT<Parameter> == IS_FLOAT<Value>
                                                           ? sizeof(Parameter) >= sizeof(Value)
                                                           : IS_FLOAT<Parameter> && sizeof(Parameter) > sizeof(Value));

template <class A> struct Plain {
    typedef A type;
};
template <class A> struct Plain<A &> : Plain<A> {};
template <class A> struct Plain<const A> : Plain<A> {};

/* Declared only, for decltype. */
template <class Result, class First, class... Rest, class Tag>
__device__ typename Plain<First>::type first_parameter(Result (*)(First, Rest...), Tag);

/* Wraps a function of the caller's, which may be a template. `Operand` is what its first parameter takes. */
#define COVEY_WRAP_FUNCTION(Wrapper, part, function, Usual)                                                     \
    struct Wrapper {                                                                                            \
        template <class Tag> static __device__ auto probe(Tag tag) -> decltype(first_parameter(function, tag)); \
        static __device__ covey_custom::Usual probe(...);                                                       \
        typedef decltype(probe(0)) Operand;                                                                     \
        static_assert(CAN_HOLD<Operand, covey_custom::Usual>,                                                   \
                      "the " part                                                                               \
                      " takes a type that cannot hold the elements of this call; declare them as " #Usual);     \
                                                                                                                \
        template <class... Values>                                                                              \
        static __device__ __forceinline__ auto call(Values... values) -> decltype(function(values...))          \
        {                                                                                                       \
            return function(values...);                                                                         \
        }                                                                                                       \
    }

/* An element of `Parts` reals of the type `Real`, which the caller's code sees as a `Value`. */
template <int Real, unsigned Parts, class Value> struct Element {
    static constexpr unsigned BYTES = bytes_of(Real) * Parts;
    static constexpr unsigned UNIT = BYTES < 8 ? BYTES : 8;
    static constexpr int REAL = Real;

    /* What to hold for a function that takes or returns a `Given`. */
    template <class Given, bool = IS_OWN_STRUCT<Given>> struct Held {
        static_assert(!IS_SAME<Given, void>, "a custom op's function must return its result");
        typedef Value type;
    };
    template <class Given> struct Held<Given, true> {
        static_assert(sizeof(Given) == BYTES, "a struct in a custom op must have the size of an element");
        typedef Given type;
    };

    static __device__ __forceinline__ u64 unit(const Packet *packets, unsigned bytes, unsigned index)
    {
        return element_of(packets[index * bytes / PACKET_BYTES], bytes, index % (PACKET_BYTES / bytes));
    }

    static __device__ __forceinline__ void set_unit(Packet *packets, unsigned bytes, unsigned index, u64 bits)
    {
        set_element(packets[index * bytes / PACKET_BYTES], bytes, index % (PACKET_BYTES / bytes), bits);
    }

    template <class Wanted> static __device__ __forceinline__ Wanted read(const Packet *packets, unsigned lane)
    {
        Wanted value;
        if constexpr (IS_OWN_STRUCT<Wanted> || BYTES >= 4) {
            const u64 bits[2] = {unit(packets, UNIT, lane * (BYTES / UNIT)),
                                 BYTES > 8 ? unit(packets, UNIT, 2 * lane + 1) : 0};
            memcpy(static_cast<void *>(&value), bits, BYTES);
        } else if constexpr (class_of(Real) == COVEY_CLASS_FLOAT) {
            decode(Real, unit(packets, BYTES, lane), value);
        } else if constexpr (Real == TYPE_BOOL) {
            value = (unit(packets, BYTES, lane) & 0xff) != 0;
        } else {
            value = static_cast<Wanted>(unit(packets, BYTES, lane));
        }
        return value;
    }

    /* The packets start as zeroes. */
    template <class Given>
    static __device__ __forceinline__ void write(Packet *packets, unsigned lane, const Given &value)
    {
        if constexpr (IS_OWN_STRUCT<Given> || IS_COMPLEX<Given>) {
            u64 bits[2] = {};
            memcpy(bits, &value, BYTES);
#pragma unroll
            for (unsigned i = 0; i < BYTES / UNIT; i++) {
                set_unit(packets, UNIT, lane * (BYTES / UNIT) + i, bits[i]);
            }
        } else {
            set_unit(packets, BYTES, lane, encode(Real, value));
        }
    }

    /* Writes value_of(lane) for each of `Lanes` lanes, in order. */
    template <unsigned Lanes, class ValueOf>
    static __device__ __forceinline__ void write_all(Packet *packets, ValueOf value_of)
    {
#ifdef COVEY_CONVERTS_BFLOAT16_PAIRS
        if constexpr (Real == TYPE_BFLOAT16 && Lanes > 1 && !IS_OWN_STRUCT<decltype(value_of(0))>) {
#pragma unroll
            for (unsigned lane = 0; lane < Lanes; lane += 2) {
                const float low = value_of(lane), high = value_of(lane + 1);
                packets[lane / 8].words[lane % 8 / 2] = encode_bfloat16_pair(low, high);
            }
        } else
#endif
        {
#pragma unroll
            for (unsigned lane = 0; lane < Lanes; lane++) {
                write(packets, lane, value_of(lane));
            }
        }
    }
};

typedef Element<COVEY_KERNEL_TYPE, COVEY_CUSTOM_VALUE_PARTS, covey_custom::value_t> WireElement;
typedef Element<COVEY_CUSTOM_INPUT_TYPE, COVEY_CUSTOM_INPUT_PARTS, covey_custom::input_t> InputElement;
typedef Element<COVEY_CUSTOM_OUTPUT_TYPE, COVEY_CUSTOM_OUTPUT_PARTS, covey_custom::output_t> OutputElement;

constexpr unsigned WIRE_LANES = PACKET_BYTES / WireElement::BYTES;

#endif
