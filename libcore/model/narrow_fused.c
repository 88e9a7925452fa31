/* Narrow transport among the GPUs of one host: the launch of kernels/narrow.cu. */
#include <string.h>

#include "collective/gpu_team.h"
#include "model/narrow.h"

enum { SLOT_ALIGNMENT = 128, ELEMENTS_PER_BLOCK = 8192 };

static covey_builtin kernel_of(const covey_narrow_call *call)
{
    const bool is_float8 = call->wire == COVEY_WIRE_FLOAT8;
    if (call->type == COVEY_BFLOAT16) { /* which as bfloat16 is a plain call */
        return is_float8 ? COVEY_KERNEL_BFLOAT16_AS_FLOAT8 : COVEY_KERNEL_BFLOAT16_AS_INT8;
    }
    if (call->wire == COVEY_WIRE_BFLOAT16) {
        return COVEY_KERNEL_FLOAT32_AS_BFLOAT16;
    }
    return is_float8 ? COVEY_KERNEL_FLOAT32_AS_FLOAT8 : COVEY_KERNEL_FLOAT32_AS_INT8;
}

/* The staging has two halves, each with a slot for every rank. */
static unsigned chunk_of(const covey_model_run *run, covey_wire wire, uint64_t staging_bytes)
{
    const uint64_t slot = staging_bytes / (2 * (uint64_t)run->size) / SLOT_ALIGNMENT * SLOT_ALIGNMENT;
    return (unsigned)covey_larger(slot / covey_narrow_packed_bytes(wire, COVEY_NARROW_GRAIN), 1) * COVEY_NARROW_GRAIN;
}

covey_status covey_narrow_fuse(covey_model_run *run, const covey_narrow_call *call)
{
    const covey_gpu_team *team = run->gpu->team;
    const uint64_t count = call->starts[run->size];
    const uint64_t touched = 2 * count * covey_type_size(call->type) * (uint64_t)team->sharers;
    covey_narrow_arguments arguments = {
        .input = call->input,
        .output = call->output,
        .gathers = call->gathers,
        .divisor = call->divisor,
        .is_streamed = touched > run->gpu->device->identity.l2_bytes / 2,
        .large_chunk = chunk_of(run, call->wire, team->live_bytes),
        .spare_chunk = chunk_of(run, call->wire, team->layout->spare_bytes),
        .longest = call->longest,
    };
    memcpy(arguments.starts, call->starts, ((size_t)run->size + 1) * sizeof *call->starts);
    const unsigned chunk = team->keeps_staging ? arguments.large_chunk : arguments.spare_chunk;
    const uint64_t chunks = covey_larger(covey_divide_up(call->longest, chunk), 1);
    return covey_model_fuse(run, &(covey_model_fusion){
                                     .kernel = kernel_of(call),
                                     .arguments = &arguments,
                                     .blocks = covey_model_blocks(run, covey_divide_up(count, ELEMENTS_PER_BLOCK)),
                                     .last_stage = (unsigned)chunks + (call->gathers ? 2 : 1),
                                 });
}
