/* The all-reduces and reduce-scatters whose options name a wire. */
#ifndef COVEY_API_NARROW_H
#define COVEY_API_NARROW_H

#include "collective/operation.h"

/* Options from an older header end before the field. */
static inline bool covey_options_name_wire(const covey_options *options)
{
    return options != NULL && options->size >= offsetof(covey_options, wire) + sizeof options->wire &&
           options->wire != COVEY_WIRE_NONE;
}

/* As covey_operation_issue. */
covey_status covey_narrow_issue(covey_comm *comm, covey_operation *operation, bool uneven,
                                const covey_options *options);

#endif
