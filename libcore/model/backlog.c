/* Calls for models that have a request, and the calls that come behind them.
 *
 * A body waits between its steps, so a thread of the communicator's runs it. Until it has ended, or on the GPU has been
 * queued, it is *backlog*, and no later collective may overtake it. One that has a request joins the backlog, and any
 * other waits. Messages and one-sided calls go past, since a peer may need one before it gets to the call. */
#include <stdlib.h>
#include <string.h>

#include "base/os.h"
#include "collective/engine.h"
#include "comm/cluster.h"
#include "comm/health.h"
#include "comm/lifecycle.h"
#include "comm/request.h"
#include "model/frame.h"

typedef struct job {
    covey_comm *comm;
    covey_part *part;
    covey_operation *batch;
    int count;
    covey_gpu_turn turn; /* on one of the state's streams */
    CUevent event;       /* first after the caller's stream, and then after the call */
    covey_model_call call;
    max_align_t arguments[];
} job;

static void destroy(job *work)
{
    if (work->event != NULL) {
        covey_cuda.cuEventDestroy(work->event);
    }
    covey_operation_free(work->batch, work->count);
    free(work);
}

static covey_status perform(const job *work)
{
    COVEY_TRY(covey_health_check(work->comm));
    return work->batch->model != NULL ? covey_model_perform(work->comm, work->batch, &work->turn, true)
                                      : covey_model_run_beside(work->comm, work->batch, work->count);
}

/* A call that fails half-way has launched kernels, which still write its buffers, so its end is marked too. */
static covey_status perform_on_gpu(const job *work, bool *is_marked)
{
    COVEY_TRY(COVEY_CUDA(cuStreamWaitEvent, work->turn.stream, work->event, 0));
    const covey_status status = perform(work);
    if (status != COVEY_OK && work->turn.captured) {
        return status;
    }
    const CUresult result = covey_cuda.cuEventRecord(work->event, work->turn.stream);
    *is_marked = result == CUDA_SUCCESS;
    return status != COVEY_OK ? status : covey_cuda_check("cuEventRecord", result);
}

static void run(void *argument)
{
    job *work = argument;
    covey_comm *comm = work->comm;
    const bool on_gpu = work->batch->on_gpu;
    covey_cuda_device *device = on_gpu ? covey_model_gpu_of(comm)->device : NULL;
    covey_cuda_scope scope;
    const covey_status entered = on_gpu ? covey_cuda_enter(device, &scope) : COVEY_OK;
    bool is_marked = false;
    covey_status status = entered != COVEY_OK ? entered : on_gpu ? perform_on_gpu(work, &is_marked) : perform(work);
    status = status != COVEY_OK ? covey_health_fail(comm, status) : status;

    /* Whoever sees the request done finds the communicator idle, and whoever sees no backlog finds the request done. */
    covey_model_state_of(comm)->unfinished[on_gpu]--;
    if (is_marked) {
        covey_part_launched(work->part, status, device, work->event, work->turn.captured);
        work->event = NULL;
    } else {
        covey_part_finish(work->part, status);
    }
    destroy(work);
    if (on_gpu && entered == COVEY_OK) {
        covey_cuda_leave(&scope);
    }
    covey_comm_count_backlog(comm, -1);
}

static bool is_unfinished(void *context)
{
    const covey_model_state *state = context;
    return state->unfinished[false] != 0 || state->unfinished[true] != 0;
}

static covey_status hire(covey_comm *comm, covey_model_state *state)
{
    if (!state->is_watched) {
        COVEY_TRY(covey_health_watch(comm, is_unfinished, state));
        state->is_watched = true;
    }
    return state->worker == NULL ? covey_worker_create("covey-model", &state->worker) : COVEY_OK;
}

/* On the caller's thread, since the work must follow what the stream holds now. */
static covey_status branch(covey_model_state *state, job *work)
{
    CUstream *stream = &state->streams[work->turn.captured];
    COVEY_TRY(*stream == NULL ? covey_gpu_stream_create(stream) : COVEY_OK);
    COVEY_TRY(COVEY_CUDA(cuEventCreate, &work->event, CU_EVENT_DISABLE_TIMING));
    COVEY_TRY(COVEY_CUDA(cuEventRecord, work->event, work->turn.stream));
    work->turn.stream = work->batch->stream = *stream;
    work->batch->no_capture = false;
    return COVEY_OK;
}

static covey_status defer(covey_comm *comm, const covey_operation *batch, int count, const covey_gpu_turn *turn,
                          covey_request *request)
{
    covey_model_state *state = covey_model_state_of(comm);
    const covey_model_call *call = batch->model;
    COVEY_TRY(hire(comm, state));
    COVEY_TRY(batch->on_gpu || covey_comm_is_cluster(comm) ? COVEY_OK : covey_host_admit_threads(comm));
    job *work = malloc(sizeof *work + (call != NULL ? call->argument_bytes : 0));
    covey_operation *copy = work != NULL ? covey_operation_copy(batch, count, covey_comm_size(comm)) : NULL;
    if (copy == NULL) {
        free(work);
        return covey_fail_memory();
    }
    *work = (job){.comm = comm, .batch = copy, .count = count, .turn = *turn};
    if (call != NULL) {
        work->call = *call;
        work->call.arguments = memcpy(work->arguments, call->arguments, call->argument_bytes);
        copy->model = &work->call;
    }
    covey_status status = batch->on_gpu ? branch(state, work) : COVEY_OK;
    status = status != COVEY_OK ? status : covey_request_add(request, comm, &work->part);
    if (status != COVEY_OK) {
        destroy(work);
        return status;
    }
    state->unfinished[batch->on_gpu]++;
    covey_comm_count_backlog(comm, 1);
    status = covey_worker_submit(state->worker, run, work);
    if (status != COVEY_OK) {
        state->unfinished[batch->on_gpu]--;
        covey_comm_count_backlog(comm, -1);
        covey_part_finish(work->part, status);
        destroy(work);
    }
    return status;
}

static covey_status start(covey_comm *comm, const covey_operation *batch, int count, const covey_gpu_turn *turn,
                          covey_request *request)
{
    return request != NULL ? defer(comm, batch, count, turn, request) : covey_model_perform(comm, batch, turn, false);
}

static covey_status start_on_gpu(covey_comm *comm, const covey_operation *operation, covey_request *request)
{
    covey_gpu *gpu = covey_model_gpu_of(comm);
    COVEY_TRY(covey_gpu_attach(gpu->comm, operation->device));
    covey_cuda_scope scope;
    COVEY_TRY(covey_cuda_enter(gpu->device, &scope));
    covey_gpu_turn turn;
    covey_status status = covey_gpu_begin_batch(gpu, operation, 1, &turn);
    status = status != COVEY_OK ? status : start(comm, operation, 1, &turn, request);
    covey_cuda_leave(&scope);
    return status;
}

/* The GPU engine takes one thread's calls at a time. And a kernel that waits for a peer would hold up the loading of
 * the backlog's own. */
covey_status covey_model_pass(covey_comm *comm, bool on_gpu)
{
    const covey_model_state *state = covey_model_state_of(comm);
    for (const uint64_t since = covey_now(); on_gpu && state->unfinished[true] != 0; covey_gpu_pause(since)) {
        COVEY_TRY(covey_health_poll(comm));
    }
    return COVEY_OK;
}

static covey_status pass_messages(covey_comm *comm, const covey_operation *batch, int count, covey_request *request)
{
    COVEY_TRY(covey_model_pass(comm, batch->on_gpu));
    return request != NULL ? covey_engine_run(comm, batch, count, request) : covey_model_run_beside(comm, batch, count);
}

covey_status covey_model_take(covey_comm *comm, const covey_operation *batch, int count, covey_request *request)
{
    int messages = 0;
    for (int index = 0; index < count; index++) {
        messages += covey_verb_is_message(batch[index].verb);
    }
    if (messages == count) {
        return pass_messages(comm, batch, count, request);
    }
    if (request == NULL || messages != 0 || (batch->on_gpu && count > 1)) {
        COVEY_TRY(covey_comm_enter(comm));
        if (batch->model == NULL) {
            return covey_engine_run(comm, batch, count, request);
        }
    }
    return batch->on_gpu ? start_on_gpu(comm, batch, request)
                         : start(comm, batch, count, &(covey_gpu_turn){0}, request);
}

static covey_status open_module(covey_comm *comm, covey_comm *parent)
{
    (void)parent;
    covey_model_state *state = calloc(1, sizeof *state);
    covey_comm_set_state(comm, COVEY_MODULE_MODEL, state);
    return state != NULL ? COVEY_OK : covey_fail_memory();
}

static void close_module(covey_comm *comm)
{
    covey_model_state *state = covey_model_state_of(comm);
    covey_worker_destroy(state->worker);
    const covey_cuda_device *device = covey_model_gpu_of(comm)->device;
    covey_cuda_scope scope;
    const bool entered = device != NULL && covey_cuda_enter_relaxed(device, &scope) == COVEY_OK;
    covey_model_scratch_free(comm);
    for (int captured = 0; captured < 2; captured++) {
        if (state->streams[captured] != NULL) {
            covey_cuda.cuStreamDestroy(state->streams[captured]);
        }
    }
    if (entered) {
        covey_cuda_leave(&scope);
    }
    covey_comm_set_state(comm, COVEY_MODULE_MODEL, NULL);
    free(state);
}

static size_t area_bytes(int size)
{
    (void)size;
    return 0;
}

const covey_module_ops covey_model_module = {.area_bytes = area_bytes, .open = open_module, .close = close_module};
