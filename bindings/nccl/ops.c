#include "ops.h"

#include <stdlib.h>
#include <string.h>

#include "types.h"

enum { FIRST_CAPACITY = 4, MOST_OPS = 1 << 28, VALUES_APART = 1 << 16, TABLES_APART = 1 << 14, IN_USE = -1 };

typedef struct created_op {
    int next_free; /* an index, or IN_USE */
    covey_type type;
    const void *gpu_scalar; /* or NULL */
    uint64_t host_scalar;
} created_op;

/* One allocation. Communicators number their ops from different starts, so that each refuses the others'. */
struct nccl_ops {
    unsigned start;
    int capacity, first_free;
    created_op ops[];
};

static ncclResult_t grow(ncclComm_t comm)
{
    static atomic_uint tables;
    const int before = comm->ops ? comm->ops->capacity : 0;
    const int capacity = before ? 2 * before : FIRST_CAPACITY;
    struct nccl_ops *table =
        capacity <= MOST_OPS ? realloc(comm->ops, sizeof *table + (size_t)capacity * sizeof(created_op)) : NULL;
    if (!table) {
        nccl_fail_memory("ncclRedOpCreatePreMulSum");
        return ncclSystemError;
    }
    if (before == 0) {
        table->start = ncclNumOps + (1 + tables++ % TABLES_APART) * VALUES_APART;
    }
    for (int index = before; index < capacity; index++) {
        table->ops[index].next_free = index + 1;
    }
    table->capacity = capacity;
    table->first_free = before;
    comm->ops = table;
    return ncclSuccess;
}

static created_op *find(ncclComm_t comm, ncclRedOp_t op, const char *function)
{
    struct nccl_ops *table = comm->ops;
    const unsigned index = table ? (unsigned)op - table->start : 0;
    if (table && index < (unsigned)table->capacity && table->ops[index].next_free == IN_USE) {
        return &table->ops[index];
    }
    nccl_fail(ncclInvalidArgument,
              "%s: %d is no op of this communicator; one from ncclRedOpCreatePreMulSum serves only the communicator "
              "that it was created for, until it is destroyed",
              function, (int)op);
    return NULL;
}

ncclResult_t nccl_op_apply_created(nccl_call *call, ncclRedOp_t op)
{
    const created_op *found = find(call->comm, op, call->function);
    if (!found) {
        return ncclInvalidArgument;
    }
    if (found->type != call->type && call->count > 0) {
        return nccl_fail(ncclInvalidArgument,
                         "%s: the op was created for %s, and the call has %s; create one for each type", call->function,
                         covey_type_name(found->type), covey_type_name(call->type));
    }
    call->op = COVEY_PREMUL_SUM;
    call->options.scalar = found->gpu_scalar;
    call->options.flags |= found->gpu_scalar ? COVEY_CALL_LATE_SCALAR : 0;
    call->has_host_scalar = !found->gpu_scalar;
    call->host_scalar = found->host_scalar;
    return ncclSuccess;
}

ncclResult_t ncclRedOpCreatePreMulSum(ncclRedOp_t *op, void *scalar, ncclDataType_t type,
                                      ncclScalarResidence_t residence, ncclComm_t comm)
{
    created_op made = {.next_free = IN_USE};
    NCCL_TRY(nccl_comm_check_ready(comm, __func__));
    NCCL_TRY(nccl_check_pointer(op, __func__, "op"));
    NCCL_TRY(nccl_check_pointer(scalar, __func__, "scalar"));
    NCCL_TRY(nccl_type_convert(type, __func__, &made.type));
    if (residence == ncclScalarHostImmediate) {
        memcpy(&made.host_scalar, scalar, covey_type_size(made.type));
    } else if (residence == ncclScalarDevice) {
        made.gpu_scalar = scalar;
    } else {
        return nccl_fail(ncclInvalidArgument, "%s: residence is %d; pass ncclScalarDevice or ncclScalarHostImmediate",
                         __func__, (int)residence);
    }
    if (!comm->ops || comm->ops->first_free == comm->ops->capacity) {
        NCCL_TRY(grow(comm));
    }
    struct nccl_ops *table = comm->ops;
    const int index = table->first_free;
    table->first_free = table->ops[index].next_free;
    table->ops[index] = made;
    *op = (ncclRedOp_t)(table->start + (unsigned)index);
    return ncclSuccess;
}
NCCL_EXPORT(ncclRedOpCreatePreMulSum);

ncclResult_t ncclRedOpDestroy(ncclRedOp_t op, ncclComm_t comm)
{
    if ((unsigned)op < ncclNumOps) {
        return nccl_fail(ncclInvalidArgument, "%s: %d is a built-in op, which needs no destroying", __func__, (int)op);
    }
    NCCL_TRY(nccl_comm_check(comm, __func__));
    created_op *found = find(comm, op, __func__);
    if (!found) {
        return ncclInvalidArgument;
    }
    found->next_free = comm->ops->first_free;
    comm->ops->first_free = (int)(found - comm->ops->ops);
    return ncclSuccess;
}
NCCL_EXPORT(ncclRedOpDestroy);
