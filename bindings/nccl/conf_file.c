/* NCCL refuses no file and expands nothing, so neither does this. It also takes what editors and shells add. */
#include "conf_file.h"

#include <fcntl.h>
#include <iconv.h>
#include <limits.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

#define NAME_CHARACTERS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ_0123456789.-"

enum { MOST_BYTES = 1 << 20 };

static bool named_file_failed;
static char skipped[512];

static void note_skipped(const char *what, const char *path)
{
    const size_t length = strlen(skipped);
    if (length + strlen(what) + strlen(path) + 3 <= sizeof skipped) {
        snprintf(skipped + length, sizeof skipped - length, "%s%s%s", length > 0 ? ", " : "", what, path);
    }
}

/* ---- A line ----------------------------------------------------------------------------------------------------- */

static bool starts_with(const char *text, const char *start)
{
    return strncmp(text, start, strlen(start)) == 0;
}

/* Blanks include the space that does not break, and the byte order mark. */
static char *skip_blanks(char *text)
{
    for (;;) {
        text += strspn(text, " \t\f");
        if (!starts_with(text, "\xc2\xa0") && !starts_with(text, "\xef\xbb\xbf")) {
            return text;
        }
        text += *text == '\xc2' ? 2 : 3;
    }
}

static bool is_at_end(char *text)
{
    text = skip_blanks(text);
    return *text == '\0' || *text == '#';
}

/* Straight or curly. Returns how many bytes it has, or 0. */
static size_t quote_length(const char *text)
{
    if (*text == '"' || *text == '\'') {
        return 1;
    }
    return starts_with(text, "\xe2\x80") && text[2] != '\0' && strchr("\x98\x99\x9a\x9c\x9d\x9e", text[2]) ? 3 : 0;
}

/* Cuts the value out of what follows the equals sign. A comment starts only after a blank, outside quotes. */
static char *cut_value(char *text)
{
    char *value = skip_blanks(text);
    const size_t opening = quote_length(value);
    for (char *end = value + opening; opening > 0 && *end != '\0'; end++) {
        if (*end == *value && quote_length(end) == opening && is_at_end(end + opening)) {
            *end = '\0';
            return value + opening;
        }
    }
    char *end = text;
    while (*end != '\0' && (skip_blanks(end) == end || !is_at_end(end))) {
        end = skip_blanks(end) > end ? skip_blanks(end) : end + 1;
    }
    *end = '\0';
    return end < value ? end : value;
}

/* Returns whether it was understood. */
static bool take_line(char *line)
{
    char *name = skip_blanks(line);
    if (is_at_end(name) || *name == ';') {
        return true;
    }
    char *after_export = strncasecmp(name, "export", strlen("export")) == 0 ? name + strlen("export") : NULL;
    const bool is_exported = after_export && skip_blanks(after_export) > after_export;
    name = is_exported ? skip_blanks(after_export) : name;
    char *end = name + strspn(name, NAME_CHARACTERS);
    char *equals = skip_blanks(end);
    if (end == name || *equals != '=') {
        return is_exported && is_at_end(end);
    }
    const char *value = cut_value(equals + 1);
    *end = '\0';
    if (strncasecmp(name, "NCCL_", strlen("NCCL_")) == 0) {
        for (char *letter = name; letter < end; letter++) {
            *letter = (char)(*letter >= 'a' && *letter <= 'z' ? *letter - 'a' + 'A' : *letter);
        }
    }
    return setenv(name, value, 0) == 0; /* so the environment wins, and then the first line for a name */
}

/* ---- A file ----------------------------------------------------------------------------------------------------- */

static void take_lines(char *text, const char *path)
{
    for (int number = 1; *text != '\0'; number++) {
        char *line = text;
        char *end = line + strcspn(line, "\r\n");
        text = end + (starts_with(end, "\r\n") ? 2 : *end != '\0');
        *end = '\0';
        if (!take_line(line)) {
            char what[32];
            snprintf(what, sizeof what, "line %d of ", number); /* never its text, which may hold a secret */
            note_skipped(what, path);
        }
    }
}

/* `text` is zeroed, and has room for twice the bytes. Returns whether all of them were text. */
static bool decode(char *bytes, size_t count, char *text)
{
    if (count < 2 || (memcmp(bytes, "\xff\xfe", 2) != 0 && memcmp(bytes, "\xfe\xff", 2) != 0)) {
        memcpy(text, bytes, count);
        return strlen(text) == count;
    }
    iconv_t converter = iconv_open("UTF-8", "UTF-16");
    if ((intptr_t)converter == -1) {
        return false;
    }
    char *end = text;
    size_t room = 2 * count;
    const bool is_whole = iconv(converter, &bytes, &count, &end, &room) != (size_t)-1;
    iconv_close(converter);
    return is_whole && text + strlen(text) == end;
}

/* Returns whether it could be read. */
static bool take_file(const char *path)
{
    /* A pipe with no writer must not hold the job up, but one that has a writer is read to its end. */
    const int descriptor = open(path, O_RDONLY | O_CLOEXEC | O_NOCTTY | O_NONBLOCK);
    FILE *file = descriptor >= 0 && fcntl(descriptor, F_SETFL, 0) == 0 ? fdopen(descriptor, "r") : NULL;
    if (!file) {
        if (descriptor >= 0) {
            close(descriptor);
        }
        return false;
    }
    char *bytes = malloc(MOST_BYTES + 1);
    const size_t count = bytes ? fread(bytes, 1, MOST_BYTES + 1, file) : 0;
    char *text = bytes && !ferror(file) ? calloc(2 * count + 1, 1) : NULL;
    const bool is_read = text != NULL;
    fclose(file);
    if (is_read && count <= MOST_BYTES && decode(bytes, count, text)) {
        take_lines(text, path);
    } else if (is_read) {
        note_skipped("all that is in the long or binary file ", path);
    }
    free(text);
    free(bytes);
    return is_read;
}

static void take_files(void)
{
    const char *named = secure_getenv("NCCL_CONF_FILE");
    const char *home = secure_getenv("HOME");
    char path[PATH_MAX];
    if (named && named[0] != '\0') {
        named_file_failed = !take_file(named);
    } else if (home && snprintf(path, sizeof path, "%s/.nccl.conf", home) < (int)sizeof path) {
        take_file(path);
    }
    take_file("/etc/nccl.conf");
}

void nccl_conf_load(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, take_files);
}

bool nccl_conf_named_file_failed(void)
{
    nccl_conf_load();
    return named_file_failed;
}

const char *nccl_conf_skipped(void)
{
    nccl_conf_load();
    return skipped;
}
