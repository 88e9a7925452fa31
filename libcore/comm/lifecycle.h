/* How api/ creates, enters and closes a communicator. */
#ifndef COVEY_COMM_LIFECYCLE_H
#define COVEY_COMM_LIFECYCLE_H

#include "bootstrap/rank_set.h"
#include "comm/comm.h"

/* What a communicator is made from. It is copied. */
typedef struct covey_blueprint {
    covey_settings settings;
    uint64_t flags;
    const char *name;
    int (*interrupt)(void *context);
    void *interrupt_context;
    int device;
    covey_badge badge;
    const covey_module_ops *const *modules;         /* static, and COVEY_MODULE_COUNT long */
    const covey_module_ops *const *cluster_modules; /* likewise, but with NULL in empty slots */
    covey_status (*attach)(covey_comm *comm, int ordinal);
    void (*note_failure)(covey_comm *comm); /* tells its GPU, if it has one */
} covey_blueprint;

/* What a split of `comm` inherits. The name stays the communicator's. */
void covey_comm_blueprint(const covey_comm *comm, covey_blueprint *blueprint);

/* These act as the public functions do, COVEY_CONFIG_NONBLOCKING included. */
covey_status covey_comm_start(const covey_blueprint *blueprint, const covey_rendezvous *rendezvous, covey_comm **comm);
covey_status covey_comm_start_split(const covey_blueprint *blueprint, covey_comm *parent, int color, int key,
                                    covey_comm **child);
covey_status covey_comm_start_shrink(const covey_blueprint *blueprint, covey_comm *old, const covey_rank_set *listed,
                                     uint64_t flags, covey_comm **shrunk);
covey_status covey_comm_start_grow(const covey_blueprint *blueprint, covey_comm *old, const char *address, int count,
                                   covey_comm **grown);
/* The rendezvous has the rank that is asked for. */
covey_status covey_comm_start_join(const covey_blueprint *blueprint, const covey_rendezvous *address,
                                   covey_comm **comm);

/* Refuses a NULL handle, one that a forked child inherited, and one that is closed. It never waits. */
covey_status covey_comm_validate(const covey_comm *comm, const char *function);
covey_status covey_comm_validate_handle(const covey_comm *comm, const char *function); /* it may be closed */
bool covey_comm_is_closed(const covey_comm *comm);
bool covey_comm_is_inherited(const covey_comm *comm);
bool covey_comm_is_creating(const covey_comm *comm);

/* What every call that needs the peers does first: waits out a non-blocking creation or split, and then checks. */
covey_status covey_comm_enter(covey_comm *comm);

/* The backlog counts the calls that a thread of Covey's has yet to hand to the engines. Entering and draining wait for
 * it too, but for a caller that enters beside it, and keeps the order itself. */
void covey_comm_count_backlog(covey_comm *comm, int change);
bool covey_comm_has_backlog(const covey_comm *comm);
covey_status covey_comm_enter_beside(covey_comm *comm);

/* The same for a shrink, to which a failure is no obstacle. */
covey_status covey_comm_enter_to_shrink(covey_comm *comm);

/* For one that a shrink, a grow or a join is making, whose own failure tells little: COVEY_IN_PROGRESS, or why that
 * failed. For any other it is COVEY_OK. */
covey_status covey_comm_check_birth(covey_comm *comm);

/* Whether the modules are open, so that they may be called. */
bool covey_comm_is_open(const covey_comm *comm);

/* As covey_health_check, but a rank that has died counts even if no call needs it. */
covey_status covey_comm_inspect(covey_comm *comm);

/* Between these, a close on another thread gets no further than waiting for this rank's calls. */
void covey_comm_hold_open(covey_comm *comm);
void covey_comm_let_close(covey_comm *comm);

/* Waits for this rank's calls in every module, also after a failure, and then checks. */
covey_status covey_comm_drain(covey_comm *comm);

/* Fails the communicator on the caller's behalf, at any stage of its life. */
void covey_comm_give_up(covey_comm *comm);
void covey_comm_desert(covey_comm *comm, const char *reason); /* as if this rank had died */
void covey_comm_call_off(covey_comm *comm);                   /* as revoked */

/* Comes before the first two of those, with the communicator held open: ends a shrink or a grow of this rank's. */
void covey_comm_withdraw(covey_comm *comm, bool is_for_good);

/* As covey_comm_close. */
covey_status covey_comm_destroy(covey_comm *comm);

#endif
