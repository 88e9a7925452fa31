#include "cuda/graph_leaf.h"

#include <stdlib.h>

#include "base/error.h"

/* Two captures may take turns, and two leaves would record in no known order. */
static covey_status find_leaf(CUgraph graph, CUevent event, CUgraphNode *leaf)
{
    size_t count = 0;
    COVEY_TRY(COVEY_CUDA(cuGraphGetNodes, graph, NULL, &count));
    if (count == 0) {
        return COVEY_OK;
    }
    CUgraphNode *nodes = (CUgraphNode *)calloc(count, sizeof(CUgraphNode));
    if (nodes == NULL) {
        return covey_fail_memory();
    }
    covey_status status = COVEY_CUDA(cuGraphGetNodes, graph, nodes, &count);
    for (size_t index = 0; status == COVEY_OK && index < count; index++) {
        CUgraphNodeType type = 0;
        CUevent recorded = NULL;
        status = COVEY_CUDA(cuGraphNodeGetType, nodes[index], &type);
        if (status == COVEY_OK && type == CU_GRAPH_NODE_TYPE_EVENT_RECORD) {
            status = COVEY_CUDA(cuGraphEventRecordNodeGetEvent, nodes[index], &recorded);
        }
        *leaf = recorded == event ? nodes[index] : *leaf;
    }
    free((void *)nodes);
    return status;
}

static covey_status detach(CUgraph graph, CUgraphNode leaf)
{
    size_t count = 0;
    COVEY_TRY(COVEY_CUDA(cuGraphNodeGetDependencies, leaf, NULL, &count));
    for (; count > 0; count--) {
        CUgraphNode before = NULL;
        COVEY_TRY(COVEY_CUDA(cuGraphNodeGetDependencies, leaf, &before, &(size_t){1}));
        COVEY_TRY(COVEY_CUDA(cuGraphRemoveDependencies, graph, &before, &leaf, 1));
    }
    return COVEY_OK;
}

covey_status covey_cuda_graph_record_last(CUstream stream, CUevent event, CUgraphNode *leaf)
{
    CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
    CUgraph graph = NULL;
    const CUgraphNode *ends = NULL;
    size_t count = 0;
    COVEY_TRY(COVEY_CUDA(cuStreamGetCaptureInfo, stream, &status, NULL, &graph, &ends, &count));
    if (status != CU_STREAM_CAPTURE_STATUS_ACTIVE) {
        return covey_fail(COVEY_ERROR_STATE, "an error has spoilt this stream's capture; end the capture");
    }
    COVEY_TRY(*leaf == NULL ? find_leaf(graph, event, leaf) : COVEY_OK);
    if (*leaf == NULL) {
        return COVEY_CUDA(cuGraphAddEventRecordNode, leaf, graph, ends, count, event);
    }
    COVEY_TRY(detach(graph, *leaf));
    for (size_t index = 0; index < count; index++) {
        COVEY_TRY(COVEY_CUDA(cuGraphAddDependencies, graph, &ends[index], leaf, 1));
    }
    return COVEY_OK;
}
