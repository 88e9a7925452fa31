/* Describes a kernel's parameters in a variable, which libcore/cuda/program_build.c reads from the cubin. Stored LTO-IR
 * holds such variables, so the words keep their meaning for ever: first the number of parameters plus 1, and then for
 * each its size | covey_parameter_kind << 32 | (covey_type + 1) << 40 | whether it points to const << 48.
 *
 * This follows the caller's source. So it is C++11, and has no name that a macro of theirs is likely to have. */
#ifndef COVEY_PARAMETERS_CUH
#define COVEY_PARAMETERS_CUH

struct covey_device_comm;
struct covey_device_window;
struct covey_device_flow;
struct covey_device_launch;

namespace covey_parameters
{

typedef unsigned long long covey_bits;

enum : covey_bits {
    COVEY_IS_SCALAR = 1ull << 32,
    COVEY_IS_POINTER = 2ull << 32,
    COVEY_IS_STRUCT = 3ull << 32,
    COVEY_IS_COMM = 4ull << 32,
    COVEY_IS_WINDOW = 5ull << 32,
    COVEY_IS_FLOW = 6ull << 32,
    COVEY_IS_LAUNCH = 7ull << 32,
    COVEY_IS_CONST = 1ull << 48
};

template <covey_bits covey_given> struct covey_constant {
    static constexpr covey_bits covey_value = covey_given;
};

template <class covey_t, bool = __is_enum(covey_t)> struct covey_element : covey_constant<0> {};
template <class covey_t> struct covey_element<covey_t, true> : covey_element<__underlying_type(covey_t)> {};

#define COVEY_ELEMENT(type, number) \
    template <> struct covey_element<type, false> : covey_constant<((number) + 1ull) << 40> {}
COVEY_ELEMENT(bool, 0);
COVEY_ELEMENT(signed char, 1);
COVEY_ELEMENT(unsigned char, 2);
COVEY_ELEMENT(short, 3);
COVEY_ELEMENT(unsigned short, 4);
COVEY_ELEMENT(int, 5);
COVEY_ELEMENT(unsigned, 6);
COVEY_ELEMENT(long, 7);
COVEY_ELEMENT(long long, 7);
COVEY_ELEMENT(unsigned long, 8);
COVEY_ELEMENT(unsigned long long, 8);
#ifdef __CUDA_FP8_TYPES_EXIST__
COVEY_ELEMENT(__nv_fp8_e4m3, 9);
COVEY_ELEMENT(__nv_fp8_e5m2, 10);
#endif
#ifdef __CUDA_FP16_TYPES_EXIST__
COVEY_ELEMENT(__half, 11);
#endif
#ifdef __CUDA_BF16_TYPES_EXIST__
COVEY_ELEMENT(__nv_bfloat16, 12);
#endif
COVEY_ELEMENT(float, 13);
COVEY_ELEMENT(double, 14);
#undef COVEY_ELEMENT

template <class covey_t>
struct covey_pointer : covey_constant<COVEY_IS_POINTER | covey_element<covey_t>::covey_value> {};
template <class covey_t>
struct covey_pointer<const covey_t> : covey_constant<covey_pointer<covey_t>::covey_value | COVEY_IS_CONST> {};
template <class covey_t> struct covey_pointer<volatile covey_t> : covey_pointer<covey_t> {};
template <class covey_t> struct covey_pointer<const volatile covey_t> : covey_pointer<const covey_t> {};
template <> struct covey_pointer<covey_device_comm> : covey_constant<COVEY_IS_COMM> {};
template <> struct covey_pointer<covey_device_window> : covey_constant<COVEY_IS_WINDOW> {};
template <> struct covey_pointer<covey_device_flow> : covey_constant<COVEY_IS_FLOW> {};

template <class covey_t, covey_bits covey_type = covey_element<covey_t>::covey_value>
struct covey_by_value : covey_constant<covey_type ? COVEY_IS_SCALAR | covey_type : COVEY_IS_STRUCT> {};

template <class covey_t> struct covey_kind : covey_by_value<covey_t> {};
template <class covey_t> struct covey_kind<const covey_t &> : covey_kind<covey_t> {};
template <class covey_t> struct covey_kind<covey_t *> : covey_pointer<covey_t> {};
template <class covey_t> struct covey_kind<covey_t *__restrict__> : covey_pointer<covey_t> {};
template <> struct covey_kind<char> : covey_kind<signed char> {};
template <> struct covey_kind<covey_device_launch> : covey_constant<COVEY_IS_LAUNCH> {};

template <unsigned covey_count> struct covey_words {
    covey_bits covey_all[covey_count + 1];
};

template <class... covey_t> __device__ constexpr covey_words<sizeof...(covey_t)> covey_describe(void (*)(covey_t...))
{
    return {{sizeof...(covey_t) + 1, (sizeof(covey_t) | covey_kind<covey_t>::covey_value)...}};
}

} // namespace covey_parameters

#endif
