/* A diagnostic is a line that starts in the first column, and the indented lines after it. */
#include "cuda/diagnostics.h"

#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define HEAD_WIDTH 420
#define LINE_WIDTH 160
#define FIRST_LINES 5 /* of a long diagnostic. Its last is kept too: in a chain of templates that is the caller's. */
#define ROOM (COVEY_DIAGNOSTICS_BYTES - 40) /* the rest is for the count of those left out */

typedef struct writer {
    char *text;
    size_t length;
    bool full;
} writer;

static size_t line_length(const char *line)
{
    return strcspn(line, "\n");
}

static const char *next_line(const char *line)
{
    line += line_length(line);
    return *line ? line + 1 : line;
}

static void put(writer *out, const char *text, size_t length)
{
    out->full |= out->length + length >= ROOM;
    if (!out->full) {
        memcpy(out->text + out->length, text, length);
        out->length += length;
    }
}

/* The start of the UTF-8 character that holds byte `at`. */
static size_t whole_character(const char *line, size_t at)
{
    while (at > 0 && (line[at] & 0xc0) == 0x80) {
        at--;
    }
    return at;
}

/* A line that is too long loses its middle, since a file's name and number may end it. */
static void put_line(writer *out, const char *line, size_t width)
{
    const size_t length = line_length(line);
    if (length <= width) {
        put(out, line, length);
    } else {
        const size_t tail = whole_character(line, length - (width / 2));
        put(out, line, whole_character(line, width / 2));
        put(out, " ... ", 5);
        put(out, line + tail, length - tail);
    }
    put(out, "\n", 1);
}

/* The part of a long source line around its caret, and the caret. */
static void put_excerpt(writer *out, const char *line, size_t column)
{
    const size_t length = line_length(line);
    const size_t start = whole_character(line, column > LINE_WIDTH / 2 ? column - (LINE_WIDTH / 2) : 0);
    const size_t end = start + LINE_WIDTH < length ? whole_character(line, start + LINE_WIDTH) : length;
    char caret[LINE_WIDTH];
    snprintf(caret, sizeof caret, "\n  %*s^\n", (int)(column - start), "");
    put(out, "  ", 2);
    put(out, line + start, end - start);
    put(out, caret, strlen(caret));
}

static void quote_source(writer *out, const char *head, const char *name, const char *text)
{
    if (!name || strncmp(head, name, strlen(name)) != 0 || head[strlen(name)] != '(' || strstr(text, "#line")) {
        return;
    }
    for (long number = strtol(head + strlen(name) + 1, NULL, 10); number > 1 && *text; number--) {
        text = next_line(text);
    }
    put(out, "  ", 2);
    put_line(out, text, LINE_WIDTH);
}

static void put_details(writer *out, const char *line, const char *end)
{
    for (int count = 1; line < end; line = next_line(line), count++) {
        const char *next = next_line(line);
        const size_t column = strspn(next, " \t");
        if (count >= FIRST_LINES && next < end) {
            continue;
        }
        if (next < end && next[column] == '^' && line_length(line) > LINE_WIDTH && column < line_length(line)) {
            put_excerpt(out, line, column);
            line = next;
        } else {
            put_line(out, line, LINE_WIDTH);
        }
    }
}

static bool is_noise(const char *head)
{
    static const char *const marks[] = {": warning", ": remark", "Remark: ", "Info: no reference",
                                        " detected in the compilation of "};
    const size_t length = line_length(head);
    for (size_t i = 0; i < sizeof marks / sizeof *marks; i++) {
        if (memmem(head, length, marks[i], strlen(marks[i]))) {
            return true;
        }
    }
    return length == 0;
}

void covey_diagnostics_summarise(const char *log, const char *name, const char *text,
                                 char summary[COVEY_DIAGNOSTICS_BYTES])
{
    writer out = {.text = summary};
    int left_out = 0;
    for (const char *head = log, *end = log; *head; head = end) {
        const char *details = next_line(head);
        for (end = details; *end == ' ' || *end == '\t';) {
            end = next_line(end);
        }
        if (is_noise(head)) {
            continue;
        }
        const size_t before = out.length;
        put_line(&out, head, HEAD_WIDTH);
        if (details == end && !out.full) {
            quote_source(&out, head, name, text);
        }
        put_details(&out, details, end);
        if (out.full && before > 0) {
            out.length = before;
            left_out++;
        }
    }
    if (left_out > 0) {
        snprintf(summary + out.length, COVEY_DIAGNOSTICS_BYTES - out.length, "(and %d more)", left_out);
    } else {
        summary[out.length - (out.length > 0 && summary[out.length - 1] == '\n')] = '\0';
    }
}
