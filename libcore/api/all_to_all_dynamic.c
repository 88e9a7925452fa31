/* The entry point of the all-to-all whose counts lie with its data. */
#include "model/all_to_all_dynamic.h"

#include <inttypes.h>

#include "api/model.h"
#include "base/types.h"

typedef struct buffer {
    const char *role;
    const void *memory;
    uint64_t bytes;
    size_t alignment;
} buffer;

static covey_status check_buffers(covey_model_entry *entry, const buffer *buffers, int count)
{
    for (const buffer *next = buffers; next < buffers + count; next++) {
        COVEY_TRY(covey_model_buffer(entry, next->role, next->memory, next->bytes, next->alignment));
        for (const buffer *other = buffers; other < next; other++) {
            COVEY_TRY(covey_model_apart(entry, other->role, other->memory, other->bytes, next->role, next->memory,
                                        next->bytes));
        }
    }
    return COVEY_OK;
}

covey_status covey_all_to_all_dynamic(covey_comm *comm, const void *input, uint64_t input_rows,
                                      const int64_t *send_counts, void *output, uint64_t capacity, int64_t *recv_counts,
                                      uint64_t row_count, covey_type type, const covey_options *options)
{
    covey_model_entry entry;
    COVEY_TRY(covey_model_begin(&entry, comm, COVEY_VERB_ALL_TO_ALL_DYNAMIC, options));
    const uint64_t element = covey_type_size(type);
    if (element == 0) {
        return COVEY_REFUSE("%s: %d is no covey_type", entry.name, (int)type);
    }
    if (input_rows > INT32_MAX || capacity > INT32_MAX) {
        return COVEY_REFUSE("%s: the input has %" PRIu64 " rows and the capacity is %" PRIu64
                            ", but both must be below 2^31; make the rows longer",
                            entry.name, input_rows, capacity);
    }
    uint64_t row_bytes = 0;
    uint64_t input_bytes = 0;
    uint64_t output_bytes = 0;
    COVEY_TRY(covey_model_bytes(&entry, "a row", 1, row_count, element, &row_bytes));
    COVEY_TRY(covey_model_bytes(&entry, "input", input_rows, row_count, element, &input_bytes));
    COVEY_TRY(covey_model_bytes(&entry, "output", capacity, row_count, element, &output_bytes));
    const uint64_t counts_bytes = (uint64_t)entry.size * sizeof(int64_t);
    const buffer buffers[] = {{"input", input, input_bytes, covey_type_alignment(type)},
                              {"output", output, output_bytes, covey_type_alignment(type)},
                              {"send_counts", send_counts, counts_bytes, sizeof(int64_t)},
                              {"recv_counts", recv_counts, counts_bytes, sizeof(int64_t)}};
    COVEY_TRY(check_buffers(&entry, buffers, sizeof buffers / sizeof *buffers));

    const covey_dynamic_call call = {.input = input,
                                     .output = output,
                                     .send_counts = (const long long *)send_counts,
                                     .recv_counts = (long long *)recv_counts,
                                     .row_bytes = row_bytes,
                                     .input_rows = (unsigned)input_rows,
                                     .capacity = (unsigned)capacity,
                                     .type = (int)covey_type_real(type)};
    const covey_model_terms terms = {
        .type = type, .count = capacity, .width = (uint32_t)row_count, .hash = row_count >> 32};
    /* Its kernels mark the output themselves, since an overflow must leave that alone. */
    return covey_model_issue(&entry, &(covey_model_call){.terms = terms,
                                                         .bytes = input_bytes,
                                                         .body = covey_all_to_all_dynamic_run,
                                                         .arguments = &call,
                                                         .argument_bytes = sizeof call});
}
