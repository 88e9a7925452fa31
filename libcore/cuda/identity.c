#include "cuda/identity.h"

#include <ctype.h>
#include <glob.h>
#include <stdlib.h>
#include <string.h>

#include "base/digest.h"
#include "base/log.h"
#include "base/os.h"
#include "cuda/nvml.h"

#define OLDEST_ARCH 75
#define MAX_GPUS (COVEY_CUDA_MAX_REACHABLE + 1)

typedef struct gpu_list {
    int count;
    uint64_t gpus[MAX_GPUS];
} gpu_list;

static int index_of(const uint64_t *gpus, int count, uint64_t gpu)
{
    for (int i = 0; i < count; i++) {
        if (gpus[i] == gpu) {
            return i;
        }
    }
    return -1;
}

static bool contains(const uint64_t *gpus, int count, uint64_t gpu)
{
    return index_of(gpus, count, gpu) >= 0;
}

static void add_reachable(covey_cuda_identity *identity, uint64_t gpu, bool atomics)
{
    if (identity->reachable_count < COVEY_CUDA_MAX_REACHABLE) {
        identity->links[identity->reachable_count] = atomics ? COVEY_CUDA_LINK_ATOMICS : 0;
        identity->reachable[identity->reachable_count++] = gpu;
    }
}

static uint64_t hash_of_bytes(const void *bytes, size_t size)
{
    const covey_digest digest = covey_digest_of(bytes, size);
    uint64_t hash;
    memcpy(&hash, digest.bytes, sizeof hash);
    return hash;
}

static uint64_t hash_of(const CUuuid *uuid)
{
    return hash_of_bytes(uuid->bytes, sizeof uuid->bytes);
}

/* NVML spells the same sixteen bytes as "GPU-" and hexadecimal digits with dashes. Gives 0 for a card under MIG. */
static uint64_t nvml_gpu_at(const covey_nvml *nvml, unsigned index, nvmlDevice_t *handle)
{
    char text[NVML_DEVICE_UUID_V2_BUFFER_SIZE] = "";
    unsigned mode = 0;
    unsigned pending = 0;
    if (nvml->nvmlDeviceGetHandleByIndex(index, handle) != NVML_SUCCESS ||
        nvml->nvmlDeviceGetUUID(*handle, text, sizeof text) != NVML_SUCCESS || strncmp(text, "GPU-", 4) != 0 ||
        (nvml->nvmlDeviceGetMigMode(*handle, &mode, &pending) == NVML_SUCCESS && mode == NVML_DEVICE_MIG_ENABLE)) {
        return 0;
    }
    CUuuid uuid;
    const char *next = text + 4;
    for (size_t i = 0; i < sizeof uuid.bytes; i++, next += 2) {
        next += *next == '-';
        if (!isxdigit((unsigned char)next[0]) || !isxdigit((unsigned char)next[1])) {
            return 0;
        }
        uuid.bytes[i] = (char)strtoul((const char[]){next[0], next[1], '\0'}, NULL, 16);
    }
    return hash_of(&uuid);
}

static bool nvml_allows(const covey_nvml *nvml, nvmlDevice_t from, nvmlDevice_t to, nvmlGpuP2PCapsIndex_t what)
{
    nvmlGpuP2PStatus_t status = NVML_P2P_STATUS_UNKNOWN;
    return nvml->nvmlDeviceGetP2PStatus(from, to, what, &status) == NVML_SUCCESS && status == NVML_P2P_STATUS_OK;
}

/* A domain is one clique of one cluster. A switch that serves a single host gives a cluster's UUID of zeroes. */
static uint64_t domain_of(const covey_nvml *nvml, nvmlDevice_t gpu)
{
    nvmlGpuFabricInfo_v2_t info = {.version = nvmlGpuFabricInfo_v2};
    unsigned char name[sizeof info.clusterUuid + sizeof info.cliqueId] = {0};
    if (!nvml->nvmlDeviceGetGpuFabricInfoV ||
        nvml->nvmlDeviceGetGpuFabricInfoV(gpu, (nvmlGpuFabricInfoV_t *)&info) != NVML_SUCCESS ||
        info.state != NVML_GPU_FABRIC_STATE_COMPLETED || info.status != NVML_SUCCESS ||
        memcmp(info.clusterUuid, name, sizeof info.clusterUuid) == 0) {
        return 0;
    }
    memcpy(name, info.clusterUuid, sizeof info.clusterUuid);
    memcpy(name + sizeof info.clusterUuid, &info.cliqueId, sizeof info.cliqueId);
    return hash_of_bytes(name, sizeof name) | 1;
}

static void ask_nvml(const covey_nvml *nvml, const gpu_list *visible, covey_cuda_identity *identity)
{
    unsigned count = 0;
    if (nvml->nvmlDeviceGetCount(&count) != NVML_SUCCESS) {
        return;
    }
    count = count < MAX_GPUS ? count : MAX_GPUS;
    nvmlDevice_t handles[MAX_GPUS] = {0};
    uint64_t gpus[MAX_GPUS];
    nvmlDevice_t mine = NULL; /* a MIG instance has a UUID of its own, so it is not found and reaches nothing */
    for (unsigned i = 0; i < count; i++) {
        gpus[i] = nvml_gpu_at(nvml, i, &handles[i]);
        mine = gpus[i] == identity->gpu ? handles[i] : mine;
    }
    identity->domain = mine && identity->has_fabric_handles ? domain_of(nvml, mine) : 0;
    for (unsigned i = 0; mine && i < count; i++) {
        if (gpus[i] && !contains(visible->gpus, visible->count, gpus[i]) &&
            nvml_allows(nvml, mine, handles[i], NVML_P2P_CAPS_INDEX_READ) &&
            nvml_allows(nvml, mine, handles[i], NVML_P2P_CAPS_INDEX_WRITE)) {
            add_reachable(identity, gpus[i], nvml_allows(nvml, mine, handles[i], NVML_P2P_CAPS_INDEX_ATOMICS));
        }
        const int link = index_of(identity->reachable, identity->reachable_count, gpus[i]);
        if (link >= 0 && nvml_allows(nvml, mine, handles[i], NVML_P2P_CAPS_INDEX_NVLINK)) {
            identity->links[link] |= COVEY_CUDA_LINK_NVLINK;
        }
    }
}

static bool may_have_hidden_gpus(int visible_count)
{
    if (!getenv("CUDA_VISIBLE_DEVICES")) {
        return false;
    }
    glob_t nodes;
    if (glob("/dev/nvidia[0-9]*", GLOB_NOSORT, NULL, &nodes) != 0) {
        return true;
    }
    const bool more = nodes.gl_pathc > (size_t)visible_count;
    globfree(&nodes);
    return more;
}

static covey_status add_from_nvml(const gpu_list *visible, covey_cuda_identity *identity)
{
    covey_settings settings;
    COVEY_TRY(covey_settings_read(&settings));
    covey_nvml nvml;
    identity->has_asked_nvml = true;
    if (!covey_nvml_load(&settings, &nvml) || nvml.nvmlInit() != NVML_SUCCESS) {
        covey_log(COVEY_LOG_INFO, "without NVML (libnvidia-ml.so.1), GPUs outside CUDA_VISIBLE_DEVICES are not mapped, "
                                  "and no link counts as NVLink");
        return COVEY_OK;
    }
    ask_nvml(&nvml, visible, identity);
    nvml.nvmlShutdown();
    return COVEY_OK;
}

static bool has_native_atomics(CUdevice from, CUdevice to)
{
    int has = 0;
    const CUresult result =
        covey_cuda.cuDeviceGetP2PAttribute(&has, CU_DEVICE_P2P_ATTRIBUTE_NATIVE_ATOMIC_SUPPORTED, from, to);
    return result == CUDA_SUCCESS && has;
}

static covey_status find_reachable(CUdevice handle, covey_cuda_identity *identity)
{
    int count = 0;
    COVEY_TRY(COVEY_CUDA(cuDeviceGetCount, &count));
    gpu_list visible = {0};
    for (int ordinal = 0; ordinal < count && ordinal < MAX_GPUS; ordinal++) {
        CUdevice other;
        CUuuid uuid;
        COVEY_TRY(COVEY_CUDA(cuDeviceGet, &other, ordinal));
        COVEY_TRY(COVEY_CUDA(cuDeviceGetUuid, &uuid, other));
        visible.gpus[visible.count++] = hash_of(&uuid);
        int can = 0;
        if (other != handle && covey_cuda.cuDeviceCanAccessPeer(&can, handle, other) == CUDA_SUCCESS && can) {
            add_reachable(identity, hash_of(&uuid), has_native_atomics(handle, other));
        }
    }
    /* Starting NVML is slow, so it is left alone unless it could know more than the driver. */
    return identity->reachable_count > 0 || may_have_hidden_gpus(count) ? add_from_nvml(&visible, identity) : COVEY_OK;
}

/* A driver that does not know the attribute lacks the feature. */
static bool has_feature(CUdevice handle, CUdevice_attribute attribute)
{
    int has = 0;
    return covey_cuda.cuDeviceGetAttribute(&has, attribute, handle) == CUDA_SUCCESS && has;
}

covey_status covey_cuda_identify(int ordinal, CUdevice handle, covey_cuda_identity *identity)
{
    int major = 0;
    int minor = 0;
    int multiprocessors = 0;
    int l2_bytes = 0;
    CUuuid uuid;
    COVEY_TRY(COVEY_CUDA(cuDeviceGetAttribute, &major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, handle));
    COVEY_TRY(COVEY_CUDA(cuDeviceGetAttribute, &minor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, handle));
    COVEY_TRY(COVEY_CUDA(cuDeviceGetAttribute, &multiprocessors, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, handle));
    COVEY_TRY(COVEY_CUDA(cuDeviceGetAttribute, &l2_bytes, CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE, handle));
    COVEY_TRY(COVEY_CUDA(cuDeviceGetUuid, &uuid, handle));

    memset(identity, 0, sizeof *identity); /* its padding is published too */
    identity->gpu = hash_of(&uuid);
    identity->process = covey_process_id();
    identity->arch = major * 10 + minor;
    identity->multiprocessors = multiprocessors;
    identity->l2_bytes = (uint64_t)l2_bytes;
    /* Early CUDA 12 drivers cannot tell, and waiting as if there were no MPS is always safe. */
    identity->under_mps = has_feature(handle, CU_DEVICE_ATTRIBUTE_MPS_ENABLED);
    identity->can_multicast =
        covey_cuda.cuMulticastCreate && has_feature(handle, CU_DEVICE_ATTRIBUTE_MULTICAST_SUPPORTED);
    identity->has_fabric_handles = has_feature(handle, CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_FABRIC_SUPPORTED);
    if (identity->arch < OLDEST_ARCH) {
        return covey_fail(COVEY_ERROR_UNAVAILABLE, "GPU %d is sm_%d, and Covey needs sm_%d (Turing) or later", ordinal,
                          identity->arch, OLDEST_ARCH);
    }
    return find_reachable(handle, identity);
}

uint64_t covey_cuda_find_domain(const covey_cuda_identity *identity)
{
    covey_cuda_identity fuller = *identity;
    if (!fuller.has_asked_nvml) {
        (void)add_from_nvml(&(gpu_list){0}, &fuller);
    }
    return fuller.domain;
}

static int find_in_nvml(const covey_nvml *nvml, uint64_t gpu)
{
    unsigned count = 0;
    (void)nvml->nvmlDeviceGetCount(&count);
    for (unsigned index = 0; index < count; index++) {
        nvmlDevice_t handle;
        if (nvml_gpu_at(nvml, index, &handle) == gpu) {
            return (int)index;
        }
    }
    return -1;
}

covey_status covey_gpu_nvml_index(int device, int *index)
{
    if (!index) {
        return covey_fail(COVEY_ERROR_ARGUMENT, "covey_gpu_nvml_index needs a place to store the index");
    }
    *index = -1;
    int count = 0;
    COVEY_TRY(covey_gpu_count(&count));
    if (device < 0 || device >= count) {
        return covey_fail(COVEY_ERROR_ARGUMENT, "there is no GPU %d; this process can use %d", device, count);
    }
    CUdevice handle = 0;
    CUuuid uuid;
    covey_settings settings;
    COVEY_TRY(COVEY_CUDA(cuDeviceGet, &handle, device));
    COVEY_TRY(COVEY_CUDA(cuDeviceGetUuid, &uuid, handle));
    COVEY_TRY(covey_settings_read(&settings));
    covey_nvml nvml;
    if (covey_nvml_load(&settings, &nvml) && nvml.nvmlInit() == NVML_SUCCESS) {
        *index = find_in_nvml(&nvml, hash_of(&uuid));
        nvml.nvmlShutdown();
    }
    return COVEY_OK;
}

bool covey_cuda_can_map(const covey_cuda_identity *a, const covey_cuda_identity *b)
{
    if (a->process == b->process && a->context == b->context) {
        return true;
    }
    if (!a->can_share || !b->can_share) {
        return false;
    }
    return a->gpu == b->gpu ||
           (contains(a->reachable, a->reachable_count, b->gpu) && contains(b->reachable, b->reachable_count, a->gpu));
}

static unsigned link_to(const covey_cuda_identity *from, const covey_cuda_identity *to)
{
    const int link = index_of(from->reachable, from->reachable_count, to->gpu);
    return link < 0 ? 0 : from->links[link];
}

bool covey_cuda_has_atomics(const covey_cuda_identity *a, const covey_cuda_identity *b)
{
    return a->gpu == b->gpu || (link_to(a, b) & link_to(b, a) & COVEY_CUDA_LINK_ATOMICS);
}

bool covey_cuda_has_nvlink(const covey_cuda_identity *a, const covey_cuda_identity *b)
{
    return a->gpu == b->gpu || (link_to(a, b) & link_to(b, a) & COVEY_CUDA_LINK_NVLINK);
}
