#include "report.h"

#include <stdarg.h>
#include <stdio.h>
#include <unistd.h>

static int own_rank;

void report_set_rank(int rank)
{
    own_rank = rank;
}

static void write_string(const char *text)
{
    putchar('"');
    for (const unsigned char *at = (const unsigned char *)text; *at; at++) {
        if (*at < ' ' || *at == '"' || *at == '\\') {
            printf("\\u%04x", *at);
        } else {
            putchar(*at);
        }
    }
    putchar('"');
}

void report_begin(const char *kind)
{
    if (own_rank == 0) {
        /* The first newline ends whatever a library has left unfinished on stdout. */
        printf("\n{\"kind\": \"%s\"", kind);
    }
}

void report_text(const char *key, const char *text)
{
    if (own_rank == 0) {
        printf(", \"%s\": ", key);
        write_string(text);
    }
}

void report_number(const char *key, double number)
{
    if (own_rank == 0) {
        printf(", \"%s\": %.15g", key, number);
    }
}

void report_flag(const char *key, bool flag)
{
    if (own_rank == 0) {
        printf(", \"%s\": %s", key, flag ? "true" : "false");
    }
}

void report_end(void)
{
    if (own_rank == 0) {
        printf("}\n");
        fflush(stdout);
    }
}

void fail(const char *format, ...)
{
    char message[2048];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    fprintf(stderr, "rank %d: %s\n", own_rank, message);
    _exit(1); /* a library's exit handlers may wait for the other ranks */
}
