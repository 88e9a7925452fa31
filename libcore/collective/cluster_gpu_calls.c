#include "collective/cluster_gpu_calls.h"

#include <stdlib.h>

#include "base/error.h"
#include "base/types.h"
#include "collective/cluster_engine.h"
#include "collective/gpu_collectives.h"
#include "collective/gpu_custom_op.h"
#include "collective/gpu_kernels.h"
#include "collective/gpu_plan.h"
#include "collective/gpu_team.h"
#include "comm/call.h"
#include "comm/health.h"

#define ALIGNMENT 256
#define SMALLEST_STORE ((size_t)2 << 20)
#define BYTES_PER_BLOCK (64 << 10)
#define UNEVEN_BLOCKS 16 /* no rank knows the size of an uneven all-to-all, and so neither does the planner */
#define EAGER_WAIT (COVEY_MILLISECOND / 10)

/* Pinned or GPU memory that calls use in turn. Calls in flight and graphs still use one that has been outgrown, and
 * freeing waits for the context, so it stays. Sizes double, so all together are less than twice the last. */
typedef struct covey_proxy_store {
    struct covey_proxy_store *next;
    covey_pinned block; /* `memory` is NULL for GPU memory */
} store;

/* One call on its way to the stream. */
typedef struct passage {
    covey_proxy *proxy;
    covey_proxy_call *call;
    covey_gpu_turn turn;
    uint64_t element;
    CUdeviceptr input, output, slots, work;
    uint64_t work_bytes; /* of each slot */
} passage;

covey_status covey_proxy_calls_open(covey_proxy *proxy)
{
    covey_proxy_calls *self = proxy->calls = calloc(1, sizeof *self);
    if (self == NULL) {
        return covey_fail_memory();
    }
    self->end = &self->first;
    covey_gpu *gpu = proxy->gpu;
    return covey_gpu_lane_open(gpu, &gpu->board->desks[gpu->rank].network_done, &self->lane);
}

static void drop_first(covey_proxy_call **list)
{
    covey_proxy_call *call = *list;
    *list = call->next;
    covey_operation_free(call->copy, 1);
    free(call);
}

static void free_stores(const covey_proxy *proxy, store *list)
{
    while (list != NULL) {
        store *freed = list;
        list = freed->next;
        if (freed->block.memory == NULL) {
            covey_cuda_free((void *)(uintptr_t)freed->block.on_device);
        }
        covey_proxy_unpin(proxy, &freed->block);
        free(freed);
    }
}

void covey_proxy_calls_close(covey_proxy *proxy)
{
    covey_proxy_calls *self = proxy->calls;
    if (self == NULL) {
        return;
    }
    while (self->first != NULL) {
        drop_first(&self->first);
    }
    while (self->captured != NULL) {
        drop_first(&self->captured);
    }
    for (int slot = 0; slot < COVEY_PROXY_DEPTH; slot++) {
        covey_chunk_free(&self->chunks[slot]);
        covey_chunk_free(&self->slots[slot].chunk);
        covey_run_free(&self->slots[slot].run);
    }
    free_stores(proxy, self->pinned);
    free_stores(proxy, self->work);
    covey_gpu_lane_close(&self->lane);
    free(self);
    proxy->calls = NULL;
}

static covey_status reserve(const covey_proxy *proxy, store **list, bool is_pinned, uint64_t bytes, covey_pinned *block)
{
    if (bytes > (*list != NULL ? (*list)->block.bytes : 0)) {
        covey_pinned made = {.bytes = SMALLEST_STORE};
        while (made.bytes < bytes) {
            made.bytes *= 2;
        }
        store *added = malloc(sizeof *added);
        if (added == NULL) {
            return covey_fail_memory();
        }
        void *memory = NULL;
        const covey_status status = is_pinned ? covey_proxy_pin(proxy, made.bytes, &made)
                                              : covey_cuda_allocate(proxy->gpu->device, made.bytes, &memory);
        if (status != COVEY_OK) {
            free(added);
            return status;
        }
        made.on_device = is_pinned ? made.on_device : (uintptr_t)memory;
        *added = (store){*list, made};
        *list = added;
    }
    *block = *list != NULL ? (*list)->block : (covey_pinned){0};
    return COVEY_OK;
}

/* ---- What travels ---------------------------------------------------------------------------------------------- */

static bool has_own_combine(const covey_operation *operation)
{
    return operation->custom != NULL && operation->custom->has[COVEY_STAGE_COMBINE];
}

covey_status covey_proxy_calls_prepare(covey_proxy *proxy, const covey_operation *batch, int count)
{
    for (const covey_operation *operation = batch; operation < batch + count; operation++) {
        const covey_custom_op *op = operation->custom;
        if (op != NULL && covey_custom_op_maps(op, operation->type)) {
            return covey_fail(COVEY_ERROR_UNAVAILABLE,
                              "%s: the op %s has a prologue, an epilogue or types of its own, which do not work on GPU "
                              "memory across hosts; apply them in a kernel of your own",
                              covey_verb_name(operation->verb), op->config.name);
        }
        if (has_own_combine(operation) && op->config.host_combine == NULL && op->config.scalar_combine == NULL) {
            return covey_fail(COVEY_ERROR_UNAVAILABLE,
                              "%s: the op %s has no combine for the host, where results from different hosts meet; "
                              "give it one beside its GPU code",
                              covey_verb_name(operation->verb), op->config.name);
        }
        if (has_own_combine(operation) && proxy->gpu->size > 1) {
            COVEY_TRY(covey_gpu_custom_op_prepare(proxy->gpu, operation, 1));
        }
    }
    return COVEY_OK;
}

/* The scalar is the first stage's, and an average of narrow integers is made on copies of 64 bits. */
static void describe_travel(const covey_proxy *proxy, covey_proxy_call *call)
{
    covey_operation *travelling = &call->travelling;
    *travelling = *call->copy;
    travelling->launch_event = NULL;
    travelling->custom = has_own_combine(travelling) ? travelling->custom : NULL;
    travelling->op = travelling->op == COVEY_PREMUL_SUM ? COVEY_SUM : travelling->op;
    covey_arithmetic_set_up(&call->arithmetic, proxy->comm, travelling);
    if (call->arithmetic.widens) {
        const uint64_t factor = call->arithmetic.element / covey_type_size(travelling->type);
        travelling->type = call->arithmetic.type;
        travelling->input_bytes *= factor;
        travelling->output_bytes *= factor;
        covey_arithmetic_set_up(&call->arithmetic, proxy->comm, travelling);
    }
}

static bool widens(const covey_proxy_call *call)
{
    return call->travelling.type != call->copy->type;
}

static covey_status lay_out(passage *way)
{
    covey_proxy *proxy = way->proxy;
    covey_proxy_call *call = way->call;
    covey_operation *travelling = &call->travelling;
    way->element = call->arithmetic.element;
    covey_pinned block = {0};
    const uint64_t wide_input = widens(call) ? covey_round_up(travelling->input_bytes, ALIGNMENT) : 0;
    const uint64_t wide_output = widens(call) ? covey_round_up(travelling->output_bytes, ALIGNMENT) : 0;
    covey_schedule *schedule = &call->schedule;
    covey_schedule_make(covey_cluster_engine_planner(proxy->comm), travelling, way->element, schedule);
    schedule->depth = schedule->depth < COVEY_PROXY_DEPTH ? schedule->depth : COVEY_PROXY_DEPTH;
    const uint64_t slots = covey_smaller((uint64_t)schedule->depth, schedule->chunk_count);

    call->result_offset = covey_round_up(schedule->source_count * way->element, ALIGNMENT);
    call->scratch_offset = call->result_offset + covey_round_up(schedule->result_count * way->element, ALIGNMENT);
    call->slot_bytes = call->scratch_offset + covey_round_up(schedule->scratch_count * way->element + 1, ALIGNMENT);
    COVEY_TRY(reserve(proxy, &proxy->calls->pinned, true, slots * call->slot_bytes, &block));
    call->slots = block.memory;
    way->slots = block.on_device;

    way->work_bytes = covey_round_up(schedule->work_count * way->element, ALIGNMENT);
    COVEY_TRY(reserve(proxy, &proxy->calls->work, false, wide_input + wide_output + slots * way->work_bytes, &block));
    way->input = widens(call) ? block.on_device : (uintptr_t)travelling->input;
    way->output = widens(call) ? block.on_device + wide_input : (uintptr_t)travelling->output;
    way->work = block.on_device + wide_input + wide_output;
    return COVEY_OK;
}

/* ---- Stages ---------------------------------------------------------------------------------------------------- */

static CUdeviceptr address_of(const passage *way, uint64_t slot, covey_spot spot)
{
    const CUdeviceptr base = spot.space == COVEY_SPACE_INPUT    ? way->input
                             : spot.space == COVEY_SPACE_OUTPUT ? way->output
                                                                : way->work + slot * way->work_bytes;
    return base + spot.offset * way->element;
}

static covey_status copy(const passage *way, CUdeviceptr to, CUdeviceptr from, uint64_t count)
{
    return count == 0 || to == from ? COVEY_OK
                                    : COVEY_CUDA(cuMemcpyAsync, to, from, count * way->element, way->turn.stream);
}

static covey_status launch_copy(const passage *way, unsigned work, struct covey_ferry_copy job, uint64_t bytes)
{
    const unsigned budget = covey_gpu_block_budget(way->proxy->gpu, 1, way->call->copy->max_blocks);
    const unsigned blocks = (unsigned)covey_smaller(covey_divide_up(bytes, BYTES_PER_BLOCK), budget);
    covey_ferry_arguments arguments = {.work = work, .copy = job};
    return bytes == 0 ? COVEY_OK : covey_proxy_launch(way->proxy, &arguments, blocks, &way->turn);
}

static covey_status copy_rows(const passage *way, uint64_t slot, const covey_local_stage *stage)
{
    const struct covey_ferry_copy job = {.from = address_of(way, slot, stage->from),
                                         .to = address_of(way, slot, stage->to),
                                         .count = stage->count * way->element,
                                         .rows = stage->rows,
                                         .from_pitch = stage->from_pitch * way->element,
                                         .to_pitch = stage->to_pitch * way->element};
    if (job.rows > 1 && !way->call->copy->copy_engine) {
        return launch_copy(way, COVEY_FERRY_ROWS, job, job.rows * job.count);
    }
    for (uint64_t row = 0; row < job.rows; row++) {
        COVEY_TRY(copy(way, job.to + row * job.to_pitch, job.from + row * job.from_pitch, stage->count));
    }
    return COVEY_OK;
}

static covey_operation operation_of(const passage *way, uint64_t slot, const covey_local_stage *stage)
{
    const covey_proxy_call *call = way->call;
    const bool reduces = covey_verb_reduces(stage->verb);
    covey_operation local = call->travelling;
    local.verb = stage->verb;
    local.op = !reduces ? 0 : call->copy->op == COVEY_AVG ? COVEY_SUM : call->copy->op;
    local.custom = reduces ? local.custom : NULL;
    local.arguments = NULL;
    local.root = stage->root;
    local.input = stage->from_count != 0 ? (void *)(uintptr_t)address_of(way, slot, stage->from) : NULL;
    local.output = stage->to_count != 0 ? (void *)(uintptr_t)address_of(way, slot, stage->to) : NULL;
    local.input_bytes = stage->from_count * way->element;
    local.output_bytes = stage->to_count * way->element;
    local.count = stage->count;
    local.counts = stage->counts;
    local.recv_counts = stage->recv_counts;
    local.copy_engine &= !reduces && stage->verb != COVEY_VERB_BARRIER;
    const int blocks = call->copy->recv_counts != NULL ? UNEVEN_BLOCKS : call->schedule.choice.blocks;
    local.max_blocks = local.max_blocks != 0 ? local.max_blocks : blocks;
    return local;
}

static covey_status run_stages(const passage *way, uint64_t slot, const covey_local_stage *stages, int count)
{
    for (const covey_local_stage *stage = stages; stage < stages + count; stage++) {
        if (stage->is_copy) {
            COVEY_TRY(copy_rows(way, slot, stage));
            continue;
        }
        const covey_operation local = operation_of(way, slot, stage);
        COVEY_TRY(covey_gpu_collectives_queue(way->proxy->gpu, &local, 1, &way->turn));
    }
    return COVEY_OK;
}

/* A rank that is alone on its host has no stage to apply its scalar, so the way to the slot is one. */
static bool scales_alone(const passage *way)
{
    return way->call->copy->op == COVEY_PREMUL_SUM && way->proxy->gpu->size == 1;
}

static covey_operation scaling_of(const passage *way, uint64_t slot, const covey_chunk *chunk)
{
    const covey_local_stage stage = {.verb = COVEY_VERB_ALL_REDUCE,
                                     .from = chunk->source,
                                     .count = chunk->source_count,
                                     .from_count = chunk->source_count};
    covey_operation local = operation_of(way, slot, &stage);
    local.output = (void *)(uintptr_t)(way->slots + slot * way->call->slot_bytes);
    local.output_bytes = local.input_bytes;
    return local;
}

static covey_status load_kernel(const passage *way, const covey_operation *local)
{
    covey_gpu *gpu = way->proxy->gpu;
    CUfunction function = NULL;
    const covey_builtin kernel = covey_gpu_plan_kernel(gpu, local);
    if (local->custom != NULL) {
        return covey_gpu_custom_op_get(gpu, local, kernel >= COVEY_KERNEL_LARGE, way->turn.captured, &function);
    }
    (void)covey_gpu_kernel_get(gpu, kernel);
    return COVEY_OK;
}

/* No kernel can be loaded once the stream waits for the network. The first and the last chunk need all between them. */
static covey_status load_kernels(const passage *way)
{
    const covey_schedule *schedule = &way->call->schedule;
    covey_chunk *chunk = &way->proxy->calls->chunks[0];
    for (uint64_t end = 0; end < covey_smaller(schedule->chunk_count, 2); end++) {
        COVEY_TRY(covey_schedule_chunk(schedule, end * (schedule->chunk_count - 1), chunk));
        for (const covey_local_stage *stage = chunk->before; stage < chunk->before + chunk->before_count; stage++) {
            const covey_operation local = operation_of(way, 0, stage);
            COVEY_TRY(stage->is_copy ? COVEY_OK : load_kernel(way, &local));
        }
        const covey_operation scaling = scaling_of(way, 0, chunk);
        COVEY_TRY(scales_alone(way) ? load_kernel(way, &scaling) : COVEY_OK);
    }
    return COVEY_OK;
}

/* ---- Chunks ---------------------------------------------------------------------------------------------------- */

/* The two copies of a chunk are what a transport that can expose GPU memory would spare, where no step combines. */
static covey_status send_off(const passage *way, uint64_t index)
{
    covey_proxy *proxy = way->proxy;
    const covey_proxy_call *call = way->call;
    const uint64_t slot = index % (uint64_t)call->schedule.depth;
    covey_chunk *chunk = &proxy->calls->chunks[slot];
    COVEY_TRY(covey_schedule_chunk(&call->schedule, index, chunk));
    COVEY_TRY(run_stages(way, slot, chunk->before, chunk->before_count));
    if (scales_alone(way) && chunk->source_count != 0) {
        const covey_operation scaling = scaling_of(way, slot, chunk);
        COVEY_TRY(covey_gpu_collectives_queue(proxy->gpu, &scaling, 1, &way->turn));
    } else {
        COVEY_TRY(
            copy(way, way->slots + slot * call->slot_bytes, address_of(way, slot, chunk->source), chunk->source_count));
    }
    return covey_proxy_write(proxy, way->turn.stream, &proxy->page->slots[slot].filled, 1);
}

/* The proxy keeps the deadline once the stream has begun the call, and this does until then. */
static covey_status escort(const passage *way, _Atomic uint32_t *returns, uint32_t earlier)
{
    covey_proxy *proxy = way->proxy;
    const uint64_t start = covey_now();
    uint64_t active_at = start;
    while (atomic_load(returns) == earlier) {
        const uint64_t now = covey_now();
        if (now - start < EAGER_WAIT) {
            covey_gpu_pause(start);
            continue;
        }
        covey_futex_wait(returns, earlier, COVEY_PROXY_INSPECTION / 2);
        COVEY_TRY(atomic_load(returns) == earlier ? covey_health_poll(proxy->comm) : COVEY_OK);
        active_at = atomic_load(&proxy->active) != 0 ? now : active_at;
        if (now - active_at > COVEY_GPU_GRACE && now - active_at - COVEY_GPU_GRACE > way->call->copy->timeout) {
            return covey_fail_ranks(COVEY_ERROR_TIMEOUT, &proxy->rank, 1,
                                    "rank %d's GPU has not reached its next call in %.1f s; look for earlier work that "
                                    "holds up the stream",
                                    proxy->rank, (double)(now - active_at) / COVEY_SECOND);
        }
    }
    return COVEY_OK;
}

static covey_status take_back(const passage *way, uint64_t index)
{
    covey_proxy *proxy = way->proxy;
    covey_proxy_call *call = way->call;
    const uint64_t depth = (uint64_t)call->schedule.depth;
    const uint64_t slot = index % depth;
    const covey_chunk *chunk = &proxy->calls->chunks[slot];
    COVEY_TRY(call->is_escorted ? escort(way, &call->returns[slot], (uint32_t)(index / depth))
                                : covey_proxy_pass(proxy, way->turn.stream, &proxy->page->slots[slot].latch));
    COVEY_TRY(copy(way, address_of(way, slot, chunk->result),
                   way->slots + slot * call->slot_bytes + call->result_offset, chunk->result_count));
    return run_stages(way, slot, chunk->after, chunk->after_count);
}

static covey_status convert(const passage *way, unsigned work, CUdeviceptr to, CUdeviceptr from, uint64_t wide_bytes)
{
    const struct covey_ferry_copy job = {
        .from = from, .to = to, .count = wide_bytes / way->element, .type = way->call->copy->type};
    return widens(way->call) ? launch_copy(way, work, job, wide_bytes) : COVEY_OK;
}

static covey_status queue_chunks(const passage *way)
{
    covey_proxy *proxy = way->proxy;
    const covey_proxy_call *call = way->call;
    const covey_operation *operation = call->copy;
    if (operation->launch_event != NULL) {
        COVEY_TRY(COVEY_CUDA(cuEventRecord, operation->launch_event, way->turn.stream));
    }
    COVEY_TRY(covey_proxy_write(proxy, way->turn.stream, &proxy->page->begun, (uintptr_t)call));
    COVEY_TRY(convert(way, COVEY_FERRY_WIDEN, way->input, (uintptr_t)operation->input, call->travelling.input_bytes));
    const uint64_t count = call->schedule.chunk_count;
    const uint64_t depth = (uint64_t)call->schedule.depth;
    for (uint64_t index = 0; index < covey_smaller(depth, count); index++) {
        COVEY_TRY(send_off(way, index));
    }
    for (uint64_t index = 0; index < count; index++) {
        COVEY_TRY(take_back(way, index));
        COVEY_TRY(index + depth < count ? send_off(way, index + depth) : COVEY_OK);
    }
    return convert(way, COVEY_FERRY_NARROW, (uintptr_t)operation->output, way->output, call->travelling.output_bytes);
}

/* ---- Calls ----------------------------------------------------------------------------------------------------- */

static covey_status make_call(passage *way, const covey_operation *operation)
{
    covey_proxy *proxy = way->proxy;
    covey_proxy_calls *self = proxy->calls;
    while (self->first != NULL && atomic_load(&self->first->is_over)) {
        drop_first(&self->first);
    }
    self->end = self->first != NULL ? self->end : &self->first;
    covey_proxy_call *call = calloc(1, sizeof *call);
    if (call == NULL || (call->copy = covey_operation_copy(operation, 1, proxy->layout->size)) == NULL) {
        free(call);
        return covey_fail_memory();
    }
    call->signature = covey_operation_signature(operation, 1, proxy->layout->size);
    call->is_captured = way->turn.captured;
    call->is_escorted = covey_proxy_is_escorted(proxy, &way->turn);
    if (call->is_captured) {
        call->next = self->captured;
        self->captured = call;
    } else {
        *self->end = call;
        self->end = &call->next;
    }
    way->call = call;
    describe_travel(proxy, call);
    COVEY_TRY(lay_out(way));
    return covey_verb_reduces(operation->verb) ? load_kernels(way) : COVEY_OK;
}

/* Whatever fails, the output is marked and the ticket is written. */
static covey_status queue_call(covey_proxy *proxy, const covey_operation *operation, const covey_gpu_turn *start)
{
    covey_gpu_lane *lane = &proxy->calls->lane;
    covey_gpu_turn turn = *start;
    passage way = {.proxy = proxy, .turn = *start};
    covey_status status = covey_gpu_team_form(proxy->gpu, operation->timeout);
    status = status != COVEY_OK ? status : make_call(&way, operation);
    COVEY_TRY(covey_gpu_lane_enter(lane, &turn, operation->timeout));
    if (status == COVEY_OK && way.call != NULL) {
        covey_comm_set_algorithm(proxy->comm, covey_schedule_name(&way.call->schedule));
        covey_proxy_expect(proxy, !way.call->is_captured && !way.call->is_escorted);
        status = queue_chunks(&way);
    }
    status = covey_proxy_fail(proxy, status);
    COVEY_TRY(covey_proxy_conclude(proxy, operation, 1, &turn));
    if (!turn.captured) {
        COVEY_TRY(COVEY_CUDA(cuStreamWriteValue64, turn.stream, lane->done_on_device, turn.ticket,
                             CU_STREAM_WRITE_VALUE_DEFAULT));
    }
    COVEY_TRY(covey_gpu_lane_leave(lane, &turn));
    return status;
}

covey_status covey_proxy_calls_queue(covey_comm *comm, const covey_operation *batch, int count,
                                     const covey_gpu_turn *start)
{
    covey_proxy *proxy = covey_proxy_of(comm);
    covey_status status = COVEY_OK;
    int queued = 0;
    while (queued < count && status == COVEY_OK) {
        status = covey_proxy_fail(proxy, queue_call(proxy, &batch[queued++], start));
    }
    (void)covey_proxy_conclude(proxy, &batch[queued], count - queued, start);
    return status;
}
