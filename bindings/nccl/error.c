#include "error.h"

#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "log.h"
#include "settings.h"

#define MESSAGE_BYTES 4096

/* The process has one last error, as under NCCL: a watchdog thread asks for what another thread met. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static char last_error[MESSAGE_BYTES];

ncclResult_t nccl_fail(ncclResult_t result, const char *format, ...)
{
    char text[MESSAGE_BYTES];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    nccl_settings_explain(text, sizeof text);
    nccl_log(NCCL_LOG_WARN, NCCL_LOG_ALL, "%s", text);

    pthread_mutex_lock(&lock);
    memcpy(last_error, text, strlen(text) + 1);
    pthread_mutex_unlock(&lock);
    return result;
}

ncclResult_t nccl_fail_memory(const char *function)
{
    return nccl_fail(ncclSystemError, "%s: out of host memory", function);
}

/* The core has one status for all that is missing, and its message names the setting that asked for a network. */
static bool lacks_a_network(const char *message)
{
    return strstr(message, "COVEY_INTERFACE") || strstr(message, "COVEY_TRANSPORT") || strstr(message, "COVEY_TLS");
}

ncclResult_t nccl_result_of(covey_status status)
{
    switch (status) {
    case COVEY_OK:
        return ncclSuccess;
    case COVEY_IN_PROGRESS:
        return ncclInProgress;
    case COVEY_ERROR_ARGUMENT:
        return ncclInvalidArgument;
    case COVEY_ERROR_STATE:
    case COVEY_ERROR_MISMATCH:
    case COVEY_ERROR_DEADLOCK:
    case COVEY_ERROR_REVOKED:
        return ncclInvalidUsage;
    case COVEY_ERROR_TIMEOUT:
        return ncclTimeout;
    case COVEY_ERROR_PEER_LOST:
    case COVEY_ERROR_ABORTED:
    case COVEY_ERROR_INTERRUPTED:
        return ncclRemoteError;
    case COVEY_ERROR_MEMORY:
    case COVEY_ERROR_SYSTEM:
        return ncclSystemError;
    case COVEY_ERROR_UNAVAILABLE:
        return lacks_a_network(covey_error_message()) ? ncclInvalidUsage : ncclUnhandledCudaError;
    case COVEY_ERROR_CUDA:
        return ncclUnhandledCudaError;
    default:
        return ncclInternalError;
    }
}

const char *ncclGetLastError(ncclComm_t comm)
{
    (void)comm;
    static _Thread_local char copy[MESSAGE_BYTES]; /* which no other thread's failure changes while it is read */
    pthread_mutex_lock(&lock);
    memcpy(copy, last_error, strlen(last_error) + 1);
    pthread_mutex_unlock(&lock);
    return copy;
}
NCCL_EXPORT(ncclGetLastError);

/* Each begins with the words that scripts look for in a job's log. */
const char *ncclGetErrorString(ncclResult_t result)
{
    static const char *const texts[ncclNumResults] = {
        [ncclSuccess] = "no error",
        [ncclUnhandledCudaError] = "unhandled cuda error (NCCL_DEBUG=WARN shows the cause)",
        [ncclSystemError] = "unhandled system error (NCCL_DEBUG=WARN shows the cause)",
        [ncclInternalError] = "internal error (please report it to Covey, which stands in for NCCL here)",
        [ncclInvalidArgument] = "invalid argument (NCCL_DEBUG=WARN shows the cause)",
        [ncclInvalidUsage] = "invalid usage (NCCL_DEBUG=WARN shows the cause)",
        [ncclRemoteError] = "remote process exited or aborted, or the network failed",
        [ncclInProgress] = "NCCL operation in progress",
        [ncclTimeout] = "timeout",
    };
    return (unsigned)result < ncclNumResults ? texts[result] : "unknown result code";
}
NCCL_EXPORT(ncclGetErrorString);

ncclResult_t ncclGetVersion(int *version)
{
    NCCL_TRY(nccl_check_pointer(version, __func__, "version"));
    *version = NCCL_VERSION_CODE;
    return ncclSuccess;
}
NCCL_EXPORT(ncclGetVersion);
