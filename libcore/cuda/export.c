#include "cuda/export.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "cuda/build.h"
#include "cuda/clang.h"

#define LAYOUT_HEADER "covey_device_layout.h"
#define CLANG_PRELUDE "covey_clang.cuh"

static bool starts_with(const char *line, const char *prefix)
{
    return strncmp(line, prefix, strlen(prefix)) == 0;
}

static bool contains(const covey_embedded_set *set, const covey_embedded_file *file)
{
    for (int i = 0; i < set->count; i++) {
        if (set->files[i] == file) {
            return true;
        }
    }
    return false;
}

/* Writes a file with those that it includes. One that was written under no condition but include guards is `settled`,
 * and is not written again. */
/* NOLINTNEXTLINE(misc-no-recursion): as deep as the embedded includes */
static void write_expanded(const covey_embedded_file *file, bool conditional, covey_embedded_set *settled, FILE *output)
{
    if (!conditional && settled->count < COVEY_EMBEDDED_MAX_FILES) {
        settled->files[settled->count++] = file;
    }
    const char *first_directive = strstr(file->text, "\n#");
    int depth = first_directive && starts_with(first_directive + 1, "#ifndef") ? -1 : 0;
    for (const char *line = file->text; *line;) {
        const size_t length = strcspn(line, "\n");
        depth += starts_with(line, "#if") - starts_with(line, "#endif");
        const covey_embedded_file *included = covey_embedded_included_by(line);
        if (!included) {
            fprintf(output, "%.*s\n", (int)length, line);
        } else if (!contains(settled, included)) {
            write_expanded(included, conditional || depth > 0, settled, output);
        }
        line += length + (line[length] == '\n');
    }
}

static covey_status make_source(covey_jit_library library, bool for_clang, covey_jit_image *source)
{
    char *text = NULL;
    size_t size = 0;
    FILE *output = open_memstream(&text, &size);
    if (!output) {
        return covey_fail_memory();
    }
    fprintf(output, "/* The device library of Covey %d.%d.%d, in one file. It works with that release only. */\n",
            COVEY_VERSION_MAJOR, COVEY_VERSION_MINOR, COVEY_VERSION_PATCH);
    if (covey_library_define(library)) {
        fprintf(output, "#define %s 1\n", covey_library_define(library) + strlen("-D"));
    }
    covey_embedded_set settled = {0};
    if (for_clang) {
        write_expanded(covey_embedded_find(CLANG_PRELUDE), false, &settled, output);
        /* clang would take the header's functions and their definitions in the library's namespace for overloads. */
        fputs("namespace covey_library {\n", output);
        write_expanded(covey_embedded_find(LAYOUT_HEADER), false, &settled, output);
        fputs("}\n", output);
    }
    write_expanded(covey_embedded_find(COVEY_LIBRARY_SOURCE), false, &settled, output);
    const bool failed = ferror(output) != 0;
    if (fclose(output) != 0 || failed) {
        free(text);
        return covey_fail_memory();
    }
    *source = (covey_jit_image){text, size};
    return COVEY_OK;
}

static covey_status make_bitcode(covey_jit_library library, int arch, covey_jit_image *bitcode)
{
    covey_jit_image source = {0};
    COVEY_TRY(make_source(library, true, &source));
    const covey_status status = covey_clang_compile(&source, arch, bitcode);
    free(source.bytes);
    return status;
}

static covey_status make_ir(const covey_build *build, covey_jit_image *image)
{
    return covey_library_compile(build, *(const covey_jit_library *)build->context, COVEY_CODE_LTO_IR, image);
}

static covey_status make_ptx(const covey_build *build, covey_jit_image *image)
{
    return covey_library_compile(build, *(const covey_jit_library *)build->context, COVEY_CODE_PTX, image);
}

static covey_status make(covey_jit_library library, int arch, covey_code_kind kind, covey_jit_image *image)
{
    if (kind == COVEY_CODE_SOURCE) {
        return make_source(library, false, image);
    }
    if (kind == COVEY_CODE_BITCODE) {
        return make_bitcode(library, arch, image);
    }
    if (kind != COVEY_CODE_LTO_IR && kind != COVEY_CODE_PTX) {
        return covey_fail(COVEY_ERROR_ARGUMENT,
                          "the device library comes as LTO-IR, PTX, source or bitcode, not as kind %d", (int)kind);
    }
    covey_settings settings;
    COVEY_TRY(covey_settings_read(&settings));
    const covey_build build = {
        .name = "covey_device", .arch = arch, .make = kind == COVEY_CODE_PTX ? make_ptx : make_ir, .context = &library};
    return covey_build_run(&settings, build, image);
}

covey_status covey_export_library(int arch, covey_code_kind kind, uint64_t flags, const char *path)
{
    if (!path || !path[0]) {
        return covey_fail(COVEY_ERROR_ARGUMENT, "there is no path to write the device library to");
    }
    COVEY_TRY(covey_build_check_arch(arch));
    covey_jit_image image = {0};
    COVEY_TRY(
        make(flags & COVEY_BUILD_CHECKED ? COVEY_JIT_LIBRARY_CHECKED : COVEY_JIT_LIBRARY_WHOLE, arch, kind, &image));
    const covey_status status = covey_export_image(&image, path);
    free(image.bytes);
    return status;
}

covey_status covey_export_image(const covey_jit_image *image, const char *path)
{
    FILE *file = fopen(path, "we");
    bool written = file != NULL && fwrite(image->bytes, 1, image->size, file) == image->size;
    written = file != NULL && fclose(file) == 0 && written;
    return written ? COVEY_OK : covey_fail_errno("cannot write %s", path);
}
