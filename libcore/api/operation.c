/* A call's options, and where its buffers lie. */
#include "api/operation.h"

#include <string.h>

#include "api/arguments.h"
#include "api/custom_op.h"
#include "api/group.h"
#include "collective/tuner.h"
#include "comm/call.h"
#include "comm/lifecycle.h"
#include "cuda/device.h"

covey_status covey_findings_add(const char *name, const char *role, const void *pointer, covey_findings *found)
{
    int ordinal = COVEY_DEVICE_AUTO;
    switch (covey_cuda_pointer_kind(pointer, &ordinal)) {
    case COVEY_POINTER_PAGEABLE:
        found->pageable = role;
        break;
    case COVEY_POINTER_PINNED:
        break;
    case COVEY_POINTER_MANAGED:
        found->on_gpu = role;
        found->managed_device = ordinal;
        break;
    case COVEY_POINTER_DEVICE:
        if (found->device >= 0 && found->device != ordinal) {
            return COVEY_REFUSE("%s: %s is on GPU %d and %s on GPU %d; put both on this rank's GPU", name,
                                found->on_gpu, found->device, role, ordinal);
        }
        found->on_gpu = role;
        found->device = ordinal;
        break;
    }
    return COVEY_OK;
}

/* A rank that moves no data must still choose the same engine as its peers, so any pointer it passed is a hint. */
void covey_findings_hint(const char *name, const void *pointer, covey_findings *found)
{
    covey_findings hint = COVEY_FINDINGS_INIT;
    if (pointer && covey_findings_add(name, "buffer", pointer, &hint) == COVEY_OK && hint.on_gpu) {
        *found = hint;
    }
}

covey_status covey_operation_place(const covey_comm *comm, covey_operation *operation, const covey_findings *found)
{
    const char *name = covey_verb_name(operation->verb);
    const int comm_device = covey_comm_device(comm);
    if (found->pageable && found->on_gpu) {
        return COVEY_REFUSE("%s: %s is in host memory and %s in GPU memory; copy one so that both are of one kind",
                            name, found->pageable, found->on_gpu);
    }
    if (found->pageable && operation->on_gpu) {
        int count = 0;
        COVEY_TRY(covey_gpu_count(&count)); /* on a machine with no GPU, that is the better message */
        return COVEY_REFUSE("%s: options ask for COVEY_MEMORY_GPU, but %s is pageable host memory; pass device, "
                            "managed or pinned memory, or ask for COVEY_MEMORY_HOST",
                            name, found->pageable);
    }
    if (found->device >= 0 && comm_device >= 0 && found->device != comm_device) {
        return COVEY_REFUSE("%s: the buffers are on GPU %d, but this rank uses GPU %d; move them, or create a "
                            "communicator for that GPU",
                            name, found->device, comm_device);
    }
    operation->on_gpu |= found->on_gpu != NULL;
    operation->device = found->device >= 0 || comm_device >= 0 ? found->device : found->managed_device;
    return COVEY_OK;
}

static covey_status locate(const covey_comm *comm, covey_operation *operation, covey_memory memory,
                           const void *const passed[2])
{
    const char *name = covey_verb_name(operation->verb);
    operation->on_gpu = memory == COVEY_MEMORY_GPU;
    operation->device = COVEY_DEVICE_AUTO;
    if (memory == COVEY_MEMORY_HOST) {
        return COVEY_OK;
    }

    covey_findings found = COVEY_FINDINGS_INIT;
    if (operation->input_bytes) {
        COVEY_TRY(covey_findings_add(name, "input", operation->input, &found));
    }
    if (operation->output_bytes && (!operation->input_bytes || operation->output != operation->input)) {
        COVEY_TRY(covey_findings_add(name, "output", operation->output, &found));
    }
    if (!operation->input_bytes && !operation->output_bytes) {
        covey_findings_hint(name, passed[0], &found);
        covey_findings_hint(name, passed[1], &found);
    }

    return covey_operation_place(comm, operation, &found);
}

static covey_status read_scalar(const covey_comm *comm, covey_operation *operation, const covey_options *options)
{
    const void *scalar = options->scalar;
    const char *name = covey_verb_name(operation->verb);
    if (!scalar) {
        return COVEY_REFUSE("%s: premul_sum needs a scalar; point options.scalar at one %s", name,
                            covey_type_name(operation->type));
    }
    const size_t bytes = covey_type_size(operation->type);
    int ordinal = COVEY_DEVICE_AUTO;
    const covey_pointer_kind kind = covey_cuda_pointer_kind(scalar, &ordinal);
    const bool may_wait =
        kind == COVEY_POINTER_MANAGED || (kind == COVEY_POINTER_PINNED && (options->flags & COVEY_CALL_LATE_SCALAR));
    if (kind != COVEY_POINTER_DEVICE && (!may_wait || !operation->on_gpu)) {
        memcpy(&operation->scalar, scalar, bytes);
        return COVEY_OK;
    }
    if (!operation->on_gpu) {
        return COVEY_REFUSE("%s: the scalar is in GPU memory and the buffers are not; pass it in host memory", name);
    }
    const int device = operation->device >= 0 ? operation->device : covey_comm_device(comm);
    if (kind == COVEY_POINTER_DEVICE && device >= 0 && ordinal != device) {
        return COVEY_REFUSE("%s: the scalar is on GPU %d, but this rank uses GPU %d; move it there", name, ordinal,
                            device);
    }
    if ((uintptr_t)scalar & (bytes - 1)) {
        return COVEY_REFUSE("%s: the scalar %p is not aligned to its %zu bytes", name, scalar, bytes);
    }
    operation->gpu_scalar = scalar;
    return COVEY_OK;
}

void covey_operation_take_gpu_options(const covey_comm *comm, const covey_options *options, covey_operation *operation)
{
    const covey_verb verb = operation->verb;
    const bool only_moves = !covey_verb_reduces(verb) && !covey_verb_is_message(verb) && verb != COVEY_VERB_BARRIER;
    operation->copy_engine = only_moves && ((options->flags & COVEY_CALL_COPY_ENGINE) ||
                                            (covey_comm_flags(comm) & COVEY_CONFIG_COPY_ENGINE));
    operation->no_capture = (options->flags & COVEY_CALL_NO_CAPTURE) != 0;
    operation->is_lenient = (covey_comm_flags(comm) & COVEY_CONFIG_LENIENT) != 0;
    operation->stays_on_streams = operation->is_lenient && !options->request;
    operation->max_blocks = options->max_blocks ? options->max_blocks : covey_comm_settings(comm)->max_blocks;
    operation->stream = options->stream;
    operation->launch_event = options->launch_event;
}

/* Data that only moves needs no alignment. A bad type or count is left for the checks to name. */
static void forgive_misalignment(covey_operation *operation)
{
    const uint64_t element = covey_type_size(operation->type);
    const uintptr_t addresses = (uintptr_t)operation->input | (uintptr_t)operation->output;
    if (!covey_verb_reduces(operation->verb) && element != 0 && (addresses & (element - 1)) != 0 &&
        operation->count <= UINT64_MAX / element) {
        covey_operation_take_as_bytes(operation);
    }
}

static covey_status check_and_submit(covey_comm *comm, covey_operation *operation, bool uneven,
                                     const covey_options *options)
{
    const void *const passed[2] = {operation->input, operation->output};
    if ((covey_comm_flags(comm) & COVEY_CONFIG_LENIENT) && options->memory == COVEY_MEMORY_GPU && !uneven) {
        forgive_misalignment(operation);
    }
    COVEY_TRY(covey_operation_measure(operation, uneven, covey_comm_rank(comm), covey_comm_size(comm)));
    COVEY_TRY(locate(comm, operation, (covey_memory)options->memory, passed));
    covey_parameter_values values;
    if (operation->custom) {
        COVEY_TRY(covey_custom_op_bind(comm, operation, options, &values));
    } else if (options->argument_count != 0 && covey_verb_reduces(operation->verb)) {
        return COVEY_REFUSE("%s: the op %s takes no arguments; they are for a custom op's parameters",
                            covey_verb_name(operation->verb), covey_op_name(operation->op));
    }
    if (operation->op == COVEY_PREMUL_SUM) {
        COVEY_TRY(read_scalar(comm, operation, options));
    }
    if (operation->on_gpu) {
        covey_operation_take_gpu_options(comm, options, operation);
    }
    COVEY_TRY(covey_tuner_advise(comm, operation));
    return covey_group_submit(comm, operation, options->request);
}

covey_status covey_operation_issue(covey_comm *comm, covey_operation *operation, bool uneven,
                                   const covey_options *options)
{
    const char *name = covey_verb_name(operation->verb);
    covey_options resized;
    COVEY_TRY(covey_read_options(name, &options, &resized));
    COVEY_TRY(covey_comm_validate(comm, name));
    operation->timeout = covey_comm_settings(comm)->timeout;
    COVEY_TRY(covey_read_seconds(name, "timeout", options->timeout, &operation->timeout));
    if (covey_comm_size(comm) == 0) { /* a non-blocking split has yet to learn its ranks */
        COVEY_TRY(covey_comm_enter(comm));
    }

    if (operation->op < COVEY_OP_FIRST_CUSTOM) {
        return check_and_submit(comm, operation, uneven, options);
    }
    covey_status status = covey_custom_op_resolve(operation);
    status = status != COVEY_OK ? status : check_and_submit(comm, operation, uneven, options);
    covey_custom_op_release(operation->custom);
    return status;
}
