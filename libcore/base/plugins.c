/* Starts and stops plugins.
 *
 * The records form a list that only grows, so it is read without a lock. A record's gate counts the threads that are in
 * its functions. It opens once, when the plugin has started, and closes once; whoever closes it waits for the count to
 * reach 0, and then stops the plugin. No lock is held while a plugin runs, since a Python one takes the GIL.
 */
#include "base/plugins.h"

#include <stdlib.h>
#include <string.h>

#include "base/digest.h"
#include "base/integer.h"
#include "base/log.h"
#include "base/os.h"
#include "base/profilers.h"

#define STARTING (UINT32_C(1) << 31)
#define STOPPED (UINT32_C(1) << 30)
#define CALLERS (STOPPED - 1)

typedef struct covey_provided_setting {
    struct covey_provided_setting *next;
    const char *value;
    char name[];
} provided_setting;

typedef struct provision {
    provided_setting **end;
    const char *failure;
} provision;

atomic_bool covey_plugins_may_tune;

static covey_plugin_record *_Atomic oldest;
static _Thread_local int depth; /* of plugins' functions on this thread */

static bool is_running(const covey_plugin_record *plugin)
{
    return (plugin->gate & ~CALLERS) == 0;
}

bool covey_plugin_enter(covey_plugin_record *plugin)
{
    if ((plugin->gate++ & ~CALLERS) != 0) {
        plugin->gate--;
        return false;
    }
    depth++;
    return true;
}

void covey_plugin_leave(covey_plugin_record *plugin)
{
    depth--;
    plugin->gate--;
}

int covey_plugin_is_calling(void)
{
    return depth > 0;
}

static void forget_callers_in_child(void)
{
    for (covey_plugin_record *plugin = oldest; plugin != NULL && depth == 0; plugin = plugin->next) {
        plugin->gate &= ~CALLERS;
    }
}

__attribute__((constructor)) static void watch_forks(void)
{
    pthread_atfork(NULL, NULL, forget_callers_in_child);
}

/* ---- Finding ---------------------------------------------------------------------------------------------------- */

covey_plugin_record *covey_plugins_tuner(uint64_t config_flags)
{
    covey_plugin_record *found = NULL;
    for (covey_plugin_record *plugin = oldest; plugin != NULL; plugin = plugin->next) {
        const bool suits = plugin->tuner.choose != NULL && (plugin->tuner.config_flags & ~config_flags) == 0;
        found = is_running(plugin) && suits ? plugin : found;
    }
    return found;
}

covey_plugin_record *covey_plugins_transport(void)
{
    covey_plugin_record *found = NULL;
    for (covey_plugin_record *plugin = oldest; plugin != NULL; plugin = plugin->next) {
        found = is_running(plugin) && plugin->transport.listen != NULL ? plugin : found;
    }
    return found;
}

void covey_plugins_provide(void (*take)(void *context, const char *plugin, const char *name, const char *value),
                           void *context)
{
    for (const covey_plugin_record *plugin = oldest; plugin != NULL; plugin = plugin->next) {
        for (const provided_setting *each = is_running(plugin) ? plugin->settings : NULL; each; each = each->next) {
            take(context, plugin->name, each->name, each->value);
        }
    }
}

const char *covey_plugin_name(int index)
{
    for (const covey_plugin_record *plugin = oldest; plugin != NULL; plugin = plugin->next) {
        if (is_running(plugin) && index-- == 0) {
            return plugin->name;
        }
    }
    return NULL;
}

void covey_plugin_log(covey_log_level level, const char *plugin, const char *text)
{
    if (level >= COVEY_LOG_ERROR && level <= COVEY_LOG_SLOW && plugin != NULL && text != NULL) {
        covey_log(level, "the plugin '%s': %s", plugin, text);
    }
}

/* ---- Stopping --------------------------------------------------------------------------------------------------- */

static void call_stop(const covey_plugin_record *plugin)
{
    if (plugin->stop != NULL) {
        depth++;
        plugin->stop(plugin->context);
        depth--;
    }
}

/* Returns false if it was not running. */
static bool stop(covey_plugin_record *plugin)
{
    if (!is_running(plugin) || (atomic_fetch_or(&plugin->gate, STOPPED) & STOPPED) != 0) {
        return false;
    }
    if (plugin->profiler_handle != 0) {
        covey_profiler_remove(plugin->profiler_handle);
    }
    while ((plugin->gate & CALLERS) != 0) {
        covey_sleep(COVEY_MILLISECOND / 10);
    }
    call_stop(plugin);
    return true;
}

/* Later exit handlers may still make calls, which need the transport. */
static void stop_libraries(void)
{
    for (covey_plugin_record *plugin = oldest; plugin != NULL && !covey_plugin_is_calling(); plugin = plugin->next) {
        if (is_running(plugin) && plugin->exiting_process == covey_process_id() && plugin->transport_users == 0) {
            stop(plugin);
        }
    }
}

static covey_status refuse_reentry(const char *function)
{
    return covey_plugin_is_calling()
               ? covey_fail(COVEY_ERROR_STATE, "%s was called from inside a plugin; call it after that has returned",
                            function)
               : COVEY_OK;
}

covey_status covey_plugin_unregister(const char *name)
{
    COVEY_TRY(refuse_reentry(__func__));
    for (covey_plugin_record *plugin = oldest; plugin != NULL && name != NULL; plugin = plugin->next) {
        if (strcmp(plugin->name, name) == 0 && stop(plugin)) {
            return COVEY_OK;
        }
    }
    return covey_fail(COVEY_ERROR_ARGUMENT, "no plugin that is running has the name '%s'", name != NULL ? name : "");
}

/* ---- Starting --------------------------------------------------------------------------------------------------- */

/* Every table starts with its size. */
static void copy_table(void *copy, size_t bytes, const void *table)
{
    memset(copy, 0, bytes);
    if (table != NULL) {
        memcpy(copy, table, covey_smaller(*(const size_t *)table, bytes));
        memcpy(copy, &bytes, sizeof bytes);
    }
}

/* What a table must have, and lacks; or NULL. */
static const char *find_gap(const covey_plugin_record *plugin, const covey_settings_provider *provider)
{
    const covey_transport_provider *transport = &plugin->transport;
    if (plugin->profiler.size == 0 && plugin->tuner.size == 0 && provider->size == 0 && transport->size == 0) {
        return "a profiler, a tuner, a settings provider or a transport";
    }
    if (plugin->profiler.size != 0 && plugin->profiler.on_event == NULL) {
        return "its profiler's `on_event`";
    }
    if (plugin->tuner.size != 0 && plugin->tuner.choose == NULL) {
        return "its tuner's `choose`";
    }
    if (provider->size != 0 && provider->provide == NULL) {
        return "its settings provider's `provide`";
    }
    const bool is_whole = transport->listen && transport->connect && transport->accept && transport->send &&
                          transport->receive && transport->close;
    return transport->size == 0 || is_whole ? NULL : "one of its transport's six functions";
}

static covey_status read_tables(const covey_plugin *table, covey_plugin_record *plugin,
                                covey_settings_provider *provider)
{
    copy_table(&plugin->profiler, sizeof plugin->profiler, table->profiler);
    copy_table(&plugin->tuner, sizeof plugin->tuner, table->tuner);
    copy_table(&plugin->transport, sizeof plugin->transport, table->transport);
    copy_table(provider, sizeof *provider, table->settings);
    const char *gap = find_gap(plugin, provider);
    if (gap != NULL) {
        return covey_fail(COVEY_ERROR_ARGUMENT, "the plugin '%s' lacks %s; set that, and each table's size",
                          plugin->name, gap);
    }
    const covey_digest digest =
        covey_digest_with(covey_digest_of(&table->version, sizeof table->version), plugin->name);
    memcpy(&plugin->identity, digest.bytes, sizeof plugin->identity);
    plugin->identity |= COVEY_PLUGIN_FAILED + 1;
    plugin->context = table->context;
    plugin->stop = table->stop;
    return COVEY_OK;
}

/* The exchange fails if another thread has appended, whose name is then compared too. */
static covey_status append(covey_plugin_record *plugin)
{
    for (covey_plugin_record *_Atomic *place = &oldest;;) {
        covey_plugin_record *other = NULL;
        if (atomic_compare_exchange_strong(place, &other, plugin)) {
            return COVEY_OK;
        }
        if ((other->gate & STOPPED) == 0 && strcmp(other->name, plugin->name) == 0) {
            return covey_fail(COVEY_ERROR_ARGUMENT,
                              "a plugin with the name '%s' is running already; unregister it, or take another name",
                              plugin->name);
        }
        place = &other->next;
    }
}

static void take_setting(void *context, const char *name, const char *value)
{
    provision *self = context;
    if (name == NULL || value == NULL) {
        self->failure = "it gave a setting with no name or no value";
        return;
    }
    const size_t name_bytes = strlen(name) + 1;
    const size_t value_bytes = strlen(value) + 1;
    provided_setting *made = calloc(1, sizeof *made + name_bytes + value_bytes);
    if (made == NULL) {
        self->failure = "out of memory";
        return;
    }
    memcpy(made->name, name, name_bytes);
    made->value = memcpy(made->name + name_bytes, value, value_bytes);
    *self->end = made;
    self->end = &made->next;
}

/* Removing the profiler waits for this, so it needs no gate. */
static void relay_event(const covey_profiler_event *event, void *context)
{
    const covey_plugin_record *plugin = context;
    depth++;
    plugin->profiler.on_event(event, plugin->profiler.context != NULL ? plugin->profiler.context : plugin->context);
    depth--;
}

static covey_status check_start(const covey_plugin_record *plugin, const char *failure)
{
    return failure == NULL
               ? COVEY_OK
               : covey_fail(COVEY_ERROR_UNAVAILABLE, "the plugin '%s' failed to start: %s", plugin->name, failure);
}

static covey_status start(covey_plugin_record *plugin, const covey_plugin *table,
                          const covey_settings_provider *provider)
{
    static const covey_plugin_host host = {.size = sizeof host,
                                           .abi = COVEY_PLUGIN_ABI,
                                           .version = COVEY_VERSION_MAJOR * 10000 + COVEY_VERSION_MINOR * 100 +
                                                      COVEY_VERSION_PATCH,
                                           .log = covey_plugin_log,
                                           .type_name = covey_type_name};
    provision given = {.end = &plugin->settings};
    depth++;
    const char *failure = table->start != NULL ? table->start(&host, &plugin->context) : NULL;
    const bool has_started = failure == NULL;
    if (has_started && provider->provide != NULL) {
        failure = provider->provide(plugin->context, take_setting, &given);
    }
    depth--;
    covey_status status = check_start(plugin, failure != NULL ? failure : given.failure);
    if (status == COVEY_OK && plugin->profiler.size != 0) {
        const covey_profiler relay = {sizeof relay, plugin->profiler.mask, relay_event, plugin};
        status = covey_profiler_add(&relay, &plugin->profiler_handle);
    }
    if (status != COVEY_OK && has_started) {
        const covey_error cause = *covey_error_current();
        call_stop(plugin);
        covey_error_restore(&cause);
    }
    return status;
}

covey_status covey_plugins_add(const covey_plugin *table, bool is_library)
{
    covey_plugin whole;
    copy_table(&whole, sizeof whole, table);
    if (whole.abi > COVEY_PLUGIN_ABI) {
        return covey_fail(COVEY_ERROR_UNAVAILABLE,
                          "the plugin is for ABI %d, and this Covey knows only up to %d; update Covey", whole.abi,
                          COVEY_PLUGIN_ABI);
    }
    if (whole.abi < 1 || whole.name == NULL || whole.name[0] == '\0') {
        return covey_fail(COVEY_ERROR_ARGUMENT, "a plugin needs a table with its size, COVEY_PLUGIN_ABI and a name");
    }
    const size_t name_bytes = strlen(whole.name) + 1;
    covey_plugin_record *plugin = calloc(1, sizeof *plugin + name_bytes);
    if (plugin == NULL) {
        return covey_fail_memory();
    }
    plugin->name = memcpy(plugin + 1, whole.name, name_bytes);
    plugin->gate = STARTING;
    plugin->exiting_process = is_library ? covey_process_id() : 0;
    covey_settings_provider provider;
    covey_status status = read_tables(&whole, plugin, &provider);
    status = status == COVEY_OK ? append(plugin) : status;
    if (status != COVEY_OK) {
        free(plugin);
        return status;
    }
    status = start(plugin, &whole, &provider);
    if (status != COVEY_OK) {
        plugin->gate |= STOPPED;
        return status;
    }
    if (plugin->tuner.choose != NULL) {
        covey_plugins_may_tune = true;
    }
    plugin->gate &= ~STARTING;
    /* For each library, so that it runs before the destructors that loading the library has registered. */
    if (is_library && atexit(stop_libraries) != 0) {
        covey_log(COVEY_LOG_WARN, "the plugin '%s' will not be stopped at exit", plugin->name);
    }
    covey_log(COVEY_LOG_INFO, "the plugin '%s' has started", plugin->name);
    return COVEY_OK;
}

covey_status covey_plugin_register(const covey_plugin *plugin)
{
    COVEY_TRY(refuse_reentry(__func__));
    return covey_plugins_add(plugin, false);
}
