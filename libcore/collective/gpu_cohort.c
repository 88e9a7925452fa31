#include "collective/gpu_cohort.h"

#include <sched.h>
#include <stdlib.h>

#include "base/error.h"
#include "base/os.h"
#include "collective/gpu_lane.h"
#include "comm/health.h"

#define YIELD_FOR (COVEY_MILLISECOND / 5)
#define GATHERING_PATIENCE (500 * COVEY_MILLISECOND)

struct covey_gpu_cohort {
    covey_gpu_cohort *next;
    uint64_t comm_id;
    const covey_cuda_device *device;
    int size, references;
    CUstream stream;
    _Atomic int arrived;
    _Atomic uint32_t round; /* the last to arrive advances it */
    _Atomic int sleepers;

    pthread_mutex_t lock; /* guards the rest */
    int gathered;
    uint64_t gatherings;
    int vain_gatherings; /* since the last one that all came to */
    struct choice {
        unsigned long long stream_id;
        bool made, occupies;
    } choices[COVEY_DEVICE_MAX_RANKS];
};

static pthread_mutex_t cohorts_lock = PTHREAD_MUTEX_INITIALIZER;
static covey_gpu_cohort *cohorts;

static covey_status create(uint64_t comm_id, const covey_cuda_device *device, int size, covey_gpu_cohort **made)
{
    CUstream stream = NULL;
    COVEY_TRY(covey_gpu_stream_create(&stream));
    covey_gpu_cohort *cohort = malloc(sizeof *cohort);
    if (cohort == NULL) {
        covey_cuda.cuStreamDestroy(stream);
        return covey_fail_memory();
    }
    *cohort = (covey_gpu_cohort){.next = cohorts, .comm_id = comm_id, .device = device, .size = size, .stream = stream};
    pthread_mutex_init(&cohort->lock, NULL);
    *made = cohorts = cohort;
    return COVEY_OK;
}

covey_status covey_gpu_cohort_join(uint64_t comm_id, const covey_cuda_device *device, int size,
                                   covey_gpu_cohort **cohort)
{
    pthread_mutex_lock(&cohorts_lock);
    covey_gpu_cohort *found = cohorts;
    while (found != NULL && (found->comm_id != comm_id || found->device != device)) {
        found = found->next;
    }
    const covey_status status = found != NULL ? COVEY_OK : create(comm_id, device, size, &found);
    if (found != NULL) {
        found->references++;
    }
    pthread_mutex_unlock(&cohorts_lock);
    *cohort = found;
    return status;
}

void covey_gpu_cohort_leave(covey_gpu_cohort *cohort)
{
    pthread_mutex_lock(&cohorts_lock);
    const bool last = --cohort->references == 0;
    if (last) {
        covey_gpu_cohort **link = &cohorts;
        while (*link != cohort) {
            link = &(*link)->next;
        }
        *link = cohort->next;
    }
    pthread_mutex_unlock(&cohorts_lock);
    if (last) {
        covey_cuda.cuStreamDestroy(cohort->stream);
        pthread_mutex_destroy(&cohort->lock);
        free(cohort);
    }
}

CUstream covey_gpu_cohort_stream(const covey_gpu_cohort *cohort)
{
    return cohort->stream;
}

covey_status covey_gpu_cohort_meet(covey_gpu_cohort *cohort, covey_comm *comm)
{
    const uint32_t round = atomic_load(&cohort->round);
    if (atomic_fetch_add(&cohort->arrived, 1) + 1 == cohort->size) {
        atomic_store(&cohort->arrived, 0);
        atomic_store(&cohort->round, round + 1);
        /* Sequentially consistent on both sides: either this sees the sleeper, or its futex sees the new round. */
        if (atomic_load(&cohort->sleepers) != 0) {
            covey_futex_wake(&cohort->round);
        }
        return COVEY_OK;
    }
    const uint64_t start = covey_now();
    while (atomic_load(&cohort->round) == round) {
        if (covey_now() - start < YIELD_FOR) {
            sched_yield();
            continue;
        }
        atomic_fetch_add(&cohort->sleepers, 1);
        covey_futex_wait(&cohort->round, round, 50 * COVEY_MILLISECOND);
        atomic_fetch_sub(&cohort->sleepers, 1);
        if (atomic_load(&cohort->round) == round) {
            COVEY_TRY(covey_health_poll(comm));
        }
    }
    return COVEY_OK;
}

bool covey_gpu_cohort_gather(covey_gpu_cohort *cohort)
{
    const uint64_t start = covey_now();
    pthread_mutex_lock(&cohort->lock);
    const uint64_t number = cohort->gatherings;
    const uint64_t patience = GATHERING_PATIENCE >> cohort->vain_gatherings;
    if (++cohort->gathered == cohort->size) {
        cohort->gathered = 0;
        cohort->vain_gatherings = 0;
        cohort->gatherings++;
    }
    while (cohort->gatherings == number && covey_now() - start < patience) {
        pthread_mutex_unlock(&cohort->lock);
        covey_gpu_pause(start);
        pthread_mutex_lock(&cohort->lock);
    }
    const bool all_came = cohort->gatherings != number;
    if (!all_came) {
        cohort->gathered--;
        cohort->vain_gatherings += GATHERING_PATIENCE >> cohort->vain_gatherings > YIELD_FOR;
    }
    pthread_mutex_unlock(&cohort->lock);
    return all_came;
}

void covey_gpu_cohort_choose(covey_gpu_cohort *cohort, int rank, unsigned long long stream_id, bool occupies)
{
    pthread_mutex_lock(&cohort->lock);
    cohort->choices[rank] = (struct choice){stream_id, true, occupies};
    pthread_mutex_unlock(&cohort->lock);
}

int covey_gpu_cohort_find(covey_gpu_cohort *cohort, int rank, unsigned long long stream_id, bool occupies)
{
    int found = -1;
    pthread_mutex_lock(&cohort->lock);
    for (int other = 0; other < COVEY_DEVICE_MAX_RANKS && found < 0; other++) {
        const struct choice *choice = &cohort->choices[other];
        if (other != rank && choice->made && choice->stream_id == stream_id && (choice->occupies || !occupies)) {
            found = other;
        }
    }
    pthread_mutex_unlock(&cohort->lock);
    return found;
}
