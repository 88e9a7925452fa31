#include "cuda/compiler.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "cuda/diagnostics.h"

#define ARCH_OPTION_BYTES 32

void covey_words_add(covey_words *list, const char *word)
{
    if (list->count < (int)(sizeof list->words / sizeof *list->words)) {
        list->words[list->count++] = word;
    }
}

void covey_words_add_all(covey_words *list, const char *const *words)
{
    for (; words && *words; words++) {
        covey_words_add(list, *words);
    }
}

static covey_words options_for(const covey_compiler *compiler, const covey_compiler_step *step, const char *target,
                               char arch[ARCH_OPTION_BYTES])
{
    covey_words options = step->options;
    snprintf(arch, ARCH_OPTION_BYTES, "-arch=%s_%d%.1s", target, step->arch, &step->arch_suffix);
    covey_words_add(&options, arch);
    /* From 12.9 the compilers keep a cache of their own in the driver, which they would load and initialise for it. */
    if (compiler->major * 100 + compiler->minor >= 1209) {
        covey_words_add(&options, "-no-cache");
    }
    return options;
}

/* Frees the log, which may be NULL. */
static covey_status fail_with_log(const covey_compiler *compiler, const covey_compiler_step *step, const char *verb,
                                  const char *name, const char *advice, const covey_source *source, char *log)
{
    char summary[COVEY_DIAGNOSTICS_BYTES];
    covey_diagnostics_summarise(log ? log : "", source ? source->name : NULL, source ? source->text : NULL, summary);
    free(log);
    return covey_fail(step->has_callers_code ? COVEY_ERROR_COMPILE : COVEY_ERROR_CUDA,
                      "CUDA %d.%d could not %s %.200s for sm_%d%s:\n%s", compiler->major, compiler->minor, verb, name,
                      step->arch, advice, summary);
}

/* ---- Compiling ------------------------------------------------------------------------------------------------- */

/* Only the headers that belong to the source are offered, since each hides any of the caller's with its name. */
static covey_status create_program(const covey_compiler *compiler, const covey_source *source, nvrtcProgram *program)
{
    covey_embedded_set headers = {0};
    covey_embedded_gather(source->library_root, &headers);
    covey_embedded_add(source->extra_header, &headers);
    const char *names[COVEY_EMBEDDED_MAX_FILES];
    const char *texts[COVEY_EMBEDDED_MAX_FILES];
    int count = 0;
    for (int i = 0; i < headers.count; i++) {
        if (headers.files[i]->text != source->text) {
            names[count] = headers.files[i]->name;
            texts[count++] = headers.files[i]->text;
        }
    }
    const nvrtcResult result = compiler->nvrtcCreateProgram(program, source->text, source->name, count, texts, names);
    if (result != NVRTC_SUCCESS) {
        return covey_fail(COVEY_ERROR_CUDA, "nvrtcCreateProgram failed on %s with error %d", source->name, (int)result);
    }
    return COVEY_OK;
}

static nvrtcResult run_compiler(const covey_compiler *compiler, const covey_compiler_step *step, nvrtcProgram program)
{
    char arch[ARCH_OPTION_BYTES];
    covey_words options = options_for(compiler, step, step->output == COVEY_CODE_CUBIN ? "sm" : "compute", arch);
    if (step->output == COVEY_CODE_LTO_IR) {
        covey_words_add_all(&options, (const char *const[]){"-dlto", "-rdc=true", NULL});
    }
    for (int i = 0; step->has_callers_code && i < COVEY_COMPILER_MAX_FOLDERS && compiler->header_options[i]; i++) {
        covey_words_add(&options, compiler->header_options[i]);
    }
    return compiler->nvrtcCompileProgram(program, options.count, options.words);
}

static nvrtcResult take_compiled(const covey_compiler *compiler, covey_code_kind kind, nvrtcProgram program,
                                 covey_jit_image *image)
{
    size_t size = 0;
    nvrtcResult result = (kind == COVEY_CODE_LTO_IR ? compiler->nvrtcGetLTOIRSize
                          : kind == COVEY_CODE_PTX  ? compiler->nvrtcGetPTXSize
                                                    : compiler->nvrtcGetCUBINSize)(program, &size);
    if (result != NVRTC_SUCCESS || size == 0) {
        return result != NVRTC_SUCCESS ? result : NVRTC_ERROR_INVALID_OPTION;
    }
    char *bytes = calloc(size + 1, 1);
    if (!bytes) {
        return NVRTC_ERROR_OUT_OF_MEMORY;
    }
    result = (kind == COVEY_CODE_LTO_IR ? compiler->nvrtcGetLTOIR
              : kind == COVEY_CODE_PTX  ? compiler->nvrtcGetPTX
                                        : compiler->nvrtcGetCUBIN)(program, bytes);
    if (result != NVRTC_SUCCESS) {
        free(bytes);
        return result;
    }
    *image = (covey_jit_image){bytes, kind == COVEY_CODE_PTX ? strlen(bytes) : size};
    return NVRTC_SUCCESS;
}

static covey_status fail_compile(const covey_compiler *compiler, const covey_compiler_step *step,
                                 const covey_source *source, nvrtcProgram program, nvrtcResult result)
{
    if (result == NVRTC_ERROR_OUT_OF_MEMORY) {
        return covey_fail_memory();
    }
    size_t size = 0;
    char *log = compiler->nvrtcGetProgramLogSize(program, &size) == NVRTC_SUCCESS ? calloc(size + 1, 1) : NULL;
    if (log) {
        compiler->nvrtcGetProgramLog(program, log);
    }
    char advice[160] = "";
    if (log && !compiler->header_options[0] && strstr(log, "open source file \"cuda")) {
        snprintf(advice, sizeof advice,
                 " (NVIDIA's headers were not found; set CUDA_HOME, or for Python, run pip install "
                 "'covey[cuda%d]')",
                 compiler->major);
    } else if (result == NVRTC_ERROR_INVALID_OPTION) {
        snprintf(advice, sizeof advice, " with these options");
    } else if (result != NVRTC_ERROR_COMPILATION) {
        snprintf(advice, sizeof advice, " (error %d)", (int)result);
    }
    return fail_with_log(compiler, step, "compile", step->name, advice, source, log);
}

covey_status covey_compiler_compile(const covey_compiler *compiler, const covey_compiler_step *step,
                                    const covey_source *source, covey_jit_image *image, char **lowered)
{
    nvrtcProgram program = NULL;
    COVEY_TRY(create_program(compiler, source, &program));
    nvrtcResult result = source->entry ? compiler->nvrtcAddNameExpression(program, source->entry) : NVRTC_SUCCESS;
    if (result == NVRTC_SUCCESS) {
        result = run_compiler(compiler, step, program);
    }
    const char *name = NULL;
    if (result == NVRTC_SUCCESS && source->entry) {
        result = compiler->nvrtcGetLoweredName(program, source->entry, &name);
    }
    char *copy = result == NVRTC_SUCCESS && name ? strdup(name) : NULL;
    if (result == NVRTC_SUCCESS) {
        result = name && !copy ? NVRTC_ERROR_OUT_OF_MEMORY : take_compiled(compiler, step->output, program, image);
    }
    if (result == NVRTC_SUCCESS && copy) {
        *lowered = copy;
    } else {
        free(copy);
    }
    const covey_status status =
        result == NVRTC_SUCCESS ? COVEY_OK : fail_compile(compiler, step, source, program, result);
    compiler->nvrtcDestroyProgram(&program);
    return status;
}

/* ---- Linking --------------------------------------------------------------------------------------------------- */

static const char *link_advice(const char *log)
{
    if (strcasestr(log, "newer") || strcasestr(log, "unsupported .version") || strcasestr(log, "version mismatch") ||
        strcasestr(log, "minor version") || strcasestr(log, "major version")) {
        return " (code from a newer CUDA, or for a newer GPU, cannot be linked; make it again, or install a newer "
               "nvJitLink)";
    }
    if (strstr(log, "Unresolved extern") || strcasestr(log, "undefined reference")) {
        return " (nothing defines a function that it calls; add that code, and declare it extern \"C\" on both sides "
               "or on neither)";
    }
    return "";
}

/* `input` is the one that was refused, or NULL. */
static covey_status fail_link(const covey_compiler *compiler, const covey_compiler_step *step, nvJitLinkHandle linker,
                              const covey_code *input, nvJitLinkResult result)
{
    size_t size = 0;
    char *log = NULL;
    if (linker && compiler->nvJitLinkGetErrorLogSize(linker, &size) == NVJITLINK_SUCCESS && size > 0) {
        log = calloc(size + 1, 1);
    }
    if (log) {
        compiler->nvJitLinkGetErrorLog(linker, log);
    }
    char advice[200];
    snprintf(advice, sizeof advice, "%s", link_advice(log ? log : ""));
    if (!advice[0] && input) {
        snprintf(advice, sizeof advice, " (it is not valid %s, or comes from a newer CUDA)",
                 input->kind == COVEY_CODE_PTX ? "PTX" : "LTO-IR");
    } else if (!advice[0]) {
        snprintf(advice, sizeof advice, " (error %d)", (int)result);
    }
    return fail_with_log(compiler, step, "link", input ? input->name : step->name, advice, NULL, log);
}

static covey_status take_linked(const covey_compiler *compiler, const covey_compiler_step *step, nvJitLinkHandle linker,
                                covey_jit_image *image)
{
    const bool to_ptx = step->output == COVEY_CODE_PTX;
    size_t size = 0;
    nvJitLinkResult result = to_ptx ? compiler->nvJitLinkGetLinkedPtxSize(linker, &size)
                                    : compiler->nvJitLinkGetLinkedCubinSize(linker, &size);
    if (result != NVJITLINK_SUCCESS) {
        return fail_link(compiler, step, linker, NULL, result);
    }
    char *bytes = calloc(size + 1, 1);
    if (!bytes) {
        return covey_fail_memory();
    }
    result = to_ptx ? compiler->nvJitLinkGetLinkedPtx(linker, bytes) : compiler->nvJitLinkGetLinkedCubin(linker, bytes);
    if (result != NVJITLINK_SUCCESS) {
        free(bytes);
        return fail_link(compiler, step, linker, NULL, result);
    }
    *image = (covey_jit_image){bytes, to_ptx ? strlen(bytes) : size};
    return COVEY_OK;
}

static covey_status create_linker(const covey_compiler *compiler, const covey_compiler_step *step, bool has_ir,
                                  const char *entry, nvJitLinkHandle *linker)
{
    char arch[ARCH_OPTION_BYTES];
    covey_words options = options_for(compiler, step, "sm", arch);
    if (has_ir) {
        covey_words_add(&options, "-lto"); /* it optimises fully by default, and that of CUDA 12.0 refuses -O3 */
    }
    if (step->output == COVEY_CODE_PTX) {
        covey_words_add(&options, "-ptx");
    }
    char *used = NULL;
    if (entry) {
        if (asprintf(&used, "-kernels-used=%s", entry) < 0) {
            return covey_fail_memory();
        }
        covey_words_add(&options, used);
    }
    const nvJitLinkResult result = compiler->nvJitLinkCreate(linker, (uint32_t)options.count, options.words);
    free(used);
    return result == NVJITLINK_SUCCESS ? COVEY_OK : fail_link(compiler, step, *linker, NULL, result);
}

static covey_status run_linker(const covey_compiler *compiler, const covey_compiler_step *step, nvJitLinkHandle linker,
                               const covey_code *inputs, size_t input_count)
{
    for (const covey_code *input = inputs; input < inputs + input_count; input++) {
        const bool is_ptx = input->kind == COVEY_CODE_PTX;
        if (is_ptx && !strstr(input->bytes, ".version")) { /* the linker of CUDA 12.0 does not survive this */
            return covey_fail(COVEY_ERROR_COMPILE, "%.200s is not PTX: it has no .version directive", input->name);
        }
        const nvJitLinkResult result =
            compiler->nvJitLinkAddData(linker, is_ptx ? NVJITLINK_INPUT_PTX : NVJITLINK_INPUT_LTOIR, input->bytes,
                                       input->size + is_ptx, input->name);
        if (result != NVJITLINK_SUCCESS) {
            return fail_link(compiler, step, linker, input, result);
        }
    }
    const nvJitLinkResult result = compiler->nvJitLinkComplete(linker);
    return result == NVJITLINK_SUCCESS ? COVEY_OK : fail_link(compiler, step, linker, NULL, result);
}

static covey_status link_once(const covey_compiler *compiler, const covey_compiler_step *step, const covey_code *inputs,
                              size_t input_count, const char *entry, covey_jit_image *image)
{
    nvJitLinkHandle linker = NULL;
    bool has_ir = false;
    for (size_t i = 0; i < input_count; i++) {
        has_ir |= inputs[i].kind == COVEY_CODE_LTO_IR;
    }
    covey_status status = create_linker(compiler, step, has_ir, entry, &linker);
    if (status == COVEY_OK) {
        status = run_linker(compiler, step, linker, inputs, input_count);
    }
    if (status == COVEY_OK) {
        status = take_linked(compiler, step, linker, image);
    }
    if (linker) {
        compiler->nvJitLinkDestroy(&linker);
    }
    return status;
}

covey_status covey_compiler_link(const covey_compiler *compiler, const covey_compiler_step *step,
                                 const covey_code *inputs, size_t input_count, const char *entry,
                                 covey_jit_image *image)
{
    const covey_status status = link_once(compiler, step, inputs, input_count, entry, image);
    /* With many threads at work, the linker of CUDA 13.0 now and then fails like this on code that it can link. */
    const bool by_chance = status != COVEY_OK && strstr(covey_error_message(), "Internal compiler error");
    return by_chance ? link_once(compiler, step, inputs, input_count, entry, image) : status;
}
