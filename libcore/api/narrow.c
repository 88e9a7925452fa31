#include "api/narrow.h"

#include <stdlib.h>

#include "api/model.h"
#include "comm/call.h"
#include "model/narrow.h"

static covey_status check_terms(const char *name, const covey_operation *operation, int32_t wire)
{
    if (wire < COVEY_WIRE_BFLOAT16 || wire > COVEY_WIRE_INT8) {
        return COVEY_REFUSE("%s: options.wire is %d; pass a covey_wire", name, wire);
    }
    if (operation->type != COVEY_FLOAT32 && operation->type != COVEY_BFLOAT16) {
        const char *type = covey_type_name(operation->type);
        return COVEY_REFUSE("%s: a wire carries float32 or bfloat16, not %s; convert the data, or name no wire", name,
                            type != NULL ? type : "what is no covey_type");
    }
    if (operation->op != COVEY_SUM && operation->op != COVEY_AVG) {
        const char *op = covey_op_name(operation->op);
        return COVEY_REFUSE("%s: a wire takes the op sum or avg, not %s; use one of those, or name no wire", name,
                            op != NULL ? op : "what is no covey_op");
    }
    return COVEY_OK;
}

/* An all-reduce's pieces are whole blocks, and as long as the first but for the last few. */
static void cut(const covey_operation *operation, int size, covey_narrow_call *call)
{
    const uint64_t share = covey_round_up(covey_divide_up(operation->count, (uint64_t)size), COVEY_NARROW_BLOCK);
    call->starts[0] = 0;
    for (int rank = 0; rank < size; rank++) {
        const uint64_t count = call->gathers       ? covey_smaller(share, operation->count - call->starts[rank])
                               : operation->counts ? operation->counts[rank]
                                                   : operation->count;
        call->starts[rank + 1] = call->starts[rank] + count;
        call->longest = covey_larger(call->longest, count);
    }
}

static covey_model_terms terms_of(const covey_operation *operation, const covey_narrow_call *call, int size)
{
    static const uint8_t types[] = {[COVEY_WIRE_BFLOAT16] = COVEY_BFLOAT16,
                                    [COVEY_WIRE_FLOAT8] = COVEY_FLOAT8_E4M3,
                                    [COVEY_WIRE_INT8] = COVEY_INT8};
    covey_model_terms terms = {
        .type = operation->type, .count = call->starts[size], .detail = types[call->wire], .hash = operation->op};
    for (int rank = 0; operation->counts != NULL && rank < size; rank++) {
        terms.hash = covey_hash_add(terms.hash, operation->counts[rank]);
    }
    return terms;
}

static covey_status run_narrow(covey_model_run *run, const void *arguments)
{
    return run->can_fuse ? covey_narrow_fuse(run, arguments) : covey_narrow_compose(run, arguments);
}

static covey_status issue(covey_model_entry *entry, const covey_operation *operation, covey_wire wire)
{
    const size_t bytes = sizeof(covey_narrow_call) + ((size_t)entry->size + 1) * sizeof(uint64_t);
    covey_narrow_call *call = malloc(bytes);
    if (call == NULL) {
        return covey_fail_memory();
    }
    *call = (covey_narrow_call){.input = operation->input,
                                .output = operation->output,
                                .type = operation->type,
                                .wire = wire,
                                .divisor = operation->op == COVEY_AVG ? (unsigned)entry->size : 0,
                                .gathers = operation->verb == COVEY_VERB_ALL_REDUCE};
    cut(operation, entry->size, call);
    const covey_status status =
        covey_model_issue(entry, &(covey_model_call){
                                     .terms = terms_of(operation, call, entry->size),
                                     .bytes = operation->input_bytes,
                                     .body = run_narrow,
                                     .arguments = call,
                                     .argument_bytes = bytes,
                                     .outputs = {{operation->output, operation->output_bytes, operation->type}},
                                 });
    free(call);
    return status;
}

covey_status covey_narrow_issue(covey_comm *comm, covey_operation *operation, bool uneven, const covey_options *options)
{
    const char *name = covey_verb_name(operation->verb);
    covey_options plain = COVEY_OPTIONS_INIT;
    COVEY_TRY(covey_read_struct(name, "COVEY_OPTIONS_INIT", options, &plain, sizeof plain));
    const int32_t wire = plain.wire;
    plain.size = sizeof plain;
    plain.wire = COVEY_WIRE_NONE;

    covey_model_entry entry;
    const bool gathers = operation->verb == COVEY_VERB_ALL_REDUCE;
    COVEY_TRY(covey_model_begin(&entry, comm, gathers ? COVEY_VERB_ALL_REDUCE_NARROW : COVEY_VERB_REDUCE_SCATTER_NARROW,
                                &plain));
    COVEY_TRY(check_terms(name, operation, wire));
    /* Here nothing would be narrowed, and a plain call gives the same bits. */
    if (entry.size == 1 ||
        (operation->type == COVEY_BFLOAT16 && wire == COVEY_WIRE_BFLOAT16 && covey_comm_host_count(comm) == 1)) {
        return covey_operation_issue(comm, operation, uneven, &plain);
    }
    COVEY_TRY(covey_operation_measure(operation, uneven, entry.rank, entry.size));
    const size_t element = covey_type_size(operation->type);
    COVEY_TRY(covey_model_buffer(&entry, "input", operation->input, operation->input_bytes, element));
    COVEY_TRY(covey_model_buffer(&entry, "output", operation->output, operation->output_bytes, element));
    return issue(&entry, operation, (covey_wire)wire);
}
