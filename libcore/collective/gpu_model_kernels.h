/* The built-in kernels of the calls in covey_models.h. Each row is compiled and loaded by itself, when a call first
 * needs it, and is COVEY_KERNEL_ and its suffix to the code. Several rows may share a file, and differ in their macros.
 *
 * X(suffix, name, file in kernels/, entry point, "MACRO=value" or NULL, up to three of those)
 */
#ifndef COVEY_COLLECTIVE_GPU_MODEL_KERNELS_H
#define COVEY_COLLECTIVE_GPU_MODEL_KERNELS_H

#define COVEY_FRAME_KERNELS(X) X(MARK, "mark", "mark.cu", "covey_mark", NULL)

/* All-reduce, residual and RMSNorm. */
#define COVEY_NORM_KERNEL(X, suffix, name, TYPE, file, regular, macro)                                               \
    X(NORM_##suffix##_##TYPE, "norm_" name, "norm_" file ".cu", "covey_norm_" file, "COVEY_KERNEL_TYPE=TYPE_" #TYPE, \
      "COVEY_NORM_REGULAR=" #regular, macro)
#define COVEY_NORM_KINDS(X, suffix, name, TYPE, file, macro) \
    COVEY_NORM_KERNEL(X, suffix, name, TYPE, file, 0, macro) \
    COVEY_NORM_KERNEL(X, REGULAR_##suffix, "regular_" name, TYPE, file, 1, macro)
#define COVEY_NORM_KERNELS_OF(X, TYPE, type)                                            \
    COVEY_NORM_KINDS(X, ONE_HOP, "one_hop_" type, TYPE, "small", "COVEY_NORM_HOPS=1")   \
    COVEY_NORM_KINDS(X, TWO_HOPS, "two_hops_" type, TYPE, "small", "COVEY_NORM_HOPS=2") \
    COVEY_NORM_KINDS(X, PAIR, "pair_" type, TYPE, "large", "COVEY_NORM_PAIR=1")         \
    COVEY_NORM_KINDS(X, LARGE, "large_" type, TYPE, "large", "COVEY_NORM_PAIR=0")       \
    COVEY_NORM_KERNEL(X, LOCAL, "local_" type, TYPE, "local", 0, NULL)                  \
    COVEY_NORM_KERNEL(X, QUICK, "quick_" type, TYPE, "quick", 1, "COVEY_NORM_PAIR=0")   \
    COVEY_NORM_KERNEL(X, QUICK_PAIR, "quick_pair_" type, TYPE, "quick", 1, "COVEY_NORM_PAIR=1")
#define COVEY_NORM_KERNELS(X)                      \
    COVEY_NORM_KERNELS_OF(X, FLOAT16, "float16")   \
    COVEY_NORM_KERNELS_OF(X, BFLOAT16, "bfloat16") \
    COVEY_NORM_KERNELS_OF(X, FLOAT32, "float32")

/* The all-to-all whose counts lie with its data. */
#define COVEY_DYNAMIC_KERNELS(X)                                                                \
    X(DYNAMIC, "all_to_all_dynamic", "all_to_all_dynamic.cu", "covey_all_to_all_dynamic", NULL) \
    X(DYNAMIC_STEP, "all_to_all_dynamic_step", "all_to_all_dynamic_steps.cu", "covey_all_to_all_dynamic_step", NULL)

/* Expert dispatch and combine. */
#define COVEY_EXPERT_KERNELS(X)                                                                                      \
    X(DISPATCH, "dispatch", "dispatch.cu", "covey_dispatch_kernel", NULL)                                            \
    X(COMBINE_FLOAT16, "combine_float16", "combine.cu", "covey_combine_kernel", "COVEY_KERNEL_TYPE=TYPE_FLOAT16")    \
    X(COMBINE_BFLOAT16, "combine_bfloat16", "combine.cu", "covey_combine_kernel", "COVEY_KERNEL_TYPE=TYPE_BFLOAT16") \
    X(COMBINE_FLOAT32, "combine_float32", "combine.cu", "covey_combine_kernel", "COVEY_KERNEL_TYPE=TYPE_FLOAT32")

/* Narrow transport. */
#define COVEY_NARROW_KERNELS(X)                                                                                  \
    X(FLOAT32_AS_BFLOAT16, "float32_as_bfloat16", "narrow.cu", "covey_narrow", "COVEY_NARROW_TYPE=TYPE_FLOAT32", \
      "COVEY_NARROW_WIRE=WIRE_BFLOAT16")                                                                         \
    X(FLOAT32_AS_FLOAT8, "float32_as_float8", "narrow.cu", "covey_narrow", "COVEY_NARROW_TYPE=TYPE_FLOAT32",     \
      "COVEY_NARROW_WIRE=WIRE_FLOAT8")                                                                           \
    X(FLOAT32_AS_INT8, "float32_as_int8", "narrow.cu", "covey_narrow", "COVEY_NARROW_TYPE=TYPE_FLOAT32",         \
      "COVEY_NARROW_WIRE=WIRE_INT8")                                                                             \
    X(BFLOAT16_AS_FLOAT8, "bfloat16_as_float8", "narrow.cu", "covey_narrow", "COVEY_NARROW_TYPE=TYPE_BFLOAT16",  \
      "COVEY_NARROW_WIRE=WIRE_FLOAT8")                                                                           \
    X(BFLOAT16_AS_INT8, "bfloat16_as_int8", "narrow.cu", "covey_narrow", "COVEY_NARROW_TYPE=TYPE_BFLOAT16",      \
      "COVEY_NARROW_WIRE=WIRE_INT8")                                                                             \
    X(NARROW_STEPS, "narrow_steps", "narrow_steps.cu", "covey_narrow_steps", NULL)

/* Lists of arrays. */
#define COVEY_LIST_KERNELS(X)                                                              \
    X(LIST_GATHER, "all_gather_list", "lists_gather.cu", "covey_list_gather", NULL)        \
    X(LIST_SCATTER, "reduce_scatter_list", "lists_scatter.cu", "covey_list_scatter", NULL) \
    X(LIST_COPY, "list_copy", "lists_copy.cu", "covey_list_copy", NULL)

/* Resharding. */
#define COVEY_RESHARD_KERNELS(X)                                    \
    X(RESHARD, "reshard", "reshard.cu", "covey_reshard_call", NULL) \
    X(RESHARD_COPY, "reshard_copy", "reshard_copy.cu", "covey_reshard_copy", NULL)

/* clang-format off */
#define COVEY_MODEL_KERNELS(X)                                                                    \
    COVEY_FRAME_KERNELS(X) COVEY_NORM_KERNELS(X) COVEY_DYNAMIC_KERNELS(X) COVEY_EXPERT_KERNELS(X) \
    COVEY_NARROW_KERNELS(X) COVEY_LIST_KERNELS(X) COVEY_RESHARD_KERNELS(X)
/* clang-format on */

#endif
