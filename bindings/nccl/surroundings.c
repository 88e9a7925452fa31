#include "surroundings.h"

#include <dlfcn.h>
#include <limits.h>
#include <link.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "error.h"

enum { BUILT_WITH = COVEY_VERSION_MAJOR * 10000 + COVEY_VERSION_MINOR * 100 + COVEY_VERSION_PATCH };

static const char *file_of(const void *function_pointer)
{
    void *address = NULL;
    memcpy((void *)&address, function_pointer, sizeof address);
    Dl_info found;
    return dladdr(address, &found) && found.dli_fname ? found.dli_fname : "";
}

static const char *layer_file(void)
{
    ncclResult_t (*const function)(const char *) = nccl_surroundings_prepare;
    return file_of((const void *)&function);
}

static const char *core_file(void)
{
    int (*const function)(void) = covey_version;
    return file_of((const void *)&function);
}

/* CUDA 13's wheels share a folder, and CUDA 12's have one each. */
static void announce_wheels_in(const char *packages, int length)
{
    static const char *const folders[] = {"cu13", "cuda_nvrtc", "nvjitlink"};
    for (size_t i = 0; i < sizeof folders / sizeof *folders; i++) {
        char path[PATH_MAX];
        if (snprintf(path, sizeof path, "%.*s/nvidia/%s/lib", length, packages, folders[i]) < PATH_MAX &&
            access(path, X_OK) == 0) {
            (void)covey_library_path_add(path); /* if it fails, the search for NVRTC says what to do */
        }
    }
}

/* Python's own list of folders is out of reach, but each extension module that is loaded reveals one. */
static int announce_wheels_beside(struct dl_phdr_info *library, size_t size, void *context)
{
    (void)size;
    static const char ending[] = "-packages/";
    const char **previous = context;
    const char *found = strstr(library->dlpi_name, ending);
    const int length = found ? (int)(found - library->dlpi_name + sizeof ending - 2) : 0;
    if (length && strncmp(*previous, library->dlpi_name, (size_t)length + 1) != 0) {
        announce_wheels_in(library->dlpi_name, length);
        *previous = library->dlpi_name;
    }
    return 0;
}

/* The loader gives every user of the core the first one that it loaded, so there is never a second. */
static void warn_of_another_core(const char *layer)
{
    char own[PATH_MAX + 32];
    snprintf(own, sizeof own, "%.*s/../libcovey.so.%d", (int)(strrchr(layer, '/') - layer), layer, COVEY_VERSION_MAJOR);
    struct stat expected, loaded;
    if (stat(own, &expected) == 0 && stat(core_file(), &loaded) == 0 && expected.st_size != loaded.st_size) {
        fprintf(stderr,
                "covey: %s runs on the core %s, which is not the one that it came with; take both from one "
                "installation, as covey run --nccl does\n",
                layer, core_file());
    }
}

static void look_around(void)
{
    char layer[PATH_MAX];
    if (realpath(layer_file(), layer)) {
        warn_of_another_core(layer);
        const char *in_wheel = strstr(layer, "/covey/lib/nccl/libnccl.so");
        if (in_wheel) {
            announce_wheels_in(layer, (int)(in_wheel - layer));
        }
    }
    const char *previous = "";
    dl_iterate_phdr(announce_wheels_beside, (void *)&previous);
}

ncclResult_t nccl_surroundings_prepare(const char *function)
{
    const int version = covey_version();
    if (version < BUILT_WITH) {
        return nccl_fail(ncclSystemError,
                         "%s: %s needs Covey %d.%d.%d, but this process has loaded %d.%d.%d from %s; take both from "
                         "one installation, as covey run --nccl does",
                         function, layer_file(), COVEY_VERSION_MAJOR, COVEY_VERSION_MINOR, COVEY_VERSION_PATCH,
                         version / 10000, version / 100 % 100, version % 100, core_file());
    }
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, look_around);
    return ncclSuccess;
}
