/* The callers' side of messages on GPU memory across hosts.
 *
 * A stream says that a bundle has begun, and then launches the ferry, which makes the copies that the proxy orders.
 * Before each of the first launches the stream waits for the desk's bell, which gives the GPU up. That only saves
 * spinning: the last launch stays until all is done. A rank that may spin has only that one, and so has a branch, since
 * a graph may run two branches' stream waits in one queue. For requests and escorted ranks the *mover*, a thread,
 * launches a sweep after each order.
 */
#include "collective/cluster_gpu_messages.h"

#include <stdlib.h>

#include "base/error.h"
#include "collective/cluster_gpu_letters.h"
#include "collective/gpu_stamps.h"
#include "comm/health.h"

#define MOST_PAUSES 64
#define MOST_BLOCKS 8
#define MOST_FOR_ONE_BLOCK (2 * COVEY_EXCHANGE_SMALL)
#define BRANCH_BLOCKS 2 /* so that many branches fit the GPU at once */

covey_status covey_proxy_messages_open(covey_proxy *proxy)
{
    covey_proxy_messages *self = calloc(1, sizeof *self);
    if (self == NULL) {
        return covey_fail_memory();
    }
    proxy->messages = self;
    pthread_mutex_init(&self->lock, NULL);
    self->end = &self->first;
    for (int desk = COVEY_PROXY_DESKS; desk-- > 0;) {
        self->free_desks[self->free_count++] = (uint16_t)desk;
    }
    if (covey_comm_flags(proxy->comm) & COVEY_CONFIG_ORDER_REPLAYS) {
        COVEY_TRY(covey_gpu_lane_open_without_tickets(&self->lane));
    }
    self->links = calloc(2 * (size_t)proxy->layout->size, sizeof *self->links);
    return self->links == NULL ? covey_fail_memory() : covey_worker_create("covey-mover", &self->mover);
}

static void destroy_stream(CUstream stream)
{
    if (stream != NULL) {
        covey_cuda.cuStreamDestroy(stream);
    }
}

void covey_proxy_messages_close(covey_proxy *proxy)
{
    covey_proxy_messages *self = proxy->messages;
    if (self == NULL) {
        return;
    }
    covey_worker_destroy(self->mover);
    if (self->mover_stream != NULL) {
        covey_cuda.cuStreamSynchronize(self->mover_stream);
    }
    while (self->first != NULL) {
        covey_bundle_remove(proxy, &self->first);
    }
    destroy_stream(self->mover_stream);
    destroy_stream(self->beside);
    covey_gpu_lane_close(&self->lane);
    for (int i = 0; i < self->branch_count; i++) {
        destroy_stream(self->branches[i]);
    }
    covey_block_free(proxy, &self->pinned_berths);
    covey_block_free(proxy, &self->gpu_berths);
    pthread_mutex_destroy(&self->lock);
    free((void *)self->branches);
    free(self->links);
    free(self);
    proxy->messages = NULL;
}

void covey_bundle_remove(covey_proxy *proxy, covey_bundle **link)
{
    covey_proxy_messages *self = proxy->messages;
    covey_bundle *bundle = *link;
    *link = bundle->next;
    self->end = bundle->next == NULL ? link : self->end;
    self->pending -= bundle->kind != COVEY_BUNDLE_CAPTURED;
    covey_board_store(&bundle->desk->finished, 0);
    covey_board_store(&bundle->desk->ended, 0);
    self->free_desks[self->free_count++] = (uint16_t)(bundle->desk - proxy->page->desks);
    atomic_fetch_sub(&proxy->expected, 1);
    covey_operation_free(bundle->batch, bundle->count);
    free(bundle);
}

static covey_status enlist(covey_proxy *proxy, covey_bundle *bundle)
{
    covey_proxy_messages *self = proxy->messages;
    if (self->free_count == 0) {
        return covey_fail(COVEY_ERROR_STATE,
                          "rank %d has %d sends, receives or groups of them pending or captured on GPU memory across "
                          "hosts, which is the limit; wait for some, or put them in groups",
                          proxy->rank, COVEY_PROXY_DESKS);
    }
    bundle->desk = &proxy->page->desks[self->free_desks[--self->free_count]];
    for (int i = 0; i < bundle->count && bundle->kind != COVEY_BUNDLE_CAPTURED; i++) {
        bundle->letters[i].turn = covey_letter_link(self, &bundle->batch[i])->called++;
        self->longest_timeout = covey_larger(self->longest_timeout, bundle->batch[i].timeout);
    }
    self->pending += bundle->kind != COVEY_BUNDLE_CAPTURED;
    self->newest = *self->end = bundle;
    self->end = &bundle->next;
    return COVEY_OK;
}

static covey_status make_berths(const covey_proxy *proxy)
{
    covey_proxy_messages *self = proxy->messages;
    const size_t bytes = COVEY_FERRY_ORDERS * COVEY_LETTER_CHUNK;
    if (proxy->is_direct && self->gpu_berths.bytes == 0) {
        COVEY_TRY(covey_block_allocate(proxy, COVEY_BLOCK_DIRECT, bytes, &self->gpu_berths));
    }
    return self->pinned_berths.bytes == 0 ? covey_block_allocate(proxy, COVEY_BLOCK_PINNED, bytes, &self->pinned_berths)
                                          : COVEY_OK;
}

static covey_status make_bundle(covey_proxy *proxy, const covey_operation *batch, int count, covey_bundle_kind kind,
                                covey_bundle **made)
{
    covey_proxy_messages *self = proxy->messages;
    COVEY_TRY(make_berths(proxy));
    covey_bundle *bundle = calloc(1, sizeof *bundle + (size_t)count * sizeof(covey_letter));
    covey_operation *copy = bundle != NULL ? covey_operation_copy(batch, count, proxy->layout->size) : NULL;
    if (copy == NULL) {
        free(bundle);
        return covey_fail_memory();
    }
    bundle->kind = kind;
    bundle->batch = copy;
    bundle->count = count;
    uint64_t most = MOST_BLOCKS;
    uint64_t bytes = 0;
    for (int i = 0; i < count; i++) {
        bundle->letters[i] = (covey_letter){.operation = &copy[i], .bundle = bundle};
        bundle->chunks += covey_divide_up(covey_letter_bytes(&copy[i]), COVEY_LETTER_CHUNK);
        bytes += covey_letter_bytes(&copy[i]);
        most = copy[i].max_blocks != 0 ? covey_smaller(most, (uint64_t)copy[i].max_blocks) : most;
    }
    bundle->blocks = bytes <= MOST_FOR_ONE_BLOCK ? 1 : (unsigned)covey_smaller(bundle->chunks, most);
    pthread_mutex_lock(&self->lock);
    const covey_status status = enlist(proxy, bundle);
    pthread_mutex_unlock(&self->lock);
    if (bundle->desk == NULL) {
        covey_operation_free(copy, count);
        free(bundle);
        return status;
    }
    covey_proxy_expect(proxy, kind == COVEY_BUNDLE_ORDERED);
    *made = bundle;
    return COVEY_OK;
}

static covey_status record_launch_events(const covey_operation *batch, int count, CUstream stream)
{
    for (int i = 0; i < count; i++) {
        COVEY_TRY(batch[i].launch_event != NULL ? COVEY_CUDA(cuEventRecord, batch[i].launch_event, stream) : COVEY_OK);
    }
    return COVEY_OK;
}

/* ---- On streams ------------------------------------------------------------------------------------------------ */

static covey_status choose_branch(covey_proxy_messages *self, const covey_gpu_turn *turn, CUstream *branch)
{
    if (!turn->captured) {
        COVEY_TRY(self->beside == NULL ? covey_gpu_stream_create(&self->beside) : COVEY_OK);
        *branch = self->beside;
        return COVEY_OK;
    }
    self->branches_used = self->branch_capture == turn->capture_id ? self->branches_used : 0;
    self->branch_capture = turn->capture_id;
    if (self->branches_used == self->branch_count) {
        CUstream *grown =
            (CUstream *)realloc((void *)self->branches, (size_t)(self->branch_count + 1) * sizeof(CUstream));
        if (grown == NULL) {
            return covey_fail_memory();
        }
        self->branches = grown;
        COVEY_TRY(covey_gpu_stream_create(&grown[self->branch_count]));
        self->branch_count++;
    }
    *branch = self->branches[self->branches_used++];
    return COVEY_OK;
}

static covey_status set_out(covey_proxy *proxy, covey_voyage *voyage, covey_gpu_turn turn)
{
    const covey_bundle *bundle = voyage->bundle;
    COVEY_TRY(record_launch_events(bundle->batch, bundle->count, turn.stream));
    const bool spins = voyage->branch != NULL || covey_proxy_may_spin(proxy);
    voyage->is_brief = spins && voyage->branch == NULL && bundle->blocks == 1 && bundle->count <= COVEY_FERRY_OUTPUTS;
    if (voyage->is_brief) {
        return COVEY_OK;
    }
    const covey_stamp_order stamp =
        covey_gpu_stamps_order_batch(proxy->gpu, bundle->batch, bundle->count, turn.captured);
    COVEY_TRY(covey_gpu_stamps_begin(proxy->gpu, stamp, &turn));
    COVEY_TRY(covey_proxy_write(proxy, turn.stream, &bundle->desk->begun, 1));
    covey_ferry_arguments arguments = {.work = COVEY_FERRY_SWEEP,
                                       .desk = covey_proxy_on_device(proxy, bundle->desk),
                                       .owner = (uintptr_t)bundle->desk};
    unsigned blocks = bundle->blocks;
    if (voyage->branch != NULL) {
        COVEY_TRY(covey_gpu_stream_follow(voyage->branch, turn.stream, proxy->handover));
        turn.stream = voyage->branch;
        blocks = (unsigned)covey_smaller(blocks, turn.captured ? BRANCH_BLOCKS : blocks);
    }
    /* One ring for each order at most, and one for the end. */
    const uint64_t pauses = spins ? 0 : covey_smaller(bundle->chunks + 1, MOST_PAUSES);
    voyage->has_pauses = pauses != 0;
    for (uint64_t pause = 0; pause < pauses; pause++) {
        COVEY_TRY(covey_proxy_pass(proxy, turn.stream, NULL, 0, &bundle->desk->bell));
        if (pause + 1 < pauses) {
            COVEY_TRY(covey_proxy_launch(proxy, &arguments, blocks, &turn));
        }
    }
    arguments.work = COVEY_FERRY_STAY;
    return covey_proxy_launch(proxy, &arguments, blocks, &turn);
}

covey_status covey_proxy_messages_begin(covey_proxy *proxy, const covey_operation *batch, int count,
                                        const covey_gpu_turn *turn, bool branches, covey_voyage *voyage)
{
    covey_gpu_lane *lane = &proxy->messages->lane;
    *voyage = (covey_voyage){.is_in_lane = lane->orders_replays && batch->stays_on_streams};
    if (voyage->is_in_lane) {
        covey_gpu_turn own = *turn;
        COVEY_TRY(covey_gpu_lane_enter(lane, &own, batch->timeout));
    }
    COVEY_TRY(branches ? choose_branch(proxy->messages, turn, &voyage->branch) : COVEY_OK);
    const covey_bundle_kind kind = turn->captured ? COVEY_BUNDLE_CAPTURED : COVEY_BUNDLE_ORDERED;
    const covey_status status = make_bundle(proxy, batch, count, kind, &voyage->bundle);
    if (voyage->bundle == NULL) {
        return status;
    }
    return covey_proxy_fail(proxy, set_out(proxy, voyage, *turn));
}

static covey_status come_home(const covey_proxy *proxy, const covey_voyage *voyage, const covey_gpu_turn *turn)
{
    const covey_bundle *bundle = voyage->bundle;
    if (voyage->branch != NULL && voyage->branch != turn->stream) {
        COVEY_TRY(covey_gpu_stream_follow(turn->stream, voyage->branch, proxy->handover));
    }
    /* A bell that is left ringing would cost the desk's next user a pause, and nothing else. */
    if (voyage->has_pauses) {
        COVEY_TRY(COVEY_CUDA(cuStreamWriteValue32, turn->stream, covey_proxy_on_device(proxy, &bundle->desk->bell), 0,
                             CU_STREAM_WRITE_VALUE_DEFAULT));
    }
    struct covey_ferry_shuttle closing = {.ended = turn->captured ? covey_proxy_mark(proxy, &bundle->desk->finished, 0)
                                                                  : covey_proxy_mark(proxy, &bundle->desk->ended, 1)};
    if (voyage->is_brief) {
        closing.begun = covey_proxy_mark(proxy, &bundle->desk->begun, 1);
        closing.desk = covey_proxy_on_device(proxy, bundle->desk);
        closing.owner = (uintptr_t)bundle->desk;
    }
    closing.stamp = covey_gpu_stamps_order_batch(proxy->gpu, bundle->batch, bundle->count, turn->captured);
    return covey_proxy_shuttle(proxy, &closing, bundle->batch, bundle->count, turn);
}

covey_status covey_proxy_messages_end(covey_proxy *proxy, const covey_voyage *voyage, const covey_gpu_turn *turn)
{
    COVEY_TRY(covey_proxy_fail(proxy, come_home(proxy, voyage, turn)));
    return voyage->is_in_lane ? covey_proxy_fail(proxy, covey_gpu_lane_leave(&proxy->messages->lane, turn)) : COVEY_OK;
}

static covey_status submit_branch(covey_proxy *proxy, const covey_operation *batch, int count, covey_gpu_turn turn,
                                  covey_request *request)
{
    covey_voyage voyage;
    const covey_status begun = covey_proxy_messages_begin(proxy, batch, count, &turn, true, &voyage);
    if (begun != COVEY_OK || voyage.bundle == NULL) {
        return begun;
    }
    turn.stream = voyage.branch;
    COVEY_TRY(covey_proxy_messages_end(proxy, &voyage, &turn));
    CUevent event = NULL;
    covey_part *part = NULL;
    COVEY_TRY(covey_proxy_fail(proxy, COVEY_CUDA(cuEventCreate, &event, CU_EVENT_DISABLE_TIMING)));
    covey_status status = COVEY_CUDA(cuEventRecord, event, turn.stream);
    status = status != COVEY_OK ? status : covey_request_add(request, proxy->comm, &part);
    if (status != COVEY_OK) {
        covey_cuda.cuEventDestroy(event);
        return covey_proxy_fail(proxy, status);
    }
    covey_part_launched(part, COVEY_OK, proxy->gpu->device, event, turn.captured);
    return COVEY_OK;
}

/* The messages of all streams go as one bundle, since a later bundle may have to wait for an earlier. */
static covey_status submit_beside(covey_proxy *proxy, const covey_operation *batch, int count, covey_gpu_turn turn,
                                  covey_request *request)
{
    for (int i = 1; i < count; i++) {
        if (batch[i].stream != batch[i - 1].stream && batch[i].stream != batch->stream) {
            COVEY_TRY(covey_gpu_stream_follow(batch->stream, batch[i].stream, proxy->handover));
        }
    }
    turn.stream = batch->stream;
    return submit_branch(proxy, batch, count, turn, request);
}

/* ---- The mover ------------------------------------------------------------------------------------------------- */

void covey_mover_ring(covey_proxy_messages *self)
{
    atomic_fetch_add(&self->mover_bell, 1);
    covey_futex_wake(&self->mover_bell);
}

/* The blocks for a sweep, which is 0 if there is no order. With the lock held. */
static unsigned count_blocks(const covey_proxy *proxy)
{
    uint64_t blocks = 0;
    for (int i = 0; i < COVEY_FERRY_ORDERS; i++) {
        if (covey_board_load(&proxy->page->orders[i].owner) == COVEY_LETTER_MOVER) {
            const unsigned own = proxy->messages->berths[i].letter->bundle->blocks;
            blocks = blocks == 0 ? own : covey_smaller(blocks, own);
        }
    }
    return (unsigned)blocks;
}

/* Finishes a part whose bundle is over, or after a failure any. Returns false if there was none. A failed bundle stays
 * until the communicator closes, since the exchange and its stream may still use it. */
static bool finish_one(covey_proxy *proxy, bool has_failed)
{
    covey_proxy_messages *self = proxy->messages;
    pthread_mutex_lock(&self->lock);
    covey_bundle **link = &self->first;
    while (*link != NULL && ((*link)->part == NULL || !((*link)->is_over || has_failed))) {
        link = &(*link)->next;
    }
    covey_bundle *bundle = *link;
    if (bundle == NULL) {
        pthread_mutex_unlock(&self->lock);
        return false;
    }
    covey_part *part = bundle->part;
    const bool is_over = bundle->is_over;
    const bool has_begun = bundle->is_running || covey_board_load(&bundle->desk->begun) != 0;
    const uint64_t stamp_id = bundle->stamp_id;
    const uint64_t began_at = bundle->began_at;
    bundle->part = NULL;
    self->moving--;
    if (is_over) {
        covey_bundle_remove(proxy, link);
    }
    pthread_mutex_unlock(&self->lock);
    if (!is_over) {
        const covey_gpu_turn turn = {.stream = self->mover_stream};
        covey_proxy_release(proxy);
        if (has_begun) {
            (void)covey_proxy_conclude(proxy, bundle->batch, bundle->count, &turn);
        }
        covey_cuda.cuStreamSynchronize(turn.stream);
    }
    covey_gpu_stamps_tell_seen(proxy->gpu, stamp_id, began_at, !is_over);
    covey_part_finish(part, is_over ? COVEY_OK : covey_health_check(proxy->comm));
    return true;
}

static void move(void *argument)
{
    covey_proxy *proxy = argument;
    covey_proxy_messages *self = proxy->messages;
    covey_cuda_scope scope;
    const bool entered = covey_proxy_fail(proxy, covey_cuda_enter_relaxed(proxy->gpu->device, &scope)) == COVEY_OK;
    for (;;) {
        const uint32_t heard = atomic_load(&self->mover_bell);
        const bool has_failed = atomic_load(covey_health_word(proxy->comm)) != 0;
        while (finish_one(proxy, has_failed)) {
        }
        pthread_mutex_lock(&self->lock);
        const bool goes_on = self->is_mover_running = self->moving != 0;
        const unsigned blocks = goes_on && !has_failed ? count_blocks(proxy) : 0;
        pthread_mutex_unlock(&self->lock);
        if (!goes_on) {
            break;
        }
        if (blocks != 0) {
            covey_ferry_arguments arguments = {.work = COVEY_FERRY_SWEEP, .owner = COVEY_LETTER_MOVER};
            const covey_gpu_turn turn = {.stream = self->mover_stream};
            covey_proxy_fail(proxy, covey_proxy_launch(proxy, &arguments, blocks, &turn));
        }
        covey_futex_wait(&self->mover_bell, heard, COVEY_PROXY_INSPECTION);
    }
    if (entered) {
        covey_cuda_leave(&scope);
    }
}

static covey_status submit_to_mover(covey_proxy *proxy, const covey_operation *batch, int count, covey_request *request)
{
    covey_proxy_messages *self = proxy->messages;
    COVEY_TRY(self->mover_stream == NULL ? covey_gpu_stream_create(&self->mover_stream) : COVEY_OK);
    covey_bundle *bundle = NULL;
    covey_part *part = NULL;
    const covey_status made = make_bundle(proxy, batch, count, COVEY_BUNDLE_MOVED, &bundle);
    if (bundle == NULL) {
        return made;
    }
    COVEY_TRY(covey_proxy_fail(proxy, covey_request_add(request, proxy->comm, &part)));
    const covey_ferry_desk *desk = bundle->desk;
    pthread_mutex_lock(&self->lock);
    covey_status status = self->is_mover_running ? COVEY_OK : covey_worker_submit(self->mover, move, proxy);
    if (status == COVEY_OK) {
        self->is_mover_running = true;
        self->moving++;
        bundle->part = part;
        bundle->stamp_id = covey_gpu_stamps_order_batch(proxy->gpu, batch, count, false).id;
    }
    pthread_mutex_unlock(&self->lock);
    if (status != COVEY_OK) {
        status = covey_proxy_fail(proxy, status);
        covey_part_finish(part, status);
        return status;
    }
    COVEY_TRY(covey_proxy_fail(proxy, record_launch_events(batch, count, batch->stream)));
    return covey_proxy_fail(proxy, covey_proxy_write(proxy, batch->stream, &desk->begun, 1));
}

covey_status covey_proxy_messages_submit(covey_proxy *proxy, const covey_operation *batch, int count,
                                         const covey_gpu_turn *start, covey_request *request)
{
    if (count != 0 && batch->stays_on_streams && !covey_proxy_is_escorted(proxy, start)) {
        return submit_beside(proxy, batch, count, *start, request);
    }
    for (int at = 0, length = 0; at < count; at += length) {
        for (length = 1; at + length < count && batch[at + length].stream == batch[at].stream;) {
            length++;
        }
        covey_gpu_turn turn = *start;
        turn.stream = batch[at].stream;
        const covey_status status = turn.captured ? submit_branch(proxy, &batch[at], length, turn, request)
                                                  : submit_to_mover(proxy, &batch[at], length, request);
        COVEY_TRY(at == 0 ? status : covey_proxy_fail(proxy, status));
    }
    return COVEY_OK;
}

/* ---- Waiting --------------------------------------------------------------------------------------------------- */

bool covey_proxy_messages_are_idle(covey_proxy *proxy)
{
    covey_proxy_messages *self = proxy->messages;
    pthread_mutex_lock(&self->lock);
    bool is_idle = self->moving == 0;
    for (const covey_bundle *bundle = self->first; bundle != NULL && is_idle && self->pending != 0;
         bundle = bundle->next) {
        is_idle = bundle->kind == COVEY_BUNDLE_ORDERED ? covey_board_load(&bundle->desk->ended) != 0
                                                       : bundle->kind == COVEY_BUNDLE_CAPTURED || bundle->is_running ||
                                                             covey_board_load(&bundle->desk->begun) != 0;
    }
    pthread_mutex_unlock(&self->lock);
    return is_idle && covey_worker_is_idle(self->mover);
}

covey_status covey_proxy_messages_order(covey_proxy *proxy, covey_request *request, bool has_bundle, CUstream stream)
{
    atomic_store(&proxy->messages->awaited, has_bundle ? COVEY_AWAITS_LAST_BUNDLE : COVEY_AWAITS_NO_BUNDLE);
    const covey_status status = covey_request_order(request, stream);
    atomic_store(&proxy->messages->awaited, COVEY_AWAITS_NO_BUNDLE);
    return status;
}

static covey_status look(void *context, uint64_t *progress)
{
    covey_proxy *proxy = context;
    covey_proxy_release_if_failed(proxy);
    *progress = atomic_load(&proxy->messages->progress);
    return covey_proxy_messages_are_idle(proxy) ? COVEY_OK : COVEY_IN_PROGRESS;
}

covey_status covey_proxy_messages_drain(covey_proxy *proxy)
{
    covey_proxy_messages *self = proxy->messages;
    atomic_store(&self->awaited, COVEY_AWAITS_ALL_BUNDLES);
    const covey_status status = covey_gpu_drain(proxy->comm, "message", &self->longest_timeout, look, proxy);
    atomic_store(&self->awaited, COVEY_AWAITS_NO_BUNDLE);
    return status;
}
