/* The route that a batch of messages takes.
 *
 * A stream-ordered call is one launch that spins until all its messages have finished. Where peers take turns on a GPU,
 * launches that pause come first, and between two the stream waits for the rank's *bell*, which gives the GPU up. A
 * peer rings it after each step that moved. The bell only saves spinning: the last launch waits for whatever is left.
 *
 * The progress thread takes requests, and the calls that must follow one on its link. It also takes calls with a peer
 * in this context, where a waiting kernel would block that peer's thread in its next load or free.
 *
 * A group that runs several batches side by side gives each a request, and so blocks the host until its messages have
 * finished. On a lenient communicator they go through the lane instead, on a stream beside the caller's.
 */
#include "collective/gpu_messages.h"

#include <stdlib.h>

#include "base/error.h"
#include "base/os.h"
#include "collective/gpu_arena.h"
#include "collective/gpu_kernels.h"
#include "collective/gpu_meeting.h"
#include "collective/gpu_message_plan.h"
#include "collective/gpu_message_progress.h"
#include "collective/gpu_message_watch.h"
#include "collective/gpu_stamps.h"
#include "comm/health.h"
#include "comm/request.h"
#include "comm/stance.h"

#define ENTRIES_ON_STACK 32

covey_status covey_gpu_messages_open(covey_gpu *gpu)
{
    struct covey_gpu_messages *self = calloc(1, sizeof *self);
    if (self == NULL) {
        return covey_fail_memory();
    }
    pthread_mutex_init(&self->lock, NULL);
    gpu->messages = self;
    COVEY_TRY(covey_gpu_message_watch_create(&self->watch));
    COVEY_TRY(covey_gpu_progress_open(gpu));
    return covey_gpu_lane_open(gpu, &gpu->board->desks[gpu->rank].done, &self->lane);
}

void covey_gpu_messages_close(covey_gpu *gpu)
{
    struct covey_gpu_messages *self = gpu->messages;
    if (self == NULL) {
        return;
    }
    covey_gpu_progress_close(gpu);
    covey_gpu_links_close(gpu);
    covey_gpu_lane_close(&self->lane);
    for (int i = 0; i < 2; i++) {
        if (self->beside[i] != NULL) {
            covey_cuda.cuStreamDestroy(self->beside[i]);
        }
    }
    pthread_mutex_destroy(&self->lock);
    free(self->watch);
    free(self);
    gpu->messages = NULL;
}

static covey_gpu_link *link_in(const covey_gpu *gpu, const covey_gpu_message_plan *plan, unsigned index)
{
    return &gpu->messages->links[plan->links[index].is_receive * COVEY_GPU_MAX_RANKS + plan->links[index].peer];
}

/* A link's first stream-ordered message waits on the host until the peer has a GPU to send to. */
static covey_status connect_link(covey_gpu *gpu, const covey_operation *message)
{
    const int link = covey_gpu_link_of(message);
    covey_status status = covey_gpu_link_connect(gpu, link);
    if (status != COVEY_IN_PROGRESS) {
        return status;
    }
    covey_stance_count_blocked(gpu->comm, 1);
    for (const uint64_t start = covey_now(); status == COVEY_IN_PROGRESS;) {
        status = covey_health_poll(gpu->comm);
        status = status != COVEY_OK ? status : covey_gpu_message_await_peer(gpu, message, covey_now() - start);
        if (status == COVEY_IN_PROGRESS) {
            covey_gpu_pause(start);
            status = covey_gpu_link_connect(gpu, link);
        }
    }
    covey_stance_count_blocked(gpu->comm, -1);
    return status;
}

static covey_status pause_between_launches(covey_gpu *gpu, covey_gpu_message_plan *plan, const covey_gpu_turn *turn)
{
    const CUdeviceptr bell = covey_gpu_on_device(gpu, &gpu->board->desks[gpu->rank].bell);
    plan->arguments.bell = bell;
    plan->arguments.flags |= COVEY_MESSAGES_PAUSE;
    for (unsigned exchange = 0; exchange < plan->exchanges; exchange++) {
        /* Before the launch, so that it sees every step whose ring this erases. */
        COVEY_TRY(COVEY_CUDA(cuStreamWriteValue32, turn->stream, bell, 0, 0));
        COVEY_TRY(covey_gpu_message_plan_launch(gpu, plan, 0, turn, NULL));
        COVEY_TRY(COVEY_CUDA(cuStreamWaitValue32, turn->stream, bell, 1, CU_STREAM_WAIT_VALUE_EQ));
        plan->arguments.flags |= COVEY_MESSAGES_RESUME;
    }
    plan->arguments.bell = 0;
    plan->arguments.flags &= ~(unsigned)COVEY_MESSAGES_PAUSE;
    return COVEY_OK;
}

static covey_status launch_last(covey_gpu *gpu, const covey_operation *messages, covey_gpu_message_plan *plan,
                                int sharers, const covey_gpu_turn *turn)
{
    plan->arguments.flags |= plan->is_quick ? COVEY_MESSAGES_QUICK | COVEY_MESSAGES_RESUME : 0;
    plan->arguments.stamp.is_last = true;
    plan->arguments.done = turn->captured ? 0 : gpu->messages->lane.done_on_device;
    COVEY_TRY(covey_gpu_message_plan_launch(gpu, plan, sharers, turn, messages->launch_event));
    for (unsigned i = 1; i < plan->arguments.message_count; i++) {
        if (messages[i].launch_event != NULL && messages[i].launch_event != messages->launch_event) {
            COVEY_TRY(COVEY_CUDA(cuEventRecord, messages[i].launch_event, turn->stream));
        }
    }
    return COVEY_OK;
}

/* Within a capture, requests run beside the lane, so each link keeps its own order. */
static covey_status follow_captured_links(const covey_gpu *gpu, const covey_gpu_message_plan *plan,
                                          const covey_gpu_turn *turn)
{
    for (unsigned i = 0; turn->captured && atomic_load(&gpu->messages->has_forked) && i < plan->arguments.link_count;
         i++) {
        const covey_gpu_link *link = link_in(gpu, plan, i);
        if (link->capture == turn->capture_id + 1) {
            COVEY_TRY(COVEY_CUDA(cuStreamWaitEvent, turn->stream, link->captured, 0));
        }
    }
    return COVEY_OK;
}

static covey_status mark_links(const covey_gpu *gpu, const covey_gpu_message_plan *plan, const covey_gpu_turn *turn)
{
    for (unsigned i = 0; i < plan->arguments.link_count; i++) {
        covey_gpu_link *link = link_in(gpu, plan, i);
        if (!turn->captured) {
            atomic_store_explicit(&link->ticket, turn->ticket, memory_order_release);
            continue;
        }
        if (link->captured == NULL) {
            COVEY_TRY(COVEY_CUDA(cuEventCreate, &link->captured, CU_EVENT_DISABLE_TIMING));
        }
        COVEY_TRY(COVEY_CUDA(cuEventRecord, link->captured, turn->stream));
        link->capture = turn->capture_id + 1;
        atomic_store(&link->is_in_graphs, true);
    }
    return COVEY_OK;
}

static covey_status queue_in_lane(covey_gpu *gpu, const covey_operation *messages, covey_gpu_message_plan *plan,
                                  covey_gpu_turn *turn)
{
    covey_gpu_lane *lane = &gpu->messages->lane;
    COVEY_TRY(covey_gpu_lane_enter(lane, turn, plan->timeout));
    plan->arguments.ticket = turn->ticket;
    COVEY_TRY(follow_captured_links(gpu, plan, turn));
    COVEY_TRY(covey_gpu_message_plan_post(gpu, plan, turn));
    COVEY_TRY(pause_between_launches(gpu, plan, turn));
    COVEY_TRY(launch_last(gpu, messages, plan, covey_gpu_message_sharers(gpu), turn));
    COVEY_TRY(covey_gpu_lane_leave(lane, turn));
    return mark_links(gpu, plan, turn);
}

static covey_status branch_off(const covey_operation *messages, unsigned count, CUstream *branch, covey_gpu_turn *turn,
                               CUevent event)
{
    if (*branch == NULL) {
        COVEY_TRY(covey_gpu_stream_create(branch));
    }
    turn->stream = *branch;
    for (unsigned i = 0; i < count; i++) {
        if (i == 0 || messages[i].stream != messages[i - 1].stream) {
            COVEY_TRY(covey_gpu_stream_follow(turn->stream, messages[i].stream, event));
        }
    }
    return COVEY_OK;
}

static covey_status queue_beside(covey_gpu *gpu, const covey_operation *messages, covey_gpu_message_plan *plan,
                                 covey_gpu_turn *turn, CUevent event)
{
    COVEY_TRY(branch_off(messages, plan->arguments.message_count, &gpu->messages->beside[turn->captured], turn, event));
    COVEY_TRY(queue_in_lane(gpu, messages, plan, turn));
    return COVEY_CUDA(cuEventRecord, event, turn->stream);
}

/* One of these may wait on every link at once, so all those must fit the GPU together, and they cannot pause. */
static covey_status queue_fork(covey_gpu *gpu, const covey_operation *messages, covey_gpu_message_plan *plan,
                               covey_gpu_turn *turn, CUevent event)
{
    covey_gpu_link *link = &gpu->messages->links[covey_gpu_link_of(messages)];
    COVEY_TRY(branch_off(messages, plan->arguments.message_count, &link->side, turn, event));
    atomic_store(&gpu->messages->has_forked, true);
    covey_gpu_message_plan_ring_own_bell(gpu, plan);
    COVEY_TRY(follow_captured_links(gpu, plan, turn));
    COVEY_TRY(covey_gpu_message_plan_post(gpu, plan, turn));
    COVEY_TRY(launch_last(gpu, messages, plan, 2 * gpu->size * covey_gpu_message_sharers(gpu), turn));
    COVEY_TRY(mark_links(gpu, plan, turn));
    return COVEY_CUDA(cuEventRecord, event, turn->stream);
}

static covey_status fork_request(covey_gpu *gpu, const covey_operation *messages, covey_gpu_message_plan *plan,
                                 covey_gpu_turn *turn, covey_request *request)
{
    CUevent event = NULL;
    covey_part *part = NULL;
    COVEY_TRY(COVEY_CUDA(cuEventCreate, &event, CU_EVENT_DISABLE_TIMING));
    covey_status status = messages->stays_on_streams ? queue_beside(gpu, messages, plan, turn, event)
                                                     : queue_fork(gpu, messages, plan, turn, event);
    status = status != COVEY_OK ? status : covey_request_add(request, gpu->comm, &part);
    if (status != COVEY_OK) {
        covey_cuda.cuEventDestroy(event);
        return status;
    }
    covey_part_launched(part, COVEY_OK, gpu->device, event, turn->captured);
    return COVEY_OK;
}

/* Each message's own size decides its protocol, whatever it is launched with. */
static void name_algorithm(const covey_gpu *gpu, const covey_operation *messages, int count, const char *algorithm,
                           bool is_captured)
{
    covey_comm_set_algorithm(gpu->comm, algorithm);
    for (int i = 0; covey_remark_of(messages) != NULL && i < count; i++) {
        const bool is_small =
            covey_gpu_message_bytes(&messages[i]) <= covey_gpu_link_small_bytes(gpu, messages[i].root);
        covey_remark_choice(&messages[i], 1, algorithm, is_small ? "line16" : "bulk", is_captured);
    }
}

static covey_status queue(covey_gpu *gpu, const covey_operation *messages, int count, covey_gpu_turn *turn,
                          covey_request *request)
{
    covey_gpu_entry few[ENTRIES_ON_STACK];
    covey_gpu_entry *entries = count <= ENTRIES_ON_STACK ? few : malloc((size_t)count * sizeof *entries);
    if (entries == NULL) {
        return covey_fail_memory();
    }
    for (int i = 0; i < count; i++) {
        entries[i] = (covey_gpu_entry){.operation = &messages[i], .is_fresh = true};
    }
    covey_gpu_message_plan plan;
    covey_gpu_scratch *scratch = &gpu->messages->links[covey_gpu_link_of(messages)].scratch;
    covey_status status = covey_gpu_message_plan_make(gpu, entries, count, scratch, &plan);
    if (status == COVEY_OK) {
        name_algorithm(gpu, messages, count, plan.algorithm, turn->captured);
        if (covey_remark_of(messages) != NULL) {
            plan.arguments.stamp = covey_gpu_stamps_order_batch(gpu, messages, count, turn->captured);
            plan.arguments.stamp.is_last = false;
        }
        covey_gpu_kernels_hold(gpu);
        status = request != NULL ? fork_request(gpu, messages, &plan, turn, request)
                                 : queue_in_lane(gpu, messages, &plan, turn);
        covey_gpu_kernels_unhold(gpu);
    }
    covey_gpu_message_plan_release(&plan);
    if (entries != few) {
        free(entries);
    }
    return status;
}

static covey_status submit(covey_gpu *gpu, const covey_operation *messages, int count, bool is_blocking,
                           covey_request *request)
{
    name_algorithm(gpu, messages, count, "gpu_message_thread", false);
    return covey_gpu_fail(gpu, covey_gpu_progress_submit(gpu, messages, count, is_blocking, request));
}

static covey_status submit_and_wait(covey_gpu *gpu, const covey_operation *messages, int count)
{
    covey_request *request = NULL;
    COVEY_TRY(covey_request_create(&request));
    atomic_store(&gpu->messages->is_blocked, true);
    covey_status status = submit(gpu, messages, count, true, request);
    status = status != COVEY_OK ? status : covey_request_wait_launched(request);
    atomic_store(&gpu->messages->is_blocked, false);
    covey_request_free(request);
    return status;
}

static bool needs_thread(const covey_gpu *gpu, const covey_operation *message)
{
    return atomic_load(&gpu->messages->links[covey_gpu_link_of(message)].pending) != 0 ||
           (message->root != gpu->rank && covey_gpu_share_context(gpu, gpu->rank, message->root));
}

/* It must not wait for a peer's GPU here, since this thread may have yet to drive that peer. */
static bool can_stay_on_streams(const covey_gpu *gpu, const covey_operation *messages, int count)
{
    bool can = messages->stays_on_streams;
    for (int i = 0; i < count && can; i++) {
        can = covey_gpu_has_attached(gpu, messages[i].root) && !needs_thread(gpu, &messages[i]);
    }
    return can;
}

covey_status covey_gpu_messages_run(covey_gpu *gpu, const covey_operation *messages, int count, covey_request *request)
{
    covey_gpu_turn turn;
    COVEY_TRY(covey_gpu_turn_begin(messages->stream, &turn));
    covey_gpu_message_count(gpu, messages, count);
    if (request != NULL && !turn.captured && !can_stay_on_streams(gpu, messages, count)) {
        return submit(gpu, messages, count, false, request);
    }
    covey_status status = COVEY_OK;
    bool uses_thread = false;
    for (int i = 0; i < count && status == COVEY_OK; i++) {
        status = connect_link(gpu, &messages[i]);
        uses_thread |= status == COVEY_OK && !turn.captured && needs_thread(gpu, &messages[i]);
    }
    if (status == COVEY_OK) {
        return uses_thread ? submit_and_wait(gpu, messages, count)
                           : covey_gpu_fail(gpu, queue(gpu, messages, count, &turn, request));
    }
    for (int i = 0; i < count; i++) {
        turn.stream = messages[i].stream;
        covey_gpu_message_abandon(gpu, &messages[i], &turn);
    }
    return covey_gpu_fail(gpu, status);
}

covey_status covey_gpu_messages_drain(covey_gpu *gpu)
{
    struct covey_gpu_messages *self = gpu->messages;
    atomic_store(&self->is_blocked, true);
    const covey_status pending = covey_gpu_progress_drain(gpu);
    const covey_error error = pending != COVEY_OK ? *covey_error_current() : (covey_error){0};
    const covey_status queued = covey_gpu_lane_drain(gpu, &self->lane);
    atomic_store(&self->is_blocked, false);
    return pending != COVEY_OK ? covey_error_restore(&error) : queued;
}

/* A failure ends every wait, and leaves the notes as they are. */
static bool has_noted_wait(const covey_gpu *gpu)
{
    const struct covey_gpu_messages *self = gpu->messages;
    const covey_message_note *notes = covey_board_load(&gpu->board->failed) == 0 ? atomic_load(&self->notes) : NULL;
    for (int peer = 0; notes != NULL && peer < gpu->size; peer++) {
        if ((covey_board_load(&notes[peer].waiting) | covey_board_load(&notes[COVEY_GPU_MAX_RANKS + peer].waiting)) !=
            0) {
            return true;
        }
    }
    return false;
}

bool covey_gpu_messages_are_quiet(const covey_gpu *gpu)
{
    if (!covey_gpu_lane_is_idle(&gpu->messages->lane)) {
        (void)covey_gpu_lane_refresh(gpu, &gpu->messages->lane); /* for the next look */
        return false;
    }
    return !has_noted_wait(gpu);
}

bool covey_gpu_messages_are_unfinished(const covey_gpu *gpu)
{
    return has_noted_wait(gpu) || !covey_gpu_progress_is_idle(gpu);
}

bool covey_gpu_messages_are_idle(const covey_gpu *gpu)
{
    return covey_gpu_lane_is_idle(&gpu->messages->lane) && !covey_gpu_messages_are_unfinished(gpu);
}

void covey_gpu_messages_release(const covey_gpu *gpu)
{
    /* Everyone's, since a dead or stopped rank cannot release its own stream, which may share a GPU with ours. */
    for (int rank = 0; rank < gpu->size; rank++) {
        covey_board_store(&gpu->board->desks[rank].bell, 1);
    }
}
