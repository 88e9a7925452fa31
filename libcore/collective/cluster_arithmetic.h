/* What a call across hosts computes outside the stages within a host, on host memory.
 *
 * Between hosts every reduction is a plain combine of `type`. The rest is done once, at either end: a prologue and a
 * lone rank's scalar before, and an average's division and an epilogue after. An average of narrow integers travels in
 * 64 bits.
 */
#ifndef COVEY_COLLECTIVE_CLUSTER_ARITHMETIC_H
#define COVEY_COLLECTIVE_CLUSTER_ARITHMETIC_H

#include "collective/host_custom_op.h"
#include "cpu/reduce.h"

typedef struct covey_arithmetic {
    const covey_operation *operation;
    covey_custom_site site;
    covey_type type; /* of what travels */
    size_t element;  /* its size */
    int divisor;     /* 0 unless it averages */
    bool widens, scales, maps_input, maps_output, has_combine;
    covey_reducer reduce;
} covey_arithmetic;

/* For any collective on a communicator that spans hosts. The operation must outlive it. */
void covey_arithmetic_set_up(covey_arithmetic *self, covey_comm *comm, const covey_operation *operation);

/* Whether the input must pass through prepare, and whether finish needs the sums apart from the output. */
static inline bool covey_arithmetic_changes_input(const covey_arithmetic *self)
{
    return self->widens || self->scales || self->maps_input;
}

static inline bool covey_arithmetic_changes_output(const covey_arithmetic *self)
{
    return self->widens || self->maps_output;
}

/* These fail only if a custom op's function does. `target` may be either term. */
covey_status covey_arithmetic_combine(const covey_arithmetic *self, void *target, const void *left, const void *right,
                                      size_t count);

/* From the operation's input, from element `first` on, to what travels. */
covey_status covey_arithmetic_prepare(const covey_arithmetic *self, void *target, uint64_t first, size_t count);

/* From the combined `sums`, which it may overwrite, to the operation's output. */
covey_status covey_arithmetic_finish(const covey_arithmetic *self, void *sums, uint64_t first, size_t count);

/* The division alone: `sums` hold what travels, and `target`, which may start where they do, gets the call's type. */
void covey_arithmetic_divide(const covey_arithmetic *self, void *target, const void *sums, size_t count);

#endif
