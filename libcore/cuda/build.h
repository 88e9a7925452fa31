/* What every build shares: the look in the cache, the choice of a compiler, and the device library. */
#ifndef COVEY_CUDA_BUILD_H
#define COVEY_CUDA_BUILD_H

#include <pthread.h>

#include "base/error.h"
#include "cuda/cache.h"
#include "cuda/compiler.h"

#define COVEY_LIBRARY_SOURCE "covey_device.cu"
#define COVEY_LIBRARY_HEADER "covey_device.h"

/* The options of Covey's own code, each until NULL. */
extern const char *const covey_strict_compile_options[];
extern const char *const covey_strict_link_options[];

typedef struct covey_build covey_build;

struct covey_build {
    const char *name; /* for cache files: letters, digits and underscores */
    int arch;
    const covey_digest
        *content;          /* of all that `make` reads besides the embedded files; NULL if it is not to be cached */
    const char *directory; /* as for covey_jit_build */
    covey_status (*make)(const covey_build *build, covey_jit_image *image);
    const void *context;
    /* These are set for `make`. */
    const covey_compiler *compiler;
    const covey_cache *cache;
};

/* The device library's LTO-IR on its way. */
typedef struct covey_library_task {
    const covey_build *build;
    covey_jit_library library;
    covey_cache_entry entry;
    bool has_thread;
    pthread_t thread;
    const covey_jit_image *ir; /* or NULL, with the error */
    covey_error error;
} covey_library_task;

covey_status covey_build_check_arch(int arch);

/* Reads the result from a cache, or else loads a compiler and makes it. */
covey_status covey_build_run(const covey_settings *settings, covey_build build, covey_jit_image *image);

/* The macro that selects a build of the library, as an option; NULL if it needs none. */
const char *covey_library_define(covey_jit_library library);

/* Compiles it now, to LTO-IR or to PTX that can be linked. */
covey_status covey_library_compile(const covey_build *build, covey_jit_library library, covey_code_kind kind,
                                   covey_jit_image *image);

/* Gives PTX of only the functions that `users`, which are text, name. A linker that has PTX among its inputs would
 * spend seconds on making machine code of all the rest. */
covey_status covey_library_compile_part(const covey_build *build, covey_jit_library library, const covey_code *users,
                                        size_t user_count, covey_jit_image *ptx);

/* The library compiles on another thread between these two. `status` is that of the work in between, and is passed on
 * if it is a failure. The IR lasts as long as the process. */
void covey_library_start(const covey_build *build, covey_jit_library library, covey_library_task *task);
covey_status covey_library_finish(covey_library_task *task, covey_status status, covey_code *ir);

#endif
