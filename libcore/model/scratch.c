/* The memory that a communicator keeps for the steps of its calls for models. */
#include <stdlib.h>
#include <string.h>

#include "base/integer.h"
#include "collective/gpu_holdings.h"
#include "comm/account.h"
#include "model/frame.h"

#define ALIGNMENT 256
#define GPU_GRAIN ((size_t)2 << 20) /* what an allocation takes anyway */

static void free_host_block(const covey_comm *comm, covey_model_block **place)
{
    if (*place != NULL) {
        covey_account_subtract(comm, COVEY_ACCOUNT_HOST_BUFFERS, (*place)->bytes);
        free((*place)->memory);
        free(*place);
        *place = NULL;
    }
}

static covey_status allocate(const covey_model_run *run, covey_model_block *block)
{
    if (run->on_gpu) {
        return covey_gpu_allocate(run->gpu, block->bytes, block->bytes, &block->memory);
    }
    block->memory = aligned_alloc(ALIGNMENT, block->bytes);
    if (block->memory == NULL) {
        return covey_fail_memory();
    }
    covey_account_add(run->comm, COVEY_ACCOUNT_HOST_BUFFERS, block->bytes);
    return COVEY_OK;
}

/* GPU memory at least doubles, so that the blocks which it leaves behind take no more than it does. */
static covey_status grow(const covey_model_run *run, covey_model_block **place, size_t bytes)
{
    if (!run->on_gpu) {
        free_host_block(run->comm, place);
    }
    covey_model_block *block = malloc(sizeof *block);
    if (block == NULL) {
        (void)covey_fail_memory();
        return COVEY_ERROR_MEMORY;
    }
    const size_t least = *place != NULL ? 2 * (*place)->bytes : 1;
    *block = (covey_model_block){
        .older = *place, .bytes = covey_round_up(covey_larger(bytes, least), run->on_gpu ? GPU_GRAIN : ALIGNMENT)};
    const covey_status status = allocate(run, block);
    if (status != COVEY_OK) {
        free(block);
        return status;
    }
    *place = block;
    return COVEY_OK;
}

/* The lanes order only a call's collectives after those on other streams, and not the kernels around them. */
static covey_status hold(covey_model_run *run)
{
    const covey_model_state *state = covey_model_state_of(run->comm);
    CUevent released = state->released[run->turn.captured];
    run->holds_scratch = true;
    if (released == NULL || (run->turn.captured && state->capture_id != run->turn.capture_id)) {
        return COVEY_OK;
    }
    return COVEY_CUDA(cuStreamWaitEvent, run->stream, released, 0);
}

covey_status covey_model_scratch_release(const covey_model_run *run)
{
    covey_model_state *state = covey_model_state_of(run->comm);
    CUevent *released = &state->released[run->turn.captured];
    COVEY_TRY(*released == NULL ? COVEY_CUDA(cuEventCreate, released, CU_EVENT_DISABLE_TIMING) : COVEY_OK);
    state->capture_id = run->turn.captured ? run->turn.capture_id : state->capture_id;
    return COVEY_CUDA(cuEventRecord, *released, run->stream);
}

covey_status covey_model_scratch(covey_model_run *run, int slot, size_t bytes, void **memory)
{
    const bool is_kept = slot == COVEY_MODEL_KEPT;
    const int index = slot + (is_kept ? (int)run->operation->verb - COVEY_VERB_ALL_REDUCE_RMS_NORM : 0);
    covey_model_block **place = &covey_model_state_of(run->comm)->blocks[run->on_gpu][index];
    const bool grows = *place == NULL || (*place)->bytes < bytes;
    COVEY_TRY(grows ? grow(run, place, bytes) : COVEY_OK);
    *memory = (*place)->memory;
    if (grows && is_kept && !run->on_gpu) {
        memset(*memory, 0, (*place)->bytes);
    }
    return run->on_gpu && !is_kept && !run->holds_scratch ? hold(run) : COVEY_OK;
}

void covey_model_scratch_free(covey_comm *comm)
{
    covey_model_state *state = covey_model_state_of(comm);
    for (int index = 0; index < COVEY_MODEL_SLOTS + COVEY_MODEL_VERBS; index++) {
        free_host_block(comm, &state->blocks[false][index]);
        for (covey_model_block *block = state->blocks[true][index], *older; block != NULL; block = older) {
            older = block->older;
            covey_gpu_free(covey_model_gpu_of(comm), block->memory);
            free(block);
        }
    }
    for (int captured = 0; captured < 2; captured++) {
        if (state->released[captured] != NULL) {
            covey_cuda.cuEventDestroy(state->released[captured]);
        }
    }
}
