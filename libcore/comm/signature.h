/* What a rank asked for, in the form that ranks compare. GPU kernels include this too, so it includes nothing. */
#ifndef COVEY_COMM_SIGNATURE_H
#define COVEY_COMM_SIGNATURE_H

/* X(ENUM suffix, name) */
#define COVEY_VERBS(X)                                \
    X(ALL_REDUCE, "all_reduce")                       \
    X(REDUCE, "reduce")                               \
    X(REDUCE_SCATTER, "reduce_scatter")               \
    X(BROADCAST, "broadcast")                         \
    X(ALL_GATHER, "all_gather")                       \
    X(ALL_TO_ALL, "all_to_all")                       \
    X(GATHER, "gather")                               \
    X(SCATTER, "scatter")                             \
    X(BARRIER, "barrier")                             \
    X(SEND, "send")                                   \
    X(RECV, "recv")                                   \
    X(SPLIT, "split")                                 \
    X(WINDOW_CREATE, "window")                        \
    X(WINDOW_FREE, "window_free")                     \
    X(KERNEL, "kernel")                               \
    X(SUSPEND, "suspend")                             \
    X(RESUME, "resume")                               \
    X(GROW, "grow")                                   \
    X(ALL_REDUCE_RMS_NORM, "all_reduce_rms_norm")     \
    X(ALL_TO_ALL_DYNAMIC, "all_to_all_dynamic")       \
    X(DISPATCH, "dispatch")                           \
    X(COMBINE, "combine")                             \
    X(ALL_REDUCE_NARROW, "all_reduce_narrow")         \
    X(REDUCE_SCATTER_NARROW, "reduce_scatter_narrow") \
    X(ALL_GATHER_LIST, "all_gather_list")             \
    X(REDUCE_SCATTER_LIST, "reduce_scatter_list")     \
    X(RESHARD, "reshard")

#define COVEY_VERB_ENUM(suffix, name) COVEY_VERB_##suffix,
typedef enum covey_verb { COVEY_VERBS(COVEY_VERB_ENUM) COVEY_VERB_COUNT } covey_verb;
#undef COVEY_VERB_ENUM

/* The calls of covey_models.h. Their `root`, `op` and the low half of `rest` hold numbers that signature.c names. */
#define COVEY_VERB_IS_MODEL(verb) ((verb) >= COVEY_VERB_ALL_REDUCE_RMS_NORM && (verb) < COVEY_VERB_COUNT)

/* The collectives that have a count and a type. */
#define COVEY_VERB_HAS_DATA(verb) ((verb) < COVEY_VERB_BARRIER || COVEY_VERB_IS_MODEL(verb))

enum covey_signature_flag {
    COVEY_SIGNATURE_GPU = 1,
    COVEY_SIGNATURE_UNEVEN = 2,
    COVEY_SIGNATURE_COPY_ENGINE = 4,
    COVEY_SIGNATURE_TUNED = 8 /* a tuner chose the algorithm, which is hashed into `rest` */
};

/* As a signature's op. Which one it is goes into `rest`. */
#define COVEY_SIGNATURE_CUSTOM_OP 255

/* Two calls agree if all 24 bytes are equal. Fields that a verb lacks are 0. */
typedef struct covey_signature {
    unsigned long long count; /* as passed; the sum of uneven counts; 0 for an uneven all-to-all */
    unsigned long long rest;  /* a hash of the custom op, of the uneven counts, and of the calls fused after this one */
    unsigned short root;
    unsigned short fused; /* how many calls of a group follow this one under the same sequence number */
    unsigned char verb, type, op, flags;
} covey_signature;

#endif
