#include "twins.h"

#include <dlfcn.h>
#include <glob.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "conf_file.h"
#include "log.h"
#include "settings.h"

void nccl_reading_excuse(nccl_reading *reading, const char *why)
{
    snprintf(reading->excuses[reading->index], sizeof *reading->excuses, "%s", why);
}

bool nccl_reading_yields(nccl_reading *reading, const char *setting)
{
    const bool is_given = nccl_setting_is_given(setting);
    if (is_given) {
        snprintf(reading->excuses[reading->index], sizeof *reading->excuses, "%s is set", setting);
    }
    return is_given;
}

bool nccl_reading_has(const nccl_reading *reading, const char *setting)
{
    for (const char *const *pair = reading->pairs; *pair; pair += 2) {
        if (strcmp(*pair, setting) == 0) {
            return true;
        }
    }
    return false;
}

void nccl_reading_offer(nccl_reading *reading, const char *setting, const char *value)
{
    if (nccl_reading_yields(reading, setting) || nccl_reading_has(reading, setting)) {
        return;
    }
    if (strlen(value) >= sizeof *reading->values || reading->count == NCCL_TWINS_MAX) {
        nccl_reading_excuse(reading, "longer than 1023 characters");
        return;
    }
    const size_t place = (size_t)reading->count++;
    reading->givers[place] = reading->variable;
    reading->pairs[2 * place] = setting;
    reading->pairs[2 * place + 1] = memcpy(reading->values[place], value, strlen(value) + 1);
}

static bool is(const char *text, const char *word)
{
    return nccl_word_is(text, strlen(text), word);
}

static int64_t number(const nccl_reading *reading)
{
    return nccl_variable_value(reading->variable);
}

/* ---- Files ------------------------------------------------------------------------------------------------------ */

void nccl_translate_conf_file(nccl_reading *reading, const char *text)
{
    (void)text;
    nccl_reading_excuse(reading, nccl_conf_named_file_failed() ? "it cannot be read" : "");
}

void nccl_translate_log_file(nccl_reading *reading, const char *text)
{
    (void)text;
    nccl_reading_excuse(reading, nccl_log_file_failed() ? "it cannot be written" : "");
}

/* ---- Networks --------------------------------------------------------------------------------------------------- */

/* To NCCL what follows a colon is a port, which an interface does not have. */
void nccl_translate_interfaces(nccl_reading *reading, const char *text)
{
    char list[sizeof *reading->values + 1];
    size_t length = 0;
    for (bool is_port = false; *text != '\0' && length + 1 < sizeof list; text++) {
        is_port = *text == ':' || (is_port && *text != ',');
        list[length] = *text;
        length += !is_port;
    }
    list[length] = '\0';
    nccl_reading_offer(reading, "COVEY_INTERFACE", list);
}

void nccl_translate_net(nccl_reading *reading, const char *text)
{
    nccl_reading_offer(reading, "COVEY_TRANSPORT", is(text, "Socket") ? "tcp" : is(text, "IB") ? "verbs" : "plugin");
}

/* The core reads the variable itself. */
void nccl_translate_net_plugin(nccl_reading *reading, const char *text)
{
    (void)text;
    nccl_reading_yields(reading, "COVEY_NET_PLUGIN");
}

static bool may_have_net_plugin(void)
{
    const char *name = nccl_variable("NCCL_NET_PLUGIN");
    if (nccl_setting_is_given("COVEY_NET_PLUGIN") || nccl_setting_is_given("COVEY_PLUGINS")) {
        return true;
    }
    /* It stays loaded, as it does once the core has looked for it. */
    return name ? !is(name, "none") : dlopen("libnccl-net.so", RTLD_NOW | RTLD_LOCAL) != NULL;
}

/* It does not disable a plugin, which naming TCP would. */
void nccl_translate_ib_disable(nccl_reading *reading, const char *text)
{
    (void)text;
    if (number(reading) == 0 || nccl_reading_yields(reading, "COVEY_TRANSPORT")) {
        return;
    }
    if (nccl_reading_has(reading, "COVEY_TRANSPORT") || may_have_net_plugin()) {
        nccl_reading_offer(reading, "COVEY_VERBS_DEVICES", "=none");
    } else {
        nccl_reading_offer(reading, "COVEY_TRANSPORT", "tcp");
    }
}

void nccl_translate_devices(nccl_reading *reading, const char *text)
{
    nccl_reading_offer(reading, "COVEY_VERBS_DEVICES", text);
}

static bool file_says(const char *folder, const char *name, const char *words)
{
    char path[PATH_MAX];
    char line[64] = "";
    snprintf(path, sizeof path, "%s/%s", folder, name);
    FILE *file = fopen(path, "re");
    const bool says = file && fgets(line, sizeof line, file) && strstr(line, words);
    if (file) {
        fclose(file);
    }
    return says;
}

static bool has_active_infiniband(void)
{
    glob_t ports;
    bool is_found = false;
    if (glob("/sys/class/infiniband/*/ports/*", GLOB_NOSORT, NULL, &ports) == 0) {
        for (size_t index = 0; index < ports.gl_pathc && !is_found; index++) {
            const char *port = ports.gl_pathv[index];
            is_found = file_says(port, "link_layer", "InfiniBand") && file_says(port, "state", ": ACTIVE");
        }
    }
    globfree(&ports);
    return is_found;
}

/* NCCL applies it to RoCE alone, so scripts carry it to InfiniBand, where Covey would find the entry empty and pass the
 * port over. */
void nccl_translate_gid(nccl_reading *reading, const char *text)
{
    (void)text;
    const int64_t index = number(reading);
    if (index > UINT8_MAX) {
        nccl_reading_excuse(reading, "above 255");
    } else if (index >= 0 && has_active_infiniband()) {
        nccl_reading_excuse(reading, "this host has InfiniBand; COVEY_VERBS_GID would insist");
    } else if (index >= 0) {
        char value[24];
        snprintf(value, sizeof value, "%" PRId64, index);
        nccl_reading_offer(reading, "COVEY_VERBS_GID", value);
    }
}

/* ---- Switches --------------------------------------------------------------------------------------------------- */

/* Covey draws no line at a distance: a path is used wherever it works, which is NCCL's SYS, or never. */
static void translate_distance(nccl_reading *reading, const char *text, const char *setting, const char *never)
{
    if (is(text, "LOC") || is(text, "0")) {
        nccl_reading_offer(reading, setting, never);
    } else if (!is(text, "SYS") && strtol(text, NULL, 0) < 4) {
        nccl_reading_excuse(reading, "only LOC and SYS have a meaning");
    }
}

void nccl_translate_gdr_level(nccl_reading *reading, const char *text)
{
    translate_distance(reading, text, "COVEY_GPU_COMBINE", "cpu");
}

void nccl_translate_p2p_level(nccl_reading *reading, const char *text)
{
    translate_distance(reading, text, "COVEY_PEER_ACCESS", "off");
}

static void switch_off_if(bool condition, nccl_reading *reading, const char *setting)
{
    if (condition) {
        nccl_reading_offer(reading, setting, "off");
    }
}

void nccl_translate_p2p_disable(nccl_reading *reading, const char *text)
{
    (void)text;
    switch_off_if(number(reading) == 1, reading, "COVEY_PEER_ACCESS");
}

/* Alone it changes nothing under NCCL either, where GPUs reach each other. */
void nccl_translate_shm_disable(nccl_reading *reading, const char *text)
{
    (void)text;
    if (number(reading) == 1 && nccl_reading_has(reading, "COVEY_PEER_ACCESS")) {
        nccl_reading_offer(reading, "COVEY_PRETEND_HOSTS", "99999999"); /* at most one for each rank */
    } else if (number(reading) == 1) {
        nccl_reading_excuse(reading, "it counts only with NCCL_P2P_DISABLE");
    }
}

void nccl_translate_nvls(nccl_reading *reading, const char *text)
{
    (void)text;
    switch_off_if(number(reading) == 0, reading, "COVEY_MULTICAST");
}

void nccl_translate_mnnvl(nccl_reading *reading, const char *text)
{
    (void)text;
    switch_off_if(number(reading) == 0, reading, "COVEY_NVLINK_DOMAIN");
}

void nccl_translate_nvtx(nccl_reading *reading, const char *text)
{
    (void)text;
    switch_off_if(number(reading) != 0, reading, "COVEY_NVTX");
}

void nccl_translate_ras(nccl_reading *reading, const char *text)
{
    (void)text;
    switch_off_if(number(reading) != 1, reading, "COVEY_STATUS");
}

/* ---- Those that act through a config ---------------------------------------------------------------------------- */

void nccl_translate_blocks(nccl_reading *reading, const char *text)
{
    (void)text;
    nccl_reading_yields(reading, "COVEY_MAX_BLOCKS");
}

int nccl_policy_of(const char *text)
{
    static const char *const names[] = {[NCCL_CTA_POLICY_DEFAULT] = "DEFAULT",
                                        [NCCL_CTA_POLICY_EFFICIENCY] = "EFFICIENCY",
                                        [NCCL_CTA_POLICY_ZERO] = "ZERO"};
    if (text[0] >= '0' && text[0] <= '2') {
        return text[0] - '0';
    }
    int policy = NCCL_CONFIG_UNDEF_INT;
    for (; *text != '\0'; text += *text == '|') {
        const size_t length = strcspn(text, "|");
        for (int each = 0; each <= NCCL_CTA_POLICY_ZERO; each++) {
            policy = each > policy && nccl_word_is(text, length, names[each]) ? each : policy; /* ZERO wins */
        }
        text += length;
    }
    return policy;
}

void nccl_translate_policy(nccl_reading *reading, const char *text)
{
    nccl_reading_excuse(reading, nccl_policy_of(text) == NCCL_CONFIG_UNDEF_INT ? "not a value that it takes" : "");
}
