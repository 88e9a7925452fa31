/* Runs clang, where it is installed. */
#ifndef COVEY_CUDA_CLANG_H
#define COVEY_CUDA_CLANG_H

#include "cuda/jit.h"

/* Compiles source that includes nothing to LLVM bitcode. It needs no CUDA toolkit. */
covey_status covey_clang_compile(const covey_jit_image *source, int arch, covey_jit_image *bitcode);

#endif
