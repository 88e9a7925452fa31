/* All-reduce and reduce-scatter with narrow transport.
 *
 * Each rank owns a piece of the buffer, and blocks are counted from the start of a piece. Data is packed when it leaves
 * a rank, and what a rank adds of its own is not. The owner adds what it gets in rank order. In an all-reduce it then
 * packs the sum, and all ranks unpack that, the owner too.
 */
#ifndef COVEY_MODEL_NARROW_H
#define COVEY_MODEL_NARROW_H

#include "base/integer.h"
#include "kernels/narrow_arguments.h"
#include "model/model.h"

typedef struct covey_narrow_call {
    const char *input;
    char *output;
    covey_type type;
    covey_wire wire;
    unsigned divisor; /* of an average, or 0 */
    bool gathers;     /* it is an all-reduce */
    uint64_t longest;
    uint64_t starts[]; /* of each rank's piece, in elements; and the end */
} covey_narrow_call;

/* A multiple of 16. */
static inline uint64_t covey_narrow_packed_bytes(covey_wire wire, uint64_t count)
{
    const uint64_t blocks = covey_divide_up(count, COVEY_NARROW_BLOCK);
    return blocks * COVEY_NARROW_BLOCK +
           (wire == COVEY_WIRE_BFLOAT16 ? blocks * COVEY_NARROW_BLOCK : covey_round_up(blocks * sizeof(float), 16));
}

/* For two or more ranks. */
covey_status covey_narrow_fuse(covey_model_run *run, const covey_narrow_call *call);
covey_status covey_narrow_compose(covey_model_run *run, const covey_narrow_call *call);

#endif
