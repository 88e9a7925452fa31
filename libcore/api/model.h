/* What the entry points of covey_models.h share. Each has this shape:
 *
 *     covey_model_entry entry;
 *     COVEY_TRY(covey_model_begin(&entry, comm, COVEY_VERB_RESHARD, options));
 *     ... its own checks, with COVEY_REFUSE("%s: ...", entry.name) ...
 *     COVEY_TRY(covey_model_buffer(&entry, "input", input, bytes, alignment));
 *     return covey_model_issue(&entry, &(covey_model_call){.terms = ..., .body = ..., .arguments = ...});
 */
#ifndef COVEY_API_MODEL_H
#define COVEY_API_MODEL_H

#include "api/arguments.h"
#include "api/operation.h"
#include "covey_models.h"
#include "model/model.h"

typedef struct covey_model_entry {
    const char *name;
    covey_comm *comm;
    int rank, size;
    const covey_options *options; /* whole, and never NULL */

    /* The frame's own. */
    covey_options resized;
    covey_operation operation;
    covey_findings found, hinted;
    bool has_data;
} covey_model_entry;

/* Checks the communicator and the options, and refuses a call in a group. */
covey_status covey_model_begin(covey_model_entry *entry, covey_comm *comm, covey_verb verb,
                               const covey_options *options);

/* Checks a buffer, and finds where it lies: all must be of one kind. An empty one may be NULL, and tells the kind only
 * if all are empty. `role` is static. `alignment` is a power of two. */
covey_status covey_model_buffer(covey_model_entry *entry, const char *role, const void *buffer, uint64_t bytes,
                                size_t alignment);

/* Stores a * b * c, and refuses a product that is too large for any memory. */
covey_status covey_model_bytes(const covey_model_entry *entry, const char *role, uint64_t a, uint64_t b, uint64_t c,
                               uint64_t *bytes);

/* Refuses two buffers that overlap. */
covey_status covey_model_apart(const covey_model_entry *entry, const char *role, const void *buffer, uint64_t bytes,
                               const char *other_role, const void *other, uint64_t other_bytes);

/* Once all buffers have been checked. */
static inline bool covey_model_is_on_gpu(const covey_model_entry *entry)
{
    return entry->operation.on_gpu || (entry->has_data ? entry->found : entry->hinted).on_gpu != NULL;
}

/* Runs the call, or with options.request starts it. */
covey_status covey_model_issue(covey_model_entry *entry, const covey_model_call *call);

#endif
