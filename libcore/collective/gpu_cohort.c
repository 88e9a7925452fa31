#include "collective/gpu_cohort.h"

#include <sched.h>
#include <stdlib.h>

#include "base/error.h"
#include "base/os.h"
#include "collective/gpu_lane.h"
#include "comm/health.h"

#define YIELD_FOR (COVEY_MILLISECOND / 5)

struct covey_gpu_cohort {
    covey_gpu_cohort *next;
    uint64_t comm_id;
    const covey_cuda_device *device;
    int size, references;
    CUstream stream;
    _Atomic int arrived;
    _Atomic uint32_t round; /* the last to arrive advances it */
    _Atomic int sleepers;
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
