#include "cuda/compiler.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "cuda/embedded.h"

/* Both steps generate code, so both are told to contract nothing, flush nothing and divide exactly. The linker
 * optimises fully by default, and that of CUDA 12.0 refuses -O3. */
#define COMPILE_OPTIONS \
    "-dlto", "-rdc=true", "-std=c++17", "--fmad=false", "--ftz=false", "--prec-div=true", "--prec-sqrt=true"
#define LINK_OPTIONS "-lto", "-fma=0", "-ftz=0", "-prec-div=1", "-prec-sqrt=1"
#define MAX_OPTIONS (16 + 2 * COVEY_COMPILER_MAX_DEFINES)

static covey_digest sources_digest;
static pthread_once_t sources_digest_once = PTHREAD_ONCE_INIT;

static void digest_sources(void)
{
    for (const char *const *option = (const char *const[]){COMPILE_OPTIONS, LINK_OPTIONS, NULL}; *option; option++) {
        sources_digest = covey_digest_with(sources_digest, *option);
    }
    for (const covey_embedded_file *file = covey_embedded_files; file->name; file++) {
        sources_digest = covey_digest_with(sources_digest, file->name);
        sources_digest = covey_digest_with(sources_digest, file->text);
    }
}

covey_digest covey_compiler_digest(const covey_jit_job *job)
{
    pthread_once(&sources_digest_once, digest_sources);
    covey_digest digest = sources_digest;
    digest = covey_digest_with(digest, job->source);
    char registers[16];
    snprintf(registers, sizeof registers, "%d", job->max_registers);
    digest = covey_digest_with(digest, registers);
    for (const char *const *define = job->defines; define && *define; define++) {
        digest = covey_digest_with(digest, *define);
    }
    return digest;
}

static int count_options(const char *const *options)
{
    int count = 0;
    while (options[count]) {
        count++;
    }
    return count;
}

/* From 12.9 the compilers keep a cache of their own in the driver, which they would load and initialise for it. */
static const char *no_cache_option(const covey_compiler *compiler)
{
    return compiler->major * 100 + compiler->minor >= 1209 ? "-no-cache" : NULL;
}

static covey_status create_program(const covey_compiler *compiler, const char *source, nvrtcProgram *program)
{
    const covey_embedded_file *main_file = NULL;
    size_t count = 0;
    for (const covey_embedded_file *file = covey_embedded_files; file->name; file++, count++) {
        main_file = strcmp(file->name, source) == 0 ? file : main_file;
    }
    if (!main_file) {
        return covey_fail(COVEY_ERROR_ARGUMENT, "this build of Covey embeds no GPU source named %s", source);
    }
    const char **names = (const char **)calloc(2 * count, sizeof *names);
    if (!names) {
        return covey_fail_memory();
    }
    const char **texts = names + count;
    int header_count = 0;
    for (const covey_embedded_file *file = covey_embedded_files; file->name; file++) {
        if (file != main_file) {
            names[header_count] = file->name;
            texts[header_count++] = file->text;
        }
    }
    const nvrtcResult result =
        compiler->nvrtcCreateProgram(program, main_file->text, source, header_count, texts, names);
    free((void *)names);
    if (result != NVRTC_SUCCESS) {
        return covey_fail(COVEY_ERROR_CUDA, "nvrtcCreateProgram failed on %s with error %d", source, (int)result);
    }
    return COVEY_OK;
}

/* Frees the log, which may be NULL. */
static covey_status fail_with_log(const covey_compiler *compiler, const covey_jit_job *job, const char *step, int error,
                                  char *log)
{
    const covey_status status =
        covey_fail(COVEY_ERROR_CUDA, "CUDA %d.%d could not %s %s for sm_%d (error %d):\n%s", compiler->major,
                   compiler->minor, step, job->name, job->arch, error, log ? log : "");
    free(log);
    return status;
}

static covey_status run_compiler(const covey_compiler *compiler, const covey_jit_job *job, nvrtcProgram program,
                                 covey_jit_image *ir)
{
    char arch[32];
    snprintf(arch, sizeof arch, "-arch=compute_%d", job->arch);
    const char *options[MAX_OPTIONS] = {COMPILE_OPTIONS, arch, no_cache_option(compiler)};
    int count = count_options(options);
    for (const char *const *define = job->defines; define && *define; define++) {
        options[count++] = "-D";
        options[count++] = *define;
    }
    size_t size = 0;
    nvrtcResult result = compiler->nvrtcCompileProgram(program, count, options);
    if (result == NVRTC_SUCCESS) {
        result = compiler->nvrtcGetLTOIRSize(program, &size);
    }
    if (result == NVRTC_SUCCESS) {
        char *bytes = malloc(size);
        result = bytes ? compiler->nvrtcGetLTOIR(program, bytes) : NVRTC_ERROR_OUT_OF_MEMORY;
        if (result == NVRTC_SUCCESS) {
            *ir = (covey_jit_image){bytes, size};
            return COVEY_OK;
        }
        free(bytes);
    }
    if (result == NVRTC_ERROR_OUT_OF_MEMORY) {
        return covey_fail_memory();
    }
    char *log = compiler->nvrtcGetProgramLogSize(program, &size) == NVRTC_SUCCESS ? calloc(size + 1, 1) : NULL;
    if (log) {
        compiler->nvrtcGetProgramLog(program, log);
    }
    return fail_with_log(compiler, job, "compile", (int)result, log);
}

covey_status covey_compiler_compile(const covey_compiler *compiler, const covey_jit_job *job, covey_jit_image *ir)
{
    nvrtcProgram program = NULL;
    COVEY_TRY(create_program(compiler, job->source, &program));
    const covey_status status = run_compiler(compiler, job, program, ir);
    compiler->nvrtcDestroyProgram(&program);
    return status;
}

static covey_status fail_link(const covey_compiler *compiler, const covey_jit_job *job, nvJitLinkHandle linker,
                              nvJitLinkResult result)
{
    size_t size = 0;
    char *log = NULL;
    if (linker && compiler->nvJitLinkGetErrorLogSize(linker, &size) == NVJITLINK_SUCCESS && size > 0) {
        log = calloc(size + 1, 1);
    }
    if (log) {
        compiler->nvJitLinkGetErrorLog(linker, log);
    }
    return fail_with_log(compiler, job, "link", (int)result, log);
}

static covey_status take_output(const covey_compiler *compiler, const covey_jit_job *job, nvJitLinkHandle linker,
                                bool to_ptx, covey_jit_image *image)
{
    size_t size = 0;
    nvJitLinkResult result = to_ptx ? compiler->nvJitLinkGetLinkedPtxSize(linker, &size)
                                    : compiler->nvJitLinkGetLinkedCubinSize(linker, &size);
    if (result != NVJITLINK_SUCCESS) {
        return fail_link(compiler, job, linker, result);
    }
    char *bytes = calloc(size + 1, 1);
    if (!bytes) {
        return covey_fail_memory();
    }
    result = to_ptx ? compiler->nvJitLinkGetLinkedPtx(linker, bytes) : compiler->nvJitLinkGetLinkedCubin(linker, bytes);
    if (result != NVJITLINK_SUCCESS) {
        free(bytes);
        return fail_link(compiler, job, linker, result);
    }
    *image = (covey_jit_image){bytes, to_ptx ? strlen(bytes) : size};
    return COVEY_OK;
}

covey_status covey_compiler_link(const covey_compiler *compiler, const covey_jit_job *job,
                                 const covey_jit_image *inputs, int input_count, bool to_ptx, covey_jit_image *image)
{
    char arch[32];
    char registers[32];
    snprintf(arch, sizeof arch, "-arch=sm_%d", job->arch);
    snprintf(registers, sizeof registers, "-maxrregcount=%d", job->max_registers);
    const char *options[MAX_OPTIONS] = {LINK_OPTIONS, arch, no_cache_option(compiler)};
    int count = count_options(options);
    if (job->max_registers > 0) {
        options[count++] = registers;
    }
    if (to_ptx) {
        options[count++] = "-ptx";
    }
    nvJitLinkHandle linker = NULL;
    nvJitLinkResult result = compiler->nvJitLinkCreate(&linker, (uint32_t)count, options);
    for (int i = 0; i < input_count && result == NVJITLINK_SUCCESS; i++) {
        result = compiler->nvJitLinkAddData(linker, NVJITLINK_INPUT_LTOIR, inputs[i].bytes, inputs[i].size, job->name);
    }
    if (result == NVJITLINK_SUCCESS) {
        result = compiler->nvJitLinkComplete(linker);
    }
    const covey_status status = result == NVJITLINK_SUCCESS ? take_output(compiler, job, linker, to_ptx, image)
                                                            : fail_link(compiler, job, linker, result);
    if (linker) {
        compiler->nvJitLinkDestroy(&linker);
    }
    return status;
}
