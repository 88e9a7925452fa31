/* Conversions of arrays and of scalars, against the reference. */
#include "base/scalar.h"
#include "check.h"
#include "cpu_reference.h"

enum { PATTERNS = 1 << 16 };

static bool is_narrow(const type_row *row)
{
    return row->class == COVEY_CLASS_FLOAT && row->size < 4;
}

static uint32_t bits_of(float value)
{
    uint32_t bits = 0;
    memcpy(&bits, &value, sizeof bits);
    return isnan(value) ? 0x7fc00000 : bits;
}

/* Every kind of rounding: the high halves are all patterns, and the low ones lie at and around the ties. */
static float awkward(uint32_t index)
{
    static const uint32_t lows[] = {0, 1, 0x0fff, 0x1000, 0x1001, 0x3000, 0x7fff, 0x8000, 0x8001, 0xffff, 0};
    const uint32_t bits = index << 16 | lows[index % 11];
    float value = 0;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static void check_arrays(covey_simd simd, const type_row *row, size_t count)
{
    char *stored = calloc(count, row->size);
    float *wide = calloc(count, sizeof *wide);
    CHECK(stored != NULL && wide != NULL);
    for (size_t index = 0; index < count; index++) {
        element_set(row, stored, index, PATTERNS - 1 - index);
    }
    covey_cpu_widen(simd, row->type, false, wide, stored, count);
    for (size_t index = 0; index < count; index++) {
        const uint64_t bits = element_get(row, stored, index);
        const uint32_t expected =
            row->type == COVEY_BFLOAT16 ? (uint32_t)bits << 16 : bits_of((float)decode(row, bits));
        CHECK_THAT(element_get(&type_rows[COVEY_FLOAT32], wide, index) == expected, "widening %s at %zu", row->name,
                   index);
        wide[index] = awkward((uint32_t)index);
    }
    covey_cpu_narrow(simd, row->type, false, stored, wide, count);
    for (size_t index = 0; index < count; index++) {
        CHECK_THAT(element_get(row, stored, index) == encode(row, (double)wide[index]), "narrowing %s at %zu",
                   row->name, index);
    }

    /* Shuffled, there and back. The factor makes many ties. */
    char *again = calloc(count, row->size);
    CHECK(again != NULL);
    covey_cpu_widen(simd, row->type, true, wide, stored, count);
    for (size_t index = 0; index < count; index++) {
        wide[index] *= 0.75f;
    }
    covey_cpu_narrow(simd, row->type, true, again, wide, count);
    for (size_t index = 0; index < count; index++) {
        const float scaled = (float)decode(row, element_get(row, stored, index)) * 0.75f;
        CHECK_THAT(element_get(row, again, index) == encode(row, (double)scaled), "shuffling %s at %zu", row->name,
                   index);
    }
    free(again);
    free(stored);
    free(wide);
}

static void arrays_convert_in_order_at_every_level(void)
{
    for (covey_simd simd = COVEY_SIMD_PORTABLE; simd <= covey_cpu_simd(COVEY_SIMD_AUTO); simd++) {
        for (const type_row *row = type_rows; row < type_rows + TYPE_ROWS; row++) {
            if (is_narrow(row)) {
                check_arrays(simd, row, 3);
                check_arrays(simd, row, PATTERNS - 1);
            }
        }
        uint8_t truths[3];
        covey_cpu_widen(simd, COVEY_BOOL, false, truths, (uint8_t[]){2, 0, 128}, 3);
        CHECK(truths[0] == 1 && truths[1] == 0 && truths[2] == 1);
    }
}

static void a_lone_nan_becomes_canonical_wherever_it_is(void)
{
    enum { COUNT = 53 };
    for (covey_simd simd = COVEY_SIMD_PORTABLE; simd <= covey_cpu_simd(COVEY_SIMD_AUTO); simd++) {
        for (const type_row *row = &type_rows[COVEY_FLOAT32]; row <= &type_rows[COVEY_FLOAT64]; row++) {
            for (size_t place = 0; place < COUNT; place++) {
                uint64_t elements[COUNT];
                for (size_t index = 0; index < COUNT; index++) {
                    element_set(row, elements, index, index == place ? encode(row, -INFINITY) + 1 : index);
                }
                covey_cpu_make_canonical(simd, row->type, elements, COUNT);
                for (size_t index = 0; index < COUNT; index++) {
                    CHECK_EQUAL(element_get(row, elements, index), index == place ? encode(row, NAN) : index);
                }
            }
        }
    }
}

static covey_status convert(covey_type from, const void *value, covey_type to, void *element)
{
    return covey_scalar_convert("it", &(covey_argument){COVEY_ARGUMENT_SCALAR, from, value, 0}, to, element);
}

static void scalar_floats_round_to_nearest_and_never_overflow(void)
{
    for (const type_row *row = &type_rows[COVEY_FLOAT16]; row <= &type_rows[COVEY_BFLOAT16]; row++) {
        for (uint32_t index = 0; index < PATTERNS; index += 7) {
            const double value = (double)awkward(index);
            uint16_t bits = 0;
            const bool overflows = isfinite(value) && !isfinite(decode(row, encode(row, value)));
            CHECK_STATUS(convert(COVEY_FLOAT64, &value, row->type, &bits), overflows ? COVEY_ERROR_ARGUMENT : COVEY_OK);
            CHECK_THAT(overflows || bits == encode(row, value), "%a as %s", value, row->name);
            float back = 0;
            CHECK_OK(convert(row->type, &index, COVEY_FLOAT32, &back));
            CHECK_EQUAL(bits_of(back), bits_of((float)decode(row, index)));
        }
    }
    float parts[2];
    CHECK_ERROR(convert(COVEY_FLOAT64, &(double){1e39}, COVEY_FLOAT32, parts), COVEY_ERROR_ARGUMENT, "it is 1e+39");
    CHECK_OK(convert(COVEY_COMPLEX128, (double[]){1, -2}, COVEY_COMPLEX64, parts));
    CHECK(parts[0] == 1 && parts[1] == -2);
    CHECK_STATUS(convert(COVEY_COMPLEX128, (double[]){1, -2}, COVEY_FLOAT32, parts), COVEY_ERROR_ARGUMENT);
}

static void scalar_integers_must_fit(void)
{
    static const struct {
        covey_type type;
        int64_t least, most;
    } ranges[] = {
        {COVEY_BOOL, 0, 1}, {COVEY_INT8, -128, 127}, {COVEY_UINT16, 0, 65535}, {COVEY_INT32, INT32_MIN, INT32_MAX}};
    int64_t element = 0;
    for (size_t index = 0; index < sizeof ranges / sizeof *ranges; index++) {
        const covey_type type = ranges[index].type;
        int64_t back = 0;
        CHECK_OK(convert(COVEY_INT64, &ranges[index].most, type, &element));
        CHECK_OK(convert(COVEY_INT64, &ranges[index].least, type, &element));
        CHECK_OK(convert(type, &element, COVEY_INT64, &back));
        CHECK_EQUAL(back, ranges[index].least);
        CHECK_ERROR(convert(COVEY_INT64, &(int64_t){ranges[index].least - 1}, type, &element), COVEY_ERROR_ARGUMENT,
                    "is -");
        CHECK_STATUS(convert(COVEY_INT64, &(int64_t){ranges[index].most + 1}, type, &element), COVEY_ERROR_ARGUMENT);
    }
    CHECK_STATUS(convert(COVEY_UINT64, &(uint64_t){UINT64_C(1) << 63}, COVEY_INT64, &element), COVEY_ERROR_ARGUMENT);
    CHECK_STATUS(convert(COVEY_FLOAT64, &(double){2}, COVEY_INT64, &element), COVEY_ERROR_ARGUMENT);
    CHECK_ERROR(convert(COVEY_INT64, NULL, COVEY_INT64, &element), COVEY_ERROR_ARGUMENT, "no value");
}

int main(void)
{
    check_timeout(60);
    CHECK_RUN(arrays_convert_in_order_at_every_level);
    CHECK_RUN(a_lone_nan_becomes_canonical_wherever_it_is);
    CHECK_RUN(scalar_floats_round_to_nearest_and_never_overflow);
    CHECK_RUN(scalar_integers_must_fit);
}
