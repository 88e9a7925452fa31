/* What covey_rendezvous.place holds. */
#ifndef COVEY_BOOTSTRAP_PLACE_H
#define COVEY_BOOTSTRAP_PLACE_H

#include "base/digest.h"
#include "bootstrap/bootstrap.h"
#include "bootstrap/endpoint.h"

/* How every error about a rank that did not come ends. */
#define COVEY_ABSENCE_ADVICE                                                                                        \
    "all ranks must run on this host as one user, and share a network namespace or COVEY_RUNTIME_DIR, unless they " \
    "meet at an address other than loopback; if they are only slow to start, raise COVEY_CONNECT_TIMEOUT"
#define COVEY_REACH_ADVICE                                                                                           \
    "check that all ranks run, and that no firewall keeps them from rank 0's port; if they are only slow to start, " \
    "raise COVEY_CONNECT_TIMEOUT"

typedef struct covey_place {
    covey_digest key; /* equal on exactly the ranks that are to meet */
    uint64_t turn;    /* which of this process's creations from the environment it is, from 1; otherwise 0 */
    char label[160];  /* for messages, such as "at localhost:29400" */
    /* If not empty, why some ranks seem to be on another host. A container can look like one, so this stops a join
     * only if no COVEY_RUNTIME_DIR could bridge the gap. */
    char distance[288];
    covey_endpoint root;      /* where rank 0 is to listen; its port is 0 if all ranks are known to be on one host */
    covey_digest network_key; /* as `key`, but the same for all users and turns */
    bool is_guarded;          /* that key is a secret */
    bool root_is_here;        /* `root` is this host */
    bool root_listens;        /* it did before this rank came, so if it does not now it is gone */
    bool has_broker;          /* `root` is not rank 0, but a broker that knows where that is; see broker.h */
    covey_digest broker_key;
} covey_place;

covey_status covey_rendezvous_check_rank(int rank, int size);
void covey_rendezvous_store(covey_rendezvous *rendezvous, const covey_place *place, int rank, int size);
covey_place covey_rendezvous_place(const covey_rendezvous *rendezvous);

/* The start of a key that holds no secret. It differs between users, so that their jobs cannot collide. */
covey_digest covey_place_user_key(const char *kind);

/* Takes any bytes as the secret. If they are a real id, it also notes where that was made. */
void covey_place_from_id(const covey_unique_id *id, covey_place *place);

/* Has rank 0 be where the maker of `whereabouts` is. */
void covey_place_move_root(covey_place *place, const covey_unique_id *whereabouts);

/* Makes rank 0 listen on the port, and the others call it at `host`, unless that is a name of loopback. */
covey_status covey_place_set_root(covey_place *place, const char *host, uint16_t port);

/* Whether the ranks may be on several hosts. All that meet there come to the same answer. */
bool covey_place_needs_network(const covey_place *place, const covey_settings *settings);

/* For a rank 0 that has begun to listen at `own`. */
void covey_place_warn_if_open(const covey_place *place, const covey_settings *settings, const covey_endpoint *own);

/* A port that no client is given by default, nor any common server. Equal seeds give equal ports. */
uint16_t covey_port_from_seed(uint64_t seed);
bool covey_port_is_free(uint16_t port);
covey_status covey_place_check_port(const covey_settings *settings);

/* Lets the next creation from the environment take the turn of one that failed. */
void covey_environment_return_turn(uint64_t turn);

#endif
