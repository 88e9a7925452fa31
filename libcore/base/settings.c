#include "base/settings.h"

#include <inttypes.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/log.h"
#include "base/parse.h"

typedef enum setting_kind {
    KIND_DURATION, /* uint64_t */
    KIND_BYTES,    /* uint64_t */
    KIND_COUNTER,  /* uint64_t */
    KIND_COUNT,    /* int */
    KIND_CHOICE,   /* int */
    KIND_SWITCH,   /* bool */
    KIND_PATH,     /* char[COVEY_SETTING_TEXT], never agreed */
    KIND_PATH_LIST /* the same */
} setting_kind;

typedef struct setting {
    const char *name;
    const char *default_value;
    const char *description;
    size_t field;
    const char *const *choices;
    setting_kind kind;
    bool is_agreed;
} setting;

static const char *const simd_choices[] = {"auto", "portable", "avx2", "avx512", NULL};
static const char *const gpu_wait_choices[] = {"auto", "spin", "yield", NULL};
static const char *const order_choices[] = {"fixed", "any", NULL};
static const char *const multicast_choices[] = {"auto", "on", "off", NULL};

#define FIELD(name) offsetof(covey_settings, name)

/* docs/settings.md repeats this table, and a test compares the two. */
static const setting table[] = {
    {"COVEY_TIMEOUT", "10min", "How long a call may wait for other ranks", FIELD(timeout), .kind = KIND_DURATION},
    {"COVEY_CONNECT_TIMEOUT", "10min", "How long creating a communicator may wait for the other ranks",
     FIELD(connect_timeout), .kind = KIND_DURATION},
    {"COVEY_LOG", "warn", "What is written to stderr: off, error, warn, info or debug", FIELD(log), .kind = KIND_CHOICE,
     .choices = covey_log_level_names},
    {"COVEY_SIMD", "auto", "The widest instructions that host reductions may use: auto, portable, avx2 or avx512",
     FIELD(simd), .kind = KIND_CHOICE, .choices = simd_choices},
    {"COVEY_MAX_BLOCKS", "0", "The most thread blocks that a kernel may use; 0 lets Covey choose", FIELD(max_blocks),
     .kind = KIND_COUNT},
    {"COVEY_GPU_WAIT", "auto",
     "How a rank waits for its peers on the GPU: spin in a kernel, yield the GPU meanwhile, or auto", FIELD(gpu_wait),
     .kind = KIND_CHOICE, .choices = gpu_wait_choices, .is_agreed = true},
    {"COVEY_PEER_ACCESS", "on", "Whether ranks map each other's GPU memory; off stages through pinned host memory",
     FIELD(peer_access), .kind = KIND_SWITCH, .is_agreed = true},
    {"COVEY_ORDER", "fixed", "The order in which reductions combine the ranks: fixed, or any, which allows multicast",
     FIELD(order), .kind = KIND_CHOICE, .choices = order_choices, .is_agreed = true},
    {"COVEY_MULTICAST", "auto", "Whether multicast (NVLS) may be used: on, off, or auto for only when the order is any",
     FIELD(multicast), .kind = KIND_CHOICE, .choices = multicast_choices, .is_agreed = true},
    {"COVEY_GPU_STAGING", "0",
     "Bytes of staging that the ranks of one GPU keep in use together; 0 follows its L2 cache", FIELD(gpu_staging),
     .kind = KIND_BYTES, .is_agreed = true},
    {"COVEY_GPU_SMALL_LIMIT", "0", "The most bytes that a rank sends with flags in the data; 0 lets Covey choose",
     FIELD(gpu_small_limit), .kind = KIND_BYTES, .is_agreed = true},
    {"COVEY_FIRST_SEQUENCE", "0", "Where sequence counters start, for testing their wrap", FIELD(first_sequence),
     .kind = KIND_COUNTER, .is_agreed = true},
    {"COVEY_RUNTIME_DIR", "", "A directory for local sockets, which containers can share; empty uses abstract sockets",
     FIELD(runtime_dir), .kind = KIND_PATH},
    {"COVEY_CACHE_DIR", "", "The writable cache of compiled kernels; empty uses the user's cache directory",
     FIELD(cache_dir), .kind = KIND_PATH},
    {"COVEY_CACHE_PATH", "", "Read-only caches of compiled kernels, separated by colons", FIELD(cache_path),
     .kind = KIND_PATH_LIST},
    {"COVEY_CUDA_LIBRARY_PATH", "", "Directories searched first for CUDA's libraries, separated by colons",
     FIELD(cuda_library_path), .kind = KIND_PATH_LIST},
};

enum { SETTING_COUNT = sizeof table / sizeof *table };
_Static_assert(SETTING_COUNT <= COVEY_SETTINGS_AGREED_MAX, "every setting could be an agreed one");

/* Drops the spaces around each entry, and empty entries. */
static bool store_paths(const char *text, const char *separators, char *field)
{
    size_t stored = 0;
    while (*text != '\0') {
        const size_t span = strcspn(text, separators);
        size_t length = span;
        const char *entry = covey_parse_trim(text, &length);
        text += span + (text[span] != '\0');
        if (length == 0) {
            continue;
        }
        if (stored + (stored > 0) + length >= COVEY_SETTING_TEXT) {
            return false;
        }
        if (stored > 0) {
            field[stored++] = ':';
        }
        memcpy(field + stored, entry, length);
        stored += length;
    }
    field[stored] = '\0';
    return true;
}

static bool store_count(const char *text, int *field)
{
    uint64_t count;
    if (!covey_parse_integer(text, &count) || count > INT_MAX) {
        return false;
    }
    *field = (int)count;
    return true;
}

static covey_status refuse(const setting *entry, const char *text, const char *expected)
{
    return covey_fail(COVEY_ERROR_ARGUMENT, "%s=\"%.200s\" is not valid: expected %s", entry->name, text, expected);
}

static covey_status refuse_choice(const setting *entry, const char *text)
{
    char expected[256] = "one of";
    for (const char *const *choice = entry->choices; *choice != NULL; choice++) {
        const size_t length = strlen(expected);
        snprintf(expected + length, sizeof expected - length, " %s%s", *choice, choice[1] != NULL ? "," : "");
    }
    return refuse(entry, text, expected);
}

static covey_status store(const setting *entry, const char *text, void *field)
{
    switch (entry->kind) {
    case KIND_DURATION:
        return covey_parse_duration(text, field) && *(uint64_t *)field > 0
                   ? COVEY_OK
                   : refuse(entry, text, "a time above 0, such as 30s, 5min or 250ms, or inf for no limit");
    case KIND_BYTES:
        return covey_parse_bytes(text, field) ? COVEY_OK : refuse(entry, text, "a size such as 4096, 64K or 1.5 GiB");
    case KIND_COUNTER:
        return covey_parse_integer(text, field) ? COVEY_OK : refuse(entry, text, "a whole number from 0 to 2^64 - 1");
    case KIND_COUNT:
        return store_count(text, field) ? COVEY_OK : refuse(entry, text, "a whole number from 0 to 2^31 - 1");
    case KIND_CHOICE:
        return covey_parse_choice(text, entry->choices, field) ? COVEY_OK : refuse_choice(entry, text);
    case KIND_SWITCH:
        return covey_parse_switch(text, field) ? COVEY_OK : refuse(entry, text, "on or off");
    case KIND_PATH:
    case KIND_PATH_LIST:
        break;
    }
    return store_paths(text, entry->kind == KIND_PATH_LIST ? ":" : "", field)
               ? COVEY_OK
               : refuse(entry, text, "at most 1023 characters");
}

covey_status covey_settings_read(covey_settings *settings)
{
    memset(settings, 0, sizeof *settings);
    for (const setting *entry = table; entry < table + SETTING_COUNT; entry++) {
        const char *text = getenv(entry->name);
        size_t length = text != NULL ? strlen(text) : 0;
        covey_parse_trim(text, &length);
        COVEY_TRY(store(entry, length > 0 ? text : entry->default_value, (char *)settings + entry->field));
    }
    covey_log_set_level((covey_log_level)settings->log);
    return COVEY_OK;
}

static uint64_t number_in(const setting *entry, const void *field)
{
    if (entry->kind == KIND_SWITCH) {
        return *(const bool *)field;
    }
    if (entry->kind == KIND_COUNT || entry->kind == KIND_CHOICE) {
        return (uint64_t)*(const int *)field;
    }
    return *(const uint64_t *)field;
}

void covey_settings_agreed(const covey_settings *settings, uint64_t values[COVEY_SETTINGS_AGREED_MAX])
{
    memset(values, 0, COVEY_SETTINGS_AGREED_MAX * sizeof *values);
    for (const setting *entry = table; entry < table + SETTING_COUNT; entry++) {
        if (entry->is_agreed) {
            *values++ = number_in(entry, (const char *)settings + entry->field);
        }
    }
}

/* NULL for a value that is written as a number. */
static const char *word_for(const setting *entry, uint64_t value)
{
    if (entry->kind == KIND_SWITCH) {
        return value != 0 ? "on" : "off";
    }
    for (uint64_t choice = 0; entry->kind == KIND_CHOICE && entry->choices[choice] != NULL; choice++) {
        if (choice == value) {
            return entry->choices[choice];
        }
    }
    return NULL;
}

const char *covey_settings_format_agreed(char *text, size_t capacity, int index, uint64_t value)
{
    for (const setting *entry = table; entry < table + SETTING_COUNT; entry++) {
        if (!entry->is_agreed || index-- != 0) {
            continue;
        }
        const char *word = word_for(entry, value);
        if (word != NULL) {
            snprintf(text, capacity, "%s=%s", entry->name, word);
        } else {
            snprintf(text, capacity, "%s=%" PRIu64, entry->name, value);
        }
        return text;
    }
    snprintf(text, capacity, "%" PRIu64 " for a setting of another build", value);
    return text;
}

int covey_setting_describe(int index, const char **name, const char **default_value, const char **description)
{
    if (index < 0 || index >= SETTING_COUNT) {
        return 0;
    }
    if (name != NULL) {
        *name = table[index].name;
    }
    if (default_value != NULL) {
        *default_value = table[index].default_value;
    }
    if (description != NULL) {
        *description = table[index].description;
    }
    return 1;
}
