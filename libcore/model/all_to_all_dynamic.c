#include "model/all_to_all_dynamic.h"

#include <string.h>

#include "base/integer.h"
#include "collective/engine.h"
#include "collective/gpu_complaint.h"
#include "collective/gpu_plan.h"
#include "collective/gpu_team.h"

#define BYTES_PER_BLOCK (UINT64_C(16) << 10)
#define PACKED_BYTES (UINT64_C(16) << 20) /* across hosts, for all peers together */

enum { STATEMENT, STATEMENTS, COUNTS, PLAN, PACKED, ARRIVED };

/* A rank's statement is its counts, and then its input's rows. */
static covey_status reserve_statements(covey_model_run *run, void **statement, void **statements)
{
    const size_t bytes = ((size_t)run->size + 1) * sizeof(int64_t);
    COVEY_TRY(covey_model_scratch(run, STATEMENT, bytes, statement));
    return covey_model_scratch(run, STATEMENTS, bytes * (size_t)run->size, statements);
}

static covey_status gather_statements(covey_model_run *run, const void *statement, void *statements)
{
    return covey_model_collective(run, &(covey_model_step){.verb = COVEY_VERB_ALL_GATHER,
                                                           .input = statement,
                                                           .output = statements,
                                                           .type = COVEY_INT64,
                                                           .count = (uint64_t)run->size + 1});
}

/* ---- Host memory ----------------------------------------------------------------------------------------------- */

static covey_status check_statements(const int64_t *statements, size_t size, uint64_t capacity)
{
    for (size_t sender = 0; sender < size; sender++) {
        const int64_t *counts = statements + sender * (size + 1);
        int64_t left = counts[size];
        for (size_t receiver = 0; receiver < size; left -= counts[receiver++]) {
            if (counts[receiver] < 0 || counts[receiver] > left) {
                return covey_fail_value((int)sender, COVEY_DEVICE_COUNT, receiver, counts[receiver],
                                        (uint64_t)counts[size]);
            }
        }
    }
    for (size_t receiver = 0; receiver < size; receiver++) {
        uint64_t rows = 0;
        for (size_t sender = 0; sender < size; sender++) {
            rows += (uint64_t)statements[sender * (size + 1) + receiver];
        }
        if (rows > capacity) {
            return covey_fail_overflow((int)receiver, rows, capacity);
        }
    }
    return COVEY_OK;
}

static covey_status run_on_host(covey_model_run *run, const covey_dynamic_call *call)
{
    const size_t size = (size_t)run->size;
    int64_t *statement = NULL;
    int64_t *statements = NULL;
    uint64_t *bytes = NULL;
    memset(call->recv_counts, 0, size * sizeof *call->recv_counts);
    COVEY_TRY(reserve_statements(run, (void **)&statement, (void **)&statements));
    COVEY_TRY(covey_model_scratch(run, COUNTS, 2 * size * sizeof *bytes, (void **)&bytes));
    memcpy(statement, call->send_counts, size * sizeof *statement);
    statement[size] = call->input_rows;
    COVEY_TRY(gather_statements(run, statement, statements));
    COVEY_TRY(check_statements(statements, size, call->capacity));

    const int64_t *column = statements + run->rank;
    for (size_t peer = 0; peer < size; peer++) {
        bytes[peer] = (uint64_t)statement[peer] * call->row_bytes;
        bytes[size + peer] = (uint64_t)column[peer * (size + 1)] * call->row_bytes;
    }
    COVEY_TRY(covey_model_collective(run, &(covey_model_step){.verb = COVEY_VERB_ALL_TO_ALL,
                                                              .input = call->input,
                                                              .output = call->output,
                                                              .type = COVEY_UINT8,
                                                              .counts = bytes,
                                                              .recv_counts = bytes + size}));
    for (size_t peer = 0; peer < size; peer++) {
        call->recv_counts[peer] = column[peer * (size + 1)];
    }
    return COVEY_OK;
}

/* ---- The GPUs of one host -------------------------------------------------------------------------------------- */

static unsigned chunk_of(const covey_model_run *run, uint64_t staging_bytes)
{
    return (unsigned)covey_larger(staging_bytes / (2 * (uint64_t)run->size) / COVEY_KERNEL_GRAIN, 1) *
           COVEY_KERNEL_GRAIN;
}

static covey_status run_fused(covey_model_run *run, const covey_dynamic_call *call)
{
    const covey_gpu_team *team = run->gpu->team;
    const covey_operation buffers = {.input = call->input,
                                     .output = call->output,
                                     .input_bytes = call->input_rows * call->row_bytes,
                                     .output_bytes = call->capacity * call->row_bytes};
    uint64_t input = 0;
    uint64_t output = 0;
    const unsigned exposed = covey_gpu_expose(run->gpu, &buffers, &input, &output);
    const uint64_t touched = 2 * buffers.input_bytes * (uint64_t)team->sharers;
    covey_dynamic_arguments arguments = {
        .call = *call,
        .input_reference = input,
        .output_reference = output,
        .large_chunk = chunk_of(run, team->live_bytes),
        .spare_chunk = chunk_of(run, team->layout->spare_bytes),
        .flags = exposed | (touched > run->gpu->device->identity.l2_bytes / 2 ? COVEY_KERNEL_STREAMING : 0U)};
    COVEY_TRY(covey_model_scratch(run, COVEY_MODEL_KEPT, sizeof *arguments.refused, (void **)&arguments.refused));

    /* In one context every rank exposes everything. */
    const bool is_direct = run->size == 1 || (team->one_context && team->direct);
    const unsigned chunk = team->keeps_staging ? arguments.large_chunk : arguments.spare_chunk;
    const uint64_t longest = covey_smaller(buffers.input_bytes, buffers.output_bytes);
    const uint64_t chunks = is_direct ? 1 : covey_larger(covey_divide_up(longest, chunk), 1);
    covey_model_name_algorithm(run, exposed != 0 ? "direct" : team->direct ? "staged" : "host-staged");
    return covey_model_fuse(
        run, &(covey_model_fusion){.kernel = COVEY_KERNEL_DYNAMIC,
                                   .arguments = &arguments,
                                   .blocks = covey_model_blocks(run, buffers.output_bytes / BYTES_PER_BLOCK),
                                   .last_stage = (unsigned)chunks + 1,
                                   .stages_differ = !is_direct && buffers.output_bytes > chunk});
}

/* ---- GPUs across hosts ----------------------------------------------------------------------------------------- */

static covey_status take_step(covey_model_run *run, covey_dynamic_step_arguments *arguments, int step, uint64_t blocks)
{
    arguments->step = step;
    return covey_model_launch(run, COVEY_KERNEL_DYNAMIC_STEP, blocks, arguments);
}

static covey_status reserve_for_steps(covey_model_run *run, covey_dynamic_step_arguments *arguments)
{
    const size_t size = (size_t)run->size;
    COVEY_TRY(reserve_statements(run, (void **)&arguments->statement, (void **)&arguments->statements));
    COVEY_TRY(covey_model_scratch(run, COUNTS, size * sizeof *arguments->pieces, (void **)&arguments->pieces));
    COVEY_TRY(covey_model_scratch(run, PLAN, sizeof *arguments->plan, (void **)&arguments->plan));
    COVEY_TRY(covey_model_scratch(run, PACKED, size * arguments->stretch, (void **)&arguments->packed));
    return covey_model_scratch(run, ARRIVED, arguments->stretch, (void **)&arguments->arrived);
}

static covey_status move_stretch(covey_model_run *run, covey_dynamic_step_arguments *arguments)
{
    const uint64_t blocks = covey_divide_up(arguments->stretch, BYTES_PER_BLOCK);
    COVEY_TRY(take_step(run, arguments, COVEY_DYNAMIC_PACK, blocks));
    COVEY_TRY(covey_model_collective(run, &(covey_model_step){.verb = COVEY_VERB_REDUCE_SCATTER,
                                                              .input = arguments->packed,
                                                              .output = arguments->arrived,
                                                              .type = COVEY_UINT32,
                                                              .op = COVEY_OR,
                                                              .count = arguments->stretch / sizeof(uint32_t)}));
    return take_step(run, arguments, COVEY_DYNAMIC_UNPACK, blocks);
}

static covey_status run_in_steps(covey_model_run *run, const covey_dynamic_call *call)
{
    const uint64_t bytes = covey_larger(call->capacity * call->row_bytes, 1);
    const uint64_t stretches = covey_divide_up(bytes, PACKED_BYTES / (uint64_t)run->size);
    covey_dynamic_step_arguments arguments = {
        .call = *call,
        .comm = (covey_device_comm *)(uintptr_t)covey_gpu_device_comm(run->gpu),
        .failed = (const unsigned long long *)(uintptr_t)covey_model_failure_word(run),
        .stretch = covey_round_up(covey_divide_up(bytes, stretches), COVEY_KERNEL_PACKET_BYTES),
        .rank = run->rank,
        .size = run->size};
    COVEY_TRY(reserve_for_steps(run, &arguments));
    COVEY_TRY(take_step(run, &arguments, COVEY_DYNAMIC_STATE, 1));

    /* Whatever fails from here on, the plan and the finish are queued, since they leave the outputs in order. */
    covey_status status = gather_statements(run, arguments.statement, arguments.statements);
    arguments.has_failed = status != COVEY_OK;
    COVEY_TRY(take_step(run, &arguments, COVEY_DYNAMIC_PLAN, 1));
    for (; arguments.first < bytes && status == COVEY_OK; arguments.first += arguments.stretch) {
        status = move_stretch(run, &arguments);
    }
    arguments.has_failed = status != COVEY_OK;
    COVEY_TRY(take_step(run, &arguments, COVEY_DYNAMIC_FINISH, 1));
    return status;
}

covey_status covey_all_to_all_dynamic_run(covey_model_run *run, const void *arguments)
{
    if (!run->on_gpu) {
        return run_on_host(run, arguments);
    }
    return run->can_fuse ? run_fused(run, arguments) : run_in_steps(run, arguments);
}
