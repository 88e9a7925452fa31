#include "encryption.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "error.h"

enum { LEAST_KEY_BYTES = 32 };

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static char *kept_secret;

bool nccl_encryption_copy_secret(char **secret)
{
    pthread_mutex_lock(&lock);
    *secret = kept_secret ? strdup(kept_secret) : NULL;
    const bool is_copied = *secret || !kept_secret;
    pthread_mutex_unlock(&lock);
    return is_copied;
}

void nccl_encryption_free_secret(char *secret)
{
    if (secret) {
        explicit_bzero(secret, strlen(secret));
        free(secret);
    }
}

static ncclResult_t read_config(const ncclEncryptionConfig_t *given, ncclEncryptionConfig_t *config)
{
    if (given->size < offsetof(ncclEncryptionConfig_t, mode) || given->magic != NCCL_API_MAGIC) {
        return nccl_fail(
            ncclInvalidArgument,
            "ncclSetEncryption: the config is not initialised; begin with NCCL_ENCRYPTION_CONFIG_INITIALIZER");
    }
    memcpy(config, given, given->size < sizeof *config ? given->size : sizeof *config);
    if (config->mode != NCCL_ENCRYPTION_MODE_NONE && config->mode != NCCL_ENCRYPTION_MODE_PSK) {
        return nccl_fail(
            ncclInvalidArgument,
            "ncclSetEncryption: the mode is %d; pass NCCL_ENCRYPTION_MODE_NONE or NCCL_ENCRYPTION_MODE_PSK",
            config->mode);
    }
    if (config->mode == NCCL_ENCRYPTION_MODE_PSK && (!config->psk || strlen(config->psk) < LEAST_KEY_BYTES)) {
        return nccl_fail(ncclInvalidArgument, "ncclSetEncryption: psk is %s; pass a random text of %d bytes or more",
                         config->psk ? "too short" : "NULL", LEAST_KEY_BYTES);
    }
    return ncclSuccess;
}

ncclResult_t ncclSetEncryption(const ncclEncryptionConfig_t *config)
{
    ncclEncryptionConfig_t whole = NCCL_ENCRYPTION_CONFIG_INITIALIZER;
    if (config) {
        NCCL_TRY(read_config(config, &whole));
    }
    /* The brackets keep the key's outer spaces, which a setting would lose. */
    char *secret = NULL;
    if (whole.mode == NCCL_ENCRYPTION_MODE_PSK && asprintf(&secret, "[%s]", whole.psk) < 0) {
        return nccl_fail_memory(__func__);
    }
    pthread_mutex_lock(&lock);
    char *earlier = kept_secret;
    kept_secret = secret;
    pthread_mutex_unlock(&lock);
    nccl_encryption_free_secret(earlier);
    return ncclSuccess;
}
NCCL_EXPORT(ncclSetEncryption);
