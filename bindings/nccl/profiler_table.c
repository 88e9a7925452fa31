#include "profiler_table.h"

#include <pthread.h>
#include <string.h>

#include "interface.h"
#include "log.h"
#include "plugin_library.h"

enum { WARPS = 16 }; /* of a block of Covey's kernels */

/* From version 4 on, fields are only appended. Version 1 has numbers where the others have names. */
typedef union details {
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
        uint64_t tag;
    } collective_api;
    struct {
        const char *function;
        size_t count;
        const char *type;
        void *stream;
        bool is_captured;
        uint64_t tag;
    } message_api;
    void *launch_stream;
    struct {
        uint8_t index;
        uint64_t time;
    } channel;
    struct {
        uint64_t sequence;
        const char *function;
        const void *input;
        void *output;
        size_t count;
        int root;
        const char *type;
        uint8_t channels, warps;
        const char *algorithm, *protocol;
        void *group;
        const char *variant;
        bool is_symmetric;
        uint64_t tag;
    } collective;
    struct {
        const char *function;
        const void *buffer;
        const char *type;
        size_t count;
        int peer;
        uint8_t channels;
        void *group;
        uint64_t tag;
    } message;
    struct {
        uint64_t sequence;
        const char *function;
        const void *input;
        void *output;
        size_t count;
        int root;
        const char *type;
        size_t traffic;
        uint8_t channels, warps;
        const char *algorithm, *protocol;
    } collective_v2;
    struct {
        uint64_t sequence;
        uint8_t function;
        const void *input;
        void *output;
        size_t count;
        int root;
        uint8_t type;
        uint32_t op;
        size_t traffic;
        uint8_t channels, warps, algorithm, protocol;
        int is_collnet, is_nvls;
    } collective_v1;
    struct {
        uint8_t function;
        const void *buffer;
        uint8_t type;
        size_t count;
        int peer;
    } message_v1;
} details;

typedef struct descriptor {
    uint64_t kind; /* one byte and padding before version 5 */
    void *parent;
    int rank;
    union {
        details details;
        struct { /* collectives and messages before version 4 */
            const char *name;
            uint64_t id;
            details details;
        } named;
    };
} descriptor;

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "older tables read the kind's first byte");

typedef struct profiler_table {
    const char *name;
    union {
        int (*v1)(void **context, int *mask);
        int (*v4)(void **context, int *mask, const char *name, uint64_t id, int hosts, int size, int rank,
                  nccl_plugin_logger log);
        int (*v5)(void **context, uint64_t id, int *mask, const char *name, int hosts, int size, int rank,
                  nccl_plugin_logger log);
    } open;
    int (*start)(void *context, void **handle, descriptor *event);
    int (*stop)(void *handle);
    int (*record)(void *handle, int state, uint64_t *time);
    int (*close)(void *context);
} profiler_table;

static const struct {
    const char *name;
    uint8_t number;
} types[] = {
    [COVEY_INT8] = {"ncclInt8", ncclInt8},
    [COVEY_UINT8] = {"ncclUint8", ncclUint8},
    [COVEY_INT32] = {"ncclInt32", ncclInt32},
    [COVEY_UINT32] = {"ncclUint32", ncclUint32},
    [COVEY_INT64] = {"ncclInt64", ncclInt64},
    [COVEY_UINT64] = {"ncclUint64", ncclUint64},
    [COVEY_FLOAT8_E4M3] = {"ncclFloat8e4m3", ncclFloat8e4m3},
    [COVEY_FLOAT8_E5M2] = {"ncclFloat8e5m2", ncclFloat8e5m2},
    [COVEY_FLOAT16] = {"ncclFloat16", ncclFloat16},
    [COVEY_BFLOAT16] = {"ncclBfloat16", ncclBfloat16},
    [COVEY_FLOAT32] = {"ncclFloat32", ncclFloat32},
    [COVEY_FLOAT64] = {"ncclFloat64", ncclFloat64},
};
static const char *const functions[NCCL_FUNCTIONS] = {"Broadcast", "Reduce",   "AllGather", "ReduceScatter",
                                                      "AllReduce", "SendRecv", "Send",      "Recv",
                                                      "AlltoAll",  "Scatter",  "Gather"};
static const char *const algorithms[NCCL_ALGORITHMS] = {"TREE",      "RING", "COLLNET_DIRECT", "COLLNET_CHAIN", "NVLS",
                                                        "NVLS_TREE", "PAT"};
static const char *const protocols[NCCL_PROTOCOLS] = {"LL", "LL128", "SIMPLE"};

static const profiler_table *table;
static int version;
static int activation_mask; /* one for the process; the plugin may keep its address, and change it at any time */

/* Ranks that are threads open and close together, and NCCL's own example drops a rank that meets another there. */
static pthread_mutex_t opening_lock = PTHREAD_MUTEX_INITIALIZER;

const char *nccl_profiler_table_load(void)
{
    static const nccl_plugin_kind kind = {"NCCL_PROFILER_PLUGIN", "libnccl-profiler", "ncclProfiler", 1, 7};
    const nccl_plugin plugin = nccl_plugin_find(&kind);
    table = plugin.table;
    version = plugin.version;
    if (table && (!table->open.v1 || !table->start || !table->stop)) {
        nccl_plugin_warn(plugin.name, "its table lacks init, startEvent or stopEvent, so going on without it");
        return NULL;
    }
    return plugin.name;
}

int nccl_profiler_table_open(nccl_profiler_context *self)
{
    pthread_mutex_lock(&opening_lock);
    const int result = version >= 5   ? table->open.v5(&self->context, self->id, &activation_mask, self->name,
                                                       self->hosts, self->size, self->rank, nccl_plugin_log)
                       : version == 4 ? table->open.v4(&self->context, &activation_mask, self->name, self->id,
                                                       self->hosts, self->size, self->rank, nccl_plugin_log)
                                      : table->open.v1(&self->context, &activation_mask);
    pthread_mutex_unlock(&opening_lock);
    return result;
}

/* As NCCL, it does not finalize a context that is NULL. */
void nccl_profiler_table_close(const nccl_profiler_context *self)
{
    if (self->context && table->close) {
        pthread_mutex_lock(&opening_lock);
        table->close(self->context);
        pthread_mutex_unlock(&opening_lock);
    }
}

int nccl_profiler_table_mask(void)
{
    enum { TASKS = NCCL_EVENT_COLLECTIVE | NCCL_EVENT_MESSAGE };
    int mask = __atomic_load_n(&activation_mask, __ATOMIC_RELAXED);
    mask |= mask & (NCCL_EVENT_PROXY_OP | NCCL_EVENT_PROXY_STEP | NCCL_EVENT_CHANNEL | NCCL_EVENT_NET) ? TASKS : 0;
    mask |= mask & NCCL_EVENT_COLLECTIVE ? NCCL_EVENT_GROUP | NCCL_EVENT_COLLECTIVE_API : 0;
    mask |= mask & NCCL_EVENT_MESSAGE ? NCCL_EVENT_GROUP | NCCL_EVENT_MESSAGE_API : 0;
    if (version < 5) {
        return mask & (NCCL_EVENT_GROUP | TASKS | (version >= 3 ? NCCL_EVENT_CHANNEL : 0));
    }
    const int in_group_api = NCCL_EVENT_GROUP | NCCL_EVENT_COLLECTIVE_API | NCCL_EVENT_MESSAGE_API | NCCL_EVENT_LAUNCH;
    return mask & in_group_api ? mask | NCCL_EVENT_GROUP_API : mask;
}

/* ---- Events ----------------------------------------------------------------------------------------------------- */

static void describe_collective(const nccl_event *event, details *out)
{
    const nccl_method method = event->method;
    const uint8_t channels = (uint8_t)event->channels;
    if (version == 1) {
        out->collective_v1 = (__typeof__(out->collective_v1)){.sequence = event->sequence,
                                                              .function = (uint8_t)event->function,
                                                              .input = event->input,
                                                              .output = event->output,
                                                              .count = event->count,
                                                              .root = event->peer,
                                                              .type = types[event->type].number,
                                                              .channels = channels,
                                                              .warps = WARPS,
                                                              .algorithm = (uint8_t)method.algorithm,
                                                              .protocol = (uint8_t)method.protocol};
        return;
    }
    out->collective = (__typeof__(out->collective)){.sequence = event->sequence,
                                                    .function = functions[event->function],
                                                    .input = event->input,
                                                    .output = event->output,
                                                    .count = event->count,
                                                    .root = event->peer,
                                                    .type = types[event->type].name,
                                                    .channels = channels,
                                                    .warps = WARPS,
                                                    .algorithm = algorithms[method.algorithm],
                                                    .protocol = protocols[method.protocol],
                                                    .group = event->group,
                                                    .variant = event->variant,
                                                    .tag = event->tag};
    if (version == 2) {
        out->collective_v2.traffic = 0;
        out->collective_v2.channels = channels;
        out->collective_v2.warps = WARPS;
        out->collective_v2.algorithm = algorithms[method.algorithm];
        out->collective_v2.protocol = protocols[method.protocol];
    }
}

static void describe_message(const nccl_event *event, details *out)
{
    if (version == 1) {
        out->message_v1 = (__typeof__(out->message_v1)){(uint8_t)event->function, event->input,
                                                        types[event->type].number, event->count, event->peer};
        return;
    }
    out->message = (__typeof__(out->message)){functions[event->function],
                                              event->input,
                                              types[event->type].name,
                                              event->count,
                                              event->peer,
                                              (uint8_t)event->channels,
                                              event->group,
                                              event->tag};
}

static void describe(const nccl_event *event, details *out)
{
    const char *function = functions[event->function];
    const char *type = types[event->type].name;
    switch (event->kind) {
    case NCCL_EVENT_GROUP_API:
        out->group_api = (__typeof__(out->group_api)){event->is_captured, event->depth};
        break;
    case NCCL_EVENT_COLLECTIVE_API:
        out->collective_api = (__typeof__(out->collective_api)){
            function, event->count, type, event->peer, event->stream, event->is_captured, event->tag};
        break;
    case NCCL_EVENT_MESSAGE_API:
        out->message_api =
            (__typeof__(out->message_api)){function, event->count, type, event->stream, event->is_captured, event->tag};
        break;
    case NCCL_EVENT_LAUNCH:
        out->launch_stream = event->stream;
        break;
    case NCCL_EVENT_CHANNEL:
        out->channel.time = event->time;
        break;
    case NCCL_EVENT_COLLECTIVE:
        describe_collective(event, out);
        break;
    case NCCL_EVENT_MESSAGE:
        describe_message(event, out);
        break;
    default:
        break;
    }
}

void *nccl_event_start(const nccl_profiler_context *context, const nccl_event *event)
{
    const bool is_task = event->kind == NCCL_EVENT_COLLECTIVE || event->kind == NCCL_EVENT_MESSAGE;
    const bool is_named = is_task && version < 4;
    descriptor described;
    memset(&described, 0, sizeof described);
    described.kind = (uint64_t)event->kind;
    described.parent = is_task && version < 5 ? event->group : event->parent;
    described.rank = context->rank;
    if (is_named) {
        described.named.name = context->name;
        described.named.id = context->id;
    }
    describe(event, is_named ? &described.named.details : &described.details);
    void *handle = NULL;
    table->start(context->context, &handle, &described);
    return handle;
}

void nccl_event_record(void *handle, int state, uint64_t time)
{
    if (handle && version >= 4 && table->record) {
        table->record(handle, state, &time);
    }
}

void nccl_event_stop(void *handle)
{
    if (handle) {
        table->stop(handle);
    }
}
