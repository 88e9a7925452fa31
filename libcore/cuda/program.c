/* Checks and copies the caller's code. */
#include "cuda/program.h"

#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "cuda/program_state.h"

#define MAX_CODE_COUNT 1024
#define MAX_CODE_BYTES ((size_t)1 << 30)
#define MAX_NAME_BYTES 4000
#define REFUSE(...) covey_fail(COVEY_ERROR_ARGUMENT, __VA_ARGS__)

static bool is_one_line(const char *text)
{
    for (size_t i = 0; text[i]; i++) {
        if (iscntrl((unsigned char)text[i]) || i == MAX_NAME_BYTES) {
            return false;
        }
    }
    return true;
}

static covey_status check_code(const covey_code *code, size_t index)
{
    if (code->kind != COVEY_CODE_SOURCE && code->kind != COVEY_CODE_LTO_IR && code->kind != COVEY_CODE_PTX) {
        return REFUSE("a kernel's code %zu has the kind %d; it must be source, LTO-IR or PTX", index, (int)code->kind);
    }
    if (code->name && !is_one_line(code->name)) {
        return REFUSE("the name of a kernel's code %zu must be one line of at most %d bytes", index, MAX_NAME_BYTES);
    }
    if (!code->bytes || (code->kind == COVEY_CODE_LTO_IR && code->size == 0)) {
        return REFUSE("a kernel's code %zu is empty: it needs bytes, and LTO-IR needs a size too", index);
    }
    if (code->size > MAX_CODE_BYTES) {
        return REFUSE("a kernel's code %zu has %zu bytes; the limit is 1 GiB", index, code->size);
    }
    const char *text = code->bytes;
    for (size_t at = code->kind == COVEY_CODE_LTO_IR ? code->size : strnlen(text, code->size); at < code->size; at++) {
        if (text[at]) {
            return REFUSE("a kernel's code %zu is not text: it goes on after a NUL; if it is LTO-IR, say so", index);
        }
    }
    return COVEY_OK;
}

static covey_status check_config(const covey_kernel_config *config)
{
    if (!config->name || !config->name[0] || !is_one_line(config->name)) {
        return REFUSE("a kernel needs the name of its __global__ function: one line of at most %d bytes",
                      MAX_NAME_BYTES);
    }
    if (!config->code || config->code_count == 0 || config->code_count > MAX_CODE_COUNT) {
        return REFUSE("the kernel %.200s needs 1 to %d pieces of code", config->name, MAX_CODE_COUNT);
    }
    for (size_t i = 0; i < config->code_count; i++) {
        COVEY_TRY(check_code(&config->code[i], i));
    }
    if (config->flags & ~(uint64_t)(COVEY_BUILD_CHECKED | COVEY_BUILD_INLINE)) {
        return REFUSE("the kernel %.200s has build flags that this Covey does not know: %#llx", config->name,
                      (unsigned long long)config->flags);
    }
    if ((config->flags & COVEY_BUILD_INLINE) && (config->code_count > 1 || config->code->kind != COVEY_CODE_SOURCE)) {
        return REFUSE("the kernel %.200s can have the library inlined only if its code is one source", config->name);
    }
    for (int count = 0; config->options && config->options[count]; count++) {
        if (count == COVEY_COMPILER_MAX_OPTIONS) {
            return REFUSE("the kernel %.200s has over %d options", config->name, COVEY_COMPILER_MAX_OPTIONS);
        }
    }
    return COVEY_OK;
}

static bool copy_code(const covey_code *code, size_t index, covey_code *copy)
{
    const char *suffix = code->kind == COVEY_CODE_SOURCE ? "cu" : code->kind == COVEY_CODE_PTX ? "ptx" : "ltoir";
    char unnamed[48];
    snprintf(unnamed, sizeof unnamed, "kernel%.0zu.%s", index, suffix); /* the first has no number */
    size_t size = code->size;
    if (code->kind != COVEY_CODE_LTO_IR) {
        size = size ? strnlen(code->bytes, size) : strlen(code->bytes);
    }
    /* Editors on Windows start a file with this, and NVRTC takes it for code. */
    static const char byte_order_mark[3] = {'\xef', '\xbb', '\xbf'};
    const bool is_marked = code->kind != COVEY_CODE_LTO_IR && size >= sizeof byte_order_mark &&
                           memcmp(code->bytes, byte_order_mark, sizeof byte_order_mark) == 0;
    const size_t skipped = is_marked ? sizeof byte_order_mark : 0;
    size -= skipped;
    char *bytes = calloc(size + 1, 1);
    if (bytes) {
        memcpy(bytes, (const char *)code->bytes + skipped, size);
    }
    *copy = (covey_code){code->kind, strdup(code->name && code->name[0] ? code->name : unnamed), bytes, size};
    return copy->name && bytes;
}

static bool copy_config(const covey_kernel_config *config, covey_program *program)
{
    program->flags = config->flags;
    program->name = strdup(config->name);
    program->code = calloc(config->code_count, sizeof *program->code);
    bool copied = program->name && program->code;
    for (size_t i = 0; copied && i < config->code_count; i++) {
        copied = copy_code(&config->code[i], i, &program->code[program->code_count++]);
    }
    for (int i = 0; copied && config->options && config->options[i]; i++) {
        program->given_options[i] = strdup(config->options[i]);
        copied = program->given_options[i] != NULL;
    }
    return copied;
}

static covey_digest digest_program(const covey_program *program)
{
    const uint64_t numbers[] = {program->flags, program->code_count};
    covey_digest digest = covey_digest_with(covey_digest_of(numbers, sizeof numbers), program->name);
    for (const covey_code *code = program->code; code < program->code + program->code_count; code++) {
        const covey_digest parts[] = {covey_digest_with(digest, code->name),
                                      covey_digest_of(&code->kind, sizeof code->kind),
                                      covey_digest_of(code->bytes, code->size)};
        digest = covey_digest_of(parts, sizeof parts);
    }
    for (char *const *option = program->given_options; *option; option++) {
        digest = covey_digest_with(digest, *option);
    }
    return digest;
}

covey_status covey_program_create(const covey_kernel_config *config, covey_program **program)
{
    *program = NULL;
    COVEY_TRY(check_config(config));
    covey_program *made = calloc(1, sizeof *made);
    if (!made) {
        return covey_fail_memory();
    }
    const covey_status status = copy_config(config, made)
                                    ? covey_program_options_read(made->given_options, &made->options)
                                    : covey_fail_memory();
    if (status != COVEY_OK) {
        covey_program_free(made);
        return status;
    }
    made->digest = digest_program(made);
    *program = made;
    return COVEY_OK;
}

void covey_program_free(covey_program *program)
{
    if (!program) {
        return;
    }
    for (size_t i = 0; i < program->code_count; i++) {
        free((void *)program->code[i].name);
        free((void *)program->code[i].bytes);
    }
    for (char **option = program->given_options; *option; option++) {
        free(*option);
    }
    free(program->code);
    free(program->name);
    free(program);
}

const char *covey_program_name(const covey_program *program)
{
    return program->name;
}

size_t covey_program_identifier(const covey_program *program, const char **start)
{
    const char *name = program->name;
    const char *end = name + strcspn(name, "<");
    while (end > name && end[-1] == ' ') {
        end--;
    }
    for (*start = end; *start > name && (isalnum((unsigned char)(*start)[-1]) || (*start)[-1] == '_');) {
        --*start;
    }
    return (size_t)(end - *start);
}

bool covey_program_find_parameter(const covey_program *program, int index, int count,
                                  char declaration[COVEY_DECLARATION_BYTES])
{
    const char *identifier = NULL;
    const size_t length = covey_program_identifier(program, &identifier);
    for (const covey_code *code = program->code; code < program->code + program->code_count; code++) {
        if (code->kind == COVEY_CODE_SOURCE &&
            covey_declaration_find(code->bytes, identifier, length, index, count, declaration)) {
            return true;
        }
    }
    return false;
}
