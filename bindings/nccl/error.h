/* Errors. One is described once, where it is understood, and ncclGetLastError then gives the text on any thread. */
#ifndef COVEY_NCCL_ERROR_H
#define COVEY_NCCL_ERROR_H

#include "covey.h"
#include "interface.h"

#define NCCL_TRY(call)                      \
    do {                                    \
        const ncclResult_t tried_ = (call); \
        if (tried_ != ncclSuccess) {        \
            return tried_;                  \
        }                                   \
    } while (0)

/* Records the text, and returns `result`. */
__attribute__((cold, format(printf, 2, 3))) ncclResult_t nccl_fail(ncclResult_t result, const char *format, ...);
ncclResult_t nccl_fail_memory(const char *function);

/* NCCL's code for the status of this thread's latest call of the core. It records nothing. */
ncclResult_t nccl_result_of(covey_status status);

/* For the status of this thread's latest call of the core, whose message it records if that failed. */
static inline ncclResult_t nccl_from_core(const char *function, covey_status status)
{
    if (status == COVEY_OK || status == COVEY_IN_PROGRESS) {
        return status == COVEY_OK ? ncclSuccess : ncclInProgress;
    }
    return nccl_fail(nccl_result_of(status), "%s: %s", function, covey_error_message());
}

static inline ncclResult_t nccl_check_pointer(const void *pointer, const char *function, const char *name)
{
    if (!pointer) {
        nccl_fail(ncclInvalidArgument, "%s: %s is NULL", function, name);
        return ncclInvalidArgument;
    }
    return ncclSuccess;
}

#endif
