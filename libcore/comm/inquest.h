/* How a timeout comes to name its first cause.
 *
 * The rank whose deadline has passed puts a *question* to all. Each answers with its stance, through the segment
 * (inquest.c) or the overlay (cluster_inquiry.c), and blame.c follows the waits to their ends. A rank that waits in
 * another communicator asks there in turn (kin.c), which fails nothing, and answers again once it knows. A question's
 * *depth* counts those steps.
 */
#ifndef COVEY_COMM_INQUEST_H
#define COVEY_COMM_INQUEST_H

#include <pthread.h>
#include <stdatomic.h>

#include "base/error.h"
#include "base/os.h"
#include "comm/stance.h"

#define COVEY_ANSWER_PATIENCE COVEY_SECOND       /* a rank that takes longer is silent */
#define COVEY_HOLDUP_PATIENCE (3 * COVEY_SECOND) /* on top of that, for searches in other communicators */
#define COVEY_OWN_PAUSE                                                                          \
    (500 * COVEY_MILLISECOND) /* a longer gap between two looks means that this rank was stopped \
                               */

/* In a rank's seat, which its monitor writes. It is a sequence lock: the version is odd during a change. */
typedef struct covey_deposition {
    _Atomic uint32_t beat; /* unlike the lifeline's, nobody else touches it */
    _Atomic uint64_t version;
    _Atomic uint64_t question; /* the latest that it had seen */
    _Atomic uint64_t stance[sizeof(covey_stance) / sizeof(uint64_t)];
} covey_deposition;

/* In the segment's header. */
typedef struct covey_docket {
    _Atomic uint64_t question; /* how many there have been, above the latest's depth in the low byte */
} covey_docket;

typedef struct covey_wait_note {
    covey_wait wait;
    bool is_of_request;
    uint64_t at;
} covey_wait_note;

/* What the monitor knows of a peer's beats. It counts only time in which it was itself running. */
typedef struct covey_hush {
    uint32_t beat;
    _Atomic uint64_t quiet_for;
} covey_hush;

typedef struct covey_search {
    uint64_t question, began_at, stepped_at;
    int answer_count;
    uint64_t slowest; /* how long the latest answer took */
} covey_search;

/* In the communicator's struct. It starts as zeroes. A local communicator has only `hushes` and `ticked_at`. */
typedef struct covey_inquest {
    _Atomic uint64_t progress, blocked_since;
    _Atomic int blocked;              /* the waits for requests that are under way */
    _Atomic uint64_t asked_at, depth; /* of the latest question that this rank has heard */
    _Atomic uint64_t failed_at;       /* 0 if it failed in creation */
    _Atomic uint64_t listed_at;       /* when the monitor took it on */
    _Atomic uint64_t splitting_since;

    pthread_mutex_t lock; /* guards this part, and is taken last */
    uint64_t noted_in;    /* `progress` as of the notes */
    uint64_t noted_since, anyone_at;
    int note_count;
    covey_wait_note notes[COVEY_WAITS_TOLD];
    covey_gpu_stance gpu, frozen;
    uint64_t gpu_since;
    bool is_frozen;
    covey_holdup holdup;
    uint64_t holdup_at;
    covey_error *_Atomic suspicion; /* on one host, the error that awaits its verdict; set once */

    /* The monitor's lock guards the rest. */
    covey_hush *_Atomic hushes; /* by rank; any thread may read `quiet_for` */
    uint64_t ticked_at;
    uint64_t seen_question;
    covey_search own;      /* for the suspicion; on a cluster, for its inquiry, and under its lock */
    covey_search aside;    /* on behalf of another communicator */
    covey_holdup legacy;   /* from another communicator's failure, */
    uint64_t legacy_calls; /* and how many calls this one had then */
    uint64_t infected_by;  /* when the other communicator failed whose loss was passed to this one, or 0 */
    bool has_spread, has_bequeathed;
} covey_inquest;

void covey_inquest_free(covey_inquest *inquest);

/* Fails a communicator on one host with the thread's error, once its cause is known. It waits for that if it
 * `may_wait`. Returns false, and does nothing, if there is nothing to find out, or nobody to ask yet. */
bool covey_inquest_hold(covey_comm *comm, covey_status status, bool may_wait);

/* For a split that has failed with `status`, the thread's error. The child's ranks could only guess at the cause, so
 * this asks the parent's, and fails the parent if one of them has died or is silent. The thread's error stays. */
void covey_inquest_examine_split(covey_comm *parent, covey_status status);

/* On a cluster, with its lock held: when those who have not answered are silent. Where the others' answers are slow,
 * the hosts or links are busy, and the missing ones get longer. */
uint64_t covey_search_deadline(covey_comm *comm, covey_search *search, uint64_t now);

/* Notes that this rank has been asked. */
void covey_inquest_hear(covey_comm *comm, unsigned depth);

/* The stance of `rank`, if it has answered `question` or a later one. With 0, any will do. On a cluster, its lock is
 * held. */
bool covey_inquest_read(covey_comm *comm, int rank, uint64_t question, covey_stance *stance);

/* ---- With the monitor's lock held. `first` starts its list, and `listed` is in that. ---- */

/* Answers and concludes what is due. Returns whether it should be called again soon. */
bool covey_inquest_step(covey_comm *first, covey_comm *listed);

/* Leaves the rank's last stance, as it closes or exits. */
void covey_inquest_take_leave(covey_comm *first, covey_comm *listed);

/* One step of the search for the ranks that `comm` waits for, on behalf of the communicator `asker`. */
void covey_inquest_trace(covey_comm *comm, const covey_comm *asker, covey_holdup *holdup);

/* kin.c. Passing on takes the failures of all communicators to the others; `leaving`, if any, is about to close or
 * exit, so nothing can be left for later. */
void covey_kin_find_holdup(covey_comm *first, covey_comm *comm, bool may_search, covey_holdup *holdup);
void covey_kin_pass_on(covey_comm *first, const covey_comm *leaving);

#endif
