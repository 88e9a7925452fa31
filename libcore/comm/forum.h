/* The forum: where a communicator's ranks agree on what is to replace it. It needs nothing of the communicator's calls,
 * and so works after any failure.
 *
 * Protocol.
 *  1. A rank that calls shrink or grow *enters*, and shows its *position*: what it wishes, and how far it is.
 *  2. The positions are judged (forum_judge.c), along with who has ended or is silent. The ruling is a refusal, which
 * ends the call on the ranks that it names and changes nothing; or a plan: the members, and where they meet.
 *  3. The members form that communicator, as in any creation, and each that succeeds *holds* it, but does not yet give
 *     it to its caller. If one fails or is lost, the attempt is off, and step 2 is repeated.
 *  4. Once all members hold it, it is put forward as the *successor*. That is decided by consensus, once and for good:
 *     with one compare-and-swap on one host (forum_local.c), and by Paxos across hosts (forum_cluster.c).
 *  5. A rank returns the communicator that it holds only if that is the successor. Any other is left out.
 *
 * So no rank returns a communicator that one of its members has not formed, and no two return different ones, whoever
 * dies at whatever moment. A member that dies after step 4 is a death in the successor, which has a forum of its own.
 * Across hosts, two groups that cannot hear each other are kept from both deciding by the judge's quorum.
 *
 * A shrink with COVEY_SHRINK_KEEP replaces nothing, so it needs no decision: it makes one attempt, and leaves after
 * step 3 without holding. That calls the attempt off, which a member ignores once it is past the rendezvous, as all are
 * by the time that any has finished.
 */
#ifndef COVEY_COMM_FORUM_H
#define COVEY_COMM_FORUM_H

#include "base/error.h"
#include "base/os.h"
#include "bootstrap/rank_set.h"
#include "bootstrap/venue.h"
#include "comm/comm.h"

/* How long a rank may be silent before it counts as lost; and how long once the call's deadline has passed. */
#define COVEY_FORUM_PATIENCE (5 * COVEY_SECOND)
#define COVEY_FORUM_LAST_PATIENCE COVEY_SECOND

/* ---- Plain data, without padding, which crosses hosts as it lies ---- */

typedef enum covey_purpose { COVEY_PURPOSE_SHRINK = 1, COVEY_PURPOSE_GROW } covey_purpose;

typedef struct covey_wish {
    uint64_t digest;  /* of all that the ranks must agree on */
    uint32_t purpose; /* a covey_purpose */
    uint32_t flags;   /* covey_shrink_flag bits */
    char text[96];    /* the same in words, to follow "passed " */
} covey_wish;

typedef enum covey_attendance {
    COVEY_ATTENDANCE_ABSENT,
    COVEY_ATTENDANCE_PREPARING,
    COVEY_ATTENDANCE_WAITING,
    COVEY_ATTENDANCE_FORMING,
    COVEY_ATTENDANCE_LEFT /* it has closed or abandoned the communicator */
} covey_attendance;

/* Why a rank cannot go on. The call fails on all with the weightiest. */
typedef struct covey_trouble {
    uint32_t weight; /* 0 if there is none */
    int32_t status, cause;
    int32_t rank; /* at fault, or -1 */
    char message[512];
} covey_trouble;

typedef struct covey_position {
    covey_wish wish;
    uint64_t tried, held; /* the offer that it last began to form, and the one that it holds; or 0 */
    uint32_t call;        /* counts its entries */
    int32_t job_size;
    uint32_t attendance;
    uint16_t is_overdue, is_blamed;
    covey_trouble trouble;
} covey_position;

/* Every rank may make one. That of the lowest member is taken. */
typedef struct covey_offer {
    uint64_t id; /* random, and not 0 */
    covey_venue venue;
    covey_rank_set newcomers; /* their ranks in the new communicator */
} covey_offer;

typedef enum covey_ruling_kind {
    COVEY_RULING_NONE,
    COVEY_RULING_FORM,
    COVEY_RULING_VOID, /* the attempt is off */
    COVEY_RULING_REFUSE,
    COVEY_RULING_COMMIT /* the communicator's `successor` is set */
} covey_ruling_kind;

typedef struct covey_ruling {
    uint32_t kind;
    int32_t job_size;     /* the largest that a member knows */
    uint64_t wish;        /* its digest */
    uint64_t has_strays;  /* some that are left out may be alive, and come asking */
    covey_rank_set ranks; /* the members, or those that are refused */
    union {
        covey_offer offer;
        covey_brief_error error;
    };
} covey_ruling;

/* ---- A rank's part ---- */

typedef struct covey_entry {
    covey_position position; /* the forum keeps `tried`, `call`, `is_overdue` and `is_blamed` itself */
    uint64_t deadline;
    covey_rank_set listed; /* left out, and not listened to */
    covey_rank_set blamed; /* left out, unless there is no quorum without them */
    covey_offer offer;
} covey_entry;

extern const covey_module_ops covey_forum_module;

/* One thread at a time calls these. Amending does nothing to a call that has been refused. */
covey_status covey_forum_enter(covey_comm *comm, const covey_entry *entry);
void covey_forum_amend(covey_comm *comm, const covey_entry *entry);
void covey_forum_leave(covey_comm *comm);

/* Waits up to `patience` for a ruling. A plan is given once, and makes the rank FORMING until it amends its entry.
 * The other kinds stay. */
covey_ruling_kind covey_forum_hear(covey_comm *comm, uint64_t patience, covey_ruling *ruling);

/* From any thread: the others are to count this rank as ended. */
void covey_forum_desert(covey_comm *comm);

/* Lets `successor` go on answering the strays of `comm`, once that is closed. */
void covey_forum_bequeath(covey_comm *comm, covey_comm *successor, bool has_strays);

#endif
