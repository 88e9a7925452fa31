/* A window's handle: its queries, and its end.
 *
 * A handle never goes back to malloc, so a call on a freed window reads valid memory and is refused. It stands for a
 * new window only after QUARANTINE later ones have been freed.
 */
#include <stdlib.h>

#include "base/error.h"
#include "bootstrap/layout.h"
#include "comm/window_state.h"

enum { QUARANTINE = 4096 };

/* Guards the queue of spent handles. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static covey_window *oldest_spent, *newest_spent;
static int spent_count;

static void take_lock(void)
{
    pthread_mutex_lock(&lock);
}

static void drop_lock(void)
{
    pthread_mutex_unlock(&lock);
}

__attribute__((constructor)) static void prepare_for_forks(void)
{
    pthread_atfork(take_lock, drop_lock, drop_lock);
}

static covey_window *reuse_handle(void)
{
    take_lock();
    covey_window *window = spent_count > QUARANTINE ? oldest_spent : NULL;
    if (window) {
        oldest_spent = window->next;
        spent_count--;
    }
    drop_lock();
    return window;
}

static void spend_handle(covey_window *window)
{
    window->next = NULL;
    take_lock();
    *(newest_spent ? &newest_spent->next : &oldest_spent) = window;
    newest_spent = window;
    spent_count++;
    drop_lock();
}

static void place_parts(covey_window *window)
{
    const covey_layout *layout = window->spans_hosts ? covey_cluster_layout(window->comm) : NULL;
    for (int rank = 0; rank < window->size; rank++) {
        const bool is_here = !layout || layout->host_of[rank] == layout->host_of[window->rank];
        window->parts[rank].place = !is_here ? -1 : layout ? layout->local_rank_of[rank] : rank;
    }
}

covey_window *covey_window_handle_create(covey_comm *comm)
{
    covey_window_part *parts = calloc((size_t)covey_comm_size(comm), sizeof *parts);
    covey_window *window = parts ? reuse_handle() : NULL;
    if (parts && !window) {
        window = malloc(sizeof *window);
    }
    if (!window) {
        free(parts);
        return NULL;
    }
    *window = (covey_window){.references = 1,
                             .comm = comm,
                             .local = covey_comm_on_host(comm),
                             .spans_hosts = covey_comm_is_cluster(comm),
                             .process = covey_process_id(),
                             .rank = covey_comm_rank(comm),
                             .size = covey_comm_size(comm),
                             .device = COVEY_DEVICE_HOST,
                             .parts = parts};
    place_parts(window);
    return window;
}

void covey_window_forget_peers(covey_window *window)
{
    for (int rank = 0; rank < window->size; rank++) {
        if (rank != window->rank) {
            covey_view_release(window->parts[rank].view);
            covey_keeper_release(window->parts[rank].keeper);
            window->parts[rank].view = NULL;
            window->parts[rank].keeper = NULL;
            window->parts[rank].memory = NULL;
        }
    }
}

/* Returns the count before, or 0 if it left it: a spent handle stays so, and a live one keeps its own reference. */
static int count_reference(covey_window *window, int change)
{
    if (!window || covey_window_is_inherited(window)) {
        return 0;
    }
    int before = window->references;
    do {
        if (before == 0 || (before + change == 0 && window->comm)) {
            return 0;
        }
    } while (!atomic_compare_exchange_weak(&window->references, &before, before + change));
    return before;
}

void covey_window_retain(covey_window *window)
{
    count_reference(window, 1);
}

void covey_window_release(covey_window *window)
{
    if (count_reference(window, -1) != 1) {
        return;
    }
    covey_window_forget_peers(window);
    covey_allocation_release(window->allocation);
    covey_allocation_release(window->registered);
    covey_keeper_release(window->parts[window->rank].keeper);
    for (int rank = 0; rank < window->size; rank++) {
        free(window->parts[rank].label);
    }
    free(window->slab_slots);
    free(window->parts);
    window->allocation = window->registered = NULL;
    window->slab_slots = NULL;
    window->parts = NULL;
    window->size = 0;
    spend_handle(window);
}

bool covey_window_is_inherited(const covey_window *window)
{
    return window->process != covey_process_id();
}

covey_status covey_window_validate(const covey_window *window, const char *function)
{
    if (!window) {
        return covey_fail(COVEY_ERROR_ARGUMENT, "%s: the window is NULL; check the status of its creation", function);
    }
    if (covey_window_is_inherited(window)) {
        return covey_fail(COVEY_ERROR_STATE, "%s: this window belongs to the process that forked this one", function);
    }
    if (!window->comm) {
        return covey_fail(COVEY_ERROR_STATE, "%s: this window has been freed, or its communicator closed", function);
    }
    return COVEY_OK;
}

covey_status covey_window_check(const covey_window *window)
{
    return covey_window_validate(window, "window_check");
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
    return window && window->is_shared &&
           (!window->spans_hosts || (window->size > 0 && window->domain_size == window->size));
}

int covey_window_domain_size(const covey_window *window)
{
    return window->domain_size;
}

int covey_window_reaches(const covey_window *window, int rank)
{
    return has_rank(window, rank) && !covey_window_is_inherited(window) && covey_window_maps(window, rank);
}

int covey_window_keeps(const covey_window *window, int rank)
{
    if (!covey_window_reaches(window, rank)) {
        return false;
    }
    const covey_window_part *part = &window->parts[rank];
    return part->bytes == 0 || part->view || part->keeper ||
           (rank == window->rank && (window->allocation || window->registered));
}

int covey_window_type(const covey_window *window, int rank)
{
    return has_rank(window, rank) ? window->parts[rank].type : COVEY_TYPE_NONE;
}

const char *covey_window_label(const covey_window *window, int rank)
{
    return has_rank(window, rank) && window->parts[rank].label ? window->parts[rank].label : "";
}

uint64_t covey_window_number(const covey_window *window)
{
    return window->number;
}

uint64_t covey_window_tag(const covey_window *window)
{
    return window->tag;
}

bool covey_window_is_allocated(const covey_window *window)
{
    return window->allocation != NULL;
}

bool covey_window_is_aligned(const covey_window *window, int rank, size_t bytes)
{
    return window->parts[rank].address % bytes == 0;
}

void *covey_window_state(const covey_window *window, const covey_window_attachment *attachment)
{
    for (int index = 0; index < window->attached; index++) {
        if (window->attachments[index] == attachment) {
            return window->states[index];
        }
    }
    return NULL;
}

void covey_window_set_relay(covey_window *window, uint64_t address)
{
    window->relay = address;
}

void covey_window_set_multicast(covey_window *window, uint64_t address)
{
    window->multicast = address;
}

uint64_t covey_window_multicast(const covey_window *window)
{
    return window->multicast;
}
