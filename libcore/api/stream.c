/* Entry points for streams. */
#include "api/stream.h"

#include <stdlib.h>

#include "api/arguments.h"
#include "base/os.h"
#include "collective/gpu_lane.h"
#include "comm/notifier.h"
#include "cuda/capture.h"

/* A callback that waits for an event. */
typedef struct alarm_clock {
    covey_notice notice;
    CUevent event;
    CUdevice gpu;
    CUcontext context;
    bool holds_primary;
    void (*callback)(void *context);
    void *callback_context;
} alarm_clock;

static bool is_default(CUstream stream)
{
    return stream == NULL || stream == CU_STREAM_LEGACY || stream == CU_STREAM_PER_THREAD;
}

/* The driver does not tell the context of a stream whose capture is spoilt. All that is left to do with such a stream
 * is to end the capture or to free it, for which any context of its GPU serves. */
static covey_status find_context(covey_stream_site *site)
{
    const bool is_anyones = is_default(site->stream);
    const CUresult result = is_anyones ? CUDA_SUCCESS : covey_cuda.cuStreamGetCtx(site->stream, &site->context);
    if (is_anyones || result == CUDA_ERROR_STREAM_CAPTURE_INVALIDATED) {
        return covey_cuda_hold_context(site->gpu, &site->context, &site->holds_primary);
    }
    if (result == CUDA_ERROR_INVALID_HANDLE || result == CUDA_ERROR_CONTEXT_IS_DESTROYED) {
        return COVEY_REFUSE("%s: %p is not a live CUDA stream", site->function, (void *)site->stream);
    }
    return covey_cuda_check("cuStreamGetCtx", result);
}

covey_status covey_stream_enter(const char *function, int device, void *stream, covey_stream_site *site)
{
    *site = (covey_stream_site){.function = function, .stream = stream};
    if (device < 0) {
        return COVEY_REFUSE("%s: the device is %d; pass a CUDA ordinal", function, device);
    }
    COVEY_TRY(covey_cuda_find_gpu(device, &site->gpu));
    COVEY_TRY(find_context(site));
    CUdevice owner = site->gpu;
    covey_status status = covey_cuda_enter_context_relaxed(site->context, &site->scope);
    status = status != COVEY_OK ? status : COVEY_CUDA(cuCtxGetDevice, &owner);
    if (status == COVEY_OK && owner != site->gpu) {
        status = COVEY_REFUSE("%s: the stream belongs to GPU %d; pass a stream of GPU %d", function, owner, device);
    }
    if (status != COVEY_OK) {
        covey_stream_leave(site);
    }
    return status;
}

void covey_stream_leave(const covey_stream_site *site)
{
    covey_cuda_leave(&site->scope);
    if (site->holds_primary) {
        covey_cuda.cuDevicePrimaryCtxRelease(site->gpu);
    }
}

covey_status covey_stream_refuse_capture(const covey_stream_site *site)
{
    covey_gpu_turn turn;
    COVEY_TRY(covey_gpu_turn_begin(site->stream, &turn));
    return turn.captured ? covey_gpu_refuse_capture(site->function) : COVEY_OK;
}

static covey_status record_new_event(CUstream stream, CUevent *event)
{
    COVEY_TRY(COVEY_CUDA(cuEventCreate, event, CU_EVENT_DISABLE_TIMING));
    const covey_status status = COVEY_CUDA(cuEventRecord, *event, stream);
    if (status != COVEY_OK) {
        covey_cuda.cuEventDestroy(*event);
        *event = NULL;
    }
    return status;
}

/* Gives an event after the stream's work, or NULL if that has ended; `*outcome` then says how. An event can still be
 * asked once a capture has begun on its stream, which the stream itself cannot. */
static covey_status mark_end(CUstream stream, CUevent *event, CUresult *outcome)
{
    *event = NULL;
    *outcome = covey_cuda.cuStreamQuery(stream);
    return *outcome == CUDA_ERROR_NOT_READY ? record_new_event(stream, event) : COVEY_OK;
}

/* The driver's own wait would spin, and can hold up the threads of other ranks. */
covey_status covey_stream_wait(const covey_stream_site *site, covey_status (*queue)(CUstream stream, const void *work),
                               const void *work)
{
    CUevent event = NULL;
    CUresult outcome = CUDA_SUCCESS;
    covey_cuda_stream_hold hold;
    covey_cuda_streams_hold(&hold, site->stream, NULL);
    covey_status status = covey_stream_refuse_capture(site);
    status = status != COVEY_OK || !queue ? status : queue(site->stream, work);
    if (status == COVEY_OK && mark_end(site->stream, &event, &outcome) != COVEY_OK) {
        outcome = covey_cuda.cuStreamSynchronize(site->stream); /* the work may need the caller's memory */
    }
    covey_cuda_streams_unhold(&hold);
    COVEY_TRY(status);
    if (event) {
        const uint64_t start = covey_now();
        while ((outcome = covey_cuda.cuEventQuery(event)) == CUDA_ERROR_NOT_READY) {
            covey_gpu_pause(start);
        }
        covey_cuda.cuEventDestroy(event);
    }
    return covey_cuda_check("work on this stream", outcome);
}

covey_status covey_stream_create(int device, void **stream)
{
    if (!stream) {
        return COVEY_REFUSE("stream_create: the place for the stream is NULL");
    }
    *stream = NULL;
    covey_stream_site site;
    COVEY_TRY(covey_stream_enter("stream_create", device, NULL, &site));
    CUstream made = NULL;
    const covey_status status = COVEY_CUDA(cuStreamCreate, &made, CU_STREAM_NON_BLOCKING);
    if (status == COVEY_OK) {
        *stream = made;
        site.holds_primary = false; /* the stream does, until it is freed */
    }
    covey_stream_leave(&site);
    return status;
}

static covey_status destroy_stream(int device, CUstream stream)
{
    covey_stream_site site;
    COVEY_TRY(covey_stream_enter("stream_free", device, stream, &site));
    bool is_primary = false;
    const covey_status status = covey_cuda_hold_context(site.gpu, &site.context, &is_primary);
    covey_cuda_forget_capture(stream);
    covey_cuda.cuStreamDestroy(stream);
    covey_stream_leave(&site);
    if (is_primary) {
        covey_cuda.cuDevicePrimaryCtxRelease(site.gpu); /* the hold above */
        covey_cuda.cuDevicePrimaryCtxRelease(site.gpu); /* the stream's */
    }
    return status;
}

void covey_stream_free(int device, void *stream)
{
    if (is_default(stream) || !covey_cuda_is_present()) {
        return;
    }
    const covey_error earlier = *covey_error_current();
    if (destroy_stream(device, stream) != COVEY_OK) {
        covey_error_restore(&earlier);
    }
}

covey_status covey_stream_synchronize(int device, void *stream)
{
    covey_stream_site site;
    COVEY_TRY(covey_stream_enter("stream_synchronize", device, stream, &site));
    const covey_status status = covey_stream_wait(&site, NULL, NULL);
    covey_stream_leave(&site);
    return status;
}

/* With both streams held. */
static covey_status follow(const covey_stream_site *earlier, CUstream later)
{
    covey_gpu_turn first;
    covey_gpu_turn second;
    COVEY_TRY(covey_gpu_turn_begin(earlier->stream, &first));
    COVEY_TRY(covey_gpu_turn_begin(later, &second));
    const bool in_one_capture = first.captured && second.captured && first.capture_id == second.capture_id;
    if ((first.captured || second.captured) && (!in_one_capture || later == earlier->stream)) {
        return covey_gpu_refuse_capture(earlier->function);
    }
    if (later == earlier->stream) {
        return COVEY_OK;
    }
    CUevent event = NULL;
    COVEY_TRY(record_new_event(earlier->stream, &event));
    const covey_status status = COVEY_CUDA(cuStreamWaitEvent, later, event, 0);
    covey_cuda.cuEventDestroy(event);
    return status;
}

covey_status covey_stream_order(int device, void *later, void *earlier)
{
    covey_stream_site waiter;
    COVEY_TRY(covey_stream_enter("stream_order", device, later, &waiter));
    covey_stream_site site;
    covey_status status = covey_stream_enter("stream_order", device, earlier, &site);
    if (status == COVEY_OK) {
        covey_cuda_stream_hold hold;
        covey_cuda_streams_hold(&hold, later, earlier);
        status = follow(&site, later);
        covey_cuda_streams_unhold(&hold);
        covey_stream_leave(&site);
    }
    covey_stream_leave(&waiter);
    return status;
}

/* A context that cannot be entered, or that has failed, runs nothing any more. */
static bool has_ended(const alarm_clock *clock)
{
    covey_cuda_scope scope;
    if (covey_cuda_enter_context_relaxed(clock->context, &scope) != COVEY_OK) {
        return true;
    }
    const bool is_over = covey_cuda.cuEventQuery(clock->event) != CUDA_ERROR_NOT_READY;
    if (is_over) {
        covey_cuda.cuEventDestroy(clock->event);
    }
    covey_cuda_leave(&scope);
    return is_over;
}

static bool ring_if_due(void *context)
{
    alarm_clock *clock = context;
    if (clock->event && !has_ended(clock)) {
        return false;
    }
    if (clock->holds_primary) {
        covey_cuda.cuDevicePrimaryCtxRelease(clock->gpu);
    }
    clock->callback(clock->callback_context);
    free(clock);
    return true;
}

static covey_status set_alarm(int device, void *stream, alarm_clock *clock)
{
    covey_stream_site site;
    COVEY_TRY(covey_stream_enter("stream_notify", device, stream, &site));
    clock->gpu = site.gpu;
    clock->context = site.context;
    CUresult outcome = CUDA_SUCCESS;
    covey_status status = covey_cuda_hold_context(clock->gpu, &clock->context, &clock->holds_primary);
    covey_cuda_stream_hold hold;
    covey_cuda_streams_hold(&hold, stream, NULL);
    status = status != COVEY_OK ? status : covey_stream_refuse_capture(&site);
    status = status != COVEY_OK ? status : mark_end(stream, &clock->event, &outcome);
    covey_cuda_streams_unhold(&hold);
    covey_stream_leave(&site);
    if (status != COVEY_OK && clock->holds_primary) {
        clock->holds_primary = false;
        covey_cuda.cuDevicePrimaryCtxRelease(clock->gpu);
    }
    return status;
}

static bool has_faulted(CUstream stream)
{
    const CUresult result = covey_cuda.cuStreamQuery(stream);
    return result != CUDA_ERROR_NOT_READY && result != CUDA_ERROR_INVALID_CONTEXT;
}

covey_status covey_stream_notify(int device, void *stream, void (*callback)(void *context), void *context)
{
    if (!callback) {
        return COVEY_REFUSE("stream_notify: the callback is NULL");
    }
    alarm_clock *clock = malloc(sizeof *clock);
    if (!clock) {
        return covey_fail_memory();
    }
    *clock = (alarm_clock){.callback = callback, .callback_context = context};
    covey_status status = set_alarm(device, stream, clock);
    /* After a kernel's fault every call gives that error, and the work has ended. */
    if (status == COVEY_ERROR_CUDA && covey_cuda_is_present() && has_faulted(stream)) {
        status = COVEY_OK;
    }
    if (status != COVEY_OK) {
        free(clock);
    } else if (clock->event) {
        covey_notifier_add(&clock->notice, ring_if_due, clock);
    } else {
        ring_if_due(clock);
    }
    return status;
}
