/* How the two ends of a new stream prove that they hold one key.
 *
 *     dialer                listener
 *     opening       ->                   the version, whether TLS is on, and a random nonce
 *                   <-      opening
 *     proof         ->                   an HMAC of both openings, and of the number that was dialed
 *                   <-      proof        or zeroes, for a refusal. So a stranger learns nothing about the key
 *     (a TLS handshake, with a key derived like the proofs)
 *     note          ->                   what the dialer wants
 *                   <-      one byte     so the dialer knows that the listener has not dropped it
 *
 * Every message has a fixed size, and nothing is allocated for a peer before its proof. */
#ifndef COVEY_BOOTSTRAP_HANDSHAKE_H
#define COVEY_BOOTSTRAP_HANDSHAKE_H

#include "base/digest.h"
#include "bootstrap/connection.h"

/* Of everything that crosses a network. */
#define COVEY_NETWORK_VERSION 1

/* Its meaning is the dialer's and the listener's own. */
typedef struct covey_note {
    uint64_t words[4];
} covey_note;

typedef struct covey_opening {
    char magic[8];
    uint32_t version;
    uint32_t uses_tls;
    uint8_t nonce[16];
} covey_opening;

typedef enum covey_handshake_outcome {
    COVEY_HANDSHAKE_PENDING,
    COVEY_HANDSHAKE_DONE,
    COVEY_HANDSHAKE_DROPPED, /* the stream ended */
    COVEY_HANDSHAKE_FOREIGN, /* the peer is not Covey */
    COVEY_HANDSHAKE_OTHER_VERSION,
    COVEY_HANDSHAKE_OTHER_TLS,
    COVEY_HANDSHAKE_OTHER_KEY
} covey_handshake_outcome;

/* The caller sets the first five fields, and zeroes the rest. A listener gets `note`. */
typedef struct covey_handshake {
    covey_connection connection;
    covey_digest key;
    uint64_t number; /* the listener's, so that a wrong address cannot lead to another listener of the same job */
    bool dials, uses_tls;
    covey_note note;

    int step;
    size_t moved;              /* of the step's message */
    covey_opening openings[2]; /* the dialer's, and the listener's */
    covey_digest proof;
} covey_handshake;

/* Goes on as far as it can without waiting. Call it again when the socket has something to read, or has just connected.
 */
covey_handshake_outcome covey_handshake_advance(covey_handshake *handshake);

/* Whether both ends have shown that they hold the key. A dialer sends its note only from then on. */
bool covey_handshake_is_proved(const covey_handshake *handshake);

#endif
