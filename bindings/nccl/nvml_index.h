#ifndef COVEY_NCCL_NVML_INDEX_H
#define COVEY_NCCL_NVML_INDEX_H

/* The index that NVML and nvidia-smi give a CUDA device, or -1 if NVML is missing or does not list it, as under MIG.
 * The core has loaded the driver. */
int nccl_nvml_index(int device);

#endif
