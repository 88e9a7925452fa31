/* Turns embedded kernel source into machine code: NVRTC makes LTO-IR of the kernel and of the device library, and
 * nvJitLink links the two. Results are cached on disk by content. None of this needs a GPU or the driver. */
#ifndef COVEY_CUDA_JIT_H
#define COVEY_CUDA_JIT_H

#include "base/settings.h"
#include "covey.h"

/* The builds of the device library. */
typedef enum covey_jit_library {
    COVEY_JIT_LIBRARY_CALLS = 0, /* only what collectives and messages need, which compiles sooner */
    COVEY_JIT_LIBRARY_WHOLE = 1,
    COVEY_JIT_LIBRARY_CHECKED = 2
} covey_jit_library;

typedef struct covey_jit_job {
    const char *name;           /* for cache files and errors: letters, digits and underscores */
    const char *source;         /* an embedded file, by its base name: "collectives.cu" */
    const char *const *defines; /* "NAME=value", until NULL */
    int arch;
    int max_registers; /* a thread's; 0 for no limit */
    covey_jit_library library;
    /* NULL, or one more file that the source can include, which holds the caller's code. The job then fails with
     * COVEY_ERROR_COMPILE, and finds NVIDIA's headers. The log quotes the lines that #line directives number. */
    const char *header_name, *header_text;
} covey_jit_job;

typedef struct covey_jit_image {
    void *bytes; /* from malloc */
    size_t size;
} covey_jit_image;

/* Gives a cubin, from a cache if one has it; a hit loads no compiler. Safe from many threads and processes at once, of
 * which only one compiles. With `directory` set, that is the only cache, and failing to write it is an error. */
covey_status covey_jit_build(const covey_settings *settings, const covey_jit_job *job, const char *directory,
                             covey_jit_image *image);

/* Gives the linked PTX, uncached. */
covey_status covey_jit_build_ptx(const covey_settings *settings, const covey_jit_job *job, covey_jit_image *image);

#endif
