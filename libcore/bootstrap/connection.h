/* A TCP stream to a peer that has proved itself, perhaps under TLS. It never blocks, and never raises SIGPIPE.
 * bootstrap/switchboard.h makes them. One thread at a time uses one. */
#ifndef COVEY_BOOTSTRAP_CONNECTION_H
#define COVEY_BOOTSTRAP_CONNECTION_H

#include <sys/types.h>
#include <sys/uio.h>

typedef struct covey_connection {
    int socket;            /* -1 once closed. It may be polled and given options, but not read or written */
    struct covey_tls *tls; /* or NULL */
} covey_connection;

/* The stream has ended, in order (errno is 0) or not. */
#define COVEY_CONNECTION_ENDED ((ssize_t) - 1)

/* Both return how many bytes moved, or 0 if none can now, or COVEY_CONNECTION_ENDED. The pieces must not all be empty.
 * Under TLS, bytes may wait where polling does not see them: poll only after a read has given 0. And a write may have
 * taken in more than it admits, so the next must begin with all the bytes that it was given and did not count. */
ssize_t covey_connection_read(covey_connection *connection, const struct iovec *pieces, int count);
ssize_t covey_connection_write(covey_connection *connection, const struct iovec *pieces, int count);

/* Closing a socket with unread bytes resets it, and the peer may then lose what it has not yet been sent. So read to
 * the end first if that matters. Closing twice is harmless. */
void covey_connection_close(covey_connection *connection);

#endif
