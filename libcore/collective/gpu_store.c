#include "collective/gpu_store.h"

#include <stdlib.h>

#include "base/digest.h"
#include "base/error.h"
#include "base/os.h"
#include "collective/gpu_kernels.h"

/* How many that nobody holds a context keeps, for code that is made again. */
#define MOST_IDLE 16

struct covey_gpu_stored {
    covey_gpu_stored *next; /* the newest comes first */
    covey_cuda_device *device;
    covey_digest key;
    int references;       /* guarded by store_lock */
    pthread_mutex_t lock; /* held while loading, and while raising the limit */
    CUmodule module;
    _Atomic(CUfunction) function;
    _Atomic size_t shared_bytes;
    _Atomic bool in_communicators_graph, in_free_graph;
};

static pthread_mutex_t store_lock = PTHREAD_MUTEX_INITIALIZER;
static covey_gpu_stored *store;

static void destroy(covey_gpu_stored *stored)
{
    covey_cuda_scope scope;
    if (stored->module != NULL && covey_cuda_enter_relaxed(stored->device, &scope) == COVEY_OK) {
        covey_cuda.cuModuleUnload(stored->module); /* the driver lets launches in flight end first */
        covey_cuda_leave(&scope);
    }
    covey_cuda_device_release(stored->device);
    pthread_mutex_destroy(&stored->lock);
    free(stored);
}

/* Unloads what nothing needs, but for the newest `spared`. */
static void trim(const covey_cuda_device *device, int spared, bool has_communicators)
{
    covey_gpu_stored *unwanted = NULL;
    pthread_mutex_lock(&store_lock);
    for (covey_gpu_stored **link = &store; *link != NULL;) {
        covey_gpu_stored *each = *link;
        const bool in_graph = each->in_free_graph || (each->in_communicators_graph && has_communicators);
        if (each->device != device || each->references > 0 || in_graph || spared-- > 0) {
            link = &each->next;
            continue;
        }
        *link = each->next;
        each->next = unwanted;
        unwanted = each;
    }
    pthread_mutex_unlock(&store_lock);
    while (unwanted != NULL) {
        covey_gpu_stored *next = unwanted->next;
        destroy(unwanted);
        unwanted = next;
    }
}

void covey_gpu_store_sweep(covey_cuda_device *device)
{
    if (!covey_gpu_kernels_are_open(device)) {
        trim(device, 0, false);
    }
}

static covey_gpu_stored *find_or_add(covey_cuda_device *device, const covey_digest *key)
{
    pthread_mutex_lock(&store_lock);
    covey_gpu_stored *found = store;
    while (found != NULL && (found->device != device || !covey_digest_equal(&found->key, key))) {
        found = found->next;
    }
    if (found == NULL && (found = calloc(1, sizeof *found)) != NULL) {
        covey_cuda_device_retain(device);
        found->next = store;
        found->device = device;
        found->key = *key;
        pthread_mutex_init(&found->lock, NULL);
        store = found;
    }
    if (found != NULL) {
        found->references++;
    }
    pthread_mutex_unlock(&store_lock);
    return found;
}

typedef struct order {
    covey_gpu_stored *stored;
    const void *cubin;
    const char *entry;
} order;

static covey_status load(void *context)
{
    const order *wanted = context;
    covey_gpu_stored *stored = wanted->stored;
    trim(stored->device, MOST_IDLE, true);
    CUfunction function = NULL;
    COVEY_TRY(covey_gpu_load_function(wanted->cubin, wanted->entry, &stored->module, &function));
    atomic_store(&stored->function, function);
    return COVEY_OK;
}

covey_status covey_gpu_store_load(covey_cuda_device *device, const covey_jit_image *cubin, const char *entry,
                                  covey_gpu_urgency urgency, covey_gpu_stored **stored)
{
    *stored = NULL;
    const covey_digest key = covey_digest_with(covey_digest_of(cubin->bytes, cubin->size), entry);
    covey_gpu_stored *found = find_or_add(device, &key);
    if (found == NULL) {
        return covey_fail_memory();
    }
    covey_status status = COVEY_OK;
    pthread_mutex_lock(&found->lock);
    if (atomic_load(&found->function) == NULL) {
        status = covey_gpu_kernels_load_other(device, urgency, load, &(order){found, cubin->bytes, entry});
    }
    pthread_mutex_unlock(&found->lock);
    if (status != COVEY_OK) {
        covey_gpu_stored_release(found);
        return status;
    }
    *stored = found;
    return COVEY_OK;
}

CUfunction covey_gpu_stored_function(const covey_gpu_stored *stored)
{
    return atomic_load(&stored->function);
}

covey_status covey_gpu_stored_allow_shared(covey_gpu_stored *stored, size_t bytes)
{
    if (bytes <= atomic_load(&stored->shared_bytes)) {
        return COVEY_OK;
    }
    covey_cuda_scope scope;
    COVEY_TRY(covey_cuda_enter_relaxed(stored->device, &scope));
    covey_status status = COVEY_OK;
    pthread_mutex_lock(&stored->lock);
    if (bytes > atomic_load(&stored->shared_bytes)) {
        status = COVEY_CUDA(cuFuncSetAttribute, covey_gpu_stored_function(stored),
                            CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, (int)bytes);
        if (status == COVEY_OK) {
            atomic_store(&stored->shared_bytes, bytes);
        }
    }
    pthread_mutex_unlock(&stored->lock);
    covey_cuda_leave(&scope);
    return status;
}

void covey_gpu_stored_note_capture(covey_gpu_stored *stored, bool needs_communicator)
{
    atomic_store(needs_communicator ? &stored->in_communicators_graph : &stored->in_free_graph, true);
}

void covey_gpu_stored_release(covey_gpu_stored *stored)
{
    if (stored == NULL || stored->device->identity.process != covey_process_id()) {
        return;
    }
    covey_cuda_device *device = stored->device;
    covey_cuda_device_retain(device); /* another thread may unload it at once */
    pthread_mutex_lock(&store_lock);
    stored->references--;
    pthread_mutex_unlock(&store_lock);
    covey_gpu_store_sweep(device);
    covey_cuda_device_release(device);
}
