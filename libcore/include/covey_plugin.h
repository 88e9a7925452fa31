/* Plugins: profilers, tuners, settings providers and transports. This header is their stable ABI and its reference.
 *
 * A plugin is a table, covey_plugin, that offers any of the four kinds. A shared library exports it with
 * COVEY_PLUGIN_EXPORT and is named in COVEY_PLUGINS; it needs no link to libcovey. A program passes it to
 * covey_plugin_register.
 *
 * Growth
 *   Every table starts with its size, and later releases only append fields. Covey takes the fields beyond a smaller
 *   table for zero, and ignores those beyond its own. A plugin reads a field of Covey's only if `size` covers it.
 *   COVEY_PLUGIN_ABI rises only for a change that an older Covey could not ignore; a newer plugin is then refused.
 *
 * Failure
 *   A function that can fail returns NULL for success, and else a text that says why. The text must last until the
 *   plugin's next call on that thread. A library that is missing, newer, or fails to start gives one warning that names
 *   it, and Covey goes on as if it had not been named.
 *
 * Lifetime
 *   Covey copies the tables and the name before `start`. No other function is called before `start` has succeeded, or
 *   once `stop` has begun. A library starts when the process first reads its settings with the library named, and is
 *   never unloaded. It stops in exit(), unless a communicator that is still open uses its transport. A registered
 *   plugin stops only in covey_plugin_unregister. A forked child keeps the plugins, and does not stop them in exit().
 *
 * Threads and re-entrancy
 *   Each kind says which threads call it. Of Covey, a plugin's functions may call only covey_plugin_log,
 *   covey_plugin_is_calling, and those that name or measure a type, an op or a status. Registering and unregistering
 *   from inside them is refused.
 */
#ifndef COVEY_PLUGIN_H
#define COVEY_PLUGIN_H

#include "covey.h"
#include "covey_profiler.h"

#ifdef __cplusplus
extern "C" {
#endif

#define COVEY_PLUGIN_ABI 1

/* ---- Tuners -------------------------------------------------------------------------------------------------------
 * A tuner chooses how a collective runs. No answer changes a result's bits. A communicator takes the newest tuner that
 * there is at its creation, if all its ranks have one of the same name and version, and otherwise none.
 */

typedef struct covey_candidate {
    size_t size;
    const char *algorithm; /* static; docs/plugins.md lists them */
    double seconds;        /* the cost model's estimate. Within a host, where thresholds decide, it is 0 */
    uint64_t chunk_bytes;  /* that the model would take for it; within a host, 0 */
} covey_candidate;

/* The same on all ranks. It is valid during the call. */
typedef struct covey_tuner_question {
    size_t size;
    const char *collective; /* such as "all_reduce" */
    uint64_t bytes;         /* of the larger buffer; with uneven counts, as if all were the largest */
    int32_t type;           /* a covey_type */
    int32_t memory;         /* COVEY_MEMORY_HOST or COVEY_MEMORY_GPU */
    int32_t ranks;
    int32_t hosts;
    const covey_candidate *const *candidates;
    int32_t candidate_count; /* at least 1 */
    int32_t usual;           /* the candidate that Covey would take */
    int32_t most_lanes;      /* 0 on one host */
    int32_t reserved;
} covey_tuner_question;

/* It comes filled with the values that leave everything to Covey. Fields that do not apply to the call are ignored. */
typedef struct covey_tuner_answer {
    size_t size;
    int32_t candidate;    /* an index, or -1 */
    int32_t blocks;       /* on a GPU, as covey_options.max_blocks, which still bounds it; or 0 */
    int32_t lanes;        /* between hosts, up to most_lanes; or 0 */
    uint32_t chunk_bytes; /* between hosts, from 4 KiB to 64 MiB; or 0 */
} covey_tuner_answer;

typedef struct covey_tuner {
    size_t size;
    /* Runs on the thread that makes the collective, so for several communicators at once. Answers are remembered, but
     * a question may come again. All ranks must answer it alike, but for `blocks`; otherwise the call fails with
     * COVEY_ERROR_MISMATCH. A failure or an answer that is out of range is ignored, with one warning in a process. */
    const char *(*choose)(void *context, const covey_tuner_question *question, covey_tuner_answer *answer);
    /* May be NULL. Runs while a communicator that would take the tuner is created, on the thread that does that work;
     * `comm` is valid during the call, and its handle is 0. It may replace the context, for that communicator's
     * `choose` and `close`. If it fails on any rank, the communicator has no tuner; a process warns of that once. */
    const char *(*open)(void **context, const covey_profiler_comm *comm);
    /* May be NULL. Runs when a communicator for which `open` succeeded is closed, unless the plugin has stopped. */
    void (*close)(void *context);
    /* covey_config_flag bits. Communicators that lack one of them pass over this tuner. */
    uint64_t config_flags;
} covey_tuner;

/* ---- Settings providers -------------------------------------------------------------------------------------------
 * Their values win over a file's, and lose to the environment's. Among providers, the newest wins.
 */

/* Copies a name and a value, which are as for covey_setting_set. */
typedef void (*covey_setting_callback)(void *settings, const char *name, const char *value);

typedef struct covey_settings_provider {
    size_t size;
    /* Runs once, right after `start` and on its thread, and calls `set` for each of its values, which then stand until
     * the plugin stops. If it fails, the plugin has failed to start, and is stopped. */
    const char *(*provide)(void *context, covey_setting_callback set, void *settings);
} covey_settings_provider;

/* ---- Transports ---------------------------------------------------------------------------------------------------
 * A transport gives one-way, reliable, ordered streams of bytes between ranks on different hosts. They carry host
 * memory in transfers of more than 64 KiB, and GPU data through it. Covey's own TCP connections carry the addresses and
 * smaller messages, and notice a rank's end. A communicator takes the newest transport that there is at its creation,
 * if all its ranks have one of the same name and version, and otherwise a built-in one.
 *
 * No function may wait: Covey polls. Any thread may call them, Covey's own too, but only one at a time for a handle.
 * A failure fails the communicator with COVEY_ERROR_PEER_LOST and the text.
 */

#define COVEY_PLUGIN_ADDRESS_BYTES 128

typedef struct covey_transport_provider {
    size_t size;
    /* Makes a listener for one stream, and fills the zeroed `address`. Only the sender learns that, so it can hold a
     * secret by which `accept` tells the sender from strangers. */
    const char *(*listen)(void *context, void *address, void **listener);
    /* Makes the sender, which may connect later, as `send` is called. */
    const char *(*connect)(void *context, const void *address, void **sender);
    /* Makes the receiver, or leaves it NULL and is called again. */
    const char *(*accept)(void *context, void *listener, void **receiver);
    /* Each stores how many of the bytes it has moved, which may be 0, and is called again for the rest. The memory
     * stays valid until then or until the handle is closed, so it may be moved in the background. Nothing polls a
     * sender for bytes that it has reported, so those must arrive by themselves. A stream's end is a failure. */
    const char *(*send)(void *context, void *sender, const void *data, size_t bytes, size_t *moved);
    const char *(*receive)(void *context, void *receiver, void *data, size_t bytes, size_t *moved);
    /* For a handle of any of the three kinds. Afterwards it touches no memory that it was given. */
    void (*close)(void *context, void *handle);
} covey_transport_provider;

/* ---- Plugins --------------------------------------------------------------------------------------------------- */

/* What Covey offers a plugin. It is static, and any thread may use it. */
typedef struct covey_plugin_host {
    size_t size;
    int32_t abi;
    int32_t version; /* as covey_version */
    void (*log)(covey_log_level level, const char *plugin, const char *text);
    const char *(*type_name)(covey_type type);
} covey_plugin_host;

typedef struct covey_plugin {
    size_t size;
    int32_t abi;     /* COVEY_PLUGIN_ABI */
    int32_t version; /* the plugin's own */
    const char *name;
    void *context; /* for all of its functions */
    /* May be NULL. It may replace the context. */
    const char *(*start)(const covey_plugin_host *host, void **context);
    /* May be NULL. It frees all that the plugin has, with any handles that are still open. */
    void (*stop)(void *context);
    /* All but one of these may be NULL. A profiler whose own context is NULL gets the plugin's. */
    const covey_profiler *profiler;
    const covey_tuner *tuner;
    const covey_settings_provider *settings;
    const covey_transport_provider *transport;
} covey_plugin;

/* A library exports a function of this type as covey_plugin_entry. It is given the newest ABI that Covey knows. */
typedef const covey_plugin *(*covey_plugin_entry_function)(int32_t abi);

#define COVEY_PLUGIN_LINKAGE
#ifdef __cplusplus
#undef COVEY_PLUGIN_LINKAGE
#define COVEY_PLUGIN_LINKAGE extern "C"
#endif

/* Defines that function, for a static covey_plugin. */
#define COVEY_PLUGIN_EXPORT(table)                                                                                   \
    COVEY_PLUGIN_LINKAGE __attribute__((visibility("default"))) const covey_plugin *covey_plugin_entry(int32_t abi); \
    const covey_plugin *covey_plugin_entry(int32_t abi)                                                              \
    {                                                                                                                \
        (void)abi;                                                                                                   \
        return &(table);                                                                                             \
    }

/* Starts a plugin on this thread. Its profiler hears of later calls on all communicators, and its other kinds serve
 * those that are created from now on. A bad table, or a name that is in use, gives COVEY_ERROR_ARGUMENT; a newer ABI or
 * a failure to start gives COVEY_ERROR_UNAVAILABLE. Any thread may call it. */
covey_status covey_plugin_register(const covey_plugin *plugin);

/* Waits until none of the plugin's functions is running, and stops it on this thread. It may be a library's.
 * Communicators that use its tuner keep the answers that they remember. Those that use its transport fail when they
 * next need it, so close them first. Any thread may call it. */
covey_status covey_plugin_unregister(const char *name);

/* The names of the plugins that are running, oldest first, from index 0 until NULL. The strings are static. */
const char *covey_plugin_name(int index);

/* For a binding that loads entries of COVEY_PLUGINS itself: gives the one warning for an entry that is of no use. */
void covey_plugin_give_up(const char *entry, const char *reason);

/* Whether this thread is in a plugin's function. A destructor that may run there, as under a garbage collector, then
 * leaves its calls to Covey for later. */
int covey_plugin_is_calling(void);

/* The same as covey_plugin_host.log. */
void covey_plugin_log(covey_log_level level, const char *plugin, const char *text);

#ifdef __cplusplus
}
#endif

#endif
