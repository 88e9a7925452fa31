#include "config.h"

#include <math.h>
#include <string.h>

#include "life.h"
#include "settings.h"

typedef struct field {
    const char *name;
    size_t offset;
    unsigned since; /* in an older program's struct, its place may be padding */
    int least, most;
} field;

#define FIELD(name, minor, patch, least, most) \
    {#name, offsetof(ncclConfig_t, name), NCCL_VERSION(2, minor, patch), least, most}

static const field fields[] = {
    FIELD(blocking, 14, 0, 0, 1),
    FIELD(cgaClusterSize, 17, 0, 0, INT_MAX),
    FIELD(minCTAs, 17, 0, 1, INT_MAX),
    FIELD(maxCTAs, 17, 0, 1, INT_MAX),
    FIELD(splitShare, 18, 0, 0, 1),
    FIELD(trafficClass, 25, 0, INT_MIN, INT_MAX),
    FIELD(collnetEnable, 27, 0, 0, 1),
    FIELD(CTAPolicy, 27, 0, 0, NCCL_CTA_POLICY_EFFICIENCY | NCCL_CTA_POLICY_ZERO),
    FIELD(shrinkShare, 27, 0, 0, 1),
    FIELD(nvlsCTAs, 27, 0, 1, INT_MAX),
    FIELD(nChannelsPerNetPeer, 28, 0, 1, NCCL_MOST_CHANNELS),
    FIELD(nvlinkCentricSched, 28, 0, 0, 1),
    FIELD(graphUsageMode, 29, 0, 0, 2),
    FIELD(numRmaCtx, 29, 0, 0, INT_MAX),
    FIELD(maxP2pPeers, 30, 0, 1, INT_MAX),
    FIELD(graphStreamOrdering, 30, 5, 0, 1),
    FIELD(launchOrderImplicit, 31, 0, 0, 1),
    FIELD(numRmaSig, 31, 0, 0, INT_MAX),
    FIELD(rmaEagerInit, 31, 0, 0, 1),
    FIELD(hostCftMode, 31, 0, ncclHostCftEnable, ncclHostCftFallback),
    FIELD(nvlsHostMode, 31, 0, 0, ncclNvlsHostModeDisableTransport | ncclNvlsHostModeDisableSymmetricMultimem),
};

static ncclResult_t check_field(const field *checked, const char *function, ncclConfig_t *config)
{
    int *value = (int *)((char *)config + checked->offset);
    if (config->version < checked->since) {
        *value = NCCL_CONFIG_UNDEF_INT;
    }
    if (*value == NCCL_CONFIG_UNDEF_INT || (*value >= checked->least && *value <= checked->most) ||
        (value == &config->nvlsHostMode && *value == ncclNvlsHostModeDisable)) {
        return ncclSuccess;
    }
    if (checked->most == INT_MAX) {
        return nccl_fail(ncclInvalidArgument, "%s: the config's %s is %d; pass %d or more, or leave it undefined",
                         function, checked->name, *value, checked->least);
    }
    return nccl_fail(ncclInvalidArgument, "%s: the config's %s is %d; pass %d to %d, or leave it undefined", function,
                     checked->name, *value, checked->least, checked->most);
}

ncclResult_t nccl_config_read(const ncclConfig_t *given, const char *function, ncclConfig_t *config)
{
    *config = (ncclConfig_t)NCCL_CONFIG_INITIALIZER;
    if (!given) {
        return ncclSuccess;
    }
    if (given->size < offsetof(ncclConfig_t, blocking) || given->magic != NCCL_API_MAGIC) {
        return nccl_fail(ncclInvalidArgument,
                         "%s: the size or magic of the config is wrong; initialise it with NCCL_CONFIG_INITIALIZER",
                         function);
    }
    memcpy(config, given, given->size < sizeof *config ? given->size : sizeof *config);
    for (size_t index = 0; index < sizeof fields / sizeof *fields; index++) {
        NCCL_TRY(check_field(&fields[index], function, config));
    }
    if (config->maxCTAs != NCCL_CONFIG_UNDEF_INT && config->minCTAs > config->maxCTAs) {
        return nccl_fail(ncclInvalidArgument, "%s: the config's minCTAs is %d, which is above its maxCTAs of %d",
                         function, config->minCTAs, config->maxCTAs);
    }
    if (config->version < NCCL_VERSION(2, 17, 0)) {
        config->netName = NULL;
    }
    config->size = sizeof *config;
    config->version = NCCL_VERSION_CODE;
    return ncclSuccess;
}

/* NCCL waits without end. The core notices a dead peer all the same. */
static double deadline_from(const char *setting)
{
    return nccl_setting_is_given(setting) ? 0 : (double)INFINITY;
}

covey_config nccl_config_for_core(ncclComm_t comm)
{
    const ncclConfig_t *given = &comm->config;
    covey_config config = COVEY_CONFIG_INIT;
    config.timeout = deadline_from("COVEY_TIMEOUT");
    config.connect_timeout = deadline_from("COVEY_CONNECT_TIMEOUT");
    config.name = given->commName ? given->commName : "";
    config.interrupt = nccl_life_is_interrupted;
    config.interrupt_context = comm;
    config.device = comm->device;
    config.max_blocks = nccl_settings_max_blocks(given->minCTAs, given->maxCTAs);
    const bool mixes_graphs = given->graphUsageMode == NCCL_CONFIG_UNDEF_INT || given->graphUsageMode == 2;
    config.flags = COVEY_CONFIG_LENIENT | (mixes_graphs ? COVEY_CONFIG_ORDER_REPLAYS : 0);
    return config;
}
