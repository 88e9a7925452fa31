/* A custom op's host functions, for work that is no part of a collective within a host. */
#ifndef COVEY_COLLECTIVE_HOST_CUSTOM_OP_H
#define COVEY_COLLECTIVE_HOST_CUSTOM_OP_H

#include "base/settings.h"
#include "collective/operation.h"

/* Where they run. One that calls covey_op_fail fails this communicator, and the call below then returns false. */
typedef struct covey_custom_site {
    covey_comm *comm;
    int rank;
    covey_simd simd;
} covey_custom_site;

/* From the operation's input, and to its output, from element `first` on. The other array holds the call's type. */
bool covey_custom_map_input(const covey_custom_site *site, const covey_operation *operation, void *target,
                            uint64_t first, size_t count);
bool covey_custom_map_output(const covey_custom_site *site, const covey_operation *operation, const void *source,
                             uint64_t first, size_t count);

/* `target` may be either term. */
bool covey_custom_combine(const covey_custom_site *site, const covey_operation *operation, void *target,
                          const void *left, const void *right, size_t count);

#endif
