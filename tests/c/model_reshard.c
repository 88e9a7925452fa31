/* Resharding from C: its routes against plain indexing, and what only C can get wrong. */
#include "comm_check.h"
#include "covey_models.h"
#include "model/reshard_route.h"

static uint64_t draw(uint64_t *state, uint64_t bound)
{
    *state = *state * 6364136223846793005U + 1442695040888963407U;
    return (*state >> 33) % bound;
}

/* Where an element of `box` lies in `other`, or -1. */
static int64_t index_in(const covey_box *other, const covey_box *box, uint64_t index)
{
    uint64_t found = 0;
    uint64_t stride = 1;
    for (int dimension = box->dimensions - 1; dimension >= 0; dimension--) {
        const uint64_t position = box->starts[dimension] + index % box->extents[dimension] - other->starts[dimension];
        if (position >= other->extents[dimension]) {
            return -1;
        }
        index /= box->extents[dimension];
        found += position * stride;
        stride *= other->extents[dimension];
    }
    return (int64_t)found;
}

static void check_route(const covey_box *from, const covey_box *to, uint64_t *state)
{
    const uint64_t count = covey_box_count(to);
    uint32_t *input = calloc(covey_box_count(from), sizeof *input);
    uint32_t *output = calloc(count, sizeof *output);
    CHECK(input != NULL && output != NULL);
    for (uint64_t index = 0; index < covey_box_count(from); index++) {
        input[index] = (uint32_t)index + 1;
    }
    const uint64_t begin = draw(state, count);
    const uint64_t end = begin + draw(state, count - begin + 1);
    covey_route route = covey_route_between(from, to, sizeof *input);
    covey_route_clip(&route, begin * sizeof *output, end * sizeof *output);
    const uint64_t shares = 1 + draw(state, 4);
    for (uint64_t index = 0; index < shares; index++) {
        covey_route share = route;
        covey_route_divide(&share, index, shares);
        CHECK(share.bytes <= covey_route_longest_share(route.bytes, shares));
        covey_route_copy(&share, input, output);
    }
    for (uint64_t index = 0; index < count; index++) {
        CHECK_EQUAL(output[index], index >= begin && index < end ? index_in(from, to, index) + 1 : 0);
    }
    free(input);
    free(output);
}

static void a_route_copies_what_two_boxes_share_and_no_more(void)
{
    uint64_t state = 1;
    for (int trial = 0; trial < 400; trial++) {
        const int dimensions = trial % 6;
        covey_box boxes[2] = {{.dimensions = dimensions}, {.dimensions = dimensions}};
        for (int side = 0; side < 2; side++) {
            for (int dimension = 0; dimension < dimensions; dimension++) {
                boxes[side].starts[dimension] = draw(&state, 2);
                boxes[side].extents[dimension] = 1 + draw(&state, (uint64_t)(40 / dimensions));
            }
            if (dimensions > 1 && trial % 4 == 0) { /* a dimension that neither cuts */
                boxes[side].starts[1] = 0;
                boxes[side].extents[1] = 3;
            }
        }
        check_route(&boxes[0], &boxes[1], &state);
    }
}

enum { ROWS = 5, COLUMNS = 70 };

static const uint64_t shape[] = {ROWS, COLUMNS};
static const int32_t ranks[] = {0, 1, 2};
static const covey_mesh_axis by_rows = {2, 0, NULL};
static const covey_mesh_axis by_columns = {2, 1, (const uint64_t[]){30, 40}};
static const covey_sharding source = {sizeof source, ranks, &by_rows, 1};
static const covey_sharding target = {sizeof target, ranks + 1, &by_columns, 1};

static void refuse_mistakes(covey_comm *comm)
{
    static int32_t input[ROWS * COLUMNS];
    static int32_t output[ROWS * COLUMNS];
    const covey_sharding unsized = {0, ranks, &by_rows, 1};
    const covey_sharding no_axes = {sizeof no_axes, ranks, NULL, 1};
    const covey_sharding too_deep = {sizeof too_deep, ranks, &by_rows, COVEY_MAX_DIMENSIONS + 1};
    const covey_sharding wraps = {sizeof wraps, ranks, &(covey_mesh_axis){2, 0, (const uint64_t[]){UINT64_MAX, 6}}, 1};
    const struct {
        const covey_sharding *sharding;
        const char *words;
    } cases[] = {{NULL, "no mesh"},
                 {&unsized, "COVEY_SHARDING_INIT"},
                 {&no_axes, "no mesh"},
                 {&too_deep, "9 axes"},
                 {&wraps, "add up to"}};
    const covey_status refused = COVEY_ERROR_ARGUMENT;
    for (size_t index = 0; index < sizeof cases / sizeof *cases; index++) {
        CHECK_ERROR(covey_reshard(comm, input, output, shape, 2, COVEY_INT32, &source, cases[index].sharding, NULL),
                    refused, cases[index].words);
    }
    CHECK_ERROR(covey_reshard(comm, input, output, NULL, 2, COVEY_INT32, &source, &target, NULL), refused, "shape");
    CHECK_ERROR(covey_reshard(comm, input, output, shape, 1, COVEY_INT32, &source, &target, NULL), refused,
                "shards dimension 1");
    CHECK_ERROR(covey_reshard(comm, input, output, shape, 2, (covey_type)99, &source, &target, NULL), refused, "99");
    CHECK_ERROR(covey_reshard(comm, NULL, NULL, shape, 2, COVEY_INT32, &source, &target, NULL), refused, "NULL");
    CHECK_ERROR(covey_sharding_locate(&source, shape, 2, 0, NULL, NULL), refused, "room");
}

static void refuse_and_then_reshard(covey_comm *comm, void *context)
{
    (void)context;
    refuse_mistakes(comm);
    const int rank = covey_comm_rank(comm);
    int32_t input[ROWS * COLUMNS];
    int32_t output[ROWS * COLUMNS];
    uint64_t starts[2];
    uint64_t extents[2];
    CHECK_OK(covey_sharding_locate(&source, shape, 2, rank, starts, extents));
    CHECK_EQUAL(extents[0], rank == 2 ? 0 : 3 - rank);
    for (uint64_t index = 0; index < extents[0] * extents[1]; index++) {
        input[index] = (int32_t)(starts[0] * COLUMNS + index);
    }

    covey_request *request = NULL;
    covey_options options = COVEY_OPTIONS_INIT;
    options.request = &request;
    covey_sharding passing = target;
    CHECK_OK(covey_reshard(comm, rank == 2 ? NULL : input, rank == 0 ? NULL : output, shape, 2, COVEY_INT32, &source,
                           &passing, &options));
    memset(&passing, 0, sizeof passing); /* it has been read */
    CHECK_OK(covey_request_wait(request));
    covey_request_free(request);

    CHECK_OK(covey_sharding_locate(&target, shape, 2, rank, starts, extents));
    CHECK_EQUAL(extents[1], rank == 0 ? 0 : 20 + 10 * rank);
    for (uint64_t index = 0; index < extents[0] * extents[1]; index++) {
        CHECK_EQUAL(output[index], index / extents[1] * COLUMNS + starts[1] + index % extents[1]);
    }
}

static void a_refusal_leaves_the_communicator_usable(void)
{
    check_comms(CHECK_THREADS, 3, NULL, refuse_and_then_reshard, NULL);
}

int main(void)
{
    check_timeout(120);
    CHECK_RUN(a_route_copies_what_two_boxes_share_and_no_more);
    CHECK_RUN(a_refusal_leaves_the_communicator_usable);
    return 0;
}
