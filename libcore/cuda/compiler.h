/* NVRTC and nvJitLink, found as a pair that fits together. */
#ifndef COVEY_CUDA_COMPILER_H
#define COVEY_CUDA_COMPILER_H

#include "cuda/driver.h"
#include "cuda/embedded.h"
#include "cuda/jit.h"

#define COVEY_CUDA_OLDEST_MAJOR 12
#define COVEY_CUDA_NEWEST_MAJOR 13
#define COVEY_COMPILER_MAX_OPTIONS 256 /* of the caller's, or a job's defines */
#define COVEY_COMPILER_MAX_FOLDERS 6

typedef struct covey_compiler {
    int major, minor;                                 /* NVRTC's */
    char *header_options[COVEY_COMPILER_MAX_FOLDERS]; /* -I options for NVIDIA's headers, until NULL */
    COVEY_NVRTC_FUNCTIONS(COVEY_NVRTC_MEMBER)
    COVEY_NVJITLINK_FUNCTIONS(COVEY_NVJITLINK_MEMBER)
} covey_compiler;

/* Words for a compiler, which must outlive the list. It has room for the caller's and all of Covey's own. */
typedef struct covey_words {
    int count;
    const char *words[(2 * COVEY_COMPILER_MAX_OPTIONS) + 32];
} covey_words;

/* What the two steps share. */
typedef struct covey_compiler_step {
    const char *name; /* for errors */
    int arch;
    char arch_suffix; /* the 'a' of sm_90a, or 0 */
    covey_code_kind output;
    bool has_callers_code; /* it then finds NVIDIA's headers, and fails with COVEY_ERROR_COMPILE */
    covey_words options;
} covey_compiler_step;

typedef struct covey_source {
    const char *name, *text;
    const char *library_root;                /* it can include this embedded file, and those that that includes */
    const covey_embedded_file *extra_header; /* or NULL */
    const char *entry;                       /* NULL, or a C++ name to instantiate and lower */
} covey_source;

/* Finds one that knows `arch`, of CUDA `newest_major` or older. It stays loaded. */
covey_status covey_compiler_find(const covey_settings *settings, int arch, int newest_major,
                                 const covey_compiler **compiler);

void covey_words_add(covey_words *list, const char *word);
void covey_words_add_all(covey_words *list, const char *const *words); /* until NULL; takes NULL */

/* Compiles to LTO-IR, PTX or a cubin. Given an entry, it stores its lowered name, from malloc. */
covey_status covey_compiler_compile(const covey_compiler *compiler, const covey_compiler_step *step,
                                    const covey_source *source, covey_jit_image *image, char **lowered);

/* Links LTO-IR and PTX to a cubin or to PTX. Kernels with no `entry` in their name are dropped, unless that is NULL. */
covey_status covey_compiler_link(const covey_compiler *compiler, const covey_compiler_step *step,
                                 const covey_code *inputs, size_t input_count, const char *entry,
                                 covey_jit_image *image);

#endif
