/* What covey_rendezvous.place holds. */
#ifndef COVEY_BOOTSTRAP_PLACE_H
#define COVEY_BOOTSTRAP_PLACE_H

#include "base/digest.h"
#include "bootstrap/bootstrap.h"

/* How every error about ranks on several hosts ends. */
#define COVEY_ONE_HOST_ONLY "this version of Covey connects only ranks on one host"

/* How every error about a rank that did not come ends. */
#define COVEY_ABSENCE_ADVICE                                                                                        \
    "all ranks must run on this host as one user, and share a network namespace or COVEY_RUNTIME_DIR; if they are " \
    "only slow to start, raise COVEY_CONNECT_TIMEOUT"

typedef struct covey_place {
    covey_digest key; /* equal on exactly the ranks that are to meet */
    uint64_t turn;    /* which of this process's creations from the environment it is, from 1; otherwise 0 */
    char label[160];  /* for messages, such as "at localhost:29400" */
    /* If not empty, why some ranks seem to be on another host. A container can look like one, so this stops a join
     * only if no COVEY_RUNTIME_DIR could bridge the gap. */
    char distance[288];
} covey_place;

covey_status covey_rendezvous_check_rank(int rank, int size);
void covey_rendezvous_store(covey_rendezvous *rendezvous, const covey_place *place, int rank, int size);
covey_place covey_rendezvous_place(const covey_rendezvous *rendezvous);

/* The start of a key that holds no secret. It differs between users, so that their jobs cannot collide. */
covey_digest covey_place_user_key(const char *kind);

/* Takes any bytes as the secret. If they are a real id, it also notes whether that was made on another host. */
void covey_place_from_id(const covey_unique_id *id, covey_place *place);

/* Whether `host` resolves, and to no address of this host. */
bool covey_host_is_distant(const char *host);

/* Lets the next creation from the environment take the turn of one that failed. */
void covey_environment_return_turn(uint64_t turn);

#endif
