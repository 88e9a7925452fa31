#include "ignored.h"

#include <fnmatch.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "conf_file.h"
#include "covey.h"

enum { NAME_BYTES = 80, LIST_BYTES = 2048 };

/* Container images, builds, nccl-tests and PyTorch use these. NCCL does not read them either. */
static bool is_foreign(const char *name)
{
    static const char *const patterns[] = {"NCCL_VERSION",       "NCCL_HOME",         "NCCL_ROOT*",
                                           "NCCL_DIR",           "NCCL_PATH",         "NCCL_INCLUDE*",
                                           "NCCL_LIB*",          "NCCL_TESTS_*",      "NCCL_ASYNC_ERROR_HANDLING",
                                           "NCCL_BLOCKING_WAIT", "NCCL_DESYNC_DEBUG", "NCCL_ENABLE_TIMING"};
    for (size_t index = 0; index < sizeof patterns / sizeof *patterns; index++) {
        if (fnmatch(patterns[index], name, 0) == 0) {
            return true;
        }
    }
    return false;
}

/* NULL if it counts. "" needs no reason. */
static const char *excuse_for(const nccl_reading *reading, const char *name)
{
    const nccl_variable_entry *entry = nccl_variable_find(name);
    if (!entry) {
        return is_foreign(name) ? NULL : "";
    }
    const char *excuse = reading->excuses[entry - nccl_variable_table];
    return excuse[0] != '\0' ? excuse : nccl_variable_fault(entry);
}

static bool names_plugin(const char *variable)
{
    const char *name = nccl_variable(variable);
    return name && !nccl_word_is(name, strlen(name), "none");
}

void nccl_ignored_report(const nccl_reading *reading)
{
    char list[LIST_BYTES];
    size_t length = (size_t)snprintf(list, sizeof list, "%s", nccl_conf_skipped());
    int left_out = 0;
    for (char **variable = environ; variable && *variable; variable++) {
        const size_t span = strcspn(*variable, "=");
        if (strncmp(*variable, "NCCL_", strlen("NCCL_")) != 0 || strlen(*variable) <= span + 1) {
            continue;
        }
        char name[NAME_BYTES];
        snprintf(name, sizeof name, "%.*s", (int)span, *variable);
        const char *why = excuse_for(reading, name);
        if (why && length + strlen(name) + strlen(why) + sizeof ",  ()" > sizeof list) {
            left_out++;
        } else if (why) {
            length += (size_t)snprintf(list + length, sizeof list - length, "%s%s%s%s%s", length > 0 ? ", " : "", name,
                                       why[0] ? " (" : "", why, why[0] ? ")" : "");
        }
    }
    if (length == 0) {
        return;
    }
    char more[32] = "";
    if (left_out > 0) {
        snprintf(more, sizeof more, ", and %d more", left_out);
    }
    const bool has_plugin =
        names_plugin("NCCL_NET_PLUGIN") || names_plugin("NCCL_TUNER_PLUGIN") || names_plugin("NCCL_PROFILER_PLUGIN");
    char line[LIST_BYTES + 256];
    snprintf(line, sizeof line, "Covey stands in for NCCL, and ignores %s%s%s; see docs/nccl-settings.md", list, more,
             has_plugin ? "; a plugin may still read its own" : "");
    covey_log_write(COVEY_LOG_WARN, line);
}
