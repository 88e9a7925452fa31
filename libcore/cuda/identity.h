/* Describes a GPU, and finds which others it can reach. */
#ifndef COVEY_CUDA_IDENTITY_H
#define COVEY_CUDA_IDENTITY_H

#include "cuda/device.h"

/* Fills in all but `context` and `can_share`, which need a context. */
covey_status covey_cuda_identify(int ordinal, CUdevice handle, covey_cuda_identity *identity);

#endif
