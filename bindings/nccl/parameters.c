/* ncclParam*, over the table of variables. A handle is an entry's address, and a value is read when it is asked for. */
#include <stdio.h>
#include <string.h>

#include "error.h"
#include "variables.h"

enum { TEXT_BYTES = 4096 };

/* Which typed function serves each kind is as under NCCL: a switch and a level have none. */
static const struct {
    const char *type, *getter;
    int bytes;
} kinds[] = {
    [NCCL_KIND_TEXT] = {"const char*", "ncclParamGetStr", 0},
    [NCCL_KIND_NUMBER] = {"int64_t", "ncclParamGetI64", 8},
    [NCCL_KIND_SWITCH] = {"bool", "ncclParamGet", 1},
    [NCCL_KIND_LEVEL] = {"ncclDebugLogLevel", "ncclParamGet", 4},
    [NCCL_KIND_LEVELS] = {"uint32_t", "ncclParamGetU32", 4},
    [NCCL_KIND_SUBSYSTEMS] = {"uint64_t", "ncclParamGetU64", 8},
};

static ncclResult_t find(const char *function, const char *key, const nccl_variable_entry **entry)
{
    NCCL_TRY(nccl_check_pointer(key, function, "key"));
    *entry = nccl_variable_find(key);
    if (!*entry) {
        nccl_fail(ncclInvalidArgument, "%s: \"%.80s\" is no parameter; ncclParamGetAllParameterKeys lists them",
                  function, key);
        return ncclInvalidArgument;
    }
    return ncclSuccess;
}

static ncclResult_t unwrap(const char *function, ncclParamHandle_t handle, const void *out,
                           const nccl_variable_entry **entry)
{
    const uintptr_t offset = (uintptr_t)handle - (uintptr_t)nccl_variable_table;
    if (offset % sizeof **entry != 0 || offset / sizeof **entry >= (size_t)nccl_variable_count) {
        nccl_fail(ncclInvalidArgument, "%s: the handle is not one from ncclParamBind", function);
        return ncclInvalidArgument;
    }
    *entry = &nccl_variable_table[offset / sizeof **entry];
    return nccl_check_pointer(out, function, "out");
}

static ncclResult_t check_type(const char *function, const nccl_variable_entry *entry)
{
    if (strcmp(function, kinds[entry->kind].getter) != 0) {
        return nccl_fail(ncclInvalidArgument, "%s: %s is of the type %s; call %s", function, entry->name,
                         kinds[entry->kind].type, kinds[entry->kind].getter);
    }
    return ncclSuccess;
}

static void write_text(const nccl_variable_entry *entry, char text[TEXT_BYTES])
{
    if (entry->kind == NCCL_KIND_TEXT) {
        snprintf(text, TEXT_BYTES, "%s", nccl_variable_text(entry));
    } else {
        nccl_variable_spell(entry, text, TEXT_BYTES);
    }
}

static void write_number(const nccl_variable_entry *entry, void *out)
{
    const uint64_t wide = (uint64_t)nccl_variable_value(entry->name);
    const uint32_t middle = (uint32_t)wide;
    const uint8_t narrow = (uint8_t)wide;
    const size_t bytes = (size_t)kinds[entry->kind].bytes;
    memcpy(out,
           bytes == sizeof wide     ? (const void *)&wide
           : bytes == sizeof middle ? (const void *)&middle
                                    : &narrow,
           bytes);
}

static bool is_listed(const nccl_variable_entry *entry)
{
    return !entry->is_private || nccl_variable_value("NCCL_PARAM_DUMP_ALL") != 0;
}

ncclResult_t ncclParamBind(ncclParamHandle_t *handle, const char *key)
{
    const nccl_variable_entry *entry;
    NCCL_TRY(nccl_check_pointer(handle, __func__, "out"));
    NCCL_TRY(find(__func__, key, &entry));
    *handle = (ncclParamHandle_t)entry;
    return ncclSuccess;
}
NCCL_EXPORT(ncclParamBind);

static ncclResult_t get_typed(const char *function, ncclParamHandle_t handle, void *value)
{
    const nccl_variable_entry *entry;
    NCCL_TRY(unwrap(function, handle, value, &entry));
    NCCL_TRY(check_type(function, entry));
    write_number(entry, value);
    return ncclSuccess;
}

#define DEFINE_GETTER(suffix, type)                                           \
    ncclResult_t ncclParamGet##suffix(ncclParamHandle_t handle, type(*value)) \
    {                                                                         \
        return get_typed(__func__, handle, value);                            \
    }                                                                         \
    NCCL_EXPORT(ncclParamGet##suffix)

DEFINE_GETTER(I8, int8_t);
DEFINE_GETTER(I16, int16_t);
DEFINE_GETTER(I32, int32_t);
DEFINE_GETTER(I64, int64_t);
DEFINE_GETTER(U8, uint8_t);
DEFINE_GETTER(U16, uint16_t);
DEFINE_GETTER(U32, uint32_t);
DEFINE_GETTER(U64, uint64_t);

ncclResult_t ncclParamGetStr(ncclParamHandle_t handle, const char **value)
{
    static _Thread_local char text[TEXT_BYTES];
    const nccl_variable_entry *entry;
    NCCL_TRY(unwrap(__func__, handle, (const void *)value, &entry));
    NCCL_TRY(check_type(__func__, entry));
    write_text(entry, text);
    *value = text;
    return ncclSuccess;
}
NCCL_EXPORT(ncclParamGetStr);

ncclResult_t ncclParamGet(ncclParamHandle_t handle, void *value, int capacity, int *length)
{
    const nccl_variable_entry *entry;
    NCCL_TRY(unwrap(__func__, handle, value, &entry));
    NCCL_TRY(nccl_check_pointer(length, __func__, "len"));
    const char *text = entry->kind == NCCL_KIND_TEXT ? nccl_variable_text(entry) : NULL;
    const int bytes = text ? (int)strlen(text) + 1 : kinds[entry->kind].bytes;
    *length = bytes <= capacity ? bytes : 0;
    if (bytes > capacity) {
        return nccl_fail(ncclInvalidArgument, "%s: maxLen is %d, and %s needs %d bytes", __func__, capacity,
                         entry->name, bytes);
    }
    if (text) {
        memcpy(value, text, (size_t)bytes);
    } else {
        write_number(entry, value);
    }
    return ncclSuccess;
}
NCCL_EXPORT(ncclParamGet);

ncclResult_t ncclParamGetParameter(const char *key, const char **value, int *length)
{
    static _Thread_local char text[TEXT_BYTES];
    const nccl_variable_entry *entry;
    NCCL_TRY(nccl_check_pointer((const void *)value, __func__, "value"));
    NCCL_TRY(nccl_check_pointer(length, __func__, "valueLen"));
    *value = NULL;
    *length = 0;
    NCCL_TRY(find(__func__, key, &entry));
    write_text(entry, text);
    *value = text;
    *length = (int)strlen(text);
    return ncclSuccess;
}
NCCL_EXPORT(ncclParamGetParameter);

ncclResult_t ncclParamGetAllParameterKeys(const char ***keys, int *count)
{
    static _Thread_local const char *names[NCCL_VARIABLES_MAX];
    NCCL_TRY(nccl_check_pointer((const void *)keys, __func__, "table"));
    NCCL_TRY(nccl_check_pointer(count, __func__, "tableLen"));
    *keys = names;
    *count = 0;
    for (int index = 0; index < nccl_variable_count; index++) {
        if (is_listed(&nccl_variable_table[index])) {
            names[(*count)++] = nccl_variable_table[index].name;
        }
    }
    return ncclSuccess;
}
NCCL_EXPORT(ncclParamGetAllParameterKeys);

/* To stdout, as under NCCL. */
void ncclParamDumpAll(void)
{
    for (const nccl_variable_entry *entry = nccl_variable_table; entry < nccl_variable_table + nccl_variable_count;
         entry++) {
        if (is_listed(entry)) {
            char text[TEXT_BYTES] = "";
            if (nccl_variable(entry->name) || entry->default_value[0] != '\0') {
                write_text(entry, text);
            }
            printf("%s (%s) %s\n    value=\"%s\" default=\"%s\"\n", entry->name, kinds[entry->kind].type,
                   entry->description, text, entry->default_value);
        }
    }
    fflush(stdout);
}
NCCL_EXPORT(ncclParamDumpAll);
