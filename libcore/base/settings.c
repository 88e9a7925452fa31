/* Puts the sources of settings together: files, plugins, the environment and the program. */
#include "base/settings.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/log.h"
#include "base/log_subsystem.h"
#include "base/parse.h"
#include "base/plugins.h"
#include "base/setting_value.h"
#include "base/settings_file.h"

#define SITE_FILE "/etc/covey/settings.conf"

typedef enum plugin_use { NO_PLUGINS, LOADED_PLUGINS, ALL_PLUGINS } plugin_use;

/* Files are read once, so that an edit cannot make the communicators of a running job differ, or fail them. */
typedef struct file_copy {
    char path[COVEY_SETTING_TEXT]; /* the one that was named, or else the user's */
    bool is_named;
    covey_setting_layer layer;
} file_copy;

/* Nothing is logged or loaded under the lock. A fork does not take it, since a thread may log while it blocks forks, so
 * what it guards is whole at every moment. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static covey_setting_layer program;
static file_copy *_Atomic files;

/* A plugin may ask for a setting while it is being asked for its own. */
static _Thread_local bool is_asking_plugins;

static _Thread_local struct {
    const char *const *defaults, *const *overrides;
} scope;

static void unlock_in_child(void)
{
    lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
}

__attribute__((constructor)) static void prepare_for_forks(void)
{
    pthread_atfork(NULL, NULL, unlock_in_child);
}

/* Values were checked when they were put. */
static void store(const covey_setting_layer *layer, const covey_setting *entry, void *field)
{
    const covey_assignment *value = covey_layer_get(layer, entry);
    covey_setting_store(entry, value != NULL ? value->text : NULL, field);
}

/* ---- Sources ---------------------------------------------------------------------------------------------------- */

/* Launchers set the first three, a settings file that a shell has read sets the next, and the rest are what people
 * build and install Covey with. */
static bool is_expected_variable(const char *name)
{
    static const char *const expected[] = {"COVEY_RANK",     "COVEY_SIZE",  "COVEY_ID",     "COVEY_FILE_VERSION",
                                           "COVEY_VERSION",  "COVEY_ROOT",  "COVEY_HOME",   "COVEY_DIR",
                                           "COVEY_TESTS",    "COVEY_BENCH", "COVEY_PYTHON", "COVEY_SIMULATOR",
                                           "COVEY_SANITIZE", "COVEY_LTO",   "COVEY_WERROR"};
    for (size_t index = 0; index < sizeof expected / sizeof *expected; index++) {
        if (strcmp(name, expected[index]) == 0) {
            return true;
        }
    }
    return false;
}

static void add_environment(covey_setting_layer *layer)
{
    for (const covey_setting *entry = covey_setting_table; entry < covey_setting_table + covey_setting_count; entry++) {
        const char *text = entry->is_powerful ? secure_getenv(entry->name) : getenv(entry->name);
        if (text != NULL) {
            covey_layer_put(layer, COVEY_SETTING_ENVIRONMENT, "environment", entry->name, text);
        }
    }
    for (char **variable = environ; variable != NULL && *variable != NULL; variable++) {
        if (!covey_parse_starts_with(*variable, "covey_")) {
            continue;
        }
        char name[101];
        snprintf(name, sizeof name, "%.*s", (int)strcspn(*variable, "="), *variable);
        const covey_setting *entry = covey_setting_find(name);
        if (entry == NULL && !is_expected_variable(name)) {
            covey_layer_put(layer, COVEY_SETTING_ENVIRONMENT, "environment", name, "");
        } else if (entry != NULL && strcmp(name, entry->name) != 0) {
            covey_layer_warn(layer, "environment: %s is ignored, since a variable must be spelled %s", name,
                             entry->name);
        }
    }
}

/* Leaves it empty if there is none. A relative directory would make it depend on the working directory. */
static void find_user_file(char path[COVEY_SETTING_TEXT])
{
    const char *configuration = secure_getenv("XDG_CONFIG_HOME");
    const char *home = secure_getenv("HOME");
    int length = 0;
    if (configuration != NULL && configuration[0] == '/') {
        length = snprintf(path, COVEY_SETTING_TEXT, "%s/covey/settings.conf", configuration);
    } else if (home != NULL && home[0] == '/') {
        length = snprintf(path, COVEY_SETTING_TEXT, "%s/.config/covey/settings.conf", home);
    }
    path[length < COVEY_SETTING_TEXT ? length : 0] = '\0';
}

static void discard(file_copy *copy)
{
    if (copy != NULL) {
        covey_layer_clear(&copy->layer);
        free(copy);
    }
}

static void keep_files(file_copy *copy)
{
    pthread_mutex_lock(&lock);
    file_copy *earlier = atomic_exchange(&files, copy);
    pthread_mutex_unlock(&lock);
    discard(earlier);
}

static void add_files(covey_setting_layer *layer)
{
    char path[COVEY_SETTING_TEXT];
    store(layer, covey_setting_find("COVEY_CONFIG_FILE"), path);
    const bool is_named = path[0] != '\0';
    if (!is_named) {
        find_user_file(path);
    }
    pthread_mutex_lock(&lock);
    const bool is_kept = files != NULL && files->is_named == is_named && strcmp(files->path, path) == 0;
    if (is_kept) {
        covey_layer_merge(layer, &files->layer);
    }
    pthread_mutex_unlock(&lock);
    if (is_kept) {
        return;
    }
    file_copy *copy = calloc(1, sizeof *copy);
    if (copy == NULL) {
        covey_layer_fail(layer, COVEY_ERROR_MEMORY, "out of host memory");
        return;
    }
    memcpy(copy->path, path, strlen(path) + 1);
    copy->is_named = is_named;
    if (!is_named) {
        covey_settings_file_read(&copy->layer, SITE_FILE, false);
    }
    covey_settings_file_read(&copy->layer, path, is_named);
    covey_layer_merge(layer, &copy->layer);
    if (copy->layer.status == COVEY_OK) {
        keep_files(copy);
    } else {
        discard(copy);
    }
}

static void take_from_plugin(void *layer, const char *plugin, const char *name, const char *value)
{
    char origin[256];
    snprintf(origin, sizeof origin, "plugin %s", plugin);
    if (name != NULL && value != NULL) {
        covey_layer_put(layer, COVEY_SETTING_PLUGIN, origin, name, value);
    }
}

static void add_plugins(covey_setting_layer *layer, plugin_use use)
{
    is_asking_plugins = true;
    if (use == ALL_PLUGINS && layer->status == COVEY_OK) {
        char list[COVEY_SETTING_TEXT];
        store(layer, covey_setting_find("COVEY_PLUGINS"), list);
        covey_plugins_load(list);
    }
    covey_plugins_provide(take_from_plugin, layer);
    is_asking_plugins = false;
}

static void add_pairs(covey_setting_layer *layer, covey_setting_source source, const char *origin,
                      const char *const *pairs)
{
    for (; pairs != NULL && pairs[0] != NULL && pairs[1] != NULL; pairs += 2) {
        covey_layer_put(layer, source, origin, pairs[0], pairs[1]);
    }
}

/* ---- Reading ---------------------------------------------------------------------------------------------------- */

static void configure_log(const covey_setting_layer *layer, bool is_final)
{
    int level;
    uint32_t subsystems;
    char text[COVEY_SETTING_TEXT];
    store(layer, covey_setting_find("COVEY_LOG"), &level);
    store(layer, covey_setting_find("COVEY_LOG_SUBSYSTEMS"), text);
    covey_log_subsystems_parse(text, &subsystems);
    store(layer, covey_setting_find("COVEY_LOG_FILE"), text);
    covey_log_configure((covey_log_level)level, subsystems, text, is_final);
}

/* The order of these steps is that in which each needs the other. Precedence is the layer's to keep. */
static void gather(covey_setting_layer *layer, plugin_use use)
{
    add_environment(layer);
    pthread_mutex_lock(&lock);
    covey_layer_merge(layer, &program);
    pthread_mutex_unlock(&lock);
    add_files(layer);
    const bool is_complete = use != NO_PLUGINS && !is_asking_plugins;
    if (is_complete) {
        add_plugins(layer, use);
    }
    configure_log(layer, is_complete);
    add_pairs(layer, COVEY_SETTING_DEFAULT, "default", scope.defaults); /* after the log, which all threads share */
    add_pairs(layer, COVEY_SETTING_PROGRAM, "program", scope.overrides);
}

static void warn_once(const char *warning)
{
    static _Atomic uint64_t given[8 * COVEY_LAYER_WARNINGS];
    uint64_t mark;
    memcpy(&mark, covey_digest_of(warning, strlen(warning)).bytes, sizeof mark);
    mark |= 1;
    for (size_t index = 0; index < sizeof given / sizeof *given; index++) {
        uint64_t found = 0;
        if (atomic_compare_exchange_strong(&given[index], &found, mark)) {
            break;
        }
        if (found == mark) {
            return;
        }
    }
    covey_log(COVEY_LOG_WARN, "%s", warning);
}

/* The caller clears the layer, whatever the result. */
static covey_status read_all(covey_setting_layer *layer)
{
    gather(layer, ALL_PLUGINS);
    for (int index = 0; index < COVEY_LAYER_WARNINGS && layer->warnings[index] != NULL; index++) {
        warn_once(layer->warnings[index]);
    }
    return layer->status == COVEY_OK ? COVEY_OK : covey_fail(layer->status, "%s", layer->fault);
}

void covey_settings_gather(covey_setting_layer *layer)
{
    gather(layer, ALL_PLUGINS);
}

covey_status covey_settings_read(covey_settings *settings)
{
    covey_setting_layer layer = {0};
    const covey_status status = read_all(&layer);
    memset(settings, 0, sizeof *settings);
    for (const covey_setting *entry = covey_setting_table; entry < covey_setting_table + covey_setting_count; entry++) {
        store(&layer, entry, (char *)settings + entry->field);
    }
    covey_layer_clear(&layer);
    return status;
}

static void refresh_log(plugin_use use)
{
    covey_setting_layer layer = {0};
    gather(&layer, use);
    covey_layer_clear(&layer);
}

void covey_settings_configure_log(void)
{
    refresh_log(NO_PLUGINS);
}

/* ---- The program's calls ---------------------------------------------------------------------------------------- */

static const covey_setting *find_or_refuse(const char *function, const char *name)
{
    const covey_setting *entry = name != NULL ? covey_setting_find(name) : NULL;
    if (name == NULL) {
        covey_fail(COVEY_ERROR_ARGUMENT, "%s: the name is NULL", function);
    } else if (entry == NULL) {
        covey_fail(COVEY_ERROR_ARGUMENT, "%s: \"%.100s\" is no setting; the nearest is %s", function, name,
                   covey_setting_nearest(name)->name);
    }
    return entry;
}

/* A file is a bad value if it cannot be used. */
static void check_named_file(covey_setting_layer *change, const covey_setting *entry)
{
    char path[COVEY_SETTING_TEXT];
    store(change, entry, path);
    if (path[0] != '\0') {
        covey_setting_layer trial = {0};
        covey_settings_file_read(&trial, path, true);
        covey_layer_fail(change, trial.status, "%s", trial.fault);
        covey_layer_clear(&trial);
    }
}

static covey_status set_for_program(const covey_setting *entry, const char *value)
{
    covey_setting_layer change = {0};
    if (value != NULL) {
        covey_layer_put(&change, COVEY_SETTING_PROGRAM, "program", entry->name, value);
    }
    if (entry->field == offsetof(covey_settings, config_file)) {
        check_named_file(&change, entry);
    }
    if (change.status != COVEY_OK) {
        const covey_status status = covey_fail(change.status, "%s", change.fault);
        covey_layer_clear(&change);
        return status;
    }
    pthread_mutex_lock(&lock);
    covey_layer_move(&program, &change, entry);
    pthread_mutex_unlock(&lock);
    return COVEY_OK;
}

covey_status covey_setting_set(const char *name, const char *value)
{
    const covey_setting *entry = find_or_refuse("setting_set", name);
    if (entry == NULL) {
        return COVEY_ERROR_ARGUMENT;
    }
    COVEY_TRY(set_for_program(entry, value));
    const bool names_file = entry->field == offsetof(covey_settings, config_file);
    if (names_file) {
        keep_files(NULL);
    }
    if (names_file || covey_parse_starts_with(entry->name, "covey_log")) {
        refresh_log(LOADED_PLUGINS); /* the program may have yet to say which to load */
    }
    return COVEY_OK;
}

void covey_setting_scope(const char *const *defaults, const char *const *overrides)
{
    scope.defaults = defaults;
    scope.overrides = overrides;
}

covey_status covey_setting_get(const char *name, char *value, size_t capacity, covey_setting_source *source)
{
    const covey_setting *entry = find_or_refuse("setting_get", name);
    if (entry == NULL) {
        return COVEY_ERROR_ARGUMENT;
    }
    covey_writer writer = covey_writer_on(value, capacity);
    covey_setting_layer layer = {0};
    covey_status status = read_all(&layer);
    if (status == COVEY_OK) {
        covey_setting_value stored;
        store(&layer, entry, &stored);
        covey_setting_write_value(entry, &stored, &writer);
        status = covey_writer_check(&writer);
    }
    if (status == COVEY_OK && source != NULL) {
        const covey_assignment *assignment = covey_layer_get(&layer, entry);
        *source = assignment != NULL ? assignment->source : COVEY_SETTING_DEFAULT;
    }
    covey_layer_clear(&layer);
    return status;
}

covey_status covey_setting_origin(const char *name, char *text, size_t capacity)
{
    const covey_setting *entry = find_or_refuse("setting_origin", name);
    if (entry == NULL) {
        return COVEY_ERROR_ARGUMENT;
    }
    covey_writer writer = covey_writer_on(text, capacity);
    covey_setting_layer layer = {0};
    const covey_status status = read_all(&layer);
    if (status == COVEY_OK) {
        const covey_assignment *assignment = covey_layer_get(&layer, entry);
        covey_write(&writer, "%s", assignment != NULL ? assignment->origin : "default");
    }
    covey_layer_clear(&layer);
    return status;
}
