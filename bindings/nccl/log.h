/* The log that NCCL_DEBUG asks for, in NCCL's form and place. It copies the core's lines, and leaves Covey's own log as
 * it is. Any thread may call these. */
#ifndef COVEY_NCCL_LOG_H
#define COVEY_NCCL_LOG_H

#include <stdbool.h>
#include <stdint.h>

/* Plugins pass NCCL's numbers for both. ATTN came last, and ranks between WARN and INFO. */
enum { NCCL_LOG_NONE, NCCL_LOG_VERSION, NCCL_LOG_WARN, NCCL_LOG_INFO, NCCL_LOG_ABORT, NCCL_LOG_TRACE, NCCL_LOG_ATTN };

/* clang-format off */
#define NCCL_LOG_SUBSYSTEMS(X) /* from bit 0 */ \
    X(INIT) X(COLL) X(P2P) X(SHM) X(NET) X(GRAPH) X(TUNING) X(ENV) X(ALLOC) X(CALL) X(PROXY) X(NVLS) X(BOOTSTRAP) \
    X(REG) X(PROFILE) X(RAS) X(DESTROY) X(ALLOC_HOST)
/* clang-format on */
#define NCCL_LOG_PLACE(name) NCCL_LOG_PLACE_OF_##name,
#define NCCL_LOG_BIT(name) NCCL_LOG_##name = 1 << NCCL_LOG_PLACE_OF_##name,
enum { NCCL_LOG_SUBSYSTEMS(NCCL_LOG_PLACE) };
enum { NCCL_LOG_SUBSYSTEMS(NCCL_LOG_BIT) };
#define NCCL_LOG_ALL UINT64_MAX

/* Cheap enough for every call. */
bool nccl_log_shows(int level, uint64_t subsystems);

__attribute__((format(printf, 3, 4))) void nccl_log(int level, uint64_t subsystems, const char *format, ...);

/* The logger that NCCL's plugins are given. */
__attribute__((format(printf, 5, 6))) void nccl_plugin_log(int level, unsigned long subsystems, const char *file,
                                                           int line, const char *format, ...);

/* Before the core is asked for an id or a communicator: gives the version once, and begins to copy the core's lines. */
void nccl_log_start(void);

/* Whether NCCL_DEBUG_FILE could not be opened, so that the lines go to stdout. */
bool nccl_log_file_failed(void);

#endif
