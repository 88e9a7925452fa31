/* One call of a compiled program: what covey/jax/_lowering.py wrote, and the buffers that XLA adds. */
#ifndef COVEY_XLA_CALL_H
#define COVEY_XLA_CALL_H

#include <stdbool.h>

#include "covey.h"
#include "registry.h"
#include "xla_abi.h"

/* As Kind in covey/jax/_call.py. Compiled programs are cached on disk, so new kinds go last. */
typedef enum covey_xla_kind {
    KIND_ALL_REDUCE,
    KIND_REDUCE,
    KIND_BROADCAST,
    KIND_ALL_GATHER,
    KIND_REDUCE_SCATTER,
    KIND_ALL_TO_ALL,
    KIND_GATHER,
    KIND_SCATTER,
    KIND_BARRIER,
    KIND_SEND,
    KIND_RECV,
    KIND_PERMUTE
} covey_xla_kind;

typedef struct covey_xla_list {
    const int64_t *values;
    size_t count;
} covey_xla_list;

/* One array of the pytree. */
typedef struct covey_xla_leaf {
    const void *input;
    void *output;
    uint64_t input_count, output_count;
    uint64_t row; /* its elements for each index of axis 0 */
    covey_type type;
} covey_xla_leaf;

/* The lists and the text are the program's, which outlives its calls. */
typedef struct covey_xla_call {
    covey_xla_address address;
    int64_t kind, op, root, tag;
    int64_t size, rank; /* what it was traced for; the rank is -1 if any will do */
    bool threaded;
    covey_xla_list counts, recv_counts;   /* rows for each rank, or empty if they are even */
    covey_xla_list destinations, sources; /* one for each rank, or one for all; -1 is nobody */
    covey_options options;
    size_t leaf_count;
    covey_xla_leaf leaves[];
} covey_xla_call;

/* The caller frees the result, which is NULL if memory ran out. */
covey_xla_call *covey_xla_call_read(const xla_frame *frame);

/* Returns false, and describes the failure in COVEY_XLA_MESSAGE_BYTES. */
bool covey_xla_call_run(const covey_xla_call *call, char *message);

#endif
