/* From a rendezvous to a communicator. Ranks meet twice in the new segment: once all are seated, and once all have
 * opened their modules, so that creation succeeds on every rank or on none. */
#include <stdlib.h>
#include <string.h>

#include "base/log.h"
#include "bootstrap/broker.h"
#include "comm/cluster.h"
#include "comm/portrait.h"
#include "comm/state.h"

/* The largest page of the supported machines. */
#define AREA_ALIGNMENT ((size_t)64 << 10)

static size_t align_area(size_t bytes)
{
    return (bytes + AREA_ALIGNMENT - 1) & ~(AREA_ALIGNMENT - 1);
}

static size_t lay_out(const covey_comm *comm, size_t offsets[COVEY_MODULE_COUNT])
{
    size_t bytes = align_area(sizeof(covey_header) + (size_t)comm->size * sizeof(covey_seat));
    for (int module = 0; module < COVEY_MODULE_COUNT; module++) {
        offsets[module] = bytes;
        bytes += align_area(comm->blueprint.modules[module]->area_bytes(comm->size));
    }
    return bytes;
}

static covey_status map_segment(covey_comm *comm, int descriptor)
{
    size_t offsets[COVEY_MODULE_COUNT];
    void *segment = NULL;
    COVEY_TRY(covey_mapping_acquire(descriptor, lay_out(comm, offsets), &comm->mapping, &segment));
    for (int module = 0; module < COVEY_MODULE_COUNT; module++) {
        comm->areas[module] = (char *)segment + offsets[module];
    }
    covey_health_connect(comm, segment);
    return COVEY_OK;
}

/* Fails for the ranks that have not reached `stage`: those that are gone, or if `expired` all of them. */
static covey_status blame_absent(covey_comm *comm, covey_stage stage, bool expired)
{
    int ranks[COVEY_ERROR_MAX_RANKS];
    int count = 0;
    for (int rank = 0; rank < comm->size && count < COVEY_ERROR_MAX_RANKS; rank++) {
        const bool gone = covey_health_has_closed(comm, rank); /* read first: a rank arrives before it leaves */
        if (comm->header->seats[rank].stage >= stage) {
            continue;
        }
        const int named = covey_outer_rank(comm, rank);
        if (gone) {
            return covey_fail_cause(COVEY_ERROR_PEER_LOST,
                                    covey_health_has_vanished(comm, rank) ? COVEY_CAUSE_DIED : COVEY_CAUSE_LEFT, &named,
                                    1, "during creation, rank %d %s", named, covey_health_departure(comm, rank));
        }
        ranks[count++] = named;
    }
    if (!expired || count == 0) {
        return COVEY_OK;
    }
    return covey_fail_late(COVEY_CAUSE_STALLED, ranks, count, "", "creation timed out");
}

static bool have_all_reached(const covey_comm *comm, covey_stage stage)
{
    for (int rank = 0; rank < comm->size; rank++) {
        if (comm->header->seats[rank].stage < stage) {
            return false;
        }
    }
    return true;
}

static void arrive(covey_comm *comm, covey_stage stage)
{
    covey_header *header = comm->header;
    header->seats[comm->rank].stage = stage; /* publishes the seat; pairs with the loads in have_all_reached */
    if (++header->arrivals == (uint32_t)comm->size * stage) {
        covey_futex_wake(&header->arrivals);
    }
}

static covey_status await_all(covey_comm *comm, covey_stage stage, uint64_t deadline)
{
    covey_header *header = comm->header;
    for (uint32_t arrivals = header->arrivals; !have_all_reached(comm, stage); arrivals = header->arrivals) {
        COVEY_TRY(covey_comm_oversee(comm));
        COVEY_TRY(covey_health_poll_interrupt(comm));
        /* A peer may already have finished creation and then aborted, which does not undo creation here. */
        if (header->failure != 0 && !have_all_reached(comm, stage)) {
            return covey_health_check(comm);
        }
        COVEY_TRY(blame_absent(comm, stage, covey_now() >= deadline));
        covey_futex_wait(&header->arrivals, arrivals, COVEY_POLL_INTERVAL);
    }
    return COVEY_OK;
}

int covey_cores_each(const uint64_t *first, size_t stride, int count)
{
    int cores = 0;
    for (int word = 0; word < COVEY_CORE_WORDS; word++) {
        uint64_t usable = 0;
        for (int rank = 0; rank < count; rank++) {
            usable |= first[(size_t)rank * stride / sizeof *first + (size_t)word];
        }
        cores += __builtin_popcountll(usable);
    }
    return cores / count;
}

/* Makes an error of this rank's alone fit to be every rank's. */
static covey_status blame_self(const covey_comm *comm, covey_status status)
{
    if (status == COVEY_OK || status == COVEY_ERROR_INTERRUPTED || comm->failed) {
        return status;
    }
    const covey_error cause = *covey_error_current();
    const int rank = covey_outer_rank(comm, comm->rank);
    return covey_fail_ranks(status, &rank, 1, "creation failed on rank %d: %s", rank, cause.message);
}

static covey_status take_seat(covey_comm *comm)
{
    covey_liveness_describe_self(&comm->header->seats[comm->rank]);
    comm->header->seats[comm->rank].badge = comm->blueprint.badge;
    if (comm->rank == 0) {
        COVEY_TRY(covey_random(&comm->header->id, sizeof comm->header->id));
    }
    return covey_monitor_add(comm);
}

static covey_status open_modules(covey_comm *comm, covey_comm *parent)
{
    const covey_blueprint *blueprint = &comm->blueprint;
    for (; comm->open_modules < COVEY_MODULE_COUNT; comm->open_modules++) {
        const covey_module_ops *ops = covey_comm_module(comm, comm->open_modules);
        COVEY_TRY(ops->open ? ops->open(comm, parent) : COVEY_OK);
    }
    return blueprint->device >= 0 && !comm->cluster ? blueprint->attach(comm, blueprint->device) : COVEY_OK;
}

covey_status covey_comm_open_modules(covey_comm *comm, covey_comm *parent)
{
    const bool takes_local = parent && parent->cluster && !comm->cluster;
    return blame_self(comm, open_modules(comm, takes_local ? covey_cluster_local(parent) : parent));
}

/* The context of the join's callbacks. */
typedef struct seating {
    covey_comm *comm;
    covey_status (*poll)(void *context);
    void *context;
    uint64_t deadline; /* for the other ranks' seats, once this rank has its own */
} seating;

static covey_status poll_join(void *context)
{
    const seating *self = context;
    COVEY_TRY(self->poll(self->context));
    return self->comm->header ? blame_absent(self->comm, COVEY_STAGE_SEATED, covey_now() >= self->deadline) : COVEY_OK;
}

/* From here on, this rank's lifeline shows its death. */
static covey_status settle(void *context, int descriptor)
{
    seating *self = context;
    covey_comm *comm = self->comm;
    COVEY_TRY(map_segment(comm, descriptor));
    /* Posted before the connection ends, which rank 0 would otherwise take for a death. */
    COVEY_TRY(covey_health_fail(comm, blame_self(comm, take_seat(comm))));
    self->deadline = covey_deadline(comm->blueprint.settings.connect_timeout);
    arrive(comm, COVEY_STAGE_SEATED);
    return COVEY_OK;
}

static covey_status expect_seated(void *context, int rank)
{
    const covey_comm *comm = ((const seating *)context)->comm;
    if (comm->header->seats[rank].stage >= COVEY_STAGE_SEATED) {
        return COVEY_OK;
    }
    const int named = covey_outer_rank(comm, rank);
    return covey_fail_cause(COVEY_ERROR_PEER_LOST, COVEY_CAUSE_DIED, &named, 1,
                            "during creation, rank %d died, gave up, or could not map the communicator's memory",
                            named);
}

static covey_status finish_forming(covey_comm *comm, covey_comm *parent, uint64_t seating_deadline)
{
    COVEY_TRY(await_all(comm, COVEY_STAGE_SEATED, seating_deadline));
    comm->id = comm->header->id;
    if (!comm->outer && !comm->lineage) {
        COVEY_TRY(blame_self(comm, covey_lineage_found(comm, &comm->header->seats->badge, sizeof(covey_seat))));
    }
    if (!comm->outer || !covey_cluster_access(comm->outer)->is_loopback) {
        comm->cores_each = covey_cores_each(comm->header->seats->cores, sizeof(covey_seat), comm->size);
    }
    COVEY_TRY(covey_comm_open_modules(comm, parent));
    COVEY_TRY(covey_health_check(comm)); /* a rank that has given up waiting for this one must not fail alone */
    arrive(comm, COVEY_STAGE_OPEN);
    return await_all(comm, COVEY_STAGE_OPEN, covey_deadline(comm->blueprint.settings.connect_timeout));
}

covey_status covey_comm_form(covey_comm *comm, const covey_rendezvous *rendezvous, covey_comm *parent,
                             covey_status (*poll)(void *context), void *context)
{
    size_t offsets[COVEY_MODULE_COUNT];
    seating self = {.comm = comm, .poll = poll, .context = context};
    const covey_join join = {.settings = &comm->blueprint.settings,
                             .timeout = comm->blueprint.settings.connect_timeout,
                             .shared_bytes = lay_out(comm, offsets),
                             .names = comm->outer ? covey_cluster_local_ranks(comm->outer) : NULL,
                             .poll = poll_join,
                             .settle = settle,
                             .released = expect_seated,
                             .context = &self};
    int descriptor = -1;
    COVEY_TRY(covey_bootstrap_join(rendezvous, &join, &descriptor));
    covey_descriptor_close(descriptor);
    const covey_status status = finish_forming(comm, parent, self.deadline);
    if (status != COVEY_OK) {
        covey_rendezvous_abandon(rendezvous);
    }
    return status;
}

/* Ends creation. What a failed one has built stays until close, since other threads may hold the handle. */
covey_status covey_comm_conclude(covey_comm *comm, covey_status status)
{
    if (status != COVEY_OK) {
        status = covey_health_fail(comm, status);
    } else {
        covey_portrait_open(comm);
    }
    covey_comm_set_phase(comm, status == COVEY_OK ? COVEY_PHASE_READY : COVEY_PHASE_STILLBORN);
    return status;
}

/* Closes a communicator that its caller never saw, and returns the thread's error as it was. */
covey_status covey_comm_discard(covey_comm *comm, covey_status status)
{
    const covey_error cause = *covey_error_current();
    comm->phase = COVEY_PHASE_STILLBORN;
    covey_comm_destroy(comm);
    covey_error_restore(&cause);
    return status;
}

static covey_status poll_creation(void *comm)
{
    return covey_health_poll(comm);
}

static covey_status meet(covey_comm *comm, const covey_rendezvous *rendezvous)
{
    const covey_join join = {.settings = &comm->blueprint.settings,
                             .timeout = comm->blueprint.settings.connect_timeout,
                             .poll = poll_creation,
                             .context = comm};
    covey_joined joined;
    COVEY_TRY(covey_broker_join(rendezvous, &join, &joined));
    const covey_status status = covey_cluster_form(comm, &joined, NULL, poll_creation, comm);
    if (status != COVEY_OK && memcmp(&joined.local, rendezvous, sizeof *rendezvous) != 0) {
        covey_rendezvous_abandon(rendezvous);
    }
    return status;
}

static covey_status found(covey_comm *comm, const covey_rendezvous *rendezvous)
{
    return covey_comm_conclude(comm, meet(comm, rendezvous));
}

typedef struct creation {
    covey_comm *comm;
    covey_creator create;
    covey_rendezvous rendezvous;
} creation;

static void *create_in_background(void *argument)
{
    creation *job = argument;
    job->create(job->comm, &job->rendezvous);
    free(job);
    return NULL;
}

static covey_status start_in_background(covey_comm *comm, covey_creator create, const covey_rendezvous *rendezvous)
{
    creation *job = malloc(sizeof *job);
    if (!job) {
        return covey_fail_memory();
    }
    *job = (creation){comm, create, *rendezvous};
    const covey_status status = covey_thread_start(&comm->creator, "covey-create", create_in_background, job);
    if (status != COVEY_OK) {
        free(job);
        return status;
    }
    comm->has_creator = true;
    return COVEY_IN_PROGRESS;
}

covey_status covey_comm_create_by(covey_comm *made, covey_creator create, const covey_rendezvous *rendezvous,
                                  covey_comm **comm)
{
    const covey_status status = covey_comm_flags(made) & COVEY_CONFIG_NONBLOCKING
                                    ? start_in_background(made, create, rendezvous)
                                    : create(made, rendezvous);
    if (status != COVEY_OK && status != COVEY_IN_PROGRESS) {
        return covey_comm_discard(made, status);
    }
    *comm = made;
    return status;
}

covey_status covey_comm_start(const covey_blueprint *blueprint, const covey_rendezvous *rendezvous, covey_comm **comm)
{
    const covey_badge *badge = &blueprint->badge;
    if (badge->job == 0 || (badge->rank == rendezvous->rank && badge->size == rendezvous->size)) {
        covey_log_note_rank(rendezvous->rank); /* in other cases only the lineage tells */
    }
    covey_comm *made = NULL;
    COVEY_TRY(covey_comm_allocate(blueprint, rendezvous->rank, rendezvous->size, &made));
    return covey_comm_create_by(made, found, rendezvous, comm);
}
