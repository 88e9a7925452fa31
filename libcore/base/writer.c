#include "base/writer.h"

#include <stdarg.h>
#include <stdio.h>

covey_writer covey_writer_on(char *text, size_t capacity)
{
    if (text && capacity > 0) {
        text[0] = '\0';
    }
    return (covey_writer){text, text ? capacity : 0, 0};
}

void covey_write(covey_writer *writer, const char *format, ...)
{
    const size_t room = writer->length < writer->capacity ? writer->capacity - writer->length : 0;
    va_list arguments;
    va_start(arguments, format);
    const int written = vsnprintf(room ? writer->text + writer->length : NULL, room, format, arguments);
    va_end(arguments);
    writer->length += written > 0 ? (size_t)written : 0;
}

covey_status covey_writer_check(const covey_writer *writer)
{
    if (writer->length >= writer->capacity) {
        return covey_fail(COVEY_ERROR_ARGUMENT, "the text takes %zu bytes, and there is room for %zu",
                          writer->length + 1, writer->capacity);
    }
    return COVEY_OK;
}
