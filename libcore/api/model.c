#include "api/model.h"

#include <inttypes.h>

#include "api/group.h"
#include "comm/call.h"
#include "comm/lifecycle.h"

/* More than any address space, and so little that sums of such sizes cannot wrap. */
#define MAX_BYTES (UINT64_C(1) << 57)

covey_status covey_model_begin(covey_model_entry *entry, covey_comm *comm, covey_verb verb,
                               const covey_options *options)
{
    const char *name = covey_verb_name(verb);
    entry->name = name;
    entry->comm = comm;
    entry->options = options;
    COVEY_TRY(covey_read_options(name, &entry->options, &entry->resized));
    COVEY_TRY(covey_comm_validate(comm, name));
    COVEY_TRY(covey_group_forbid(name));
    if (entry->options->argument_count != 0) {
        return COVEY_REFUSE("%s: it takes no arguments in its options; they are for a custom op's parameters", name);
    }
    entry->operation = (covey_operation){.verb = verb,
                                         .timeout = covey_comm_settings(comm)->timeout,
                                         .on_gpu = entry->options->memory == COVEY_MEMORY_GPU,
                                         .device = COVEY_DEVICE_AUTO};
    COVEY_TRY(covey_read_seconds(name, "timeout", entry->options->timeout, &entry->operation.timeout));
    if (covey_comm_size(comm) == 0) { /* a non-blocking split has yet to learn its ranks */
        COVEY_TRY(covey_comm_enter(comm));
    }
    entry->rank = covey_comm_rank(comm);
    entry->size = covey_comm_size(comm);
    entry->found = entry->hinted = (covey_findings)COVEY_FINDINGS_INIT;
    entry->has_data = false;
    return COVEY_OK;
}

covey_status covey_model_buffer(covey_model_entry *entry, const char *role, const void *buffer, uint64_t bytes,
                                size_t alignment)
{
    const uintptr_t address = (uintptr_t)buffer;
    const bool is_located = entry->options->memory != COVEY_MEMORY_HOST;
    if (bytes == 0) {
        if (is_located && !entry->has_data) {
            covey_findings_hint(entry->name, buffer, &entry->hinted);
        }
        return COVEY_OK;
    }
    if (buffer == NULL) {
        return COVEY_REFUSE("%s: %s is NULL, but the call needs %" PRIu64 " bytes there", entry->name, role, bytes);
    }
    if ((address & (alignment - 1)) != 0) {
        return COVEY_REFUSE("%s: %s %p is not aligned to the %zu bytes that it needs; copy it to aligned memory",
                            entry->name, role, buffer, alignment);
    }
    if (bytes > MAX_BYTES || address + bytes < address) {
        return COVEY_REFUSE("%s: %" PRIu64 " bytes from %s %p run past the end of memory", entry->name, bytes, role,
                            buffer);
    }
    entry->has_data = true;
    return is_located ? covey_findings_add(entry->name, role, buffer, &entry->found) : COVEY_OK;
}

covey_status covey_model_bytes(const covey_model_entry *entry, const char *role, uint64_t a, uint64_t b, uint64_t c,
                               uint64_t *bytes)
{
    *bytes = 0;
    if (a != 0 && b != 0 && c != 0 &&
        (__builtin_mul_overflow(a, b, bytes) || __builtin_mul_overflow(*bytes, c, bytes) || *bytes > MAX_BYTES)) {
        return COVEY_REFUSE("%s: %s, of %" PRIu64 " x %" PRIu64 " x %" PRIu64
                            " bytes, is too large for any memory; counts are in elements, and are not negative",
                            entry->name, role, a, b, c);
    }
    return COVEY_OK;
}

covey_status covey_model_apart(const covey_model_entry *entry, const char *role, const void *buffer, uint64_t bytes,
                               const char *other_role, const void *other, uint64_t other_bytes)
{
    const uintptr_t first = (uintptr_t)buffer, second = (uintptr_t)other;
    if (bytes == 0 || other_bytes == 0 || first + bytes <= second || second + other_bytes <= first) {
        return COVEY_OK;
    }
    return COVEY_REFUSE("%s: %s and %s overlap; use separate buffers", entry->name, role, other_role);
}

covey_status covey_model_issue(covey_model_entry *entry, const covey_model_call *call)
{
    covey_operation *operation = &entry->operation;
    const covey_model_terms *terms = &call->terms;
    COVEY_TRY(covey_operation_place(entry->comm, operation, entry->has_data ? &entry->found : &entry->hinted));
    if (operation->on_gpu) {
        covey_operation_take_gpu_options(entry->comm, entry->options, operation);
    }
    operation->model = call;
    operation->type = terms->type;
    operation->count = terms->count;
    operation->input_bytes = call->bytes;
    operation->whole =
        (covey_signature){.count = terms->count,
                          .rest = (covey_hash_add(0, terms->hash) & ~(uint64_t)UINT32_MAX) | terms->width,
                          .root = terms->number,
                          .verb = (unsigned char)operation->verb,
                          .type = (unsigned char)terms->type,
                          .op = terms->detail,
                          .flags = operation->on_gpu ? COVEY_SIGNATURE_GPU : 0};
    return covey_group_submit(entry->comm, operation, entry->options->request);
}
