#include "settings.h"

#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "conf_file.h"
#include "encryption.h"
#include "error.h"
#include "ignored.h"
#include "log.h"
#include "twins.h"

/* The most that the core takes by itself, on a GPU of its own. */
enum { USUAL_BLOCKS = 32 };

typedef struct scope {
    nccl_reading reading;
    char *secret;
    const char *overrides[5];
} scope;

static _Thread_local scope *current;

/* Which variable last gave each setting, for errors, which may come on any thread. A place is taken once. */
static struct {
    const char *_Atomic setting, *_Atomic variable;
} givers[NCCL_TWINS_MAX];

bool nccl_setting_is_given(const char *name)
{
    char value[1024];
    covey_setting_source source = COVEY_SETTING_DEFAULT;
    nccl_conf_load(); /* which may give it */
    return covey_setting_get(name, value, sizeof value, &source) == COVEY_OK && source != COVEY_SETTING_DEFAULT;
}

/* ---- Creation --------------------------------------------------------------------------------------------------- */

static ncclResult_t translate(nccl_reading *reading, const char *net_name)
{
    for (int index = 0; index < nccl_variable_count && reading->result == ncclSuccess; index++) {
        const nccl_variable_entry *entry = &nccl_variable_table[index];
        const char *text = nccl_variable(entry->name);
        reading->index = index;
        reading->variable = entry->name;
        if (!text && entry->translate == nccl_translate_net && net_name && net_name[0] != '\0') {
            reading->variable = "the config's netName";
            text = net_name;
        }
        if (text && entry->translate) {
            entry->translate(reading, text);
        }
    }
    return reading->result;
}

static void note_giver(const char *setting, const char *variable)
{
    for (size_t index = 0; index < NCCL_TWINS_MAX; index++) {
        const char *found = NULL;
        if (atomic_compare_exchange_strong(&givers[index].setting, &found, setting) || strcmp(found, setting) == 0) {
            givers[index].variable = variable;
            return;
        }
    }
}

static void report(const nccl_reading *reading)
{
    static atomic_flag has_reported = ATOMIC_FLAG_INIT;
    const bool is_first = !atomic_flag_test_and_set(&has_reported);
    for (int index = 0; index < nccl_variable_count && is_first; index++) {
        const char *name = nccl_variable_table[index].name;
        const char *text = nccl_variable(name);
        if (text) {
            nccl_log(NCCL_LOG_INFO, NCCL_LOG_ENV, "%s set by environment to %s", name, text);
        }
    }
    for (size_t index = 0; index < (size_t)reading->count; index++) {
        note_giver(reading->pairs[2 * index], reading->givers[index]);
        if (is_first) {
            nccl_log(NCCL_LOG_INFO, NCCL_LOG_ENV, "%s gives %s=%s", reading->givers[index], reading->pairs[2 * index],
                     reading->values[index]);
        }
    }
    if (is_first) {
        nccl_ignored_report(reading);
    }
}

static ncclResult_t prepare(scope *self, const char *net_name)
{
    nccl_reading *reading = &self->reading;
    NCCL_TRY(translate(reading, net_name));
    report(reading);
    /* The planner speaks only at this level. A scope does not change what Covey's own log shows. */
    if (nccl_log_shows(NCCL_LOG_INFO, NCCL_LOG_TUNING)) {
        nccl_reading_offer(reading, "COVEY_LOG", "debug");
    }
    if (!nccl_encryption_copy_secret(&self->secret)) {
        return nccl_fail_memory("reading the settings");
    }
    /* No variable may take away the encryption that a program asked for. */
    if (self->secret) {
        memcpy(self->overrides, (const char *[]){"COVEY_TLS", "on", "COVEY_SECRET", self->secret, NULL},
               sizeof self->overrides);
        note_giver("COVEY_TLS", "ncclSetEncryption");
        note_giver("COVEY_SECRET", "ncclSetEncryption");
    }
    return ncclSuccess;
}

ncclResult_t nccl_settings_begin(const char *net_name)
{
    nccl_log_start();
    scope *self = calloc(1, sizeof *self);
    if (!self) {
        return nccl_fail_memory("reading the settings");
    }
    const ncclResult_t result = prepare(self, net_name);
    if (result != ncclSuccess) {
        free(self);
        return result;
    }
    current = self;
    covey_setting_scope(self->reading.pairs, self->overrides);
    return ncclSuccess;
}

void nccl_settings_end(void)
{
    covey_setting_scope(NULL, NULL);
    if (current) {
        nccl_encryption_free_secret(current->secret);
        free(current);
        current = NULL;
    }
}

void nccl_settings_explain(char *text, size_t capacity)
{
    for (size_t index = 0; index < NCCL_TWINS_MAX && givers[index].variable; index++) {
        char note[128];
        snprintf(note, sizeof note, " (here %s gives %s)", givers[index].variable, givers[index].setting);
        if (strstr(text, givers[index].setting) && !strstr(text, note) && strlen(text) + strlen(note) < capacity) {
            memcpy(text + strlen(text), note, strlen(note) + 1);
        }
    }
}

/* ---- A config --------------------------------------------------------------------------------------------------- */

static int read_int(const char *name)
{
    const int64_t value = nccl_variable_value(name);
    return value > INT_MAX ? INT_MAX : value < INT_MIN ? INT_MIN + 1 : (int)value;
}

static void override_within(int *field, const char *name, int least, int most)
{
    const int value = read_int(name);
    *field = value >= least && value <= most ? value : *field;
}

static void override_sharing(int *field, const char *name)
{
    const int value = read_int(name);
    *field = value != NCCL_CONFIG_UNDEF_INT ? value == 1 : *field;
}

static int read_channels(const char *name, const char *old_name)
{
    const int value = read_int(nccl_variable(name) ? name : old_name);
    return value == NCCL_CONFIG_UNDEF_INT || value > 0 ? value : 1;
}

static void override_blocks(ncclConfig_t *config)
{
    override_within(&config->minCTAs, "NCCL_MIN_CTAS", 1, INT_MAX);
    override_within(&config->maxCTAs, "NCCL_MAX_CTAS", 1, INT_MAX);
    const int least = read_channels("NCCL_MIN_NCHANNELS", "NCCL_MIN_NRINGS");
    const int most = read_channels("NCCL_MAX_NCHANNELS", "NCCL_MAX_NRINGS");
    config->minCTAs = least > config->minCTAs ? least : config->minCTAs;
    config->maxCTAs = most > 0 && (config->maxCTAs <= 0 || most < config->maxCTAs) ? most : config->maxCTAs;
}

void nccl_settings_override(ncclConfig_t *config)
{
    override_within(&config->blocking, "NCCL_COMM_BLOCKING", 0, 1);
    override_sharing(&config->splitShare, "NCCL_COMM_SPLIT_SHARE_RESOURCES");
    const int mixes_graphs = read_int("NCCL_GRAPH_MIXING_SUPPORT");
    config->graphUsageMode = mixes_graphs == 0 ? 0 : mixes_graphs == 1 ? 2 : config->graphUsageMode;
    if (!nccl_setting_is_given("COVEY_MAX_BLOCKS")) {
        override_blocks(config);
    }
    config->minCTAs = nccl_within_channels(config->minCTAs);
    config->maxCTAs = nccl_within_channels(config->maxCTAs);
    if (config->maxCTAs > 0 && config->minCTAs > config->maxCTAs) {
        config->minCTAs = config->maxCTAs;
    }
    const char *text = nccl_variable("NCCL_CTA_POLICY");
    const int policy = text ? nccl_policy_of(text) : NCCL_CONFIG_UNDEF_INT;
    config->CTAPolicy = policy != NCCL_CONFIG_UNDEF_INT ? policy : config->CTAPolicy;
}

/* The core has one bound, and takes as many blocks below it as a call can keep busy. */
int nccl_settings_max_blocks(int min_ctas, int max_ctas)
{
    if (max_ctas > 0) {
        return max_ctas;
    }
    return min_ctas > USUAL_BLOCKS && !nccl_setting_is_given("COVEY_MAX_BLOCKS") ? min_ctas : 0;
}
