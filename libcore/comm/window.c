/* Windows: a region on every rank, made and freed together. A window is shared on all ranks or on none.
 * Across hosts that means within each host, and for each domain apart within that. The exchanges are the whole job's.
 * Every step that can fail on one rank ends in an exchange of verdicts, so that no rank is left waiting. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/log.h"
#include "comm/call.h"
#include "comm/health.h"
#include "comm/lifecycle.h"
#include "comm/window_state.h"
#include "cuda/vacancy.h"
#include "transport/transport.h"

typedef struct covey_window_verdict {
    covey_status failure;
    bool is_unshared, is_registered, needs_one_type, has_left_slots;
    int32_t type;
    unsigned kinds;
    uint32_t index;
    uint64_t address, bytes;
    uint64_t tag;
    uint64_t process, keeper;
    char reason[COVEY_WINDOW_NOTE_BYTES]; /* or, if all is well, a label or an attachment's note */
} verdict;

_Static_assert(COVEY_WINDOW_LABEL_BYTES <= COVEY_WINDOW_NOTE_BYTES, "a label travels as a note");

static verdict verdict_of(covey_status failure, covey_status sharing)
{
    verdict mine = {.failure = failure, .is_unshared = sharing != COVEY_OK};
    if (failure != COVEY_OK || sharing != COVEY_OK) {
        (void)snprintf(mine.reason, sizeof mine.reason, "%.*s", (int)sizeof mine.reason - 1,
                       covey_error_current()->message);
    }
    return mine;
}

static covey_status exchange(covey_window *window, const verdict *mine)
{
    covey_comm *comm = window->comm;
    verdict *all = window->verdicts;
    const covey_signature signature = {.verb = COVEY_VERB_WINDOW_CREATE};
    covey_status status =
        covey_call_exchange(comm, &signature, covey_comm_settings(comm)->timeout, mine, sizeof *mine, all);
    for (int rank = 0; rank < window->size && status == COVEY_OK; rank++) {
        if (all[rank].failure != COVEY_OK) {
            status = covey_fail_ranks(all[rank].failure, &rank, 1, "rank %d cannot make its part of the window: %s",
                                      rank, all[rank].reason);
        }
    }
    window->has_failed_together = status != COVEY_OK;
    return status;
}

covey_status covey_window_exchange(covey_window *window, const void *mine, size_t bytes, void *all)
{
    verdict carrier = {.failure = COVEY_OK};
    if (bytes > 0) {
        memcpy(carrier.reason, mine, bytes);
    }
    COVEY_TRY(exchange(window, &carrier));
    for (int rank = 0; rank < window->size && bytes > 0; rank++) {
        memcpy((char *)all + (size_t)rank * bytes, window->verdicts[rank].reason, bytes);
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

static covey_status check_tags(const covey_window *window)
{
    const verdict *all = window->verdicts;
    for (int rank = 1; rank < window->size; rank++) {
        if (all[rank].tag == all[0].tag) {
            continue;
        }
        const bool are_flows = all[0].tag != 0 && all[rank].tag != 0;
        return covey_health_fail(
            window->comm, covey_fail_ranks(COVEY_ERROR_MISMATCH, (int[]){0, rank}, 2,
                                           "window disagrees: ranks 0 and %d asked for %s; all must ask alike", rank,
                                           are_flows ? "flows with different configs" : "a window and a flow"));
    }
    return COVEY_OK;
}

static covey_status check_types(const covey_window *window)
{
    const verdict *all = window->verdicts;
    bool needs_one_type = false;
    for (int rank = 0; rank < window->size; rank++) {
        needs_one_type |= all[rank].needs_one_type;
    }
    for (int rank = 0, first = -1; rank < window->size && needs_one_type; rank++) {
        if (all[rank].type == COVEY_TYPE_NONE) {
            continue;
        }
        first = first < 0 ? rank : first;
        if (all[rank].type != all[first].type) {
            return covey_health_fail(
                window->comm,
                covey_fail_ranks(COVEY_ERROR_MISMATCH, (int[]){first, rank}, 2,
                                 "window disagrees: rank %d has elements of %s and rank %d of %s; use one type on all",
                                 first, covey_type_name((covey_type)all[first].type), rank,
                                 covey_type_name((covey_type)all[rank].type)));
        }
    }
    return COVEY_OK;
}

static covey_status take_descriptions(covey_window *window)
{
    for (int rank = 0; rank < window->size; rank++) {
        const verdict *theirs = &window->verdicts[rank];
        covey_window_part *part = &window->parts[rank];
        part->type = theirs->type;
        if (theirs->reason[0] == '\0') {
            continue;
        }
        part->label = strndup(theirs->reason, COVEY_WINDOW_LABEL_BYTES - 1);
        if (!part->label) {
            return covey_health_fail(window->comm, covey_fail_memory());
        }
    }
    return COVEY_OK;
}

static covey_status agree_on_kind(covey_window *window, const covey_window_plan *plan)
{
    covey_comm *comm = window->comm;
    verdict mine = verdict_of(plan->status, COVEY_OK);
    mine.kinds = plan->kinds;
    mine.tag = plan->tag;
    mine.type = plan->has_type ? (int32_t)plan->type : COVEY_TYPE_NONE;
    mine.needs_one_type = plan->needs_one_type;
    mine.has_left_slots = covey_regions_of(window->local)->free_slots[1].left_count > 0; /* only GPU windows are left */
    if (plan->status == COVEY_OK && plan->label) {
        (void)snprintf(mine.reason, sizeof mine.reason, "%s", plan->label);
    }
    COVEY_TRY(exchange(window, &mine));
    COVEY_TRY(check_tags(window));
    COVEY_TRY(check_types(window));
    COVEY_TRY(take_descriptions(window));
    unsigned common = plan->kinds;
    for (int rank = 0; rank < window->size; rank++) {
        common &= window->verdicts[rank].kinds;
        window->finds_left_slots |= window->verdicts[rank].has_left_slots;
    }
    if (common == 0) {
        return fail_for_kinds(comm, window->verdicts);
    }
    if (common & COVEY_MEMORY_HOST) {
        return COVEY_OK;
    }
    window->device = covey_comm_device(comm);
    return covey_health_fail(comm, plan->connect_gpus(comm, &window->device_comm));
}

static void book(const covey_window *window, void (*change)(const covey_comm *, covey_account, uint64_t))
{
    const covey_allocation *allocation = window->allocation;
    if (allocation && allocation->device) {
        change(window->local, COVEY_ACCOUNT_GPU_WINDOWS, covey_cuda_footprint_of(allocation->memory).bytes);
    } else if (allocation) {
        change(window->local, COVEY_ACCOUNT_HOST_WINDOWS, allocation->bytes);
    }
}

static verdict make_own_part(covey_window *window, const covey_window_plan *plan)
{
    covey_regions *regions = covey_regions_of(window->local);
    const covey_memory kind = window->device == COVEY_DEVICE_HOST ? COVEY_MEMORY_HOST : COVEY_MEMORY_GPU;
    covey_window_part *part = &window->parts[window->rank];
    part->memory = plan->memory;
    part->keeper = plan->keeper ? covey_keeper_retain(plan->keeper) : NULL;
    if (plan->bytes == 0) {
        return verdict_of(COVEY_OK, COVEY_OK);
    }
    if (plan->allocate) {
        covey_cuda_device *device = kind == COVEY_MEMORY_GPU ? covey_regions_device(regions) : NULL;
        const covey_allocation_use use = device && covey_domain_of(window->comm)->size > 0
                                             ? COVEY_ALLOCATION_FOR_DOMAIN
                                             : COVEY_ALLOCATION_FOR_WINDOW;
        const covey_status status = covey_allocation_create(device, plan->bytes, use, &window->allocation);
        if (status != COVEY_OK) {
            return verdict_of(status, COVEY_OK);
        }
        part->memory = window->allocation->memory;
        book(window, covey_account_add);
    } else {
        window->registered = covey_allocation_find(part->memory, plan->bytes);
        window->kept_bytes = plan->bytes;
        covey_transport_keep(part->memory, plan->bytes);
    }
    const bool is_slab = window->number == 0;
    verdict mine =
        verdict_of(COVEY_OK, covey_regions_offer(regions, part->memory, plan->bytes, kind, is_slab, &window->index));
    mine.is_registered = !plan->allocate;
    mine.index = window->index;
    mine.address = (uintptr_t)part->memory;
    mine.bytes = plan->bytes;
    mine.process = window->process;
    mine.keeper = covey_keeper_number(part->keeper);
    return mine;
}

static covey_status map_peers(covey_window *window)
{
    covey_regions *regions = covey_regions_of(window->local);
    covey_regions_sweep(regions);
    for (int rank = 0; rank < window->size; rank++) {
        covey_window_part *part = &window->parts[rank];
        const verdict *theirs = &window->verdicts[rank];
        if (rank == window->rank || part->place < 0 || part->bytes == 0) {
            continue;
        }
        if (theirs->keeper != 0 && theirs->process == window->process) {
            part->keeper = covey_keeper_find(theirs->keeper);
        }
        if (!covey_regions_look_up(regions, part->place, theirs->index, part->keeper != NULL, &part->memory,
                                   &part->view)) {
            return covey_fail(COVEY_ERROR_UNAVAILABLE,
                              "it cannot map the memory of rank %d; with COVEY_LOG=info it says why", rank);
        }
    }
    return COVEY_OK;
}

static void warn_of_staging(const covey_window *window, int rank, const char *reason)
{
    covey_regions *regions = covey_regions_of(window->local);
    if (window->rank == 0 && window->number != 0 && !regions->warned_of_window) {
        regions->warned_of_window = true;
        covey_log(COVEY_LOG_SLOW, "a window is not shared, so calls on it stage their data. Rank %d: %s", rank, reason);
    }
}

/* Warns if not. */
static bool can_all_share(const covey_window *window)
{
    for (int rank = 0; rank < window->size; rank++) {
        if (window->verdicts[rank].is_unshared) {
            warn_of_staging(window, rank, window->verdicts[rank].reason);
            return false;
        }
    }
    if (window->slot && !window->slot->slab->is_shared && window->size > 1) {
        warn_of_staging(window, window->rank, "the ranks could not map each other's signals");
        return false;
    }
    return true;
}

static void withdraw_alone(covey_regions *regions, covey_window *window)
{
    if (window->index != 0 && covey_regions_withdraw(regions, window->index)) {
        covey_regions_await_unmapping(regions, window->index, false);
    }
    window->index = 0;
}

static covey_status make_parts(covey_window *window, const covey_window_plan *plan)
{
    verdict mine = make_own_part(window, plan);
    COVEY_TRY(exchange(window, &mine));
    bool is_allocated = true;
    for (int rank = 0; rank < window->size; rank++) {
        is_allocated &= !window->verdicts[rank].is_registered;
        window->parts[rank].address = window->verdicts[rank].address;
        window->parts[rank].bytes = window->verdicts[rank].bytes;
    }
    if (can_all_share(window)) {
        mine = verdict_of(COVEY_OK, map_peers(window));
        COVEY_TRY(exchange(window, &mine));
        window->is_shared = can_all_share(window);
    }
    if (!window->is_shared) {
        covey_window_forget_peers(window);
        withdraw_alone(covey_regions_of(window->local), window);
    }
    const bool suits_domain = window->is_shared && is_allocated && window->device != COVEY_DEVICE_HOST;
    return suits_domain ? covey_window_share_in_domain(window) : COVEY_OK;
}

static covey_status attach_all(covey_window *window)
{
    while (window->attachments && window->attachments[window->attached]) {
        const int index = window->attached++;
        if (window->attachments[index]->attach) {
            COVEY_TRY(window->attachments[index]->attach(window, &window->states[index]));
        }
    }
    return COVEY_OK;
}

/* A rank that fails alone goes straight to the last exchange, where it meets whichever one its peers are in. */
static covey_status build(covey_window *window, const covey_window_plan *plan)
{
    COVEY_TRY(agree_on_kind(window, plan));
    COVEY_TRY(covey_window_take_slot(window));
    COVEY_TRY(make_parts(window, plan));
    covey_status status = attach_all(window);
    if (status == COVEY_OK) {
        status = covey_window_fill_slot(window);
    }
    if (window->has_failed_together || status == COVEY_ERROR_INTERRUPTED) {
        return status;
    }
    const verdict mine = verdict_of(status, COVEY_OK);
    return exchange(window, &mine);
}

/* It may be called twice. */
static void detach_all(covey_window *window)
{
    const covey_error earlier = *covey_error_current();
    for (; window->attached > 0; window->attached--) {
        const int index = window->attached - 1;
        if (window->attachments[index]->detach) {
            window->attachments[index]->detach(window, window->states[index]);
        }
    }
    covey_error_restore(&earlier);
}

/* When the communicator closes, the slabs go too, so the slot is not returned. */
static void drop_handle(covey_region_user *user)
{
    covey_window *window = (covey_window *)user;
    detach_all(window);
    covey_window_await_visitors(window);
    covey_transport_forget(window->parts[window->rank].memory, window->kept_bytes);
    book(window, covey_account_subtract);
    window->comm = NULL;
    covey_window_release(window);
}

static void discard(covey_regions *regions, covey_window *window)
{
    detach_all(window);
    covey_window_return_slot(window);
    withdraw_alone(regions, window);
    drop_handle(&window->user);
}

static covey_status begin(covey_comm *comm, covey_window **window)
{
    verdict *verdicts = malloc((size_t)covey_comm_size(comm) * sizeof *verdicts);
    *window = verdicts ? covey_window_handle_create(comm) : NULL;
    if (!*window) {
        free(verdicts);
        return covey_health_fail(comm, covey_fail_memory());
    }
    (*window)->user.drop = drop_handle;
    (*window)->verdicts = verdicts;
    return COVEY_OK;
}

static covey_status conclude(covey_window *made, covey_status status, covey_window **window)
{
    covey_regions *regions = covey_regions_of(made->local);
    free(made->verdicts);
    made->verdicts = NULL;
    if (status != COVEY_OK) {
        discard(regions, made);
        return status;
    }
    if (made->index != 0) {
        covey_regions_activate(regions, made->index);
    }
    covey_regions_add_user(regions, &made->user);
    *window = made;
    return COVEY_OK;
}

covey_status covey_window_construct(covey_comm *comm, const covey_window_plan *plan, covey_window **window)
{
    covey_window *made = NULL;
    const covey_status status = begin(comm, &made);
    if (!made) {
        return status;
    }
    made->number = ++covey_regions_of(made->local)->window_count;
    made->tag = plan->tag;
    made->attachments = plan->attachments;
    return conclude(made, build(made, plan), window);
}

covey_status covey_window_create_slab(covey_comm *comm, size_t bytes, int device, covey_window **slab)
{
    covey_window *made = NULL;
    const covey_status status = begin(comm, &made);
    if (!made) {
        return status;
    }
    made->device = device;
    return conclude(made, make_parts(made, &(covey_window_plan){.allocate = true, .bytes = bytes}), slab);
}

static covey_status settle_all(covey_window *window)
{
    for (int index = 0; index < window->attached; index++) {
        if (window->attachments[index]->settle) {
            COVEY_TRY(
                covey_health_fail(window->comm, window->attachments[index]->settle(window, window->states[index])));
        }
    }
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
    COVEY_TRY(settle_all(window));
    COVEY_TRY(meet_to_free(window));
    detach_all(window);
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
    if (covey_health_is_in_callback(comm)) {
        return covey_fail(COVEY_ERROR_STATE, "a callback cannot free a window of the communicator whose work it "
                                             "interrupted; free it after the callback has returned");
    }
    covey_regions *regions = covey_regions_of(window->local);
    covey_status status = covey_comm_drain(comm);
    if (status == COVEY_OK) {
        status = withdraw_together(regions, window);
    } else if (*covey_health_word(comm) == 0) {
        return status; /* refused, as in a graph capture */
    }
    covey_regions_remove_user(&window->user);
    discard(regions, window);
    return status;
}

covey_backlog *covey_window_begin_leaving(covey_window *window)
{
    covey_regions_begin_leaving(covey_regions_of(window->local), &window->index);
    return &window->backlog;
}

void covey_window_end_leaving(covey_window *window, uint64_t deadline)
{
    (void)settle_all(window); /* a kernel may end before the relay has taken its signal; a failure is sticky */
    detach_all(window);
    covey_window_leave_slot(window);
    covey_regions_end_leaving(covey_regions_of(window->local), window->index, deadline);
    window->index = 0;
    covey_regions_remove_user(&window->user);
    drop_handle(&window->user);
}
