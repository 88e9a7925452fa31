#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "cuda/program_state.h"

#define DIGITS "0123456789"

static const struct {
    const char *name, *off, *on;
    bool fast; /* its value under --use_fast_math */
} float_options[] = {
    {"fmad", "-fma=0", "-fma=1", true},
    {"ftz", "-ftz=0", "-ftz=1", true},
    {"prec-div", "-prec-div=0", "-prec-div=1", false},
    {"prec-sqrt", "-prec-sqrt=0", "-prec-sqrt=1", false},
};

static const char *after_name(const char *word, const char *name)
{
    const size_t dashes = strspn(word, "-");
    return dashes > 0 && strncmp(word + dashes, name, strlen(name)) == 0 ? word + dashes + strlen(name) : NULL;
}

/* The value of an option that is written -name=value or -name value, with one dash or two. NULL if it is another. */
static const char *value_of(char *const *word, const char *name)
{
    const char *rest = after_name(*word, name);
    if (rest && (*rest == '=' || *rest == ' ')) {
        return rest + 1;
    }
    return rest && !*rest ? word[1] : NULL;
}

static const char *value_of_either(char *const *word, const char *name, const char *other_name)
{
    const char *value = value_of(word, name);
    return value ? value : value_of(word, other_name);
}

static const char *last_value(char *const *given, const char *name)
{
    const char *last = NULL;
    for (; *given; given++) {
        last = value_of(given, name) ? value_of(given, name) : last;
    }
    return last;
}

static bool has_flag(char *const *given, const char *name)
{
    for (; *given; given++) {
        const char *rest = after_name(*given, name);
        if (rest && !*rest) {
            return true;
        }
    }
    return false;
}

/* NVRTC would take the next option, which is Covey's, for the value. */
static bool lacks_value(char *const *word)
{
    static const char *const names[] = {"I",       "include-path", "D",    "define-macro",     "U",   "undefine-macro",
                                        "include", "pre-include",  "arch", "gpu-architecture", "std", "maxrregcount"};
    for (size_t i = 0; i < sizeof names / sizeof *names; i++) {
        const char *rest = after_name(*word, names[i]);
        if (rest && !*rest) {
            return !word[1];
        }
    }
    return false;
}

static void append(const char **list, const char *word)
{
    while (*list) {
        list++;
    }
    *list = word;
}

static covey_status read_arch(const char *value, covey_program_options *options)
{
    const char *number = value + strcspn(value, DIGITS);
    const size_t digits = strspn(number, DIGITS);
    if (digits == 0 || digits > 4 || strlen(number + digits) > 1) {
        return covey_fail(COVEY_ERROR_ARGUMENT, "the options name the architecture \"%.40s\"; write one like sm_90a",
                          value);
    }
    options->arch = (int)strtol(number, NULL, 10);
    options->arch_suffix = number[digits];
    return COVEY_OK;
}

static void choose_link_options(char *const *given, covey_program_options *options)
{
    const bool fast = has_flag(given, "use_fast_math");
    for (size_t i = 0; i < sizeof float_options / sizeof *float_options; i++) {
        const char *value = last_value(given, float_options[i].name);
        if (value || fast) {
            const bool on = value ? strcmp(value, "true") == 0 || strcmp(value, "1") == 0 : float_options[i].fast;
            append(options->link, on ? float_options[i].on : float_options[i].off);
        }
    }
    const char *registers = last_value(given, "maxrregcount");
    if (registers) {
        snprintf(options->registers, sizeof options->registers, "-maxrregcount=%.10s", registers);
        append(options->link, options->registers);
    }
    if (has_flag(given, "lineinfo") || has_flag(given, "generate-line-info")) {
        append(options->link, "-lineinfo");
    }
}

covey_status covey_program_options_read(char *const *given, covey_program_options *options)
{
    *options = (covey_program_options){0};
    if (!last_value(given, "std")) {
        append(options->compile, "-std=c++17");
    }
    for (char *const *word = given; *word; word++) {
        if (lacks_value(word)) {
            return covey_fail(COVEY_ERROR_ARGUMENT, "a kernel's last option, %.40s, needs a value after it", *word);
        }
        const char *arch = value_of_either(word, "arch", "gpu-architecture");
        if (arch) {
            COVEY_TRY(read_arch(arch, options));
            word += arch == word[1];
            continue;
        }
        append(options->compile, *word);
        const char *folder = value_of_either(word, "I", "include-path");
        append(options->folders, !folder && strncmp(*word, "-I", 2) == 0 ? *word + 2 : folder);
        append(options->forced_includes, value_of_either(word, "include", "pre-include"));
    }
    choose_link_options(given, options);
    return COVEY_OK;
}
