/* The running reduction of one packet, by a custom op's `combine`. */
#ifndef COVEY_KERNELS_CUSTOM_ACCUMULATOR_CUH
#define COVEY_KERNELS_CUSTOM_ACCUMULATOR_CUH

#include "custom_element.cuh"

COVEY_WRAP_FUNCTION(Combine, "combine", COVEY_CUSTOM_COMBINE, value_t);

class Accumulator
{
    typedef WireElement::Held<Combine::Operand>::type Sum;
    static_assert(!IS_SAME<decltype(Combine::call(*(Sum *)nullptr, *(Sum *)nullptr)), void>,
                  "a combine must return its result");

    /* A lane takes a whole register, and the kernels choose how far to unroll by the size of this class. */
    struct {
        alignas(alignof(Sum) < 4 ? 4 : alignof(Sum)) Sum sum;
    } lanes[WIRE_LANES];

  public:
    static constexpr bool IS_FAST = true;

    static __device__ __forceinline__ bool has_scalars(int)
    {
        return false;
    }

    __device__ __forceinline__ void add(int, int, bool first, const Packet &packet, u64)
    {
#pragma unroll
        for (unsigned lane = 0; lane < WIRE_LANES; lane++) {
            const Sum value = WireElement::read<Sum>(&packet, lane);
            lanes[lane].sum = first ? value : static_cast<Sum>(Combine::call(lanes[lane].sum, value));
        }
    }

    __device__ __forceinline__ Packet result(int, int, int) const
    {
        Packet packet = {};
        WireElement::write_all<WIRE_LANES>(&packet, [&](unsigned lane) { return lanes[lane].sum; });
        return packet;
    }
};

#endif
