/* Windows: a region on every rank, made and freed together. A window is shared on all ranks or on none.
 * Every step that can fail on one rank ends in an exchange of verdicts, so that no rank is left waiting. */
#include "comm/window.h"

#include <stdio.h>
#include <stdlib.h>

#include "base/log.h"
#include "comm/call.h"
#include "comm/health.h"
#include "comm/lifecycle.h"
#include "comm/region_state.h"

typedef struct window_part {
    void *memory;
    size_t bytes;
    covey_view *view; /* a reference, if the mapping may outlive the region */
} window_part;

struct covey_window {
    covey_region_user user;
    _Atomic int references; /* the handle's, and those of covey_window_retain */
    covey_comm *_Atomic comm;
    uint64_t process;
    uint64_t number; /* among the communicator's windows; the same on all ranks */
    int rank, size, device;
    bool is_shared;
    uint32_t index; /* of this rank's region, or 0 */
    covey_allocation *allocation;
    window_part parts[];
};

typedef struct verdict {
    covey_status failure;
    bool is_unshared;
    unsigned kinds;
    uint32_t index;
    uint64_t bytes;
    char reason[232];
} verdict;

static verdict verdict_of(covey_status failure, covey_status sharing)
{
    verdict mine = {.failure = failure, .is_unshared = sharing != COVEY_OK};
    if (failure != COVEY_OK || sharing != COVEY_OK) {
        (void)snprintf(mine.reason, sizeof mine.reason, "%.*s", (int)sizeof mine.reason - 1,
                       covey_error_current()->message);
    }
    return mine;
}

static covey_status exchange(covey_comm *comm, const verdict *mine, verdict *all)
{
    const covey_signature signature = {.verb = COVEY_VERB_WINDOW_CREATE};
    COVEY_TRY(covey_call_exchange(comm, &signature, covey_comm_settings(comm)->timeout, mine, sizeof *mine, all));
    for (int rank = 0; rank < covey_comm_size(comm); rank++) {
        if (all[rank].failure != COVEY_OK) {
            return covey_fail_ranks(all[rank].failure, &rank, 1, "rank %d cannot make its part of the window: %s", rank,
                                    all[rank].reason);
        }
    }
    return COVEY_OK;
}

static covey_status fail_for_kinds(covey_comm *comm, const verdict *all)
{
    int sides[2][COVEY_ERROR_MAX_RANKS];
    int counts[2] = {0, 0};
    for (int rank = 0; rank < covey_comm_size(comm); rank++) {
        const int side = all[rank].kinds == COVEY_MEMORY_GPU;
        if (all[rank].kinds != (COVEY_MEMORY_HOST | COVEY_MEMORY_GPU) && counts[side] < COVEY_ERROR_MAX_RANKS) {
            sides[side][counts[side]++] = rank;
        }
    }
    char names[2][512];
    const int fewer = counts[1] <= counts[0];
    return covey_health_fail(comm,
                             covey_fail_ranks(COVEY_ERROR_MISMATCH, sides[fewer], counts[fewer],
                                              "window disagrees: %s passed host memory, %s passed GPU memory",
                                              covey_format_ranks(names[0], sizeof names[0], sides[0], counts[0]),
                                              covey_format_ranks(names[1], sizeof names[1], sides[1], counts[1])));
}

static covey_status agree_on_kind(covey_comm *comm, const covey_window_plan *plan, verdict *all, covey_memory *kind)
{
    verdict mine = verdict_of(plan->status, COVEY_OK);
    mine.kinds = plan->kinds;
    COVEY_TRY(exchange(comm, &mine, all));
    unsigned common = plan->kinds;
    for (int rank = 0; rank < covey_comm_size(comm); rank++) {
        common &= all[rank].kinds;
    }
    if (common == 0) {
        return fail_for_kinds(comm, all);
    }
    *kind = common & COVEY_MEMORY_HOST ? COVEY_MEMORY_HOST : COVEY_MEMORY_GPU;
    return *kind == COVEY_MEMORY_GPU ? covey_health_fail(comm, plan->connect_gpus(comm)) : COVEY_OK;
}

static verdict make_own_part(covey_window *window, const covey_window_plan *plan, covey_memory kind)
{
    covey_regions *regions = covey_regions_of(window->comm);
    window_part *part = &window->parts[window->rank];
    part->memory = plan->memory;
    if (plan->bytes == 0) {
        return verdict_of(COVEY_OK, COVEY_OK);
    }
    if (plan->allocate) {
        covey_cuda_device *device = kind == COVEY_MEMORY_GPU ? covey_regions_device(regions) : NULL;
        const covey_status status = covey_allocation_create(device, plan->bytes, false, &window->allocation);
        if (status != COVEY_OK) {
            return verdict_of(status, COVEY_OK);
        }
        part->memory = window->allocation->memory;
    }
    verdict mine = verdict_of(COVEY_OK, covey_regions_offer(regions, part->memory, plan->bytes, kind, &window->index));
    mine.index = window->index;
    mine.bytes = plan->bytes;
    return mine;
}

static covey_status map_peers(covey_window *window, const verdict *all)
{
    covey_regions *regions = covey_regions_of(window->comm);
    covey_regions_sweep(regions);
    for (int rank = 0; rank < window->size; rank++) {
        window_part *part = &window->parts[rank];
        if (rank != window->rank && part->bytes > 0 &&
            !covey_regions_look_up(regions, rank, all[rank].index, &part->memory, &part->view)) {
            return covey_fail(COVEY_ERROR_UNAVAILABLE,
                              "it cannot map the memory of rank %d; with COVEY_LOG=info it says why", rank);
        }
    }
    return COVEY_OK;
}

/* Warns if not. */
static bool can_all_share(const covey_window *window, const verdict *all)
{
    covey_regions *regions = covey_regions_of(window->comm);
    for (int rank = 0; rank < window->size; rank++) {
        if (!all[rank].is_unshared) {
            continue;
        }
        if (window->rank == 0 && !regions->warned_of_window) {
            regions->warned_of_window = true;
            covey_log(COVEY_LOG_WARN, "a window is not shared, so calls on it stage their data. Rank %d: %s", rank,
                      all[rank].reason);
        }
        return false;
    }
    return true;
}

static covey_status build(covey_window *window, const covey_window_plan *plan, verdict *all)
{
    covey_comm *comm = window->comm;
    covey_memory kind = COVEY_MEMORY_HOST;
    COVEY_TRY(agree_on_kind(comm, plan, all, &kind));
    window->device = kind == COVEY_MEMORY_GPU ? covey_comm_device(comm) : COVEY_DEVICE_HOST;

    verdict mine = make_own_part(window, plan, kind);
    COVEY_TRY(exchange(comm, &mine, all));
    for (int rank = 0; rank < window->size; rank++) {
        window->parts[rank].bytes = all[rank].bytes;
    }
    if (!can_all_share(window, all)) {
        return COVEY_OK;
    }
    mine = verdict_of(COVEY_OK, map_peers(window, all));
    COVEY_TRY(exchange(comm, &mine, all));
    window->is_shared = can_all_share(window, all);
    return COVEY_OK;
}

static void forget_peers(covey_window *window)
{
    for (int rank = 0; rank < window->size; rank++) {
        if (rank != window->rank) {
            covey_view_release(window->parts[rank].view);
            window->parts[rank].view = NULL;
            window->parts[rank].memory = NULL;
        }
    }
}

static void withdraw_alone(covey_regions *regions, covey_window *window)
{
    if (window->index != 0 && covey_regions_withdraw(regions, window->index)) {
        covey_regions_await_unmapping(regions, window->index, false);
    }
    window->index = 0;
}

bool covey_window_is_inherited(const covey_window *window)
{
    return window->process != covey_process_id();
}

void covey_window_retain(covey_window *window)
{
    if (window) {
        window->references++;
    }
}

static void destroy(covey_window *window)
{
    forget_peers(window);
    covey_allocation_release(window->allocation);
    free(window);
}

void covey_window_release(covey_window *window)
{
    if (window && !covey_window_is_inherited(window) && atomic_fetch_sub(&window->references, 1) == 1) {
        destroy(window);
    }
}

static void drop_handle(covey_region_user *user)
{
    covey_window *window = (covey_window *)user;
    window->comm = NULL;
    covey_window_release(window);
}

covey_status covey_window_create(covey_comm *comm, const covey_window_plan *plan, covey_window **window)
{
    covey_regions *regions = covey_regions_of(comm);
    const size_t size = (size_t)regions->size;
    covey_window *made = calloc(1, sizeof *made + size * sizeof(window_part));
    verdict *all = malloc(size * sizeof *all);
    if (!made || !all) {
        free(made);
        free(all);
        return covey_health_fail(comm, covey_fail_memory());
    }
    made->user.drop = drop_handle;
    made->references = 1;
    made->comm = comm;
    made->process = covey_process_id();
    made->number = ++regions->window_count;
    made->rank = regions->rank;
    made->size = regions->size;

    const covey_status status = build(made, plan, all);
    free(all);
    if (status != COVEY_OK) {
        withdraw_alone(regions, made);
        destroy(made);
        return status;
    }
    if (!made->is_shared) {
        forget_peers(made);
        withdraw_alone(regions, made);
    } else if (made->index != 0) {
        covey_regions_activate(regions, made->index);
    }
    covey_regions_add_user(regions, &made->user);
    *window = made;
    return COVEY_OK;
}

/* Ranks that free different windows disagree on the count. */
static covey_status meet_to_free(const covey_window *window)
{
    const covey_signature signature = {.verb = COVEY_VERB_WINDOW_FREE, .count = window->number};
    return covey_call_exchange(window->comm, &signature, covey_comm_settings(window->comm)->timeout, NULL, 0, NULL);
}

/* After the first meeting no rank touches the window, and after the second all its regions are retired. */
static covey_status withdraw_together(covey_regions *regions, covey_window *window)
{
    COVEY_TRY(meet_to_free(window));
    const uint32_t index = window->index;
    const bool retired = index != 0 && covey_regions_withdraw(regions, index);
    window->index = 0;
    COVEY_TRY(meet_to_free(window));
    covey_regions_sweep(regions);
    if (retired) {
        covey_regions_await_unmapping(regions, index, true);
    }
    return COVEY_OK;
}

covey_status covey_window_destroy(covey_window *window)
{
    covey_comm *comm = window->comm;
    covey_regions *regions = covey_regions_of(comm);
    covey_status status = covey_comm_drain(comm);
    if (status == COVEY_OK) {
        status = withdraw_together(regions, window);
    } else if (*covey_health_word(comm) == 0) {
        return status; /* refused, as in a graph capture */
    }
    withdraw_alone(regions, window);
    covey_regions_remove_user(&window->user);
    drop_handle(&window->user);
    return status;
}

covey_comm *covey_window_comm(const covey_window *window)
{
    return window->comm;
}

static bool has_rank(const covey_window *window, int rank)
{
    return window && rank >= 0 && rank < window->size;
}

void *covey_window_peer(const covey_window *window, int rank)
{
    return has_rank(window, rank) && !covey_window_is_inherited(window) ? window->parts[rank].memory : NULL;
}

void *covey_window_local(const covey_window *window)
{
    return window ? covey_window_peer(window, window->rank) : NULL;
}

size_t covey_window_bytes(const covey_window *window, int rank)
{
    return has_rank(window, rank) ? window->parts[rank].bytes : 0;
}

int covey_window_device(const covey_window *window)
{
    return window ? window->device : COVEY_DEVICE_HOST;
}

int covey_window_is_shared(const covey_window *window)
{
    return window && window->is_shared;
}
