/* One checked call, as api/ hands it to the host engine or the GPU engine. */
#ifndef COVEY_COLLECTIVE_OPERATION_H
#define COVEY_COLLECTIVE_OPERATION_H

#include <stdbool.h>

#include "collective/custom_op.h"
#include "comm/signature.h"
#include "covey.h"

/* Work that a thread may do while it waits for a collective on host memory. It touches none of that call's buffers. */
typedef struct covey_chore {
    bool (*step)(struct covey_chore *chore); /* takes some tens of microseconds; false if nothing was left */
} covey_chore;

typedef struct covey_operation {
    covey_verb verb;
    covey_type type; /* as passed, so perhaps complex */
    covey_op op;     /* 0 unless the verb reduces. Always built in: for a custom op, its base. */
    int root;        /* or a message's peer; else 0 */
    int64_t tag;
    const void *input;                  /* NULL if this rank does not use it */
    void *output;                       /* likewise */
    uint64_t input_bytes, output_bytes; /* the whole of each buffer; 0 if unused */
    uint64_t count;                     /* as passed; 0 if uneven */
    const uint64_t *counts;             /* NULL if even; for all-to-all, the counts sent */
    const uint64_t *recv_counts;        /* for an uneven all-to-all only */
    uint64_t scalar;                    /* COVEY_PREMUL_SUM's element, in the low bytes... */
    const void *gpu_scalar;             /* ...unless this is set */
    uint64_t timeout;                   /* nanoseconds or COVEY_NEVER, with the default applied */
    uint64_t outer; /* for a stage within a host, the hash of the whole call's signature, which ranks compare; else 0 */
    uint64_t advice;             /* a tuner's, as advice.h packs it, which ranks compare; 0 for none */
    struct covey_remark *remark; /* NULL unless profilers follow the call */
    const char *label;           /* in a group, the thread's tag when the call was made; else NULL */

    /* Of a call in covey_models.h, and of its steps, which show its signature in place of their own. Else zeroes. */
    covey_signature whole;
    const struct covey_model_call *model; /* of the call itself, which no engine gets; `input_bytes` is its size */
    covey_chore *chore;                   /* of a step, or NULL */
    struct covey_script *script;          /* likewise; it takes the place of the verb's schedule */

    /* NULL for a built-in op. `type` and the counts describe what is combined and what travels. The buffers hold the
     * op's input and output types, and input_bytes and output_bytes are their true sizes. Buffers whose elements differ
     * in size never overlap. Whoever made the operation keeps both of these alive. */
    covey_custom_op *custom;
    const covey_parameter_values *arguments; /* NULL if the op has no parameters */
    bool only_combines;                      /* the op's other functions are left out, and the buffers hold `type` */

    bool on_gpu;
    bool copy_engine; /* set only for collectives that move data and do not reduce */
    bool no_capture;
    bool is_lenient; /* under COVEY_CONFIG_LENIENT */
    /* Likewise, and the caller asked for no request. One that the call is given only serves to order its streams. */
    bool stays_on_streams;
    covey_type marked_type; /* if not 0, what a failure takes the output for, in place of `type` */
    int device;             /* where the buffers are, or COVEY_DEVICE_AUTO if they do not tell */
    int max_blocks;         /* with the communicator's applied; 0 lets the engine choose */
    void *stream;
    void *launch_event;
} covey_operation;

static inline bool covey_verb_reduces(covey_verb verb)
{
    return verb <= COVEY_VERB_REDUCE_SCATTER;
}

static inline bool covey_verb_has_root(covey_verb verb)
{
    return verb == COVEY_VERB_REDUCE || verb == COVEY_VERB_BROADCAST || verb == COVEY_VERB_GATHER ||
           verb == COVEY_VERB_SCATTER;
}

static inline bool covey_verb_is_message(covey_verb verb)
{
    return verb == COVEY_VERB_SEND || verb == COVEY_VERB_RECV;
}

/* Whether ranks need agree only on the call's bytes, and not on its type. */
static inline bool covey_operation_is_typeless(const covey_operation *operation)
{
    return operation->is_lenient && !covey_verb_reduces(operation->verb) && operation->verb != COVEY_VERB_BARRIER &&
           operation->counts == NULL;
}

/* Restates a call that only moves data, with even counts, as one on bytes. */
static inline void covey_operation_take_as_bytes(covey_operation *operation)
{
    operation->count *= covey_type_size(operation->type);
    operation->type = COVEY_UINT8;
}

/* The count of a buffer, or of its longest piece. */
static inline uint64_t covey_operation_longest(const covey_operation *operation, int size)
{
    uint64_t longest = operation->count;
    for (int rank = 0; operation->counts != NULL && rank < size; rank++) {
        longest = operation->counts[rank] > longest ? operation->counts[rank] : longest;
    }
    return longest;
}

static inline covey_type covey_operation_input_type(const covey_operation *operation)
{
    return operation->custom ? covey_custom_op_input_type(operation->custom, operation->type) : operation->type;
}

static inline covey_type covey_operation_output_type(const covey_operation *operation)
{
    return operation->custom ? covey_custom_op_output_type(operation->custom, operation->type) : operation->type;
}

static inline bool covey_operation_maps_input(const covey_operation *operation)
{
    return operation->custom && !operation->only_combines &&
           covey_custom_op_maps_input(operation->custom, operation->type);
}

static inline bool covey_operation_maps_output(const covey_operation *operation)
{
    return operation->custom && !operation->only_combines &&
           covey_custom_op_maps_output(operation->custom, operation->type);
}

/* The signature of `count` collectives that run under one sequence number. */
covey_signature covey_operation_signature(const covey_operation *operations, int count, int size);

/* The all-gather that covey_call_exchange stands for. */
covey_operation covey_operation_of_exchange(const void *mine, size_t bytes, void *all, int size, uint64_t timeout);

/* A deep copy, which holds its own counts, arguments and references to custom ops. NULL if memory ran out. */
covey_operation *covey_operation_copy(const covey_operation *operations, int count, int size);

/* Frees a copy, or passes over NULL. */
void covey_operation_free(const covey_operation *copy, int count);

#endif
