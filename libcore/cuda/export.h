/* The device library as a file, for other toolchains. */
#ifndef COVEY_CUDA_EXPORT_H
#define COVEY_CUDA_EXPORT_H

#include "cuda/jit.h"

/* Does covey_device_library_write, with all its checks. */
covey_status covey_export_library(int arch, covey_code_kind kind, uint64_t flags, const char *path);

/* Creates or replaces the file `path`. */
covey_status covey_export_image(const covey_jit_image *image, const char *path);

#endif
