#include "collective/gpu_one_sided.h"

#include <inttypes.h>

#include "base/error.h"
#include "base/os.h"
#include "collective/gpu_launch.h"
#include "collective/gpu_meeting.h"
#include "collective/gpu_plan.h"
#include "collective/gpu_team.h"
#include "collective/relay.h"
#include "comm/health.h"
#include "comm/window.h"
#include "kernels/one_sided_arguments.h"

#define LEAST_BLOCK_BYTES (32 << 10)
#define GRAIN 2048 /* of a block's share, which keeps the buffers' alignment */
#define WARP 32
#define HOST_PATIENCE (500 * COVEY_MILLISECOND)

static covey_status launch(covey_gpu *gpu, const covey_one_sided *call, covey_one_sided_arguments *arguments,
                           uint64_t blocks, unsigned threads, bool waits)
{
    void *parameters[] = {arguments};
    covey_gpu_order order = {.name = call->name,
                             .device = gpu->device,
                             .function = covey_gpu_kernel_get(gpu, COVEY_KERNEL_ONE_SIDED),
                             .parameters = parameters,
                             .grid = {(unsigned)blocks, 1, 1},
                             .block = {threads, 1, 1},
                             .stream = call->stream,
                             .no_capture = call->no_capture,
                             .in_order = call->in_order,
                             .waits = waits,
                             .alone = true,
                             .gpus = {gpu},
                             .gpu_count = 1,
                             .timeout = call->timeout,
                             .remark = call->remark,
                             .stamp = &arguments->stamp,
                             .is_followed = call->verb == COVEY_ONE_SIDED_PUT_SIGNAL && !arguments->signals};
    return covey_gpu_launch_order(&order);
}

static uint64_t most_blocks(const covey_gpu *gpu, const covey_one_sided *call)
{
    return covey_window_reaches(call->window, call->peer) ? covey_gpu_block_budget(gpu, 0, call->max_blocks) : 1;
}

static covey_status transfer(covey_gpu *gpu, const covey_one_sided *call, covey_one_sided_arguments *arguments)
{
    const bool signals = call->verb == COVEY_ONE_SIDED_PUT_SIGNAL;
    const uint64_t share = covey_divide_up(call->bytes, most_blocks(gpu, call));
    arguments->block_bytes = covey_round_up(covey_larger(share, LEAST_BLOCK_BYTES), GRAIN);
    const uint64_t blocks = covey_divide_up(call->bytes, arguments->block_bytes);
    if (blocks > 0) {
        arguments->work = call->verb == COVEY_ONE_SIDED_GET ? COVEY_WORK_GET : COVEY_WORK_PUT;
        arguments->signals = signals && blocks == 1;
        COVEY_TRY(launch(gpu, call, arguments, blocks, COVEY_ONE_SIDED_THREADS, false));
    }
    if (!signals || blocks == 1) {
        return COVEY_OK;
    }
    /* The stream orders a second launch after all the blocks. */
    arguments->work = COVEY_WORK_NONE;
    arguments->signals = true;
    return launch(gpu, call, arguments, 1, WARP, false);
}

/* A kernel that waited for another thread would stall whatever that thread does first that waits for the context, such
 * as freeing memory. So the host waits in its place: to the end if the launch would block anyway, and else a while. */
static covey_status wait_on_host(covey_gpu *gpu, const covey_one_sided *call, bool *kernel_may_wait)
{
    covey_cuda_scope scope;
    covey_gpu_turn turn;
    COVEY_TRY(covey_cuda_enter(gpu->device, &scope));
    const covey_status begun = covey_gpu_begin_turn(gpu, call->stream, &turn);
    covey_cuda_leave(&scope);
    if (begun != COVEY_OK || turn.captured) {
        return begun;
    }
    const bool to_the_end = covey_gpu_launch_is_detoured(gpu, call->stream);
    const uint64_t patience = to_the_end ? call->timeout : covey_smaller(HOST_PATIENCE, call->timeout / 8);
    uint64_t seen = 0;
    for (const uint64_t start = covey_now(); covey_now() - start < patience; covey_gpu_pause(start)) {
        COVEY_TRY(covey_gpu_fail(gpu, covey_window_fetch_signal(call->window, call->index, &seen)));
        if (seen >= call->value) {
            *kernel_may_wait =
                to_the_end; /* earlier work may yet lower the signal, which a shared stream must survive */
            return COVEY_OK;
        }
        COVEY_TRY(covey_health_poll(gpu->comm));
    }
    if (!to_the_end) {
        return COVEY_OK;
    }
    return covey_health_fail(covey_window_comm(call->window),
                             covey_fail(COVEY_ERROR_TIMEOUT,
                                        "%s timed out after %g s: rank %d's signal %d of window #%" PRIu64
                                        " is %" PRIu64 ", not yet %" PRIu64 "; check that a peer sends it",
                                        call->name, (double)call->timeout / COVEY_SECOND, call->peer, call->index,
                                        covey_window_number(call->window), seen, call->value));
}

covey_status covey_gpu_one_sided(covey_comm *comm, const covey_one_sided *call)
{
    COVEY_TRY(covey_relay_check_kernel_peer(comm, call->peer, call->name));
    covey_gpu *gpu = covey_gpu_of(covey_comm_on_host(comm));
    /* A relayed call waits too, for a thread that a load could hold up. */
    const bool waits =
        call->verb == COVEY_ONE_SIDED_WAIT || !gpu->team->direct || !covey_window_is_shared(call->window);
    COVEY_TRY(covey_gpu_launch_prepare(gpu, waits));
    COVEY_TRY(covey_gpu_kernels_prepare_one_sided(gpu));
    covey_one_sided_arguments arguments = {.window = covey_window_handle(call->window),
                                           .input = (uintptr_t)call->input,
                                           .output = (uintptr_t)call->output,
                                           .offset = call->offset,
                                           .bytes = call->bytes,
                                           .value = call->value,
                                           .timeout = call->timeout,
                                           .peer = call->peer,
                                           .index = call->index,
                                           .type = (unsigned char)call->type,
                                           .op = (unsigned char)call->op};
    switch (call->verb) {
    case COVEY_ONE_SIDED_SIGNAL:
        arguments.signals = true;
        return launch(gpu, call, &arguments, 1, WARP, false);
    case COVEY_ONE_SIDED_WAIT: {
        bool kernel_may_wait = true;
        COVEY_TRY(gpu->team->cohort != NULL ? wait_on_host(gpu, call, &kernel_may_wait) : COVEY_OK);
        arguments.work = COVEY_WORK_WAIT;
        return launch(gpu, call, &arguments, 1, WARP, kernel_may_wait);
    }
    case COVEY_ONE_SIDED_FLUSH:
        arguments.work = COVEY_WORK_FLUSH;
        return launch(gpu, call, &arguments, 1, WARP, false);
    case COVEY_ONE_SIDED_ATOMIC_ADD: {
        const uint64_t count = call->bytes / covey_type_size(call->type);
        const uint64_t threads = covey_smaller(covey_round_up(count, WARP), COVEY_ONE_SIDED_THREADS);
        arguments.work = COVEY_WORK_ADD;
        return launch(gpu, call, &arguments, covey_smaller(covey_divide_up(count, threads), most_blocks(gpu, call)),
                      (unsigned)threads, false);
    }
    default:
        return transfer(gpu, call, &arguments);
    }
}
