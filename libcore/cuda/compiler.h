/* NVRTC and nvJitLink, found as a pair that fits together. */
#ifndef COVEY_CUDA_COMPILER_H
#define COVEY_CUDA_COMPILER_H

#include "base/digest.h"
#include "cuda/driver.h"
#include "cuda/jit.h"

#define COVEY_CUDA_OLDEST_MAJOR 12
#define COVEY_CUDA_NEWEST_MAJOR 13
#define COVEY_COMPILER_MAX_DEFINES 64

typedef struct covey_compiler {
    int major, minor; /* NVRTC's */
    COVEY_NVRTC_FUNCTIONS(COVEY_NVRTC_MEMBER)
    COVEY_NVJITLINK_FUNCTIONS(COVEY_NVJITLINK_MEMBER)
} covey_compiler;

/* Finds one that knows `arch`, of CUDA `newest_major` or older. It stays loaded. */
covey_status covey_compiler_find(const covey_settings *settings, int arch, int newest_major,
                                 const covey_compiler **compiler);

/* A digest of everything but the architecture and the compiler that decides what the job turns into. */
covey_digest covey_compiler_digest(const covey_jit_job *job);

/* Compiles the job's source to LTO-IR. */
covey_status covey_compiler_compile(const covey_compiler *compiler, const covey_jit_job *job, covey_jit_image *ir);

/* Links to a cubin, or to PTX whose size leaves its terminator out. */
covey_status covey_compiler_link(const covey_compiler *compiler, const covey_jit_job *job,
                                 const covey_jit_image *inputs, int input_count, bool to_ptx, covey_jit_image *image);

#endif
