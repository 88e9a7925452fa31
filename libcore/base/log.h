/* One line to stderr for each event at or above COVEY_LOG, unless the callback of covey_log_redirect takes it.
 * That is offered every level, so nothing on a hot path may log. */
#ifndef COVEY_BASE_LOG_H
#define COVEY_BASE_LOG_H

#include "base/error.h"

void covey_log(covey_log_level level, const char *format, ...) COVEY_PRINTF(2, 3);

/* Until this is called, the level is the one that COVEY_LOG names. */
void covey_log_set_level(covey_log_level level);

/* The levels' names as COVEY_LOG spells them, and then NULL. */
extern const char *const covey_log_level_names[];

#endif
