/* It reads the text and expands no macro, so it gives up wherever the text could mean something else. */
#include "cuda/declaration.h"

#include <ctype.h>
#include <string.h>

#define BLANKS " \t\r\n"

static bool is_word(char letter)
{
    return isalnum((unsigned char)letter) || letter == '_';
}

static const char *skip_comment(const char *at)
{
    if (at[0] == '/' && at[1] == '/') {
        return at + strcspn(at, "\n");
    }
    const char *end = at[0] == '/' && at[1] == '*' ? strstr(at + 2, "*/") : NULL;
    return end ? end + 2 : at;
}

/* What follows the parenthesis, if the text has just one `__global__ ... function(`. */
static const char *find_parameters(const char *text, const char *function, size_t length)
{
    const char *found = NULL;
    for (const char *at = text; (at = strstr(at, "__global__"));) {
        const char *end = at + strcspn(at, ";{");
        for (at++; at < end; at++) {
            const char *after = strncmp(at, function, length) == 0 && !is_word(at[-1]) ? at + length : "";
            after += strspn(after, BLANKS);
            if (*after == '(' && found) {
                return NULL;
            }
            found = *after == '(' ? after + 1 : found;
        }
    }
    return found;
}

bool covey_declaration_find(const char *text, const char *function, size_t length, int index, int count,
                            char declaration[COVEY_DECLARATION_BYTES])
{
    const char *at = length > 0 ? find_parameters(text, function, length) : NULL;
    size_t filled = 0;
    int number = 0;
    for (int depth = 0; at && *at && *at != '#';) {
        const char *next = skip_comment(at);
        const bool is_blank = next != at || strchr(BLANKS, *at);
        const char letter = (char)(is_blank ? ' ' : *at);
        at = next != at ? next : at + 1;
        depth += (strchr("(<[{", letter) != NULL) - (strchr(")>]}", letter) != NULL);
        if (depth < 0) {
            declaration[filled - (filled > 0 && declaration[filled - 1] == ' ')] = '\0';
            return letter == ')' && number + 1 == count && filled > 0 && filled < COVEY_DECLARATION_BYTES - 1;
        }
        if (letter == ',' && depth == 0) {
            number++;
        } else if (number == index && filled < COVEY_DECLARATION_BYTES - 1 &&
                   !(is_blank && (filled == 0 || declaration[filled - 1] == ' '))) {
            declaration[filled++] = letter;
        }
    }
    return false;
}
