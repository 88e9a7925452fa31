/* Windows and registered buffers, for the layers above. Arguments are checked, and the communicator has been entered.
 * Ranks are the job's. On a cluster, the memory is made of the local communicator's regions, and of
 * mappings of the rest of its domain (domain.h). */
#ifndef COVEY_COMM_WINDOW_H
#define COVEY_COMM_WINDOW_H

#include "comm/cluster.h"
#include "comm/keeper.h"
#include "cuda/device.h"

#define COVEY_WINDOW_ATTACHMENT_LIMIT 4

/* The communicator that has this rank's regions and its GPU. */
static inline covey_comm *covey_comm_on_host(covey_comm *comm)
{
    return covey_comm_is_cluster(comm) ? covey_cluster_local(comm) : comm;
}

/* A higher layer's part in every window's life. Any step may be NULL. */
typedef struct covey_window_attachment {
    /* On all ranks, in the order of the plan's list, once the parts are mapped and before the descriptor is written.
     * A failure on any rank fails the creation on all, and leaves the communicator usable. `*state` starts as NULL. */
    covey_status (*attach)(covey_window *window, void **state);
    /* In a collective free, before the ranks meet: waits for what this rank has sent. A failure is the communicator's.
     */
    covey_status (*settle)(covey_window *window, void *state);
    /* After every attach that was called, failed ones too, while the parts are still mapped. It must not wait for a
     * peer. When the communicator closes, the higher modules have closed first. */
    void (*detach)(covey_window *window, void *state);
} covey_window_attachment;

typedef struct covey_window_plan {
    bool allocate;
    void *memory; /* unless `allocate` */
    size_t bytes;
    unsigned kinds; /* covey_memory values as bits; an empty part may allow both */
    uint64_t tag;   /* 0 for the user's windows; ranks that disagree on it get a mismatch */
    bool has_type, needs_one_type;
    covey_type type;
    const char *label;    /* may be NULL */
    covey_keeper *keeper; /* of `memory`, or NULL; the window takes a reference of its own */
    /* Not COVEY_OK if this rank has already failed, with the thread's error set. The others learn of it. */
    covey_status status;
    /* Called once all ranks have asked for GPU memory. It gives the address of this rank's covey_device_comm. */
    covey_status (*connect_gpus)(covey_comm *comm, uint64_t *device_comm);
    const covey_window_attachment *const *attachments; /* static, and until NULL */
} covey_window_plan;

/* Collective. If a rank cannot make its part, all ranks fail alike, and the communicator stays usable. */
covey_status covey_window_construct(covey_comm *comm, const covey_window_plan *plan, covey_window **window);

/* Collective: an allocated window with no signals, which lasts until the communicator closes. */
covey_status covey_window_create_slab(covey_comm *comm, size_t bytes, int device, covey_window **slab);

/* Refuses a NULL handle, a freed window, and one that a forked child inherited. A freed handle can still be read. */
covey_status covey_window_validate(const covey_window *window, const char *function);

/* NULL once the window has been freed. */
covey_comm *covey_window_comm(const covey_window *window);
bool covey_window_is_inherited(const covey_window *window);
covey_status covey_window_destroy(covey_window *window);

uint64_t covey_window_number(const covey_window *window); /* from 1, never reused, and the same on all ranks */
uint64_t covey_window_tag(const covey_window *window);
bool covey_window_is_allocated(const covey_window *window); /* whether this rank's part is a whole covey_allocation */

int covey_window_domain_size(const covey_window *window); /* 0 unless it reaches ranks on other hosts */

/* Whether that rank's part starts at a multiple of `bytes`, a power of two up to a page, even if it is out of reach. */
bool covey_window_is_aligned(const covey_window *window, int rank, size_t bytes);

/* Fails the communicator if that rank has left, and has taken its part with it: it registered memory of its own. */
covey_status covey_window_check_part(const covey_window *window, int rank, const char *function);

/* Around the host's loads and stores in that rank's part, which then cannot end. The first checks as above. */
covey_status covey_window_begin_visit(const covey_window *window, int rank, const char *function);
void covey_window_end_visit(const covey_window *window, int rank);

/* A rank's COVEY_WINDOW_SIGNALS 64-bit signals, in the window's kind of memory. NULL unless covey_window_reaches.
 * Those on the host are changed only through comm/signal.h. */
void *covey_window_signals(const covey_window *window, int rank);

/* NULL unless this rank's signals on the GPU are split (covey_device_layout.h). Then it gives the relay's words, and
 * covey_window_signals the others. */
void *covey_window_far_signals(const covey_window *window);

/* Of a GPU window: one of this rank's signals now, by copies that wait for no kernel. */
covey_status covey_window_fetch_signal(const covey_window *window, int index, uint64_t *value);

/* Of a GPU window, and else 0: the address of its struct covey_device_window, and that plus the generation. */
uint64_t covey_window_descriptor(const covey_window *window);
uint64_t covey_window_handle(const covey_window *window);
/* Of a GPU window: the addresses of its tables of each rank's part, and of each rank's signals. */
uint64_t covey_window_parts_table(const covey_window *window);
uint64_t covey_window_signals_table(const covey_window *window);
covey_cuda_device *covey_window_gpu(const covey_window *window); /* NULL for a host window */

/* What that attachment's attach stored, or NULL. */
void *covey_window_state(const covey_window *window, const covey_window_attachment *attachment);

#define COVEY_WINDOW_NOTE_BYTES 256

/* For attach, and its only way to meet the peers: gathers up to COVEY_WINDOW_NOTE_BYTES from each rank into `all`. It
 * fails if any rank's attach has failed meanwhile, and attach then returns that status. */
covey_status covey_window_exchange(covey_window *window, const void *mine, size_t bytes, void *all);

/* For attach: the fields of these names in the descriptor. */
void covey_window_set_relay(covey_window *window, uint64_t address);
void covey_window_set_multicast(covey_window *window, uint64_t address);
uint64_t covey_window_multicast(const covey_window *window);

/* The calls that memory on its way out may still be used by; see collective/gpu_backlog.h. It starts as zeroes. */
typedef struct covey_backlog {
    bool has_tickets, near_messages_ended, far_messages_ended, launches_ended;
    uint64_t near_ticket, far_ticket;
} covey_backlog;

/* One rank's giving up of GPU memory, in two steps. The first keeps new calls off it, may be repeated, and gives the
 * backlog to await, or NULL. The second frees the handle, and gives the peers until `deadline` to unmap. */
covey_backlog *covey_window_begin_leaving(covey_window *window);
void covey_window_end_leaving(covey_window *window, uint64_t deadline);
covey_backlog *covey_buffer_begin_leaving(covey_buffer *buffer);
void covey_buffer_end_leaving(covey_buffer *buffer, uint64_t deadline);
covey_memory covey_buffer_kind(const covey_buffer *buffer);

/* Unless it `waits`, the buffer is only on offer. */
covey_status covey_buffer_create(covey_comm *comm, void *memory, size_t bytes, covey_memory kind, bool waits,
                                 covey_buffer **buffer);
covey_status covey_buffer_await(covey_buffer *buffer, uint64_t deadline);
covey_comm *covey_buffer_comm(const covey_buffer *buffer);
covey_status covey_buffer_destroy(covey_buffer *buffer);

#endif
