#include "group.h"

#include <pthread.h>
#include <stdlib.h>

#include "average.h"
#include "estimate.h"
#include "profiler.h"
#include "task.h"

#define FIRST_CAPACITY 16
#define PER_THREAD_STREAM ((void *)2) /* cudaStreamPerThread */

enum { STAGES = NCCL_TASK_WAITS + 1 }; /* a list of tasks for each kind */

typedef struct group {
    int depth;
    ncclResult_t error;
    bool has_blocking, has_non_blocking;
    nccl_task *first[STAGES], *last[STAGES];
    nccl_call *calls; /* kept for the thread's next group */
    size_t count, capacity;
    nccl_group_event event;
} group;

static _Thread_local group own;
static pthread_key_t calls_key; /* frees them when the thread ends */

__attribute__((constructor)) static void create_key(void)
{
    pthread_key_create(&calls_key, free);
}

bool nccl_group_is_open(void)
{
    return own.depth > 0;
}

ncclResult_t nccl_group_note(ncclResult_t result)
{
    if (result != ncclSuccess && result != ncclInProgress && own.depth > 0) {
        own.error = result;
    }
    return result;
}

static void join(group *open, ncclComm_t comm)
{
    *(comm->is_blocking ? &open->has_blocking : &open->has_non_blocking) = true;
}

static ncclResult_t keep(group *open, const nccl_call *call)
{
    if (open->count == open->capacity) {
        const size_t capacity = open->capacity ? 2 * open->capacity : FIRST_CAPACITY;
        nccl_call *calls = realloc(open->calls, capacity * sizeof *calls);
        if (!calls) {
            return nccl_fail_memory(call->function);
        }
        pthread_setspecific(calls_key, calls);
        open->calls = calls;
        open->capacity = capacity;
    }
    open->calls[open->count++] = *call;
    join(open, call->comm);
    nccl_comm_enter(call->comm);
    return ncclSuccess;
}

static ncclResult_t submit_profiled(group *open, nccl_call *call)
{
    if (open->depth > 0) {
        nccl_profiler_note_call(call, &open->event, open->depth);
        return keep(open, call);
    }
    nccl_group_event event = {0};
    nccl_comm_enter(call->comm);
    nccl_profiler_note_call(call, &event, 0);
    nccl_profiler_note_end(&event);
    nccl_profiler_follow(call, 1);
    const ncclResult_t result = nccl_call_issue(call);
    nccl_profiler_follow(NULL, 0);
    nccl_profiler_note_return(&event);
    nccl_comm_leave(call->comm);
    return result;
}

/* The core holds the host until all ranks have made a communicator's first collective, or one on the copy engines. */
static bool would_block(const nccl_call *call)
{
    const bool only_moves = call->verb >= NCCL_VERB_BROADCAST;
    return !call->comm->is_blocking && !nccl_verb_is_message(call->verb) &&
           (!call->comm->has_met || (only_moves && (call->options.flags & COVEY_CALL_COPY_ENGINE)));
}

ncclResult_t nccl_group_submit(nccl_call *call)
{
    group *open = &own;
    if (open->depth == 0 && would_block(call)) { /* a group's end can go to the background */
        ncclGroupStart();
        nccl_group_note(call->comm->plugins ? submit_profiled(open, call) : keep(open, call));
        return ncclGroupEnd();
    }
    if (call->comm->plugins) {
        return submit_profiled(open, call);
    }
    if (open->depth > 0) {
        return keep(open, call);
    }
    nccl_comm_enter(call->comm);
    const ncclResult_t result = nccl_call_issue(call);
    nccl_comm_leave(call->comm);
    return result;
}

static ncclResult_t issue(nccl_call *calls, size_t count)
{
    if (count <= 1) {
        return count ? nccl_call_issue(calls) : ncclSuccess;
    }
    NCCL_TRY(nccl_from_core("ncclGroupEnd", covey_group_begin()));
    for (size_t index = 0; index < count; index++) {
        const ncclResult_t result = nccl_call_issue(&calls[index]);
        if (result != ncclSuccess) {
            covey_group_cancel();
            return result;
        }
    }
    NCCL_TRY(nccl_from_core("ncclGroupEnd", covey_group_end(NULL)));
    return nccl_average_finish(calls, count);
}

static ncclResult_t issue_profiled(nccl_call *calls, size_t count)
{
    nccl_profiler_follow(calls, count);
    const ncclResult_t result = issue(calls, count);
    nccl_profiler_follow(NULL, 0);
    return result;
}

static void leave_calls(group *closed)
{
    for (; closed->count > 0; closed->count--) {
        nccl_comm_leave(closed->calls[closed->count - 1].comm);
    }
}

static ncclResult_t drop(group *closed, ncclResult_t result)
{
    leave_calls(closed);
    for (int kind = 0; kind < STAGES; kind++) {
        nccl_tasks_drop(closed->first[kind], result);
    }
    return result;
}

static ncclResult_t run(group *closed)
{
    ncclResult_t result =
        closed->first[NCCL_TASK_MEETS] ? nccl_tasks_run_together(closed->first[NCCL_TASK_MEETS]) : ncclSuccess;
    if (result == ncclSuccess) {
        result = (closed->event.owner ? issue_profiled : issue)(closed->calls, closed->count);
    }
    leave_calls(closed);
    for (int kind = NCCL_TASK_PUTS; kind <= NCCL_TASK_WAITS; kind++) {
        if (closed->first[kind] && result == ncclSuccess) {
            result = nccl_tasks_run_in_order(closed->first[kind]);
        } else if (closed->first[kind]) {
            nccl_tasks_drop(closed->first[kind], result);
        }
    }
    if (closed->first[NCCL_TASK_DESTROYS]) {
        const ncclResult_t destroyed = nccl_tasks_run_together(closed->first[NCCL_TASK_DESTROYS]);
        result = result == ncclSuccess ? destroyed : result;
    }
    return result;
}

static ncclResult_t run_copy(void *context)
{
    const ncclResult_t result = run(context);
    free(context);
    return result;
}

/* Returns how many there are, with repeats, and stores them unless `comms` is NULL. */
static size_t list_comms(const group *closed, ncclComm_t *comms)
{
    size_t count = 0;
    for (; count < closed->count; count++) {
        if (comms) {
            comms[count] = closed->calls[count].comm;
        }
    }
    for (int stage = 0; stage < STAGES; stage++) {
        for (const nccl_task *task = closed->first[stage]; task; task = task->next, count += 2) {
            if (comms) {
                comms[count] = task->comm;
                comms[count + 1] = task->child ? task->child : task->comm;
            }
        }
    }
    return count;
}

static void mark_background(group *closed, bool in_background)
{
    for (int stage = 0; stage < STAGES; stage++) {
        for (nccl_task *task = closed->first[stage]; task; task = task->next) {
            task->in_background = in_background;
        }
    }
}

static ncclResult_t run_in_background(group *closed)
{
    const size_t count = list_comms(closed, NULL);
    group *copy = malloc(sizeof *copy + closed->count * sizeof(nccl_call) + count * sizeof(ncclComm_t));
    if (!copy) {
        return drop(closed, nccl_fail_memory("ncclGroupEnd"));
    }
    *copy = *closed;
    copy->calls = (nccl_call *)(copy + 1);
    for (size_t index = 0; index < closed->count; index++) {
        copy->calls[index] = closed->calls[index];
    }
    ncclComm_t *comms = (ncclComm_t *)(copy->calls + copy->count);
    list_comms(closed, comms);
    mark_background(closed, true);
    const ncclResult_t result = nccl_background_start(comms, count, run_copy, copy);
    if (result == ncclInProgress) {
        return result;
    }
    free(copy);
    mark_background(closed, false);
    return drop(closed, result);
}

/* Leaves the thread with no group, so that a task may begin one. */
static group take(group *open)
{
    const group closed = *open;
    *open = (group){.calls = closed.calls, .capacity = closed.capacity};
    return closed;
}

/* Notes that its communicators meet. A thread's own default stream cannot be reached from the background. */
static bool goes_behind(const group *closed)
{
    if (closed->has_blocking || closed->first[NCCL_TASK_DESTROYS]) {
        return false;
    }
    bool waits = closed->first[NCCL_TASK_MEETS] != NULL, can_move = true;
    for (size_t index = 0; index < closed->count; index++) {
        const nccl_call *call = &closed->calls[index];
        waits |= would_block(call);
        can_move &= call->options.stream != PER_THREAD_STREAM;
        call->comm->has_met |= !nccl_verb_is_message(call->verb);
    }
    return waits && can_move;
}

static ncclResult_t end(group *open)
{
    group closed = take(open);
    if (closed.error != ncclSuccess) {
        return drop(&closed, closed.error);
    }
    return goes_behind(&closed) ? run_in_background(&closed) : run(&closed);
}

static ncclResult_t end_profiled(group *open)
{
    const nccl_group_event event = open->event;
    nccl_profiler_note_end(&event);
    const ncclResult_t result = end(open);
    nccl_profiler_note_return(&event);
    return result;
}

ncclResult_t nccl_task_submit(nccl_task *task)
{
    group *open = &own;
    task->next = NULL;
    task->has_run = task->in_background = false;
    const bool is_odd = task->comm->is_blocking ? open->has_non_blocking : open->has_blocking;
    if (task->kind == NCCL_TASK_MEETS && is_odd && !open->first[NCCL_TASK_DESTROYS]) {
        nccl_tasks_drop(task, ncclInvalidArgument);
        return nccl_group_note(nccl_fail(ncclInvalidArgument,
                                         "a group has both blocking and non-blocking communicators; "
                                         "give each kind a group of its own"));
    }
    join(open, task->comm);
    nccl_task **last = &open->last[task->kind];
    *(*last ? &(*last)->next : &open->first[task->kind]) = task;
    *last = task;
    return open->depth > 0 ? ncclSuccess : end(open);
}

ncclResult_t ncclGroupStart(void)
{
    own.depth++;
    return ncclSuccess;
}
NCCL_EXPORT(ncclGroupStart);

ncclResult_t ncclGroupEnd(void)
{
    group *open = &own;
    if (open->depth == 0) {
        return nccl_fail(ncclInvalidUsage, "ncclGroupEnd: this thread has no open group; call ncclGroupStart first");
    }
    return --open->depth > 0 ? ncclSuccess : open->event.owner ? end_profiled(open) : end(open);
}
NCCL_EXPORT(ncclGroupEnd);

/* Nothing is queued on a stream. Creations and the like do run, as under NCCL. */
ncclResult_t ncclGroupSimulateEnd(ncclSimInfo_t *info)
{
    group *open = &own;
    if (!info || open->depth != 1 || open->error != ncclSuccess) {
        return ncclGroupEnd();
    }
    if (info->size < offsetof(ncclSimInfo_t, version) || info->magic != NCCL_SIM_INFO_MAGIC) {
        open->error = nccl_fail(
            ncclInvalidArgument,
            "%s: the size or magic of simInfo is wrong; initialise it with NCCL_SIM_INFO_INITIALIZER", __func__);
    } else if (info->size >= offsetof(ncclSimInfo_t, estimatedTime) + sizeof(float)) {
        open->error = nccl_estimate(open->calls, open->count, &info->estimatedTime);
    }
    leave_calls(open);
    for (int kind = NCCL_TASK_PUTS; kind <= NCCL_TASK_WAITS; kind++) {
        nccl_tasks_drop(open->first[kind], open->error);
        open->first[kind] = NULL;
    }
    return ncclGroupEnd();
}
NCCL_EXPORT(ncclGroupSimulateEnd);
