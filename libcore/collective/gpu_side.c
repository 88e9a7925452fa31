#include "collective/gpu_side.h"

#include <stdlib.h>

#include "base/error.h"
#include "base/os.h"
#include "base/worker.h"
#include "collective/gpu_arena.h"
#include "collective/gpu_collectives.h"
#include "collective/gpu_meeting.h"
#include "comm/health.h"
#include "comm/request.h"
#include "cuda/capture.h"

struct covey_gpu_side {
    covey_worker *worker;
    CUstream eager;
    CUstream captured; /* a stream stays in a capture until that ends, so eager work cannot share it */
    CUstream errands;  /* never waits */
    CUresult drained;
};

typedef struct job {
    covey_gpu *gpu;
    covey_comm *comm; /* the one that the call was made on */
    covey_gpu_queuer queue;
    covey_part *part;
    covey_gpu_turn start;
    covey_operation *batch;
    int count;
    int event_count;
    CUevent events[]; /* one for each of the caller's streams; the first is reused for the end */
} job;

covey_status covey_gpu_side_open(covey_gpu *gpu)
{
    gpu->side = calloc(1, sizeof *gpu->side);
    if (gpu->side == NULL) {
        return covey_fail_memory();
    }
    COVEY_TRY(COVEY_CUDA(cuStreamCreate, &gpu->side->errands, CU_STREAM_NON_BLOCKING));
    return covey_worker_create("covey-launch", &gpu->side->worker);
}

void covey_gpu_side_close(covey_gpu *gpu)
{
    struct covey_gpu_side *side = gpu->side;
    if (side == NULL) {
        return;
    }
    covey_worker_destroy(side->worker);
    if (side->errands != NULL) {
        covey_cuda.cuStreamSynchronize(side->errands);
    }
    CUstream streams[] = {side->eager, side->captured, side->errands};
    for (int i = 0; i < 3; i++) {
        if (streams[i] != NULL) {
            covey_cuda.cuStreamDestroy(streams[i]);
        }
    }
    free(side);
    gpu->side = NULL;
}

static void destroy(job *work)
{
    for (int i = 0; i < work->event_count; i++) {
        if (work->events[i] != NULL) {
            covey_cuda.cuEventDestroy(work->events[i]);
        }
    }
    covey_operation_free(work->batch, work->count);
    free(work);
}

/* A call that fails half-way has launched kernels, which still write its buffers, so its end is marked too. */
static covey_status queue(job *work, bool *is_marked)
{
    COVEY_TRY(covey_health_check(work->gpu->comm));
    for (int i = 0; i < work->event_count; i++) {
        COVEY_TRY(COVEY_CUDA(cuStreamWaitEvent, work->start.stream, work->events[i], 0));
    }
    const covey_status status = work->queue(work->comm, work->batch, work->count, &work->start);
    if (status != COVEY_OK && work->start.captured) {
        return status;
    }
    const CUresult result = covey_cuda.cuEventRecord(work->events[0], work->start.stream);
    *is_marked = result == CUDA_SUCCESS;
    return status != COVEY_OK ? status : covey_cuda_check("cuEventRecord", result);
}

static void run(void *argument)
{
    job *work = argument;
    covey_gpu *gpu = work->gpu;
    covey_cuda_scope scope;
    const covey_status entered = covey_cuda_enter(gpu->device, &scope);
    bool is_marked = false;
    const covey_status status = covey_gpu_fail(gpu, entered != COVEY_OK ? entered : queue(work, &is_marked));
    if (is_marked) {
        covey_part_launched(work->part, status, gpu->device, work->events[0], work->start.captured);
        work->events[0] = NULL;
    } else {
        covey_part_finish(work->part, status);
    }
    destroy(work);
    if (entered == COVEY_OK) {
        covey_cuda_leave(&scope);
    }
}

/* On the caller's thread, since the work must follow what the streams hold now. */
static covey_status mark_streams(job *work)
{
    for (int i = 0; i < work->count; i++) {
        if (i == 0 || work->batch[i].stream != work->batch[i - 1].stream) {
            CUevent *event = &work->events[work->event_count];
            COVEY_TRY(COVEY_CUDA(cuEventCreate, event, CU_EVENT_DISABLE_TIMING));
            work->event_count++;
            COVEY_TRY(COVEY_CUDA(cuEventRecord, *event, work->batch[i].stream));
        }
    }
    return COVEY_OK;
}

static covey_status queue_on_one_host(covey_comm *comm, const covey_operation *batch, int count,
                                      const covey_gpu_turn *start)
{
    return covey_gpu_collectives_queue(covey_gpu_of(comm), batch, count, start);
}

covey_status covey_gpu_side_submit(covey_gpu *gpu, const covey_operation *batch, int count, const covey_gpu_turn *start,
                                   covey_request *request)
{
    return covey_gpu_side_submit_for(gpu, gpu->comm, queue_on_one_host, batch, count, start, request);
}

covey_status covey_gpu_side_submit_for(covey_gpu *gpu, covey_comm *comm, covey_gpu_queuer queuer,
                                       const covey_operation *batch, int count, const covey_gpu_turn *start,
                                       covey_request *request)
{
    struct covey_gpu_side *side = gpu->side;
    CUstream *stream = start->captured ? &side->captured : &side->eager;
    if (*stream == NULL) {
        COVEY_TRY(covey_gpu_stream_create(stream));
    }
    job *work = calloc(1, sizeof *work + (size_t)count * sizeof(CUevent));
    if (work == NULL) {
        return covey_fail_memory();
    }
    work->gpu = gpu;
    work->comm = comm;
    work->queue = queuer;
    work->start = *start;
    work->start.stream = *stream;
    work->count = count;
    work->batch = covey_operation_copy(batch, count, covey_comm_size(comm));
    covey_status status = work->batch == NULL ? covey_fail_memory() : mark_streams(work);
    status = status != COVEY_OK ? status : covey_request_add(request, comm, &work->part);
    if (status != COVEY_OK) {
        destroy(work);
        return status;
    }
    if (comm == gpu->comm && covey_worker_is_idle(side->worker) &&
        !covey_gpu_collectives_may_block(gpu, batch, count)) {
        run(work);
        return COVEY_OK;
    }
    status = covey_worker_submit(side->worker, run, work);
    if (status != COVEY_OK) {
        covey_part_finish(work->part, status);
        destroy(work);
    }
    return status;
}

bool covey_gpu_side_is_idle(const covey_gpu *gpu)
{
    return covey_worker_is_idle(gpu->side->worker);
}

covey_status covey_gpu_side_flush(const covey_gpu *gpu)
{
    if (covey_worker_is_idle(gpu->side->worker)) {
        return COVEY_OK;
    }
    /* The worker's waits have deadlines and end with a failure, so this needs none. */
    covey_status status = COVEY_OK;
    for (const uint64_t start = covey_now(); !covey_worker_is_idle(gpu->side->worker); covey_gpu_pause(start)) {
        if (status == COVEY_OK && covey_now() - start > 20 * COVEY_MILLISECOND) {
            status = covey_health_poll(gpu->comm);
        }
    }
    return status != COVEY_OK ? status : covey_health_check(gpu->comm);
}

covey_status covey_gpu_side_fetch(const covey_gpu *gpu, const covey_word *copy, CUdeviceptr word)
{
    covey_cuda_scope scope;
    COVEY_TRY(covey_cuda_enter_relaxed(gpu->device, &scope));
    const CUdeviceptr to = covey_gpu_on_device(gpu, copy);
    CUresult result = covey_cuda.cuStreamQuery(gpu->side->errands);
    if (result == CUDA_SUCCESS && to != word) {
        result = covey_cuda.cuMemcpyAsync(to, word, sizeof *copy, gpu->side->errands);
    }
    covey_cuda_leave(&scope);
    return result == CUDA_ERROR_NOT_READY ? COVEY_OK : covey_cuda_check("a kernel in this context", result);
}

static void synchronize_context(void *argument)
{
    const covey_gpu *gpu = argument;
    covey_cuda_scope scope;
    gpu->side->drained = CUDA_ERROR_CONTEXT_IS_DESTROYED;
    if (covey_cuda_enter_relaxed(gpu->device, &scope) == COVEY_OK) {
        gpu->side->drained = covey_cuda_synchronize_between_captures(gpu->device->context);
        covey_cuda_leave(&scope);
    }
}

covey_status covey_gpu_side_drain_context(covey_gpu *gpu)
{
    covey_cuda_forget_own_captures(gpu->device->context); /* this thread cannot end them while it waits here */
    /* On the worker, so that this thread can be interrupted. */
    if (covey_worker_submit(gpu->side->worker, synchronize_context, gpu) != COVEY_OK) {
        synchronize_context(gpu);
    }
    COVEY_TRY(covey_gpu_side_flush(gpu));
    return covey_health_check(gpu->comm);
}

CUresult covey_gpu_side_drained(const covey_gpu *gpu)
{
    return gpu->side->drained;
}

void covey_gpu_side_post_failure(const covey_gpu *gpu)
{
    const covey_word failed = 1;
    const covey_error error = *covey_error_current();
    void *word = (void *)(uintptr_t)(covey_gpu_device_comm(gpu) + offsetof(covey_device_comm, view.failed));
    if (covey_cuda_write(gpu->device, word, &failed, sizeof failed) != COVEY_OK) {
        covey_error_restore(&error); /* the context is dead, and so are its replays */
    }
}
