/* The text in which a test's plugin notes what it is told. The test reads it through dlsym. */
#ifndef COVEY_TESTS_JOURNAL_H
#define COVEY_TESTS_JOURNAL_H

#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#define EXPORTED __attribute__((visibility("default")))
#define JOURNAL_BYTES 16384
#define VERSIONED_(name, version) name##_v##version
#define VERSIONED(name, version) VERSIONED_(name, version)

typedef void (*logger)(int level, unsigned long subsystems, const char *file, int line, const char *format, ...);

__attribute__((format(printf, 2, 3))) static inline void note(char *journal, const char *format, ...)
{
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    va_list arguments;
    va_start(arguments, format);
    pthread_mutex_lock(&lock);
    const size_t used = strlen(journal);
    vsnprintf(journal + used, JOURNAL_BYTES - used, format, arguments);
    pthread_mutex_unlock(&lock);
    va_end(arguments);
}

#endif
