#include "collective/gpu_marks.h"

#include <stdlib.h>

#include "base/error.h"
#include "base/os.h"
#include "collective/gpu_meeting.h"
#include "comm/health.h"

#define FEW_MARKS 8 /* a new stream gets a new event until there are this many, and then looks for a passed one */
/* Nothing shows how many launches have ended since the last wait, so only this many add up their timeouts. */
#define MOST_TIMEOUTS 10

typedef struct mark {
    unsigned long long stream_id;
    CUevent event;
    bool pending;
    uint64_t allowance; /* how long the pending launches may take */
} mark;

struct covey_gpu_marks {
    pthread_mutex_t lock; /* other threads take it only to look for a quiet moment */
    mark *marks;
    int count;
};

covey_status covey_gpu_marks_open(covey_gpu *gpu)
{
    gpu->marks = calloc(1, sizeof *gpu->marks);
    if (gpu->marks == NULL) {
        return covey_fail_memory();
    }
    pthread_mutex_init(&gpu->marks->lock, NULL);
    return COVEY_OK;
}

void covey_gpu_marks_close(covey_gpu *gpu)
{
    struct covey_gpu_marks *all = gpu->marks;
    if (all == NULL) {
        return;
    }
    for (int i = 0; i < all->count; i++) {
        covey_cuda.cuEventDestroy(all->marks[i].event);
    }
    pthread_mutex_destroy(&all->lock);
    free(all->marks);
    free(all);
    gpu->marks = NULL;
}

/* With the lock held. It fails if a fault has stopped the context. */
static covey_status refresh(const covey_gpu *gpu)
{
    covey_cuda_scope scope;
    COVEY_TRY(covey_cuda_enter_relaxed(gpu->device, &scope));
    CUresult fault = CUDA_SUCCESS;
    for (int i = 0; i < gpu->marks->count; i++) {
        mark *each = &gpu->marks->marks[i];
        const CUresult result = each->pending ? covey_cuda.cuEventQuery(each->event) : CUDA_SUCCESS;
        if (result != CUDA_ERROR_NOT_READY) {
            each->pending = false;
            each->allowance = 0;
            fault = result != CUDA_SUCCESS ? result : fault;
        }
    }
    covey_cuda_leave(&scope);
    return covey_cuda_check("a kernel in this context", fault);
}

/* With the lock held. */
static covey_status find_place(const covey_gpu *gpu, unsigned long long stream_id, int *place)
{
    struct covey_gpu_marks *all = gpu->marks;
    for (*place = 0; *place < all->count; ++*place) {
        if (all->marks[*place].stream_id == stream_id) {
            return COVEY_OK;
        }
    }
    if (all->count >= FEW_MARKS) {
        COVEY_TRY(refresh(gpu));
    }
    for (*place = 0; *place < all->count; ++*place) {
        if (!all->marks[*place].pending) {
            return COVEY_OK;
        }
    }
    mark *grown = realloc(all->marks, ((size_t)all->count + 1) * sizeof *grown);
    if (grown == NULL) {
        return covey_fail_memory();
    }
    all->marks = grown;
    grown[*place] = (mark){0};
    COVEY_TRY(COVEY_CUDA(cuEventCreate, &grown[*place].event, CU_EVENT_DISABLE_TIMING));
    all->count++;
    return COVEY_OK;
}

static uint64_t add_durations(uint64_t a, uint64_t b)
{
    return a > COVEY_NEVER - b ? COVEY_NEVER : a + b;
}

covey_status covey_gpu_marks_set(const covey_gpu *gpu, CUstream stream, unsigned long long stream_id, uint64_t timeout)
{
    int place = 0;
    pthread_mutex_lock(&gpu->marks->lock);
    covey_status status = find_place(gpu, stream_id, &place);
    if (status == COVEY_OK) {
        mark *found = &gpu->marks->marks[place];
        const uint64_t most = timeout > COVEY_NEVER / MOST_TIMEOUTS ? COVEY_NEVER : MOST_TIMEOUTS * timeout;
        const uint64_t allowance = covey_smaller(add_durations(found->allowance, timeout), most);
        *found = (mark){stream_id, found->event, true, covey_larger(found->allowance, allowance)};
        status = COVEY_CUDA(cuEventRecord, found->event, stream);
    }
    pthread_mutex_unlock(&gpu->marks->lock);
    return status;
}

covey_status covey_gpu_marks_follow(const covey_gpu *gpu, CUstream stream, unsigned long long stream_id)
{
    covey_status status = COVEY_OK;
    pthread_mutex_lock(&gpu->marks->lock);
    for (int i = 0; i < gpu->marks->count && status == COVEY_OK; i++) {
        const mark *each = &gpu->marks->marks[i];
        if (each->pending && each->stream_id != stream_id) {
            status = COVEY_CUDA(cuStreamWaitEvent, stream, each->event, 0);
        }
    }
    pthread_mutex_unlock(&gpu->marks->lock);
    return status;
}

/* With the lock held: how long the pending launches may take, or 0 if there are none. */
static uint64_t allowance_of(const struct covey_gpu_marks *all, const unsigned long long *stream_id)
{
    uint64_t sum = 0;
    for (int i = 0; i < all->count; i++) {
        if (all->marks[i].pending && (stream_id == NULL || all->marks[i].stream_id == *stream_id)) {
            sum = add_durations(sum, add_durations(all->marks[i].allowance, COVEY_GPU_GRACE));
        }
    }
    return sum;
}

static covey_status look(const covey_gpu *gpu, const unsigned long long *stream_id, uint64_t *allowance)
{
    pthread_mutex_lock(&gpu->marks->lock);
    const covey_status status = allowance_of(gpu->marks, stream_id) == 0 ? COVEY_OK : refresh(gpu);
    *allowance = allowance_of(gpu->marks, stream_id);
    pthread_mutex_unlock(&gpu->marks->lock);
    return status;
}

bool covey_gpu_marks_are_passed(const covey_gpu *gpu)
{
    uint64_t allowance = 0;
    (void)covey_gpu_fail(gpu, look(gpu, NULL, &allowance));
    return allowance == 0;
}

covey_status covey_gpu_marks_drain(const covey_gpu *gpu, const unsigned long long *stream_id)
{
    const uint64_t start = covey_now();
    uint64_t give_up_at = COVEY_NEVER;
    uint64_t longest = 0;
    const covey_word *waiting = &gpu->board->slots[gpu->rank].waiting;
    uint64_t last_wait = covey_board_load(waiting);
    uint64_t alive_at = start;
    covey_status failure = COVEY_OK;
    for (uint64_t now = start; now < give_up_at; now = covey_now()) {
        uint64_t allowance = 0;
        COVEY_TRY(covey_gpu_fail(gpu, look(gpu, stream_id, &allowance)));
        if (allowance == 0) {
            break;
        }
        longest = covey_larger(longest, allowance);
        covey_gpu_pause(start);
        if (failure != COVEY_OK || now - start < COVEY_MILLISECOND) {
            continue;
        }
        /* A kernel's own wait has a deadline, which may be later than ours, and gives a better error. */
        if (covey_board_load(waiting) != last_wait) {
            last_wait = covey_board_load(waiting);
            alive_at = now;
        }
        if (now - alive_at > longest) {
            const int rank = covey_outer_rank(gpu->comm, gpu->rank);
            covey_gpu_fail(gpu, covey_fail_cause(COVEY_ERROR_TIMEOUT, COVEY_CAUSE_GPU_INSIDE, &rank, 1,
                                                 "a kernel that rank %d launched has not ended in %.1f s; look for a "
                                                 "wait without covey_device_keep_waiting, or for earlier work that "
                                                 "holds up its stream; if it needs that long, raise the timeout",
                                                 rank, (double)(now - alive_at) / COVEY_SECOND));
        }
        failure = covey_health_poll(gpu->comm);
        give_up_at = failure == COVEY_OK ? COVEY_NEVER : now + COVEY_GPU_GRACE;
    }
    return failure != COVEY_OK ? failure : covey_health_check(gpu->comm);
}
