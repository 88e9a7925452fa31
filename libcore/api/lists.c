/* Entry points of the calls on lists of arrays. */
#include "model/lists.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "api/model.h"
#include "base/types.h"
#include "comm/call.h"
#include "cuda/device.h"

#define MOST_ENTRIES (1U << 20)

/* Memory that the call reads or writes. */
typedef struct use {
    uint64_t start, end;
    size_t entry;
    bool writes;
} use;

typedef struct reading {
    covey_model_entry entry;
    covey_model_call call;
    covey_list *list;
    uint64_t piece_bytes;
    use *uses;
    size_t use_count;
} reading;

static bool is_half(covey_type type)
{
    return type == COVEY_BFLOAT16 || type == COVEY_FLOAT16;
}

static covey_status check_types(const reading *read, size_t index, covey_type from, covey_type to)
{
    const char *name = read->entry.name;
    if (covey_type_size(from) == 0 || covey_type_size(to) == 0) {
        return COVEY_REFUSE("%s: entry %zu has the type %d, which is no covey_type", name, index,
                            (int)(covey_type_size(from) == 0 ? from : to));
    }
    if (from != to && !(from == COVEY_FLOAT32 && is_half(to)) && !(to == COVEY_FLOAT32 && is_half(from))) {
        return COVEY_REFUSE("%s: entry %zu has an input of %s and an output of %s; only float32 is converted, to and "
                            "from bfloat16 and float16, so convert the input first",
                            name, index, covey_type_name(from), covey_type_name(to));
    }
    if (read->list->reduces && index != 0 && to != read->call.terms.type) {
        return COVEY_REFUSE("%s: the output of entry %zu is %s, and that of entry 0 is %s; make a call for each type",
                            name, index, covey_type_name(to), covey_type_name(read->call.terms.type));
    }
    if (read->list->reduces && !covey_builtin_op_supports(read->list->op, to)) {
        return COVEY_REFUSE("%s: the op %s does not take %s", name, covey_op_name(read->list->op), covey_type_name(to));
    }
    return COVEY_OK;
}

static covey_status check_counts(reading *read, size_t index, const covey_list_entry *given)
{
    const char *name = read->entry.name;
    const uint64_t element = covey_type_size((covey_type)given->output_type);
    uint64_t whole_bytes = 0;
    COVEY_TRY(
        covey_model_bytes(&read->entry, "an entry", given->count, (uint64_t)read->entry.size, element, &whole_bytes));
    read->piece_bytes += given->count * element;
    if (read->piece_bytes > COVEY_LIST_MOST_BYTES) {
        return COVEY_REFUSE("%s: with entry %zu, a rank's pieces have more than 2 TiB; check the counts", name, index);
    }
    const uint64_t most_input = read->list->reduces ? whole_bytes / element : given->count;
    const uint64_t most_output = read->list->reduces ? given->count : whole_bytes / element;
    const bool is_input = given->input_count > most_input;
    if (is_input || given->output_count > most_output) {
        return COVEY_REFUSE("%s: entry %zu has an %s_count of %" PRIu64 ", but with a count of %" PRIu64
                            " on %d ranks it is at most %" PRIu64,
                            name, index, is_input ? "input" : "output",
                            is_input ? given->input_count : given->output_count, given->count, read->entry.size,
                            is_input ? most_input : most_output);
    }
    return COVEY_OK;
}

static void add_use(reading *read, use range)
{
    read->uses[read->use_count] = range;
    read->use_count += range.start < range.end;
}

static void add_uses(reading *read, size_t index, const covey_list_array *array)
{
    use input = {array->input, array->input + (array->input_count << array->input_shift), index, false};
    use output = {array->output, array->output + (array->output_count << array->output_shift), index, true};
    use *whole = read->list->reduces ? &input : &output;
    use *piece = read->list->reduces ? &output : &input;
    const uint64_t offset = (uint64_t)read->entry.rank * (array->count << array->output_shift);
    const bool is_in_place = array->input_type == array->output_type && piece->start == whole->start + offset;
    if (is_in_place && piece->start < piece->end && piece->start < whole->end) {
        whole->end = piece->end > whole->end ? piece->end : whole->end;
        whole->writes = true;
    } else {
        add_use(read, *piece);
    }
    add_use(read, *whole);
}

static int compare_starts(const void *a, const void *b)
{
    const uint64_t left = ((const use *)a)->start;
    const uint64_t right = ((const use *)b)->start;
    return (left > right) - (left < right);
}

static covey_status check_overlaps(reading *read)
{
    qsort(read->uses, read->use_count, sizeof *read->uses, compare_starts);
    use farthest = {0};
    use last_write = {0};
    for (const use *next = read->uses; next < read->uses + read->use_count; next++) {
        const use *earlier = next->writes ? &farthest : &last_write;
        if (next->start < earlier->end) {
            const use *other = next->writes ? earlier : next;
            return COVEY_REFUSE("%s: the output of entry %zu overlaps the %s of entry %zu; give it memory of its own",
                                read->entry.name, (next->writes ? next : earlier)->entry,
                                other->writes ? "output" : "input", other->entry);
        }
        farthest = next->end > farthest.end ? *next : farthest;
        last_write = next->writes ? *next : last_write;
    }
    return COVEY_OK;
}

static covey_status read_entry(reading *read, size_t index, const covey_list_entry *given)
{
    const covey_type from = (covey_type)given->input_type;
    const covey_type to = (covey_type)given->output_type;
    COVEY_TRY(check_types(read, index, from, to));
    COVEY_TRY(check_counts(read, index, given));
    const uint64_t input_bytes = given->input_count * covey_type_size(from);
    const uint64_t output_bytes = given->output_count * covey_type_size(to);
    COVEY_TRY(covey_model_buffer(&read->entry, "an input", given->input, input_bytes, covey_type_alignment(from)));
    COVEY_TRY(covey_model_buffer(&read->entry, "an output", given->output, output_bytes, covey_type_alignment(to)));

    const uint64_t parts = covey_type_real(to) == to ? 1 : 2;
    read->list->arrays[index] =
        (covey_list_array){.input = (uintptr_t)given->input,
                           .output = (uintptr_t)given->output,
                           .count = given->count * parts,
                           .input_count = given->input_count * parts,
                           .output_count = given->output_count * parts,
                           .input_type = (unsigned char)covey_type_real(from),
                           .output_type = (unsigned char)covey_type_real(to),
                           .input_shift = (unsigned char)__builtin_ctzll(covey_type_size(covey_type_real(from))),
                           .output_shift = (unsigned char)__builtin_ctzll(covey_type_size(covey_type_real(to)))};
    add_uses(read, index, &read->list->arrays[index]);

    covey_model_terms *terms = &read->call.terms;
    terms->type = index == 0 ? to : terms->type;
    terms->count += given->count;
    terms->hash = covey_hash_add(covey_hash_add(terms->hash, given->count), to);
    read->call.bytes += read->list->reduces ? input_bytes : output_bytes;
    return COVEY_OK;
}

static covey_status read_scalar(reading *read)
{
    const void *scalar = read->entry.options->scalar;
    const covey_type type = read->call.terms.type;
    int ordinal = COVEY_DEVICE_AUTO;
    const covey_pointer_kind kind = scalar ? covey_cuda_pointer_kind(scalar, &ordinal) : COVEY_POINTER_DEVICE;
    if (kind == COVEY_POINTER_DEVICE || kind == COVEY_POINTER_MANAGED ||
        (read->entry.options->flags & COVEY_CALL_LATE_SCALAR)) {
        return COVEY_REFUSE("%s: premul_sum reads its scalar at once; point options.scalar at one %s in host memory",
                            read->entry.name, covey_type_name(type));
    }
    memcpy(&read->list->scalar, scalar, covey_type_size(type));
    return COVEY_OK;
}

static covey_status read_and_issue(reading *read, const covey_list_entry *entries)
{
    const char *name = read->entry.name;
    for (size_t index = 0; index < read->list->count; index++) {
        /* The caller's struct may be of another release, so its own size is the stride. */
        const covey_list_entry *next = (const void *)((const char *)entries + index * entries->size);
        if (next->size != entries->size) {
            return COVEY_REFUSE("%s: entry %zu has another size than entry 0; start each from COVEY_LIST_ENTRY_INIT",
                                name, index);
        }
        covey_list_entry given = COVEY_LIST_ENTRY_INIT;
        COVEY_TRY(covey_read_struct(name, "COVEY_LIST_ENTRY_INIT", next, &given, sizeof given));
        COVEY_TRY(read_entry(read, index, &given));
    }
    COVEY_TRY(check_overlaps(read));
    if (read->list->op == COVEY_PREMUL_SUM && read->list->count != 0) {
        COVEY_TRY(read_scalar(read));
    }
    return covey_model_issue(&read->entry, &read->call);
}

static covey_status issue(covey_comm *comm, covey_verb verb, const covey_list_entry *entries, size_t count, covey_op op,
                          const covey_options *options)
{
    reading read = {0};
    COVEY_TRY(covey_model_begin(&read.entry, comm, verb, options));
    const char *name = read.entry.name;
    if (count > MOST_ENTRIES) {
        return COVEY_REFUSE("%s: entry_count is %zu, but a list has at most %u entries", name, count, MOST_ENTRIES);
    }
    if (count != 0 && !entries) {
        return COVEY_REFUSE("%s: entries is NULL, but entry_count is %zu", name, count);
    }
    if (count != 0 && (entries->size < sizeof *entries || entries->size % _Alignof(covey_list_entry) != 0)) {
        return COVEY_REFUSE("%s: entry 0 has the size %zu; start each from COVEY_LIST_ENTRY_INIT", name, entries->size);
    }
    if (!covey_builtin_op_name(op)) {
        return COVEY_REFUSE("%s: %d is no built-in op; for a custom op, call covey_reduce_scatter", name, (int)op);
    }

    const size_t list_bytes = sizeof(covey_list) + count * sizeof(covey_list_array);
    read.list = malloc(list_bytes + 2 * count * sizeof(use));
    if (!read.list) {
        return covey_fail_memory();
    }
    *read.list = (covey_list){.reduces = verb == COVEY_VERB_REDUCE_SCATTER_LIST, .op = op, .count = count};
    read.uses = (void *)&read.list->arrays[count];
    read.call = (covey_model_call){.terms = {.type = COVEY_UINT8, .width = (uint32_t)count, .hash = op},
                                   .body = covey_list_run,
                                   .arguments = read.list,
                                   .argument_bytes = list_bytes};
    const covey_status status = read_and_issue(&read, entries);
    free(read.list);
    return status;
}

covey_status covey_all_gather_list(covey_comm *comm, const covey_list_entry *entries, size_t entry_count,
                                   const covey_options *options)
{
    return issue(comm, COVEY_VERB_ALL_GATHER_LIST, entries, entry_count, COVEY_SUM, options);
}

covey_status covey_reduce_scatter_list(covey_comm *comm, const covey_list_entry *entries, size_t entry_count,
                                       covey_op op, const covey_options *options)
{
    return issue(comm, COVEY_VERB_REDUCE_SCATTER_LIST, entries, entry_count, op, options);
}
