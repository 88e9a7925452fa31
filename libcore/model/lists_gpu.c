/* Launches the fused kernels for a batch of a list. */
#include <string.h>

#include "base/integer.h"
#include "collective/gpu_team.h"
#include "cpu/float_mode.h"
#include "model/lists.h"

#define TILES_PER_BLOCK 8

_Static_assert(sizeof(covey_list_arguments) <= 4096 && sizeof(covey_list_copy_arguments) <= 4096,
               "a kernel's parameters have 4 KiB");

bool covey_list_can_fuse(const covey_list *list, const covey_list_batch *batch)
{
    if (!list->reduces) {
        return true;
    }
    const unsigned type = batch->count != 0 ? batch->arrays[0].output_type : COVEY_FLOAT32;
    return (type == COVEY_FLOAT32 || type == COVEY_BFLOAT16 || type == COVEY_FLOAT16) &&
           (list->op == COVEY_SUM || list->op == COVEY_AVG || list->op == COVEY_PREMUL_SUM);
}

static unsigned narrow_type_of(const covey_list_batch *batch)
{
    const covey_list_array *first = &batch->arrays[0];
    bool is_narrow = batch->count != 0 && first->input_shift < first->output_shift;
    for (unsigned index = 1; index < batch->count; index++) {
        is_narrow &= batch->arrays[index].input_type == first->input_type;
    }
    return is_narrow ? first->input_type : 0;
}

static uint32_t scalar_as_float32(const covey_list *list, const covey_list_batch *batch)
{
    const float one = 1;
    const bool has_scalar = list->op == COVEY_PREMUL_SUM && batch->count != 0;
    uint32_t bits = 0;
    if (has_scalar && batch->arrays[0].output_type != COVEY_FLOAT32) {
        const covey_float_mode mode = covey_float_mode_enter();
        covey_cpu_widen(covey_cpu_simd(COVEY_SIMD_AUTO), (covey_type)batch->arrays[0].output_type, false, &bits,
                        &list->scalar, 1);
        covey_float_mode_leave(mode);
    } else {
        memcpy(&bits, has_scalar ? (const void *)&list->scalar : &one, sizeof bits);
    }
    return bits;
}

covey_status covey_list_fuse(covey_model_run *run, const covey_list *list, const covey_list_batch *batch)
{
    const covey_gpu_team *team = run->gpu->team;
    const uint64_t slots = 2 * (list->reduces ? (uint64_t)run->size : 1);
    covey_list_arguments arguments = {
        .large_chunk = (unsigned)covey_larger(team->live_bytes / slots / COVEY_LIST_TILE_BYTES, 1),
        .spare_chunk = (unsigned)covey_larger(team->layout->spare_bytes / slots / COVEY_LIST_TILE_BYTES, 1),
        .op = list->op,
        .narrow_type = list->reduces ? narrow_type_of(batch) : 0,
        .scalar = scalar_as_float32(list, batch),
        .batch = *batch};
    const unsigned chunk = team->keeps_staging ? arguments.large_chunk : arguments.spare_chunk;
    const uint64_t useful = covey_divide_up((uint64_t)batch->tiles * (uint64_t)run->size, TILES_PER_BLOCK);
    return covey_model_fuse(
        run, &(covey_model_fusion){.kernel = list->reduces ? COVEY_KERNEL_LIST_SCATTER : COVEY_KERNEL_LIST_GATHER,
                                   .arguments = &arguments,
                                   .blocks = covey_model_blocks(run, covey_smaller(useful, batch->tiles)),
                                   /* No fewer than `agree` in kernels/lists_pipeline.cuh finds. */
                                   .last_stage = (unsigned)covey_divide_up(batch->tiles, chunk) + 1});
}
