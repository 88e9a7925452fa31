/* Each of NCCL's types and ops is the right one of the core's, and pre-multiplied sums follow NCCL's rules. */
#include "check_nccl.h"

enum { COUNT = 3, SLOT = 32, MANY = 100 };

static const struct {
    int bytes, exponent_bits;
    bool is_unsigned;
} types[ncclNumTypes] = {
    [ncclInt8] = {1, 0, false},     [ncclUint8] = {1, 0, true},       [ncclInt32] = {4, 0, false},
    [ncclUint32] = {4, 0, true},    [ncclInt64] = {8, 0, false},      [ncclUint64] = {8, 0, true},
    [ncclFloat16] = {2, 5, false},  [ncclFloat32] = {4, 8, false},    [ncclFloat64] = {8, 11, false},
    [ncclBfloat16] = {2, 8, false}, [ncclFloat8e4m3] = {1, 4, false}, [ncclFloat8e5m2] = {1, 5, false},
};

/* Of a small integer that is not 0. */
static uint64_t bits_of(int number, int type)
{
    const int width = 8 * types[type].bytes, exponent_bits = types[type].exponent_bits;
    if (exponent_bits == 0) {
        return (uint64_t)number & UINT64_MAX >> (64 - width);
    }
    const int fraction_bits = width - 1 - exponent_bits, power = 31 - __builtin_clz((unsigned)abs(number));
    const uint64_t fraction = (uint64_t)(abs(number) - (1 << power)) << fraction_bits >> power;
    const uint64_t exponent = (uint64_t)(power + (1 << (exponent_bits - 1)) - 1);
    return (uint64_t)(number < 0) << (width - 1) | exponent << fraction_bits | fraction;
}

static int combine(int a, int b, int type, int op)
{
    const bool is_less = types[type].is_unsigned ? (unsigned)a < (unsigned)b : a < b;
    const int results[] = {[ncclSum] = a + b,
                           [ncclProd] = a * b,
                           [ncclMax] = is_less ? b : a,
                           [ncclMin] = is_less ? a : b,
                           [ncclAvg] = (a + b) / 2};
    return results[op];
}

/* A group of several ops runs in the general kernel, so the simulator compiles no other. */
static void every_type_takes_every_op(const check_nccl *self)
{
    static const int numbers[2][COUNT] = {{2, -2, 4}, {4, 4, -2}};
    char *buffer = check_nccl_allocate(ncclNumOps * SLOT);
    for (int type = 0; type < ncclNumTypes; type++) {
        const size_t bytes = types[type].bytes;
        const int ops = types[type].exponent_bits ? ncclNumOps : ncclAvg; /* an average of integers has its own test */
        char host[ncclNumOps][SLOT] = {0};
        for (int index = 0; index < ops * COUNT; index++) {
            memcpy(host[index / COUNT] + index % COUNT * bytes,
                   &(uint64_t){bits_of(numbers[self->rank][index % COUNT], type)}, bytes);
        }
        check_nccl_copy(self, buffer, host, sizeof host);
        CHECK_NCCL(ncclGroupStart());
        for (int op = 0; op < ops; op++) {
            CHECK_NCCL(
                ncclAllReduce(buffer + op * SLOT, buffer + op * SLOT, COUNT, type, op, self->comm, self->stream));
        }
        CHECK_NCCL(ncclGroupEnd());
        check_nccl_copy(self, host, buffer, sizeof host);
        for (int index = 0; index < ops * COUNT; index++) {
            const int op = index / COUNT, position = index % COUNT;
            uint64_t bits = 0;
            memcpy(&bits, host[op] + position * bytes, bytes);
            CHECK_THAT(bits == bits_of(combine(numbers[0][position], numbers[1][position], type, op), type),
                       "type %d, op %d: element %d is 0x%llx", type, op, position, (unsigned long long)bits);
        }
    }
}

static ncclRedOp_t create(const check_nccl *self, void *scalar, ncclScalarResidence_t residence)
{
    ncclRedOp_t op = ncclSum;
    CHECK_NCCL(ncclRedOpCreatePreMulSum(&op, scalar, ncclFloat, residence, self->comm));
    CHECK(op >= ncclNumOps);
    return op;
}

/* The ranks' inputs are (1, 2, 3) and ten times that. */
static void check_weights(const check_nccl *self, const float *output, int first, int second)
{
    float host[COUNT];
    check_nccl_copy(self, host, output, sizeof host);
    for (int position = 0; position < COUNT; position++) {
        CHECK_EQUAL(host[position], (position + 1) * (first + 10 * second));
    }
}

static ncclResult_t reduce(const check_nccl *self, float *buffer, int slot, ncclRedOp_t op)
{
    return ncclAllReduce(buffer, buffer + slot * COUNT, COUNT, ncclFloat, op, self->comm, self->stream);
}

static void an_op_may_be_destroyed_before_its_group_ends(const check_nccl *self, float *buffer)
{
    CHECK_NCCL(ncclGroupStart());
    for (int slot = 1; slot <= 2; slot++) {
        float scalar = (float)(slot + 3 * self->rank);
        const ncclRedOp_t op = create(self, &scalar, ncclScalarHostImmediate);
        scalar = 0;
        CHECK_NCCL(reduce(self, buffer, slot, op));
        CHECK_NCCL(ncclRedOpDestroy(op, self->comm));
    }
    CHECK_NCCL(ncclGroupEnd());
    check_weights(self, buffer + COUNT, 1, 4);
    check_weights(self, buffer + 2 * COUNT, 2, 5);
}

static void a_device_scalar_is_read_when_the_call_runs(const check_nccl *self, float *buffer, float *scalar)
{
    const ncclRedOp_t op = create(self, scalar, ncclScalarDevice);
    covey_graph *graph = NULL;
    CHECK_OK(covey_graph_begin(self->device, self->stream));
    CHECK_NCCL(reduce(self, buffer, 1, op));
    CHECK_OK(covey_graph_end(self->device, self->stream, &graph));
    CHECK_NCCL(ncclRedOpDestroy(op, self->comm));
    for (int turn = 6; turn < 8; turn++) {
        check_nccl_copy(self, scalar, &(float){(float)(turn + self->rank)}, sizeof(float));
        CHECK_OK(covey_graph_launch(graph, self->stream));
        check_weights(self, buffer + COUNT, turn, turn + 1);
    }
    covey_graph_free(graph);
}

/* Most are left for the communicator to free. */
static void many_ops_stay_apart(const check_nccl *self, float *buffer)
{
    ncclRedOp_t ops[MANY];
    for (int index = 0; index < MANY; index++) {
        ops[index] = create(self, &(float){(float)index}, ncclScalarHostImmediate);
    }
    CHECK_NCCL(ncclRedOpDestroy(ops[33], self->comm));
    ops[33] = create(self, &(float){33}, ncclScalarHostImmediate);
    for (int index = 0; index < MANY; index += 33) {
        CHECK_NCCL(reduce(self, buffer, 1, ops[index]));
        check_weights(self, buffer + COUNT, index, index);
    }
}

static void wrong_ops_are_refused(const check_nccl *self, float *buffer)
{
    float scalar = 2;
    ncclRedOp_t op = create(self, &scalar, ncclScalarHostImmediate), other = ncclSum;
    CHECK_NCCL_ERROR(ncclAllReduce(buffer, buffer, 1, ncclInt32, op, self->comm, self->stream), ncclInvalidArgument,
                     "created for float32, and the call has int32");

    ncclUniqueId id;
    check_nccl alone = *self;
    CHECK_NCCL(ncclGetUniqueId(&id));
    CHECK_NCCL(ncclCommInitRank(&alone.comm, 1, id, 0));
    CHECK_NCCL_ERROR(reduce(&alone, buffer, 1, op), ncclInvalidArgument, "no op of this communicator");
    other = create(&alone, &scalar, ncclScalarHostImmediate);
    CHECK_EQUAL(reduce(self, buffer, 1, other), ncclInvalidArgument);
    CHECK_EQUAL(ncclRedOpDestroy(op, alone.comm), ncclInvalidArgument);
    CHECK_NCCL(reduce(&alone, buffer, 1, other));
    check_weights(self, buffer + COUNT, self->rank ? 0 : 2, self->rank ? 2 : 0);
    CHECK_NCCL(ncclCommDestroy(alone.comm));

    CHECK_NCCL_ERROR(ncclRedOpDestroy(op, NULL), ncclInvalidArgument, "comm is NULL");
    CHECK_NCCL(ncclRedOpDestroy(op, self->comm));
    CHECK_EQUAL(ncclRedOpDestroy(op, self->comm), ncclInvalidArgument);
    CHECK_EQUAL(reduce(self, buffer, 1, op), ncclInvalidArgument);
    CHECK_NCCL_ERROR(ncclRedOpDestroy(ncclAvg, self->comm), ncclInvalidArgument, "built-in");
    CHECK_EQUAL(ncclRedOpDestroy((ncclRedOp_t)-1, self->comm), ncclInvalidArgument);
    CHECK_EQUAL(ncclRedOpCreatePreMulSum(NULL, &scalar, ncclFloat, ncclScalarDevice, self->comm), ncclInvalidArgument);
    CHECK_EQUAL(ncclRedOpCreatePreMulSum(&op, NULL, ncclFloat, ncclScalarDevice, self->comm), ncclInvalidArgument);
    CHECK_EQUAL(ncclRedOpCreatePreMulSum(&op, &scalar, ncclNumTypes, ncclScalarDevice, self->comm),
                ncclInvalidArgument);
    CHECK_EQUAL(ncclRedOpCreatePreMulSum(&op, &scalar, ncclFloat, 2, self->comm), ncclInvalidArgument);
    CHECK_EQUAL(ncclRedOpCreatePreMulSum(&op, &scalar, ncclFloat, ncclScalarDevice, NULL), ncclInvalidArgument);
}

static void on_each_rank(const check_nccl *self)
{
    every_type_takes_every_op(self);

    const float scale = self->rank ? 10 : 1;
    float *buffer = check_nccl_allocate(3 * COUNT * sizeof(float));
    check_nccl_copy(self, buffer, (float[]){scale, 2 * scale, 3 * scale}, COUNT * sizeof(float));
    an_op_may_be_destroyed_before_its_group_ends(self, buffer);
    a_device_scalar_is_read_when_the_call_runs(self, buffer, check_nccl_allocate(sizeof(float)));
    void *pinned = NULL;
    CHECK_CUDA(user_cuda.cuMemAllocHost(&pinned, sizeof(float)));
    a_device_scalar_is_read_when_the_call_runs(self, buffer, memset(pinned, 0, sizeof(float)));
    wrong_ops_are_refused(self, buffer);
    many_ops_stay_apart(self, buffer);
}

int main(void)
{
    check_timeout(240);
    check_gpu_select();
    check_nccl_comms(CHECK_PROCESSES, 2, on_each_rank);
}
