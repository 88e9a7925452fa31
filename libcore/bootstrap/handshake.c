#include "bootstrap/handshake.h"

#include <string.h>

#include "base/os.h"
#include "bootstrap/tls.h"

#define MAGIC "Covey\r\n"

_Static_assert(sizeof(covey_opening) == 32 && sizeof MAGIC == 8, "the wire format is fixed");

/* In the first of each pair the dialer writes, and in the second the listener. */
enum { DIALER_OPENING, LISTENER_OPENING, DIALER_PROOF, LISTENER_PROOF, NOTE, RECEIPT, STEPS };

static covey_digest derive(const covey_handshake *handshake, uint64_t purpose)
{
    const struct {
        covey_opening openings[2];
        uint64_t number, purpose;
    } transcript = {{handshake->openings[0], handshake->openings[1]}, handshake->number, purpose};
    return covey_digest_keyed(&handshake->key, &transcript, sizeof transcript);
}

static bool writes(const covey_handshake *handshake)
{
    return handshake->dials == (handshake->step % 2 == 0);
}

static struct iovec message_of(covey_handshake *handshake)
{
    switch (handshake->step) {
    case DIALER_OPENING:
    case LISTENER_OPENING:
        return (struct iovec){&handshake->openings[handshake->step], sizeof(covey_opening)};
    case NOTE:
        return (struct iovec){&handshake->note, sizeof handshake->note};
    default:
        return (struct iovec){&handshake->proof, handshake->step == RECEIPT ? 1 : sizeof handshake->proof};
    }
}

static bool has_proof(const covey_handshake *handshake, int step)
{
    const covey_digest expected = derive(handshake, (uint64_t)step);
    return covey_digest_equal(&handshake->proof, &expected);
}

static bool compose(covey_handshake *handshake)
{
    if (handshake->step <= LISTENER_OPENING) {
        covey_opening *own = &handshake->openings[handshake->step];
        *own = (covey_opening){MAGIC, COVEY_NETWORK_VERSION, handshake->uses_tls, {0}};
        return covey_random(own->nonce, sizeof own->nonce) == COVEY_OK;
    }
    if (handshake->step == DIALER_PROOF || (handshake->step == LISTENER_PROOF && has_proof(handshake, DIALER_PROOF))) {
        handshake->proof = derive(handshake, (uint64_t)handshake->step);
    } else {
        handshake->proof = (covey_digest){0};
    }
    return true;
}

/* A listener answers before it judges, so that the dialer can tell its user what is wrong. */
static covey_handshake_outcome judge(const covey_handshake *handshake)
{
    const covey_opening *theirs = &handshake->openings[handshake->dials];
    switch (handshake->step) {
    case DIALER_OPENING:
    case LISTENER_OPENING:
        if (!writes(handshake) && memcmp(theirs->magic, MAGIC, sizeof MAGIC) != 0) {
            return COVEY_HANDSHAKE_FOREIGN;
        }
        if (handshake->step == DIALER_OPENING) {
            return COVEY_HANDSHAKE_PENDING;
        }
        return theirs->version != COVEY_NETWORK_VERSION  ? COVEY_HANDSHAKE_OTHER_VERSION
               : theirs->uses_tls != handshake->uses_tls ? COVEY_HANDSHAKE_OTHER_TLS
                                                         : COVEY_HANDSHAKE_PENDING;
    case LISTENER_PROOF:
        return has_proof(handshake, LISTENER_PROOF) ? COVEY_HANDSHAKE_PENDING : COVEY_HANDSHAKE_OTHER_KEY;
    default:
        return COVEY_HANDSHAKE_PENDING;
    }
}

/* Returns as covey_connection_read does. */
static ssize_t secure(covey_handshake *handshake)
{
    covey_connection *connection = &handshake->connection;
    if (connection->tls == NULL) {
        const covey_digest key = derive(handshake, STEPS);
        connection->tls = covey_tls_create(connection->socket, &key, handshake->dials);
    }
    return connection->tls != NULL ? covey_tls_shake_hands(connection->tls) : COVEY_CONNECTION_ENDED;
}

/* A fresh socket has room for all these messages, so a write that cannot go at once has failed. */
static ssize_t move(covey_handshake *handshake)
{
    const struct iovec message = message_of(handshake);
    const struct iovec rest = {(char *)message.iov_base + handshake->moved, message.iov_len - handshake->moved};
    if (!writes(handshake)) {
        return covey_connection_read(&handshake->connection, &rest, 1);
    }
    const bool is_sent =
        compose(handshake) && covey_connection_write(&handshake->connection, &rest, 1) == (ssize_t)rest.iov_len;
    return is_sent ? (ssize_t)rest.iov_len : COVEY_CONNECTION_ENDED;
}

covey_handshake_outcome covey_handshake_advance(covey_handshake *handshake)
{
    while (handshake->step < STEPS) {
        ssize_t moved = handshake->step == NOTE && handshake->uses_tls ? secure(handshake) : 1;
        moved = moved > 0 ? move(handshake) : moved;
        if (moved <= 0) {
            return moved == 0 ? COVEY_HANDSHAKE_PENDING : COVEY_HANDSHAKE_DROPPED;
        }
        handshake->moved += (size_t)moved;
        if (handshake->moved < message_of(handshake).iov_len) {
            continue;
        }
        const covey_handshake_outcome outcome = judge(handshake);
        if (outcome != COVEY_HANDSHAKE_PENDING) {
            return outcome;
        }
        handshake->step++;
        handshake->moved = 0;
    }
    return COVEY_HANDSHAKE_DONE;
}

bool covey_handshake_is_proved(const covey_handshake *handshake)
{
    return handshake->step >= NOTE;
}
