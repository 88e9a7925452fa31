#include "collective/cluster_gpu_proxy.h"

#include "base/error.h"
#include "base/types.h"
#include "collective/cluster_engine.h"
#include "collective/gpu_arena.h"
#include "collective/gpu_holdings.h"
#include "collective/gpu_kernels.h"
#include "collective/gpu_team.h"
#include "collective/gpu_watch.h"
#include "comm/account.h"
#include "comm/health.h"

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "the low half of a latch comes first");

covey_proxy *covey_proxy_of(const covey_comm *comm)
{
    return covey_comm_state(comm, COVEY_MODULE_GPU);
}

static covey_status allocate_pinned(const covey_proxy *proxy, covey_block *block)
{
    void *memory = NULL;
    COVEY_TRY(covey_cuda_allocate_pinned(proxy->gpu->device, block->bytes, &memory, &block->on_device));
    covey_transport_keep(memory, block->bytes);
    covey_account_add(proxy->comm, COVEY_ACCOUNT_HOST_PINNED, block->bytes);
    block->memory = memory;
    return COVEY_OK;
}

/* By cuMemAlloc, since that is the kind of memory which the transport's self-check has tried. */
static covey_status allocate_direct(const covey_proxy *proxy, covey_block *block)
{
    covey_cuda_scope scope;
    COVEY_TRY(covey_cuda_enter_relaxed(proxy->gpu->device, &scope));
    covey_status status = COVEY_CUDA(cuMemAlloc, &block->on_device, block->bytes);
    block->memory = (char *)(uintptr_t)block->on_device;
    if (status == COVEY_OK && (status = covey_transport_keep_on_gpu(block->memory, block->bytes)) != COVEY_OK) {
        covey_cuda.cuMemFree(block->on_device);
    }
    covey_account_add(proxy->comm, COVEY_ACCOUNT_GPU_DIRECT, status == COVEY_OK ? block->bytes : 0);
    covey_cuda_leave(&scope);
    return status;
}

static covey_status allocate_private(const covey_proxy *proxy, covey_block *block)
{
    void *memory = NULL;
    COVEY_TRY(covey_gpu_allocate(proxy->gpu, block->bytes, block->bytes, &memory));
    block->memory = memory;
    block->on_device = (uintptr_t)memory;
    return COVEY_OK;
}

covey_status covey_block_allocate(const covey_proxy *proxy, covey_block_kind kind, size_t bytes, covey_block *block)
{
    covey_block made = {.kind = kind, .bytes = covey_round_up(bytes, COVEY_GPU_PAGE)};
    COVEY_TRY(kind == COVEY_BLOCK_PINNED   ? allocate_pinned(proxy, &made)
              : kind == COVEY_BLOCK_DIRECT ? allocate_direct(proxy, &made)
                                           : allocate_private(proxy, &made));
    *block = made;
    return COVEY_OK;
}

void covey_block_free(const covey_proxy *proxy, covey_block *block)
{
    if (block->bytes == 0) {
        return;
    }
    covey_transport_forget(block->memory, block->bytes);
    if (block->kind == COVEY_BLOCK_PINNED) {
        covey_cuda_free_pinned(proxy->gpu->device, block->memory, block->bytes);
        covey_account_subtract(proxy->comm, COVEY_ACCOUNT_HOST_PINNED, block->bytes);
    } else if (block->kind == COVEY_BLOCK_DIRECT) {
        covey_cuda.cuMemFree(block->on_device);
        covey_account_subtract(proxy->comm, COVEY_ACCOUNT_GPU_DIRECT, block->bytes);
    } else {
        covey_gpu_free(proxy->gpu, block->memory);
    }
    *block = (covey_block){0};
}

covey_status covey_block_expose(covey_proxy *proxy, const covey_block *block)
{
    bool is_due = block->kind == COVEY_BLOCK_DIRECT;
    for (int index = 0; index < proxy->exposure_count; index++) {
        is_due &= proxy->exposures[index].memory != block->memory;
    }
    if (!is_due) {
        return COVEY_OK;
    }
    struct covey_proxy_exposure *added = &proxy->exposures[proxy->exposure_count];
    const covey_extent extent = {block->memory, block->bytes, true, proxy->gpu->device->ordinal};
    COVEY_TRY(
        proxy->transport->ops->expose(proxy->transport, &extent, COVEY_EVERY_PEER, COVEY_RIGHT_WRITE, &added->key));
    added->memory = block->memory;
    proxy->exposure_count++;
    return COVEY_OK;
}

void covey_proxy_conceal_blocks(covey_transport *transport, void *context)
{
    covey_proxy *proxy = context;
    while (proxy->exposure_count > 0) {
        transport->ops->conceal(transport, &proxy->exposures[--proxy->exposure_count].key);
    }
}

covey_status covey_proxy_pass(const covey_proxy *proxy, CUstream stream, const struct covey_ferry_mark *marks,
                              unsigned mark_count, const covey_word *latch)
{
    CUstreamBatchMemOpParams steps[4];
    unsigned count = 0;
    for (; count < mark_count; count++) {
        /* By default the write follows a barrier of system scope, which pairs with the proxy's acquire. */
        steps[count] = (CUstreamBatchMemOpParams){.writeValue = {.operation = CU_STREAM_MEM_OP_WRITE_VALUE_64,
                                                                 .address = marks[count].address,
                                                                 .value64 = marks[count].value}};
    }
    if (latch != NULL) {
        const CUdeviceptr address = covey_proxy_on_device(proxy, latch);
        steps[count++] = (CUstreamBatchMemOpParams){.waitValue = {.operation = CU_STREAM_MEM_OP_WAIT_VALUE_64,
                                                                  .address = address,
                                                                  .value64 = 1,
                                                                  .flags = CU_STREAM_WAIT_VALUE_GEQ}};
        steps[count++] = (CUstreamBatchMemOpParams){
            .writeValue = {.operation = CU_STREAM_MEM_OP_WRITE_VALUE_32, .address = address, .value = 0}};
    }
    return count == 0 ? COVEY_OK : COVEY_CUDA(cuStreamBatchMemOp, stream, count, steps, 0);
}

covey_status covey_proxy_write(const covey_proxy *proxy, CUstream stream, const covey_word *word, uint64_t value)
{
    const struct covey_ferry_mark mark = covey_proxy_mark(proxy, word, value);
    return covey_proxy_pass(proxy, stream, &mark, 1, NULL);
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
    if (!atomic_load(&proxy->is_keen)) { /* pairs with poll_proxy, which clears this and then reads the two above */
        covey_cluster_engine_wake(proxy->comm);
    }
}

static bool shares_context(const covey_proxy *proxy)
{
    const covey_gpu *gpu = proxy->gpu;
    bool shares = proxy->has_sibling;
    for (int rank = 0; rank < gpu->size && !shares; rank++) {
        /* A thread that has no GPU yet may still choose this one. */
        shares = rank != gpu->rank && covey_comm_process_of(gpu->comm, rank) == covey_process_id() &&
                 (!covey_gpu_has_attached(gpu, rank) || covey_gpu_share_context(gpu, gpu->rank, rank));
    }
    return shares;
}

bool covey_proxy_is_escorted(const covey_proxy *proxy, const covey_gpu_turn *turn)
{
    return !turn->captured && shares_context(proxy);
}

bool covey_proxy_runs_freely(const covey_proxy *proxy)
{
    const covey_gpu *gpu = proxy->gpu;
    const covey_settings *settings = covey_comm_settings(proxy->comm);
    if (settings->gpu_wait != COVEY_GPU_WAIT_AUTO) {
        return settings->gpu_wait == COVEY_GPU_WAIT_SPIN;
    }
    /* Pretend hosts do not learn of each other's GPUs, which may well be the same. */
    bool is_free = gpu->device->identity.under_mps || settings->pretend_hosts[0] == '\0';
    for (int rank = 0; rank < gpu->size && is_free; rank++) {
        is_free = covey_gpu_has_attached(gpu, rank) && !covey_gpu_take_turns(gpu, gpu->rank, rank);
    }
    return is_free;
}

bool covey_proxy_may_spin(const covey_proxy *proxy)
{
    return covey_proxy_runs_freely(proxy) && !shares_context(proxy);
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

covey_status covey_proxy_shuttle(const covey_proxy *proxy, struct covey_ferry_shuttle *shuttle,
                                 const covey_operation *batch, int count, const covey_gpu_turn *turn)
{
    covey_ferry_arguments arguments = {.work = COVEY_FERRY_SHUTTLE};
    for (int i = 0; i < count; i++) {
        const covey_type marked = batch[i].marked_type;
        const covey_type type = covey_type_real(marked != 0 ? marked : covey_operation_output_type(&batch[i]));
        if (batch[i].output_bytes == 0 || batch[i].copy_engine || covey_type_class_of(type) != COVEY_CLASS_FLOAT) {
            continue;
        }
        if (arguments.output_count == COVEY_FERRY_OUTPUTS) {
            COVEY_TRY(covey_proxy_launch(proxy, &arguments, 1, turn));
            arguments.output_count = 0;
        }
        arguments.outputs[arguments.output_count++] =
            (struct covey_ferry_output){(uintptr_t)batch[i].output, batch[i].output_bytes, type};
    }
    arguments.shuttle = *shuttle;
    *shuttle = (struct covey_ferry_shuttle){0};
    const struct covey_ferry_shuttle *all = &arguments.shuttle;
    if (arguments.output_count != 0 || all->begun.address != 0 || all->filled.address != 0 || all->back.bytes != 0 ||
        all->stamp.post != 0) {
        return covey_proxy_launch(proxy, &arguments, 1, turn);
    }
    return covey_proxy_pass(proxy, turn->stream, &all->ended, all->ended.address != 0, NULL);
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
    for (int slot = 0; slot < COVEY_SCHEDULE_DEPTH; slot++) {
        break_latch(&proxy->page->slots[slot].latch);
    }
    for (int desk = 0; desk < COVEY_PROXY_DESKS; desk++) {
        break_latch(&proxy->page->desks[desk].bell);
    }
}

void covey_proxy_release_if_failed(covey_proxy *proxy)
{
    if (atomic_load(covey_health_word(proxy->comm)) != 0) {
        covey_proxy_release(proxy);
    }
}
