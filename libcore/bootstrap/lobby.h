/* A listener, and the connections that have not yet said who they are. A silent one holds up nobody: when room runs
 * out the oldest is dropped, so callers connect again if they are dropped before any answer. */
#ifndef COVEY_BOOTSTRAP_LOBBY_H
#define COVEY_BOOTSTRAP_LOBBY_H

#include <poll.h>

#include "bootstrap/local_socket.h"

#define COVEY_LOBBY_ROOM 32
#define COVEY_LOBBY_WATCHES (COVEY_LOBBY_ROOM + 1)

/* Starts zeroed, with covey_socket_listen called on its listener. */
typedef struct covey_lobby {
    covey_listener listener;
    int waiting[COVEY_LOBBY_ROOM]; /* oldest first */
    int waiting_count;
} covey_lobby;

/* Fills up to COVEY_LOBBY_WATCHES entries, and returns how many. */
int covey_lobby_watch(const covey_lobby *lobby, struct pollfd *watches);

/* Never waits. Hands over a connection that has spoken, with its first message padded with zeroes, or else -1. */
covey_status covey_lobby_next(covey_lobby *lobby, void *message, size_t capacity, int *connection);

void covey_lobby_close(covey_lobby *lobby);

#endif
