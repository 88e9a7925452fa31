/* The communicator's own struct, and the head of its shared segment. Only the files that create, watch and close a
 * communicator include this.
 *
 * The segment is one piece of shared memory: the header, a seat for each rank, and then each module's area. A rank
 * writes only its own seat, except for the mark that says it has vanished, so a rank that dies holds no lock.
 */
#ifndef COVEY_COMM_STATE_H
#define COVEY_COMM_STATE_H

#include <linux/futex.h>
#include <stdalign.h>

#include "base/os.h"
#include "bootstrap/cluster_join.h"
#include "comm/health.h"
#include "comm/inquest.h"
#include "comm/lifecycle.h"
#include "comm/lineage.h"
#include "comm/mapping.h"

#define COVEY_CORE_WORDS 64
#define COVEY_WATCHER_LIMIT 16
#define COVEY_POLL_INTERVAL (20 * COVEY_MILLISECOND)
/* How long calls may go on after a rank has vanished, and how long what it sent may take to be noticed. */
#define COVEY_LOSS_GRACE (500 * COVEY_MILLISECOND)

typedef struct covey_cluster covey_cluster;

/* How far a rank has come in creation. */
typedef enum covey_stage { COVEY_STAGE_SEATED = 1, COVEY_STAGE_OPEN = 2 } covey_stage;

typedef enum covey_presence {
    COVEY_PRESENT,
    COVEY_CLOSED,
    COVEY_EXITED,  /* its process ended through exit(), with no call unfinished */
    COVEY_VANISHED /* its process ended in any other way */
} covey_presence;

/* The kernel sets FUTEX_OWNER_DIED in `owner` when the monitor thread that listed this ends. */
typedef struct covey_lifeline {
    struct robust_list link;
    _Atomic uint32_t owner;
    _Atomic uint32_t heartbeat;
} covey_lifeline;

typedef struct covey_seat {
    alignas(128) _Atomic uint32_t stage;
    _Atomic uint32_t presence;
    _Atomic uint32_t exiting; /* exit() found no call unfinished; later exit handlers may still make calls */
    _Atomic uint32_t
        abandoned_split; /* the number of the latest split that this rank gave up before its child's seat */
    int32_t pid;
    uint64_t pid_namespace; /* 0 if unknown */
    uint64_t process;
    covey_badge badge;
    alignas(128) covey_lifeline lifeline;
    covey_deposition deposition;
    uint64_t cores[COVEY_CORE_WORDS];
    covey_error error; /* written once, before this rank tries to claim the header's failure word */
} covey_seat;

typedef struct covey_header {
    alignas(128) _Atomic uint32_t failure; /* 0, or 1 + the rank whose seat holds the error */
    alignas(128) _Atomic uint32_t arrivals;
    uint64_t id;
    covey_docket docket;
    covey_seat seats[];
} covey_header;

typedef enum covey_phase {
    COVEY_PHASE_READY,
    COVEY_PHASE_CREATING,
    COVEY_PHASE_LENT,      /* ready, but a thread is splitting it */
    COVEY_PHASE_STILLBORN, /* creation failed */
    COVEY_PHASE_CLOSED
} covey_phase;

/* The monitor's part. Its lock guards the plain fields. */
typedef struct covey_watch {
    covey_comm *next, *previous;
    bool listed;
    int watcher_count;
    struct {
        bool (*run)(void *context);
        void *context;
        const covey_comm *owner; /* this communicator, or the cluster around it */
    } watchers[COVEY_WATCHER_LIMIT];
    _Atomic int held_messages;
    bool delays_exit;
    bool was_busy;            /* at the last tick */
    bool is_excused;          /* in this tick */
    uint32_t *heartbeats;     /* each peer's, as last seen */
    uint64_t idle_at;         /* when this rank last had no call unfinished */
    _Atomic uint64_t loss_at; /* when a vanished rank was first seen, or 0 */
} covey_watch;

struct covey_comm {
    _Atomic uint32_t phase;
    _Atomic uint32_t backlog; /* see covey_comm_count_backlog */
    _Atomic int rank, size, device;
    uint64_t process;
    const _Atomic uint32_t *_Atomic failure_word; /* the header's while it is mapped, and else `failed` */
    const char *_Atomic algorithm;
    void *areas[COVEY_MODULE_COUNT];
    void *states[COVEY_MODULE_COUNT];
    int open_modules;
    int cores_each; /* of its ranks on this machine; 0 if they outnumber the cores */
    uint64_t maker; /* the thread that asked for it */

    /* Guards `header` and `failure` against abort and requests, which come from any thread at any time. */
    pthread_mutex_t lock;
    covey_header *header;
    covey_mapping *mapping;
    _Atomic uint32_t failed; /* set once `failure` is final */
    atomic_bool revoked;
    atomic_bool reported; /* a user's thread has been given the failure */
    _Atomic uint32_t interrupt_count;
    covey_error failure;

    _Atomic int references; /* each keeps only the struct, and what the queries read */
    atomic_bool is_claimed;
    atomic_bool is_closing; /* set by the first close, for good */
    _Atomic int holds;      /* see covey_comm_hold_open */
    bool has_creator; /* the thread of a non-blocking creation of this communicator, or of its latest such split */
    pthread_t creator;
    uint32_t split_count;
    covey_comm *_Atomic lender; /* a reference to the parent of a non-blocking split, or during a shrink or a grow */
    covey_cluster *_Atomic cluster; /* NULL on one host */
    covey_comm *outer;              /* a reference to the cluster whose local communicator this is */
    _Atomic uint64_t id;
    covey_lineage *_Atomic lineage; /* NULL in a local communicator */
    _Atomic uint64_t successor;     /* the offer that its ranks have agreed is to replace it, or 0; see forum.h */
    bool has_spread_successor;      /* guarded by the cluster's lock */
    bool is_replaced;               /* this rank has the successor */
    atomic_bool has_deserted;
    _Atomic uint32_t give_ups; /* counts this rank's aborts */
    bool is_provisional;       /* its creation can fail and go on, or succeed and fail; see succession.h */
    covey_error *stillbirth;   /* why it then failed in the end, or NULL */
    struct {
        covey_status (*poll)(void *context);
        void *context;
    } overseer;                      /* the creating thread's */
    struct covey_portrait *portrait; /* what profilers know of it, or NULL; see portrait.c */
    covey_inquest inquest;
    covey_watch watch;
    covey_blueprint blueprint;
};

/* The communicator that the user knows. */
static inline covey_comm *covey_comm_whole(covey_comm *comm)
{
    return comm->outer ? comm->outer : comm;
}

/* comm.c */
covey_status covey_comm_allocate(const covey_blueprint *blueprint, int rank, int size, covey_comm **comm);
void covey_comm_set_phase(covey_comm *comm, covey_phase phase);

/* Waits until the phase is neither creating nor lent. An interrupt fails the communicator, which ends both. */
covey_status covey_comm_await(covey_comm *comm);

/* Lends the communicator to a new thread, which sets the phase back to ready when it is done. */
covey_status covey_comm_lend(covey_comm *comm, const char *name, void *(*run)(void *), void *argument);
covey_status covey_comm_drain_modules(covey_comm *comm); /* covey_comm_drain for that thread; it does not check */

/* From the table that fits the communicator. An empty slot has no ops. */
const covey_module_ops *covey_comm_module(const covey_comm *comm, int module);

/* cluster.c. Forming takes over what was joined, and makes an ordinary communicator if that is on one host. */
covey_status covey_cluster_form(covey_comm *comm, const covey_joined *joined, covey_comm *parent,
                                covey_status (*poll)(void *context), void *context);
void covey_cluster_drop_wakers(covey_comm *comm);
void covey_cluster_note_exit(covey_cluster *cluster);
void covey_cluster_close(covey_cluster *cluster);
void covey_cluster_free(covey_cluster *cluster);

/* cluster_health.c. Both return once the cluster has failed, but the first does not keep the monitor waiting. */
void covey_cluster_fail(covey_cluster *cluster, covey_status status);
void covey_cluster_adopt(covey_cluster *cluster, const covey_error *verdict);

/* succession.c. The overlay's thread calls it with the cluster's lock held. It returns whether the news is well-formed.
 */
bool covey_succession_hear(covey_cluster *cluster, const void *bytes, size_t count);

/* For the waits of creation: fails a provisional communicator whose ranks have given up on it. */
covey_status covey_comm_oversee(covey_comm *comm);

/* create.c. `poll` bounds the rendezvous. */
covey_status covey_comm_form(covey_comm *comm, const covey_rendezvous *rendezvous, covey_comm *parent,
                             covey_status (*poll)(void *context), void *context);
covey_status covey_comm_open_modules(covey_comm *comm, covey_comm *parent);
covey_status covey_comm_conclude(covey_comm *comm, covey_status status);
covey_status covey_comm_discard(covey_comm *comm, covey_status status);

/* Runs `create`, which concludes `made`, here or in the background, and hands that over as the public functions do. */
typedef covey_status (*covey_creator)(covey_comm *made, const covey_rendezvous *rendezvous);
covey_status covey_comm_create_by(covey_comm *made, covey_creator create, const covey_rendezvous *rendezvous,
                                  covey_comm **comm);

/* health.c. Between these two, failures pass through the segment. */
void covey_health_connect(covey_comm *comm, covey_header *header);
void covey_health_disconnect(covey_comm *comm);

/* The thread's error, as every rank will report it; and failing with such an error as it is. */
void covey_health_compose(const covey_comm *comm, covey_status status, covey_error *error);
void covey_health_impose(covey_comm *comm, const covey_error *error);

/* As composing, but it also finds out how lost ranks went, and adds the last calls. On a cluster, its lock is held. */
void covey_health_explain(covey_comm *comm, covey_status status, covey_error *error);

/* As covey_health_fail for the monitor, and a cause that is known. If it `is_urgent`, the ranks are not asked first. */
void covey_health_propose(covey_comm *comm, covey_status status, bool is_urgent);

/* The failure or NULL, from any thread, even during and after close. */
const covey_error *covey_health_failure(covey_comm *comm);

/* COVEY_OK, or COVEY_ERROR_INTERRUPTED after failing the communicator. */
covey_status covey_health_poll_interrupt(covey_comm *comm);
covey_status covey_health_fail_interrupted(covey_comm *comm);

/* create.c: the cores for each of `count` ranks, rounded down. The sets that they may use lie `stride` bytes apart. */
int covey_cores_each(const uint64_t *first, size_t stride, int count);

/* liveness.c */
void covey_liveness_describe_self(covey_seat *seat);
covey_status covey_liveness_describe_loss(const covey_comm *comm);
bool covey_liveness_is_stopped(covey_comm *comm, int rank); /* false unless it is on this host, and seen to be */
void covey_liveness_tick(covey_comm *comm, bool busy);

/* monitor.c */
covey_status covey_monitor_add(covey_comm *comm);
void covey_monitor_drop_watchers(covey_comm *comm);
void covey_monitor_remove(covey_comm *comm);
bool covey_monitor_is_held(void); /* by this thread, which then must not wait for anything */
void covey_monitor_poke(void);    /* takes no lock */

#endif
