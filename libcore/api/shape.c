/* The checks of a call that need only its arguments: which bytes it touches, and whether it may. */
#include <inttypes.h>
#include <string.h>

#include "api/arguments.h"
#include "api/operation.h"
#include "base/types.h"
#include "comm/call.h"

/* More than any address space, and so little that sums of such sizes cannot wrap. */
#define MAX_BYTES (UINT64_C(1) << 57)

/* How much of a call's data one of its buffers holds. */
typedef enum extent {
    UNUSED,
    PIECE, /* `count`, or this rank's entry of the counts */
    WHOLE  /* the pieces of all ranks */
} extent;

typedef struct shape {
    extent input, output;
    bool input_at_root, output_at_root; /* the other ranks do not use it */
    const char *in_place;
} shape;

static const shape shapes[COVEY_VERB_COUNT] = {
    [COVEY_VERB_ALL_REDUCE] = {PIECE, PIECE, false, false, "input == output"},
    [COVEY_VERB_REDUCE] = {PIECE, PIECE, false, true, "input == output"},
    [COVEY_VERB_REDUCE_SCATTER] = {WHOLE, PIECE, false, false, "output as this rank's piece of input"},
    [COVEY_VERB_BROADCAST] = {PIECE, PIECE, true, false, "input == output"},
    [COVEY_VERB_ALL_GATHER] = {PIECE, WHOLE, false, false, "input as this rank's piece of output"},
    [COVEY_VERB_ALL_TO_ALL] = {WHOLE, WHOLE, false, false, "input == output with equal send and receive counts"},
    [COVEY_VERB_GATHER] = {PIECE, WHOLE, false, true, "input as the root's piece of output"},
    [COVEY_VERB_SCATTER] = {WHOLE, PIECE, true, false, "output as the root's piece of input"},
    [COVEY_VERB_SEND] = {PIECE, UNUSED, false, false, ""},
    [COVEY_VERB_RECV] = {UNUSED, PIECE, false, false, ""},
};

typedef struct sizes {
    uint64_t piece, whole;
    uint64_t offset; /* of this rank's piece in the whole */
} sizes;

static const char *name_of(const covey_operation *operation)
{
    return covey_verb_name(operation->verb);
}

static covey_status refuse_count(const covey_operation *operation, uint64_t count)
{
    return COVEY_REFUSE("%s: a count of %" PRIu64 " %s is too large for any memory; counts are in elements, and are "
                        "never negative",
                        name_of(operation), count, covey_type_name(operation->type));
}

static covey_status measure_even(const covey_operation *operation, uint64_t element, int rank, int pieces, sizes *bytes)
{
    if (__builtin_mul_overflow(operation->count, element, &bytes->piece) ||
        __builtin_mul_overflow(bytes->piece, (uint64_t)pieces, &bytes->whole) || bytes->whole > MAX_BYTES) {
        return refuse_count(operation, operation->count);
    }
    bytes->offset = bytes->piece * (uint64_t)rank;
    return COVEY_OK;
}

static covey_status measure_uneven(const covey_operation *operation, const uint64_t *counts, uint64_t element, int rank,
                                   int size, sizes *bytes)
{
    if (!counts) {
        return COVEY_REFUSE("%s: the counts are NULL; pass one count for each of the %d ranks", name_of(operation),
                            size);
    }
    *bytes = (sizes){0};
    for (int peer = 0; peer < size; peer++) {
        uint64_t piece = 0;
        if (__builtin_mul_overflow(counts[peer], element, &piece) || piece > MAX_BYTES - bytes->whole) {
            return refuse_count(operation, counts[peer]);
        }
        if (peer == rank) {
            bytes->piece = piece;
            bytes->offset = bytes->whole;
        }
        bytes->whole += piece;
    }
    return COVEY_OK;
}

static inline covey_status measure(const covey_operation *operation, bool uneven, uint64_t element, int rank, int size,
                                   sizes *bytes)
{
    const shape *form = &shapes[operation->verb];
    return uneven ? measure_uneven(operation, operation->counts, element, rank, size, bytes)
                  : measure_even(operation, element, rank, form->input == WHOLE || form->output == WHOLE ? size : 1,
                                 bytes);
}

static inline covey_status check_buffer(const covey_operation *operation, const char *role, const void *buffer,
                                        uint64_t bytes, covey_type type)
{
    const uintptr_t address = (uintptr_t)buffer;
    if (bytes == 0) {
        return COVEY_OK;
    }
    if (!buffer) {
        return COVEY_REFUSE("%s: %s is NULL, but must hold %" PRIu64 " bytes on this rank", name_of(operation), role,
                            bytes);
    }
    const uint64_t alignment = covey_type_alignment(type);
    if (address & (alignment - 1)) {
        return COVEY_REFUSE("%s: %s %p is not aligned to the %" PRIu64
                            " bytes that %s needs; copy it to aligned memory",
                            name_of(operation), role, buffer, alignment, covey_type_name(type));
    }
    if (address + bytes < address) {
        return COVEY_REFUSE("%s: %" PRIu64 " bytes from %s %p run past the end of memory", name_of(operation), bytes,
                            role, buffer);
    }
    return COVEY_OK;
}

static covey_status check_overlap(const covey_operation *operation, uint64_t offset, int size)
{
    const shape *form = &shapes[operation->verb];
    const uintptr_t input = (uintptr_t)operation->input;
    const uintptr_t output = (uintptr_t)operation->output;
    if (operation->input_bytes == 0 || operation->output_bytes == 0 || input + operation->input_bytes <= output ||
        output + operation->output_bytes <= input) {
        return COVEY_OK;
    }
    const covey_type input_type = covey_operation_input_type(operation);
    const covey_type output_type = covey_operation_output_type(operation);
    if (input_type != output_type && covey_type_size(input_type) != covey_type_size(output_type)) {
        return COVEY_REFUSE(
            "%s: input of %s and output of %s overlap; elements that differ in size need separate buffers",
            name_of(operation), covey_type_name(input_type), covey_type_name(output_type));
    }
    bool in_place = input == output;
    if (form->input != form->output) {
        in_place = form->input == PIECE ? input == output + offset : output == input + offset;
    } else if (operation->recv_counts) {
        in_place &= memcmp(operation->counts, operation->recv_counts, (size_t)size * sizeof(uint64_t)) == 0;
    }
    if (!in_place) {
        return COVEY_REFUSE("%s: input and output overlap; use separate buffers, or to work in place pass %s",
                            name_of(operation), form->in_place);
    }
    return COVEY_OK;
}

static covey_status check_scalars(const covey_operation *operation, uint64_t element, int size)
{
    if (element == 0) {
        return COVEY_REFUSE("%s: %d is not a covey_type", name_of(operation), (int)operation->type);
    }
    if (covey_verb_reduces(operation->verb) && !covey_builtin_op_supports(operation->op, operation->type)) {
        const char *op = covey_builtin_op_name(operation->op);
        if (!op) {
            return COVEY_REFUSE("%s: %d is not a covey_op", name_of(operation), (int)operation->op);
        }
        return COVEY_REFUSE("%s: the op %s is not defined on %s; convert the data, or use another op",
                            name_of(operation), op, covey_type_name(operation->type));
    }
    if (operation->root < 0 || operation->root >= size) {
        return COVEY_REFUSE("%s: %s %d is outside 0 to %d", name_of(operation),
                            covey_verb_is_message(operation->verb) ? "peer" : "root", operation->root, size - 1);
    }
    return COVEY_OK;
}

covey_status covey_operation_measure(covey_operation *operation, bool uneven, int rank, int size)
{
    const shape *form = &shapes[operation->verb];
    const uint64_t element = covey_type_size(operation->type);
    COVEY_TRY(check_scalars(operation, element, size));

    const covey_type input_type = covey_operation_input_type(operation);
    const covey_type output_type = covey_operation_output_type(operation);
    sizes sent = {0};
    COVEY_TRY(measure(operation, uneven, operation->custom ? covey_type_size(input_type) : element, rank, size, &sent));
    sizes received = sent;
    if (output_type != input_type) {
        COVEY_TRY(measure(operation, uneven, covey_type_size(output_type), rank, size, &received));
    }
    if (uneven && operation->verb == COVEY_VERB_ALL_TO_ALL) {
        COVEY_TRY(measure_uneven(operation, operation->recv_counts, element, rank, size, &received));
        if (sent.piece != received.piece) {
            return COVEY_REFUSE("all_to_all: rank %d sends itself %" PRIu64 " elements but receives %" PRIu64
                                "; its own entries of the two counts must be equal",
                                rank, operation->counts[rank], operation->recv_counts[rank]);
        }
    }

    const bool is_root = operation->root == rank;
    if (form->input == UNUSED || (form->input_at_root && !is_root)) {
        operation->input = NULL;
    } else {
        operation->input_bytes = form->input == WHOLE ? sent.whole : sent.piece;
    }
    if (form->output == UNUSED || (form->output_at_root && !is_root)) {
        operation->output = NULL;
    } else {
        operation->output_bytes = form->output == WHOLE ? received.whole : received.piece;
    }

    COVEY_TRY(check_buffer(operation, "input", operation->input, operation->input_bytes, input_type));
    COVEY_TRY(check_buffer(operation, "output", operation->output, operation->output_bytes, output_type));
    return check_overlap(operation, sent.offset, size);
}
