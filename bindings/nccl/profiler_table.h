/* Calls of NCCL's profiler plugin, whichever of the versions 1 to 7 its table has. */
#ifndef COVEY_NCCL_PROFILER_TABLE_H
#define COVEY_NCCL_PROFILER_TABLE_H

#include <stdbool.h>

#include "covey_profiler.h"
#include "plugin_terms.h"

/* The kinds of events, and the bits of the activation mask. */
enum {
    NCCL_EVENT_GROUP = 1 << 0,
    NCCL_EVENT_COLLECTIVE = 1 << 1,
    NCCL_EVENT_MESSAGE = 1 << 2,
    NCCL_EVENT_PROXY_OP = 1 << 3,
    NCCL_EVENT_PROXY_STEP = 1 << 4,
    NCCL_EVENT_CHANNEL = 1 << 6,
    NCCL_EVENT_NET = 1 << 7,
    NCCL_EVENT_GROUP_API = 1 << 8,
    NCCL_EVENT_COLLECTIVE_API = 1 << 9,
    NCCL_EVENT_MESSAGE_API = 1 << 10,
    NCCL_EVENT_LAUNCH = 1 << 11
};

enum { NCCL_STATE_CHANNEL_STOP = 22, NCCL_STATE_GROUP_START_RETURNS = 23, NCCL_STATE_GROUP_END_BEGINS = 24 };

/* What the plugin knows of one rank of a communicator. */
typedef struct nccl_profiler_context {
    void *context;
    const char *name; /* or NULL */
    uint64_t id;
    int rank, size, hosts;
} nccl_profiler_context;

/* Each kind takes the fields that it has in NCCL. */
typedef struct nccl_event {
    int kind;
    void *parent;
    void *group; /* of a collective or a message */
    int function;
    covey_type type;
    const void *input; /* or a message's buffer */
    void *output;
    size_t count;
    int peer; /* or the root */
    void *stream;
    uint64_t tag, sequence, time;
    nccl_method method;
    const char *variant; /* static */
    int channels, depth;
    bool is_captured;
} nccl_event;

/* Looks for the plugin, and returns its name or NULL. It is called once, and the others only if there is one. */
const char *nccl_profiler_table_load(void);

/* Returns the plugin's error, or 0. */
int nccl_profiler_table_open(nccl_profiler_context *self);
void nccl_profiler_table_close(const nccl_profiler_context *self);

/* The kinds that the plugin wants now and its version has, with their ancestors. */
int nccl_profiler_table_mask(void);

/* The plugin may give NULL for an event that it drops, and the other two then do nothing. */
void *nccl_event_start(const nccl_profiler_context *context, const nccl_event *event);
void nccl_event_record(void *handle, int state, uint64_t time);
void nccl_event_stop(void *handle);

#endif
