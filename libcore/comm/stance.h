/* What a rank says of itself when a peer's deadline has passed: whom it waits for, and how far it has come.
 *
 * Slow waits note their peers as they go, about ten times a second. A note lapses when a call makes progress, or when
 * it is not renewed. All functions take a local communicator too, with its own ranks, and then act on its cluster.
 */
#ifndef COVEY_COMM_STANCE_H
#define COVEY_COMM_STANCE_H

#include <stdbool.h>
#include <stdint.h>

#include "covey.h"

#define COVEY_ANY_PEER (-1)

enum { COVEY_WAITS_TOLD = 32, COVEY_HOLDERS_TOLD = 8, COVEY_PATH_LIMIT = 8 };

/* ---- Plain data, without padding, which crosses hosts as it lies. ---- */

/* `cause` is what the peer is to be blamed for if it is alive and waits for nobody. NONE leaves that to its stance. */
typedef struct covey_wait {
    uint16_t peer, cause;
} covey_wait;

typedef enum covey_host_state { COVEY_HOST_FREE, COVEY_HOST_STUCK, COVEY_HOST_SYNCHRONIZING } covey_host_state;

typedef enum covey_gpu_state {
    COVEY_GPU_IDLE,
    COVEY_GPU_UNCONFIRMED, /* it was given calls, and the host has not looked whether they have ended */
    COVEY_GPU_QUEUED,      /* it has a call that it has not reached */
    COVEY_GPU_INSIDE
} covey_gpu_state;

/* What keeps a rank from this communicator in another one: the ranks at the end of its waits there. */
typedef struct covey_holdup {
    uint64_t job_id;
    uint16_t is_pending; /* they are still being sought */
    uint16_t count;
    uint32_t path_length;
    uint32_t path[COVEY_PATH_LIMIT]; /* the communicators that the search has passed, by their ids' low halves */
    int32_t job_ranks[COVEY_HOLDERS_TOLD];
    uint8_t causes[COVEY_HOLDERS_TOLD];
    char where[104]; /* as in `waits in barrier #2 on communicator "data"`; empty if nothing holds it up */
} covey_holdup;

typedef struct covey_stance {
    /* Of a cluster's collectives, on host and on GPU memory. `awaited` is the number of the running one, or 0. */
    uint64_t made[2], begun[2], awaited[2];
    uint8_t host, gpu;
    uint8_t awaits_anyone; /* it waits for a signal, or for more ranks than are told */
    uint8_t zero;
    uint32_t wait_count;
    covey_wait waits[COVEY_WAITS_TOLD];
    covey_holdup holdup;
} covey_stance;

_Static_assert(sizeof(covey_holdup) == 192 && sizeof(covey_stance) == 376, "the wire format is fixed");

bool covey_stance_is_valid(const covey_stance *stance, int size);

static inline bool covey_stance_waits(const covey_stance *stance)
{
    return stance->wait_count != 0 || stance->awaits_anyone || stance->awaited[0] != 0 || stance->awaited[1] != 0;
}

/* ---- This rank's own. Any thread may call these, and none waits. ---- */

void covey_stance_take(covey_comm *comm, covey_stance *stance);

/* A call waits for `peer`, which may be COVEY_ANY_PEER. */
void covey_stance_note(covey_comm *comm, int peer, covey_cause cause);

/* A request's message does. That holds the rank up only while its user is blocked, and in nothing else. */
void covey_stance_note_request(covey_comm *comm, int peer, covey_cause cause);

/* With 1 before a wait for such messages, and with -1 after it. They may nest. */
void covey_stance_count_blocked(covey_comm *comm, int change);

/* While a rank creates a child it needs the child's other ranks, and cannot say which of them holds it up. */
void covey_stance_set_splitting(covey_comm *comm, bool is_splitting);

/* A message, a collective or a wait has ended, which voids the notes. */
void covey_stance_note_progress(covey_comm *comm);

/* The monitor's view of the GPU, which stands until the next. Its peers are ranks of the cluster. */
typedef struct covey_gpu_stance {
    covey_gpu_state state;
    bool awaits_anyone;
    int wait_count;
    covey_wait waits[COVEY_WAITS_TOLD];
} covey_gpu_stance;

void covey_gpu_stance_add(covey_gpu_stance *gpu, int peer, covey_cause cause);
void covey_stance_set_gpu(covey_comm *comm, const covey_gpu_stance *gpu);

/* Whether the rank has waited for more than a moment. */
bool covey_stance_is_slow(covey_comm *comm);

/* After the thread's error, a timeout: the ranks that it names are this rank's waits from now on, since the thread that
 * would renew them waits for the verdict. */
void covey_stance_freeze(covey_comm *comm);

#endif
