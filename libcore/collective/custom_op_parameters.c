#include "collective/custom_op_parameters.h"

#include <limits.h>
#include <string.h>

#include "base/error.h"

#define LENGTH(array) (sizeof(array) / sizeof *(array))
#define LETTERS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ_"
#define SPACES " \t\n\r\f\v"

enum { MOST_WORDS = 8 };

typedef struct word {
    const char *start;
    size_t length;
} word;

/* One declaration, without its qualifiers. */
typedef struct declaration {
    word words[MOST_WORDS]; /* the type's, and then the name */
    int count;
    int stars;
    int words_before_stars;
} declaration;

static const struct {
    const char *name;
    covey_type type;
} named_types[] = {
    {"bool", COVEY_BOOL},
    {"_Bool", COVEY_BOOL},
    {"float", COVEY_FLOAT32},
    {"double", COVEY_FLOAT64},
    {"int8_t", COVEY_INT8},
    {"uint8_t", COVEY_UINT8},
    {"int16_t", COVEY_INT16},
    {"uint16_t", COVEY_UINT16},
    {"int32_t", COVEY_INT32},
    {"uint32_t", COVEY_UINT32},
    {"int64_t", COVEY_INT64},
    {"uint64_t", COVEY_UINT64},
    {"size_t", COVEY_UINT64},
    {"ptrdiff_t", COVEY_INT64},
    {"intptr_t", COVEY_INT64},
    {"uintptr_t", COVEY_UINT64},
    {"__half", COVEY_FLOAT16},
    {"half", COVEY_FLOAT16},
    {"__nv_bfloat16", COVEY_BFLOAT16},
};

static bool is_word(word given, const char *text)
{
    return given.length == strlen(text) && memcmp(given.start, text, given.length) == 0;
}

static bool is_qualifier(word given)
{
    return is_word(given, "const") || is_word(given, "volatile") || is_word(given, "__restrict__") ||
           is_word(given, "__restrict") || is_word(given, "restrict");
}

static int occurrences(const word *words, int count, const char *text)
{
    int found = 0;
    for (int index = 0; index < count; index++) {
        found += is_word(words[index], text);
    }
    return found;
}

static int32_t integer_type(const word *words, int count)
{
    const int is_signed = occurrences(words, count, "signed");
    const int is_unsigned = occurrences(words, count, "unsigned");
    const int chars = occurrences(words, count, "char");
    const int shorts = occurrences(words, count, "short");
    const int ints = occurrences(words, count, "int");
    const int longs = occurrences(words, count, "long");
    if (is_signed + is_unsigned + chars + shorts + ints + longs != count || is_signed + is_unsigned > 1 ||
        chars + ints > 1 || longs > 2 || chars + shorts + (longs > 0) > 1) {
        return COVEY_TYPE_NONE;
    }
    if (chars > 0) {
        return is_unsigned || (!is_signed && CHAR_MIN == 0) ? COVEY_UINT8 : COVEY_INT8;
    }
    if (shorts > 0) {
        return is_unsigned ? COVEY_UINT16 : COVEY_INT16;
    }
    if (longs > 0) {
        return is_unsigned ? COVEY_UINT64 : COVEY_INT64;
    }
    return is_unsigned ? COVEY_UINT32 : COVEY_INT32;
}

static int32_t type_of(const word *words, int count)
{
    for (size_t index = 0; count == 1 && index < LENGTH(named_types); index++) {
        if (is_word(words[0], named_types[index].name)) {
            return (int32_t)named_types[index].type;
        }
    }
    return integer_type(words, count);
}

/* False unless it is some words, any stars, and a name. */
static bool split(const char *at, const char *end, declaration *parts)
{
    for (; at < end; at += strspn(at, SPACES)) {
        if (*at == '*') {
            parts->words_before_stars = parts->stars++ == 0 ? parts->count : parts->words_before_stars;
            at++;
            continue;
        }
        const word next = {at, strspn(at, LETTERS "0123456789")};
        if (strspn(at, LETTERS) == 0 || parts->count == MOST_WORDS) {
            return false;
        }
        if (!is_qualifier(next)) {
            parts->words[parts->count++] = next;
        }
        at += next.length;
    }
    return parts->count >= 2 && (parts->stars == 0 || parts->words_before_stars == parts->count - 1) &&
           type_of(&parts->words[parts->count - 1], 1) == COVEY_TYPE_NONE;
}

static covey_status refuse(const char *op, const covey_op_parameter *parameter, const char *fault)
{
    return covey_fail(COVEY_ERROR_ARGUMENT, "op %s: the parameter \"%.*s\" %s", op, parameter->declaration_length,
                      parameter->declaration, fault);
}

static covey_status parse_one(const char *op, covey_parameters *parameters, covey_op_parameter *parameter)
{
    declaration parts = {.count = 0};
    if (!split(parameter->declaration, parameter->declaration + parameter->declaration_length, &parts)) {
        return refuse(op, parameter, "is not a type and a name; write them as in \"float scale, const float *bias\"");
    }
    const word name = parts.words[parts.count - 1];
    if (name.length >= sizeof parameter->name) {
        return refuse(op, parameter, "has too long a name; shorten it");
    }
    memcpy(parameter->name, name.start, name.length);
    bool is_taken = is_word(name, "x") || is_word(name, "i");
    for (const covey_op_parameter *earlier = parameters->each; earlier < parameter; earlier++) {
        is_taken |= is_word(name, earlier->name);
    }
    if (is_taken) {
        return refuse(op, parameter, "has the name of another, or of the element x or its index i; rename it");
    }
    parameter->is_pointer = parts.stars > 0;
    parameter->type = parts.stars > 1 ? COVEY_TYPE_NONE : type_of(parts.words, parts.count - 1);
    if (!parameter->is_pointer &&
        (parameter->type == COVEY_TYPE_NONE || parameter->type == COVEY_FLOAT16 || parameter->type == COVEY_BFLOAT16)) {
        return refuse(op, parameter,
                      "has a type that cannot be passed by value; use bool, float, double, an integer type of C or "
                      "stdint.h, or a pointer");
    }
    return COVEY_OK;
}

covey_status covey_parameters_parse(const char *op, const char *text, covey_parameters *parameters)
{
    *parameters = (covey_parameters){.count = 0};
    if (text == NULL || text[strspn(text, SPACES)] == '\0') {
        return COVEY_OK;
    }
    for (const char *at = text;; at++) {
        if (parameters->count == COVEY_OP_MAX_PARAMETERS) {
            return covey_fail(COVEY_ERROR_ARGUMENT, "op %s has more than %d parameters; pass some of them in an array",
                              op, COVEY_OP_MAX_PARAMETERS);
        }
        covey_op_parameter *parameter = &parameters->each[parameters->count++];
        at += strspn(at, SPACES);
        const size_t length = strcspn(at, ",");
        parameter->declaration = at;
        parameter->declaration_length = length < INT_MAX ? (int)length : INT_MAX;
        COVEY_TRY(parse_one(op, parameters, parameter));
        at += length;
        if (*at == '\0') {
            return COVEY_OK;
        }
    }
}
