#include "cuda/jit.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "cuda/build.h"
#include "cuda/includes.h"

#define NAME_CHARACTERS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_"

static covey_compiler_step step_for(const covey_jit_job *job, covey_code_kind output)
{
    return (covey_compiler_step){
        .name = job->name, .arch = job->arch, .output = output, .has_callers_code = job->header_text != NULL};
}

static covey_status compile_job(const covey_build *build, const covey_jit_job *job, covey_jit_image *ir)
{
    covey_compiler_step step = step_for(job, COVEY_CODE_LTO_IR);
    covey_words_add_all(&step.options, covey_strict_compile_options);
    for (const char *const *define = job->defines; define && *define; define++) {
        covey_words_add(&step.options, "-D");
        covey_words_add(&step.options, *define);
    }
    if (job->header_text) {
        covey_words_add(&step.options, "-default-device"); /* the caller's functions need no __device__ */
    }
    const covey_embedded_file header = {.name = job->header_name, .text = job->header_text};
    const covey_source source = {.name = job->source,
                                 .text = covey_embedded_find(job->source)->text,
                                 .library_root = job->source,
                                 .extra_header = job->header_text ? &header : NULL};
    return covey_compiler_compile(build->compiler, &step, &source, ir, NULL);
}

static covey_status compile_and_link(const covey_build *build, covey_code_kind output, covey_jit_image *image)
{
    const covey_jit_job *job = build->context;
    covey_library_task library;
    covey_library_start(build, job->library, &library);
    covey_jit_image ir = {0};
    covey_code inputs[2] = {0};
    covey_status status = covey_library_finish(&library, compile_job(build, job, &ir), &inputs[1]);
    if (status == COVEY_OK) {
        covey_compiler_step step = step_for(job, output);
        covey_words_add_all(&step.options, covey_strict_link_options);
        char registers[32];
        snprintf(registers, sizeof registers, "-maxrregcount=%d", job->max_registers);
        if (job->max_registers > 0) {
            covey_words_add(&step.options, registers);
        }
        inputs[0] = (covey_code){COVEY_CODE_LTO_IR, job->name, ir.bytes, ir.size};
        status = covey_compiler_link(build->compiler, &step, inputs, 2, NULL, image);
    }
    free(ir.bytes);
    return status;
}

static covey_status make_cubin(const covey_build *build, covey_jit_image *image)
{
    return compile_and_link(build, COVEY_CODE_CUBIN, image);
}

static covey_status make_ptx(const covey_build *build, covey_jit_image *image)
{
    return compile_and_link(build, COVEY_CODE_PTX, image);
}

static covey_status check_job(const covey_jit_job *job)
{
    if (!job->name[0] || job->name[strspn(job->name, NAME_CHARACTERS)]) {
        return covey_fail(COVEY_ERROR_ARGUMENT, "a kernel's name has letters, digits and underscores, unlike \"%s\"",
                          job->name);
    }
    if (!covey_embedded_find(job->source)) {
        return covey_fail(COVEY_ERROR_ARGUMENT, "this build of Covey embeds no GPU source named %s", job->source);
    }
    for (int count = 0; job->defines && job->defines[count]; count++) {
        if (count == COVEY_COMPILER_MAX_OPTIONS) {
            return covey_fail(COVEY_ERROR_ARGUMENT, "%s has over %d defines", job->name, COVEY_COMPILER_MAX_OPTIONS);
        }
    }
    return COVEY_OK;
}

/* False if the job cannot be cached. */
static bool digest_job(const covey_jit_job *job, covey_digest *digest)
{
    char numbers[32];
    snprintf(numbers, sizeof numbers, "%d %d", job->max_registers, (int)job->library);
    *digest = covey_digest_with(covey_digest_with((covey_digest){0}, job->source), numbers);
    for (const char *const *define = job->defines; define && *define; define++) {
        *digest = covey_digest_with(*digest, *define);
    }
    if (!job->header_text) {
        return true;
    }
    *digest = covey_digest_with(covey_digest_with(*digest, job->header_name), job->header_text);
    return covey_includes_digest(job->header_name, job->header_text, NULL, NULL, digest);
}

covey_status covey_jit_build(const covey_settings *settings, const covey_jit_job *job, const char *directory,
                             covey_jit_image *image)
{
    *image = (covey_jit_image){0};
    COVEY_TRY(check_job(job));
    covey_digest content;
    const covey_build build = {.name = job->name,
                               .arch = job->arch,
                               .content = digest_job(job, &content) ? &content : NULL,
                               .directory = directory,
                               .make = make_cubin,
                               .context = job};
    return covey_build_run(settings, build, image);
}

covey_status covey_jit_build_ptx(const covey_settings *settings, const covey_jit_job *job, covey_jit_image *image)
{
    *image = (covey_jit_image){0};
    COVEY_TRY(check_job(job));
    const covey_build build = {.name = job->name, .arch = job->arch, .make = make_ptx, .context = job};
    return covey_build_run(settings, build, image);
}
