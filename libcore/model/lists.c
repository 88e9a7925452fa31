/* Cuts a list into batches, and composes those that no kernel takes: each round packs some tiles of every piece into
 * scratch memory, runs the plain collective there in place, and unpacks. */
#include "model/lists.h"

#include "base/integer.h"
#include "collective/gpu_team.h"
#include "comm/comm.h"
#include "cuda/device.h"

/* Within a host the scratch memory should stay in the cache. Between hosts a round should fill the network's pipeline.
 */
#define SCRATCH_ON_ONE_HOST (UINT64_C(2) << 20)
#define SCRATCH_OTHERWISE (UINT64_C(32) << 20)

#define WARPS (COVEY_KERNEL_THREADS / 32)

static void make_batch(const covey_model_run *run, const covey_list *list, size_t first, covey_list_batch *batch)
{
    uint64_t touched = 0;
    batch->count = (unsigned)covey_smaller(list->count - first, COVEY_LIST_BATCH);
    batch->tiles = 0;
    for (unsigned index = 0; index < batch->count; index++) {
        covey_list_array *array = &batch->arrays[index];
        *array = list->arrays[first + index];
        const uint64_t tiles = covey_divide_up(array->count << array->output_shift, COVEY_LIST_TILE_BYTES);
        batch->tiles += (unsigned)covey_round_up(tiles, list->reduces ? 2 : 1);
        array->end = batch->tiles;
        touched += (array->input_count << array->input_shift) + (array->output_count << array->output_shift);
    }
    const uint64_t sharers = run->can_fuse ? (uint64_t)run->gpu->team->sharers : 1;
    batch->streams = run->on_gpu && touched * sharers > run->gpu->device->identity.l2_bytes / 2;
}

static covey_status copy_tiles(covey_model_run *run, covey_list_copy_arguments *copy, unsigned task, char *scratch,
                               int pieces)
{
    copy->task = task;
    copy->scratch = (uintptr_t)scratch;
    copy->pieces = (unsigned)pieces;
    if (run->on_gpu) {
        const uint64_t useful = covey_divide_up((uint64_t)copy->tiles * copy->pieces, WARPS);
        return covey_model_launch(run, COVEY_KERNEL_LIST_COPY, useful, copy);
    }
    covey_list_copy_on_host(covey_cpu_simd(covey_comm_settings(run->comm)->simd), copy);
    return COVEY_OK;
}

static covey_status run_round(covey_model_run *run, const covey_list *list, covey_list_copy_arguments *copy,
                              char *whole)
{
    const uint64_t bytes = (uint64_t)copy->tiles * COVEY_LIST_TILE_BYTES;
    char *piece = whole + (uint64_t)run->rank * bytes;
    covey_model_step step = {
        .verb = COVEY_VERB_ALL_GATHER, .input = piece, .output = whole, .type = COVEY_UINT8, .count = bytes};
    if (list->reduces) {
        const covey_list_array *array = &copy->batch.arrays[0];
        step = (covey_model_step){.verb = COVEY_VERB_REDUCE_SCATTER,
                                  .input = whole,
                                  .output = piece,
                                  .type = (covey_type)array->output_type,
                                  .op = list->op,
                                  .scalar = list->scalar,
                                  .count = bytes >> array->output_shift};
    }
    COVEY_TRY(copy_tiles(run, copy, COVEY_LIST_PACK, list->reduces ? whole : piece, list->reduces ? run->size : 1));
    COVEY_TRY(covey_model_collective(run, &step));
    return copy_tiles(run, copy, COVEY_LIST_UNPACK, step.output, list->reduces ? 1 : run->size);
}

static covey_status compose(covey_model_run *run, const covey_list *list, covey_list_copy_arguments *copy)
{
    const unsigned tiles = copy->batch.tiles;
    if (tiles == 0) {
        return covey_model_collective(run, &(covey_model_step){.verb = COVEY_VERB_BARRIER});
    }
    const bool is_cached = !run->on_gpu && covey_comm_host_count(run->comm) == 1;
    const uint64_t row_bytes = (uint64_t)run->size * COVEY_LIST_TILE_BYTES;
    const uint64_t fitting = (is_cached ? SCRATCH_ON_ONE_HOST : SCRATCH_OTHERWISE) / row_bytes;
    const unsigned most = (unsigned)covey_smaller(covey_larger(fitting, 1), tiles);
    void *scratch = NULL;
    COVEY_TRY(covey_model_scratch(run, 0, most * row_bytes, &scratch));
    for (copy->first = 0; copy->first < tiles; copy->first += most) {
        copy->tiles = (unsigned)covey_smaller(most, tiles - copy->first);
        COVEY_TRY(run_round(run, list, copy, scratch));
    }
    return COVEY_OK;
}

/* A list has more outputs than the frame can mark. */
static covey_status mark_if_failed(covey_model_run *run, const covey_list *list, covey_list_copy_arguments *copy)
{
    copy->task = COVEY_LIST_MARK;
    copy->failure_word = covey_model_failure_word(run);
    for (size_t first = 0; first < list->count; first += COVEY_LIST_BATCH) {
        make_batch(run, list, first, &copy->batch);
        COVEY_TRY(covey_model_launch(run, COVEY_KERNEL_LIST_COPY, 1, copy));
    }
    return COVEY_OK;
}

covey_status covey_list_run(covey_model_run *run, const void *arguments)
{
    const covey_list *list = arguments;
    covey_list_copy_arguments copy = {0};
    bool fuses = false;
    size_t first = 0;
    do {
        make_batch(run, list, first, &copy.batch);
        fuses = run->can_fuse && covey_list_can_fuse(list, &copy.batch);
        COVEY_TRY(fuses ? covey_list_fuse(run, list, &copy.batch) : compose(run, list, &copy));
        first += COVEY_LIST_BATCH;
    } while (first < list->count);
    return run->on_gpu && !fuses ? mark_if_failed(run, list, &copy) : COVEY_OK;
}
