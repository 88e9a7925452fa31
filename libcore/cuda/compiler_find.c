#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/log.h"
#include "base/os.h"
#include "cuda/compiler.h"
#include "cuda/library.h"

#define MAX_ARCHS 128

typedef struct loaded_compiler {
    struct loaded_compiler *next;
    covey_compiler compiler;
} loaded_compiler;

/* The state of one search. */
typedef struct search {
    const covey_settings *settings;
    int arch;
    char obstacle[160]; /* why the best candidate so far was passed over */
} search;

/* It only grows, by compare-and-swap at its head. Threads that race may list a compiler twice, which is harmless. */
static loaded_compiler *_Atomic loaded_compilers;

static bool knows_arch(const covey_compiler *compiler, int arch)
{
    int count = 0;
    int archs[MAX_ARCHS];
    if (compiler->nvrtcGetNumSupportedArchs(&count) != NVRTC_SUCCESS || count > MAX_ARCHS ||
        compiler->nvrtcGetSupportedArchs(archs) != NVRTC_SUCCESS) {
        return false;
    }
    for (int i = 0; i < count; i++) {
        if (archs[i] == arch) {
            return true;
        }
    }
    return false;
}

/* NVRTC opens its built-ins by name, which finds them outside the loader's path only if they are already loaded. */
static bool load_builtins(const search *state, const covey_compiler *compiler, void *nvrtc)
{
    char name[64];
    snprintf(name, sizeof name, "libnvrtc-builtins.so.%d.%d", compiler->major, compiler->minor);
    Dl_info found;
    const char *slash = dladdr(dlsym(nvrtc, "nvrtcVersion"), &found) ? strrchr(found.dli_fname, '/') : NULL;
    if (slash) {
        char path[PATH_MAX];
        snprintf(path, sizeof path, "%.*s/%s", (int)(slash - found.dli_fname), found.dli_fname, name);
        if (dlopen(path, RTLD_NOW | RTLD_LOCAL)) {
            return true;
        }
    }
    return covey_library_open(state->settings, name) != NULL;
}

/* A linker reads only IR that is no newer than itself, and exactly then it has the symbols of NVRTC's release. */
static bool bind_versioned(void *library, const covey_compiler *compiler, const char *symbol, void *function)
{
    char versioned[96];
    snprintf(versioned, sizeof versioned, "%s_%d_%d", symbol, compiler->major, compiler->minor);
    return covey_library_bind(library, versioned, function);
}

#define BIND_NVRTC(name, symbol, parameters) bound &= covey_library_bind(library, #symbol, (void *)&compiler->name);
#define BIND_LINKER(name, symbol, parameters) \
    bound &= bind_versioned(library, compiler, #symbol, (void *)&compiler->name);

static bool try_linker(const search *state, int place, covey_compiler *compiler)
{
    char name[64];
    snprintf(name, sizeof name, "libnvJitLink.so.%d", compiler->major);
    void *library = covey_library_open_at(state->settings, place, name);
    if (!library) {
        return false;
    }
    bool bound = true;
    COVEY_NVJITLINK_FUNCTIONS(BIND_LINKER)
    if (!bound) {
        dlclose(library);
    }
    return bound;
}

/* CUDA 12's wheels put the linker in another folder than NVRTC. */
static bool find_linker(const search *state, int nvrtc_place, covey_compiler *compiler)
{
    bool found = try_linker(state, nvrtc_place, compiler);
    for (int place = 0; !found && place < covey_library_place_count(state->settings); place++) {
        found = try_linker(state, place, compiler);
    }
    return found;
}

static bool complete(search *state, int place, void *library, covey_compiler *compiler)
{
    bool bound = true;
    COVEY_NVRTC_FUNCTIONS(BIND_NVRTC)
    if (!bound || compiler->nvrtcVersion(&compiler->major, &compiler->minor) != NVRTC_SUCCESS) {
        return false;
    }
    const char *problem = NULL;
    if (!knows_arch(compiler, state->arch)) {
        problem = "does not know this architecture";
    } else if (!load_builtins(state, compiler, library)) {
        problem = "lacks its libnvrtc-builtins";
    } else if (!find_linker(state, place, compiler)) {
        problem = "has no nvJitLink of the same major version that is at least as new";
    }
    if (problem && !state->obstacle[0]) {
        snprintf(state->obstacle, sizeof state->obstacle, "NVRTC %d.%d %s", compiler->major, compiler->minor, problem);
    }
    return !problem;
}

static bool try_compiler(search *state, int place, int major, covey_compiler *compiler)
{
    char name[64];
    snprintf(name, sizeof name, "libnvrtc.so.%d", major);
    void *library = covey_library_open_at(state->settings, place, name);
    if (!library) {
        return false;
    }
    if (!complete(state, place, library, compiler)) {
        dlclose(library);
        return false;
    }
    return true;
}

/* Adds the folder if it holds `landmark`. */
static bool add_headers(covey_compiler *compiler, const char *root, const char *folder, const char *landmark)
{
    int count = 0;
    while (count < COVEY_COMPILER_MAX_FOLDERS && compiler->header_options[count]) {
        count++;
    }
    char path[PATH_MAX];
    char *option = NULL;
    if (count == COVEY_COMPILER_MAX_FOLDERS || !root || !root[0] ||
        snprintf(path, sizeof path, "%s/%s/%s", root, folder, landmark) >= PATH_MAX || access(path, R_OK) != 0 ||
        asprintf(&option, "-I%s/%s", root, folder) < 0) {
        return false;
    }
    compiler->header_options[count] = option;
    return true;
}

static bool add_toolkit_headers(covey_compiler *compiler, const char *root)
{
    if (!add_headers(compiler, root, "include", "cuda_fp16.h")) {
        return false;
    }
    add_headers(compiler, root, "include/cccl", "cuda/std/version");
    return true;
}

/* Those that came with NVRTC are best. CUDA 12's wheels have a folder each, beside that of NVRTC. */
static void find_headers(covey_compiler *compiler)
{
    void *function = NULL;
    memcpy((void *)&function, (const void *)&compiler->nvrtcVersion, sizeof function);
    Dl_info found;
    char root[PATH_MAX];
    if (!dladdr(function, &found) || !realpath(found.dli_fname, root)) {
        root[0] = '\0';
    }
    for (int level = 0; level < 2 && strrchr(root, '/'); level++) {
        *strrchr(root, '/') = '\0';
    }
    if (add_headers(compiler, root, "../cuda_runtime/include", "cuda_fp16.h")) {
        add_headers(compiler, root, "../cuda_nvcc/include", "crt/host_defines.h");
        add_headers(compiler, root, "../cuda_cccl/include", "cuda/std/version");
        return;
    }
    const char *const toolkits[] = {root, secure_getenv("CUDA_HOME"), secure_getenv("CUDA_PATH"), "/usr/local/cuda"};
    for (size_t i = 0; i < sizeof toolkits / sizeof *toolkits; i++) {
        if (add_toolkit_headers(compiler, toolkits[i])) {
            return;
        }
    }
}

static covey_status remember(const covey_compiler *found, const covey_compiler **compiler)
{
    loaded_compiler *loaded = malloc(sizeof *loaded);
    if (!loaded) {
        return covey_fail_memory();
    }
    *loaded = (loaded_compiler){loaded_compilers, *found};
    find_headers(&loaded->compiler);
    while (!atomic_compare_exchange_weak(&loaded_compilers, &loaded->next, loaded)) {
    }
    covey_log(COVEY_LOG_INFO, "loaded NVRTC %d.%d", found->major, found->minor);
    *compiler = &loaded->compiler;
    return COVEY_OK;
}

covey_status covey_compiler_find(const covey_settings *settings, int arch, int newest_major,
                                 const covey_compiler **compiler)
{
    for (const loaded_compiler *loaded = loaded_compilers; loaded; loaded = loaded->next) {
        if (loaded->compiler.major <= newest_major && knows_arch(&loaded->compiler, arch)) {
            *compiler = &loaded->compiler;
            return COVEY_OK;
        }
    }
    search state = {.settings = settings, .arch = arch};
    for (int place = 0; place < covey_library_place_count(settings); place++) {
        for (int major = newest_major; major >= COVEY_CUDA_OLDEST_MAJOR; major--) {
            covey_compiler found = {0};
            if (try_compiler(&state, place, major, &found)) {
                return remember(&found, compiler);
            }
        }
    }
    const char *missing = newest_major == COVEY_CUDA_OLDEST_MAJOR
                              ? "NVRTC 12, the newest that this driver can use, was not found"
                              : "NVRTC 12 or 13 was not found";
    return covey_fail(COVEY_ERROR_UNAVAILABLE,
                      "cannot compile GPU kernels for sm_%d: %s; for Python, run pip install 'covey[cuda%d]'; "
                      "otherwise name a folder with NVRTC and nvJitLink, from the CUDA toolkit or NVIDIA's wheels, in "
                      "COVEY_CUDA_LIBRARY_PATH",
                      arch, state.obstacle[0] ? state.obstacle : missing, newest_major);
}
