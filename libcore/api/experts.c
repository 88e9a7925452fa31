/* The entry points of expert dispatch and combine. */
#include "model/experts.h"

#include <inttypes.h>

#include "api/model.h"
#include "base/types.h"
#include "comm/call.h"
#include "kernels/experts_arguments.h"

#define MAX_ROW_BYTES (UINT64_C(1) << 30)

typedef struct buffer {
    const char *role;
    const void *memory;
    uint64_t rows, columns;
    size_t element_bytes;
    bool is_written;
} buffer;

static uint64_t bytes_of(const buffer *array)
{
    return array->rows * array->columns * array->element_bytes;
}

static covey_status read_routing(const covey_model_entry *entry, const covey_routing *given, covey_routing *routing)
{
    const char *name = entry->name;
    if (given == NULL) {
        return COVEY_REFUSE("%s: routing is NULL; start one with COVEY_ROUTING_INIT, and fill it in", name);
    }
    *routing = (covey_routing)COVEY_ROUTING_INIT;
    COVEY_TRY(covey_read_struct(name, "COVEY_ROUTING_INIT", given, routing, sizeof *routing));
    if (routing->reserved != 0) {
        return COVEY_REFUSE("%s: routing.reserved is not 0; start the struct with COVEY_ROUTING_INIT", name);
    }
    if (routing->top_k < 1 || routing->top_k > COVEY_MAX_TOP_K) {
        return COVEY_REFUSE("%s: top_k is %d; pass 1 to %d", name, routing->top_k, COVEY_MAX_TOP_K);
    }
    if (routing->expert_count < 1 || routing->expert_count > COVEY_MAX_EXPERTS ||
        routing->expert_count % entry->size != 0) {
        return COVEY_REFUSE("%s: expert_count is %d; pass a multiple of the %d ranks, from that up to %d", name,
                            routing->expert_count, entry->size, COVEY_MAX_EXPERTS);
    }
    if (routing->index_type != COVEY_INT32 && routing->index_type != COVEY_INT64) {
        const char *type = covey_type_name((covey_type)routing->index_type);
        return COVEY_REFUSE("%s: the experts are %s; pass int32 or int64", name, type != NULL ? type : "of no type");
    }
    if (routing->tokens > routing->max_tokens) {
        return COVEY_REFUSE("%s: there are %" PRIu64 " tokens, but max_tokens is %" PRIu64
                            "; on every rank, set it to the most that any has",
                            name, routing->tokens, routing->max_tokens);
    }
    const uint64_t most = INT32_MAX / (uint64_t)entry->size / (uint64_t)routing->top_k;
    if (routing->max_tokens > most) {
        return COVEY_REFUSE("%s: max_tokens is %" PRIu64 ", but rows are numbered in int32; pass at most %" PRIu64,
                            name, routing->max_tokens, most);
    }
    if (routing->capacity > INT32_MAX) {
        return COVEY_REFUSE("%s: the capacity is %" PRIu64 ", but rows are numbered in int32; pass at most %d", name,
                            routing->capacity, INT32_MAX);
    }
    return COVEY_OK;
}

static covey_status check_type(const covey_model_entry *entry, covey_type type)
{
    return covey_type_size(type) != 0 ? COVEY_OK
                                      : COVEY_REFUSE("%s: %d is no type; pass a covey_type", entry->name, (int)type);
}

static covey_status read_call(const covey_model_entry *entry, const covey_routing *routing, const covey_scales *scales,
                              covey_experts_call *call)
{
    COVEY_TRY(check_type(entry, call->input_type));
    COVEY_TRY(check_type(entry, call->output_type));
    COVEY_TRY(read_routing(entry, routing, &call->routing));
    call->scales = (covey_scales)COVEY_SCALES_INIT;
    COVEY_TRY(covey_read_struct(entry->name, "COVEY_SCALES_INIT", scales, &call->scales, sizeof call->scales));
    const uint64_t hidden = call->hidden;
    const uint64_t count = call->scales.count;
    if (hidden > MAX_ROW_BYTES || count > MAX_ROW_BYTES ||
        hidden * covey_type_size(call->output_type) + count * sizeof(float) > MAX_ROW_BYTES) {
        return COVEY_REFUSE("%s: a row of %" PRIu64 " elements and %" PRIu64
                            " scales is too long; it may have at most 1 GiB",
                            entry->name, hidden, count);
    }
    return COVEY_OK;
}

static covey_status check_buffers(covey_model_entry *entry, const buffer *buffers, size_t count)
{
    for (const buffer *own = buffers; own < buffers + count; own++) {
        COVEY_TRY(covey_model_buffer(entry, own->role, own->memory, bytes_of(own), own->element_bytes));
        for (const buffer *other = buffers; other < own; other++) {
            if (own->is_written || other->is_written) {
                COVEY_TRY(covey_model_apart(entry, other->role, other->memory, bytes_of(other), own->role, own->memory,
                                            bytes_of(own)));
            }
        }
    }
    return COVEY_OK;
}

static buffer experts_of(const covey_routing *routing)
{
    const size_t element_bytes = covey_type_size((covey_type)routing->index_type);
    return (buffer){"experts", routing->experts, routing->tokens, (uint64_t)routing->top_k, element_bytes, false};
}

static buffer rows_of(const covey_model_entry *entry, const covey_routing *routing, bool is_written)
{
    const uint64_t tokens = (uint64_t)entry->size * routing->max_tokens;
    return (buffer){"rows", routing->rows, tokens, (uint64_t)routing->top_k, sizeof(int32_t), is_written};
}

/* A complex number needs only the alignment of its parts. */
static buffer payload_of(const char *role, const void *memory, uint64_t rows, uint64_t hidden, covey_type type,
                         bool is_written)
{
    const size_t part_bytes = covey_type_size(covey_type_real(type));
    return (buffer){role, memory, rows, hidden * (covey_type_size(type) / part_bytes), part_bytes, is_written};
}

static covey_status issue(covey_model_entry *entry, const covey_experts_call *call, covey_model_body body,
                          covey_model_output marked)
{
    const covey_routing *routing = &call->routing;
    if (covey_model_is_on_gpu(entry) &&
        (entry->size > COVEY_EXPERTS_MAX_RANKS || entry->size * routing->top_k > COVEY_EXPERTS_MAX_CHOICES)) {
        return COVEY_REFUSE("%s: on GPU memory it takes at most %d ranks, and ranks times top_k of at most %d, but "
                            "there are %d ranks with top_k %d; split the communicator",
                            entry->name, COVEY_EXPERTS_MAX_RANKS, COVEY_EXPERTS_MAX_CHOICES, entry->size,
                            routing->top_k);
    }
    const uint64_t hash = covey_hash_add(covey_hash_add(routing->max_tokens, call->scales.count), call->input_type);
    return covey_model_issue(
        entry, &(covey_model_call){.terms = {.type = call->output_type,
                                             .count = routing->capacity,
                                             .width = (uint32_t)call->hidden,
                                             .number = (uint16_t)routing->expert_count,
                                             .detail = (uint8_t)routing->top_k,
                                             .hash = hash},
                                   .bytes = routing->tokens * call->hidden * covey_type_size(call->output_type),
                                   .body = body,
                                   .arguments = call,
                                   .argument_bytes = sizeof *call,
                                   .outputs = {marked}});
}

static covey_status run_dispatch(covey_model_run *run, const void *call)
{
    return run->on_gpu ? covey_dispatch_on_gpu(run, call) : covey_dispatch_on_host(run, call);
}

static covey_status run_combine(covey_model_run *run, const void *call)
{
    return run->on_gpu ? covey_combine_on_gpu(run, call) : covey_combine_on_host(run, call);
}

covey_status covey_dispatch(covey_comm *comm, const void *input, void *output, int32_t *counts, uint64_t hidden,
                            covey_type type, const covey_routing *routing, const covey_scales *scales,
                            const covey_options *options)
{
    covey_model_entry entry;
    COVEY_TRY(covey_model_begin(&entry, comm, COVEY_VERB_DISPATCH, options));
    covey_experts_call call = {.input = input, .output = output, .hidden = hidden};
    call.counts = counts;
    call.input_type = call.output_type = type;
    COVEY_TRY(read_call(&entry, routing, scales, &call));
    const uint64_t tokens = call.routing.tokens;
    const uint64_t capacity = call.routing.capacity;
    const buffer buffers[] = {
        payload_of("input", input, tokens, hidden, type, false),
        payload_of("output", output, capacity, hidden, type, true),
        {"scales.input", call.scales.input, tokens, call.scales.count, sizeof(float), false},
        {"scales.output", call.scales.output, capacity, call.scales.count, sizeof(float), true},
        {"counts", counts, 1, (uint64_t)(call.routing.expert_count / entry.size), sizeof *counts, true},
        experts_of(&call.routing),
        rows_of(&entry, &call.routing, true)};
    COVEY_TRY(check_buffers(&entry, buffers, sizeof buffers / sizeof *buffers));
    /* Only its own kernel knows whether a failure was a refusal, which must leave the output alone. */
    return issue(&entry, &call, run_dispatch, (covey_model_output){0});
}

static covey_status check_arithmetic(const covey_model_entry *entry, const covey_experts_call *call)
{
    const covey_type input = call->input_type;
    const covey_type output = call->output_type;
    const bool is_narrow = input == COVEY_FLOAT8_E4M3 || input == COVEY_FLOAT8_E5M2;
    if (output != COVEY_FLOAT16 && output != COVEY_BFLOAT16 && output != COVEY_FLOAT32) {
        return COVEY_REFUSE("%s: the output is %s; it must be float16, bfloat16 or float32", entry->name,
                            covey_type_name(output));
    }
    if (input != output && !is_narrow) {
        return COVEY_REFUSE("%s: the input is %s and the output %s; the input must have the output's type, or a float8",
                            entry->name, covey_type_name(input), covey_type_name(output));
    }
    if (call->scales.count != 0 && !is_narrow) {
        return COVEY_REFUSE("%s: the input is %s, and only a float8 has scales; leave them out", entry->name,
                            covey_type_name(input));
    }
    if (call->scales.count != 0 && call->hidden % call->scales.count != 0) {
        return COVEY_REFUSE("%s: a row has %" PRIu64 " elements and %" PRIu64
                            " scales; each scale must have an equal run of the elements",
                            entry->name, call->hidden, call->scales.count);
    }
    return COVEY_OK;
}

covey_status covey_combine(covey_comm *comm, const void *input, void *output, const float *weights, uint64_t hidden,
                           covey_type input_type, covey_type output_type, const covey_routing *routing,
                           const covey_scales *scales, const covey_options *options)
{
    covey_model_entry entry;
    COVEY_TRY(covey_model_begin(&entry, comm, COVEY_VERB_COMBINE, options));
    covey_experts_call call = {.input = input,
                               .output = output,
                               .weights = weights,
                               .hidden = hidden,
                               .input_type = input_type,
                               .output_type = output_type};
    COVEY_TRY(read_call(&entry, routing, scales, &call));
    COVEY_TRY(check_arithmetic(&entry, &call));
    const uint64_t tokens = call.routing.tokens;
    const uint64_t capacity = call.routing.capacity;
    const buffer result = payload_of("output", output, tokens, hidden, output_type, true);
    const buffer buffers[] = {
        payload_of("input", input, capacity, hidden, input_type, false),
        result,
        {"scales.input", call.scales.input, capacity, call.scales.count, sizeof(float), false},
        {"weights", weights, weights != NULL ? tokens : 0, (uint64_t)call.routing.top_k, sizeof *weights, false},
        experts_of(&call.routing),
        rows_of(&entry, &call.routing, false)};
    COVEY_TRY(check_buffers(&entry, buffers, sizeof buffers / sizeof *buffers));
    return issue(&entry, &call, run_combine, (covey_model_output){output, bytes_of(&result), output_type});
}
