#include "call_config.h"

#include <string.h>

#include "selection.h"
#include "settings.h"

#define ALL_POLICIES (NCCL_CTA_POLICY_EFFICIENCY | NCCL_CTA_POLICY_ZERO)

ncclResult_t nccl_call_config_read(const ncclCollConfig_t *given, const char *function, ncclCollConfig_t *config)
{
    *config = (ncclCollConfig_t)NCCL_COLLCONFIG_INITIALIZER;
    if (given->size < offsetof(ncclCollConfig_t, version) || given->magic != NCCL_API_MAGIC) {
        return nccl_fail(ncclInvalidArgument,
                         "%s: the config's size or magic is wrong; initialise it with NCCL_COLLCONFIG_INITIALIZER",
                         function);
    }
    memcpy(config, given, given->size < sizeof *config ? given->size : sizeof *config);
    if (config->forceAlgSelection != 0 && config->forceAlgSelection != 1) {
        return nccl_fail(ncclInvalidArgument, "%s: forceAlgSelection is %d; pass 0 or 1", function,
                         config->forceAlgSelection);
    }
    if (config->CTAPolicy != NCCL_CONFIG_UNDEF_INT && (config->CTAPolicy & ~ALL_POLICIES)) {
        return nccl_fail(ncclInvalidArgument, "%s: CTAPolicy is %d; pass NCCL_CTA_POLICY_ flags", function,
                         config->CTAPolicy);
    }
    return ncclSuccess;
}

ncclResult_t nccl_call_config_apply(nccl_call *call, const ncclCollConfig_t *config)
{
    if (config->algSelection && *config->algSelection && config->forceAlgSelection &&
        !nccl_selection_allows(config->algSelection, call->verb)) {
        return nccl_fail(ncclInvalidArgument,
                         "%s: algSelection \"%.200s\" is malformed, or leaves no algorithm for this collective; "
                         "correct it, or set forceAlgSelection to 0",
                         call->function, config->algSelection);
    }
    /* A variable wins, and the communicator has its value already. */
    if (config->maxCTAs > 0 && !nccl_variable("NCCL_MAX_CTAS")) {
        const int bound = call->comm->config.maxCTAs;
        call->options.max_blocks = nccl_within_channels(bound > 0 && bound < config->maxCTAs ? bound : config->maxCTAs);
    }
    if (config->CTAPolicy != NCCL_CONFIG_UNDEF_INT && !nccl_variable("NCCL_CTA_POLICY")) {
        call->options.flags &= ~(uint64_t)COVEY_CALL_COPY_ENGINE;
        call->options.flags |= config->CTAPolicy & NCCL_CTA_POLICY_ZERO ? COVEY_CALL_COPY_ENGINE : 0;
    }
    call->options.launch_event = config->launchCompletionEvent;
    call->profiler_tag = config->userProfilerTag;
    return ncclSuccess;
}
