/* Checks that several entry points share. */
#ifndef COVEY_API_ARGUMENTS_H
#define COVEY_API_ARGUMENTS_H

#include "base/error.h"
#include "covey.h"

#define COVEY_REFUSE(...) covey_fail(COVEY_ERROR_ARGUMENT, __VA_ARGS__)

/* Lays a caller's size-carrying struct over `known`, which holds the defaults. NULL leaves them. A shorter one is from
 * an older release. A longer one is from a newer release, and is accepted if it asks for nothing that this one lacks.
 */
covey_status covey_read_struct(const char *function, const char *initializer, const void *given, void *known,
                               size_t known_bytes);

/* Points `*options` at whole options, which may be the defaults or `resized`, clears their request, and checks them. */
covey_status covey_read_options(const char *function, const covey_options **options, covey_options *resized);

/* Leaves `nanoseconds` as it is if `seconds` is 0. */
covey_status covey_read_seconds(const char *function, const char *field, double seconds, uint64_t *nanoseconds);

#endif
