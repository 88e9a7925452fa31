#include "base/scalar.h"

#include <inttypes.h>
#include <math.h>
#include <stdbool.h>
#include <string.h>

#include "base/error.h"
#include "base/types.h"

typedef struct integer {
    uint64_t bits; /* extended to 64 */
    bool is_negative;
} integer;

/* A float of fewer than 32 bits. */
typedef struct layout {
    int bits, mantissa_bits, bias;
    uint32_t overflow; /* the first magnitude that is not finite */
} layout;

static layout layout_of(covey_type type)
{
    switch (type) {
    case COVEY_FLOAT8_E4M3:
        return (layout){8, 3, 7, 0x7f};
    case COVEY_FLOAT8_E5M2:
        return (layout){8, 2, 15, 0x7c};
    case COVEY_FLOAT16:
        return (layout){16, 10, 15, 0x7c00};
    default:
        return (layout){16, 7, 127, 0x7f80};
    }
}

static double power_of_two(int exponent)
{
    const uint64_t bits = (uint64_t)(1023 + exponent) << 52;
    double power = 0;
    memcpy(&power, &bits, sizeof power);
    return power;
}

static double decode_narrow(covey_type type, uint32_t bits)
{
    const layout form = layout_of(type);
    const uint32_t magnitude = bits & ((1U << (form.bits - 1)) - 1);
    const double sign = bits != magnitude ? -1 : 1;
    if (magnitude >= form.overflow) {
        return magnitude == form.overflow && type != COVEY_FLOAT8_E4M3 ? sign * (double)INFINITY : (double)NAN;
    }
    const uint32_t exponent = magnitude >> form.mantissa_bits > 0 ? magnitude >> form.mantissa_bits : 1;
    const uint32_t units = magnitude - ((exponent - 1) << form.mantissa_bits);
    return sign * units * power_of_two((int)exponent - form.bias - form.mantissa_bits);
}

/* False if a finite value overflows. */
static bool encode_narrow(covey_type type, double value, uint16_t *bits)
{
    const layout form = layout_of(type);
    const uint32_t sign = signbit(value) ? 0x8000 : 0;
    if (!isfinite(value)) {
        *bits = (uint16_t)(isnan(value) ? form.overflow | 1U << (form.mantissa_bits - 1) : form.overflow | sign);
        return true;
    }
    const double magnitude = sign ? -value : value;
    if (magnitude >= power_of_two(form.bias + 1)) {
        return false;
    }
    int exponent = 1;
    while (magnitude >= power_of_two(exponent + 1 - form.bias)) {
        exponent++;
    }
    const double exact = magnitude * power_of_two(form.bias + form.mantissa_bits - exponent);
    uint32_t units = (uint32_t)exact;
    units += exact - units > 0.5 || (exact - units == 0.5 && units % 2 == 1);
    units += (uint32_t)(exponent - 1) << form.mantissa_bits;
    *bits = (uint16_t)(units | sign);
    return units < form.overflow;
}

static integer read_integer(covey_type type, const void *value)
{
    const size_t bytes = covey_type_size(type);
    uint64_t bits = 0;
    memcpy(&bits, value, bytes);
    if (covey_type_class_of(type) != COVEY_CLASS_SIGNED) {
        return (integer){type == COVEY_BOOL ? bits != 0 : bits, false};
    }
    const uint64_t sign = UINT64_C(1) << (8 * bytes - 1);
    return (integer){(bits ^ sign) - sign, (bits & sign) != 0};
}

static double read_real(covey_type type, const void *value)
{
    if (covey_type_class_of(type) & COVEY_CLASS_BITS) {
        const integer whole = read_integer(type, value);
        return whole.is_negative ? (double)(int64_t)whole.bits : (double)whole.bits;
    }
    union {
        double wide;
        float single;
        uint32_t narrow;
    } element = {0};
    memcpy(&element, value, covey_type_size(type));
    if (type == COVEY_FLOAT64) {
        return element.wide;
    }
    return type == COVEY_FLOAT32 ? (double)element.single : decode_narrow(type, element.narrow);
}

static covey_status store_integer(const char *what, integer value, covey_type type, void *element)
{
    const size_t bytes = covey_type_size(type);
    const bool is_signed = covey_type_class_of(type) == COVEY_CLASS_SIGNED;
    const uint64_t most = type == COVEY_BOOL ? 1 : UINT64_MAX >> (64 - 8 * bytes + is_signed);
    if (value.is_negative ? !is_signed || ~value.bits > most : value.bits > most) {
        return covey_fail(COVEY_ERROR_ARGUMENT,
                          "%s is %s%" PRIu64 ", which %s cannot hold; pass a value in its range, or widen the "
                          "parameter",
                          what, value.is_negative ? "-" : "", value.is_negative ? -value.bits : value.bits,
                          covey_type_name(type));
    }
    memcpy(element, &value.bits, bytes);
    return COVEY_OK;
}

static covey_status store_real(const char *what, double value, covey_type type, void *element)
{
    union {
        double wide;
        float single;
        uint16_t narrow;
    } stored = {.wide = value};
    bool fits = true;
    if (type == COVEY_FLOAT32) {
        stored.single = (float)value;
        fits = isfinite(stored.single) || !isfinite(value);
    } else if (type != COVEY_FLOAT64) {
        fits = encode_narrow(type, value, &stored.narrow);
    }
    if (!fits) {
        return covey_fail(COVEY_ERROR_ARGUMENT,
                          "%s is %g, which %s cannot hold; pass a value in its range, or widen the parameter", what,
                          value, covey_type_name(type));
    }
    memcpy(element, &stored, covey_type_size(type));
    return COVEY_OK;
}

static covey_status store_complex(const char *what, covey_type from, const char *value, covey_type type, char *element)
{
    const covey_type given = covey_type_real(from);
    const covey_type part = covey_type_real(type);
    const double imaginary = given != from ? read_real(given, value + covey_type_size(given)) : 0;
    COVEY_TRY(store_real(what, read_real(given, value), part, element));
    return store_real(what, imaginary, part, element + covey_type_size(part));
}

covey_status covey_scalar_convert(const char *what, const covey_argument *scalar, covey_type type, void *element)
{
    const covey_type from = (covey_type)scalar->type;
    if (covey_type_size(from) == 0 || scalar->value == NULL) {
        return covey_fail(COVEY_ERROR_ARGUMENT, "%s is a scalar with no %s; give a covey_type, and point to the value",
                          what, scalar->value == NULL ? "value" : "type");
    }
    const unsigned given = covey_type_class_of(from);
    const unsigned wanted = covey_type_class_of(type);
    if ((given & COVEY_CLASS_BITS) && (wanted & COVEY_CLASS_BITS)) {
        return store_integer(what, read_integer(from, scalar->value), type, element);
    }
    if (from == type) {
        memcpy(element, scalar->value, covey_type_size(type));
        return COVEY_OK;
    }
    if (wanted == COVEY_CLASS_COMPLEX) {
        return store_complex(what, from, scalar->value, type, element);
    }
    if (wanted == COVEY_CLASS_FLOAT && given != COVEY_CLASS_COMPLEX && covey_type_size(type) > 1) {
        return store_real(what, read_real(from, scalar->value), type, element);
    }
    return covey_fail(COVEY_ERROR_ARGUMENT, "%s is a %s, but the parameter is %s; convert it first", what,
                      covey_type_name(from), covey_type_name(type));
}
