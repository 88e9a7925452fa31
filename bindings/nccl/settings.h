/* What NCCL's variables mean for a new communicator. docs/nccl-settings.md has the rules. */
#ifndef COVEY_NCCL_SETTINGS_H
#define COVEY_NCCL_SETTINGS_H

#include "interface.h"
#include "variables.h"

/* Between the two, the core reads its settings on this thread as NCCL's variables and ncclSetEncryption say. Other
 * threads, and so `import covey`, see none of that. `net_name` is a config's, or NULL. They do not nest, and a begin
 * that fails needs no end. */
ncclResult_t nccl_settings_begin(const char *net_name);
void nccl_settings_end(void);

#define NCCL_MOST_CHANNELS 64

/* A script may name any number of CTAs for "all", and count on what NCCL leaves of the GPU. */
static inline int nccl_within_channels(int ctas)
{
    return ctas < NCCL_MOST_CHANNELS ? ctas : NCCL_MOST_CHANNELS;
}

/* Replaces the fields for which a variable is set. The bounds on channels go into those on CTAs. */
void nccl_settings_override(ncclConfig_t *config);

/* covey_config.max_blocks for such a config's bounds, which may be NCCL_CONFIG_UNDEF_INT. */
int nccl_settings_max_blocks(int min_ctas, int max_ctas);

/* Whether any of Covey's own sources gives a setting such as "COVEY_TIMEOUT". */
bool nccl_setting_is_given(const char *name);

/* Adds to an error that names a setting of Covey's which variable gave it. */
void nccl_settings_explain(char *text, size_t capacity);

#endif
