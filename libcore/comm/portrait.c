#include "comm/portrait.h"

#include <stdlib.h>

#include "base/nvtx.h"
#include "base/profilers.h"
#include "comm/state.h"
#include "comm/trace.h"

/* One allocation, which the communicator frees. */
typedef struct covey_portrait {
    covey_profiler_comm seen;
    struct covey_portrait *next, **link;
    covey_comm *comm;
    uint64_t created_at;
    uint64_t failure_told; /* to the profilers up to this one */
    int32_t numbers[];
} covey_portrait;

/* It is held while profilers are told, so each hears of a communicator's events once, and in their order. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static covey_portrait *first, **end = &first;
static uint64_t last_handle;
static uint64_t greeted; /* the latest profiler */

static void tell(const covey_portrait *portrait, covey_profiler_event_kind kind, uint64_t time, uint64_t first_told)
{
    covey_profiler_event event = {.kind = kind, .time = time, .comm = &portrait->seen};
    covey_profilers_tell((covey_audience){first_told, greeted}, &event);
}

static void tell_failure(covey_portrait *portrait)
{
    const covey_error *failure = portrait->failure_told < greeted ? covey_health_failure(portrait->comm) : NULL;
    if (!failure) {
        return;
    }
    covey_profiler_event event = {.kind = COVEY_EVENT_COMM_FAILED,
                                  .status = failure->status,
                                  .time = covey_now(),
                                  .comm = &portrait->seen,
                                  .blamed_count = failure->rank_count,
                                  .blamed = failure->ranks,
                                  .message = failure->message};
    covey_profilers_tell((covey_audience){portrait->failure_told + 1, greeted}, &event);
    portrait->failure_told = greeted;
}

static void greet(uint64_t profiler)
{
    pthread_mutex_lock(&lock);
    greeted = profiler;
    for (const covey_portrait *each = first; each; each = each->next) {
        tell(each, COVEY_EVENT_COMM_CREATED, each->created_at, profiler);
    }
    pthread_mutex_unlock(&lock);
}

static void look_for_failures(void)
{
    pthread_mutex_lock(&lock);
    for (covey_portrait *each = first; each; each = each->next) {
        tell_failure(each);
    }
    pthread_mutex_unlock(&lock);
}

static void forget(void)
{
    pthread_mutex_init(&lock, NULL);
    first = NULL;
    end = &first;
}

static covey_event_source source = {.greet = greet, .poll = look_for_failures, .forget = forget};

/* It must see every profiler come. */
__attribute__((constructor)) static void add_source(void)
{
    covey_profilers_add_source(&source);
}

static covey_portrait *paint(covey_comm *comm)
{
    const int size = comm->size;
    covey_portrait *made = malloc(sizeof *made + 2 * (size_t)size * sizeof(int32_t));
    if (!made) {
        return NULL;
    }
    *made = (covey_portrait){.seen = {.size = sizeof made->seen,
                                      .id = covey_comm_id(comm),
                                      .job_id = covey_comm_job_id(comm),
                                      .old_id = covey_comm_old_id(comm),
                                      .name = covey_comm_name(comm),
                                      .transport = covey_comm_transport(comm),
                                      .rank = comm->rank,
                                      .rank_count = size,
                                      .job_ranks = made->numbers,
                                      .hosts = made->numbers + size},
                             .comm = comm,
                             .created_at = covey_now()};
    for (int rank = 0; rank < size; rank++) {
        made->numbers[rank] = covey_comm_job_rank(comm, rank);
        made->numbers[size + rank] = covey_comm_host_of(comm, rank);
    }
    return made;
}

covey_profiler_comm *covey_portrait_sketch(covey_comm *comm)
{
    return (covey_profiler_comm *)paint(comm); /* its first field */
}

void covey_portrait_open(covey_comm *comm)
{
    covey_portrait *portrait = comm->outer ? NULL : paint(comm);
    if (!portrait) {
        return;
    }
    covey_trace_follow_settings(covey_comm_settings(comm));
    covey_nvtx_follow_settings(covey_comm_settings(comm));
    add_source();

    pthread_mutex_lock(&lock);
    portrait->seen.handle = ++last_handle;
    portrait->link = end;
    *end = portrait;
    end = &portrait->next;
    __atomic_store_n(&comm->portrait, portrait, __ATOMIC_RELEASE); /* pairs with covey_portrait_of */
    tell(portrait, COVEY_EVENT_COMM_CREATED, portrait->created_at, 1);
    pthread_mutex_unlock(&lock);
}

void covey_portrait_close(covey_comm *comm)
{
    covey_portrait *portrait = comm->portrait;
    if (!portrait) {
        return;
    }
    pthread_mutex_lock(&lock);
    *portrait->link = portrait->next;
    *(portrait->next ? &portrait->next->link : &end) = portrait->link;
    tell_failure(portrait);
    tell(portrait, COVEY_EVENT_COMM_CLOSED, covey_now(), 1);
    pthread_mutex_unlock(&lock);
}

const covey_profiler_comm *covey_portrait_of(const covey_comm *comm)
{
    const covey_portrait *portrait = __atomic_load_n(&(comm->outer ? comm->outer : comm)->portrait, __ATOMIC_ACQUIRE);
    return portrait ? &portrait->seen : NULL;
}
