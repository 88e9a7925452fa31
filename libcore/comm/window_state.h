/* What the files behind window.h share. */
#ifndef COVEY_COMM_WINDOW_STATE_H
#define COVEY_COMM_WINDOW_STATE_H

#include "comm/region_state.h"
#include "comm/window.h"

typedef struct covey_window_part {
    void *memory;
    size_t bytes;
    uint64_t address;     /* in its owner's process */
    covey_view *view;     /* a reference, if the mapping may outlive the region */
    covey_keeper *keeper; /* a reference, if it was registered in this process with one */
    char *label;          /* NULL if it is empty */
    int type;             /* a covey_type, or COVEY_TYPE_NONE */
    int place;            /* its owner's rank in the window's `local`, or -1 on another host */
    bool is_in_domain;    /* and the window is shared there */
} covey_window_part;

/* Where a window's signals lie, or on a GPU its whole descriptor: at one offset in every rank's part of a slab. */
typedef struct covey_window_slot {
    struct covey_window_slot *next; /* while it is free */
    covey_window *slab;
    size_t offset;
    uint32_t generation; /* 0 until its first use */
    bool is_left;        /* by this rank, which does not know yet whether the others have left its window */
} covey_window_slot;

struct covey_window {
    covey_region_user user;
    _Atomic int references; /* the handle's, and those of covey_window_retain */
    covey_comm *_Atomic comm;
    covey_comm *local; /* covey_comm_on_host of `comm`, while that is set */
    uint64_t process;
    uint64_t number; /* 0 for a slab */
    uint64_t tag;
    int rank, size, device;
    bool spans_hosts;
    bool is_shared;  /* within each host */
    int domain_size; /* of this rank's domain, if it is shared there too; else 0 */
    uint32_t index;  /* of this rank's region, or 0 */
    covey_allocation *allocation;
    covey_allocation *registered; /* a reference, if the caller's memory lies in one */
    size_t kept_bytes;            /* of the caller's memory, as told to covey_transport_keep */
    covey_window_part *parts;

    covey_window_slot *slot;       /* NULL for a slab */
    covey_window_slot *slab_slots; /* what a slab is cut into */
    size_t slab_slot_count;
    covey_window *older_slab;
    covey_backlog backlog;                  /* once it is leaving */
    uint64_t device_comm, relay, multicast; /* for the descriptor */
    const covey_window_attachment *const *attachments;
    int attached; /* how many of them are owed a detach */
    void *states[COVEY_WINDOW_ATTACHMENT_LIMIT];

    /* During creation only. */
    struct covey_window_verdict *verdicts;
    bool finds_left_slots;    /* some rank has one */
    bool has_failed_together; /* every rank knows, so none will come to another exchange */

    covey_window *next; /* among the spent handles */
};

static inline bool covey_window_maps(const covey_window *window, int rank)
{
    const covey_window_part *part = &window->parts[rank];
    return rank == window->rank || (window->is_shared && part->place >= 0) || part->is_in_domain;
}

/* window_handle.c. A new handle has one reference, and its parts are zeroes. NULL if memory ran out. */
covey_window *covey_window_handle_create(covey_comm *comm);
void covey_window_forget_peers(covey_window *window);

/* window_visit.c. After a failure or in a close: returns once no peer copies to or from this rank's own memory. */
void covey_window_await_visitors(const covey_window *window);

/* domain.c. Collective, for a GPU window that all ranks allocated and that each host shares. A domain that cannot map
 * it does without. */
covey_status covey_window_share_in_domain(covey_window *window);

/* window_slot.c. Taking is collective, and fails on all ranks or on none. */
covey_status covey_window_take_slot(covey_window *window);
covey_status covey_window_fill_slot(const covey_window *window);
void covey_window_return_slot(covey_window *window);
void covey_window_leave_slot(covey_window *window); /* it is used again once all ranks have left it */

#endif
