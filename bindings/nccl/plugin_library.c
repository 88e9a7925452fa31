#include "plugin_library.h"

#include <dlfcn.h>
#include <limits.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdio.h>
#include <string.h>
#include <strings.h>

#include "covey_plugin.h"
#include "log.h"
#include "variables.h"

enum { TEXT_BYTES = 1024 };

static const nccl_plugin_kind net = {"NCCL_NET_PLUGIN", "libnccl-net", "ncclNetPlugin", 6, 12};

typedef struct opening {
    void *library;
    bool is_absent; /* there is no such file, as against one that does not load */
    char failure[TEXT_BYTES / 2];
} opening;

void nccl_plugin_warn(const char *name, const char *format, ...)
{
    char text[TEXT_BYTES];
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    covey_plugin_log(COVEY_LOG_WARN, name, text);
}

static opening open_file(const char *file)
{
    opening result = {.library = dlopen(file, RTLD_NOW | RTLD_LOCAL)};
    const char *failure = result.library ? NULL : dlerror();
    if (failure && file) {
        (void)snprintf(result.failure, sizeof result.failure, "%s", failure);
        result.is_absent = strncmp(failure, file, strlen(file)) == 0 && strstr(failure, "No such file");
    }
    return result;
}

static bool names_a_file(const char *name)
{
    const size_t length = strlen(name);
    return strchr(name, '/') || (length >= 6 && strncmp(name, "lib", 3) == 0 && strcmp(name + length - 3, ".so") == 0);
}

/* `name` is a library's, or the X of STEM-X.so, or NULL for STEM.so. */
static opening open_library(const nccl_plugin_kind *kind, const char *name)
{
    opening first = {.is_absent = true};
    if (name) {
        first = open_file(strcasecmp(name, "STATIC_PLUGIN") == 0 ? NULL : name);
        if (first.library || names_a_file(name)) {
            return first;
        }
    }
    char file[PATH_MAX];
    (void)snprintf(file, sizeof file, "%s%s%s.so", kind->stem, name ? "-" : "", name ? name : "");
    const opening second = open_file(file);
    return second.library || first.is_absent ? second : first;
}

/* Every table starts with the plugin's name. */
static nccl_plugin newest_table(const nccl_plugin_kind *kind, void *library)
{
    for (int version = kind->newest; library && version >= kind->oldest; version--) {
        char symbol[64];
        (void)snprintf(symbol, sizeof symbol, "%s_v%d", kind->symbol, version);
        const char *const *table = (const char *const *)dlsym(library, symbol);
        if (table) {
            return (nccl_plugin){(const void *)table, *table && **table ? *table : kind->stem, version};
        }
    }
    return (nccl_plugin){0};
}

/* The first of the list that is a net plugin. The core warns of the others, if it needs one. */
static void *open_net_plugin(void)
{
    char names[TEXT_BYTES];
    if (covey_setting_get("net_plugin", names, sizeof names, NULL) != COVEY_OK || names[0] == '\0') {
        const char *given = nccl_variable(net.variable);
        (void)snprintf(names, sizeof names, "%s", given ? given : "libnccl-net.so");
    }
    char *rest = NULL;
    for (const char *name = strtok_r(names, ", ", &rest); name; name = strtok_r(NULL, ", ", &rest)) {
        void *library = strcasecmp(name, "none") != 0 ? open_library(&net, name).library : NULL;
        if (newest_table(&net, library).table) {
            return library;
        }
    }
    return NULL;
}

nccl_plugin nccl_plugin_find(const nccl_plugin_kind *kind)
{
    const char *name = nccl_variable(kind->variable);
    if (name && strcasecmp(name, "none") == 0) {
        return (nccl_plugin){0};
    }
    const opening opened = open_library(kind, name);
    const nccl_plugin found = newest_table(kind, opened.library ? opened.library : open_net_plugin());
    const char *known_as = name ? name : kind->stem;
    if (opened.library && !found.table) {
        nccl_plugin_warn(known_as, "it exports none of %s_v%d to v%d, so going on without it; check %s", kind->symbol,
                         kind->oldest, kind->newest, kind->variable);
    } else if (!opened.library && (name || !opened.is_absent)) {
        nccl_plugin_warn(known_as, "%s, so going on %s; check %s and LD_LIBRARY_PATH", opened.failure,
                         found.table ? "with the net plugin's" : "without it", kind->variable);
    }
    if (found.table) {
        nccl_log(NCCL_LOG_INFO, NCCL_LOG_INIT, "loaded the plugin '%s' through %s_v%d", found.name, kind->symbol,
                 found.version);
    }
    return found;
}
