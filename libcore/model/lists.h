/* All-gather and reduce-scatter over lists of arrays. kernels/lists_arguments.h says how a list is cut into tiles. */
#ifndef COVEY_MODEL_LISTS_H
#define COVEY_MODEL_LISTS_H

#include "cpu/reduce.h"
#include "kernels/lists_arguments.h"
#include "model/model.h"

/* One checked call. Its types are real, and the arrays' `end` is not set yet. */
typedef struct covey_list {
    bool reduces;
    covey_op op;
    uint64_t scalar;
    size_t count;
    covey_list_array arrays[];
} covey_list;

/* The most bytes that one rank's pieces may have in all, so that tiles can be counted in 32 bits. */
#define COVEY_LIST_MOST_BYTES (UINT64_C(1) << 41)

/* The body of both calls. */
covey_status covey_list_run(covey_model_run *run, const void *arguments);

/* For a batch on the GPUs of one host. Not every reduction has a kernel. */
bool covey_list_can_fuse(const covey_list *list, const covey_list_batch *batch);
covey_status covey_list_fuse(covey_model_run *run, const covey_list *list, const covey_list_batch *batch);

/* What the kernel covey_list_copy packs and unpacks, on host memory. */
void covey_list_copy_on_host(covey_simd simd, const covey_list_copy_arguments *copy);

#endif
