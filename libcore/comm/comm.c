/* A communicator's handle: its queries, the gate that every call passes, and its end. */
#include <stdlib.h>
#include <string.h>

#include "comm/cluster_state.h"
#include "comm/portrait.h"
#include "comm/status_roll.h"

int covey_comm_rank(const covey_comm *comm)
{
    return comm ? comm->rank : -1;
}

int covey_comm_size(const covey_comm *comm)
{
    return comm ? comm->size : 0;
}

int covey_comm_device(const covey_comm *comm)
{
    return comm ? comm->device : COVEY_DEVICE_AUTO;
}

const char *covey_comm_name(const covey_comm *comm)
{
    return comm ? comm->blueprint.name : "";
}

const char *covey_comm_last_algorithm(const covey_comm *comm)
{
    return comm ? atomic_load_explicit(&comm->algorithm, memory_order_relaxed) : "";
}

const covey_settings *covey_comm_settings(const covey_comm *comm)
{
    return &comm->blueprint.settings;
}

uint64_t covey_comm_flags(const covey_comm *comm)
{
    return comm->blueprint.flags;
}

uint64_t covey_comm_id(const covey_comm *comm)
{
    return comm->id;
}

uint64_t covey_comm_process_of(const covey_comm *comm, int rank)
{
    return comm->header->seats[rank].process;
}

int covey_comm_pid_of(const covey_comm *comm, int rank)
{
    const covey_seat *mine = &comm->header->seats[comm->rank];
    const covey_seat *seat = &comm->header->seats[rank];
    const bool same_namespace = mine->pid_namespace != 0 && seat->pid_namespace == mine->pid_namespace;
    return same_namespace || seat->process == mine->process ? seat->pid : 0;
}

uint64_t covey_comm_maker(const covey_comm *comm)
{
    return comm->maker;
}

bool covey_comm_is_crowded(const covey_comm *comm)
{
    return comm->cores_each == 0;
}

void covey_comm_set_device(covey_comm *comm, int ordinal)
{
    comm->device = ordinal;
    if (comm->outer) {
        comm->outer->device = ordinal;
    }
}

void covey_comm_set_algorithm(covey_comm *comm, const char *name)
{
    atomic_store_explicit(&comm->algorithm, name, memory_order_relaxed);
}

void *covey_comm_area(const covey_comm *comm, covey_module module)
{
    return comm->areas[module];
}

void *covey_comm_state(const covey_comm *comm, covey_module module)
{
    return comm->states[module];
}

void covey_comm_set_state(covey_comm *comm, covey_module module, void *state)
{
    comm->states[module] = state;
}

void covey_comm_blueprint(const covey_comm *comm, covey_blueprint *blueprint)
{
    *blueprint = comm->blueprint;
    /* The other flags describe one creation. */
    blueprint->flags &= COVEY_CONFIG_COPY_ENGINE | COVEY_CONFIG_LENIENT | COVEY_CONFIG_ORDER_REPLAYS;
    blueprint->device = comm->device;
}

covey_status covey_comm_allocate(const covey_blueprint *blueprint, int rank, int size, covey_comm **comm)
{
    const size_t name_bytes = strlen(blueprint->name) + 1;
    covey_comm *made = calloc(1, sizeof *made + name_bytes);
    if (!made) {
        return covey_fail_memory();
    }
    made->blueprint = *blueprint;
    made->blueprint.name = memcpy(made + 1, blueprint->name, name_bytes);
    made->phase = COVEY_PHASE_CREATING;
    made->rank = rank;
    made->size = size;
    made->device = COVEY_DEVICE_AUTO;
    made->process = covey_process_id();
    made->failure_word = &made->failed;
    made->algorithm = "";
    made->references = 1;
    made->maker = (uint64_t)pthread_self();
    pthread_mutex_init(&made->lock, NULL);
    covey_roll_add(made);
    *comm = made;
    return COVEY_OK;
}

void covey_comm_retain(covey_comm *comm)
{
    if (comm) {
        atomic_fetch_add(&comm->references, 1);
    }
}

void covey_comm_release(covey_comm *comm)
{
    while (comm && atomic_fetch_sub(&comm->references, 1) == 1) {
        covey_roll_remove(comm);
        covey_comm *referred = comm->outer ? comm->outer : comm->lender;
        if (comm->cluster) {
            covey_cluster_free(comm->cluster);
        }
        pthread_mutex_destroy(&comm->lock);
        covey_inquest_free(&comm->inquest);
        free(comm->lineage);
        free(comm->portrait);
        free(comm->stillbirth);
        free(comm);
        comm = referred;
    }
}

covey_status covey_comm_claim(covey_comm *comm)
{
    bool is_claimed = false;
    /* Pairs with the release in covey_comm_unclaim. */
    if (comm && atomic_compare_exchange_strong_explicit(&comm->is_claimed, &is_claimed, true, memory_order_acquire,
                                                        memory_order_relaxed)) {
        return COVEY_OK;
    }
    COVEY_TRY(covey_comm_validate_handle(comm, "comm_claim"));
    return covey_fail(COVEY_ERROR_STATE,
                      "rank %d's communicator is in use by another call or group; one thread at a time uses it, so "
                      "take turns, or give each thread its own with split",
                      covey_comm_rank(comm));
}

void covey_comm_unclaim(covey_comm *comm)
{
    if (comm) {
        atomic_store_explicit(&comm->is_claimed, false, memory_order_release);
    }
}

bool covey_comm_is_closed(const covey_comm *comm)
{
    return comm->phase == COVEY_PHASE_CLOSED;
}

bool covey_comm_is_inherited(const covey_comm *comm)
{
    return comm->process != covey_process_id();
}

bool covey_comm_is_creating(const covey_comm *comm)
{
    return comm->phase == COVEY_PHASE_CREATING;
}

bool covey_comm_is_open(const covey_comm *comm)
{
    const uint32_t phase = comm->phase;
    return phase == COVEY_PHASE_READY || phase == COVEY_PHASE_LENT;
}

covey_status covey_comm_validate_handle(const covey_comm *comm, const char *function)
{
    if (!comm) {
        return covey_fail(COVEY_ERROR_ARGUMENT, "%s: the communicator is NULL; check the status of its creation",
                          function);
    }
    if (covey_comm_is_inherited(comm)) {
        return covey_fail(COVEY_ERROR_STATE,
                          "%s: this communicator belongs to the process that forked this one; create a new one here",
                          function);
    }
    return COVEY_OK;
}

covey_status covey_comm_validate(const covey_comm *comm, const char *function)
{
    COVEY_TRY(covey_comm_validate_handle(comm, function));
    if (covey_comm_is_closed(comm)) {
        return covey_fail(COVEY_ERROR_STATE, "%s: rank %d's communicator has been closed; create a new one", function,
                          comm->rank);
    }
    return COVEY_OK;
}

void covey_comm_set_phase(covey_comm *comm, covey_phase phase)
{
    comm->phase = phase;
    covey_futex_wake(&comm->phase);
}

covey_status covey_comm_lend(covey_comm *comm, const char *name, void *(*run)(void *), void *argument)
{
    if (comm->has_creator) {
        pthread_join(comm->creator, NULL);
    }
    comm->phase = COVEY_PHASE_LENT;
    const covey_status status = covey_thread_start(&comm->creator, name, run, argument);
    comm->has_creator = status == COVEY_OK;
    if (status != COVEY_OK) {
        comm->phase = COVEY_PHASE_READY;
    }
    return status;
}

covey_status covey_comm_check_birth(covey_comm *comm)
{
    const uint32_t phase = comm->phase;
    if (comm->is_provisional && phase == COVEY_PHASE_CREATING) {
        return COVEY_IN_PROGRESS;
    }
    if (phase != COVEY_PHASE_STILLBORN || !comm->stillbirth) {
        return COVEY_OK;
    }
    comm->reported = true;
    return covey_error_restore(comm->stillbirth);
}

covey_status covey_comm_await(covey_comm *comm)
{
    bool interrupted = false;
    for (uint32_t phase = comm->phase; phase == COVEY_PHASE_CREATING || phase == COVEY_PHASE_LENT;
         phase = comm->phase) {
        covey_futex_wait(&comm->phase, phase, COVEY_POLL_INTERVAL);
        interrupted = interrupted || covey_health_poll_interrupt(comm) != COVEY_OK;
    }
    return interrupted ? COVEY_ERROR_INTERRUPTED : COVEY_OK;
}

void covey_comm_count_backlog(covey_comm *comm, int change)
{
    if ((comm->backlog += (uint32_t)change) == 0) {
        covey_futex_wake(&comm->backlog);
    }
}

bool covey_comm_has_backlog(const covey_comm *comm)
{
    return comm->backlog != 0;
}

/* Its waits have deadlines, and end with a failure, which an interrupt is. */
static covey_status await_backlog(covey_comm *comm)
{
    covey_status status = COVEY_OK;
    covey_stance_count_blocked(comm, 1);
    for (uint32_t left = comm->backlog; left != 0; left = comm->backlog) {
        covey_futex_wait(&comm->backlog, left, COVEY_POLL_INTERVAL);
        status = status == COVEY_OK && comm->backlog != 0 ? covey_health_poll_interrupt(comm) : status;
    }
    covey_stance_count_blocked(comm, -1);
    return status;
}

covey_status covey_comm_enter(covey_comm *comm)
{
    COVEY_TRY(comm->backlog != 0 ? await_backlog(comm) : COVEY_OK);
    return covey_comm_enter_beside(comm);
}

covey_status covey_comm_enter_beside(covey_comm *comm)
{
    if (comm->phase != COVEY_PHASE_READY) {
        COVEY_TRY(covey_comm_await(comm));
        if (comm->phase == COVEY_PHASE_CLOSED) {
            return covey_fail(COVEY_ERROR_STATE, "the communicator has been closed; end a group before closing it");
        }
        COVEY_TRY(covey_comm_check_birth(comm));
    }
    COVEY_TRY(covey_health_check(comm));
    /* As covey_health_catch_up, but for the price of a load, since no close overlaps the start of a call. */
    return comm->cluster ? covey_health_check(comm->cluster->local) : COVEY_OK;
}

const covey_module_ops *covey_comm_module(const covey_comm *comm, int module)
{
    static const covey_module_ops empty;
    const covey_module_ops *ops = (comm->cluster ? comm->blueprint.cluster_modules : comm->blueprint.modules)[module];
    return ops ? ops : &empty;
}

/* The communicator whose modules come after this one's, or NULL. */
static covey_comm *inner_of(const covey_comm *comm)
{
    return comm->cluster ? comm->cluster->local : NULL;
}

covey_status covey_comm_drain_modules(covey_comm *comm)
{
    covey_status outcome = COVEY_OK;
    covey_error first;
    if (comm->backlog != 0) {
        (void)await_backlog(comm); /* the caller counts interrupts */
    }
    for (covey_comm *level = comm; level; level = inner_of(level)) {
        for (int module = 0; module < level->open_modules; module++) {
            const covey_module_ops *ops = covey_comm_module(level, module);
            const covey_status status = ops->synchronize ? ops->synchronize(level) : COVEY_OK;
            if (status != COVEY_OK && outcome == COVEY_OK) {
                outcome = status;
                first = *covey_error_current();
            }
        }
    }
    return outcome == COVEY_OK ? COVEY_OK : covey_error_restore(&first);
}

covey_status covey_comm_drain(covey_comm *comm)
{
    const uint32_t interrupt_count = comm->interrupt_count;
    covey_comm_await(comm);
    covey_stance_count_blocked(comm, 1);
    const covey_status outcome = covey_comm_drain_modules(comm);
    covey_stance_count_blocked(comm, -1);
    /* A module goes on waiting after an interrupt, until its calls have ended, and then sees only the abort. */
    if (comm->interrupt_count != interrupt_count) {
        return covey_health_fail_interrupted(comm);
    }
    COVEY_TRY(covey_comm_check_birth(comm));
    covey_health_catch_up(comm);
    return outcome == COVEY_OK ? covey_health_check(comm) : outcome;
}

/* A holder counts itself and then reads the phase; close sets the phase and then reads the count. */
void covey_comm_hold_open(covey_comm *comm)
{
    covey_comm_retain(comm);
    comm->holds++;
}

void covey_comm_let_close(covey_comm *comm)
{
    comm->holds--;
    covey_comm_release(comm);
}

/* Returns the first failure, which may be `status`. A cluster's modules send through the engine, so it finishes last.
 */
static covey_status finish_modules(covey_comm *comm, covey_status status)
{
    for (int turn = 0; turn < comm->open_modules; turn++) {
        const covey_module_ops *ops = covey_comm_module(comm, comm->cluster ? comm->open_modules - 1 - turn : turn);
        if (ops->finish) {
            const covey_error earlier = *covey_error_current();
            const covey_status finished = ops->finish(comm);
            status = status == COVEY_OK ? finished : covey_error_restore(&earlier);
        }
    }
    return status;
}

/* Afterwards neither another thread's abort nor the monitor calls the modules. */
static void stop_work(covey_comm *comm)
{
    comm->phase = COVEY_PHASE_CLOSED;
    while (comm->holds != 0) {
        covey_sleep(COVEY_MILLISECOND / 10);
    }
    covey_monitor_drop_watchers(comm);
}

static void close_modules(covey_comm *comm)
{
    while (comm->open_modules > 0) {
        const covey_module_ops *ops = covey_comm_module(comm, --comm->open_modules);
        if (ops->close) {
            ops->close(comm);
        }
    }
}

static void dismantle(covey_comm *comm)
{
    close_modules(comm);
    covey_header *header = comm->header;
    if (header) {
        header->seats[comm->rank].presence = COVEY_CLOSED;
        covey_monitor_remove(comm);
        covey_health_disconnect(comm);
        covey_mapping_release(comm->mapping);
    }
}

covey_status covey_comm_destroy(covey_comm *comm)
{
    if (covey_health_is_in_callback(comm)) {
        return covey_fail(COVEY_ERROR_STATE, "comm_close: a callback cannot close the communicator whose work it "
                                             "interrupted; abort it here, and close it afterwards");
    }
    if (atomic_exchange(&comm->is_closing, true)) {
        return COVEY_OK;
    }
    if (comm->phase == COVEY_PHASE_CREATING) {
        covey_comm_give_up(comm);
    }
    const bool was_reported = comm->reported;
    covey_status status = covey_comm_drain(comm);
    for (covey_comm *level = comm; level; level = inner_of(level)) {
        status = finish_modules(level, status);
    }
    covey_error outcome;
    outcome.status = COVEY_OK;
    /* That the others have moved on to a new one is no fault of a rank that they left out. */
    const bool is_superseded = status == COVEY_ERROR_REVOKED && covey_error_current()->rank_count == 0;
    if (status != COVEY_OK && !is_superseded && (!was_reported || status == COVEY_ERROR_INTERRUPTED)) {
        outcome = *covey_error_current();
    }
    if (comm->has_creator) {
        pthread_join(comm->creator, NULL);
    }
    covey_roll_remove(comm);
    stop_work(comm);
    if (comm->cluster) {
        covey_cluster_drop_wakers(comm);
        close_modules(comm);
        stop_work(comm->cluster->local);
        dismantle(comm->cluster->local);
        covey_cluster_close(comm->cluster);
    } else {
        dismantle(comm);
    }
    covey_portrait_close(comm);
    covey_comm_release(comm);
    return outcome.status == COVEY_OK ? COVEY_OK : covey_error_restore(&outcome);
}
