#include "collective/cluster_gpu_proxy.h"

#include "base/error.h"
#include "base/types.h"
#include "collective/cluster_engine.h"
#include "collective/gpu_arena.h"
#include "collective/gpu_kernels.h"
#include "collective/gpu_watch.h"
#include "comm/health.h"

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "the low half of a latch comes first");

covey_proxy *covey_proxy_of(const covey_comm *comm)
{
    return covey_comm_state(comm, COVEY_MODULE_GPU);
}

covey_status covey_proxy_pin(const covey_proxy *proxy, size_t bytes, covey_pinned *pinned)
{
    bytes = covey_round_up(bytes, COVEY_GPU_PAGE);
    int descriptor = -1;
    void *memory = NULL;
    void *on_device = NULL;
    COVEY_TRY(covey_shared_memory_create("covey-proxy", bytes, &descriptor));
    covey_status status = covey_shared_memory_map(descriptor, bytes, &memory);
    covey_descriptor_close(descriptor);
    COVEY_TRY(status);
    status = covey_cuda_pin(proxy->gpu->device, memory, bytes, &on_device);
    if (status != COVEY_OK) {
        covey_shared_memory_unmap(memory, bytes);
        return status;
    }
    *pinned = (covey_pinned){memory, (uintptr_t)on_device, bytes};
    return COVEY_OK;
}

void covey_proxy_unpin(const covey_proxy *proxy, covey_pinned *pinned)
{
    if (pinned->memory != NULL) {
        covey_cuda_unpin(proxy->gpu->device, pinned->memory);
        covey_shared_memory_unmap(pinned->memory, pinned->bytes);
        *pinned = (covey_pinned){0};
    }
}

covey_status covey_proxy_pass(const covey_proxy *proxy, CUstream stream, const covey_word *latch)
{
    const CUdeviceptr address = covey_proxy_on_device(proxy, latch);
    CUstreamBatchMemOpParams steps[2] = {
        {.waitValue = {.operation = CU_STREAM_MEM_OP_WAIT_VALUE_64,
                       .address = address,
                       .value64 = 1,
                       .flags = CU_STREAM_WAIT_VALUE_GEQ}},
        {.writeValue = {.operation = CU_STREAM_MEM_OP_WRITE_VALUE_32, .address = address, .value = 0}}};
    return COVEY_CUDA(cuStreamBatchMemOp, stream, 2, steps, 0);
}

covey_status covey_proxy_write(const covey_proxy *proxy, CUstream stream, const covey_word *word, uint64_t value)
{
    /* By default the write follows a barrier of system scope, which pairs with the proxy's acquire. */
    return COVEY_CUDA(cuStreamWriteValue64, stream, covey_proxy_on_device(proxy, word), value,
                      CU_STREAM_WRITE_VALUE_DEFAULT);
}

void covey_proxy_expect(covey_proxy *proxy, bool waits)
{
    if (waits) {
        covey_gpu_kernels_hold(proxy->gpu);
        atomic_fetch_add(&proxy->gpu->network_waits, 1);
        covey_gpu_kernels_unhold(proxy->gpu);
    }
    atomic_fetch_add(&proxy->expected, 1);
    atomic_store(&proxy->stirred_at, covey_now());
    covey_cluster_engine_wake(proxy->comm);
}

bool covey_proxy_is_escorted(const covey_proxy *proxy, const covey_gpu_turn *turn)
{
    const covey_gpu *gpu = proxy->gpu;
    bool shares = proxy->has_sibling;
    for (int rank = 0; rank < gpu->size && !shares; rank++) {
        /* A thread that has no GPU yet may still choose this one. */
        shares = rank != gpu->rank && covey_comm_process_of(gpu->comm, rank) == covey_process_id() &&
                 (!covey_gpu_has_attached(gpu, rank) || covey_gpu_share_context(gpu, gpu->rank, rank));
    }
    return shares && !turn->captured;
}

covey_status covey_proxy_launch(const covey_proxy *proxy, covey_ferry_arguments *arguments, unsigned blocks,
                                const covey_gpu_turn *turn)
{
    covey_gpu *gpu = proxy->gpu;
    arguments->failed[0] = covey_gpu_on_device(gpu, &gpu->board->failed);
    arguments->failed[1] = covey_gpu_device_comm(gpu) + offsetof(covey_device_comm, view.failed);
    arguments->orders = covey_proxy_on_device(proxy, proxy->page->orders);
    return covey_gpu_launch(gpu, covey_gpu_kernel_get(gpu, COVEY_KERNEL_FERRY), blocks, turn, arguments, NULL);
}

covey_status covey_proxy_conclude(const covey_proxy *proxy, const covey_operation *batch, int count,
                                  const covey_gpu_turn *turn)
{
    covey_ferry_arguments arguments = {.work = COVEY_FERRY_CONCLUDE};
    for (int i = 0; i < count; i++) {
        const covey_type type = covey_type_real(batch[i].type);
        if (batch[i].output_bytes != 0 && !batch[i].copy_engine && covey_type_class_of(type) == COVEY_CLASS_FLOAT) {
            arguments.outputs[arguments.output_count++] =
                (struct covey_ferry_output){(uintptr_t)batch[i].output, batch[i].output_bytes, type};
        }
        if (arguments.output_count == COVEY_FERRY_OUTPUTS || (i == count - 1 && arguments.output_count != 0)) {
            COVEY_TRY(covey_proxy_launch(proxy, &arguments, 1, turn));
            arguments.output_count = 0;
        }
    }
    return COVEY_OK;
}

covey_status covey_proxy_fail(covey_proxy *proxy, covey_status status)
{
    if (status == COVEY_OK) {
        return status;
    }
    const covey_status failure = covey_health_fail(proxy->comm, status);
    covey_proxy_release(proxy);
    return status == COVEY_ERROR_INTERRUPTED ? status : failure;
}

static void break_latch(covey_word *latch) /* NOLINT(readability-non-const-parameter) */
{
    __atomic_store_n((uint32_t *)latch + 1, 1, __ATOMIC_RELEASE);
}

void covey_proxy_release(covey_proxy *proxy)
{
    if (!atomic_load(&proxy->is_ready) || atomic_exchange(&proxy->has_released, true)) {
        return;
    }
    covey_gpu_release(proxy->gpu); /* first, so that what follows a broken latch sees the failure */
    for (int slot = 0; slot < COVEY_PROXY_DEPTH; slot++) {
        break_latch(&proxy->page->slots[slot].latch);
    }
    for (int desk = 0; desk < COVEY_PROXY_DESKS; desk++) {
        break_latch(&proxy->page->desks[desk].bell);
    }
}
