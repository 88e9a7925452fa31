/* A dispatch and a combine on GPU memory, and their definition in plain loops.
 *
 * All of a trial's arrays lie in one allocation, with gaps between them. The host keeps an image of what it must hold,
 * so one comparison finds wrong results, changed inputs and stray writes. Data is a hash of its place, so each rank can
 * work out the others'. */
#ifndef COVEY_TESTS_MODEL_EXPERTS_CHECK_H
#define COVEY_TESTS_MODEL_EXPERTS_CHECK_H

#include "covey_models.h"
#include "cpu_reference.h"
#include "tests/simulator/check_gpu.h"

#define IMAGE_BYTES ((size_t)48 << 20)
#define UNTOUCHED 0x5b

typedef enum pattern { SCATTERED, SOME_DROPPED, ALL_DROPPED, ONE_EXPERT } pattern;

typedef struct shape {
    const char *name;
    unsigned max_tokens, hidden, top_k, local_experts;
    covey_type input_type, output_type; /* of the combine; the dispatch has the first */
    unsigned scales;
    pattern pattern;
    bool is_uneven;  /* rank 0 has no tokens, and no rank has max_tokens */
    bool is_shifted; /* arrays are aligned only to their elements */
    bool is_narrow;  /* its indices are int32 */
    bool has_no_weights;
    int max_blocks; /* on rank 1 */
} shape;

enum {
    TOKENS,
    TOKEN_SCALES,
    EXPERTS,
    WEIGHTS,
    ROWS,
    COUNTS,
    ROUTED,
    ROUTED_SCALES,
    RESULTS,
    RESULT_SCALES,
    SUMS,
    ARRAYS
};

typedef struct trial {
    covey_comm *comm;
    int rank, size, device;
    covey_options options;
    char *memory, *image, *seen;

    shape shape;
    unsigned round;
    covey_routing routing;
    size_t starts[ARRAYS + 1];
    int *places; /* each rank's each choice's row, on the rank of its expert */
} trial;

static inline uint64_t noise(const trial *self, int array, int rank, uint64_t index)
{
    uint64_t bits = index + ((uint64_t)self->round << 48) + ((uint64_t)array << 44) + ((uint64_t)rank << 36);
    for (int i = 0; i < 3; i++) {
        bits = (bits ^ bits >> 29) * UINT64_C(0x9e3779b97f4a7c15) + 1;
    }
    return bits >> 16;
}

static inline const type_row *row_of(covey_type type)
{
    CHECK(type_rows[type].type == type);
    return &type_rows[type];
}

/* Mostly of like size, so that the order of a sum shows in its bits. Now and then it is -0, or any bits at all. */
static inline uint64_t number(const trial *self, covey_type type, int array, int rank, uint64_t index)
{
    const type_row *row = row_of(type);
    const uint64_t bits = noise(self, array, rank, index);
    const uint64_t sign = sign_bit(row);
    if (bits >> 40 < 8) {
        return bits >> 40 == 0 && array != WEIGHTS ? bits % (2 * sign) : sign;
    }
    const uint64_t low = (uint64_t)(exponent_bias(row) - 2) << mantissa_bits(row);
    return (bits & sign) | (low + bits % (UINT64_C(4) << mantissa_bits(row)));
}

static inline float value_of(const trial *self, covey_type type, int array, int rank, uint64_t index)
{
    return (float)decode(row_of(type), number(self, type, array, rank, index));
}

static inline unsigned tokens_of(const trial *self, int rank)
{
    const unsigned most = self->shape.max_tokens;
    return self->shape.is_uneven ? most * (unsigned)rank / (unsigned)self->size : most;
}

static inline int choice_of(const trial *self, int rank, size_t index)
{
    const pattern kind = self->shape.pattern;
    const uint64_t bits = noise(self, EXPERTS, rank, index);
    const unsigned experts = self->shape.local_experts * (unsigned)self->size;
    if (index >= (size_t)tokens_of(self, rank) * self->shape.top_k || kind == ALL_DROPPED ||
        (kind == SOME_DROPPED && bits >> 20 & 1)) {
        return -1 - (int)(bits % 3);
    }
    return (int)(kind == ONE_EXPERT ? experts - 1 : bits % experts);
}

static inline void *on_gpu(const trial *self, int array)
{
    return self->memory + self->starts[array];
}

static inline void *in_image(const trial *self, int array)
{
    return self->image + self->starts[array];
}

static inline size_t choices_of_rank(const trial *self)
{
    return (size_t)self->shape.max_tokens * self->shape.top_k;
}

/* Sets `places`, and returns the most rows that a rank gets. */
static inline unsigned place_choices(trial *self)
{
    const size_t choices = choices_of_rank(self);
    const unsigned local = self->shape.local_experts;
    int next[COVEY_MAX_EXPERTS] = {0};
    free(self->places);
    self->places = malloc((self->size * choices + 1) * sizeof(int));
    CHECK(self->places);
    for (size_t i = 0; i < self->size * choices; i++) {
        const int expert = choice_of(self, (int)(i / choices), i % choices);
        next[expert >= 0 ? expert : 0] += expert >= 0;
    }
    int most = 0;
    for (int expert = 0, row = 0; expert < (int)local * self->size; expert++) {
        const int count = next[expert];
        next[expert] = row = expert % (int)local == 0 ? 0 : row;
        row += count;
        most = row > most ? row : most;
    }
    for (size_t i = 0; i < self->size * choices; i++) {
        const int expert = choice_of(self, (int)(i / choices), i % choices);
        self->places[i] = expert >= 0 ? next[expert]++ : -1;
    }
    return (unsigned)most;
}

static inline void fill(const trial *self, int array, covey_type type, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        element_set(row_of(type), in_image(self, array), i, number(self, type, array, self->rank, i));
    }
}

static inline void upload(const trial *self)
{
    CHECK_OK(covey_memory_copy(self->device, self->memory, self->image, self->starts[ARRAYS], &self->options));
}

/* A `capacity` of 0 is just what the fullest rank needs. */
static inline void lay_out(trial *self, const shape *wanted, unsigned capacity)
{
    self->shape = *wanted;
    self->round++;
    self->options.max_blocks = self->rank == 1 ? wanted->max_blocks : 0;
    const size_t needed = place_choices(self);
    const size_t rows = capacity != 0 ? capacity : needed;
    const size_t tokens = tokens_of(self, self->rank);
    const size_t hidden = wanted->hidden;
    const size_t choices = tokens * wanted->top_k;
    const covey_type input = wanted->input_type;
    const covey_type index = wanted->is_narrow ? COVEY_INT32 : COVEY_INT64;
    const struct {
        covey_type type;
        size_t count;
        bool is_given;
    } arrays[ARRAYS] = {[TOKENS] = {input, tokens * hidden, true},
                        [TOKEN_SCALES] = {COVEY_FLOAT32, tokens * wanted->scales, true},
                        [EXPERTS] = {index, choices, false},
                        [WEIGHTS] = {COVEY_FLOAT32, choices, true},
                        [ROWS] = {COVEY_INT32, self->size * choices_of_rank(self), false},
                        [COUNTS] = {COVEY_INT32, wanted->local_experts, false},
                        [ROUTED] = {input, rows * hidden, false},
                        [ROUTED_SCALES] = {COVEY_FLOAT32, rows * wanted->scales, false},
                        [RESULTS] = {input, rows * hidden, true},
                        [RESULT_SCALES] = {COVEY_FLOAT32, rows * wanted->scales, true},
                        [SUMS] = {wanted->output_type, tokens * hidden, false}};
    size_t end = 0;
    for (int array = 0; array < ARRAYS; array++) {
        const size_t element = covey_type_size(arrays[array].type);
        self->starts[array] = (end / 256 + 2) * 256 + (wanted->is_shifted ? element : 0);
        end = self->starts[array] + arrays[array].count * element;
    }
    self->starts[ARRAYS] = end + 256;
    CHECK(self->starts[ARRAYS] <= IMAGE_BYTES);
    memset(self->image, UNTOUCHED, self->starts[ARRAYS]);
    for (int array = 0; array < ARRAYS; array++) {
        fill(self, array, arrays[array].type, arrays[array].is_given ? arrays[array].count : 0);
    }
    for (size_t i = 0; i < choices; i++) {
        element_set(row_of(index), in_image(self, EXPERTS), i, (uint64_t)(int64_t)choice_of(self, self->rank, i));
    }
    self->routing = (covey_routing){.size = sizeof self->routing,
                                    .experts = on_gpu(self, EXPERTS),
                                    .rows = on_gpu(self, ROWS),
                                    .tokens = tokens,
                                    .max_tokens = wanted->max_tokens,
                                    .capacity = rows,
                                    .top_k = (int)wanted->top_k,
                                    .expert_count = (int)wanted->local_experts * self->size,
                                    .index_type = index};
    upload(self);
}

static inline covey_status dispatch(const trial *self)
{
    const covey_scales scales = {sizeof scales, on_gpu(self, TOKEN_SCALES), on_gpu(self, ROUTED_SCALES),
                                 self->shape.scales};
    return covey_dispatch(self->comm, on_gpu(self, TOKENS), on_gpu(self, ROUTED), on_gpu(self, COUNTS),
                          self->shape.hidden, self->shape.input_type, &self->routing,
                          scales.count != 0 ? &scales : NULL, &self->options);
}

static inline covey_status combine(const trial *self)
{
    const covey_scales scales = {sizeof scales, on_gpu(self, RESULT_SCALES), NULL, self->shape.scales};
    return covey_combine(self->comm, on_gpu(self, RESULTS), on_gpu(self, SUMS),
                         self->shape.has_no_weights ? NULL : on_gpu(self, WEIGHTS), self->shape.hidden,
                         self->shape.input_type, self->shape.output_type, &self->routing,
                         scales.count != 0 ? &scales : NULL, &self->options);
}

static inline void expect_row(const trial *self, int from, int to, covey_type type, size_t length, int source,
                              size_t token, size_t row)
{
    for (size_t i = 0; i < length; i++) {
        element_set(row_of(type), in_image(self, to), row * length + i,
                    number(self, type, from, source, token * length + i));
    }
}

static inline void expect_dispatch(const trial *self)
{
    const shape *form = &self->shape;
    const size_t choices = choices_of_rank(self);
    int32_t *counts = memset(in_image(self, COUNTS), 0, form->local_experts * sizeof *counts);
    int32_t *rows = in_image(self, ROWS);
    for (size_t i = 0; i < self->size * choices; i++) {
        const int source = (int)(i / choices);
        const int own = choice_of(self, source, i % choices) - self->rank * (int)form->local_experts;
        rows[i] = own >= 0 && own < (int)form->local_experts ? self->places[i] : -1;
        if (rows[i] >= 0) {
            const size_t token = i % choices / form->top_k;
            counts[own]++;
            expect_row(self, TOKENS, ROUTED, form->input_type, form->hidden, source, token, (size_t)rows[i]);
            expect_row(self, TOKEN_SCALES, ROUTED_SCALES, COVEY_FLOAT32, form->scales, source, token, (size_t)rows[i]);
        }
    }
}

static inline float term_of(const trial *self, int holder, size_t choice, size_t column)
{
    const shape *form = &self->shape;
    const size_t row = (size_t)self->places[self->rank * choices_of_rank(self) + choice];
    float value = value_of(self, form->input_type, RESULTS, holder, row * form->hidden + column);
    if (form->scales != 0) {
        const size_t scale = row * form->scales + column / (form->hidden / form->scales);
        value *= value_of(self, COVEY_FLOAT32, RESULT_SCALES, holder, scale);
    }
    return form->has_no_weights ? value : value * value_of(self, COVEY_FLOAT32, WEIGHTS, self->rank, choice);
}

/* `holders` has the rank of each of the token's choices, or -1. */
static inline float sum_of(const trial *self, const int *holders, size_t token, size_t column)
{
    const type_row *output = row_of(self->shape.output_type);
    float sum = 0;
    for (int holder = 0, partials = 0; holder < self->size; holder++) {
        float partial = 0;
        int terms = 0;
        for (size_t i = 0; i < self->shape.top_k; i++) {
            if (holders[i] == holder) {
                const volatile float term = term_of(self, holder, token * self->shape.top_k + i, column);
                partial = terms++ == 0 ? term : partial + term;
            }
        }
        if (terms != 0) {
            partial = (float)decode(output, encode(output, partial));
            sum = partials++ == 0 ? partial : sum + partial;
        }
    }
    return sum;
}

static inline void expect_combine(const trial *self)
{
    const shape *form = &self->shape;
    const type_row *output = row_of(form->output_type);
    for (size_t token = 0; token < self->routing.tokens; token++) {
        int holders[COVEY_MAX_TOP_K];
        for (size_t i = 0; i < form->top_k; i++) {
            const int expert = choice_of(self, self->rank, token * form->top_k + i);
            holders[i] = expert >= 0 ? expert / (int)form->local_experts : -1;
        }
        for (size_t column = 0; column < form->hidden; column++) {
            element_set(output, in_image(self, SUMS), token * form->hidden + column,
                        encode(output, sum_of(self, holders, token, column)));
        }
    }
}

static inline void expect_nan(const trial *self, int array, covey_type type, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        element_set(row_of(type), in_image(self, array), i, row_of(type)->nan);
    }
}

static inline void compare(const trial *self)
{
    static const char *const names[ARRAYS] = {"the tokens",
                                              "their scales",
                                              "the experts",
                                              "the weights",
                                              "rows",
                                              "counts",
                                              "the routed rows",
                                              "the routed scales",
                                              "the experts' results",
                                              "the results' scales",
                                              "the combined tokens"};
    CHECK_OK(covey_stream_synchronize(self->device, self->options.stream));
    CHECK_OK(covey_memory_copy(self->device, self->seen, self->memory, self->starts[ARRAYS], &self->options));
    if (memcmp(self->seen, self->image, self->starts[ARRAYS]) == 0) {
        return;
    }
    size_t at = 0;
    int array = 0;
    for (; self->seen[at] == self->image[at]; at++) {
        array += array + 1 < ARRAYS && at + 1 == self->starts[array + 1];
    }
    check_fail(__FILE__, __LINE__, "%s: byte %td of %s is %#x, not %#x; the communicator is %s", self->shape.name,
               (ptrdiff_t)(at - self->starts[array]), names[array], (unsigned char)self->seen[at],
               (unsigned char)self->image[at],
               covey_comm_check(self->comm) == COVEY_OK ? "well" : covey_error_message());
}

static inline void expect_both(const trial *self)
{
    expect_dispatch(self);
    expect_combine(self);
    compare(self);
}

static inline void try_shape(trial *self, const shape *wanted)
{
    lay_out(self, wanted, 0);
    CHECK_OK(dispatch(self));
    CHECK_OK(combine(self));
    expect_both(self);
}

static inline trial open_trial(covey_comm *comm, bool shares_a_gpu)
{
    trial self = {comm, covey_comm_rank(comm), covey_comm_size(comm), .options = COVEY_OPTIONS_INIT};
    self.device = check_gpu_open(shares_a_gpu ? 0 : self.rank);
    CHECK_OK(covey_stream_create(self.device, &self.options.stream));
    CHECK_OK(covey_memory_allocate(self.device, IMAGE_BYTES, (void **)&self.memory));
    self.image = malloc(IMAGE_BYTES);
    self.seen = malloc(IMAGE_BYTES);
    CHECK(self.image && self.seen);
    return self;
}

static inline void close_trial(trial *self)
{
    CHECK_OK(covey_memory_free(self->memory));
    covey_stream_free(self->device, self->options.stream);
    free(self->image);
    free(self->seen);
    free(self->places);
}

#endif
