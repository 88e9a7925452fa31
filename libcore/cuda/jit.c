#include "cuda/jit.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/log.h"
#include "base/os.h"
#include "cuda/cache.h"
#include "cuda/compiler.h"

#define NAME_CHARACTERS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_"
#define OLDEST_ARCH 75

/* The device library's LTO-IR, kept for the life of the process. */
typedef struct kept_library {
    struct kept_library *next;
    covey_digest key;
    covey_jit_image ir;
} kept_library;

typedef struct build {
    const covey_compiler *compiler;
    const covey_cache *cache; /* NULL for none */
    const covey_jit_job *job;
    bool to_ptx;
} build;

typedef struct library_task {
    build build;
    covey_jit_job job;
    covey_cache_entry entry;
    const covey_jit_image *ir; /* or NULL, with the error */
    covey_error error;
} library_task;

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

static const covey_jit_image *find_kept(const covey_digest *key)
{
    for (const kept_library *kept = kept_libraries; kept; kept = kept->next) {
        if (memcmp(&kept->key, key, sizeof *key) == 0) {
            return &kept->ir;
        }
    }
    return NULL;
}

static covey_status compile_library(const void *context, covey_jit_image *ir)
{
    const build *work = context;
    covey_log(COVEY_LOG_INFO, "compiling the device library for sm_%d", work->job->arch);
    return covey_compiler_compile(work->compiler, work->job, ir);
}

static covey_status obtain_library(library_task *task)
{
    kept_library *kept = calloc(1, sizeof *kept);
    if (!kept) {
        return covey_fail_memory();
    }
    const build *work = &task->build;
    const covey_status status =
        work->cache ? covey_cache_read_or_make(work->cache, &task->entry, compile_library, work, &kept->ir)
                    : compile_library(work, &kept->ir);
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
    library_task *task = argument;
    if (obtain_library(task) != COVEY_OK) {
        task->error = *covey_error_current();
    }
    return NULL;
}

static void plan_library(const build *kernel, library_task *task)
{
    const covey_compiler *compiler = kernel->compiler;
    task->job = (covey_jit_job){.name = "covey_device", .source = "covey_device.cu", .arch = kernel->job->arch};
    task->build = (build){.compiler = compiler, .cache = kernel->cache, .job = &task->job};
    /* Unlike a cubin, IR does not suit an older release of the same major version. */
    char minor[16];
    snprintf(minor, sizeof minor, "%d", compiler->minor);
    const covey_digest content = covey_digest_with(covey_compiler_digest(&task->job), minor);
    task->entry = covey_cache_name(task->job.name, task->job.arch, compiler->major, &content);
    task->ir = find_kept(&task->entry.key);
}

static covey_status compile_and_link(const void *context, covey_jit_image *image)
{
    const build *work = context;
    const uint64_t start = covey_now();
    library_task library;
    plan_library(work, &library);
    pthread_t thread;
    const bool in_parallel =
        !library.ir && covey_thread_start(&thread, "covey-jit", run_library_task, &library) == COVEY_OK;
    covey_jit_image inputs[2] = {0};
    covey_status status = covey_compiler_compile(work->compiler, work->job, &inputs[0]);
    if (in_parallel) {
        pthread_join(thread, NULL);
    } else if (!library.ir && status == COVEY_OK) {
        run_library_task(&library);
    }
    if (status != COVEY_OK) {
        return status;
    }
    if (library.ir) {
        inputs[1] = *library.ir;
        status = covey_compiler_link(work->compiler, work->job, inputs, 2, work->to_ptx, image);
    } else {
        status = covey_error_restore(&library.error);
    }
    free(inputs[0].bytes);
    if (status == COVEY_OK) {
        covey_log(COVEY_LOG_INFO, "compiled %s for sm_%d in %d ms", work->job->name, work->job->arch,
                  (int)((covey_now() - start) / COVEY_MILLISECOND));
    }
    return status;
}

static covey_status make_kernel(const void *context, covey_jit_image *image)
{
    pthread_once(&fork_handler_once, install_fork_handler);
    builds_running++;
    const covey_status status = compile_and_link(context, image);
    builds_running--;
    return status;
}

static covey_status check_job(const covey_jit_job *job)
{
    if (!job->name[0] || job->name[strspn(job->name, NAME_CHARACTERS)]) {
        return covey_fail(COVEY_ERROR_ARGUMENT, "a kernel's name has letters, digits and underscores, unlike \"%s\"",
                          job->name);
    }
    if (job->arch < OLDEST_ARCH) {
        return covey_fail(COVEY_ERROR_ARGUMENT, "Covey's kernels need sm_%d or later, not sm_%d (write sm_90 as 90)",
                          OLDEST_ARCH, job->arch);
    }
    for (int count = 0; job->defines && job->defines[count]; count++) {
        if (count == COVEY_COMPILER_MAX_DEFINES) {
            return covey_fail(COVEY_ERROR_ARGUMENT, "%s has over %d defines", job->name, COVEY_COMPILER_MAX_DEFINES);
        }
    }
    return COVEY_OK;
}

/* A driver runs machine code of its own major version and of older ones. Without one, nothing will run here. */
static int newest_usable_major(void)
{
    const int major = covey_cuda_is_present() ? covey_cuda.version / 1000 : COVEY_CUDA_NEWEST_MAJOR;
    return major < COVEY_CUDA_NEWEST_MAJOR ? major : COVEY_CUDA_NEWEST_MAJOR;
}

static covey_status find_compiler(const covey_settings *settings, build *work)
{
    if (forked_during_build) {
        covey_fail(COVEY_ERROR_STATE, "this process was forked while its parent was compiling a GPU kernel, so "
                                      "it cannot compile; start it afresh instead");
        return COVEY_ERROR_STATE;
    }
    return covey_compiler_find(settings, work->job->arch, newest_usable_major(), &work->compiler);
}

covey_status covey_jit_build(const covey_settings *settings, const covey_jit_job *job, const char *directory,
                             covey_jit_image *image)
{
    *image = (covey_jit_image){0};
    COVEY_TRY(check_job(job));
    covey_cache cache;
    COVEY_TRY(covey_cache_choose(settings, directory, &cache));
    const covey_digest content = covey_compiler_digest(job);
    /* A named directory is filled for other machines, so another major version's image is no reason to stop. */
    for (int major = newest_usable_major(); !directory && major >= COVEY_CUDA_OLDEST_MAJOR; major--) {
        const covey_cache_entry entry = covey_cache_name(job->name, job->arch, major, &content);
        if (covey_cache_read(&cache, &entry, image)) {
            return COVEY_OK;
        }
    }
    build work = {.cache = &cache, .job = job};
    COVEY_TRY(find_compiler(settings, &work));
    const covey_cache_entry entry = covey_cache_name(job->name, job->arch, work.compiler->major, &content);
    return covey_cache_read_or_make(&cache, &entry, make_kernel, &work, image);
}

covey_status covey_jit_build_ptx(const covey_settings *settings, const covey_jit_job *job, covey_jit_image *image)
{
    *image = (covey_jit_image){0};
    COVEY_TRY(check_job(job));
    build work = {.job = job, .to_ptx = true};
    COVEY_TRY(find_compiler(settings, &work));
    return make_kernel(&work, image);
}
