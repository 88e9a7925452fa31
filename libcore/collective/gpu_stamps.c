/* The profilers' thread copies new stamps out of each rank's rings, with copies that wait for no kernel. */
#include "collective/gpu_stamps.h"

#include <stdlib.h>
#include <string.h>

#include "base/log.h"
#include "base/profilers.h"
#include "collective/cost.h"
#include "collective/gpu_arena.h"
#include "collective/gpu_clock.h"
#include "collective/gpu_holdings.h"
#include "collective/gpu_kernels.h"
#include "comm/call.h"
#include "comm/cluster.h"
#include "comm/portrait.h"
#include "cuda/allocation.h"
#include "kernels/messages_arguments.h"
#include "kernels/one_sided_arguments.h"

#define STAMPS_AT_ONCE (COVEY_CUDA_BOUNCE_BYTES / sizeof(covey_stamp))
#define MOST_UNFINISHED 64
#define SAMPLES 3
#define SAMPLE_INTERVAL (200 * COVEY_MILLISECOND)
#define SAMPLE_PATIENCE (5 * COVEY_MILLISECOND)

enum { NUMBERED, COUNTED, RINGS };

/* One for each GPU, for good. */
typedef struct timepiece {
    struct timepiece *next;
    uint64_t gpu;
    uint64_t sampled_at;
    covey_gpu_clock clock;
} timepiece;

typedef struct reader {
    struct reader *next;
    covey_gpu *gpu;
    timepiece *time;
    covey_stamp *rings; /* on the GPU. Kernels in flight may have the address, so they stay until the close. */
    bool is_armed, is_broken;
    uint64_t cursors[RINGS];
    uint64_t counted[RINGS]; /* by the look before; a stamp that is still missing below this will never come */
    uint64_t looked_at;
    uint64_t lost;
    CUstream stream; /* for samples */
    /* Calls of which some stamps have come. `count` has how many of the last launch's, and an id of 0 is a free place.
     */
    covey_stamp unfinished[MOST_UNFINISHED];
} reader;

/* It is held while profilers are told, so that a close finds all of its times delivered. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static reader *readers;
static timepiece *timepieces;
static bool has_exited;

static CUdeviceptr post_of(const covey_gpu *gpu)
{
    return covey_gpu_device_comm(gpu) + offsetof(covey_device_comm, view.stamps);
}

/* ---- For launches ---------------------------------------------------------------------------------------------- */

uint64_t covey_gpu_stamps_expect(covey_remark *remark, uint64_t launch, bool is_captured)
{
    if (remark == NULL) {
        return 0;
    }
    const bool is_timed = covey_profilers_want(COVEY_EVENT_GPU_TIMES);
    remark->flags |= (is_timed ? COVEY_PROFILER_TIMED : 0) | (is_captured ? COVEY_PROFILER_CAPTURED : 0);
    remark->launch = is_timed ? launch : 0;
    return is_timed || is_captured ? launch : 0; /* a graph may be replayed for a later profiler */
}

covey_stamp_order covey_gpu_stamps_order(const covey_gpu *gpu, covey_remark *remark, bool is_captured)
{
    const uint64_t id = remark != NULL ? covey_gpu_stamps_expect(remark, remark->id, is_captured) : 0;
    return id != 0 ? (covey_stamp_order){post_of(gpu), id, true, is_captured} : (covey_stamp_order){0};
}

covey_stamp_order covey_gpu_stamps_order_batch(const covey_gpu *gpu, const covey_operation *batch, int count,
                                               bool is_captured)
{
    covey_remark *first = covey_remark_of(batch);
    for (int index = 1; first != NULL && index < count; index++) {
        covey_gpu_stamps_expect(batch[index].remark, first->id, is_captured);
    }
    return covey_gpu_stamps_order(gpu, first, is_captured);
}

/* A launch that does nothing but stamp, of whichever kernel the context has. */
static covey_status launch_idle(covey_gpu *gpu, covey_stamp_order order, const covey_gpu_turn *turn)
{
    if (covey_gpu_kernel_is_loaded(gpu, COVEY_KERNEL_MESSAGES)) {
        covey_messages_arguments arguments = {.flags = COVEY_MESSAGES_POST, .stamp = order};
        return covey_gpu_launch(gpu, covey_gpu_kernel_get(gpu, COVEY_KERNEL_MESSAGES), 1, turn, &arguments, NULL);
    }
    if (!covey_gpu_kernel_is_loaded(gpu, COVEY_KERNEL_ONE_SIDED)) {
        return COVEY_IN_PROGRESS;
    }
    covey_one_sided_arguments arguments = {.work = COVEY_WORK_NONE, .stamp = order};
    const CUlaunchConfig config = {1, 1, 1, 1, 1, 1, 0, turn->stream, NULL, 0};
    void *parameters[] = {&arguments};
    return COVEY_CUDA(cuLaunchKernelEx, &config, covey_gpu_kernel_get(gpu, COVEY_KERNEL_ONE_SIDED), parameters, NULL);
}

covey_status covey_gpu_stamps_begin(covey_gpu *gpu, covey_stamp_order order, const covey_gpu_turn *turn)
{
    order.is_last = false;
    return order.post != 0 ? launch_idle(gpu, order, turn) : COVEY_OK;
}

void covey_gpu_stamps_tell_seen(const covey_gpu *gpu, uint64_t id, uint64_t begin, bool has_failed)
{
    const covey_profiler_comm *portrait = id != 0 ? covey_portrait_of(gpu->comm) : NULL;
    if (portrait == NULL) {
        return;
    }
    const uint64_t now = covey_now();
    covey_profiler_event event = {.kind = COVEY_EVENT_GPU_TIMES,
                                  .status = has_failed ? COVEY_ERROR_ABORTED : COVEY_OK,
                                  .time = now,
                                  .id = id,
                                  .comm = portrait,
                                  .gpu_begin = begin != 0 ? begin : now,
                                  .flags = COVEY_PROFILER_GPU};
    covey_profilers_tell(COVEY_EVERYONE, &event);
}

/* ---- The clock ------------------------------------------------------------------------------------------------- */

/* COVEY_IN_PROGRESS if the GPU is too busy, which leaves the kernel to run later. */
static covey_status take_sample(reader *self)
{
    covey_gpu *gpu = self->gpu;
    COVEY_TRY(self->stream == NULL ? covey_gpu_stream_create(&self->stream) : COVEY_OK);
    if (covey_cuda.cuStreamQuery(self->stream) != CUDA_SUCCESS) {
        return COVEY_IN_PROGRESS;
    }
    const uint64_t before = covey_now();
    COVEY_TRY(launch_idle(gpu, (covey_stamp_order){.post = post_of(gpu)}, &(covey_gpu_turn){.stream = self->stream}));
    CUresult result = CUDA_SUCCESS;
    while ((result = covey_cuda.cuStreamQuery(self->stream)) == CUDA_ERROR_NOT_READY) {
        if (covey_now() - before > SAMPLE_PATIENCE) {
            return COVEY_IN_PROGRESS;
        }
        covey_gpu_pause(before);
    }
    const uint64_t after = covey_now();
    covey_stamp_post post;
    COVEY_TRY(covey_cuda_check("cuStreamQuery", result));
    COVEY_TRY(covey_cuda_read(gpu->device, &post, covey_cuda_pointer(post_of(gpu)), sizeof post));
    covey_gpu_clock_add(&self->time->clock, before, post.clock, after);
    return COVEY_OK;
}

static void sample_clock(reader *self)
{
    covey_cuda_scope scope;
    if (covey_now() - self->time->sampled_at < SAMPLE_INTERVAL ||
        covey_cuda_enter_relaxed(self->gpu->device, &scope) != COVEY_OK) {
        return;
    }
    for (int taken = 0; taken < SAMPLES && take_sample(self) == COVEY_OK;) {
        taken++;
    }
    covey_cuda_leave(&scope);
    self->time->sampled_at = covey_now();
}

/* ---- Reading --------------------------------------------------------------------------------------------------- */

/* For a replay whose capture no profiler saw. */
static covey_profiler_call describe_replay(const covey_gpu *gpu, const covey_stamp *stamp)
{
    const covey_word words[] = {stamp->count, 0, stamp->details};
    covey_signature signature;
    memcpy(&signature, words, sizeof signature);
    const covey_verb verb = (covey_verb)signature.verb;
    const bool has_data = COVEY_VERB_HAS_DATA(verb);
    const bool is_uneven = signature.flags & COVEY_SIGNATURE_UNEVEN;
    const uint64_t pieces = covey_verb_has_pieces(verb) && !is_uneven ? (uint64_t)gpu->size : 1;
    const bool is_custom = signature.op == COVEY_SIGNATURE_CUSTOM_OP;
    return (covey_profiler_call){
        .size = sizeof(covey_profiler_call),
        .name = covey_verb_name(verb),
        .tag = "",
        .op = !covey_verb_reduces(verb) ? ""
              : is_custom               ? "custom"
                                        : covey_op_name((covey_op)signature.op),
        .count = has_data && !is_uneven ? signature.count : 0,
        .bytes = verb < COVEY_VERB_BARRIER ? signature.count * pieces * covey_type_size((covey_type)signature.type) : 0,
        .type = has_data ? signature.type : COVEY_TYPE_NONE,
        .peer = covey_verb_has_root(verb) ? signature.root : -1,
        .flags = COVEY_PROFILER_GPU | COVEY_PROFILER_CAPTURED | COVEY_PROFILER_TIMED,
        .algorithm = "",
        .protocol = "",
        .device = gpu->device->ordinal};
}

static void tell(reader *self, const covey_stamp *stamp, uint64_t sequence)
{
    const covey_gpu *gpu = self->gpu;
    const covey_gpu_clock *clock = &self->time->clock;
    const bool is_replay = stamp->flags & COVEY_STAMP_REPLAY;
    const bool is_local = covey_cluster_around(gpu->comm) != NULL;
    const covey_profiler_comm *portrait = covey_portrait_of(gpu->comm);
    /* The others are stages of calls across hosts, or were queued before anyone listened. */
    if (portrait == NULL || (stamp->id == 0 && (!is_replay || is_local))) {
        return;
    }
    covey_profiler_call replayed;
    if (stamp->id == 0) {
        replayed = describe_replay(gpu, stamp);
    }
    const uint64_t begin = covey_gpu_clock_to_host(clock, stamp->begin);
    covey_profiler_event event = {.kind = COVEY_EVENT_GPU_TIMES,
                                  .status = stamp->flags & COVEY_STAMP_FAILED ? COVEY_ERROR_ABORTED : COVEY_OK,
                                  .time = begin + (stamp->end > stamp->begin ? stamp->end - stamp->begin : 0),
                                  .id = stamp->id,
                                  .comm = portrait,
                                  .call = stamp->id == 0 ? &replayed : NULL,
                                  .gpu_begin = begin,
                                  .gpu_error = covey_gpu_clock_error(clock, stamp->begin),
                                  .gpu_sequence = is_local ? 0 : sequence,
                                  .gpu_lost = self->lost,
                                  .flags = COVEY_PROFILER_GPU | (is_replay ? COVEY_PROFILER_REPLAY : 0)};
    self->lost = 0;
    covey_profilers_tell(COVEY_EVERYONE, &event);
}

/* The call's place; or else a free one; or else that of the call which began first, whose end may never come. */
static covey_stamp *find_unfinished(reader *self, uint64_t id)
{
    covey_stamp *other = self->unfinished;
    for (covey_stamp *each = self->unfinished; each < self->unfinished + MOST_UNFINISHED; each++) {
        if (each->id == id) {
            return each;
        }
        other = each->begin < other->begin ? each : other;
    }
    return other;
}

static void gather(reader *self, const covey_stamp *stamp)
{
    const uint64_t parts = stamp->flags >> COVEY_STAMP_PARTS_SHIFT;
    covey_stamp *call = find_unfinished(self, stamp->id);
    if (call->id != stamp->id) {
        *call = (covey_stamp){.id = stamp->id, .begin = stamp->begin};
    }
    call->begin = covey_smaller(call->begin, stamp->begin);
    call->end = covey_larger(call->end, stamp->end);
    call->flags |= stamp->flags;
    if (parts != 0 && ++call->count >= parts) {
        tell(self, call, 0);
        *call = (covey_stamp){0};
    }
}

static void note_loss(reader *self, uint64_t count)
{
    self->lost += count;
    memset(self->unfinished, 0, sizeof self->unfinished);
}

/* Returns false if the stamp may yet come. */
static bool take(reader *self, int ring, const covey_stamp *stamp, uint64_t count)
{
    const uint64_t number = self->cursors[ring];
    if (stamp->opening_key == number + 1 && stamp->closing_key == number + 1) {
        if (self->time->clock.best.error == 0) {
            covey_gpu_clock_add(&self->time->clock, self->looked_at, stamp->end, covey_now());
        }
        if (ring == NUMBERED) {
            tell(self, stamp, number + 1 - covey_comm_settings(self->gpu->comm)->first_sequence);
        } else {
            gather(self, stamp);
        }
        return true;
    }
    if (stamp->opening_key == number + 1 + COVEY_STAMP_SLOTS) {
        note_loss(self, 1);
        return true;
    }
    /* Its kernel may have begun before the rings were there. Numbered calls run one after the other. */
    return (int64_t)(self->counted[ring] - number) > 0 || (ring == NUMBERED && number + 1 != count);
}

static covey_status read_ring(reader *self, int ring, uint64_t count, covey_stamp *stamps)
{
    uint64_t *cursor = &self->cursors[ring];
    if (count - *cursor > COVEY_STAMP_SLOTS) {
        note_loss(self, count - *cursor - COVEY_STAMP_SLOTS);
        *cursor = count - COVEY_STAMP_SLOTS;
    }
    while (*cursor != count) {
        const uint64_t slot = *cursor % COVEY_STAMP_SLOTS;
        const size_t length = covey_smaller(covey_smaller(count - *cursor, COVEY_STAMP_SLOTS - slot), STAMPS_AT_ONCE);
        COVEY_TRY(covey_cuda_read(self->gpu->device, stamps, self->rings + (size_t)ring * COVEY_STAMP_SLOTS + slot,
                                  length * sizeof *stamps));
        for (size_t index = 0; index < length; index++, ++*cursor) {
            if (!take(self, ring, &stamps[index], count)) {
                return COVEY_OK;
            }
        }
    }
    return COVEY_OK;
}

static covey_status read_counts(const covey_gpu *gpu, uint64_t counts[RINGS])
{
    covey_device_view view;
    const CUdeviceptr address = covey_gpu_device_comm(gpu) + offsetof(covey_device_comm, view);
    COVEY_TRY(
        covey_cuda_read(gpu->device, &view, covey_cuda_pointer(address), offsetof(covey_device_view, half_lines)));
    counts[NUMBERED] = view.sequence;
    counts[COUNTED] = view.stamps.count;
    return COVEY_OK;
}

static covey_status read_rings(reader *self)
{
    static covey_stamp stamps[STAMPS_AT_ONCE]; /* the lock guards it */
    const uint64_t now = covey_now();
    uint64_t counts[RINGS];
    COVEY_TRY(read_counts(self->gpu, counts));
    if (memcmp(counts, self->cursors, sizeof counts) != 0) {
        sample_clock(self);
    }
    for (int ring = 0; ring < RINGS; ring++) {
        COVEY_TRY(read_ring(self, ring, counts[ring], stamps));
        self->counted[ring] = counts[ring];
    }
    self->looked_at = now;
    return COVEY_OK;
}

/* ---- Arming ---------------------------------------------------------------------------------------------------- */

static covey_status post_rings(reader *self, const covey_stamp *rings)
{
    const covey_word address = (uintptr_t)rings;
    self->is_armed = rings != NULL;
    return covey_cuda_write(self->gpu->device,
                            covey_cuda_pointer(post_of(self->gpu) + offsetof(covey_stamp_post, rings)), &address,
                            sizeof address);
}

static void poll_readers(void);

static void stop_at_exit(void)
{
    poll_readers();
    pthread_mutex_lock(&lock);
    has_exited = true;
    pthread_mutex_unlock(&lock);
}

static covey_status arm(reader *self)
{
    /* Only now, so that it runs before the driver's own handler. */
    static bool watches_exit;
    watches_exit = watches_exit || atexit(stop_at_exit) == 0;
    if (self->rings == NULL) {
        void *rings = NULL;
        COVEY_TRY(covey_gpu_allocate(self->gpu, sizeof(covey_stamp) * RINGS * COVEY_STAMP_SLOTS, 0, &rings));
        self->rings = rings;
    }
    self->looked_at = covey_now();
    COVEY_TRY(read_counts(self->gpu, self->cursors));
    memcpy(self->counted, self->cursors, sizeof self->counted);
    memset(self->unfinished, 0, sizeof self->unfinished);
    return post_rings(self, self->rings);
}

/* With the lock held. It arms or disarms as the profilers want, and delivers what there is. */
static void serve(reader *self, bool reads)
{
    const bool is_wanted = covey_profilers_want(COVEY_EVENT_GPU_TIMES);
    self->is_broken &= is_wanted;
    if (has_exited || self->is_broken || (is_wanted == self->is_armed && !(is_wanted && reads))) {
        return;
    }
    const covey_error earlier = *covey_error_current();
    const covey_status status = !is_wanted ? post_rings(self, NULL) : self->is_armed ? read_rings(self) : arm(self);
    if (status != COVEY_OK && is_wanted) {
        covey_log(COVEY_LOG_WARN, "traces and profilers get no times from GPU %d: %s", self->gpu->device->ordinal,
                  covey_error_message());
        self->is_broken = true;
    }
    covey_error_restore(&earlier);
}

static void serve_all(bool reads)
{
    pthread_mutex_lock(&lock);
    for (reader *each = readers; each != NULL; each = each->next) {
        serve(each, reads);
    }
    pthread_mutex_unlock(&lock);
}

static void poll_readers(void)
{
    serve_all(true);
}

static void follow_mask(void)
{
    serve_all(false);
}

static void forget(void)
{
    pthread_mutex_init(&lock, NULL);
    readers = NULL;
}

/* With the lock held. NULL if memory ran out. */
static timepiece *find_timepiece(uint64_t gpu)
{
    timepiece *found = timepieces;
    while (found != NULL && found->gpu != gpu) {
        found = found->next;
    }
    if (found == NULL && (found = malloc(sizeof *found)) != NULL) {
        *found = (timepiece){.next = timepieces, .gpu = gpu};
        timepieces = found;
    }
    return found;
}

void covey_gpu_stamps_open(covey_gpu *gpu)
{
    static covey_event_source source = {.follow_mask = follow_mask, .poll = poll_readers, .forget = forget};
    covey_profilers_add_source(&source);
    pthread_mutex_lock(&lock);
    timepiece *time = find_timepiece(gpu->device->identity.gpu);
    reader *made = time != NULL ? malloc(sizeof *made) : NULL;
    if (made != NULL) {
        *made = (reader){.next = readers, .gpu = gpu, .time = time};
        readers = made;
        serve(made, false);
    }
    pthread_mutex_unlock(&lock);
}

void covey_gpu_stamps_close(covey_gpu *gpu)
{
    pthread_mutex_lock(&lock);
    reader **link = &readers;
    while (*link != NULL && (*link)->gpu != gpu) {
        link = &(*link)->next;
    }
    reader *self = *link;
    if (self != NULL) {
        if (self->is_armed) {
            serve(self, true);
            const covey_error earlier = *covey_error_current();
            (void)post_rings(self, NULL);
            covey_error_restore(&earlier);
        }
        *link = self->next;
    }
    pthread_mutex_unlock(&lock);
    if (self == NULL) {
        return;
    }
    if (self->stream != NULL) {
        covey_cuda.cuStreamSynchronize(self->stream);
        covey_cuda.cuStreamDestroy(self->stream);
    }
    covey_gpu_free(gpu, self->rings);
    free(self);
}
