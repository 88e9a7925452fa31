#include "cuda/build.h"

#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/log.h"
#include "base/os.h"

#define OLDEST_ARCH 75

/* Both steps generate code, so both are told to contract nothing, flush nothing and divide exactly. */
const char *const covey_strict_compile_options[] = {"-std=c++17",      "--fmad=false",     "--ftz=false",
                                                    "--prec-div=true", "--prec-sqrt=true", NULL};
const char *const covey_strict_link_options[] = {"-fma=0", "-ftz=0", "-prec-div=1", "-prec-sqrt=1", NULL};

static const struct {
    const char *name, *define;
} libraries[] = {
    [COVEY_JIT_LIBRARY_CALLS] = {"covey_device", "-DCOVEY_DEVICE_CALLS_ONLY"},
    [COVEY_JIT_LIBRARY_WHOLE] = {"covey_device_whole", NULL},
    [COVEY_JIT_LIBRARY_CHECKED] = {"covey_device_checked", "-DCOVEY_DEVICE_CHECKED"},
};

/* The device library's LTO-IR, kept for the life of the process. */
typedef struct kept_library {
    struct kept_library *next;
    covey_digest key;
    covey_jit_image ir;
} kept_library;

/* It only grows, by compare-and-swap at its head. */
static kept_library *_Atomic kept_libraries;

/* The compilers hold locks of their own, which a fork would leave taken for ever in the child. */
static _Atomic int builds_running;
static bool forked_during_build;
static pthread_once_t fork_handler_once = PTHREAD_ONCE_INIT;

static void after_fork_in_child(void)
{
    forked_during_build |= builds_running > 0;
}

static void install_fork_handler(void)
{
    pthread_atfork(NULL, NULL, after_fork_in_child);
}

/* Adds what is the same for all builds. */
static covey_digest with_own_code(covey_digest content)
{
    const covey_digest both[] = {content, covey_embedded_digest()};
    covey_digest digest = covey_digest_of(both, sizeof both);
    for (const char *const *option = covey_strict_compile_options; *option; option++) {
        digest = covey_digest_with(digest, *option);
    }
    for (const char *const *option = covey_strict_link_options; *option; option++) {
        digest = covey_digest_with(digest, *option);
    }
    return digest;
}

/* ---- The device library ---------------------------------------------------------------------------------------- */

const char *covey_library_define(covey_jit_library library)
{
    return libraries[library].define;
}

static covey_status compile_library(const covey_build *build, covey_jit_library library, covey_code_kind kind,
                                    const char *name, const char *text, covey_jit_image *image)
{
    covey_log(COVEY_LOG_INFO, "compiling the device library for sm_%d", build->arch);
    covey_compiler_step step = {.name = "the device library", .arch = build->arch, .output = kind};
    covey_words_add_all(&step.options, covey_strict_compile_options);
    if (libraries[library].define) {
        covey_words_add(&step.options, libraries[library].define);
    }
    if (kind == COVEY_CODE_PTX) {
        covey_words_add(&step.options, "-rdc=true");
    }
    const covey_source source = {.name = name, .text = text, .library_root = COVEY_LIBRARY_SOURCE};
    return covey_compiler_compile(build->compiler, &step, &source, image, NULL);
}

covey_status covey_library_compile(const covey_build *build, covey_jit_library library, covey_code_kind kind,
                                   covey_jit_image *image)
{
    const covey_embedded_file *file = covey_embedded_find(COVEY_LIBRARY_SOURCE);
    return compile_library(build, library, kind, file->name, file->text, image);
}

static bool is_named(const char *name, size_t length, const covey_code *users, size_t user_count)
{
    for (const covey_code *user = users; user < users + user_count; user++) {
        const char *end = (const char *)user->bytes + user->size;
        for (const char *at = user->bytes; (at = memmem(at, (size_t)(end - at), name, length)); at += length) {
            if (at[length] != '_' && !isalnum((unsigned char)at[length])) {
                return true;
            }
        }
    }
    return false;
}

/* Every function is made inline, so that only those whose address is taken are compiled. */
static void write_part(const covey_code *users, size_t user_count, FILE *output)
{
    fputs("#include \"" COVEY_LIBRARY_HEADER "\"\n"
          "#undef COVEY_DEVICE_API\n"
          "#define COVEY_DEVICE_API extern \"C\" __device__ inline\n"
          "#include \"" COVEY_LIBRARY_SOURCE "\"\n"
          "__device__ void covey_library_keep(void *volatile *kept)\n{\n",
          output);
    for (const char *at = covey_embedded_find(COVEY_LIBRARY_HEADER)->text; (at = strstr(at + 1, "covey_device_"));) {
        const size_t length = strspn(at, "abcdefghijklmnopqrstuvwxyz0123456789_");
        if (at[length] == '(' && is_named(at, length, users, user_count)) {
            fprintf(output, "    *kept = (void *)%.*s;\n", (int)length, at);
        }
    }
    fputs("}\n", output);
}

covey_status covey_library_compile_part(const covey_build *build, covey_jit_library library, const covey_code *users,
                                        size_t user_count, covey_jit_image *ptx)
{
    char *text = NULL;
    size_t size = 0;
    FILE *output = open_memstream(&text, &size);
    if (!output) {
        return covey_fail_memory();
    }
    write_part(users, user_count, output);
    const bool failed = ferror(output) != 0;
    const covey_status status = fclose(output) != 0 || failed
                                    ? covey_fail_memory()
                                    : compile_library(build, library, COVEY_CODE_PTX, "part.cu", text, ptx);
    free(text);
    return status;
}

static const covey_jit_image *find_kept(const covey_digest *key)
{
    for (const kept_library *kept = kept_libraries; kept; kept = kept->next) {
        if (memcmp(&kept->key, key, sizeof *key) == 0) {
            return &kept->ir;
        }
    }
    return NULL;
}

static covey_status make_library(const void *context, covey_jit_image *ir)
{
    const covey_library_task *task = context;
    return covey_library_compile(task->build, task->library, COVEY_CODE_LTO_IR, ir);
}

static covey_status obtain_library(covey_library_task *task)
{
    kept_library *kept = calloc(1, sizeof *kept);
    if (!kept) {
        return covey_fail_memory();
    }
    const covey_status status =
        covey_cache_read_or_make(task->build->cache, &task->entry, make_library, task, &kept->ir);
    if (status != COVEY_OK) {
        free(kept);
        return status;
    }
    kept->key = task->entry.key;
    kept->next = kept_libraries;
    while (!atomic_compare_exchange_weak(&kept_libraries, &kept->next, kept)) {
    }
    task->ir = &kept->ir;
    return COVEY_OK;
}

static void *run_library_task(void *argument)
{
    covey_library_task *task = argument;
    if (obtain_library(task) != COVEY_OK) {
        task->error = *covey_error_current();
    }
    return NULL;
}

void covey_library_start(const covey_build *build, covey_jit_library library, covey_library_task *task)
{
    *task = (covey_library_task){.build = build, .library = library};
    /* Unlike a cubin, IR does not suit an older release of the same major version. */
    char variant[64];
    const int length = snprintf(variant, sizeof variant, "%s %d", libraries[library].name, build->compiler->minor);
    const covey_digest content = with_own_code(covey_digest_of(variant, (size_t)length));
    task->entry = covey_cache_name(libraries[library].name, build->arch, build->compiler->major, &content);
    task->ir = find_kept(&task->entry.key);
    task->has_thread = !task->ir && covey_thread_start(&task->thread, "covey-jit", run_library_task, task) == COVEY_OK;
}

covey_status covey_library_finish(covey_library_task *task, covey_status status, covey_code *ir)
{
    if (task->has_thread) {
        pthread_join(task->thread, NULL);
    } else if (!task->ir && status == COVEY_OK) {
        run_library_task(task);
    }
    if (status != COVEY_OK) {
        return status;
    }
    if (!task->ir) {
        return covey_error_restore(&task->error);
    }
    *ir = (covey_code){COVEY_CODE_LTO_IR, "the device library", task->ir->bytes, task->ir->size};
    return COVEY_OK;
}

/* ---- Builds ---------------------------------------------------------------------------------------------------- */

covey_status covey_build_check_arch(int arch)
{
    if (arch < OLDEST_ARCH) {
        return covey_fail(COVEY_ERROR_ARGUMENT, "Covey's kernels need sm_%d or later, not sm_%d (write sm_90 as 90)",
                          OLDEST_ARCH, arch);
    }
    return COVEY_OK;
}

/* A driver runs machine code of its own major version and of older ones. Without one, nothing will run here. */
static int newest_usable_major(void)
{
    const int major = covey_cuda_is_present() ? covey_cuda.version / 1000 : COVEY_CUDA_NEWEST_MAJOR;
    return major < COVEY_CUDA_NEWEST_MAJOR ? major : COVEY_CUDA_NEWEST_MAJOR;
}

static covey_status make_counted(const void *context, covey_jit_image *image)
{
    const covey_build *build = context;
    const uint64_t start = covey_now();
    pthread_once(&fork_handler_once, install_fork_handler);
    builds_running++;
    const covey_status status = build->make(build, image);
    builds_running--;
    if (status == COVEY_OK) {
        covey_log(COVEY_LOG_INFO, "compiled %s for sm_%d in %d ms", build->name, build->arch,
                  (int)((covey_now() - start) / COVEY_MILLISECOND));
    }
    return status;
}

static bool read_any_major(const covey_build *build, const covey_digest *content, covey_jit_image *image)
{
    for (int major = newest_usable_major(); major >= COVEY_CUDA_OLDEST_MAJOR; major--) {
        const covey_cache_entry entry = covey_cache_name(build->name, build->arch, major, content);
        if (covey_cache_read(build->cache, &entry, image)) {
            return true;
        }
    }
    return false;
}

covey_status covey_build_run(const covey_settings *settings, covey_build build, covey_jit_image *image)
{
    *image = (covey_jit_image){0};
    COVEY_TRY(covey_build_check_arch(build.arch));
    covey_cache cache;
    COVEY_TRY(covey_cache_choose(settings, build.directory, &cache));
    build.cache = &cache;
    const covey_digest content = with_own_code(build.content ? *build.content : (covey_digest){0});
    /* A named directory is filled for other machines, so another major version's image is no reason to stop. */
    if (build.content && !build.directory && read_any_major(&build, &content, image)) {
        return COVEY_OK;
    }
    if (forked_during_build) {
        return covey_fail(COVEY_ERROR_STATE, "this process was forked while its parent was compiling a GPU kernel, so "
                                             "it cannot compile; start it afresh instead");
    }
    COVEY_TRY(covey_compiler_find(settings, build.arch, newest_usable_major(), &build.compiler));
    if (!build.content) {
        return make_counted(&build, image);
    }
    const covey_cache_entry entry = covey_cache_name(build.name, build.arch, build.compiler->major, &content);
    return covey_cache_read_or_make(&cache, &entry, make_counted, &build, image);
}
