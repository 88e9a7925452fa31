#include "collective/gpu_staging.h"

#include <pthread.h>
#include <stdlib.h>

#include "base/error.h"

enum { UNDECIDED, SHARED, KEPT };

struct covey_gpu_staging {
    _Atomic int references, use;
    pthread_mutex_t lock; /* guards the allocation */
    covey_cuda_device *device;
    void *memory;
};

covey_status covey_gpu_staging_create(covey_gpu_staging **staging)
{
    *staging = calloc(1, sizeof **staging);
    if (*staging == NULL) {
        return covey_fail_memory();
    }
    pthread_mutex_init(&(*staging)->lock, NULL);
    (*staging)->references = 1;
    return COVEY_OK;
}

covey_gpu_staging *covey_gpu_staging_borrow(covey_gpu_staging *staging)
{
    if (staging != NULL) {
        atomic_fetch_add(&staging->references, 1);
    }
    return staging;
}

static bool decide(covey_gpu_staging *staging, int use)
{
    int found = UNDECIDED;
    return staging != NULL && (atomic_compare_exchange_strong(&staging->use, &found, use) || found == use);
}

bool covey_gpu_staging_share(covey_gpu_staging *staging)
{
    return decide(staging, SHARED);
}

bool covey_gpu_staging_keep(covey_gpu_staging *staging)
{
    return decide(staging, KEPT);
}

covey_status covey_gpu_staging_get(covey_gpu_staging *staging, covey_cuda_device *device, void **memory)
{
    *memory = NULL;
    if (staging == NULL) {
        return COVEY_OK;
    }
    covey_status status = COVEY_OK;
    pthread_mutex_lock(&staging->lock);
    if (staging->memory == NULL) {
        status = covey_cuda_allocate(device, COVEY_GPU_STAGING_BYTES + sizeof(covey_word), &staging->memory);
        staging->device = device; /* the allocation keeps it alive */
    }
    if (status == COVEY_OK && staging->device == device) {
        *memory = staging->memory;
    }
    pthread_mutex_unlock(&staging->lock);
    return status;
}

void covey_gpu_staging_release(covey_gpu_staging *staging)
{
    if (staging == NULL || atomic_fetch_sub(&staging->references, 1) != 1) {
        return;
    }
    if (staging->memory != NULL) {
        covey_cuda_free(staging->memory);
    }
    pthread_mutex_destroy(&staging->lock);
    free(staging);
}
