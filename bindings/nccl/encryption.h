/* What ncclSetEncryption asked for. */
#ifndef COVEY_NCCL_ENCRYPTION_H
#define COVEY_NCCL_ENCRYPTION_H

#include <stdbool.h>

/* Stores a text for COVEY_SECRET, or NULL if there is no key. Returns false without memory. */
bool nccl_encryption_copy_secret(char **secret);

/* Wipes and frees such a text. */
void nccl_encryption_free_secret(char *secret);

#endif
