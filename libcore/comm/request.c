/* Requests. A part is pending until its engine finishes or launches it; a launched part is then watched through its
 * event. The lock guards the parts' states, the failure and the callbacks, and is never held while waiting. */
#include "comm/request.h"

#include <sched.h>
#include <stdlib.h>

#include "comm/notifier.h"
#include "comm/state.h"

/* A wait for the GPU polls, because no driver call can be interrupted. It yields at first, and then sleeps for a
 * fraction of the time that it has waited, which bounds both the delay it adds and the processor time it takes. */
#define EAGER_TIME (200 * COVEY_MILLISECOND / 1000)
#define SLEEP_FRACTION 16

/* How long launched work gets to end after its communicator has failed. Other work may hold up its stream for ever. */
#define GRACE (3 * COVEY_SECOND)

typedef enum part_state { PART_PENDING, PART_LAUNCHED, PART_DONE } part_state;

struct covey_part {
    covey_part *next;
    covey_request *request;
    covey_comm *comm;
    part_state state;
    covey_status status;
    covey_cuda_device *device; /* with `event`, set for good by the launch */
    CUevent event;
    bool captured;
    uint64_t give_up_at; /* 0 until its communicator is seen to have failed */
};

typedef struct listener {
    struct listener *next;
    void (*callback)(void *context);
    void *context;
} listener;

struct covey_request {
    pthread_mutex_t lock;
    uint64_t process;
    _Atomic int references; /* the handle, each pending part, and the notifier */
    _Atomic uint32_t pending;
    covey_part *parts; /* fixed once the request is handed out */
    listener *listeners;
    covey_request_observer *observers;
    bool watched; /* by the notifier */
    covey_notice notice;
    covey_comm *failed_comm; /* NULL until `failure` is set */
    covey_error failure;
};

covey_status covey_request_create(covey_request **request)
{
    covey_request *made = malloc(sizeof *made);
    if (!made) {
        return covey_fail_memory();
    }
    pthread_mutex_init(&made->lock, NULL);
    made->process = covey_process_id();
    atomic_init(&made->references, 1);
    atomic_init(&made->pending, 0);
    made->parts = NULL;
    made->listeners = NULL;
    made->observers = NULL;
    made->watched = false;
    made->failed_comm = NULL;
    *request = made;
    return COVEY_OK;
}

static void destroy_event(const covey_part *part)
{
    covey_cuda_scope scope;
    if (covey_cuda_enter_relaxed(part->device, &scope) == COVEY_OK) {
        covey_cuda.cuEventDestroy(part->event);
        covey_cuda_leave(&scope);
    }
    covey_cuda_device_release(part->device);
}

static void release(covey_request *request)
{
    if (atomic_fetch_sub(&request->references, 1) != 1) {
        return;
    }
    while (request->parts) {
        covey_part *part = request->parts;
        request->parts = part->next;
        if (part->device) {
            destroy_event(part);
        }
        covey_comm_release(part->comm);
        free(part);
    }
    pthread_mutex_destroy(&request->lock);
    free(request);
}

covey_status covey_request_add(covey_request *request, covey_comm *comm, covey_part **part)
{
    covey_part *made = malloc(sizeof *made);
    if (!made) {
        return covey_fail_memory();
    }
    covey_comm_retain(comm);
    request->references++;
    pthread_mutex_lock(&request->lock);
    *made = (covey_part){.next = request->parts, .request = request, .comm = comm};
    request->parts = made;
    request->pending++;
    pthread_mutex_unlock(&request->lock);
    *part = made;
    return COVEY_OK;
}

/* With the lock held. `failure` may be NULL. */
static void note_failure(covey_part *part, const covey_error *failure)
{
    part->status = failure && part->status == COVEY_OK ? failure->status : part->status;
    if (failure && !part->request->failed_comm) {
        part->request->failed_comm = part->comm;
        part->request->failure = *failure;
    }
}

/* Likewise. */
static void complete(covey_part *part, const covey_error *failure)
{
    part->state = PART_DONE;
    note_failure(part, failure);
}

/* With the lock held. */
static bool has_outlasted_failure(covey_part *part)
{
    if (part->give_up_at == 0 && covey_health_failure(part->comm)) {
        part->give_up_at = covey_now() + GRACE;
    }
    return part->give_up_at != 0 && covey_now() >= part->give_up_at;
}

/* With the lock held. */
static void poll_event(covey_part *part)
{
    covey_cuda_scope scope;
    covey_status status = covey_cuda_enter_relaxed(part->device, &scope);
    if (status == COVEY_OK) {
        const CUresult result = covey_cuda.cuEventQuery(part->event);
        covey_cuda_leave(&scope);
        if (result != CUDA_ERROR_NOT_READY) {
            status = covey_cuda_check("cuEventQuery", result);
        } else if (!has_outlasted_failure(part)) {
            return;
        }
    }
    covey_health_catch_up(part->comm);
    complete(part, status == COVEY_OK ? covey_health_failure(part->comm) : covey_error_current());
}

/* COVEY_OK once every part is done, whatever its outcome. */
static covey_status advance(covey_request *request)
{
    bool unfinished = false;
    bool captured = false;
    pthread_mutex_lock(&request->lock);
    for (covey_part *part = request->parts; part; part = part->next) {
        if (part->state == PART_LAUNCHED && !part->captured) {
            poll_event(part);
        }
        unfinished |= part->state != PART_DONE;
        captured |= part->captured;
    }
    pthread_mutex_unlock(&request->lock);
    if (captured) {
        return covey_fail(COVEY_ERROR_STATE, "this request was captured in a CUDA graph, so it runs only in replays; "
                                             "use covey_request_order to make the capturing stream wait for it");
    }
    return unfinished ? COVEY_IN_PROGRESS : COVEY_OK;
}

static void call_listeners(listener *listeners)
{
    while (listeners) {
        const listener called = *listeners;
        free(listeners);
        called.callback(called.context);
        listeners = called.next;
    }
}

static bool notify_if_done(void *context)
{
    covey_request *request = context;
    if (advance(request) == COVEY_IN_PROGRESS) {
        return false;
    }
    pthread_mutex_lock(&request->lock);
    listener *listeners = request->listeners;
    request->listeners = NULL;
    request->watched = false;
    pthread_mutex_unlock(&request->lock);
    call_listeners(listeners);
    release(request);
    return true;
}

/* Entered with the lock held, which it drops. Once no part is pending, calls the listeners, or leaves them to the
 * notifier if the GPU is still at work. */
static void dispatch_and_unlock(covey_request *request)
{
    listener *due = NULL;
    bool watch = false;
    if (request->listeners && request->pending == 0 && !request->watched) {
        for (const covey_part *part = request->parts; part; part = part->next) {
            watch |= part->state == PART_LAUNCHED;
        }
        if (watch) {
            request->watched = true;
            request->references++;
        } else {
            due = request->listeners;
            request->listeners = NULL;
        }
    }
    pthread_mutex_unlock(&request->lock);
    if (watch) {
        covey_notifier_add(&request->notice, notify_if_done, request);
    }
    call_listeners(due);
}

static bool is_on(const covey_part *part, const covey_comm *comm)
{
    return part->comm == comm || part->comm->outer == comm;
}

/* With the lock held. If so, it stores the outcome. */
static bool is_due(const covey_request *request, covey_request_observer *observer)
{
    observer->status = COVEY_OK;
    for (const covey_part *part = request->parts; part; part = part->next) {
        if (is_on(part, observer->comm) && part->state == PART_PENDING) {
            return false;
        }
        observer->status = is_on(part, observer->comm) && part->status != COVEY_OK ? part->status : observer->status;
    }
    return true;
}

/* With the lock held, which it drops around each call. */
static void call_observers(covey_request *request)
{
    for (covey_request_observer **link = &request->observers; *link;) {
        covey_request_observer *observer = *link;
        if (!is_due(request, observer)) {
            link = &observer->next;
            continue;
        }
        *link = observer->next;
        pthread_mutex_unlock(&request->lock);
        observer->settled(observer, observer->status);
        pthread_mutex_lock(&request->lock);
        link = &request->observers;
    }
}

void covey_request_observe(covey_request *request, covey_request_observer *observer)
{
    pthread_mutex_lock(&request->lock);
    observer->next = request->observers;
    request->observers = observer;
    call_observers(request);
    pthread_mutex_unlock(&request->lock);
}

static void settle_and_unlock(covey_request *request)
{
    call_observers(request);
    if (--request->pending == 0) {
        covey_futex_wake(&request->pending);
    }
    dispatch_and_unlock(request);
    release(request);
}

void covey_part_finish(covey_part *part, covey_status status)
{
    pthread_mutex_lock(&part->request->lock);
    complete(part, status == COVEY_OK ? NULL : covey_error_current());
    settle_and_unlock(part->request);
}

void covey_part_launched(covey_part *part, covey_status status, covey_cuda_device *device, CUevent event, bool captured)
{
    covey_cuda_device_retain(device);
    pthread_mutex_lock(&part->request->lock);
    note_failure(part, status == COVEY_OK ? NULL : covey_error_current());
    part->state = PART_LAUNCHED;
    part->device = device;
    part->event = event;
    part->captured = captured;
    settle_and_unlock(part->request);
}

static covey_status validate(const covey_request *request, const char *function)
{
    if (!request) {
        return covey_fail(COVEY_ERROR_ARGUMENT, "%s: the request is NULL; check the status of the call that made it",
                          function);
    }
    if (request->process != covey_process_id()) {
        return covey_fail(COVEY_ERROR_STATE, "%s: this request belongs to the process that forked this one", function);
    }
    return COVEY_OK;
}

static covey_status outcome(covey_request *request)
{
    pthread_mutex_lock(&request->lock);
    covey_comm *comm = request->failed_comm;
    pthread_mutex_unlock(&request->lock);
    if (!comm) {
        return COVEY_OK;
    }
    if (comm->failed) {
        comm->reported = true;
    }
    return covey_error_restore(&request->failure);
}

/* An interrupt fails every communicator that the request still waits on, so that all its work ends. */
static covey_status poll_interrupts(covey_request *request)
{
    covey_status status = COVEY_OK;
    for (covey_part *part = request->parts; part && status == COVEY_OK; part = part->next) {
        status = covey_health_poll_interrupt(part->comm);
    }
    if (status == COVEY_OK) {
        return COVEY_OK;
    }
    const covey_error cause = *covey_error_current();
    for (covey_part *part = request->parts; part; part = part->next) {
        pthread_mutex_lock(&request->lock);
        const bool done = part->state == PART_DONE;
        pthread_mutex_unlock(&request->lock);
        if (!done) {
            covey_comm_give_up(part->comm);
        }
    }
    return covey_error_restore(&cause);
}

static void count_blocked(const covey_request *request, int change)
{
    for (const covey_part *part = request->parts; part; part = part->next) {
        covey_stance_count_blocked(part->comm, change);
    }
}

/* It stays even after an interrupt, until the engines have let go of the caller's buffers. */
static covey_status wait_for_engines(covey_request *request)
{
    covey_status status = COVEY_OK;
    count_blocked(request, 1);
    for (uint32_t pending = request->pending; pending != 0; pending = request->pending) {
        covey_futex_wait(&request->pending, pending, COVEY_POLL_INTERVAL);
        if (status == COVEY_OK && request->pending != 0) {
            status = poll_interrupts(request);
        }
    }
    count_blocked(request, -1);
    return status;
}

covey_status covey_request_wait_launched(covey_request *request)
{
    COVEY_TRY(wait_for_engines(request));
    return outcome(request);
}

covey_status covey_request_test(covey_request *request)
{
    COVEY_TRY(validate(request, "request_test"));
    COVEY_TRY(advance(request));
    return outcome(request);
}

static covey_status wait_for_parts(covey_request *request)
{
    COVEY_TRY(wait_for_engines(request));
    const uint64_t start = covey_now();
    uint64_t polled_at = start;
    covey_status status = COVEY_OK;
    while ((status = advance(request)) == COVEY_IN_PROGRESS) {
        const uint64_t now = covey_now();
        if (now - polled_at >= COVEY_POLL_INTERVAL) {
            COVEY_TRY(poll_interrupts(request));
            polled_at = now;
        }
        const uint64_t nap = (now - start) / SLEEP_FRACTION;
        if (now - start < EAGER_TIME) {
            sched_yield();
        } else {
            covey_sleep(nap < COVEY_POLL_INTERVAL ? nap : COVEY_POLL_INTERVAL);
        }
    }
    return status;
}

covey_status covey_request_wait(covey_request *request)
{
    COVEY_TRY(validate(request, "request_wait"));
    count_blocked(request, 1);
    const covey_status status = wait_for_parts(request);
    count_blocked(request, -1);
    return status == COVEY_OK ? outcome(request) : status;
}

void covey_request_wind_up(covey_request *request, covey_status status)
{
    const covey_error cause = *covey_error_current();
    for (covey_part *part = request->parts; part; part = part->next) {
        pthread_mutex_lock(&request->lock);
        const bool done = part->state == PART_DONE;
        pthread_mutex_unlock(&request->lock);
        if (!done) {
            covey_health_fail(part->comm, status);
            covey_error_restore(&cause);
        }
    }
    covey_request_wait(request);
    covey_error_restore(&cause);
}

/* The default stream is that of the part's own GPU. */
static covey_status order_part(const covey_part *part, void *stream)
{
    covey_cuda_scope scope;
    COVEY_TRY(covey_cuda_enter(part->device, &scope));
    const covey_status status = COVEY_CUDA(cuStreamWaitEvent, (CUstream)stream, part->event, 0);
    covey_cuda_leave(&scope);
    return status;
}

covey_status covey_request_order_comm(covey_request *request, const covey_comm *comm, void *stream)
{
    COVEY_TRY(wait_for_engines(request));
    covey_status status = COVEY_OK;
    pthread_mutex_lock(&request->lock);
    for (const covey_part *part = request->parts; part && status == COVEY_OK; part = part->next) {
        /* A part that was given up on may still touch its buffers. */
        if ((part->state == PART_LAUNCHED || part->give_up_at != 0) && (!comm || is_on(part, comm))) {
            status = order_part(part, stream);
        }
    }
    pthread_mutex_unlock(&request->lock);
    return status;
}

covey_status covey_request_order(covey_request *request, void *stream)
{
    COVEY_TRY(validate(request, "request_order"));
    COVEY_TRY(covey_request_order_comm(request, NULL, stream));
    return outcome(request);
}

covey_status covey_request_notify(covey_request *request, void (*callback)(void *context), void *context)
{
    COVEY_TRY(validate(request, "request_notify"));
    if (!callback) {
        return covey_fail(COVEY_ERROR_ARGUMENT, "request_notify: the callback is NULL");
    }
    if (advance(request) == COVEY_ERROR_STATE) {
        return COVEY_ERROR_STATE;
    }
    listener *added = malloc(sizeof *added);
    if (!added) {
        return covey_fail_memory();
    }
    pthread_mutex_lock(&request->lock);
    *added = (listener){request->listeners, callback, context};
    request->listeners = added;
    dispatch_and_unlock(request);
    return COVEY_OK;
}

void covey_request_free(covey_request *request)
{
    if (request && request->process == covey_process_id()) {
        release(request);
    }
}
