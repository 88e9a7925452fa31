/* Narrow transport on host memory, and across hosts. A chunk is a slice of every piece, and takes up to three
 * collectives of packed bytes:
 *
 *     pool     a host's ranks send each piece that another host owns to their *deputy* for it
 *     deliver  the deputies send the hosts' sums to the owner, and the ranks of its own host their terms
 *     spread   in an all-reduce, an all-gather of the owners' sums
 *
 * So a piece crosses to its owner once from each host, and once back. Each phase is a chunk behind the one before it,
 * and odd and even chunks have buffers of their own. The tasks that follow the last collective and prepare the next can
 * therefore run during the present one, whenever it waits for the network. narrow_stream.c overlaps them further.
 */
#include <stdlib.h>

#include "bootstrap/layout.h"
#include "comm/cluster.h"
#include "cpu/narrow.h"
#include "cpu/reduce.h"
#include "model/narrow_pipeline.h"

enum { POOL, DELIVER, SPREAD };
enum { POOL_SENT, POOL_RECEIVED, DELIVER_SENT, DELIVER_RECEIVED, SUMS, BUFFERS };
_Static_assert((int)BUFFERS == COVEY_NARROW_BUFFERS, "the pipeline has room for each");

enum {
    /* A link idles between two collectives, and throughout the first and the last tasks. */
    NETWORK_CHUNK = 4 << 20,
    LOCAL_CHUNK = 512 << 10, /* so that packed data stays in the cache */
    LEAST_SLICE = 32 << 10,
    CHORE_TERMS = 128 << 10, /* elements to add between two looks at the network */
    ELEMENTS_PER_BLOCK = 8192
};

typedef covey_narrow_place place;
typedef covey_narrow_pipeline pipeline;

/* ---- Who has what ----------------------------------------------------------------------------------------------- */

static bool share_host(const pipeline *self, int a, int b)
{
    return self->layout == NULL || self->layout->host_of[a] == self->layout->host_of[b];
}

/* On the host of `rank`. With equal hosts it is on the owner's rail. */
static int deputy_of(const pipeline *self, int rank, int owner)
{
    const covey_layout *layout = self->layout;
    const int host = layout->host_of[rank];
    const int position = layout->first[layout->host_of[owner]] + layout->local_rank_of[owner];
    return covey_layout_rank(layout, host, position % covey_layout_local_size(layout, host));
}

static bool is_deputy(const pipeline *self, int rank, int owner)
{
    return !share_host(self, rank, owner) && deputy_of(self, rank, owner) == rank;
}

static bool delivers(const pipeline *self, int rank, int owner)
{
    return rank != owner && (share_host(self, rank, owner) || is_deputy(self, rank, owner));
}

static uint64_t count_of(const pipeline *self, uint64_t chunk, int owner)
{
    const uint64_t length = self->call->starts[owner + 1] - self->call->starts[owner];
    return length > chunk * self->slice ? covey_smaller(length - chunk * self->slice, self->slice) : 0;
}

static uint64_t bytes_of(const pipeline *self, uint64_t chunk, int owner)
{
    return covey_narrow_packed_bytes(self->call->wire, count_of(self, chunk, owner));
}

static uint64_t offset_of(const pipeline *self, uint64_t chunk, int owner)
{
    return (self->call->starts[owner] + chunk * self->slice) * covey_type_size(self->call->type);
}

/* ---- Tasks ------------------------------------------------------------------------------------------------------ */

/* Adds a task that packs this rank's term of a slice, for the caller to amend. NULL if the slice is empty. */
static covey_narrow_task *add_task(pipeline *self, uint64_t chunk, int owner, char *target)
{
    const uint64_t count = count_of(self, chunk, owner);
    if (count == 0) {
        return NULL;
    }
    covey_narrow_task *task = &self->tasks[self->task_count++];
    *task = (covey_narrow_task){.own = self->call->input + offset_of(self, chunk, owner),
                                .scales_offset = (unsigned)covey_round_up(count, COVEY_NARROW_BLOCK),
                                .count = (unsigned)count,
                                .packs = true};
    task->target = target;
    return task;
}

static bool do_chore(covey_chore *chore)
{
    pipeline *self = (pipeline *)chore;
    if (self->tasks_done == self->task_count) {
        self->tasks_done = self->task_count = 0;
        return false;
    }
    const covey_narrow_task *task = &self->tasks[self->tasks_done];
    const size_t most = covey_round_up(CHORE_TERMS / (task->packed_terms + 1) + 1, COVEY_NARROW_BLOCK);
    const size_t end = covey_smaller(self->elements_done + most, task->count);
    covey_cpu_narrow_task(self->simd, self->call->type, self->call->wire, task, self->elements_done, end);
    self->elements_done = end % task->count;
    self->tasks_done += end == task->count;
    return true;
}

static covey_status launch_tasks(pipeline *self)
{
    covey_narrow_steps_arguments arguments = {.type = self->call->type, .wire = self->call->wire};
    uint64_t count = 0;
    while (arguments.task_count < COVEY_NARROW_MAX_TASKS && self->tasks_done < self->task_count) {
        count += self->tasks[self->tasks_done].count;
        arguments.tasks[arguments.task_count++] = self->tasks[self->tasks_done++];
    }
    return covey_model_launch(self->run, COVEY_KERNEL_NARROW_STEPS, covey_divide_up(count, ELEMENTS_PER_BLOCK),
                              &arguments);
}

static covey_status finish_tasks(pipeline *self)
{
    while (self->tasks_done < self->task_count) {
        if (self->run->on_gpu) {
            COVEY_TRY(launch_tasks(self));
        } else {
            do_chore(&self->chore);
        }
    }
    self->tasks_done = self->task_count = 0;
    return COVEY_OK;
}

static void add_owners_sum(pipeline *self, uint64_t chunk, char *target)
{
    const int rank = self->run->rank;
    covey_narrow_task *task = add_task(self, chunk, rank, target);
    if (task == NULL) {
        return;
    }
    task->packed = self->buffers[DELIVER_RECEIVED][chunk % 2];
    task->stride = (unsigned)bytes_of(self, chunk, rank);
    task->divisor = self->call->divisor;
    task->packs = self->call->gathers;
    for (int peer = 0; peer < self->run->size; peer++) {
        task->packed_terms += delivers(self, peer, rank);
        task->own_place = peer < rank ? task->packed_terms : task->own_place;
    }
}

/* ---- Phases. Each adds the tasks that come before its collective, and describes that --------------------------- */

/* What a deputy gets from each other rank of its host. */
static uint64_t pooled_bytes(const pipeline *self, uint64_t chunk)
{
    uint64_t bytes = 0;
    for (int owner = 0; owner < self->run->size; owner++) {
        bytes += is_deputy(self, self->run->rank, owner) ? bytes_of(self, chunk, owner) : 0;
    }
    return bytes;
}

static void plan_pool(pipeline *self, uint64_t chunk, uint64_t *sent, uint64_t *received)
{
    const int rank = self->run->rank;
    const uint64_t pooled = pooled_bytes(self, chunk);
    char *target = self->buffers[POOL_SENT][chunk % 2];
    for (int peer = 0; peer < self->run->size; peer++) {
        const bool is_neighbour = peer != rank && share_host(self, rank, peer);
        sent[peer] = 0;
        received[peer] = is_neighbour ? pooled : 0;
        for (int owner = 0; is_neighbour && owner < self->run->size; owner++) {
            if (is_deputy(self, peer, owner)) {
                add_task(self, chunk, owner, target + sent[peer]);
                sent[peer] += bytes_of(self, chunk, owner);
            }
        }
        target += sent[peer];
    }
}

static void plan_delivery(pipeline *self, uint64_t chunk, uint64_t *sent, uint64_t *received)
{
    const int rank = self->run->rank;
    const uint64_t pooled = pooled_bytes(self, chunk);
    const char *terms = self->buffers[POOL_RECEIVED][chunk % 2];
    char *target = self->buffers[DELIVER_SENT][chunk % 2];
    for (int peer = 0; peer < self->run->size; peer++) {
        received[peer] = delivers(self, peer, rank) ? bytes_of(self, chunk, rank) : 0;
        sent[peer] = delivers(self, rank, peer) ? bytes_of(self, chunk, peer) : 0;
        covey_narrow_task *task = sent[peer] != 0 ? add_task(self, chunk, peer, target) : NULL;
        if (task != NULL && self->first_phase == POOL && is_deputy(self, rank, peer)) {
            task->packed = terms;
            task->stride = (unsigned)pooled;
            task->packed_terms = (unsigned)covey_comm_local_size(self->run->comm) - 1;
            task->own_place = (unsigned)covey_comm_local_rank(self->run->comm);
            terms += sent[peer];
        }
        target += sent[peer];
    }
}

covey_model_step covey_narrow_plan(pipeline *self, place at, uint64_t *counts)
{
    const size_t half = at.chunk % 2;
    const int rank = self->run->rank, size = self->run->size;
    covey_model_step step = {.type = COVEY_UINT8, .counts = counts, .chore = self->run->on_gpu ? NULL : &self->chore};
    if (at.phase == SPREAD) {
        char *own = self->buffers[SUMS][half];
        for (int owner = 0; owner < size; owner++) {
            counts[owner] = bytes_of(self, at.chunk, owner);
            own += owner < rank ? counts[owner] : 0;
        }
        add_owners_sum(self, at.chunk, own);
        step.verb = COVEY_VERB_ALL_GATHER;
        step.input = own;
        step.output = self->buffers[SUMS][half];
        return step;
    }
    (at.phase == POOL ? plan_pool : plan_delivery)(self, at.chunk, counts, counts + size);
    step.verb = COVEY_VERB_ALL_TO_ALL;
    step.input = self->buffers[at.phase == POOL ? POOL_SENT : DELIVER_SENT][half];
    step.output = self->buffers[at.phase == POOL ? POOL_RECEIVED : DELIVER_RECEIVED][half];
    step.recv_counts = counts + size;
    return step;
}

void covey_narrow_plan_output(pipeline *self, uint64_t chunk)
{
    const covey_narrow_call *call = self->call;
    if (!call->gathers) {
        if (count_of(self, chunk, self->run->rank) > 0) {
            add_owners_sum(self, chunk, call->output + chunk * self->slice * covey_type_size(call->type));
        }
        return;
    }
    const char *sum = self->buffers[SUMS][chunk % 2];
    for (int owner = 0; owner < self->run->size; owner++) {
        covey_narrow_task *task = add_task(self, chunk, owner, NULL);
        if (task != NULL) {
            task->own = NULL;
            task->packed = sum;
            task->packed_terms = 1;
            task->target = call->output + offset_of(self, chunk, owner);
            task->packs = false;
            sum += bytes_of(self, chunk, owner);
        }
    }
}

/* ---- The pipeline ----------------------------------------------------------------------------------------------- */

/* A chunk before the first wraps round. */
bool covey_narrow_advance(const pipeline *self, place *at)
{
    if (at->phase == self->last_phase && at->chunk == self->chunks - 1) {
        return false;
    }
    do {
        const uint64_t depth = (uint64_t)(self->last_phase - self->first_phase);
        *at = at->phase < self->last_phase ? (place){at->chunk - 1, at->phase + 1}
                                           : (place){at->chunk + depth + 1, self->first_phase};
    } while (at->chunk >= self->chunks);
    return true;
}

/* `counts` has room for four for each rank. */
static covey_status run_pipeline(pipeline *self, uint64_t *counts)
{
    place next = {0, self->first_phase};
    covey_model_step step = covey_narrow_plan(self, next, counts);
    COVEY_TRY(finish_tasks(self));
    for (size_t turn = 1, has_next = true; has_next; turn++) {
        const place present = next;
        const covey_model_step running = step;
        uint64_t *spare = counts + turn % 2 * 2 * (size_t)self->run->size;
        has_next = covey_narrow_advance(self, &next);
        if (has_next && next.chunk != present.chunk) {
            step = covey_narrow_plan(self, next, spare);
        }
        COVEY_TRY(covey_model_collective(self->run, &running));
        if (has_next && next.chunk == present.chunk) {
            step = covey_narrow_plan(self, next, spare);
        }
        COVEY_TRY(finish_tasks(self));
        if (present.phase == self->last_phase) {
            covey_narrow_plan_output(self, present.chunk);
        }
    }
    return finish_tasks(self);
}

static covey_status take_buffers(pipeline *self)
{
    const uint64_t size = (uint64_t)self->run->size;
    const uint64_t local_size = (uint64_t)covey_comm_local_size(self->run->comm);
    const uint64_t slice_bytes =
        covey_narrow_packed_bytes(self->call->wire, covey_larger(covey_smaller(self->call->longest, self->slice), 1));
    const uint64_t slices[BUFFERS] = {
        [POOL_SENT] = size - local_size,
        [POOL_RECEIVED] = covey_larger(local_size - 1, 1) * covey_divide_up(size, local_size),
        [DELIVER_SENT] = size - 1,
        [DELIVER_RECEIVED] = size - 1,
        [SUMS] = size,
    };
    const int end = self->call->gathers ? BUFFERS : SUMS;
    for (int buffer = self->first_phase == POOL ? POOL_SENT : DELIVER_SENT; buffer < end; buffer++) {
        const size_t half = self->chunks > 1 ? slices[buffer] * slice_bytes : 0;
        void *memory = NULL;
        COVEY_TRY(covey_model_scratch(self->run, buffer, half + slices[buffer] * slice_bytes, &memory));
        self->buffers[buffer][0] = memory;
        self->buffers[buffer][1] = (char *)memory + half;
    }
    return COVEY_OK;
}

covey_status covey_narrow_compose(covey_model_run *run, const covey_narrow_call *call)
{
    const size_t size = (size_t)run->size;
    const covey_layout *layout = covey_comm_is_cluster(run->comm) ? covey_cluster_layout(run->comm) : NULL;
    const uint64_t chunk = layout != NULL ? NETWORK_CHUNK : LOCAL_CHUNK;
    const uint64_t slice = covey_larger(covey_round_up(chunk / size, COVEY_NARROW_GRAIN), LEAST_SLICE);
    pipeline self = {
        .chore = {do_chore},
        .run = run,
        .call = call,
        .layout = layout,
        .simd = covey_cpu_simd(covey_comm_settings(run->comm)->simd),
        .slice = slice,
        .chunks = covey_larger(covey_divide_up(call->longest, slice), 1),
        .first_phase = layout != NULL && layout->most_local > 1 ? POOL : DELIVER,
        .last_phase = call->gathers ? SPREAD : DELIVER,
    };
    COVEY_TRY(take_buffers(&self));
    if (run->on_gpu) { /* loading it would wait for a collective that came first */
        COVEY_TRY(covey_model_launch(run, COVEY_KERNEL_NARROW_STEPS, 0, NULL));
    }
    uint64_t *counts = malloc(size * (4 * sizeof *counts + 2 * sizeof *self.tasks));
    if (counts == NULL) {
        return covey_fail_memory();
    }
    self.tasks = (covey_narrow_task *)(counts + 4 * size);
    const bool can_stream = !run->on_gpu && layout != NULL && layout->most_local == 1;
    const covey_status status = can_stream ? covey_narrow_stream(&self, counts) : run_pipeline(&self, counts);
    free(counts);
    return status;
}
