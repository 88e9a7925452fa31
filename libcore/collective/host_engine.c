/* The host engine's entry points, and the hand-over between the user's thread and the progress thread.
 *
 * Whoever holds the lock drives all the work. The user's thread holds it for a whole call, so a blocking call runs
 * where it was made. The progress thread starts when a call first leaves work behind. It lets go of the lock whenever
 * it sleeps, and after its current turn if `wanted` is set.
 */
#include <stdlib.h>
#include <string.h>

#include "base/integer.h"
#include "base/os.h"
#include "collective/engine.h"
#include "collective/host_errand.h"
#include "comm/health.h"

enum { MESSAGES_AT_FIRST = 16 };

typedef struct host_engine {
    pthread_mutex_t lock;
    pthread_cond_t resume;
    pthread_t thread;
    bool has_thread;
    bool is_entered; /* stands in for the lock until there is a thread */

    atomic_bool wanted;

    bool is_asleep, is_stopping;
    bool is_helped; /* the owner of the errands is driving, and so needs no waking */
    void (*wake)(void *context);
    void *waker;
    covey_host_message *messages; /* for blocking batches; it only ever grows */
    int message_capacity;
    covey_host_progress progress;
} host_engine;

static host_engine *engine_of(const covey_comm *comm)
{
    return covey_comm_state(comm, COVEY_MODULE_HOST);
}

static void *run_in_background(void *argument)
{
    host_engine *engine = argument;
    covey_host_driver driver = {.lock = &engine->lock, .is_asleep = &engine->is_asleep};
    pthread_mutex_lock(&engine->lock);
    while (!engine->is_stopping) {
        const bool has_work = covey_host_progress_has_work(&engine->progress);
        if (has_work && !atomic_load_explicit(&engine->wanted, memory_order_relaxed)) {
            covey_host_progress_turn(&engine->progress, &driver);
            continue;
        }
        covey_host_progress_note(&engine->progress, has_work);
        pthread_cond_wait(&engine->resume, &engine->lock);
        driver.backoff = (covey_backoff){0};
    }
    pthread_mutex_unlock(&engine->lock);
    return NULL;
}

covey_status covey_host_refuse_reentry(void)
{
    return covey_fail(COVEY_ERROR_STATE, "a callback made a call on the communicator whose work it interrupted; "
                                         "make the call after the callback has returned");
}

/* The lock checks for errors, so a callback that calls back in is refused instead of hanging. */
static covey_status take_over(host_engine *engine)
{
    if (!engine->has_thread) {
        const bool was_entered = engine->is_entered;
        engine->is_entered = true;
        return was_entered ? covey_host_refuse_reentry() : COVEY_OK;
    }
    atomic_store_explicit(&engine->wanted, true, memory_order_relaxed);
    const int error = pthread_mutex_lock(&engine->lock);
    atomic_store_explicit(&engine->wanted, false, memory_order_relaxed);
    return error != 0 ? covey_host_refuse_reentry() : COVEY_OK;
}

static void rouse_thread(host_engine *engine)
{
    pthread_cond_signal(&engine->resume);
    if (engine->is_asleep) {
        covey_bell_ring(engine->progress.calls->bells, engine->progress.calls->rank);
    }
}

/* From here on, being in a call means holding the lock. */
static covey_status start_thread(host_engine *engine)
{
    if (engine->has_thread) {
        return COVEY_OK;
    }
    pthread_mutex_lock(&engine->lock);
    const covey_status status = covey_thread_start(&engine->thread, "covey-progress", run_in_background, engine);
    engine->has_thread = status == COVEY_OK;
    if (status != COVEY_OK) {
        pthread_mutex_unlock(&engine->lock);
    }
    return status;
}

static covey_status hand_back(host_engine *engine, covey_status status)
{
    if (covey_host_progress_has_work(&engine->progress)) {
        const covey_status started = start_thread(engine);
        if (started == COVEY_OK) {
            rouse_thread(engine);
        } else {
            covey_host_progress_fail(&engine->progress, started);
            status = engine->progress.failure;
        }
    }
    covey_host_progress_note(&engine->progress, covey_host_progress_has_work(&engine->progress));
    engine->is_entered = false;
    if (engine->has_thread) {
        pthread_mutex_unlock(&engine->lock);
    }
    return status;
}

static int count_messages(const covey_operation *batch, int count)
{
    int messages = 0;
    for (int index = 0; index < count; index++) {
        messages += covey_verb_is_message(batch[index].verb);
    }
    return messages;
}

static covey_status reserve_messages(host_engine *engine, int count)
{
    if (count <= engine->message_capacity) {
        return COVEY_OK;
    }
    covey_host_message *messages = realloc(engine->messages, (size_t)count * sizeof *messages);
    if (messages == NULL) {
        return covey_fail_memory();
    }
    engine->messages = messages;
    engine->message_capacity = count;
    return COVEY_OK;
}

static covey_status run_blocking(host_engine *engine, const covey_operation *batch, int count,
                                 const covey_signature *signature)
{
    COVEY_TRY(covey_host_progress_check(&engine->progress));
    COVEY_TRY(reserve_messages(engine, count > MESSAGES_AT_FIRST ? count_messages(batch, count) : 0));
    covey_host_progress_note(&engine->progress, true);
    if (count == 1 && !covey_verb_is_message(batch->verb) && !covey_host_progress_has_work(&engine->progress)) {
        return covey_host_progress_run_alone(&engine->progress, batch, signature);
    }
    covey_host_job job = {.batch = batch, .count = count, .signature = signature, .messages = engine->messages};
    covey_host_progress_submit(&engine->progress, &job);
    return covey_host_progress_wait(&engine->progress, &job);
}

/* Everything that can fail comes before the part is added, so that a refused call leaves nothing behind. */
static covey_status submit(host_engine *engine, const covey_operation *batch, int count, covey_request *request)
{
    COVEY_TRY(covey_host_progress_check(&engine->progress));
    COVEY_TRY(start_thread(engine));
    covey_host_job *job = malloc(sizeof *job + (size_t)count_messages(batch, count) * sizeof(covey_host_message));
    covey_operation *copy = covey_operation_copy(batch, count, engine->progress.calls->size);
    covey_part *part = NULL;
    if (job == NULL || copy == NULL) {
        free(job);
        covey_operation_free(copy, count);
        return covey_fail_memory();
    }
    const covey_status status = covey_request_add(request, engine->progress.comm, &part);
    if (status != COVEY_OK) {
        free(job);
        covey_operation_free(copy, count);
        return status;
    }
    *job = (covey_host_job){.batch = copy, .count = count, .messages = (covey_host_message *)(job + 1), .part = part};
    covey_host_progress_submit(&engine->progress, job);
    return COVEY_OK;
}

covey_status covey_host_run(covey_comm *comm, const covey_operation *batch, int count, covey_request *request)
{
    host_engine *engine = engine_of(comm);
    COVEY_TRY(take_over(engine));
    covey_call_note_thread(engine->progress.calls, (uint64_t)pthread_self());
    return hand_back(engine, request != NULL ? submit(engine, batch, count, request)
                                             : run_blocking(engine, batch, count, NULL));
}

covey_status covey_host_admit_threads(covey_comm *comm)
{
    host_engine *engine = engine_of(comm);
    COVEY_TRY(take_over(engine));
    return hand_back(engine, start_thread(engine));
}

static covey_status probe(covey_host_progress *progress, int peer, int64_t tag)
{
    COVEY_TRY(covey_host_progress_check(progress));
    const bool had_closed = covey_health_has_closed(progress->comm, peer); /* read first: it sends before it closes */
    const covey_status status = covey_host_messages_drain(&progress->messages, peer);
    if (status != COVEY_OK) {
        covey_host_progress_fail(progress, status);
        return covey_health_check(progress->comm);
    }
    if (covey_host_messages_holds(&progress->messages, peer, tag)) {
        return COVEY_OK;
    }
    const int named = covey_outer_rank(progress->comm, peer);
    return had_closed ? covey_fail_ranks(COVEY_ERROR_PEER_LOST, &named, 1, "no message can come: rank %d %s", named,
                                         covey_health_departure(progress->comm, peer))
                      : COVEY_IN_PROGRESS;
}

covey_status covey_host_probe(covey_comm *comm, int peer, int64_t tag)
{
    host_engine *engine = engine_of(comm);
    COVEY_TRY(take_over(engine));
    return hand_back(engine, probe(&engine->progress, peer, tag));
}

static covey_status exchange(covey_comm *comm, const covey_signature *signature, uint64_t timeout, const void *mine,
                             size_t bytes, void *all)
{
    const covey_operation gather = covey_operation_of_exchange(mine, bytes, all, covey_comm_size(comm), timeout);
    host_engine *engine = engine_of(comm);
    COVEY_TRY(take_over(engine));
    if (!covey_thread_is_ours()) {
        covey_call_note_thread(engine->progress.calls, (uint64_t)pthread_self());
    }
    return hand_back(engine, run_blocking(engine, &gather, 1, signature));
}

static void finish_errand(covey_host_job *job)
{
    covey_host_errand *errand = (covey_host_errand *)(void *)job;
    const host_engine *engine = engine_of(job->progress->comm);
    errand->has_failed = job->progress->failure != COVEY_OK;
    atomic_store_explicit(&errand->is_done, true, memory_order_release); /* pairs with covey_host_errand_is_done */
    if (!engine->is_helped) {
        engine->wake(engine->waker);
    }
}

covey_status covey_host_errands_open(covey_comm *comm, void (*wake)(void *context), void *context)
{
    host_engine *engine = engine_of(comm);
    COVEY_TRY(take_over(engine));
    engine->wake = wake;
    engine->waker = context;
    return hand_back(engine, start_thread(engine));
}

static covey_status begin_helping(host_engine *engine)
{
    COVEY_TRY(take_over(engine));
    engine->is_helped = true;
    return COVEY_OK;
}

static covey_status end_helping(host_engine *engine, covey_status status)
{
    engine->is_helped = false;
    covey_host_progress_note(&engine->progress, covey_host_progress_has_work(&engine->progress));
    pthread_mutex_unlock(&engine->lock);
    return status;
}

covey_status covey_host_errand_start(covey_comm *comm, covey_host_errand *errand, const covey_operation *operation)
{
    host_engine *engine = engine_of(comm);
    COVEY_TRY(begin_helping(engine));
    const covey_status status = covey_host_progress_check(&engine->progress);
    if (status == COVEY_OK) {
        errand->operation = *operation;
        atomic_store_explicit(&errand->is_done, false, memory_order_relaxed);
        errand->job = (covey_host_job){
            .batch = &errand->operation, .count = 1, .messages = &errand->message, .finished = finish_errand};
        covey_host_progress_submit(&engine->progress, &errand->job);
    }
    return end_helping(engine, status);
}

covey_status covey_host_errands_help(covey_comm *comm)
{
    host_engine *engine = engine_of(comm);
    COVEY_TRY(begin_helping(engine));
    return end_helping(engine, covey_host_progress_step(&engine->progress));
}

void covey_host_errands_leave(covey_comm *comm)
{
    host_engine *engine = engine_of(comm);
    if (take_over(engine) == COVEY_OK) {
        hand_back(engine, COVEY_OK);
    }
}

void covey_host_errands_fail(covey_comm *comm, covey_status status)
{
    host_engine *engine = engine_of(comm);
    if (begin_helping(engine) == COVEY_OK) {
        covey_host_progress_fail(&engine->progress, status);
        end_helping(engine, COVEY_OK);
    }
}

static covey_status host_synchronize(covey_comm *comm)
{
    host_engine *engine = engine_of(comm);
    COVEY_TRY(take_over(engine));
    const bool has_work = covey_host_progress_has_work(&engine->progress);
    return hand_back(engine, has_work ? covey_host_progress_wait(&engine->progress, NULL) : COVEY_OK);
}

static bool is_unfinished(void *context)
{
    const host_engine *engine = context;
    return atomic_load_explicit(&engine->progress.is_unfinished, memory_order_relaxed);
}

static void free_engine(host_engine *engine)
{
    pthread_cond_destroy(&engine->resume);
    pthread_mutex_destroy(&engine->lock);
    free(engine->messages);
    free(engine);
}

static covey_status host_open(covey_comm *comm, covey_comm *parent)
{
    (void)parent;
    host_engine *engine = aligned_alloc(COVEY_APART, covey_round_up(sizeof *engine, COVEY_APART));
    if (engine == NULL) {
        return covey_fail_memory();
    }
    memset(engine, 0, sizeof *engine);
    pthread_mutexattr_t attributes;
    pthread_mutexattr_init(&attributes);
    pthread_mutexattr_settype(&attributes, PTHREAD_MUTEX_ERRORCHECK);
    pthread_mutex_init(&engine->lock, &attributes);
    pthread_mutexattr_destroy(&attributes);
    pthread_cond_init(&engine->resume, NULL);

    covey_status status = reserve_messages(engine, MESSAGES_AT_FIRST);
    if (status != COVEY_OK) {
        goto release;
    }
    status = covey_host_progress_open(&engine->progress, comm, covey_comm_area(comm, COVEY_MODULE_HOST));
    if (status != COVEY_OK) {
        goto release;
    }
    status = covey_health_watch(comm, is_unfinished, engine);
    if (status != COVEY_OK) {
        goto close_progress;
    }
    covey_comm_set_state(comm, COVEY_MODULE_HOST, engine);
    covey_call_set_exchanger(comm, exchange);
    return COVEY_OK;

close_progress:
    covey_host_progress_close(&engine->progress);
release:
    free_engine(engine);
    return status;
}

static void host_close(covey_comm *comm)
{
    host_engine *engine = engine_of(comm);
    if (engine->has_thread && take_over(engine) == COVEY_OK) {
        engine->is_stopping = true;
        rouse_thread(engine);
        pthread_mutex_unlock(&engine->lock);
        pthread_join(engine->thread, NULL);
    }
    covey_call_set_exchanger(comm, NULL);
    covey_host_progress_close(&engine->progress);
    free_engine(engine);
    covey_comm_set_state(comm, COVEY_MODULE_HOST, NULL);
}

const covey_module_ops covey_host_module = {
    .area_bytes = covey_host_progress_area_bytes,
    .open = host_open,
    .synchronize = host_synchronize,
    .close = host_close,
};
