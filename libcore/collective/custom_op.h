/* A custom op: what covey_op_create made of its config. It is counted, and but for `gpu` it never changes. */
#ifndef COVEY_COLLECTIVE_CUSTOM_OP_H
#define COVEY_COLLECTIVE_CUSTOM_OP_H

#include <stdatomic.h>
#include <string.h>

#include "base/digest.h"
#include "collective/custom_op_parameters.h"

typedef enum covey_stage { COVEY_STAGE_COMBINE, COVEY_STAGE_PROLOGUE, COVEY_STAGE_EPILOGUE, COVEY_STAGES } covey_stage;

/* The start of whatever the GPU engine keeps for an op. */
typedef struct covey_custom_op_attachment {
    void (*destroy)(struct covey_custom_op_attachment *attachment);
} covey_custom_op_attachment;

typedef struct covey_custom_op {
    _Atomic long references;
    covey_op_config config; /* with its own copies of the texts, where an empty one is NULL; it has a name */
    covey_parameters parameters;
    bool has[COVEY_STAGES]; /* in any form. A call runs only if it has the form that its memory needs. */
    covey_digest digest;    /* of all that ranks compare, which includes all that GPU code depends on */
    /* Set once, by compare and swap. The last release destroys it, on any thread, and perhaps in a forked child. */
    _Atomic(covey_custom_op_attachment *) gpu;
} covey_custom_op;

/* `config` is whole. The table holds the first reference. */
covey_status covey_custom_op_add(const covey_op_config *config, covey_op *value);

/* False if `value` is no live custom op. */
bool covey_custom_op_remove(covey_op value);

/* A new reference, or NULL. */
covey_custom_op *covey_custom_op_find(covey_op value);

/* Both pass over NULL. */
void covey_custom_op_retain(covey_custom_op *op);
void covey_custom_op_release(covey_custom_op *op);

static inline covey_type covey_custom_op_input_type(const covey_custom_op *op, covey_type type)
{
    return op->config.input_type != COVEY_TYPE_NONE ? (covey_type)op->config.input_type : type;
}

static inline covey_type covey_custom_op_output_type(const covey_custom_op *op, covey_type type)
{
    return op->config.output_type != COVEY_TYPE_NONE ? (covey_type)op->config.output_type : type;
}

/* Whether a call of `type` does anything to its input before combining, or to its result after: a function, or with
 * none a conversion among float32 and the narrower floats. */
static inline bool covey_custom_op_maps_input(const covey_custom_op *op, covey_type type)
{
    return op->has[COVEY_STAGE_PROLOGUE] || covey_custom_op_input_type(op, type) != type;
}

static inline bool covey_custom_op_maps_output(const covey_custom_op *op, covey_type type)
{
    return op->has[COVEY_STAGE_EPILOGUE] || covey_custom_op_output_type(op, type) != type;
}

static inline bool covey_custom_op_maps(const covey_custom_op *op, covey_type type)
{
    return covey_custom_op_maps_input(op, type) || covey_custom_op_maps_output(op, type);
}

/* What stands for it in a signature. */
static inline uint64_t covey_custom_op_hash(const covey_custom_op *op)
{
    uint64_t hash = 0;
    memcpy(&hash, &op->digest, sizeof hash);
    return hash;
}

#endif
