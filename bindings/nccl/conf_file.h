/* nccl.conf. As under NCCL its lines go into the environment, where plugins and their libraries look for them. */
#ifndef COVEY_NCCL_CONF_FILE_H
#define COVEY_NCCL_CONF_FILE_H

#include <stdbool.h>

/* Only the first call reads the files. It neither logs nor calls the core. */
void nccl_conf_load(void);

bool nccl_conf_named_file_failed(void);

/* What could not be understood, such as "line 3 of /etc/nccl.conf", with commas; or "". */
const char *nccl_conf_skipped(void);

#endif
