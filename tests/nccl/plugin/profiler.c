/* A profiler for NCCL, built once for each PROFILER_VERSION. It declares the interface by itself, and spells the events
 * of all versions alike. TEST_PROFILER gives its mask, or makes it fail, as "init". */
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>

#include "journal.h"

#define V PROFILER_VERSION

EXPORTED char profiler_journal[JOURNAL_BYTES];
EXPORTED char channel_journal[JOURNAL_BYTES]; /* of the events that come late, on another thread */
EXPORTED uint64_t profiler_comm_id;
EXPORTED const char *profiler_base; /* buffers are noted as offsets from here */
EXPORTED int *profiler_mask;

#if V == 1
typedef uint8_t word;
#define SPELL(names, value) (names)[value]
static const char *const functions[] = {"Broadcast", "Reduce",   "AllGather", "ReduceScatter",
                                        "AllReduce", "SendRecv", "Send",      "Recv"};
static const char *const types[] = {[7] = "ncclFloat32"};
static const char *const algorithms[] = {"TREE", "RING"};
static const char *const protocols[] = {"LL", "LL128", "SIMPLE"};
#else
typedef const char *word;
#define SPELL(names, value) (value)
#endif

typedef struct collective {
#if V <= 3
    const char *name;
    uint64_t id;
#endif
    uint64_t sequence;
    word function;
    const char *input, *output;
    size_t count;
    int root;
    word type;
#if V == 1
    uint32_t op;
#endif
#if V <= 2
    size_t traffic;
#endif
    uint8_t channels, warps;
    word algorithm, protocol;
    void *group;         /* from 5 */
    const char *variant; /* from 7 */
    bool is_symmetric;
    uint64_t tag;
} collective;

typedef struct message {
#if V <= 3
    const char *name;
    uint64_t id;
#endif
    word function;
    const char *buffer;
    word type;
    size_t count;
    int peer;
    uint8_t channels; /* from 4 */
    void *group;      /* from 5 */
} message;

typedef struct descriptor {
#if V >= 5
    uint64_t kind;
#else
    uint8_t kind;
#endif
    void *parent;
    int rank;
    union {
        collective collective;
        message message;
        struct {
            bool is_captured;
            int depth;
        } group_api;
        struct {
            const char *function;
            size_t count;
            const char *type;
            int root;
            void *stream;
            bool is_captured;
            uint64_t tag; /* from 7 */
        } collective_api;
        struct {
            const char *function;
            size_t count;
            const char *type;
            void *stream;
        } message_api;
        void *stream;
        struct {
            uint8_t index;
            uint64_t time; /* from 4 */
        } channel;
    };
} descriptor;

typedef struct event {
    int number; /* 0 for a channel */
    uint64_t begin;
} event;

static event events[1024];
static atomic_int taken, numbered;

static int number_of(const void *handle)
{
    return handle ? ((const event *)handle)->number : 0;
}

#if V >= 5
static int open_comm(void **context, uint64_t id, int *mask, const char *name, int hosts, int size, int rank,
                     logger say)
#elif V == 4
static int open_comm(void **context, int *mask, const char *name, uint64_t id, int hosts, int size, int rank,
                     logger say)
#else
static int open_comm(void **context, int *mask)
#endif
{
    const char *told = getenv("TEST_PROFILER");
    if (told && strcmp(told, "init") == 0) {
        return 2;
    }
    *mask = told ? (int)strtol(told, NULL, 0) : 0x7fff;
    *context = events;
    profiler_mask = mask;
#if V >= 4
    note(profiler_journal, "init rank=%d size=%d hosts=%d name=%s\n", rank, size, hosts, name ? name : "");
    say(3, 1, __FILE__, __LINE__, "the test's profiler has %s", "started");
    profiler_comm_id = id;
#else
    note(profiler_journal, "init\n");
#endif
    return 0;
}

static void note_task(const descriptor *told)
{
    const collective *call = &told->collective;
    const message *sent = &told->message;
    if (told->kind == 2) {
        note(profiler_journal, "%s sequence=%llu %zu %s root=%d at=%td,%td %s/%s channels=%d",
             SPELL(functions, call->function), (unsigned long long)call->sequence, call->count,
             SPELL(types, call->type), call->root, call->input - profiler_base, call->output - profiler_base,
             SPELL(algorithms, call->algorithm), SPELL(protocols, call->protocol), call->channels);
    } else {
        note(profiler_journal, "%s %zu %s peer=%d at=%td", SPELL(functions, sent->function), sent->count,
             SPELL(types, sent->type), sent->peer, sent->buffer - profiler_base);
    }
    note(profiler_journal, " rank=%d", told->rank);
    if (V >= 5) {
        note(profiler_journal, " group=%d", number_of(told->kind == 2 ? call->group : sent->group));
    }
    if (V >= 7 && told->kind == 2) {
        note(profiler_journal, " variant=%s tag=%d", call->variant, (int)call->tag);
    }
}

static int start(void *context, void **handle, const descriptor *told)
{
    event *made = *handle = &((event *)context)[taken++];
    if (told->kind == 64) {
        made->begin = V >= 4 ? told->channel.time : 0;
        note(channel_journal, "channel %d of %d", told->channel.index, number_of(told->parent));
        return 0;
    }
    made->number = ++numbered;
    note(profiler_journal, "%d<%d ", made->number, number_of(told->parent));
    const uint64_t kind = told->kind;
    if (kind == 1) {
        note(profiler_journal, "Group");
    } else if (kind == 2 || kind == 4) {
        note_task(told);
    } else if (kind == 256) {
        note(profiler_journal, "GroupApi depth=%d captured=%d", told->group_api.depth, told->group_api.is_captured);
    } else if (kind == 512) {
        note(profiler_journal, "CollApi %s %zu %s root=%d stream=%d captured=%d tag=%d", told->collective_api.function,
             told->collective_api.count, told->collective_api.type, told->collective_api.root,
             told->collective_api.stream != NULL, told->collective_api.is_captured,
             V >= 7 ? (int)told->collective_api.tag : 0);
    } else if (kind == 1024) {
        note(profiler_journal, "P2pApi %s %zu %s stream=%d", told->message_api.function, told->message_api.count,
             told->message_api.type, told->message_api.stream != NULL);
    } else {
        note(profiler_journal, kind == 2048 ? "Launch stream=%d" : "unknown %d", told->stream != NULL);
    }
    note(profiler_journal, "\n");
    return 0;
}

static int stop(const event *handle)
{
    if (handle->number == 0) {
        note(channel_journal, "\n");
    } else {
        note(profiler_journal, "stop %d\n", handle->number);
    }
    return 0;
}

static int record(const event *handle, int state, const uint64_t *time)
{
    if (state == 22) {
        note(channel_journal, handle->begin != 0 && *time >= handle->begin ? " timed" : " with bad times");
    } else {
        note(profiler_journal, "state %d of %d\n", state, handle->number);
    }
    return 0;
}

static int close_comm(const void *context)
{
    note(profiler_journal, context == events ? "finalize\n" : "finalize of a stranger\n");
    return 0;
}

typedef void (*function)(void);

EXPORTED const struct {
    const char *name;
    function functions[5];
} VERSIONED(ncclProfiler, PROFILER_VERSION) = {
    "Test", {(function)open_comm, (function)start, (function)stop, (function)record, (function)close_comm}};
