/* Entry points that capture and replay CUDA graphs. */
#include <stdlib.h>

#include "api/arguments.h"
#include "api/stream.h"
#include "base/os.h"
#include "collective/gpu_lane.h"
#include "cuda/capture.h"

struct covey_graph {
    CUgraphExec executable;
    uint64_t process;
    int device;
    CUdevice gpu;
    CUcontext context;
    bool holds_primary;
};

/* With the stream held. */
static covey_status begin_capture(const covey_stream_site *site)
{
    covey_gpu_turn turn;
    COVEY_TRY(covey_gpu_turn_begin(site->stream, &turn));
    if (turn.captured) {
        return covey_fail(COVEY_ERROR_STATE, "graph_begin: this stream is capturing already; end that capture first");
    }
    return covey_cuda_capture_begin(site->context, site->stream);
}

covey_status covey_graph_begin(int device, void *stream)
{
    if (stream == NULL || stream == CU_STREAM_LEGACY) {
        return COVEY_REFUSE("graph_begin: the default stream cannot be captured; create a stream for the graph");
    }
    covey_stream_site site;
    COVEY_TRY(covey_stream_enter("graph_begin", device, stream, &site));
    covey_cuda_stream_hold hold;
    covey_cuda_streams_hold(&hold, stream, NULL);
    const covey_status status = begin_capture(&site);
    covey_cuda_streams_unhold(&hold);
    covey_stream_leave(&site);
    return status;
}

static covey_status describe_end(CUresult result)
{
    switch (result) {
    case CUDA_ERROR_ILLEGAL_STATE:
        return covey_fail(COVEY_ERROR_STATE, "graph_end: this stream is not capturing; begin a capture first");
    case CUDA_ERROR_STREAM_CAPTURE_INVALIDATED:
        return covey_fail(COVEY_ERROR_STATE, "graph_end: something that cannot be captured has spoilt the capture, "
                                             "such as a wait for its stream or for the whole GPU; move that outside");
    case CUDA_ERROR_STREAM_CAPTURE_UNJOINED:
        return covey_fail(COVEY_ERROR_STATE, "graph_end: the stream does not wait for all that was captured; order it "
                                             "after every request that was made during the capture");
    default:
        return covey_cuda_check("cuStreamEndCapture", result);
    }
}

static covey_status instantiate(const covey_stream_site *site, int device, CUgraph recorded, covey_graph **graph)
{
    covey_graph *made = malloc(sizeof *made);
    if (!made) {
        return covey_fail_memory();
    }
    *made = (covey_graph){.process = covey_process_id(), .device = device, .gpu = site->gpu, .context = site->context};
    covey_status status = covey_cuda_hold_context(made->gpu, &made->context, &made->holds_primary);
    status = status != COVEY_OK ? status : COVEY_CUDA(cuGraphInstantiateWithFlags, &made->executable, recorded, 0);
    if (status != COVEY_OK) {
        made->executable = NULL;
        covey_graph_free(made);
        return status;
    }
    *graph = made;
    return COVEY_OK;
}

covey_status covey_graph_end(int device, void *stream, covey_graph **graph)
{
    if (graph) {
        *graph = NULL;
    }
    covey_stream_site site;
    COVEY_TRY(covey_stream_enter("graph_end", device, stream, &site));
    covey_cuda_stream_hold hold;
    covey_cuda_streams_hold(&hold, stream, NULL);
    CUgraph recorded = NULL;
    const CUresult result = covey_cuda_capture_end(stream, &recorded);
    covey_cuda_streams_unhold(&hold);
    const bool is_spoilt =
        result == CUDA_ERROR_STREAM_CAPTURE_INVALIDATED || result == CUDA_ERROR_STREAM_CAPTURE_UNJOINED;
    covey_status status = !graph && is_spoilt ? COVEY_OK : describe_end(result);
    if (status == COVEY_OK && graph) {
        status = instantiate(&site, device, recorded, graph);
    }
    if (result == CUDA_SUCCESS) {
        covey_cuda.cuGraphDestroy(recorded);
    }
    covey_stream_leave(&site);
    return status;
}

static covey_status launch_in_context(const covey_graph *graph, CUstream stream)
{
    covey_stream_site site;
    COVEY_TRY(covey_stream_enter("graph_launch", graph->device, stream, &site));
    covey_cuda_stream_hold hold;
    covey_cuda_streams_hold(&hold, stream, NULL);
    covey_status status = covey_stream_refuse_capture(&site);
    status = status != COVEY_OK ? status : COVEY_CUDA(cuGraphLaunch, graph->executable, stream);
    covey_cuda_streams_unhold(&hold);
    covey_stream_leave(&site);
    return status;
}

covey_status covey_graph_launch(covey_graph *graph, void *stream)
{
    if (!graph) {
        return COVEY_REFUSE("graph_launch: the graph is NULL; check the status of covey_graph_end");
    }
    if (graph->process != covey_process_id()) {
        return covey_fail(COVEY_ERROR_STATE, "graph_launch: this graph belongs to the process that forked this one");
    }
    covey_cuda_scope scope; /* a default stream is then that of the graph's context */
    COVEY_TRY(covey_cuda_enter_context(graph->context, &scope));
    const covey_status status = launch_in_context(graph, stream);
    covey_cuda_leave(&scope);
    return status;
}

void covey_graph_free(covey_graph *graph)
{
    if (!graph || graph->process != covey_process_id()) {
        return;
    }
    covey_cuda_scope scope;
    if (graph->executable && covey_cuda_enter_context_relaxed(graph->context, &scope) == COVEY_OK) {
        covey_cuda.cuGraphExecDestroy(graph->executable);
        covey_cuda_leave(&scope);
    }
    if (graph->holds_primary) {
        covey_cuda.cuDevicePrimaryCtxRelease(graph->gpu);
    }
    free(graph);
}
