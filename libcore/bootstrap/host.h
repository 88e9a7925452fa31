/* What tells hosts apart. Each is a digest, which reveals nothing. */
#ifndef COVEY_BOOTSTRAP_HOST_H
#define COVEY_BOOTSTRAP_HOST_H

#include "base/digest.h"

uint64_t covey_digest_start(covey_digest digest);

/* Names the running kernel, which containers share and host names do not identify. 0 if it is unknown. */
uint64_t covey_host_machine(void);

/* Equal for the processes that can meet on a local socket: those of one user and kernel that share the directory, or
 * if that is "" a network namespace. */
uint64_t covey_host_identity(const char *runtime_dir);

#endif
