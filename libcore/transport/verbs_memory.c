#include "transport/verbs_memory.h"

#ifdef COVEY_HAS_VERBS

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/integer.h"
#include "base/log.h"
#include "base/os.h"
#include "cuda/allocation.h"
#include "cuda/device.h"

enum { CHECK_WORDS = 512, CHECK_ALLOCATION = 2 << 20, WRITES_ORDERED_FOR_OWNER = 100 };

/* Exports the whole pages that hold the extent. */
static covey_status export_gpu_memory(const covey_extent *extent, int *descriptor, uint64_t *offset)
{
    if (covey_verbs.reg_dmabuf_mr == NULL || covey_cuda.cuMemGetHandleForAddressRange == NULL) {
        return covey_fail(COVEY_ERROR_UNAVAILABLE, "rdma-core or the GPU driver is too old for dma-buf");
    }
    const uint64_t page = (uint64_t)sysconf(_SC_PAGESIZE);
    *offset = (uintptr_t)extent->memory % page;
    COVEY_TRY(COVEY_CUDA(cuMemGetHandleForAddressRange, descriptor, (uintptr_t)extent->memory - *offset,
                         covey_round_up(*offset + extent->bytes, page), CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD, 0));
    covey_descriptor_adopt(*descriptor);
    return COVEY_OK;
}

covey_status covey_registration_create(const covey_rails *rails, const covey_extent *extent, int access,
                                       covey_registration **registration)
{
    covey_registration *made = calloc(1, sizeof *made);
    if (made == NULL) {
        return covey_fail_memory();
    }
    made->references = 1;
    int descriptor = -1;
    uint64_t offset = 0;
    covey_status status = extent->is_on_gpu ? export_gpu_memory(extent, &descriptor, &offset) : COVEY_OK;
    for (int index = 0; index < rails->count && status == COVEY_OK; index++) {
        struct ibv_pd *domain = rails->of[index].domain;
        made->regions[index] = extent->is_on_gpu
                                   ? covey_verbs.reg_dmabuf_mr(domain, offset, extent->bytes, (uintptr_t)extent->memory,
                                                               descriptor, access)
                                   : covey_verbs.reg_mr(domain, extent->memory, extent->bytes, access);
        if (made->regions[index] == NULL) {
            status = covey_fail_errno("cannot register %zu bytes with %s (raise ulimit -l, or set COVEY_TRANSPORT=tcp)",
                                      extent->bytes, rails->of[index].name);
        }
    }
    covey_descriptor_close(descriptor);
    if (status != COVEY_OK) {
        covey_registration_release(made);
        return status;
    }
    *registration = made;
    return COVEY_OK;
}

void covey_registration_release(covey_registration *registration)
{
    if (registration == NULL || --registration->references > 0) {
        return;
    }
    for (int index = 0; index < COVEY_VERBS_RAILS && registration->regions[index] != NULL; index++) {
        covey_verbs.dereg_mr(registration->regions[index]);
    }
    free(registration);
}

/* ---- The self-check of GPUDirect ------------------------------------------------------------------------------- */

typedef struct gpu_check {
    uint64_t words[CHECK_WORDS];
    CUdeviceptr memory;
    CUstream stream;
    covey_registration *on_host, *on_gpu;
} gpu_check;

static covey_status move(const gpu_check *check, int rail, struct ibv_qp *pair, enum ibv_wr_opcode opcode)
{
    struct ibv_sge piece = {(uintptr_t)check->words, sizeof check->words, check->on_host->regions[rail]->lkey};
    struct ibv_send_wr request = {.sg_list = &piece, .num_sge = 1, .opcode = opcode};
    request.wr.rdma.remote_addr = check->memory;
    request.wr.rdma.rkey = check->on_gpu->regions[rail]->rkey;
    struct ibv_send_wr *refused = NULL;
    struct ibv_wc completion = {.status = IBV_WC_GENERAL_ERR};
    if (ibv_post_send(pair, &request, &refused) == 0) {
        const uint64_t deadline = covey_deadline(COVEY_SECOND);
        while (ibv_poll_cq(pair->send_cq, 1, &completion) == 0 && covey_now() < deadline) {
        }
    }
    return completion.status == IBV_WC_SUCCESS
               ? COVEY_OK
               : covey_fail(COVEY_ERROR_UNAVAILABLE, "a trial gave: %s", covey_verbs.wc_status_str(completion.status));
}

/* Compares the words with the rail's pattern, and clears them. */
static covey_status compare(gpu_check *check, uint64_t seed)
{
    for (uint64_t index = 0; index < CHECK_WORDS; index++) {
        if (check->words[index] != seed + index) {
            return covey_fail(COVEY_ERROR_UNAVAILABLE, "a trial moved wrong data");
        }
        check->words[index] = 0;
    }
    return COVEY_OK;
}

static covey_status try_pair(gpu_check *check, int rail, struct ibv_qp *pair)
{
    uint64_t seed = 0;
    COVEY_TRY(covey_random(&seed, sizeof seed));
    for (uint64_t index = 0; index < CHECK_WORDS; index++) {
        check->words[index] = seed + index;
    }
    COVEY_TRY(move(check, rail, pair, IBV_WR_RDMA_WRITE));
    COVEY_TRY(compare(check, seed));
    COVEY_TRY(move(check, rail, pair, IBV_WR_RDMA_READ));
    COVEY_TRY(compare(check, seed));
    COVEY_TRY(COVEY_CUDA(cuMemcpyAsync, (uintptr_t)check->words, check->memory, sizeof check->words, check->stream));
    COVEY_TRY(COVEY_CUDA(cuStreamSynchronize, check->stream));
    return compare(check, seed);
}

static covey_status try_rail(gpu_check *check, const covey_rail *rail, int index)
{
    struct ibv_cq *completions = covey_verbs.create_cq(rail->context, COVEY_VERBS_QUEUE_DEPTH, NULL, NULL, 0);
    if (completions == NULL) {
        return covey_fail_errno("cannot create a completion queue on %s", rail->name);
    }
    struct ibv_qp *pair = NULL;
    covey_rail_address address;
    covey_status status = covey_rail_create_pair(rail, completions, NULL, &pair, &address);
    status = status == COVEY_OK ? covey_rail_join(rail, pair, &address, &address) : status;
    status = status == COVEY_OK ? try_pair(check, index, pair) : status;
    if (pair != NULL) {
        covey_verbs.destroy_qp(pair);
    }
    covey_verbs.destroy_cq(completions);
    return status;
}

static covey_status try_rails(gpu_check *check, const covey_rails *rails, const covey_cuda_device *device)
{
    int has_dma_buf = 0;
    int ordering = 0;
    COVEY_TRY(COVEY_CUDA(cuDeviceGetAttribute, &has_dma_buf, CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED, device->handle));
    COVEY_TRY(COVEY_CUDA(cuDeviceGetAttribute, &ordering, CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WRITES_ORDERING,
                         device->handle));
    if (!has_dma_buf || ordering < WRITES_ORDERED_FOR_OWNER) {
        return covey_fail(COVEY_ERROR_UNAVAILABLE, "it lacks dma-buf, or does not keep a NIC's writes in order");
    }
    COVEY_TRY(COVEY_CUDA(cuStreamCreateWithPriority, &check->stream, CU_STREAM_NON_BLOCKING, 0));
    COVEY_TRY(COVEY_CUDA(cuMemAlloc, &check->memory, CHECK_ALLOCATION));
    const covey_extent on_host = {.memory = check->words, .bytes = sizeof check->words};
    const covey_extent on_gpu = {covey_cuda_pointer(check->memory), sizeof check->words, true, device->ordinal};
    COVEY_TRY(covey_registration_create(rails, &on_host, IBV_ACCESS_LOCAL_WRITE, &check->on_host));
    COVEY_TRY(covey_registration_create(
        rails, &on_gpu, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ, &check->on_gpu));
    for (int index = 0; index < rails->count; index++) {
        COVEY_TRY(try_rail(check, &rails->of[index], index));
    }
    return COVEY_OK;
}

static covey_status try_device(const covey_rails *rails, const covey_cuda_device *device)
{
    covey_cuda_scope scope;
    COVEY_TRY(covey_cuda_enter_relaxed(device, &scope));
    gpu_check check = {0};
    const covey_status status = try_rails(&check, rails, device);
    covey_registration_release(check.on_gpu);
    covey_registration_release(check.on_host);
    if (check.memory != 0) {
        covey_cuda.cuMemFree(check.memory);
    }
    if (check.stream != NULL) {
        covey_cuda.cuStreamDestroy(check.stream);
    }
    covey_cuda_leave(&scope);
    return status;
}

bool covey_rails_reach_gpu(const covey_rails *rails, int ordinal)
{
    const covey_error earlier = *covey_error_current();
    covey_cuda_device *device = NULL;
    covey_status status = covey_cuda_device_acquire(ordinal, &device);
    if (status == COVEY_OK) {
        status = try_device(rails, device);
        covey_cuda_device_release(device);
    }
    if (status != COVEY_OK) {
        covey_log(COVEY_LOG_WARN, "data of GPU %d reaches %s through pinned host memory, without GPUDirect: %s",
                  ordinal, rails->of[0].name, covey_error_current()->message);
    }
    (void)covey_error_keep(&earlier, COVEY_OK);
    return status == COVEY_OK;
}

#endif
