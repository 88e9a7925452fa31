/* One node that records an event behind chosen work of a graph that is being captured. A node between two kernels costs
 * a microsecond, and a capture's nodes cannot be removed. Its edges can, so this one stands aside and is moved. */
#ifndef COVEY_CUDA_GRAPH_LEAF_H
#define COVEY_CUDA_GRAPH_LEAF_H

#include "cuda/driver.h"

/* Has the graph record the event once, after what the capturing stream holds now. `leaf` is that node: NULL on entry,
 * or what an earlier call in the same capture gave. */
covey_status covey_cuda_graph_record_last(CUstream stream, CUevent event, CUgraphNode *leaf);

#endif
