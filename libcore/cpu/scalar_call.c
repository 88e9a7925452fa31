/* A map's signature is known only at run time, so its call is laid out by hand. On Linux, x86-64 and aarch64 have one
 * rule for numbers and pointers: integers and floats each fill their own registers in order, what is left takes a word
 * of the stack each, a value lies in the low bytes of its place, and the caller clears the stack. So a call that fills
 * every register and enough of the stack suits any such function, which never sees what it does not declare.
 */
#include "cpu/scalar_call.h"

#include <stdbool.h>
#include <string.h>

#include "base/types.h"

#if defined(__clang__)
#define ANY_SIGNATURE __attribute__((no_sanitize("function")))
#else
#define ANY_SIGNATURE
#endif

#if defined(__x86_64__)
enum { INTEGER_REGISTERS = 6 };
#define EACH_INTEGER_REGISTER(X) X(0), X(1), X(2), X(3), X(4), X(5)
#else
enum { INTEGER_REGISTERS = 8 };
#define EACH_INTEGER_REGISTER(X) X(0), X(1), X(2), X(3), X(4), X(5), X(6), X(7)
#endif
enum { FLOAT_REGISTERS = 8, STACK_WORDS = 12 };
#define EACH_FLOAT_REGISTER(X) X(0), X(1), X(2), X(3), X(4), X(5), X(6), X(7)
#define EACH_STACK_WORD(X) X(0), X(1), X(2), X(3), X(4), X(5), X(6), X(7), X(8), X(9), X(10), X(11)
_Static_assert(2 + COVEY_OP_MAX_PARAMETERS <= INTEGER_REGISTERS + STACK_WORDS, "every argument has a place");

typedef union word {
    uint64_t bits;
    double real;
} word;

typedef struct frame {
    word integers[INTEGER_REGISTERS], floats[FLOAT_REGISTERS], stack[STACK_WORDS];
    int integer_count, float_count, stack_count;
} frame;

#define INTEGER_TYPE(index) uint64_t
#define FLOAT_TYPE(index) double
#define REGISTER_TYPES EACH_INTEGER_REGISTER(INTEGER_TYPE), EACH_FLOAT_REGISTER(FLOAT_TYPE)
#define INTEGER_OF(index) call.integers[index].bits
#define FLOAT_OF(index) call.floats[index].real
#define STACK_OF(index) call.stack[index].bits
#define REGISTERS EACH_INTEGER_REGISTER(INTEGER_OF), EACH_FLOAT_REGISTER(FLOAT_OF)

/* Most functions need no stack, and filling it would cost more than they do. */
#define CALL(result, function)                                                                        \
    (call.stack_count == 0 ? ((result (*)(REGISTER_TYPES))(function))(REGISTERS)                      \
                           : ((result (*)(REGISTER_TYPES, EACH_STACK_WORD(INTEGER_TYPE)))(function))( \
                                 REGISTERS, EACH_STACK_WORD(STACK_OF)))

static bool is_float(covey_type type)
{
    return covey_type_class_of(type) == COVEY_CLASS_FLOAT;
}

static word *next_place(frame *call, covey_type type)
{
    if (is_float(type) && call->float_count < FLOAT_REGISTERS) {
        return &call->floats[call->float_count++];
    }
    if (!is_float(type) && call->integer_count < INTEGER_REGISTERS) {
        return &call->integers[call->integer_count++];
    }
    return &call->stack[call->stack_count++];
}

/* Some compilers count on the caller to have extended a narrow integer. (bits ^ sign) - sign does that. */
static uint64_t sign_of(covey_type type)
{
    return covey_type_class_of(type) == COVEY_CLASS_SIGNED ? UINT64_C(1) << (8 * covey_type_size(type) - 1) : 0;
}

/* Through a variable of the element's own size, since a wide load of narrowly stored bytes stalls. */
static inline uint64_t load_element(const char *source, size_t bytes)
{
    uint16_t two = 0;
    uint32_t four = 0;
    uint64_t eight = 0;
    switch (bytes) {
    case 2:
        memcpy(&two, source, sizeof two);
        return two;
    case 4:
        memcpy(&four, source, sizeof four);
        return four;
    case 8:
        memcpy(&eight, source, sizeof eight);
        return eight;
    default:
        return (uint8_t)*source;
    }
}

/* Each copy has a constant size, and so is one move. */
static inline void store_element(char *target, uint64_t bits, size_t bytes)
{
    if (bytes == 4) {
        memcpy(target, &bits, 4);
    } else if (bytes == 8) {
        memcpy(target, &bits, 8);
    } else if (bytes == 2) {
        memcpy(target, &bits, 2);
    } else {
        memcpy(target, &bits, 1);
    }
}

ANY_SIGNATURE void covey_scalar_map_run(const covey_scalar_map *map, void *output, const void *input, uint64_t first,
                                        size_t count)
{
    frame call = {.integer_count = 0};
    word *element = next_place(&call, map->from);
    word *position = next_place(&call, COVEY_UINT64);
    for (int index = 0; index < map->argument_count; index++) {
        const uint64_t sign = sign_of(map->types[index]);
        next_place(&call, map->types[index])->bits = (map->words[index] ^ sign) - sign;
    }
    const size_t input_bytes = covey_type_size(map->from);
    const size_t output_bytes = covey_type_size(map->to);
    const uint64_t sign = sign_of(map->from);
    const bool returns_float = is_float(map->to);
    for (size_t index = 0; index < count; index++) {
        word value = {0};
        element->bits = (load_element((const char *)input + index * input_bytes, input_bytes) ^ sign) - sign;
        position->bits = first + index;
        if (returns_float) {
            value.real = CALL(double, map->function);
        } else {
            value.bits = CALL(uint64_t, map->function);
        }
        store_element((char *)output + index * output_bytes, value.bits, output_bytes);
    }
}

/* NOLINTBEGIN(bugprone-macro-parentheses) */
#define COMBINE_CASE(TYPE, element)                                                                       \
    case COVEY_##TYPE:                                                                                    \
        for (size_t index = 0; index < count; index++) {                                                  \
            element *target = (element *)accumulated + index;                                             \
            *target = ((element (*)(element, element))function)(*target, ((const element *)next)[index]); \
        }                                                                                                 \
        break;
/* NOLINTEND(bugprone-macro-parentheses) */

ANY_SIGNATURE void covey_scalar_combine(covey_host_scalar function, covey_type type, void *accumulated,
                                        const void *next, size_t count)
{
    switch (type) {
        COMBINE_CASE(BOOL, uint8_t)
        COMBINE_CASE(INT8, int8_t)
        COMBINE_CASE(UINT8, uint8_t)
        COMBINE_CASE(INT16, int16_t)
        COMBINE_CASE(UINT16, uint16_t)
        COMBINE_CASE(INT32, int32_t)
        COMBINE_CASE(UINT32, uint32_t)
        COMBINE_CASE(INT64, int64_t)
        COMBINE_CASE(UINT64, uint64_t)
        COMBINE_CASE(FLOAT32, float)
        COMBINE_CASE(FLOAT64, double)
    default:
        break;
    }
}
