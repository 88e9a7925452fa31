/* Hands descriptors to other processes of the same user on this host, without the owner's threads taking part.
 * While a process offers anything, one thread serves one local socket. Both end with the last offer. */
#ifndef COVEY_BOOTSTRAP_COURIER_H
#define COVEY_BOOTSTRAP_COURIER_H

#include "base/settings.h"
#include "covey.h"

/* Plain data: whoever holds it can fetch the descriptor. */
typedef struct covey_ticket {
    uint64_t process; /* the owner's covey_process_id */
    uint64_t secret[2];
} covey_ticket;

/* The descriptor stays the caller's, and must stay open until it is withdrawn. */
covey_status covey_courier_offer(const covey_settings *settings, int descriptor, covey_ticket *ticket);
void covey_courier_withdraw(const covey_ticket *ticket);

/* Gives a new, adopted descriptor, in the owner's own process too. COVEY_ERROR_PEER_LOST means that the owner is gone
 * or has withdrawn it. `poll` is as in covey_join, and is what bounds the wait. */
covey_status covey_courier_fetch(const covey_settings *settings, const covey_ticket *ticket,
                                 covey_status (*poll)(void *context), void *context, int *descriptor);

#endif
