/* Every instruction set that this processor has, against the scalar reference. */
#include "cpu/float_mode.h"
#include "cpu_reference.h"

enum { MAX_INPUTS = 9, MAX_OUTPUTS = 34, ROOM = 1 << 17, MARGIN = 128, FILLER = 0xa5 };

static covey_simd widest;
static char *rooms[MAX_INPUTS + MAX_OUTPUTS]; /* each lies between two pages that fault */
static char expected[ROOM];

typedef struct trial {
    const type_row *row;
    covey_op op;
    const void *inputs[MAX_INPUTS];
    void *outputs[MAX_OUTPUTS];
    uint64_t scalars[MAX_INPUTS];
    covey_reduction job;
} trial;

static char *guarded_room(void)
{
    const size_t page = (size_t)sysconf(_SC_PAGESIZE);
    char *memory = mmap(NULL, ROOM + 2 * page, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK(memory != MAP_FAILED && mprotect(memory + page, ROOM, PROT_READ | PROT_WRITE) == 0);
    return memory + page;
}

static uint64_t random_bits(void)
{
    static uint64_t state = 0x9e3779b97f4a7c15;
    state ^= state << 13;
    state ^= state >> 7;
    state ^= state << 17;
    return state;
}

/* Floats near 1 round and cancel, where any bits would mostly just overflow. */
static uint64_t random_element(const type_row *row)
{
    const uint64_t bits = random_bits();
    const uint64_t kind = random_bits() % 16;
    const uint64_t sign = bits & sign_bit(row);
    if (row->class != COVEY_CLASS_FLOAT) {
        const uint64_t extremes[] = {0, 0, 0, 1, UINT64_MAX, sign_bit(row), sign_bit(row) - 1};
        return kind < 7 ? extremes[kind] : bits;
    }
    const uint64_t mantissa = bits & ((UINT64_C(1) << mantissa_bits(row)) - 1);
    const uint64_t specials[] = {sign, sign | mantissa, sign | (first_not_finite(row) - 2 + (bits >> 32) % 4), bits};
    return kind < 4 ? specials[kind] : sign | (encode(row, ldexp(1, (int)(kind % 4) - 2)) + mantissa);
}

/* Buffers start against the guard before them, end against the one after them, or lie at any element in between. */
static char *place(int room, const type_row *row, size_t count, size_t placement)
{
    const size_t offsets[] = {0, ROOM - count * row->size, row->size * (1 + random_bits() % 64), 3 * row->size};
    return rooms[room] + offsets[placement % 4];
}

static void trial_prepare(trial *t, int inputs, int outputs, size_t count, size_t placement)
{
    for (int input = 0; input < inputs; input++) {
        char *values = place(input, t->row, count, placement);
        for (size_t i = 0; i < count; i++) {
            element_set(t->row, values, i, random_element(t->row));
        }
        t->inputs[input] = values;
        t->scalars[input] = random_bits();
        element_set(t->row, &t->scalars[input], 0, random_element(t->row));
    }
    for (int output = 0; output < outputs; output++) {
        t->outputs[output] = place(MAX_INPUTS + output, t->row, count, placement);
    }
    t->job = (covey_reduction){t->inputs, inputs, t->outputs, outputs, count, NULL, 0};
    t->job.scalars = t->op == COVEY_PREMUL_SUM ? t->scalars : NULL;
}

static void check_output(const trial *t, covey_simd simd, const void *output)
{
    if (memcmp(output, expected, t->job.count * t->row->size) == 0) {
        return;
    }
    for (size_t i = 0; i < t->job.count; i++) {
        const unsigned long long actual = element_get(t->row, output, i);
        const unsigned long long wanted = element_get(t->row, expected, i);
        CHECK_THAT(actual == wanted, "level %d, %s of %d %s: element %zu of %zu is %#llx, not %#llx", simd,
                   covey_op_name(t->op), t->job.input_count, t->row->name, i, t->job.count, actual, wanted);
    }
}

static size_t margin_of(size_t available)
{
    return available < MARGIN ? available : MARGIN;
}

static void fill_with_margins(char *room, char *buffer, size_t bytes)
{
    const size_t before = margin_of((size_t)(buffer - room));
    memset(buffer - before, FILLER, before + bytes + margin_of((size_t)(room + ROOM - buffer) - bytes));
}

static void check_margins(const char *room, const char *buffer, size_t bytes)
{
    char filled[MARGIN];
    memset(filled, FILLER, MARGIN);
    const size_t before = margin_of((size_t)(buffer - room));
    CHECK(memcmp(buffer - before, filled, before) == 0);
    CHECK(memcmp(buffer + bytes, filled, margin_of((size_t)(room + ROOM - buffer) - bytes)) == 0);
}

static void trial_run_in_mode(const trial *t, covey_float_mode mode)
{
    const size_t bytes = t->job.count * t->row->size;
    reference_reduce(t->row, t->op, &t->job, expected);
    for (covey_simd simd = COVEY_SIMD_PORTABLE; simd <= widest; simd++) {
        for (int output = 0; output < t->job.output_count; output++) {
            fill_with_margins(rooms[MAX_INPUTS + output], t->outputs[output], bytes);
        }
        covey_float_mode_set(mode);
        const covey_float_mode before = covey_float_mode_get();
        covey_cpu_reducer(simd, t->row->type, t->op)(&t->job);
        const covey_float_mode after = covey_float_mode_get();
        covey_float_mode_set(COVEY_FLOAT_MODE_IEEE);
        CHECK_EQUAL(after | COVEY_FLOAT_MODE_FLAGS, before | COVEY_FLOAT_MODE_FLAGS);
        for (int output = 0; output < t->job.output_count; output++) {
            check_output(t, simd, t->outputs[output]);
            check_margins(rooms[MAX_INPUTS + output], t->outputs[output], bytes);
        }
    }
}

static void trial_run(const trial *t)
{
    trial_run_in_mode(t, COVEY_FLOAT_MODE_IEEE);
}

static void for_each_type_and_op(void (*test)(trial *t))
{
    int pairs = 0;
    for (size_t type = 0; type < TYPE_ROWS; type++) {
        for (covey_op op = COVEY_SUM; op <= COVEY_XOR; op++) {
            if (covey_op_supports(op, type_rows[type].type)) {
                test(&(trial){.row = &type_rows[type], .op = op});
                pairs++;
            }
        }
    }
    CHECK_EQUAL(pairs, 115);
}

static void try_sizes(trial *t)
{
    static const size_t sizes[] = {0, 8, 15, 16, 24, 32, 40, 64, 72, 127, 128, 136, 256, 333, 1023, 1024, 1096, 2711};
    for (size_t size = 0; size < sizeof sizes / sizeof *sizes; size++) {
        for (size_t placement = 0; placement < 4; placement++) {
            const int inputs = 1 + (int)(random_bits() % (sizes[size] > 512 ? 3 : MAX_INPUTS));
            trial_prepare(t, inputs, 1 + (int)(random_bits() % 3), sizes[size] / t->row->size, placement);
            t->job.streamed = (uint32_t)random_bits();
            trial_run(t);
        }
    }
}

static void any_size_and_alignment_matches_and_stays_inside_its_buffers(void)
{
    for_each_type_and_op(try_sizes);
}

static void try_in_place(trial *t)
{
    for (covey_simd simd = COVEY_SIMD_PORTABLE; simd <= widest; simd++) {
        trial_prepare(t, 3, 3, 1357 / t->row->size, 2);
        t->outputs[0] = (void *)t->inputs[2];
        t->outputs[2] = (void *)t->inputs[0];
        t->job.streamed = UINT32_MAX;
        reference_reduce(t->row, t->op, &t->job, expected);
        covey_cpu_reducer(simd, t->row->type, t->op)(&t->job);
        for (int output = 0; output < 3; output++) {
            check_output(t, simd, t->outputs[output]);
        }
    }
}

static void an_output_may_be_an_input(void)
{
    for_each_type_and_op(try_in_place);
}

static void the_last_streamed_bit_covers_outputs_of_any_alignment(void)
{
    trial t = {.row = &type_rows[COVEY_FLOAT32], .op = COVEY_SUM};
    for (size_t placement = 0; placement < 4; placement++) {
        trial_prepare(&t, 2, MAX_OUTPUTS, 1001, placement);
        t.job.streamed = 1U << 31;
        trial_run(&t);
    }
}

static void try_modes(trial *t)
{
#if defined(__x86_64__)
    /* Flush and treat subnormals as zero; round down; round toward zero; trap everything. */
    static const covey_float_mode modes[] = {0x9fc0, 0x3f80, 0x7f80, 0};
#else
    /* Flush; round down; round toward zero; the alternative float16 and the default NaN. */
    static const covey_float_mode modes[] = {0x1080000, 0x800000, 0xc00000, 0x6000000};
#endif
    for (size_t mode = 0; t->row->class == COVEY_CLASS_FLOAT && mode < 4; mode++) {
        trial_prepare(t, 2 + (int)(mode % 2), 1, 1001, 2);
        trial_run_in_mode(t, modes[mode]);
    }
}

static void the_callers_float_mode_is_ignored_and_kept(void)
{
    for_each_type_and_op(try_modes);
}

static void try_every_value(trial *t)
{
    const bool all_pairs = t->row->size == 1;
    if (t->row->class != COVEY_CLASS_FLOAT || t->row->size > 2) {
        return;
    }
    for (int inputs = t->op == COVEY_SUM ? 1 : 2; inputs <= 2; inputs++) {
        trial_prepare(t, inputs, 1, 0, 0);
        t->job.count = 65536;
        for (size_t i = 0; i < t->job.count; i++) {
            element_set(t->row, rooms[0], i, i);
            element_set(t->row, rooms[1], i, all_pairs ? i >> 8 : i + random_bits() % (4U << mantissa_bits(t->row)));
        }
        trial_run(t);
    }
}

static void every_16_bit_float_and_every_pair_of_8_bit_floats_matches(void)
{
    for_each_type_and_op(try_every_value);
}

/* These pin the reference too. */
static void known_values_come_out(void)
{
    static const struct {
        covey_type type;
        covey_op op;
        int inputs;
        uint64_t values[5];
        uint64_t result;
    } cases[] = {
        {COVEY_BFLOAT16, COVEY_SUM, 5, {0x4380, 0x3f80, 0x3f80, 0x3f80, 0x3f80}, 0x4382}, /* 256 + 4 */
        {COVEY_FLOAT16, COVEY_SUM, 2, {0x7bff, 0x4c00}, 0x7c00},                          /* 65504 + 16 */
        {COVEY_FLOAT16, COVEY_AVG, 2, {0x0003, 0x0000}, 0x0002},                          /* a subnormal tie */
        {COVEY_FLOAT8_E4M3, COVEY_SUM, 2, {0x7e, 0x58}, 0x7e},                            /* 448 + 16 */
        {COVEY_FLOAT8_E4M3, COVEY_SUM, 2, {0xfe, 0xd9}, 0x7f},                            /* -448 - 18 */
        {COVEY_FLOAT8_E5M2, COVEY_SUM, 2, {0xfb, 0xfb}, 0xfc},                            /* to -infinity */
        {COVEY_FLOAT32, COVEY_SUM, 1, {0xff800001}, 0x7fc00000},
        {COVEY_FLOAT32, COVEY_SUM, 2, {0x80000000, 0x80000000}, 0x80000000},
        {COVEY_FLOAT32, COVEY_MIN, 2, {0, 0x80000000}, 0x80000000},
        {COVEY_FLOAT32, COVEY_MAX, 2, {0x80000000, 0}, 0},
        {COVEY_FLOAT32, COVEY_MAX, 3, {0, 0xffc00001, 0x7f800000}, 0x7fc00000},
        {COVEY_INT8, COVEY_AVG, 3, {0x80, 0x80, 0x81}, 0x81},
        {COVEY_BOOL, COVEY_XOR, 2, {2, 1}, 0},
    };
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        trial t = {.row = &type_rows[cases[i].type], .op = cases[i].op};
        trial_prepare(&t, cases[i].inputs, 1, 1, 0);
        for (int input = 0; input < cases[i].inputs; input++) {
            t.inputs[input] = &cases[i].values[input];
        }
        trial_run(&t);
        CHECK_EQUAL(element_get(t.row, t.outputs[0], 0), cases[i].result);
    }
}

static void a_streaming_copy_stays_inside_its_buffers(void)
{
    const type_row *row = &type_rows[COVEY_UINT8];
    for (size_t i = 0; i < ROOM; i++) {
        rooms[0][i] = (char)random_bits();
    }
    for (covey_simd simd = COVEY_SIMD_PORTABLE; simd <= widest; simd++) {
        covey_cpu_copy_streaming(simd, NULL, NULL, 0);
        for (size_t bytes = 0; bytes < 5000; bytes += bytes < 200 ? 1 : 331) {
            for (size_t placement = 0; placement < 9; placement++) {
                const char *input = place(0, row, bytes, placement / 3);
                char *output = place(1, row, bytes, placement % 3);
                fill_with_margins(rooms[1], output, bytes);
                covey_cpu_copy_streaming(simd, output, input, bytes);
                CHECK(memcmp(output, input, bytes) == 0);
                check_margins(rooms[1], output, bytes);
            }
        }
    }
}

static void the_limit_bounds_the_level(void)
{
    CHECK(widest >= COVEY_SIMD_PORTABLE);
    for (covey_simd limit = COVEY_SIMD_PORTABLE; limit <= COVEY_SIMD_AVX512; limit++) {
        CHECK_EQUAL(covey_cpu_simd(limit), limit < widest ? limit : widest);
    }
}

int main(void)
{
    check_timeout(120);
    widest = covey_cpu_simd(COVEY_SIMD_AUTO);
    printf("levels: portable%s%s\n", widest >= COVEY_SIMD_AVX2 ? ", AVX2" : "",
           widest >= COVEY_SIMD_AVX512 ? ", AVX-512" : "");
    for (size_t room = 0; room < sizeof rooms / sizeof *rooms; room++) {
        rooms[room] = guarded_room();
    }
    CHECK_RUN(the_limit_bounds_the_level);
    CHECK_RUN(known_values_come_out);
    CHECK_RUN(any_size_and_alignment_matches_and_stays_inside_its_buffers);
    CHECK_RUN(an_output_may_be_an_input);
    CHECK_RUN(the_last_streamed_bit_covers_outputs_of_any_alignment);
    CHECK_RUN(the_callers_float_mode_is_ignored_and_kept);
    CHECK_RUN(every_16_bit_float_and_every_pair_of_8_bit_floats_matches);
    CHECK_RUN(a_streaming_copy_stays_inside_its_buffers);
}
