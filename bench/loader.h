/* Loads the libraries that the harness is not linked to. A failure is fatal. */
#ifndef BENCH_LOADER_H
#define BENCH_LOADER_H

void *loader_open(const char *path);
void *loader_find(void *library, const char *name);

/* Stores a function's address in the function pointer at `pointer`. */
void loader_bind(void *library, const char *name, void *pointer);

/* For tables of X(name, (parameters)) whose functions all return `result`. */
#define LOADER_FIELD(result, name, parameters) result(*name) parameters; /* NOLINT(bugprone-macro-parentheses) */

#endif
