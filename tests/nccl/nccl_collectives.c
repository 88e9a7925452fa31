/* Collectives and messages give the right data: in place or not, with a config or none, in groups and in graphs. */
#include "check_nccl.h"

enum { RANKS = 3, COUNT = 37, WHOLE = RANKS * COUNT, UNTOUCHED = -1 };
enum { ALL_REDUCE, REDUCE, REDUCE_SCATTER, BROADCAST, ALL_GATHER, ALL_TO_ALL, GATHER, SCATTER, VERBS };

typedef struct trial {
    const check_nccl *self;
    float *input, *output;
    int verb, root, turn;
    bool in_place;
    const ncclCollConfig_t *config;
} trial;

static float value(int rank, int position, int turn)
{
    return (float)(1000 * rank + position + 7 * turn);
}

static float sum(int position, int turn)
{
    return value(0, position, turn) + value(1, position, turn) + value(2, position, turn);
}

static float expected(const trial *test, int position)
{
    const int own = test->self->rank * COUNT;
    switch (test->verb) {
    case ALL_REDUCE:
    case REDUCE:
        return sum(position, test->turn);
    case REDUCE_SCATTER:
        return sum(own + position, test->turn);
    case BROADCAST:
        return value(test->root, position, test->turn);
    case ALL_TO_ALL:
        return value(position / COUNT, own + position % COUNT, test->turn);
    case SCATTER:
        return value(test->root, own + position, test->turn);
    default:
        return value(position / COUNT, position % COUNT, test->turn);
    }
}

#define CALL(name, ...)                                                                                          \
    (test->config ? name##Config(input, output, COUNT, ncclFloat, __VA_ARGS__, test->self->stream, test->config) \
                  : name(input, output, COUNT, ncclFloat, __VA_ARGS__, test->self->stream))

static ncclResult_t call(const trial *test, const float *input, float *output)
{
    ncclComm_t comm = test->self->comm;
    switch (test->verb) {
    case ALL_REDUCE:
        return CALL(ncclAllReduce, ncclSum, comm);
    case REDUCE:
        return CALL(ncclReduce, ncclSum, test->root, comm);
    case REDUCE_SCATTER:
        return CALL(ncclReduceScatter, ncclSum, comm);
    case BROADCAST:
        return CALL(ncclBroadcast, test->root, comm);
    case ALL_GATHER:
        return CALL(ncclAllGather, comm);
    case ALL_TO_ALL:
        return CALL(ncclAlltoAll, comm);
    case GATHER:
        return CALL(ncclGather, test->root, comm);
    default:
        return CALL(ncclScatter, test->root, comm);
    }
}

static void fill(const check_nccl *self, float *buffer, int count, int turn)
{
    float host[WHOLE];
    for (int position = 0; position < count; position++) {
        host[position] = turn == UNTOUCHED ? UNTOUCHED : value(self->rank, position, turn);
    }
    check_nccl_copy(self, buffer, host, count * sizeof *host);
}

static void check_holds(const check_nccl *self, const float *buffer, int rank, int turn)
{
    float host[COUNT];
    check_nccl_copy(self, host, buffer, sizeof host);
    for (int position = 0; position < COUNT; position++) {
        CHECK_EQUAL(host[position], value(rank, position, turn));
    }
}

/* With a config, a buffer that the rank does not use is NULL. Without, it must stay as it is. */
static void run(const trial *test)
{
    const check_nccl *self = test->self;
    const int verb = test->verb;
    const int inputs = verb == REDUCE_SCATTER || verb == ALL_TO_ALL || verb == SCATTER ? WHOLE : COUNT;
    const int outputs = verb == ALL_GATHER || verb == ALL_TO_ALL || verb == GATHER ? WHOLE : COUNT;
    float *input = test->in_place ? test->output + (inputs < outputs ? self->rank * COUNT : 0) : test->input;
    float *output = test->output + (test->in_place && outputs < inputs ? self->rank * COUNT : 0);
    const bool gives = self->rank == test->root || (verb != BROADCAST && verb != SCATTER);
    const bool gets = self->rank == test->root || (verb != REDUCE && verb != GATHER);
    fill(self, test->output, WHOLE, UNTOUCHED);
    fill(self, input, inputs, test->turn);
    float before[WHOLE], after[WHOLE];
    check_nccl_copy(self, before, test->output, sizeof before);

    CHECK_NCCL(call(test, gives || !test->config ? input : NULL, gets || !test->config ? output : NULL));

    check_nccl_copy(self, after, test->output, sizeof after);
    for (int index = 0; index < WHOLE; index++) {
        const int position = index - (int)(output - test->output);
        const float wanted = gets && position >= 0 && position < outputs ? expected(test, position) : before[index];
        CHECK_THAT(after[index] == wanted, "collective %d, turn %d: element %d is %g, not %g", verb, test->turn, index,
                   after[index], wanted);
    }
}

static void every_collective_gives_its_result(trial test)
{
    const ncclCollConfig_t config = NCCL_COLLCONFIG_INITIALIZER;
    for (test.turn = 0; test.turn < 4 * VERBS; test.turn++) {
        test.verb = test.turn / 4;
        test.root = test.turn % RANKS;
        test.in_place = test.turn & 1;
        test.config = test.turn & 2 ? &config : NULL;
        run(&test);
    }
    fill(test.self, test.output, COUNT, 1);
    CHECK_NCCL(ncclBcast(test.output, COUNT, ncclFloat, 2, test.self->comm, test.self->stream));
    check_holds(test.self, test.output, 2, 1);
}

static void one_rank_alone_may_make_empty_collectives(trial test)
{
    const check_nccl *self = test.self;
    if (self->rank == 1) {
        CHECK_NCCL(ncclAllReduce(NULL, NULL, 0, ncclFloat, ncclSum, self->comm, self->stream));
        CHECK_NCCL(ncclBroadcast(NULL, NULL, 0, ncclInt8, 0, self->comm, self->stream));
    }
    run(&test);
}

static void messages_keep_their_order(const check_nccl *self, float *input, float *output)
{
    const int next = (self->rank + 1) % RANKS, previous = (self->rank + RANKS - 1) % RANKS;
    for (int turn = 0; turn < 3; turn++) {
        fill(self, input + turn * COUNT, COUNT, turn);
    }
    CHECK_NCCL(ncclGroupStart());
    for (int turn = 0; turn < 3; turn++) {
        CHECK_NCCL(ncclRecv(output + turn * COUNT, COUNT, ncclFloat, turn == 1 ? self->rank : previous, self->comm,
                            self->stream));
        CHECK_NCCL(
            ncclSend(input + turn * COUNT, COUNT, ncclFloat, turn == 1 ? self->rank : next, self->comm, self->stream));
    }
    CHECK_NCCL(ncclSend(NULL, 0, ncclFloat, next, self->comm, self->stream));
    CHECK_NCCL(ncclRecv(NULL, 0, ncclFloat, previous, self->comm, self->stream));
    CHECK_NCCL(ncclGroupEnd());
    for (int turn = 0; turn < 3; turn++) {
        check_holds(self, output + turn * COUNT, turn == 1 ? self->rank : previous, turn);
    }

    if (self->rank == 0) {
        CHECK_NCCL(ncclSend(input, COUNT, ncclFloat, 1, self->comm, self->stream));
    } else if (self->rank == 1) {
        CHECK_NCCL(ncclRecv(output + COUNT, COUNT, ncclFloat, 0, self->comm, self->stream));
        check_holds(self, output + COUNT, 0, 0);
    }
}

static void a_captured_group_replays(const check_nccl *self, float *input, float *output)
{
    covey_graph *graph = NULL;
    CHECK_OK(covey_graph_begin(self->device, self->stream));
    CHECK_NCCL(ncclGroupStart());
    for (int root = 0; root < RANKS; root++) {
        CHECK_NCCL(ncclBroadcast(input, output + root * COUNT, COUNT, ncclFloat, root, self->comm, self->stream));
    }
    CHECK_NCCL(ncclGroupEnd());
    CHECK_OK(covey_graph_end(self->device, self->stream, &graph));
    for (int turn = 5; turn < 7; turn++) {
        fill(self, input, COUNT, turn);
        CHECK_OK(covey_graph_launch(graph, self->stream));
        for (int root = 0; root < RANKS; root++) {
            check_holds(self, output + root * COUNT, root, turn);
        }
    }
    covey_graph_free(graph);
}

static void on_each_rank(const check_nccl *self)
{
    const trial test = {self, check_nccl_allocate(WHOLE * sizeof(float)), check_nccl_allocate(WHOLE * sizeof(float)),
                        .verb = ALL_REDUCE};
    every_collective_gives_its_result(test);
    one_rank_alone_may_make_empty_collectives(test);
    messages_keep_their_order(self, test.input, test.output);
    a_captured_group_replays(self, test.input, test.output);
}

int main(void)
{
    check_timeout(240);
    check_gpu_select();
    check_nccl_comms(CHECK_PROCESSES, RANKS, on_each_rank);
}
