/* Entry points for the life of the caller's kernels.
 *
 * A kernel's three lists only grow, by compare-and-swap at their heads. Threads that race may each add an equal entry;
 * the cache and the store see to it that the code is compiled and loaded once. */
#include "api/kernel.h"

#include <stdlib.h>
#include <string.h>

#include "api/arguments.h"
#include "comm/call.h"
#include "cuda/export.h"

typedef struct build {
    struct build *next;
    int arch;
    covey_binary binary;
} build;

typedef struct listing {
    struct listing *next;
    int arch;
    covey_code_kind kind;
    covey_jit_image image;
} listing;

struct covey_kernel {
    covey_program *program;
    uint64_t title_hash;
    build *_Atomic builds;
    listing *_Atomic listings;
    covey_kernel_instance *_Atomic instances;
};

#define PUSH(head, added)                                                       \
    do {                                                                        \
        (added)->next = (head);                                                 \
        while (!atomic_compare_exchange_weak(&(head), &(added)->next, added)) { \
        }                                                                       \
    } while (0)

covey_status covey_kernel_create(const covey_kernel_config *config, covey_kernel **kernel)
{
    if (!kernel) {
        return COVEY_REFUSE("kernel_create: the place for the kernel is NULL");
    }
    *kernel = NULL;
    if (!config) {
        return COVEY_REFUSE("kernel_create: the config is NULL; it must give the kernel's name and code");
    }
    covey_kernel_config known = COVEY_KERNEL_CONFIG_INIT;
    COVEY_TRY(covey_read_struct("kernel_create", "COVEY_KERNEL_CONFIG_INIT", config, &known, sizeof known));
    covey_kernel *made = calloc(1, sizeof *made);
    if (!made) {
        return covey_fail_memory();
    }
    const covey_status status = covey_program_create(&known, &made->program);
    if (status != COVEY_OK) {
        free(made);
        return status;
    }
    for (const char *letter = covey_kernel_title(made); *letter; letter++) {
        made->title_hash = covey_hash_add(made->title_hash, (unsigned char)*letter);
    }
    *kernel = made;
    return COVEY_OK;
}

void covey_kernel_free(covey_kernel *kernel)
{
    if (!kernel) {
        return;
    }
    for (covey_kernel_instance *each = kernel->instances, *next = NULL; each; each = next) {
        next = each->next;
        covey_gpu_stored_release(each->stored);
        free(each);
    }
    for (build *each = kernel->builds, *next = NULL; each; each = next) {
        next = each->next;
        covey_binary_release(&each->binary);
        free(each);
    }
    for (listing *each = kernel->listings, *next = NULL; each; each = next) {
        next = each->next;
        free(each->image.bytes);
        free(each);
    }
    covey_program_free(kernel->program);
    free(kernel);
}

const covey_program *covey_kernel_program(const covey_kernel *kernel)
{
    return kernel->program;
}

const char *covey_kernel_title(const covey_kernel *kernel)
{
    return covey_program_name(kernel->program);
}

uint64_t covey_kernel_title_hash(const covey_kernel *kernel)
{
    return kernel->title_hash;
}

static covey_status check_kernel(const char *function, const covey_kernel *kernel)
{
    return kernel ? COVEY_OK : COVEY_REFUSE("%s: the kernel is NULL; check the status of its creation", function);
}

covey_status covey_kernel_binary(covey_kernel *kernel, int arch, const covey_binary **binary)
{
    for (const build *each = kernel->builds; each; each = each->next) {
        if (each->arch == arch) {
            *binary = &each->binary;
            return COVEY_OK;
        }
    }
    covey_settings settings;
    COVEY_TRY(covey_settings_read(&settings));
    build *added = calloc(1, sizeof *added);
    if (!added) {
        covey_fail_memory();
        return COVEY_ERROR_MEMORY;
    }
    const covey_status status = covey_program_build(&settings, kernel->program, arch, &added->binary);
    if (status != COVEY_OK) {
        free(added);
        return status;
    }
    added->arch = arch;
    PUSH(kernel->builds, added);
    *binary = &added->binary;
    return COVEY_OK;
}

covey_status covey_kernel_compile(covey_kernel *kernel, int arch)
{
    COVEY_TRY(check_kernel("kernel_compile", kernel));
    const covey_binary *binary = NULL;
    return covey_kernel_binary(kernel, arch, &binary);
}

static covey_status find_listing(covey_kernel *kernel, int arch, covey_code_kind kind, covey_jit_image *image)
{
    for (const listing *each = kernel->listings; each; each = each->next) {
        if (each->arch == arch && each->kind == kind) {
            *image = each->image;
            return COVEY_OK;
        }
    }
    covey_settings settings;
    COVEY_TRY(covey_settings_read(&settings));
    COVEY_TRY(covey_program_code(&settings, kernel->program, arch, kind, image));
    listing *added = malloc(sizeof *added);
    if (!added) {
        free(image->bytes);
        return covey_fail_memory();
    }
    *added = (listing){.arch = arch, .kind = kind, .image = *image};
    PUSH(kernel->listings, added);
    return COVEY_OK;
}

covey_status covey_kernel_code(covey_kernel *kernel, int arch, covey_code_kind kind, const void **bytes, size_t *size)
{
    if (!bytes || !size) {
        return COVEY_REFUSE("kernel_code: the place for the bytes or for their size is NULL");
    }
    *bytes = NULL;
    *size = 0;
    COVEY_TRY(check_kernel("kernel_code", kernel));
    covey_jit_image image = {0};
    COVEY_TRY(find_listing(kernel, arch, kind, &image));
    *bytes = image.bytes;
    *size = image.size;
    return COVEY_OK;
}

static covey_status read_limits(covey_kernel_instance *instance)
{
    CUfunction function = covey_gpu_stored_function(instance->stored);
    int threads = 0;
    int fixed = 0;
    int shared = 0;
    COVEY_TRY(COVEY_CUDA(cuFuncGetAttribute, &threads, CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK, function));
    COVEY_TRY(COVEY_CUDA(cuFuncGetAttribute, &fixed, CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function));
    COVEY_TRY(COVEY_CUDA(cuDeviceGetAttribute, &shared, CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN,
                         instance->device->handle));
    instance->most_threads = (unsigned)threads;
    instance->most_shared_bytes = shared > fixed ? (unsigned)(shared - fixed) : 0;
    return COVEY_OK;
}

static covey_status load(covey_kernel *kernel, covey_kernel_instance *instance)
{
    COVEY_TRY(covey_kernel_binary(kernel, instance->device->identity.arch, &instance->binary));
    COVEY_TRY(covey_gpu_store_load(instance->device, &instance->binary->cubin, instance->binary->entry,
                                   COVEY_GPU_LOAD_ANYWAY, &instance->stored));
    covey_cuda_scope scope;
    COVEY_TRY(covey_cuda_enter_relaxed(instance->device, &scope));
    const covey_status status = read_limits(instance);
    covey_cuda_leave(&scope);
    return status;
}

covey_status covey_kernel_instance_for(covey_kernel *kernel, covey_cuda_device *device,
                                       covey_kernel_instance **instance)
{
    for (*instance = kernel->instances; *instance; *instance = (*instance)->next) {
        if ((*instance)->device == device) {
            return COVEY_OK;
        }
    }
    covey_kernel_instance *added = calloc(1, sizeof *added);
    if (!added) {
        return covey_fail_memory();
    }
    added->device = device; /* which the store holds from now on */
    const covey_status status = load(kernel, added);
    if (status != COVEY_OK) {
        covey_gpu_stored_release(added->stored);
        free(added);
        return status;
    }
    PUSH(kernel->instances, added);
    *instance = added;
    return COVEY_OK;
}

covey_status covey_kernel_find_device(covey_kernel *kernel, int ordinal, covey_cuda_device **device,
                                      covey_cuda_device **acquired)
{
    *acquired = NULL;
    COVEY_TRY(covey_cuda_load());
    CUcontext current = NULL;
    COVEY_TRY(COVEY_CUDA(cuCtxGetCurrent, &current));
    if (ordinal == COVEY_DEVICE_AUTO && (!current || covey_cuda.cuCtxGetDevice(&ordinal) != CUDA_SUCCESS)) {
        ordinal = 0; /* as for CUDA's runtime */
    }
    for (const covey_kernel_instance *each = kernel->instances; each; each = each->next) {
        *device = each->device;
        if ((*device)->ordinal == ordinal && (current ? (*device)->context == current : (*device)->holds_primary)) {
            return COVEY_OK;
        }
    }
    COVEY_TRY(covey_cuda_device_acquire(ordinal, acquired));
    *device = *acquired;
    return COVEY_OK;
}

covey_status covey_kernel_load(covey_kernel *kernel, int device)
{
    COVEY_TRY(check_kernel("kernel_load", kernel));
    if (device < 0 && device != COVEY_DEVICE_AUTO) {
        return COVEY_REFUSE("kernel_load: the device is %d; pass a CUDA ordinal or COVEY_DEVICE_AUTO", device);
    }
    covey_cuda_device *found = NULL;
    covey_cuda_device *acquired = NULL;
    COVEY_TRY(covey_kernel_find_device(kernel, device, &found, &acquired));
    covey_kernel_instance *instance = NULL;
    const covey_status status = covey_kernel_instance_for(kernel, found, &instance);
    covey_cuda_device_release(acquired);
    return status;
}

covey_status covey_kernel_occupancy(covey_kernel_instance *instance, unsigned threads, unsigned shared_bytes,
                                    unsigned *blocks)
{
    enum { FIELD_BITS = 16 };
    const uint64_t question = (uint64_t)shared_bytes << FIELD_BITS | threads;
    const uint64_t known = atomic_load_explicit(&instance->occupancy, memory_order_relaxed);
    if (known >> FIELD_BITS == question) {
        *blocks = (uint16_t)known;
        return COVEY_OK;
    }
    covey_cuda_scope scope;
    COVEY_TRY(covey_cuda_enter(instance->device, &scope));
    int answer = 0;
    const covey_status status = COVEY_CUDA(cuOccupancyMaxActiveBlocksPerMultiprocessor, &answer,
                                           covey_gpu_stored_function(instance->stored), (int)threads, shared_bytes);
    covey_cuda_leave(&scope);
    COVEY_TRY(status);
    atomic_store_explicit(&instance->occupancy, question << FIELD_BITS | (uint16_t)answer, memory_order_relaxed);
    *blocks = (unsigned)answer;
    return COVEY_OK;
}

covey_status covey_device_library_write(int arch, covey_code_kind kind, uint64_t flags, const char *path)
{
    return covey_export_library(arch, kind, flags, path);
}
