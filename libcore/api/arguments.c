#include "api/arguments.h"

#include <math.h>
#include <string.h>

#include "base/os.h"

#define LARGEST_STRUCT 4096
#define LONGEST_SECONDS 9e9 /* nearly 300 years, and below 2^63 nanoseconds */

covey_status covey_read_struct(const char *function, const char *initializer, const void *given, void *known,
                               size_t known_bytes)
{
    if (!given) {
        return COVEY_OK;
    }
    size_t bytes = 0;
    memcpy(&bytes, given, sizeof bytes);
    if (bytes < sizeof bytes || bytes > LARGEST_STRUCT || bytes % sizeof(int32_t) != 0) {
        return COVEY_REFUSE("%s: a struct gives its size as %zu; initialise it with %s", function, bytes, initializer);
    }
    for (size_t at = known_bytes; at < bytes; at++) {
        if (((const unsigned char *)given)[at] != 0) {
            return COVEY_REFUSE("%s: a struct from a newer %s sets a field at byte %zu, which Covey %d.%d lacks; "
                                "leave it 0, or upgrade the library",
                                function, initializer, at, COVEY_VERSION_MAJOR, COVEY_VERSION_MINOR);
        }
    }
    memcpy(known, given, bytes < known_bytes ? bytes : known_bytes);
    return COVEY_OK;
}

covey_status covey_read_seconds(const char *function, const char *field, double seconds, uint64_t *nanoseconds)
{
    if (isnan(seconds) || seconds < 0) {
        return COVEY_REFUSE("%s: %s is %g; pass seconds, 0 for the default, or INFINITY for none", function, field,
                            seconds);
    }
    if (seconds >= LONGEST_SECONDS) {
        *nanoseconds = COVEY_NEVER;
    } else if (seconds > 0) {
        const uint64_t rounded = (uint64_t)(seconds * (double)COVEY_SECOND + 0.5);
        *nanoseconds = rounded > 0 ? rounded : 1;
    }
    return COVEY_OK;
}

static covey_status check_options(const char *name, const covey_options *options)
{
    if (options->memory < COVEY_MEMORY_AUTO || options->memory > COVEY_MEMORY_GPU) {
        return COVEY_REFUSE("%s: options.memory is %d; pass a covey_memory", name, options->memory);
    }
    if (options->max_blocks < 0) {
        return COVEY_REFUSE("%s: max_blocks is %d; pass a positive bound, or 0 for the default", name,
                            options->max_blocks);
    }
    const uint64_t unknown = options->flags & ~(uint64_t)(COVEY_CALL_COPY_ENGINE | COVEY_CALL_NO_CAPTURE |
                                                          COVEY_CALL_IN_ORDER | COVEY_CALL_LATE_SCALAR);
    if (unknown) {
        return COVEY_REFUSE("%s: unknown flags 0x%llx; pass covey_call_flag bits", name, (unsigned long long)unknown);
    }
    if (options->wire != COVEY_WIRE_NONE) {
        return COVEY_REFUSE("%s: only all_reduce and reduce_scatter take options.wire; leave it 0", name);
    }
    if (options->reserved != 0) {
        return COVEY_REFUSE("%s: options.reserved is %d; leave it 0, or upgrade the library", name, options->reserved);
    }
    return COVEY_OK;
}

covey_status covey_read_options(const char *function, const covey_options **options, covey_options *resized)
{
    static const covey_options defaults = COVEY_OPTIONS_INIT;
    if (!*options) {
        *options = &defaults;
        return COVEY_OK;
    }
    if ((*options)->size != sizeof defaults) {
        *resized = defaults;
        COVEY_TRY(covey_read_struct(function, "COVEY_OPTIONS_INIT", *options, resized, sizeof *resized));
        *options = resized;
    }
    if ((*options)->request) {
        *(*options)->request = NULL;
    }
    return check_options(function, *options);
}
