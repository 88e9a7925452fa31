/* The entry point that copies between host and GPU memory. */
#include <string.h>

#include "api/arguments.h"
#include "api/stream.h"
#include "collective/gpu_lane.h"
#include "cuda/capture.h"

/* The driver reads this much pageable memory at once. For more, it may wait for the stream. */
#define INLINE_BYTES ((size_t)64 << 10)

typedef struct copy {
    void *target;
    const void *source;
    size_t bytes;
    covey_pointer_kind to, from;
} copy;

/* The host may touch managed memory too, as soon as the copy returns. */
static bool is_on_host(covey_pointer_kind kind)
{
    return kind != COVEY_POINTER_DEVICE;
}

static covey_status check_ranges(const copy *move)
{
    if (move->bytes > 0 && (!move->target || !move->source)) {
        return COVEY_REFUSE("memory_copy: the %s is NULL, but the call moves %zu bytes",
                            move->target ? "source" : "target", move->bytes);
    }
    const uintptr_t target = (uintptr_t)move->target;
    const uintptr_t source = (uintptr_t)move->source;
    if (target - source < move->bytes || source - target < move->bytes) {
        return COVEY_REFUSE("memory_copy: the target overlaps the source; copy through a third buffer");
    }
    return COVEY_OK;
}

static covey_status copy_on_host(const copy *move)
{
    if (move->bytes == 0) {
        return COVEY_OK;
    }
    const bool is_target = covey_cuda_pointer_kind(move->target, NULL) == COVEY_POINTER_DEVICE;
    if (is_target || covey_cuda_pointer_kind(move->source, NULL) == COVEY_POINTER_DEVICE) {
        return COVEY_REFUSE("memory_copy: the %s is in GPU memory, but the device is COVEY_DEVICE_HOST; pass its GPU",
                            is_target ? "target" : "source");
    }
    memcpy(move->target, move->source, move->bytes);
    return COVEY_OK;
}

static covey_status start(CUstream stream, const void *work)
{
    const copy *move = work;
    return COVEY_CUDA(cuMemcpyAsync, (uintptr_t)move->target, (uintptr_t)move->source, move->bytes, stream);
}

static covey_status queue(const covey_stream_site *site, const copy *move, bool may_be_captured)
{
    covey_cuda_stream_hold hold;
    covey_cuda_streams_hold(&hold, site->stream, NULL);
    covey_gpu_turn turn;
    covey_status status =
        may_be_captured ? covey_gpu_turn_begin(site->stream, &turn) : covey_stream_refuse_capture(site);
    if (status == COVEY_OK && move->bytes > 0) {
        status = start(site->stream, move);
    }
    covey_cuda_streams_unhold(&hold);
    return status;
}

static covey_status copy_on_stream(const covey_stream_site *site, const copy *move, const covey_options *options)
{
    if (move->bytes == 0 || (!is_on_host(move->to) && !is_on_host(move->from))) {
        return queue(site, move, !(options->flags & COVEY_CALL_NO_CAPTURE));
    }
    if (move->from == COVEY_POINTER_PAGEABLE && move->to == COVEY_POINTER_DEVICE && move->bytes <= INLINE_BYTES) {
        return queue(site, move, false);
    }
    /* A copy of pageable memory would wait inside the driver, which can hold up the threads of other ranks. */
    if (move->from == COVEY_POINTER_PAGEABLE || move->to == COVEY_POINTER_PAGEABLE) {
        COVEY_TRY(covey_stream_wait(site, NULL, NULL));
    }
    return covey_stream_wait(site, start, move);
}

covey_status covey_memory_copy(int device, void *target, const void *source, size_t bytes, const covey_options *options)
{
    copy move = {.target = target, .source = source, .bytes = bytes};
    COVEY_TRY(check_ranges(&move));
    if (device == COVEY_DEVICE_HOST) {
        return copy_on_host(&move);
    }
    covey_options resized;
    COVEY_TRY(covey_read_options("memory_copy", &options, &resized));
    if (options->request || options->launch_event) {
        return COVEY_REFUSE("memory_copy: a copy takes no %s; leave that option unset",
                            options->request ? "request" : "launch_event");
    }
    covey_stream_site site;
    COVEY_TRY(covey_stream_enter("memory_copy", device, options->stream, &site));
    move.to = covey_cuda_pointer_kind(target, NULL);
    move.from = covey_cuda_pointer_kind(source, NULL);
    const covey_status status = copy_on_stream(&site, &move, options);
    covey_stream_leave(&site);
    return status;
}
