/* Turns NCCL's variables into Covey's settings. The table in variables.c says which function serves which variable. */
#ifndef COVEY_NCCL_TWINS_H
#define COVEY_NCCL_TWINS_H

#include "interface.h"
#include "variables.h"

#define NCCL_TWINS_MAX 16

/* One reading of all the variables. */
typedef struct nccl_reading {
    const char *variable; /* the one that is being translated */
    int index;            /* its place in the table */
    ncclResult_t result;
    int count;
    const char *pairs[2 * NCCL_TWINS_MAX + 1]; /* for covey_setting_scope */
    const char *givers[NCCL_TWINS_MAX];        /* the variable behind each pair */
    char values[NCCL_TWINS_MAX][1024];
    char excuses[NCCL_VARIABLES_MAX][64]; /* why a variable is ignored, or "" */
} nccl_reading;

/* `setting` is static. The user's own value for it wins, and then the first offer. */
void nccl_reading_offer(nccl_reading *reading, const char *setting, const char *value);
bool nccl_reading_has(const nccl_reading *reading, const char *setting);
void nccl_reading_excuse(nccl_reading *reading, const char *why);

/* Excuses the variable if the user gave the setting. */
bool nccl_reading_yields(nccl_reading *reading, const char *setting);

/* NCCL_CONFIG_UNDEF_INT if it names none. */
int nccl_policy_of(const char *text);

typedef void nccl_translator(nccl_reading *reading, const char *text);

nccl_translator nccl_translate_conf_file, nccl_translate_log_file;
nccl_translator nccl_translate_interfaces, nccl_translate_net, nccl_translate_net_plugin, nccl_translate_gdr_level;
nccl_translator nccl_translate_ib_disable, nccl_translate_devices, nccl_translate_gid;
nccl_translator nccl_translate_p2p_disable, nccl_translate_p2p_level, nccl_translate_shm_disable;
nccl_translator nccl_translate_nvls, nccl_translate_mnnvl, nccl_translate_nvtx, nccl_translate_ras;
nccl_translator nccl_translate_blocks, nccl_translate_policy;
nccl_translator nccl_translate_algorithms, nccl_translate_protocols; /* in twins_algorithms.c */

#endif
