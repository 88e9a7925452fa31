/* What XLA calls.
 *
 * A call on host memory blocks until its peers make theirs. With one device in a program that is harmless, and fastest.
 * Several devices share XLA's threads, and those that wait could take them all from those that are awaited. So their
 * calls go to threads of Covey's, and XLA gets a future.
 */
#include <stdlib.h>

#include "call.h"
#include "workers.h"

COVEY_XLA_EXPORT xla_error *covey_xla_host(xla_frame *frame);
COVEY_XLA_EXPORT xla_error *covey_xla_gpu(xla_frame *frame);

typedef struct deferred {
    covey_xla_task task; /* first, so that it leads here */
    covey_xla_call *call;
    const xla_api *api;
    xla_future *future;
} deferred;

static xla_error *error_of(const xla_api *api, const char *message)
{
    return api->create_error(
        &(xla_error_arguments){.size = sizeof(xla_error_arguments), .message = message, .code = XLA_CODE_INTERNAL});
}

static xla_error *exhausted(const xla_api *api, const char *reason)
{
    char message[COVEY_XLA_MESSAGE_BYTES];
    covey_xla_describe(message, COVEY_ERROR_MEMORY, reason);
    return error_of(api, message);
}

/* Frees the call. */
static xla_error *run(const xla_api *api, covey_xla_call *call)
{
    char message[COVEY_XLA_MESSAGE_BYTES];
    const bool succeeded = covey_xla_call_run(call, message);
    free(call);
    return succeeded ? NULL : error_of(api, message);
}

/* XLA may go on with the program inside this. */
static void settle(const xla_api *api, xla_future *future, xla_error *error)
{
    if (error) {
        api->fail_future(&(xla_future_error_arguments){
            .size = sizeof(xla_future_error_arguments), .future = future, .error = error});
    } else {
        api->complete_future(&(xla_future_arguments){.size = sizeof(xla_future_arguments), .future = future});
    }
}

static void run_deferred(covey_xla_task *task)
{
    const deferred work = *(deferred *)task;
    free(task);
    settle(work.api, work.future, run(work.api, work.call));
}

/* Frees the call. */
static xla_error *defer(xla_frame *frame, covey_xla_call *call)
{
    xla_future_arguments made = {.size = sizeof made};
    deferred *work = malloc(sizeof *work);
    xla_error *error = work ? frame->api->create_future(&made) : exhausted(frame->api, "no memory for the call");
    if (work && !error) {
        *work = (deferred){.task.run = run_deferred, .call = call, .api = frame->api, .future = made.future};
        frame->future = made.future;
        if (covey_xla_start(&work->task)) {
            return NULL;
        }
        settle(frame->api, made.future, exhausted(frame->api, "no thread could be started for the call"));
    }
    free(work);
    free(call);
    return error;
}

/* XLA asks this when the handler is registered. It claims no trait: in a command buffer, which XLA replays by itself,
 * nothing would report a failure or notice a closed communicator. */
static bool answer_query(const xla_frame *frame)
{
    if (!frame->extensions || frame->extensions->type != XLA_EXTENSION_METADATA) {
        return false;
    }
    xla_metadata *answer = ((xla_metadata_query *)frame->extensions)->answer;
    answer->version = (xla_version){.size = sizeof(xla_version), .major = XLA_MAJOR, .minor = XLA_MINOR};
    answer->traits = 0;
    answer->state_type = 0;
    return true;
}

static xla_error *handle(xla_frame *frame, covey_memory memory)
{
    if (answer_query(frame)) {
        return NULL;
    }
    covey_xla_call *call = covey_xla_call_read(frame);
    if (!call) {
        return exhausted(frame->api, "no memory for the call");
    }
    xla_ordinal_arguments device = {.size = sizeof device, .context = frame->context};
    xla_stream_arguments order = {.size = sizeof order, .context = frame->context};
    xla_error *error = call->address.groups.length ? frame->api->get_ordinal(&device) : NULL;
    if (!error && memory == COVEY_MEMORY_GPU) {
        error = frame->api->get_stream(&order);
    }
    if (error) {
        free(call);
        return error;
    }
    call->address.ordinal = device.ordinal;
    call->options.stream = order.stream;
    call->options.memory = memory;
    return call->threaded && memory == COVEY_MEMORY_HOST ? defer(frame, call) : run(frame->api, call);
}

xla_error *covey_xla_host(xla_frame *frame)
{
    return handle(frame, COVEY_MEMORY_HOST);
}

xla_error *covey_xla_gpu(xla_frame *frame)
{
    return handle(frame, COVEY_MEMORY_GPU);
}
