/* The GPU source files that the build embeds, from kernels/ and bindings/ir/. */
#ifndef COVEY_CUDA_EMBEDDED_H
#define COVEY_CUDA_EMBEDDED_H

#include <stddef.h>

typedef struct covey_embedded_file {
    const char *name; /* the base name */
    const char *text; /* terminated */
    size_t size;      /* without the terminator */
} covey_embedded_file;

/* Ends with a NULL name. */
extern const covey_embedded_file covey_embedded_files[];

#endif
