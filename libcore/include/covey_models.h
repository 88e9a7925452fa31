/* Covey: collectives shaped like models.
 *
 * The conventions are covey.h's. Each call is collective, works on host or GPU memory within and across hosts, can be
 * captured in a graph, and takes a request. None may be part of a group.
 */
#ifndef COVEY_MODELS_H
#define COVEY_MODELS_H

#include "covey.h"

#ifdef __cplusplus
extern "C" {
#endif

/* ---- All-reduce, residual and RMSNorm -------------------------------------------------------------------------- */

#define COVEY_MAX_HIDDEN 32768

/* Asks for a float8 output, which times its scale stands for the norm. At most one of the pointers is set; with neither
 * the scale is 1. They point into the call's kind of memory, and are used when the call runs. */
typedef struct covey_quantization {
    size_t size;
    const float *scale;  /* one for all tokens */
    float *token_scales; /* gets one for each token, which takes its largest magnitude to the type's largest */
    int32_t type;        /* COVEY_FLOAT8_E4M3 or COVEY_FLOAT8_E5M2 */
    int32_t reserved;
} covey_quantization;

#define COVEY_QUANTIZATION_INIT {sizeof(covey_quantization), NULL, NULL, COVEY_FLOAT8_E4M3, 0}

/* Adds the sum of all ranks' inputs into `residual`, to the bits of covey_all_reduce and an addition, and stores the
 * RMSNorm of each of its rows in `output`. These three have `tokens` rows of `hidden` elements, and `weight` has one.
 * `type` is float16, bfloat16 or float32. Ranks agree on those three numbers; all else is each rank's own.
 *
 * In float32, the norm of a row r is (r * weight) * (1 / sqrt(squares / hidden + eps)), where the squares are added in
 * neighbouring pairs, then those sums in pairs, and so on. It is rounded once. With a `quantization`, which may be
 * NULL, it is first multiplied by 1 / scale, and saturates. In place if input == output, without a quantization. */
covey_status covey_all_reduce_rms_norm(covey_comm *comm, const void *input, void *residual, const void *weight,
                                       void *output, uint64_t tokens, uint64_t hidden, covey_type type, float eps,
                                       const covey_quantization *quantization, const covey_options *options);

/* ---- An all-to-all whose counts lie with its data -------------------------------------------------------------- */

/* An uneven all-to-all of rows of `row_count` elements. The arrays of counts have a number of rows for each rank, and
 * lie in the same kind of memory as the data: on a GPU they are read and written when the call runs. Pieces lie back to
 * back in rank order, and the output's rows past the last are left alone. No two buffers may overlap.
 *
 * The input has `input_rows` rows, not all of which need be sent, and the output `capacity`, which is equal on all
 * ranks. Both are below 2^31. If any rank's counts are negative or exceed its input, or any rank would receive more
 * than the capacity, the communicator fails with COVEY_ERROR_ARGUMENT, and no rank's output is written. After any
 * failure `recv_counts` holds zeroes. */
covey_status covey_all_to_all_dynamic(covey_comm *comm, const void *input, uint64_t input_rows,
                                      const int64_t *send_counts, void *output, uint64_t capacity, int64_t *recv_counts,
                                      uint64_t row_count, covey_type type, const covey_options *options);

/* ---- Expert dispatch and combine ------------------------------------------------------------------------------- */

#define COVEY_MAX_TOP_K 32
#define COVEY_MAX_EXPERTS 2048

/* Where tokens go. Its arrays lie in the same kind of memory as the tokens, and are used when the call runs. All ranks
 * pass the same max_tokens, capacity, top_k and expert_count. */
typedef struct covey_routing {
    size_t size;
    const void *experts; /* [tokens][top_k]: each token's choices. A negative one is dropped */
    /* [ranks][max_tokens][top_k]: the row that each rank's each choice has on this rank, or -1. Dispatch writes all of
     * it, and combine reads it. */
    int32_t *rows;
    uint64_t tokens; /* of this rank */
    uint64_t max_tokens;
    uint64_t capacity; /* how many rows a rank has room for, over all its experts */
    int32_t top_k;
    int32_t expert_count; /* a multiple of the ranks, which hold equal runs of experts, in order */
    int32_t index_type;   /* of `experts`: COVEY_INT32 or COVEY_INT64 */
    int32_t reserved;
} covey_routing;

#define COVEY_ROUTING_INIT {sizeof(covey_routing), NULL, NULL, 0, 0, 0, 0, 0, COVEY_INT32, 0}

/* The scales of a float8 payload: `count` for each row, each for an equal run of its elements. */
typedef struct covey_scales {
    size_t size;
    const float *input;
    float *output; /* only dispatch uses it */
    uint64_t count;
} covey_scales;

#define COVEY_SCALES_INIT {sizeof(covey_scales), NULL, NULL, 0}

/* Copies each token of input[tokens][hidden] to a row of output[capacity][hidden] for each of its choices, on the rank
 * that holds the expert. Rows are packed in the order of expert, source rank, token and choice, `counts` gets how many
 * each of this rank's experts has, and the rows past those are left alone. Scales, unless NULL, travel with their rows.
 *
 * If any rank would get more rows than the capacity, or names an expert that there is not, the communicator fails with
 * COVEY_ERROR_ARGUMENT, and on every rank only `counts` is written. After any failure the counts are 0. */
covey_status covey_dispatch(covey_comm *comm, const void *input, void *output, int32_t *counts, uint64_t hidden,
                            covey_type type, const covey_routing *routing, const covey_scales *scales,
                            const covey_options *options);

/* The way back, with the routing of a dispatch: each token of output[tokens][hidden] gets the sum of its rows of
 * input[capacity][hidden], each times its element of weights[tokens][top_k], or 1 if that is NULL.
 *
 * In float32, an element is multiplied by its scale and then by its weight. A rank adds its terms in the order of the
 * choices, and rounds to output_type. The token's rank adds those in rank order, and rounds again. A token with no
 * choice gets 0, and one with a row past the capacity NaN. output_type is float16, bfloat16 or float32. input_type is
 * the same, or a float8, which may have scales. */
covey_status covey_combine(covey_comm *comm, const void *input, void *output, const float *weights, uint64_t hidden,
                           covey_type input_type, covey_type output_type, const covey_routing *routing,
                           const covey_scales *scales, const covey_options *options);

/* ---- Lists of arrays ------------------------------------------------------------------------------------------- */

/* One array of a list. Its *whole* is the ranks' *pieces*, back to back in rank order. All ranks pass the same `count`
 * and `output_type`, and the rest may differ. */
typedef struct covey_list_entry {
    size_t size;
    const void *input;
    void *output;
    uint64_t count; /* of each piece */
    /* What the buffers hold: at most a piece, or a whole. A shorter input counts as padded with zeros, and a shorter
     * output does without the rest. */
    uint64_t input_count, output_count;
    /* Two covey_type values: equal ones, or float32 and either bfloat16 or float16. */
    int32_t input_type, output_type;
} covey_list_entry;

#define COVEY_LIST_ENTRY_INIT {sizeof(covey_list_entry), NULL, NULL, 0, 0, 0, COVEY_FLOAT32, COVEY_FLOAT32}

/* For each entry, these give the bits of covey_all_gather or covey_reduce_scatter on the input, converted to the
 * output's type and rounded to nearest even. The entries are read before the call returns. An output overlaps no other
 * buffer, except that an entry of one type may be in place as in those calls. */
covey_status covey_all_gather_list(covey_comm *comm, const covey_list_entry *entries, size_t entry_count,
                                   const covey_options *options);

/* All outputs have one type. The op is built in, and the scalar of COVEY_PREMUL_SUM is in host memory. */
covey_status covey_reduce_scatter_list(covey_comm *comm, const covey_list_entry *entries, size_t entry_count,
                                       covey_op op, const covey_options *options);

/* ---- Resharding ------------------------------------------------------------------------------------------------ */

#define COVEY_MAX_DIMENSIONS 8 /* of a tensor, and the most axes of a mesh */
#define COVEY_REPLICATE (-1)

/* The ranks along an axis of a mesh share one dimension of the tensor in order, or all hold the same. If several axes
 * shard one dimension, each cuts the pieces that the axes before it have made. */
typedef struct covey_mesh_axis {
    int32_t length;
    int32_t dimension; /* or COVEY_REPLICATE */
    /* Each position's extent; only for the first axis that shards the dimension. With NULL, positions take the extent
     * over `length`, rounded up, while it lasts, as in PyTorch's DTensor. */
    const uint64_t *counts;
} covey_mesh_axis;

/* Which part of a tensor each rank holds. A part is dense and row-major. A mesh with no axis has one rank. */
typedef struct covey_sharding {
    size_t size;
    const int32_t *ranks; /* the mesh, in row-major order; no rank comes twice */
    const covey_mesh_axis *axes;
    size_t axis_count;
} covey_sharding;

#define COVEY_SHARDING_INIT {sizeof(covey_sharding), NULL, NULL, 0}

/* Stores where the part of `rank` starts, and its extents, for each dimension. Outside the mesh all are 0. It is not
 * collective. */
covey_status covey_sharding_locate(const covey_sharding *sharding, const uint64_t *shape, size_t dimension_count,
                                   int rank, uint64_t *starts, uint64_t *extents);

/* Moves a tensor of `shape` from one sharding to another. Every rank of the communicator calls it, with the same shape
 * and shardings, which are read before it returns. The meshes may overlap or be apart. A rank outside `source` does not
 * use input, and one outside `target` does not use output. The two may not overlap.
 * Replicas must hold the same bytes, since they share the sending. No byte enters a host more than once. */
covey_status covey_reshard(covey_comm *comm, const void *input, void *output, const uint64_t *shape,
                           size_t dimension_count, covey_type type, const covey_sharding *source,
                           const covey_sharding *target, const covey_options *options);

#ifdef __cplusplus
}
#endif

#endif
