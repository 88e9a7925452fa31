#include "collective/gpu_custom_op_source.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/types.h"

#define WORD_CHARACTERS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_"
#define BACK_IN_COVEY "\n\n#line 1 \"<generated>\"\n" /* the blank line ends one that the text continues */

/* NVRTC only warns of a function that returns no value, whose result is then whatever a register held. */
#define MISSING_RESULTS " 117, 940\n"

/* What an op with no function does where the types differ, which is only among float32 and the narrower floats. */
#define PLAIN_CONVERSION "x"

typedef struct stage_form {
    const char *name, *macro, *result, *operands;
} stage_form;

static const stage_form forms[COVEY_STAGES] = {
    [COVEY_STAGE_COMBINE] = {"combine", "COMBINE", "value_t", "value_t a, value_t b"},
    [COVEY_STAGE_PROLOGUE] = {"prologue", "PROLOGUE", "value_t", "input_t x, uint64_t i"},
    [COVEY_STAGE_EPILOGUE] = {"epilogue", "EPILOGUE", "output_t", "value_t x, uint64_t i"},
};

/* A word, a literal or one other character. At the end of the text its length is 0. */
typedef struct token {
    const char *start;
    size_t length;
} token;

static const char *skip_blanks(const char *at)
{
    for (;;) {
        at += strspn(at, " \t\r\n\f\v\\");
        if (strncmp(at, "//", 2) == 0) {
            at += strcspn(at, "\n");
        } else if (strncmp(at, "/*", 2) == 0) {
            const char *end = strstr(at + 2, "*/");
            at = end != NULL ? end + 2 : at + strlen(at);
        } else {
            return at;
        }
    }
}

static token token_at(const char *text)
{
    const char *start = skip_blanks(text);
    size_t length = strspn(start, *start >= '0' && *start <= '9' ? WORD_CHARACTERS "'" : WORD_CHARACTERS);
    if (length != 0 || *start == '\0') {
        return (token){start, length};
    }
    if (*start != '"' && *start != '\'') {
        return (token){start, 1};
    }
    for (length = 1; start[length] != '\0' && start[length] != '\n' && start[length] != *start; length++) {
        length += start[length] == '\\' && start[length + 1] != '\0';
    }
    return (token){start, length + (start[length] == *start)};
}

static token after(token previous)
{
    return token_at(previous.start + previous.length);
}

static bool is(token found, const char *text)
{
    return found.length == strlen(text) && memcmp(found.start, text, found.length) == 0;
}

/* An expression has nothing of that name to call, so the name and a parenthesis can only declare it. */
static bool defines_function(const char *text, const char *name)
{
    for (token each = token_at(text); each.length != 0; each = after(each)) {
        if (is(each, name) && is(after(each), "(")) {
            return true;
        }
    }
    return false;
}

static bool has_statements(const char *text)
{
    int depth = 0;
    for (token each = token_at(text); each.length != 0; each = after(each)) {
        depth += is(each, "(") + is(each, "[") - is(each, ")") - is(each, "]");
        if (is(each, "[") && (is(after(each), "&") || is(after(each), "=") || is(after(each), "]"))) {
            return false; /* a lambda */
        }
        if (depth == 0 && is(each, "return")) {
            return true;
        }
    }
    return false;
}

/* A namespace hides the caller's names from the kernels, but not its macros. */
static void forget_macros(FILE *out, const char *text)
{
    for (token each = token_at(text); each.length != 0; each = after(each)) {
        if (is(each, "#") && is(after(each), "define")) {
            const token name = after(after(each));
            (void)fprintf(out, "#undef %.*s\n", (int)name.length, name.start);
        }
    }
}

/* Nor can a header be included inside a namespace. This includes it first, so that its guard empties the text's own. */
static void include_headers(FILE *out, const char *name, const char *text)
{
    for (token each = token_at(text); each.length != 0; each = after(each)) {
        if (is(each, "#") && is(after(each), "include")) {
            int line = 1;
            for (const char *at = text; at < each.start; at++) {
                line += *at == '\n';
            }
            (void)fprintf(out, "#line %d \"%s\"\n%.*s" BACK_IN_COVEY, line, name, (int)strcspn(each.start, "\n"),
                          each.start);
        }
    }
}

static const char *c_name(covey_type type)
{
    static const char *const names[] = {[COVEY_BOOL] = "bool",
                                        [COVEY_INT8] = "int8_t",
                                        [COVEY_UINT8] = "uint8_t",
                                        [COVEY_INT16] = "int16_t",
                                        [COVEY_UINT16] = "uint16_t",
                                        [COVEY_INT32] = "int32_t",
                                        [COVEY_UINT32] = "uint32_t",
                                        [COVEY_INT64] = "int64_t",
                                        [COVEY_UINT64] = "uint64_t",
                                        [COVEY_FLOAT64] = "double",
                                        [COVEY_COMPLEX64] = "covey_complex<float>",
                                        [COVEY_COMPLEX128] = "covey_complex<double>"};
    return names[type] != NULL ? names[type] : "float";
}

static void declare_type(FILE *out, const char *macro, const char *name, covey_type type)
{
    const covey_type real = covey_type_real(type);
    (void)fprintf(out, "#define COVEY_CUSTOM_%s_TYPE %d\n#define COVEY_CUSTOM_%s_PARTS %d\ntypedef %s %s;\n", macro,
                  (int)real, macro, real == type ? 1 : 2, c_name(type), name);
}

static void write_parameters(FILE *out, const covey_custom_op *op, const char *separator)
{
    if (op->parameters.count != 0) {
        (void)fprintf(out, "%s\n#line 1 \"parameters\"\n%s" BACK_IN_COVEY, separator, op->config.parameters);
    }
}

static covey_status write_expression(FILE *out, const covey_custom_op *op, covey_stage stage, const char *text)
{
    const stage_form *form = &forms[stage];
    if (has_statements(text)) {
        return covey_fail(
            COVEY_ERROR_COMPILE,
            "the %s of the op %s is no expression, and defines no function named %s; write %s %s(%s) {...}", form->name,
            op->config.name, form->name, form->result, form->name, form->operands);
    }
    (void)fprintf(out, "static __device__ __forceinline__ %s %s(%s", form->result, form->name, form->operands);
    if (stage != COVEY_STAGE_COMBINE) {
        write_parameters(out, op, ",");
    }
    /* What an expression lacks is reported at the semicolon, so that goes on its last line, unless that may be a
     * directive. */
    const char *end = text;
    bool has_directives = false;
    for (token each = token_at(text); each.length != 0; each = after(each)) {
        end = each.start + each.length;
        has_directives |= is(each, "#");
    }
    (void)fprintf(out, ")\n{\nreturn\n#line 1 \"%s\"\n%.*s%s;\n}" BACK_IN_COVEY, form->name, (int)(end - text), text,
                  has_directives ? "\n" : "");
    return COVEY_OK;
}

/* Each text's namespace lies inside the one before, so it may use what that declares, or declare the same again. The
 * expressions and the parameters come last, and so see every type and helper. Stages may share one text. */
static covey_status write_stages(FILE *out, const covey_custom_op *op, const char *const *texts)
{
    char scope[64] = "covey_custom";
    bool written[COVEY_STAGES] = {false};
    int depth = 0;
    for (int turn = 0; turn < 2 * COVEY_STAGES; turn++) {
        const covey_stage stage = (covey_stage)(turn % COVEY_STAGES);
        const char *text = texts[stage];
        const bool as_function = turn < COVEY_STAGES;
        if (text == NULL || written[stage] || (as_function && !defines_function(text, forms[stage].name))) {
            continue;
        }
        const size_t length = strlen(scope);
        (void)snprintf(scope + length, sizeof scope - length, "::covey_%s", forms[stage].name);
        (void)fprintf(out, "namespace covey_%s {\n", forms[stage].name);
        depth++;
        if (as_function) {
            (void)fprintf(out, "#line 1 \"%s\"\n%s" BACK_IN_COVEY, forms[stage].name, text);
        } else {
            COVEY_TRY(write_expression(out, op, stage, text));
        }
        for (int each = (int)stage; each < COVEY_STAGES; each++) {
            if (each == (int)stage || (as_function && texts[each] != NULL && strcmp(texts[each], text) == 0 &&
                                       defines_function(text, forms[each].name))) {
                (void)fprintf(out, "#define COVEY_CUSTOM_%s %s::%s\n", forms[each].macro, scope, forms[each].name);
                written[each] = true;
            }
        }
    }
    (void)fprintf(out, "#define COVEY_CUSTOM_PARAMETERS %s::covey_parameters\ntypedef void covey_parameters(", scope);
    write_parameters(out, op, "");
    (void)fprintf(out, ");\n%.*s\n", depth, "}}}");
    return COVEY_OK;
}

static covey_status write_header(FILE *out, const covey_custom_op *op, covey_type type)
{
    const covey_op_config *config = &op->config;
    const bool maps_input = covey_custom_op_maps_input(op, type);
    const bool maps_output = covey_custom_op_maps_output(op, type);
    const char *const texts[COVEY_STAGES] = {
        [COVEY_STAGE_COMBINE] = config->combine,
        [COVEY_STAGE_PROLOGUE] = config->prologue == NULL && maps_input ? PLAIN_CONVERSION : config->prologue,
        [COVEY_STAGE_EPILOGUE] = config->epilogue == NULL && maps_output ? PLAIN_CONVERSION : config->epilogue};

    (void)fprintf(out, "#define COVEY_KERNEL_TYPE COVEY_CUSTOM_VALUE_TYPE\n#define COVEY_KERNEL_OP %d\n%s",
                  config->combine != NULL ? COVEY_SUM : config->base,
                  maps_input || maps_output ? "#define COVEY_CUSTOM_MAPS\n" : "");
    for (int stage = 0; stage < COVEY_STAGES; stage++) {
        include_headers(out, forms[stage].name, texts[stage] != NULL ? texts[stage] : "");
    }
    (void)fputs("#include \"custom_names.cuh\"\n#pragma nv_diag_error" MISSING_RESULTS "namespace covey_custom {\n",
                out);
    declare_type(out, "VALUE", "value_t", type);
    declare_type(out, "INPUT", "input_t", covey_custom_op_input_type(op, type));
    declare_type(out, "OUTPUT", "output_t", covey_custom_op_output_type(op, type));
    COVEY_TRY(write_stages(out, op, texts));
    (void)fputs("}\n#pragma nv_diag_default" MISSING_RESULTS, out);
    for (int stage = 0; stage < COVEY_STAGES; stage++) {
        forget_macros(out, texts[stage] != NULL ? texts[stage] : "");
    }
    return COVEY_OK;
}

covey_status covey_gpu_custom_op_write_source(const covey_custom_op *op, covey_type type, char **text)
{
    size_t length = 0;
    *text = NULL;
    FILE *out = open_memstream(text, &length);
    if (out == NULL) {
        return covey_fail_memory();
    }
    covey_status status = write_header(out, op, type);
    const bool failed = ferror(out) != 0;
    if (fclose(out) != 0 || failed) {
        status = covey_fail_memory();
    }
    if (status != COVEY_OK) {
        free(*text);
        *text = NULL;
    }
    return status;
}
