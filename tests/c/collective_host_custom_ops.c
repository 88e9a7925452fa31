/* Custom ops on every host path: order, whole elements, each map once and on its own rank, and failure. */
#include "collective_host_check.h"

#define ARENA (2 * MIB)

enum { MOST_RANKS = 5 };

typedef enum placement { PLAIN, WINDOWS, MIXED } placement;
typedef enum verb { ALL_REDUCE, REDUCE_SCATTER, UNEVEN, REDUCE, VERBS } verb;

/* Neither commutative nor associative. */
static uint32_t mix(uint32_t a, uint32_t b)
{
    return a * 31 + (b ^ (a >> 7));
}

static void mix_block(void *accumulated, const void *next, uint64_t count, covey_type type, void *context)
{
    (void)context;
    CHECK_EQUAL(type, COVEY_UINT32);
    for (uint64_t index = 0; index < count; index++) {
        ((uint32_t *)accumulated)[index] = mix(((uint32_t *)accumulated)[index], ((const uint32_t *)next)[index]);
    }
}

/* The maps take a salt that differs by rank, and count their visits to each element. */
static uint32_t before(uint16_t x, uint64_t i, uint32_t salt, uint8_t *reads)
{
    reads[i]++;
    return x * salt + (uint32_t)i;
}

static void after(void *output, const void *input, uint64_t first, uint64_t count, const void *const *arguments,
                  void *context)
{
    (void)context;
    uint8_t *writes = *(uint8_t *const *)arguments[2];
    for (uint64_t index = 0; index < count; index++) {
        writes[first + index]++;
        ((uint64_t *)output)[index] =
            (uint64_t)((const uint32_t *)input)[index] * *(const uint32_t *)arguments[0] + first + index;
    }
}

static uint32_t before_in_place(uint32_t x, uint64_t i, uint32_t salt, uint8_t *reads)
{
    return before((uint16_t)x, i, salt, reads);
}

static uint32_t after_in_place(uint32_t x, uint64_t i, uint32_t salt, const uint8_t *reads, uint8_t *writes)
{
    (void)reads;
    writes[i]++;
    return x * salt + (uint32_t)i;
}

typedef struct recipe {
    bool combines, maps_input, maps_output, in_place;
} recipe;

static const recipe recipes[] = {
    {true, false, false, false}, {true, false, false, true}, {false, true, false, false}, {false, false, true, false},
    {true, true, true, false},   {true, true, true, true},   {true, false, true, true},
};

static covey_op make_op(recipe how)
{
    covey_op_config config = COVEY_OP_CONFIG_INIT;
    config.element_type = COVEY_UINT32;
    config.parameters = "unsigned salt, uint8_t *reads, unsigned char *writes";
    if (how.combines && how.in_place) {
        config.scalar_combine = (covey_host_scalar)mix;
    } else if (how.combines) {
        config.host_combine = mix_block;
    }
    if (how.maps_input) {
        config.scalar_prologue = how.in_place ? (covey_host_scalar)before_in_place : (covey_host_scalar)before;
        config.input_type = how.in_place ? COVEY_UINT32 : COVEY_UINT16;
    }
    if (how.maps_output && how.in_place) {
        config.scalar_epilogue = (covey_host_scalar)after_in_place;
    } else if (how.maps_output) {
        config.host_epilogue = after;
        config.output_type = COVEY_UINT64;
    }
    covey_op op;
    CHECK_OK(covey_op_create(&config, &op));
    return op;
}

static uint32_t salt_of(int rank, int round)
{
    return 2 * (uint32_t)(rank + round) + 3;
}

static uint64_t expected_at(recipe how, int rank, int size, size_t start, size_t index, int round)
{
    uint32_t result = 0;
    for (int source = 0; source < size; source++) {
        uint32_t term = word_at(source, start + index, round);
        term = how.maps_input ? (uint16_t)term * salt_of(source, round) + (uint32_t)(start + index) : term;
        result = source == 0 ? term : how.combines ? mix(result, term) : result + term;
    }
    const uint64_t mapped = (uint64_t)result * salt_of(rank, round) + index;
    return !how.maps_output ? result : how.in_place ? (uint32_t)mapped : mapped;
}

static covey_status call(covey_comm *comm, verb which, const void *input, void *output, const uint64_t *counts,
                         covey_op op, const covey_options *options)
{
    switch (which) {
    case ALL_REDUCE:
        return covey_all_reduce(comm, input, output, counts[0], COVEY_UINT32, op, options);
    case REDUCE_SCATTER:
        return covey_reduce_scatter(comm, input, output, counts[0], COVEY_UINT32, op, options);
    case UNEVEN:
        return covey_reduce_scatter_uneven(comm, input, output, counts, COVEY_UINT32, op, options);
    default:
        return covey_reduce(comm, input, output, counts[0], COVEY_UINT32, op, covey_comm_size(comm) / 2, options);
    }
}

/* By turns plain, as a request, and in a group. The op and the arguments are gone before the last two have run. */
static void run_call(covey_comm *comm, recipe how, verb which, const void *input, void *output, const uint64_t *counts,
                     uint8_t *reads, uint8_t *writes, int round)
{
    const covey_op op = make_op(how);
    int64_t salt = salt_of(covey_comm_rank(comm), round);
    const covey_argument arguments[] = {{COVEY_ARGUMENT_SCALAR, COVEY_INT64, &salt, 0},
                                        {COVEY_ARGUMENT_ARRAY, COVEY_UINT8, reads, 0},
                                        {COVEY_ARGUMENT_ARRAY, COVEY_TYPE_NONE, writes, 0}};
    covey_request *request = NULL;
    covey_options options = with_request(round % 3 == 1 ? &request : NULL);
    options.arguments = arguments;
    options.argument_count = COUNT_OF(arguments);
    if (round % 3 == 2) {
        CHECK_OK(covey_group_begin());
        CHECK_OK(covey_barrier(comm, NULL));
    }
    CHECK_OK(call(comm, which, input, output, counts, op, &options));
    salt = 0;
    CHECK_OK(covey_op_free(op));
    if (round % 3 == 2) {
        CHECK_OK(covey_group_end(NULL));
    } else if (request != NULL) {
        finish_request(request);
    }
}

static void try_call(covey_comm *comm, char *arena, recipe how, verb which, size_t count, int round)
{
    const int rank = covey_comm_rank(comm);
    const int size = covey_comm_size(comm);
    const bool scatters = which == REDUCE_SCATTER || which == UNEVEN;
    uint64_t counts[MOST_RANKS] = {0};
    size_t total = 0;
    size_t start = 0;
    for (int peer = 0; peer < (scatters ? size : 1); peer++) {
        counts[peer] = which == UNEVEN ? count * (size_t)((peer + round) % 3) / 4 : scatters ? count / 2 : count;
        start = peer == rank ? total : start;
        total += counts[peer];
    }
    const size_t mine = scatters ? counts[rank] : which == REDUCE && rank != size / 2 ? 0 : count;
    const size_t from = how.maps_input && !how.in_place ? 2 : 4;
    const size_t to = how.maps_output && !how.in_place ? 8 : 4;
    char *input = arena + from * (size_t)(round % 5);
    char *output = how.in_place ? input + start * from : arena + ARENA - mine * to;
    for (size_t index = 0; index < total; index++) {
        const uint32_t word = word_at(rank, index, round);
        memcpy(input + index * from, &word, from);
    }
    uint8_t *reads = calloc(total + 1, 1);
    uint8_t *writes = calloc(mine + 1, 1);
    CHECK(reads != NULL && writes != NULL);
    run_call(comm, how, which, input, output, counts, reads, writes, round);
    for (size_t index = 0; index < mine; index++) {
        const uint64_t expected = expected_at(how, rank, size, start, index, round);
        CHECK_THAT(memcmp(output + index * to, &expected, to) == 0 && writes[index] == how.maps_output,
                   "result %zu of %zu, verb %d, round %d, by %s", index, mine, which, round,
                   covey_comm_last_algorithm(comm));
    }
    for (size_t index = 0; index < total; index++) {
        const uint32_t word = word_at(rank, index, round);
        const bool is_replaced = how.in_place && index >= start && index < start + mine;
        CHECK_THAT(reads[index] == how.maps_input && (is_replaced || memcmp(input + index * from, &word, from) == 0),
                   "input %zu of %zu, verb %d, round %d", index, total, which, round);
    }
    free(reads);
    free(writes);
}

static void try_everything(covey_comm *comm, void *context)
{
    const placement where = *(const placement *)context;
    covey_window *window = NULL;
    CHECK_OK(covey_window_allocate(comm, ARENA, COVEY_DEVICE_HOST, &window));
    char *plain = map_guarded(ARENA);
    char *arena =
        where == WINDOWS || (where == MIXED && covey_comm_rank(comm) != 1) ? covey_window_local(window) : plain;
    static const size_t counts[] = {0, 3, 700, 4501, 70001};
    int round = 0;
    for (size_t sized = 0; sized < COUNT_OF(counts); sized++) {
        /* The largest count is slow, so ranks of odd and even number share the recipes out. */
        const size_t stride = sized + 1 == COUNT_OF(counts) ? 2 : 1;
        for (size_t made = (size_t)covey_comm_size(comm) % stride; made < COUNT_OF(recipes); made += stride) {
            const recipe how = recipes[made];
            for (int which = 0; which < (how.maps_input || how.maps_output ? REDUCE : VERBS); which++) {
                round += 1 + (which == 0 && made % 2 == 0);
                try_call(comm, arena, how, (verb)which, counts[sized], round);
            }
        }
    }
    unmap_guarded(plain, ARENA);
}

static void every_path_keeps_the_order_and_maps_each_element_once(void)
{
    check_comms(CHECK_THREADS, 1, NULL, try_everything, &(placement){PLAIN});
    check_comms(CHECK_PROCESSES, 2, NULL, try_everything, &(placement){PLAIN});
    check_comms(CHECK_PROCESSES, 3, NULL, try_everything, &(placement){MIXED});
    check_comms(CHECK_THREADS, 3, NULL, try_everything, &(placement){WINDOWS});
}

static float add(float a, float b)
{
    return a + b;
}

/* 256 + 1 + 1 is 258 in float32 and in bfloat16, but 256 if each step is rounded. */
static void rounds_once(covey_comm *comm, void *context)
{
    const covey_op op = *(const covey_op *)context;
    for (int round = 0; round < 2; round++) {
        uint16_t value = covey_comm_rank(comm) == 0 ? 0x4380 : 0x3f80;
        CHECK_OK(covey_all_reduce(comm, &value, &value, 1, COVEY_BFLOAT16, op, NULL));
        CHECK_EQUAL(value, 0x4381);
    }
}

static void narrow_floats_are_rounded_once(void)
{
    covey_op_config config = COVEY_OP_CONFIG_INIT;
    config.scalar_combine = (covey_host_scalar)add;
    config.element_type = COVEY_FLOAT32;
    covey_op op;
    CHECK_OK(covey_op_create(&config, &op));
    on_processes_and_threads(3, rounds_once, &op);
    CHECK_OK(covey_op_free(op));
}

typedef struct pair {
    int64_t value, owner; /* negative ones are NaNs, if taken for doubles */
} pair;

static void keep_least(void *accumulated, const void *next, uint64_t count, covey_type type, void *context)
{
    (void)context;
    CHECK_EQUAL(type, COVEY_COMPLEX128);
    for (uint64_t index = 0; index < count; index++) {
        pair *kept = (pair *)accumulated + index;
        *kept = ((const pair *)next)[index].value < kept->value ? ((const pair *)next)[index] : *kept;
    }
}

static void reduces_pairs(covey_comm *comm, void *context)
{
    (void)context;
    covey_op_config config = COVEY_OP_CONFIG_INIT;
    config.host_combine = keep_least;
    covey_op op;
    CHECK_OK(covey_op_create(&config, &op));
    const int rank = covey_comm_rank(comm);
    for (int64_t count = 1; count < 40000; count = 13 * count + 2) {
        pair *pairs = malloc((size_t)count * sizeof *pairs);
        CHECK(pairs != NULL);
        for (int64_t index = 0; index < count; index++) {
            pairs[index] = (pair){-1 - index - (index % 3 == rank), -1 - rank};
        }
        CHECK_OK(covey_all_reduce(comm, pairs, pairs, (uint64_t)count, COVEY_COMPLEX128, op, NULL));
        for (int64_t index = 0; index < count; index++) {
            CHECK(pairs[index].value == -2 - index && pairs[index].owner == -1 - index % 3);
        }
        free(pairs);
    }
    CHECK_OK(covey_op_free(op));
}

static void structs_stay_whole_and_keep_their_bits(void)
{
    on_processes_and_threads(3, reduces_pairs, NULL);
}

static uint32_t fail_on_seven(uint32_t x)
{
    if (x == 7) {
        covey_op_fail("100% unlucky");
    }
    return x;
}

static uint32_t fail_to_combine(uint32_t a, uint32_t b)
{
    return a + fail_on_seven(b);
}

typedef struct mishap {
    const char *stage;
    size_t count;
    bool is_request;
} mishap;

/* Every rank needs the result that fails. */
static void fails(covey_comm *comm, void *context)
{
    const mishap *planned = context;
    covey_op_config config = COVEY_OP_CONFIG_INIT;
    config.name = "fragile";
    config.element_type = COVEY_UINT32;
    config.scalar_combine = planned->stage[0] == 'c' ? (covey_host_scalar)fail_to_combine : NULL;
    config.scalar_prologue = planned->stage[0] == 'p' ? (covey_host_scalar)fail_on_seven : NULL;
    config.scalar_epilogue = planned->stage[0] == 'e' ? (covey_host_scalar)fail_on_seven : NULL;
    covey_op op;
    CHECK_OK(covey_op_create(&config, &op));
    uint32_t *words = calloc(planned->count, sizeof *words);
    CHECK(words != NULL);
    words[planned->count - 1] = covey_comm_rank(comm) == 1 ? 7 : 0;
    covey_request *request = NULL;
    const covey_options options = with_request(planned->is_request ? &request : NULL);
    covey_status status = covey_all_reduce(comm, words, words, planned->count, COVEY_UINT32, op, &options);
    if (request != NULL) {
        status = covey_request_wait(request);
        covey_request_free(request);
    }
    CHECK_ERROR(status, COVEY_ERROR_ABORTED, "of the op fragile failed on rank");
    CHECK_CONTAINS(covey_error_message(), planned->stage);
    CHECK_CONTAINS(covey_error_message(), "100% unlucky");
    if (planned->stage[0] == 'p') {
        check_blamed(1U << 1);
    }
    CHECK_STATUS(covey_barrier(comm, NULL), COVEY_ERROR_ABORTED);
    free(words);
    CHECK_OK(covey_op_free(op));
}

static void a_function_that_fails_fails_every_rank(void)
{
    static const char *const stages[] = {"combine", "prologue", "epilogue"};
    covey_op_fail("outside a function, this does nothing");
    for (size_t index = 0; index < 2 * COUNT_OF(stages); index++) {
        mishap planned = {stages[index / 2], index % 2 == 0 ? 2 : 100000, index % 3 == 2};
        on_processes_and_threads(2, fails, &planned);
    }
}

static void disagrees(covey_comm *comm, void *context)
{
    const bool is_other_custom = *(const bool *)context;
    const bool is_odd = covey_comm_rank(comm) == 2;
    covey_op_config config = COVEY_OP_CONFIG_INIT;
    config.host_combine = mix_block;
    covey_op usual;
    covey_op other;
    CHECK_OK(covey_op_create(&config, &usual));
    config.name = "other";
    CHECK_OK(covey_op_create(&config, &other));
    uint32_t word = 1;
    CHECK_OK(covey_all_reduce(comm, &word, &word, 1, COVEY_UINT32, usual, NULL));
    const covey_op op = !is_odd ? usual : is_other_custom ? other : COVEY_SUM;
    CHECK_ERROR(covey_all_reduce(comm, &word, &word, 1, COVEY_UINT32, op, NULL), COVEY_ERROR_MISMATCH,
                is_other_custom ? "all ranks must pass the same custom op"
                                : "a custom op, rank 2 passed 1 uint32 and op sum");
    check_blamed(1U << 2);
    CHECK_OK(covey_op_free(usual));
    CHECK_OK(covey_op_free(other));
}

static void ranks_with_different_ops_are_told_so(void)
{
    check_comms(CHECK_PROCESSES, 3, NULL, disagrees, &(bool){true});
    check_comms(CHECK_THREADS, 3, NULL, disagrees, &(bool){false});
}

int main(void)
{
    check_timeout(120);
    CHECK_RUN(every_path_keeps_the_order_and_maps_each_element_once);
    CHECK_RUN(narrow_floats_are_rounded_once);
    CHECK_RUN(structs_stay_whole_and_keep_their_bits);
    CHECK_RUN(a_function_that_fails_fails_every_rank);
    CHECK_RUN(ranks_with_different_ops_are_told_so);
}
