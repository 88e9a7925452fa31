/* The argument of the kernels of dispatch and combine, and how host and kernel both cut a call into steps. */
#ifndef COVEY_KERNELS_EXPERTS_ARGUMENTS_H
#define COVEY_KERNELS_EXPERTS_ARGUMENTS_H

#include "collectives_arguments.h"

#ifdef __cplusplus
#define COVEY_EXPERTS_FUNCTION static __device__ __forceinline__
#else
#define COVEY_EXPERTS_FUNCTION static inline
#endif

/* These size the tables in shared memory. */
#define COVEY_EXPERTS_MAX_EXPERTS 2048
#define COVEY_EXPERTS_MAX_RANKS 256
#define COVEY_EXPERTS_MAX_BATCH (COVEY_EXPERTS_MAX_RANKS / 4)
#define COVEY_EXPERTS_MAX_CHOICES 2048 /* of all ranks, in one step of a block */

#define COVEY_EXPERTS_LINE 128 /* every part of a box starts at a multiple of this */
#define COVEY_EXPERTS_LEAST_WIDTH 2048

/* What a rank's census says of it, before its counts for each rank and each expert. */
typedef struct covey_experts_fault {
    unsigned long long place; /* 1 + the index of its first choice that is no expert, or 0 */
    long long value;
} covey_experts_fault;

/* Why a dispatch was refused. It is all zeroes otherwise. */
typedef struct covey_experts_verdict {
    unsigned long long is_refused, rank;
    unsigned long long rows; /* that the rank would receive, unless it has a fault */
    covey_experts_fault fault;
} covey_experts_verdict;

/* The same on all ranks. */
typedef struct covey_experts_shape {
    unsigned ranks, top_k;
    unsigned row_bytes;    /* in a box: a multiple of 16 */
    unsigned census_bytes; /* at the start of a block's slice */
    unsigned boxes;        /* in a block's slice */
    unsigned least_batch;  /* worth leaving the L2 cache for */
} covey_experts_shape;

/* Block b has the tokens from b * share on, of every rank. In a step it moves `batch` of them, or one of the `columns`
 * parts of a token too long for a box. A box holds 8 bytes for each choice, and then `width` bytes for each token. */
typedef struct covey_experts_cut {
    unsigned blocks, share, batch, columns, width, steps;
    unsigned choices_bytes, box_bytes;
} covey_experts_cut;

typedef struct covey_experts_arguments {
    covey_device_launch launch;
    unsigned long long input, output, input_scales, output_scales, experts, rows, counts, weights, verdict;
    covey_experts_shape shape;
    unsigned tokens, max_tokens, capacity, hidden, scale_count, expert_count;
    unsigned payload_bytes; /* of a row of the output */
    unsigned char input_type, has_wide_indices;
    unsigned live_bytes, large_bytes, spare_bytes; /* of staging: what stays in the L2 cache, and what there is */

    /* Across hosts a launch is no call, but one stage between collectives that carry `sent` to `received`. */
    struct covey_experts_stage {
        unsigned long long sent, received; /* 0 in a call */
        unsigned long long comm, failure_word;
        covey_experts_cut cut;
        unsigned sent_bytes, received_bytes; /* of a slice */
        unsigned rank, number, has_failed;
    } stage;
} covey_experts_arguments;

COVEY_EXPERTS_FUNCTION unsigned covey_experts_between(unsigned least, unsigned value, unsigned most)
{
    value = value < most ? value : most;
    return value > least ? value : least;
}

COVEY_EXPERTS_FUNCTION unsigned covey_experts_parts(unsigned whole, unsigned part)
{
    return whole == 0 ? 1 : (whole - 1) / part + 1;
}

COVEY_EXPERTS_FUNCTION unsigned covey_experts_lines(unsigned bytes)
{
    return (bytes + COVEY_EXPERTS_LINE - 1) / COVEY_EXPERTS_LINE * COVEY_EXPERTS_LINE;
}

COVEY_EXPERTS_FUNCTION unsigned covey_experts_box_room(const covey_experts_shape *shape, unsigned slice_bytes)
{
    const unsigned left = slice_bytes > shape->census_bytes ? slice_bytes - shape->census_bytes : 0;
    return left / shape->boxes / COVEY_EXPERTS_LINE * COVEY_EXPERTS_LINE;
}

/* For at most `blocks` blocks, whose slices fit `room_bytes`, and if they can `live_bytes`. Fewer tokens never take
 * more steps. */
COVEY_EXPERTS_FUNCTION covey_experts_cut covey_experts_cut_up(const covey_experts_shape *shape, unsigned tokens,
                                                              unsigned blocks, unsigned live_bytes, unsigned room_bytes)
{
    const unsigned choice_bytes = 8 * shape->top_k;
    const unsigned row_bytes = covey_experts_lines(shape->row_bytes);
    const unsigned least_box =
        covey_experts_lines(choice_bytes) + covey_experts_between(0, row_bytes, COVEY_EXPERTS_LEAST_WIDTH);
    blocks = covey_experts_between(1, blocks, room_bytes / (shape->census_bytes + shape->boxes * least_box));
    blocks = covey_experts_between(1, blocks, tokens);

    const unsigned room = covey_experts_box_room(shape, room_bytes / blocks);
    const unsigned live = covey_experts_box_room(shape, live_bytes / blocks);
    const unsigned fitting = room / (row_bytes + choice_bytes);
    /* A thread has at most one of a rank's choices, and a rank at most a quarter of the tables. */
    const unsigned parts = covey_experts_between(4, shape->ranks, ~0U);
    unsigned batch = covey_experts_between(shape->least_batch, live / (row_bytes + choice_bytes), ~0U);
    batch = covey_experts_between(1, batch, fitting);
    batch = covey_experts_between(1, batch, COVEY_EXPERTS_MAX_CHOICES / parts / shape->top_k);
    batch = covey_experts_between(1, batch, COVEY_EXPERTS_MAX_RANKS / parts);

    covey_experts_cut cut;
    cut.share = covey_experts_parts(tokens, blocks);
    cut.blocks = covey_experts_parts(tokens, cut.share);
    const unsigned rounds = covey_experts_parts(cut.share, batch);
    cut.batch = covey_experts_parts(cut.share, rounds);
    cut.choices_bytes = covey_experts_lines(cut.batch * choice_bytes);
    cut.columns = fitting != 0 ? 1 : covey_experts_parts(row_bytes, room - cut.choices_bytes);
    cut.width = covey_experts_lines((row_bytes + cut.columns - 1) / cut.columns);
    cut.steps = rounds * cut.columns;
    cut.box_bytes = cut.choices_bytes + cut.batch * cut.width;
    return cut;
}

/* Both verbs end two stages after their last step has begun. */
COVEY_EXPERTS_FUNCTION unsigned covey_experts_last_stage(const covey_experts_cut *cut)
{
    return cut->steps + 2;
}

#endif
