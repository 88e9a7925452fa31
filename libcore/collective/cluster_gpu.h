/* Collectives and messages on GPU memory, for a communicator that spans hosts. */
#ifndef COVEY_COLLECTIVE_CLUSTER_GPU_H
#define COVEY_COLLECTIVE_CLUSTER_GPU_H

#include "collective/operation.h"
#include "comm/comm.h"

/* For COVEY_MODULE_GPU. It opens after the engine and the local communicator, and closes before them. */
extern const covey_module_ops covey_cluster_gpu_module;

/* As covey_gpu_run. */
covey_status covey_cluster_gpu_run(covey_comm *comm, const covey_operation *batch, int count, covey_request *request);

#endif
