/* The harness's output: JSON lines on stdout, and fatal errors on stderr. */
#ifndef BENCH_REPORT_H
#define BENCH_REPORT_H

#include <stdbool.h>

void report_set_rank(int rank);

/* Only rank 0's records are written. Each is one flushed line. */
void report_begin(const char *kind);
void report_text(const char *key, const char *text);
void report_number(const char *key, double number);
void report_flag(const char *key, bool flag);
void report_end(void);

/* Ends this rank. The launcher then ends the others. */
_Noreturn void fail(const char *format, ...) __attribute__((format(printf, 1, 2)));

#endif
