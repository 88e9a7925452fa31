/* The cluster engine's entry points, and the hand-over between the user's thread and the engine's.
 *
 * Whoever holds the lock drives all the work, and the user's thread holds it for a whole call. The engine's thread must
 * serve peers even when this rank has no work, but if it slept on the network between the calls of a busy loop, every
 * message would wake it. So when a call comes it stands aside: it naps, without the lock, until a whole nap has passed
 * with no call, or until it is summoned because there is work. During a long call it sleeps until that ends.
 */
#include "collective/cluster_engine.h"

#include <stdlib.h>

#include "base/os.h"
#include "bootstrap/layout.h"
#include "collective/cluster_progress.h"
#include "collective/engine.h"
#include "comm/cluster.h"

#define NAP (2 * COVEY_MILLISECOND)
#define DEPARTURE_PATIENCE (10 * COVEY_SECOND) /* for peers to acknowledge what is already with the kernel */

enum { MESSAGES_ON_STACK = 4 };

typedef struct cluster_engine {
    pthread_mutex_t lock;
    pthread_t thread;
    bool has_thread, is_stopping;

    _Atomic uint32_t callers; /* threads that hold the lock for a call, or wait for it */
    _Atomic uint32_t calls;   /* how many have come */
    _Atomic uint32_t summons; /* 1 asks the thread to drive; it naps on this word */
    atomic_bool is_dormant;   /* it naps until the present call ends */
    atomic_bool is_asleep;    /* on the transport */
    covey_cluster_progress progress;
} cluster_engine;

static cluster_engine *engine_of(const covey_comm *comm)
{
    return covey_comm_state(comm, COVEY_MODULE_HOST);
}

static void summon(cluster_engine *engine)
{
    if (atomic_exchange(&engine->summons, 1) == 0) {
        covey_futex_wake(&engine->summons);
    }
}

static void wake_driver(void *context)
{
    const cluster_engine *engine = context;
    engine->progress.transport->ops->wake(engine->progress.transport);
}

static void wake_all(void *context)
{
    summon(context);
    wake_driver(context);
}

static void stand_aside(cluster_engine *engine)
{
    uint32_t seen = atomic_load(&engine->calls);
    while (atomic_exchange(&engine->summons, 0) == 0 || atomic_load(&engine->callers) > 0) {
        covey_futex_wait(&engine->summons, 0, NAP);
        const uint32_t before = seen;
        seen = atomic_load(&engine->calls);
        if (seen != before) {
            continue;
        }
        atomic_store(&engine->is_dormant, true); /* pairs with hand_back, which lowers `callers` and then looks here */
        const bool is_free = atomic_load(&engine->callers) == 0;
        if (!is_free) {
            covey_futex_wait(&engine->summons, 0, COVEY_NEVER);
        }
        atomic_store(&engine->is_dormant, false);
        if (is_free) {
            return;
        }
    }
}

static void *run_in_background(void *argument)
{
    cluster_engine *engine = argument;
    covey_cluster_progress *progress = &engine->progress;
    pthread_mutex_lock(&engine->lock);
    while (!engine->is_stopping && progress->failure == COVEY_OK) {
        covey_cluster_driver driver = {.lock = &engine->lock, .is_asleep = &engine->is_asleep};
        const uint32_t calls = atomic_load(&engine->calls);
        while (atomic_load(&engine->calls) == calls && atomic_load(&engine->callers) == 0 &&
               progress->failure == COVEY_OK) {
            covey_cluster_progress_turn(progress, &driver);
        }
        pthread_mutex_unlock(&engine->lock);
        stand_aside(engine);
        pthread_mutex_lock(&engine->lock);
    }
    pthread_mutex_unlock(&engine->lock);
    return NULL;
}

/* The lock checks for errors, so a callback that calls back in is refused instead of hanging. */
static covey_status take_over(cluster_engine *engine)
{
    atomic_fetch_add(&engine->callers, 1);
    if (covey_health_is_in_callback(engine->progress.local) || pthread_mutex_lock(&engine->lock) != 0) {
        atomic_fetch_sub(&engine->callers, 1);
        return covey_host_refuse_reentry();
    }
    atomic_fetch_add(&engine->calls, 1);
    if (atomic_load(&engine->is_asleep)) {
        wake_driver(engine);
    }
    return COVEY_OK;
}

static covey_status hand_back(cluster_engine *engine, covey_status status)
{
    covey_cluster_progress *progress = &engine->progress;
    covey_cluster_progress_leave(progress);
    const bool has_work = covey_cluster_progress_has_work(progress) || progress->guest_rest != COVEY_NEVER;
    pthread_mutex_unlock(&engine->lock);
    atomic_fetch_sub(&engine->callers, 1);
    if (has_work || atomic_load(&engine->is_dormant)) {
        summon(engine);
    }
    return status;
}

static size_t count_messages(const covey_operation *batch, int count)
{
    size_t messages = 0;
    for (int index = 0; index < count; index++) {
        messages += covey_verb_is_message(batch[index].verb);
    }
    return messages;
}

static covey_status wait_for(cluster_engine *engine, const covey_cluster_job *job)
{
    covey_cluster_driver driver = {.job = job, .is_asleep = &engine->is_asleep};
    return covey_cluster_progress_wait(&engine->progress, &driver);
}

static covey_status run_blocking(cluster_engine *engine, const covey_operation *batch, int count,
                                 const covey_signature *signature)
{
    COVEY_TRY(covey_health_check(engine->progress.comm));
    covey_cluster_message few[MESSAGES_ON_STACK];
    const size_t message_count = count_messages(batch, count);
    covey_cluster_message *messages = message_count > MESSAGES_ON_STACK ? malloc(message_count * sizeof *few) : few;
    if (messages == NULL) {
        return covey_fail_memory();
    }
    covey_cluster_job job = {.batch = batch, .count = count, .signature = signature, .messages = messages};
    covey_cluster_progress_submit(&engine->progress, &job);
    const covey_status status = wait_for(engine, &job);
    if (messages != few) {
        free(messages);
    }
    return status;
}

/* Everything that can fail comes before the part is added, so that a refused call leaves nothing behind. */
static covey_status submit(cluster_engine *engine, const covey_operation *batch, int count, covey_request *request)
{
    covey_comm *comm = engine->progress.comm;
    COVEY_TRY(covey_health_check(comm));
    covey_cluster_job *job = malloc(sizeof *job + count_messages(batch, count) * sizeof(covey_cluster_message));
    covey_operation *copy = covey_operation_copy(batch, count, covey_comm_size(comm));
    covey_part *part = NULL;
    const covey_status status =
        job != NULL && copy != NULL ? covey_request_add(request, comm, &part) : covey_fail_memory();
    if (part == NULL) {
        free(job);
        covey_operation_free(copy, count);
        return status;
    }
    *job = (covey_cluster_job){
        .batch = copy, .count = count, .messages = (covey_cluster_message *)(job + 1), .part = part};
    covey_cluster_progress_submit(&engine->progress, job);
    return COVEY_OK;
}

covey_status covey_cluster_run(covey_comm *comm, const covey_operation *batch, int count, covey_request *request)
{
    cluster_engine *engine = engine_of(comm);
    COVEY_TRY(take_over(engine));
    return hand_back(engine, request != NULL ? submit(engine, batch, count, request)
                                             : run_blocking(engine, batch, count, NULL));
}

covey_status covey_cluster_probe(covey_comm *comm, int peer, int64_t tag)
{
    cluster_engine *engine = engine_of(comm);
    const covey_layout *layout = covey_cluster_layout(comm);
    if (layout->host_of[peer] == layout->host_of[covey_comm_rank(comm)]) {
        return covey_host_probe(engine->progress.local, layout->local_rank_of[peer], tag);
    }
    const covey_envelope wanted = {.channel = COVEY_CHANNEL_HOST_MESSAGES, .tag = (uint64_t)tag};
    COVEY_TRY(take_over(engine));
    const covey_status status = hand_back(engine, covey_exchange_probe(engine->progress.exchange, peer, &wanted));
    summon(engine); /* it would stand aside for as long as a loop probes, and take nothing in */
    return status;
}

static covey_status exchange(covey_comm *comm, const covey_signature *signature, uint64_t timeout, const void *mine,
                             size_t bytes, void *all)
{
    covey_operation operation = covey_operation_of_exchange(mine, bytes, all, covey_comm_size(comm), timeout);
    if (bytes == 0) {
        operation.verb = COVEY_VERB_BARRIER; /* an all-gather of nothing might wait for nobody */
    }
    cluster_engine *engine = engine_of(comm);
    COVEY_TRY(take_over(engine));
    return hand_back(engine, run_blocking(engine, &operation, 1, signature));
}

covey_status covey_cluster_engine_attach(covey_comm *comm, const covey_cluster_guest *guest)
{
    cluster_engine *engine = engine_of(comm);
    COVEY_TRY(take_over(engine));
    const bool is_welcome = guest != NULL && engine->progress.failure == COVEY_OK;
    engine->progress.guest = is_welcome ? *guest : (covey_cluster_guest){0};
    engine->progress.guest_rest = is_welcome ? 0 : COVEY_NEVER;
    return hand_back(engine, guest == NULL || is_welcome ? COVEY_OK : covey_health_check(comm));
}

void covey_cluster_engine_wake(covey_comm *comm)
{
    wake_all(engine_of(comm));
}

const covey_planner *covey_cluster_engine_planner(const covey_comm *comm)
{
    return engine_of(comm)->progress.planner;
}

covey_transport_counters covey_cluster_engine_counters(covey_comm *comm)
{
    cluster_engine *engine = engine_of(comm);
    covey_transport_counters counters = {0};
    if (take_over(engine) == COVEY_OK) {
        counters = engine->progress.transport->counters;
        hand_back(engine, COVEY_OK);
    }
    return counters;
}

covey_status covey_cluster_engine_lend(covey_comm *comm, void (*visit)(covey_transport *transport, void *context),
                                       void *context)
{
    cluster_engine *engine = engine_of(comm);
    COVEY_TRY(take_over(engine));
    visit(engine->progress.transport, context);
    return hand_back(engine, COVEY_OK);
}

static covey_status engine_synchronize(covey_comm *comm)
{
    cluster_engine *engine = engine_of(comm);
    COVEY_TRY(take_over(engine));
    return hand_back(engine, covey_cluster_progress_has_work(&engine->progress) ? wait_for(engine, NULL) : COVEY_OK);
}

static void stop_thread(cluster_engine *engine)
{
    if (!engine->has_thread || take_over(engine) != COVEY_OK) {
        return;
    }
    engine->is_stopping = true;
    hand_back(engine, COVEY_OK);
    summon(engine);
    pthread_join(engine->thread, NULL);
    engine->has_thread = false;
}

/* Comes after the guest's own finish, since modules finish in reverse. */
static covey_status engine_finish(covey_comm *comm)
{
    cluster_engine *engine = engine_of(comm);
    covey_cluster_progress *progress = &engine->progress;
    const covey_status status = engine_synchronize(comm);
    stop_thread(engine);
    if (atomic_load(progress->health) == 0) {
        progress->transport->ops->depart(progress->transport, covey_deadline(DEPARTURE_PATIENCE));
    } else {
        covey_cluster_progress_fail(progress, covey_health_check(comm));
    }
    return status;
}

static bool is_unfinished(void *context)
{
    const cluster_engine *engine = context;
    return atomic_load_explicit(&engine->progress.is_unfinished, memory_order_relaxed);
}

static void free_engine(cluster_engine *engine)
{
    pthread_mutex_destroy(&engine->lock);
    free(engine);
}

static void engine_close(covey_comm *comm)
{
    cluster_engine *engine = engine_of(comm);
    stop_thread(engine);
    covey_call_set_exchanger(comm, NULL);
    covey_cluster_progress_close(&engine->progress);
    free_engine(engine);
    covey_comm_set_state(comm, COVEY_MODULE_HOST, NULL);
}

static covey_status engine_open(covey_comm *comm, covey_comm *parent)
{
    (void)parent;
    cluster_engine *engine = calloc(1, sizeof *engine);
    if (engine == NULL) {
        return covey_fail_memory();
    }
    pthread_mutexattr_t attributes;
    pthread_mutexattr_init(&attributes);
    pthread_mutexattr_settype(&attributes, PTHREAD_MUTEX_ERRORCHECK);
    pthread_mutex_init(&engine->lock, &attributes);
    pthread_mutexattr_destroy(&attributes);

    covey_status status = covey_cluster_progress_open(&engine->progress, comm, wake_driver, engine);
    if (status != COVEY_OK) {
        free_engine(engine);
        return status;
    }
    covey_comm_set_state(comm, COVEY_MODULE_HOST, engine);
    status = covey_thread_start(&engine->thread, "covey-network", run_in_background, engine);
    engine->has_thread = status == COVEY_OK;
    status = status == COVEY_OK ? covey_health_watch(comm, is_unfinished, engine) : status;
    if (status != COVEY_OK) {
        engine_close(comm);
        return status;
    }
    covey_cluster_set_waker(comm, COVEY_MODULE_HOST, wake_all, engine);
    covey_call_set_exchanger(comm, exchange);
    return COVEY_OK;
}

const covey_module_ops covey_cluster_engine_module = {
    .open = engine_open,
    .synchronize = engine_synchronize,
    .finish = engine_finish,
    .close = engine_close,
};
