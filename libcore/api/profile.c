#include "api/profile.h"

#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "base/integer.h"
#include "base/os.h"
#include "collective/cost.h"
#include "comm/call.h"
#include "comm/portrait.h"
#include "comm/recorder.h"
#include "comm/request.h"
#include "comm/window.h"

#define IDS_AT_ONCE 1024
#define SPANS_ON_STACK 4

typedef struct caller {
    uint64_t next_id, end_id;
    const covey_span *group; /* that it is running */
    int32_t thread;
    char tag[COVEY_TAG_BYTES];
} caller;

static _Thread_local caller this_caller;
static _Atomic uint64_t ids_given;

/* They are copied, and are not const, since compilers clear a struct of this size with an instruction that is slow. */
__attribute__((used)) static covey_profiler_call blank_call = {.size = sizeof(covey_profiler_call),
                                                               .op = "",
                                                               .type = COVEY_TYPE_NONE,
                                                               .peer = -1,
                                                               .algorithm = "",
                                                               .protocol = "",
                                                               .device = COVEY_DEVICE_HOST};
__attribute__((used)) static covey_profiler_event blank_event;

char *covey_profile_tag(void)
{
    return this_caller.tag;
}

static void after_fork_in_child(void)
{
    this_caller.end_id = this_caller.next_id;
}

__attribute__((constructor)) static void watch_forks(void)
{
    pthread_atfork(NULL, NULL, after_fork_in_child);
}

/* ---- Spans ----------------------------------------------------------------------------------------------------- */

/* Sets all that does not depend on the kind of call, and leaves the rest as for a call with no arguments. */
static inline void prepare(covey_span *span, const covey_comm *comm, const char *name)
{
    caller *self = &this_caller;
    if (self->next_id == self->end_id) {
        self->next_id = 1 + atomic_fetch_add(&ids_given, IDS_AT_ONCE);
        self->end_id = self->next_id + IDS_AT_ONCE;
        self->thread = (int32_t)syscall(SYS_gettid);
    }
    span->call = blank_call;
    span->call.id = self->next_id++;
    span->call.name = name;
    span->call.tag = self->tag;
    span->call.thread = self->thread;
    if (self->group) {
        span->call.group = self->group->call.id;
        span->call.flags = self->group->call.flags;
    }
    span->remark = (covey_remark){.id = span->call.id, .algorithm = "", .protocol = ""};
    span->comm = comm;
    span->portrait = comm ? covey_portrait_of(comm) : NULL;
    /* A call belongs with its group, and nobody can hear of one whose communicator has no portrait. */
    span->audience = comm && !span->portrait ? (covey_audience){1, 0}
                     : self->group           ? self->group->audience
                                             : covey_profilers_present();
}

static void place_on_gpu(covey_span *span, void *stream)
{
    span->call.flags |= COVEY_PROFILER_GPU;
    span->call.stream = stream;
    span->call.device = covey_comm_device(span->comm);
}

static inline void tell(covey_span *span, covey_profiler_event_kind kind, covey_status status, uint64_t time)
{
    if (atomic_load_explicit(&covey_profilers_mask, memory_order_relaxed) & kind) {
        covey_profiler_event event = blank_event;
        event.kind = kind;
        event.status = status;
        event.time = time;
        event.id = span->call.id;
        event.comm = span->portrait;
        event.call = &span->call;
        event.scratch = span->scratch;
        covey_profilers_tell(span->audience, &event);
    }
}

static inline void begin(covey_span *span, uint64_t time)
{
    span->call.begin = time;
    tell(span, span->comm ? COVEY_EVENT_CALL_BEGIN : COVEY_EVENT_GROUP_BEGIN, COVEY_OK, time);
}

static inline void end(covey_span *span, covey_status status, uint64_t time)
{
    covey_profiler_call *call = &span->call;
    call->algorithm = span->remark.algorithm;
    call->protocol = span->remark.protocol;
    call->launch = span->remark.launch;
    call->flags |= span->remark.flags;
    if (call->flags & COVEY_PROFILER_GPU) {
        call->device = covey_comm_device(span->comm);
    }
    tell(span, span->comm ? COVEY_EVENT_CALL_END : COVEY_EVENT_GROUP_END, status, time);
}

covey_status covey_profile_end(covey_span *span, covey_status status)
{
    if (this_caller.group == span) {
        this_caller.group = NULL;
    }
    end(span, status, covey_now());
    return status;
}

void covey_profile_begin_group(covey_span *span, bool gives_request)
{
    this_caller.group = NULL;
    prepare(span, NULL, "group");
    span->call.flags = gives_request ? COVEY_PROFILER_REQUEST : 0;
    this_caller.group = span;
    begin(span, covey_now());
}

void covey_profile_begin_launch(covey_span *span, const covey_comm *comm, const char *kernel, void *stream)
{
    prepare(span, comm, covey_verb_name(COVEY_VERB_KERNEL));
    span->call.op = kernel;
    place_on_gpu(span, stream);
    begin(span, covey_now());
}

covey_status covey_profile_one_sided(covey_comm *comm, covey_one_sided *call,
                                     covey_status (*run)(covey_comm *comm, const covey_one_sided *call))
{
    covey_span span;
    prepare(&span, comm, call->name);
    span.call.bytes = call->bytes;
    if (call->verb == COVEY_ONE_SIDED_ATOMIC_ADD) {
        span.call.type = call->type;
        span.call.count = call->bytes / covey_type_size(call->type);
    }
    const bool is_on_gpu = covey_window_device(call->window) != COVEY_DEVICE_HOST;
    if (call->verb != COVEY_ONE_SIDED_WAIT && call->verb != COVEY_ONE_SIDED_FLUSH) {
        const bool is_direct = covey_window_reaches(call->window, call->peer);
        const bool is_near = covey_comm_host_of(comm, call->peer) == covey_comm_host_of(comm, covey_comm_rank(comm));
        span.call.peer = call->peer;
        span.remark.algorithm = is_direct ? "direct" : "relayed";
        span.remark.protocol = is_direct && is_on_gpu ? "bulk" : is_near ? "shared_memory" : covey_comm_transport(comm);
    }
    if (is_on_gpu) {
        place_on_gpu(&span, call->stream);
    }
    call->remark = &span.remark;
    begin(&span, covey_now());
    const covey_status status = run(comm, call);
    call->remark = NULL;
    return covey_profile_end(&span, status);
}

/* ---- Collectives and messages ---------------------------------------------------------------------------------- */

static uint64_t sum(const uint64_t *counts, int size)
{
    uint64_t total = 0;
    for (int rank = 0; rank < size; rank++) {
        total += counts[rank];
    }
    return total;
}

static uint64_t elements_of(const covey_operation *operation, int size)
{
    if (operation->counts) {
        return covey_larger(sum(operation->counts, size),
                            operation->recv_counts ? sum(operation->recv_counts, size) : 0);
    }
    return operation->count * (covey_verb_has_pieces(operation->verb) ? (uint64_t)size : 1);
}

/* `sequence` counts the collectives so far. */
static inline void describe(covey_span *span, const covey_comm *comm, covey_operation *operation, uint64_t *sequence)
{
    const covey_verb verb = operation->verb;
    covey_profiler_call *call = &span->call;
    prepare(span, comm, covey_verb_name(verb));
    call->sequence = covey_verb_is_message(verb) ? 0 : ++*sequence;
    call->tag = operation->label ? operation->label : call->tag;
    if (covey_verb_reduces(verb)) {
        call->op = operation->custom ? operation->custom->config.name : covey_op_name(operation->op);
    }
    if (verb != COVEY_VERB_BARRIER) {
        call->type = operation->type;
        call->count = operation->count;
        call->bytes = operation->model
                          ? operation->input_bytes
                          : elements_of(operation, covey_comm_size(comm)) * covey_type_size(operation->type);
    }
    call->counts = operation->counts;
    call->recv_counts = operation->recv_counts;
    call->message_tag = operation->tag;
    call->peer = covey_verb_has_root(verb) || covey_verb_is_message(verb) ? operation->root : -1;
    if (operation->on_gpu) {
        place_on_gpu(span, operation->stream);
    }
    operation->remark = &span->remark;
}

/* A batch that may end after its caller has returned. */
typedef struct lasting_batch {
    covey_request_observer observer;
    covey_status status; /* that the engine returned */
    covey_operation *copy;
    int count;
    struct lasting_span {
        covey_span span;
        char tag[COVEY_TAG_BYTES];
    } spans[];
} lasting_batch;

static void end_batch(covey_request_observer *observer, covey_status status)
{
    lasting_batch *batch = (lasting_batch *)observer;
    const uint64_t now = covey_now();
    for (int index = 0; index < batch->count; index++) {
        end(&batch->spans[index].span, batch->status != COVEY_OK ? batch->status : status, now);
    }
    covey_operation_free(batch->copy, batch->count);
    free(batch);
}

static covey_status run_lasting(covey_comm *comm, const covey_operation *operations, int count, covey_request *request,
                                covey_batch_runner run, uint64_t sequence)
{
    const uint64_t now = covey_now();
    lasting_batch *batch = malloc(sizeof *batch + (size_t)count * sizeof *batch->spans);
    covey_operation *copy = covey_operation_copy(operations, count, covey_comm_size(comm));
    if (!batch || !copy) {
        free(batch);
        covey_operation_free(copy, count);
        return run(comm, operations, count, request);
    }
    *batch = (lasting_batch){.observer = {.comm = comm, .settled = end_batch}, .copy = copy, .count = count};
    for (int index = 0; index < count; index++) {
        covey_span *span = &batch->spans[index].span;
        describe(span, comm, &copy[index], &sequence);
        span->call.tag = memcpy(batch->spans[index].tag, span->call.tag, COVEY_TAG_BYTES);
        span->call.flags |= request && span->call.group == 0 ? COVEY_PROFILER_REQUEST : 0;
        begin(span, now);
    }
    const covey_status status = batch->status = run(comm, copy, count, request);
    if (!request) {
        end_batch(&batch->observer, status);
        return status;
    }
    const uint64_t returned_at = covey_now();
    for (int index = 0; index < count && (batch->spans->span.call.flags & COVEY_PROFILER_REQUEST); index++) {
        tell(&batch->spans[index].span, COVEY_EVENT_CALL_RETURN, status, returned_at);
    }
    covey_request_observe(request, &batch->observer);
    return status;
}

covey_status covey_profile_batch(covey_comm *comm, covey_operation *batch, int count, covey_request *request,
                                 covey_batch_runner run)
{
    /* The flight recorder counts whether or not anyone listens, so all ranks get the same numbers. */
    uint64_t sequence =
        atomic_load_explicit(&covey_recorder_of(comm)->collectives[batch->on_gpu], memory_order_relaxed);
    if (count > SPANS_ON_STACK || request) {
        return run_lasting(comm, batch, count, request, run, sequence);
    }
    covey_span spans[SPANS_ON_STACK];
    const uint64_t begun_at = covey_now();
    for (int index = 0; index < count; index++) {
        describe(&spans[index], comm, &batch[index], &sequence);
        begin(&spans[index], begun_at);
    }
    const covey_status status = run(comm, batch, count, NULL);
    const uint64_t ended_at = covey_now();
    for (int index = 0; index < count; index++) {
        batch[index].remark = NULL;
        end(&spans[index], status, ended_at);
    }
    return status;
}
