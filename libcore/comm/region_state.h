/* What the files behind region.h and window.h share.
 *
 * Protocol. Each rank has a board in shared memory, with a slot for each region index.
 *   - The owner offers a region by filling the slot and then making its generation odd, and retires it by making the
 *     generation even. It never waits for a slot to be read: a peer copies the slot, and then checks the generation.
 *   - A peer's sweep brings its mappings in line with the generations, and answers each with the generation it saw.
 *     Sweeps run inside the collective window calls, and on a helper thread when an owner rings the doorbell.
 *   - The owner gives out references only once every peer has answered that it has mapped the region.
 *   - After a failure nothing is unmapped before close, because a call that is giving up may still touch it.
 *   - Threads hold a mere pointer to host memory that is not durable. A one-sided call counts itself among the owner's
 *     visitors, and then looks for a failure and at `has_unmapped_all`. An owner that leaves a window without meeting
 * its peers has seen one of those, and then reads the count. So either the copy does not start, or its end is awaited.
 * All atomics here are sequentially consistent.
 */
#ifndef COVEY_COMM_REGION_STATE_H
#define COVEY_COMM_REGION_STATE_H

#include <stdalign.h>

#include "base/os.h"
#include "bootstrap/courier.h"
#include "comm/account.h"
#include "comm/allocation.h"
#include "comm/domain.h"
#include "comm/mapping.h"
#include "comm/region.h"
#include "cuda/memory.h"

/* How long an owner waits for peers to map or unmap. They do so in milliseconds unless they are stopped. */
#define COVEY_REGION_PATIENCE (5 * COVEY_SECOND)

#define COVEY_ANSWER_REFUSED (UINT64_C(1) << 63)

typedef struct covey_slot {
    covey_memory kind;
    bool is_durable; /* from covey_allocation: a mapping keeps it alive, so its owner need not wait for unmapping */
    int ticket_count;
    void *address; /* in the owner's process */
    uint64_t bytes;
    uint64_t file_offset, file_bytes; /* of host memory */
    covey_cuda_export exported;       /* of GPU memory */
    covey_ticket tickets[COVEY_CUDA_MAX_SEGMENTS];
} covey_slot;

typedef struct covey_board {
    alignas(128) _Atomic uint32_t doorbell; /* owners count it up to ask this rank for a sweep */
    _Atomic uint32_t answer_count;          /* peers count it up when they answer this rank */
    _Atomic uint32_t index_limit;           /* above every index ever offered */
    atomic_bool has_gpu;
    atomic_bool has_unmapped_all; /* for good: it is closing */
    _Atomic uint32_t visitors;
    _Atomic uint64_t generations[COVEY_REGION_LIMIT];
    covey_slot slots[COVEY_REGION_LIMIT];
    _Atomic uint64_t answers[]; /* by index, and then by the peer's rank */
} covey_board;

/* A peer's region as mapped here. Windows hold references to those whose memory lasts. */
typedef struct covey_view {
    _Atomic int references;
    char *memory;
    bool is_durable;
    covey_allocation *allocation; /* host memory of this process */
    covey_mapping *mapping;       /* host memory of another */
    covey_cuda_mapping *gpu_mapping;
    covey_cuda_device *device;
} covey_view;

typedef struct covey_import {
    char *_Atomic memory;
    uint64_t generation;
    covey_view *view; /* NULL if it is retired or was refused */
} covey_import;

/* One of this rank's own regions, as covey_region_find reads it. */
typedef struct covey_range {
    _Atomic uintptr_t start;
    _Atomic uint64_t bytes;
    _Atomic uint64_t stamp; /* while references may be given out, its generation * 4 + its kind; else 0 */
    atomic_bool was_used;
} covey_range;

/* The rest of it, which only the thread that uses the communicator touches. */
typedef struct covey_export {
    int references; /* identical ranges share a region */
    covey_allocation *allocation;
    int descriptor_count; /* on offer until the peers have answered */
    int descriptors[COVEY_CUDA_MAX_SEGMENTS];
} covey_export;

/* A window or a registered buffer, which close must free. */
typedef struct covey_region_user {
    struct covey_region_user *next, *previous;
    void (*drop)(struct covey_region_user *user);
} covey_region_user;

/* The free slots of the slabs of one kind of memory; see window_slot.c. */
typedef struct covey_slot_queue {
    struct covey_window_slot *oldest, *newest;
    size_t slab_bytes; /* of all slabs so far */
    covey_window *slabs;
    size_t left_count; /* of the slots whose windows this rank has left */
} covey_slot_queue;

typedef struct covey_regions {
    covey_comm *comm;
    int rank, size;
    _Atomic uint32_t range_limit;
    covey_range ranges[COVEY_REGION_LIMIT];
    covey_export *exports[COVEY_REGION_LIMIT];
    covey_region_user users; /* the head of a ring */
    uint64_t window_count;
    covey_slot_queue free_slots[2]; /* on the host, and on the GPU */
    covey_domain domain;            /* of the cluster around it */
    _Atomic uint64_t accounts[COVEY_ACCOUNT_COUNT];
    bool has_waited_for_gpus;
    bool warned_of_window, warned_of_buffer;

    atomic_bool has_helper, closing;
    pthread_t helper;
    pthread_mutex_t lock; /* guards `gpu` and `imports`, and is held throughout a sweep */
    covey_region_gpu gpu;
    covey_import imports[]; /* by rank, and then by index */
} covey_regions;

/* A peer may copy a slot while its owner refills it, and then discards the copy. */
static inline void covey_slot_copy(covey_slot *to, const covey_slot *from)
{
    typedef uint64_t __attribute__((may_alias)) word;
    for (size_t index = 0; index < sizeof *to / sizeof(word); index++) {
        __atomic_store_n((word *)to + index, __atomic_load_n((const word *)from + index, __ATOMIC_ACQUIRE),
                         __ATOMIC_RELEASE);
    }
}

/* region.c */
covey_regions *covey_regions_of(const covey_comm *comm);
covey_board *covey_regions_board(const covey_regions *regions, int rank);
covey_cuda_device *covey_regions_device(covey_regions *regions);
void covey_regions_add_user(covey_regions *regions, covey_region_user *user);
void covey_regions_remove_user(covey_region_user *user);

static inline covey_import *covey_regions_import(covey_regions *regions, int rank, uint32_t index)
{
    return &regions->imports[(size_t)rank * COVEY_REGION_LIMIT + index];
}

static inline _Atomic uint64_t *covey_regions_answer(const covey_regions *regions, int owner, uint32_t index, int peer)
{
    return &covey_regions_board(regions, owner)->answers[(size_t)index * (size_t)regions->size + (size_t)peer];
}

/* region_export.c. A failure to offer or to be mapped only means that the memory is not shared, and says why. */
covey_status covey_regions_offer(covey_regions *regions, void *memory, size_t bytes, covey_memory kind, bool is_slab,
                                 uint32_t *index);
covey_status covey_regions_await_mapping(covey_regions *regions, uint32_t index);

/* The two halves of await_mapping. The second gives COVEY_IN_PROGRESS if a peer is still silent at the deadline. */
void covey_regions_ask_for_mapping(covey_regions *regions);
covey_status covey_regions_await_answers(covey_regions *regions, uint32_t index, uint64_t deadline);

void covey_regions_activate(covey_regions *regions, uint32_t index);
void covey_regions_deactivate(covey_regions *regions, uint32_t index);

/* Drops a reference, and returns whether that retired the region. If so, await_unmapping comes next. */
bool covey_regions_withdraw(covey_regions *regions, uint32_t index);

/* Waits only if the owner may now free the memory under its peers. `peers_sweep` if they need no doorbell. */
void covey_regions_await_unmapping(covey_regions *regions, uint32_t index, bool peers_sweep);

/* For a user that leaves alone. The first drops its reference and clears `*index` if others hold the region, and else
 * deactivates it. The second retires it, unless `index` is 0, and waits for unmapping no later than the deadline. */
void covey_regions_begin_leaving(covey_regions *regions, uint32_t *index);
void covey_regions_end_leaving(covey_regions *regions, uint32_t index, uint64_t deadline);

void covey_regions_withdraw_all(covey_regions *regions);

/* region_import.c */
void covey_regions_ring(const covey_regions *regions, int rank);
void covey_regions_start_helper(covey_regions *regions);
void covey_regions_sweep(covey_regions *regions);
void covey_regions_unmap_all(covey_regions *regions);

/* After a sweep: where that region lies, and a reference to its view if that is durable or the caller keeps its memory.
 * False if it is not mapped. */
bool covey_regions_look_up(covey_regions *regions, int rank, uint32_t index, bool is_kept, void **memory,
                           covey_view **view);
void covey_view_release(covey_view *view); /* accepts NULL */

#endif
