#include <stdlib.h>
#include <string.h>

#include "call.h"

static const void *find(const xla_frame *frame, const char *name, int32_t kind)
{
    const xla_attributes *all = &frame->attributes;
    const size_t length = strlen(name);
    for (int64_t index = 0; index < all->count; index++) {
        const xla_text *known = all->names[index];
        if (all->kinds[index] == kind && known->length == length && memcmp(known->characters, name, length) == 0) {
            return all->items[index];
        }
    }
    return NULL;
}

static int64_t integer(const xla_frame *frame, const char *name, int64_t otherwise)
{
    const xla_scalar *found = find(frame, name, XLA_ATTRIBUTE_SCALAR);
    return found && found->type == XLA_TYPE_INT64 ? *(const int64_t *)found->value : otherwise;
}

static double real(const xla_frame *frame, const char *name)
{
    const xla_scalar *found = find(frame, name, XLA_ATTRIBUTE_SCALAR);
    return found && found->type == XLA_TYPE_FLOAT64 ? *(const double *)found->value : 0;
}

static covey_xla_list list(const xla_frame *frame, const char *name)
{
    const xla_array *found = find(frame, name, XLA_ATTRIBUTE_ARRAY);
    return found && found->type == XLA_TYPE_INT64 ? (covey_xla_list){found->values, found->count} : (covey_xla_list){0};
}

/* The last buffer is the token that orders the calls. A send has no other result, and a receive no other operand. */
static void *locate(const xla_buffers *buffers, size_t index, uint64_t *count, uint64_t *row)
{
    if ((int64_t)index + 1 >= buffers->count) {
        return NULL;
    }
    const xla_buffer *buffer = buffers->items[index];
    *row = 1;
    for (int64_t axis = 1; axis < buffer->axes; axis++) {
        *row *= (uint64_t)buffer->extents[axis];
    }
    *count = buffer->axes ? *row * (uint64_t)buffer->extents[0] : 1;
    return buffer->data;
}

covey_xla_call *covey_xla_call_read(const xla_frame *frame)
{
    const covey_xla_list types = list(frame, "types");
    covey_xla_call *call = malloc(sizeof *call + types.count * sizeof *call->leaves);
    if (!call) {
        return NULL;
    }
    const xla_text *groups = find(frame, "groups", XLA_ATTRIBUTE_STRING);
    *call = (covey_xla_call){
        .address = {.key = integer(frame, "key", 0),
                    .family = integer(frame, "family", 0),
                    .groups = groups ? *groups : (xla_text){0}},
        .kind = integer(frame, "kind", -1),
        .op = integer(frame, "op", COVEY_SUM),
        .root = integer(frame, "root", 0),
        .tag = integer(frame, "tag", 0),
        .size = integer(frame, "size", 0),
        .rank = integer(frame, "rank", -1),
        .threaded = integer(frame, "threaded", 0),
        .counts = list(frame, "counts"),
        .recv_counts = list(frame, "recv_counts"),
        .destinations = list(frame, "destinations"),
        .sources = list(frame, "sources"),
        .options = COVEY_OPTIONS_INIT,
        .leaf_count = types.count,
    };
    call->options.timeout = real(frame, "timeout");
    call->options.max_blocks = (int32_t)integer(frame, "max_blocks", 0);
    for (size_t index = 0; index < types.count; index++) {
        covey_xla_leaf *leaf = &call->leaves[index];
        *leaf = (covey_xla_leaf){.type = (covey_type)types.values[index]};
        leaf->input = locate(&frame->operands, index, &leaf->input_count, &leaf->row);
        leaf->output = locate(&frame->results, index, &leaf->output_count, &leaf->row);
    }
    return call;
}
