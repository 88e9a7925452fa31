#include "collective/operation.h"

#include <stdlib.h>
#include <string.h>

#include "comm/call.h"

static covey_signature signature_of(const covey_operation *operation, int size)
{
    covey_signature signature = {
        .count = operation->count,
        .root = (unsigned short)operation->root,
        .verb = (unsigned char)operation->verb,
        .type = (unsigned char)operation->type,
        .op = (unsigned char)operation->op,
        .flags = (unsigned char)((operation->on_gpu ? COVEY_SIGNATURE_GPU : 0) |
                                 (operation->on_gpu && operation->copy_engine ? COVEY_SIGNATURE_COPY_ENGINE : 0) |
                                 (operation->counts != NULL ? COVEY_SIGNATURE_UNEVEN : 0)),
    };
    if (covey_operation_is_typeless(operation)) {
        signature.count *= covey_type_size(operation->type);
        signature.type = COVEY_UINT8;
    }
    if (operation->custom != NULL) {
        signature.op = COVEY_SIGNATURE_CUSTOM_OP;
        signature.rest = covey_custom_op_hash(operation->custom);
    }
    signature.rest ^= operation->outer;
    if (operation->advice != 0) {
        signature.flags |= COVEY_SIGNATURE_TUNED;
        signature.rest = covey_hash_add(signature.rest, operation->advice);
    }
    /* The counts of an all-to-all differ by rank, so the engines compare them pair by pair. */
    if (operation->counts == NULL || operation->verb == COVEY_VERB_ALL_TO_ALL) {
        return signature;
    }
    for (int rank = 0; rank < size; rank++) {
        signature.count += operation->counts[rank];
        signature.rest = covey_hash_add(signature.rest, operation->counts[rank]);
    }
    return signature;
}

covey_signature covey_operation_signature(const covey_operation *operations, int count, int size)
{
    covey_signature signature = signature_of(&operations[0], size);
    if (operations->whole.verb != 0 && operations->outer == 0) { /* a step, which runs alone */
        const uint64_t checksum = covey_signature_hash(&signature) << 32;
        signature = operations->whole;
        signature.rest ^= checksum;
    }
    for (int index = 1; index < count; index++) {
        const covey_signature next = signature_of(&operations[index], size);
        covey_signature_fuse(&signature, &next);
    }
    return signature;
}

covey_operation covey_operation_of_exchange(const void *mine, size_t bytes, void *all, int size, uint64_t timeout)
{
    return (covey_operation){
        .verb = COVEY_VERB_ALL_GATHER,
        .type = COVEY_UINT8,
        .input = mine,
        .output = all,
        .input_bytes = bytes,
        .output_bytes = bytes * (size_t)size,
        .count = bytes,
        .timeout = timeout,
    };
}

static const uint64_t *copy_counts(const uint64_t *counts, int size, uint64_t **space)
{
    if (counts == NULL) {
        return NULL;
    }
    const uint64_t *copy = memcpy(*space, counts, (size_t)size * sizeof *counts);
    *space += size;
    return copy;
}

covey_operation *covey_operation_copy(const covey_operation *operations, int count, int size)
{
    size_t arrays = 0;
    size_t values = 0;
    for (int index = 0; index < count; index++) {
        arrays += (size_t)(operations[index].counts != NULL) + (size_t)(operations[index].recv_counts != NULL);
        values += operations[index].arguments != NULL;
    }
    const size_t bytes = (size_t)count * sizeof *operations + arrays * (size_t)size * sizeof(uint64_t) +
                         values * sizeof(covey_parameter_values);
    covey_operation *copy = malloc(bytes > 0 ? bytes : 1);
    if (copy == NULL) {
        return NULL;
    }
    covey_parameter_values *arguments = (covey_parameter_values *)(copy + count);
    uint64_t *space = (uint64_t *)(arguments + values);
    for (int index = 0; index < count; index++) {
        copy[index] = operations[index];
        copy[index].counts = copy_counts(operations[index].counts, size, &space);
        copy[index].recv_counts = copy_counts(operations[index].recv_counts, size, &space);
        if (operations[index].arguments != NULL) {
            *arguments = *operations[index].arguments;
            copy[index].arguments = arguments++;
        }
        covey_custom_op_retain(copy[index].custom);
    }
    return copy;
}

void covey_operation_free(const covey_operation *copy, int count)
{
    for (int index = 0; copy != NULL && index < count; index++) {
        covey_custom_op_release(copy[index].custom);
    }
    free((void *)copy);
}
