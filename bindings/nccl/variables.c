#include "variables.h"

#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "conf_file.h"
#include "interface.h"
#include "log.h"
#include "twins.h"

/* docs/nccl-settings.md repeats this table, and a test compares the two. Of two that give the same setting of Covey's,
 * the earlier wins. */
const nccl_variable_entry nccl_variable_table[] = {
    {"NCCL_CONF_FILE", NCCL_KIND_TEXT, "", "The file to read in place of ~/.nccl.conf",
     .translate = nccl_translate_conf_file},
    {"NCCL_DEBUG", NCCL_KIND_LEVEL, "NONE",
     "What is logged: VERSION, WARN, ATTN, INFO or TRACE, each with those before it", .translate = NULL},
    {"NCCL_DEBUG_LEVELS", NCCL_KIND_LEVELS, "NONE", "Single levels to log as well", .translate = NULL},
    {"NCCL_DEBUG_SUBSYS", NCCL_KIND_SUBSYSTEMS, "INIT,ENV,BOOTSTRAP",
     "Whose INFO and TRACE lines are written, such as INIT,COLL or ^ENV or ALL", .translate = NULL},
    {"NCCL_DEBUG_FILE", NCCL_KIND_TEXT, "",
     "A file for the log in place of stdout, with %h for the host and %p for the process",
     .translate = nccl_translate_log_file},
    {"NCCL_DEBUG_TIMESTAMP_LEVELS", NCCL_KIND_LEVELS, "WARN,ATTN", "The levels whose lines begin with the time",
     .translate = NULL},
    {"NCCL_DEBUG_TIMESTAMP_FORMAT", NCCL_KIND_TEXT, "[%F %T] ",
     "That time as for strftime, with %1f to %9f for parts of a second and _ for a space", .translate = NULL},
    {"NCCL_WARN_ENABLE_DEBUG_INFO", NCCL_KIND_SWITCH, "FALSE", "Whether the first WARN line turns INFO on",
     .is_private = true},

    {"NCCL_SOCKET_IFNAME", NCCL_KIND_TEXT, "", "Gives COVEY_INTERFACE, such as eth,ib or =eth0 or ^docker or ^=docker0",
     .translate = nccl_translate_interfaces},
    {"NCCL_NET", NCCL_KIND_TEXT, "",
     "Gives COVEY_TRANSPORT: tcp for Socket, verbs for IB, and plugin for any other name",
     .translate = nccl_translate_net},
    {"NCCL_NET_PLUGIN", NCCL_KIND_TEXT, "", "Stands in for COVEY_NET_PLUGIN", .translate = nccl_translate_net_plugin},
    {"NCCL_IB_DISABLE", NCCL_KIND_NUMBER, "0",
     "1 gives COVEY_TRANSPORT=tcp, or where there may be a net plugin leaves COVEY_VERBS_DEVICES no device",
     .translate = nccl_translate_ib_disable},
    {"NCCL_IB_HCA", NCCL_KIND_TEXT, "",
     "Gives COVEY_VERBS_DEVICES, such as mlx5 or =mlx5_0:1,mlx5_1:1 or ^=mlx5_2; rails and planes are ignored",
     .translate = nccl_translate_devices},
    {"NCCL_IB_GID_INDEX", NCCL_KIND_NUMBER, "-1",
     "Gives COVEY_VERBS_GID; it is for RoCE, and so ignored on a host with an active InfiniBand port",
     .translate = nccl_translate_gid},
    {"NCCL_NET_GDR_LEVEL", NCCL_KIND_TEXT, "", "LOC or 0 gives COVEY_GPU_COMBINE=cpu, which rules out GPUDirect",
     .translate = nccl_translate_gdr_level},
    {"NCCL_COMM_ID", NCCL_KIND_TEXT, "", "The host:port where rank 0 listens, in place of a unique id",
     .translate = NULL},

    {"NCCL_P2P_DISABLE", NCCL_KIND_NUMBER, "0",
     "1 gives COVEY_PEER_ACCESS=off, which stages GPU data through host memory",
     .translate = nccl_translate_p2p_disable},
    {"NCCL_P2P_LEVEL", NCCL_KIND_TEXT, "", "LOC or 0 does the same", .translate = nccl_translate_p2p_level},
    {"NCCL_SHM_DISABLE", NCCL_KIND_NUMBER, "0",
     "1, with P2P disabled too, sends all data through the network: COVEY_PRETEND_HOSTS makes each rank a host",
     .translate = nccl_translate_shm_disable},
    {"NCCL_NVLS_ENABLE", NCCL_KIND_NUMBER, "2", "0 gives COVEY_MULTICAST=off; using multicast takes COVEY_ORDER=any",
     .translate = nccl_translate_nvls},
    {"NCCL_MNNVL_ENABLE", NCCL_KIND_NUMBER, "2", "0 gives COVEY_NVLINK_DOMAIN=off", .translate = nccl_translate_mnnvl},
    {"NCCL_NVTX_DISABLE", NCCL_KIND_NUMBER, "0", "1 gives COVEY_NVTX=off", .translate = nccl_translate_nvtx},
    {"NCCL_RAS_ENABLE", NCCL_KIND_NUMBER, "1", "0 gives COVEY_STATUS=off, so that covey status shows nothing",
     .translate = nccl_translate_ras},

    {"NCCL_ALGO", NCCL_KIND_TEXT, "", "Gives COVEY_ALGORITHM, the choice between hosts",
     .translate = nccl_translate_algorithms},
    {"NCCL_PROTO", NCCL_KIND_TEXT, "", "Gives COVEY_GPU_SMALL_LIMIT, the choice within a host",
     .translate = nccl_translate_protocols},
    {"NCCL_MAX_CTAS", NCCL_KIND_NUMBER, "", "Replaces a config's maxCTAs, which acts as COVEY_MAX_BLOCKS",
     .translate = nccl_translate_blocks},
    {"NCCL_MIN_CTAS", NCCL_KIND_NUMBER, "", "Replaces a config's minCTAs, which raises the usual bound of 32 blocks",
     .translate = nccl_translate_blocks},
    {"NCCL_MAX_NCHANNELS", NCCL_KIND_NUMBER, "", "As NCCL_MAX_CTAS; the lower of the two holds",
     .translate = nccl_translate_blocks},
    {"NCCL_MIN_NCHANNELS", NCCL_KIND_NUMBER, "", "As NCCL_MIN_CTAS; the higher of the two holds",
     .translate = nccl_translate_blocks},
    {"NCCL_MAX_NRINGS", NCCL_KIND_NUMBER, "", "The old name of NCCL_MAX_NCHANNELS", .translate = nccl_translate_blocks},
    {"NCCL_MIN_NRINGS", NCCL_KIND_NUMBER, "", "The old name of NCCL_MIN_NCHANNELS", .translate = nccl_translate_blocks},
    {"NCCL_CTA_POLICY", NCCL_KIND_TEXT, "",
     "Replaces a config's CTAPolicy; ZERO or 2 uses the copy engines to move data", .translate = nccl_translate_policy},
    {"NCCL_COMM_BLOCKING", NCCL_KIND_NUMBER, "", "0 or 1 replaces a config's blocking", .translate = NULL},
    {"NCCL_COMM_SPLIT_SHARE_RESOURCES", NCCL_KIND_NUMBER, "", "Replaces a config's splitShare", .translate = NULL},
    {"NCCL_GRAPH_MIXING_SUPPORT", NCCL_KIND_NUMBER, "",
     "Replaces a config's graphUsageMode; 0 leaves replays unordered with other streams' calls", .translate = NULL},

    {"NCCL_LOCAL_REGISTER", NCCL_KIND_NUMBER, "1", "0 makes ncclCommRegister do nothing", .translate = NULL},
    {"NCCL_WIN_ENABLE", NCCL_KIND_NUMBER, "1", "0 turns windows off", .translate = NULL},
    {"NCCL_RMA_DISABLE", NCCL_KIND_NUMBER, "0", "1 turns puts and signals off", .translate = NULL},
    {"NCCL_NUM_RMA_CTX", NCCL_KIND_NUMBER, "", "Replaces a config's numRmaCtx; 0 turns puts and signals off",
     .translate = NULL},
    {"NCCL_RMA_EAGER_INIT", NCCL_KIND_NUMBER, "", "1 makes signals work before there is a window", .translate = NULL},

    {"NCCL_TUNER_PLUGIN", NCCL_KIND_TEXT, "", "The name or path of a tuner plugin, or none", .translate = NULL},
    {"NCCL_PROFILER_PLUGIN", NCCL_KIND_TEXT, "", "The name or path of a profiler plugin, or none", .translate = NULL},

    {"NCCL_PARAM_DUMP_ALL", NCCL_KIND_SWITCH, "FALSE", "Whether ncclParam functions list the private keys too",
     .is_private = true},
    {"NCCL_MULTI_RANK_GPU_ENABLE", NCCL_KIND_NUMBER, "0", "Needless: ranks may always share a GPU", .is_private = true},
    {"NCCL_NO_CACHE", NCCL_KIND_TEXT, "", "Needless: each new communicator reads the variables", .is_private = true},
    {"NCCL_SET_THREAD_NAME", NCCL_KIND_SWITCH, "FALSE", "Needless: Covey's threads always have names",
     .translate = NULL},
};

const int nccl_variable_count = sizeof nccl_variable_table / sizeof *nccl_variable_table;

_Static_assert(sizeof nccl_variable_table / sizeof *nccl_variable_table <= NCCL_VARIABLES_MAX, "raise the limit");

const nccl_variable_entry *nccl_variable_find(const char *name)
{
    for (int index = 0; index < nccl_variable_count; index++) {
        if (strcmp(name, nccl_variable_table[index].name) == 0) {
            return &nccl_variable_table[index];
        }
    }
    return NULL;
}

/* Several name a file to write or a library to load, so a setuid program takes none. */
static const char *look_up(const char *name)
{
    nccl_conf_load();
    return secure_getenv(name);
}

const char *nccl_variable(const char *name)
{
    const char *text = look_up(name);
    return text && text[0] != '\0' ? text : NULL;
}

const char *nccl_variable_text(const nccl_variable_entry *entry)
{
    const char *text = look_up(entry->name);
    return text ? text : entry->default_value;
}

/* ---- Words ------------------------------------------------------------------------------------------------------ */

typedef struct word {
    const char *name;
    int64_t value;
} word;

/* The first for a value is its plainest spelling. */
static const word switches[] = {{"FALSE", 0}, {"TRUE", 1}, {"0", 0}, {"1", 1}, {"F", 0}, {"T", 1}, {NULL, 0}};

#define LEVELS(X) X(VERSION) X(WARN) X(ATTN) X(INFO) X(ABORT) X(TRACE)
#define WORD(name) {#name, NCCL_LOG_##name},
#define BIT(name) {#name, 1 << NCCL_LOG_##name},
#define PLUS_BIT(name) | 1 << NCCL_LOG_##name

static const word level[] = {{"NONE", 0}, {"OFF", 0}, LEVELS(WORD){NULL, 0}};
static const word levels[] = {{"NONE", 0}, {"ALL", 0 LEVELS(PLUS_BIT)}, LEVELS(BIT){NULL, 0}};
static const word subsystems[] = {{"NONE", 0}, {"ALL", -1}, NCCL_LOG_SUBSYSTEMS(WORD){NULL, 0}};

static const word *words_of(nccl_variable_kind kind)
{
    static const word *const by_kind[] = {[NCCL_KIND_SWITCH] = switches,
                                          [NCCL_KIND_LEVEL] = level,
                                          [NCCL_KIND_LEVELS] = levels,
                                          [NCCL_KIND_SUBSYSTEMS] = subsystems};
    return by_kind[kind];
}

bool nccl_word_is(const char *text, size_t length, const char *name)
{
    for (; length > 0 && strchr(" \t\r\n", *text); length--) {
        text++;
    }
    while (length > 0 && strchr(" \t\r\n", text[length - 1])) {
        length--;
    }
    return length == strlen(name) && strncasecmp(text, name, length) == 0;
}

static bool parse_word(const word *words, const char *text, size_t length, int64_t *value)
{
    while (words->name && !nccl_word_is(text, length, words->name)) {
        words++;
    }
    *value = words->value;
    return words->name || nccl_word_is(text, length, "");
}

static bool parse_list(const word *words, const char *text, int64_t *value)
{
    const bool excludes = *text == '^';
    *value = 0;
    for (text += excludes; *text != '\0'; text += *text == ',') {
        const size_t length = strcspn(text, ",");
        int64_t bits;
        if (!parse_word(words, text, length, &bits)) {
            return false;
        }
        *value |= bits;
        text += length;
    }
    *value = excludes ? ~*value : *value;
    return true;
}

/* ---- Values ----------------------------------------------------------------------------------------------------- */

static bool parse(nccl_variable_kind kind, const char *text, int64_t *value)
{
    if (kind == NCCL_KIND_NUMBER) {
        errno = 0;
        *value = text[0] != '\0' ? strtoll(text, NULL, 0) : NCCL_CONFIG_UNDEF_INT;
        return text[0] != '\0' && errno != ERANGE;
    }
    return kind >= NCCL_KIND_LEVELS ? parse_list(words_of(kind), text, value)
                                    : parse_word(words_of(kind), text, strlen(text), value);
}

int64_t nccl_variable_value(const char *name)
{
    const nccl_variable_entry *entry = nccl_variable_find(name);
    int64_t value = NCCL_CONFIG_UNDEF_INT;
    if (entry && entry->kind != NCCL_KIND_TEXT && !parse(entry->kind, nccl_variable_text(entry), &value)) {
        parse(entry->kind, entry->default_value, &value);
    }
    return value;
}

const char *nccl_variable_fault(const nccl_variable_entry *entry)
{
    const char *text = nccl_variable(entry->name);
    int64_t value;
    if (!text || entry->kind == NCCL_KIND_TEXT) {
        return NULL;
    }
    if (!parse(entry->kind, text, &value)) {
        return "not a value that it takes";
    }
    return entry->kind == NCCL_KIND_NUMBER && value == 0 && !strchr(text, '0') ? "not a number, so taken as 0" : NULL;
}

void nccl_variable_spell(const nccl_variable_entry *entry, char *text, size_t capacity)
{
    const int64_t value = nccl_variable_value(entry->name);
    if (entry->kind == NCCL_KIND_NUMBER) {
        snprintf(text, capacity, "%" PRId64, value);
        return;
    }
    size_t length = 0;
    text[0] = '\0';
    for (const word *each = words_of(entry->kind); each->name; each++) {
        if (each->value == value) {
            snprintf(text, capacity, "%s", each->name);
            return;
        }
        if (__builtin_popcountll((uint64_t)each->value) == 1 && (each->value & value) != 0 && length < capacity) {
            length += (size_t)snprintf(text + length, capacity - length, "%s%s", length > 0 ? "," : "", each->name);
        }
    }
}
