/* The flight recorder: each rank's last calls on a communicator, in the segment, where they outlive the rank.
 *
 * Protocol. Only the thread that makes the rank's calls writes its ring. It fills the next entry and then counts it in
 * `state`, and every store is a release. A reader loads `state`, the entries, and `state` again, and drops those that
 * the writer may have reached meanwhile. So a rank that stops or dies at any instruction leaves a ring that can be
 * read. No call reads a clock: the rank's monitor notes when it sees `state` change.
 *
 * A cluster records its calls in the ring of its local communicator, whose own stages are not recorded.
 */
#ifndef COVEY_COMM_RECORDER_H
#define COVEY_COMM_RECORDER_H

#include "base/writer.h"
#include "comm/comm.h"
#include "comm/signature.h"
#include "transport/bell.h"

enum { COVEY_RING_ENTRIES = 32, COVEY_LAST_CALLS = 16 };

/* What is recorded beside each covey_verb. */
enum covey_recorded_verb {
    COVEY_RECORDED_WINDOW_WAIT = 128,
    COVEY_RECORDED_WINDOW_FLUSH,
    COVEY_RECORDED_SYNCHRONIZE,
    COVEY_RECORDED_END
};

enum covey_recorded_flag {
    COVEY_RECORDED_GPU = 1,
    COVEY_RECORDED_UNEVEN = 2,
    COVEY_RECORDED_CUSTOM_OP = 4,
    COVEY_RECORDED_GROUPED = 8,
    COVEY_RECORDED_REQUEST = 16,
    COVEY_RECORDED_CAPTURED = 32,
    COVEY_RECORDED_REFUSED = 64
};

/* ---- Plain data, without padding, which may cross hosts as it lies. Any bytes are safe to format. ---- */

typedef struct covey_recorded_call {
    uint64_t count;  /* as passed; the value that a window_wait waits for */
    uint64_t number; /* a collective's, from 1 on each kind of memory, or 0 once graphs hide it; a message's tag */
    uint8_t verb, type, op, flags;
    int32_t peer; /* a message's peer, a root, or a signal's index */
} covey_recorded_call;

typedef struct covey_last_calls {
    uint64_t total;                              /* of the calls ever recorded */
    uint64_t collectives[2];                     /* of those, on host and on GPU memory */
    uint64_t age;                                /* nanoseconds since a call last began or returned, to within a tick */
    uint8_t is_in_call;                          /* the latest has not returned */
    uint8_t has_captured;                        /* so its GPU may run more collectives than it counted */
    uint16_t message_tally;                      /* all ranks' sum to 0 if each send has its receive */
    uint32_t count;                              /* of `calls` */
    covey_recorded_call calls[COVEY_LAST_CALLS]; /* the oldest first */
} covey_last_calls;

_Static_assert(sizeof(covey_recorded_call) == 24 && sizeof(covey_last_calls) == 424, "the wire format is fixed");

/* ---- Reading, from any thread, while the segment is mapped and the rank has a seat. ---- */

/* `rank` is one of `comm`. Returns false, and gives no calls, if that is on another host. */
bool covey_recorder_read(const covey_comm *comm, int rank, covey_last_calls *last);

/* Whether one of them asked for a request, and so may have left work behind. */
bool covey_last_calls_have_request(const covey_last_calls *last);

/* Whether the rank can be waiting in its latest host collective. `is_busy` says that a request is unfinished. */
bool covey_last_calls_may_meet(const covey_last_calls *last, bool is_busy);

const char *covey_recorded_name(const covey_recorded_call *call);

/* As "all_reduce #41 of 1024 float32 on the GPU". */
void covey_recorded_write(covey_writer *writer, const covey_recorded_call *call);

/* The latest calls on one line, the oldest first, in at most `most` items. Equal calls in a row make one item:
 * "barrier #37, all_reduce #38-41 of 1024 float32, recv of 8 uint8 from rank 2 (unfinished)". Or "no calls". */
void covey_last_calls_write(covey_writer *writer, const covey_last_calls *last, int most);

/* ---- Writing ---- */

typedef struct covey_ring {
    alignas(COVEY_APART) _Atomic uint64_t state; /* twice the calls recorded, plus 1 until the latest returns */
    _Atomic uint64_t collectives[2];
    _Atomic uint64_t has_captured; /* 0, or 1 + the calls recorded before the first capture */
    _Atomic uint64_t entries[COVEY_RING_ENTRIES][3];
    _Atomic uint16_t message_tally;

    /* The monitor's. */
    alignas(COVEY_APART) _Atomic uint64_t seen_state;
    _Atomic uint64_t changed_at, ticked_at;
    char gap[COVEY_PREFETCH_REACH];
} covey_ring;

/* For the monitor, with this rank's ring. */
void covey_ring_note_tick(covey_ring *ring, uint64_t now);

/* The last word of a covey_recorded_call. */
static inline uint64_t covey_recorded_pack(unsigned verb, unsigned type, unsigned op, unsigned flags, int peer)
{
    return verb | type << 8 | op << 16 | flags << 24 | (uint64_t)(uint32_t)peer << 32;
}

/* This rank's ring. The communicator is open. */
covey_ring *covey_recorder_of(const covey_comm *comm);
covey_ring *covey_recorder_if_ready(const covey_comm *comm); /* NULL if it is being created or split, or has failed */

static inline void covey_ring_add(covey_ring *ring, uint64_t count, uint64_t number, uint64_t packed)
{
    const uint64_t total = atomic_load_explicit(&ring->state, memory_order_relaxed) / 2;
    _Atomic uint64_t *entry = ring->entries[total % COVEY_RING_ENTRIES];
    /* These pair with the acquires in covey_recorder_read. */
    atomic_store_explicit(&entry[0], count, memory_order_release);
    atomic_store_explicit(&entry[1], number, memory_order_release);
    atomic_store_explicit(&entry[2], packed, memory_order_release);
    atomic_store_explicit(&ring->state, 2 * total + 3, memory_order_release);
}

/* Counts a collective, and returns its number. */
static inline uint64_t covey_ring_count(covey_ring *ring, bool is_on_gpu)
{
    const uint64_t number = atomic_load_explicit(&ring->collectives[is_on_gpu], memory_order_relaxed) + 1;
    atomic_store_explicit(&ring->collectives[is_on_gpu], number, memory_order_relaxed);
    return number;
}

/* The calls added so far have returned. */
static inline void covey_ring_leave(covey_ring *ring)
{
    const uint64_t state = atomic_load_explicit(&ring->state, memory_order_relaxed);
    atomic_store_explicit(&ring->state, state & ~UINT64_C(1), memory_order_release);
}

/* Marks the latest `count` calls as refused, and takes back the numbers of the `collectives` among them. */
void covey_ring_refuse(covey_ring *ring, int count, int collectives, bool is_on_gpu);

/* Marks the latest `count` calls as captured. It takes a local communicator too. */
void covey_recorder_note_captured(const covey_comm *comm, int count);

#endif
