/* What NVRTC builds in, for clang without a CUDA toolkit. */
