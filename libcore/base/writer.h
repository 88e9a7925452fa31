/* Text built piece by piece in a caller's buffer. It always ends with a zero, if there is room for one. */
#ifndef COVEY_BASE_WRITER_H
#define COVEY_BASE_WRITER_H

#include "base/error.h"

typedef struct covey_writer {
    char *text;
    size_t capacity;
    size_t length; /* that all of it needs */
} covey_writer;

covey_writer covey_writer_on(char *text, size_t capacity);
void covey_write(covey_writer *writer, const char *format, ...) COVEY_PRINTF(2, 3);

/* Refuses the buffer if the text was cut short. */
covey_status covey_writer_check(const covey_writer *writer);

#endif
