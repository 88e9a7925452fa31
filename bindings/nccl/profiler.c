/* The API's events are told as the program makes its calls. The others come from the core's events: a call's begin is
 * matched with the calls that its thread is issuing, so no other user of the core is heard of. The calls of a group on
 * one communicator form a batch, which is told once all have ended, when their algorithms are known. A timed task then
 * waits for its GPU times, and a captured one is told anew with those of each replay.
 *
 * Ends and times come on any thread. A profile's lock guards its batches and tasks, and is taken under the list's. */
#include "profiler.h"

#include <pthread.h>
#include <stdlib.h>

#include "covey_plugin.h"
#include "plugin_driver.h"
#include "plugin_library.h"
#include "profiler_table.h"

#define BUCKETS 1024
#define MOST_WAITING 65536               /* so many tasks later, one's GPU times count as lost */
#define FIRST_REPLAY (UINT64_C(1) << 32) /* replays are seen late, so ranks could not number them alike among calls */

/* A collective or a message, as NCCL would run it. */
typedef struct task {
    struct task *next; /* in its batch, and then in its bucket */
    nccl_event event;
    void *handle;
    int mask;
    uint64_t id, launch; /* the core's; `launch` is 0 unless times will come */
    uint64_t number;
    uint64_t early_begin, early_end; /* the times for `id`, if they came before the batch was told */
} task;

typedef struct batch {
    struct batch *next;
    uint64_t group; /* the core's id, while more calls may join; otherwise 0 */
    int open_calls;
    void *launch_handle;
    task *first, **end;
    task *ending; /* where the search for the next call that ends starts */
} batch;

typedef struct nccl_plugins {
    struct nccl_plugins *next;
    uint64_t handle; /* the core's */
    nccl_profiler_context context;
    pthread_mutex_t lock;
    uint64_t sequences[NCCL_TUNED_FUNCTIONS], replays[NCCL_TUNED_FUNCTIONS];
    uint64_t tasks_kept;
    batch *batches; /* the newest first */
    task *waiting[BUCKETS];
} profile;

static const int functions[] = {
    [NCCL_VERB_ALL_REDUCE] = NCCL_FUNCTION_ALL_REDUCE,
    [NCCL_VERB_REDUCE] = NCCL_FUNCTION_REDUCE,
    [NCCL_VERB_REDUCE_SCATTER] = NCCL_FUNCTION_REDUCE_SCATTER,
    [NCCL_VERB_BROADCAST] = NCCL_FUNCTION_BROADCAST,
    [NCCL_VERB_ALL_GATHER] = NCCL_FUNCTION_ALL_GATHER,
    [NCCL_VERB_ALL_TO_ALL] = NCCL_FUNCTION_ALL_TO_ALL,
    [NCCL_VERB_GATHER] = NCCL_FUNCTION_GATHER,
    [NCCL_VERB_SCATTER] = NCCL_FUNCTION_SCATTER,
    [NCCL_VERB_SEND] = NCCL_FUNCTION_SEND,
    [NCCL_VERB_RECV] = NCCL_FUNCTION_RECV,
};

static const char *plugin_name; /* NULL if there is none */
static pthread_mutex_t list_lock = PTHREAD_MUTEX_INITIALIZER;
static profile *profiles;
static _Thread_local nccl_call *issued, *issued_end;

/* Returns it locked, or NULL if it has been closed or is not the layer's. */
static profile *lock_profile(uint64_t handle)
{
    pthread_mutex_lock(&list_lock);
    profile *found = profiles;
    while (found && found->handle != handle) {
        found = found->next;
    }
    if (found) {
        pthread_mutex_lock(&found->lock);
    }
    pthread_mutex_unlock(&list_lock);
    return found;
}

static void free_tasks(task *first)
{
    while (first) {
        task *next = first->next;
        free(first);
        first = next;
    }
}

/* NCCL drops an empty collective before its profiler hears of it. Here one may still hold the times of a launch. */
static bool is_unseen(const nccl_call *call)
{
    return call->count == 0 && !nccl_verb_is_message(call->verb);
}

static nccl_event describe(const nccl_call *call)
{
    return (nccl_event){.function = functions[call->verb],
                        .type = call->type,
                        .input = call->input,
                        .output = call->output,
                        .count = call->count,
                        .peer = call->peer,
                        .stream = call->options.stream,
                        .tag = call->profiler_tag,
                        .is_captured = call->profiled.is_captured};
}

/* ---- Telling ---------------------------------------------------------------------------------------------------- */

/* The tasks of a list, in a group of their own. `replays` says which: the captured ones, or the others. */
static void tell_tasks(profile *self, task *first, bool replays)
{
    int mask = 0;
    for (const task *each = first; each; each = each->next) {
        mask |= each->event.is_captured == replays ? each->mask : 0;
    }
    const nccl_event described = {.kind = NCCL_EVENT_GROUP};
    void *group = mask & NCCL_EVENT_GROUP ? nccl_event_start(&self->context, &described) : NULL;
    for (task *each = first; each; each = each->next) {
        if (replays && each->event.kind == NCCL_EVENT_COLLECTIVE) {
            each->event.sequence = FIRST_REPLAY + self->replays[each->event.function]++;
        }
        const bool is_wanted = each->event.is_captured == replays && (each->mask & each->event.kind);
        each->event.group = group;
        each->handle = is_wanted ? nccl_event_start(&self->context, &each->event) : NULL;
    }
    for (const task *each = first; each; each = each->next) {
        nccl_event_stop(each->handle);
    }
    nccl_event_stop(group);
}

/* Covey times a launch as a whole, which is told as channel 0. */
static void tell_times(const profile *self, const task *timed, uint64_t begin, uint64_t end)
{
    if (timed->handle) {
        const nccl_event described = {.kind = NCCL_EVENT_CHANNEL, .parent = timed->handle, .time = begin};
        void *channel = nccl_event_start(&self->context, &described);
        nccl_event_record(channel, NCCL_STATE_CHANNEL_STOP, end);
        nccl_event_stop(channel);
    }
}

static void keep_waiting(profile *self, task *kept)
{
    kept->number = self->tasks_kept++;
    kept->next = NULL;
    task **link = &self->waiting[kept->launch % BUCKETS];
    while (*link) {
        task *other = *link;
        if (!other->event.is_captured && kept->number - other->number > MOST_WAITING) {
            *link = other->next;
            free(other);
        } else {
            link = &other->next;
        }
    }
    *link = kept;
}

static void hear_times(profile *self, uint64_t launch, uint64_t begin, uint64_t end)
{
    task *covered = NULL;
    task **last = &covered;
    for (task **link = &self->waiting[launch % BUCKETS]; *link;) {
        task *each = *link;
        if (each->launch == launch) {
            *link = each->next;
            each->next = NULL;
            *last = each;
            last = &each->next;
        } else {
            link = &each->next;
        }
    }
    const bool is_replay = covered && covered->event.is_captured;
    if (is_replay) {
        tell_tasks(self, covered, true);
    }
    for (const task *each = covered; each; each = each->next) {
        tell_times(self, each, begin, end);
    }
    if (is_replay) {
        *last = self->waiting[launch % BUCKETS];
        self->waiting[launch % BUCKETS] = covered;
    } else {
        free_tasks(covered);
    }
}

static void tell_batch(profile *self, batch *ended)
{
    tell_tasks(self, ended->first, false);
    nccl_event_stop(ended->launch_handle);
    task *early = NULL; /* those that hold times; each comes before the other tasks of its launch */
    for (task *each = ended->first, *next = NULL; each; each = next) {
        next = each->next;
        if (each->early_end != 0) {
            each->next = early;
            early = each;
        }
        const task *timer = early;
        while (timer && timer->id != each->launch) {
            timer = timer->next;
        }
        if (timer) {
            tell_times(self, each, timer->early_begin, timer->early_end);
        }
        if (each != early && each->launch != 0 && !timer) {
            keep_waiting(self, each);
        } else if (each != early) {
            free(each);
        }
    }
    free_tasks(early);
}

/* ---- The core's events ------------------------------------------------------------------------------------------ */

static void add_task(batch *target, const nccl_call *call, uint64_t id, nccl_event event)
{
    task *made = malloc(sizeof *made);
    if (made) {
        event.parent = call->profiled.event;
        *made = (task){.event = event, .mask = call->profiled.mask, .id = id};
        *target->end = made;
        target->end = &made->next;
    }
}

static void add_message(batch *target, const nccl_call *call, uint64_t id, int function, int piece, int peer)
{
    const char *buffer = function == NCCL_FUNCTION_SEND ? call->input : call->output;
    nccl_event event = describe(call);
    event.kind = NCCL_EVENT_MESSAGE;
    event.function = function;
    event.input = buffer ? buffer + (size_t)piece * call->count * covey_type_size(call->type) : NULL;
    event.peer = peer;
    add_task(target, call, id, event);
}

/* NCCL makes an all-to-all, a gather and a scatter of messages, and its profilers know them only as those. */
static void add_tasks(profile *self, batch *target, const nccl_call *call, uint64_t id)
{
    const int function = functions[call->verb];
    if (function < NCCL_TUNED_FUNCTIONS) {
        nccl_event event = describe(call);
        event.kind = NCCL_EVENT_COLLECTIVE;
        event.sequence = event.is_captured || is_unseen(call) ? 0 : self->sequences[function]++;
        add_task(target, call, id, event);
        return;
    }
    if (function == NCCL_FUNCTION_SEND || function == NCCL_FUNCTION_GATHER) {
        add_message(target, call, id, NCCL_FUNCTION_SEND, 0, call->peer);
    }
    const bool is_root = call->peer == self->context.rank;
    const bool sends = function == NCCL_FUNCTION_ALL_TO_ALL || (function == NCCL_FUNCTION_SCATTER && is_root);
    const bool receives = function == NCCL_FUNCTION_ALL_TO_ALL || (function == NCCL_FUNCTION_GATHER && is_root);
    for (int rank = 0; (sends || receives) && rank < self->context.size; rank++) {
        if (sends) {
            add_message(target, call, id, NCCL_FUNCTION_SEND, rank, rank);
        }
        if (receives) {
            add_message(target, call, id, NCCL_FUNCTION_RECV, rank, rank);
        }
    }
    if (function == NCCL_FUNCTION_RECV || function == NCCL_FUNCTION_SCATTER) {
        add_message(target, call, id, NCCL_FUNCTION_RECV, 0, call->peer);
    }
}

/* The core keeps the order of a communicator's calls of one kind. */
static const nccl_call *take_issued(const covey_profiler_event *event)
{
    const int function = nccl_function_named(event->call->name);
    while (issued != issued_end && !issued->profiled.is_awaited) {
        issued++;
    }
    for (nccl_call *call = issued; call != issued_end; call++) {
        if (call->profiled.is_awaited && functions[call->verb] == function && call->count == event->call->count &&
            call->comm->plugins->handle == event->comm->handle &&
            (event->call->peer < 0 || event->call->peer == call->peer)) {
            call->profiled.is_awaited = false;
            return call;
        }
    }
    return NULL;
}

static batch *begin_call(profile *self, const nccl_call *call, const covey_profiler_call *begun)
{
    batch *target = self->batches;
    if (!target || begun->group == 0 || target->group != begun->group) {
        target = malloc(sizeof *target);
        if (!target) {
            return NULL;
        }
        *target = (batch){.next = self->batches, .group = begun->group, .end = &target->first};
        self->batches = target;
    }
    if (!target->launch_handle && (call->profiled.mask & NCCL_EVENT_LAUNCH)) {
        const nccl_event launch = {
            .kind = NCCL_EVENT_LAUNCH, .parent = call->profiled.group_event, .stream = call->options.stream};
        target->launch_handle = nccl_event_start(&self->context, &launch);
    }
    target->open_calls++;
    add_tasks(self, target, call, begun->id);
    return target;
}

static void end_call(profile *self, batch *target, const covey_profiler_call *ended)
{
    task *each = target->ending && target->ending->id == ended->id ? target->ending : target->first;
    while (each && each->id != ended->id) {
        each = each->next;
    }
    for (; each && each->id == ended->id; each = each->next) {
        const bool is_timed = (ended->flags & COVEY_PROFILER_TIMED) && (each->mask & NCCL_EVENT_CHANNEL);
        each->launch = is_timed ? ended->launch : 0;
        each->event.is_captured |= (ended->flags & COVEY_PROFILER_CAPTURED) != 0;
        each->event.method = nccl_method_of(ended->algorithm, ended->protocol, self->context.hosts > 1);
        each->event.variant = ended->algorithm;
        /* Profilers keep an event until each of its channels has been told. */
        each->event.channels = is_timed || !(each->mask & NCCL_EVENT_CHANNEL) ? 1 : 0;
    }
    target->ending = each;
    target->group = 0;
    if (--target->open_calls == 0) {
        batch **link = &self->batches;
        while (*link != target) {
            link = &(*link)->next;
        }
        *link = target->next;
        tell_batch(self, target);
        free(target);
    }
}

static void on_call_event(const covey_profiler_event *event, void *context)
{
    (void)context;
    const bool begins = event->kind == COVEY_EVENT_CALL_BEGIN;
    const nccl_call *call = begins ? take_issued(event) : NULL;
    *event->scratch = begins ? 0 : *event->scratch;
    profile *self = call || *event->scratch != 0 ? lock_profile(event->comm->handle) : NULL;
    if (!self) {
        return;
    }
    if (call) {
        *event->scratch = (uintptr_t)begin_call(self, call, event->call);
    } else {
        end_call(self, (batch *)(uintptr_t)*event->scratch, event->call);
    }
    pthread_mutex_unlock(&self->lock);
}

static task *find_untold(const profile *self, uint64_t id)
{
    for (const batch *open = self->batches; open; open = open->next) {
        for (task *each = open->first; each; each = each->next) {
            if (each->id == id) {
                return each;
            }
        }
    }
    return NULL;
}

static void on_gpu_times(const covey_profiler_event *event, void *context)
{
    (void)context;
    profile *self = event->id != 0 ? lock_profile(event->comm->handle) : NULL;
    if (!self) {
        return;
    }
    task *untold = find_untold(self, event->id);
    if (untold) {
        untold->early_begin = event->gpu_begin;
        untold->early_end = event->time;
    } else {
        hear_times(self, event->id, event->gpu_begin, event->time);
    }
    pthread_mutex_unlock(&self->lock);
}

static bool listen_to_core(const char *name, uint64_t mask, void (*on_event)(const covey_profiler_event *, void *))
{
    const covey_profiler profiler = {.size = sizeof profiler, .mask = mask, .on_event = on_event};
    const covey_plugin adapter = {.size = sizeof adapter, .abi = COVEY_PLUGIN_ABI, .name = name, .profiler = &profiler};
    if (covey_plugin_register(&adapter) != COVEY_OK) {
        nccl_plugin_warn(plugin_name, "going on without the %s: %s", name, covey_error_message());
        return false;
    }
    return true;
}

static void start_timing(void)
{
    listen_to_core("NCCL profiler's GPU times", COVEY_EVENT_GPU_TIMES, on_gpu_times);
}

/* Times cost the GPU something, so they are asked for only once the plugin wants them. */
static int current_mask(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    const int mask = nccl_profiler_table_mask();
    if (mask & NCCL_EVENT_CHANNEL) {
        pthread_once(&once, start_timing);
    }
    return mask;
}

/* ---- The API's events ------------------------------------------------------------------------------------------- */

void nccl_profiler_note_call(nccl_call *call, nccl_group_event *group, int depth)
{
    const int function = functions[call->verb];
    const profile *self = call->comm->plugins;
    const int mask = is_unseen(call) ? 0 : current_mask();
    call->profiled = (nccl_profiled_call){
        .mask = mask, .is_awaited = true, .is_captured = nccl_stream_is_capturing(call->options.stream)};
    nccl_event event = describe(call);
    group->owner = group->handle ? group->owner : self->handle;
    if (!group->handle && (mask & NCCL_EVENT_GROUP_API)) {
        event.kind = NCCL_EVENT_GROUP_API;
        event.depth = depth + 1; /* NCCL counts the call as a group */
        group->handle = nccl_event_start(&self->context, &event);
        nccl_event_record(group->handle, NCCL_STATE_GROUP_START_RETURNS, 0);
    }
    event.kind = function < NCCL_TUNED_FUNCTIONS ? NCCL_EVENT_COLLECTIVE_API : NCCL_EVENT_MESSAGE_API;
    event.parent = call->profiled.group_event = group->handle;
    if (mask & event.kind) {
        call->profiled.event = nccl_event_start(&self->context, &event);
        nccl_event_stop(call->profiled.event);
    }
}

/* A group may destroy its owner, and the plugin has then freed the event. */
void nccl_profiler_note_end(const nccl_group_event *group)
{
    profile *owner = group->handle ? lock_profile(group->owner) : NULL;
    if (owner) {
        nccl_event_record(group->handle, NCCL_STATE_GROUP_END_BEGINS, 0);
        pthread_mutex_unlock(&owner->lock);
    }
}

void nccl_profiler_note_return(const nccl_group_event *group)
{
    profile *owner = group->handle ? lock_profile(group->owner) : NULL;
    if (owner) {
        nccl_event_stop(group->handle);
        pthread_mutex_unlock(&owner->lock);
    }
}

void nccl_profiler_follow(nccl_call *calls, size_t count)
{
    issued = calls;
    issued_end = calls ? calls + count : NULL;
}

/* ---- Communicators ---------------------------------------------------------------------------------------------- */

static void load(void)
{
    plugin_name = nccl_profiler_table_load();
    if (plugin_name && !listen_to_core("NCCL profiler", COVEY_EVENT_CALL_BEGIN | COVEY_EVENT_CALL_END, on_call_event)) {
        plugin_name = NULL;
    }
}

void nccl_profiler_open(ncclComm_t comm)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    static atomic_bool has_warned;
    pthread_once(&once, load);
    const covey_profiler_comm *seen = NULL;
    if (!plugin_name || covey_profiler_comm_of(comm->core, &seen) != COVEY_OK) {
        return;
    }
    profile *self = calloc(1, sizeof *self);
    if (!self) {
        return;
    }
    self->handle = seen->handle;
    self->context = (nccl_profiler_context){.name = comm->config.commName,
                                            .id = seen->id,
                                            .rank = seen->rank,
                                            .size = seen->rank_count,
                                            .hosts = covey_comm_host_count(comm->core)};
    const bool has_entered = nccl_device_enter(comm->device);
    const int result = nccl_profiler_table_open(&self->context);
    if (has_entered) {
        nccl_device_leave(comm->device);
    }
    if (result != 0) {
        if (!atomic_exchange(&has_warned, true)) {
            nccl_plugin_warn(plugin_name,
                             "its init failed with error %d, so going on without it; NCCL_DEBUG=INFO shows its log",
                             result);
        }
        free(self);
        return;
    }
    current_mask();
    pthread_mutex_init(&self->lock, NULL);
    pthread_mutex_lock(&list_lock);
    self->next = profiles;
    profiles = self;
    pthread_mutex_unlock(&list_lock);
    comm->plugins = self;
}

void nccl_profiler_close(ncclComm_t comm)
{
    profile *self = comm->plugins;
    if (!self) {
        return;
    }
    comm->plugins = NULL;
    pthread_mutex_lock(&list_lock);
    profile **link = &profiles;
    while (*link != self) {
        link = &(*link)->next;
    }
    *link = self->next;
    pthread_mutex_lock(&self->lock); /* waits for the last thread that found it */
    pthread_mutex_unlock(&self->lock);
    pthread_mutex_unlock(&list_lock);

    for (batch *open = self->batches, *next = NULL; open; open = next) {
        next = open->next;
        nccl_event_stop(open->launch_handle);
        free_tasks(open->first);
        free(open);
    }
    for (int bucket = 0; bucket < BUCKETS; bucket++) {
        free_tasks(self->waiting[bucket]);
    }
    nccl_profiler_table_close(&self->context);
    pthread_mutex_destroy(&self->lock);
    free(self);
}
