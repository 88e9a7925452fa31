/* The plugins of this process. A record is never freed, so a pointer to it stays valid after its plugin has stopped. */
#ifndef COVEY_BASE_PLUGINS_H
#define COVEY_BASE_PLUGINS_H

#include <stdatomic.h>
#include <stdbool.h>

#include "covey_plugin.h"

/* The tables are copies of today's size, and zeroes for a kind that it does not offer. */
typedef struct covey_plugin_record {
    struct covey_plugin_record *_Atomic next;
    const char *name;
    uint64_t identity; /* of the name and the version, for ranks to compare; above COVEY_PLUGIN_FAILED */
    void *context;
    covey_tuner tuner;
    covey_transport_provider transport;
    _Atomic int transport_users; /* transports that are open */
    atomic_bool has_misled;      /* its tuner has been warned of */
    atomic_bool has_declined;    /* likewise, for a failure of its `open` */

    _Atomic uint32_t gate;
    void (*stop)(void *context);
    covey_profiler profiler;
    uint64_t profiler_handle;
    struct covey_provided_setting *settings;
    uint64_t exiting_process; /* the one that stops it in exit(), or 0 */
} covey_plugin_record;

/* In place of an identity: there is no such plugin here, and this process has warned of one that did not load. */
#define COVEY_PLUGIN_FAILED 1

/* Set for good once there has been a tuner. */
extern atomic_bool covey_plugins_may_tune;

/* The newest that are running, or NULL. The tuner is for a communicator with those flags. */
covey_plugin_record *covey_plugins_tuner(uint64_t config_flags);
covey_plugin_record *covey_plugins_transport(void);

/* These go around each call of a plugin's function. Entering fails once it is stopping. */
bool covey_plugin_enter(covey_plugin_record *plugin);
void covey_plugin_leave(covey_plugin_record *plugin);

/* As covey_plugin_register. A library's plugin stops in exit(). */
covey_status covey_plugins_add(const covey_plugin *table, bool is_library);

/* Gives `take` the values of the running providers, oldest first. It runs none of their code. */
void covey_plugins_provide(void (*take)(void *context, const char *plugin, const char *name, const char *value),
                           void *context);

/* plugin_loader.c. Loads the entries of a value of COVEY_PLUGINS that it has not tried yet, and warns of those that
 * fail. It keeps the thread's error. From inside a plugin it does nothing. */
void covey_plugins_load(const char *list);
bool covey_plugins_have_failed(void); /* whether it has warned */

#endif
