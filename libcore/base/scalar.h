/* Scalars that callers pass to their own code. */
#ifndef COVEY_BASE_SCALAR_H
#define COVEY_BASE_SCALAR_H

#include "covey.h"

/* Stores a COVEY_ARGUMENT_SCALAR, which may be unaligned, as one element of `type`. Any type converts to itself. A bool
 * or an integer converts to one that holds its value, and any real number to a float of 16 bits or more, or a complex
 * type, rounding to nearest, unless that would make it infinite. The rest is refused, with a message that starts with
 * `what`, such as "launch of scale: argument 2". */
covey_status covey_scalar_convert(const char *what, const covey_argument *scalar, covey_type type, void *element);

#endif
